"""Changes the engines that the gateway launches: in place, or by a canary on spare GPUs."""

import asyncio
import contextlib
import time
from dataclasses import replace

from engines.launch.command import Launch
from engines.launch.supervisor import Phase, Supervisor
from engines.wire.client import Client
from gateway.pool.launcher import Launcher
from gateway.tuning.journal import History, Step, TuningJournal
from gateway.tuning.targets import (
    POLL,
    CalledOff,
    Failed,
    Overtaken,
    Surroundings,
    TrialSteps,
    TuningTarget,
)
from policies.planning.tuner import Action, Decision
from policies.settings import Setting

_FIRST_PROBE = 60.0  # seconds for the health check to notice an engine that has started


class Processes:
    def __init__(self, around: Surroundings, launcher: Launcher, journal: TuningJournal) -> None:
        self.around, self.launcher, self.journal = around, launcher, journal

    def targets(self) -> list[TuningTarget]:
        config = self.around.config()
        return [
            replace(
                self.as_declared(self.launcher.declared[name]),
                setting=supervisor.launch.setting,
                crashes=supervisor.failures,
                has_run=bool(supervisor.starts),
                spare=bool(config.tuning.spare_for(supervisor.launch.gpus)),
            )
            for name, supervisor in self.launcher.supervisors.items()
        ]

    def as_declared(self, launch: Launch) -> TuningTarget:
        """The target that this entry of the policy file makes, once it is launched."""
        history, models = self.journal.history(launch), (*launch.served_models, launch.model)
        setting = history[-1].setting if history else launch.setting
        return TuningTarget(launch.name, models, setting, launch.setting, history)

    def edited(self) -> list[str]:
        entries = [entry for entry in self.around.config().engines if entry.launched]
        return [entry.name for entry in entries if self.journal.is_rewritten(entry)]

    def change(self, target: TuningTarget) -> TrialSteps:
        return (_OnSpareGpus if target.spare else _InPlace)(self, target.name)

    async def revert(self, target: TuningTarget, history: History, decision: Decision) -> None:
        self.journal.set_history(self.launcher.declared[target.name], history)
        await self.around.record(decision)
        if decision.after == target.setting:
            return
        serving = self.around.fleet.serving.get(target.models[0])
        alone = serving and [each.name for each in serving.upstreams] == [target.name]
        change = (_OnSpareGpus if target.spare and alone else _InPlace)(self, target.name)
        try:
            with contextlib.suppress(Overtaken):
                if isinstance(change, _OnSpareGpus):  # the canary serves meanwhile
                    with contextlib.suppress(Failed):
                        await change.start(decision.after)
                        await change.admit()
                await change.restart(decision.after)
        finally:
            await change.close(hurry=_is_cancelled())

    def leftovers(self) -> list[TrialSteps]:
        return []  # launched engines end with their gateway


def _is_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())


class _InPlace:
    """The engine is held from `make_room` to `admit`, or through `undo` if the candidate fails."""

    def __init__(self, driver: Processes, name: str) -> None:
        self.engine, self.began = name, time.time()
        self._driver, self._launcher, self._fleet = driver, driver.launcher, driver.around.fleet
        self._name, self._supervisor = name, driver.launcher.supervisors[name]
        self._origin = self._supervisor.launch.setting
        self._runner = self._supervisor  # of the candidate
        self._launches = driver.around.config().launches
        self._hold: contextlib.AsyncExitStack | None = None
        self._failures: int | None = None  # the runner's, when it was admitted

    @property
    def runs_a_candidate(self) -> bool:
        return self._supervisor.launch.setting != self._origin

    def check(self) -> None:
        self._check_entry()
        launches = self._driver.around.config().launches
        if self._failures is None and launches != self._launches:
            # The launcher restarts one engine at a time, so the reload would wait for this one.
            raise CalledOff("a reload has changed the launched engines")
        self._launches = launches
        if self._failures is not None and self._runner.failures > self._failures:
            raise Failed("it stopped under live traffic")

    async def make_room(self, setting: Setting) -> None:
        self._failures = None
        await self._take_out()
        if self._fleet.in_flight(self._name):
            raise CalledOff("its requests did not end in time")

    async def start(self, setting: Setting) -> Client:
        if not await self._runner.restart(setting):
            raise Failed(f"{setting.label} did not start; see {self._runner.launch.log}")
        return await self._probed(self._runner)

    async def admit(self) -> None:
        self._failures = self._runner.failures
        await self._put_back()

    async def keep(self, setting: Setting) -> Action:
        self._check_entry()
        declared, journal = self._launcher.declared[self._name], self._driver.journal
        journal.set_history(declared, (*journal.history(declared), Step(self.began, setting)))
        return Action.KEEP

    async def undo(self) -> None:
        if self.runs_a_candidate or self._supervisor.phase is Phase.STOPPED:
            await self.restart(self._origin)

    async def close(self, hurry: bool) -> None:
        await self._put_back()

    async def restart(self, setting: Setting) -> bool:
        """Returns whether it came up. If not, its supervisor keeps trying."""
        await self._take_out()
        if started := await self._supervisor.restart(setting):
            await self._probed(self._supervisor)
        return started

    async def _take_out(self) -> None:
        self._check_entry()
        if self._hold is None:
            self._hold = contextlib.AsyncExitStack()
            with contextlib.suppress(KeyError):  # a reload has removed it meanwhile
                await self._hold.enter_async_context(self._launcher.holding(self._name))
        self._check_entry()

    async def _put_back(self) -> None:
        if hold := self._hold:
            self._hold = None
            await hold.aclose()

    def _check_entry(self) -> None:
        if self._launcher.supervisors.get(self._name) is not self._supervisor:
            raise Overtaken("its entry in the policy file changed")

    async def _probed(self, supervisor: Supervisor) -> Client:
        """Returns once the health check has seen the engine, or has had time to."""
        deadline = time.monotonic() + _FIRST_PROBE
        while upstream := self._fleet.upstreams.get(supervisor.launch.name):
            loaded = supervisor.phase is Phase.RUNNING
            if not upstream.problem or not loaded or time.monotonic() > deadline:
                return upstream.client
            await asyncio.sleep(POLL)
        raise Overtaken("its entry left the policy file")


class _OnSpareGpus(_InPlace):
    """The engine restarts only for a winner, and the canary carries its load meanwhile."""

    def __init__(self, driver: Processes, name: str) -> None:
        super().__init__(driver, name)
        launch = self._supervisor.launch
        self.engine = f"{name}.canary"
        self._gpus = driver.around.config().tuning.spare_for(launch.gpus)
        log = launch.log.with_name(f"{self.engine}.log")
        own = replace(launch, name=self.engine, gpus=self._gpus, port=None, log=log)
        self._runner = self._launcher.add_canary(own, name)

    def check(self) -> None:
        super().check()
        if not set(self._gpus) <= set(self._driver.around.config().tuning.spare_gpus):
            raise CalledOff("its GPUs are no longer in `tuning.spare_gpus`")

    async def make_room(self, setting: Setting) -> None:
        pass

    async def admit(self) -> None:
        self._launcher.admit_canary(self.engine)
        await super().admit()

    async def keep(self, setting: Setting) -> Action:
        if not await self.restart(setting):
            log = self._supervisor.launch.log
            raise Failed(f"{setting.label} ran on the canary, but did not start here; see {log}")
        return await super().keep(setting)

    async def close(self, hurry: bool) -> None:
        await super().close(hurry)
        await self._launcher.remove_canary(self.engine, drain=not hurry)
