"""Finds the tuner's changes that must be undone: by an order, by the file, or as they are unfit."""

import time
from dataclasses import dataclass, field

from gateway.config import Config
from gateway.tuning.controls.board import Board
from gateway.tuning.journal import History
from gateway.tuning.pools import Pool, is_allowed
from gateway.tuning.status import hold
from gateway.tuning.targets import TuningTarget, target_name
from policies.planning.tuner import Action, Decision
from policies.settings import Setting

_COUNTED = 24 * 3600.0  # seconds for which a crash counts against a setting
_RECENT = 600.0  # seconds after a crash in which no trial starts; a few loads of a large model


@dataclass(frozen=True, slots=True)
class Reversal:
    history: History  # that remains
    decision: Decision
    unfit: bool = False  # the setting is to blame


@dataclass(slots=True)
class _Watch:
    """One target, since it took on its setting. A start that fails counts as a crash."""

    setting: Setting
    count: int  # the target's, at the last look
    crashes: list[float] = field(default_factory=list)  # their times


class Guard:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._watches: dict[str, _Watch] = {}

    def reset(self, name: str) -> None:
        """The crashes so far are not those of the setting that it has now."""
        self._watches.pop(name, None)

    def crashed_lately(self, name: str) -> bool:
        watch = self._watches.get(name)
        return watch is not None and any(time.time() - at < _RECENT for at in watch.crashes)

    def at_launch(self, target: TuningTarget, config: Config) -> Reversal | None:
        """For an engine that is about to start anyway."""
        return self._unwanted(target, config) or _withdrawn(target, config, [])

    def look(self, target: TuningTarget, pool: Pool | None, config: Config) -> Reversal | None:
        """Call this every few seconds."""
        if target.setting != target.setting_after(target.history):
            kept = target.setting_after(target.history)
            reason = "a trial was cut short"
            decision = Decision(target.name, Action.ROLL_BACK, target.setting, kept, reason)
            return Reversal(target.history, decision)
        if not target.history:
            self.reset(target.name)
            return None
        if found := self._unwanted(target, config) or self._crashing(target, pool):
            return found
        if not pool or self._board.running or hold(self._board, config.tuning):
            return None
        peers = [each for each in pool.upstreams if each.in_service]
        spared = target.is_deployment or any(target_name(e) != target.name for e in peers)
        return _withdrawn(target, config, pool.targets) if spared or target.spare else None

    def _unwanted(self, target: TuningTarget, config: Config) -> Reversal | None:
        if target.history and config.tuning.mode == "off":
            return _reversal(target, (), "is undone, since `tuning.mode` is off")
        orders = [self._board.undoing(target.name, step.time) for step in target.history]
        if order := next(filter(None, orders), None):
            left = tuple(step for step, by in zip(target.history, orders, strict=True) if not by)
            why = "is rolled back by an operator" if order.verb == "rollback" else ""
            return _reversal(target, left, why or f"gives way, as {order.note}")
        return None

    def _crashing(self, target: TuningTarget, pool: Pool | None) -> Reversal | None:
        now, watch = time.time(), self._watches.get(target.name)
        if watch is None or watch.setting != target.setting:
            watch = self._watches[target.name] = _Watch(target.setting, target.crashes)
        watch.crashes = [at for at in watch.crashes if now - at < _COUNTED]
        watch.crashes += [now] * (target.crashes - watch.count)
        watch.count = target.crashes
        # One crash may be the machine's doing, unless the setting has failed elsewhere.
        suspect = pool is not None and pool.tuner.memory.has_failed(target.setting, now)
        if len(watch.crashes) < (1 if suspect else 2) or target.setting == target.declared:
            return None
        why = "keeps crashing" if target.has_run else "no longer starts"
        return _reversal(target, (), why, unfit=True)


def _withdrawn(target: TuningTarget, config: Config, kin: list[TuningTarget]) -> Reversal | None:
    if not target.history or not config.tuning.acts:
        return None
    allowed = is_allowed(target.setting, target, kin, config)
    return None if allowed else _reversal(target, (), "is no longer a candidate")


def _reversal(target: TuningTarget, history: History, why: str, unfit: bool = False) -> Reversal:
    reason = f"{target.setting.label}, which was kept earlier, {why}"
    setting = target.setting_after(history)
    decision = Decision(target.name, Action.ROLL_BACK, target.setting, setting, reason)
    return Reversal(history, decision, unfit)
