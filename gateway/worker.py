"""A worker other than the lead. Its arguments are its channel's descriptor, a host and a port."""

import asyncio
import gc
import logging
import os
import pickle
import shutil
import signal
import socket
import sys
from typing import Any

import msgspec
import uvloop

from gateway.app import App
from gateway.cluster.workers.channel import INTERVAL, Channel, LeadUpdate, WorkerUpdate
from gateway.cluster.workers.tunnel import Tunnel
from gateway.errors import UsageError
from gateway.monitoring.logs import log_to_stderr
from gateway.monitoring.recent import Search
from gateway.monitoring.workers import FOLDER_VARIABLE
from gateway.server import HttpServer, bind
from gateway.service import Gateway
from gateway.tasks import background

SIDE = "lead"
_SAID_BY_THE_LEAD = {"upstreams", "discovery", "service"}  # modules whose log lines it has too


class Follower:
    def __init__(self, gateway: Gateway, channel: Channel) -> None:
        self.orphaned = False
        self._gateway = gateway
        self._channel = channel
        self._server = HttpServer(gateway, Tunnel(App(gateway), gateway.access, channel))
        self._unsent = gateway.sharing.learning.open(SIDE)
        self._stops = 0

    async def serve(self, first: LeadUpdate, host: str, port: int) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._stop, 1)
        self._gateway.handed_endpoints = first.endpoints or []
        async with self._gateway.running():
            self._absorb(first)
            self._report()
            async with background(self._listen, self._tick):
                gc.freeze()
                # Bound only now, so that no connection waits for a worker that is still starting.
                with bind(host, port, shared=True) as listener:
                    await self._server.serve([listener])
            self._report()

    async def _listen(self) -> None:
        while isinstance(update := await self._channel.receive(self._answer), LeadUpdate):
            if update.config:
                self._reconfigure(update.config)
            if update.endpoints is not None:
                self._gateway.hand_endpoints(update.endpoints)
            self._absorb(update)
        self.orphaned = True
        self._stop(2)

    def _reconfigure(self, config: bytes) -> None:
        try:
            self._gateway.reconfigure(pickle.loads(config))
            self._gateway.warn("policy", None)
        except UsageError as error:  # a file that the policy names has changed since
            self._gateway.warn("policy", f"A worker kept the old policy.\n{error}")

    def _absorb(self, update: LeadUpdate) -> None:
        sharing = self._gateway.sharing
        if update.snapshot:
            sharing.learning.load(update.snapshot)
        sharing.peers.hear(SIDE, {SIDE: update.presence})
        sharing.learning.hear(SIDE, update.observations)
        self._stop(update.stops)

    def _stop(self, stops: int) -> None:
        """Counted, since systemd signals every process and the lead passes its own signal on."""
        while self._stops < stops:
            self._stops += 1
            self._server.stop()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL)
            if self._channel.ready:
                self._report()

    def _report(self) -> None:
        presence, status = self._gateway.sharing.peers.tell(SIDE), self._gateway.status()
        self._channel.send(WorkerUpdate(presence, list(self._unsent), self._server.started, status))
        self._unsent.clear()

    async def _answer(self, topic: str, details: Any) -> Any:
        if topic == "requests":
            return self._gateway.monitoring.recent.find(msgspec.convert(details, Search))
        self._report()
        await self._gateway.monitoring.flush()
        return None


async def _work(descriptor: int, host: str, port: int) -> None:
    channel = await Channel.over(socket.socket(fileno=descriptor))
    first = await channel.receive(_no_answer)
    if not isinstance(first, LeadUpdate) or first.config is None:
        return
    follower = Follower(Gateway(pickle.loads(first.config), leads=False), channel)
    await follower.serve(first, host, port)
    await channel.close()
    if follower.orphaned:  # the lead was killed, and could not tidy up
        shutil.rmtree(os.environ[FOLDER_VARIABLE], ignore_errors=True)


async def _no_answer(topic: str, details: Any) -> None:
    return None


if __name__ == "__main__":
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the lead reloads, and sends the result
    log_to_stderr()
    logging.getLogger("draftgate").addFilter(lambda line: line.module not in _SAID_BY_THE_LEAD)
    try:
        uvloop.run(_work(int(sys.argv[1]), sys.argv[2], int(sys.argv[3])))
    except UsageError as error:
        sys.exit(f"error: {error}")
