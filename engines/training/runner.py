"""Runs a training's stages, with the hidden-state server up only while one of them needs it."""

import asyncio
import contextlib
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from engines.files import end_torn_line
from engines.launch.process import (
    PROGRESS_INTERVAL,
    LaunchError,
    ProcessGroup,
    exit_reason,
    log_tail,
    quote_log,
    running,
)
from engines.training import TrainingError
from engines.training.folder import Progress
from engines.training.stages import TRAINER_STAGE, Stage, Training

Say = Callable[[str], None]

# Only figures are taken from a log, since `prepare-data` prints a sample, which is a user's text.
_TRAINED = re.compile(r"\btrain/loss=([^\s,]+).*?\bepoch=(\d+).*?\bglobal_step=(\d+)", re.S)
_COUNTED = re.compile(r"\| *(\d+)/(\d+) \[")  # a progress bar
_CORE_ERROR = re.compile(r"^\(EngineCore.*?\] ([\w.]*Error: .*)", re.M)


class StageFailed(Exception):
    """The message ends with the end of the stage's log."""


def require_programs(training: Training, stages: list[Stage]) -> None:
    for program in dict.fromkeys(stage.argv[0] for stage in stages):
        if not shutil.which(program):
            raise TrainingError(
                f"`{program}` is not installed or not on PATH. Install `speculators` 0.9 beside "
                "the GPU's torch, and give its command's path with --speculators."
            )
    if any(stage.needs_server for stage in stages) and not training.engine.executable:
        raise TrainingError(
            f"`{training.engine.command[0]}` is not installed or not on PATH. Install vLLM, or "
            "give --config, with its path as `launch.command`."
        )


async def run(training: Training, progress: Progress, say: Say) -> None:
    """Raises StageFailed. Running it again goes on from the stage that did not finish."""
    with progress.held():
        stages, remaining = training.stages(), progress.remaining()
        for number, stage in enumerate(stages, 1):
            title = f"[{number}/{len(stages)}] {stage.name}"
            if stage not in remaining:
                say(f"{title}: done before")
                continue
            say(f"{title}: logging to {training.log(stage.name)}")
            began = time.monotonic()
            try:
                await _run_stage(training, stage, lambda line: say(f"      {line}"))
            finally:
                shutil.rmtree(training.scratch, ignore_errors=True)
            progress.finish(stage)
            say(f"{title}: done in {time.monotonic() - began:.0f} s")


def result(training: Training) -> Path:
    """The trained drafter. Not by way of a link, which more epochs would move."""
    return training.stitched if training.method == "mtp" else training.chosen.resolve()


async def _run_stage(training: Training, stage: Stage, say: Say) -> None:
    if not stage.needs_server:
        return await _run_command(training, stage, None, say)
    say(f"starting the hidden-state server, logging to {training.log('server')}")
    try:
        async with running(training.server(), training.port, say) as server:
            await _run_command(training, stage, server, say)
    except LaunchError as error:
        raise StageFailed(f"the hidden-state server {error}{error.log_tail}") from None


async def _run_command(
    training: Training, stage: Stage, server: ProcessGroup | None, say: Say
) -> None:
    # As a launch, it gets an engine's care over GPUs, PATH and draftgate's own variables.
    launch = replace(
        training.engine,
        command=stage.argv,
        env={**training.engine.env, **stage.env, "COLUMNS": "400"},  # or its log lines wrap
        gpus=training.gpus if stage.name == TRAINER_STAGE else (),
        log=training.log(stage.name),
    )
    interrupted = training.checkpoints / "interrupted"
    shutil.rmtree(interrupted, ignore_errors=True)  # the trainer never resumes from it
    launch.log.parent.mkdir(exist_ok=True)
    with launch.log.open("ab") as log:
        end_torn_line(log.fileno())
        start = log.tell()
        group = ProcessGroup(stage.argv, launch.environment(), log)
    try:
        await _watch(group, server, lambda: _progress(training, stage, start), say)
        if group.status is None and server and server.status is not None:
            raise StageFailed(_server_failure(training, server.status))
    finally:
        await group.stop()
    if group.status:
        raise StageFailed(_with_log(launch.log, f"{stage.name} {exit_reason(group.status)}", start))
    if stage.name == TRAINER_STAGE and interrupted.exists():  # it then exits with 0
        raise StageFailed(_with_log(launch.log, "the trainer was interrupted", start))
    if stage.name == TRAINER_STAGE and not training.chosen.exists():
        raise StageFailed(_with_log(launch.log, "the trainer validated no checkpoint", start))


def _with_log(log: Path, reason: str, start: int = 0) -> str:
    return f"{reason}. The end of {log}:{quote_log(log, start)}"


def _server_failure(training: Training, status: int) -> str:
    """A dying vLLM logs a refusal for each open request, which pushes the cause out of sight."""
    launch = training.server()
    cause = _CORE_ERROR.findall("\n".join(log_tail(launch.log, 2000)))
    reason = f"the hidden-state server {exit_reason(status)}"
    return _with_log(launch.log, f"{reason} ({cause[-1]})" if cause else reason)


async def _watch(
    group: ProcessGroup, server: ProcessGroup | None, progress: Callable[[], str], say: Say
) -> None:
    """Returns when the stage or its server has ended."""
    began = reported = time.monotonic()
    while group.status is None and (not server or server.status is None):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(group.wait(), 1)
        if (now := time.monotonic()) - reported >= PROGRESS_INTERVAL:
            reported = now
            say(f"running for {now - began:.0f} s{progress()}")


def _progress(training: Training, stage: Stage, start: int) -> str:
    text = "\n".join(log_tail(training.log(stage.name), 200, start))
    if found := _TRAINED.findall(text):
        loss, epoch, step = found[-1]
        return f": epoch {int(epoch) + 1} of {training.epochs}, step {step}, loss {loss}"
    found = _COUNTED.findall(text) if stage.name != TRAINER_STAGE else []
    return ": {} of {} samples".format(*found[-1]) if found else ""
