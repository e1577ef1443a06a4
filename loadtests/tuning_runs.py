"""The real tuner and the real router on a simulated pool."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf

from engines import published
from engines.simulator.profiles import vllm_method
from engines.simulator.reports import RunStats
from engines.simulator.simulation import Simulation
from policies.planning.evidence import Loads, Memory
from policies.planning.meters import Meters
from policies.planning.plans import PlannedEngine, Situation
from policies.planning.tuner import Action, Decision, Limits, Tuner
from policies.settings import Setting

RESTART = 180.0  # seconds, as are the next two
LOOK = 60.0
PATIENCE = 5400.0  # without a decision, after which the tuner is judged by the pool that it has
REQUESTS_A_LOOK = 60
_MOST_RESTARTS = 40  # likewise

Pool = tuple[Setting, ...]


def candidates(target: str) -> list[Setting]:
    """Each published method at each published length, and plain."""
    rows = published.measurements(target)
    return [*dict.fromkeys(Setting(vllm_method(row.method), row.length) for row in rows), Setting()]


class SimulatedTuner:
    """Shows the tuner what a gateway would. Its clock need not be the simulation's."""

    def __init__(self, simulation: Simulation, allowed: Iterable[Setting] = ()) -> None:
        self.simulation = simulation
        self.tuner = Tuner(Memory(), Limits())
        self.candidates = tuple(allowed) or tuple(candidates(simulation.target))
        self._meters, self._loads = Meters(simulation.router), Loads()

    @property
    def pool(self) -> Pool:
        return tuple(slot.model.profile.setting for slot in self.simulation.slots.values())

    def situation(self) -> Situation | None:
        simulation, memory, meters = self.simulation, self.tuner.memory, self._meters
        settings = dict(zip(simulation.slots, self.pool, strict=True))
        memory.learn(meters.evidence(settings))
        load = self._loads.usual(2 * self.tuner.limits.cooldown) or 1.0
        engines = [
            PlannedEngine(name, settings[name], slot.serving, True, meters.answered(name))
            for name, slot in simulation.slots.items()
        ]
        usage = meters.usage(settings, [simulation.target], load)
        if usage is None:
            return None
        return Situation(tuple(engines), usage, tuple(memory.evidence), self.candidates)

    def look(self, now: float) -> list[Decision]:
        load = sum(map(self._meters.sequences, self.simulation.slots))
        self._loads.add(load, now)
        if not self.tuner.is_due(now) or not (situation := self.situation()):
            return []
        return self.tuner.look(situation, load, now)


def retune(
    simulation: Simulation, allowed: Iterable[Setting] = (), time_scale: float = 1.0
) -> list[Decision]:
    """Let the tuner restart engines during whatever the simulation runs next, such as a trace.

    A simulated second stands for `time_scale` real ones. The list fills as the tuner decides.
    """
    driver, decisions = SimulatedTuner(simulation, allowed), list[Decision]()

    def started() -> None:
        driver.tuner.started(simulation.now * time_scale)

    def look() -> None:
        new = driver.look(simulation.now * time_scale)
        decisions.extend(new)
        if new and new[-1].restarts:
            simulation.restart(new[-1].engine, new[-1].after, RESTART / time_scale, started)

    simulation.every(LOOK / 4 / time_scale, look)
    return decisions


@dataclass(frozen=True, slots=True)
class TrialRecord:
    """The gains are ratios of the pool's throughput."""

    before: Pool
    after: Pool
    promised: float | None  # None for a drafter that has never run
    measured: float | None  # by the tuner; None if the router gave the candidate no requests


@dataclass(slots=True)
class Stretch:
    """What happened while the tuner ran for a while."""

    restarts: int = 0
    seconds: float = 0.0  # by the tuner's clock, up to its last decision
    trials: list[TrialRecord] = field(default_factory=list)
    reports: list[RunStats] = field(default_factory=list)


class TunedPool(SimulatedTuner):
    """Hours of heavy traffic would take too long to simulate, so time is compressed.

    Between two looks the tuner's clock always advances by `LOOK`, but at most `REQUESTS_A_LOOK`
    requests are simulated. The tuner thus has less evidence than it would have, never more.
    """

    def __init__(
        self, simulation: Simulation, allowed: Iterable[Setting] = (), compressed: bool = True
    ) -> None:
        super().__init__(simulation, allowed)
        self.now = 0.0
        self._requests = REQUESTS_A_LOOK if compressed else inf
        self._promised: float | None = None

    def settle(self, at_least: float = 0.0) -> Stretch:
        """Run for some seconds, and then until the tuner finds nothing more to do."""
        stretch, began = Stretch(), self.now
        while self.now - began < at_least or not self.tuner.is_settled:
            if self._step(stretch):
                stretch.seconds = self.now - began
            if self.now - began > stretch.seconds + PATIENCE or stretch.restarts > _MOST_RESTARTS:
                break
        return stretch

    def run(self, seconds: float) -> Stretch:
        stretch, end = Stretch(), self.now + seconds
        while self.now < end:
            self._step(stretch)
        return stretch

    def _step(self, stretch: Stretch) -> bool:
        """Run up to the next look. Returns whether the tuner decided anything."""
        stretch.reports.append(self.simulation.run(self._requests, LOOK))
        self.now += LOOK
        decisions = self.look(self.now)
        for decision in decisions:
            if decision.action is Action.TRY:
                self._promised = decision.evidence["expected_gain"]
            else:
                stretch.trials.append(self._record(decision))
        if decisions and decisions[-1].restarts:
            self._restart(decisions[-1], stretch)
        return bool(decisions)

    def _record(self, verdict: Decision) -> TrialRecord:
        origin = verdict.after if verdict.action is Action.ROLL_BACK else verdict.before
        settings = dict(zip(self.simulation.slots, self.pool, strict=True))
        before = tuple((settings | {verdict.engine: origin}).values())
        return TrialRecord(before, self.pool, self._promised, verdict.evidence.get("gain"))

    def _restart(self, decision: Decision, stretch: Stretch) -> None:
        """The drain is simulated in full, and the restart is compressed as the last look was."""
        simulation, began = self.simulation, self.simulation.now
        delay = RESTART * stretch.reports[-1].seconds / LOOK
        simulation.restart(decision.engine, decision.after, delay)
        while not simulation.slots[decision.engine].serving:
            stretch.reports.append(simulation.run(20))
        self.now += simulation.now - began - delay + RESTART
        self.tuner.started(self.now)
        stretch.restarts += 1
