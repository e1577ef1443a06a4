"""What one user asks, turn by turn. Sending it is up to the caller."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from random import Random
from typing import Any

from gateway.cli.demo.prompts import FOLLOW_UPS, draw_prompt
from gateway.cli.jsonl import Row
from policies.requests import CHAT, WORKLOADS


@dataclass(frozen=True, slots=True)
class Habits:
    """What all the users of one run have in common."""

    model: str
    mix: Mapping[str, float] = field(default_factory=lambda: dict.fromkeys(WORKLOADS, 1.0))
    draw: Callable[[str, Random], Row] = draw_prompt
    streamed: float = 0.5  # share of conversations
    multi_turn: float = 0.25  # share of conversations
    turns: int = 3  # in such a conversation
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for fields that a prompt lacks
    simulated: bool = False  # tell the emulator what each request truly is


@dataclass(frozen=True, slots=True)
class Turn:
    workload: str
    body: dict[str, Any]

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if "messages" in self.body else "/v1/completions"


class User:
    def __init__(self, habits: Habits, rng: Random) -> None:
        self._habits, self._rng = habits, rng
        self._last: Turn | None = None
        self._turns_left = 0

    def ask(self, answer: dict[str, Any] | None = None) -> Turn:
        """The next request. `answer` is the message that the last one got, if it succeeded."""
        if answer and self._last and self._turns_left and "messages" in self._last.body:
            self._turns_left -= 1
            self._last = self._follow_up(self._last, answer)
        else:
            self._last = self._begin()
        return self._last

    def _begin(self) -> Turn:
        habits, rng = self._habits, self._rng
        workload = rng.choices(list(habits.mix), list(habits.mix.values()))[0]
        row = habits.draw(workload, rng)
        self._turns_left = habits.turns - 1 if rng.random() < habits.multi_turn else 0
        body = {**habits.defaults, **row.request, "model": habits.model, "stream": False}
        body.pop("stream_options", None)
        if "max_completion_tokens" in body:
            body.pop("max_tokens", None)
        if rng.random() < habits.streamed:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if habits.simulated:
            body["simulated"] = {"workload": workload, "copies": row.copies, "lang": row.lang}
        return Turn(workload, body)

    def _follow_up(self, last: Turn, answer: dict[str, Any]) -> Turn:
        added = [
            {"role": "tool", "tool_call_id": call.get("id"), "content": '{"status": "ok"}'}
            for call in answer.get("tool_calls", ())
        ]
        if not added:
            text = self._rng.choice(FOLLOW_UPS.get(last.workload, FOLLOW_UPS[CHAT]))
            added = [{"role": "user", "content": text}]
        messages = [*last.body["messages"], answer, *added]
        return Turn(last.workload, last.body | {"messages": messages})
