"""The requests that simulated users send."""

from bisect import bisect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, count
from math import exp, log
from random import Random
from typing import NamedTuple

from engines.simulator.cache import Prefixes
from engines.simulator.sequences import Job
from engines.simulator.traces import BLOCK, Arrival
from policies.requests import CHAT, CODE, MATH, TOOL_USE, Label, Request

MEDIAN_OUTPUT = 250  # tokens
OUTPUT_SPREAD = 0.7  # the standard deviation of the logarithm

# Rounded means of public benchmark prompts. Tool definitions make the last long.
_TYPICAL_PROMPT_TOKENS = {MATH: 60, CODE: 80, CHAT: 70, TOOL_USE: 430}
_LONGEST_OUTPUT = 4096  # tokens

# A made-up day, in which load runs from 1 to 256 requests an engine and back as the mix shifts.
HOUR = 30.0  # simulated seconds, by default: several answers long
_NIGHT = {MATH: 0.5, CODE: 0.3, CHAT: 0.1, TOOL_USE: 0.1}
_MORNING = {MATH: 0.1, CODE: 0.5, CHAT: 0.1, TOOL_USE: 0.3}
_AFTERNOON = {MATH: 0.15, CODE: 0.2, CHAT: 0.25, TOOL_USE: 0.4}
_EVENING = {MATH: 0.1, CODE: 0.1, CHAT: 0.7, TOOL_USE: 0.1}


class Hour(NamedTuple):
    load: int  # users an engine, each with one request at a time
    mix: dict[str, float]


HOURS = (
    *(Hour(load, _NIGHT) for load in (2, 1, 1, 1, 2, 4)),
    *(Hour(load, _MORNING) for load in (8, 16, 32, 64, 128, 192)),
    *(Hour(load, _AFTERNOON) for load in (128, 192, 256, 256, 128, 64)),
    *(Hour(load, _EVENING) for load in (48, 64, 32, 16, 8, 4)),
)


@dataclass(frozen=True, slots=True)
class LabelledPrompt:
    truth: Label  # decides acceptance
    guess: Label  # what the router is told
    tokens: int


@dataclass(frozen=True, slots=True)
class Conversations:
    """Agent-like sessions: each turn resends the history, the last answer and new material."""

    turns: int = 12
    system_tokens: int = 1000  # one system prompt, shared by all
    turn_tokens: int = 1000  # added by the user or a tool
    pause: float = 0.0  # mean seconds between an answer and the next turn


@dataclass(slots=True)
class Session:
    """One user's conversation so far."""

    id: int = 0
    turns_left: int = 0
    prompt: LabelledPrompt | None = None
    rng: Random | None = None  # its own, so that it goes the same way under every policy
    tokens: int = 0
    prefixes: list[tuple[int, int]] = field(default_factory=list)


class Traffic:
    """A seeded stream of jobs. Assign to `mix` or `median_output` to change it during a run."""

    def __init__(
        self,
        prompts: Iterable[LabelledPrompt] = (),
        mix: Mapping[str, float] | None = None,
        median_output: float = MEDIAN_OUTPUT,
        output_spread: float = OUTPUT_SPREAD,
        conversations: Conversations | None = None,
        seed: int = 0,
    ) -> None:
        self._prompts: dict[str, list[LabelledPrompt]] = {}
        for prompt in list(prompts) or typical_prompts():
            self._prompts.setdefault(prompt.truth.workload, []).append(prompt)
        self.mix = mix or dict.fromkeys(self._prompts, 1.0)
        self.median_output, self.output_spread = median_output, output_spread
        self.conversations = conversations
        self._rng = Random(f"traffic {seed}")  # unrelated to any other use of the seed
        self._ids = count(1)
        self._turn_ends: set[int] = set()  # of replayed prompts: the hash of the last whole block

    @property
    def mean_output(self) -> float:
        return self.median_output * exp(self.output_spread**2 / 2)

    @mean_output.setter
    def mean_output(self, tokens: float) -> None:
        self.median_output *= tokens / self.mean_output

    @property
    def mix(self) -> Mapping[str, float]:
        """Each true workload's share of requests."""
        return self._mix

    @mix.setter
    def mix(self, mix: Mapping[str, float]) -> None:
        if unknown := [name for name in mix if name not in self._prompts]:
            raise ValueError(f"there are no prompts of workload {unknown[0]!r}")
        total = sum(mix.values())
        self._mix = {name: share / total for name, share in mix.items()}
        self._groups = [self._prompts[name] for name in mix]
        self._limits = list(accumulate(mix.values()))

    def next(self, model: str, session: Session) -> tuple[Request, Job]:
        """The user's next request, as the gateway sees it and as it truly is."""
        number = next(self._ids)
        prefixes: Prefixes = ()
        if self.conversations:
            prompt = self._take_turn(self.conversations, session, number)
            tokens, prefixes = session.tokens, tuple(session.prefixes)
        else:
            prompt, session.id = self._draw_prompt(), number
            tokens = prompt.tokens
        rng = session.rng or self._rng
        output = rng.lognormvariate(log(self.median_output), self.output_spread)
        output = min(max(round(output), 1), _LONGEST_OUTPUT)
        session.tokens += output
        guess = prompt.guess
        seen = prefixes if len(prefixes) <= 6 else prefixes[:2] + prefixes[-4:]  # as measured
        request = Request(str(number), model, guess.workload, guess.traits, tokens, prefixes=seen)
        return request, Job(prompt.truth, tokens, output, prefixes, rng.getrandbits(30))

    def replay(self, model: str, arrival: Arrival, session: Session) -> tuple[Request, Job]:
        """As `next`, for a recorded request. Where it names no workload, one is drawn."""
        number, tokens, prefixes = next(self._ids), arrival.prompt_tokens, arrival.prefixes
        if arrival.workload:
            truth = guess = Label(arrival.workload)
        else:
            prompt = self._draw_prompt()
            truth, guess = prompt.truth, prompt.guess
        # The gateway hashes a prompt's first messages, and the ends of its last few turns.
        whole = prefixes[: tokens // BLOCK]
        self._turn_ends.update(digest for digest, _ in whole[-1:])
        seen = (*whole[:2], *[each for each in whole[2:] if each[0] in self._turn_ends][-4:])
        session.id = whole[1][0] if len(whole) > 1 else number
        request = Request(str(number), model, guess.workload, guess.traits, tokens, prefixes=seen)
        seed, output = self._rng.getrandbits(30), arrival.output_tokens
        return request, Job(truth, tokens, output, prefixes, seed, arrival.cached_tokens)

    def _draw_prompt(self) -> LabelledPrompt:
        draw = self._rng.random
        group = self._groups[bisect(self._limits, draw() * self._limits[-1])]
        return group[int(draw() * len(group))]

    def _take_turn(self, shape: Conversations, session: Session, number: int) -> LabelledPrompt:
        if not session.turns_left or session.prompt is None:
            # A user's first conversation is cut short at random, so that users are not in step.
            turns = shape.turns if session.prompt else 1 + number % shape.turns
            session.id, session.turns_left, session.prompt = number, turns, self._draw_prompt()
            session.rng = Random(self._rng.getrandbits(30))
            session.prefixes = [(0, shape.system_tokens)]
            session.tokens = shape.system_tokens + session.prompt.tokens
        session.turns_left -= 1
        session.tokens += shape.turn_tokens
        session.prefixes.append((number, session.tokens))
        return session.prompt


def typical_prompts() -> list[LabelledPrompt]:
    """Stand-ins for real prompts: a few sizes of each workload, always classified correctly."""
    return [
        LabelledPrompt(Label(workload), Label(workload), int(tokens * scale))
        for workload, tokens in _TYPICAL_PROMPT_TOKENS.items()
        for scale in (0.3, 0.6, 0.8, 1.1, 2.2)
    ]
