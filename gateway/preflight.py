"""Runs the engines' checks on a policy file, and ties each finding to its line."""

import sys
from collections.abc import Collection
from pathlib import Path

from engines.launch import flag_values
from engines.preflight.findings import ERROR, NOTE, WARNING, Finding, Level
from engines.preflight.outputs import Member
from engines.preflight.pool import check_pool
from engines.text import printable
from gateway.config import Config
from gateway.config.document import Document
from gateway.errors import UsageError


def preflight(
    config: Config,
    path: Path | None,
    show: Collection[Level] = (WARNING, NOTE),
    online: bool = False,
    advice: str = "",
) -> None:
    """Print the findings of the levels in `show`, and raise a UsageError that lists every error."""
    members = [
        Member(each.name, each.setting, each.model, None if each.url else config.launch_of(each))
        for each in config.engines
    ]
    try:
        findings = check_pool(members, online=online)
    except ImportError:
        raise UsageError("--online needs the package huggingface-hub; install it") from None
    # A pipe can't be read a second time.
    document = Document(path) if findings and path and path.is_file() else None
    lines = dict.fromkeys((each.level, _describe(each, config, document)) for each in findings)
    for level, line in lines:
        if level in show:
            print(f"{level}: {line}", file=sys.stderr)
    if errors := [line for level, line in lines if level == ERROR]:
        raise UsageError("\nerror: ".join(errors) + advice)


def _describe(finding: Finding, config: Config, document: Document | None) -> str:
    key = _key(finding, config)
    dotted = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in key)[1:]
    place = f"{document.path}:{document.line(key)}: " if document else ""
    return printable(f"{place}{dotted}: {finding.message}")


def _key(finding: Finding, config: Config) -> tuple[str | int, ...]:
    """Flags and variables stand in the engine's own entry, or in `launch` for all engines."""
    index, engine = next(
        (at, each) for at, each in enumerate(config.engines) if each.name == finding.engine
    )
    match finding.key:
        case ("command",):
            return "launch", "command"
        case ("args", flag):
            shared = flag_values(config.launch.args, flag) is not None
            own = flag_values(engine.args, flag) is not None
            return ("launch", "args") if shared and not own else ("engines", index, "args")
        case ("env", name) if name not in engine.env:
            return "launch", "env", name
    return "engines", index, *finding.key
