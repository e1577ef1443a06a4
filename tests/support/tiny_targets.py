"""Run by vLLM's Python: writes shrunken models of Qwen3-Next with its MTP layer, and of Gemma 4
with its assistant, into the folder that it is given.

Their weights are random, and their layers faint. So the next token follows mostly from the last,
which is all that a drafter passes on, and some of its drafts are right.
"""

import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH = 64
SHAPE = {
    "vocab_size": 49_152,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
}
EMBEDDING_ONLY = torch.eye(WIDTH, 2 * WIDTH)  # of an embedding beside a hidden state


def save(folder, model, weights):
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    # In bfloat16, as published weights are, so that a trainer's copy of them is exact.
    weights = {name: each.detach().to(torch.bfloat16).clone() for name, each in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def qwen(folder, first_layer):
    layers = {"num_hidden_layers": 2, "layer_types": [first_layer, "full_attention"]}
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": WIDTH}
    config = transformers.Qwen3NextConfig(
        **SHAPE, **layers, **linear, **experts, rope_parameters=rope, num_nextn_predict_layers=1
    )
    model = transformers.Qwen3NextForCausalLM(config)
    model.save_pretrained(folder)  # which names each expert's weights as published
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"] *= 10
    weights |= {key.replace("model.layers.1.", "mtp.layers.0."): w for key, w in weights.items()}
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        weights[f"mtp.{norm}.weight"] = weights["model.norm.weight"]
    save(folder, model, weights | {"mtp.fc.weight": EMBEDDING_ONLY / 5})


def gemma(folder):
    own = SHAPE | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    own |= {"global_head_dim": 64, "sliding_window": 32}
    own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    target = transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**own))
    config = transformers.Gemma4AssistantConfig(
        text_config=own | {"tie_word_embeddings": True}, backbone_hidden_size=WIDTH
    )
    assistant = transformers.Gemma4AssistantForCausalLM(config)
    head = target.lm_head.weight
    drafting = {"pre_projection.weight": EMBEDDING_ONLY, "model.embed_tokens.weight": head}
    drafting["lm_head.weight"] = head
    for name, model, changes in (("gemma", target, {}), ("assistant", assistant, drafting)):
        weights = model.state_dict()
        for key in weights:
            if "post_attention_layernorm" in key or "post_feedforward_layernorm" in key:
                weights[key] *= 0.005
        save(folder / name, model, weights | changes)


if __name__ == "__main__":
    torch.manual_seed(0)
    qwen(Path(sys.argv[1], "qwen"), "full_attention")
    qwen(Path(sys.argv[1], "hybrid"), "linear_attention")
    gemma(Path(sys.argv[1]))
