"""Runs the engines' checks on a policy file, and ties each finding to its line."""

import logging
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path

from engines.files import printable
from engines.launch.flags import parse
from engines.launch.preflight import ERROR, NOTE, WARNING, Finding, Level
from engines.launch.preflight.outputs import PoolEntry
from engines.launch.preflight.pool import check_pool, check_settings
from engines.launch.process import LaunchError, require_command
from gateway.config import Config
from gateway.config.document import Document, shown
from gateway.config.loading import Key, dotted
from gateway.errors import UsageError
from policies.routing.balancing import Rule

log = logging.getLogger("draftgate")

_LENGTH = "num_speculative_tokens"


def preflight(
    config: Config,
    path: Path | None,
    show: Collection[Level] = (WARNING, NOTE),
    online: bool = False,
    advice: str = "",
    tell: Callable[[str], None] = lambda line: print(line, file=sys.stderr),
) -> None:
    """Print the findings of the levels in `show`, and raise a UsageError that lists every error."""
    try:
        found = [*_of_engines(config, online), *_of_candidates(config, online), *_of_rules(config)]
    except ImportError:
        raise UsageError("--online needs the package huggingface-hub; install it") from None
    if why := nothing_to_tune(config):
        found.append(
            (("tuning", "mode"), Finding(WARNING, "", (), f"nothing can be changed: {why}"))
        )
    # A pipe can't be read a second time.
    document = Document(path) if found and path and path.is_file() else None
    lines = dict.fromkeys((each.level, _describe(key, each, document)) for key, each in found)
    for level, line in lines:
        if level in show:
            tell(f"{level}: {line}")
    if errors := [line for level, line in lines if level == ERROR]:
        raise UsageError("\nerror: ".join(errors) + advice)


def checking(load: Callable[[], Config], path: Path | None, skip: bool) -> Callable[[], Config]:
    """`load`, followed by the checks whenever what they look at has changed.

    So a checkpoint that has since been deleted can't keep a revoked key from being applied.
    """
    passed: object = None

    def checked() -> Config:
        nonlocal passed
        config = load()
        if passed != (subject := (config.engines, config.launch, config.tuning.candidates)):
            if not skip:
                advice = "\nTo serve anyway, start the gateway with --skip-checks."
                if passed is None:
                    preflight(config, path, [WARNING], advice=advice)
                else:  # a reload, when standard error is the gateway's log
                    preflight(config, path, [WARNING], advice=advice, tell=log.warning)
            _require_vllm(config)
            passed = subject
        return config

    return checked


def nothing_to_tune(config: Config) -> str | None:
    """Why a mode that changes engines never will, as far as the file shows."""
    tuning, launches = config.tuning, config.launches
    if not tuning.acts or any(engine.kubernetes for engine in config.engines):
        return None
    if not launches:
        return (
            "the tuner changes only engines that the gateway launches or finds with "
            "`kubernetes`, and these are all attached"
        )
    if not tuning.candidates and not any(
        e.setting and e.setting.speculates for e in config.engines
    ):
        return "every engine is plain, and there are no `tuning.candidates`"
    models = [launch.served_models[0] for launch in launches]
    has_peer = len(set(models)) < len(models) or len(launches) < len(config.engines)
    if not has_peer and not any(tuning.spare_for(launch.gpus) for launch in launches):
        return "a model's only engine is tried only on `tuning.spare_gpus`, as many as its `gpus`"
    return None


def _require_vllm(config: Config) -> None:
    for launch in config.launches:
        try:
            require_command(launch)
        except LaunchError as error:
            raise UsageError(f"engine {launch.name} {error}") from None


def _of_engines(config: Config, online: bool) -> Iterator[tuple[Key, Finding]]:
    members = [
        PoolEntry(
            each.name, each.setting, each.model, config.launch_of(each) if each.launched else None
        )
        for each in config.engines
    ]
    for finding in check_pool(members, online=online):
        yield _key(finding, config), finding


def _of_candidates(config: Config, online: bool) -> Iterator[tuple[Key, Finding]]:
    """Check each candidate at its longest, on an engine of each model that it may be tried on."""
    hosts = {launch.model: launch for launch in config.launches}.values()
    trials = [
        replace(host, name=str(index), setting=max(each.settings, key=lambda one: one.length))
        for index, each in enumerate(config.tuning.candidates)
        for host in hosts
        if each.target in (None, host.model, *host.served_models)
    ]
    for finding in check_settings(trials, online=online):
        index, key = int(finding.engine), finding.key[1:]
        if key == (_LENGTH,) and not config.tuning.candidates[index].num_speculative_tokens:
            key = ("lengths",)
        yield ("tuning", "candidates", index, *key), finding


def _of_rules(config: Config) -> Iterator[tuple[Key, Finding]]:
    for index, each in enumerate(config.routing.rules):
        for message in _strandings(config, each.rule):
            yield ("routing", "rules", index), Finding(WARNING, "", (), message)


def _strandings(config: Config, rule: Rule) -> list[str]:
    """How a rule leaves a model no engine, or may: an attached engine can serve any model."""
    served = {launch.name: set(launch.served_models) for launch in config.launches}
    allowed = [engine.name for engine in config.engines if rule.admits(engine.name)]
    covered = {model for name in allowed for model in served.get(name, ())}
    own = [key.models for key in config.auth.api_keys if key.name in rule.keys]
    only = rule.models or ([model for models in own for model in models] if all(own) else [])
    if served.keys() >= set(allowed):
        models = {model for names in served.values() for model in names} - covered
        if stranded := sorted(models.intersection(only or models)):
            return [
                f"it allows no engine of {model}, so the requests that it matches get a 503; "
                "allow one, or limit the rule with `models`"
                for model in stranded
            ]
    others = [
        engine.name
        for engine in config.engines
        if engine.name not in allowed
        and not (engine.name in served and served[engine.name] <= covered)
    ]
    if not rule.pin or only or not others:
        return []
    return [
        "it pins requests for every model, so those for a model that only "
        f"{' or '.join(others[:3])} serves get a 503; limit the rule with `models`"
    ]


def _describe(key: Key, finding: Finding, document: Document | None) -> str:
    place = f"{document.path}:{document.line(key)}: " if document else ""
    safe = tuple(step if isinstance(step, int) else shown(step) for step in key)
    return printable(f"{place}{dotted(safe)}: {finding.message}")


def _key(finding: Finding, config: Config) -> Key:
    """Flags and variables stand in the engine's own entry, or in `launch` for all engines."""
    index, engine = next(
        (at, each) for at, each in enumerate(config.engines) if each.name == finding.engine
    )
    match finding.key:
        case ("command",):
            return "launch", "command"
        case ("args", flag):
            shared = flag in parse(config.launch.args, config.launch.config_file)
            own = flag in parse(engine.args, engine.config_file)
            return ("launch", "args") if shared and not own else ("engines", index, "args")
        case ("env", name) if name not in engine.env:
            return "launch", "env", name
    return "engines", index, *finding.key
