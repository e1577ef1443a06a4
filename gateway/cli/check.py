"""`draftgate check` and `draftgate plugin`: what engines would be started with, and how."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from textwrap import indent
from typing import Annotated

import typer
from pydantic import ValidationError

from engines.files import printable
from engines.launch.command import with_plugin
from engines.plugin import install
from gateway.cli.console import option
from gateway.config import load_config
from gateway.config.checks import preflight
from gateway.config.document import write_whole
from gateway.config.engines import MAX_LIVE_LENGTH, Speculative
from gateway.errors import UsageError
from gateway.tuning.journal import TuningJournal
from policies.settings import Setting

_MOUNT = "/opt/draftgate"


def check(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A policy file.")],
    online: Annotated[
        bool, typer.Option("--online", help="Ask the model hub about checkpoints not yet here.")
    ] = False,
) -> None:
    """Validate a policy file, and print what it would launch."""
    config = load_config(file)
    if config.classifier.model:
        config.classifier.load()
    preflight(config, file, online=online)
    journal = TuningJournal(config.state_directory, lambda topic, message: None)
    journal.peek()
    for engine in config.engines:
        if pods := engine.kubernetes:
            place = f"namespace {pods.namespace}" if pods.namespace else "the gateway's namespace"
            print(f"{engine.name}: find the pods with {pods.selector} in {place}, port {pods.port}")
        elif engine.url:
            setting = engine.setting.label if engine.setting else "setting not declared"
            print(f"{engine.name}: attach to {engine.url} ({setting})")
            if engine.live_length:
                archive = Path(install.ARCHIVE).absolute()
                variables = config.length_goal([engine.model] if engine.model else []).variables
                steps = instructions(archive, engine.setting, engine.max_num_seqs, variables)
                print(indent(f"# Write the plugin:\ndraftgate plugin\n\n{steps}", "  "))
        else:
            launch = config.launch_of(engine)
            print(f"{engine.name}: launch\n  {launch.display()}")
            for step in journal.history(launch)[-1:] if config.tuning.mode != "off" else ():
                kept = printable(step.setting.label)
                print(f"  # The tuner has kept {kept} for it, in place of {launch.setting.label}.")
    print(f"{file} is valid: {config.routing.policy} routing, tuning {config.tuning.mode}.")


def plugin(
    out: Annotated[Path, option("FILE", "Where to write the plugin.")] = Path(install.ARCHIVE),
    speculative_config: Annotated[
        str | None, option("JSON", "The engine's, with its longest draft length.")
    ] = None,
    max_num_seqs: Annotated[
        int | None, typer.Option(min=1, max=1 << 16, help="The engine's batch limit.")
    ] = None,
) -> None:
    """Write the plugin that changes a running vLLM's draft length, and show how to load it."""
    setting = _setting(speculative_config) if speculative_config else None
    if out.is_dir():
        out /= install.ARCHIVE
    write_whole(out, install.archive())
    print(f"Wrote {printable(str(out))}.\n")
    print(instructions(out.absolute(), setting, max_num_seqs, {}))


def instructions(
    archive: Path, setting: Setting | None, max_num_seqs: int | None, env: Mapping[str, str]
) -> str:
    """How to load the plugin on a host, into a stock image, and on Kubernetes."""
    words = list(install.FLAGS)
    if setting and setting.length:
        config, more = with_plugin(setting, max_num_seqs)
        words = ["--speculative-config", json.dumps(config), *more]
    flags = [shlex.join(words[at : at + 2]) for at in range(0, len(words), 2)]
    variables = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
    path, mounted = shlex.quote(str(archive)), f"{_MOUNT}/{install.ARCHIVE}"
    lines = [
        "# Start vLLM like this, keeping its other flags:",
        " ".join([f"PYTHONPATH={path}", *variables, "vllm serve MODEL \\"]),
        *(f"  {flag} \\" for flag in flags[:-1]),
        f"  {flags[-1]}",
        "",
        "# In a stock vLLM image, use the same flags, and give `docker run`:",
        " -e ".join([f"-v {path}:{mounted}:ro", f"PYTHONPATH={mounted}", *variables]),
        "",
        f"# On Kubernetes, mount this at {_MOUNT}, and set the same variables and flags:",
        f"kubectl create configmap draftgate-plugin --from-file={install.ARCHIVE}={path}",
    ]
    if not setting or not setting.length:
        lines += [
            "",
            "# Unless it runs with --enforce-eager, the engine also needs a capture schedule. To",
            "# get one, give `draftgate plugin` its --speculative-config and --max-num-seqs.",
        ]
    return "\n".join(map(printable, lines))


def _setting(text: str) -> Setting:
    try:
        setting = Speculative.model_validate_json(text).setting
    except ValidationError:
        setting = Setting()
    if not 0 < setting.length <= MAX_LIVE_LENGTH:
        example = '{"method": "ngram", "num_speculative_tokens": 8}'
        raise UsageError(
            "--speculative-config must be JSON with a method and the longest draft length, "
            f"up to {MAX_LIVE_LENGTH}, like '{example}'"
        )
    return setting
