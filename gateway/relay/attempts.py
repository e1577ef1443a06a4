"""One try of a call on one engine."""

import asyncio
import contextlib
import time
from collections.abc import Collection
from dataclasses import dataclass

from engines.wire.client import MAX_BUFFER, Connection, EngineError, Unreachable
from engines.wire.feedback import Exchange, Feedback, decode, outcome_of
from engines.wire.lengths import XARGS, hints
from engines.wire.streams import EventStream, has_output, may_open
from engines.wire.verdicts import (
    Verdict,
    exceeds_context,
    judge_error,
    judge_reply,
    refused_under_speculation,
)
from gateway.connections import ChunkWriter
from gateway.errors import ApiError
from gateway.pool.fleet import Fleet
from gateway.pool.upstreams import Upstream
from gateway.relay.bodies import Body, set_field
from gateway.relay.calls import Call, Headers, Result
from gateway.relay.dispatch import Ticket
from policies.admission.breakers import SECOND_OPINION_AFTER
from policies.requests import Outcome

OPENING_HOLD = 1.0  # seconds for which a stream's first events wait for its first token
_EPILOGUE = 1.0  # seconds to wait for the end of a stream that began with an error
_CUTS_ALIKE = 10.0  # seconds within which errors in the streams of all engines have one cause
_LONGEST_CONTEXT = 1 << 20  # tokens; assumed of an engine that doesn't state its own
_UNBUFFERED = [(b"x-accel-buffering", b"no")]  # or nginx in front holds events back


@dataclass(frozen=True, slots=True)
class FailedAttempt:
    """An attempt of which the client has seen nothing, so that another engine may try."""

    upstream: Upstream
    verdict: Verdict
    reason: str
    status: int = 0  # 0 if there was no reply
    reply: tuple[int, Headers, bytes] | None = None  # if it is an error in vLLM's own words
    reached: bool = True  # the engine saw the request
    wants_plain: bool = False  # a parameter was refused under speculation
    unfit: Collection[str] = ()  # other engines that would refuse it too

    @property
    def wasted_work(self) -> bool:
        """Whether the engine may have begun on the request, rather than turned it away."""
        return self.reached and self.verdict is Verdict.BROKEN and not 300 <= self.status < 500

    @property
    def shows_load(self) -> bool:
        """Whether the router should count the engine as loaded.

        Other failures wait for the breaker, which an engine that gets no requests could not trip.
        """
        return self.upstream.breaker.open or (self.verdict is Verdict.BUSY and self.status != 429)


class Attempt:
    outcome: Outcome | None = None  # what the engine is credited with
    reply_id: object = None

    def __init__(self, call: Call, ticket: Ticket, fleet: Fleet) -> None:
        self._fleet = fleet
        self._call = call
        self._upstream = ticket.upstream
        self._placement = ticket.placement
        self._sent = time.monotonic()

    async def run(self) -> FailedAttempt | None:
        """Relay the engine's reply, unless it is a failure. Raises ApiError if a stream is cut."""
        call, upstream = self._call, self._upstream
        call.engine = upstream.name
        call.attempts += 1
        call.used_tokens = call.size.prompt_tokens
        method = call.scope["method"].encode()
        body = await self._hinted_body() if upstream.takes_hints else call.body
        try:
            reply = await upstream.client.open(method, call.target(), call.engine_headers(), *body)
            del body  # or a stream would hold it to its end
            streams = reply.status == 200 and b"text/event-stream" in reply.header(b"content-type")
            upstream.monitor.streams += streams
            try:
                return await (self._relay_stream if streams else self._relay_whole)(reply)
            finally:
                upstream.monitor.streams -= streams
                reply.release()
        except Unreachable as error:
            upstream.monitor.unreachable(error)
            return FailedAttempt(upstream, Verdict.BROKEN, str(error), reached=False)
        except EngineError as error:
            upstream.note(Verdict.BROKEN, str(error))
            if call.status:
                message = f"Engine {upstream.name} did not finish the answer: {error}."
                raise ApiError(502, "stream_cut", message) from None
            return FailedAttempt(upstream, Verdict.BROKEN, str(error))

    async def _hinted_body(self) -> Body:
        """The body for an engine with the live length plugin."""
        call, placement = self._call, self._placement
        found = hints(placement.acceptance, placement.max_length) if placement else None
        if not found or not isinstance(call.xargs, dict | None):  # vLLM refuses any other type
            return call.body
        return await set_field(call.body, XARGS, (call.xargs or {}) | found)

    async def _relay_whole(self, reply: Connection) -> FailedAttempt | None:
        call, body = self._call, await reply.read_all()
        if call.tap:
            body = call.tap.whole(body)
        feedback = decode(body)
        kind = reply.header(b"content-type")
        verdict = judge_reply(call.dialect, reply.status, kind, feedback, body)
        if verdict is Verdict.SERVED:
            if call.dialect.generates and feedback.is_aborted(body):
                raise EngineError("it gave the request up")
            self._credit(feedback, len(body) // 4)
        elif failure := self._failure(verdict, reply, body, feedback):
            return failure
        await call.reply(reply.status, reply.headers, body)
        return None

    async def _relay_stream(self, reply: Connection) -> FailedAttempt | None:
        call = self._call
        stream = (call.tap.stream if call.tap else EventStream)(call.dialect, call.hide_usage)
        opening, first_token = await _opening(reply, stream, call.dialect.early_events)
        if call.dialect.generates and stream.was_empty(opening):
            raise EngineError("its stream was empty")
        if stream.error and not has_output(opening):
            opening += await _epilogue(reply, stream)
            feedback = Feedback(error=stream.error)
            if failure := self._failure(judge_error(stream.error), reply, opening, feedback):
                return failure
            await call.reply(200, reply.headers, opening)
            call.result = Result.REFUSED
            return None
        if self._upstream.breaker.busy:
            self._upstream.note(Verdict.SERVED)  # it has room again
        call.streamed = True
        try:
            await call.begin(200, reply.headers, _UNBUFFERED)
            await self._pump(reply, stream, opening)
        finally:
            # A client may leave as soon as it has the last event, which is no failure.
            self._conclude(reply, stream, first_token)
        return None

    async def _pump(self, reply: Connection, stream: EventStream, events: bytes) -> None:
        """The token path."""
        send, monitor = self._call.send, self._upstream.monitor
        client = ChunkWriter(send)

        def pass_on(data: bytes) -> bool:
            """Spares a chunk the waking of this task, unless the client has to be waited for."""
            if not client.has_room():
                return False
            if events := stream.feed(data):
                monitor.hear(events)
                client.write(events)
            return True

        try:
            while not reply.exhausted:
                if events:
                    monitor.hear(events)
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                    events = b""
                events = stream.feed(await reply.read(pass_on))
        except EngineError:
            if not stream.ended and not stream.error:
                raise
        events += stream.finish()
        if not stream.ended and not stream.error:
            await send({"type": "http.response.body", "body": events, "more_body": True})
            raise EngineError("its stream ended early")
        await send({"type": "http.response.body", "body": events})

    def _conclude(self, reply: Connection, stream: EventStream, first_token: float) -> None:
        call = self._call
        if stream.error or not stream.ended:
            call.used_tokens += stream.events
            if stream.error:
                call.result = Result.CUT
                self._blame_cut(judge_error(stream.error))
            return
        call.result = Result.OK
        steps = None
        if call.steps_show and stream.feedback.stop_reason != "tool_use":  # a parser merges those
            steps = stream.events - stream.frames - call.dialect.opening_events
        ttft = None if reply.throttled else first_token - self._sent
        self._credit(stream.feedback, stream.events, ttft, steps)
        if reply.throttled and self.outcome and self.outcome.decode_time is None:
            self.outcome = None  # its time is the reader's, not the engine's

    def _blame_cut(self, verdict: Verdict) -> None:
        """No other engine can try this request. But if all cut streams, requests are the cause."""
        assert self._call.request is not None
        self._upstream.note(verdict, "its stream ended in an error")
        self._upstream.cut_at = now = time.monotonic()
        serving = self._fleet.serving.get(self._call.request.model)
        peers = serving.upstreams if serving and verdict is Verdict.BROKEN else []
        if len(peers) > 1 and all(now - each.cut_at < _CUTS_ALIKE for each in peers):
            for each in peers:
                each.pardon()

    def _credit(
        self, feedback: Feedback, guess: int, ttft: float | None = None, events: int | None = None
    ) -> None:
        """Take in a served reply. `guess` stands for its tokens if it gives no credible count."""
        call, upstream, request = self._call, self._upstream, self._call.request
        assert request is not None
        self.reply_id = feedback.id
        upstream.note(Verdict.SERVED)
        if not call.dialect.runs_model:
            return
        upstream.monitor.output += 1
        model = upstream.monitor.models.get(request.model)
        context = (model.context if model else None) or _LONGEST_CONTEXT
        most = min(request.max_tokens or context, context) * request.sequences
        prompt = context * call.size.prompts + 4 * call.size.prompt_tokens
        if call.dialect.generates:
            elapsed = time.monotonic() - self._sent
            seen = Exchange(elapsed, request.sequences, upstream.plain, ttft, events, prompt, most)
            call.outcome = self.outcome = outcome_of(feedback, seen)
        if outcome := self.outcome:
            counted, output = outcome.prompt_tokens, outcome.output_tokens
        else:
            counted, said, _ = feedback.counts(prompt, most * call.size.prompts)
            output = said or (min(guess, most) if call.dialect.generates or call.streamed else 0)
        call.used_tokens = (counted or call.size.prompt_tokens) + output

    def _failure(
        self, verdict: Verdict, reply: Connection, body: bytes, feedback: Feedback
    ) -> FailedAttempt | None:
        """None if the request is at fault, so that no other engine would do better."""
        upstream, status, error = self._upstream, reply.status, feedback.failure
        self._call.used_tokens = 0
        whole = (status, reply.headers, body) if error or feedback.detail else None
        reason = "it answered with an error" if status == 200 else f"it answered {status}"
        if verdict is Verdict.REFUSED:
            wants_plain = refused_under_speculation(error)
            if wants_plain or status == 404:  # another engine may have what this one lacks
                return FailedAttempt(
                    upstream, verdict, reason, status, whole, wants_plain=wants_plain
                )
            if exceeds_context(error) and (unfit := self._no_longer()):
                return FailedAttempt(upstream, verdict, reason, status, whole, unfit=unfit)
            if upstream.breaker.refusals < SECOND_OPINION_AFTER:
                upstream.note(verdict)
                lacks = status == 501
                return FailedAttempt(upstream, verdict, reason, status, whole) if lacks else None
            verdict, status = Verdict.BROKEN, 400  # unless another engine refuses it too
        upstream.note(verdict, reason)
        if status == 404:
            upstream.monitor.look_now(at_models=True)
        return FailedAttempt(upstream, verdict, reason, status, whole)

    def _no_longer(self) -> list[str]:
        """The engines whose context is no longer than this one's. Empty if that is all of them."""
        assert self._call.request is not None
        serving = self._fleet.serving.get(self._call.request.model)
        contexts = serving.contexts if serving else {}
        own = contexts.get(self._upstream.name, 0)
        names = [name for name, context in contexts.items() if context <= own]
        return names if len(names) < len(contexts) else []


async def _opening(reply: Connection, stream: EventStream, early: int) -> tuple[bytes, float]:
    """A stream up to its first token, error or end, and the time at which the engine began.

    vLLM sends its 200 before it has looked at the request, and a role or an id before any token.
    While those are held back, another engine can take over.
    """
    events, opened = b"", 0
    while opened <= early and not (stream.error or stream.ended or has_output(events)):
        counted, more = stream.events, await _more(reply, stream)
        if stream.events > counted or stream.error or stream.ended:  # not comments alone
            events += more
            if may_open(more) or len(events) > MAX_BUFFER:
                opened += stream.events - counted
    began = time.monotonic()
    if not has_output(events):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(OPENING_HOLD):
                while not (stream.error or stream.ended or has_output(events)):
                    events += await _more(reply, stream)
    return events, began


async def _more(reply: Connection, stream: EventStream) -> bytes:
    if data := await reply.read():
        return stream.feed(data)
    if last := stream.finish():
        return last
    raise EngineError("its stream ended before any token")


async def _epilogue(reply: Connection, stream: EventStream) -> bytes:
    with contextlib.suppress(EngineError, TimeoutError):
        return stream.feed(await asyncio.wait_for(reply.read_all(), _EPILOGUE))
    return b""
