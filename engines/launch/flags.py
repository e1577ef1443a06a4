"""Reads `vllm serve` arguments as vLLM's own parser does.

A flag has many spellings: `--tensor_parallel_size=2`, `--tensor-par 2`, `-tp 2`, or a key in a
`--config` file. `parse` gives each flag its full name, so that nothing else deals with spelling.
The rules are those of `FlexibleArgumentParser` in vLLM 0.32 and 0.35, which a test compares with.
"""

import json
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

Flags = dict[str, list[str]]  # by full name, the words that follow its last use

MAX_CONFIG_BYTES = 1 << 20

_SPEC_KEYS = {
    "--spec-method": "method",
    "--spec-model": "model",
    "--spec-tokens": "num_speculative_tokens",
}
SPECULATION = ("--speculative-config", *_SPEC_KEYS)
_UNREACHABLE = (
    *("--uds", "--ssl-keyfile", "--ssl-certfile", "--grpc", "--headless"),
    *("--data-parallel-multi-port-external-lb", "--help"),
)
# Flags that draftgate must control, and what a user writes instead.
_OWN = {
    "--model": "use the engine's `model` key",
    "--host": "launched engines listen on 127.0.0.1",
    "--port": "use the engine's `port` key",
    "--api-key": "use the engine's `api_key` key",
}

_ALIASES = {
    "-q": "--quantization",
    "-n": "--nnodes",
    "-h": "--help",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-sc": "--speculative-config",
    "-dc": "--diffusion-config",
    "-ac": "--attention-config",
    "--device-memory-utilization": "--gpu-memory-utilization",
}
_ALSO_READ = """
    --config --served-model-name --max-num-seqs --max-model-len --gpu-memory-utilization --hf-token
    --distributed-executor-backend --device-ids --attention-backend --moe-backend --kernel-config
    --disable-log-stats --enable-per-request-metrics --per-request-spec-decode-metrics
    --dtype --kv-cache-dtype --revision --hf-overrides --tokenizer --chat-template
    --default-chat-template-kwargs --generation-config --override-generation-config
    --logits-processors --reasoning-parser --tool-call-parser --trust-remote-code
    --kv-transfer-config --max-num-active-seqs --scheduler-cls --enforce-eager --cpu-offload-gb
"""
# Every flag that draftgate reads. Only these are recognized when abbreviated.
KNOWN = frozenset(
    [*_OWN, *SPECULATION, *_UNREACHABLE, *_ALIASES, *_ALIASES.values(), *_ALSO_READ.split()]
)

_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=.*)?", re.S)
# YAML's folding leaves a space, not a line break, after a shell's backslash. Web pages indent
# with no-break spaces.
_PASTED = re.compile(
    r"""('[^']*'|"(?:\\.|[^"\\])*")|\\[ \t]*\r?\n|(?<!\S)\\(?!\S)|(\\.)|(\N{NO-BREAK SPACE})"""
)
_SHELL = re.compile(r"#|[|&;]+|\d?>.*|\\|--")


def split(line: str) -> list[str]:
    """The words of a line as a shell would find them, though it was pasted over several lines."""
    return shlex.split(
        _PASTED.sub(lambda match: match[1] or match[2] or " " * bool(match[3]), line)
    )


def parse(args: Sequence[str], config_file: str = "") -> Flags:
    """`config_file` is the text of the file that `--config` names."""
    flags: Flags = {}
    dotted: dict[str, dict[str, Any]] = {}
    for spelled, values in uses([*words_of(config_file), *args]):
        flag, *keys = spelled.split(".")
        if keys:
            holder = dotted.setdefault(flag, {})
            for key in keys[:-1]:
                if type(holder.get(key)) is not dict:
                    holder[key] = {}
                holder = holder[key]
            holder[keys[-1]] = _json_or_text(" ".join(values))
        elif flag.startswith("--no-"):
            flags.pop(full_name(flag.replace("no-", "", 1)), None)
        else:
            flags[full_name(flag)] = values
    # Dotted keys replace the flag's JSON, wherever they stand.
    return flags | {full_name(flag): [json.dumps(keys)] for flag, keys in dotted.items()}


def full_name(flag: str) -> str:
    meanings = _meanings(flag)
    flag = meanings[0] if len(meanings) == 1 else flag
    return _ALIASES.get(flag, flag)


def text(flags: Flags, flag: str) -> str:
    """A flag's value, which is empty where it is left out."""
    return " ".join(flags.get(flag, ()))


def number(flags: Flags, flag: str) -> int | None:
    try:
        return int(text(flags, flag))
    except ValueError:
        return None


def member(flags: Flags, flag: str, key: str) -> Any:
    """One key of a flag that takes JSON."""
    value = _json_or_text(text(flags, flag))
    return value.get(key) if isinstance(value, dict) else None


def speculation(flags: Flags) -> dict[str, Any]:
    """The speculative config that vLLM would make of them. Raises ValueError."""
    config = _json_or_text(text(flags, "--speculative-config") or "{}")
    if config in (None, "None"):
        config = {}
    if not isinstance(config, dict):
        raise ValueError("--speculative-config takes a JSON object; put it in single quotes")
    config = {key.replace("-", "_"): value for key, value in config.items()}
    for flag in flags.keys() & _SPEC_KEYS.keys():
        if (key := _SPEC_KEYS[flag]) in config:
            raise ValueError(f"{flag} and the speculative config both set `{key}`; keep one")
        config[key] = text(flags, flag)
    return config


def file_without(config_file: str, flags: Collection[str]) -> str:
    """The text of a `--config` file without these flags."""
    keys = yaml.safe_load(config_file) or {}
    kept = {key: value for key, value in keys.items() if without([f"--{key}"], flags)}
    return config_file if kept == keys else yaml.safe_dump(kept, sort_keys=False)


def without(args: Sequence[str], flags: Collection[str]) -> list[str]:
    kept, dropping = [], False
    for word in args:
        if _FLAG.fullmatch(word):
            dropping = any(flag in flags for flag in parse([word]))
        if not dropping:
            kept.append(word)
    return kept


def check(args: Sequence[str]) -> None:
    """Raise ValueError if an engine with these arguments could not serve through the gateway.

    No message quotes a value, which may be a key.
    """
    for at, word in enumerate(args, 1):
        if _SHELL.fullmatch(word.strip()) or word.isspace():
            raise ValueError(f"argument {at} is meant for a shell, and none runs these; remove it")
        if re.match(r"[–—−]+-?[a-z]", word):
            raise ValueError(f"argument {at} starts with a typographic dash; write `--`")
        if not _FLAG.fullmatch(word) and re.match(r"\s*--[a-z]|-[a-z]{1,3}\s", word):
            raise ValueError(f"argument {at} holds a flag and a space; list each word by itself")
    if args and not _FLAG.fullmatch(args[0]):
        raise ValueError("start with a flag; draftgate writes `vllm serve MODEL` itself")
    for spelled, _ in uses(args):
        if len(meanings := _meanings(flag := spelled.partition(".")[0])) > 1:
            raise ValueError(f"{flag} could mean {' or '.join(meanings[:3])}; write it in full")
    _refuse(parse(args))


def read_config_file(args: Sequence[str], missing_ok: bool = False) -> str:
    """The text of the file that `--config` names, if any. Raises ValueError."""
    named = [values for flag, values in uses(args) if full_name(flag) == "--config"]
    if not named:
        return ""
    # vLLM accepts `--config=FILE` and `--conf FILE`, and then never reads the file.
    if len(named) > 1 or "--config" not in args or len(named[0]) != 1:
        raise ValueError("vLLM reads one file, and only if it is written as `--config FILE`")
    path = Path(named[0][0]).absolute()
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES or path.suffix not in (".yaml", ".yml"):
            raise ValueError("it must be a .yaml or .yml file of at most 1 MiB")
        contents = data.decode()  # as vLLM reads it
        if not isinstance(yaml.safe_load(contents), dict):
            raise ValueError("expected keys and values, like `max-num-seqs: 64`")
        _refuse(parse((), contents), own={})  # `Launch` sees to those
    except OSError as error:
        if missing_ok and isinstance(error, FileNotFoundError):
            return ""
        fix = "vLLM looks for it from the working directory, and draftgate must read it too"
        raise ValueError(f"--config {path}: {error.strerror}; {fix}") from None
    except (yaml.YAMLError, UnicodeError, RecursionError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f":{mark.line + 1}" if mark else ""
        raise ValueError(f"--config {path}{line}: not valid YAML in UTF-8") from None
    except ValueError as error:
        raise ValueError(f"--config {path}: {error}") from None
    return contents


def _refuse(flags: Flags, own: Mapping[str, str] = _OWN) -> None:
    for flag, values in flags.items():
        if flag in own:
            raise ValueError(f"draftgate sets {flag} itself; {own[flag]}")
        if flag in _UNREACHABLE and values != ["None"]:  # which is how vLLM gets a file's `null`
            raise ValueError(
                f"with {flag}, the engine would not serve plain HTTP on its port, where the "
                "gateway reaches it; remove the flag"
            )


def uses(args: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each flag as it was typed but for underscores, with the words after it."""
    found: list[tuple[str, list[str]]] = []
    for word in args:
        if _FLAG.fullmatch(word):
            spelled, equals, value = word.partition("=")
            if spelled[:2] in _ALIASES and len(spelled) > 2:  # as in `-qfp8`
                spelled, equals, value = word[:2], "=", word[2:]
            flag, dot, keys = spelled.partition(".")
            found.append((flag.replace("_", "-") + dot + keys, [value] if equals else []))
        elif found:
            found[-1][1].append(word)
    return found


def _meanings(flag: str) -> list[str]:
    return [flag] if flag in KNOWN else sorted(each for each in KNOWN if each.startswith(flag))


def words_of(config_file: str) -> Iterator[str]:
    for key, value in (yaml.safe_load(config_file) if config_file else {}).items():
        if value is not False and value != []:
            yield f"--{key}"
        if isinstance(value, dict):
            yield json.dumps(value)
        elif not isinstance(value, bool):
            yield from map(str, value if isinstance(value, list) else [value])


def _json_or_text(value: str) -> Any:
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value
