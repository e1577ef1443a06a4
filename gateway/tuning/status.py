"""What the tuner does, waits for and has changed, as /admin/tuning tells it."""

import shlex
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import msgspec

from gateway.config.tuning import TuningConfig
from gateway.tuning.controls.board import Board, OpenProposal
from gateway.tuning.journal import MAX_DECISIONS, TimedDecision
from gateway.tuning.pools import Pool
from gateway.tuning.targets import TuningTarget
from policies.planning.lengths import name_among
from policies.settings import Setting

Json = dict[str, Any]

_ORDERS = 50  # the latest


def date(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def full_name(setting: Setting, other: Setting) -> str:
    """Two settings may share a label, and a person must see what the change between them is."""
    return name_among(setting, (setting, other, replace(setting, options=Setting().options)))


def hold(board: Board, tuning: TuningConfig) -> str | None:
    """Why the tuner may restart nothing now."""
    if order := board.paused:
        cause = "a rollback" if order.verb == "rollback" else order.note
        return f"paused since {date(order.time)}" + (f" ({cause})" if cause else "")
    if opens := tuning.next_window(datetime.now(UTC)):
        return f"waiting for the next window, which opens on {opens:%a %Y-%m-%d %H:%M %Z}"
    return None


def obstacle(target: TuningTarget, board: Board) -> str | None:
    """Why the tuner leaves a target alone, until a person acts."""
    if order := board.pinned(target.name):
        return f"it was pinned at {date(order.time)}" + (f", as {order.note}" if order.note else "")
    proposal = board.proposal(target)
    if proposal and proposal.is_patch:
        return f"the patch for {proposal.decision.after.label} waits to be applied or rejected"
    return target.obstacle


def difference(target: TuningTarget) -> str | None:
    if target.setting == target.declared:
        return None
    kept = target.setting == target.setting_after(target.history)
    cause = "which the tuner kept" if kept else "in a trial"
    return (
        f"{target.name} runs {full_name(target.setting, target.declared)}, {cause}, "
        f"though {target.source} says {full_name(target.declared, target.setting)}"
    )


@dataclass(frozen=True, slots=True)
class Status:
    board: Board
    tuning: TuningConfig
    patch_for: Callable[[str, Setting], Json | None]

    def describe(
        self, pools: Iterable[Pool], targets: Sequence[TuningTarget], own: Sequence[TimedDecision]
    ) -> Json:
        board, running = self.board, self.board.running
        waits = [
            {
                "name": pool.name,
                "model": pool.model,
                "engines": [upstream.name for upstream in pool.upstreams],
                "waiting": self._waiting(pool),
            }
            for pool in pools
        ]
        decisions = {(each.time, each.decision.engine): each for each in (*board.decisions, *own)}
        latest = sorted(decisions.values(), key=lambda each: each.time)[-MAX_DECISIONS:]
        return {
            "mode": self.tuning.mode,
            "paused": bool(board.paused),
            "hold": hold(board, self.tuning),
            "activity": running and running.activity,
            "waiting": next(filter(None, (each["waiting"] for each in waits)), None),
            "pools": waits,
            "targets": [self._target(target) for target in targets],
            "proposals": [self._proposal(each) for each in board.proposals],
            "orders": [
                {**_when(each.time), "verb": each.verb, "engine": each.target, "note": each.note}
                for each in reversed(board.orders[-_ORDERS:])
            ],
            "decisions": [_decision(each) for each in reversed(latest)],
        }

    def _waiting(self, pool: Pool) -> str | None:
        board, tuner = self.board, pool.tuner
        if not self.tuning.acts:
            return None
        held = hold(board, self.tuning)
        if running := board.running:
            own = any(target.name == running.target for target in pool.targets)
            verdict = tuner.waiting if tuner.trial else None  # or else another replica runs it
            return held or (verdict if own else f"waiting for the trial on {running.target}")
        if board.paused or board.problem:
            return held if board.paused else f"no trial starts while {board.problem}"
        if not pool.targets:
            return "its engines are neither launched by the gateway nor a Deployment's pods"
        reasons = {each.name: obstacle(each, board) or each.busy for each in pool.targets}
        if all(reasons.values()):
            return "; ".join(f"{name}: {why}" for name, why in list(reasons.items())[:5])
        for proposal in filter(None, map(board.proposal, pool.targets)):
            if not proposal.is_patch and not board.answer(proposal):
                name = full_name(proposal.decision.after, proposal.decision.before)
                return f"waiting for approval to try {name} on {proposal.decision.engine}"
        if held or tuner.waiting:
            return held or tuner.waiting
        rests_until = (tuner.memory.rested_from or 0) + self.tuning.cooldown
        if rests_until > time.time():
            return f"resting after a trial, until {date(rests_until)}"
        return "no change is worth a restart at this load" if tuner.is_settled else None

    def _target(self, target: TuningTarget) -> Json:
        return {
            "name": target.name,
            "kind": "deployment" if target.is_deployment else "process",
            "setting": target.setting.label,
            "speculative": target.setting.to_config(),
            "declared": target.declared.label,
            "difference": difference(target),
            "pinned": bool(self.board.pinned(target.name)),
            "obstacle": obstacle(target, self.board),
            "changes": [{**_when(each.time), "to": each.setting.label} for each in target.history],
        }

    def _proposal(self, proposal: OpenProposal) -> Json:
        decision = proposal.decision
        patch = self.patch_for(decision.engine, decision.after) if proposal.is_patch else None
        namespace, _, name = decision.engine.partition("/")
        command = ["kubectl", "-n", namespace, "patch", "deployment", name, "--patch"]
        return _decision(TimedDecision(proposal.time, decision, proposal.model)) | {
            "id": proposal.id,
            "from": full_name(decision.before, decision.after),
            "to": full_name(decision.after, decision.before),
            "approved": bool(self.board.answer(proposal)),
            "patch": patch,
            "command": patch and shlex.join([*command, msgspec.json.encode(patch).decode()]),
        }


def _when(moment: float) -> Json:
    """The journals of release 0.1.0 do not say when a setting was kept."""
    return {"time": moment, "date": date(moment) if moment else None}


def _decision(entry: TimedDecision) -> Json:
    decision = entry.decision
    return {
        **_when(entry.time),
        "engine": decision.engine,
        "model": entry.model,
        "action": decision.action.value,
        "from": decision.before.label,
        "to": decision.after.label,
        "speculative": decision.after.to_config(),
        "reason": decision.reason,
        "evidence": decision.evidence,
    }
