"""`draftgate simulate`"""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from engines.files import printable
from engines.simulator import pools
from engines.simulator.assumptions import DEFAULT, Assumptions, CurveKind
from engines.simulator.baselines import BASELINES
from engines.simulator.profiles import profile, vllm_method
from engines.simulator.reports import RunStats, combine
from engines.simulator.simulation import Simulation
from engines.simulator.traffic import HOUR, Conversations, Traffic, typical_prompts
from engines.sweep.reading import names_a_sweep, read_measurements
from gateway.cli.console import columns
from gateway.cli.demo.pool import find_target
from gateway.cli.simulate.prompts import own_mix, parse_mix, read_prompts
from gateway.cli.simulate.traces import read_trace
from gateway.errors import UsageError
from policies.requests import WORKLOADS, canonical_name
from policies.settings import PLAIN, Setting

POLICIES = ("round_robin", "least_load", "adaptive", *BASELINES)
MAX_ENGINES = 256

_COMPARED = ["round_robin", "least_load", "adaptive", "ideal"]
_USERS, _REQUESTS = 32, 10_000
_PERCENTILES = (50, 90, 95, 99)
_EXCLUDED = {
    "--trace": ("--users", "--rate", "--conversations", "--day"),
    "--day": ("--users", "--rate", "--requests", "--mix"),
}
_BAR = 40  # characters


def simulate(
    target: Annotated[
        str,
        typer.Option(metavar="MODEL", help="A model with published figures, or a sweep's CSV."),
    ] = "google/gemma-4-31B-it",
    pool: Annotated[
        str | None,
        typer.Option(
            help="Settings, such as plain,mtp-4,dflash-live,ngram-5. "
            "The default is one plain engine and the three best published drafters."
        ),
    ] = None,
    policy: Annotated[
        list[str] | None, typer.Option(help=f"One of {', '.join(POLICIES)}. Repeat it to compare.")
    ] = None,
    users: Annotated[
        int | None,
        typer.Option(
            min=1, max=10_000, help=f"Each has one request at a time. {_USERS} by default."
        ),
    ] = None,
    rate: Annotated[
        float | None,
        typer.Option(min=0.01, max=10_000, help="Random arrivals a second, in place of users."),
    ] = None,
    trace: Annotated[
        Path | None,
        typer.Option(help="Replay an Azure CSV, a Mooncake trace or draftgate's request log."),
    ] = None,
    rate_scale: Annotated[
        float | None,
        typer.Option(min=0.001, max=10_000, help="Replay the trace this many times as fast."),
    ] = None,
    whole_day: Annotated[
        bool, typer.Option("--day", help="A day of 1 to 256 users an engine, whose mix shifts.")
    ] = False,
    requests: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=100_000_000,
            help=f"For each policy, from a cold start. {_REQUESTS:,} by default, or a whole trace.",
        ),
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="JSON Lines of requests, for the real classifier.")
    ] = None,
    mix: Annotated[
        str | None, typer.Option(help="Shares of workloads, such as code=3,chat=1.")
    ] = None,
    conversations: Annotated[
        bool, typer.Option("--conversations", help="Send long multi-turn conversations.")
    ] = False,
    curve: Annotated[
        CurveKind, typer.Option(help="A step's time bends as a GPU's does, or is a straight line.")
    ] = CurveKind.BENT,
    load_curve: Annotated[
        float, typer.Option(min=0.1, max=10, help="Scales how much steps slow under load.")
    ] = 1.0,
    seed: int = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Compare routing policies on simulated MI300X engines, in virtual time."""
    given = {
        "--users": users, "--rate": rate, "--requests": requests, "--mix": mix,
        "--conversations": conversations, "--trace": trace, "--rate-scale": rate_scale,
        "--day": whole_day,
    }  # fmt: skip
    _check_together([flag for flag, value in given.items() if value])
    sweep = read_measurements(Path(target)) if names_a_sweep(target) else ()
    model = sweep[0].target if sweep else find_target(target).model
    assumptions = replace(DEFAULT, curve=curve, load_factor=load_curve, sweep=sweep)
    if sweep and (curve, load_curve) != (DEFAULT.curve, DEFAULT.load_factor):
        raise UsageError("a sweep has its own step times; leave out --curve and --load-curve")
    if pool is None:
        pool = ",".join(setting.label for setting in pools.mixed(model, 4, sweep))
    settings = _parse_pool(model, pool, assumptions)
    names = list(dict.fromkeys(map(_parse_policy, policy or _COMPARED)))
    known = read_prompts(prompts) if prompts else typical_prompts()
    shares = parse_mix(mix, known) if mix is not None else own_mix(known)
    shape = Conversations(pause=2.0) if conversations else None
    recorded = read_trace(trace, requests) if trace else None
    if whole_day and (missing := set(WORKLOADS) - shares.keys()):
        raise UsageError(f"--day needs --prompts of every workload, and {min(missing)} has none")

    def run(name: str) -> RunStats:
        traffic = Traffic(known, shares, conversations=shape, seed=seed)
        options: dict[str, Any] = {"assumptions": assumptions, "learning": name == "adaptive"}
        simulation = Simulation(model, settings, traffic, policy=name, seed=seed, **options)
        if recorded:
            return simulation.replay(recorded, rate_scale or 1.0)
        if whole_day:
            return combine(simulation.run_day())
        simulation.set_users(0 if rate else users or _USERS)
        simulation.set_rate(rate or 0.0)
        return simulation.run(requests or _REQUESTS)

    reports = {name: run(name) for name in names}
    seen = (answer.workload for report in reports.values() for answer in report.answers)
    workloads = sorted(set(seen)) if recorded else list(shares)
    labels = [setting.label for setting in settings]
    if as_json:
        found: dict[str, Any] = {"simulated": True, "target": model, "pool": labels}
        if recorded:
            found["requests"] = len(recorded)
            found["trace"] = {"skipped": recorded.skipped, "seconds": recorded.seconds}
            found["trace"]["rate_scale"] = rate_scale or 1.0
        found["policies"] = {name: _figures(report, workloads) for name, report in reports.items()}
        print(json.dumps(found))
        return
    if recorded:
        load = f"{len(recorded):,} requests recorded over {recorded.seconds:,.0f} s"
        load += f", at {rate_scale:g} times their rate" if rate_scale else ""
        load += f"; {recorded.skipped:,} without token counts left out" if recorded.skipped else ""
    elif whole_day:
        load = f"a day of 1 to 256 users an engine, with hours of {HOUR:g} s"
    else:
        load = f"{rate:g} requests a second" if rate else f"{users or _USERS} users"
        load += f"; {requests or _REQUESTS:,} requests a policy"
    basis = "your sweep" if sweep else "published figures"
    print(f"SIMULATED, from {basis} and assumptions: {printable(model)}")
    if sweep:
        most = max(row.load.batch for row in sweep if row.load)
        print(f"It measured up to {most} requests an engine; step times beyond are extrapolated.")
    print(f"{', '.join(labels)}; {load}\n")
    print(_comparison(reports), _chart(reports, bool(recorded or rate)), sep="\n\n")
    if "adaptive" in reports:
        print("\nWhere adaptive sent each workload:")
        print(_weights(reports["adaptive"], settings, workloads))


def _check_together(given: list[str]) -> None:
    for flag in given:
        for other in _EXCLUDED.get(flag, ()):
            if other in given:
                raise UsageError(f"{flag} decides the traffic, so it can't go with {other}")
    if "--rate-scale" in given and "--trace" not in given:
        raise UsageError("--rate-scale needs --trace")


def _parse_policy(text: str) -> str:
    if (name := canonical_name(text)) not in POLICIES:
        raise UsageError(f"cannot simulate the policy {text!r}; use {', '.join(POLICIES)}")
    return name


def _parse_pool(model: str, text: str, assumptions: Assumptions) -> list[Setting]:
    labels = text.lower().replace("eagle-3", "eagle3").replace(",", " ").split()
    if not 0 < len(labels) <= MAX_ENGINES:
        raise UsageError(f"--pool takes 1 to {MAX_ENGINES} settings, such as plain,dflash-7")
    return [_parse_setting(model, label, assumptions) for label in labels]


def _parse_setting(model: str, label: str, assumptions: Assumptions) -> Setting:
    """A live setting without a length gets the longest that was measured."""
    if label == PLAIN:
        return Setting()
    found = re.fullmatch(
        r"(.+?)(-live)?(?:-0*([1-9][0-9]{0,8}))?", label.replace("n-gram", "ngram")
    )
    if not found or found[1] == PLAIN or not (found[2] or found[3]):
        forms = "plain, METHOD-LENGTH as in mtp-3, METHOD-live or METHOD-live-LONGEST"
        raise UsageError(f"--pool: {label!r} is none of {forms}")
    setting = Setting(vllm_method(found[1]), int(found[3] or 0), live=bool(found[2]))
    try:
        return replace(setting, length=profile(model, setting, assumptions).length)
    except ValueError as error:
        raise UsageError(f"--pool: {error}") from None


def _figures(report: RunStats, workloads: list[str]) -> dict[str, Any]:
    return {
        "requests": len(report.answers),
        "seconds": report.seconds,
        "output_tokens": report.tokens,
        "tokens_per_second": report.tokens_per_second,
        "requests_per_second": report.requests_per_second,
        "tokens_per_request_second": report.tokens_per_request_second,
        "time_to_first_token": {f"p{p}": report.time_to_first_token(p) for p in _PERCENTILES},
        "time_per_token": {f"p{p}": report.time_per_token(p) for p in _PERCENTILES},
        "weights": {workload: report.weights(workload) for workload in workloads},
    }


def _comparison(reports: dict[str, RunStats]) -> str:
    base = "least_load" if "least_load" in reports else next(iter(reports))
    rows = [["policy", "tokens/s", f"× {base}", "TTFT, ms", "TPOT, ms"]]
    rows.append(["", "", "", "p50 / p99", "p50 / p99"])
    for name, report in reports.items():
        speed = report.tokens_per_second
        first = " / ".join(f"{report.time_to_first_token(p) * 1000:,.0f}" for p in (50, 99))
        each = " / ".join(f"{report.time_per_token(p) * 1000:.1f}" for p in (50, 99))
        ratio = speed / reports[base].tokens_per_second
        rows.append([name, f"{speed:,.0f}", f"{ratio:.3f}", first, each])
    return columns(rows)


def _chart(reports: dict[str, RunStats], open_loop: bool) -> str:
    """Where arrivals are given, every policy that keeps up has the same throughput."""
    unit = "tokens/s for each open request" if open_loop else "tokens/s"
    speeds = {
        name: report.tokens_per_request_second if open_loop else report.tokens_per_second
        for name, report in reports.items()
    }
    best, width = max(speeds.values()), max(map(len, speeds))
    return "\n".join(
        f"{name:{width}}  {'█' * round(_BAR * speed / best):{_BAR}}"
        f"  {speed:,.{int(open_loop)}f} {unit}"
        for name, speed in speeds.items()
    )


def _weights(report: RunStats, settings: list[Setting], workloads: list[str]) -> str:
    weights = [report.weights(workload) for workload in workloads]
    rows = [["engine", *(repr(workload)[1:-1] for workload in workloads)]]
    for index, setting in enumerate(settings):
        shares = (f"{shares.get(f'engine-{index}', 0):.0%}" for shares in weights)
        rows.append([setting.label, *shares])
    return columns(rows)
