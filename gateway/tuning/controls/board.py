"""One document of all that a gateway's replicas must agree on about tuning.

Any two copies merge into the same result, in any order: lists are joined, and of two notes on one
subject the later holds. So each replica keeps a copy, and merges it with every store that it has.
A store that loses the document, or a write, gets it again from the replicas.
"""

import asyncio
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from gateway.cluster.state.files import StateFile, pack, unpack
from gateway.errors import Warn
from gateway.tuning.controls.stores import ControlStore
from gateway.tuning.journal import Moment, TimedDecision, check_settings, reads_back
from gateway.tuning.targets import TuningTarget
from policies.planning.evidence import FAILURES_LAST, Memory
from policies.planning.lengths import family
from policies.planning.tuner import Action, Decision
from policies.settings import Setting

T = TypeVar("T")

VERSION = 1
MAX_ORDERS = 200  # beside those that are in force
MAX_DECISIONS = 50
MAX_NOTES = 256  # of each kind
_HOST = socket.gethostname()


@dataclass(frozen=True, slots=True)
class TuningOrder:
    """What an operator has told the tuner."""

    time: Moment
    verb: str
    target: str | None = None  # None: all
    note: str = ""
    proposal: str | None = None  # the id of the one that it answers
    undoes: tuple[Moment, Moment] | None = None  # the changes begun in this span
    bars: tuple[tuple[str, Setting], ...] = ()  # models, and settings that they are not to get

    @property
    def subject(self) -> str | None:
        """Of orders on one subject, the last is in force."""
        if self.verb in ("pin", "unpin"):
            return f"pin {self.target}"
        return "pause" if self.verb in ("pause", "resume", "rollback") else None


@dataclass(frozen=True, slots=True)
class OpenProposal:
    """A trial that waits for approval, or a patch that waits to be applied."""

    id: str
    time: Moment
    model: str
    decision: Decision

    @property
    def is_patch(self) -> bool:
        return self.decision.action is Action.HAND_OVER


@dataclass(frozen=True, slots=True)
class Seen:
    """A Deployment's setting, against which a person's edit shows."""

    uid: str
    generation: int
    setting: Setting


@dataclass(frozen=True, slots=True)
class Running:
    """A trial, in whichever replica."""

    target: str
    began: Moment
    phase: str
    activity: str
    model: str
    origin: Setting
    setting: Setting


@dataclass(frozen=True)
class Note(Generic[T]):
    time: Moment
    value: T


@dataclass(slots=True)
class _Document:
    orders: list[TuningOrder] = field(default_factory=list)  # oldest first, as are the decisions
    decisions: list[TimedDecision] = field(default_factory=list)
    proposals: dict[str, Note[OpenProposal | None]] = field(default_factory=dict)  # by target
    seen: dict[str, Note[Seen]] = field(default_factory=dict)  # by target
    memories: dict[str, Note[Memory]] = field(default_factory=dict)  # by pool, less the evidence
    running: dict[str, Note[Running | None]] = field(default_factory=dict)  # under one key

    def merge(self, other: "_Document") -> None:
        orders = _joined(self.orders, other.orders)
        in_force = {each.subject: each for each in orders}.values()
        self.orders = _joined([each for each in in_force if each.subject], orders[-MAX_ORDERS:])
        self.decisions = _joined(self.decisions, other.decisions)[-MAX_DECISIONS:]
        for kind in fields(self)[2:]:
            notes = [*getattr(self, kind.name).items(), *getattr(other, kind.name).items()]
            latest = dict(sorted(notes, key=lambda each: (each[1].time, _encoded(each))))
            newest = sorted(latest.items(), key=lambda each: (each[1].time, each[0]))
            setattr(self, kind.name, dict(newest[-MAX_NOTES:]))


class Board:
    def __init__(self, directory: Path, warn: Warn) -> None:
        self.stores: list[ControlStore] = []
        self.problem: str | None = "the controls have yet to be read"  # at the last `sync`
        self._file = StateFile(directory / "controls.json", VERSION, _parse, warn)
        self._document, self._saved = _Document(), _encoded(_Document())
        self._turn = asyncio.Lock()

    def load(self) -> None:
        existed = self._file.path.is_file()
        if document := self._file.read():
            self._document, self._saved = document, _encoded(document)
        elif existed:  # it may have held a pause or a pin
            self.add(TuningOrder(self.now(), "pause", note="controls.json could not be read"))

    @property
    def current(self) -> bool:
        return self.problem is None

    async def sync(self) -> bool:
        """Returns whether every store, and the file, now agrees with this replica."""
        async with self._turn:
            problems = []
            for store in self.stores:
                try:
                    await self._exchange(store)
                except (ConnectionError, ValueError, msgspec.ValidationError) as error:
                    problems.append(f"the controls in {store.name} can't be used: {error}")
            if (own := _encoded(self._document)) != self._saved:
                if await asyncio.to_thread(self._file.write, msgspec.Raw(own)):
                    self._saved = own
                elif not self.stores:
                    problems.append(f"{self._file.path.name} can't be saved")
            self.problem = problems[0] if problems else None
            return self.current

    def now(self) -> float:
        """Later than all that is known, so a new word overrules an old one whatever clocks say."""
        document = self._document
        notes = (
            note for kind in fields(document)[2:] for note in getattr(document, kind.name).values()
        )
        latest = max((each.time for each in (*document.orders, *notes)), default=0.0)
        return max(time.time(), latest + 1e-3)

    @property
    def orders(self) -> list[TuningOrder]:
        return self._document.orders

    def add(self, order: TuningOrder) -> None:
        self._document.merge(_Document(orders=[order]))

    @property
    def paused(self) -> TuningOrder | None:
        last = self._last("pause")
        return last if last and last.verb != "resume" else None

    def pinned(self, target: str) -> TuningOrder | None:
        last = self._last(f"pin {target}")
        return last if last and last.verb == "pin" else None

    def undoing(self, target: str, began: float) -> TuningOrder | None:
        """The order that undoes a target's change."""
        spans = ((each, each.undoes) for each in self.orders if each.target in (None, target))
        return next((each for each, span in spans if span and span[0] <= began <= span[1]), None)

    def is_barred(self, models: Iterable[str], setting: Setting) -> bool:
        recent = (each for each in self.orders if time.time() - each.time < FAILURES_LAST)
        barred = {one for each in recent for model, one in each.bars if model in models}
        return setting in barred or family(setting) in barred

    def answer(self, proposal: OpenProposal) -> TuningOrder | None:
        return next((each for each in reversed(self.orders) if each.proposal == proposal.id), None)

    def proposal(self, target: TuningTarget) -> OpenProposal | None:
        note = self._document.proposals.get(_key(target))
        return note.value if note else None

    @property
    def proposals(self) -> list[OpenProposal]:
        """Those of every replica that are not rejected, and not older than a week."""
        found = (note.value for note in self._document.proposals.values() if note.value)
        return [
            each
            for each in found
            if each.is_patch or time.time() - each.time < FAILURES_LAST
            if not (answer := self.answer(each)) or answer.verb == "approve"
        ]

    def propose(self, target: TuningTarget, proposal: OpenProposal | None) -> None:
        self._note("proposals", _key(target), proposal, OpenProposal | None)

    def seen(self, target: str) -> Seen | None:
        note = self._document.seen.get(target)
        return note.value if note else None

    def see(self, target: str, seen: Seen) -> None:
        self._note("seen", target, seen, Seen)

    def memory(self, pool: str) -> Note[Memory] | None:
        return self._document.memories.get(pool)

    def remember(self, pool: str, memory: Memory) -> None:
        lessons = Memory([], memory.failures, memory.trials, memory.rested_from)
        self._note("memories", pool, lessons, Memory)

    @property
    def running(self) -> Running | None:
        note = self._document.running.get("trial")
        return note.value if note else None

    @running.setter
    def running(self, running: Running | None) -> None:
        if running != self.running:
            self._note("running", "trial", running, Running | None)

    @property
    def decisions(self) -> list[TimedDecision]:
        return self._document.decisions

    def record(self, decision: TimedDecision) -> None:
        if self.stores and (copy := reads_back(decision, TimedDecision)):
            self._document.merge(_Document(decisions=[copy]))

    def _last(self, subject: str) -> TuningOrder | None:
        return next((each for each in reversed(self.orders) if each.subject == subject), None)

    def _note(self, kind: str, key: str, value: object, shape: Any) -> None:
        """What would make the document unreadable is left out. Engines supply some of it."""
        if note := reads_back({key: Note(self.now(), value)}, dict[str, Note[shape]]):
            self._document.merge(_Document(**{kind: note}))

    async def _exchange(self, store: ControlStore) -> None:
        for _ in range(3):
            held = await store.read()
            theirs = _parse(unpack(held, VERSION)) if held else _Document()
            self._document.merge(theirs)
            if _encoded(theirs) == (own := _encoded(self._document)):
                return
            if await store.write(pack(VERSION, msgspec.Raw(own))):
                return
        raise ConnectionError("others keep writing to it")


def _key(target: TuningTarget) -> str:
    """Replicas on several hosts may each launch an engine of one name."""
    return target.name if target.is_deployment else f"{target.name}@{_HOST}"


def _encoded(value: object) -> bytes:
    return msgspec.json.encode(value, order="deterministic")


def _joined(ours: list[Any], theirs: list[Any]) -> list[Any]:
    unique = {(each.time, _encoded(each)): each for each in (*ours, *theirs)}
    return [unique[key] for key in sorted(unique)]


def _parse(data: Any) -> _Document:
    document = msgspec.convert(data, _Document)
    decisions = [each.decision for each in document.decisions]
    decisions += [note.value.decision for note in document.proposals.values() if note.value]
    check_settings(each.after for each in decisions)
    return document
