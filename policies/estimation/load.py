"""What is running on one engine, and how much more it can take."""

from math import inf, sqrt

from policies.estimation.observations import Observation
from policies.requests import MAX_SEQUENCES, MAX_TOKENS, Request, Scrape

_REFRESH = 0.1  # seconds between the replicas' exchanges of their counts, in gateway/cluster
_GAIN = 0.05  # of running means; chosen so that they follow the last 20 requests
_KV_GAIN = 0.3  # likewise, the last three scrapes
_LEAST_HIT_RATE = 0.02  # at 0, no hit would be expected again, and so none would be noticed
_OLDEST = 100  # mean lifetimes; a greater mean age comes of a wrong timing
_KV_FULL = 0.9  # chosen; above it a queue is put down to the KV cache, and not to the batch limit
_KV_MEASURABLE = 0.3  # below this usage, rounding to blocks hides the capacity
_CONFIRMATIONS = 3  # scrapes before a surplus is believed; chosen, as gauges lag a scrape
_BRIEF_PREFILL = 0.25  # seconds, a quarter of the time between scrapes; longer ones make a queue
_UNWITNESSED = 15  # scrapes for which a limit lasts that only the engine's gauges showed; chosen
_MOST_PATIENCE = 255  # scrapes between retests, which then hold up well under 1 request in 100
_LARGEST_LASTS = 1000  # scrapes; chosen so that one peak of a day is compared with the last
_VENTURE = 0.1  # past the largest batch, between scrapes: a wait of a tenth of an answer at most
_ANY_ENGINE_RUNS = 32  # sequences; chosen, as an eighth of vLLM's smallest default limit on a GPU
_MOST_DOUBLINGS = MAX_SEQUENCES.bit_length()  # of refusals, which then outweigh any load
_WAVER = 0.02  # of a full batch: about those that end in one step, whose slots are not yet filled


class LimitFinder:
    """Finds a batch limit that was not declared: a long queue behind the largest batch yet.

    A busy engine always has a few waiting, which came during its present step. Were they taken for
    a queue, the router would hold the engine at that load, and so confirm its own mistake. For the
    same reason a limit is tried again once its queue has gone. That is a few more sequences, which
    are withdrawn as soon as they are seen to wait.
    """

    def __init__(self) -> None:
        self._found = inf
        self._largest = 0.0  # batch, lately
        self._calm = 0  # scrapes since the last queue
        self._patience = (
            0  # calm scrapes before a retest; it doubles each time that the limit holds
        )
        self._beyond = 0.0  # sequences by which a retest exceeds the limit
        self._witnessed = False  # the gateways' own count bore the queue out

    @property
    def proven(self) -> float:
        """A load that is not far beyond any that has run, so that no long queue can come of it."""
        return max(self._largest * (1 + _VENTURE), _ANY_ENGINE_RUNS) if self._largest else inf

    def read(self, running: int, waiting: int, sent: int, steps: float) -> float:
        """Returns the limit to route by. `sent` are the sequences that the gateways have there."""
        self._largest = max(self._largest * (1 - 1 / _LARGEST_LASTS), min(running, sent))
        self._calm += 1
        disproved = running > self._found + self._beyond / 2
        if disproved or (self._calm > _UNWITNESSED and not self._witnessed):
            self._found, self._patience = inf, 0
        arrivals = running / steps if steps else _WAVER * running  # in a step, by Little's law
        queued = waiting > arrivals + 3 * sqrt(arrivals)  # three deviations of a Poisson count
        retested = self._calm > self._patience and running + waiting >= self._found + self._beyond
        if (queued or retested) and running and running >= self._largest * (1 - _WAVER):
            self._found = max(running, round(self._largest))
            self._calm, self._patience = 0, min(2 * self._patience + 1, _MOST_PATIENCE)
            self._beyond, self._witnessed = 1 + int(_WAVER * running), sent > running
        return max(self._found + self._beyond * (self._calm > self._patience), running)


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
        self.proven = inf  # sequences that may be sent without fear of a limit not yet found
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
        self._finder = LimitFinder()

    @property
    def total(self) -> int:
        """Sequences running or waiting, whoever sent them."""
        return self.sequences + self.elsewhere + self.unseen

    @property
    def shunned(self) -> int:
        """Sequences to add to `total`, so that an engine that refuses at once does not look idle.

        It doubles with each refusal, so a few outweigh any load that the other engines have.
        """
        return self.unserved and (1 << min(self.unserved, _MOST_DOUBLINGS)) - 1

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

    def restart(self, cache: int) -> None:
        """The engine is a new process, perhaps with other flags."""
        self.cache, self.unseen = cache, 0
        self.limit, self._finder = self.batch_limit or inf, LimitFinder()

    def read(self, scrape: Scrape, now: float, steps: float = 0.0) -> None:
        """`steps` is how many a request takes, or 0 if that is unknown."""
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
        if not self.batch_limit:
            explained = usage >= _KV_FULL or self.prefilling_until >= now + _BRIEF_PREFILL
            sent = self.sequences + self.elsewhere
            self.limit = self._finder.read(running, 0 if explained else waiting, sent, steps)
            self.proven = self._finder.proven if self.limit == inf else inf

    def _read_kv(self, running: int, usage: float, capacity: int | None) -> None:
        if capacity and 0 < capacity <= MAX_TOKENS:
            self.cache_size = capacity
        full = self.cache_size
        if usage > _KV_MEASURABLE and self.sequences and running:
            # Measured in the gateway's own estimate of tokens, so shared prefixes cancel out.
            full = max(self.context / self.sequences * running / usage, 1.0)
        known = self.kv_tokens if self.kv_tokens < inf else full
        self.kv_tokens = known + _KV_GAIN * (full - known) if full < inf else inf
