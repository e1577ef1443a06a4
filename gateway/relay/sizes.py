"""How much a request asks for, on any route, estimated without the tokenizer."""

from collections.abc import Mapping
from typing import Any

import msgspec

from engines.wire.dialects import COMPLETIONS, EMBEDDINGS, Dialect
from policies.prefixes import Prefixes, measure_bare, measure_batch, measure_turns

# The estimate is about a token for four bytes. Digits and rare scripts can take three times as
# many, and padding far fewer, but the engine has the last word on those.
_MOST_TOKENS, _FEWEST_TOKENS = 3.0, 0.5
_MAX_SEQUENCES = 1 << 14  # vLLM's own limit on `n`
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
        return Size(body_size // 4)
    if dialect is EMBEDDINGS and field not in fields:
        field = "messages"
    prompt = fields.get(field)
    bare = dialect is COMPLETIONS or (dialect is EMBEDDINGS and field == "input")
    tokens, prefixes = measure_bare(fields, prompt) if bare else measure_turns(fields, prompt)
    prompts, longest, exact = 1, tokens, False
    if bare:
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
    max_tokens = _positive(fields, *dialect.max_tokens_fields)
    n = _positive(fields, "n") if dialect.usage_on_request else None  # only OpenAI's older APIs
    sequences = min((n or 1) * prompts, _MAX_SEQUENCES)
    output = max_tokens or 1
    return Size(tokens, prompts, sequences, max_tokens, least + output, most + output, prefixes)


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
