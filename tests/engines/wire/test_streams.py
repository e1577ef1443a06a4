import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.wire import streams
from engines.wire.client import EngineError
from engines.wire.dialects import CHAT, MESSAGES, RESPONSES
from engines.wire.streams import EventStream
from tests.support.captures import Capture

USAGE = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 7}}
TRAPS = [
    "usage",
    "error",
    "[DONE]",
    '"choices":[]',
    "\n\ndata: [DONE]\n\n",
    json.dumps(USAGE),
    "\u2028",
]
TEXTS = st.lists(st.sampled_from(TRAPS) | st.text(max_size=8), max_size=6)


@given(TEXTS, st.sampled_from(["\n", "\r\n"]), st.booleans(), st.booleans(), st.data())
def test_whatever_the_text_and_the_split_each_event_passes_when_it_is_whole(
    texts, newline, spaced, hide, data
):
    def event(payload):
        separators = None if spaced else (",", ":")
        text = json.dumps(payload, separators=separators, ensure_ascii=False)
        return f"data:{' ' * spaced}{text}{newline * 2}".encode()

    tokens = [event({"choices": [{"delta": {"content": text}}]}) for text in texts]
    usage = event(USAGE)
    events = [
        f": ping{newline * 2}".encode(),
        *tokens,
        usage,
        f"data: [DONE]{newline * 2}".encode(),
    ]
    body = b"".join(events)
    cuts = sorted(data.draw(st.sets(st.integers(1, len(body) - 1), max_size=12)))

    stream, passed = EventStream(CHAT, hide), b""
    for start, end in pairwise([0, *cuts, len(body)]):
        passed += stream.feed(body[start:end])
        whole = [each for at, each in enumerate(events) if sum(map(len, events[: at + 1])) <= end]
        assert passed == b"".join(each for each in whole if not (hide and each is usage))
        assert stream.ended == (end == len(body))
    assert (stream.events, stream.error, stream.feedback.counts()[1]) == (len(texts), None, 7)


@given(
    st.lists(
        st.binary(max_size=12) | st.sampled_from([b"\n", b"\r\n", b"data:", b'"error"', b"{", b"}"])
    )
)
def test_any_bytes_pass_in_order_and_never_raise(pieces):
    stream = EventStream(CHAT)
    passed = b"".join(map(stream.feed, pieces))
    assert b"".join(pieces).startswith(passed)
    assert b"\n\n" not in b"".join(pieces)[len(passed) :]


@pytest.mark.parametrize(
    ("dialect", "name"), [(MESSAGES, "spec_messages_stream"), (RESPONSES, "spec_responses_stream")]
)
def test_the_other_apis_end_and_count_in_their_own_way(dialect, name):
    stream, (*most, last) = EventStream(dialect), Capture(name).events
    stream.feed(b"".join(most))
    assert not stream.ended
    stream.feed(last)
    assert (stream.ended, stream.error) == (True, None)
    assert stream.feedback.counts()[:2] == (50, 16)


def test_usage_on_a_token_event_is_not_hidden():
    event = b'data: {"choices":[{"text":"a"}],"usage":{"completion_tokens":1}}\n\n'
    assert EventStream(CHAT, hide_usage=True).feed(event) == event


def test_a_last_line_without_its_blank_line_still_ends_the_stream():
    stream = EventStream(CHAT)
    assert (stream.feed(b"data: [DONE]\n"), stream.finish(), stream.ended) == (
        b"",
        b"data: [DONE]\n",
        True,
    )


def test_an_endless_event_is_refused(monkeypatch):
    monkeypatch.setattr(streams, "MAX_EVENT", 100)
    with pytest.raises(EngineError, match="an event of over"):
        EventStream(CHAT).feed(b"data: " + b"x" * 100)


@pytest.mark.parametrize("beat", [b": ping", b"data: ping", b"data:", b"data: {}", b"event: ping"])
def test_a_heartbeat_is_passed_on_but_is_no_output(beat):
    stream, token = EventStream(CHAT), b'data:{"choices":[{"text":"a"}]}\n\n'
    for data in (beat + b"\n\n", token, beat + b"\n\n" + token, beat + b"\n\ndata: [DONE]\n\n"):
        assert stream.feed(data) == data
    assert stream.events == 2
