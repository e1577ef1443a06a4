"""Advice on one of a running gateway's pools."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, cycle
from typing import Any, Self

from engines.launch import catalog
from gateway.config import Config, EngineConfig
from gateway.tuning.pools import Pool, setting_of, undeclared_on
from gateway.tuning.replies import Change, describe, reply
from gateway.tuning.targets import target_name
from policies.planning import capacity, running
from policies.planning.advice import Advice
from policies.planning.plans import PlannedEngine, Situation
from policies.settings import Setting

_FAULTS = {"down": "it is down", "failing": "its latest requests ended in errors"}


@dataclass(frozen=True, slots=True)
class Question:
    """Everything that advice depends on, copied so that another thread can answer."""

    model: str
    engines: list[Change]  # as they are
    entries: list[EngineConfig]
    situation: Situation | None
    loads: tuple[float, float] | None
    min_gain: float
    tuned: frozenset[str] = frozenset()  # engines that the tuner changes by itself

    @classmethod
    def about(
        cls, pool: Pool, situation: Situation | None, config: Config, free: set[str], now: float
    ) -> Self:
        """`free` names the targets that no pause, pin or obstacle keeps the tuner from."""
        entries = {entry.name: entry for entry in config.engines}
        settings = {upstream: setting_of(upstream) for upstream in pool.upstreams}
        engines = [
            Change(each.name, entries.get(each.endpoint.entry), own, own, each.endpoint.deployment)
            for each, own in settings.items()
        ]
        own = {upstream.endpoint.entry for upstream in pool.upstreams}
        only = not any(entry.model not in (None, pool.model) for entry in config.engines)
        kin = [e for e in config.engines if e.name in own or e.model == pool.model or only]
        if situation:
            failed = pool.tuner.memory.has_failed
            sound = [each for each in situation.candidates if not failed(each, now)]
            situation = replace(situation, candidates=tuple(sound))
        can_try = len(engines) > 1 or any(target.spare for target in pool.targets)
        auto = config.tuning.mode == "auto" and can_try
        tuned = frozenset(
            each.name
            for each in pool.upstreams
            if each.endpoint.canary or (auto and target_name(each) in free)
        )
        loads, least = pool.loads.range(), config.tuning.min_gain
        return cls(pool.model, engines, kin, situation, loads, least, tuned)

    def resized(self, size: int) -> Self:
        """The same traffic on so many engines. New ones start as copies of the present ones."""
        taken = {each.engine for each in self.engines}
        names = (name for n in count(len(taken) + 1) if (name := f"engine-{n}") not in taken)
        engines = self.engines[:size]
        if size < len(self.engines):  # every Deployment's replica count must then be stated
            engines = [replace(e, before=None) if e.is_pod else e for e in engines]
        for copied, _ in zip(cycle(self.engines), range(size - len(engines))):
            entry = copied.entry if copied.is_pod else None
            engines.append(replace(copied, engine=next(names), entry=entry, before=None))
        planned = tuple(PlannedEngine(each.engine, each.after) for each in engines)
        situation = self.situation and replace(self.situation, engines=planned)
        return replace(self, engines=engines, situation=situation, tuned=frozenset())

    def answer(self) -> dict[str, Any]:
        advice, wanted = self._advise()
        engines = [replace(e, after=wanted.get(e.engine, e.after)) for e in self.engines]
        advice = replace(advice, reasons=[*advice.reasons, *self._remarks()])
        by_hand = [e for e in engines if e.engine not in self.tuned or e.before == e.after]
        if by_hand != engines:
            said = "Nothing needs editing: the tuner tries this by itself, one engine at a time."
            advice = replace(advice, reasons=[said, *advice.reasons])
        answer = reply(self.model, advice, engines, self.entries)
        return answer | {"change": describe(by_hand, self.entries)}

    def _advise(self) -> tuple[Advice, dict[str, Setting]]:
        situation = self.situation
        if situation is None:
            return running.no_evidence([], "No request has been answered yet."), {}
        # An engine that was never measured, as it is down or the router avoids it, would hold up
        # advice on all the others.
        enough = situation.answered >= running.ENOUGH_REQUESTS
        absent = [engine for engine in situation.unmeasured if enough or not engine.serving]
        if engines := tuple(engine for engine in situation.engines if engine not in absent):
            situation = replace(situation, engines=engines)
        advice = capacity.advise(situation, self.min_gain, self.loads)
        if engines and (left := [engine.name for engine in absent if engine.serving]):
            why = f"This leaves out {', '.join(left[:5])}, which answered too few requests."
            advice = replace(advice, confident=False, reasons=[why, *advice.reasons])
        names = [engine.name for engine in situation.engines]
        return advice, dict(zip(names, advice.pool, strict=True))

    def _remarks(self) -> list[str]:
        remarks = []
        if hidden := [
            f"{e.engine} ({e.after.label})" for e in self.engines if undeclared_on(e.after)
        ]:
            remarks.append(
                f"No setting is declared for {', '.join(hidden[:5])}. "
                "Declare `speculative` in a policy file, to have other lengths predicted."
            )
        known = [each.after for each in self.engines]
        known += self.situation.candidates if self.situation else ()
        if target := catalog.find(self.model):
            best, speedup = next(iter(target.speedups().items()))
            if not hidden and all(setting.method != best.method for setting in known):
                remarks.append(
                    f"Published figures on {target.hardware} favour {best.label} for this model "
                    f"({speedup:.1f}× on math and code). It is not among `tuning.candidates`."
                )
        return remarks


def heeding(advice: dict[str, Any], engines: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Advice may be half a minute old, so faults are added as it is read.

    `engines` are as in /admin/state.
    """
    models = [heeding(each, engines) for each in advice.get("models", ())]
    advice = advice | ({"models": models} if models else {})
    own = [each for each in engines if each["name"] in advice["engines"]]
    faults = {
        each["name"]: fault
        for each in own
        if (fault := _FAULTS.get(each["status"]) or next(iter(each["warnings"]), None))
    }
    if own and not any(each["healthy"] for each in own):
        summary = "No engine is up, so there is no advice: bring the engines back first."
        return advice | {"confident": False, "summary": summary, "reasons": [], "change": ""}
    if not faults:
        return advice
    names = ", ".join(list(faults)[:3]) + (" and others" if len(faults) > 3 else "")
    said = [f"{name} is faulty: {fault}." for name, fault in list(faults.items())[:3]]
    return advice | {
        "confident": False,
        "summary": f"Look at {names} first. {advice['summary']}",
        "reasons": [*said, "The advice is for a pool in good health.", *advice["reasons"]],
    }
