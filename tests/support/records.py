"""Capture files, made for a test or read back by one."""

import json

from tests.support.captures import MODEL


def record(number, *turns, **fields):
    """A record whose tokens and question follow from `number`."""
    messages = [{"role": "user", "content": text} for text in turns or [f"Question {number}"]]
    return {
        "version": 1,
        "time": 0,
        "id": str(number),
        "model": MODEL,
        "workload": "chat",
        "request": {"model": MODEL, "messages": messages},
        "prompt_token_ids": [1, number],
        "token_ids": [7, 8, 9],
        **fields,
    }


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    """Without a last line that is still being written."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]


def captured(directory):
    return [row for path in sorted(directory.glob("*.jsonl")) for row in read_lines(path)]
