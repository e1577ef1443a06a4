"""Gives each pool its turns: asks its tuner for a trial, and runs that if the controls allow."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from gateway.cluster.state.lease import Lease
from gateway.tuning.controls.board import Board, OpenProposal
from gateway.tuning.guard import Guard
from gateway.tuning.pools import Pool, Pools, is_allowed
from gateway.tuning.status import hold, obstacle
from gateway.tuning.targets import Driver, Surroundings, TuningTarget
from gateway.tuning.trials import Decisions, TrialRun
from policies.planning.plans import Situation

LOOK = 5.0  # seconds between turns


class Turns:
    def __init__(
        self,
        around: Surroundings,
        drivers: Sequence[Driver],
        pools: Pools,
        board: Board,
        guard: Guard,
        lease: Lease,
        save: Callable[[], Awaitable[bool]],
    ) -> None:
        self.trial: TrialRun | None = None
        self._around, self._drivers, self._pools = around, drivers, pools
        self._board, self._guard, self._lease, self._save = board, guard, lease, save

    async def run(self) -> None:
        while True:
            await asyncio.sleep(interval := min(LOOK, self._around.config().tuning.cooldown))
            await self._tidy()
            for pool in self._pools.regroup():
                if self._is_due(pool):
                    await self._take_turn(pool, interval)

    def progress(self) -> dict[str, Any] | None:
        """Of the trial that is running. Only its own replica knows how far that has got."""
        if not (running := self._board.running):
            return None
        limits, own = self._around.config().tuning, self.trial
        trial = own and own.pool.tuner.trial
        comparing = own is not None and own.phase == "comparing"
        return {
            "engine": running.target,
            "model": running.model,
            "from": running.origin.label,
            "to": running.setting.label,
            "phase": running.phase,
            "requests": self._pools.answered(own.engine) if own and comparing else None,
            "wanted_requests": limits.trial_requests,
            "seconds": max(time.time() - (trial.since if trial else running.began), 0.0),
            "timeout": limits.trial_timeout,
        }

    async def _tidy(self) -> None:
        """Whoever can take the lease knows that a trial which is still open has no gateway."""
        if not self._board.running and not any(each.leftovers() for each in self._drivers):
            return
        if not await self._lease.acquire():
            return
        try:
            for change in [change for each in self._drivers for change in each.leftovers()]:
                await change.close(hurry=False)
            await self._board.sync()
            self._board.running = None
        finally:
            await self._lease.release()

    def _is_due(self, pool: Pool) -> bool:
        tuning, board = self._around.config().tuning, self._board
        if not tuning.acts or board.paused or not board.current or not self._free(pool):
            return False
        if waiting := self._proposed(pool):
            return bool(board.answer(waiting[1])) and not hold(board, tuning)
        # A person may answer a proposal long before the window in which it is to run.
        return pool.tuner.is_due(time.time()) and (
            tuning.mode == "approve" or not hold(board, tuning)
        )

    async def _take_turn(self, pool: Pool, interval: float) -> None:
        if not await self._lease.acquire():
            pool.tuner.waiting = "waiting for the tuner's lease, which another replica may have"
            return
        try:
            await self._board.sync()
            self._pools.regroup()
            decisions = await self._decide(pool) if self._is_due(pool) else []
            if decisions and await self._save():
                await self._run(pool, decisions, interval)
            elif decisions:  # a candidate that failed would be forgotten, and tried again
                pool.tuner.drop(time.time())
                pool.tuner.waiting = "no engine is restarted while tuning.json can't be saved"
        finally:
            if pool.tuner.trial:
                pool.tuner.drop(time.time())
            await self._lease.release()

    async def _decide(self, pool: Pool) -> Decisions:
        if waiting := self._proposed(pool):
            return await self._begin(pool, *waiting)
        decisions = await self._look(pool)
        if not decisions or self._around.config().tuning.mode != "approve":
            return decisions
        pool.tuner.drop(time.time())
        if target := pool.target_of(decisions[0].engine):
            decision = replace(decisions[0], engine=target.name)
            proposal = OpenProposal(secrets.token_hex(3), time.time(), pool.model, decision)
            self._board.propose(target, proposal)
            await self._board.sync()
        return []

    async def _begin(self, pool: Pool, target: TuningTarget, proposal: OpenProposal) -> Decisions:
        situation, now = self._situation(pool), time.time()
        own = [each.name for each in situation.engines if each.changeable] if situation else []
        engine = next((name for name in own if pool.target_of(name) == target), None)
        if situation is None or engine is None:
            return []
        arguments = situation, engine, proposal.decision.after, pool.loads.peak(now), now
        if not await asyncio.to_thread(pool.tuner.begin, *arguments):
            return []
        self._board.propose(target, None)
        return [replace(proposal.decision, engine=engine)]

    async def _run(self, pool: Pool, decisions: Decisions, interval: float) -> None:
        self._pools.regroup()  # the plan took time
        target = pool.target_of(decisions[0].engine)
        if target is None or target.setting != decisions[0].before or target.busy:
            return
        driver = next(each for each in self._drivers if target.name in _names(each))
        change = driver.change(target)
        self.trial = TrialRun(self._around, self._board, self._lease, pool, target, change)
        try:
            await self.trial.run(decisions, lambda: self._look(pool), interval)
        finally:
            self.trial = self._board.running = None
            self._guard.reset(target.name)
            pool.tuner.drop(time.time())
            self._pools.share(pool)
        await self._save()
        await self._board.sync()

    async def _look(self, pool: Pool) -> Decisions:
        self._pools.regroup()
        if (situation := self._situation(pool)) is None:
            return []
        now, mode = time.time(), self._around.config().tuning.mode
        pool.tuner.goes_on = mode == "auto" and not (self.trial and self.trial.target.uses_canary)
        return await asyncio.to_thread(pool.tuner.look, situation, pool.loads.peak(now), now)

    def _situation(self, pool: Pool) -> Situation | None:
        """None, with the reason left in the tuner, if there is nothing to decide from."""
        situation, trial = self._pools.situation(pool), pool.tuner.trial
        crashed = [each.name for each in pool.targets if self._guard.crashed_lately(each.name)]
        busy = [f"{each.name}: {each.busy}" for each in pool.targets if each.busy]
        if situation is None or (trial and not pool.upstream(trial.engine)):
            pool.tuner.waiting = "waiting for more traffic"
        elif crashed and not trial:
            pool.tuner.waiting = f"waiting to see whether {crashed[0]} crashes again"
        elif busy and not trial:
            pool.tuner.waiting = busy[0]
        else:
            around = self._around
            situation = pool.tunable(situation, self._free(pool), around.fleet, around.config())
            barred, models = self._board.is_barred, {m for t in pool.targets for m in t.models}
            allowed = (each for each in situation.candidates if not barred(models, each))
            return replace(situation, candidates=tuple(allowed))
        return None

    def _free(self, pool: Pool) -> list[TuningTarget]:
        return [target for target in pool.targets if not obstacle(target, self._board)]

    def _proposed(self, pool: Pool) -> tuple[TuningTarget, OpenProposal] | None:
        found = ((target, self._board.proposal(target)) for target in pool.targets)
        return next(((t, each) for t, each in found if each and not each.is_patch), None)

    def withdraw_proposals(self) -> None:
        """Those that were rejected, or that no longer fit their target or the policy file."""
        config, board = self._around.config(), self._board
        for pool in self._pools.regroup():
            for target in pool.targets:
                if not (proposal := board.proposal(target)):
                    continue
                decision = proposal.decision
                stands = proposal in board.proposals and decision.before == target.setting
                if stands and not proposal.is_patch:
                    allowed = is_allowed(decision.after, target, pool.targets, config)
                    free = not obstacle(target, board)
                    stands = allowed and free and config.tuning.mode == "approve"
                if not stands:
                    board.propose(target, None)


def _names(driver: Driver) -> set[str]:
    return {target.name for target in driver.targets()}
