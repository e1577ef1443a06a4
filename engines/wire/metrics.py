"""Reads an engine's /metrics page. A figure that can't be true is unknown, like a missing one."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import pairwise

from engines.wire.lengths import LengthStatus, parse_length
from policies.accounting.work import Totals
from policies.requests import MAX_DRAFT_LENGTH, Acceptance, Scrape

# The page is 50 KB of histograms and is read every second from every engine. A full parser
# takes a hundred times longer than picking out these lines.
SERIES = (
    r"spec_decode_num_\w+_total|num_requests_(?:running|waiting)|(?:kv|gpu)_cache_usage_perc"
    r"|(?:generation|prompt)_tokens_total|generation_tokens_created|num_preemptions_total"
    r"|prefix_cache_(?:queries|hits)_total|cache_config_info|engine_sleep_state"
    r"|prompt_tokens_cached_total|iteration_tokens_total_count"
    r"|(?:inter_token_latency|time_to_first_token)_seconds_(?:sum|count)"
)
_SERIES = re.compile(rb"\nvllm:(%b)(\{[^\n]*\})? +(\S+)" % SERIES.encode())
_BUCKET = rb'\nvllm:%b_seconds_bucket\{(?:[^\n]*,)?le="([^"\n]{1,32})"[^\n]*\} +(\S+)'
_LATENCIES = [
    re.compile(_BUCKET % name)
    for name in (b"time_to_first_token", b"request_time_per_output_token")
]
_STARTED = re.compile(rb"\nprocess_start_time_seconds +(\S+)")
_LABEL = re.compile(rb'(\w+)="(\d{1,12})"')

# Each is far beyond any engine.
_MAX_RUNNING = 1 << 15  # sequences
_MAX_WAITING = 1 << 17
_MAX_CAPACITY = 1 << 32  # tokens
_MAX_TOTAL = 1 << 48  # of a counter
_MAX_GROWTH = 1 << 24  # of a counter, between two scrapes
_MAX_BUCKETS = 4096  # of a histogram, over all ranks


@dataclass(frozen=True, slots=True)
class Counters:
    """Totals since the engine started, summed over its data-parallel ranks."""

    running: int | None = None
    waiting: int | None = None
    kv_usage: float | None = None
    kv_capacity: int | None = None
    generated: int = 0
    prefilled: int = 0
    preemptions: int = 0
    acceptance: Acceptance | None = None
    cache_hit_rate: float | None = None  # of the prompt tokens looked up in the prefix cache
    started: str | None = None  # differs between two runs of an engine
    length: LengthStatus | None = None  # None without draftgate's plugin
    asleep: bool = False
    complete: bool = True  # every total on the page could be true
    totals: Totals = field(default_factory=Totals)
    page: bytes = field(default=b"", repr=False, compare=False)

    def follows(self, earlier: "Counters") -> bool:
        """False if the engine restarted in between."""
        return self.started == earlier.started and self.generated >= earlier.generated

    def since(self, earlier: "Counters") -> Scrape:
        """Counts are taken together or not at all: tokens without their drafts look unaccepted."""
        acceptance = _difference(self.acceptance, earlier.acceptance)
        if not (self.complete and earlier.complete) or (self.acceptance and not acceptance):
            earlier, acceptance = self, self.acceptance and Acceptance(0, 0, 0, ())
        length = self.length or LengthStatus()
        return Scrape(
            running=self.running,
            waiting=self.waiting,
            kv_usage=self.kv_usage,
            kv_capacity=self.kv_capacity,
            generated=_growth(self.generated, earlier.generated),
            prefilled=_growth(self.prefilled, earlier.prefilled),
            preemptions=_growth(self.preemptions, earlier.preemptions),
            acceptance=acceptance,
            length_mode=length.mode,
            mean_length=length.mean,
        )


def parse_counters(page: bytes, earlier: Counters | None = None) -> Counters | None:
    """None if the page is not vLLM's. A total that it lacks stays as it was in `earlier`."""
    page = b"\n" + page
    series: defaultdict[bytes, list[float]] = defaultdict(list)
    positions: defaultdict[int, int] = defaultdict(int)
    capacity, asleep = 0, False
    for name, labels, text in _SERIES.findall(page):
        series[name].append(value := _number(text))
        if name == b"engine_sleep_state":
            asleep |= value == 0 and b'sleep_state="awake"' in labels
        elif name.endswith((b"accepted_tokens_per_pos_total", b"_info")):
            numbers = {key: int(number) for key, number in _LABEL.findall(labels)}
            if numbers.get(b"position", MAX_DRAFT_LENGTH) < MAX_DRAFT_LENGTH:
                positions[numbers[b"position"]] += int(value) if value <= _MAX_TOTAL else 0
            blocks = numbers.get(b"num_gpu_blocks", 0) * numbers.get(b"block_size", 0)
            capacity += numbers.get(b"kv_cache_size_tokens", blocks)
    if not series:
        return None

    def gauge(name: bytes, most: int) -> int | None:
        found = sum(series.get(name, [math.nan]))
        return int(found) if found <= most else None

    def total(name: bytes, before: int = 0) -> int:
        return before if (found := gauge(name, _MAX_TOTAL)) is None else found

    earlier = earlier or Counters()
    usage = series.get(b"kv_cache_usage_perc") or series.get(b"gpu_cache_usage_perc") or [math.nan]
    queries = total(b"prefix_cache_queries_total")
    hits = gauge(b"prefix_cache_hits_total", queries)
    starts = _STARTED.findall(page) or series.get(b"generation_tokens_created") or [math.nan]
    started = repr(starts[0]).strip("b'")[:32] if math.isfinite(_number(starts[0])) else None
    acceptance = Acceptance(
        drafts=total(b"spec_decode_num_drafts_total"),
        # Adaptive verification trims drafts, and a token that was never verified was not refused.
        drafted=total(
            b"spec_decode_num_verified_tokens_total", total(b"spec_decode_num_draft_tokens_total")
        ),
        accepted=total(b"spec_decode_num_accepted_tokens_total"),
        per_position=tuple(positions[at] for at in range(max(positions, default=-1) + 1)),
    )
    counters = Counters(
        running=gauge(b"num_requests_running", min(capacity or _MAX_RUNNING, _MAX_RUNNING)),
        waiting=gauge(b"num_requests_waiting", _MAX_WAITING),
        kv_usage=sum(usage) / len(usage) if all(share <= 1 for share in usage) else None,
        kv_capacity=capacity if 0 < capacity <= _MAX_CAPACITY else None,
        generated=total(b"generation_tokens_total", earlier.generated),
        prefilled=total(b"prompt_tokens_total", earlier.prefilled),
        preemptions=total(b"num_preemptions_total", earlier.preemptions),
        acceptance=acceptance if any(name.startswith(b"spec_") for name in series) else None,
        cache_hit_rate=hits / queries if queries and hits is not None else None,
        started=started or earlier.started,
        length=parse_length(page),
        asleep=asleep,
        complete=all(
            sum(series[name]) <= _MAX_TOTAL for name in series if name.endswith(b"_total")
        ),
        page=page,
    )

    def seconds(name: bytes) -> float:
        return found if (found := sum(series.get(name, ()))) <= _MAX_TOTAL else 0.0

    totals = Totals(
        running=counters.running or 0,
        waiting=counters.waiting or 0,
        held=(counters.kv_usage or 0.0) * (counters.kv_capacity or 0),
        ranks=len(series.get(b"num_requests_running", ())) or 1,
        generated=counters.generated,
        prompt_tokens=counters.prefilled,
        cached_tokens=total(b"prompt_tokens_cached_total", hits or 0),
        requests=total(b"time_to_first_token_seconds_count"),
        first_token_seconds=seconds(b"time_to_first_token_seconds_sum"),
        steps=total(b"iteration_tokens_total_count"),
        sequence_steps=total(b"inter_token_latency_seconds_count"),
        decode_seconds=seconds(b"inter_token_latency_seconds_sum"),
        acceptance=counters.acceptance,
    )
    return replace(counters, totals=totals)


def latency_growth(before: bytes, after: bytes) -> list[list[tuple[float, float, float]]]:
    """The TTFTs and the TPOTs that came between two pages, as buckets: from, to, and how many."""
    found = []
    for pattern in _LATENCIES:
        grown: defaultdict[float, float] = defaultdict(float)
        for page, sign in ((after, 1), (before, -1)):
            for bound, count in pattern.findall(page)[:_MAX_BUCKETS]:
                grown[_number(bound)] += sign * _number(count)
        bounds = sorted(bound for bound in list(grown) if bound > 0)
        buckets = [(low, high, grown[high] - grown[low]) for low, high in pairwise([0.0, *bounds])]
        found.append([each for each in buckets if 0 < each[2] <= _MAX_GROWTH])
    return found


def _number(text: bytes | float) -> float:
    """NaN, which fails every comparison, unless it is a number and not negative."""
    try:
        return value if (value := float(text)) >= 0 else math.nan
    except ValueError:
        return math.nan


def _growth(now: int, before: int) -> int:
    return now - before if 0 <= now - before <= _MAX_GROWTH else 0


def _difference(now: Acceptance | None, before: Acceptance | None) -> Acceptance | None:
    """None if it is unknown, or can't be true."""
    if now is None or before is None or len(before.per_position) != len(now.per_position):
        return None
    drafts = now.drafts - before.drafts
    drafted, accepted = now.drafted - before.drafted, now.accepted - before.accepted
    positions = tuple(a - b for a, b in zip(now.per_position, before.per_position, strict=True))
    possible = 0 <= accepted <= drafted <= drafts * MAX_DRAFT_LENGTH and drafts <= _MAX_GROWTH
    if not possible or not all(0 <= count <= drafts for count in positions):
        return None
    return Acceptance(drafts, drafted, accepted, positions)
