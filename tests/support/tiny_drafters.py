"""Run by the Python of `speculators`: `make` converts tiny drafters, and `load` reports on them."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from speculators import SpeculatorModel
from speculators.convert import convert_model
from transformers import LlamaConfig, LlamaForCausalLM

WIDTH = 32
SHAPE = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": WIDTH,
    "vocab_size": WIDTH,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500_000},
}
HEADS = {"base": 1.0, "tuned": 2.0}  # every weight of a target's head


def make(folder):
    for name, value in HEADS.items():
        target = LlamaForCausalLM(LlamaConfig(**SHAPE, num_hidden_layers=8))
        torch.nn.init.constant_(target.lm_head.weight, value)
        target.save_pretrained(folder / name)
    block = {"block_size": 4, "dflash_config": {"target_layer_ids": [1, 3, 4], "mask_token_id": 0}}
    own = {
        "eagle3": {"model_type": "llama", "draft_vocab_size": WIDTH},
        "dflash": {"model_type": "qwen3", **block},
    }
    for method, keys in own.items():
        (drafter := folder / method).mkdir()
        (drafter / "config.json").write_text(json.dumps(SHAPE | keys | {"num_hidden_layers": 1}))
        save_file(weights(method), drafter / "model.safetensors")
        converted = str(folder / f"{method}-converted")
        convert_model(str(drafter), str(folder / "base"), method, converted)


def weights(method):
    layer, inputs = ("midlayer", 2 * WIDTH) if method == "eagle3" else ("layers.0", WIDTH)
    shapes = {"fc": (WIDTH, 3 * WIDTH), "norm": (WIDTH,)}
    shapes |= {f"{layer}.self_attn.{each}_proj": (WIDTH, inputs) for each in "qkv"}
    square = ("self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
    shapes |= {f"{layer}.{each}": (WIDTH, WIDTH) for each in square}
    norms = [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    if method == "eagle3":
        norms += [f"{layer}.hidden_norm"]
        shapes["lm_head"] = (WIDTH, WIDTH)
    else:
        norms += ["hidden_norm", f"{layer}.self_attn.q_norm", f"{layer}.self_attn.k_norm"]
    shapes |= dict.fromkeys(norms, (WIDTH,))
    return {f"{name}.weight": torch.rand(shape) for name, shape in shapes.items()}


def describe(path):
    """As the trainer loads it when it is told the tuned target."""
    model = SpeculatorModel.from_pretrained(str(path), verifier=str(path.parent / "tuned"))
    head = model.verifier_lm_head.weight.mean().item()
    return {
        "head": next(name for name, value in HEADS.items() if value == head),
        "rope": model.config.transformer_layer_config.rope_parameters["rope_theta"],
        "sees_block": getattr(model.config, "sliding_window_non_causal", None),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if sys.argv[2] == "make":
        make(folder)
    else:
        print(json.dumps({path.name: describe(path) for path in folder.glob("*-*")}))
