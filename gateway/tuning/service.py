"""`gateway.tuner`: watches the pools, keeps advice fresh, runs trials and takes orders.

Plans are made in a thread, from copies, so that requests go on meanwhile.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any

from engines.launch.command import Launch
from gateway.cluster.state.sharing import Sharing
from gateway.config import Config
from gateway.config.checks import nothing_to_tune
from gateway.errors import Warn
from gateway.kubernetes.discovery import Cluster
from gateway.pool.fleet import Fleet
from gateway.pool.launcher import Launcher
from gateway.tasks import background
from gateway.tuning.adviser import Question
from gateway.tuning.changes.deployments import Deployments
from gateway.tuning.changes.processes import Processes
from gateway.tuning.controls.board import Board, OpenProposal
from gateway.tuning.controls.orders import Desk, Verb
from gateway.tuning.controls.stores import InConfigMap, InRedis
from gateway.tuning.guard import Guard
from gateway.tuning.journal import TuningJournal
from gateway.tuning.pools import Pools
from gateway.tuning.replies import joined
from gateway.tuning.status import Status, difference, obstacle
from gateway.tuning.targets import Driver, Overtaken, Surroundings, TuningTarget
from gateway.tuning.turns import LOOK, Turns
from policies.planning.tuner import Action, Decision
from policies.routing.router import Router
from policies.settings import Setting

log = logging.getLogger("draftgate")

_SAMPLE = 1.0  # seconds between looks at the load; these three are in seconds too
_SHARE = 2.0
_REFRESH = 30.0
_SAVE = 300.0
_REST = 10  # times as long as advice took, before it is worked out again

_NO_ENGINES = "Not enough evidence yet: no engine has answered."


class Tuning:
    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        router: Router,
        launcher: Launcher,
        cluster: Cluster,
        sharing: Sharing,
        queued: Callable[[], int],
        warn: Warn,
    ) -> None:
        """`queued` counts the requests that wait in the queues of all workers."""
        self._config, self._fleet, self._cluster = config, fleet, cluster
        self._redis, self._queued, self._warn = sharing.redis, queued, warn
        self._journal = TuningJournal(config.state_directory, warn)
        self._board = board = Board(config.state_directory, warn)
        around = Surroundings(lambda: self._config, fleet, self._record, self._blame)
        self._processes = Processes(around, launcher, self._journal)
        self._deployments = Deployments(around, cluster, board)
        self._drivers: list[Driver] = [self._processes, self._deployments]
        self._pools = Pools(around, router, self._journal, self._targets, board)
        self._guard = Guard(board)
        self._turns = Turns(
            around, self._drivers, self._pools, board, self._guard, sharing.lease, self._save
        )
        self._told = False  # the log has said, since the last reload, what differs from the file
        self._advice = joined([], _NO_ENGINES)
        self._advised: tuple[object, float] = (None, 0.0)  # on what, and until when it will do
        self._advising, self._saving = asyncio.Lock(), asyncio.Lock()

    def configure(self, config: Config) -> None:
        self._config, self._told = config, False
        stores = self._board.stores = [InRedis(self._redis)] if self._redis else []
        if any(engine.kubernetes for engine in config.engines):
            stores.append(InConfigMap(self._cluster, config.state.namespace))

    def advice(self) -> dict[str, Any]:
        """The latest advice, which is at most half a minute old."""
        return self._advice

    async def fresh_advice(self, engines: int | None = None) -> dict[str, Any]:
        """Advice as of now: for the present engines, or for so many of each model."""
        async with self._advising:
            if self._config.tuning.mode == "off":
                self._advice = joined([], "There is no advice, because `tuning.mode` is off.")
                return self._advice
            questions, began = self._questions(), time.monotonic()
            if engines:
                return await _answer([question.resized(engines) for question in questions])
            subject = [(question.engines, question.situation is None) for question in questions]
            if subject != self._advised[0] or began >= self._advised[1]:
                self._advice = await _answer(questions)
                self._advised = subject, began + _REST * (time.monotonic() - began)
            return self._advice

    def report(self) -> dict[str, Any]:
        status = Status(self._board, self._config.tuning, self._deployments.patch_for)
        described = status.describe(self._pools.regroup(), self._targets(), self._journal.decisions)
        return described | {"trial": self._turns.progress(), "totals": dict(self._journal.totals)}

    def declared(self) -> dict[str, Setting]:
        """What the operator wrote for each target."""
        return {target.name: target.declared for target in self._targets()}

    async def order(self, verb: Verb, engine: str | None, everything: bool) -> dict[str, Any]:
        """Returns once the order is stored. Raises ApiError."""
        await self._board.sync()
        message = Desk(self._board, self._fleet, self._targets()).take(verb, engine, everything)
        if not (stored := await self._board.sync()):
            message += f" So far only this replica knows, because {self._board.problem}."
        return {"message": message, "stored": stored} | self.report()

    def as_tuned(self, declared: Launch) -> Launch:
        """How to launch an entry of the policy file."""
        self._pin_edits()
        if lapsed := self._journal.drop_lapsed(declared):
            self._journal.record(lapsed, declared.served_models[0])
        target = self._processes.as_declared(declared)
        if reversal := self._guard.at_launch(target, self._config):
            self._journal.set_history(declared, reversal.history)
            self._journal.record(reversal.decision, target.models[0])
        return replace(declared, setting=self._processes.as_declared(declared).setting)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enter this in the process that launches engines, before it launches any."""
        self._journal.load()
        self._board.load()
        last = self._journal.last
        if last and last.action is Action.TRY and "/" not in last.engine:
            entry = next((e for e in self._config.launches if e.name == last.engine), None)
            setting = self._processes.as_declared(entry).setting if entry else last.before
            reason = "the gateway stopped during the trial"
            await self._record(Decision(last.engine, Action.ABANDON, last.after, setting, reason))
        try:
            jobs = (self._sample, self._refresh, self._share, self._turns.run, self._keep_order)
            async with background(*jobs):
                yield
        finally:
            self._journal.save(self._journal.snapshot())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._board.sync(), _SHARE)

    def _targets(self) -> list[TuningTarget]:
        return [target for driver in self._drivers for target in driver.targets()]

    def _questions(self) -> list[Question]:
        config, board, now = self._config, self._board, time.time()
        free = {
            each.name for each in self._targets() if not (board.paused or obstacle(each, board))
        }
        return [
            Question.about(pool, self._pools.situation(pool), config, free, now)
            for pool in self._pools.regroup()
        ]

    async def _sample(self) -> None:
        while True:
            await asyncio.sleep(min(_SAMPLE, self._config.limits.probe_interval))
            if self._config.tuning.mode != "off":
                self._pools.sample(self._queued())

    async def _refresh(self) -> None:
        began = saved = time.monotonic()
        while True:
            await asyncio.sleep(LOOK if time.monotonic() - began < _REFRESH else _REFRESH)
            await self.fresh_advice()
            if time.monotonic() - saved > _SAVE:
                saved = time.monotonic()
                await self._save()

    async def _share(self) -> None:
        while True:
            await self._board.sync()
            matters = self._board.problem and (self._config.tuning.acts or self._board.orders)
            message = f"No trial starts, and orders may not hold, while {self._board.problem}."
            self._warn("controls", message if matters else None)
            await asyncio.sleep(min(_SHARE, max(self._config.tuning.cooldown, _SHARE / 10)))

    async def _keep_order(self) -> None:
        """Apart from the turns, since a trial may take hours."""
        while True:
            await asyncio.sleep(min(_SAMPLE, self._config.tuning.cooldown))
            if self._pin_edits():
                await self._save()
            self._turns.withdraw_proposals()
            self._warn("tuning", self._idleness())
            await self._undo_one()
            if not self._told and (targets := self._targets()):
                self._told = True
                for words in filter(None, map(difference, targets)):
                    log.info("tuner: %s. `draftgate tuning rollback --all` undoes that.", words)

    def _pin_edits(self) -> bool:
        """Returns whether there were any."""
        edited = [name for driver in self._drivers for name in driver.edited()]
        for name in edited:
            if self._config.tuning.acts or self._journal.has_kept(name):
                # A changed setting restarts the engine anyway. `speculative: null` may not be one.
                written = next((e.setting for e in self._config.engines if e.name == name), None)
                undo = written is not None and self.declared().get(name, written) == written
                Desk(self._board, self._fleet, ()).pin_as_edited(name, undo)
        return bool(edited)

    async def _undo_one(self) -> None:
        trial = self._turns.trial
        for driver in self._drivers:
            for target in driver.targets():
                if trial and trial.target.name == target.name and not target.is_deployment:
                    continue
                found = self._guard.look(target, self._pools.of(target.name), self._config)
                if not found:
                    continue
                if found.unfit:
                    self._blame(target.name, target.setting)
                try:
                    await driver.revert(target, found.history, found.decision)
                except Overtaken as reason:
                    self._warn("rollback", f"{target.name} was not rolled back: {reason}.")
                else:
                    return self._warn("rollback", None)
        return None

    def _idleness(self) -> str | None:
        """A warning, if the mode is to change engines and none can be."""
        config, targets = self._config, self._targets()
        why = nothing_to_tune(config)
        if config.tuning.acts and not why and not config.launches:
            reasons = [f"{each.name}: {each.obstacle}" for each in targets if each.obstacle]
            if not targets:
                why = self._cluster.problem or "no pod that it selects belongs to a Deployment"
            elif len(reasons) == len(targets):
                why = "; ".join(reasons[:5])
        return why and f"`tuning.mode` is {config.tuning.mode}, but nothing can be changed: {why}."

    def _blame(self, name: str, setting: Setting) -> None:
        if pool := self._pools.of(name):
            pool.tuner.memory.note_failure(setting, time.time(), whole_family=False)
            self._pools.share(pool)

    async def _record(self, decision: Decision) -> None:
        pool = self._pools.of(decision.engine)
        self._board.record(self._journal.record(decision, pool.model if pool else None))
        if decision.action is Action.HAND_OVER and self._turns.trial:
            model, target = self._turns.trial.pool.model, self._turns.trial.target
            self._board.propose(
                target, OpenProposal(secrets.token_hex(3), time.time(), model, decision)
            )
        await self._save()
        await self._deployments.announce(decision)

    async def _save(self) -> bool:
        async with self._saving:
            return await asyncio.to_thread(self._journal.save, self._journal.snapshot())


async def _answer(questions: list[Question]) -> dict[str, Any]:
    replies = await asyncio.to_thread(lambda: [question.answer() for question in questions])
    return joined(replies, _NO_ENGINES)
