"""The gateway's state, with what an operator concludes from it: whether speculation pays."""

import asyncio
import time
from math import inf, prod
from urllib.parse import urlsplit

from engines.launch.gpus import GpuMemory, read_gpu_memory
from engines.wire.lengths import LengthStatus
from gateway.access import is_loopback
from gateway.monitoring.counts import Rows, answers_of, new_row, requests
from gateway.monitoring.history import History
from gateway.monitoring.savings.accounts import Account, Recent, note_on
from gateway.monitoring.savings.service import Savings
from gateway.monitoring.verdicts import Json as Json
from gateway.monitoring.verdicts import judge
from gateway.pool.endpoints import Endpoint
from gateway.pool.fleet import Fleet
from gateway.tuning import pools
from gateway.tuning.adviser import heeding
from gateway.tuning.service import Tuning
from policies.accounting import ledger

_MEMORY_INTERVAL = 10.0  # seconds; amd-smi takes a large part of one to start
_DECISIONS = 6  # the latest; /admin/tuning has them all
_COUNTED = 3  # recent requests that a workload's speedup on one engine must rest on


class Overview:
    """What the dashboard, `draftgate status` and the gauges of /metrics show."""

    def __init__(self, fleet: Fleet, tuner: Tuning, history: History, savings: Savings) -> None:
        self._fleet, self._tuner, self._history, self._savings = fleet, tuner, history, savings
        self._memory = _MemoryWatch()

    def add_to(self, state: Json) -> Json:
        """`state` is that of /admin/state."""
        upstreams, workloads, engines = self._fleet.upstreams, state["workloads"], state["engines"]
        accounts = {
            upstream.name: account
            for pool, members in pools.group(self._fleet).items()
            if (account := self._savings.accounts.get(pool))
            for upstream in members
        }
        rows = self._history.mix.items()
        mix = {key: row for key, row in rows if key[0] in upstreams and key[1] in workloads}
        everything = sum(map(requests, mix.values()))
        for engine in engines:
            upstream = upstreams[engine["name"]]
            _add_speedups(engine, accounts.get(upstream.name), mix)
            _add_draft_latency(engine, upstream.length)
            _add_traffic(engine, mix, everything)
            engine["label"] = pools.setting_of(upstream).label if upstream.model else None
            counters = upstream.monitor.counters
            engine["cache_hit_rate"] = counters.cache_hit_rate if counters else None
            engine["gpu_memory"] = self._memory.of(upstream.endpoint)

        def judged(some: list[Json]) -> Json:
            own = dict.fromkeys(accounts[each["name"]] for each in some if each["name"] in accounts)
            found = judge(some, list(own), mix, workloads, time.time())
            return found | {"bypassed": any(account.bypassed for account in own)}

        state |= judged(engines)
        state["by_model"] = {
            model: judged([each for each in engines if each["model"] == model])
            for model in dict.fromkeys(each["model"] for each in engines if each["model"])
        }
        state["recent"] = self._history.recent()
        state["gpu_seconds"] = {
            "used": self._savings.totals[ledger.USED],
            "plain": self._savings.totals[ledger.PLAIN],
            "saved": self._savings.saved,
        }
        tuning = self._tuner.report()
        state["advice"] = heeding(self._tuner.advice(), engines)
        decisions = tuning["decisions"]
        gains = [each["evidence"].get("gain", 1) for each in decisions if each["action"] == "keep"]
        state["tuning"] = tuning | {
            "decisions": decisions[:_DECISIONS],
            "decision_count": len(decisions),
            "total_gain": prod(gains),
        }
        return state


class _MemoryWatch:
    """The memory of this host's GPUs, read only while somebody is looking."""

    def __init__(self) -> None:
        self._known: dict[int, GpuMemory] = {}
        self._due = -inf

    def of(self, endpoint: Endpoint) -> Json | None:
        """The last figures, at once. If they are old, a new look begins."""
        host = endpoint.address or urlsplit(endpoint.url).hostname or ""
        if not (endpoint.gpus and is_loopback(host)):
            return None
        if time.monotonic() > self._due:
            self._due, self._task = inf, asyncio.create_task(self._read())
        gpus = [self._known[gpu] for gpu in endpoint.gpus if gpu in self._known]
        used, size = sum(gpu.used_mb for gpu in gpus), sum(gpu.total_mb for gpu in gpus)
        return {"used_bytes": used << 20, "total_bytes": size << 20} if size else None

    async def _read(self) -> None:
        try:
            self._known = await asyncio.to_thread(read_gpu_memory)
        finally:
            self._due = time.monotonic() + _MEMORY_INTERVAL


def _add_speedups(engine: Json, account: Account | None, mix: Rows) -> None:
    """Against a plain engine at the engine's own load."""
    name = engine["name"]
    recent, latest = (account and account.engines.get(name)) or (Recent(), None)
    speedup = ledger.speedup(recent.sum())
    engine["speedup"], engine["speedup_basis"] = speedup.value, speedup.basis
    engine["speedup_note"] = note_on(latest) if recent.time else "it has answered too few requests"
    engine["draft_cost"] = latest.draft_cost if latest else None
    rows = {each: mix.get((name, each), new_row()) for each in engine["workloads"]}
    parts = {each: answers_of(row) for each, row in rows.items()}
    factors = ledger.apportion(speedup.value or 1.0, parts)
    for each, workload in engine["workloads"].items():
        factor = 1.0 if engine["setting"] == "plain" else factors.get(each)
        counted = factor and round(requests(rows[each])) >= _COUNTED
        workload["speedup"] = speedup.times(factor).value if factor and counted else None


def _add_draft_latency(engine: Json, length: LengthStatus) -> None:
    """As the plugin times it, against a step with no drafts. Or else from the speedup's figures."""
    cost, step = engine["draft_cost"], engine["step_time"]
    if length.draft_latency is not None and (bare := length.step_times.get(0)):
        engine["draft_cost"] = length.draft_latency / bare
        latency, basis = length.draft_latency, "measured"
    elif cost is not None and step:
        latency, basis = max(step * cost / (1 + cost), 0.0), "inferred"
    else:
        latency, basis = None, "unknown"
    engine["draft_latency"], engine["draft_latency_basis"] = latency, basis


def _add_traffic(engine: Json, mix: Rows, everything: float) -> None:
    rows = {name: mix.get((engine["name"], name), new_row()) for name in engine["workloads"]}
    for name, workload in engine["workloads"].items():
        workload["share"] = requests(rows[name]) / everything if everything else 0.0
