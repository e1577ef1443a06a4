"""The experiments of `loadtests.live_length`: one live engine against engines of a set length.

All engines of an experiment get the same requests. Those that it is compared with are:

- fixed: launched at one length. Length 0 keeps its drafter, as it would in a schedule.
- pinned: launched as the live one and held at one length. A block drafter's pass then stays as wide
  as at launch, so the gap between fixed and pinned is a cost that no rule can avoid.
- schedule: vLLM's lengths by batch size, written with the true costs and the traffic in hand.
- restarting tuner: the real one, which starts at the published best length. It needs a pool, so it
  is measured on four engines against four that stay at that length, and the two ratios are chained.
  Its time is compressed, so it has fewer requests for its trials, and drains cost it more.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from math import log
from statistics import fmean

from engines import published
from engines.plugin.graphs import SCHEDULE_KEY
from engines.simulator import pools
from engines.simulator.assumptions import DEFAULT
from engines.simulator.draws import eased
from engines.simulator.profiles import Profile, profile, vllm_method
from engines.simulator.reports import RunStats, combine
from engines.simulator.sequences import Job
from engines.simulator.shapes import BLOCK_METHODS
from engines.simulator.simulation import Simulation
from engines.simulator.traces import Trace
from engines.simulator.traffic import HOUR, HOURS, Traffic
from loadtests.tuning_runs import candidates, retune
from policies.lengths.rule import draft_lengths
from policies.requests import CHAT, MATH, WORKLOADS, Label
from policies.settings import PLAIN, Setting

Mix = Mapping[str, float]
Ratios = dict[str, float]

EVEN: Mix = dict.fromkeys(WORKLOADS, 1.0)
JUMPS: dict[str, tuple[tuple[int, Mix], tuple[int, Mix]]] = {
    "1 to 32": ((1, EVEN), (32, EVEN)),
    "8 to 256": ((8, EVEN), (256, EVEN)),
    "32 to 1": ((32, EVEN), (1, EVEN)),
    "256 to 8": ((256, EVEN), (8, EVEN)),
    "math to chat": ((16, {MATH: 1}), (16, {CHAT: 1})),
    "chat to math": ((16, {CHAT: 1}), (16, {MATH: 1})),
}
UTILISATION = 0.6  # a trace's rate, as a share of what a plain engine can take

_TUNED_ENGINES = 4
_FINALISTS = 3  # lengths that are simulated, of those that the true costs rank first
_BEFORE_JUMP, _RECOVERY, _JUDGED = 20.0, 10.0, 5.0  # seconds
_TIERS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)  # the last batch of each, in a schedule


@dataclass(frozen=True)
class LiveCase:
    target: str
    method: str
    longest: int
    seed: int = 0
    size: float = 1.0  # scales the requests of a steady load, and the hours of the day
    hints: bool = False  # the gateway's router sends each request's expected acceptance

    @property
    def live(self) -> Setting:
        return Setting(self.method, self.longest, live=True)

    @property
    def published_best(self) -> Setting:
        return next(s for s in pools.ranked_settings(self.target) if s.method == self.method)

    @property
    def fixed(self) -> list[Setting]:
        lengths = draft_lengths(self.longest)[1:]
        return [self.scheduled(1, [(256, 0)]), *(Setting(self.method, k) for k in lengths)]

    @property
    def pinned(self) -> list[Setting]:
        if self.method not in BLOCK_METHODS:
            return self.fixed
        return [self.scheduled(self.longest, [(256, k)]) for k in draft_lengths(self.longest)]

    def scheduled(self, launched: int, tiers: Iterable[tuple[int, int]]) -> Setting:
        """Each tier is its last batch size and its length."""
        schedule: list[list[int]] = []
        for last, length in tiers:
            schedule.append([schedule[-1][1] + 1 if schedule else 1, last, length])
        return Setting(self.method, launched, options=json.dumps({SCHEDULE_KEY: schedule}))

    def start(self, setting: Setting, users: int = 0, mix: Mix = EVEN) -> Simulation:
        routed = self.hints and setting.live
        return Simulation(
            self.target,
            [setting],
            Traffic(mix=mix, seed=self.seed),
            policy="adaptive" if routed else "round_robin",
            users=users,
            seed=self.seed,
            learning=routed,
        )

    def true_speed(
        self, setting: Setting, batch: int, context: float, mix: Mix, length: int | None = None
    ) -> float:
        """Expected tokens a second without prefill, for requests of this mean context."""
        truth = profile(self.target, setting)
        length = truth.length_at(batch) if length is None else length
        each = [truth.drafting(Label(name), length).tokens_per_step for name in mix]
        return (
            batch * fmean(each, list(mix.values())) / _step(truth, batch, length, batch * context)
        )

    def speed_for(
        self, setting: Setting, jobs: list[Job], context: float, length: int | None = None
    ) -> float:
        """The same for these very requests, which hold `context` tokens between them."""
        truth = profile(self.target, setting)
        length = truth.length_at(len(jobs)) if length is None else length
        kinds = Counter((job.label, job.ease(truth.assumptions)) for job in jobs)
        tokens = sum(
            n * eased(truth.drafting(label, length), ease).tokens_per_step
            for (label, ease), n in kinds.items()
        )
        return tokens / _step(truth, len(jobs), length, context)


def _step(truth: Profile, batch: int, length: int, context: float) -> float:
    curve = truth.curve
    return curve.passes(batch, length, batch * length) + curve.attention(batch, length, context)


def steady(case: LiveCase, load: int) -> Ratios:
    # Fewer steps are needed where each averages over more requests: the error is about 0.7%.
    requests = round(case.size * 100 * load**0.55)
    measured: dict[Setting, float] = {}

    def speed(setting: Setting) -> float:
        if setting not in measured:
            run = case.start(setting, load)
            run.run(load + requests // 5)
            measured[setting] = run.run(requests).tokens_per_second
        return measured[setting]

    def best(settings: list[Setting]) -> float:
        context = DEFAULT.published_context
        ranked = sorted(settings, key=lambda each: -case.true_speed(each, load, context, EVEN))
        return max(map(speed, ranked[:_FINALISTS]))

    live = speed(case.live)
    return {
        "best fixed": live / best(case.fixed),
        "best pinned": live / best(case.pinned),
        "plain": live / speed(Setting()),
    }


def jump(case: LiveCase, name: str) -> Ratios:
    """Judges the lengths that ran from 10 to 15 s after a jump to a state that is new to the rule.

    So short a stretch has too few tokens to measure, so each length is priced at its true speed for
    the requests that were running.
    """
    before, (users, mix) = JUMPS[name]
    run = case.start(case.live, *before)
    engine = run.slots["engine-0"].model
    run.run(seconds=_BEFORE_JUMP)
    run.set_users(users)
    run.traffic.mix = mix
    run.run(seconds=_RECOVERY)
    totals: dict[Setting, float] = dict.fromkeys([case.live, *case.fixed, *case.pinned], 0.0)
    for _ in range(100):
        run.run(seconds=_JUDGED / 100)
        jobs = [sequence.job for sequence in engine.running]
        for setting in totals if jobs else ():
            length = engine.length if setting.live else None
            totals[setting] += case.speed_for(setting, jobs, engine.context, length)
    return {
        "best fixed": totals[case.live] / max(totals[each] for each in case.fixed),
        "best pinned": totals[case.live] / max(totals[each] for each in case.pinned),
    }


def whole_day(case: LiveCase, tuner: bool = False) -> Ratios:
    def tokens(setting: Setting) -> float:
        return combine(case.start(setting).run_day(case.size * HOUR / 2)).tokens

    def mix_at(batch: int) -> Mix:
        return min(HOURS, key=lambda hour: abs(log(hour.load / batch))).mix

    ratios = _against_hindsight(case, tokens, DEFAULT.published_context, mix_at)
    if tuner:
        hour = case.size * HOUR
        left, tuned = _with_tuner(case, lambda run: combine(run.run_day(hour)), hour)
        ratios["restarting tuner"] = ratios["published best"] * left.tokens / tuned.tokens
    return ratios


def replay(case: LiveCase, trace: Trace, for_tuner: Trace | None = None) -> Ratios:
    """Arrivals are given, so the measure is the speed of an open request.

    The tuner gets a longer stretch of the trace, which stands for an hour.
    """
    scale = rate_scale(case.target, trace)

    def speed(setting: Setting) -> float:
        return case.start(setting).replay(trace, scale).tokens_per_request_second

    outputs = [each.output_tokens for each in trace.arrivals()]
    held = [each.prompt_tokens + each.output_tokens / 2 for each in trace.arrivals()]
    ratios = _against_hindsight(case, speed, fmean(held, outputs), lambda batch: EVEN)
    if for_tuner:
        faster = _TUNED_ENGINES * rate_scale(case.target, for_tuner)
        runs = _with_tuner(
            case, lambda run: run.replay(for_tuner, faster), for_tuner.seconds / faster
        )
        left, tuned = (each.tokens_per_request_second for each in runs)
        ratios["restarting tuner"] = ratios["published best"] * left / tuned
    return ratios


def rate_scale(target: str, trace: Trace) -> float:
    """What brings the trace to `UTILISATION` on one engine."""
    flooded = Simulation(target, [Setting()], policy="round_robin", learning=False)
    return UTILISATION * trace.seconds / flooded.replay(trace, 1e9).seconds


def published_lengths(target: str, method: str) -> list[int]:
    rows = published.measurements(target)
    return sorted({row.length for row in rows if vllm_method(row.method) == method})


def _with_tuner(
    case: LiveCase, traffic: Callable[[Simulation], RunStats], hour: float
) -> list[RunStats]:
    """A pool at the published best length, left alone and then tuned. `hour` is in seconds."""
    pool = [case.published_best] * _TUNED_ENGINES
    left, tuned = (Simulation(case.target, pool, seed=case.seed) for _ in range(2))
    allowed = [each for each in candidates(case.target) if each.method in (case.method, PLAIN)]
    retune(tuned, allowed, max(3600 / hour, 1.0))
    return [traffic(left), traffic(tuned)]


def _against_hindsight(
    case: LiveCase, score: Callable[[Setting], float], context: float, mix_at: Callable[[int], Mix]
) -> Ratios:
    def schedule(launched: int) -> Setting:
        def best(first: int, last: int) -> int:
            setting, batches = Setting(case.method, launched), (first, (first + last) // 2, last)

            def speed(length: int) -> float:
                return sum(case.true_speed(setting, b, context, mix_at(b), length) for b in batches)

            return max(range(launched + 1), key=speed)

        firsts = (1, *(last + 1 for last in _TIERS))
        tiers = [(last, best(first, last)) for first, last in zip(firsts, _TIERS, strict=False)]
        return case.scheduled(launched, tiers)

    launches = {case.longest}
    if case.method in BLOCK_METHODS:
        launches |= {k for k in published_lengths(case.target, case.method) if k < case.longest}
    scores = {each: score(each) for each in dict.fromkeys([*case.fixed, case.published_best])}
    live, single = score(case.live), max(scores.values())
    pinned = max(scores.get(each) or score(each) for each in case.pinned)
    return {
        "best fixed": live / single,
        "best pinned": live / pinned,
        "best schedule": live / max(single, *(score(schedule(each)) for each in launches)),
        "published best": live / scores[case.published_best],
        "plain": live / score(Setting()),
    }
