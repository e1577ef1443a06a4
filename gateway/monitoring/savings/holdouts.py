"""Carries out the holdout's spells: in the router, and on an engine with live lengths."""

import asyncio
import time

from engines.wire.client import EngineError
from engines.wire.lengths import PinRefused
from gateway.errors import Warn
from gateway.pool.fleet import Fleet
from gateway.pool.upstreams import Upstream
from gateway.tuning import pools
from policies.accounting.holdout import Holdout
from policies.lengths.control import LIVE
from policies.routing.router import Router

_LEAST_PIN = 0.1  # of a spell; so near its end, a pin that has just lapsed is not renewed


class Holdouts:
    """Every worker routes by the spells. Only a lead pins, and never over an operator's pin."""

    def __init__(self, fleet: Fleet, router: Router, leads: bool, warn: Warn) -> None:
        self.holdout = Holdout(0.0)
        self._fleet, self._router, self._leads, self._warn = fleet, router, leads, warn
        self._pin_ends: dict[str, float] = {}  # by engine, on the monotonic clock

    async def follow(self, may_pin: bool) -> None:
        held, pins, problems = set(), [], []
        now = time.monotonic()
        self._pin_ends = {name: end for name, end in self._pin_ends.items() if end > now}
        for upstreams in pools.group(self._fleet).values() if self.holdout.share else ():
            serving = {each.name: each for each in upstreams if each.in_service}
            plain = [name for name, each in serving.items() if each.plain]
            able = plain or [name for name, each in serving.items() if each.takes_hints]
            if serving and not able:
                problems.append(upstreams[0].model or "")
            spell = self.holdout.at(time.time(), able, len(serving))
            if not spell or len(plain) == len(serving):
                continue
            # An engine that joins or leaves changes whose turn it is, but not a spell under way.
            begun = (each for name, each in serving.items() if name in self._pin_ends)
            upstream = next(begun, serving[spell.engine])
            if upstream.plain or pools.is_pinned(upstream):
                held.add(upstream.name)
            elif self._leads and may_pin and spell.seconds_left > _LEAST_PIN * self.holdout.spell:
                pins.append(self._pin(upstream, spell.seconds_left))
        self._router.held_out = held
        message = f"The holdout needs a plain engine, or live lengths, for {', '.join(problems)}."
        self._warn("holdout", message if problems else None)
        await asyncio.gather(*pins)

    async def _pin(self, upstream: Upstream, seconds: float) -> None:
        """The pin lapses by itself, so a gateway that is killed leaves no engine at length 0."""
        try:
            if upstream.length.mode == LIVE:
                await upstream.pin(0, seconds)
                self._pin_ends[upstream.name] = time.monotonic() + seconds
            self._warn("holdout pin", None)
        except (PinRefused, EngineError) as error:
            self._warn("holdout pin", f"The holdout can't set {upstream.name} to length 0: {error}")
