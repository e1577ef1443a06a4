"""Mends the config of the drafter that training starts from. Its weights are only linked.

    python -m engines.training.adapt DRAFTER ORIGINAL TARGET OUT

DRAFTER is in the format of `speculators`, and ORIGINAL is what it was converted from, or itself.
"""

import json
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from engines.launch.catalog import BLOCK_METHODS
from engines.launch.checkpoints import dig
from engines.training.models import read_json


def adapted(config: Mapping[str, Any], original: Mapping[str, Any], target: str) -> dict[str, Any]:
    """Each change keeps `speculators` 0.9 or vLLM from going wrong without a word."""
    layer = dict(config["transformer_layer_config"])
    # The trainer takes the head that makes its labels from the model named here.
    speculators = dict(config.get("speculators_config") or {})
    speculators["verifier"] = {**speculators.get("verifier", {}), "name_or_path": target}
    changes = {"transformer_layer_config": layer, "speculators_config": speculators}

    # EAGLE-3's converter reads only the older keys, and otherwise takes a base of 10,000.
    if rope := original.get("rope_parameters"):
        layer["rope_parameters"] = {**layer.get("rope_parameters", {}), **rope}
        if "rope_theta" in layer:
            layer["rope_theta"] = layer["rope_parameters"].get("rope_theta", layer["rope_theta"])

    if config["speculators_model_type"] not in BLOCK_METHODS:
        # It also drops this flag, which vLLM reads from the original.
        kept = {key: original[key] for key in ("norm_before_residual",) if key in original}
        return {**config, **changes, **kept}
    # The trainer applies this flag to sliding layers alone: its full layers see the whole block.
    # vLLM applies it to every layer (vllm#56692). With a full layer, they agree only if it is set.
    only_sliding = set(layer.get("layer_types") or ()) == {"sliding_attention"}
    stated = (layer.pop("is_causal", None), dig(original, "dflash_config", "causal"))
    sees_block = not only_sliding or False in stated or config.get("sliding_window_non_causal")
    return {**config, **changes, "sliding_window_non_causal": bool(sees_block)}


def main(drafter: str, original: str, target: str, out: str) -> None:
    source = Path(drafter if Path(drafter).is_dir() else snapshot_download(drafter))
    config = adapted(
        read_json(str(source), "config.json"), read_json(original, "config.json"), target
    )
    shutil.rmtree(out, ignore_errors=True)
    Path(out).mkdir()
    for file in source.iterdir():
        if file.name != "config.json":
            Path(out, file.name).symlink_to(file.resolve())
    Path(out, "config.json").write_text(json.dumps(config, indent=2), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
