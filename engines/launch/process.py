"""One run of `vllm serve`, in a process group that can't outlive this program."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from engines.files import end_torn_line, replacing
from engines.launch.command import FEEDBACK_FLAGS, Launch
from engines.launch.flags import read_config_file, without
from engines.launch.preflight.machine import find_installation
from engines.plugin import install
from engines.wire.client import Client, EngineError

STOP_TIMEOUT = 10.0  # seconds between SIGTERM and SIGKILL
PROGRESS_INTERVAL = 10.0  # seconds
MAX_LOG_BYTES = 64 << 20  # a larger log is moved to NAME.log.1 at the next start

_FEEDBACK_SINCE = (0, 29)  # the first vLLM with both feedback flags
_INQUIRY_TIMEOUT = 300.0  # seconds; vLLM imports torch even to print its version
_CONTROL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0e-\x1f\x7f]")
# Waits on a pipe that closes when this program dies, even by SIGKILL, then ends the group.
_GUARD = 'read _; kill -s TERM -- "-$0" && sleep 3 && kill -s KILL -- "-$0"'


class LaunchError(Exception):
    """An engine did not start. The message names its log, and quotes nothing from it.

    vLLM's output holds keys and prompts, so `log_tail` is only for the user's own terminal.
    """

    def __init__(self, reason: str, log_tail: str = "") -> None:
        super().__init__(reason)
        self.log_tail = log_tail


class ProcessGroup:
    """A process and its descendants. vLLM's EngineCore survives the death of its parent."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], output: IO[bytes]) -> None:
        self._leader = subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.pid = self._leader.pid
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(self.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def status(self) -> int | None:
        return self._leader.poll()

    async def wait(self) -> int:
        while (status := self.status) is None:
            await asyncio.sleep(0.1)
        return status

    async def stop(self) -> None:
        if self._guard.returncode is not None:
            return
        try:
            self._signal(signal.SIGTERM)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.wait(), STOP_TIMEOUT)
        finally:
            self._signal(signal.SIGKILL)
            with self._guard:
                self._guard.kill()
        await self.wait()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)


def local_url(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def require_command(launch: Launch) -> None:
    if not launch.executable:
        raise LaunchError(
            f"can't start: `{launch.command[0]}` is not installed or not on PATH. Install vLLM, "
            "or give its path as `launch.command` in the policy file."
        )


@contextlib.asynccontextmanager
async def running(
    launch: Launch, port: int, progress: Callable[[str], None] = lambda line: None
) -> AsyncIterator[ProcessGroup]:
    """Start an engine, enter once it is healthy, and end it on the way out.

    Raises LaunchError. `progress` gets a line every few seconds while the engine loads.
    """
    require_command(launch)
    if launch.command not in _inquiries:
        progress("asking vLLM for its version")
    try:
        argv = _with_config_as_read(launch).argv(port, await feedback_flags(launch))
        # Otherwise whatever holds the port would pass the health check in this engine's place.
        socket.create_server(("127.0.0.1", port)).close()
        with open_log(launch.log) as log:
            start = log.tell()
            if launch.setting.live:
                _write_plugin(launch)
            group = ProcessGroup(argv, launch.environment(), log)
    except (OSError, ValueError) as error:
        raise LaunchError(f"could not be started: {error}") from None
    try:
        await _load(launch, port, group, start, progress)
        yield group
    finally:
        await group.stop()


async def _load(
    launch: Launch, port: int, group: ProcessGroup, start: int, progress: Callable[[str], None]
) -> None:
    began = reported = time.monotonic()
    with contextlib.closing(Client(local_url(port))) as client:
        while True:
            with contextlib.suppress(EngineError):
                if (await client.fetch("/health")).status == 200:
                    return
            now = time.monotonic()
            if group.status is not None:
                reason = f"{exit_reason(group.status)} while loading{_refused_flags(launch, start)}"
                break
            if now - began > launch.startup_timeout:
                reason = (
                    f"was not ready after {launch.startup_timeout:g} s (launch.startup_timeout)"
                )
                break
            if now - reported >= PROGRESS_INTERVAL:
                reported = now
                bar = re.findall(r"\b\d{1,3}%", "".join(log_tail(launch.log, 1, start)))
                progress(f"loading for {now - began:.0f} s" + (f", at {bar[-1]}" if bar else ""))
            await asyncio.sleep(0.25)
    raise LaunchError(f"{reason}; see {launch.log}", quote_log(launch.log, start))


def _refused_flags(launch: Launch, start: int) -> str:
    """Names the user's flags that argparse complained of."""
    lines = log_tail(launch.log, 30, start)
    complaint = " ".join(line for line in lines if re.search(r"error: (unrec|argu|ambig)", line))
    refused = [flag for flag in launch.flags if flag in re.findall(r"--[\w-]+", complaint)]
    return f": vLLM refused {', '.join(refused)}" if refused else ""


def _write_plugin(launch: Launch) -> None:
    if not launch.log.is_file():
        raise OSError("no folder can be written, and the plugin needs one")
    path, archive = launch.plugin, install.archive()
    if not path.exists() or path.read_bytes() != archive:  # other engines may be importing it
        with replacing(path) as file:
            file.write(archive)


def _with_config_as_read(launch: Launch) -> Launch:
    """If its `--config` file has changed since, or sets speculation, vLLM gets a copy."""
    with contextlib.suppress(ValueError):
        if not launch.config_file or read_config_file(launch.args) == launch.config_file:
            return launch
    copy = launch.log.with_suffix(".config.yaml")
    with open_log(copy) as file:
        file.truncate(0)
        file.write(launch.config_file.encode())
    return replace(launch, args=(*without(launch.args, ["--config"]), "--config", str(copy)))


def exit_reason(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def quote_log(path: Path, start: int = 0) -> str:
    return "".join(f"\n    {line}" for line in log_tail(path, 30, start))


def log_tail(path: Path, count: int, start: int = 0) -> list[str]:
    try:
        with path.open("rb") as log:
            log.seek(max(start, path.stat().st_size - (64 << 10)))
            text = _CONTROL_CODES.sub("", log.read().decode(errors="replace"))
    except OSError:
        return []
    return [line for line in text.splitlines() if line.strip()][-count:]


def open_log(path: Path) -> IO[bytes]:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and path.stat().st_size > MAX_LOG_BYTES:
        path.replace(f"{path}.1")
    # Private, since vLLM's errors can quote prompts.
    file = open(path, "ab", opener=partial(os.open, mode=0o600))  # noqa: SIM115
    end_torn_line(file.fileno())
    return file


_inquiries: dict[tuple[str, ...], asyncio.Task[Collection[str]]] = {}


async def feedback_flags(launch: Launch) -> Collection[str]:
    """The feedback flags that this vLLM has. It is asked once, however many engines start."""
    task = _inquiries.get(launch.command)
    if task is None or (task.done() and (task.cancelled() or task.exception())):
        task = _inquiries[launch.command] = asyncio.create_task(_inquire(launch))
    return await asyncio.shield(task)


async def _inquire(launch: Launch) -> Collection[str]:
    installed = await asyncio.to_thread(find_installation, launch)
    if installed and installed.release and installed.release >= _FEEDBACK_SINCE:
        return FEEDBACK_FLAGS  # to ask it would add ten seconds to the start
    versions = re.findall(r"^(?:vllm )?v?(\d+)\.(\d+)\.", await _ask(launch, "--version"), re.M)
    if versions and tuple(map(int, versions[-1])) >= _FEEDBACK_SINCE:
        return FEEDBACK_FLAGS
    # An older release may have one of the two, and a build from source calls itself 0.1.dev.
    usage = await _ask(launch, "serve", "--help=all")
    return [flag for flag in FEEDBACK_FLAGS if flag in usage]


async def _ask(launch: Launch, *args: str) -> str:
    with tempfile.TemporaryFile() as output:
        group = ProcessGroup([*launch.command, *args], launch.environment(), output)
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(group.wait(), min(_INQUIRY_TIMEOUT, launch.startup_timeout))
        finally:
            await group.stop()
        output.seek(0)
        return output.read().decode(errors="replace")
