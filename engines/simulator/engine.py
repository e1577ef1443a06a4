"""One simulated engine: continuous batching, chunked prefill, a KV cache and speculative steps.

It has no clock. In real time, call `step`, wait for its duration, and hand out its tokens. In
virtual time, `begin` a run of steps in which nothing starts or ends, and `complete` it; a step is a
run of one.
"""

from collections import deque
from heapq import heapify, heappop, heappush
from itertools import count
from math import ceil, sqrt
from typing import Any

from engines.simulator.cache import PrefixCache
from engines.simulator.draws import STEPS, Draws, draw_steps, to_acceptance
from engines.simulator.profiles import Profile
from engines.simulator.sequences import EngineStats, Hints, Job, Sequence, StepOutput
from policies.accounting.work import Totals
from policies.requests import Label


class SimulatedEngine:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.slowdown = 1.0  # set it to make every step that many times as long
        self.health = 1.0  # set it to scale acceptance at every position: 0.1 is a collapse
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # oldest first
        self.cache = PrefixCache()
        self.context = 0.0  # tokens that the running sequences hold
        self.queued_tokens = 0  # in the prompts of those that wait
        self.length = profile.length_at(1)  # the draft length of the latest step
        self.drafted = 0.0  # draft tokens in a step

        self._planned_health = self.health
        self._drawn: dict[tuple[Label, int], Draws] = {}
        self._growth = 0.0  # tokens made in a step
        self._steps = 0
        self._endings: list[tuple[int, int, Sequence]] = []  # a heap, by last step
        self._serials = count()
        self._prefilling: list[Sequence] = []  # all but the last end their prefill in this step
        self._run_start = self._run_step = self._run_rise = 0.0
        self._run_steps = 0

        self._tally = 0
        self._prompt_tokens = self._cached_tokens = self._generated = 0
        self._finished = self._preemptions = 0
        self._first_tokens = self._counted_steps = self._sequence_steps = 0
        self._answered_tokens = self._answered_cached = 0  # vLLM counts a prompt at its first token
        self._first_token_seconds = self._decode_seconds = 0.0

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def kv_used(self) -> float:
        return self.context - self.cache.shared

    @property
    def prefilled_per_token(self) -> float:
        """The prompt tokens that it has prefilled so far, for each token that it has made."""
        return (self._prompt_tokens - self._cached_tokens) / max(self._generated, 1)

    def submit(
        self, job: Job, now: float, owner: Any = None, hints: Hints = (None, None)
    ) -> Sequence:
        sequence = Sequence(job, now, self.profile.length, owner, hints)
        self.queued_tokens += job.prompt_tokens
        self.waiting.append(sequence)
        return sequence

    def abort(self, sequence: Sequence) -> None:
        """Drop a sequence between steps. One that has already ended is left alone."""
        if sequence in self.running:
            self._stop(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
            self.queued_tokens -= sequence.job.prompt_tokens

    def step(self, now: float) -> StepOutput:
        """Take one step that starts at `now`."""
        if not self.busy:
            return StepOutput(0.0, [])
        end = self.begin(now, most=1)
        before = [(sequence, sequence.generated) for sequence in self.running]
        self.complete()
        self._settle_all()
        return StepOutput(end - now, [(seq, seq.generated - made) for seq, made in before])

    def begin(self, now: float, most: int = 1 << 30) -> float:
        """Start a run on a busy engine, and return when it will end."""
        profile = self.profile
        prefill, seconds, context = self._schedule(now)
        length = profile.length_at(len(self.running))
        if length != self.length or self.health != self._planned_health:
            self._replan(length)
        curve, batch = profile.curve, len(self._endings)
        attention = curve.attention(batch, length, context)
        seconds += attention + curve.passes(batch, length, round(self.drafted), prefill)
        self._run_start, self._run_step, self._run_rise = now, self.slowdown * seconds, 0.0
        self._run_steps = 1
        if self._prefilling:
            return now + self._run_step
        steps = min(self._endings[0][0] - self._steps, most)
        if batch > 1 and (room := profile.kv_capacity - self.kv_used) < steps * self._growth:
            steps = max(int(room / self._growth), 1)
        if later := steps - 1:
            last = curve.attention(batch, length, context + later * self._growth)
            self._run_steps, self._run_rise = steps, self.slowdown * (last - attention) / later
        return self._time_after(steps)

    def interrupt(self, now: float) -> float:
        """End the run with the step that is under way at `now`, and return when that is."""
        self._run_steps = min(self._run_steps, max(ceil(self._steps_by(now)), 1))
        return max(self._time_after(self._run_steps), now)

    def complete(self) -> list[Sequence]:
        """End the run, and return the sequences that finished."""
        done = self._decode()
        now = self._run_start
        prefilled, self._prefilling = self._prefilling, []
        for sequence in prefilled:
            if sequence.unfilled:
                self._prefilling.append(sequence)
                continue
            self._emit_first_token(sequence, now)
            if sequence.generated < sequence.job.output_tokens:
                self._plan(sequence)
            else:
                done.append(sequence)
        for sequence in done:
            self._release(sequence)
            sequence.finished = now
        self._finished += len(done)
        return done

    def counters(self, now: float | None = None) -> EngineStats:
        """Give `now` during a run, to count the steps that it has taken so far."""
        if now is not None and self._run_steps > 1:
            self._take_steps(min(int(self._steps_by(now)), self._run_steps - 1))
        self._settle_all()
        capacity = self.profile.kv_capacity
        return EngineStats(
            len(self.running),
            len(self.waiting),
            min(max(self.kv_used / capacity, 0.0), 1.0),
            capacity,
            self._prompt_tokens,
            self._cached_tokens,
            self._generated,
            self._finished,
            self._preemptions,
            to_acceptance(self._tally, self.profile.length) if self.profile.length else None,
        )

    def totals(self, now: float | None = None) -> Totals:
        """As `counters`, with the sums of vLLM's histograms."""
        counters = self.counters(now)
        return Totals(
            running=counters.running,
            waiting=counters.waiting,
            held=counters.kv_usage * counters.kv_capacity,
            generated=counters.generated,
            prompt_tokens=self._answered_tokens,
            cached_tokens=self._answered_cached,
            requests=self._first_tokens,
            first_token_seconds=self._first_token_seconds,
            steps=self._counted_steps,
            sequence_steps=self._sequence_steps,
            decode_seconds=self._decode_seconds,
            acceptance=counters.acceptance,
        )

    def _count_steps(self, steps: int, batch: int, seconds: float) -> None:
        self._counted_steps += steps
        self._sequence_steps += steps * batch
        self._decode_seconds += seconds * batch

    def _time_after(self, steps: int) -> float:
        return self._run_start + steps * (self._run_step + self._run_rise * (steps - 1) / 2)

    def _steps_by(self, now: float) -> float:
        seconds, first = max(now - self._run_start, 0.0), self._run_step - self._run_rise / 2
        return 2 * seconds / (first + sqrt(first * first + 2 * self._run_rise * seconds))

    def _decode(self) -> list[Sequence]:
        """Take the run's steps, and return the sequences that made their last token."""
        self._take_steps(self._run_steps)
        done = []
        while self._endings and self._endings[0][0] <= self._steps:
            done.append(heappop(self._endings)[2])
        return done

    def _take_steps(self, steps: int) -> None:
        end = self._time_after(steps)
        self._count_steps(steps, len(self._endings), end - self._run_start)
        self._run_start = end
        self._run_step += self._run_rise * steps
        self._run_steps -= steps
        self._steps += steps
        self.context += self._growth * steps
        if self.cache.idle_tokens:
            self.cache.shrink(self.profile.kv_capacity - self.kv_used)

    def _schedule(self, now: float) -> tuple[int, float, float]:
        """Fill what decoding leaves of the next step with prompts.

        Returns their tokens, the time of their attention, and the context of those that decode.
        """
        profile = self.profile
        admitting = self.kv_used + self._growth <= profile.kv_capacity or not self._preempt()
        if not self._prefilling and not self.waiting:
            return 0, 0.0, self.context
        decoded = len(self.running) - len(self._prefilling) + round(self.drafted)
        budget = max(profile.assumptions.step_tokens - decoded, 1)
        left, seconds, held = budget, 0.0, 0
        sequence = self._prefilling[0] if self._prefilling else None
        while sequence or (left and admitting and self.waiting and (sequence := self._admit(now))):
            tokens, chunk = (
                sequence.job.prompt_tokens + sequence.generated,
                min(sequence.unfilled, left),
            )
            seconds += profile.curve.prefill_attention(tokens - sequence.unfilled, chunk)
            sequence.unfilled -= chunk
            left, held, sequence = left - chunk, held + tokens, None
        return budget - left, seconds, self.context - held

    def _admit(self, now: float) -> Sequence | None:
        """Move the first sequence of the queue into the batch, if there is room for all of it."""
        profile = self.profile
        if len(self.running) >= profile.batch_limit:
            return None
        sequence = self.waiting[0]
        prefixes = sequence.job.prefixes
        tokens = sequence.job.prompt_tokens + sequence.generated
        memory = tokens - self.cache.in_use(prefixes) if prefixes else tokens
        if self.running and self.kv_used + self._growth + memory > profile.kv_capacity:
            return None
        cached = sequence.job.cached_tokens
        if prefixes:
            cached = self.cache.find(prefixes)
            self.cache.hold(prefixes)
        if cached >= tokens:  # the last token is always computed, for its logits
            cached = max(tokens - 1, 0)
        self.running[self.waiting.popleft()] = None
        self.queued_tokens -= sequence.job.prompt_tokens
        self._prefilling.append(sequence)
        self.context += tokens
        sequence.unfilled = tokens - cached
        if sequence.scheduled is None:
            sequence.scheduled, sequence.cached_tokens = now, cached
            self._prompt_tokens += tokens
            self._cached_tokens += cached
        return sequence

    def _preempt(self) -> bool:
        """Send the newest sequences back to the queue until the next step fits, as vLLM does."""
        before = self._preemptions
        while len(self.running) > 1 and self.kv_used + self._growth > self.profile.kv_capacity:
            sequence = next(reversed(self.running))
            self._stop(sequence)
            self.waiting.appendleft(sequence)
            self.queued_tokens += sequence.job.prompt_tokens
            self._preemptions += 1
        return self._preemptions > before

    def _emit_first_token(self, sequence: Sequence, now: float) -> None:
        if sequence.first_token is None:
            sequence.first_token = now
            self._first_tokens += 1
            self._answered_tokens += sequence.job.prompt_tokens
            self._answered_cached += sequence.cached_tokens
            self._first_token_seconds += now - sequence.arrived
            sequence.position = sequence.job.seed // 3 % STEPS
        else:
            sequence.steps += 1
        sequence.generated += 1
        self._generated += 1
        self.context += 1

    def _draws_for(self, job: Job) -> Draws:
        found = self._drawn.get((job.label, job.seed % 3))
        if found is None:
            profile = self.profile
            ease = job.ease(profile.assumptions)
            found = draw_steps(profile.drafting(job.label, self.length), ease, self._planned_health)
            self._drawn[job.label, job.seed % 3] = found
        return found

    def _plan(self, sequence: Sequence) -> None:
        found, left = self._draws_for(sequence.job), sequence.job.output_tokens - sequence.generated
        steps = found.steps_for(sequence.position, left)
        sequence.draws, sequence.since, sequence.rate = found, self._steps, left / steps
        self._growth += sequence.rate
        self.drafted += found.drafted_per_step
        heappush(self._endings, (self._steps + steps, next(self._serials), sequence))

    def _replan(self, length: int) -> None:
        decoding = [sequence for sequence in self.running if sequence.draws]
        self._settle_all()
        self.length, self._planned_health = length, self.health
        self._drawn, self._endings, self._growth, self.drafted = {}, [], 0.0, 0.0
        for sequence in decoding:
            self._plan(sequence)

    def _settle(self, sequence: Sequence) -> None:
        """Bring a sequence's tokens and tally up to the engine's step."""
        steps = self._steps - sequence.since
        if sequence.draws is None or not steps:
            return
        start, end = sequence.position, sequence.position + steps
        made = sequence.draws.tokens_at(end) - sequence.draws.tokens_at(start)
        made = min(made, sequence.job.output_tokens - sequence.generated)
        if self.length:
            tally = sequence.draws.tally(start, end)
            sequence.tally += tally
            self._tally += tally
        sequence.generated += made
        sequence.steps += steps
        sequence.position, sequence.since = end, self._steps
        self._generated += made
        self.context += made - sequence.rate * steps

    def _settle_all(self) -> None:
        for sequence in self.running:
            self._settle(sequence)

    def _stop(self, sequence: Sequence) -> None:
        self._endings = [ending for ending in self._endings if ending[2] is not sequence]
        heapify(self._endings)
        self._prefilling = [each for each in self._prefilling if each is not sequence]
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._settle(sequence)
        del self.running[sequence]
        tokens = sequence.job.prompt_tokens + sequence.generated
        if sequence.job.prefixes:
            self.cache.release(sequence.job.prefixes, tokens - sequence.unfilled)
        self.context -= tokens
        if sequence.draws:
            self._growth -= sequence.rate
            self.drafted -= sequence.draws.drafted_per_step
            sequence.draws = None
        if not self.running:
            self.context = self._growth = self.drafted = 0.0
