"""`monitoring.savings`: keeps each pool's accounts in the background, and their history."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from gateway.config import Config
from gateway.errors import Warn
from gateway.monitoring.counts import Rows, growth, new_row, total
from gateway.monitoring.savings.accounts import Account, CounterSample
from gateway.monitoring.savings.archive import ANSWERS, LEDGER, AccountState, Archive, SettingChange
from gateway.monitoring.savings.holdouts import Holdouts
from gateway.monitoring.savings.outside import Outside
from gateway.monitoring.savings.reports import SIMULATED, UNSTATED, report
from gateway.pool.fleet import Fleet
from gateway.pool.upstreams import Upstream
from gateway.tasks import background
from gateway.tuning import pools
from gateway.tuning.service import Tuning
from policies.accounting import ledger
from policies.accounting.holdout import Holdout
from policies.accounting.work import Work
from policies.estimation.observations import Observation
from policies.requests import UNCLASSIFIED
from policies.routing.router import Router

LOOK = 0.5  # seconds between looks for new counters; these four are all in seconds
WINDOW = 6.0  # of work that is priced together
SAVE = 10.0  # the most that a crash can lose
SETTLED = 60.0  # for which a pool's new settings must have lasted, to count as a change


class Savings:
    def __init__(
        self, config: Config, leads: bool, fleet: Fleet, router: Router, tuner: Tuning, warn: Warn
    ) -> None:
        self.accounts: dict[str, Account] = {}  # by pool
        self.outside = Outside(router)
        self.totals = new_row()  # of all entries since the gateway started
        self.saved = 0.0  # GPU-seconds: the highest that the net saving has been
        self._holdouts = Holdouts(fleet, router, leads, warn)
        self._archive = Archive(config, warn) if leads else None
        self._fleet, self._router, self._tuner = fleet, router, tuner
        self._readings: dict[Upstream, CounterSample] = {}
        self._relayed = Counter[str]()  # answers since the last look, by engine, of any replica
        self._sent: dict[Upstream, int] = {}
        self._rows: Rows = {}
        self._recalled: dict[str, AccountState] = {}
        self._settings: dict[str, str | None] = {}  # by pool, as they last settled
        self._unsettled: dict[str, tuple[str, float]] = {}
        self._decided = 0.0  # the time of the tuner's last decision that was looked at
        if leads:
            router.listeners.append(self._count)

    def configure(self, config: Config) -> None:
        self._holdouts.holdout = Holdout(config.holdout.share, config.holdout.spell)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        jobs = [self._keep_accounts, self._keep_history] if self._archive else []
        try:
            async with background(self._hold_out, *jobs):
                yield
        finally:
            if self._archive:
                self._close()
                await self._archive.close()

    async def report(self, days: int, price: float | None) -> dict[str, Any]:
        """Raises OSError or ValueError if the history can't be read."""
        assert self._archive
        self._look()
        self._close()
        past = await self._archive.read(days)
        return await asyncio.to_thread(report, past, days, price, time.time())

    def warnings(self, engine: str) -> list[str]:
        return [
            f"it takes {factor:.2f} times as long as a plain engine did for such work, "
            "so the speedup is judged by those earlier figures"
            for account in self.accounts.values()
            if (factor := account.slow.get(engine))
        ]

    def take(self, rows: Rows) -> None:
        """File what this replica's workers have counted since the last time."""
        grown = growth(self._rows, rows)
        self._rows = {key: self._rows.get(key, new_row()) for key in rows}
        for (engine, workload), row in grown.items():
            total([row], into=self._rows[engine, workload])  # `rows` may be older than the last
            upstream = self._fleet.upstreams.get(engine)
            if self._archive and workload and upstream and upstream.model:
                self._archive.add(upstream.model, ANSWERS, workload, row, shared=False)

    def _count(self, seen: Observation) -> None:
        self._relayed[seen.engine] += seen.workload != UNCLASSIFIED

    async def _hold_out(self) -> None:
        while True:
            in_trial = self._holdouts.holdout.share and self._tuner.report()["activity"]
            await self._holdouts.follow(may_pin=not in_trial)
            await asyncio.sleep(LOOK)

    async def _keep_accounts(self) -> None:
        closed = time.monotonic()
        while True:
            self._look()
            if time.monotonic() - closed >= WINDOW:
                closed = time.monotonic()
                self._close()
            await asyncio.sleep(LOOK)

    async def _keep_history(self) -> None:
        assert self._archive
        self._recalled = await self._archive.recall()
        while True:
            await asyncio.sleep(SAVE)
            await self._archive.save()

    def _look(self) -> None:
        grouped, known = pools.group(self._fleet), self.accounts
        self.accounts = {
            name: known.get(name) or Account(upstreams[0]) for name, upstreams in grouped.items()
        }
        relayed, self._relayed = self._relayed, Counter()
        readings, self._readings = self._readings, {}
        sent, self._sent = self._sent, {each: each.monitor.sent for each in readings}
        for name, upstreams in grouped.items():
            account = self.accounts[name]
            done = {each: self._read(account, each, readings.get(each)) for each in upstreams}
            own = sum(each.monitor.sent - sent.get(each, 0) for each in upstreams)
            account.count(
                sum(work.requests for work in done.values()),
                max(sum(relayed[each.name] for each in upstreams), own),
                sum(each.all_in_flight for each in upstreams),
            )
            for upstream, work in done.items() if account.bypassed else ():
                if (work.tokens or work.requests) and self._archive:
                    pages = readings[upstream].counters, self._readings[upstream].counters
                    row = self.outside.add(upstream, work, *pages)
                    self._archive.add(account.model, ANSWERS, UNCLASSIFIED, row, shared=True)
        self.outside.follow(self._fleet.upstreams)

    def _read(self, account: Account, upstream: Upstream, before: CounterSample | None) -> Work:
        counters, at = upstream.monitor.counters, upstream.monitor.scraped_at
        if counters is None or at is None:
            return Work()
        after = self._readings[upstream] = CounterSample(counters, at, upstream.engine.identity)
        if before is None or before.time == at or before.identity != after.identity:
            return Work()
        return account.add(upstream, before, after, upstream.name in self._router.held_out)

    def _close(self) -> None:
        assert self._archive
        now, tuning = time.time(), self._tuner.report()
        tuned = self._note_decisions(tuning["decisions"])
        for name, upstreams in pools.group(self._fleet).items():
            if not (account := self.accounts.get(name)):
                continue
            if recalled := self._recalled.pop(name, None):
                self._settings[name] = recalled.settings
                for source, baseline in account.comparer.baselines.items():
                    baseline.restore(recalled.samples.get(source, []))
            settings = _settings(upstreams)
            if tuned or tuning["activity"]:  # the tuner's changes are noted with their trials
                self._settings[name] = None
            else:
                self._note_settings(name, settings, now)
            if entry := account.close(upstreams, now):
                self._book(name, entry, settings, upstreams)

    def _book(
        self, pool: str, entry: ledger.Entry, settings: str, upstreams: Sequence[Upstream]
    ) -> None:
        assert self._archive
        account = self.accounts[pool]
        total([entry], into=self.totals)
        self.saved = max(self.saved, self.totals[ledger.PLAIN] - self.totals[ledger.USED])
        seconds = entry[ledger.USED] + entry[ledger.UNPRICED]
        marks = {SIMULATED: self._fleet.simulated, UNSTATED: not upstreams[0].endpoint.gpus}
        row = entry | {key: seconds for key, holds in marks.items() if holds}
        self._archive.add(account.model, LEDGER, settings, row, shared=True)
        samples = {key: each.samples for key, each in account.comparer.baselines.items()}
        self._archive.remember(pool, AccountState(self._settings.get(pool), samples))

    def _note_settings(self, pool: str, settings: str, now: float) -> None:
        assert self._archive
        before = self._settings[pool] = self._settings.get(pool) or settings
        if self._unsettled.get(pool, ("", now))[0] != settings:
            self._unsettled[pool] = settings, now
        since = self._unsettled[pool][1]
        if settings != before and now - since >= SETTLED:
            change = SettingChange(since, self.accounts[pool].model, "operator", before, settings)
            self._archive.note(ascii([pool, before, settings]), change)
            self._settings[pool] = settings

    def _note_decisions(self, decisions: Sequence[Mapping[str, Any]]) -> bool:
        """Returns whether the tuner has kept a setting since the last look."""
        assert self._archive
        kept = [
            each for each in decisions if each["time"] > self._decided and each["action"] == "keep"
        ]
        for each in kept:
            upstream, evidence = self._fleet.upstreams.get(each["engine"]), each["evidence"]
            if not (model := each.get("model") or (upstream and upstream.model)):
                continue
            gain = (evidence["gain"], *evidence["gain_range"]) if "gain_range" in evidence else None
            figures = each["from"], each["to"], each["engine"], gain
            self._archive.note(
                repr(each["time"]), SettingChange(each["time"], model, "tuner", *figures)
            )
        first, self._decided = not self._decided, time.time()
        return bool(kept) and not first


def _settings(upstreams: Sequence[Upstream]) -> str:
    """Without their counts, so that scaling a pool is no change."""
    return " + ".join(sorted({pools.setting_of(each).label for each in upstreams}))
