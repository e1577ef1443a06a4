import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from policies.prefixes import MAX_PREFIXES, measure_prompt

TOOLS = [{"type": "function", "function": {"name": "search", "description": "Finds. " * 40}}]


def say(role, text):
    return {"role": role, "content": text}


def prefixes(**body):
    return measure_prompt(body)[1]


def chat_turn(n):
    return [say("assistant", f"answer {n} " * 30), say("user", f"câu hỏi {n} " * 30)]


def tool_turn(n):
    call = {"id": f"c{n}", "function": {"name": "search", "arguments": f'{{"q": {n}}}'}}
    results = [{"role": "tool", "tool_call_id": f"c{n}", "content": f"{n}.{i}"} for i in range(20)]
    return [{"role": "assistant", "content": None, "tool_calls": [call]}, *results]


def responses_turn(n):
    return [
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "name": "search", "arguments": f'{{"q": {n}}}'},
        {"type": "function_call_output", "output": f"found {n}"},
    ]


def anthropic_turn(n):
    result = {"type": "tool_result", "content": [{"type": "text", "text": f"found {n}"}]}
    return [say("assistant", [{"type": "tool_use", "input": {"q": n}}]), say("user", [result])]


@pytest.mark.parametrize(
    ("key", "turn"),
    [
        ("messages", chat_turn),
        ("messages", tool_turn),
        ("input", responses_turn),
        ("messages", anthropic_turn),
    ],
)
@pytest.mark.parametrize("opening", [[], [say("system", "Be brief. " * 900)]])
def test_each_turn_repeats_the_longest_prefix_of_the_turn_before(key, turn, opening):
    history = [*opening, say("user", "Hello " * 50)]
    for n in range(30):
        before = prefixes(tools=TOOLS, **{key: history})
        history = history + turn(n)
        after = prefixes(tools=TOOLS, **{key: history})
        assert before[-1] in after[:-1]
        assert len(after) <= MAX_PREFIXES


@pytest.mark.parametrize("whole", ["The quick fox. " * 20_000, "né 東京 " * 9000, [*range(9000)]])
def test_a_completion_prompt_that_grows_repeats_its_longest_hash(whole):
    for size in (100, 900, 5000):
        assert prefixes(prompt=whole[:size])[-1][0] in dict(prefixes(prompt=whole))


def test_a_responses_string_is_the_first_turn_of_a_later_list():
    first = prefixes(input="Hello " * 50)
    assert first[-1] in prefixes(input=[say("user", "Hello " * 50), *chat_turn(1)])


def test_conversations_share_their_system_prompt_and_nothing_after_it():
    system = say("system", "Be brief. " * 50)
    one, other = (prefixes(messages=[system, say("user", q), *chat_turn(1)]) for q in "ab")
    assert set(one) & set(other) == {one[0]}


def test_questions_about_one_document_share_its_start():
    one, other = (prefixes(messages=[say("user", "A fact. " * 4000 + q)]) for q in "ab")
    assert max(tokens for _, tokens in set(one) & set(other)) > 4000


@pytest.mark.parametrize("change", [{"tools": TOOLS}, {"model": "lora"}, {"cache_salt": "s"}])
def test_other_tools_another_model_or_a_salt_share_nothing(change):
    messages = [say("user", "Hello " * 50)]
    assert not dict(prefixes(messages=messages)).keys() & dict(
        prefixes(messages=messages, **change)
    )


def test_tokens_count_tools_and_wide_characters_but_not_image_bytes():
    def tokens(content, **more):
        return measure_prompt({"messages": [say("user", content)], **more})[0]

    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 10**6}}
    assert tokens("word" * 1000) == 1000
    assert tokens("東" * 1000) == 750
    assert tokens([image]) == 256
    assert tokens("word", tools=TOOLS * 50) > 4000


def test_hashes_are_the_same_in_another_process():
    body = {"model": "m", "messages": [say("user", "Hello " * 50)]}
    code = f"from policies.prefixes import measure_prompt; print(measure_prompt({body!r}))"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert printed.strip() == str(measure_prompt(body))


KEYS = st.sampled_from(
    [
        "messages",
        "input",
        "prompt",
        "tools",
        "system",
        "model",
        "role",
        "type",
        "content",
        "text",
        "tool_calls",
        "image_url",
    ]
)
JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["", "assistant", "\ud800" * 99]),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=12,
)


@settings(deadline=None, max_examples=150, suppress_health_check=list(HealthCheck), database=None)
@given(st.dictionaries(KEYS, JSON, max_size=3))
def test_no_body_raises(body):
    tokens, found = measure_prompt(body)
    assert [size for _, size in found] == sorted(size for _, size in found)
    assert all(0 <= size <= tokens for _, size in found)
