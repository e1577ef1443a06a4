"""What the router knows and why it chose, as JSON-ready values."""

from collections.abc import Iterable, Sequence
from typing import Any

from policies.estimation.acceptance import Positions
from policies.estimation.engines import Engine
from policies.estimation.traffic import ModelTraffic, weight
from policies.requests import Source, Traits
from policies.routing.placements import Placement
from policies.routing.prices import Price


def explain(placement: Placement) -> dict[str, Any]:
    request = placement.request
    return {
        "id": request.id,
        "model": request.model,
        "workload": request.workload,
        "traits": [str(trait.name).lower() for trait in Traits(request.traits)],
        "prompt_tokens": request.prompt_tokens,
        "expected_output_tokens": round(placement.output),
        "engine": placement.engine.name,
        "reason": placement.reason,
        "costs": [_explain_price(price) for price in sorted(placement.prices)],
    }


def _explain_price(price: Price) -> dict[str, Any]:
    figures = price._asdict() | {"doubt": price.standard_error}  # its name in earlier releases
    return {"engine": figures.pop("engine")} | {
        name: round(value, 6) for name, value in figures.items()
    }


def describe(
    engine: Engine, workloads: Sequence[str], traffic: Iterable[ModelTraffic]
) -> dict[str, Any]:
    traffic = list(traffic)
    if engine.fitter.bands:
        engine.fitter.choose_band(engine.load.total)
    report: dict[str, Any] = {
        "source": engine.source and engine.source.value,
        "step_time": None,
        "slope": None,
        "prefill_time_per_token": None,
        "warnings": engine.warnings,
        "workloads": {
            name: {
                "requests": engine.requests[name],
                "weight": weight(traffic, name, engine.name),
                **_describe_acceptance(engine, name),
            }
            for name in workloads
        },
    }
    if times := engine.fitter.measured:
        each, real_steps = times.context / times.batch, engine.real_steps or 1.0
        batch = min(max(engine.load.total, 1), engine.load.limit)
        report["step_time"] = times.at(batch, each * batch) / real_steps
        report["slope"] = (times.slope + times.context_slope * each) / real_steps
        report["prefill_time_per_token"] = times.prefill_time_per_token
    return report


def _describe_acceptance(engine: Engine, workload: str) -> dict[str, Any]:
    counts = engine.estimates.workloads.get(workload)
    positions = counts.positions if counts else Positions()
    uncounted = counts and not positions.drafts and counts.source is Source.COUNTERS
    if uncounted or (counts and engine.watch.collapsed):
        positions = engine.counters
    return {
        "tokens_per_step": engine.tokens_per_step(workload),
        "acceptance_rate": positions.acceptance_rate,
        "per_position": positions.per_position,
        "source": counts and counts.source.value,
    }
