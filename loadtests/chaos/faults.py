"""The chaos run's replicas, engines and Redis, and what is done to it.

Four tracks of faults run at once: engines, Redis, a replica and the policy file. Each track does
one thing at a time, so two healthy engines and two replicas always remain.
"""

import asyncio
import contextlib
import json
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from math import inf
from pathlib import Path
from typing import Any

from engines.simulator import pools
from loadtests.chaos.traffic import KEY, Clients
from loadtests.replicas_rig import (
    MODEL,
    Program,
    RedisServer,
    comes_true,
    replica,
    simulated_engine,
)

ADMIN_KEY = "chaos-admin-key"
STALL_TIMEOUT = 3.0  # seconds
_RECOVERY = 30.0  # seconds for the replicas to notice that an engine has failed, or is back
_TIME_SCALE = 0.5
_SETTINGS = pools.mixed(MODEL, 4)


@dataclass(slots=True)
class Fault:
    action: str
    kind: str  # of victim
    victim: str
    began: float
    ended: float = inf


class Stack:
    def __init__(self, folder: Path) -> None:
        self.policy = folder / "policy.yaml"
        self.redis = RedisServer(folder)
        self.engines = [
            simulated_engine(f"engine-{number}", folder, setting, _TIME_SCALE)
            for number, setting in enumerate(_SETTINGS, 1)
        ]
        self.steady = [replica("one-worker", self.policy), replica("two-workers", self.policy, 2)]
        self.victim = replica("victim", self.policy)
        self.replicas = [*self.steady, self.victim]
        self.write_policy()

    def write_policy(
        self, policy: str = "adaptive", without: Program | None = None, concurrency: int = 5000
    ) -> None:
        entries: list[dict[str, Any]] = [{"name": e.name, "url": e.url} for e in self.engines]
        for entry, setting in list(zip(entries, _SETTINGS, strict=True))[
            :2
        ]:  # the rest: undeclared
            entry["speculative"] = setting.to_config()
        key = {"name": "chaos", "key": KEY, "max_concurrency": concurrency}
        contents = {
            "version": 1,
            "engines": [entry for entry in entries if not without or entry["name"] != without.name],
            "routing": {"policy": policy},
            "limits": {"stall_timeout": STALL_TIMEOUT},
            "state": {"redis_url": self.redis.url},
            "auth": {"api_keys": [key], "admin_key": ADMIN_KEY},
        }
        draft = self.policy.with_suffix(".new")
        draft.write_text(json.dumps(contents))
        draft.replace(self.policy)

    async def states(self, replicas: list[Program] | None = None) -> list[dict[str, Any]]:
        """Each replica's /admin/state; empty where it gave none."""
        asked = [each.get("/admin/state", ADMIN_KEY) for each in replicas or self.replicas]
        return [json.loads(body or "{}") for body in await asyncio.gather(*asked)]


class Faults:
    def __init__(self, stack: Stack, traffic: Clients, pause: float) -> None:
        self.done: list[Fault] = []
        self.unnoticed: list[str] = []
        self.all_tried = asyncio.Event()
        self.over = asyncio.Event()  # set it to have `run` finish what it has begun
        self._stack = stack
        self._traffic = traffic
        self._untried = 0  # tracks that have not yet been through all of their faults
        self._pause = pause
        self._good_file = asyncio.Lock()  # a replica can't start while the policy file is broken
        self._victims = cycle(stack.engines[1:] + stack.engines[:1])

    async def run(self) -> None:
        engine, redis, victim = self._engine, self._stack.redis, self._stack.victim
        tracks: list[list[Callable[[], Awaitable[None]]]] = [
            [partial(engine, action) for action in ("kill", "freeze", "restart")],
            [
                *(
                    partial(self._strike, action, "Redis", redis, 3)
                    for action in ("kill", "freeze")
                ),
                partial(self._strike, "restart", "Redis", redis, 0),
                self._empty_redis,
            ],
            [
                partial(self._strike, "kill", "replica", victim, 1),
                partial(self._strike, "freeze", "replica", victim, STALL_TIMEOUT + 1),
                self._restart_replica,
            ],
            [self._change_policy, self._break_policy, self._remove_engine],
        ]
        self._untried = len(tracks)
        await asyncio.gather(*map(self._follow, tracks))

    async def _follow(self, track: list[Callable[[], Awaitable[None]]]) -> None:
        for number, fault in enumerate(cycle(track), 1):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.over.wait(), self._pause)
                return
            await fault()
            if number == len(track):
                self._untried -= 1
            if not self._untried:
                self.all_tried.set()

    @contextlib.contextmanager
    def _noting(self, action: str, kind: str, victim: str = "") -> Iterator[None]:
        self.done.append(fault := Fault(action, kind, victim, time.monotonic()))
        yield
        fault.ended = time.monotonic()

    async def _strike(self, action: str, kind: str, victim: Program, seconds: float) -> None:
        with self._noting(action, kind, victim.name):
            if action == "freeze":
                with victim.frozen():
                    await asyncio.sleep(seconds)
            else:
                await (victim.kill() if action == "kill" else victim.stop())
                await asyncio.sleep(seconds)
                async with self._good_file if kind == "replica" else contextlib.nullcontext():
                    await victim.start()

    async def _engine(self, action: str) -> None:
        victim = next(self._victims)

        async def shown(**wanted: object) -> bool:
            states = await self._stack.states(self._stack.steady)
            views = [e for s in states for e in s.get("engines", ()) if e["name"] == victim.name]
            return len(views) == len(states) and all(e.items() >= wanted.items() for e in views)

        await self._traffic.catch_streaming(victim.name)
        if action == "freeze":  # until it is given up, or its requests would simply go on after it
            with self._noting(action, "engine", victim.name), victim.frozen():
                if not await comes_true(partial(shown, healthy=False, in_flight=0), _RECOVERY):
                    self.unnoticed.append(f"{victim.name} froze")
        else:
            await self._strike(action, "engine", victim, 1)
        if not await comes_true(partial(shown, healthy=True), _RECOVERY):
            self.unnoticed.append(f"{victim.name} came back")

    async def _restart_replica(self) -> None:
        """As an orchestrator does it: out of the load balancer, then SIGTERM."""
        victim = self._stack.victim
        self._traffic.withdrawn.add(victim.name)
        await asyncio.sleep(0.3)
        await self._strike("restart", "replica", victim, 0)
        self._traffic.withdrawn.clear()

    async def _empty_redis(self) -> None:
        with self._noting("empty", "Redis"):
            await self._stack.redis.command("FLUSHALL")

    async def _change_policy(self) -> None:
        with self._noting("change", "policy"):
            self._stack.write_policy("least_load")
            for each in self._stack.steady:
                each.signal(signal.SIGHUP)
            await self._restore_policy()

    async def _break_policy(self) -> None:
        async with self._good_file:
            with self._noting("break", "policy"):
                self._stack.policy.write_text("engines: [")
                await self._restore_policy()

    async def _remove_engine(self) -> None:
        with self._noting("shrink", "policy"):
            self._stack.write_policy(without=self._stack.engines[-1])
            await self._restore_policy()

    async def _restore_policy(self) -> None:
        await asyncio.sleep(1.5)  # long enough for every replica to have read the file
        self._stack.write_policy()
