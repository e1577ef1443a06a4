"""Serves an emulator on a socket."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from engines.emulator.app import Emulator
from engines.emulator.options import Options

_BACKLOG = 4096


@contextlib.asynccontextmanager
async def emulate(
    options: Options, host: str = "127.0.0.1", port: int = 0
) -> AsyncIterator[Emulator]:
    """Serve until the block ends, which cuts any open stream as the end of vLLM does."""
    emulator, state = Emulator(options), ServerState()
    config = uvicorn.Config(
        emulator, ws="none", log_config=None, access_log=False, proxy_headers=False
    )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    emulator.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    # uvicorn's own server would take over the signals, and needs 0.2 s to stop.
    server = await asyncio.get_running_loop().create_server(
        lambda: HttpToolsProtocol(config, state, {}), sock=listener, backlog=_BACKLOG
    )
    try:
        yield emulator
    finally:
        server.close()
        for connection in list(state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)
        if state.tasks:
            await asyncio.wait(state.tasks)
