"""Measures each engine from the requests that it answers.

The router's estimates follow the present load, which suits prices. Plans compare loads and
settings, so the planner keeps sums of its own: one set for each engine and band of batch size.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from itertools import zip_longest
from math import inf
from statistics import fmean

from policies.estimation.engines import Engine
from policies.estimation.observations import Observation
from policies.planning.evidence import HORIZON, Accepted, Evidence, band
from policies.planning.forecasts import Stream, Usage
from policies.routing.router import Router
from policies.settings import Setting

_LEAST_REQUESTS = 5  # before a setting counts as measured at a load
_COLD = 2  # an engine's first requests wait for kernels to compile
_LONGEST = 4096  # tokens for which one answer counts at most
_OUTLIER = 8.0  # times the engine's recent TPOT; a request counts as at most this slow
_LONG_PROMPT = 512  # tokens; a shorter prompt's prefill is lost in the step that carries it
_RARE = 0.005  # a workload with a smaller share of requests is left out of plans


@dataclass(slots=True)
class _WorkloadSums:
    requests: float = 0.0
    tokens: float = 0.0  # after each answer's first
    counted: float = 0.0  # of those tokens, the ones whose steps were counted
    steps: float = 0.0
    drafts: float = 0.0
    drafted: float = 0.0
    positions: tuple[float, ...] = ()

    def merge(self, other: "_WorkloadSums", weight: float) -> None:
        self.requests += weight * other.requests
        self.tokens += weight * other.tokens
        self.counted += weight * other.counted
        self.steps += weight * other.steps
        self.drafts += weight * other.drafts
        self.drafted += weight * other.drafted
        pairs = zip_longest(self.positions, other.positions, fillvalue=0.0)
        self.positions = tuple([old + weight * new for old, new in pairs])


@dataclass(slots=True)
class _Sums:
    """Of the requests that ran in one band."""

    workloads: dict[str, _WorkloadSums] = field(default_factory=dict)
    requests: float = 0.0
    tokens: float = 0.0
    seconds: float = 0.0
    first_steps: float = 0.0  # that `seconds` covers, beside those that made `tokens`
    prefilled: float = 0.0  # tokens, meanwhile
    batch: float = 0.0  # this and the next two are weighted by seconds
    prompts: float = 0.0  # the mean prompt in the batch
    age: float = 0.0
    held: float = 0.0  # a request's own context, weighted by tokens
    prompt: float = 0.0
    uncached: float = 0.0
    depth: float = 0.0  # weighted by `uncached`
    timed: float = 0.0  # long prompts whose prefill was timed, with the next three
    timed_tokens: float = 0.0
    timed_depth: float = 0.0
    timed_seconds: float = 0.0

    def add(self, seen: Observation, seconds: float) -> None:
        tokens = seen.output_tokens - 1
        weight = min(_LONGEST / tokens, 1.0)
        seconds *= weight
        self.requests += 1
        self.tokens += weight * tokens
        self.seconds += seconds
        self.prefilled += seconds * seen.prefill_rate
        if seen.with_prefill:
            self.first_steps += weight
            self.prefilled += weight * seen.uncached
        self.batch += seconds * seen.batch
        self.prompts += seconds * seen.prompts / max(seen.batch, 1.0)
        self.age += seconds * seen.age
        self.held += weight * tokens * (seen.prompt_tokens + weight * tokens / 2)
        self.prompt += seen.prompt_tokens
        self.uncached += seen.uncached
        depth = seen.uncached * max(seen.prompt_tokens - seen.uncached / 2, 0.0)
        self.depth += depth
        if seen.prefill_time and seen.uncached >= _LONG_PROMPT:
            self.timed += 1
            self.timed_tokens += seen.uncached
            self.timed_depth += depth
            self.timed_seconds += seen.prefill_time
        own = _WorkloadSums(1 / weight, tokens)
        if seen.steps:
            own.counted, own.steps = tokens, seen.steps
        if counts := seen.acceptance:
            own.drafts, own.drafted = counts.drafts, counts.drafted
            own.positions = counts.per_position
        self._workload(seen.workload).merge(own, weight)

    def merge(self, other: "_Sums", weight: float = 1.0) -> "_Sums":
        for each in fields(self)[1:]:
            setattr(self, each.name, getattr(self, each.name) + weight * getattr(other, each.name))
        for name, sums in other.workloads.items():
            self._workload(name).merge(sums, weight)
        return self

    @property
    def mean_depth(self) -> float:
        return self.depth / max(self.uncached, 1.0)

    def _workload(self, name: str) -> _WorkloadSums:
        return self.workloads.get(name) or self.workloads.setdefault(name, _WorkloadSums())


class _Meter:
    """One engine, since it took on its setting."""

    def __init__(self, identity: str) -> None:
        self.identity = identity
        self.bands: dict[int, _Sums] = {}
        self._requests = 0
        self._tpot = 0.0  # a recent geometric mean, which one absurd reply hardly moves

    def add(self, seen: Observation) -> None:
        if seen.output_tokens < 2 or seen.seconds <= 0:
            return
        self._requests += 1
        tpot = seen.seconds / seen.output_tokens
        usual = self._tpot or tpot
        self._tpot = usual * (tpot / usual) ** 0.1
        if self._requests <= _COLD:
            return
        # A short answer may spend most of its time on its own prompt, or on another's.
        seconds = min(seen.seconds, _OUTLIER * usual * (seen.output_tokens + 64))
        key = band(seen.batch)
        (self.bands.get(key) or self.bands.setdefault(key, _Sums())).add(seen, seconds)
        if self._requests % (HORIZON // 5) == 0:
            kept = (each for each in self.bands.items() if each[1].requests > 1)
            self.bands = {key: _Sums().merge(sums, 0.8) for key, sums in kept}


class Meters:
    """Measures every engine of a router, from the requests that the router learns from."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._meters: dict[str, _Meter] = {}
        router.listeners.append(self._add)

    def evidence(self, settings: Mapping[str, Setting]) -> list[Evidence]:
        """On the settings of these engines, which are given by name. The best measured is last."""
        engines: dict[Setting, list[Engine]] = {}
        for name, setting in settings.items():
            if self._meter(name):
                engines.setdefault(setting, []).append(self._router.engines[name])
        found = [each for setting, alike in engines.items() for each in self._of(setting, alike)]
        return sorted(found, key=lambda each: each.requests)

    def usage(self, engines: Iterable[str], models: Collection[str], load: float) -> Usage | None:
        """What is asked of a model, by any of its names. None before its first answer."""
        router = self._router
        known = [router.traffic[model] for model in models if model in router.traffic]
        if not known:
            return None
        traffic = max(known, key=lambda each: sum(one.count for one in each.workloads.values()))
        whole = _Sums()
        for meter in filter(None, map(self._meter, engines)):
            for sums in meter.bands.values():
                whole.merge(sums)
        uncached = whole.uncached / whole.prompt if whole.prompt else 1.0
        streams = {
            name: Stream(
                share,
                each.prompt_tokens * uncached,
                each.output_tokens,
                each.prompt_tokens + each.output_tokens / 2,
            )
            for name, share in traffic.mix.items()
            if share >= _RARE and (each := traffic.workloads.get(name))
        }
        if not streams:
            return None
        usage = Usage(
            load, streams, router.policy == "adaptive", router.objective, whole.mean_depth
        )
        # Long requests are in the batch for longer, so it holds more than the mean request does.
        scale = whole.held / whole.tokens / usage.context if whole.tokens else 1.0
        streams = {key: replace(one, context=one.context * scale) for key, one in streams.items()}
        return replace(usage, streams=streams)

    def answered(self, name: str) -> int:
        """The requests that an engine has answered since it took on its setting."""
        engine = self._router.engines.get(name)
        return engine.requests.total() if engine else 0

    def sequences(self, name: str) -> int:
        """Running or waiting on an engine at this moment, whoever sent them."""
        engine = self._router.engines.get(name)
        return engine.load.total if engine else 0

    def forget(self, name: str) -> None:
        self._meters.pop(name, None)

    def _add(self, seen: Observation) -> None:
        meter = self._meters.get(seen.engine)
        if meter is None or meter.identity != seen.identity:
            for name in self._meters.keys() - self._router.engines.keys():
                self.forget(name)
            meter = self._meters[seen.engine] = _Meter(seen.identity)
        meter.add(seen)

    def _meter(self, name: str) -> _Meter | None:
        meter, engine = self._meters.get(name), self._router.engines.get(name)
        return meter if meter and engine and meter.identity == engine.identity else None

    def _of(self, setting: Setting, engines: list[Engine]) -> Iterable[Evidence]:
        # One slow engine among several is degraded. If all are slow, so is their setting.
        engines = [each for each in engines if not each.warnings] or engines
        bands: dict[int, _Sums] = {}
        for engine in engines:
            for key, sums in self._meters[engine.name].bands.items():
                bands.setdefault(key, _Sums()).merge(sums)
        engine = max(engines, key=lambda each: each.requests.total())
        reported = self._router.describe(engine, list(engine.requests))["workloads"]
        inferred = {name: each["tokens_per_step"] for name, each in reported.items()}
        limit, kv_tokens = engine.load.limit, engine.load.kv_tokens
        if not engine.load.batch_limit and engine.load.total <= limit:
            limit = inf  # a burst of prefills can pass for a limit, so believe it only in a queue
        parts = list(bands.values())
        if all(sums.requests < _LEAST_REQUESTS for sums in parts):
            # A slow engine gets few requests, and would hold up advice on all the others.
            parts = [reduce(_Sums.merge, parts, _Sums())]
        for sums in parts:
            if found := _evidence(setting, sums, inferred):
                yield replace(found, batch_limit=_known(limit), kv_tokens=_known(kv_tokens))


def _evidence(
    setting: Setting, sums: _Sums, inferred: Mapping[str, float | None]
) -> Evidence | None:
    """`inferred` has the router's tokens a step, for replies that do not count their steps."""
    workloads = {}
    for name, each in sums.workloads.items():
        tokens = each.counted / each.steps if 2 * each.counted > each.tokens else inferred.get(name)
        if tokens:
            positions = tuple(count / each.drafts for count in each.positions if each.drafts)
            workloads[name] = Accepted(round(each.requests), max(tokens, 1.0), positions)
    if sums.requests < _LEAST_REQUESTS or not workloads:
        return None
    own = [sums.workloads[name] for name in workloads]
    steps_a_token = fmean(
        [1 / each.tokens_per_step for each in workloads.values()], [each.tokens for each in own]
    )
    steps = sums.tokens * steps_a_token + sums.first_steps
    step = sums.seconds / steps
    reporting = sum(each.steps for each in own if each.drafts)
    written = sums.age * sums.tokens / sums.seconds**2  # by a running sequence
    # The step that carries a prefill would have run anyway, and takes half of a mean step or so.
    prefill = max(sums.timed_seconds - sums.timed * step / 2, 0.0)
    return Evidence(
        setting,
        round(sums.requests),
        workloads,
        step,
        sums.batch / sums.seconds,
        sums.prompts / sums.seconds + written,
        sums.prefilled / steps,
        prefill / sums.timed_tokens if sums.timed >= _LEAST_REQUESTS else 0.0,
        drafted=sum(each.drafted for each in own) / reporting if reporting else None,
        depth=sums.mean_depth,
        timed_depth=sums.timed_depth / max(sums.timed_tokens, 1.0),
    )


def _known(limit: float) -> float | None:
    return limit if 0 < limit < inf else None
