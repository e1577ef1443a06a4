import asyncio
import contextlib
import errno
import socket

import pytest
import uvloop

from gateway.acceptor import Acceptor
from tests.support.waiting import until


class Door:
    """A listener, its clients, and the connections that it has taken in."""

    def __init__(self, stack):
        self.listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=300))
        self.taken = []
        self._stack = stack

    def knock(self, count):
        for _ in range(count):
            self._stack.enter_context(socket.create_connection(self.listener.getsockname()))

    def protocol(self):
        class Guest(asyncio.Protocol):
            connection_made = self.taken.append

        return Guest()

    def hang_up(self):
        for transport in self.taken:
            transport.abort()


@pytest.fixture
def door():
    with contextlib.ExitStack() as stack:
        yield Door(stack)


def test_a_burst_is_taken_in_within_a_few_turns_of_the_loop(door):
    async def scenario():
        acceptor = Acceptor(door.listener, door.protocol)
        door.knock(200)
        for _ in range(10):
            await asyncio.sleep(0)
        assert len(door.taken) == 200
        await acceptor.close(take_waiting=False)
        door.hang_up()

    uvloop.run(scenario())


@pytest.mark.parametrize(("take_waiting", "taken"), [(True, 200), (False, 0)])
async def test_closing_can_take_in_those_who_wait(door, take_waiting, taken):
    door.knock(200)
    await Acceptor(door.listener, door.protocol).close(take_waiting)
    assert len(door.taken) == taken
    door.hang_up()


async def test_without_descriptors_it_rests_and_loses_no_connection(door, monkeypatch, caplog):
    def exhausted(self):
        raise OSError(errno.EMFILE, "Too many open files")

    acceptor = Acceptor(door.listener, door.protocol)
    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "accept", exhausted)
        door.knock(3)
        for _ in range(10):
            await asyncio.sleep(0)
    assert caplog.text.count("new connections must wait: Too many open files") == 1
    await until(lambda: len(door.taken) == 3)
    await acceptor.close(take_waiting=False)
    door.hang_up()
