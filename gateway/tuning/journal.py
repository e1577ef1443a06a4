"""What the tuner keeps on disk: its decisions, the settings that it kept, and its evidence."""

import hashlib
import json
import logging
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from engines.launch.command import Launch
from gateway.cluster.state.files import StateFile
from gateway.errors import Warn
from policies.planning.evidence import Memory
from policies.planning.tuner import Decision
from policies.settings import Setting

log = logging.getLogger("draftgate")

VERSION = 1
MAX_DECISIONS = 500


@dataclass(frozen=True, slots=True)
class TimedDecision:
    time: float
    decision: Decision


@dataclass(frozen=True, slots=True)
class Kept:
    entry: str  # the digest of the policy file's entry, which the setting overrides
    setting: Setting


@dataclass(slots=True)
class Remembered:
    launches: str  # the digest of how the pool's engines are launched, settings aside
    memory: Memory


@dataclass(slots=True)
class _StoredTuning:
    decisions: list[TimedDecision] = field(default_factory=list)  # oldest first
    kept: dict[str, Kept] = field(default_factory=dict)  # by engine
    pools: dict[str, Remembered] = field(default_factory=dict)


class TuningJournal:
    def __init__(self, directory: Path, warn: Warn) -> None:
        self.totals: Counter[str] = Counter()  # decisions by action, since the gateway started
        self._file = StateFile(directory / "tuning.json", VERSION, _parse, warn)
        self._stored = _StoredTuning()

    def load(self) -> None:
        self._stored = self._file.read() or _StoredTuning()

    def snapshot(self) -> Any:
        """What `save` takes, or None if there is nothing worth a file."""
        stored = self._stored
        learned = any(pool.memory.evidence for pool in stored.pools.values())
        return msgspec.to_builtins(stored) if learned or stored.decisions or stored.kept else None

    def save(self, snapshot: Any) -> bool:
        """Returns whether it worked. What `load` would refuse is left out."""
        return snapshot is None or self._file.write(_readable_part(snapshot))

    @property
    def last(self) -> Decision | None:
        return self._stored.decisions[-1].decision if self._stored.decisions else None

    def record(self, decision: Decision) -> None:
        decisions = self._stored.decisions
        decisions.append(TimedDecision(time.time(), decision))
        del decisions[:-MAX_DECISIONS]
        self.totals[decision.action.value] += 1
        change = f"{decision.before.label} to {decision.after.label}"
        action = decision.action.replace("_", " ")
        log.info("tuner: %s on %s, %s: %s", action, decision.engine, change, decision.reason)

    def describe(self) -> list[dict[str, Any]]:
        """The decisions, newest first."""
        return [
            {
                "time": entry.time,
                "engine": entry.decision.engine,
                "action": entry.decision.action.value,
                "from": entry.decision.before.label,
                "to": entry.decision.after.label,
                "speculative": entry.decision.after.to_config(),
                "reason": entry.decision.reason,
                "evidence": entry.decision.evidence,
            }
            for entry in reversed(self._stored.decisions)
        ]

    def keep(self, declared: Launch, setting: Setting) -> None:
        self._stored.kept[declared.name] = Kept(_digest([declared], with_setting=True), setting)

    def tuned(self, declared: Launch) -> Launch:
        """The launch with the setting that was kept for it, unless its entry has changed since."""
        kept = self._stored.kept.get(declared.name)
        if kept and kept.entry == _digest([declared], with_setting=True):
            return replace(declared, setting=kept.setting)
        self._stored.kept.pop(declared.name, None)
        return declared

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
            memory[key] = [each for each in memory[key] if _reads_back({key: [each]}, Memory)]
    pools = {name: pool for name, pool in data["pools"].items() if _reads_back(name, str)}
    decisions = [each for each in data["decisions"] if _reads_back(each, TimedDecision)]
    return data | {"pools": pools, "decisions": decisions}


def _reads_back(value: Any, kind: type) -> bool:
    try:
        msgspec.json.decode(msgspec.json.encode(value), type=kind)
    except (ValueError, msgspec.MsgspecError):
        return False
    return True


def _parse(data: Any) -> _StoredTuning:
    stored = msgspec.convert(data, _StoredTuning)
    settings = [kept.setting for kept in stored.kept.values()]
    settings += [entry.decision.after for entry in stored.decisions]
    settings += [seen.setting for pool in stored.pools.values() for seen in pool.memory.evidence]
    if not all(isinstance(json.loads(setting.options), dict) for setting in settings):
        raise ValueError("a setting in it is damaged")
    return stored
