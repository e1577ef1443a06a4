"""Takes vLLM's command line, and ignores the flags that it doesn't know."""

import argparse
import asyncio
import json
import math
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import uvloop

from engines.emulator.options import VLLM_VERSION, Options
from engines.emulator.server import emulate
from engines.files import UsageError
from engines.launch.command import ACCEPTANCE_FLAG, TIMINGS_FLAG
from engines.plugin import protocol
from engines.sweep.reading import names_a_sweep, read_measurements
from policies.settings import Setting


def parse(argv: list[str]) -> argparse.Namespace:
    defaults = Options()
    parser = argparse.ArgumentParser(
        "python -m engines.emulator", description="A simulated vLLM engine.", allow_abbrev=False
    )
    add = parser.add_argument
    add("--version", action="version", version=f"{VLLM_VERSION}+simulated")
    add("command", choices=["serve"])
    add("model")
    add("--host", default="127.0.0.1")
    add("--port", type=int, default=8000)
    add("--speculative-config", type=_setting, default=defaults.setting, metavar="JSON")
    add("--served-model-name", nargs="+", default=[])
    add("--max-num-seqs", type=_count, default=defaults.batch_limit)
    add("--max-num-active-seqs", type=_count)
    add("--scheduler-cls")
    add("--max-model-len", type=_count, default=defaults.context)
    add("--api-key", default=os.environ.get("VLLM_API_KEY"))
    add("--enable-prompt-tokens-details", action="store_true")
    add(TIMINGS_FLAG, action="store_true")
    add(ACCEPTANCE_FLAG, choices=["none", "summary", "detailed"], default="none")
    add("--target", help="whose published figures to use, or the CSV of `draftgate sweep`")
    add("--time-scale", type=_scale, default=1.0, help="real seconds for each simulated one")
    add("--startup-delay", type=float, default=0.0, help="seconds before it listens")
    return parser.parse_known_args(argv)[0]


def to_options(flags: argparse.Namespace) -> Options:
    acceptance = flags.per_request_spec_decode_metrics != "none"
    if acceptance and not flags.speculative_config.speculates:
        raise ValueError(f"{ACCEPTANCE_FLAG} requires speculative decoding")  # as in vLLM
    setting, plugin = flags.speculative_config, flags.scheduler_cls == protocol.SCHEDULER
    sweep = read_measurements(Path(flags.target)) if names_a_sweep(flags.target or "") else ()
    return Options(
        model=flags.model,
        setting=replace(setting, live=plugin and setting.speculates),
        time_scale=flags.time_scale,
        target=None if sweep else flags.target,
        sweep=sweep,
        served_names=tuple(flags.served_model_name),
        batch_limit=flags.max_num_active_seqs or flags.max_num_seqs,
        context=flags.max_model_len,
        timings=flags.enable_per_request_metrics,
        acceptance=acceptance,
        cached_tokens=flags.enable_prompt_tokens_details,
        plugin=plugin,
        api_key=flags.api_key,
    )


def _setting(text: str) -> Setting:
    try:
        return Setting.from_config(json.loads(text))
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError("expected a JSON object") from None


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("expected a whole number above 0")
    return int(text)


def _scale(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("expected a number above 0")
    return float(text)


async def _serve(flags: argparse.Namespace) -> None:
    options, stop = to_options(flags), asyncio.Event()
    await asyncio.sleep(flags.startup_delay)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with emulate(options, flags.host, flags.port) as emulator:
        emulator.configure(protocol.options_from(os.environ))
        print(f"SIMULATED {options.model} ({options.setting.label}) at {emulator.url}", flush=True)
        await stop.wait()


if __name__ == "__main__":
    try:
        uvloop.run(_serve(parse(sys.argv[1:])))
    except (ValueError, OSError, OverflowError, UsageError) as error:
        sys.exit(f"error: {error}")
