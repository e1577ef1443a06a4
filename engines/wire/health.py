"""Watches one engine: is it up, what does it serve, and is it making tokens?

`/health` alone is not trusted either way. An engine that is producing output is up, however
slowly it answers a probe. One that holds requests and shows no progress, in its replies or in its
counters, is asked for a single token, and is stalled if that does not come either. Its requests are
taken from it only on evidence: counters that were read, however slowly, and did not move, or else
streams that are all silent.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from engines.wire.client import Client, EngineError, Silent, Unreachable
from engines.wire.dialects import CHAT, COMPLETIONS
from engines.wire.feedback import decode
from engines.wire.lengths import LengthStatus, parse_length
from engines.wire.metrics import Counters, parse_counters
from engines.wire.streams import has_output
from engines.wire.verdicts import Verdict, judge_reply
from policies.requests import Scrape

PROBE_TIMEOUT = 5.0  # seconds
SCRAPE_TIMEOUT = 30.0  # seconds; a probe waits for the first of them, and then goes on without
MODELS_INTERVAL = 10.0  # seconds between looks at /v1/models, where LoRA adapters come and go
RELIST_TIMEOUT = 1.0  # seconds; a client waits for this look
SLOWEST_PREFILL = 500  # tokens a second; a long prompt extends the wait before a stall
BLIND_STALLS = 20  # stall timeouts for which unstreamed requests wait where no counters tell
STALLED = "it answers /health but makes no tokens"
ASLEEP = "it is asleep"
MAX_CONTEXT = 1 << 26  # tokens; far beyond any model's
_CANARIES = ((COMPLETIONS, "Hello"), (CHAT, [{"role": "user", "content": "Hello"}]))
_MAX_BRACKETS = 64  # in one field of a card, which bounds its nesting


@dataclass(frozen=True, slots=True)
class ModelCard:
    card: dict[str, Any]  # as the engine lists it
    context: int | None = None  # tokens

    @property
    def is_adapter(self) -> bool:
        return bool(self.card.get("parent"))


class Monitor:
    def __init__(
        self,
        client: Client,
        on_change: Callable[[], None],
        on_restart: Callable[[], None],
        on_scrape: Callable[[Scrape], None],
    ) -> None:
        self.problem: str | None = "it has not answered yet"  # None while it is healthy
        self.models: dict[str, ModelCard] = {}
        self.wedged = False  # its problem is one that a restart may cure
        self.counters: Counters | None = None  # the last that were read
        self.length: LengthStatus | None = None  # None without draftgate's plugin
        self.scraped_at: float | None = time.monotonic()  # when asked; None if a later try failed
        self.well_at = 0.0  # when /health was last asked and answered 200
        self.looked = asyncio.Event()  # the first probe has ended
        self.interval = 1.0  # seconds
        self.stall_timeout = 30.0  # seconds
        # Kept by whoever sends requests:
        self.output = 0  # grows whenever output arrives from this run
        self.sent = 0  # grows with each request
        self.prompts: dict[object, int] = {}  # tokens in the prompt of each open request
        self.streams = 0  # those of them whose reply is a stream
        self._client = client
        self._on_change, self._on_restart, self._on_scrape = on_change, on_restart, on_scrape
        self._wake = asyncio.Event()
        self._listening = True  # for output in streams; once between two probes is enough
        self._timeouts = 0
        self._gone = False  # its port was closed since it last answered
        self._listed_at = 0.0
        self._progress: object = None
        self._quiet_since: float | None = None  # it has owed output since then
        self._sent_before = 0
        self._canary: asyncio.Task[None] | None = None
        self._scrape: asyncio.Task[None] | None = None
        self._stalled = False

    async def run(self, until: Callable[[], bool]) -> None:
        try:
            while not until():
                self._wake.clear()
                await self.probe()
                self.looked.set()
                timer = asyncio.get_running_loop().call_later(self.interval, self._wake.set)
                await self._wake.wait()
                timer.cancel()
        finally:
            for task in (self._canary, self._scrape):
                if task:
                    task.cancel()

    def hear(self, events: bytes) -> None:
        """Take note of a stream's events. A heartbeat is no sign of life."""
        if self._listening and has_output(events):
            self.output, self._listening = self.output + 1, False

    def look_now(self, at_models: bool = False) -> None:
        self._wake.set()
        if at_models:
            self._listed_at = 0.0

    async def relist(self) -> None:
        """Read /v1/models now. A failure is left for the next probe to find."""
        with contextlib.suppress(EngineError):
            await self._list_models(RELIST_TIMEOUT)

    def expect_restart(self) -> None:
        """Another process has taken its place."""
        self.problem, self.wedged = "it has not answered since it restarted", False
        self._stalled, self._quiet_since, self.output = False, None, 0

    def ask_for_a_token(self) -> None:
        """If it comes, `output` grows. It is not asked again before the next probe."""
        self._canary = self._canary or asyncio.create_task(self._generate())

    def unreachable(self, error: Unreachable) -> None:
        """Take it out of service until a probe finds it again."""
        self._gone = True
        self._set(str(error))

    async def probe(self) -> None:
        timeout, asked = min(PROBE_TIMEOUT, self.stall_timeout), time.monotonic()
        try:
            status = (await self._client.fetch("/health", timeout=timeout)).status
            if status != 200:
                self._set(f"/health answered {status}", wedged=status >= 500)
            else:
                self.well_at = asked
                await self._await_counters()
                if self.problem or time.monotonic() - self._listed_at > MODELS_INTERVAL:
                    await self._list_models(timeout)
                self._timeouts = 0
                self._check_sleep_and_stall()
                return
        except Unreachable as error:
            self.unreachable(error)
        except EngineError as error:
            await self._await_counters()
            self._timeouts = self._timeouts + 1 if self._progress == self._signs_of_life() else 0
            if self._timeouts > 1 or self.problem:
                self._set(str(error), wedged=isinstance(error, Silent))
        self._check_progress(answering=False)

    async def _await_counters(self) -> None:
        if self._scrape is None or self._scrape.done():
            self._scrape = asyncio.create_task(self._read_counters())
            await asyncio.wait([self._scrape], timeout=1)

    async def _read_counters(self) -> None:
        asked, before = time.monotonic(), self.counters
        try:
            reply = await self._client.fetch("/metrics", timeout=SCRAPE_TIMEOUT)
        except EngineError:
            self.scraped_at = None
            return
        gone, self._gone = self._gone, False
        now = parse_counters(reply.body, None if gone else before) if reply.status == 200 else None
        self.counters, self.scraped_at = now or (None if gone else before), asked if now else None
        if reply.status == 200:  # the plugin reports even where vLLM's own figures are off
            self.length = now.length if now else parse_length(b"\n" + reply.body)
        restarted = not now.follows(before) if now and before else False
        if restarted or (gone and self.models and not (now and now.started)):
            self._listed_at, self._stalled, self._quiet_since = 0.0, False, None
            self._on_restart()
        elif now:
            self._on_scrape(now.since(before or now))

    async def _list_models(self, timeout: float) -> None:
        reply = await self._client.fetch("/v1/models", timeout=timeout)
        if reply.status != 200:
            hint = "; set its `api_key`" if reply.status in (401, 403) else ""
            raise EngineError(f"/v1/models answered {reply.status}{hint}")
        before, self.models = self.models, parse_models(reply.body)
        self._listed_at = time.monotonic()
        if _contexts(before) != _contexts(self.models) and not self.problem:
            self._on_change()

    def _check_sleep_and_stall(self) -> None:
        if self.counters and self.counters.asleep:
            self._stalled, self._quiet_since = False, None
            self._set(ASLEEP)
            if self.prompts:  # vLLM would keep them waiting until it is woken
                self._client.close("it went to sleep")
        else:
            self._check_progress(answering=True)
            self._set(STALLED if self._stalled else None, wedged=self._stalled)

    def _signs_of_life(self) -> object:
        # The cache fills during a long prefill, before any counter moves. Waiting requests that
        # are given up don't touch it.
        counters = self.counters
        return self.output, counters and (counters.generated, counters.prefilled, counters.kv_usage)

    def _check_progress(self, answering: bool) -> None:
        now, progress = time.monotonic(), self._signs_of_life()
        owing = bool(self.prompts) or self.sent != self._sent_before
        moved, self._progress, self._sent_before = progress != self._progress, progress, self.sent
        self._listening = True
        if self._canary and self._canary.done():
            self._canary = None
        if moved:
            self._stalled, self._quiet_since = False, None
        elif owing or self._quiet_since is not None:
            self._quiet_since = self._quiet_since or now
            self._judge(now - self._quiet_since, answering)

    def _judge(self, quiet: float, answering: bool) -> None:
        if answering and quiet > self.stall_timeout / 2:
            self.ask_for_a_token()
        prefill = max(self.prompts.values(), default=0) / SLOWEST_PREFILL if answering else 0
        if quiet <= self.stall_timeout + prefill:
            return
        halfway = time.monotonic() - quiet / 2
        if answering and self.scraped_at and self.scraped_at < halfway and not self._stalled:
            return  # a slow /metrics has yet to say
        self._stalled = True
        # Without counters, a full batch of long unstreamed answers looks the same as a stall.
        blind = answering and not self.scraped_at and self.streams < len(self.prompts)
        if self.prompts and (not blind or quiet > BLIND_STALLS * self.stall_timeout + prefill):
            self._client.close(f"it made no token for {quiet:.0f} s")

    async def _generate(self) -> None:
        """A proxy before the engine may answer in its place, or pass only one of the routes."""
        request = {"model": next(iter(self.models), None), "max_tokens": 1}
        for dialect, prompt in _CANARIES:
            try:
                body = json.dumps(request | {str(dialect.prompt_field): prompt}).encode()
                reply = await self._client.fetch(dialect.path, body, self.stall_timeout)
            except EngineError:
                return
            feedback = decode(reply.body)
            verdict = judge_reply(dialect, reply.status, b"", feedback)
            only_embeds = reply.status == 404 and feedback.detail
            if only_embeds or verdict in (Verdict.SERVED, Verdict.REFUSED):
                self.output += 1
                return
            if verdict is Verdict.BUSY or reply.status >= 500:
                return

    def _set(self, problem: str | None, wedged: bool = False) -> None:
        self.wedged = wedged
        if problem != self.problem:
            self.problem = problem
            self._on_change()


def parse_models(body: bytes) -> dict[str, ModelCard]:
    """Leaves out whatever could not be passed on as JSON."""
    try:
        listed = [_cleaned(card) for card in json.loads(body)["data"] if type(card) is dict]
    except (ValueError, TypeError, KeyError, RecursionError):
        listed = []
    cards = {card["id"]: card for card in listed if type(card.get("id")) is str}
    if not cards:
        raise EngineError("/v1/models lists no model")
    return {
        name: ModelCard(card, cards.get(str(card.get("parent")), card).get("max_model_len"))
        for name, card in cards.items()
    }


def _cleaned(card: dict[str, Any]) -> dict[str, Any]:
    context = card.get("max_model_len")
    if context is not None and not (type(context) is int and 0 < context <= MAX_CONTEXT):
        card["max_model_len"] = None
    return {name: value for name, value in card.items() if _is_json([name, value])}


def _is_json(value: Any) -> bool:
    """Python's parser also takes NaN, infinities and lone surrogates."""
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return False
    return text.count(b"[") + text.count(b"{") <= _MAX_BRACKETS


def _contexts(models: dict[str, ModelCard]) -> dict[str, int | None]:
    return {name: model.context for name, model in models.items()}
