"""What engines show by themselves, as JSON and for a terminal."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from gateway.cli.observing.engines import Observed
from gateway.cli.observing.options import Look
from gateway.cli.observing.speedups import speedup_of
from gateway.cli.status.overview import bars, duration, figure, table_of, text
from policies.accounting.comparisons import SOURCES

_SECONDS = 5.0  # to look at engines, unless --seconds says


def describe(look: Look) -> dict[str, Any]:
    engines, seconds = look.take(_SECONDS)
    models = dict.fromkeys(each.model for each in engines if each.counters)
    pools = {name: [e for e in engines if e.counters and e.model == name] for name in models}
    return {
        "source": "prometheus" if look.prometheus else "engines",
        "seconds": seconds,
        "engines": [_engine(each) for each in engines],
        "models": [
            {"model": name, "speedup": asdict(speedup_of(pool))} for name, pool in pools.items()
        ],
    }


def _engine(engine: Observed) -> dict[str, Any]:
    work, counters = engine.work, engine.counters
    seconds = 0.0 if engine.since_start else work.seconds

    def mean(total: float, otherwise: float | None) -> float | None:
        return total / seconds if seconds else otherwise

    return {
        "url": engine.name,
        "model": engine.model,
        "setting": engine.setting.label if counters else None,
        "problem": engine.problem,
        "since_start": engine.since_start,
        "running": mean(work.running_seconds, counters.running if counters else None),
        "waiting": mean(work.waiting_seconds, counters.waiting if counters else None),
        "kv_cache_usage": counters.kv_usage if counters else None,
        "requests": round(work.requests),
        "output_tokens_per_second": mean(work.tokens + work.requests, None),
        "step_time": work.step_time,
        "tokens_per_step": work.tokens_per_step,
        "drafts": round(work.drafts),
        "draft_length": work.length if work.sequence_steps else None,
        "acceptance_rate": work.accepted / work.drafted if work.drafted else None,
        "per_position": work.per_position,
    }


def picture(state: Mapping[str, Any]) -> Group:
    source = "Prometheus" if state["source"] == "prometheus" else "the engines' /metrics"
    parts = [text(f"From {source}, over {state['seconds']:,.0f} s, all workloads together.", "dim")]
    for engine in state["engines"]:
        if engine["problem"]:
            parts.append(text(f"{engine['url']}: {engine['problem']}", "red"))
    models = [each for model in state["models"] for each in (Text(), *_model(model, state))]
    return Group(*parts, *models)


def _model(model: Mapping[str, Any], state: Mapping[str, Any]) -> Iterator[RenderableType]:
    engines = [
        each for each in state["engines"] if each["setting"] and each["model"] == model["model"]
    ]
    speedup = model["speedup"]
    if not any(each["tokens_per_step"] for each in engines):
        words = "no engine has made a token"
    elif all(each["setting"] == "plain" for each in engines):
        words = "no engine speculates"
    elif speedup["value"]:
        words = "{value:.2f}x the capacity of plain engines ({low:.2f} to {high:.2f})".format(
            **speedup
        )
        words += f", {speedup['basis']} against {SOURCES[speedup['baseline']]}"
    else:
        words = "the speedup is not known without a plain engine of this model to compare with"
    yield text(f"{model['model'] or 'The model'}: ", "bold") + text(words)
    figures = ["running", "waiting", "KV", "tokens/s", "step", "tokens/step", "accepted"]
    table = table_of(["engine", "setting"], figures, "by position, %")
    for engine in engines:
        shares = engine["per_position"]
        table.add_row(
            text(engine["url"] + "*" * engine["since_start"]),
            text(engine["setting"]),
            figure(engine["running"], "{:.1f}"),
            figure(engine["waiting"], "{:.1f}"),
            figure(engine["kv_cache_usage"], "{:.0%}"),
            figure(engine["output_tokens_per_second"], "{:,.0f}"),
            text(duration(engine["step_time"])),
            figure(engine["tokens_per_step"], "{:.2f}"),
            figure(engine["acceptance_rate"], "{:.0%}"),
            bars(shares) + text("".join(f" {share * 100:.0f}" for share in shares[:16])),
        )
    yield table
    if any(each["since_start"] for each in engines):
        yield text("* It was idle, so its figures are for all that it did since it started.", "dim")
