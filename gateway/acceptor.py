"""Takes in new connections in batches.

uvloop's own servers accept one connection for each turn of the event loop. Thousands of streams
make a turn long, and a burst of clients would then wait for seconds in the kernel's queue.
"""

import asyncio
import logging
import socket
from collections.abc import Callable

log = logging.getLogger("draftgate")

BACKLOG = 8192
_BATCH = 64  # connections a turn; their requests hold up the open streams for tens of milliseconds
_PAUSE = 1.0  # seconds without accepting, once descriptors or memory have run out


class Acceptor:
    """Serves each connection to `listener` with a new protocol, until it is closed."""

    def __init__(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        self._listener = listener
        self._protocol = protocol
        self._loop = asyncio.get_running_loop()
        self._adoptions: set[asyncio.Task[None]] = set()
        self._pause: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._listen()

    async def close(self, take_waiting: bool) -> None:
        """Close the listener. Connections that still wait in its queue are reset unless taken."""
        if take_waiting:
            self._accept(BACKLOG)
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        await asyncio.gather(*self._adoptions)

    def _listen(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept, _BATCH)

    def _accept(self, most: int) -> None:
        for _ in range(most):
            try:
                connection = self._listener.accept()[0]
            except BlockingIOError:
                return
            except ConnectionError:  # the client gave up while it waited
                continue
            except OSError as error:
                self._rest(error)
                return
            adoption = self._loop.create_task(self._adopt(connection))
            self._adoptions.add(adoption)
            adoption.add_done_callback(self._adoptions.discard)

    def _rest(self, error: OSError) -> None:
        """The listener stays readable, so going on would spin."""
        if self._loop.remove_reader(self._listener.fileno()):
            log.warning("new connections must wait: %s", error.strerror)
            self._pause = self._loop.call_later(_PAUSE, self._listen)

    async def _adopt(self, connection: socket.socket) -> None:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(self._protocol, connection)
        except OSError:
            connection.close()
