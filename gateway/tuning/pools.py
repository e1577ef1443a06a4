"""The fleet as the planner sees it: a pool for each model and number of GPUs."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations_with_replacement

from engines.launch import catalog
from gateway.config import Config, EngineConfig
from gateway.pool.fleet import Fleet
from gateway.pool.upstreams import Upstream
from gateway.tuning.controls.board import Board
from gateway.tuning.journal import TuningJournal
from gateway.tuning.targets import Surroundings, TuningTarget, target_name
from policies.planning.evidence import Loads, Memory
from policies.planning.lengths import (
    ADAPTIVE,
    UNDECLARED,
    drafts_a_block,
    family,
    live_choices,
    looks_up,
    usual_lengths,
    varies_with_load,
    with_adaptive_switched,
)
from policies.planning.meters import Meters
from policies.planning.plans import PlannedEngine, Situation
from policies.planning.tuner import Tuner
from policies.requests import UNCLASSIFIED
from policies.routing.router import Router
from policies.settings import INFERRED, Setting


def group(fleet: Fleet) -> dict[str, list[Upstream]]:
    """Engines that can be compared, by a name for their pool."""
    pools: dict[str, list[Upstream]] = {}
    for upstream in fleet.upstreams.values():
        if upstream.model:
            name = f"{upstream.model} | {len(upstream.endpoint.gpus) or 1} GPU"
            pools.setdefault(name, []).append(upstream)
    return pools


def setting_of(upstream: Upstream) -> Setting:
    """As declared, or as its /metrics show. An attached engine is live if it runs the plugin."""
    setting = upstream.endpoint.setting
    if setting is None and upstream.plain:
        setting = Setting()
    elif setting is None:
        options = json.dumps({UNDECLARED: upstream.name})
        setting = Setting(INFERRED, int(upstream.length.longest or 0), options=options)
    if target_name(upstream) or not setting.speculates:
        return setting
    return replace(setting, live=upstream.takes_hints)


def is_pinned(upstream: Upstream) -> bool:
    return upstream.length.mode == "pinned"


def undeclared_on(setting: Setting) -> str | None:
    """The engine whose setting this is, if the policy file does not say what it is."""
    name: str | None = json.loads(setting.options).get(UNDECLARED)
    return name


class Pool:
    def __init__(self, name: str, memory: Memory, config: Config) -> None:
        self.name = name
        self.upstreams: list[Upstream] = []
        self.targets: list[TuningTarget] = []  # that its engines belong to
        self.heard = 0.0  # the time of what it last took from other replicas' memories
        self.config = config  # under which its memory was last checked
        self.loads = Loads()
        self.tuner = Tuner(memory, config.tuning.limits)

    @property
    def model(self) -> str:
        return self.upstreams[0].model or ""

    def upstream(self, name: str) -> Upstream | None:
        return next((upstream for upstream in self.upstreams if upstream.name == name), None)

    def target_of(self, engine: str) -> TuningTarget | None:
        name = target_name(upstream) if (upstream := self.upstream(engine)) else None
        return next((target for target in self.targets if target.name == name), None)

    def situation(self, meters: Meters, fleet: Fleet, config: Config) -> Situation | None:
        """A copy that another thread can plan from. None until a request has been answered."""
        settings = {upstream.name: setting_of(upstream) for upstream in self.upstreams}
        self.tuner.memory.learn(meters.evidence(settings))
        load = self.loads.usual(2 * config.tuning.cooldown) or 1.0
        names = {name for upstream in self.upstreams for name in upstream.models}
        usage = meters.usage(settings, names, load)
        if usage is None:
            return None
        # Another balancer does not place requests by their workloads, or by the engines' speeds.
        usage = replace(usage, adaptive=False) if UNCLASSIFIED in usage.streams else usage
        engines = [
            PlannedEngine(
                each.name, settings[each.name], each.in_service, True, meters.answered(each.name)
            )
            for each in self.upstreams
        ]
        candidates = self._candidates(config)
        drafters = {family(each) for each in candidates if each.live}
        candidates += [each for each in settings.values() if family(each) not in drafters]
        spreads = [each.room.spread for each in self.upstreams if each.room]
        return Situation(
            tuple(engines),
            usage,
            tuple(self.tuner.memory.evidence),
            tuple(dict.fromkeys(candidates)),
            config.tuning.mean_slo(config.slo_on(names), max(spreads, default=1.0)),
            mixed=usage.adaptive and not fleet.rules,
        )

    def tunable(
        self, situation: Situation, free: Sequence[TuningTarget], fleet: Fleet, config: Config
    ) -> Situation:
        """The same, for a tuner: it can change only these targets, and only as declared."""
        irreplaceable = _irreplaceable(self.upstreams, fleet)
        # A restart would undo an operator's pin on a length.
        pinned = {target_name(each) for each in self.upstreams if is_pinned(each)}

        def for_tuner(engine: PlannedEngine, upstream: Upstream) -> PlannedEngine:
            target, canary = self.target_of(engine.name), upstream.endpoint.canary
            spare = bool(target and target.spare)
            movable = target in free and target_name(upstream) not in pinned and not canary
            return replace(
                engine,
                changeable=movable and (spare or engine.name not in irreplaceable),
                group=target_name(upstream) if canary or (target and target.uses_canary) else None,
                spare=spare,
            )

        return replace(
            situation,
            engines=tuple(map(for_tuner, situation.engines, self.upstreams)),
            candidates=tuple(self._candidates(config)),
            mixed=situation.mixed and not any(target.is_deployment for target in free),
        )

    def _candidates(self, config: Config) -> list[Setting]:
        entries = {upstream.endpoint.entry for upstream in self.upstreams}
        own = [engine for engine in config.engines if engine.name in entries]
        names = [self.model, *(name for upstream in self.upstreams for name in upstream.models)]
        names += [name for target in self.targets for name in target.models]
        running = [setting_of(each) for each in self.upstreams]
        return _candidates(config, own, self.targets, names, running)


class Pools:
    """The pools that the fleet makes now, each with its tuner."""

    def __init__(
        self,
        around: Surroundings,
        router: Router,
        journal: TuningJournal,
        targets: Callable[[], list[TuningTarget]],
        board: Board,
    ) -> None:
        self._config, self._fleet, self._meters = around.config, around.fleet, Meters(router)
        self._journal, self._targets, self._board = journal, targets, board
        self._pools: dict[str, Pool] = {}

    def regroup(self) -> list[Pool]:
        config, targets, found = self._config(), self._targets(), {}
        for name, upstreams in group(self._fleet).items():
            pool = self._pools.get(name)
            if pool is None or (pool.config is not config and not pool.tuner.trial):
                model = upstreams[0].model
                launches = [one for one in config.launches if model in one.served_models]
                memory = self._journal.memory(name, launches)
                pool = pool or Pool(name, memory, config)
                pool.config, pool.tuner.memory = config, memory
            own = set(map(target_name, upstreams))
            pool.upstreams, pool.targets = upstreams, [t for t in targets if t.name in own]
            pool.tuner.limits = config.tuning.limits
            self._hear(pool)
            found[name] = pool
        self._pools = found
        return list(found.values())

    def of(self, target: str) -> Pool | None:
        pools = self._pools.values()
        return next((each for each in pools if target in map(target_name, each.upstreams)), None)

    def situation(self, pool: Pool) -> Situation | None:
        return pool.situation(self._meters, self._fleet, self._config())

    def answered(self, engine: str) -> int:
        return self._meters.answered(engine)

    def sample(self, queued: int) -> None:
        """Note each pool's load."""
        for upstream in filter(is_pinned, self._fleet.upstreams.values()):
            self._meters.forget(upstream.name)  # it does not show what its setting can do
        loads = {
            pool: sum(self._meters.sequences(upstream.name) for upstream in pool.upstreams)
            for pool in self.regroup()
        }
        total = sum(loads.values())
        for pool, load in loads.items():
            share = load / total if total else 1 / len(loads)
            pool.loads.add(load + share * queued, time.time())

    def share(self, pool: Pool) -> None:
        """Any replica may tune a Deployment next, and must not repeat a trial that failed."""
        if any(upstream.endpoint.deployment for upstream in pool.upstreams):
            self._board.remember(pool.name, pool.tuner.memory)

    def _hear(self, pool: Pool) -> None:
        if (note := self._board.memory(pool.name)) and note.time > pool.heard:
            pool.heard, memory, heard = note.time, pool.tuner.memory, note.value
            memory.failures = list(dict.fromkeys([*memory.failures, *heard.failures]))
            for trial in sorted({*memory.trials, *heard.trials}, key=lambda each: each.time):
                memory.note_trial(trial)
            memory.rested_from = max(memory.rested_from or 0, heard.rested_from or 0) or None


def is_allowed(
    setting: Setting, target: TuningTarget, kin: Sequence[TuningTarget], config: Config
) -> bool:
    """Whether the policy file still offers this setting to a target. `kin` are its pool's."""
    names = list(target.models)
    entries = [engine for engine in config.engines if engine.model in (None, *names)]
    return setting in _candidates(config, entries, [target, *kin], names, [setting])


def _candidates(
    config: Config,
    entries: list[EngineConfig],
    targets: Sequence[TuningTarget],
    names: list[str],
    running: list[Setting],
) -> list[Setting]:
    """What the engines of one model may run. `names` are the model's, its main one first."""
    models = {None, *names, *(entry.model for entry in entries)}
    declared = [entry.setting for entry in entries if entry.setting is not None]
    declared += [target.declared for target in targets if target.is_deployment]
    listed = [
        setting
        for candidate in config.tuning.candidates
        if candidate.target in models
        for setting in candidate.settings
    ]
    found = []
    if live := [each for each in running if each.live]:
        free = [each for each in [*declared, *listed] if _may_switch_adaptive(each, listed, config)]
        offered = live_choices([*declared, *listed, *map(with_adaptive_switched, free)])
        drafters = set(map(family, offered))
        found += live_choices(offered, [each for each in live if family(each) in drafters])
    if len(live) < len(running):
        declared = [replace(each, live=False) for each in declared]
        if not config.tuning.candidates:
            listed = [each for one in declared for each in _other_lengths(one, names[0])]
        found += [*listed, *declared, Setting()]
    return list(dict.fromkeys(found))


def _may_switch_adaptive(setting: Setting, listed: list[Setting], config: Config) -> bool:
    """vLLM has adaptive verification for drafters with a model, given full graphs and no LoRA."""
    stated = any(each.method == setting.method and ADAPTIVE in each.options for each in listed)
    barred = any({"--enforce-eager", "--enable-lora"} & set(one.flags) for one in config.launches)
    return setting.speculates and not (looks_up(setting) or stated or barred)


def _other_lengths(setting: Setting, model: str) -> list[Setting]:
    if not setting.length or varies_with_load(setting):
        return []
    target = catalog.find(model)
    method = target.method(setting.method) if target else None
    known = method is not None and method.checkpoint == setting.drafter
    # A longer draft might not fit the block of a checkpoint that is not in the catalog.
    longest = setting.length if drafts_a_block(setting) and not known else None
    return [replace(setting, length=n) for n in usual_lengths(setting) if n <= (longest or n)]


def _irreplaceable(upstreams: Sequence[Upstream], fleet: Fleet) -> set[str]:
    """Engines that are the only choice of some request: by a rule, an adapter or their context."""
    everyone = [upstream.name for upstream in upstreams]
    choices = [
        [name for name in everyone if one.admits(name) and other.admits(name)]
        for one, other in combinations_with_replacement(fleet.rules, 2)
    ]
    for model in {name for upstream in upstreams for name in upstream.models}:
        if serving := fleet.serving.get(model):
            longest = max(serving.contexts.values())
            choices.append([name for name, size in serving.contexts.items() if size == longest])
    return {names[0] for names in choices if len(names) == 1}
