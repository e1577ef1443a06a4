"""The options by which `status` and `advise` name engines and a time."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated
from urllib.parse import urlsplit

import typer
import uvloop

from engines.files import printable
from gateway.cli.console import option
from gateway.cli.observing.engines import Observed, parse_engine, scrape
from gateway.cli.observing.prometheus import read_range
from gateway.cli.remote import NoGateway
from gateway.errors import UsageError

MAX_SECONDS = 400 * 86_400

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_PAST = 3600.0  # seconds that are read from a Prometheus, unless a range is given

Engines = Annotated[
    list[str] | None,
    option("[METHOD=]URL...", "Read these engines' /metrics, with no gateway.", "--engine"),
]
More = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")]
Seconds = Annotated[
    float | None, option("N", "With --engine or --prometheus: how long to look.", default=False)
]
Prometheus = Annotated[str | None, option("URL", "Read the engines' past from a Prometheus.")]
Since = Annotated[
    str | None, option("TIME", "With --prometheus: like 6h or 2026-03-01T09:00.", default="1h")
]
Until = Annotated[str | None, option("TIME", "With --prometheus: likewise.", default="now")]
Match = Annotated[str | None, option("LABELS", 'With --prometheus: like job="vllm".')]


@dataclass(frozen=True, slots=True)
class Look:
    engines: Sequence[str]
    seconds: float | None
    prometheus: str | None
    since: str | None
    until: str | None
    match: str | None

    def __post_init__(self) -> None:
        if not self.prometheus and (self.since or self.until or self.match):
            raise UsageError("--since, --until and --match are for --prometheus URL")
        if self.seconds is not None and not self:
            raise UsageError("--seconds is for --engine URL or --prometheus URL")
        if self.seconds is not None and not 0.1 <= self.seconds <= MAX_SECONDS:
            raise UsageError(f"--seconds must be from 0.1 to {MAX_SECONDS}")
        if self.seconds and self.since:
            raise UsageError("give --seconds or --since, not both")

    def __bool__(self) -> bool:
        return bool(self.engines or self.prometheus)

    def take(self, usual: float) -> tuple[list[Observed], float]:
        """The engines, and the seconds that were looked at. Raises NoGateway if none is there."""
        named = dict(map(parse_engine, self.engines))
        if not self.prometheus:
            engines, seconds = [Observed(*each) for each in named.items()], self.seconds or usual
            uvloop.run(scrape(engines, seconds))
            if not any(each.counters for each in engines):
                problems = "; ".join(f"{each.name}: {each.problem}" for each in engines[:5])
                raise NoGateway(printable(f"can't read {problems}"))
            return engines, seconds
        now = time.time()
        end = _time("--until", self.until, now) if self.until else now
        start = _time("--since", self.since, now) if self.since else end - (self.seconds or _PAST)
        if not 1 <= end - start <= MAX_SECONDS:
            raise UsageError("--since must be before --until, by a second to 400 days")
        engines = read_range(self.prometheus, self.match or "", start, end)
        if addresses := {urlsplit(url).netloc: setting for url, setting in named.items()}:
            engines = [each for each in engines if each.name in addresses]
            for each in engines:
                each.declared = addresses[each.name]
        if not engines:
            which = " with these addresses as their `instance`" * bool(named)
            raise NoGateway(f"that Prometheus has no vLLM series{which} in that time")
        return engines, max(each.work.seconds for each in engines)


def _time(flag: str, text: str, now: float) -> float:
    """So long ago, seconds since 1970, or a date and time: local, unless it names its zone."""
    text = text.strip().lower()
    if ago := re.fullmatch(r"(?:now)?-?([0-9]{1,9}(?:\.[0-9]+)?) ?([smhdw])", text):
        return now - float(ago[1]) * _UNITS[ago[2]]
    if text == "now" or re.fullmatch(r"[0-9]{10}(\.[0-9]+)?", text):
        return now if text == "now" else float(text)
    try:
        return datetime.fromisoformat(text.upper()).timestamp()
    except (ValueError, OverflowError):
        raise UsageError(
            f"{flag} takes a time like 90m, 7d or 2026-03-01T09:00, not {text!r}"
        ) from None
