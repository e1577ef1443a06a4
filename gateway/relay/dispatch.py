"""Finds a call an engine, or makes it wait for one."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

import msgspec

from gateway.config.schema import LimitsConfig
from gateway.errors import ApiError
from gateway.pool.fleet import Fleet
from gateway.pool.upstreams import Upstream
from gateway.relay.calls import Call
from policies.admission.queues import FairQueue
from policies.estimation.observations import Observation
from policies.requests import Outcome
from policies.routing.balancing import allowed
from policies.routing.placements import Placement
from policies.routing.router import Router

POLL = 0.05  # seconds between looks for room, while calls wait
_USUAL_ANSWER = 256  # tokens that a turn is charged for, until its answer has ended

_Kind = tuple[str, bool | None]  # a model, and whether a call leads there; None if it only reads


class Ticket(msgspec.Struct, eq=False):
    """A call's place on an engine. It must be handed back to `Dispatcher.release`."""

    upstream: Upstream
    placement: Placement | None  # None where nothing is generated, so nothing is learned


@dataclass(slots=True, eq=False)
class _Waiter:
    call: Call
    excluded: Collection[str]
    turn: asyncio.Future[Ticket]
    kind: _Kind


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
        self._rooms = router.rooms
        self._queue: FairQueue[_Waiter] = FairQueue()
        self._kinds: Counter[_Kind] = Counter()  # of the waiters; empty without any

    @property
    def queued(self) -> int:
        return len(self._queue)

    async def ticket(self, call: Call, excluded: Collection[str]) -> Ticket:
        """Raises ApiError if no engine can take the call, now or after a wait."""
        ticket = None if self._kinds else self._place(call, excluded)
        return ticket or await self._wait(call, excluded)

    def _place(self, call: Call, excluded: Collection[str], owed: bool = False) -> Ticket | None:
        """None if every engine that could take the call is full. ApiError if none could."""
        request, now = call.request, time.monotonic()
        assert request is not None
        upstreams = _trusted(self._able(call, excluded), call.attempts > 0, now)
        if not upstreams:
            raise _no_engine(request.model)
        upstreams = [each for each in upstreams if each.max_in_flight is None or _has_room(each)]
        if self._rooms.slos and call.dialect.generates:
            leads = owed or self._rooms.leads(request)
            upstreams = [each for each in upstreams if self._admits(each, request.model, leads)]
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

    def _admits(self, upstream: Upstream, model: str, leads: bool) -> bool:
        engine = upstream.engine
        return self._rooms.of(engine, model).admits(engine, leads, time.monotonic())

    async def _wait(self, call: Call, excluded: Collection[str]) -> Ticket:
        request, turn = call.request, asyncio.get_running_loop().create_future()
        assert request is not None
        if not _trusted(self._able(call, excluded), call.attempts > 0, time.monotonic()):
            raise _no_engine(request.model)  # which no wait would cure
        leads = self._rooms.leads(request) if call.dialect.generates else None
        waiter = _Waiter(call, excluded, turn, (request.model, leads))
        self._queue.add(waiter, request.priority, request.key)
        self._kinds[waiter.kind] += 1
        self.advance()
        if len(self._queue) > self.limits.queue_size:
            message = "Every engine is busy and the queue is full."
            self._refuse(self._queue.last(), ApiError(429, "queue_full", message, retry_after=1))
        if turn.done():
            return waiter.turn.result()
        began = time.monotonic()
        try:
            async with asyncio.timeout(self.limits.queue_timeout - call.queued):
                return await waiter.turn
        except BaseException as error:
            if turn.done() and not turn.cancelled() and not turn.exception():
                self.release(turn.result(), None)  # its turn came just as it left
            if isinstance(error, TimeoutError):
                message = f"No engine had room within {self.limits.queue_timeout:g} s."
                raise ApiError(503, "queue_timeout", message, retry_after=5) from None
            raise
        finally:
            self._remove(waiter)
            call.queued += time.monotonic() - began

    def _refuse(self, waiter: _Waiter, error: ApiError) -> None:
        self._remove(waiter)
        if not waiter.turn.done():
            waiter.turn.set_exception(error)

    def _remove(self, waiter: _Waiter) -> None:
        if waiter in self._queue:
            self._queue.discard(waiter)
            self._kinds -= Counter([waiter.kind])

    def charge(self, call: Call) -> None:
        """Have the key of a call that waited pay for the tokens that it really took."""
        assert call.request is not None
        self._queue.charge(call.request.priority, call.request.key, call.used_tokens - _price(call))

    def release(
        self, ticket: Ticket, outcome: Outcome | None, refused: bool = False
    ) -> Observation | None:
        """Pass the room on, and return what there is to learn. `refused`: it was busy or broken."""
        placement, now = ticket.placement, time.monotonic()
        del ticket.upstream.monitor.prompts[ticket]
        observation = self._router.finish(placement, outcome, now, refused) if placement else None
        if self._kinds:
            self.advance()
        return observation

    def learn(self, call: Call) -> None:
        if call.observation:
            self._router.learn(call.observation, call.ended)
            self._share(call.observation)

    def advance(self) -> None:
        """Give waiting calls whatever room there is now, in the queue's order."""
        while self._kinds and self._next_turn():
            pass

    def _next_turn(self) -> bool:
        """Returns whether a call left the queue."""
        full: dict[_Kind, bool] = {}
        for waiter, owed in self._queue.in_order():
            if not owed and waiter.kind not in full:
                full[waiter.kind] = self._is_full(*waiter.kind)
                if sum(full.values()) == len(self._kinds):
                    break
            if waiter.turn.done() or (not owed and full[waiter.kind]):
                continue
            try:
                ticket = self._place(waiter.call, waiter.excluded, owed)
            except ApiError as error:
                self._refuse(waiter, error)
                return True
            if ticket:
                self._queue.serve(waiter, _price(waiter.call))
                self._remove(waiter)
                waiter.turn.set_result(ticket)
                return True
        return False

    def _is_full(self, model: str, leads: bool | None) -> bool:
        serving = self._fleet.serving.get(model)
        if not serving or not serving.upstreams:
            return False  # so that its calls are told
        return not any(
            _has_room(each) and (leads is None or self._admits(each, model, leads))
            for each in serving.upstreams
        )

    async def run(self) -> None:
        """Room also comes with the end of a prefill, a peer's request or a breaker's pause."""
        while True:
            await asyncio.sleep(POLL if self._kinds else 0.2)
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


def _price(call: Call) -> int:
    size = call.size
    return size.prompt_tokens + size.sequences * min(
        size.max_tokens or _USUAL_ANSWER, _USUAL_ANSWER
    )


def _has_room(upstream: Upstream) -> bool:
    limit = upstream.max_in_flight
    return limit is None or upstream.all_in_flight < limit


def _no_engine(model: str) -> ApiError:
    message = f"Every engine that serves `{model}` is down, drained or barred by a rule."
    return ApiError(503, "no_engine", message, retry_after=5)
