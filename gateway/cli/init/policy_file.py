"""Writes a new pool as the text of a commented policy file."""

import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from shlex import quote

from engines import published
from engines.launch.catalog import Target
from engines.launch.command import looks_secret
from gateway.cli.init.pools import SHORT_NGRAM, best_of_each_method, useful_lengths
from policies.settings import Setting

_WIDTH = 100


def render(target: Target, pool: Sequence[Setting], file: str, notes: Sequence[str] = ()) -> str:
    known = bool(target.speedups())
    where = f" on {target.hardware}" if known else ""
    lines = [
        *_comment(
            f"{target.model}{where}: {len(pool)} engine(s) with {target.gpus} GPU(s) each. "
            "draftgate's recipes were checked against vLLM's source, and never run on AMD GPUs."
        ),
        *(line for note in notes for line in ("#", *_comment(f"Note: {note}"))),
        "#",
        f"#   draftgate check {quote(file)}",
        f"#   draftgate serve --config {quote(file)}",
        f"#   draftgate sweep --config {quote(file)} --lengths all --prompts prompts.jsonl",
        "version: 1",
        "",
        *(_published(target) if known else _unpublished(pool)),
        "engines:",
        *(line for at, setting in enumerate(pool) for line in _engine(target, at, setting)),
        "",
        *_launch(target),
        "",
        "routing:",
        "  policy: adaptive       # or least_load, round_robin, static",
        "  objective: throughput  # or latency",
        *_tool_use_rule(pool),
        "",
        "tuning:",
        "  mode: advise  # `auto` restarts engines with better settings; `off` does neither",
        *_candidates(target),
        "",
        "# With no keys, whoever can reach the gateway can use it. It listens on 127.0.0.1:8000.",
        "# auth:",
        '#   api_keys: [{name: app, key: "${APP_KEY}"}]',
        '#   admin_key: "${ADMIN_KEY}"',
    ]
    return "\n".join(lines) + "\n"


def _comment(text: str, indent: str = "") -> list[str]:
    start = f"{indent}# "
    return textwrap.wrap(
        text, _WIDTH, initial_indent=start, subsequent_indent=start, break_on_hyphens=False
    )


def _published(target: Target) -> Iterator[str]:
    yield from _comment(
        f"Published speedups{f' of {target.base}' if target.base else ''} over a plain engine, by "
        "length, averaged over math and code. Other traffic, and another load, will give others. "
        f"Source: {published.CREDIT}."
    )
    speedups = target.speedups()
    for best in best_of_each_method(target):
        own = sorted((s.length, gain) for s, gain in speedups.items() if s.method == best.method)
        figures = "  ".join(f"{length}: {gain:.2f}x" for length, gain in own)
        yield f"#   {best.method:6} {figures or 'not measured'}"


def _unpublished(pool: Sequence[Setting]) -> Iterator[str]:
    if any(each.speculates and each.method != "ngram" for each in pool):
        yield "# Not measured: no figures are published for this drafter. `sweep` gives your own."
        return
    yield from _comment(
        "No figures are published for this model. N-gram lookup needs no draft checkpoint, and "
        "pays where answers copy from their prompts. If the model has a trained drafter, give it "
        "to `draftgate init --draft-model`."
    )
    if list(pool) == [Setting()]:
        yield "# There is room for one engine only. To try n-gram lookup on it, add:"
        yield f"#   speculative: {_inline(SHORT_NGRAM)}"


def _tool_use_rule(pool: Sequence[Setting]) -> Iterator[str]:
    names = [f"engine-{at}" for at, each in enumerate(pool, 1) if each.method == "ngram"]
    if not names:
        return
    action = f"bar: [{', '.join(names)}]" if len(names) < len(pool) else "max_length: 0"
    yield "  # N-gram lookup is reported to corrupt some models' tool calls. If it does yours, add:"
    if len(names) == len(pool) and not pool[0].live:
        yield "  # `live_length: true` to each engine, and"
    yield "  # rules:"
    yield f"  #   - {{workloads: [tool_use], {action}}}"


def _engine(target: Target, index: int, setting: Setting) -> Iterator[str]:
    first = index * target.gpus
    # Not named after its setting, which the tuner may change.
    yield f"  - name: engine-{index + 1}"
    yield f"    model: {_scalar(target.model)}"
    yield f"    gpus: {list(range(first, first + target.gpus))}"
    if config := setting.to_config():
        if setting.live:
            yield "    live_length: true  # each step drafts from 0 to num_speculative_tokens"
        yield "    speculative:"
        yield from (f"      {key}: {_scalar(value)}" for key, value in config.items())
    else:
        yield "    # Plain: what speculation has to beat."


def _launch(target: Target) -> Iterator[str]:
    yield "# For every engine. `gpus` sets HIP_VISIBLE_DEVICES and --tensor-parallel-size."
    yield "launch:"
    if "--trust-remote-code" in target.args:
        yield "  # --trust-remote-code runs Python from the model's repository, which it needs."
    if not all(re.fullmatch(r"[\w./=:,+-]+", word, re.ASCII) for word in target.args):
        yield "  args:"
        yield from (f"    - {_scalar(word)}" for word in target.args)
    elif target.args:
        yield "  args: >-"
        yield from (f"    {flag}" for flag in re.split(r" (?=--)", " ".join(target.args)))
    else:
        yield "  # args: --max-model-len 32768 --enable-auto-tool-choice --tool-call-parser hermes"
    yield "  env:  # AITER is AMD's library of kernels"
    for name, value in target.env.items():  # a secret stays in the environment
        yield f"    {name}: " + (f'"${{{name}}}"' if looks_secret(name) else _scalar(value))


def _candidates(target: Target) -> Iterator[str]:
    yield "  # What the gateway may advise or try. Plain is always among them."
    yield "  candidates:"
    for method in target.methods:
        config = method.setting(1).to_config() or {}
        del config["method"], config["num_speculative_tokens"]
        yield f"    - method: {method.name}"
        yield from (f"      {key}: {_scalar(value)}" for key, value in config.items())
        yield f"      lengths: {useful_lengths(method)}"


def _inline(setting: Setting) -> str:
    config = setting.to_config() or {}
    return "{" + ", ".join(f"{key}: {_scalar(value)}" for key, value in config.items()) + "}"


def _scalar(value: object) -> str:
    """As YAML that the policy file's reader turns back into `value`."""
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z/][\w./-]*", value, re.ASCII)
    if is_word and str(value).lower() not in ("true", "false", "null"):
        return str(value)
    return json.dumps(value, ensure_ascii=False).replace("${", "$${")
