"""How far the simulator is from the H200's step times and from the published speedups."""

import csv
from pathlib import Path

from engines import published
from engines.simulator import shapes
from engines.simulator.assumptions import Assumptions
from engines.simulator.curves import drafting_attention, drafting_passes
from engines.simulator.profiles import profile
from engines.simulator.roofline import Roofline
from policies.requests import Label
from policies.settings import Setting

_TABLE = Path(__file__).with_name("h200.csv")
_SIZES = ("batch", "draft_length", "context", "prefill", "cached")


def step_errors() -> dict[str, list[float]]:
    """The roofline's relative error on each row of the table, by the kind of row."""
    errors: dict[str, list[float]] = {}
    for row in csv.DictReader(_TABLE.read_text().splitlines()):
        kind = row["drafter"] or ("prefill" if int(row["prefill"]) else "decode")
        error = 1000 * _predict(row) / float(row["step_ms"]) - 1
        errors.setdefault(f"{row['shape']}, {kind}", []).append(error)
    return errors


def speedup_errors(assumptions: Assumptions) -> list[float]:
    """The relative error on each published speedup, at the assumed load."""
    batch, errors = assumptions.published_batch, []
    load = (batch, batch * assumptions.published_context)
    for row in published.measurements():
        drafting = profile(row.target, Setting(row.method, row.length), assumptions)
        plain = profile(row.target, Setting(), assumptions)
        cost = drafting.step_time(*load) / plain.step_time(*load)
        errors.append(drafting.tokens_per_step(Label(row.workload)) / cost / row.speedup - 1)
    return errors


def _predict(row: dict[str, str]) -> float:
    batch, length, context, prefill, cached = (int(row[name]) for name in _SIZES)
    shape, width, gpu = shapes.TIMED[row["shape"]], length + 1, shapes.GPUS["H200"]
    if method := row["drafter"]:
        drafter = Roofline(shapes.drafter(method, shape), gpu)
        block = width if method in shapes.BLOCK_METHODS else 0
        attention = drafting_attention(drafter, block, length) * batch * context
        return drafting_passes(drafter, block, batch, length, batch * width) + attention
    target = Roofline(shape, gpu)
    seconds = target.weights(batch * width + prefill, batch * width)
    seconds += target.attention(width).seconds(batch, batch * context)
    return seconds + target.prefill_attention(cached, prefill)
