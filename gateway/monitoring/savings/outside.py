"""Learns from requests that reach the engines without passing the gateway, and counts them."""

import time
from collections import defaultdict
from collections.abc import Collection

from engines.wire.metrics import Counters, latency_growth
from gateway.monitoring.counts import DURATION, FIRST_TOKEN, TOKEN_TIME, Row, Rows, new_row, total
from gateway.pool.upstreams import Upstream
from gateway.relay.calls import Result
from policies.accounting.bypass import observations
from policies.accounting.work import Work
from policies.requests import UNCLASSIFIED
from policies.routing.router import Router

_AT_ONCE = 8  # requests behind a mean one, unless the engine falls idle first


class Outside:
    """Every replica reads the same counters, so what is learned here is not shared."""

    def __init__(self, router: Router) -> None:
        self.rows: Rows = defaultdict(new_row)  # as `Tally.rows`
        self._router = router
        self._unlearned: dict[str, tuple[str, Work]] = {}  # with the engine's identity

    def add(self, upstream: Upstream, work: Work, before: Counters, after: Counters) -> Row:
        """Returns what was counted."""
        self._learn(upstream, work, idle=not after.running)
        row = new_row()
        row[Result.OK], row["output_tokens"] = work.requests, work.tokens + work.requests
        row[FIRST_TOKEN.sum] = work.first_token_seconds
        row[DURATION.sum] = work.first_token_seconds + work.decode_seconds
        first_tokens, tokens = latency_growth(before.page, after.page)
        for histogram, buckets in ((FIRST_TOKEN, first_tokens), (TOKEN_TIME, tokens)):
            for low, high, count in buckets:
                histogram.spread(row, low, high, count)
        total([row], into=self.rows[upstream.name, UNCLASSIFIED])
        return row

    def follow(self, engines: Collection[str]) -> None:
        for name in {name for name, _ in self.rows}.difference(engines):
            del self.rows[name, UNCLASSIFIED]
            self._unlearned.pop(name, None)

    def _learn(self, upstream: Upstream, work: Work, idle: bool) -> None:
        engine = upstream.engine
        identity, earlier = self._unlearned.pop(upstream.name, ("", Work()))
        whole = (earlier if identity == engine.identity else Work()).add(work)
        if whole.requests < _AT_ONCE and not idle:
            self._unlearned[upstream.name] = engine.identity, whole
            return
        for seen in observations(engine, upstream.model or "", whole):
            self._router.learn(seen, time.monotonic())
