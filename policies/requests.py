"""What the policies know about a request: before it is sent, and once it is answered."""

from dataclasses import dataclass
from enum import IntFlag, StrEnum

import msgspec

MATH = "math"
CODE = "code"
CHAT = "chat"
TOOL_USE = "tool_use"
WORKLOADS = (MATH, CODE, CHAT, TOOL_USE)
UNCLASSIFIED = "unclassified"  # of requests that reached the engines without passing the gateway


class Traits(IntFlag):
    """What moves acceptance within a workload."""

    NONE = 0
    COPIES = 1  # the answer will repeat much of the prompt
    NON_ENGLISH = 2
    HOT = 4  # sampled at a high temperature


class Label(msgspec.Struct, frozen=True, gc=False):
    """The classifier's verdict on one request."""

    workload: str
    traits: Traits = Traits.NONE


def canonical_name(text: str) -> str:
    """Spell a name as draftgate does, so that `Tool-Use` and `tool use` are `tool_use`."""
    return "_".join(text.lower().replace("-", " ").split())


# Figures beyond these cannot be true. Each is well above the largest that vLLM is run with.
MAX_DRAFT_LENGTH = 128
MAX_SEQUENCES = 100_000  # on one engine
MAX_TOKENS = 10**10  # in one KV cache, or counted in one reply or scrape
MAX_SECONDS = 1e6

Prefixes = tuple[tuple[int, int], ...]  # (hash, tokens) of ever longer starts of a prompt


class Request(msgspec.Struct, frozen=True, gc=False):
    """A request waiting for an engine."""

    id: str
    model: str
    workload: str
    traits: Traits = Traits.NONE
    prompt_tokens: int = 0  # of one prompt, estimated without the tokenizer
    max_tokens: int | None = None
    sequences: int = 1  # `n`, times the number of prompts
    prefixes: Prefixes = ()
    key: str | None = None  # the API key's name
    prompts: int = 1
    priority: int = 0  # the lowest number goes first


class Source(StrEnum):
    """Where knowledge of an engine's acceptance comes from, best first."""

    REPLY = "per_request"  # the engine's own count, in the reply
    CHUNKS = "stream_chunks"  # about one chunk a step
    COUNTERS = "engine_metrics"  # the engine's /metrics, which mixes all workloads
    TIMINGS = "timings"  # the gateway's clock alone


class Acceptance(msgspec.Struct, frozen=True, gc=False):
    """Counts of draft tokens, for one reply or between two scrapes of /metrics."""

    drafts: int  # steps that had a draft
    drafted: int  # of their tokens, those that were verified
    accepted: int
    per_position: tuple[int, ...]  # entry i: drafts of which more than i tokens were accepted

    @property
    def is_plausible(self) -> bool:
        counts = self.per_position
        return (
            0 <= self.accepted <= self.drafted <= MAX_TOKENS
            and 0 <= self.drafts <= MAX_TOKENS
            and len(counts) <= MAX_DRAFT_LENGTH
            and (not counts or (min(counts) >= 0 and max(counts) <= self.drafts))
        )


class Outcome(msgspec.Struct, frozen=True, gc=False):
    """What a complete reply showed. None stands for a figure that it did not carry."""

    output_tokens: int  # of all sequences together
    elapsed: float  # seconds from sending to the last byte, by the gateway's clock
    source: Source = Source.TIMINGS  # of `steps`
    steps: int | None = None  # decode steps after the first token
    acceptance: Acceptance | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    queue_time: float | None = None  # seconds
    prefill_time: float | None = None  # seconds to the first token; without `queue_time` if known
    decode_time: float | None = None  # seconds from the first token to the last


@dataclass(frozen=True, slots=True)
class Scrape:
    """One look at an engine's /metrics. Counts cover the time since the look before."""

    running: int | None  # None where a gauge is missing or cannot be true
    waiting: int | None
    kv_usage: float | None  # 0 to 1
    kv_capacity: int | None = None  # tokens
    generated: int = 0  # tokens
    prefilled: int = 0  # tokens
    preemptions: int = 0
    acceptance: Acceptance | None = None  # None where the engine has no speculation counters
    length_mode: str = "fixed"  # or "live" or "pinned", as draftgate's plugin reports it
    mean_length: float | None = None  # the plugin's recent mean draft length
