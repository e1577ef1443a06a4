"""Real vLLM exchanges, from tests/captures."""

import json
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "captures"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Capture:
    name: str

    @property
    def raw(self):
        return (FOLDER / f"{self.name}.http").read_bytes()

    @property
    def request(self):
        return json.loads((FOLDER / f"{self.name}.req.json").read_bytes())

    @property
    def path(self):
        for word in ("completions", "messages", "responses"):
            if word in self.name:
                return f"/v1/{word}"
        return "/v1/chat/completions"

    @property
    def status(self):
        return int(self.raw.split()[1])

    @property
    def body(self):
        head, _, rest = self.raw.partition(b"\r\n\r\n")
        if b"transfer-encoding: chunked" not in head:
            return rest
        body = b""
        while rest.strip():
            size, _, rest = rest.partition(b"\r\n")
            body, rest = body + rest[: int(size, 16)], rest[int(size, 16) + 2 :]
        return body

    @property
    def events(self):
        return [event + b"\n\n" for event in self.body.split(b"\n\n") if event]

    @property
    def without_usage(self):
        return b"".join(event for event in self.events if b'"choices":[]' not in event)
