"""Turns what an operator asks for into orders on the board, or refuses it with the reason."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from gateway.errors import ApiError
from gateway.pool.fleet import Fleet
from gateway.tuning.controls.board import Board, OpenProposal, TuningOrder
from gateway.tuning.targets import TuningTarget, target_name
from policies.planning.lengths import family

log = logging.getLogger("draftgate")

Verb = Literal["pause", "resume", "pin", "unpin", "rollback", "approve", "reject"]

_STAYS = "The tuner is paused until `draftgate tuning resume`."


@dataclass(frozen=True, slots=True)
class Desk:
    board: Board
    fleet: Fleet
    targets: Sequence[TuningTarget]

    def take(self, verb: Verb, name: str | None, everything: bool = False) -> str:
        """Returns what will happen, in words. Raises ApiError, having changed nothing."""
        if everything and verb != "rollback":
            raise ApiError(400, "invalid_parameter", "Only a rollback takes `all`.", param="all")
        if verb in ("pause", "resume"):
            return self._switch(verb, name)
        if verb in ("pin", "unpin"):
            return self._pin(verb, name)
        return self._roll_back(name, everything) if verb == "rollback" else self._answer(verb, name)

    def pin_as_edited(self, name: str, undo: bool) -> None:
        now = self.board.now()
        span = (0.0, now) if undo else None
        self._give(TuningOrder(now, "pin", name, "its setting was written by hand", undoes=span))

    def _switch(self, verb: Verb, name: str | None) -> str:
        if name:
            message = f"`{verb}` is for the whole tuner. For one engine, use pin and unpin."
            raise ApiError(400, "invalid_parameter", message, param="engine")
        self._give(TuningOrder(self.board.now(), verb))
        if verb == "resume":
            return "The tuner has resumed."
        running = self.board.running
        held = f" The trial on {running.target} goes no further." if running else ""
        return f"The tuner is paused, and restarts nothing.{held}"

    def _pin(self, verb: Verb, name: str | None) -> str:
        if not name:
            raise ApiError(400, "invalid_parameter", f"Name the engine to {verb}.", param="engine")
        # A pin may outlast its engine, or be on another replica's.
        known = verb == "unpin" and self.board.pinned(name)
        names = [name] if known else [target.name for target in self._named(name)]
        for each in names:
            self._give(TuningOrder(self.board.now(), verb, each))
        effect = "leaves the setting of {} as it is" if verb == "pin" else "may change {} again"
        return f"The tuner {effect.format(', '.join(names))}."

    def _roll_back(self, name: str | None, everything: bool) -> str:
        targets = [self._as_ordered(each) for each in (self._named(name) if name else self.targets)]
        running, now = self.board.running, self.board.now()
        if running and name and all(each.name != running.target for each in targets):
            running = None
        changed = [target for target in targets if target.history]
        if running and not everything:
            tried = ((running.model, running.setting),)
            span, note = (running.began, now), f"the trial of {running.setting.label}"
            self._give(TuningOrder(now, "rollback", running.target, note, undoes=span, bars=tried))
            return f"{running.target} returns to {running.origin.label}. {_STAYS}"
        if not changed and not running and (name or not everything):
            subject = f"to {name[:100]} " if name else ""
            raise ApiError(409, "nothing_to_roll_back", f"No change {subject}is in force.")
        if not everything:
            changed = [max(changed, key=lambda target: target.history[-1].time)]
        said, orders = [], []
        for target in changed:
            undone = target.history if everything else target.history[-1:]
            setting = target.setting_after(target.history[: -len(undone)])
            bars = tuple((target.models[0], e.setting) for e in undone if e.setting != setting)
            said.append(f"{target.name} returns to {setting.label}.")
            span = (0.0, now) if everything else (undone[0].time, undone[0].time)
            orders.append(
                TuningOrder(now, "rollback", target.name, said[-1], undoes=span, bars=bars)
            )
        if everything:  # also for a trial, and for engines that other replicas launch
            for each in [target.name for target in targets] if name else [None]:
                orders.append(TuningOrder(now, "rollback", each, "all changes", undoes=(0.0, now)))
        for order in orders:
            self._give(order)
        said += [f"The trial on {running.target} ends."] if running else []
        return " ".join([*(said or ["No change is in force here."]), _STAYS])

    def _as_ordered(self, target: TuningTarget) -> TuningTarget:
        """Less the changes that are about to be undone, so that a second rollback goes further."""
        standing = (e for e in target.history if not self.board.undoing(target.name, e.time))
        return replace(target, history=tuple(standing))

    def _answer(self, verb: Verb, name: str | None) -> str:
        proposal = self._proposal(verb, name)
        decision = proposal.decision
        change = f"{decision.after.label} on {decision.engine}"
        # Another length of a drafter that has never run would be proposed for the same reason.
        unknown = not proposal.is_patch and decision.evidence.get("expected_gain") is None
        barred = family(decision.after) if unknown else decision.after
        bars = ((proposal.model, barred),) if verb == "reject" else ()
        self._give(
            TuningOrder(self.board.now(), verb, decision.engine, change, proposal.id, bars=bars)
        )
        if verb == "approve":
            return f"The trial of {change} is approved, and starts when the pool can afford it."
        return f"{change} is rejected, and is not proposed again for a week."

    def _proposal(self, verb: Verb, name: str | None) -> OpenProposal:
        found = [each for each in self.board.proposals if verb == "reject" or not each.is_patch]
        if name and any(each.id == name for each in found):
            found = [each for each in found if each.id == name]
        elif name:
            names = {name, *(target.name for target in self._matching(name))}
            found = [each for each in found if each.decision.engine in names]
        if len(found) > 1:
            listed = ", ".join(f"{each.id} ({each.decision.engine})" for each in found)
            raise ApiError(409, "several_proposals", f"Name one of the proposals: {listed}.")
        if not found:
            subject = f"for {name[:100]} " if name else ""
            raise ApiError(409, "no_proposal", f"No trial {subject}is waiting for an answer.")
        return found[0]

    def _matching(self, name: str) -> list[TuningTarget]:
        """A Deployment also goes by its bare name, any of its pods' engines, and their entry."""
        upstreams = self.fleet.upstreams.values()
        of_engines = {target_name(e) for e in upstreams if name in (e.name, e.endpoint.entry)}
        return [each for each in self.targets if each.name == name] or [
            each
            for each in self.targets
            if each.name in of_engines or each.name.partition("/")[2] == name
        ]

    def _named(self, name: str) -> list[TuningTarget]:
        if found := self._matching(name):
            return found
        known = ", ".join(target.name for target in self.targets) or "none"
        message = f"The tuner has no engine `{name[:100]}`. Those that it can change are: {known}."
        raise ApiError(404, "engine_not_found", message, param="engine")

    def _give(self, order: TuningOrder) -> None:
        self.board.add(order)
        words = " ".join(filter(None, [order.verb, order.target]))
        log.info("tuner: order to %s%s", words, f": {order.note}" if order.note else "")
