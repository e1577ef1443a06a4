"""Capture in front of the real engines."""

import json
import re

import httpx
import pytest

from tests.support.captures import MODEL
from tests.support.gateways import CHAT, GatewayProcess, chat, write_policy
from tests.support.waiting import wait_for

COMPLETIONS = "/v1/completions"
COPY = "Repeat this exactly: one two three four five six seven eight nine ten"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "parameters": {
                "type": "object",
                "properties": {"city": {"enum": ["Oslo", "Rome"]}},
                "required": ["city"],
                "additionalProperties": False,
            },
        },
    }
]
# SmolLM2 is too small to call a tool unprompted, so its answer is held to the parser's syntax.
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
REQUESTS = {
    "chat": (CHAT, chat(COPY, max_tokens=10)),
    "stop string": (CHAT, chat(COPY, max_tokens=16, stop=["four five"])),
    "tool call": (CHAT, chat(tools=TOOLS, max_tokens=48, structured_outputs={"choice": [CALL]})),
    "logprobs": (CHAT, chat(COPY, max_tokens=3, logprobs=True)),
    "own ids": (CHAT, chat(COPY, max_tokens=3, return_token_ids=True)),
    "completion": (COMPLETIONS, {"model": MODEL, "prompt": "a b c a b c a", "max_tokens": 6}),
}
# What differs between any two replies: ids, clocks, and the last digits of a probability.
INCIDENTAL = re.compile(rb'"(id|created|logprob|\w+_ms|tokens_per_second)":("[^"]*"|[-+.e\d]+)')


@pytest.fixture(scope="module")
def capturing(pool, tmp_path_factory):
    """A gateway that captures all that it sends to one speculating engine."""
    folder = tmp_path_factory.mktemp("capture")
    entry = next(each for each in pool.entries() if each["name"] == "ngram-3")
    capture = {"directory": "traffic", "sample": 1}
    path = write_policy(folder, {"version": 1, "engines": [entry], "capture": capture})
    with GatewayProcess(folder, "--config", path) as gateway:
        gateway.wait_healthy()
        yield gateway, folder / "traffic", entry["url"]


def record_of(reply, directory):
    def find():
        lines = [
            line for path in directory.iterdir() for line in path.read_bytes().splitlines(True)
        ]
        records = [json.loads(line) for line in lines if line.endswith(b"\n")]
        return next((each for each in records if each["id"] == reply.headers["x-request-id"]), None)

    return wait_for(find)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("case", REQUESTS)
def test_the_client_gets_the_same_bytes_and_the_record_has_every_token(capturing, case, stream):
    gateway, directory, engine = capturing
    path, request = REQUESTS[case]
    request = request | {"temperature": 0, "stream": stream}

    tapped = gateway.http.post(path, json=request)
    untapped = gateway.http.post(path, json=request, headers={"x-draftgate-capture": "off"})

    assert tapped.status_code == 200, tapped.text
    assert INCIDENTAL.sub(b"", tapped.content) == INCIDENTAL.sub(b"", untapped.content)
    assert (b'token_ids":[' in tapped.content) == (case == "own ids")
    record = record_of(tapped, directory)
    tokens = {"model": MODEL, "tokens": record["token_ids"]}
    text = httpx.post(f"{engine}/detokenize", json=tokens, timeout=60).json()["prompt"]
    assert text.startswith(CALL if case == "tool call" else text_of(tapped, stream))
    if case == "tool call":
        assert b'"finish_reason":"tool_calls"' in tapped.content
        # The parser held text back, so the engine sent more events than the client got.
        assert tapped.text.count("data: ") < record["steps"]
    elif case == "stop string":
        assert "four five" in text and "four five" not in text_of(tapped, stream)
    elif case == "chat":
        assert record["acceptance"]["accepted"] > 0 and record["speculative"]["method"] == "ngram"


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_response_is_captured_and_its_ids_are_hidden(capturing, stream):
    gateway, directory, _ = capturing
    request = {"model": MODEL, "input": COPY, "max_output_tokens": 6, "stream": stream}
    reply = gateway.http.post("/v1/responses", json=request | {"temperature": 0})
    assert '"input_messages":null' in reply.text and '"tokens":[' not in reply.text
    assert len(record_of(reply, directory)["token_ids"]) == 6


def text_of(reply, stream):
    events = re.findall(r"^data: (\{.*)$", reply.text, re.M) if stream else [reply.text]
    choices = [json.loads(event)["choices"][0] for event in events]
    parts = [each.get("delta", each.get("message", each)) for each in choices]
    return "".join(part.get("content") or part.get("text") or "" for part in parts)
