"""What the tuner needs of a way to change engines.

A trial calls its `TrialSteps` in this order, and `check` all the while:

    make_room → start → admit → (the tuner compares) → keep → close
                  └────────┴──── it fails or loses ──→ undo → close
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from engines.wire.client import Client
from gateway.config import Config
from gateway.pool.fleet import Fleet
from gateway.pool.upstreams import Upstream
from gateway.tuning.journal import History
from policies.planning.tuner import Action, Decision
from policies.settings import Setting

POLL = 0.1  # seconds


class Overtaken(Exception):
    """Something other than the tuner has decided the engine's fate, so there is nothing to undo."""


class CalledOff(Exception):
    """The trial must be undone, through no fault of the candidate."""


class Failed(Exception):
    """The candidate is at fault."""

    def __init__(self, reason: str, wrong_answers: bool = False) -> None:
        super().__init__(reason)
        self.wrong_answers = wrong_answers


@dataclass(frozen=True, slots=True)
class TuningTarget:
    """What has one setting: a launched engine, or a Deployment with all its pods."""

    name: str  # a Deployment's is NAMESPACE/NAME
    models: tuple[str, ...]  # the names of its model, the main one first
    setting: Setting
    declared: Setting  # as the operator wrote it
    history: History  # the tuner's changes since, which are in force
    crashes: int = 0  # a count that rises
    has_run: bool = True
    spare: bool = False  # a canary may have an extra GPU
    obstacle: str | None = None  # why it can have no trial, until someone changes that
    busy: str | None = None  # why it can have none just now

    @property
    def is_deployment(self) -> bool:
        return "/" in self.name

    @property
    def uses_canary(self) -> bool:
        return self.spare or self.is_deployment

    @property
    def source(self) -> str:
        return "its manifest" if self.is_deployment else "the policy file"

    def setting_after(self, history: History) -> Setting:
        return history[-1].setting if history else self.declared


def target_name(upstream: Upstream) -> str | None:
    """Of the target that an engine, or a canary, belongs to."""
    endpoint = upstream.endpoint
    return endpoint.entry if endpoint.phase else endpoint.deployment


@dataclass(frozen=True, slots=True)
class Surroundings:
    config: Callable[[], Config]  # the present one
    fleet: Fleet
    record: Callable[[Decision], Awaitable[None]]
    blame: Callable[[str, Setting], None]  # notes that a setting failed on a target


class TrialSteps(Protocol):
    """One trial on one target, and any that follow straight on from it."""

    engine: str  # the name in the pool of what runs the candidate
    began: float

    @property
    def runs_a_candidate(self) -> bool: ...

    def check(self) -> None:
        """Raises Overtaken, CalledOff or Failed, as may all that follows but `close`."""

    async def make_room(self, setting: Setting) -> None:
        """Free a GPU for the candidate, without failing a request."""

    async def start(self, setting: Setting) -> Client:
        """Returns once it is up. It gets no traffic yet. This may be cancelled."""

    async def admit(self) -> None:
        """Let traffic reach it."""

    async def keep(self, setting: Setting) -> Action:
        """Give the target the setting, and return KEEP. Or, if another must, HAND_OVER."""

    async def undo(self) -> None:
        """Return the target to the setting that it had."""

    async def close(self, hurry: bool) -> None:
        """Leave nothing of the trial behind. `hurry` means that the gateway is stopping."""


class Driver(Protocol):
    def targets(self) -> list[TuningTarget]: ...

    def edited(self) -> list[str]:
        """The targets whose setting a person has written since the last call."""

    def change(self, target: TuningTarget) -> TrialSteps: ...

    async def revert(self, target: TuningTarget, history: History, decision: Decision) -> None:
        """Undo the changes after these, and record the decision if this call was the one to."""

    def leftovers(self) -> list[TrialSteps]:
        """Trials that a gateway has begun and not closed."""
