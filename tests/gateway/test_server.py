"""The process's socket at its orderly end."""

import asyncio
import contextlib
import signal
import socket

from tests.support.gateways import GatewayProcess


async def test_sigterm_answers_requests_that_were_waiting_to_be_accepted(engine, tmp_path):
    a = await engine()
    with GatewayProcess(tmp_path, "--engine", a.url) as gateway, contextlib.ExitStack() as stack:
        await asyncio.to_thread(gateway.wait_healthy)
        gateway.process.send_signal(signal.SIGSTOP)  # as busy as a gateway can be
        address = ("127.0.0.1", gateway.port)
        waiting = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(100)]
        for each in waiting:
            each.sendall(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n")
        gateway.process.send_signal(signal.SIGTERM)
        await asyncio.sleep(0.1)  # uvicorn looks for the signal this often
        gateway.process.send_signal(signal.SIGCONT)
        assert {each.recv(12) for each in waiting} == {b"HTTP/1.1 200"}
        assert gateway.process.wait(30) == 0
