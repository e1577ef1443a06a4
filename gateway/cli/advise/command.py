import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from engines.files import printable
from engines.sweep.reading import Results, lacks_checkpoint, read_results
from gateway.cli.advise.benchmarks import holds_json, read_benchmarks
from gateway.cli.advise.engines import from_engines
from gateway.cli.observing import options
from gateway.cli.remote import AdminKeyFile, Remote
from gateway.config import Config, EngineConfig, load_config
from gateway.config.schema import MAX_ENGINES
from gateway.errors import UsageError
from gateway.tuning.replies import assign, joined, reply
from policies.planning import sweeps
from policies.requests import canonical_name


def advise(
    more: options.More = None,
    results: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE...", help="A sweep's CSV, or the JSON of `vllm bench serve`."),
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model, where there are several.")
    ] = None,
    gateway: Annotated[
        str | None, typer.Option(metavar="URL", help="A running gateway, to advise from.")
    ] = None,
    engine: options.Engines = None,
    seconds: options.Seconds = None,
    prometheus: options.Prometheus = None,
    since: options.Since = None,
    until: options.Until = None,
    match: options.Match = None,
    engines: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_ENGINES, metavar="N", help="The number of engines to plan."),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="With --results: the policy file's engines and SLO."),
    ] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="With --results: requests at a time on one engine."),
    ] = None,
    mix: Annotated[
        str | None,
        typer.Option(metavar="code=3,chat=1", help="With --results: shares of the workloads."),
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="TOKENS", help="With --results: KV cache that a request needs."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    admin_key_file: AdminKeyFile = None,
) -> None:
    """Recommend a setting for each engine: from benchmarks, a gateway, or engines' /metrics."""
    urls = [*engine, *(more or ())] if engine else []
    look = options.Look(urls, seconds, prometheus, since, until, match)
    if sum(map(bool, (results, gateway, look))) != 1 or (more and not (results or engine)):
        raise UsageError("give either --results CSV or --gateway URL, or --engine or --prometheus")
    if not results and (config or concurrency or mix or context):
        flags = "--config, --concurrency, --mix and --context"
        raise UsageError(f"{flags} are for --results; running engines show their own")
    if results:
        found = _read([*results, *map(Path, more or ())], target)
        constraints = sweeps.Constraints(1, concurrency, _mix(mix, found), context)
        advice = _from_sweep(found, constraints, engines, load_config(config) if config else None)
    elif gateway:
        with Remote(gateway, admin_key_file) as remote:
            route = "/admin/advice" + (f"?engines={engines}" if engines else "")
            advice = _of_model(remote.get(route, "pool"), target)
    elif engines:
        raise UsageError("--engines N is for --results and --gateway")
    else:
        advice = _of_model(from_engines(look), target)
    print(json.dumps(advice, indent=2) if as_json else _in_words(advice))


def _read(paths: list[Path], target: str | None) -> Results:
    if all(map(holds_json, paths)):
        return read_benchmarks(paths, target)
    if len(paths) > 1:
        raise UsageError("--results takes one CSV, or any number of .json files")
    return read_results(paths[0], target)


def _from_sweep(
    found: Results, constraints: sweeps.Constraints, engines: int | None, config: Config | None
) -> dict[str, Any]:
    entries = _entries(config, found.target) if config else []
    endpoints = [entry for entry in entries if not entry.discover]
    if not engines and len(endpoints) < len(entries):
        raise UsageError("the policy file discovers its engines, so give their number: --engines N")
    constraints = replace(constraints, engines=engines or len(endpoints) or 1)
    if config:
        slo = config.tuning.mean_slo(config.slo_on([e.model for e in config.engines if e.model]))
        constraints = replace(constraints, slo=slo, min_gain=config.tuning.min_gain)
    live = tuple(entry.setting for entry in entries if entry.setting and entry.setting.live)
    constraints = replace(constraints, live=live if len(live) == len(entries) else ())
    present = tuple(entry.setting for entry in entries if entry.setting)
    constraints = replace(constraints, present=present if len(present) == len(entries) else ())
    advice = sweeps.advise(found.points, constraints)
    remarks = [
        f"The file names no draft checkpoint for {setting.label}: add its `model`."
        for setting in dict.fromkeys(advice.pool)
        if lacks_checkpoint(setting)
    ]
    advice = replace(advice, reasons=[*advice.reasons, *found.remarks, *remarks])
    changes = assign(advice.pool, entries)
    return reply(found.target, advice, changes, entries)


def _entries(config: Config, target: str) -> list[EngineConfig]:
    named = [entry for entry in config.engines if (entry.model or "").lower() == target.lower()]
    if found := named or [entry for entry in config.engines if not entry.model]:
        return found
    if len({entry.model for entry in config.engines}) > 1:
        raise UsageError(f"the policy file has no engine of {target!r}")
    return list(config.engines)  # it may be served from a folder, or under another name


def _mix(text: str | None, found: Results) -> dict[str, float] | None:
    if text is None:
        return None
    known, mix = sorted({point.workload for point in found.points}), {}
    for part in text.split(","):
        name, _, number = part.partition("=")
        try:
            share = float(number.strip().removesuffix("%") or 1)
        except ValueError:
            share = math.nan
        if not 0 <= share < 1e9:
            raise UsageError(f"--mix: {part!r} has no share; write it like code=3,chat=1")
        if canonical_name(name) not in known:
            raise UsageError(f"--mix: the file has no workload {name!r}, only {known}")
        mix[canonical_name(name)] = share
    if not any(mix.values()):
        raise UsageError("--mix: give at least one workload a share above 0")
    return mix


def _of_model(advice: dict[str, Any], target: str | None) -> dict[str, Any]:
    if target is None:
        return advice
    models: list[dict[str, Any]] = advice.get("models", [])
    name = f"/{target.strip()}".lower()
    if own := [each for each in models if f"/{each['model']}".lower().endswith(name)]:
        return joined(own, "") if len(own) > 1 else own[0]
    raise UsageError(f"there is no model {target!r}, only {[m['model'] for m in models]}")


def _in_words(advice: dict[str, Any]) -> str:
    """Several models, or settings of one, each get a paragraph."""
    parts = advice.get("models", [])
    titled = [(f"{each['model']}: ", each) for each in parts] if len(parts) > 1 else [("", advice)]
    lines = []
    for title, each in titled:
        guess = not (each["confident"] or "direction" in each)
        lines += [title + each["summary"], *["This is a best guess."] * guess, ""]
        lines += [*(f"- {reason}" for reason in each["reasons"]), ""]
    lines += advice["change"].split("\n")
    return "\n".join(map(printable, lines)).rstrip()
