"""The emulator's /metrics page, with the series of vLLM's that draftgate reads."""

import json
from bisect import bisect_left
from itertools import accumulate

from engines.simulator.engine import SimulatedEngine
from engines.simulator.sequences import Sequence

_BLOCK_SIZE = 16  # tokens; vLLM's default on a GPU
_BOUNDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5, 7.5)]  # seconds
_FIRST_TOKEN, _PER_TOKEN = "time_to_first_token_seconds", "request_time_per_output_token_seconds"


class MetricsPage:
    """Its times are real ones: `time_scale` for each simulated second."""

    def __init__(self, engine: SimulatedEngine, model: str, started: float, time_scale: float):
        self._engine, self._started, self._scale = engine, started, time_scale
        self._labels = f'engine="0",model_name={json.dumps(model, ensure_ascii=False)}'
        self._buckets = {name: [0] * (len(_BOUNDS) + 1) for name in (_FIRST_TOKEN, _PER_TOKEN)}

    def count(self, sequence: Sequence) -> None:
        """Call when its request has ended."""
        if sequence.first_token is not None and sequence.finished is not None:
            per_token = (sequence.finished - sequence.first_token) / max(sequence.generated - 1, 1)
            times = {_FIRST_TOKEN: sequence.first_token - sequence.arrived, _PER_TOKEN: per_token}
            for name, seconds in times.items():
                self._buckets[name][bisect_left(_BOUNDS, seconds * self._scale)] += 1

    def render(self) -> bytes:
        lines = []
        for name, samples in self._families().items():
            if not name.endswith(("_sum", "_count", "_bucket")):  # its histograms are only in part
                kind = "counter" if name.endswith("_total") else "gauge"
                lines.append(f"# TYPE vllm:{name} {kind}")
            lines += [f"vllm:{name}{{{key}}} {float(value)}" for key, value in samples.items()]
        return "\n".join([*lines, ""]).encode()

    def _families(self) -> dict[str, dict[str, float]]:
        counters, totals, labels = self._engine.counters(), self._engine.totals(), self._labels
        series: dict[str, float] = {
            "num_requests_running": counters.running,
            "num_requests_waiting": counters.waiting,
            "kv_cache_usage_perc": counters.kv_usage,
            "prefix_cache_queries_total": counters.prompt_tokens,
            "prefix_cache_hits_total": counters.cached_tokens,
            "num_preemptions_total": counters.preemptions,
            "prompt_tokens_total": totals.prompt_tokens,
            "prompt_tokens_cached_total": totals.cached_tokens,
            "generation_tokens_total": counters.generated,
            "generation_tokens_created": self._started,
            "iteration_tokens_total_count": totals.steps,
            f"{_FIRST_TOKEN}_count": totals.requests,
            f"{_FIRST_TOKEN}_sum": totals.first_token_seconds * self._scale,
            "inter_token_latency_seconds_count": totals.sequence_steps,
            "inter_token_latency_seconds_sum": totals.decode_seconds * self._scale,
        }
        families = {name: {labels: value} for name, value in series.items()}
        bounds = [*(f"{bound:g}" for bound in _BOUNDS), "+Inf"]
        for name, buckets in self._buckets.items():
            keys = (f'{labels},le="{bound}"' for bound in bounds)
            families[f"{name}_bucket"] = dict(zip(keys, accumulate(buckets), strict=True))
        blocks = counters.kv_capacity // _BLOCK_SIZE
        config = f'block_size="{_BLOCK_SIZE}",num_gpu_blocks="{blocks}",engine="0"'
        families["cache_config_info"] = {config: 1}
        if counts := counters.acceptance:
            positions = enumerate(counts.per_position)
            families |= {
                "spec_decode_num_drafts_total": {labels: counts.drafts},
                "spec_decode_num_draft_tokens_total": {labels: counts.drafted},
                "spec_decode_num_accepted_tokens_total": {labels: counts.accepted},
                "spec_decode_num_accepted_tokens_per_pos_total": {
                    f'{labels},position="{at}"': count for at, count in positions
                },
            }
        return families
