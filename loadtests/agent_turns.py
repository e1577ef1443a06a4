"""How well an agent's next acceptance is predicted, on a real engine that drafts by n-gram.

    python -m loadtests.agent_turns replies.jsonl --engine http://127.0.0.1:8001

In each turn the user asks for an edit or for prose, a tool returns a function of this project, and
the model answers. Half of the conversations keep to one kind of request; the others draw each anew.
Without --engine, it judges the replies that the file has. Each is predicted from those before it.
"""

import argparse
import ast
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from statistics import fmean, stdev
from typing import Any

import httpx

from engines.wire.feedback import Exchange, decode, outcome_of
from gateway.config.classifiers import load_classifier
from policies.estimation.acceptance import Means
from policies.requests import TOOL_USE
from policies.routing.conversations import MEMORY

Json = dict[str, Any]

_TURNS = 4
_SYSTEM = "You are a coding agent. Use the tools to read files, and then do what the user asks."
_TOOLS = [{"type": "function", "function": {"name": "read_file", "parameters": {"type": "object"}}}]
_ASKS = {  # model-written
    True: (
        "Rewrite {} with type hints, and show the whole file.",
        "Rename the function in {} to `run`, and give me the updated code.",
        "Add a docstring to the function in {}.",
        "Fix the typos in {} and print the corrected file.",
        "Refactor {} so that it logs its result.",
        "Change {} to return None on errors. Keep the rest as it is.",
    ),
    False: (
        "Explain in plain words what {} does.",
        "Why might someone have written {} this way? No code, please.",
        "Summarize {} for a manager in three sentences.",
        "What could go wrong when {} runs in production?",
        "Describe how you would test {}, in prose.",
        "Is {} easy to understand? Give me your opinion.",
    ),
}


def functions() -> list[str]:
    found = []
    for path in sorted((Path(__file__).parent.parent / "policies").rglob("*.py")):
        nodes = ast.walk(ast.parse(path.read_text()))
        found += [ast.unparse(node) for node in nodes if isinstance(node, ast.FunctionDef)]
    return [text for text in found if 200 < len(text) < 380]


def converse(http: httpx.Client, model: str, files: list[str], number: int) -> list[Json]:
    rng, turns = Random(number), []
    messages: list[Json] = [{"role": "system", "content": _SYSTEM}]
    edits = rng.random() < 0.5
    for turn in range(_TURNS):
        edits = edits if number % 2 else rng.random() < 0.5
        name = f"module_{number}_{turn}.py"
        function = {"name": "read_file", "arguments": json.dumps({"path": name})}
        call = {"id": name, "type": "function", "function": function}
        messages += [
            {"role": "user", "content": rng.choice(_ASKS[edits]).format(name)},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": name, "content": rng.choice(files)},
        ]
        request = {"model": model, "messages": [*messages], "tools": _TOOLS}
        options = {"temperature": 0, "max_tokens": 56}
        reply = http.post("/v1/chat/completions", json=request | options).raise_for_status()
        messages.append(
            {"role": "assistant", "content": reply.json()["choices"][0]["message"]["content"] or ""}
        )
        outcome = outcome_of(decode(reply.content), Exchange(reply.elapsed.total_seconds()))
        if outcome and outcome.steps:
            steps = outcome.steps / (outcome.output_tokens - 1)
            known = {"conversation": number, "turn": turn, "edits": edits, "steps": steps}
            turns.append(known | {"request": request})
    return turns


def errors(turns: list[Json], traits: Callable[[Json], int], memory: float) -> Iterator[float]:
    """Of steps a token, as a share. `memory` is the power of the conversation's last surprise."""
    means, surprises = Means(), dict[int, float]()
    for turn in sorted(turns, key=lambda each: (each["conversation"] // 8, each["turn"])):
        own = traits(turn)
        usual, _ = means.expect(TOOL_USE, own, 1.0)
        expected = min(usual * surprises.get(turn["conversation"], 1.0) ** memory, 1.0)
        yield abs(expected / turn["steps"] - 1)
        surprises[turn["conversation"]] = turn["steps"] / usual
        means.add(TOOL_USE, own, turn["steps"], 1.0)


def judge(turns: list[Json]) -> None:
    classify = load_classifier().classify
    ways: dict[str, Callable[[Json], int]] = {
        "no traits": lambda turn: 0,
        "the classifier's traits": lambda turn: classify(turn["request"]).traits,
        "the true kind": lambda turn: turn["edits"],
    }
    for edits in (True, False):
        own = [turn for turn in turns if turn["edits"] == edits]
        marked = sum(bool(classify(turn["request"]).traits) for turn in own)
        length = 1 / fmean(turn["steps"] for turn in own)
        print(f"edits={edits}: {len(own)} turns, {length:.2f} tokens a step, {marked} with a trait")
    print("\n| predicted from | memory | mean error | change, and its standard error |")
    print("|---|--:|--:|--:|")
    base = list(errors(turns, ways["no traits"], 0))
    for name, traits in ways.items():
        for memory in (0, MEMORY, 1):
            found = list(errors(turns, traits, memory))
            changes = [new - old for new, old in zip(found, base, strict=True)]
            change = f"{fmean(changes):+.1%} ± {stdev(changes) / len(changes) ** 0.5:.1%}"
            print(f"| {name} | {memory} | {fmean(found):.1%} | {change} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("replies", type=Path)
    parser.add_argument("--engine", metavar="URL")
    parser.add_argument("--conversations", type=int, default=32)
    flags = parser.parse_args()
    if flags.engine:
        with (
            httpx.Client(base_url=flags.engine, timeout=600, trust_env=False) as http,
            ThreadPoolExecutor(8) as threads,
            flags.replies.open("w") as file,
        ):
            model, files = http.get("/v1/models").json()["data"][0]["id"], functions()
            numbers = range(flags.conversations)
            for turns in threads.map(lambda number: converse(http, model, files, number), numbers):
                print(*map(json.dumps, turns), sep="\n", file=file, flush=True)
    judge([json.loads(line) for line in flags.replies.read_text().splitlines() if line])


if __name__ == "__main__":
    main()
