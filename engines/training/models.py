"""What training must know about the target and the starting drafter, from their `config.json`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.launch import catalog
from engines.launch.checkpoints import dig
from engines.training import TrainingError

METHODS = ("eagle3", "dflash", "dspark", "mtp")

_ELSE = "Name another with --from, or use --from-scratch."


class Unreadable(TrainingError):
    """A model's file is neither on this machine nor to be had from the hub."""


@dataclass(frozen=True, slots=True)
class DecoderShape:
    """The size of a decoder."""

    depth: int  # layers
    width: int  # of a hidden state
    mlp_width: int
    vocabulary: int
    context: int | None = None  # tokens

    @classmethod
    def of(cls, config: Mapping[str, Any], name: str) -> "DecoderShape":
        decoder = config.get("text_config") or config.get("transformer_layer_config") or config
        sizes = [decoder.get(key) for key in ("num_hidden_layers", "hidden_size", "vocab_size")]
        if not all(type(size) is int and size > 0 for size in sizes):
            keys = "`num_hidden_layers`, `hidden_size` and `vocab_size`"
            raise TrainingError(f"the config.json of {name} does not give {keys}")
        depth, width, vocabulary = map(int, filter(None, sizes))
        mlp_width = decoder.get("intermediate_size") or 3 * width  # experts' models have none
        return cls(depth, width, mlp_width, vocabulary, decoder.get("max_position_embeddings"))

    @property
    def default_layers(self) -> tuple[int, ...]:
        """Those that vLLM and `speculators` both assume where a drafter names none."""
        return 2, self.depth // 2, self.depth - 3


@dataclass(frozen=True, slots=True)
class Drafter:
    """The checkpoint that training starts from."""

    name: str
    foreign: bool = False  # not in the format of `speculators`, so it is converted first
    layers: tuple[int, ...] = ()  # of the target, whose states it reads; none: the default ones
    shape: DecoderShape | None = None


def published_drafter(model: str, method: str) -> str | None:
    """The checkpoint to start from. None for MTP, whose head is part of the target."""
    target = catalog.find(model) if method == "mtp" else catalog.listed(model)
    known = target.method(method) if target else None
    if method == "mtp":
        if target and (not known or known.checkpoint):
            raise TrainingError(
                f"{model} has no MTP head of its own to train; use another --method"
            )
        return None
    if known and known.checkpoint:
        return known.checkpoint
    raise TrainingError(
        f"draftgate knows no published {method} drafter for {model}. Name one with --from, or "
        "use --from-scratch, which needs far more samples."
    )


def read_drafter(name: str, method: str, target: DecoderShape) -> Drafter:
    config = read_json(name, "config.json")
    kind = config.get("speculators_model_type")
    if kind not in (None, method):
        raise TrainingError(f"{name} is a drafter for {kind}, not {method}. {_ELSE}")
    if kind is None and not _convertible(config, method):
        raise TrainingError(f"`speculators` cannot load {name} as a {method} drafter. {_ELSE}")
    shape = DecoderShape.of(config, name)
    layers = () if method == "mtp" else _layers_read(config)
    width = config.get("target_hidden_size") or shape.width
    if width != target.width or any(layer > target.depth for layer in layers):
        raise TrainingError(f"{name} was made for a target of another size. {_ELSE}")
    return Drafter(name, kind is None, layers, shape)


def _convertible(config: Mapping[str, Any], method: str) -> bool:
    """By what `speculators convert` 0.9 reads. It has no converter for DSpark."""
    if method == "eagle3":
        return config.get("model_type") == "llama" and config.get("num_hidden_layers") == 1
    return method == "dflash" and bool(dig(config, "dflash_config", "target_layer_ids"))


def _layers_read(config: Mapping[str, Any]) -> tuple[int, ...]:
    if outputs := dig(config, "dflash_config", "target_layer_ids"):
        return tuple(layer + 1 for layer in outputs)  # these count outputs, and the others inputs
    key = "eagle_aux_hidden_state_layer_ids"
    named = config.get("aux_hidden_state_layer_ids") or config.get(key)
    return tuple(named or dig(config, "eagle_config", key) or ())


def weights_size(model: str) -> int:
    """Bytes of a model's weights."""
    if Path(model).is_dir():
        return sum(path.stat().st_size for path in Path(model).glob("*.safetensors"))
    index = read_json(model, "model.safetensors.index.json")
    return int(dig(index, "metadata", "total_size") or 0)


def read_json(model: str, name: str) -> dict[str, Any]:
    """A file of a model, which is a folder or a name on the Hugging Face hub."""
    try:
        path = Path(model, name) if Path(model).is_dir() else Path(_download(model, name))
        found = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Unreadable(f"cannot read the {name} of {model}: {error}") from None
    if not isinstance(found, dict):
        raise Unreadable(f"the {name} of {model} is not a JSON object")
    return found


def _download(model: str, name: str) -> str:
    from huggingface_hub import hf_hub_download  # slow to import

    try:
        return hf_hub_download(model, name)
    except Exception as error:  # the hub's client raises those of its HTTP library too
        reason = str(error).strip().partition("\n")[0]
        raise OSError(f"it is no folder, and the hub did not give it ({reason})") from None
