"""What engines show by themselves, as JSON and for a terminal."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from engines.launch import catalog
from engines.simulator.profiles import expected_costs
from gateway.cli.observing.engines import Observed
from gateway.cli.observing.options import Look
from gateway.cli.status.overview import bars, duration, figure, table_of, text
from gateway.monitoring.counts import total
from gateway.monitoring.verdicts import span
from policies.accounting import ledger
from policies.accounting.comparisons import BASELINES, Comparer, Stint
from policies.accounting.work import Work
from policies.settings import INFERRED, Setting

_SECONDS = 5.0  # to look at engines, unless --seconds says
_TOGETHER = 6.0  # seconds of work that are priced as one


def describe(look: Look) -> dict[str, Any]:
    engines, seconds = look.take(_SECONDS)
    models = dict.fromkeys(each.model for each in engines if each.counters)
    pools = {name: [e for e in engines if e.counters and e.model == name] for name in models}
    return {
        "source": "prometheus" if look.prometheus else "engines",
        "seconds": seconds,
        "engines": [_engine(each) for each in engines],
        "models": [
            {"model": name, "speedup": asdict(_speedup(pool))} for name, pool in pools.items()
        ],
    }


def _speedup(engines: Sequence[Observed]) -> ledger.Speedup:
    """As the gateway finds it. They serve one model, and are taken to differ only in setting."""
    found = catalog.find(engines[0].model or "")
    target = found.model if found else ""
    comparer = Comparer(expected_costs(target, Setting()))
    # Totals since the start can't be added to the last seconds of another engine, but an idle
    # plain engine's still say how fast it is.
    idle = [each for each in engines if each.since_start]
    busy = [each for each in engines if not each.since_start and each.work.tokens]
    earlier, stretches = (_stretches(idle, target), _stretches(busy, target))
    for stints in (*earlier, *stretches):
        comparer.learn(stints, 0.0)
    pricing = ledger.Ledger(comparer)
    return ledger.speedup(total(pricing.price(stints)[0] for stints in stretches or earlier))


def _stretches(engines: Sequence[Observed], target: str) -> list[list[Stint]]:
    longest = max((work.seconds for each in engines for work in each.works.values()), default=0)
    together = max(round(_TOGETHER / (longest or 1)), 1)
    stretches: defaultdict[int, dict[str, Stint]] = defaultdict(dict)
    for engine in engines:
        setting, length = engine.setting, engine.counters and engine.counters.length
        for number, work in engine.works.items():
            stint = Stint(
                engine.name,
                Work().add(work),
                plain=not setting.speculates,
                published=partial(expected_costs, target, setting),
                step_times=length.step_times if length else {},
            )
            stints = stretches[number // together]
            stints[engine.name] = stint.after(stints.get(engine.name))
    return [list(stretches[number].values()) for number in sorted(stretches)]


def _engine(engine: Observed) -> dict[str, Any]:
    work, counters = engine.work, engine.counters
    seconds = 0.0 if engine.since_start else work.seconds

    def mean(summed: float, otherwise: float | None) -> float | None:
        return summed / seconds if seconds else otherwise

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
    parts = [text(f"From {source}, over {span(state['seconds'])}, all workloads together.", "dim")]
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
        words += f", {speedup['basis']} against {BASELINES[speedup['baseline']]}"
    else:
        words = "the speedup is not known without a plain engine of this model to compare with"
        unnamed = any(each["setting"].startswith(Setting(INFERRED).label) for each in engines)
        if unnamed and catalog.find(model["model"] or ""):
            words += ". For an estimate from published figures, give --engine METHOD=URL"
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
