"""Runs the engines that the policy file launches, and changes them without risking the pool.

An edit reaches one engine at a time. The first engine with it is on probation: no other gets it
until that one has served for a while. An engine that fails with an edit returns to its last good
launch, and the edit is kept from the others for as long as it stays in the file. The last good
launches are stored, so all this also holds for an edit that the gateway starts with.

`_advance` takes one step towards the file, and waits for no engine to load. So a newer edit takes
effect at once, even on an engine that hangs.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from dataclasses import replace

from engines.launch.command import Launch, LengthGoal
from engines.launch.supervisor import Phase, Supervisor
from engines.plugin import protocol
from engines.wire.client import EngineError
from gateway.config import Config
from gateway.errors import Warn
from gateway.pool.endpoints import Endpoint, launched_endpoint
from gateway.pool.fleet import Fleet
from gateway.pool.rollouts import Launches, Rejection, Rollout, plan, to_stored, with_secrets
from gateway.tasks import background

DRAIN_TIMEOUT = 600.0  # seconds that a restart waits for an engine's last request
WATCH = 600.0  # seconds after probation in which two crashes still undo an edit
RECOVERY = 30.0  # seconds after probation that an engine has to come into service
# A changed engine has hung if it loads in silence for both of these. Compiling can be silent too.
HANG_TIME = 60.0  # seconds
HANG_FACTOR = 5  # times as long as its whole last start took
_NOTICE = 0.5  # seconds for other workers to learn that an engine is held
_POLL = 0.1  # seconds


class Launcher:
    def __init__(
        self,
        fleet: Fleet,
        on_change: Callable[[], None],
        warn: Warn,
        recall: Callable[[], Launches | None],
        store: Callable[[object], object],
    ) -> None:
        """`recall` and `store` keep the last good launches on disk."""
        self.supervisors: dict[str, Supervisor] = {}
        self.declared: dict[str, Launch] = {}  # as in the file, whatever the tuner has changed
        self.as_tuned: Callable[[Launch], Launch] = lambda launch: launch
        self._fleet, self._on_change, self._warn = fleet, on_change, warn
        self._recall, self._store = recall, store
        self._good: Launches = {}  # as last stored
        self._wanted: Launches = {}
        self._probation = self._wedge_timeout = 0.0  # seconds
        self._held: list[str] = []
        self._canaries: dict[str, tuple[Supervisor, str]] = {}  # with the engine each is a copy of
        self._admitted: set[str] = set()  # the canaries that get traffic
        self._rollouts: list[Rollout] = []  # that are still watched
        self._pending: list[Rollout] = []  # what separates the engines from the file
        self._rejections: list[Rejection] = []

    def endpoints(self) -> list[Endpoint]:
        own = [
            launched_endpoint(each.launch, each.url, each.phase, each.pid, name in self._held)
            for name, each in self.supervisors.items()
        ]
        for name, (each, entry) in self._canaries.items():
            held = name not in self._admitted
            endpoint = launched_endpoint(each.launch, each.url, each.phase, each.pid, held)
            own.append(replace(endpoint, entry=entry, canary=True))
        return own

    def want(self, config: Config) -> None:
        """Have `run` bring the engines in line with this policy."""
        self._wanted = {launch.name: launch for launch in config.launches}
        self._probation, self._wedge_timeout = config.launch.probation, config.limits.stall_timeout
        self._pending = plan(self.declared, self._wanted)

    async def run(self) -> None:
        async with background(self._watch, self._tell_goals):
            if self._wanted and not self.declared:
                await self._resume()
            while True:
                await self._advance()
                await self._store_good()
                await asyncio.sleep(_POLL)

    async def close(self) -> None:
        canaries = (each for each, _ in self._canaries.values())
        await asyncio.gather(*(each.close() for each in (*self.supervisors.values(), *canaries)))

    def add_canary(self, launch: Launch, engine: str) -> Supervisor:
        """It is not started, and gets no traffic until it is admitted."""
        supervisor = Supervisor(launch, self._on_change)
        self._canaries[launch.name] = supervisor, engine
        return supervisor

    def admit_canary(self, name: str) -> None:
        self._admitted.add(name)
        self._on_change()

    async def remove_canary(self, name: str, drain: bool) -> None:
        self._admitted.discard(name)
        self._on_change()
        if drain:
            await self._await_idle([name], _NOTICE)
        await self._canaries[name][0].close()
        del self._canaries[name]
        self._on_change()

    @contextlib.asynccontextmanager
    async def holding(self, name: str) -> AsyncIterator[Supervisor]:
        """Keep traffic from an engine, and enter once its requests have ended.

        Raises KeyError if a reload removed the engine while this waited its turn.
        """
        while self._held or any(each.up_since is None for each in self._rollouts):
            await asyncio.sleep(_POLL)  # one engine is out at a time
        supervisor = self.supervisors[name]
        async with self._drained([name]):
            yield supervisor

    @contextlib.asynccontextmanager
    async def _drained(self, names: Collection[str]) -> AsyncIterator[None]:
        self._held += names
        self._on_change()
        try:
            await self._await_idle(names, _NOTICE if any(map(self._runs, names)) else 0)
            yield
        finally:
            for name in names:
                self._held.remove(name)
            self._on_change()

    async def _await_idle(self, names: Collection[str], notice: float) -> None:
        deadline = time.monotonic() + DRAIN_TIMEOUT
        await asyncio.sleep(notice)
        while any(map(self._fleet.in_flight, names)) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL)

    async def _watch(self) -> None:
        """Apart from `_advance`, which may be waiting for an engine to drain."""
        since: dict[str, float] = {}  # when each wedged engine was first seen so
        while True:
            now, upstreams = time.monotonic(), self._fleet.upstreams
            wedged = (name for name, each in upstreams.items() if each.wedged and self._runs(name))
            since = {name: since.get(name, now) for name in wedged}
            for name in (name for name in since if now - since[name] > self._wedge_timeout):
                self.supervisors[name].end(f"was wedged: {upstreams[name].problem}")
            self._warn("launch", "\n".join(self._warnings()) or None)
            await asyncio.sleep(_POLL)

    async def _tell_goals(self) -> None:
        """A live engine starts with the goal that its launch had. A later one is sent to it."""
        told: dict[str, tuple[int | None, LengthGoal]] = {}  # with the process that was told
        while True:
            await asyncio.sleep(5 * _POLL)
            for name, supervisor in list(self.supervisors.items()):
                launch, pid = supervisor.launch, supervisor.pid
                upstream = self._fleet.upstreams.get(name)
                last_pid, last = told.get(name, (None, launch.goal))
                known = last if last_pid == pid else launch.goal
                goal = self._wanted[name].goal if name in self._wanted else known
                if launch.setting.live and pid and upstream and goal != known:
                    with contextlib.suppress(EngineError):  # it is tried again
                        body = json.dumps(goal._asdict()).encode()
                        if (await upstream.client.fetch(protocol.ROUTE, body)).status < 500:
                            told[name] = pid, goal

    def _warnings(self) -> Iterator[str]:
        latest = {", ".join(each.rollout.before): each.reason for each in self._rejections}
        for names, reason in latest.items():
            yield (
                f"A change in the policy file was undone: {reason}. Engine {names} is back on its "
                "last good launch, and no other engine gets the change. Correct the file."
            )
        for rollout in self._on_probation():
            for each in rollout.started:
                if each.loading_for > max(HANG_TIME / 4, 2 * rollout.load_time):
                    yield (
                        f"Engine {each.launch.name} is slow to load with a change in the policy "
                        f"file, which other engines wait for; see {each.launch.log}."
                    )
        for each in self.supervisors.values():
            yield from each.warnings

    async def _resume(self) -> None:
        """Start the engines that the file changes from their stored launches, each on probation."""
        self._good = with_secrets(self._recall() or {}, self._wanted)
        for rollout in plan(self._good, self._wanted):
            if rollout.before and rollout.after:
                await self._swap({}, rollout.after)
                self._follow(rollout.before, rollout.after, 0.0)

    async def _store_good(self) -> None:
        good = {name: each for name, each in self._good.items() if name in self.declared}
        started = [name for name, each in self.supervisors.items() if each.starts]
        good |= {name: self.declared[name] for name in started}
        for rollout in self._on_probation():
            good = {name: each for name, each in good.items() if name not in rollout.after}
            good |= rollout.before
        if good and good != self._good:
            self._good = good
            await asyncio.to_thread(self._store, to_stored(good))

    async def _advance(self) -> None:
        for rollout in self._rollouts:
            if reason := self._judge(rollout):
                self._rejections.append(Rejection(rollout, self._wanted, reason))
                self._rollouts.remove(rollout)
                return await self._swap(rollout.after, rollout.before)
        unsettled = [*self._pending, *self._on_probation()]
        self._rejections = [
            rejection
            for rejection in self._rejections
            if any(each.edit & rejection.rollout.edit for each in unsettled)
        ]
        # Engines that are not serving come first: trying an edit on them costs nothing.
        for rollout in sorted(self._pending, key=lambda each: any(map(self._runs, each.before))):
            if not self._is_barred(rollout) and not self._must_wait(rollout):
                await self._begin(rollout)
                if rollout.before:
                    break  # that took time, in which the file may have changed
        return None

    def _is_barred(self, rollout: Rollout) -> bool:
        return any(each.bars(rollout, self._pending) for each in self._rejections)

    def _must_wait(self, rollout: Rollout) -> bool:
        on_probation = self._on_probation()
        if not any(map(self._runs, rollout.before)):
            return False  # it costs the pool no engine
        if not rollout.after:
            return any(map(self._covers, rollout.before.values()))
        if any(each.after.keys() & rollout.before.keys() for each in on_probation):
            return False  # it corrects the edit that is on probation
        loading = any(map(self._loads, self.supervisors))
        proven = frozenset().union(*(each.edit for each in self._rollouts if each.passed))
        return bool(self._held or loading or any(each.edit - proven for each in on_probation))

    def _covers(self, leaving: Launch) -> bool:
        """Whether an engine that is to leave must serve on, while its model's others change."""
        if not leaving.gpus and "--gpu-memory-utilization" in leaving.flags:
            return False  # they may share a GPU, and the change may need its memory
        peers = [
            name
            for name, each in self.declared.items()
            if name != leaving.name and each.model == leaving.model
        ]
        coming = [each for each in self._pending if not self._is_barred(each)]
        changing = {name for each in (*coming, *self._on_probation()) for name in each.after}
        changing |= {name for name in peers if self._loads(name)}
        steady = [name for name in peers if name not in changing and self._runs(name)]
        return not steady and not changing.isdisjoint(peers)

    async def _begin(self, rollout: Rollout) -> None:
        running = rollout.before
        good = {
            name: launch
            for name, launch in running.items()
            if self.supervisors[name].starts or not self.supervisors[name].failures
        }
        load_time = max((self.supervisors[name].load_time for name in running), default=0.0)
        for earlier in [each for each in self._rollouts if each.after.keys() & running.keys()]:
            self._rollouts.remove(earlier)
            load_time = load_time or earlier.load_time
            if not earlier.passed and earlier.after.keys() <= running.keys():
                good = {name: each for name, each in good.items() if name not in earlier.after}
                good |= earlier.before
        await self._swap(running, rollout.after)
        if good and rollout.after and good != rollout.after:
            self._follow(good, rollout.after, load_time)

    def _follow(self, good: Launches, new: Launches, load_time: float) -> None:
        started = {self.supervisors[name]: self.supervisors[name].launch.setting for name in new}
        self._rollouts.append(Rollout(good, new, started, load_time))

    async def _swap(self, old: Launches, new: Launches) -> None:
        async with self._drained(list(old)):
            for name in old.keys() & self.supervisors.keys():
                await self.supervisors[name].close()
            for name, launch in new.items():
                self.declared[name] = launch
                self.supervisors[name] = Supervisor(self.as_tuned(launch), self._on_change)
                self.supervisors[name].start()
            for name in old.keys() - new.keys():
                del self.supervisors[name], self.declared[name]
            self._pending = plan(self.declared, self._wanted)

    def _judge(self, rollout: Rollout) -> str | None:
        """Why it must be undone, if it must."""
        now = time.monotonic()
        if rollout.up_since is None and all(each.starts for each in rollout.started):
            rollout.up_since = now
        overdue = now - (rollout.up_since or now) - self._probation
        tuned = any(each.launch.setting != setting for each, setting in rollout.started.items())
        if tuned or overdue > WATCH + RECOVERY:  # the tuner judges its own trials
            self._rollouts = [each for each in self._rollouts if each is not rollout]
            return None
        for supervisor in rollout.started:
            if supervisor.failures > (1 if rollout.passed else 0):
                return f"engine {supervisor.launch.name} {supervisor.failure}"
            limit = max(HANG_TIME, HANG_FACTOR * rollout.load_time)
            if rollout.load_time and not rollout.downloads and supervisor.silent_for() > limit:
                launch = supervisor.launch
                return (
                    f"engine {launch.name} hung for {limit:.0f} s while loading; see {launch.log}"
                )
        if rollout.up_since and not rollout.passed:
            problem = next(filter(None, [self._problem(name) for name in rollout.after]), None)
            rollout.passed = overdue >= 0 and not problem
            return problem if overdue > RECOVERY else None
        return None

    def _problem(self, name: str) -> str | None:
        upstream = self._fleet.upstreams[name]
        problem = upstream.problem or (upstream.breaker.open and "its requests fail")
        if not problem and not upstream.monitor.output:  # an idle pool would not show it
            upstream.monitor.ask_for_a_token()
            problem = "it makes no tokens"
        return f"engine {name} started but does not serve: {problem}" if problem else None

    def _on_probation(self) -> list[Rollout]:
        return [each for each in self._rollouts if not each.passed]

    def _loads(self, name: str) -> bool:
        return self.supervisors[name].phase is Phase.LOADING and not self.supervisors[name].failures

    def _runs(self, name: str) -> bool:
        return name in self.supervisors and self.supervisors[name].phase is Phase.RUNNING
