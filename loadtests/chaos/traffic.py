"""The chaos run's clients. Each knows the text that it should get, and judges what it got."""

import asyncio
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from random import Random

from engines.emulator.answers import compose
from engines.emulator.options import Options
from engines.emulator.requests import read_prompts, read_request
from engines.wire.client import Client, Connection, EngineError, Unreachable
from loadtests.replicas_rig import MODEL, Program, comes_true

KEY = "chaos-client-key"
PATIENCE = 60.0  # seconds; far longer than any fault
_MAX_OPEN = 500  # requests
_LONG = 600  # tokens
_OPTIONS = Options(MODEL)
_QUESTIONS = {
    "math": "Solve 3x + {0} = 17 for x, and prove that the solution is the only one.",
    "code": "Write a Python function that parses record {0} of a CSV file, with tests.",
    "chat": "Tell me something cheerful about house number {0} on a street by the sea.",
}


class Ending(StrEnum):
    COMPLETE = "complete"
    HUNG_UP = "hung up by the client"
    CUT = "cut, with an error"
    REFUSED = "refused"
    SILENT = "ended in silence"
    WRONG = "wrong or repeated text"


@dataclass(slots=True)
class SentRequest:
    began: float
    ended: float = 0.0
    ending: Ending = Ending.SILENT
    replica: str = ""
    engine: str = ""
    detail: str = ""


def make_request(rng: Random, long_stream: bool) -> tuple[bytes, str]:
    """A request unlike any other, and the answer that every engine gives to it."""
    workload = rng.choice(list(_QUESTIONS))
    length = _LONG if long_stream or rng.random() < 0.005 else rng.randint(8, 40)
    question = _QUESTIONS[workload].format(rng.getrandbits(48))
    request = {
        "model": MODEL,
        # Three new prefixes a request fill the router's bounded memory of them early in the run.
        "messages": [{"role": role, "content": question} for role in ("user", "assistant", "user")],
        "temperature": 0,
        "stream": long_stream or rng.random() < 0.6,
        "simulated": {"workload": workload, "output_tokens": length},
    }
    body = json.dumps(request).encode()
    asked = read_request(body, _OPTIONS)
    (prompt,) = read_prompts(asked, True, _OPTIONS.context)
    return body, "".join(compose(asked, prompt, 0, _OPTIONS.context).tokens)


def judge(received: bytes, streamed: bool, expected: str) -> Ending:
    """Judge the body of a 200, as far as it came."""
    if not streamed:
        try:
            text = json.loads(received)["choices"][0]["message"]["content"]
        except ValueError:
            return Ending.SILENT
        return Ending.COMPLETE if text == expected else Ending.WRONG
    text, ending = "", Ending.SILENT
    for event in received.split(b"\n\n")[:-1]:
        data = event.removeprefix(b"data: ")
        if data == b"[DONE]":
            ending = Ending.COMPLETE if ending is Ending.SILENT else ending
        elif "error" in (fields := json.loads(data)):
            ending = Ending.CUT
        elif ending is not Ending.SILENT:
            return Ending.WRONG  # text after the end
        else:
            text += "".join(choice["delta"].get("content") or "" for choice in fields["choices"])
    right = text == expected if ending is Ending.COMPLETE else expected.startswith(text)
    return ending if right else Ending.WRONG


class Clients:
    """Clients behind a load balancer that retries only a connection that was refused."""

    def __init__(self, replicas: Sequence[Program], seed: int) -> None:
        self.records: list[SentRequest] = []
        self.sent = 0
        self.withdrawn: set[str] = set()  # replicas that get no new requests
        self._clients = {replica.name: Client(replica.url, KEY) for replica in replicas}
        self._rng = Random(seed)
        self._long_streams: list[SentRequest] = []
        self._long_to_send = 0

    async def run(self, requests: int, rate: float, enough: asyncio.Event) -> None:
        """Send `rate` a second, until `requests` are sent and `enough` is set."""
        room, due = asyncio.Semaphore(_MAX_OPEN), time.monotonic()
        async with asyncio.TaskGroup() as clients:
            while self.sent < requests or not enough.is_set():
                due = max(due + 1 / rate, time.monotonic() - 1)
                await asyncio.sleep(due - time.monotonic())
                await room.acquire()
                self.sent += 1
                names = sorted(self._clients.keys() - self.withdrawn)
                self._rng.shuffle(names)
                patience = self._rng.uniform(0, 0.08) if self._rng.random() < 0.05 else None
                task = clients.create_task(self._record(names, patience))
                task.add_done_callback(lambda _: room.release())

    async def send(self, replicas: Sequence[str], patience: float | None = None) -> SentRequest:
        """One request. With `patience`, the client hangs up after that many seconds."""
        record = SentRequest(time.monotonic())
        body, expected = make_request(self._rng, self._long_to_send > 0)
        if self._long_to_send:
            self._long_to_send -= 1
            self._long_streams.append(record)
        try:
            async with asyncio.timeout(PATIENCE if patience is None else patience):
                reply = await self._open(replicas, body, record)
                try:
                    await _read(reply, expected, record)
                finally:
                    reply.release()
        except TimeoutError:
            record.ending = Ending.SILENT if patience is None else Ending.HUNG_UP
            record.detail = "no answer in time"
        except EngineError as error:
            record.detail = str(error)
        record.ended = time.monotonic()
        return record

    async def catch_streaming(self, engine: str) -> None:
        """Make the next requests long streams, and wait briefly for one to be on this engine."""
        self._long_streams, self._long_to_send = [], 24

        async def caught() -> bool:
            return any(each.engine == engine and not each.ended for each in self._long_streams)

        await comes_true(caught, 2)

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    async def _record(self, replicas: Sequence[str], patience: float | None) -> None:
        self.records.append(await self.send(replicas, patience))

    async def _open(self, replicas: Sequence[str], body: bytes, record: SentRequest) -> Connection:
        headers = b"content-type: application/json\r\n"
        for record.replica in replicas:
            try:
                client = self._clients[record.replica]
                return await client.open(b"POST", b"/v1/chat/completions", headers, body)
            except Unreachable:
                continue
        raise EngineError("no replica took the connection")


async def _read(reply: Connection, expected: str, record: SentRequest) -> None:
    record.engine = reply.header(b"x-draftgate-engine").decode()
    received = b""
    try:
        while data := await reply.read():
            received += data
    except EngineError as error:
        record.detail = str(error)
    if reply.status == 200:
        streamed = b"event-stream" in reply.header(b"content-type")
        record.ending = judge(received, streamed, expected)
    else:
        record.ending = Ending.REFUSED
    if record.ending is not Ending.COMPLETE:
        record.detail += f"{reply.status} {received[-200:]!r}"
