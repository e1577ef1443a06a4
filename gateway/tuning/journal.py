"""What the tuner keeps on disk: its decisions, the settings that it kept, and its evidence."""

import contextlib
import hashlib
import json
import logging
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

from engines.launch.command import Launch
from gateway.cluster.state.files import StateFile, unpack
from gateway.config import EngineConfig
from gateway.errors import Warn
from policies.planning.evidence import Memory
from policies.planning.tuner import Action, Decision
from policies.settings import Setting

log = logging.getLogger("draftgate")

VERSION = 1
MAX_DECISIONS = 500
MAX_STEPS = 16  # of one engine, that can be rolled back one by one


Moment = Annotated[float, msgspec.Meta(ge=0, le=1e11)]  # seconds since 1970, that make a date


@dataclass(frozen=True, slots=True)
class TimedDecision:
    time: Moment
    decision: Decision
    model: str | None = None


@dataclass(frozen=True, slots=True)
class Step:
    """A change that the tuner kept."""

    time: Moment  # when its trial began
    setting: Setting


History = tuple[Step, ...]  # oldest first


@dataclass(frozen=True, slots=True)
class Kept:
    entry: str  # the digest of the policy file's entry, which the setting overrides
    setting: Setting
    history: History = ()  # that led to it; release 0.1.0 kept none


@dataclass(frozen=True, slots=True)
class Written:
    """An entry's `speculative`, as it last stood in the policy file."""

    setting: Setting | None
    stated: bool  # `speculative: null` says more than no key does


@dataclass(slots=True)
class Remembered:
    launches: str  # the digest of how the pool's engines are launched, settings aside
    memory: Memory


@dataclass(slots=True)
class _StoredTuning:
    decisions: list[TimedDecision] = field(default_factory=list)  # oldest first
    kept: dict[str, Kept] = field(default_factory=dict)  # by engine
    pools: dict[str, Remembered] = field(default_factory=dict)
    written: dict[str, Written] = field(default_factory=dict)  # by engine


class TuningJournal:
    def __init__(self, directory: Path, warn: Warn) -> None:
        self.totals: Counter[str] = Counter()  # decisions by action, since the gateway started
        self._file = StateFile(directory / "tuning.json", VERSION, _parse, warn)
        self._stored = _StoredTuning()

    def load(self) -> None:
        self._stored = self._file.read() or _StoredTuning()

    def peek(self) -> None:
        """As `load`, for a reader that must leave even a damaged file alone."""
        with contextlib.suppress(OSError, ValueError, msgspec.ValidationError):
            self._stored = _parse(unpack(self._file.path.read_bytes(), VERSION))

    def snapshot(self) -> Any:
        """What `save` takes, or None if there is nothing worth a file."""
        stored = self._stored
        learned = any(pool.memory.evidence for pool in stored.pools.values())
        worth = learned or stored.decisions or stored.kept or stored.written
        return msgspec.to_builtins(stored) if worth else None

    def save(self, snapshot: Any) -> bool:
        """Returns whether it worked. What `load` would refuse is left out."""
        return snapshot is None or self._file.write(_readable_part(snapshot))

    @property
    def last(self) -> Decision | None:
        return self._stored.decisions[-1].decision if self._stored.decisions else None

    @property
    def decisions(self) -> list[TimedDecision]:
        return self._stored.decisions

    def record(self, decision: Decision, model: str | None = None) -> TimedDecision:
        decisions = self._stored.decisions
        decisions.append(TimedDecision(time.time(), decision, model))
        del decisions[:-MAX_DECISIONS]
        self.totals[decision.action.value] += 1
        change = f"{decision.before.label} to {decision.after.label}"
        action = decision.action.replace("_", " ")
        log.info("tuner: %s on %s, %s: %s", action, decision.engine, change, decision.reason)
        return decisions[-1]

    def history(self, declared: Launch) -> History:
        """The changes that are in force on an engine. There are none if its entry has changed."""
        kept = self._stored.kept.get(declared.name)
        if kept is None or kept.entry != _digest([declared], with_setting=True):
            return ()
        return kept.history or (Step(0.0, kept.setting),) * (kept.setting != declared.setting)

    def set_history(self, declared: Launch, history: History) -> None:
        self._stored.kept.pop(declared.name, None)
        if history:
            entry = _digest([declared], with_setting=True)
            kept = Kept(entry, history[-1].setting, history[-MAX_STEPS:])
            self._stored.kept[declared.name] = kept

    def has_kept(self, name: str) -> bool:
        return name in self._stored.kept

    def drop_lapsed(self, declared: Launch) -> Decision | None:
        """Forget a setting that was kept for an earlier entry, and return the decision to."""
        kept = None if self.history(declared) else self._stored.kept.pop(declared.name, None)
        if kept is None or kept.setting == declared.setting:
            return None
        reason = f"{kept.setting.label}, which was kept earlier, gives way to its changed entry"
        return Decision(declared.name, Action.ROLL_BACK, kept.setting, declared.setting, reason)

    def is_rewritten(self, entry: EngineConfig) -> bool:
        """Whether someone has written the entry's setting since the last call."""
        now = Written(entry.setting, "speculative" in entry.model_fields_set)
        before, self._stored.written[entry.name] = self._stored.written.get(entry.name, now), now
        return now.setting != before.setting or now.stated > before.stated

    def memory(self, pool: str, launches: Iterable[Launch]) -> Memory:
        """A pool's memory. It starts afresh with other flags, which change every figure."""
        digest = _digest(launches, with_setting=False)
        known = self._stored.pools.get(pool)
        if known is None or known.launches != digest:
            known = self._stored.pools[pool] = Remembered(digest, Memory())
        return known.memory


def _digest(launches: Iterable[Launch], with_setting: bool) -> str:
    parts = {
        json.dumps(
            [each.model, each.command, each.args, sorted(each.env.items()), len(each.gpus)]
            + ([each.setting.to_config()] if with_setting else [])
            + (["live"] if with_setting and each.setting.live else [])
        )
        for each in launches
    }
    return hashlib.sha256("".join(sorted(parts)).encode()).hexdigest()[:16]


def _readable_part(data: Any) -> Any:
    """Engines supply figures and names, and one absurd record must not cost the whole file."""
    for pool in data["pools"].values():
        memory = pool["memory"]
        for key in ("evidence", "failures", "trials"):
            memory[key] = [each for each in memory[key] if reads_back({key: [each]}, Memory)]
    pools = {name: pool for name, pool in data["pools"].items() if reads_back(name, str)}
    decisions = [each for each in data["decisions"] if reads_back(each, TimedDecision)]
    return data | {"pools": pools, "decisions": decisions}


def reads_back(value: Any, kind: Any) -> Any:
    """The value as it would be read again, or None if it would not be."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value), type=kind)
    except (ValueError, msgspec.MsgspecError):
        return None


def check_settings(settings: Iterable[Setting]) -> None:
    if not all(isinstance(json.loads(setting.options), dict) for setting in settings):
        raise ValueError("a setting in it is damaged")


def _parse(data: Any) -> _StoredTuning:
    stored = msgspec.convert(data, _StoredTuning)
    for kept in stored.kept.values():
        check_settings([kept.setting, *(step.setting for step in kept.history)])
    check_settings(entry.decision.after for entry in stored.decisions)
    check_settings(seen.setting for pool in stored.pools.values() for seen in pool.memory.evidence)
    return stored
