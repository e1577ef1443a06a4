"""The setting that serves a trained drafter."""

from dataclasses import replace
from pathlib import Path

from engines import catalog
from engines.training.models import read_json
from engines.training.steps import Training


def method_of(training: Training, checkpoint: Path) -> catalog.Method:
    """The target's recipe for the method, with the new drafter and the lengths that it allows."""
    name, target = training.method, catalog.find(training.engine.model)
    lengths = catalog.BLOCK_LENGTHS if name in catalog.BLOCK_METHODS else catalog.SEQUENTIAL_LENGTHS
    method = (target and target.method(name)) or catalog.Method(name, lengths=lengths)
    method = replace(method, checkpoint=str(checkpoint))
    if name not in catalog.BLOCK_METHODS or not checkpoint.is_dir():
        return method
    config = read_json(str(checkpoint), "config.json")
    # A block's first position holds the last known token, and may or may not propose one.
    most = config["block_size"] - (not config.get("sample_from_anchor"))
    fitting = tuple(length for length in lengths if length <= most) or (most,)
    return replace(method, lengths=fitting, max_length=most)
