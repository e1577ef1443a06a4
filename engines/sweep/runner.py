"""Runs the rounds that the journal lacks."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import ceil

from engines.launch.gpus import read_gpu_memory, read_gpu_name
from engines.launch.process import LaunchError
from engines.sweep import SweepError
from engines.sweep.journal import GREEDY_CHECK, UNKNOWN, EngineRecord, Journal, Round
from engines.sweep.load import RoundReplies, Sender, read_counters
from engines.sweep.prompts import PromptSet, round_size
from engines.sweep.subjects import Subject
from engines.wire.client import Client, EngineError
from engines.wire.lengths import PinRefused, pin_length
from engines.wire.metrics import Counters

WARM_UP_TOKENS = 32  # enough steps to compile what a first request compiles
GREEDY_PROMPTS = 4  # of a workload whose own requests are all sampled
_OTHER_TRAFFIC = 1.05  # tokens made over tokens received


@dataclass(frozen=True, slots=True)
class PlannedRound:
    """A round that is yet to run."""

    workload: PromptSet
    concurrency: int
    repeat: int

    def key(self, subject: Subject) -> tuple[str, str, int, int]:
        return subject.name, self.workload.name, self.concurrency, self.repeat


@dataclass(slots=True)
class _Session:
    """A subject whose engine is up."""

    subject: Subject
    sender: Sender
    warm: set[int] = field(default_factory=set)  # concurrencies
    simulated: bool = False


@dataclass(slots=True)
class Runner:
    journal: Journal
    subjects: Sequence[Subject]  # the baseline first
    workloads: Sequence[PromptSet]
    concurrencies: Sequence[int]
    timeout: float = 600
    hardware: str | None = None
    say: Callable[[str], None] = lambda line: None
    _ran: int = 0  # rounds, since `_began`
    _began: float = field(default_factory=time.monotonic)

    def plan(self) -> list[PlannedRound]:
        """Every subject's rounds. Repeats lie far apart, so that drift shows as spread."""
        conditions = self.journal.conditions
        timed = [
            PlannedRound(workload, concurrency, repeat)
            for repeat in range(conditions.repeats)
            for concurrency in self.concurrencies
            for workload in self.workloads
        ]
        size = round_size(conditions, min(self.concurrencies))
        sampled = [w for w in self.workloads if not w.has_greedy(size, conditions.temperature)]
        return timed + [PlannedRound(workload, GREEDY_CHECK, 0) for workload in sampled]

    def pending(self, subject: Subject) -> list[PlannedRound]:
        return [
            planned for planned in self.plan() if planned.key(subject) not in self.journal.rounds
        ]

    async def run(self, after_each_launch: Callable[[], object] = lambda: None) -> None:
        """Raises SweepError if the baseline fails. Any other subject's failure is recorded."""
        done, total = self._count()
        if done:
            self.say(f"Resuming: {done} of {total} rounds are in {self.journal.path}.")
        subjects = [subject for subject in self.subjects if self.pending(subject)]
        for subject in self.subjects:
            if not subject.problem:
                self.journal.require_same(subject.name, subject.identity)
        # Running engines take turns round by round, and so do the lengths of one live engine.
        # Whatever is launched has the machine to itself.
        stages: dict[object, list[Subject]] = {}
        for each in subjects:
            launch = each.host or each.launch
            stages.setdefault(launch and launch.name, []).append(each)
        for stage in sorted(stages.values(), key=lambda each: each[0].setting.speculates):
            await (self._run_in_one_launch(stage) if stage[0].host else self._run_stage(stage))
            after_each_launch()

    async def _run_in_one_launch(self, subjects: Sequence[Subject]) -> None:
        names = ", ".join(each.name for each in subjects)
        self.say(f"{names}: launching one engine, with the live-length plugin")
        try:
            async with subjects[0].connected(lambda line: self.say(f"{names}: {line}")) as client:
                await pin_length(client, None)
                await self._take_turns([self._session(each, client) for each in subjects])
                return
        except (LaunchError, EngineError, PinRefused) as error:
            problem = f"the engine with the plugin failed: {error}"
        self.say(f"{problem}\nEach length gets a launch of its own.")
        for each in subjects:
            alone = replace(each, host=None, pin=None, longest=0)
            await self._run_stage([replace(each, problem=problem) if each.needs_plugin else alone])

    async def _run_stage(self, subjects: Sequence[Subject]) -> None:
        async with contextlib.AsyncExitStack() as stack:
            sessions = [found for each in subjects if (found := await self._open(each, stack))]
            await self._take_turns(sessions)

    async def _take_turns(self, sessions: list[_Session]) -> None:
        for planned in self.plan():
            for session in list(sessions):
                if planned.key(session.subject) in self.journal.rounds:
                    continue
                try:
                    measured = await self._measure(session, planned)
                except (EngineError, PinRefused) as error:
                    self._fail(session.subject, f"stopped answering: {error}")
                    sessions.remove(session)
                else:
                    self.journal.add(measured)
                    self._report(measured)

    async def _open(self, subject: Subject, stack: contextlib.AsyncExitStack) -> _Session | None:
        if subject.problem:
            self._fail(subject, subject.problem)
            return None
        if subject.launch:
            self.say(f"{subject.name}: launching")
        try:
            client = await stack.enter_async_context(
                subject.connected(lambda line: self.say(f"{subject.name}: {line}"))
            )
        except LaunchError as error:
            self._fail(subject, f"{error}{error.log_tail}")
            return None
        return self._session(subject, client)

    def _session(self, subject: Subject, client: Client) -> _Session:
        return _Session(subject, Sender(client, not subject.setting.speculates, self.timeout))

    def _fail(self, subject: Subject, reason: str) -> None:
        self.journal.failures[subject.name] = reason
        if not subject.setting.speculates:
            raise SweepError(f"there is nothing to compare with, as the baseline failed: {reason}")
        self.say(f"{subject.name} is skipped: {reason}")

    def _count(self) -> tuple[int, int]:
        """Rounds that are done, and all that will be."""
        each, failed = len(self.plan()), self.journal.failures
        done = sum(each - len(self.pending(subject)) for subject in self.subjects)
        return done, done + sum(len(self.pending(s)) for s in self.subjects if s.name not in failed)

    def _report(self, ended: Round) -> None:
        """A line for each round: a sweep takes hours, and is usually watched through a log."""
        self._ran += 1
        done, total = self._count()
        minutes = round((time.monotonic() - self._began) / self._ran * (total - done) / 60)
        known = self._ran >= len(self.plan())  # by then a launch's time is spread over its rounds
        what = f"concurrency {ended.concurrency}, repeat {ended.repeat + 1}"
        self.say(
            f"[{done}/{total}] {ended.name}, {ended.workload}, "
            f"{'greedy check' if ended.concurrency == GREEDY_CHECK else what}: "
            f"{ended.tokens / ended.seconds:,.1f} tokens/s"
            + (f", {ended.refused} refused" if ended.refused else "")
            + (f" (about {minutes} min left)" if minutes and known else "")
        )

    async def _warm_up(self, session: _Session, concurrency: int) -> None:
        """Run every workload at this batch size, on prompts from the end of its list."""
        subject, conditions = session.subject, self.journal.conditions
        count = ceil(max(concurrency, 2) / len(self.workloads))
        tokens = min(WARM_UP_TOKENS, conditions.max_tokens)
        requests = [
            request
            for each in self.workloads
            for request in each.to_send(
                subject.served_as, -count, count, tokens, conditions.temperature
            )
        ]
        served = await session.sender.send(requests, concurrency)
        if not session.warm:
            await self._describe(session, served)
        session.warm.add(concurrency)

    async def _describe(self, session: _Session, served: RoundReplies) -> None:
        subject, session.simulated = session.subject, served.simulated
        counters = await read_counters(session.sender.client)
        found = await asyncio.to_thread(read_gpu_name) if subject.is_local else None
        hardware = "simulated" if served.simulated else self.hardware or found or UNKNOWN
        self.journal.require_same(subject.name, subject.identity, hardware)
        self.journal.add(
            EngineRecord(
                name=subject.name,
                identity=subject.identity,
                speculative=subject.setting.to_config(),
                hardware=hardware,
                simulated=served.simulated,
                kv_cache_tokens=counters.kv_capacity if counters else None,
                length_mode=subject.length_mode,
                longest=subject.longest,
                url=subject.url,
            )
        )

    async def _measure(self, session: _Session, planned: PlannedRound) -> Round:
        subject, sender, conditions = session.subject, session.sender, self.journal.conditions
        concurrency = planned.concurrency or 1
        count, temperature = round_size(conditions, concurrency), conditions.temperature
        if planned.concurrency == GREEDY_CHECK:
            count, temperature = min(GREEDY_PROMPTS, len(planned.workload.requests)), 0
        if subject.longest:
            await pin_length(sender.client, subject.pin)
        if concurrency not in session.warm:
            await self._warm_up(session, concurrency)
        requests = planned.workload.to_send(
            subject.served_as,
            planned.repeat * count,
            count,
            conditions.max_tokens,
            temperature,
            session.simulated,
        )
        before = await read_counters(sender.client)
        served = await sender.send(requests, concurrency)
        tokens = sum(answer.tokens for answer in served.answers)
        after = await _counters_after(sender.client, before, tokens)
        made = after.since(before) if before and after and after.follows(before) else None
        # Speculation can make a last step's tokens that the reply then cuts off.
        allowed = tokens * _OTHER_TRAFFIC + count * subject.setting.length
        return Round(
            name=subject.name,
            workload=planned.workload.name,
            dataset=planned.workload.dataset,
            concurrency=planned.concurrency,
            repeat=planned.repeat,
            seconds=served.seconds,
            answers=served.answers,
            refused=len(served.refusals),
            refusal="".join(served.refusals[:1]),
            counted=made.acceptance if made else None,
            other_traffic=made is not None and made.generated > allowed,
            gpu_memory_mb=await _gpu_memory(subject),
        )


async def _counters_after(client: Client, before: Counters | None, tokens: int) -> Counters | None:
    """The counters once they include the round, since they can trail the last reply."""
    if before is None:
        return None
    for _ in range(10):
        after = await read_counters(client)
        if not after or after.generated - before.generated >= tokens:
            break
        await asyncio.sleep(0.1)
    return after


async def _gpu_memory(subject: Subject) -> int | None:
    memory = await asyncio.to_thread(read_gpu_memory) if subject.is_local else {}
    gpus = subject.gpus or (tuple(memory) if len(memory) == 1 else ())
    known = gpus and all(gpu in memory for gpu in gpus)
    return sum(memory[gpu].used_mb for gpu in gpus) if known else None
