"""Carries out one trial: the changes that the tuner decides on, and the watch between them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import Any

from gateway.cluster.state.lease import Lease
from gateway.pool.upstreams import Upstream
from gateway.tuning.answers import AnswerCheck, NoReference
from gateway.tuning.controls.board import Board, Running
from gateway.tuning.pools import Pool, is_allowed
from gateway.tuning.status import hold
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

Decisions = list[Decision]


class TrialRun:
    """A trial and any that follow straight on from it, on one target."""

    def __init__(
        self,
        around: Surroundings,
        board: Board,
        lease: Lease,
        pool: Pool,
        target: TuningTarget,
        change: TrialSteps,
    ) -> None:
        assert pool.tuner.trial is not None
        self.target, self.pool, self.engine = target, pool, change.engine
        self.phase = "preparing"
        self._around, self._board, self._lease, self._change = around, board, lease, change
        self._tuner, self._name = pool.tuner, target.name
        self._setting = pool.tuner.trial.setting

    async def run(
        self, decisions: Decisions, look: Callable[[], Awaitable[Decisions]], interval: float
    ) -> None:
        hurry = False
        try:
            while decisions or self._tuner.trial:
                decisions = await self._follow(decisions, look, interval)
        except Overtaken as reason:
            ended = self._name, Action.ABANDON, self._setting, self.target.setting
            await self._around.record(Decision(*ended, str(reason)))
        except asyncio.CancelledError:
            hurry = True
            raise
        finally:
            if self.phase != "keeping":
                self._doing("ending", f"ending the trial on {self._name}")
            await self._change.close(hurry)

    async def _follow(
        self, decisions: Decisions, look: Callable[[], Awaitable[Decisions]], interval: float
    ) -> Decisions:
        """Carries out the first decision, or waits for one. Returns those that remain."""
        try:
            if not decisions:
                await asyncio.sleep(interval)
                return await look() if self._is_judged() else []
            decision = replace(decisions[0], engine=self._name)
            if decision.action is Action.KEEP:
                await self._keep(decision)
                return []
            await self._around.record(decision)
            if decision.action is Action.TRY:
                await self._try(decision.after)
            elif decision.action is Action.ROLL_BACK:
                await self._undo()
            return decisions[1:]
        except Failed as failure:
            return self._tuner.failed(str(failure), time.time(), failure.wrong_answers)
        except CalledOff as reason:
            if not self._change.runs_a_candidate and not self._is_stopped():
                raise Overtaken(reason) from None
            return self._tuner.call_off(str(reason), time.time())

    async def _try(self, setting: Setting) -> None:
        self._setting, label, peer = setting, setting.label, self._peer()
        if peer is None:
            raise CalledOff("no other engine is in service")
        self._doing("preparing", f"asking {peer.name} for answers to check {label} against")
        answers = AnswerCheck(peer.client, self.pool.model)
        try:
            await answers.prepare()
        except NoReference as error:
            raise CalledOff(f"{peer.name} gave no answers to compare with: {error}") from None
        await self._await_leave()
        self._doing("draining", f"draining {self._name}, to try {label}")
        await self._change.make_room(setting)
        await self._await_leave()
        if self._peer() is None:
            raise CalledOff("no other engine is in service")
        place = f"starting a canary of {self._name}" if self.target.uses_canary else ""
        self._doing("starting", f"{place or f'restarting {self._name}'} with {label}")
        await self._watching(self._start(setting, answers))
        await self._change.admit()
        assert self._tuner.trial is not None
        self._tuner.trial.engine = self.engine
        self._tuner.started(time.time())
        self._doing("comparing", f"comparing {label} on {self.engine} with its peers")

    async def _start(self, setting: Setting, answers: AnswerCheck) -> None:
        client = await self._change.start(setting)
        self._doing("checking", f"warming {self.engine} and checking its answers")
        if fault := await answers.fault(client):
            raise Failed(*fault)

    async def _keep(self, decision: Decision) -> None:
        """The tuner has ended its trial by now, so what goes wrong here is recorded here."""
        try:
            await self._await_leave(may_wait=True)
            if self.target.uses_canary:
                self._doing("keeping", f"rolling {decision.after.label} out to {self._name}")
            action = await self._change.keep(decision.after)
        except (CalledOff, Failed) as reason:
            if isinstance(reason, Failed):
                self._around.blame(self._name, decision.after)
            back = self._name, Action.ROLL_BACK, decision.after, decision.before
            await self._around.record(Decision(*back, str(reason)))
            await self._undo()
        else:
            await self._around.record(replace(decision, action=action))

    async def _undo(self) -> None:
        while self._peer() is None and (runner := self._runner()) and runner.in_service:
            self._doing("ending", f"waiting to take {self.engine} out: it is the last in service")
            await asyncio.sleep(POLL)
        self._doing("ending", f"rolling {self._name} back to {self.target.setting.label}")
        await self._change.undo()
        self._tuner.drop(time.time())

    def _is_judged(self) -> bool:
        """Raises if the trial must end. Otherwise says whether a verdict may be acted on."""
        self._check()
        runner = self._runner()
        if runner is None and not self.target.is_deployment:
            raise Overtaken("it now serves another model")
        if runner is None:
            raise Failed("under live traffic, its canary stopped being ready")
        if runner.breaker.open or (runner.problem and self._peer()):
            raise Failed(f"under live traffic, {runner.problem or 'too many requests failed'}")
        why = hold(self._board, self._around.config().tuning)
        if why and self.target.spare:  # giving up the GPU restarts nothing
            raise CalledOff(f"the tuner is {why}")
        return not why

    async def _await_leave(self, may_wait: bool = False) -> None:
        """Before a step that restarts something. Another replica may know of a pause."""
        await self._board.sync()
        self._check()
        while why := hold(self._board, self._around.config().tuning):
            if self.target.spare or not (may_wait or self._change.runs_a_candidate):
                raise CalledOff(f"the tuner is {why}")
            if self.phase == "draining":
                return  # it is out of service already, and must restart either way
            await asyncio.sleep(POLL)
            self._check()

    async def _watching(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([task], timeout=POLL))[0]:
                self._check()
        finally:
            task.cancel()

            await asyncio.wait([task])
        task.result()

    def _check(self) -> None:
        self._change.check()
        config, board = self._around.config(), self._board
        if not config.tuning.acts:
            raise CalledOff(f"`tuning.mode` is now {config.tuning.mode}")
        if not is_allowed(self._setting, self.target, self.pool.targets, config):
            raise CalledOff(f"{self._setting.label} is no longer a candidate")
        if order := board.undoing(self._name, self._change.began):
            raise CalledOff(order.note if order.verb == "pin" else "an operator rolled it back")
        if board.pinned(self._name):
            raise CalledOff("an operator pinned it")
        if not self._lease.held and not hold(board, config.tuning):
            raise CalledOff("this replica has lost the tuner's lease")

    def _is_stopped(self) -> bool:
        """Whether a restart has begun, which may have left the engine with no process."""
        return self.phase in ("starting", "checking", "comparing")

    def _doing(self, phase: str, activity: str) -> None:
        self.phase, target = phase, self.target
        self._board.running = Running(
            target.name,
            self._change.began,
            phase,
            activity,
            target.models[0],
            target.setting,
            self._setting,
        )

    def _runner(self) -> Upstream | None:
        upstream = self._around.fleet.upstreams.get(self.engine)
        return upstream if upstream and upstream.model == self.pool.model else None

    def _peer(self) -> Upstream | None:
        """Another engine in service. A plain one is the best judge of answers."""
        peers = [
            each for each in self.pool.upstreams if each.in_service and each.name != self.engine
        ]
        return min(
            peers, key=lambda upstream: (not upstream.plain, upstream.in_flight), default=None
        )
