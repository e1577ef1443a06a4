import json

import pytest

from engines.training import adapt
from tests.support.trainings import DRAFTERS, model_folder

FULL, SLIDING = "full_attention", "sliding_attention"


@pytest.mark.parametrize("method", ["dflash", "dspark"])
@pytest.mark.parametrize(
    ("layer", "original", "sees_block"),
    [
        ({}, {}, True),
        ({"layer_types": [FULL], "is_causal": True}, {}, True),
        ({"layer_types": [SLIDING, FULL]}, {}, True),
        ({"layer_types": [SLIDING]}, {}, False),
        ({"layer_types": [SLIDING]}, {"dflash_config": {"causal": False}}, True),
    ],
)
def test_a_block_is_masked_alike_in_training_and_serving(method, layer, original, sees_block):
    config = {"speculators_model_type": method, "transformer_layer_config": layer}
    adapted = adapt.adapted(config | {"sliding_window_non_causal": False}, original, "mine")
    assert adapted["sliding_window_non_causal"] is sees_block
    assert "is_causal" not in adapted["transformer_layer_config"]


def test_the_start_names_the_users_target_and_keeps_its_rope_and_its_weights(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8}
    config = DRAFTERS["eagle3"] | {"speculators_config": {"verifier": {"name_or_path": "theirs"}}}
    converted = model_folder(tmp_path / "converted", config)
    (tmp_path / "converted/model.safetensors").write_text("weights")
    original = model_folder(tmp_path / "original", {"rope_parameters": rope})
    for _ in range(2):
        adapt.main(converted, original, "mine", str(tmp_path / "start"))
    start = json.loads((tmp_path / "start/config.json").read_text())
    assert start["speculators_config"]["verifier"]["name_or_path"] == "mine"
    assert start["transformer_layer_config"]["rope_parameters"] == rope
    assert (tmp_path / "start/model.safetensors").read_text() == "weights"
    assert json.loads((tmp_path / "converted/config.json").read_text()) == config


def test_eagle3_keeps_the_place_of_its_norm():
    converted = DRAFTERS["eagle3"] | {"norm_before_residual": False}
    assert adapt.adapted(converted, {"norm_before_residual": True}, "mine")["norm_before_residual"]
    assert not adapt.adapted(converted, {}, "mine")["norm_before_residual"]
