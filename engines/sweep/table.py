"""The sweep's CSV: the columns of the published measurements, then its own."""

import csv
import io
import json
from collections.abc import Iterable
from typing import Any

from engines.files import printable
from engines.launch.catalog import published_method
from engines.sweep.journal import FORMAT_VERSION
from engines.sweep.results import SweepResult

_FORMULA_STARTS = ("=", "+", "-", "@")


def to_csv(target: str, results: Iterable[SweepResult]) -> str:
    rows = [_row(target, result) for result in results]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]) if rows else [], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _row(target: str, result: SweepResult) -> dict[str, object]:
    engine, decoding, setting = result.engine, result.decoding, result.engine.setting
    token_time = result.token_time or (None, None)
    compared = result.greedy_compared
    return {
        "target": _text(target),
        "hardware": _text(engine.hardware),
        "method": _text(published_method(target, setting.method)),
        "dataset": _text(result.dataset),
        "workload": _text(result.workload),
        "num_speculative_tokens": result.length,
        "baseline_tok_s": _figure(result.baseline_tok_s),
        "tok_s": _figure(result.tok_s),
        "speedup": _figure(result.speedup),
        "mean_accepted_length": _figure(decoding.acceptance_length),
        "acceptance_rate": _figure(decoding.acceptance_rate),
        "per_position": " ".join(map(_figure, decoding.per_position)),
        "concurrency": result.concurrency,
        "setting": _text(engine.name),
        "speculative": _config(engine.speculative),
        "repeats": result.repeats,
        "requests": result.requests,
        "refused_requests": result.refused,
        "prompt_tokens": _figure(result.prompt_tokens),
        "output_tokens": _figure(result.output_tokens),
        "tok_s_sd": _figure(result.tok_s_sd),
        "speedup_sd": _figure(result.speedup_sd),
        "ttft_ms": _milliseconds(result.first_token[0]),
        "ttft_p95_ms": _milliseconds(result.first_token[1]),
        "tpot_ms": _milliseconds(token_time[0]),
        "tpot_p95_ms": _milliseconds(token_time[1]),
        "tokens_per_step": _figure(decoding.tokens_per_step),
        "step_ms": _milliseconds(decoding.step_time),
        "draft_latency_ms": _milliseconds(result.draft_latency),
        "step_cost": _figure(result.step_cost),
        "acceptance_source": decoding.source,
        "gpu_memory_mb": result.gpu_memory_mb,
        "kv_cache_tokens": engine.kv_cache_tokens,
        "greedy_match": _figure(result.greedy_same / compared if compared else None),
        "greedy_compared": compared,
        "flags": " ".join(result.flags),
        "simulated": str(engine.simulated).lower(),
        "format_version": FORMAT_VERSION,
        "length_mode": engine.length_mode,
        "longest_length": engine.longest or "",
    }


def _figure(value: float | None) -> str:
    # Four decimals: with three, a spreadsheet in a decimal-comma locale would read thousands.
    return "" if value is None else f"{value:.4f}"


def _milliseconds(seconds: float | None) -> str:
    return _figure(None if seconds is None else seconds * 1000)


def _config(config: dict[str, Any] | None) -> str:
    return json.dumps(config).replace(";", "\\u003b") if config else ""


def _text(value: str) -> str:
    """A name as one line that no spreadsheet will run, whichever separator it splits on."""
    line = printable(value).strip().replace(";", " ")
    return f"'{line}" if line.startswith(_FORMULA_STARTS) else line
