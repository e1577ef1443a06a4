"""The tuner's decisions for one pool, with no I/O and no clock.

    resting ── look ──> restarting ── started ──> comparing ── look ──> keep ──> resting
                            │ failed                  │ it lost, or failed
                            └──────> rolling back <───┘
                                          └── started ──> resting

Whoever drives it calls `look` regularly, carries out each decision that `restarts` an engine, and
then calls `started` or `failed`. Two rules keep it still. A settled pool is disturbed only by a
gain of `min_gain` that lasts, though a change under way is finished for a third of that. And a
setting is hoped for only until it has had a trial at about the present load.

A trial that loses when another is due goes straight on to that one, which saves a restart.
"""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from math import exp, hypot
from typing import Any

from policies.planning.evidence import Memory, Tried, alike
from policies.planning.forecasts import Forecaster
from policies.planning.lengths import family, name_among
from policies.planning.plans import Plan, PlannedEngine, Situation, gain
from policies.planning.proposals import Proposal, overload, propose, repays
from policies.settings import Setting

_FIRST_RESTART_TIME = 180.0  # seconds, until one has been timed
_SIGNIFICANT = 2.0  # standard errors; settings that are nearer than this can't be told apart
_NOTHING = 1e-4  # a gain that is only the forecast's rounding
_STARVED = 1.5  # times a fair share of the pool's requests, after which a trial ends regardless
_RETRY_AFTER = 12  # cool-downs for which a setting that lost is not tried again at like load


@dataclass(frozen=True, slots=True)
class Limits:
    """The bounds that an operator sets on the tuner. Times are in seconds."""

    min_gain: float = 0.02  # about twice the error of a setting's measured speed
    cooldown: float = 300
    payback_time: float = 4 * 3600
    trial_requests: int = 400  # tokens a step are then known to about 1%
    trial_timeout: float = 1800
    trial_uptime: float = 30  # later crashes are caught after the trial


class Action(StrEnum):
    TRY = "try"
    KEEP = "keep"
    REJECT = "reject"  # it lost, and the engine goes on to another trial
    ROLL_BACK = "roll_back"
    ABANDON = "abandon"  # by the driver: something else ended the trial, with no verdict
    HAND_OVER = "hand_over"  # by the driver: it won, and the change is another program's to make


@dataclass(frozen=True, slots=True)
class Decision:
    engine: str
    action: Action
    before: Setting
    after: Setting
    reason: str
    evidence: dict[str, Any] = field(default_factory=dict)

    @property
    def restarts(self) -> bool:
        return self.action in (Action.TRY, Action.ROLL_BACK)


@dataclass(slots=True)
class Trial:
    engine: str
    origin: Setting  # to roll back to
    setting: Setting
    since: float  # the start of the restart, and then of the comparison
    comparing: bool = False
    rolling_back: bool = False
    answered: int | None = None  # by the whole pool, when the comparison began


class Tuner:
    def __init__(self, memory: Memory, limits: Limits) -> None:
        self.memory, self.limits = memory, limits
        self.trial: Trial | None = None
        self.waiting: str | None = None  # why a restart that is wanted is not being made
        self.goes_on = True  # from a trial that lost straight to the next
        self._restart_time = _FIRST_RESTART_TIME
        self._answered = 0  # by the pool, at the last plan
        self._planned_at: float | None = None
        self._gain_seen = False  # the last plan found a gain in a settled pool

    @property
    def is_settled(self) -> bool:
        return self.memory.settled and not self._gain_seen

    def is_due(self, now: float) -> bool:
        """Whether `look` has anything to do. It is cheap, and gathering a situation is not."""
        if self.trial:
            return self.trial.comparing
        times = (self.memory.rested_from, self._planned_at)
        return all(time is None or not 0 <= now - time < self.limits.cooldown for time in times)

    def look(self, situation: Situation, load: float, now: float) -> list[Decision]:
        """`load` is the sequences in flight at this moment, and the situation's is the usual."""
        if not self.is_due(now):
            return []
        if self.trial:
            return self._compare(self.trial, situation, load, now)
        self.waiting = self._unready(situation)
        if self.waiting:
            return []
        self._planned_at, self._answered = now, situation.answered
        plan = self._plan(situation, now)
        proposal = self._propose(plan, now)
        lasts, self._gain_seen = self._gain_seen or not self.memory.settled, proposal is not None
        if proposal is None:
            self.memory.settled = True
        elif not lasts and proposal.setting not in plan.unknown:
            self.waiting = "waiting to see whether a gain lasts"
        elif why := overload(plan, proposal.engine, load):
            self.waiting = f"the other engines can't stand in for {proposal.engine.name}: {why}"
        else:
            return [self._begin(plan, proposal, proposal.engine.setting, now)]
        return []

    def begin(
        self, situation: Situation, name: str, setting: Setting, load: float, now: float
    ) -> bool:
        """Start a trial that was decided on earlier, if the pool can afford it now."""
        engine = next(each for each in situation.engines if each.name == name)
        self.waiting = self._unready(situation)
        if not self.waiting and (why := overload(Plan(situation), engine, load)):
            self.waiting = f"the other engines can't stand in for {name}: {why}"
        if not self.waiting:
            self.trial = Trial(name, engine.setting, setting, now)
        return not self.waiting

    def started(self, now: float) -> None:
        """The engine is back in service, and has passed its checks."""
        assert self.trial is not None
        self._restart_time = now - self.trial.since
        if self.trial.rolling_back:
            self._end(now)
        else:
            self.trial.comparing, self.trial.since = True, now

    def failed(self, reason: str, now: float, whole_family: bool = False) -> list[Decision]:
        """The candidate won't start, or answers wrongly. It is remembered and rolled back."""
        assert self.trial is not None
        if self.trial.rolling_back:  # nothing better is known than the setting that it had
            self._end(now)
            return []
        self.memory.note_failure(self.trial.setting, now, whole_family)
        return self.call_off(reason, now)

    def call_off(self, reason: str, now: float) -> list[Decision]:
        """Roll back without holding it against the candidate."""
        assert self.trial is not None
        return [self._roll_back(self.trial, reason, {}, now)]

    def drop(self, now: float) -> None:
        """Forget the trial, because something else has changed its engine."""
        self._end(now)

    def _unready(self, situation: Situation) -> str | None:
        if len(situation.engines) < 2 and not any(each.spare for each in situation.engines):
            return "a pool's only engine is tried only on an extra GPU"
        for engine in situation.engines:
            if not engine.serving:
                return f"waiting for {engine.name} to be in service"
        if situation.unmeasured:
            return f"waiting for {situation.unmeasured[0].name} to answer more requests"
        self._answered = min(self._answered, situation.answered)  # a restart resets a count
        if situation.answered - self._answered < self.limits.trial_requests / 2:
            return "waiting for more traffic"
        return None

    def _plan(self, situation: Situation, now: float) -> Plan:
        measured = {family(seen.setting) for seen in situation.evidence}
        lost = {
            trial.setting
            for trial in self._trials_at(situation.usage.load)
            if not trial.kept and trial.setting not in situation.pool
            if now - trial.time < _RETRY_AFTER * self.limits.cooldown
        }
        # A drafter that was given no traffic would otherwise be tried for ever, as an unknown.
        ignored = {family(trial.setting) for trial in self._trials_at(situation.usage.load)}
        allowed = [
            setting
            for setting in situation.candidates
            if setting not in lost and not self.memory.has_failed(setting, now)
            if family(setting) in measured or family(setting) not in ignored
        ]
        return Plan(replace(situation, candidates=tuple(allowed)))

    def _trials_at(self, load: float) -> list[Tried]:
        return [trial for trial in self.memory.trials if alike(trial.load, load)]

    def _propose(self, plan: Plan, now: float, first: str | None = None) -> Proposal | None:
        situation, limits = plan.situation, self.limits
        tried = {*situation.pool, *(each.setting for each in self._trials_at(situation.usage.load))}
        least = 1 + (limits.min_gain if self.memory.settled else limits.min_gain / 3)
        proposal = propose(plan, tried, least, first)
        if proposal and repays(plan, proposal, self._restart_time, limits.payback_time):
            return proposal
        return None

    def _begin(self, plan: Plan, proposal: Proposal, origin: Setting, now: float) -> Decision:
        engine = proposal.engine
        self.trial = Trial(engine.name, origin, proposal.setting, now)
        self.memory.settled = self._gain_seen = False
        # This one restart's part of the gain, as the verdict will measure it.
        expected = None
        if proposal.setting in plan.performances:
            expected = round(gain(plan.present, plan.with_change(engine.name, proposal.setting)), 4)
        evidence = {
            "load": round(plan.situation.usage.load, 1),
            "mix": {name: round(s.share, 3) for name, s in plan.situation.usage.streams.items()},
            "tokens_per_second": round(plan.present.tokens_per_second, 1),
            "expected_gain": expected,
            "planned_pool": [setting.label for setting in plan.pool],
        }
        reason = proposal.reason
        return Decision(engine.name, Action.TRY, engine.setting, proposal.setting, reason, evidence)

    def _compare(
        self, trial: Trial, situation: Situation, load: float, now: float
    ) -> list[Decision]:
        engine = {each.name: each for each in situation.engines}[trial.engine]
        if not self._has_run_enough(trial, engine, situation, now):
            return []
        if not any(each.serving for each in situation.engines if each is not engine):
            self.waiting = f"{engine.name} is the last engine in service"
            return []
        self.waiting = None
        if situation.unmeasured:
            self.memory.note_trial(Tried(trial.setting, now, situation.usage.load, kept=False))
            reason = f"{trial.setting.label} answered too few requests to be judged"
            return [self._roll_back(trial, reason, {"requests": engine.answered}, now)]
        plan = Plan(replace(situation, candidates=(*situation.candidates, trial.origin)))
        kept, reason, evidence = _verdict(plan, trial, engine)
        if engine.group:
            kept, reason, figures = _canary_verdict(plan, trial, engine, self.limits.min_gain)
            evidence |= figures
        self.memory.note_trial(Tried(trial.setting, now, situation.usage.load, kept))
        if kept:
            self._end(now)
            return [
                Decision(engine.name, Action.KEEP, trial.origin, trial.setting, reason, evidence)
            ]
        if why := overload(plan, engine, load):
            self.waiting = f"{engine.name} can't be rolled back yet, for the other engines: {why}"
            return []
        return self._undo(trial, situation, reason, evidence, now)

    def _has_run_enough(
        self, trial: Trial, engine: PlannedEngine, situation: Situation, now: float
    ) -> bool:
        """The router starves an engine that it finds slow, which is a verdict in itself."""
        if situation.pool.count(trial.setting) == 1 and (
            0 <= now - trial.since < self.limits.trial_uptime
        ):
            return False
        total = situation.answered
        trial.answered = total if trial.answered is None else min(trial.answered, total)
        wanted = self.limits.trial_requests
        starved = total - trial.answered >= _STARVED * wanted * len(situation.engines)
        return (
            engine.answered >= wanted or starved or now - trial.since >= self.limits.trial_timeout
        )

    def _undo(
        self, trial: Trial, situation: Situation, reason: str, evidence: dict[str, Any], now: float
    ) -> list[Decision]:
        engines = [
            replace(engine, setting=trial.origin) if engine.name == trial.engine else engine
            for engine in situation.engines
        ]
        plan = self._plan(replace(situation, engines=tuple(engines)), now)
        proposal = self._propose(plan, now, first=trial.engine)
        if (
            not proposal
            or not self.goes_on
            or proposal.engine.name != trial.engine
            or proposal.setting == trial.setting
        ):
            return [self._roll_back(trial, reason, evidence, now)]
        lost = Decision(trial.engine, Action.REJECT, trial.origin, trial.setting, reason, evidence)
        return [lost, replace(self._begin(plan, proposal, trial.origin, now), before=trial.setting)]

    def _roll_back(
        self, trial: Trial, reason: str, evidence: dict[str, Any], now: float
    ) -> Decision:
        trial.comparing, trial.rolling_back, trial.since = False, True, now
        return Decision(
            trial.engine, Action.ROLL_BACK, trial.setting, trial.origin, reason, evidence
        )

    def _end(self, now: float) -> None:
        self.trial, self.waiting, self.memory.rested_from = None, None, now


def _speeds_at_like_load(plan: Plan, trial: Trial) -> dict[Setting, float]:
    """The candidate and its peers, each as if it had an even share of the same traffic."""
    situation = plan.situation
    usage = replace(situation.usage, load=situation.usage.load / len(situation.engines))
    alone = Forecaster(plan.performances, usage, situation.slo)
    settings = list(dict.fromkeys([trial.setting, trial.origin, *situation.pool]))
    forecasts = alone.each([alone.counts([setting]) for setting in settings])
    return {key: each.tokens_per_second for key, each in zip(settings, forecasts, strict=True)}


def _verdict(plan: Plan, trial: Trial, engine: PlannedEngine) -> tuple[bool, str, dict[str, Any]]:
    """Whether to keep the candidate, why, and the figures. A tie is not worth another restart."""
    situation, new, old = plan.situation, trial.setting, trial.origin
    before = [old if each is engine else each.setting for each in situation.engines]
    margin = exp(_SIGNIFICANT * hypot(plan.performances[new].error, plan.performances[old].error))
    gains = [
        gain(forecaster.one(before), forecaster.one(situation.pool))
        for forecaster in (plan.if_faster({new: factor}) for factor in (1, 1 / margin, margin))
    ]
    ratio, least, most = gains[0], min(gains), max(gains)
    speeds = _speeds_at_like_load(plan, trial)
    new_name, old_name = (name_among(each, speeds) for each in (new, old))
    change = f"{abs(ratio - 1):.1%} {'better' if ratio >= 1 else 'worse'}"
    reason = f"at like load the pool does {change} with {new_name} here than with {old_name}"
    kept = most >= 1
    if kept and least <= 1 + _NOTHING:
        # An engine that the router leaves idle ties with any other, until load rises.
        needed = situation.pool.count(new) <= plan.pool.count(new)
        kept = needed or speeds[new] * margin >= speeds[old]
        reason += ", which is within the error of the measurement"
        if not kept:
            reason = f"{new_name} adds nothing to the pool, and alone is slower than {old_name}"
    tokens = plan.performances[new].tokens_per_step
    figures = {
        "requests": engine.answered,
        "load": round(situation.usage.load, 1),
        "gain": round(ratio, 4),
        "gain_range": [round(least, 4), round(most, 4)],
        "tokens_per_step": {name: round(value, 2) for name, value in tokens.items()},
        "tokens_per_second_at_like_load": {
            name_among(setting, speeds): round(speed, 1) for setting, speed in speeds.items()
        },
    }
    return kept, reason, figures


def _canary_verdict(
    plan: Plan, trial: Trial, canary: PlannedEngine, min_gain: float
) -> tuple[bool, str, dict[str, Any]]:
    """The canary's whole group must restart to keep its setting, so here a tie loses."""
    new, old = trial.setting, trial.origin
    engines = [each for each in plan.situation.engines if each is not canary or not canary.spare]
    changing = [each.group == canary.group for each in engines]
    before, after = (
        [setting if own else each.setting for each, own in zip(engines, changing, strict=True)]
        for setting in (old, new)
    )
    error = hypot(plan.performances[new].error, plan.performances[old].error)
    ratio, wary, least, most = (
        gain(forecaster.one(before), forecaster.one(after))
        for forecaster in (plan.if_faster({new: exp(n * error)}) for n in (0, -1, -2, 2))
    )
    kept = wary > 1 and ratio >= 1 + min_gain * sum(changing) / len(engines)
    new_name, old_name = (name_among(each, (old, new)) for each in (new, old))
    change = f"{abs(ratio - 1):.1%} {'better' if ratio >= 1 else 'worse'}"
    reason = f"the pool would do {change} with {new_name} on {canary.group} than with {old_name}"
    if not kept and ratio >= 1:
        reason += ", which is too little or too unsure to restart for"
    return kept, reason, {"gain": round(ratio, 4), "gain_range": [round(least, 4), round(most, 4)]}
