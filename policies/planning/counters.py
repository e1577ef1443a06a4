"""Whether another draft length would pay, judged from engines' counters and nothing else.

Acceptance by position gives the tokens of a shorter draft exactly, and of a longer one roughly.
What a position costs is not in the counters of one length: it comes from the priors of
`step_costs`, corrected by any other lengths, loads or plain engines that were seen.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import exp, hypot, log
from statistics import NormalDist
from typing import Literal

from policies.accounting.work import Work, summed
from policies.planning.advice import Advice, prediction
from policies.planning.evidence import Accepted, Evidence, band
from policies.planning.forecasts import Stream, Usage
from policies.planning.lengths import drafts_a_block, family
from policies.planning.plans import Plan, PlannedEngine, Situation
from policies.requests import UNCLASSIFIED
from policies.settings import INFERRED, Setting

Direction = Literal["shorter", "longer", "keep", "unknown"]

_LEAST_STEPS = 500  # of sequences; a position's acceptance is then good to about 2 points
_STEPS_A_REQUEST = 100  # for the weight of evidence, where requests are not counted
_LEAST_GAIN = 1.03  # that is worth a restart
_SHOWN = 16  # positions
_ALWAYS = 0.8  # of steps; a drafter with a model drafts in all of them, and a lookup does not
_WORDS = ((0.95, "very likely"), (0.8, "likely"), (0.0, "little better than a guess"))


@dataclass(frozen=True, slots=True)
class LengthAdvice:
    advice: Advice  # for a pool of one
    direction: Direction = "unknown"
    probability: float | None = None  # that the change gains; for "keep", that none gains much


def advise_length(setting: Setting, works: Mapping[Setting, Sequence[Work]]) -> LengthAdvice:
    """`works` has each setting's stretches of work, on engines of one model."""
    whole = summed(works[setting])
    if why := _no_advice(setting, whole):
        return LengthAdvice(Advice([setting], False, why, []))
    own = _as_planned(setting, whole)
    evidence = [
        seen
        for other, each in works.items()
        if not other.live
        for seen in _evidence(_as_planned(other, summed(each)), each)
    ]
    measured = {seen.setting.length for seen in evidence if family(seen.setting) == family(own)}
    reach = max(own.length // 3, 1)  # further from what was measured, only the priors would speak
    # A longer draft might not fit the block of the checkpoint.
    longest = max(measured) + (0 if drafts_a_block(own) else reach)
    lengths = [replace(own, length=n) for n in range(max(min(measured) - reach, 1), longest + 1)]
    requests = max(whole.requests, 1)
    stream = Stream(1.0, whole.prefilled / requests, 1 + whole.tokens / requests, whole.context)
    usage = Usage(whole.load, {UNCLASSIFIED: stream}, depth=whole.pairs / max(whole.prefilled, 1))
    plan = Plan(Situation((PlannedEngine("", own),), usage, tuple(evidence), tuple(lengths)))
    now = plan.present.tokens_per_second
    gains = {
        replace(setting, length=each.length): (
            plan.forecaster.one([each]).tokens_per_second / now,
            hypot(plan.performances[each].error, plan.performances[own].error),
        )
        for each in lengths
        if each != own
    }
    return _conclude(setting, gains, measured, whole)


def _no_advice(setting: Setting, whole: Work) -> str | None:
    if not setting.speculates:
        return "No engine speculates. `draftgate sweep` measures what a drafter would gain."
    if setting.live:
        return "These engines choose their own lengths, so there is nothing to change."
    if not (whole.is_timed and whole.positions and whole.sequence_steps >= _LEAST_STEPS):
        return "Not enough evidence yet: look for longer with --seconds, while there is traffic."
    return None


def _conclude(
    setting: Setting, gains: Mapping[Setting, tuple[float, float]], measured: set[int], whole: Work
) -> LengthAdvice:
    """`gains` has each other length's gain and its standard error. A surer gain is preferred."""

    def chance(each: Setting, of: float = 1.0) -> float:
        return NormalDist().cdf(log(gains[each][0] / of) / gains[each][1])

    paying = [each for each in gains if gains[each][0] >= _LEAST_GAIN]
    best = max(paying, key=lambda each: log(gains[each][0]) - 2 * gains[each][1], default=setting)
    direction: Direction = "keep"
    if best == setting:
        gain, sure = 1.0, 1 - max((chance(each, _LEAST_GAIN**2) for each in gains), default=0.0)
        claim = (
            f"Keep {setting.length} draft tokens: neither a shorter nor a longer draft would pay"
        )
    else:
        gain, sure = gains[best][0], chance(best)
        direction = "shorter" if best.length < setting.length else "longer"
        claim = f"A {direction} draft would pay: {best.length} tokens in place of {setting.length}"
        low, high = (gain * exp(side * gains[best][1]) - 1 for side in (-2, 2))
        claim += f", for about {gain - 1:.0%} more throughput ({low:+.0%} to {high:+.0%})"
    words = next(words for least, words in _WORDS if sure >= least)
    shares = ", ".join(f"{share:.0%}" for share in whole.per_position[:_SHOWN])
    reasons = [
        f"At about {whole.load:.0f} requests at a time, a step takes "
        f"{(whole.step_time or 0) * 1000:.3g} ms and makes {whole.tokens_per_step:.2f} tokens.",
        f"Drafts are accepted up to each position this often: {shares}.",
    ]
    if len(measured) < 2:
        reasons.append(
            "Only one length is running, so the time that a draft token takes is assumed. "
            "Run another length on one engine and ask again, or measure with `draftgate sweep`."
        )
    ranked = sorted({setting: (1.0, 0.0), **gains}.items(), key=lambda each: -each[1][0])
    predictions = [prediction(key, each, key.length in measured) for key, (each, _) in ranked]
    summary = f"{claim}. That is {words} ({min(sure, 0.99):.0%})."
    advice = Advice([best], sure >= _WORDS[0][0], summary, reasons, gain, predictions)
    return LengthAdvice(advice, direction, round(sure, 3))


def _as_planned(setting: Setting, whole: Work) -> Setting:
    looks_up = setting.method == INFERRED and whole.drafts < _ALWAYS * whole.sequence_steps
    return replace(setting, method="ngram") if looks_up else setting


def _evidence(setting: Setting, works: Sequence[Work]) -> list[Evidence]:
    bands: dict[int, Work] = {}
    for work in works:
        if work.is_timed:
            bands.setdefault(band(work.batch), Work()).add(work)
    found = []
    for work in sorted(bands.values(), key=lambda each: each.sequence_steps):
        requests = round(work.requests or work.sequence_steps / _STEPS_A_REQUEST)
        accepted = Accepted(requests, work.tokens_per_step or 1.0, tuple(work.per_position))
        load = work.batch, work.context, work.prefilled / work.steps
        depth = work.pairs / max(work.prefilled, 1)
        step = work.busy_seconds / work.steps
        found.append(
            Evidence(setting, requests, {UNCLASSIFIED: accepted}, step, *load, depth=depth)
        )
    return found
