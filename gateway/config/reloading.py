"""Applies the policy file again when it changes, or on SIGHUP."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

from gateway.config import Config
from gateway.config.document import MAX_BYTES
from gateway.errors import UsageError, Warn

log = logging.getLogger("draftgate")

INTERVAL = 0.5  # seconds
_SETTLE = 0.2  # seconds that a file must stay the same, since half of one can be valid
_BOUND = {"host", "port", "workers", "drain_timeout"}  # read once, at the start


class Reloader:
    def __init__(
        self,
        config: Config,
        path: Path | None,
        load: Callable[[], Config],
        apply: Callable[[Config], None],
        warn: Warn,
    ) -> None:
        """`config` is the policy in force. `load` and `apply` may raise UsageError."""
        self._config, self._path = config, path
        self._load, self._apply, self._warn = load, apply, warn
        self._asked = asyncio.Event()
        self._applied = self._contents()
        if self._applied is not None and self._is_outdated():
            self.ask()

    def ask(self) -> None:
        self._asked.set()

    async def run(self) -> None:
        # Contents are compared, not times: Kubernetes swaps a link, and editors rename.
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), INTERVAL)
            contents = self._contents()
            if contents == self._applied and not self._asked.is_set():
                continue
            await asyncio.sleep(_SETTLE)
            if contents == self._contents():
                self._asked.clear()
                self._applied = contents
                await self._reload()

    def _contents(self) -> bytes | None:
        if self._path and self._path.is_file():
            with contextlib.suppress(OSError), self._path.open("rb") as file:
                return file.read(MAX_BYTES + 1)
        return None

    def _is_outdated(self) -> bool:
        """Whether the file changed while the gateway was starting from it."""
        try:
            return self._load() != self._config
        except UsageError:
            return True

    async def _reload(self) -> None:
        old = self._config
        try:
            new = await asyncio.to_thread(self._load)  # its checks may run other programs
            server = new.server.model_copy(update=old.server.model_dump(include=_BOUND))
            config = new.model_copy(
                update={"server": server, "state": old.state, "metrics": old.metrics}
            )
            self._apply(config)
        except UsageError as error:
            self._warn("policy", f"The policy file was not applied; the old one holds.\n{error}")
            return
        self._config = config
        waiting = server != new.server or (old.state, old.metrics) != (new.state, new.metrics)
        message = "Changes to `state`, `metrics`, and `server` but for `allowed_*`, need a restart."
        self._warn("policy", message if waiting else None)
        log.info("the policy file was applied")
