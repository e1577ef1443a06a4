"""How much a request asks for, on any route, estimated without the tokenizer."""

from collections.abc import Mapping
from typing import Any

import msgspec

from engines.wire.dialects import BATCH, COMPLETIONS, GENERATE, MESSAGES, Dialect
from policies.prefixes import Prefixes, measure_bare, measure_batch, measure_turns

# The estimate is about a token for four bytes. Digits and rare scripts can take three times as
# many, and padding far fewer, but the engine has the last word on those.
_MOST_TOKENS, _FEWEST_TOKENS = 3.0, 0.5
_MAX_SEQUENCES = 1 << 14  # vLLM's own limit on `n`
_BILLING = "x-anthropic-billing-header"
_USUAL_ANSWER = 256  # tokens
_BYTES_PER_EMBEDDING = 8192  # a token of `prompt_embeds`: 3,072 values of 2 bytes, in base64


class Size(msgspec.Struct, frozen=True, gc=False):
    prompt_tokens: int = 0  # of all prompts together
    prompts: int = 1
    sequences: int = 1  # `n`, times the prompts
    max_tokens: int | None = None  # of one sequence
    least_context: int = 0  # tokens that its longest sequence needs
    most_context: int = 0
    prefixes: Prefixes = ()

    @property
    def deposit(self) -> int:
        """Tokens that a key pays in advance: for its prompts, and for answers beyond the first."""
        answer = min(self.max_tokens or _USUAL_ANSWER, _USUAL_ANSWER)
        return self.prompt_tokens + (self.sequences - 1) * answer


def size_of(fields: Mapping[str, Any], dialect: Dialect, body_size: int) -> Size:
    """Only the route's own fields count, as vLLM ignores those of the others."""
    field = dialect.prompt_field
    if field is None:
        return _of_lists(fields, dialect.lists, body_size // 4)
    if not dialect.generates and field not in fields:
        field = "messages"
    elif dialect is MESSAGES:
        fields = _as_rendered(fields)
    prompt = fields.get(field)
    bare = (
        dialect is COMPLETIONS
        or dialect is GENERATE
        or (field == "input" and not dialect.generates)
    )
    tokens, prefixes = measure_bare(fields, prompt) if bare else measure_turns(fields, prompt)
    prompts, longest, exact = 1, tokens, False
    if dialect is BATCH and type(prompt) is list and prompt:
        measured = [measure_turns(fields, each) for each in prompt[:_MAX_SEQUENCES]]
        sizes, prefixes = [size for size, _ in measured], measured[0][1]
        prompts, tokens, longest = len(sizes), sum(sizes), max(sizes)
    elif bare:
        if type(prompt) is list and prompt:
            prompts, tokens, longest = measure_batch(prompt)
            exact = type(prompt[0]) is not str
        if embeds := fields.get("prompt_embeds"):
            more, size, most = measure_batch(embeds if type(embeds) is list else [embeds])
            prompts, exact = more + (prompts if prompt else 0), False
            tokens += size * 4 // _BYTES_PER_EMBEDDING
            longest = max(longest, most * 4 // _BYTES_PER_EMBEDDING)
    least, most = int(longest * _FEWEST_TOKENS), int(longest * _MOST_TOKENS)
    if exact:
        least = most = longest
    if fields.get("truncate_prompt_tokens") is not None:
        least = 0
    if not dialect.generates:
        return Size(tokens, prompts, 1, None, least, most)
    if dialect is GENERATE:
        fields = options if type(options := fields.get("sampling_params")) is dict else {}
    max_tokens = _positive(fields, *dialect.max_tokens_fields)
    n = _positive(fields, "n") if dialect.takes_n else None
    sequences = min((n or 1) * prompts, _MAX_SEQUENCES)
    output = max_tokens or 1
    return Size(tokens, prompts, sequences, max_tokens, least + output, most + output, prefixes)


def _of_lists(fields: Mapping[str, Any], names: tuple[str, ...], tokens: int) -> Size:
    """Each entry of the longest list is a prompt. The rest of the body is a query for them all."""
    lists = [each for name in names if type(each := fields.get(name)) in (list, dict) and each]
    if not lists:
        return Size(tokens)
    longest = max(lists, key=len)
    prompts = measure_batch(longest)[0] if type(longest) is list else len(longest)
    if type(longest) is list and type(longest[0]) is dict:
        prompts = len(longest)
    query = fields.get("query") or fields.get("queries") or fields.get("text_1")
    repeated = measure_bare(fields, query)[0] if type(query) is str else 0
    return Size(tokens + (prompts - 1) * repeated, prompts)


def _as_rendered(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """vLLM joins a system prompt's blocks, less Claude Code's header, which is new at each turn."""
    rendered = dict(fields)
    if type(system := fields.get("system")) is list:
        rendered["system"] = _system_text(system)
    if type(messages := fields.get("messages")) is list:
        rendered["messages"] = turns = []
        for turn in messages:
            if type(turn) is not dict or turn.get("role") != "system":
                turns.append(turn)
            elif text := _system_text(turn.get("content")):
                turns.append({"role": "system", "content": text})
    return rendered


def _system_text(content: Any) -> str:
    blocks = content if type(content) is list else [{"text": content}]
    texts = [block.get("text") for block in blocks if type(block) is dict]
    return "".join([text for text in texts if type(text) is str and not text.startswith(_BILLING)])


def _positive(fields: Mapping[str, Any], *names: str) -> int | None:
    """The first that is set. vLLM also takes 8.0 and "8" for 8."""
    for name in names:
        if (value := fields.get(name)) is not None:
            try:
                if (number := int(value if type(value) is int else float(value))) > 0:
                    return min(number, 1 << 31)
            except (TypeError, ValueError, OverflowError):
                pass
    return None
