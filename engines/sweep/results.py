"""Turns rounds into results: one for each subject, workload and concurrency."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from math import ceil, sqrt
from statistics import fmean, median, stdev

import msgspec

from engines.sweep.journal import GREEDY_CHECK, EngineRecord, RequestRecord, Round, Source
from policies.lengths.control import PINNED
from policies.planning.lengths import is_adaptive
from policies.requests import Acceptance
from policies.settings import PLAIN

# Batching alone should not move acceptance at all, so a fall this large is a fault. It must also
# be this many standard errors, which chance gives about once in a thousand comparisons.
FALL = 0.15
_STANDARD_ERRORS = 3
_UNTRIMMED = 0.98  # of the draft length at the lightest load
# Of greedy answers: more than this differing from their first tokens is more than rounding.
EARLY_DIFFERENCES = 0.25

ACCEPTANCE_FALLS = "acceptance_falls"
OUTPUT_DIFFERS = "output_differs"
REQUESTS_REFUSED = "requests_refused"
OTHER_TRAFFIC = "other_traffic"


@dataclass(frozen=True, slots=True)
class Decoding:
    """The steps after each answer's first token, and what they made."""

    source: Source = ""
    steps: int = 0  # with or without a draft
    tokens: int = 0
    seconds: float = 0.0
    acceptance: Acceptance | None = None

    @property
    def step_time(self) -> float | None:
        return self.seconds / self.steps if self.steps else None

    @property
    def tokens_per_step(self) -> float | None:
        return self.tokens / self.steps if self.steps else None

    @property
    def per_position(self) -> tuple[float, ...]:
        """Shares of all steps. vLLM's own figure leaves out those with no draft."""
        counts = self.acceptance.per_position if self.acceptance and self.steps else ()
        return tuple(count / self.steps for count in counts)

    @property
    def acceptance_length(self) -> float | None:
        return 1 + sum(self.per_position) if self.per_position else self.tokens_per_step

    @property
    def acceptance_rate(self) -> float | None:
        counts = self.acceptance
        return counts.accepted / counts.drafted if counts and counts.drafted else None


@dataclass(frozen=True, slots=True)
class SweepResult:
    engine: EngineRecord
    workload: str
    dataset: str
    concurrency: int
    repeats: int
    tok_s: float
    tok_s_sd: float | None  # between repeats
    baseline_tok_s: float
    speedup_sd: float | None
    requests: int  # that were answered
    refused: int
    prompt_tokens: float  # the mean
    output_tokens: float
    first_token: tuple[float, float]  # seconds: the median and the 95th percentile
    token_time: tuple[float, float] | None
    decoding: Decoding
    baseline_step_time: float | None
    gpu_memory_mb: int | None
    greedy_same: int
    greedy_compared: int
    flags: Mapping[str, str]  # what each means here, in words

    @property
    def length(self) -> int:
        """Of a live engine, the longest."""
        return self.engine.setting.length or len(self.decoding.per_position)

    @property
    def speedup(self) -> float:
        return self.tok_s / self.baseline_tok_s

    @property
    def draft_latency(self) -> float | None:
        """Seconds that a step takes beyond a plain one: the drafting, and verifying the draft."""
        step, plain = self.decoding.step_time, self.baseline_step_time
        return step - plain if step and plain else None

    @property
    def step_cost(self) -> float | None:
        step, plain = self.decoding.step_time, self.baseline_step_time
        return step / plain if step and plain else None


def summarize(engines: Mapping[str, EngineRecord], rounds: Iterable[Round]) -> list[SweepResult]:
    """A result for every cell in which both the subject and the baseline made tokens."""
    cells: _Cells = defaultdict(lambda: defaultdict(list))
    for each in sorted(rounds, key=lambda each: (each.concurrency, each.repeat)):
        if each.tokens:
            cells[each.name, each.workload][each.concurrency].append(each)
    results = [
        result
        for (name, workload), by_concurrency in list(cells.items())
        for concurrency in list(by_concurrency)
        if concurrency != GREEDY_CHECK
        and (result := _result(engines[name], concurrency, by_concurrency, cells[PLAIN, workload]))
    ]
    return sorted(results, key=lambda each: (each.workload, each.concurrency, _rank(each.engine)))


_Rounds = dict[int, list[Round]]  # of one subject and workload, by concurrency, lowest first
_Cells = defaultdict[tuple[str, str], _Rounds]


def _rank(engine: EngineRecord) -> tuple[bool, str, bool, int, str]:
    setting = engine.setting
    return setting.speculates, setting.method, setting.live, setting.length, engine.name


def _result(
    engine: EngineRecord, concurrency: int, own: _Rounds, plain: _Rounds
) -> SweepResult | None:
    by_repeat = {each.repeat: each for each in plain.get(concurrency, ())}
    rounds = [each for each in own[concurrency] if each.repeat in by_repeat]
    if not rounds:
        return None
    baseline = [by_repeat[each.repeat] for each in rounds]
    answers = _answers(rounds)
    same, early, compared = _compare_output(_answers(rounds + own.get(GREEDY_CHECK, [])), plain)
    memory = [each.gpu_memory_mb for each in rounds if each.gpu_memory_mb is not None]
    token_times = [each.decode_time / (each.tokens - 1) for each in answers if each.tokens > 1]
    decoding = _decoding(rounds, engine.setting.speculates)
    if engine.length_mode == PINNED and (counts := decoding.acceptance):
        # The engine counts positions up to its longest length.
        drafted = counts.per_position[: engine.setting.length]
        decoding = replace(
            decoding, acceptance=msgspec.structs.replace(counts, per_position=drafted)
        )
    flags = {
        ACCEPTANCE_FALLS: _acceptance_fall(rounds, own, is_adaptive(engine.setting)),
        OUTPUT_DIFFERS: _early_difference(early, compared),
        REQUESTS_REFUSED: _refusals(rounds),
        OTHER_TRAFFIC: _other_traffic(rounds + baseline),
    }
    return SweepResult(
        engine=engine,
        workload=rounds[0].workload,
        dataset=rounds[0].dataset,
        concurrency=concurrency,
        repeats=len(rounds),
        tok_s=_throughput(*rounds),
        tok_s_sd=_spread([_throughput(each) for each in rounds]),
        baseline_tok_s=_throughput(*baseline),
        speedup_sd=_spread(
            [_throughput(a) / _throughput(b) for a, b in zip(rounds, baseline, strict=True)]
        ),
        requests=len(answers),
        refused=sum(each.refused for each in rounds),
        prompt_tokens=fmean(each.prompt_tokens for each in answers),
        output_tokens=fmean(each.tokens for each in answers),
        first_token=_typical_and_slow([each.first_token for each in answers]),
        token_time=_typical_and_slow(token_times) if token_times else None,
        decoding=decoding,
        baseline_step_time=_decoding(baseline, speculates=False).step_time,
        gpu_memory_mb=max(memory, default=None),
        greedy_same=same,
        greedy_compared=compared,
        flags={name: words for name, words in flags.items() if words},
    )


def _answers(rounds: Iterable[Round]) -> list[RequestRecord]:
    return [answer for each in rounds for answer in each.answers]


def _throughput(*rounds: Round) -> float:
    return sum(each.tokens for each in rounds) / sum(each.seconds for each in rounds)


def _spread(values: Sequence[float]) -> float | None:
    return stdev(values) if len(values) > 1 else None


def _typical_and_slow(values: Sequence[float]) -> tuple[float, float]:
    return median(values), sorted(values)[ceil(0.95 * len(values)) - 1]


def _total(counts: Iterable[Acceptance | None]) -> Acceptance:
    known = [each for each in counts if each]
    return Acceptance(
        sum(each.drafts for each in known),
        sum(each.drafted for each in known),
        sum(each.accepted for each in known),
        tuple(map(sum, zip_longest(*(each.per_position for each in known), fillvalue=0))),
    )


def _decoding(rounds: Sequence[Round], speculates: bool) -> Decoding:
    """From the best source that covers the rounds: replies, else /metrics, else stream chunks."""
    answers = [each for each in _answers(rounds) if each.tokens > 1]
    reported = [each for each in answers if each.acceptance]
    counted = all(each.counted and not each.other_traffic for each in rounds)
    source: Source = ""
    counts = None
    if speculates and counted and len(reported) < len(answers):
        source, counts = "engine_metrics", _total(each.counted for each in rounds)
    elif reported:
        source, counts = "per_request", _total(each.acceptance for each in reported)
        answers = reported
    else:
        answers = [each for each in answers if each.steps]
        source = "stream_chunks" if speculates and answers else ""
    tokens = sum(each.tokens - 1 for each in answers)
    steps = sum(each.steps or 0 for each in answers)
    if counts and source == "engine_metrics":
        steps = max(tokens - counts.accepted, counts.drafts)
    return Decoding(source, steps, tokens, sum(each.decode_time for each in answers), counts)


def _compare_output(answers: Iterable[RequestRecord], plain: _Rounds) -> tuple[int, int, int]:
    """How many greedy answers equal the baseline's, differ from the start, and were compared.

    The reference is the baseline's answer in its smallest batch. So the baseline's own results
    show how far batching alone moves the output.
    """
    references: dict[int, RequestRecord] = {}
    for answer in _answers(each for rounds in plain.values() for each in rounds):
        if answer.output:
            references.setdefault(answer.prompt, answer)
    pairs = [
        (answer, reference)
        for answer in answers
        if answer.output
        and (reference := references.get(answer.prompt, answer)) is not answer
        and answer.output.partition(":")[0] == str(reference.output).partition(":")[0]
    ]
    same = sum(answer.output == reference.output for answer, reference in pairs)
    early = sum(answer.opening != reference.opening for answer, reference in pairs)
    return same, early, len(pairs)


def _early_difference(early: int, compared: int) -> str | None:
    if early <= EARLY_DIFFERENCES * compared:
        return None
    return f"{early} of {compared} greedy answers differ from the baseline's in their first tokens"


def _acceptance_fall(rounds: Sequence[Round], own: _Rounds, adaptive: bool) -> str | None:
    """Compares the share of drafted tokens accepted, which a shorter draft under load raises."""
    lowest = min(concurrency for concurrency in own if concurrency != GREEDY_CHECK)
    if lowest == rounds[0].concurrency:
        return None
    # On the same prompts where replies tell them apart, since a larger round has more prompts.
    sides = [[a for a in _answers(side) if a.acceptance] for side in (own[lowest], rounds)]
    shared = {each.prompt for each in sides[0]} & {each.prompt for each in sides[1]}
    light, heavy = (
        (_total(each.acceptance for each in side if each.prompt in shared) for side in sides)
        if shared
        else (_total([_decoding(side, True).acceptance]) for side in (own[lowest], rounds))
    )
    if not (light.drafted and light.drafts and heavy.drafted and heavy.drafts):
        return None
    if adaptive and heavy.drafted / heavy.drafts > _UNTRIMMED * light.drafted / light.drafts:
        return None  # vLLM 0.32 counts trimmed tokens as drafted, so they pass for refused ones
    before, after = light.accepted / light.drafted, heavy.accepted / heavy.drafted
    # A draft's tokens stand or fall together, so a draft is one trial.
    error = sqrt(before * (1 - before) / light.drafts + after * (1 - after) / heavy.drafts)
    if before - after <= max(FALL * before, _STANDARD_ERRORS * error):
        return None
    return (
        f"acceptance falls under batching, from {before:.0%} at concurrency {lowest} to "
        f"{after:.0%}; on ROCm, see that the drafter has `attention_backend: TRITON_ATTN`"
    )


def _refusals(rounds: Sequence[Round]) -> str | None:
    refusing = [each for each in rounds if each.refused]
    if not refusing:
        return None
    return f"{sum(each.refused for each in refusing)} requests were refused: {refusing[0].refusal}"


def _other_traffic(rounds: Sequence[Round]) -> str | None:
    busy = sorted({each.name for each in rounds if each.other_traffic})
    return f"{' and '.join(busy)} served other traffic while being measured" if busy else None
