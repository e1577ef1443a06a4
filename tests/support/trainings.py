"""Model folders and samples for `draftgate train`, and a stand-in for the `speculators` command.

Run as a program, this is the stand-in. It notes each call in $FAKE_CALLS. $FAKE_TRAINER makes its
`train` fail, hang, or end as the real one does when it is interrupted.
"""

import json
import os
import sys
import time
import urllib.request
from itertools import pairwise
from pathlib import Path

TARGET = {  # the shape of Qwen3-8B
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
DRAFTERS = {
    "eagle3": {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": TARGET | {"num_hidden_layers": 1},
    },
    "dspark": {
        "speculators_model_type": "dspark",
        "aux_hidden_state_layer_ids": [3, 12, 24],
        "transformer_layer_config": TARGET | {"num_hidden_layers": 5},
    },
    "foreign-eagle3": TARGET | {"model_type": "llama", "num_hidden_layers": 1},
    "foreign-dflash": TARGET
    | {"num_hidden_layers": 5, "dflash_config": {"target_layer_ids": [1, 9, 17, 25, 33]}},
}
TRAINER_LOG = """\
[13:52:58] INFO  train/loss_2=0.907, train/loss=2.255, train/error_records=0.00e+00,  trainer.py:587
                 profile/clip_ms=4.836, epoch=1, lr=6.16e-04, global_step=39
"""  # a real entry, shortened


def model_folder(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def write_samples(folder, count=10, tokens=20):
    folder.mkdir(parents=True, exist_ok=True)
    sample = {"input_ids": [1] * tokens, "loss_mask": [0] + [1] * (tokens - 1)}
    (folder / "train.jsonl").write_text((json.dumps(sample) + "\n") * count)
    return folder


def main(arguments):
    flags = dict(pairwise(arguments))
    if endpoint := flags.get("--endpoint") or flags.get("--vllm-endpoint"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{endpoint}/models")
    with Path(os.environ["FAKE_CALLS"]).open("a") as calls:
        gpus = os.environ.get("HIP_VISIBLE_DEVICES")
        print(json.dumps({"step": arguments[0], "gpus": gpus, "pid": os.getpid()}), file=calls)
    print(TRAINER_LOG if arguments[0] == "train" else "A user's text")
    if arguments[0] == "convert":
        converted = DRAFTERS["eagle3"] | {"speculators_model_type": flags["--algorithm"]}
        model_folder(Path(flags["--output-path"]), converted)
    if arguments[0] == "train":
        train(Path(flags["--save-path"]), int(flags["--epochs"]), os.environ.get("FAKE_TRAINER"))


def train(folder, epochs, fate):
    if fate == "fail":
        sys.exit("torch.OutOfMemoryError: HIP out of memory")
    if fate == "hang":
        time.sleep(600)
    model_folder(folder / str(epochs - 1), {"block_size": 8})
    (folder / "checkpoint_best").unlink(missing_ok=True)
    (folder / "checkpoint_best").symlink_to(str(epochs - 1))
    if fate == "interrupted":
        (folder / "interrupted").mkdir()


if __name__ == "__main__":
    main(sys.argv[1:])
