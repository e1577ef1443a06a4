"""Prints the model-written training rows: whole ones, and those composed from parts.

Crossing parts teaches what single examples can't: that the instruction and not the text under
it decides whether an answer copies, and that a follow-up keeps its conversation's workload.
"""

import json
import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gateway.cli.jsonl import Row, read_rows
from policies.requests import CHAT, CODE, MATH, TOOL_USE

EXAMPLES = Path(__file__).parent.parent / "examples" / "classifier"
_WHOLE_WEIGHT = 4.0  # these rows are few, and the nearest to real traffic
_LANGUAGES = 22  # the technologies start with these

# Ways in which agent prompts describe a tool.
_TOOL_STYLES = (
    "{name}: {description}. Arguments: {arguments}",
    "- {name}({arguments}): {description}",
    "{name}: {description}",
    "{name}({arguments})",
    '{{"name": "{name}", "description": "{description}", "parameters": {schema}}}',
    "<tool><name>{name}</name><description>{description}</description>"
    "<parameters>{arguments}</parameters></tool>",
    'def {name}({arguments}):\n    """{description}."""',
    "## {name}\nDescription: {description}\nRequired parameters: {arguments}",
    "// {description}\ntype {name} = (_: {{ {arguments} }}) => any;",
)
# Ways in which worksheets and applications number a request, which do not make it mathematics.
_NUMBERINGS = ("{}. {}", "{}) {}", "({}) {}", "[{}] {}", "#{} {}", "Q{}: {}")


def training_rows() -> list[Row]:
    whole = list(read_rows(EXAMPLES / "train.jsonl"))
    composer = _Composer([row for row in whole if len(row.request["messages"]) == 1])
    return [
        *(replace(row, weight=_WHOLE_WEIGHT) for row in whole),
        *composer.instructions(),
        *composer.conversations(),
        *composer.system_prompts(),
        *composer.agents(),
        *composer.technologies(),
        *composer.numberings(),
        *composer.programs(),
        *composer.everyday_figures(),
    ]


class _Composer:
    def __init__(self, questions: list[Row]) -> None:
        self._parts: dict[str, dict[str, list[str]]] = json.loads(
            (EXAMPLES / "parts.json").read_bytes()
        )
        self._questions = [row for row in questions if row.workload != TOOL_USE]
        self._random = random.Random(0)

    def instructions(self) -> Iterator[Row]:
        for kind, workload in (("prose", CHAT), ("source", CODE)):
            for group, copies in ((f"{kind}_copying", True), (f"{kind}_anew", False)):
                for lang, order in self._all(group) * 5:
                    text = self._pick(kind, lang)
                    if kind == "source" and self._random.random() < 0.5:
                        text = f"```\n{text}\n```"
                    layouts = [f"{order}:\n\n{text}", f"{text}\n\n{order}", f'{order}: "{text}"']
                    turns = [self._random.choice(layouts)]
                    yield _row("instructions", workload, lang, turns, copies=copies)
                    if self._random.random() < 0.1:
                        yield _row("instructions", workload, lang, [text], order, copies)

    def conversations(self) -> Iterator[Row]:
        for workload in (MATH, CODE, CHAT):
            for lang, turn in self._all("follow_ups") * 2:
                yield _row("follow_ups", workload, lang, [*self._exchange(workload, lang), turn])
        for lang, turn in self._all("code_follow_ups") * 3:
            yield _row("follow_ups", CODE, lang, [*self._exchange(CODE, lang), turn])
        for workload in (CODE, CHAT):
            for lang, turn in self._all("edit_follow_ups") * 3:
                turns = [*self._exchange(workload, lang), turn]
                yield _row("follow_ups", workload, lang, turns, copies=True)
        for row in self._random.sample(self._questions, 200):
            before = self._exchange(self._random.choice((MATH, CODE, CHAT)), row.lang)
            turns = [*before, _text(row)]
            yield _row("new_topics", row.workload, row.lang, turns, copies=row.copies)

    def system_prompts(self) -> Iterator[Row]:
        for row in self._random.sample(self._questions, 300):
            group = self._random.choice(["systems", f"{row.workload}_systems"])
            system = self._pick(group, row.lang)
            yield _row("systems", row.workload, row.lang, [_text(row)], system, row.copies)

    def agents(self) -> Iterator[Row]:
        for lang, opening in self._all("tool_openings") * 16:
            chosen = self._random.sample(self._parts["tools"]["en"], self._random.randint(1, 5))
            tools = [tool.split("; ") for tool in chosen]
            style = self._random.choice(_TOOL_STYLES)
            listing = "\n".join(_describe(style, *tool[:3]) for tool in tools)
            system = f"{opening}\n{listing}\n\n{self._pick('tool_closings', lang)}"
            question = tools[0][3] if lang == "en" else self._question(CHAT, lang)
            turns = [f"{system}\n\n{question}"]
            if self._random.random() < 0.5:
                yield _row("agents", TOOL_USE, lang, [question], system)
                continue
            if self._random.random() < 0.2:
                call = f"Action: {tools[0][0]}\nAction Input: {question}"
                turns += [call, self._pick("observations", lang)]
            yield _row("agents", TOOL_USE, lang, turns)

    def technologies(self) -> Iterator[Row]:
        for _, technology in self._all("technologies") * 3:
            lang, template = self._random.choice(self._all("technology_questions"))
            question = template.format(technology=technology, task=self._pick("tasks", "en"))
            yield _row("technologies", CODE, lang, [question])

    def everyday_figures(self) -> Iterator[Row]:
        """Requests for advice that open as a word problem does."""
        for lang, template in self._all("everyday_figures") * 3:
            yield _row("everyday", CHAT, lang, [template.format(n=self._random.randint(2, 9))])

    def programs(self) -> Iterator[Row]:
        """Short requests that open as those for a poem or a letter do."""
        for _, technology in self._all("technologies")[:_LANGUAGES] * 3:
            request, program = self._pick("program_requests", "en"), self._pick("programs", "en")
            question = request.format(technology=technology, program=program)
            yield _row("programs", CODE, "en", [question])

    def numberings(self) -> Iterator[Row]:
        for row in self._random.sample(self._questions, 600):
            number = self._random.randrange(10 ** self._random.randint(1, 5))
            text = self._random.choice(_NUMBERINGS).format(number, _text(row))
            yield _row("numberings", row.workload, row.lang, [text], copies=row.copies)

    def _exchange(self, workload: str, lang: str | None) -> list[str]:
        reply = self._pick({MATH: "math_replies", CODE: "source", CHAT: "prose"}[workload], lang)
        return [self._question(workload, lang), f"```\n{reply}\n```" if workload == CODE else reply]

    def _question(self, workload: str, lang: str | None) -> str:
        rows = [row for row in self._questions if row.workload == workload]
        return _text(self._random.choice([row for row in rows if row.lang == lang] or rows))

    def _all(self, group: str) -> list[tuple[str, str]]:
        return [(lang, text) for lang, texts in self._parts[group].items() for text in texts]

    def _pick(self, group: str, lang: str | None) -> str:
        texts = self._parts[group]
        return self._random.choice(texts.get(lang or "en", texts["en"]))


def _describe(style: str, name: str, description: str, arguments: str) -> str:
    properties = {argument: {"type": "string"} for argument in arguments.split(", ")}
    schema = json.dumps({"type": "object", "properties": properties})
    return style.format(name=name, description=description, arguments=arguments, schema=schema)


def _text(row: Row) -> str:
    return str(row.request["messages"][0]["content"])


def _row(
    source: str,
    workload: str | None,
    lang: str | None,
    turns: list[str],
    system: str = "",
    copies: bool | None = False,
) -> Row:
    messages = [{"role": "system", "content": system}] if system else []
    for index, turn in enumerate(turns):
        messages.append({"role": "assistant" if index % 2 else "user", "content": turn})
    return Row(0, {"messages": messages}, workload, f"composed_{source}", lang, copies)


def main() -> None:
    for row in training_rows():
        fields = ("workload", "source", "lang", "copies", "weight", "request")
        print(json.dumps({name: getattr(row, name) for name in fields}))


if __name__ == "__main__":
    main()
