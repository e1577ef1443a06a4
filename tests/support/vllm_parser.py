"""Run with vLLM's Python: puts `vllm serve` command lines through vLLM's own parser.

Reads a JSON list of {"argv", "env"}, loads no model, and prints null or the complaint for each.
"""

import contextlib
import dataclasses
import io
import json
import sys
from typing import get_args

from vllm import envs
from vllm.config.kernel import KernelConfig
from vllm.config.speculative import SpeculativeConfig, SpeculativeMethod
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

SERVE = ServeSubcommand()
PARSER = FlexibleArgumentParser()
SERVE.subparser_init(PARSER.add_subparsers(dest="subparser"))


def parse(argv, env):
    parsed = PARSER.parse_args(argv)
    SERVE.validate(parsed)
    parsed.model = "."  # or offline mode would look the model up
    arguments = AsyncEngineArgs.from_cli_args(parsed)
    if parsed.reasoning_parser:
        assert parsed.reasoning_parser in ReasoningParserManager.list_registered(), "reasoning"
    if parsed.tool_call_parser:
        assert parsed.tool_call_parser in ToolParserManager.list_registered(), "tool parser"
    assert set(env) <= set(envs.environment_variables), "variable"
    SpeculativeConfig._parse_attention_backend(parsed.attention_backend)
    # The config itself can't be built without its checkpoints.
    if config := arguments.speculative_config:
        assert set(config) <= {each.name for each in dataclasses.fields(SpeculativeConfig)}, "key"
        assert config["method"] in get_args(SpeculativeMethod), "method"
        SpeculativeConfig._parse_attention_backend(config.get("attention_backend"))
        KernelConfig(moe_backend=config.get("moe_backend", "auto"))


def complaint(launch):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            return parse(**launch)
        except (Exception, SystemExit) as error:
            return f"{error!r} {said.getvalue()[-300:]}"


print(json.dumps([complaint(each) for each in json.load(sys.stdin)]))
