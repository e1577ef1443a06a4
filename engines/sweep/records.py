"""What a sweep keeps of its measurements. No prompt's or answer's text is among it."""

from typing import Any, Literal

from msgspec import Struct

from policies.requests import Acceptance
from policies.settings import Setting

FORMAT_VERSION = 1  # of the journal and of the CSV
UNKNOWN = "unknown"  # a running engine's method, or hardware, that nobody named
GREEDY_CHECK = 0  # the concurrency of a round that is run only to compare its answers

Source = Literal["per_request", "engine_metrics", "stream_chunks", ""]


class Conditions(Struct, frozen=True):
    """What must stay the same for rounds to be compared. It opens the journal."""

    target: str
    prompts: str  # a digest of them all
    max_tokens: int
    temperature: float | None  # None: each prompt's own
    requests: int | None  # in a round; None: it follows from the concurrency
    repeats: int
    format_version: int = FORMAT_VERSION


class Engine(Struct, frozen=True, tag="engine"):
    """A subject as it was found once it ran."""

    name: str
    identity: str
    speculative: dict[str, Any] | None
    hardware: str
    simulated: bool
    kv_cache_tokens: int | None

    @property
    def setting(self) -> Setting:
        return Setting.from_config(self.speculative)


class Answer(Struct, frozen=True, omit_defaults=True):
    prompt: int  # its place among the workload's prompts
    prompt_tokens: int
    tokens: int
    first_token: float  # seconds after sending
    decode_time: float  # seconds from the first token to the last
    steps: int | None = None
    acceptance: Acceptance | None = None
    # Digests of a greedy answer and of its start, after `ids:` or `text:` for what was digested.
    output: str | None = None
    opening: str | None = None


class Round(Struct, frozen=True, tag="round"):
    name: str  # the subject's
    workload: str
    dataset: str
    concurrency: int
    repeat: int
    seconds: float
    answers: list[Answer]
    refused: int = 0  # requests
    refusal: str = ""  # the engine's words for the first of them
    counted: Acceptance | None = None  # by the engine's /metrics
    other_traffic: bool = False  # the engine made tokens for someone else meanwhile
    gpu_memory_mb: int | None = None

    @property
    def key(self) -> tuple[str, str, int, int]:
        return self.name, self.workload, self.concurrency, self.repeat

    @property
    def tokens(self) -> int:
        return sum(answer.tokens for answer in self.answers)


Record = Engine | Round
