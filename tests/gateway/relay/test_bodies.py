import json

from hypothesis import given
from hypothesis import strategies as st

from gateway.relay.bodies import edit_body, parse_body, usage_request
from tests.support.strategies import JSON

OPTIONS = st.none() | st.dictionaries(st.sampled_from(["include_usage", "other"]), JSON)


@given(
    st.dictionaries(st.text(st.characters(), max_size=4), JSON, max_size=4),
    st.fixed_dictionaries({}, optional={"stream_options": OPTIONS | JSON}),
    st.sampled_from([None, 1, "\t"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_the_edit_changes_the_request_for_usage_and_nothing_else(rest, options, indent, encoding):
    request = {"stream": True, **options, **rest, "decoy": {"stream_options": "}"}}
    body = (json.dumps(request, indent=indent) + " \n").encode(encoding)
    fields = parse_body(body)
    edits = usage_request(fields)
    given = request.get("stream_options")
    if not edits:
        assert not isinstance(given, dict | None) or given["include_usage"] not in (None, False)
        return
    expected = json.loads(body) | {"stream_options": (given or {}) | {"include_usage": True}}
    # Compared as text, so that key order counts and NaN equals itself.
    assert json.dumps(json.loads(edit_body(body, fields, edits))) == json.dumps(expected)


def test_values_keep_their_own_spelling_when_a_key_is_replaced():
    body = b'{"n": 1.0E+2, "stream_options": null, "stream": true, "s": "\\u00e9\\/"}'
    fields = parse_body(body)
    edited = edit_body(body, fields, usage_request(fields))
    assert (
        edited
        == b'{"n":1.0E+2,"stream_options":{"include_usage":true},"stream":true,"s":"\\u00e9\\/"}'
    )


def test_utf_16_is_read_but_never_edited():
    body = '{"stream": true}'.encode("utf-16")
    assert edit_body(body, parse_body(body), {"a": 1}) is None
