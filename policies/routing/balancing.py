"""Choices that need no price: the operator's rules, the load balancers, and which to price."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from random import Random

from policies.estimation.engines import Engine
from policies.estimation.load import Load
from policies.requests import Request
from policies.routing.affinity import Matches
from policies.routing.prices import Price

SHORTLIST = 8  # of more engines than this only the most promising are priced, to bound CPU time
_REMEMBERED, _SAMPLED = 2, 3  # chosen so that the shortlist is about that long
_GAIN = 0.05  # of the count of replicas; chosen so that it follows the last 20 requests


class Balancer:
    def __init__(self, rng: Random) -> None:
        self.peers = 0.0  # how many other replicas there are, judged by their load
        self._rng = rng

    def choose(
        self, policy: str, engines: Sequence[Engine], weights: Mapping[str, float], now: float
    ) -> tuple[Engine, str]:
        """The engine and the reason. `static` is `least_load` where no candidate has weight."""
        if policy == "round_robin":
            return min(engines, key=lambda engine: engine.routed_at), "next in turn"
        if policy == "static":
            shares = [weights.get(engine.name, 0.0) for engine in engines]
            if any(shares):
                return self._rng.choices(engines, shares)[0], "drawn by the static weights"
        return self.least_loaded(engines, now), "least load"

    def least_loaded(self, engines: Sequence[Engine], now: float) -> Engine:
        if peers := self.peers:
            draw = self._rng.random  # replicas must not break ties alike
            return min(
                engines,
                key=lambda engine: (
                    engine.load.anticipated(peers, now) + engine.load.shunned + draw()
                ),
            )
        return min(
            engines, key=lambda engine: (engine.load.total + engine.load.shunned, engine.routed_at)
        )

    def count_peers(self, load: Load) -> None:
        """Call with an engine that has just been given a request."""
        if load.elsewhere or self.peers:
            peers = self.peers + _GAIN * (load.elsewhere / load.sequences - self.peers)
            self.peers = peers if peers > 1e-3 else 0.0


def at_like_load(candidates: Sequence[Engine], held_out: Collection[str]) -> Sequence[Engine]:
    """A held-out engine alone if it has fewer requests than the others' mean, or else those."""
    held = next((engine for engine in candidates if engine.name in held_out), None)
    others = [engine for engine in candidates if engine is not held]
    if held is None or not others:
        return candidates
    mean = sum(engine.load.total for engine in others) / len(others)
    return [held] if held.load.total + held.load.shunned <= max(mean - 0.5, 0) else others


class Shortlist:
    """Last time's cheapest, the idlest, the holders of the prompt, and a few at random."""

    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self._cheapest: dict[tuple[str, int], list[Engine]] = {}  # by workload and traits

    def pick(
        self, kind: tuple[str, int], candidates: Sequence[Engine], matches: Matches
    ) -> list[Engine]:
        listed = [engine for engine in self._cheapest.get(kind, ()) if engine in candidates]
        loads = [engine.load.total + engine.load.shunned for engine in candidates]
        listed.append(candidates[loads.index(min(loads))])
        if matches and len(holders := matches[0][1]) <= SHORTLIST:
            listed += [engine for engine in candidates if engine.load.cache in holders][:_SAMPLED]
        listed += self._rng.choices(candidates, k=_SAMPLED)
        return list(dict.fromkeys(listed))

    def remember(self, kind: tuple[str, int], priced: list[tuple[Price, Engine]]) -> None:
        best = sorted(priced, key=lambda entry: entry[0].cost)[:_REMEMBERED]
        self._cheapest[kind] = [engine for _, engine in best]


@dataclass(frozen=True, slots=True)
class Rule:
    """A rule applies to the requests that match all three lists. An empty list matches any."""

    workloads: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    pin: tuple[str, ...] = ()  # only these engines, if any are named
    bar: tuple[str, ...] = ()  # never these
    max_length: int | None = None  # the longest draft that these requests may get

    def matches(self, request: Request) -> bool:
        return (
            (not self.workloads or request.workload in self.workloads)
            and (not self.models or request.model in self.models)
            and (not self.keys or request.key in self.keys)
        )

    def admits(self, engine_name: str) -> bool:
        return (not self.pin or engine_name in self.pin) and engine_name not in self.bar


def allowed(rules: Iterable[Rule], request: Request, engine_name: str) -> bool:
    """Whether every rule that applies to the request admits the engine."""
    return all(rule.admits(engine_name) for rule in rules if rule.matches(request))


def length_cap(rules: Iterable[Rule], request: Request) -> int | None:
    """The lowest cap on the draft length among the rules that apply to the request."""
    caps = (rule.max_length for rule in rules if rule.matches(request))
    return min((cap for cap in caps if cap is not None), default=None)
