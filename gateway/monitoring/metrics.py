"""/metrics. Every label's value comes from the policy file or the pool, never from a client."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from gateway.monitoring import counts, goodput
from gateway.monitoring.counts import GATEWAY, POSITIONS, Histogram, Rows
from gateway.monitoring.gauges import gauges
from gateway.monitoring.overview import Json
from gateway.monitoring.service import Monitoring
from gateway.relay.calls import Result
from policies.planning.tuner import Action

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BY_ROW = ("engine", "workload")
_BY_TENANT = ("model", "key")

_Labelled = Iterable[tuple[Sequence[str], Mapping[str, float]]]

_COUNTERS = {  # by name: the row's key, and the help
    "prompt_tokens": ("prompt_tokens", "Prompt tokens of complete answers."),
    "cached_tokens": ("cached_tokens", "Prompt tokens that engines found in their prefix cache."),
    "output_tokens": ("output_tokens", "Output tokens of complete answers."),
    "drafts": ("drafts", "Steps that had a draft, where replies count them."),
    "drafted_tokens": ("drafted", "Draft tokens proposed, where replies count them."),
    "accepted_tokens": ("accepted", "Draft tokens accepted, where replies count them."),
}
_GPU_SECONDS = {  # every replica counts the whole pool's
    "used": "GPU time of the work whose speedup is known.",
    "plain": "GPU time that the same work would have taken without speculation.",
    "saved": "The difference. It stands still during a loss, and until that is made up.",
}
_HISTOGRAMS = {
    "request_duration": "From a request's arrival to its last byte.",
    "time_to_first_token": "From arrival to the first token.",
    "time_per_output_token": "A request's mean, after its first.",
    "queue_wait": "Waits in the gateway's queue, of the requests that had to.",
}


def metrics_routes(monitoring: Monitoring, describe: Callable[[], Awaitable[Json]]) -> APIRouter:
    routes, one_at_a_time = APIRouter(), asyncio.Lock()

    @routes.api_route("/metrics", methods=["GET", "HEAD"])
    async def metrics() -> Response:
        async with one_at_a_time:
            state = monitoring.overview.add_to(await describe())
            counted = await monitoring.counts.read()
            named = {"", *monitoring.tally.engines}
            rows = {key: row for key, row in counted.items() if key[0] in named}
            tenants = await monitoring.counts.read("tenants")
            contents = _Page(state, rows, tenants, monitoring.tally.histograms)
            # A large pool has thousands of series, too many to format on the event loop.
            page = await asyncio.to_thread(generate_latest, contents)
        return Response(page, media_type=_CONTENT_TYPE)

    return routes


@dataclass(frozen=True, slots=True)
class _Page(Collector):
    state: Mapping[str, Any]
    rows: Rows
    tenants: Rows
    histograms: Mapping[str, tuple[Histogram, Sequence[float]]]

    def collect(self) -> Iterator[Metric]:
        rows, own = self.rows, self.rows.get(GATEWAY, counts.new_row())
        # `rate` misses what a series starts with, so those that alerts rest on start at 0.
        engines = ["", *(engine["name"] for engine in self.state["engines"])]
        expected = [(engine, name) for engine in engines for name in self.state["workloads"]]
        every: dict[tuple[str, str], Mapping[str, float]] = {key: {} for key in expected}
        every.update(rows)
        yield _requests(every)
        yield from _tokens({key: row for key, row in every.items() if all(key)})
        yield from _of_the_gateway(own)
        for name, about in _GPU_SECONDS.items():
            counter = _counter(f"{name}_gpu_seconds", about)
            counter.add_metric((), self.state["gpu_seconds"][name])
            yield counter
        yield _decisions(self.state["tuning"]["totals"])
        yield from _of_tenants(self.tenants)
        yield _goodput(self.state["slos"], self.tenants)
        for name, (histogram, bounds) in self.histograms.items():
            about, waits = _HISTOGRAMS[name], name == "queue_wait"
            counted: _Labelled = [((), own)] if waits else rows.items()
            yield _histogram(name, about, histogram, bounds, () if waits else _BY_ROW, counted)
            counted = self.tenants.items()
            yield _histogram(f"tenant_{name}", about, histogram, bounds, _BY_TENANT, counted)
        for name, about, labels, samples in gauges(self.state):
            family = GaugeMetricFamily(f"draftgate_{name}", about, labels=labels)
            for values, value in samples:
                if value is not None:
                    family.add_metric(values, value)
            yield family


def _counter(name: str, about: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"draftgate_{name}", about, labels=labels)


def _requests(rows: Mapping[tuple[str, str], Mapping[str, float]]) -> Metric:
    requests = _counter("requests", "Ended requests, by the last engine tried.", *_BY_ROW, "result")
    for key, row in rows.items():
        for result in Result:
            requests.add_metric((*key, result.value), row.get(result, 0))
    return requests


def _tokens(rows: Mapping[tuple[str, str], Mapping[str, float]]) -> Iterator[Metric]:
    for name, (count, about) in _COUNTERS.items():
        family = _counter(name, about, *_BY_ROW)
        for key, row in rows.items():
            family.add_metric(key, row.get(count, 0))
        yield family
    about = "Drafts whose token at this position was accepted. The first position is 1."
    family = _counter("accepted_tokens_by_position", about, *_BY_ROW, "position")
    for key, row in rows.items():
        for position, count in enumerate(POSITIONS, start=1):
            if count in row:
                family.add_metric((*key, str(position)), row[count])
    yield family


def _of_tenants(rows: Rows) -> Iterator[Metric]:
    requests = _counter("tenant_requests", "Ended requests.", *_BY_TENANT, "result")
    for key, row in rows.items():
        for result in Result:
            requests.add_metric((*key, result.value), row.get(result, 0))
    yield requests
    for name in ("prompt_tokens", "cached_tokens", "output_tokens"):
        count, about = _COUNTERS[name]
        family = _counter(f"tenant_{name}", about, *_BY_TENANT)
        for key, row in rows.items():
            family.add_metric(key, row.get(count, 0))
        yield family


def _goodput(slos: Iterable[Mapping[str, Any]], rows: Rows) -> Metric:
    about = "Requests that met or missed their SLO."
    family = _counter("slo_requests", about, "slo", *_BY_TENANT, "result")
    for name in (slo["name"] for slo in slos):
        keys = {each: goodput.key_of(name, each) for each in (goodput.MET, goodput.MISSED)}
        for tenant, row in rows.items():
            if any(key in row for key in keys.values()):
                for verdict, key in keys.items():
                    family.add_metric((name, *tenant, verdict), row.get(key, 0))
    return family


def _of_the_gateway(row: Mapping[str, float]) -> Iterator[Metric]:
    """A key of this row is a kind and its labels' values, with spaces between."""
    families = {
        "response": _counter("responses", "By HTTP status; 0 if none was sent.", "route", "code"),
        "error": _counter("errors", "Errors that the gateway made itself.", "code"),
        "retries": _counter("retries", "Attempts after a request's first."),
        "log_lines_dropped": _counter("log_lines_dropped", "Request log lines not written."),
    }
    for key, count in {"retries": 0, "log_lines_dropped": 0, **row}.items():
        kind, *labels = key.split(" ")
        if kind in families:
            families[kind].add_metric(labels, count)
    yield from families.values()


def _decisions(totals: Mapping[str, int]) -> Metric:
    family = _counter("tuner_decisions", "Decisions of the tuner.", "action")
    for action in Action:
        family.add_metric([action.value], totals.get(action.value, 0))
    return family


def _histogram(
    name: str,
    about: str,
    histogram: Histogram,
    bounds: Sequence[float],
    labels: Sequence[str],
    rows: _Labelled,
) -> Metric:
    family = HistogramMetricFamily(f"draftgate_{name}_seconds", about, labels=labels)
    shown = [floatToGoString(bound) for bound in bounds]  # type: ignore[no-untyped-call]
    for values, row in rows:
        if histogram.sum in row or not labels:
            buckets = list(zip(shown, histogram.at_most(row, bounds), strict=True))
            family.add_metric(values, buckets, row.get(histogram.sum, 0))
    return family
