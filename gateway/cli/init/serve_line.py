"""Reads how an engine is started today: a `vllm serve` line, a script with one, or vLLM's YAML."""

import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from math import prod
from pathlib import Path

import yaml
from pydantic import ValidationError

from engines.files import open_text, read_bounded
from engines.launch import flags
from engines.launch.command import PARALLEL_FLAGS, looks_secret
from gateway.config.engines import Speculative
from gateway.errors import UsageError
from policies.settings import Setting

_START = re.compile(r"\bvllm\s+(?:\\\s+)?serve\b|\bvllm\.entrypoints\.openai\.api_server\b")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S | re.ASCII)
_SHELL_OPERATOR = re.compile(r"[|&;]+|[\d&]?>.*|#.*", re.S)
_VARIABLE = re.compile(r"\$[({A-Za-z_@]")
_LEFT_OUT = ("--host", "--port", "--api-key", "--hf-token")
_DEVICES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@dataclass(frozen=True, slots=True)
class Served:
    model: str | None
    gpus: int
    setting: Setting
    args: tuple[str, ...]
    env: dict[str, str]


def read_served(source: str, note: Callable[[str], None]) -> Served:
    try:
        is_file = os.path.exists(source) or not _START.search(source)  # noqa: PTH110 (long names)
        text = _read(Path(source)) if is_file else source
        env, words = _from_shell(text) if _START.search(text) else ({}, _from_yaml(text))
        return _served(words, env, note)
    except ValidationError as error:
        raise UsageError(f"--from: in the speculative config: {error.errors()[0]['msg']}") from None
    except ValueError as error:
        raise UsageError(f"--from: {error}") from None


def _read(path: Path) -> str:
    return open_text(read_bounded(path, flags.MAX_CONFIG_BYTES)).read()


def _from_yaml(text: str) -> list[str]:
    try:
        keys = yaml.safe_load(text)
        if not isinstance(keys, dict) or keys.keys() & {"engines", "apiVersion", "services"}:
            raise ValueError("expected a `vllm serve` line, or the YAML of vLLM's --config")
        return list(flags.words_of(text))
    except (yaml.YAMLError, RecursionError, TypeError):
        raise ValueError("this is neither a `vllm serve` line nor valid YAML") from None


def _from_shell(text: str) -> tuple[dict[str, str], list[str]]:
    """The variables that are set before the command, and its arguments."""
    text = re.sub(r"(?m)^[ \t]*#.*", "", text.replace("\r\n", "\n"))
    before, *commands = _START.split(text)
    if len(commands) != 1:
        raise ValueError(f"expected one `vllm serve` command, and found {len(commands)}")
    # A line break ends the command, unless it is quoted or a flag follows.
    command = re.match(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\\s*|\n\s*-|.)*""", commands[0])
    assert command is not None
    words = flags.split(command[0])
    env: dict[str, str] = {}
    for line in re.sub(r"\\\s*\n", " ", before).splitlines():
        setting_up = shlex.split(line, comments=True)
        if setting_up[:1] == ["export"] or before.rstrip(" \t\\\n").endswith(line.strip()):
            env |= {m[1]: m[2] for m in map(_ASSIGNMENT.fullmatch, setting_up) if m}
    return env, list(takewhile(lambda word: not _SHELL_OPERATOR.fullmatch(word), words))


def _served(words: list[str], env: dict[str, str], note: Callable[[str], None]) -> Served:
    model = words.pop(0) if words and not words[0].startswith("-") else None
    if config := flags.text(flags.parse(words), "--config"):
        words = [*_from_yaml(_read(Path(config))), *flags.without(words, ["--config"])]
    given = flags.parse(words)
    model = model or flags.text(given, "--model") or None
    sizes = {flag: flags.number(given, flag) for flag in PARALLEL_FLAGS if flag in given}
    own = [*_LEFT_OUT, "--model", *flags.SPECULATION]
    if list(sizes) == ["--tensor-parallel-size"]:
        own += sizes  # it follows from `gpus`
    args = flags.without(words, own)
    if left_out := [each for each in (*_LEFT_OUT, *_DEVICES) if each in given or each in env]:
        note(f"{', '.join(left_out)}: left out, since the gateway places and reaches the engines")
    if secrets := [name for name in env if looks_secret(name)]:
        note(f"{', '.join(secrets)}: not written down, and read from the gateway's environment")
    env = {name: value for name, value in env.items() if name not in _DEVICES}
    values = [value for name, value in env.items() if name not in secrets]
    values += [word for flag in given.keys() - set(_LEFT_OUT) for word in given[flag]]
    if any(map(_VARIABLE.search, [model or "", *values])):
        raise ValueError("it uses a shell variable; write the value in its place")
    if not all(size and size > 0 for size in sizes.values()):
        raise ValueError(f"{' and '.join(sizes)} must be a number of GPUs")
    flags.check(args)
    speculative = flags.speculation(given)
    setting = Speculative.model_validate(speculative).setting if speculative else Setting()
    return Served(model, prod(filter(None, sizes.values())), setting, tuple(args), env)
