"""A simulated engine with the plugin: the real rule picks the draft length of every step.

The rule is told only what vLLM's scheduler sees: noisy step times, and the tokens that were
accepted. As under async scheduling, it chooses a step before it hears how the last one went.
"""

from collections import Counter
from dataclasses import replace
from random import Random

from engines.simulator.draws import STEPS, Draws
from engines.simulator.engine import SimulatedEngine
from engines.simulator.profiles import Profile
from engines.simulator.sequences import EngineStats, Sequence
from policies.lengths.control import LIVE, PINNED, LengthControl
from policies.lengths.rule import FOLLOWED, StepResult, draft_lengths


class LiveEngine(SimulatedEngine):
    """Its runs are all one step long, since any step may have another length."""

    def __init__(self, profile: Profile, seed: int = 0) -> None:
        super().__init__(profile)
        scheduled = {profile.length, *(min(k, profile.length) for _, _, k in profile.schedule)}
        lengths = sorted(scheduled) if profile.schedule else draft_lengths(profile.length)
        self.control = LengthControl(lengths)  # a schedule leaves graphs for its own lengths only
        self._rng = Random(f"steps {seed}")
        self._drafting = profile.length  # in the last step; `length` is what a step verifies
        self._caps: dict[Sequence, int] = {}
        self._decoding: dict[Sequence, Draws] = {}
        self._made: list[int] = []  # in the order of `_decoding`
        self._unheard: StepResult | None = None

    def begin(self, now: float, most: int = 1) -> float:
        mean_context = self.context / max(len(self.running), 1)
        verified = self._choose(mean_context)
        prefill, seconds, context = self._schedule(now)
        if verified != self.length or self.health != self._planned_health:
            self._replan(verified)
        self._made = [draws.made[each.position % STEPS] for each, draws in self._decoding.items()]
        counts = Counter(self._made)
        batch, curve = len(self._made), self.profile.curve
        seconds += curve.passes(batch, verified, verified * (batch - counts[0]), prefill)
        seconds += curve.attention(batch, verified, context)
        if self._drafting != verified:
            seconds += curve.redrafting(batch, verified, self._drafting, context)
        noise = self.profile.assumptions.timing_noise
        seconds *= self.slowdown * self._rng.lognormvariate(-noise * noise / 2, noise)

        outcomes = {(verified, made - 1) if made else (0, 0): n for made, n in counts.items()}
        self._unheard = StepResult(seconds, self._drafting, outcomes, mean_context, prefill)
        self._run_start, self._run_step, self._run_steps = now, seconds, 1
        return now + seconds

    def counters(self, now: float | None = None) -> EngineStats:
        mode = LIVE if self.control.pinned is None else PINNED
        return replace(super().counters(now), length_mode=mode, mean_length=self.control.mean)

    def _choose(self, mean_context: float) -> int:
        """Choose what this step drafts, and return what it verifies."""
        allowed = self.control.rule.lengths
        if self._caps:  # trimming one request would cost the full graph, so a cap holds for all
            cap = min(self._caps.values())
            allowed = tuple(length for length in allowed if length <= cap) or allowed[:1]
        verified = min(self._drafting, allowed[-1])
        self._drafting = self.control.choose(len(self.running), mean_context, allowed)
        if self._unheard:
            self.control.observe(self._unheard)
        return verified

    def _admit(self, now: float) -> Sequence | None:
        if sequence := super()._admit(now):
            acceptance, cap = sequence.hints
            self.control.rule.join(sequence, acceptance)
            if cap is not None:
                self._caps[sequence] = cap
        return sequence

    def _plan(self, sequence: Sequence) -> None:
        draws = sequence.draws = self._decoding[sequence] = self._draws_for(sequence.job)
        sequence.rate = draws.tokens_per_step
        self._growth += sequence.rate
        self.drafted += draws.drafted_per_step

    def _decode(self) -> list[Sequence]:
        done, tokens, tally = [], 0, 0
        for (sequence, draws), made in zip(self._decoding.items(), self._made, strict=True):
            tally += (own := draws.tallies[made])
            sequence.tally += own
            sequence.position += 1
            sequence.steps += 1
            made = made or 1
            if (left := sequence.job.output_tokens - sequence.generated) <= made:
                made = left
                done.append(sequence)
            sequence.generated += made
            tokens += made
        if self.control.rule.follows_requests:
            drawn = list(zip(self._decoding, self._made, strict=True))
            for sequence, made in self._rng.sample(drawn, min(FOLLOWED, len(drawn))):
                if made:
                    self.control.rule.observe_request(sequence, made > 1)
        self._count_steps(1, len(self._made), self._run_step)
        self._run_start += self._run_step
        self._tally += tally
        self._generated += tokens
        self.context += tokens
        self.cache.shrink(self.profile.kv_capacity - self.kv_used)
        return done

    def _release(self, sequence: Sequence) -> None:
        super()._release(sequence)
        self.control.rule.leave(sequence)
        self._decoding.pop(sequence, None)
        self._caps.pop(sequence, None)


def start_engine(profile: Profile, seed: int = 0) -> SimulatedEngine:
    return LiveEngine(profile, seed) if profile.setting.live else SimulatedEngine(profile)
