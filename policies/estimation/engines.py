"""The router's view of an engine: it hands each observation and scrape to the right estimator.

Where replies count their steps and the draft length is fixed, steps a token are measured. Elsewhere
they are inferred from time: a workload that takes longer than the step times predict takes more
steps. Such steps are nominal, and only their product with the step time is exact. That is all that
a price needs, and it holds however the engine moves its length.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from math import exp, inf, log
from zlib import crc32

from policies.estimation.acceptance import (
    BETWEEN_REQUESTS,
    Mean,
    Positions,
    WorkloadCounts,
    answer_weight,
)
from policies.estimation.anomalies import CollapseWatch, LengthWatch, Slowdown, Surprises
from policies.estimation.estimates import Estimates
from policies.estimation.fitting import Fitter
from policies.estimation.load import Load
from policies.estimation.observations import Observation
from policies.requests import MAX_DRAFT_LENGTH, MAX_TOKENS, Scrape, Source
from policies.settings import Setting

_RECENT = 20  # requests, or scrapes, behind figures of the engine's present state; chosen
_MOSTLY_UNCOUNTED = 0.2  # chosen; with fewer counted replies, the rest teach step times too
_JUDGED_DRAFTS = 10  # with fewer, a reply's acceptance has an error of over 0.15
_KNOWN = 0.1**2  # the variance below which a usual acceptance is known; about five requests
_MOST_NOMINAL = 4.0  # steps a token; drafting never makes a workload that much slower than another
_SAME_DRAFTS = 0.15  # a gap in steps a token; two deviations between means of 20 requests
_PULL = 0.02  # of nominal steps towards real ones, or their scale would wander; chosen
_HEALTHY = 0.9  # of the usual acceptance; two poor replies take an engine well below


class Engine:
    """One run of one engine. A restart with another setting makes a new `Engine`."""

    def __init__(
        self, name: str, identity: str, setting: Setting | None, batch_limit: int | None = None
    ) -> None:
        self.name = name
        self.identity = identity  # engines that share it share estimates
        self.setting = setting  # None where the policy file declares none
        self.load = Load(batch_limit)
        self.adopt(Estimates())  # until the router has it
        self.plain = setting is not None and not setting.speculates
        self.live = setting is not None and setting.live  # it runs draftgate's plugin
        self.held_at = -inf  # when the holdout last had it at length 0
        self.batch_acceptance = Mean()  # expected of the first draft tokens in a live batch
        self.mean_length = Mean()  # as the plugin reports it
        self.watch = CollapseWatch(lambda: self.fitter.recover())
        self.edges = _edges(setting) if setting else {}
        self.requests: Counter[str] = Counter()  # answered, by workload
        self.models: set[str] = set()
        self.source: Source | None = None
        self.counters = Positions()  # from /metrics, all workloads together

        self.draw = crc32(identity.encode(errors="replace"))  # picks its random numbers
        self.routed_at = 0  # in requests to the pool, as are the values of `tried_at`
        self.tried_at: dict[tuple[str, int], int] = {}  # by workload and traits

        self.looks_better = False  # its last reply was a pleasant surprise, and wants confirming

        self._surprises = Surprises()  # in steps a token
        self._lengths = LengthWatch()
        self._lengths.varies = setting is not None and setting.varies
        self._counted = Mean()  # the share of replies that count their steps
        self._itemised = Mean()  # the share that count their drafts too
        self._real, self._nominal = Mean(), Mean()  # steps a token, of its recent traffic

    def adopt(self, estimates: Estimates) -> None:
        self.estimates = estimates
        self.fitter = Fitter(self.name, estimates)
        self.twin: Engine = self  # an equal engine, whose step times it is priced by

    @property
    def counts_steps(self) -> bool:
        return self._counted.value >= _MOSTLY_UNCOUNTED

    @property
    def is_nominal(self) -> bool:
        """Whether counted steps are no guide to what the next request will take."""
        return self.live or self._lengths.varies or self.watch.collapsed

    @property
    def real_steps(self) -> float | None:
        """Real steps for each that is priced. None with timings alone."""
        if self.plain or (self.counts_steps and not self.is_nominal):
            return 1.0
        if self._real.weight and self._nominal.weight:
            return self._real.value / self._nominal.value
        return self.fitter.band.real_steps if self.fitter.band else None

    @property
    def is_degraded(self) -> bool:
        return self.watch.collapsed or self.fitter.slowdown.is_slow

    @property
    def warnings(self) -> list[str]:
        if self.watch.collapsed:
            return [f"acceptance has collapsed to {self.watch.share:.0%} of what is usual"]
        slowdown = self.fitter.slowdown
        if slowdown.is_slow and not self.load.is_full:  # preemption makes requests slow too
            unit = "steps" if self.counts_steps and not self.is_nominal else "tokens"
            return [f"{unit} take {slowdown.factor:.1f} times as long as is usual"]
        return []

    def tokens_per_step(self, workload: str) -> float | None:
        """In real steps, where those are known."""
        mean = self.estimates.steps_per_token.by_workload.get(workload)
        counts, scale = self.estimates.workloads.get(workload), self.real_steps
        if scale is None and counts and counts.source is not Source.TIMINGS:
            scale = 1.0  # stored, or a sibling's
        return max(1 / (mean.value * scale), 1.0) if mean and scale else None

    def obeys(self, cap: int) -> bool:
        """Whether a request can be held to this draft length here."""
        setting = self.setting
        return self.live or self.plain or (setting is not None and 0 < setting.length <= cap)

    def find_twin(self, engines: Iterable["Engine"]) -> None:
        """Equal engines are priced by one line, or errors in their slopes would unbalance them."""
        if own := self.fitter.measured:
            for other in engines:
                times = other.fitter.measured
                if other is self or (times and self._drafts_like(other) and own.resembles(times)):
                    self.twin = other
                    return

    def _drafts_like(self, other: "Engine") -> bool:
        """Engines that declare no setting share no estimates, but their counts can be compared."""
        if other.watch.collapsed != self.watch.collapsed:
            return False
        if other.estimates is self.estimates:
            return True
        return (
            other.setting == self.setting
            and other.models == self.models
            and all(each.counts_steps and not each.is_nominal for each in (self, other))
            and abs(other._real.value - self._real.value) <= _SAME_DRAFTS * self._real.value
        )

    def restart(self, cache: int) -> None:
        self.load.restart(cache)
        self.fitter.recover()
        self.watch = CollapseWatch(lambda: self.fitter.recover())

    def learn(self, seen: Observation) -> None:
        self.requests[seen.workload] += 1
        self.models.add(seen.model)
        self.source = seen.source
        context, decoded = self.load.learn(seen), seen.output_tokens - 1
        if decoded < 1:
            self.fitter.learn(seen, 0.0, context, teach=True)
            return
        if seen.steps is None and self.counters.drafts:
            self.source = Source.COUNTERS
        self._count(seen, decoded, self.source)
        self._learn_steps(seen, decoded, context)
        falling = self.fitter.surprises.is_falling or self._surprises.is_falling
        self.looks_better = falling or self.watch.is_rising

    def read(self, scrape: Scrape, now: float) -> None:
        self.load.read(scrape, now, self.fitter.mean_steps.value * (self.real_steps or 1.0))
        self._read_length(scrape)
        counts, generated = scrape.acceptance, scrape.generated
        if self.setting is None and generated:
            self.plain = counts is None and not self.estimates.first_token.overall.weight
        if not (counts and counts.is_plausible and counts.accepted < generated <= MAX_TOKENS):
            return
        self.counters.add(counts, _RECENT / 2)
        if not self.counts_steps:
            steps = max(1 - counts.accepted / generated, 1 / MAX_DRAFT_LENGTH)
            self._real.add(steps, answer_weight(generated), _RECENT)
        if self._itemised.value < _MOSTLY_UNCOUNTED:
            self.watch.judge_counters(counts)

    def _read_length(self, scrape: Scrape) -> None:
        self.live, length = scrape.length_mode != "fixed", scrape.mean_length
        if length is not None and 0 <= length <= MAX_DRAFT_LENGTH:
            self.mean_length.add(length, 1.0, _RECENT)
            if scrape.length_mode == "pinned" or abs(length - self.mean_length.value) > 1:
                self.fitter.slowdown = Slowdown()  # the length explains any change of speed

    def _count(self, seen: Observation, decoded: float, source: Source) -> None:
        """Take in what a reply counted."""
        estimates, counts = self.estimates, seen.acceptance
        if (workload := estimates.workloads.get(seen.workload)) is None:
            workload = estimates.workloads[seen.workload] = WorkloadCounts(source)
        workload.source = source
        workload.requests += 1
        self._counted.add(bool(seen.steps), 1.0, _RECENT)
        self._itemised.add(counts is not None, 1.0, _RECENT)
        if seen.steps:
            self._real.add(seen.steps / decoded, answer_weight(decoded), _RECENT)
        if self.setting is None:
            self._lengths.judge(seen)
        if not counts or not counts.drafts:
            return
        self.plain = False
        rate = counts.per_position[0] / counts.drafts if counts.per_position else 0.0
        usual, variance = estimates.first_token.expect(seen.workload, seen.traits, 0.0)
        if counts.drafts >= _JUDGED_DRAFTS and variance < _KNOWN:
            self.watch.judge(rate, usual)
        if not self.watch.collapsed:
            workload.positions.add(counts)
            estimates.first_token.add(seen.workload, seen.traits, rate, answer_weight(decoded))

    def _learn_steps(self, seen: Observation, decoded: float, context: float) -> None:
        """Learn steps a token, counted or nominal, and the step time."""
        means, weight = self.estimates.steps_per_token, answer_weight(decoded)
        expected, _ = means.expect(seen.workload, seen.traits, self._real.value or 1.0)
        expected = max(expected, 1 / MAX_DRAFT_LENGTH)
        self._nominal.add(expected, weight, _RECENT)
        if seen.steps and not self.is_nominal:
            means.add(seen.workload, seen.traits, seen.steps / decoded, weight)
            shift = self._surprises.shift(log(seen.steps / decoded / expected), BETWEEN_REQUESTS)
            if shift and (shift < 0 or self.watch.share > _HEALTHY):  # or it is a collapse
                means.distrust(seen.workload)
            self.fitter.learn(seen, seen.steps, context, teach=True)
            return
        teach = self.is_nominal or not self.counts_steps
        error = self.fitter.learn(seen, expected * decoded, context, teach)
        if error is not None and not self.watch.collapsed:
            pull = ((self._real.value or 1.0) / self._nominal.value) ** _PULL
            inferred = min(max(expected * exp(error) * pull, 1 / MAX_DRAFT_LENGTH), _MOST_NOMINAL)
            means.add(seen.workload, seen.traits, inferred, weight)


def _edges(setting: Setting) -> dict[float, float]:
    """The share of its draft length that a declared schedule gives up, past each batch size."""
    steps = () if setting.live else pairwise(setting.schedule)
    return {end: 1 - after / length for (_, end, length), (_, _, after) in steps if after < length}
