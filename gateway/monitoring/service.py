"""What a gateway records for its operators: counts, history, the request log and spans."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from starlette.types import Scope

from engines.wire.dialects import Dialect
from gateway.config import Config
from gateway.errors import Warn
from gateway.monitoring import goodput
from gateway.monitoring.counts import Tally
from gateway.monitoring.history import INTERVAL, History, Levels, Weights
from gateway.monitoring.logs import configure_log
from gateway.monitoring.overview import Overview
from gateway.monitoring.recent import RecentRequests
from gateway.monitoring.request_log import RequestLog, entry_of
from gateway.monitoring.savings.service import Savings
from gateway.monitoring.workers import FLUSH_INTERVAL, FOLDER_VARIABLE, Counts
from gateway.pool.fleet import Fleet
from gateway.relay.calls import Call
from gateway.tasks import background
from gateway.tuning.service import Tuning
from policies.requests import UNCLASSIFIED
from policies.routing.router import Router

if TYPE_CHECKING:
    from gateway.monitoring.tracing import Tracer

_LOSS_SHOWN = 60.0  # seconds that a warning of dropped lines stays


class Monitoring:
    def __init__(
        self, config: Config, leads: bool, fleet: Fleet, router: Router, tuner: Tuning, warn: Warn
    ) -> None:
        self.tally = Tally(config.metrics.buckets.model_dump())
        self.history = History()
        self.savings = Savings(config, leads, fleet, router, tuner, warn)
        self.recent = RecentRequests(fleet, router)
        self.overview = Overview(fleet, tuner, self.history, self.savings)
        self.tracer: Tracer | None = None
        folder = os.environ.get(FOLDER_VARIABLE) if config.server.workers > 1 else None
        self.counts = Counts(self.tally, Path(folder) if folder else None, leads)
        self._leads, self._fleet, self._router, self._warn = leads, fleet, router, warn
        self._log = RequestLog()
        self._dropped_at: float | None = None
        configure_log(config.logging)  # before the first line
        fleet.on_change.append(self._follow_pool)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        jobs = [self._keep_up, self._record] if self._leads else [self._keep_up]
        try:
            async with self.savings.running(), background(*jobs):
                yield
                if self._leads:
                    self.savings.take(await self.counts.read())
        finally:
            await self.flush()
            await asyncio.to_thread(self._log.close)
            if self.tracer:
                await asyncio.to_thread(self.tracer.close)

    def configure(self, config: Config) -> None:
        configure_log(config.logging)
        self._log.configure(config.logging)
        self.tally.slos = [each.slo for each in config.slos]
        self._workloads = [*config.classifier.names, UNCLASSIFIED]
        self.savings.configure(config)
        if self.tracer and self.tracer.section != config.tracing:
            asyncio.get_running_loop().run_in_executor(None, self.tracer.close)
            self.tracer = None
        if config.tracing.endpoint and not self.tracer:
            from gateway.monitoring import tracing

            self.tracer = tracing.Tracer(config.tracing)

    async def flush(self) -> None:
        """In a worker, hand its counts to the lead."""
        try:
            await self.counts.flush()
            self._warn("metrics", None)
        except OSError as error:
            message = f"A worker's requests are missing from the metrics: {error.strerror}."
            self._warn("metrics", message)

    def goodput(self) -> list[dict[str, Any]]:
        """Each SLO, and the share of the last minute's requests that were within it."""
        return goodput.describe(self.tally.slos, self.history.recent_counts())

    def begin(self, scope: Scope, dialect: Dialect) -> None:
        """A request is about to be relayed."""
        if self.tracer:
            self.tracer.begin(scope, dialect.path)

    def end(self, call: Call) -> None:
        self.tally.add(call)
        self._log.add(entry := entry_of(call))
        self.recent.ended.append((call.started, entry))
        if self.tracer:
            self.tracer.end(call)

    async def report(self, days: int, price: float | None) -> dict[str, Any]:
        """Up to this moment. Raises OSError or ValueError if the history can't be read."""
        self.savings.take(await self.counts.read())
        return await self.savings.report(days, price)

    def _follow_pool(self) -> None:
        self.tally.follow(self._fleet.upstreams, time.monotonic())

    async def _keep_up(self) -> None:
        while True:
            self._follow_pool()
            self._watch_log()
            await self.flush()
            await _until_next(FLUSH_INTERVAL)

    def _watch_log(self) -> None:
        own, now, problem = self.tally.own, time.monotonic(), self._log.problem
        if (dropped := self._log.dropped) > own["log_lines_dropped"]:
            own["log_lines_dropped"], self._dropped_at = dropped, now
        if not problem and self._dropped_at and now - self._dropped_at < _LOSS_SHOWN:
            problem = "Lines of the request log were dropped: they could not be written in time."
        self._warn("request log", problem)

    async def _record(self) -> None:
        while True:
            self.savings.take(rows := await self.counts.read())
            rows = rows | {key: row.copy() for key, row in self.savings.outside.rows.items()}
            self.history.record(
                rows, self._weights(), self._levels(), time.monotonic(), time.time()
            )
            # Just after the workers' flushes, so that each sample covers as much as the last.
            await _until_next(INTERVAL, FLUSH_INTERVAL / 2)

    def _levels(self) -> Levels:
        levels: dict[tuple[str, str], float] = {}
        for name, upstream in self._fleet.upstreams.items():
            counters = upstream.monitor.counters
            if upstream.problem is None:
                running = counters.running if counters else None
                levels[name, "load"] = upstream.all_in_flight if running is None else running
                if (length := upstream.length.mean) is not None:
                    levels[name, "draft_length"] = length
        return levels

    def _weights(self) -> Weights:
        weights: dict[str, dict[str, float]] = {}
        for name, upstream in self._fleet.upstreams.items():
            learned = self._router.describe(upstream.engine, self._workloads)["workloads"]
            for workload, figures in learned.items():
                if figures["weight"]:
                    weights.setdefault(workload, {})[name] = round(figures["weight"], 4)
        return weights


async def _until_next(period: float, offset: float = 0.0) -> None:
    """Sleep to the next multiple of `period` on a clock that all processes share."""
    left = period - (time.monotonic() - offset) % period
    await asyncio.sleep(left if left > period / 4 else left + period)
