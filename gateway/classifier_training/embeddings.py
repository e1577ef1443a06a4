"""The pretrained token embeddings through which one language's examples teach the others."""

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from gateway.errors import UsageError

ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_TENSOR = "embeddings.word_embeddings.weight"


def load_embeddings(vocabulary: int, path: Path | None = None) -> NDArray[np.float32]:
    """A centred vector for each token, from the encoder's `model.safetensors` or from the hub."""
    path = path or _download()
    try:
        with safe_open(path, "numpy") as tensors:
            table: NDArray[np.float32] = tensors.get_tensor(_TENSOR).astype(np.float32, copy=False)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot read the embeddings of {ENCODER} from {path}: {error}") from None
    if len(table) <= vocabulary:
        raise UsageError(f"{path} embeds {len(table):,} tokens, too few to be {ENCODER}")
    table = table[1 : vocabulary + 1]  # XLM-R numbers SentencePiece's tokens from 1
    table -= table.mean(0)
    table /= np.sqrt(np.einsum("ij,ij->i", table, table).mean())
    return table


def _download() -> Path:
    try:
        return Path(hf_hub_download(ENCODER, "model.safetensors"))
    except Exception as error:  # the hub's client raises the errors of several HTTP libraries
        raise UsageError(
            f"cannot download {ENCODER} ({error}); give its model.safetensors with --embeddings"
        ) from None
