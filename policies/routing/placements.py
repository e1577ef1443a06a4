"""A request on an engine, and what there is to learn from it once it is answered."""

from math import inf

from policies.estimation.engines import Engine
from policies.estimation.observations import Observation
from policies.requests import MAX_DRAFT_LENGTH, MAX_SECONDS, Outcome, Prefixes, Source
from policies.routing.prices import Enquiry, Price
from policies.routing.rooms import Stay

_MOST_CROWDING = 4.0  # chosen; keeps a wrong, tiny decode time from passing for a flood of prefills
_LEAST_CACHED = 64  # tokens, four of vLLM's blocks; fewer are lost in rounding


class Placement:
    """A request on its engine, from `Router.route` to `Router.finish`."""

    stay: Stay | None = None  # if an SLO is set

    def __init__(self, enquiry: Enquiry, engine: Engine, cached: float, now: float) -> None:
        request = self.request = enquiry.request
        self.engine = engine
        load = self.load = engine.load
        self.output = enquiry.output  # tokens expected
        self.cached = cached  # tokens expected
        self.ahead = load.total
        self.backlog = max(load.prefilling_until - now, 0.0)  # seconds of others' prefills first
        self.started = now
        self.gap = inf  # seconds since the engine's request before
        self.crowded_at = inf  # when its next one came
        self.finished = False
        self.prices: list[Price] = []
        self.reason = ""
        self.acceptance: float | None = None  # the share of drafts whose first token will pass
        self.max_length = enquiry.max_length
        load.capped += self.max_length is not None
        load.enter(request, request.prompt_tokens * request.prompts - cached, now)
        self.sums = (
            load.batch_seconds,
            load.own_seconds,
            load.prompt_seconds,
            load.age_seconds,
            load.prefilled,
        )

    def release(self, now: float) -> None:
        self.finished = True
        self.load.capped -= self.max_length is not None
        self.load.leave(self.request, self.started, now)

    def observe(self, outcome: Outcome, plain: bool, now: float) -> Observation | None:
        """Sum up a released placement. Figures that cannot be true are left out."""
        request = self.request
        tokens = max(outcome.output_tokens, 0) / max(request.sequences, 1)
        if request.max_tokens and tokens > request.max_tokens + MAX_DRAFT_LENGTH:
            return None
        steps = max(round(tokens) - 1, 0) if plain else self._counted_steps(outcome)
        batch, prompts, age, prefill_rate = self._averages(now)
        expected = request.prompt_tokens - self.cached
        uncached, hit_rate = self._cache_use(outcome, expected)
        queue_time = _seconds(outcome.queue_time)
        seconds = _seconds(outcome.decode_time) if tokens > 1 else None
        with_prefill, counts = not seconds, outcome.acceptance
        if seconds and self.ahead < self.load.limit:
            # Later prompts are prefilled after its own, so they all stalled its decoding.
            prefill_rate *= min(max((now - self.started) / seconds, 1.0), _MOST_CROWDING)
        if not seconds:
            # Time in a queue that was not reported would pass for slow steps.
            queued = queue_time is None and self.ahead >= self.load.limit
            total = 0.0 if queued else _seconds(outcome.elapsed) or 0.0
            waited = min(self.backlog, total / 2) if queue_time is None else queue_time
            seconds = max(total - waited, 0.0)
        return Observation(
            self.engine.name,
            self.engine.identity,
            request.model,
            request.workload,
            int(request.traits),
            outcome.source if plain or steps is not None else Source.TIMINGS,
            request.prompt_tokens,
            tokens,
            steps,
            counts if steps and counts and counts.is_plausible else None,
            seconds,
            with_prefill,
            batch,
            prompts,
            age,
            prefill_rate,
            uncached,
            self._lone_prefill_time(outcome),
            queue_time,
            hit_rate,
            request.prefixes if len(request.prefixes) < 4 else _ends(request.prefixes),
        )

    def _counted_steps(self, outcome: Outcome) -> int | None:
        steps, decoded = outcome.steps, outcome.output_tokens - 1
        if not steps or self.request.sequences > 1:
            return None
        setting = self.engine.setting
        most = setting.length + 1 if setting and setting.length else MAX_DRAFT_LENGTH
        return steps if decoded / most <= steps <= decoded else None

    def _averages(self, now: float) -> tuple[float, float, float, float]:
        """While it was in: the batch, its prompts, their age, and prefill a second."""
        load, seconds = self.load, now - self.started
        batch_seconds, own_seconds, prompt_seconds, age_seconds, prefilled = self.sums
        own = load.own_seconds - own_seconds
        if seconds <= 0 or own <= 0:
            batch = self.ahead + 1.0
            return batch, self.request.prompt_tokens * batch, 0.0, 0.0
        batch = load.batch_seconds - batch_seconds
        # Other replicas are taken to send prompts like this one's.
        return (
            batch / seconds,
            (load.prompt_seconds - prompt_seconds) / seconds,
            max(load.age_seconds - age_seconds, 0.0) / batch,
            (load.prefilled - prefilled) * batch / own / seconds,
        )

    def _cache_use(self, outcome: Outcome, expected: float) -> tuple[float, float | None]:
        if outcome.cached_tokens is None or not outcome.prompt_tokens:
            return expected, None
        share = min(max(outcome.cached_tokens / outcome.prompt_tokens, 0.0), 1.0)
        cached = share * self.request.prompt_tokens
        hit_rate = None
        if self.cached > _LEAST_CACHED * self.load.hit_rate:
            hit_rate = min(cached * self.load.hit_rate / self.cached, 1.0)
        return self.request.prompt_tokens - cached, hit_rate

    def _lone_prefill_time(self, outcome: Outcome) -> float | None:
        seconds = _seconds(outcome.prefill_time)
        if not seconds or self.ahead >= self.load.limit or self.request.sequences > 1:
            return None
        return seconds if min(self.gap, self.crowded_at - self.started) > seconds else None


def _seconds(value: float | None) -> float | None:
    return value if value is not None and 0 <= value < MAX_SECONDS else None


def _ends(prefixes: Prefixes) -> Prefixes:
    """The starts that others may share, and the one that the next turn will."""
    return (*prefixes[:2], prefixes[-1])
