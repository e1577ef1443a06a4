"""What is running on one engine, and how much more it can take."""

from math import inf

from policies.estimation.observations import Observation
from policies.requests import MAX_SEQUENCES, MAX_TOKENS, Request, Scrape

_REFRESH = 0.1  # seconds for which the count of other replicas' requests may be stale
_GAIN = 0.05  # of running means, which thus follow the last 20 requests
_LEAST_HIT_RATE = 0.02  # at 0, no hit would be expected again, and so none would be noticed
_OLDEST = 100  # mean lifetimes; a greater mean age comes of a wrong timing
_KV_FULL = 0.9  # above this, a queue is put down to the KV cache and not to the batch limit
_KV_MEASURABLE = 0.3  # below this usage, rounding to blocks hides the capacity
_CONFIRMATIONS = 3  # of a queue, before a limit is believed: a burst of prefills queues briefly too
_BRIEF_PREFILL = 0.25  # seconds, a quarter of the time between scrapes; longer ones make a queue
_RETEST = 15  # scrapes without a queue, from which each raises a learned limit a little


class Load:
    """Running sums over one engine's requests. Their differences give any request's averages."""

    def __init__(self, batch_limit: int | None = None) -> None:
        self.batch_limit = batch_limit  # sequences, as declared; learned if None
        self.sequences = 0  # from this process
        self.prompts = 0  # their tokens
        self.progress = 0.0  # tokens that a running sequence has generated, on average
        self.elsewhere = 0  # sequences from other workers and replicas, kept by the gateway
        self.unseen = 0  # sequences from clients that bypass the gateway
        self.capped = 0  # requests from this process whose draft length a rule caps
        self.unserved = 0  # requests that it lately turned away; halves with each scrape or answer
        self.limit: float = batch_limit or inf  # sequences
        self.kv_tokens: float = inf  # context that fills the KV cache

        self.cache = -1  # names this run's prefix cache
        self.cache_size: float = inf
        self.written = 0.0  # tokens ever put into it
        self.hit_rate = 1.0  # cached tokens reported, over those expected

        self.batch_seconds = 0.0
        self.own_seconds = 0.0
        self.prompt_seconds = 0.0
        self.age_seconds = 0.0
        self.prefilled = 0.0  # tokens
        self.prefilling_until = 0.0  # when it should have prefilled all that it was sent

        self._summed_at = 0.0
        self._ages = 0.0  # seconds, summed over this process's sequences
        self._recent_tokens = self._recent_seconds = 0.0  # fading sums over requests
        self._burst = 0
        self._burst_view = (-inf, 0)
        self._surplus = [0] * _CONFIRMATIONS
        self._queues: list[float] = []
        self._calm = 0

    @property
    def total(self) -> int:
        """Sequences running or waiting, whoever sent them."""
        return self.sequences + self.elsewhere + self.unseen

    @property
    def shunned(self) -> int:
        """Sequences to add to `total`, so that an engine that refuses at once does not look idle.

        It doubles with each refusal, so a few outweigh any load that the other engines have.
        """
        return self.unserved and (1 << min(self.unserved, 20)) - 1

    @property
    def context(self) -> float:
        """Tokens that this process's sequences hold."""
        return self.prompts + self.progress * self.sequences

    @property
    def is_full(self) -> bool:
        return self.total > self.limit or self.context > _KV_FULL * self.kv_tokens

    def anticipated(self, peers: float, now: float) -> float:
        """`total`, supposing that `peers` other replicas have lately chosen as this one has."""
        since, elsewhere = self._burst_view
        if now - since < _REFRESH and elsewhere == self.elsewhere:
            return self.total + peers * self._burst
        return self.total

    def slots(self, total: float, context: float) -> float:
        """How many of `total` sequences, holding `context` tokens, can run at once."""
        if context > self.kv_tokens:
            return min(self.limit, max(total * self.kv_tokens / context, 1.0))
        return self.limit

    def advance(self, now: float) -> None:
        seconds, own = now - self._summed_at, self.sequences
        self._summed_at = now
        if not own or seconds <= 0:
            return
        running: float = own + self.elsewhere + self.unseen
        total, prompt = running, self.prompts / own
        if total > self.limit or total * (prompt + self.progress) > self.kv_tokens:
            running = min(total, self.slots(total, total * (prompt + self.progress)))
        batch_seconds = running * seconds
        self.batch_seconds += batch_seconds
        self.own_seconds += batch_seconds * own / total
        self.prompt_seconds += batch_seconds * prompt
        self.age_seconds += batch_seconds * (self._ages / own + seconds / 2)
        self._ages += own * seconds

    def enter(self, request: Request, prefill: float, now: float) -> None:
        self.advance(now)
        sequences = request.sequences
        self.sequences += sequences
        self.prompts += request.prompt_tokens * sequences
        self.prefilled += prefill
        since, elsewhere = self._burst_view
        if now - since >= _REFRESH or elsewhere != self.elsewhere:
            self._burst, self._burst_view = 0, (now, self.elsewhere)
        self._burst += sequences

    def leave(self, request: Request, started: float, now: float) -> None:
        self.advance(now)
        sequences = request.sequences
        self.sequences -= sequences
        self.prompts -= request.prompt_tokens * sequences
        self._ages -= (now - started) * sequences
        if not self.sequences:
            self._ages, self.prefilling_until = 0.0, now

    def learn(self, seen: Observation) -> float:
        """Returns the tokens that the engine's sequences held during a request's mean step."""
        self.written += seen.uncached + seen.output_tokens
        if seen.hit_rate is not None:
            self.hit_rate += _GAIN * (max(seen.hit_rate, _LEAST_HIT_RATE) - self.hit_rate)
        if not (seconds := seen.seconds + (seen.queue_time or 0)):
            return seen.prompts + self.progress * seen.batch
        self._recent_tokens += _GAIN * (seen.output_tokens - self._recent_tokens)
        self._recent_seconds += _GAIN * (seconds - self._recent_seconds)
        progress = min(seen.age / self._recent_seconds, _OLDEST) * self._recent_tokens
        self.progress += _GAIN * (progress - self.progress)
        return seen.prompts + progress * seen.batch

    def read(self, scrape: Scrape, now: float) -> None:
        self.advance(now)
        self.unserved //= 2
        running, waiting, usage = scrape.running, scrape.waiting or 0, scrape.kv_usage
        if running is None or not (0 <= running <= running + waiting <= MAX_SEQUENCES):
            running = waiting = 0  # as from an idle engine, it teaches nothing
        if usage is None or not 0 <= usage <= 1:
            usage = 0.0
        # Gauges lag and can freeze, so only a lasting surplus on a working engine counts.
        surplus = running + waiting - self.sequences - self.elsewhere
        self._surplus = [*self._surplus[1:], max(surplus, 0) if scrape.generated else 0]
        self.unseen = min(self._surplus)
        self._read_kv(running, usage, scrape.kv_capacity)
        self._read_limit(running, bool(waiting) and usage < _KV_FULL, now)

    def _read_limit(self, running: int, queueing: bool, now: float) -> None:
        """A queue behind the same number of sequences, scrape after scrape, shows the limit."""
        if self.batch_limit:
            return
        if queueing and running and self.prefilling_until < now + _BRIEF_PREFILL:
            self._calm = 0
            self._queues = queues = [*self._queues[1 - _CONFIRMATIONS :], running]
            if len(queues) == _CONFIRMATIONS and max(queues) <= min(queues) * 1.02:
                self.limit = min(queues)
        else:
            self._queues, self._calm = [], self._calm + 1
            if self._calm >= _RETEST:
                self.limit = self.limit * 1.05 + 1
        self.limit = max(self.limit, running)

    def _read_kv(self, running: int, usage: float, capacity: int | None) -> None:
        if capacity and 0 < capacity <= MAX_TOKENS:
            self.cache_size = capacity
        full = self.cache_size
        if usage > _KV_MEASURABLE and self.sequences and running:
            # Measured in the gateway's own estimate of tokens, so shared prefixes cancel out.
            full = max(self.context / self.sequences * running / usage, 1.0)
        self.kv_tokens = 0.7 * self.kv_tokens + 0.3 * full if self.kv_tokens < inf else full
