"""A pool of simulated engines behind the real router, in virtual time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush
from itertools import count
from math import inf
from random import Random

from engines.simulator.assumptions import DEFAULT, Assumptions
from engines.simulator.baselines import BASELINES
from engines.simulator.engine import SimulatedEngine
from engines.simulator.live import start_engine
from engines.simulator.profiles import profile
from engines.simulator.reports import Completion, RunStats
from engines.simulator.sequences import EngineStats, Job, Sequence, outcome_of
from engines.simulator.traces import Arrival, Trace
from engines.simulator.traffic import HOUR, HOURS, Session, Traffic
from policies.estimation.engines import Engine
from policies.requests import Request, Source
from policies.routing.router import Router
from policies.settings import Setting

_SCRAPE_INTERVAL = 1.0  # seconds, as in the gateway
_IDLE_SCRAPES = 60  # after these, an idle pool is left alone, so that a trace's gaps cost nothing
_RAMP = 1.0  # seconds over which new users join
_RETRY = 1.0  # seconds after which a user who found no engine tries again


@dataclass(slots=True, eq=False)
class Instance:
    """One engine of the pool. A restart gives it a new `engine` and a new `model`."""

    engine: Engine  # as the router sees it
    model: SimulatedEngine  # the truth; `model.profile` has the parameters
    counters: EngineStats  # at the last scrape
    serving: bool = True  # False while it drains and restarts
    run_end: float = inf
    when_drained: Callable[[], None] | None = None


class Simulation:
    """Closed loop (`users`, each with one request at a time), open loop (`rate`), or both.

    `policy` is one of the router's or a key of `BASELINES`. Engines are named `engine-0` and up.
    `source` is what replies carry. `learning=False` saves time where the policy needs no estimates.
    """

    def __init__(
        self,
        target: str,
        pool: Iterable[Setting],
        traffic: Traffic | None = None,
        *,
        policy: str = "adaptive",
        users: int = 0,
        rate: float = 0.0,
        seed: int = 0,
        assumptions: Assumptions = DEFAULT,
        source: Source = Source.REPLY,
        declared: bool = True,
        learning: bool = True,
    ) -> None:
        self.target, self.assumptions, self.source = target, assumptions, source
        self.traffic = traffic or Traffic(seed=seed)
        self.now = 0.0
        self.restarts = 0
        self._baseline = BASELINES.get(policy)
        self.router = Router(Random(seed), "least_load" if self._baseline else policy)
        self._declared, self._learning = declared, learning and not self._baseline
        self._noise, self._arrivals = Random(seed + 1), Random(seed + 2)
        self._seeds = Random(seed + 3)
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = count()
        self._users = self._wanted_users = self._failed = self._retired_tokens = 0
        self._rate, self._rate_changes = 0.0, 0
        self._answers: list[Completion] = []
        self.slots: dict[str, Instance] = {}
        for index, setting in enumerate(pool):
            self.slots[f"engine-{index}"] = Instance(*self._start(f"engine-{index}", setting))
        self._list_serving()
        self._idle_scrapes = 0
        if self._learning:
            self.after(_SCRAPE_INTERVAL, self._scrape)
        self.set_users(users)
        self.set_rate(rate)

    def run(self, requests: float = inf, seconds: float = inf) -> RunStats:
        """Go on until so many more requests have ended, or seconds passed. Reports that stretch."""
        if seconds == inf and (requests == inf or not (self._wanted_users or self._rate)):
            raise ValueError("this run would never end")
        return self._run(requests, seconds)

    def replay(self, trace: Trace, rate_scale: float = 1.0) -> RunStats:
        """Send a trace's requests from now on, and go on until as many have ended."""
        start, arrivals = self.now, trace.arrivals(rate_scale)
        self.traffic.mean_output = trace.mean_output

        def arrive(arrival: Arrival) -> None:
            session = Session()
            self._submit(*self.traffic.replay(self.target, arrival, session), session, False)
            if following := next(arrivals, None):
                self.after(max(start + following.time - self.now, 0), partial(arrive, following))

        self.after(0, partial(arrive, next(arrivals)))
        return self._run(len(trace), inf)

    def run_day(self, hour: float = HOUR) -> list[RunStats]:
        """A report for each of `HOURS`, which lasts `hour` simulated seconds."""
        reports = []
        for load, mix in HOURS:
            self.traffic.mix = mix
            self.set_users(load * len(self.slots))
            reports.append(self.run(seconds=hour))
        return reports

    def _run(self, requests: float, seconds: float) -> RunStats:
        start, end, tokens = self.now, self.now + seconds, self._tokens()
        answers: list[Completion] = []
        self._answers, self._failed = answers, 0
        events = self._events
        while len(answers) + self._failed < requests:
            if not events or events[0][0] > end:
                self.now = end
                break
            self.now, _, action = heappop(events)
            action()
        return RunStats(self.now - start, self._tokens() - tokens, answers, self._failed)

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heappush(self._events, (self.now + seconds, next(self._serials), action))

    def every(self, seconds: float, action: Callable[[], None]) -> None:
        def repeat() -> None:
            action()
            self.after(seconds, repeat)

        self.after(seconds, repeat)

    def set_users(self, users: int) -> None:
        """New users join within a second; surplus ones leave as their answers end."""
        self._wanted_users = users
        while self._users < users:
            self._users += 1
            self.after(self._arrivals.random() * _RAMP, partial(self._continue, Session()))

    def set_rate(self, rate: float) -> None:
        """Set the requests a second of Poisson arrivals."""
        self._rate, self._rate_changes = rate, self._rate_changes + 1
        change = self._rate_changes

        def arrive() -> None:
            if change == self._rate_changes:
                self._send(Session(), returns=False)
                self.after(self._arrivals.expovariate(rate), arrive)

        if rate:
            self.after(self._arrivals.expovariate(rate), arrive)

    def restart(
        self,
        name: str,
        setting: Setting,
        delay: float,
        on_ready: Callable[[], None] | None = None,
    ) -> None:
        """Drain an engine, and `delay` seconds later bring it back with `setting`."""
        instance = self.slots[name]
        if not instance.serving:
            raise ValueError(f"{name} is already restarting")
        profile(self.target, setting, self.assumptions)  # refuses a setting that it cannot model

        def start() -> None:
            self._retired_tokens += instance.model.counters().generated
            instance.engine, instance.model, instance.counters = self._start(name, setting)
            instance.serving = True
            self._list_serving()
            if on_ready:
                on_ready()

        self.restarts += 1
        instance.serving, instance.when_drained = False, partial(self.after, delay, start)
        self._list_serving()
        if instance.run_end == inf:
            self._resume(instance)

    def identity(self, setting: Setting) -> str:
        """The key of a declared setting in `router.estimates`."""
        longest = f" up to {setting.length}" if setting.live else ""
        return f"{self.target} {setting.label}{longest} {setting.drafter} {setting.options}"

    def _start(self, name: str, setting: Setting) -> tuple[Engine, SimulatedEngine, EngineStats]:
        model = start_engine(
            profile(self.target, setting, self.assumptions), self._seeds.getrandbits(30)
        )
        if self._declared:
            engine = Engine(name, self.identity(setting), setting)
        else:
            engine = Engine(name, f"{name} {self.now}", None)
        self.router.add(engine)
        return engine, model, model.counters()

    def _list_serving(self) -> None:
        self._serving = [instance for instance in self.slots.values() if instance.serving]
        self._candidates = [instance.engine for instance in self._serving]
        self._models = [instance.model for instance in self._serving]

    def _tokens(self) -> int:
        made = [instance.model.counters(self.now).generated for instance in self.slots.values()]
        return self._retired_tokens + sum(made)

    def _scrape(self) -> None:
        for instance in self.slots.values():
            counters = instance.model.counters(self.now)
            self.router.read(instance.engine, counters.since(instance.counters), self.now)
            instance.counters = counters
        busy = any(instance.model.busy for instance in self.slots.values())
        self._idle_scrapes = 0 if busy else self._idle_scrapes + 1
        if self._idle_scrapes < _IDLE_SCRAPES:
            self.after(_SCRAPE_INTERVAL, self._scrape)

    def _continue(self, session: Session) -> None:
        if self._users > self._wanted_users:
            self._users -= 1
        else:
            self._send(session, returns=True)

    def _send(self, session: Session, returns: bool) -> None:
        self._submit(*self.traffic.next(self.target, session), session, returns)

    def _submit(self, request: Request, job: Job, session: Session, returns: bool) -> None:
        was_idle, self._idle_scrapes = self._idle_scrapes >= _IDLE_SCRAPES, 0
        if was_idle:
            self._scrape()
        placement = None
        if self._baseline and self._serving:
            instance = self._serving[self._baseline(self._models, job, session, self.traffic)]
        elif placement := self.router.route(request, self._candidates, self.now):
            instance = self.slots[placement.engine.name]
        else:
            self._failed += 1
            if returns:
                self.after(_RETRY, partial(self._continue, session))
            return
        hints = (placement.acceptance, placement.max_length) if placement else (None, None)
        instance.model.submit(job, self.now, (placement, session if returns else None), hints)
        if instance.run_end == inf:
            self._resume(instance)
        elif (end := instance.model.interrupt(self.now)) < instance.run_end - 1e-9:
            self._await_run(instance, end)

    def _resume(self, instance: Instance) -> None:
        if instance.model.busy:
            self._await_run(instance, instance.model.begin(self.now))
        elif instance.when_drained:
            action, instance.when_drained = instance.when_drained, None
            action()

    def _await_run(self, instance: Instance, end: float) -> None:
        instance.run_end = end
        action: Callable[[], None] = partial(self._end_run, instance)
        heappush(self._events, (end, next(self._serials), action))

    def _end_run(self, instance: Instance) -> None:
        if instance.run_end != self.now:  # the run was cut short, and has ended already
            return
        instance.run_end = inf
        finished = instance.model.complete()
        # The engine goes straight on, so a user's next request cannot catch this step.
        self._resume(instance)
        for sequence in finished:
            self._answer(instance, sequence)

    def _answer(self, instance: Instance, sequence: Sequence) -> None:
        assert sequence.first_token is not None
        job, (placement, session) = sequence.job, sequence.owner
        per_token = (self.now - sequence.first_token) / max(job.output_tokens - 1, 1)
        waited = sequence.first_token - sequence.arrived
        sizes = job.output_tokens, self.now - sequence.arrived
        self._answers.append(
            Completion(job.label.workload, instance.engine.name, waited, per_token, *sizes)
        )
        if placement and self._learning:
            outcome = outcome_of(sequence, instance.model.profile, self.source, self._noise)
            if observation := self.router.finish(placement, outcome, self.now):
                self.router.learn(observation, self.now)
        elif placement:
            self.router.finish(placement, None, self.now)
        shape = self.traffic.conversations
        if session and shape and shape.pause:
            self.after(
                self._arrivals.expovariate(1 / shape.pause), partial(self._continue, session)
            )
        elif session:
            self._continue(session)
