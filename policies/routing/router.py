"""Choosing an engine for each request, and learning from the reply.

A request's life is `route`, `finish`, `learn`. Two rules hold throughout. The policy file's rules
are applied before any policy looks, so nothing that follows can break them. And learning reads only
the `Observation`, so replicas that exchange observations learn the same things.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from itertools import count, islice
from random import Random
from typing import Any

import msgspec

from policies.estimation.engines import Engine
from policies.estimation.estimates import Estimates, Stored, parse
from policies.estimation.observations import Observation
from policies.estimation.traffic import FIRST_OUTPUT, ModelTraffic
from policies.requests import TOOL_USE, Outcome, Request, Scrape
from policies.routing import reports
from policies.routing.affinity import Affinity, cached_tokens
from policies.routing.balancing import (
    SHORTLIST,
    Balancer,
    Rule,
    Shortlist,
    at_like_load,
    length_cap,
)
from policies.routing.conversations import RecentTurns
from policies.routing.exploration import DEFAULT_SHARE, Explorer
from policies.routing.placements import Placement
from policies.routing.prices import Enquiry, Price, price
from policies.routing.rooms import Rooms

POLICIES = ("adaptive", "least_load", "round_robin", "static")
OBJECTIVES = ("throughput", "latency")
DEFAULT_EXPLORATION = DEFAULT_SHARE
EXPLAINED = 2000  # recent requests that can be explained; chosen, to bound memory
MAX_IDENTITIES = 256  # kept beyond those in use, likewise; the longest unused goes first

Weights = Mapping[str, Mapping[str, float]]  # by workload, then by engine name
_Choice = tuple[Engine, str]  # and the reason


class Router:
    """`estimates` (by identity), `traffic` (by model) and `engines` (by name) are for reading."""

    def __init__(
        self,
        rng: Random,
        policy: str = "adaptive",
        objective: str = "throughput",
        rules: Sequence[Rule] = (),
        weights: Weights | None = None,
        exploration: float = DEFAULT_EXPLORATION,
    ) -> None:
        self.estimates: dict[str, Estimates] = {}
        self.traffic: dict[str, ModelTraffic] = {}
        self.engines: dict[str, Engine] = {}
        self.listeners: list[Callable[[Observation], None]] = []  # get all that is learned
        self.held_out: set[str] = set()  # engines in a spell of the holdout, by name
        self.rooms = Rooms()
        self._balancer = Balancer(rng)
        self._shortlist = Shortlist(rng)
        self._explorer = Explorer(rng, exploration)
        self._affinity = Affinity()
        self._turns = RecentTurns()
        self._caches = count()
        self._tick = 0  # requests routed
        self._latest: dict[str, Placement] = {}  # by engine name
        self._placements: OrderedDict[str, Placement] = OrderedDict()
        self.configure(
            policy=policy,
            objective=objective,
            rules=rules,
            weights=weights or {},
            exploration=exploration,
        )

    def configure(
        self,
        policy: str | None = None,
        objective: str | None = None,
        rules: Sequence[Rule] | None = None,
        weights: Weights | None = None,
        exploration: float | None = None,
    ) -> None:
        """Change the options that are given. What was learned is kept."""
        if policy is not None and policy not in POLICIES:
            raise ValueError(f"unknown policy {policy!r}: use one of {', '.join(POLICIES)}")
        if objective is not None and objective not in OBJECTIVES:
            raise ValueError(f"unknown objective {objective!r}: use {' or '.join(OBJECTIVES)}")
        if exploration is not None and not 0 <= exploration <= 1:
            raise ValueError(f"exploration is a share from 0 to 1, not {exploration}")
        if policy is not None:
            self.policy = policy
        if objective is not None:
            self.objective = objective
        if rules is not None:
            self.rules = tuple(rules)
        if weights is not None:
            self.weights = weights
        if exploration is not None:
            self._explorer.share = exploration

    def add(self, engine: Engine) -> None:
        """Add an engine, in place of any of the same name."""
        estimates = self.estimates.pop(engine.identity, None) or Estimates()
        self.estimates[engine.identity], self.engines[engine.name] = estimates, engine
        engine.adopt(estimates)
        engine.load.cache, engine.routed_at = next(self._caches), self._tick
        self._forget_unused()

    def remove(self, name: str) -> None:
        self.engines.pop(name, None)
        self._latest.pop(name, None)

    def restarted(self, engine: Engine, now: float) -> None:
        """The engine came back with the same setting, an empty cache and none of its ailments."""
        engine.load.advance(now)
        engine.restart(next(self._caches))

    def route(self, request: Request, candidates: Sequence[Engine], now: float) -> Placement | None:
        """Place a request on one of these added engines, or return None if the rules leave none."""
        for rule in self.rules:
            if rule.matches(request):
                candidates = [engine for engine in candidates if rule.admits(engine.name)]
        if not candidates:
            return None
        cap = length_cap(self.rules, request) if self.rules else None
        if cap is not None:
            obeying = [engine for engine in candidates if engine.obeys(cap)]
            candidates = obeying or candidates
        if self.held_out:
            candidates = at_like_load(candidates, self.held_out)
        self._tick += 1
        matches, shared = self._affinity.find(request.prefixes), self.objective == "throughput"
        history = self._turns.factor(request.prefixes) if request.workload == TOOL_USE else 1.0
        enquiry = Enquiry(request, self._expected_output(request), matches, cap, shared, history)
        prices: list[Price] = []
        if self.policy == "adaptive":
            engine, reason = self._adaptive(enquiry, candidates, prices, now)
        else:
            weights = self.weights.get(request.workload, {})
            engine, reason = self._balancer.choose(self.policy, candidates, weights, now)
        placement = self._place(enquiry, engine, now)
        if len(candidates) == 1:
            reason = self._why_alone(request, engine.name) or reason
        placement.prices, placement.reason = prices, reason
        if self.rooms.slos:
            placement.stay = self.rooms.enter(engine, request, placement.cached, now)
        first_token = engine.estimates.first_token
        if engine.live and request.workload in first_token.by_workload:
            placement.acceptance, _ = first_token.expect(request.workload, request.traits, 0.0)
            engine.batch_acceptance.add(placement.acceptance, 1.0, engine.load.total + 1)
        return placement

    def finish(
        self, placement: Placement, outcome: Outcome | None, now: float, refused: bool = False
    ) -> Observation | None:
        """Release a placement, and return what `learn` can take from it.

        `refused` says that the engine was busy or broken, as opposed to the client's leaving.
        """
        if placement.finished:
            return None
        placement.release(now)
        if placement.stay:
            placement.stay.end(outcome, placement.engine, now)
        if refused or (outcome and not outcome.output_tokens):
            placement.load.unserved += 1
        elif outcome:
            placement.load.unserved //= 2
        if outcome is None:
            return None
        engine = placement.engine
        plain = engine.plain and outcome.acceptance is None
        if engine.setting is not None:
            plain = not engine.setting.speculates
        observation = placement.observe(outcome, plain, now)
        return observation if observation and observation.is_plausible else None

    def learn(self, observation: Observation, now: float) -> None:
        """Learn from this replica's observation or another's."""
        engine = self.engines.get(observation.engine)
        if engine is None or engine.identity != observation.identity:
            return
        if not observation.is_plausible:
            return
        if engine.live and engine.name in self.held_out:
            engine.held_at = now
        if observation.workload == TOOL_USE:
            self._turns.learn(engine, observation)
        # A spell at length 0 would pass for a slow engine, which would then be starved.
        if now - observation.seconds > engine.held_at:
            engine.learn(observation)
        if engine.fitter.take_refit():
            engine.find_twin(self.engines.values())
        if self.rooms.slos:
            self.rooms.of(engine, observation.model).learn(engine, observation)
        traffic = self.traffic.get(observation.model) or ModelTraffic()
        self.traffic[observation.model] = traffic
        traffic.add(observation)
        self._affinity.record(observation.prefixes, engine.load)
        for listener in self.listeners:
            listener(observation)

    def read(self, engine: Engine, scrape: Scrape, now: float) -> None:
        engine.read(scrape, now)
        engine.find_twin(self.engines.values())  # its twin may have changed meanwhile

    def explain(self, request_id: str) -> dict[str, Any] | None:
        placement = self._placements.get(request_id)
        return reports.explain(placement) if placement else None

    def recent(self, limit: int) -> list[tuple[float, dict[str, Any]]]:
        """The latest requests, newest first: each one's time, to merge lists by, and account."""
        latest = islice(reversed(self._placements.values()), max(limit, 0))
        return [(placement.started, reports.explain(placement)) for placement in latest]

    def describe(self, engine: Engine, workloads: Sequence[str]) -> dict[str, Any]:
        models = engine.models or self.traffic
        traffic = [self.traffic[model] for model in models if model in self.traffic]
        return reports.describe(engine, workloads, traffic)

    def dump(self) -> dict[str, Any]:
        measured = {name: each for name, each in self.estimates.items() if each.step_times}
        stored: dict[str, Any] = msgspec.to_builtins(
            Stored(2, measured, self.traffic), str_keys=True
        )
        return stored

    def load(self, data: Mapping[str, Any]) -> None:
        """Take in a `dump`. Raises ValueError, having changed nothing, if it is damaged."""
        stored = parse(data)
        self.estimates.update(stored.estimates)
        self.traffic.update(stored.traffic)
        for engine in self.engines.values():
            engine.adopt(self.estimates[engine.identity])
        self._forget_unused()

    def _why_alone(self, request: Request, name: str) -> str | None:
        if any(rule.pin and rule.matches(request) for rule in self.rules):
            return "a rule pins it to this engine"
        return "the holdout needs it, to measure the speedup" if name in self.held_out else None

    def _forget_unused(self) -> None:
        used = {engine.identity for engine in self.engines.values()}
        unused = [identity for identity in self.estimates if identity not in used]
        for identity in unused[:-MAX_IDENTITIES]:
            del self.estimates[identity]

    def _expected_output(self, request: Request) -> float:
        traffic = self.traffic.get(request.model)
        demand = traffic.workloads.get(request.workload) if traffic else None
        output = demand.output_tokens if demand else FIRST_OUTPUT
        return output if request.max_tokens is None else min(output, max(request.max_tokens, 1))

    def _adaptive(
        self, enquiry: Enquiry, candidates: Sequence[Engine], prices: list[Price], now: float
    ) -> _Choice:
        kind = (enquiry.request.workload, enquiry.request.traits)
        many = len(candidates) > SHORTLIST
        if many:
            candidates = self._shortlist.pick(kind, candidates, enquiry.matches)
        peers = self._balancer.peers
        priced, unmeasured = [], []
        for engine in candidates:
            total = engine.load.anticipated(peers, now) if peers else engine.load.total
            if found := price(engine, enquiry, total, now):
                prices.append(found)
                priced.append((found, engine))
            else:
                unmeasured.append(engine)
        if unmeasured:
            engine = self._balancer.least_loaded(unmeasured, now)
            if all(engine.load.total + engine.load.shunned <= found.running for found in prices):
                return engine, "it is not yet measured, and has the least load"
        if many:
            self._shortlist.remember(kind, priced)
        if self.rooms.slos:
            priced = self.rooms.within_slo(enquiry, priced, self._tick, now)
        return self._explorer.choose(priced, kind, self._tick)

    def _place(self, enquiry: Enquiry, engine: Engine, now: float) -> Placement:
        request, load, cached = enquiry.request, engine.load, 0.0
        if matches := enquiry.matches:
            cached = min(cached_tokens(matches, load)[0], request.prompt_tokens)
            matches[0][1].branches += 1
        placement = Placement(enquiry, engine, cached, now)
        if times := engine.fitter.measured:
            uncached = request.prompt_tokens * request.prompts - cached
            load.prefilling_until = (
                now + placement.backlog + uncached * times.prefill_time_per_token
            )
        if before := self._latest.get(engine.name):
            placement.gap, before.crowded_at = now - before.started, now
        self._latest[engine.name] = placement
        engine.routed_at = engine.tried_at[request.workload, request.traits] = self._tick
        self._balancer.count_peers(load)
        self._affinity.record(request.prefixes, load)
        self._placements[request.id] = placement
        if len(self._placements) > EXPLAINED:
            self._placements.popitem(last=False)
        return placement
