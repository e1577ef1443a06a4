"""Live length against every fixed length, on a real engine that has the plugin.

    python -m loadtests.plugin.engine URL           an engine that is running
    python -m loadtests.plugin.engine policy.yaml   launches the file's live engines, side by side

A phase is one kind of prompt at one number of users. In each round and phase, the same greedy
requests are served live and at each pinned length, in an order that rotates. The rule learns
nothing while a length is pinned, and gets no hints, so each live run starts from another phase.
Engines that are done first go on with more rounds, so that the host stays equally busy.
Nothing else should be using the engine. Set VLLM_API_KEY if it has a key.
"""

import argparse
import asyncio
import os
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

import httpx

from engines.launch.command import Launch
from engines.launch.process import LaunchError, free_port, local_url, running
from engines.plugin.protocol import ROUTE
from gateway.cli.demo.prompts import draw_prompt
from gateway.config import load_config
from gateway.errors import UsageError
from policies.requests import CHAT, CODE

KINDS = ("copying", "chat")
TARGET = 0.95  # of each phase's best fixed length

Phase = tuple[str, int]  # the kind of prompt, and the users
Arm = int | None  # a pinned length, or live
Runs = dict[Phase, dict[Arm, list["Run"]]]  # by round


@dataclass(frozen=True, slots=True)
class Run:
    seconds: float
    tokens: int
    answers: list[str]
    length: float  # the mean over its steps


def copying_prompt(rng: Random) -> list[dict[str, Any]]:
    """Asked for an edit, a model small enough for a CPU writes new code instead of copying."""
    while not (row := draw_prompt(CODE, rng)).copies:
        pass
    source = row.request["messages"][0]["content"].partition("\n")[2]
    return [{"role": "user", "content": f"Repeat this code exactly.\n{source}"}]


class RealEngine:
    def __init__(self, http: httpx.AsyncClient, model: str) -> None:
        self._http, self._model = http, model

    async def control(self, **options: Any) -> dict[str, Any]:
        reply = await self._http.post(ROUTE, json=options)
        if reply.is_error:
            raise SystemExit(f"{ROUTE} answered {reply.status_code}: {reply.text[:300]}")
        status: dict[str, Any] = reply.json()
        return status

    async def run(self, arm: Arm, prompts: list[Any], max_tokens: int) -> Run:
        before, start = await self.control(length=arm), time.perf_counter()
        replies = await asyncio.gather(*(self._ask(prompt, max_tokens) for prompt in prompts))
        seconds, after = time.perf_counter() - start, await self.control()
        pairs = zip(before["lengths"], after["lengths"], strict=True)
        steps = {new["length"]: new["steps"] - old["steps"] for old, new in pairs}
        return Run(
            seconds,
            sum(reply["usage"]["completion_tokens"] for reply in replies),
            [reply["choices"][0]["message"]["content"] for reply in replies],
            sum(length * n for length, n in steps.items()) / max(sum(steps.values()), 1),
        )

    async def _ask(self, messages: Any, max_tokens: int) -> Any:
        request = {"model": self._model, "messages": messages, "max_tokens": max_tokens}
        reply = await self._http.post("/v1/chat/completions", json=request | {"temperature": 0})
        return reply.raise_for_status().json()


async def measure(url: str, key: str | None, flags: argparse.Namespace, due: set[str]) -> Runs:
    """`due` holds the URLs of the engines that have not yet had all their rounds."""
    async with httpx.AsyncClient(
        base_url=url,
        headers={"authorization": f"Bearer {key}"} if key else {},
        limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
        timeout=600,
        trust_env=False,
    ) as http:
        engine = RealEngine(http, (await http.get("/v1/models")).json()["data"][0]["id"])
        offered = [row["length"] for row in (await engine.control(length=None))["lengths"]]
        arms: list[Arm] = [None, *(flags.lengths or offered)]
        runs: Runs = defaultdict(lambda: defaultdict(list))
        rng = Random(flags.seed)
        try:
            for number in count(-flags.warm_up):
                if number == flags.rounds:
                    due.remove(url)
                if number >= flags.rounds and not due:
                    break
                for phase in [(kind, users) for users in flags.users for kind in KINDS]:
                    prompts = _prompts(*phase, rng)
                    await engine.run(0, prompts, 1)  # so that every arm finds them in the cache
                    turn = 2 * number % len(arms)
                    for arm in arms[turn:] + arms[:turn] if number >= 0 else [None]:
                        run = await engine.run(arm, prompts, flags.max_tokens)
                        if number >= 0:
                            runs[phase][arm].append(run)
                        took = f"{run.seconds:.2f} s at length {run.length:.1f}"
                        print(url, number + 1, *phase, _name(arm), took, file=sys.stderr)
        finally:
            await engine.control(length=None)
    return runs


def _prompts(kind: str, users: int, rng: Random) -> list[Any]:
    if kind == "copying":
        return [copying_prompt(rng) for _ in range(users)]
    return [draw_prompt(CHAT, rng).request["messages"] for _ in range(users)]


def _name(arm: Arm) -> str:
    return "live" if arm is None else str(arm)


def _speed(runs: list[Run]) -> float:
    return sum(run.tokens for run in runs) / sum(run.seconds for run in runs)


def _by_round(runs: list[Run], other: list[Run]) -> str:
    ratios = [_speed([a]) / _speed([b]) for a, b in zip(runs, other, strict=True)]
    return f"{min(ratios):.2f} to {max(ratios):.2f}"


def report(runs: Runs) -> bool:
    """Prints tokens a second, and returns whether the targets were met."""
    arms = list(next(iter(runs.values())))
    fixed = [arm for arm in arms if arm is not None]
    rounds = range(len(next(iter(runs.values()))[None]))
    overall = {
        arm: [
            Run(
                sum(phase[arm][n].seconds for phase in runs.values()),
                sum(phase[arm][n].tokens for phase in runs.values()),
                [],
                sum(phase[arm][n].length for phase in runs.values()) / len(runs),
            )
            for n in rounds
        ]
        for arm in arms
    }
    rows = {f"{kind}, {users} at once": phase for (kind, users), phase in runs.items()}
    print(
        f"| phase | {' | '.join(map(_name, arms))} | mean length | live / best fixed | by round |"
    )
    print(f"|---|{'--:|' * (len(arms) + 3)}")
    met = True
    for name, row in (rows | {"overall": overall}).items():
        best = row[max(fixed, key=lambda arm: _speed(row[arm]))]
        ratio = _speed(row[None]) / _speed(best)
        met &= ratio > 1 if name == "overall" else ratio >= TARGET
        speeds = " | ".join(f"{_speed(row[arm]):.1f}" for arm in arms)
        length = sum(run.length for run in row[None]) / len(rounds)
        print(f"| {name} | {speeds} | {length:.1f} | {ratio:.3f} | {_by_round(row[None], best)} |")
    equal = [
        ours == theirs
        for phase in runs.values()
        for live, pinned in zip(phase[None], phase[min(fixed)], strict=True)
        for ours, theirs in zip(live.answers, pinned.answers, strict=True)
    ]
    answers = f"{sum(equal)} of {len(equal)} live answers equal those at length {min(fixed)}"
    print(f"\n{len(rounds)} rounds. {answers}.")
    return met


async def compare(flags: argparse.Namespace) -> bool:
    if "://" in flags.source:
        key = os.environ.get("VLLM_API_KEY")
        return report(await measure(flags.source, key, flags, {flags.source}))
    launches = [each for each in load_config(Path(flags.source)).launches if each.setting.live]
    launches = [each for each in launches if each.name in (flags.only or [each.name])]
    if not launches:
        raise UsageError(f"{flags.source} launches no such engine with `live_length: true`")
    ports = [free_port() for _ in launches]
    due, ready = set(map(local_url, ports)), asyncio.Barrier(len(launches))

    async def one(launch: Launch, port: int) -> bool:
        async with running(launch, port):
            await ready.wait()
            runs = await measure(local_url(port), launch.api_key, flags, due)
        print(f"\n{launch.name}: {launch.model}, in tokens a second\n")
        return report(runs)

    return all(await asyncio.gather(*map(one, launches, ports)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("source", help="an engine's URL, or a policy file")
    add("--only", nargs="+", metavar="NAME", help="of the file's engines")
    add("--users", type=int, nargs="+", default=[1, 8, 32, 128])
    add("--lengths", type=int, nargs="+", help="to pin; by default, all that the engine has")
    add("--rounds", type=int, default=3)
    add("--warm-up", type=int, default=1, help="rounds that only the rule runs, untimed")
    add("--max-tokens", type=int, default=256)
    add("--seed", type=int, default=0)
    try:
        sys.exit(0 if asyncio.run(compare(parser.parse_args())) else 1)
    except (UsageError, LaunchError, httpx.HTTPError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
