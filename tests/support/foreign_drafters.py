"""Run by vLLM's Python: rewrites a drafter of `speculators` as EAGLE's or z-lab's are published."""

import json
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

source, out = map(Path, sys.argv[1:])
own = json.loads((source / "config.json").read_text())
weights, config = load_file(source / "model.safetensors"), own["transformer_layer_config"]
if own["speculators_model_type"] == "eagle3":
    kept = ("draft_vocab_size", "norm_before_residual", "norm_before_fc", "norm_output", "fc_norm")
    config |= {key: own[key] for key in (*kept, "eagle_aux_hidden_state_layer_ids")}
    config["architectures"] = ["LlamaForCausalLMEagle3"]
    weights = {name.replace("layers.0.", "midlayer."): each for name, each in weights.items()}
else:
    layers = [layer - 1 for layer in own["aux_hidden_state_layer_ids"]]
    config["dflash_config"] = {"mask_token_id": own["mask_token_id"], "target_layer_ids": layers}
    config |= {"architectures": ["DFlashDraftModel"], "block_size": own["block_size"]}
    theirs = ("embed_tokens.", "lm_head.", "verifier_", "t2d", "d2t")
    weights = {name: each for name, each in weights.items() if not name.startswith(theirs)}
out.mkdir()
(out / "config.json").write_text(json.dumps(config))
save_file(weights, out / "model.safetensors", {"format": "pt"})
