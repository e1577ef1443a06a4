"""Run with the trainer's Python: puts command lines through their programs' own parsers.

Reads a JSON list of them, runs none, and prints a list with null or the complaint for each.
"""

import contextlib
import io
import json
import sys
from pathlib import Path

import typer
from speculators.cli import app
from speculators.train.config import TrainConfig
from torch.distributed import run as torchrun
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

SERVE = ServeSubcommand()
VLLM = FlexibleArgumentParser()
SERVE.subparser_init(VLLM.add_subparsers(dest="subparser"))


def parse(program, *arguments):
    if program == "vllm":
        parsed = VLLM.parse_args(list(arguments))
        SERVE.validate(parsed)
        assert AsyncEngineArgs.from_cli_args(parsed).kv_transfer_config.is_kv_producer
    elif program == "torchrun":
        parsed = torchrun.parse_args(list(arguments))
        assert (parsed.module, parsed.training_script) == (True, "speculators.train")
        TrainConfig.resolve(parsed.training_script_args)
    elif arguments[0] == "train":
        TrainConfig.resolve(list(arguments[1:]))
    else:
        command = typer.main.get_command(app).commands[arguments[0]]
        command.make_context(arguments[0], list(arguments[1:]))


def complaint(argv):
    said = io.StringIO()
    try:
        with contextlib.redirect_stderr(said), contextlib.redirect_stdout(said):
            parse(Path(argv[0]).name, *argv[1:])
    except (Exception, SystemExit) as error:
        return f"{error!r} {said.getvalue()[-300:]}"
    return None


if __name__ == "__main__":
    print(json.dumps([complaint(argv) for argv in json.load(sys.stdin)]))
