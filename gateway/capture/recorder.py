"""Chooses the calls to capture, and hands the finished ones to a thread that writes them."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from random import random
from typing import Any

import msgspec

from engines.wire.dialects import CHAT, COMPLETIONS, RESPONSES
from gateway.capture.files import Files, SteadyClock
from gateway.capture.records import VERSION, Record
from gateway.config import Config
from gateway.errors import Warn
from gateway.pool.fleet import Fleet
from gateway.relay.bodies import edit_body
from gateway.relay.calls import Call, Result
from gateway.relay.decoding import Decoder
from gateway.relay.taps import ASK, ASK_RESPONSES, ResponsesTap, Tap, can_tap
from policies.requests import Outcome, Request
from policies.settings import Setting

OPT_OUT = "x-draftgate-capture"
MAX_BODY = 8 << 20  # bytes; about two million tokens
MAX_BACKLOG = 64 << 20  # bytes that may wait for the disk
INTERVAL = 0.25  # seconds between writes
PAUSE = 10.0  # seconds without capture after a failure

_IDLE_INTERVAL = 2.0  # seconds between looks for expired files, when there is nothing to write
_LAST_WRITE = 5.0  # seconds that a stopping gateway waits for the disk
_ALWAYS = "always"  # overrules `store: false`, which Codex CLI sends with every request
_CONSENT = ("on", "true", "yes", "1", _ALWAYS)  # any other value opts out, so a misspelling is safe
_TAPS = {CHAT: (ASK, Tap), COMPLETIONS: (ASK, Tap), RESPONSES: (ASK_RESPONSES, ResponsesTap)}
# These say who asked, or how the reply travels. A replay needs neither.
_NOT_KEPT = {
    *("user", "metadata", "safety_identifier", "prompt_cache_key", "cache_salt", "request_id"),
    *("stream", "stream_options", ASK, ASK_RESPONSES, "client_metadata"),
}


@dataclass(frozen=True, slots=True)
class _Finished:
    tap: Tap
    request: Request
    outcome: Outcome
    engine: str | None
    setting: Setting | None
    time: float


class Recorder:
    def __init__(self, fleet: Fleet, decoder: Decoder, warn: Warn) -> None:
        self.sample = 0.0  # the share of calls to consider; 0 while capture is off or stopped
        self.counts: Counter[str] = Counter()  # of calls: captured, or skipped for each reason
        self._fleet = fleet
        self._decoder = decoder
        self._warn = warn
        self._files: Files | None = None
        self._clock = SteadyClock()
        self._private_keys: set[str] = set()
        self._backlog: list[_Finished] = []
        self._backlog_size = 0
        self._problem: str | None = None
        self._next_look = 0.0

    def configure(self, config: Config) -> None:
        self._private_keys = {key.name for key in config.auth.api_keys if not key.capture}
        section = config.capture
        if not self._files or self._files.config != section:
            self._files = Files(section) if section.directory else None
            self.sample = section.sample if self._files else 0.0
            self._next_look = 0.0
            self._report(None)

    async def consider(self, call: Call) -> None:
        """Give a share of calls a tap, and ask the engine for their token ids."""
        if random() >= self.sample or not self._files or not call.request:
            return
        workloads = self._files.config.workloads
        if not call.dialect.generates or (workloads and call.request.workload not in workloads):
            return
        if reason := await self._attach(call):
            self.counts[reason] += 1

    def finish(self, call: Call) -> None:
        """Take a tapped call that has ended."""
        tap, request, outcome = call.tap, call.request, call.outcome
        if not tap or not request or not self._files:
            return
        if request.key in self._private_keys:  # since a reload
            self.counts["opted_out"] += 1
        elif call.result is not Result.OK:
            self.counts["unfinished"] += 1
        elif not outcome:
            self.counts["incomplete_ids"] += 1
        elif not self.sample or self._backlog_size + tap.size > MAX_BACKLOG:
            self.counts["not_written"] += 1
        else:
            upstream = self._fleet.upstreams.get(call.engine or "")
            setting = upstream.endpoint.setting if upstream else None
            self._backlog.append(
                _Finished(tap, request, outcome, call.engine, setting, time.time())
            )
            self._backlog_size += tap.size

    async def run(self) -> None:
        thread = ThreadPoolExecutor(1, "capture")  # its own, since a disk can hang
        try:
            while True:
                if self._backlog or time.monotonic() >= self._next_look:
                    await asyncio.shield(self._flush(thread))
                await asyncio.sleep(INTERVAL)
        finally:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._flush(thread), _LAST_WRITE)
            thread.shutdown(wait=False)

    def describe(self, counts: Mapping[str, int]) -> dict[str, Any]:
        """`counts` are those of all the workers."""
        files = self._files
        return {
            "status": "off" if not files else "stopped" if self._problem else "on",
            "problem": self._problem,
            "directory": str(files.directory) if files else None,
            "sample": files.config.sample if files else 0,
            "size": files.size if files else 0,
            "captured": counts.get("captured", 0),
            "skipped": {reason: count for reason, count in counts.items() if reason != "captured"},
        }

    async def _attach(self, call: Call) -> str | None:
        """Returns the reason, if the call gets no tap."""
        wish = call.headers.get(OPT_OUT, "on").strip().lower()
        if wish not in _CONSENT or (call.key and call.key.name in self._private_keys):
            return "opted_out"
        if call.dialect not in _TAPS or sum(map(len, call.body)) > MAX_BODY:
            return "unsupported"
        ask, tap = _TAPS[call.dialect]
        reason, asked = await self._decoder.run(call.body, _fitness, ask, wish == _ALWAYS)
        if reason:
            return reason
        if not asked:
            call.body = edit_body(call.body, {ask: True}) or call.body
        call.tap = tap(call.body, hide=not asked)
        return None

    async def _flush(self, thread: ThreadPoolExecutor) -> None:
        files, batch = self._files, self._backlog
        self._backlog, self._backlog_size = [], 0
        if not files:
            return
        self._next_look = time.monotonic() + _IDLE_INTERVAL
        loop = asyncio.get_running_loop()
        try:
            counts = await loop.run_in_executor(thread, _write, files, batch, self._clock)
        except OSError as error:
            self.counts += Counter(not_written=len(batch))
            if files is self._files:
                self.sample, self._next_look = 0.0, time.monotonic() + PAUSE
                self._report(f"cannot write to {files.directory}: {error.strerror}")
            return
        written = counts["captured"]
        self.counts += counts
        if files is self._files and (written or not batch):
            self.sample = files.config.sample
            if written:  # some failures, such as a quota's, show only in a write
                self._report(None)

    def _report(self, problem: str | None) -> None:
        self._problem = problem
        advice = f"Serving goes on, and capture is tried again every {PAUSE:g} s."
        self._warn("capture", problem and f"Capture has stopped: {problem}. {advice}")


def _fitness(body: bytes, ask: str, insists: bool) -> tuple[str | None, bool]:
    """The reason not to capture a request, if any, and whether it asks for the ids itself."""
    try:
        fields = msgspec.json.decode(body)
    except ValueError:  # it has a byte order mark, NaN or a lone surrogate
        return "unsupported", False
    if fields.get("store") is False and not insists:  # OpenAI's way to say it
        return "opted_out", False
    return None if can_tap(fields, ask) else "unsupported", bool(fields.get(ask))


def _write(files: Files, batch: list[_Finished], clock: SteadyClock) -> Counter[str]:
    """Runs in the thread. Counts what became of the calls."""
    lines = [line for each in batch if (line := _line(each))]
    fitting = [line for line in lines if len(line) <= files.config.max_size]
    files.write(fitting, clock.now(), clock.settled)
    return Counter(
        captured=len(fitting),
        not_written=len(lines) - len(fitting),
        incomplete_ids=len(batch) - len(lines),
    )


def _line(call: _Finished) -> bytes | None:
    """None unless the ids are all there, by the engine's own count."""
    tap, outcome = call.tap, call.outcome
    try:
        prompt, answer = msgspec.json.decode(b"[[%b],[%b]]" % (tap.prompt, b",".join(tap.answer)))
    except ValueError:
        return None
    if not answer or (len(prompt), len(answer)) != (outcome.prompt_tokens, outcome.output_tokens):
        return None
    # The values stay undecoded, since the event loop waits while this thread decodes.
    body = b"".join(tap.body).replace(b"\n", b" ").replace(b"\r", b" ")
    fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    record = Record(
        version=VERSION,
        time=round(call.time, 3),
        id=call.request.id,
        key=call.request.key,
        model=call.request.model,
        workload=call.request.workload,
        engine=call.engine,
        speculative=call.setting.to_config() if call.setting else None,
        steps=outcome.steps,
        acceptance=outcome.acceptance,
        request={name: value for name, value in fields.items() if name not in _NOT_KEPT},
        prompt_token_ids=prompt,
        token_ids=answer,
    )
    return msgspec.json.encode(record) + b"\n"
