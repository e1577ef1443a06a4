"""What is known of an engine from a series of its /metrics pages, and how to get them from it."""

import asyncio
import contextlib
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from engines.launch import catalog
from engines.launch.catalog import canonical_method
from engines.wire.client import Client, EngineError
from engines.wire.metrics import Counters, parse_counters
from gateway.config.engines import engine_url
from gateway.errors import UsageError
from policies.accounting.work import Totals, Work, summed
from policies.lengths.control import FIXED
from policies.requests import Acceptance
from policies.settings import INFERRED, PLAIN, Setting

_DECLARED = re.compile(r"([A-Za-z][\w-]*?)(?:-([1-9]\d{0,2}))?=(.*)")
_MODEL = re.compile(rb'\nvllm:[^\n]*model_name="((?:[^"\\\n]|\\.){1,256})"')
_INTERVAL = 1.0  # seconds between pages, as in the gateway
_MOST_PAGES = 600  # of one engine
_TIMEOUT = 10.0  # seconds


@dataclass(slots=True)
class Observed:
    """One engine. Its stretches of work are numbered as those of the engines read with it."""

    name: str  # its address
    declared: Setting | None = None
    counters: Counters | None = None  # the last
    works: dict[int, Work] = field(default_factory=dict)
    problem: str | None = None
    since_start: bool = False  # it was idle, so `works` has all that it did since it started
    _time: float = 0.0

    def read(self, page: bytes, now: float, number: int) -> None:
        before, after = self.counters, parse_counters(page)
        if after is None:
            self.problem = "it has no vLLM /metrics; name an engine, not a gateway"
            return
        if before and after.follows(before) and before.complete and after.complete:
            self.works[number] = (
                Work.between(before.totals, after.totals, now - self._time) or Work()
            )
        self.counters, self.problem, self._time = after, None, now

    def fall_back_on_totals(self) -> None:
        if self.counters and self.counters.generated and not self.work.tokens:
            now = replace(self.counters.totals, running=0, waiting=0)
            start = Totals(acceptance=Acceptance(0, 0, 0, ()))
            work = Work.between(start, now, now.decode_seconds + now.first_token_seconds)
            self.works, self.since_start = {0: work or Work()}, True

    @property
    def work(self) -> Work:
        return summed(self.works.values())

    @property
    def model(self) -> str | None:
        found = self.counters and _MODEL.search(b"\n" + self.counters.page)
        return re.sub(r"\\(.)", r"\1", found[1].decode(errors="replace")) if found else None

    @property
    def setting(self) -> Setting:
        """An engine tells its length, but never its method."""
        if not (self.counters and (counts := self.counters.acceptance)):
            return Setting()
        live = self.counters.length is not None and self.counters.length.mode != FIXED
        named = self.declared if self.declared and self.declared.speculates else Setting(INFERRED)
        return replace(named, length=len(counts.per_position) or named.length, live=live)


def parse_engine(text: str) -> tuple[str, Setting | None]:
    """`URL`, `METHOD=URL` or `METHOD-LENGTH=URL`."""
    declared, url = None, text
    if match := _DECLARED.fullmatch(text.strip()):
        name, length, url = match.groups()
        if (name.lower(), length) == ("eagle", "3"):  # the method's own name, not a length
            name, length = "eagle3", None
        method = catalog.launched_method(canonical_method(name))
        declared = Setting() if method == PLAIN else Setting(method, int(length or 0))
    try:
        return engine_url(url).removesuffix("/metrics"), declared
    except ValueError as error:
        raise UsageError(f"--engine: {error}") from None


async def scrape(engines: Sequence[Observed], seconds: float) -> None:
    """Read their pages for so long. Nothing else is asked of them."""
    count = min(max(round(seconds / _INTERVAL), 1), _MOST_PAGES)
    began = time.monotonic()

    async def follow(engine: Observed) -> None:
        with contextlib.closing(Client(engine.name)) as client:
            for number in range(count + 1):
                await asyncio.sleep(began + seconds * number / count - time.monotonic())
                try:
                    asked = time.monotonic()
                    engine.read(
                        (await client.fetch("/metrics", timeout=_TIMEOUT)).body, asked, number
                    )
                except EngineError as error:
                    engine.problem = str(error)
                if engine.problem and (not engine.counters or time.monotonic() > began + seconds):
                    return
        engine.fall_back_on_totals()

    await asyncio.gather(*map(follow, engines))
