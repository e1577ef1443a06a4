"""The gauges of /metrics, read off the overview."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gateway.monitoring.counts import MAX_POSITIONS

Samples = list[tuple[Sequence[str], float | None]]  # label values, and a value if there is one
Gauge = tuple[str, str, Sequence[str], Samples]  # name, help, labels

_OF_ENGINES = {  # by name: the overview's field, and the help
    "engine_in_flight_requests": ("in_flight", "Requests on it, from all workers and replicas."),
    "engine_useful_concurrency": ("useful_concurrency", "Sequences that it may have, by an SLO."),
    "engine_running_requests": ("running", "Requests in its batch, by its own count."),
    "engine_waiting_requests": ("waiting", "Requests in its own queue."),
    "engine_kv_cache_usage_ratio": ("kv_cache_usage", "The share of its KV cache in use."),
    "engine_step_time_seconds": ("step_time", "A decode step at the present load."),
    "engine_draft_cost_ratio": ("draft_cost", "What a step takes beyond a plain one, as a share."),
}
_OF_LENGTHS = {
    "engine_draft_length": ("mean", "Tokens drafted in a step, as a mean of the latest steps."),
    "engine_max_draft_length": ("longest", "The longest draft that it can make."),
}
_OF_WORKLOADS = {
    "routing_weight_ratio": ("weight", "The engine's share of the workload's recent requests."),
    "tokens_per_step": ("tokens_per_step", "The acceptance length: tokens made in a step."),
    "acceptance_ratio": ("acceptance_rate", "Accepted over drafted tokens, lately."),
}


def gauges(state: Mapping[str, Any]) -> Iterator[Gauge]:
    about = (state["version"], state["policy"], state["objective"])
    yield "info", "The version and routing.", ("version", "policy", "objective"), [(about, 1)]
    yield "queued_requests", "Requests in the gateway's queue.", (), [((), state["queued"])]
    yield "warnings", "Warnings that the dashboard shows.", (), [((), len(state["warnings"]))]
    slos = [((each["name"],), each) for each in state["slos"]]
    shares: Samples = [(name, each["goodput"]) for name, each in slos]
    yield "goodput_ratio", "The last minute's share of requests within the SLO.", ("slo",), shares
    shares = [(name, each["percentile"] / 100) for name, each in slos]
    yield "slo_target_ratio", "The goodput that the SLO promises.", ("slo",), shares
    yield from _health(state["engines"])
    yield from _figures(state["engines"])
    yield from _lengths(state["engines"])
    yield from _speedups(state)
    yield from _tuner(state["tuning"], state["advice"])


def _health(engines: Sequence[Mapping[str, Any]]) -> Iterator[Gauge]:
    yield (
        "engine_info",
        "Each engine's setting and status.",
        ("engine", "setting", "status"),
        [((each["name"], each["setting"] or "", each["status"]), 1) for each in engines],
    )
    yield (
        "engine_up",
        "1 while the engine is healthy and in service.",
        ("engine",),
        [((each["name"],), each["status"] in ("up", "busy")) for each in engines],
    )
    yield (
        "engine_warnings",
        "Its warnings: collapsed acceptance, slow steps, a setting other than was declared.",
        ("engine",),
        [((each["name"],), len(each["warnings"])) for each in engines],
    )


def _figures(engines: Sequence[Mapping[str, Any]]) -> Iterator[Gauge]:
    for name, (field, about) in _OF_ENGINES.items():
        yield name, about, ("engine",), [((each["name"],), each[field]) for each in engines]
    for field in ("used_bytes", "total_bytes"):
        memory: Samples = [
            ((each["name"],), each["gpu_memory"][field]) for each in engines if each["gpu_memory"]
        ]
        yield f"engine_gpu_memory_{field}", "Of its GPUs, if on this host.", ("engine",), memory
    for name, (field, about) in _OF_WORKLOADS.items():
        samples: Samples = [(labels, figures[field]) for labels, figures, _ in _pairs(engines)]
        yield name, about, ("engine", "workload"), samples
    yield (
        "position_acceptance_ratio",
        "The share of recent drafts whose token at this position was accepted.",
        ("engine", "workload", "position"),
        [
            ((*labels, str(position)), share)
            for labels, figures, _ in _pairs(engines)
            for position, share in enumerate(figures["per_position"][:MAX_POSITIONS], start=1)
        ],
    )


def _lengths(engines: Sequence[Mapping[str, Any]]) -> Iterator[Gauge]:
    lengths = {each["name"]: each["length"] for each in engines}
    modes: Samples = [((name, length["mode"]), 1) for name, length in lengths.items()]
    yield (
        "engine_length_info",
        "Its length's mode: live, pinned or fixed.",
        ("engine", "mode"),
        modes,
    )
    for name, (field, about) in _OF_LENGTHS.items():
        yield name, about, ("engine",), [((key,), each[field]) for key, each in lengths.items()]
    yield (
        "engine_plugin_standing_aside",
        "1 while its live length plugin leaves the length fixed.",
        ("engine",),
        [((name,), bool(length["reason"])) for name, length in lengths.items()],
    )
    yield (
        "engine_draft_latency_seconds",
        "What drafts add to a step: measured by the plugin, or inferred.",
        ("engine", "basis"),
        [((each["name"], each["draft_latency_basis"]), each["draft_latency"]) for each in engines],
    )


def _speedups(state: Mapping[str, Any]) -> Iterator[Gauge]:
    if state["overall"]["stale"]:
        return
    yield (
        "engine_speedup_ratio",
        "Speed over a plain engine's at the same load; absent where unknown, or without traffic.",
        ("engine", "workload", "basis"),
        [
            ((*labels, engine["speedup_basis"]), figures["speedup"])
            for labels, figures, engine in _pairs(state["engines"])
        ],
    )
    yield (
        "workload_speedup_ratio",
        "The same for a workload, as it is routed.",
        ("workload", "basis"),
        [((name, each["basis"]), each["speedup"]) for name, each in state["by_workload"].items()],
    )
    overall: Samples = [((state["overall"]["basis"],), state["overall"]["speedup"])]
    yield "speedup_ratio", "The same for all traffic.", ("basis",), overall


def _tuner(tuning: Mapping[str, Any], advice: Mapping[str, Any]) -> Iterator[Gauge]:
    yield "tuner_info", "The tuner's mode.", ("mode",), [((tuning["mode"],), 1)]
    yield "tuner_trial_running", "1 during a trial.", (), [((), bool(tuning["activity"]))]
    yield "advice_confident", "1 if the advice is confident.", (), [((), advice["confident"])]
    about = "The advised pool's predicted speed over this one's."
    yield "advice_speedup_ratio", about, (), [((), advice["expected_gain"])]


def _pairs(
    engines: Sequence[Mapping[str, Any]],
) -> Iterator[tuple[tuple[str, str], Mapping[str, Any], Mapping[str, Any]]]:
    for engine in engines:
        for workload, figures in engine["workloads"].items():
            yield (engine["name"], workload), figures, engine
