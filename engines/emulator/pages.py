"""The /metrics and /v1/models pages."""

import json
from typing import Any

from engines.emulator.options import Options
from engines.simulator.sequences import Counters

_BLOCK_SIZE = 16  # tokens; vLLM's default on a GPU


def metrics_page(counters: Counters, model: str, started: float) -> bytes:
    labels = f'engine="0",model_name={json.dumps(model, ensure_ascii=False)}'
    series: dict[str, float] = {
        "num_requests_running": counters.running,
        "num_requests_waiting": counters.waiting,
        "kv_cache_usage_perc": counters.kv_usage,
        "prefix_cache_queries_total": counters.prompt_tokens,
        "prefix_cache_hits_total": counters.cached_tokens,
        "num_preemptions_total": counters.preemptions,
        "prompt_tokens_total": counters.prompt_tokens,
        "generation_tokens_total": counters.generated,
        "generation_tokens_created": started,
    }
    families = {name: {labels: value} for name, value in series.items()}
    blocks = f'block_size="{_BLOCK_SIZE}",num_gpu_blocks="{counters.kv_capacity // _BLOCK_SIZE}"'
    families["cache_config_info"] = {f'{blocks},engine="0"': 1}
    if counts := counters.acceptance:
        families |= {
            "spec_decode_num_drafts_total": {labels: counts.drafts},
            "spec_decode_num_draft_tokens_total": {labels: counts.drafted},
            "spec_decode_num_accepted_tokens_total": {labels: counts.accepted},
            "spec_decode_num_accepted_tokens_per_pos_total": {
                f'{labels},position="{at}"': count for at, count in enumerate(counts.per_position)
            },
        }
    lines = []
    for name, samples in families.items():
        lines.append(f"# TYPE vllm:{name} {'counter' if name.endswith('_total') else 'gauge'}")
        lines += [f"vllm:{name}{{{key}}} {float(value)}" for key, value in samples.items()]
    return "\n".join([*lines, ""]).encode()


def models_page(options: Options, started: float) -> dict[str, Any]:
    common = {
        "object": "model",
        "created": int(started),
        "owned_by": "vllm",
        "root": options.model,
        "parent": None,
        "max_model_len": options.context,
        "permission": [],
        "simulated": True,  # tells a load test to send the `simulated` field
    }
    return {"object": "list", "data": [{"id": name} | common for name in options.names]}
