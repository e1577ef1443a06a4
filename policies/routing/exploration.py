"""Choosing among priced engines: the cheapest, unless it is worth finding out about another.

Two things lead away from the cheapest. Costs are drawn from their uncertainty (Thompson sampling),
which settles what is thinly measured. And an engine that has gone unused is probed, which is how a
recovery is noticed. Both spend from one budget that grows by `share` with each request. A request
spends its cost over the cheapest cost, so the budget bounds the time lost as well as the count.
"""

from math import inf
from random import Random
from statistics import NormalDist

from policies.estimation.engines import Engine
from policies.routing.prices import Price

DEFAULT_SHARE = 0.02  # chosen, so that exploring loses under 2% of the time

CHEAPEST = "lowest cost"
TIED = "its cost equals the lowest, within the error"
UNTRIED = "exploring: its setting has not had such a request"
SAMPLED = "exploring: its cost is uncertain and may be the lowest"
PROBED = "exploring: it has not been tried lately"
RECOVERING = "exploring: its last answer was faster than expected"

_SAVINGS = 12.0  # the most that the budget holds: three tries of an engine at four times the cost
_NEAR_TIE = 1.03  # about the error of a settled price; such a choice is not charged
# At the default share the budget pays for a probe every 50 to 150 requests, which these bracket.
_IDLE = 250  # requests to the pool after which an unused engine is probed,
_IDLE_WHILE_WARNED = 40  # or one with a warning,
_IDLE_WHILE_BETTER = 10  # or one that has just done better than expected,
_IDLE_FOR_KIND = 1500  # or one that has had no request of this workload and traits
_UNTRIED = 0.33  # a standard error just below that of unmeasured traits
_DRAWS = 256  # normal deviates, made in advance to save CPU


class Explorer:
    def __init__(self, rng: Random, share: float) -> None:
        self.share = share
        self._rng = rng
        self._budget = _SAVINGS
        self._normal = [NormalDist().inv_cdf((i + 0.5) / _DRAWS) for i in range(_DRAWS)]
        rng.shuffle(self._normal)

    def choose(
        self, priced: list[tuple[Price, Engine]], kind: tuple[str, int], tick: int
    ) -> tuple[Engine, str]:
        """Pick an engine for a request of this workload and these traits, and say why."""
        if not self.share:
            return min(priced, key=lambda entry: entry[0].cost)[1], CHEAPEST
        if self._budget < _SAVINGS:
            self._budget += self.share
        draw, normal = self._rng.getrandbits(8), self._normal
        lowest = lowest_drawn = inf
        cheapest, chosen = priced[0][1], priced[0]
        for entry in priced:
            price, engine = entry
            cost, error = price.cost, price.standard_error
            if error > _UNTRIED and kind not in engine.tried_at:
                return engine, UNTRIED
            if engine.looks_better and tick - engine.routed_at > _IDLE_WHILE_BETTER:
                engine.looks_better = False
                return engine, RECOVERING
            if cost < lowest:
                lowest, cheapest = cost, engine
            # Engines that share estimates share a draw, so that chance never unbalances them.
            drawn = error * normal[(draw + engine.draw) % _DRAWS]
            drawn = cost * (1 + drawn) if drawn > 0 else cost / (1 - drawn)
            if drawn < lowest_drawn:
                lowest_drawn, chosen = drawn, entry
        # A probe is in no hurry, so time is saved by looking on one request in four.
        due = _longest_due(priced, kind, tick) if self._budget > 0 and draw % 4 == 0 else None
        price, engine = due or chosen
        if engine is cheapest:
            return engine, CHEAPEST
        if not due and price.cost <= lowest * _NEAR_TIE:
            return engine, TIED
        if self._budget <= 0:
            return cheapest, CHEAPEST
        self._budget -= min(price.cost / lowest, _SAVINGS)
        return engine, PROBED if due else SAMPLED


def _longest_due(
    priced: list[tuple[Price, Engine]], kind: tuple[str, int], tick: int
) -> tuple[Price, Engine] | None:
    due = [entry for entry in priced if _is_due(entry[1], kind, tick)]
    return min(due, key=lambda entry: entry[1].routed_at) if due else None


def _is_due(engine: Engine, kind: tuple[str, int], tick: int) -> bool:
    return (
        tick - engine.routed_at > (_IDLE_WHILE_WARNED if engine.is_degraded else _IDLE)
        or tick - engine.tried_at.get(kind, 0) > _IDLE_FOR_KIND
    )
