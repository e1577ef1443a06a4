"""How long one request's body holds up other clients, against 100 requests of 2 KB.

    python -m loadtests.bodies

A prober in its own process asks the gateway for /health without pause. The most CPU time that the
gateway's process spends between two answers is how long any open stream would have waited. CPU
time is used since this benchmark's own processes share the cores. Exits with 1 above 1.0.
"""

import argparse
import asyncio
import contextlib
import ctypes
import json
import multiprocessing
import random
import socket
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.sharedctypes import Synchronized
from statistics import median
from urllib.parse import urlsplit

import psutil

from loadtests.overhead.load import request, send
from loadtests.overhead.paced import MODEL, paced_engines
from loadtests.peers import Proxy, proxy

KIB, MIB = 1 << 10, 1 << 20
_START = b"POST /v1/chat/completions HTTP/1.1\r\nconnection: close\r\n"
_HEALTH = b"GET /health HTTP/1.1\r\n\r\n"


def chat(messages: bytes = b'{"role":"user","content":"Hi"}', rest: bytes = b"") -> bytes:
    options = b'"stream":true,"stream_options":{},"max_tokens":1,"seed":1'
    return b'{"model":"%b",%b,"messages":[%b]%b}' % (MODEL.encode(), options, messages, rest)


def said(content: bytes) -> bytes:
    return chat(b'{"role":"user","content":%b}' % content)


def repeated(item: bytes, size: int) -> bytes:
    return (item + b",") * (size // (len(item) + 1) - 1) + item


def listed(key: bytes, item: bytes, size: int) -> bytes:
    return chat(rest=b',"%b":[%b]' % (key, repeated(item, size)))


def post(body: bytes) -> bytes:
    return _START + b"content-length: %d\r\n\r\n" % len(body) + body


def in_tiny_chunks(body: bytes) -> bytes:
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body)
    return _START + b"transfer-encoding: chunked\r\n\r\n" + chunks + b"0\r\n\r\n"


_IMAGE = b'[{"type":"image_url","image_url":{"url":"data:image/png;base64,%b"}}]'
_TOOL = json.dumps({"function": {"name": "f", "parameters": {"a": {"enum": [1, 2]}}}}).encode()

# Each makes a body of about the given size.
SHAPES: dict[str, Callable[[int], bytes]] = {
    "one text": lambda size: said(b'"%b"' % (b"word " * (size // 5))),
    "Chinese text": lambda size: said(b'"%b"' % ("漢字😀".encode() * (size // 10))),
    "escapes": lambda size: said(b'"%b"' % (b"\\u6f22\\n" * (size // 8))),
    "an image": lambda size: said(_IMAGE % (b"A" * size)),
    "turns of 2 KB": lambda size: request(random.Random(0), size * 9 // 10),
    "short turns": lambda size: chat(repeated('{"role":"user","content":"é"}'.encode(), size)),
    "empty turns": lambda size: chat(repeated(b"{}", size)),
    "short parts": lambda size: said(b"[%b]" % repeated('"é"'.encode(), size)),
    "tools": lambda size: listed(b"tools", _TOOL, size),
    "token ids": lambda size: listed(b"prompt", b"123456", size),
    "`[]`": lambda size: listed(b"x", b"[]", size),
    "deep nests": lambda size: listed(b"x", b"[" * 120 + b"]" * 120, size),
    "floats": lambda size: listed(b"x", b"2.2250738585072011e-308", size),
    "long integers": lambda size: listed(b"x", b"9" * 4000, size),
    "NaN, then text": lambda size: chat(rest=b',"x":NaN,"y":"%b"' % (b"\\n" * (size // 2))),
    "top-level keys": lambda size: chat(rest=b"".join(b',"%x":0' % n for n in range(size // 12))),
    "white space": lambda size: chat() + b" " * size,
}
# At the edges of what the event loop decodes itself, then ordinary, then near the largest.
SIZES = (8 * KIB, 16 * KIB, 28 * KIB, 60 * KIB, 250 * KIB, 700 * KIB, 16 * MIB, 60 * MIB)


def cases(most: int) -> Iterator[tuple[str, int, bytes]]:
    """Names, sizes, and the bytes to send."""
    for name, shape in SHAPES.items():
        yield from ((name, size, post(shape(size))) for size in SIZES if size <= most)
    yield "chunks of one byte", 250 * KIB, in_tiny_chunks(SHAPES["one text"](250 * KIB))
    yield "pipelined requests", 100 * KIB, _HEALTH * 4000 + post(chat())


def cpu_clock(pid: int) -> Callable[[], float]:
    """Seconds of a process's CPU time, to the nanosecond."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return lambda: time.clock_gettime(clock.value)


def connect(gateway: Proxy) -> socket.socket:
    return socket.create_connection(("127.0.0.1", urlsplit(gateway.url).port), 60)


def probe(gateway: Proxy, longest: "Synchronized[float]") -> None:
    cpu = cpu_clock(gateway.pid)
    with connect(gateway) as connection:
        while True:
            before = cpu()
            connection.sendall(_HEALTH)
            while not connection.recv(4096).endswith(b"}"):
                pass
            longest.value = max(longest.value, cpu() - before)
            time.sleep(0.0005)


def exchange(gateway: Proxy, data: bytes) -> int:
    """Returns the status."""
    with connect(gateway) as connection, ThreadPoolExecutor(1) as thread:
        thread.submit(connection.sendall, data)
        return int(connection.makefile("rb").read()[9:12])


def reference(gateway: Proxy) -> float:
    """The gateway's CPU seconds for 100 requests of 2 KB."""
    rng, cpu, rounds = random.Random(0), cpu_clock(gateway.pid), []
    for _ in range(5):
        bodies, before = [request(rng) for _ in range(1000)], cpu()
        asyncio.run(send(gateway.url, bodies, 16))
        rounds.append((cpu() - before) / 10)
    return median(rounds)


@contextlib.contextmanager
def probing(gateway: Proxy) -> Iterator["Synchronized[float]"]:
    longest = multiprocessing.Value("d", 0.0)
    prober = multiprocessing.Process(target=probe, args=(gateway, longest))
    prober.start()
    try:
        yield longest
    finally:
        prober.kill()


def hold_ups(gateway: Proxy, most: int) -> float:
    """Prints each shape's worst size. Returns the worst ratio."""
    unit = reference(gateway)
    print(f"100 requests of 2 KB take {unit * 1e3:.1f} ms.\n")
    print("| body | longest hold-up | at | largest served | refusals take |\n" + "|---" * 5 + "|")
    shapes: dict[str, list[tuple[float, int, int, float]]] = {}
    with probing(gateway) as longest:
        for name, size, data in cases(most):
            longest.value, began = 0.0, time.monotonic()
            status = exchange(gateway, data)
            took = time.monotonic() - began
            if status not in (200, 413):
                raise RuntimeError(f"{name}, {size} bytes: status {status}")
            time.sleep(0.02)  # freeing the body counts too
            shapes.setdefault(name, []).append((longest.value / unit, size, status, took))
    for name, rows in shapes.items():
        ratio, size, *_ = max(rows)
        served = max(size for _, size, status, _ in rows if status == 200)
        refusals = [took for *_, status, took in rows if status != 200]
        refusal = f"{max(refusals):.1f} s" if refusals else ""
        print(
            f"| {name} | {ratio:.2f}× | {size // KIB:,} KiB | {served // KIB:,} KiB | {refusal} |"
        )
    return max(max(rows)[0] for rows in shapes.values())


def crowd(gateway: Proxy, size: int, count: int = 40) -> None:
    data, peak = post(SHAPES["an image"](size)), 0
    with ThreadPoolExecutor(count) as threads:
        uploads = [threads.submit(exchange, gateway, data) for _ in range(count)]
        while not all(upload.done() for upload in uploads):
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, gateway.memory())
            time.sleep(0.05)
    served = sum(upload.result() == 200 for upload in uploads)
    print(f"\n{count} uploads of {size // MIB} MiB at once: {served} served, in {peak // MIB} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtests.bodies", description=__doc__)
    parser.add_argument("--most", type=int, default=60, help="the largest body, in MiB")
    options = parser.parse_args()
    with paced_engines(4) as engines, proxy("draftgate", engines, MODEL) as gateway:
        worst = hold_ups(gateway, options.most * MIB)
        crowd(gateway, min(options.most, 48) * MIB)
    if worst > 1:
        sys.exit(f"missed: a body held others up {worst:.2f} times as long as 100 requests")


if __name__ == "__main__":
    main()
