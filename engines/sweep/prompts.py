"""Which prompts a round gets, and the request that each becomes."""

import hashlib
import json
import secrets
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from engines.sweep.journal import Conditions
from engines.wire.dialects import CHAT, COMPLETIONS, Dialect
from policies.requests import WORKLOADS

# Fewer would leave most of a round to its ragged end, when the batch is no longer full.
REQUESTS_PER_SLOT = 4
MIN_REQUESTS = 16

_LIMITS = ("max_tokens", "max_completion_tokens")
# These would change what is measured, or tie a request to an engine that served it before.
_DROPPED = (*_LIMITS, "n", "best_of", "echo", "kv_transfer_params", "request_id")


@dataclass(frozen=True, slots=True)
class SweepRequest:
    """One request, ready to send."""

    prompt: int
    dialect: Dialect
    body: bytes
    greedy: bool


@dataclass(frozen=True, slots=True)
class PromptSet:
    name: str
    dataset: str  # the files that its prompts came from
    requests: tuple[Mapping[str, Any], ...]  # chat or text completions, already shuffled

    def to_send(
        self,
        model: str,
        start: int,
        count: int,
        max_tokens: int,
        temperature: float | None,
        simulated: bool = False,
    ) -> Iterator[SweepRequest]:
        """`count` requests from prompt `start` on, going round again where prompts run out.

        Each lap has its own cache salt: a prompt never finds itself in the prefix cache, while
        prompts that share a system message still share its blocks, as they would in service.
        """
        salt = secrets.token_hex(8)
        for offset in range(count):
            prompt = (start + offset) % len(self.requests)
            body = _body(self.requests[prompt], max_tokens, temperature)
            body |= {"model": model, "cache_salt": f"{salt}-{offset // len(self.requests)}"}
            if simulated and self.name in WORKLOADS:  # the emulator can't tell from the text
                body.setdefault("simulated", {"workload": self.name})
            dialect = CHAT if "messages" in body else COMPLETIONS
            yield SweepRequest(prompt, dialect, json.dumps(body).encode(), body["temperature"] == 0)

    def has_greedy(self, count: int, temperature: float | None) -> bool:
        """Whether any of the first `count` prompts is answered greedily."""
        return any(_temperature(each, temperature) == 0 for each in self.requests[:count])


def round_size(conditions: Conditions, concurrency: int) -> int:
    return max(
        conditions.requests or max(MIN_REQUESTS, REQUESTS_PER_SLOT * concurrency), concurrency
    )


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def digest_prompts(workloads: Iterable[PromptSet]) -> str:
    return digest([[each.name, *map(digest, each.requests)] for each in workloads])


def _temperature(request: Mapping[str, Any], override: float | None) -> Any:
    return (request.get("temperature") or 0) if override is None else override


def _body(request: Mapping[str, Any], max_tokens: int, temperature: float | None) -> dict[str, Any]:
    own = [request[name] for name in _LIMITS if type(request.get(name)) is int]
    limit = min([max_tokens, *own])
    body = {name: value for name, value in request.items() if name not in _DROPPED}
    if type(body.get("min_tokens")) is int:
        body["min_tokens"] = min(body["min_tokens"], limit)
    return body | {
        "max_tokens": limit,
        "temperature": _temperature(request, temperature),
        "stream": True,
        "stream_options": {"include_usage": True},
        "return_token_ids": True,  # parsers cut text differently when tokens come in bursts
    }
