"""The life of a request."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Sequence

from starlette.types import Receive, Scope, Send

from engines.wire.dialects import RESPONSES, STORED, Dialect
from engines.wire.health import PROBE_TIMEOUT
from engines.wire.verdicts import Verdict
from gateway.access import Access, Key
from gateway.connections import ARRIVED, LOST
from gateway.errors import ApiError
from gateway.pool.fleet import Fleet
from gateway.relay.attempts import Attempt, FailedAttempt
from gateway.relay.bodies import BodyMemory, HungUp, Upload
from gateway.relay.calls import Call, Result
from gateway.relay.dispatch import Dispatcher
from gateway.relay.intake import Intake
from gateway.relay.stored import StoredResponses
from gateway.tasks import Backlog
from policies.admission.breakers import RetryBudget
from policies.admission.quotas import Refusal

log = logging.getLogger("draftgate")

_PROBE_WAIT = 0.25  # seconds between looks at whether a probe has found a failing engine down


class Relay:
    def __init__(
        self,
        access: Access,
        fleet: Fleet,
        intake: Intake,
        dispatcher: Dispatcher,
        capture: Callable[[Call], Awaitable[None]],
        listeners: Sequence[Callable[[Call], None]],
    ) -> None:
        """`capture` gets each call before it is sent, and `listeners` just after its end."""
        self.listeners = listeners
        self._access, self._fleet, self._intake = access, fleet, intake
        self._dispatcher, self._capture = dispatcher, capture
        self._open = 0  # calls
        self._ended = Backlog(listeners)
        self._budget = RetryBudget()
        self._memory = BodyMemory()
        self._stored = StoredResponses(fleet)

    async def handle(self, scope: Scope, receive: Receive, send: Send, dialect: Dialect) -> None:
        """Serve one request, and see that it ends in an answer or an error, never in silence."""
        call = Call(scope, dialect, send)
        self._open += 1
        try:
            await self._serve(call, receive)
        except ApiError as error:
            await call.fail(error)
        except HungUp:
            pass
        except asyncio.CancelledError:
            message = "The gateway is shutting down."
            await call.fail(ApiError(503, "shutting_down", message, retry_after=1))
        except Exception:
            log.exception("request %s failed in the gateway", call.id)
            await call.fail(ApiError(500, "internal_error", "The gateway failed; see its log."))
        finally:
            call.ended = time.monotonic()
            if call.upload:
                call.upload.release()
            self._open -= 1
            self._ended.add(call, more_coming=self._open > 0)

    async def _serve(self, call: Call, receive: Receive) -> None:
        call.key = self._access.client(call.headers)
        if call.key and (refusal := call.key.quota.refusal(call.started)):
            raise _over_quota(call.key, refusal)  # before its body takes any memory
        call.upload = Upload(self._memory, self._dispatcher.limits)
        call.body = await call.upload.read(receive, call.headers, ARRIVED in call.scope)
        await (self._stored if call.dialect is STORED else self._intake).take_in(call)
        await asyncio.sleep(0)  # this turn's other bodies are read while the cache holds that code
        excluded = await self._stored.other_engines(call) if call.follows else set()
        await self._capture(call)
        if call.key and (refusal := call.key.quota.admit(call.size.deposit, time.monotonic())):
            raise _over_quota(call.key, refusal)
        try:
            with _HangUpWatch(call.scope[LOST]):
                await self._forward(call, excluded)
        finally:
            if call.key:
                call.key.quota.settle(call.size.deposit, call.used_tokens, time.monotonic())

    async def _forward(self, call: Call, excluded: set[str]) -> None:
        """Try engines until one answers, or until trying again would do harm."""
        self._budget.earn()
        failures: list[FailedAttempt] = []
        while True:
            try:
                failure = await self._try(call, excluded, failures)
            except ApiError:
                if call.status or not any(each.reached for each in failures):
                    raise
                break  # no engine is left
            if failure is None:
                if failures and call.result is Result.REFUSED:
                    _pardon(failures)
                elif failures:
                    self._budget.earn(sum(each.wasted_work for each in failures))  # not in vain
                return
            call.used_tokens = 0
            failures.append(failure)
            excluded.update((failure.upstream.name, *failure.unfit))
            if failure.wasted_work and not await self._may_retry(failures):
                break
        _pardon(failures)
        await _give_up(call, failures)

    async def _try(
        self, call: Call, excluded: set[str], failures: list[FailedAttempt]
    ) -> FailedAttempt | None:
        ticket = None
        if failures and failures[-1].wants_plain:
            # A plain engine surely takes it. Failing that, a newer vLLM may.
            drafting = {name for name, each in self._fleet.upstreams.items() if not each.plain}
            with contextlib.suppress(ApiError):
                ticket = await self._dispatcher.ticket(call, excluded | drafting)
        ticket = ticket or await self._dispatcher.ticket(call, excluded)
        attempt, failure = Attempt(call, ticket, self._fleet), None
        try:
            return (failure := await attempt.run())
        finally:
            refused = failure is not None and failure.shows_load
            call.observation = self._dispatcher.release(ticket, attempt.outcome, refused)
            if call.queued:
                self._dispatcher.charge(call)
            if call.dialect is RESPONSES:
                self._stored.note(attempt.reply_id, ticket.upstream)

    async def _may_retry(self, failures: list[FailedAttempt]) -> bool:
        """Whether work may be repeated."""
        last = failures[-1]
        # The bound also keeps a request that crashes engines from crashing them all.
        if sum(each.wasted_work for each in failures) > self._dispatcher.limits.retries:
            return False
        if not last.status or self._budget.spend():
            return True
        last.upstream.pardon()  # so many requests fail everywhere that this is likely another
        # A dying engine fails all of its requests at once. Moving those adds no load.
        upstream, failed_at = last.upstream, time.monotonic()
        upstream.monitor.look_now()
        while time.monotonic() < failed_at + PROBE_TIMEOUT:
            await asyncio.sleep(_PROBE_WAIT)
            if upstream.retired or upstream.problem is not None:
                return True
            if upstream.monitor.well_at >= failed_at:
                break
        return False


def _over_quota(key: Key, refusal: Refusal) -> ApiError:
    message = f"The key `{key.name}` has reached its `{refusal.limit}`."
    return ApiError(429, "rate_limit_exceeded", message, retry_after=refusal.retry_after)


def _pardon(failures: list[FailedAttempt]) -> None:
    """No engine served the request. Clear those whose failure was the request's own fault."""
    blamed = [each for each in failures if each.reached and each.verdict is Verdict.BROKEN]
    alike = len(blamed) > 1 and len({each.status for each in blamed}) == 1
    for each in blamed:
        if alike or each.status == 413 or (each.reply and each.status in (400, 404)):
            each.upstream.pardon()


async def _give_up(call: Call, failures: list[FailedAttempt]) -> None:
    """Say that the engines are full, or pass on the last error in vLLM's words, or else explain."""
    reasons = "; ".join(f"{each.upstream.name}: {each.reason}" for each in failures)
    if any(each.verdict is Verdict.BUSY for each in failures):
        raise ApiError(503, "engines_busy", f"No engine has room ({reasons}).", retry_after=1)
    for each in reversed(failures):
        # A 401 or 403 is about the gateway's key, and would mislead a client about its own.
        if each.reply and each.status not in (401, 403):
            call.engine = each.upstream.name
            await call.reply(*each.reply)
            call.result = Result.FAILED if each.wasted_work else Result.REFUSED
            return
    if all(each.status == 413 for each in failures):  # which a retry would get again
        message = f"A proxy before the engines finds the body too large ({reasons})."
        raise ApiError(413, "body_too_large", message)
    raise ApiError(502, "engine_failed", f"No engine answered ({reasons}).", retry_after=1)


class _HangUpWatch:
    """Raises HungUp in its block when the client leaves, wherever the block is waiting."""

    def __init__(self, lost: asyncio.Future[None]) -> None:
        self._lost = lost
        self._task = asyncio.current_task()
        self._left = False

    def __enter__(self) -> None:
        self._lost.add_done_callback(self._interrupt)

    def _interrupt(self, _: object) -> None:
        if self._task:
            self._left = self._task.cancel()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._lost.remove_done_callback(self._interrupt)
        task, self._task = self._task, None
        if task and self._left and kind is asyncio.CancelledError:
            task.uncancel()
            raise HungUp
