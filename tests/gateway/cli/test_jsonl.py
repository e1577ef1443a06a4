import json

import pytest

from gateway.cli import jsonl
from gateway.cli.jsonl import Row, read_rows
from gateway.errors import UsageError

REQUEST = {"messages": [{"role": "user", "content": "你好\u2028é"}]}
LINE = json.dumps(REQUEST, ensure_ascii=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    labelled = f'{{"workload": "Tool-Use", "source": "s", "lang": "zh", "request": {LINE}}}'
    path = tmp_path / "rows.jsonl"
    path.write_bytes(newline.join([LINE, " ", labelled]).encode(encoding))
    assert list(read_rows(path)) == [Row(1, REQUEST), Row(3, REQUEST, "tool_use", "s", "zh")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{", "not valid JSON"),
        (b"[]", "one JSON object"),
        (b'{"text": "hi"}', "expected a request"),
        (b'{"messages": "hi"}', "must be a list"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "", "workload": 3}', '"workload" must be a string'),
        (b'{"prompt": "", "weight": 0}', '"weight" must be a number'),
        pytest.param(b"[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, cause):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(LINE.encode() + b"\n\n" + line)
    with pytest.raises(UsageError, match=f"line 3: .*{cause}"):
        list(read_rows(path))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"cannot read .*absent"):
        list(read_rows(tmp_path / "absent"))


@pytest.mark.parametrize("form", ["list", "indented", "lines"])
def test_sharegpt_gives_each_conversations_opening(tmp_path, monkeypatch, form):
    monkeypatch.setattr(jsonl, "_PIECE", 7)
    said = [
        ("gpt", "Hi"),
        ("system", "Be brief ]"),
        ("human", "Sum\ud83d"),
        ("gpt", "3"),
        ("human", "?"),
    ]
    talks = [said, [], said[:1], [(" User ", "Again")]]
    items = [
        {"id": "x", "conversations": [{"from": a, "value": b} for a, b in each]} for each in talks
    ]
    text = json.dumps(items, indent=2 if form == "indented" else None)
    path = tmp_path / "sharegpt.json"
    path.write_text("\n".join(map(json.dumps, items)) if form == "lines" else text, "utf-8-sig")
    assert [[tuple(m.values()) for m in row.request["messages"]] for row in read_rows(path)] == [
        [("system", "Be brief ]"), ("user", "Sum?")],
        [("user", "Again")],
    ]
    for damaged in (text[:-1], text[:-20], text + "x"):
        path.write_text(damaged)
        with pytest.raises(UsageError, match=r"line \d+: not valid JSON"):
            list(read_rows(path))
    path.write_text(text.replace("human", "customer"))
    with pytest.raises(UsageError, match="a turn is from 'customer'"):
        list(read_rows(path))
