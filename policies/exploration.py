"""Choosing among priced engines: the cheapest, unless it is worth finding out about another.

Two things lead away from the cheapest. Costs are drawn from their uncertainty (Thompson sampling),
which settles what is thinly measured. And an engine that has gone unused is probed, which is how a
recovery is noticed. Both spend from one budget that grows by `share` with each request. A request
spends its cost over the cheapest cost, so the budget bounds the time lost as well as the count.
"""

from random import Random
from statistics import NormalDist

from policies.changes import SLOW
from policies.members import Member
from policies.observations import Price

DEFAULT_SHARE = 0.02

CHEAPEST = "lowest cost"
SAMPLED = "exploring: its cost is uncertain and may be the lowest"
PROBED = "exploring: it has not been tried lately"

_SAVINGS = 12.0  # the most that the budget holds, and what it starts with
_NEAR_TIE = 1.03  # a choice this close to the cheapest is not charged
_IDLE = 250  # requests to the pool after which an unused engine is probed,
_IDLE_WHILE_WARNED = 40  # or one with a warning,
_IDLE_FOR_KIND = 1500  # or one that has had no request of this workload and traits
_DRAWS = 256


class Explorer:
    def __init__(self, rng: Random, share: float) -> None:
        self.share = share
        self._rng = rng
        self._budget = _SAVINGS
        self._normal = [NormalDist().inv_cdf((i + 0.5) / _DRAWS) for i in range(_DRAWS)]
        rng.shuffle(self._normal)

    def choose(
        self, priced: list[tuple[Price, Member]], kind: tuple[str, int], tick: int
    ) -> tuple[Member, str]:
        draw = self._rng.getrandbits(8)
        lowest = lowest_drawn = float("inf")
        cheapest = sampled = priced[0]
        due = None
        for entry in priced:
            price, member = entry
            cost = price.cost
            if cost < lowest:
                lowest, cheapest = cost, entry
            # Engines that share estimates share a draw, so that chance never unbalances them.
            drawn = price.doubt * self._normal[(draw + member.draw) % _DRAWS]
            drawn = cost * (1 + drawn) if drawn > 0 else cost / (1 - drawn)
            if drawn < lowest_drawn:
                lowest_drawn, sampled = drawn, entry
            if self._budget > 0 and _is_due(member, kind, tick):
                due = entry if due is None or member.routed_at < due[1].routed_at else due
        if not self.share:
            return cheapest[1], CHEAPEST
        self._budget = min(self._budget + self.share, _SAVINGS)
        price, member = due or sampled
        if member is cheapest[1]:
            return member, CHEAPEST
        if due or (price.cost > lowest * _NEAR_TIE and kind in member.tried_at):
            if self._budget <= 0:
                return cheapest[1], CHEAPEST
            self._budget -= min(price.cost / lowest, _SAVINGS)
        return member, PROBED if due else SAMPLED


def _is_due(member: Member, kind: tuple[str, int], tick: int) -> bool:
    idle = tick - member.routed_at
    if idle > _IDLE_WHILE_WARNED and (
        idle > _IDLE or member.watch.collapsed or member.pace.factor > SLOW
    ):
        return True
    return tick - member.tried_at.get(kind, 0) > _IDLE_FOR_KIND
