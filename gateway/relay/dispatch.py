"""Finds a call an engine, or makes it wait for one."""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

import msgspec

from gateway.config.schema import LimitsConfig
from gateway.errors import ApiError
from gateway.pool.fleet import Fleet
from gateway.pool.upstreams import Upstream
from gateway.relay.calls import Call
from policies.estimation.observations import Observation
from policies.requests import Outcome
from policies.routing.balancing import allowed
from policies.routing.placements import Placement
from policies.routing.router import Router


class Ticket(msgspec.Struct, eq=False):
    """A call's place on an engine. It must be handed back to `Dispatcher.release`."""

    upstream: Upstream
    placement: Placement | None  # None where nothing is generated, so nothing is learned


@dataclass(slots=True, eq=False)
class _Waiter:
    call: Call
    excluded: Collection[str]
    turn: asyncio.Future[Ticket]


class Dispatcher:
    def __init__(
        self,
        fleet: Fleet,
        router: Router,
        limits: LimitsConfig,
        share: Callable[[Observation], None],
    ) -> None:
        self.limits = limits
        self._fleet = fleet
        self._router = router
        self._share = share  # with other workers and replicas
        self._queue: dict[_Waiter, None] = {}  # in order of arrival

    @property
    def queued(self) -> int:
        return len(self._queue)

    async def ticket(self, call: Call, excluded: Collection[str]) -> Ticket:
        """Raises ApiError if no engine can take the call, now or after a wait."""
        return self._place(call, excluded) or await self._wait(call, excluded)

    def _place(self, call: Call, excluded: Collection[str]) -> Ticket | None:
        """None if every engine that could take the call is full. ApiError if none could."""
        request, now = call.request, time.monotonic()
        assert request is not None
        upstreams = _trusted(self._able(call, excluded), call.attempts > 0, now)
        if not upstreams:
            raise _no_engine(request.model)
        upstreams = [each for each in upstreams if each.max_in_flight is None or _has_room(each)]
        if not upstreams:
            return None
        if call.dialect.generates:
            placement = self._router.route(request, [each.engine for each in upstreams], now)
            if placement is None:
                raise _no_engine(request.model)
            ticket = Ticket(self._fleet.upstreams[placement.engine.name], placement)
        else:
            ticket = Ticket(min(upstreams, key=lambda upstream: upstream.in_flight), None)
        upstream = ticket.upstream
        upstream.breaker.sent(now)
        upstream.monitor.sent += 1
        upstream.monitor.prompts[ticket] = call.size.prompt_tokens
        return ticket

    async def _wait(self, call: Call, excluded: Collection[str]) -> Ticket:
        if len(self._queue) >= self.limits.queue_size:
            raise ApiError(
                429, "queue_full", "Every engine is busy and the queue is full.", retry_after=1
            )
        waiter = _Waiter(call, excluded, asyncio.get_running_loop().create_future())
        self._queue[waiter] = None
        began, turn = time.monotonic(), waiter.turn
        try:
            async with asyncio.timeout(self.limits.queue_timeout - call.queued):
                return await turn
        except BaseException as error:
            if turn.done() and not turn.cancelled() and not turn.exception():
                self.release(turn.result(), None)  # its turn came just as it left
            if isinstance(error, TimeoutError):
                message = f"No engine had room within {self.limits.queue_timeout:g} s."
                raise ApiError(503, "queue_timeout", message, retry_after=5) from None
            raise
        finally:
            self._queue.pop(waiter, None)
            call.queued += time.monotonic() - began

    def release(
        self, ticket: Ticket, outcome: Outcome | None, refused: bool = False
    ) -> Observation | None:
        """Pass the room on, and return what there is to learn. `refused`: it was busy or broken."""
        placement, now = ticket.placement, time.monotonic()
        del ticket.upstream.monitor.prompts[ticket]
        observation = self._router.finish(placement, outcome, now, refused) if placement else None
        if self._queue:
            self.advance(ticket.upstream)
        return observation

    def learn(self, call: Call) -> None:
        if call.observation:
            self._router.learn(call.observation, call.ended)
            self._share(call.observation)

    def advance(self, freed: Upstream | None = None) -> None:
        """Give waiting calls whatever room there is now, oldest first."""
        for waiter in list(self._queue):
            if freed and not _has_room(freed):
                return
            if waiter.turn.done():
                continue
            try:
                ticket = self._place(waiter.call, waiter.excluded)
            except ApiError as error:
                waiter.turn.set_exception(error)
            else:
                if ticket is None:
                    continue
                waiter.turn.set_result(ticket)
            del self._queue[waiter]

    async def run(self) -> None:
        """Room also appears when another replica's request ends, or a breaker's pause does."""
        while True:
            await asyncio.sleep(0.2)
            self.advance()

    def _able(self, call: Call, excluded: Collection[str]) -> list[Upstream]:
        request, rules = call.request, self._fleet.rules
        assert request is not None
        serving = self._fleet.serving.get(request.model)
        upstreams = serving.upstreams if serving else []
        if excluded:
            upstreams = [each for each in upstreams if each.name not in excluded]
        if rules:
            upstreams = [each for each in upstreams if allowed(rules, request, each.name)]
        least, most = call.size.least_context, call.size.most_context
        if serving and upstreams and most > serving.shortest:
            # Take the longest context on offer unless a shorter one surely holds the call. One
            # that surely can't is asked only if no engine at all could, to word the refusal.
            contexts = serving.contexts
            on_offer = max(contexts[upstream.name] for upstream in upstreams)
            if on_offer < least <= serving.longest:
                message = (
                    f"No engine whose context can hold this request is up for `{request.model}`."
                )
                raise ApiError(503, "no_engine", message, retry_after=5)
            upstreams = [each for each in upstreams if contexts[each.name] >= min(most, on_offer)]
        return upstreams


def _trusted(upstreams: list[Upstream], retry: bool, now: float) -> list[Upstream]:
    admitted = [each for each in upstreams if not each.breaker.open or each.breaker.admits(now)]
    if not retry:
        return admitted or upstreams  # a failing engine is better than a certain failure
    # A failing engine looks idle, so the router alone would spend every retry on such engines.
    admitted = admitted or [each for each in upstreams if not each.breaker.busy]
    fewest = min((each.breaker.streak for each in admitted), default=0)
    return [each for each in admitted if each.breaker.streak == fewest]


def _has_room(upstream: Upstream) -> bool:
    limit = upstream.max_in_flight
    return limit is None or upstream.all_in_flight < limit


def _no_engine(model: str) -> ApiError:
    message = f"Every engine that serves `{model}` is down, drained or barred by a rule."
    return ApiError(503, "no_engine", message, retry_after=5)
