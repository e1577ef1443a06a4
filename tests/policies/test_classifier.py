import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.config.classifiers import load_classifier
from gateway.errors import UsageError
from policies.classifier import MAX_WORKLOADS, UnknownWorkload, WorkloadRule
from policies.classifier.prompts import EXCERPT, read_prompt
from policies.requests import WORKLOADS, Label, Traits

POEM = "Write a poem about the first snow of winter"
SORT = "Write a Python function that sorts a list of tuples by their second item"
SUM = "A farmer has 48 eggs and sells 3/8 of them. How many eggs are left?"
SOURCE = "def mean(xs):\n    t = 0\n    for x in xs:\n        t += x\n    return t / len(x)\n" * 2
TOOLS = [{"type": "function", "function": {"name": "search"}}]
HEADER = "x-draftgate-workload"


@pytest.fixture(scope="module")
def classify():
    return load_classifier().classify


def chat(*turns, system=None, **fields):
    messages = [{"role": "system", "content": system}] if system else []
    for index, turn in enumerate(turns):
        messages.append({"role": "assistant" if index % 2 else "user", "content": turn})
    return {"messages": messages, **fields}


@pytest.mark.parametrize(("text", "workload"), [(POEM, "chat"), (SORT, "code"), (SUM, "math")])
def test_every_api_is_read_alike(classify, text, workload):
    requests = [
        chat(text),
        chat([{"type": "image_url", "image_url": {}}, {"type": "text", "text": text}]),
        {"prompt": text},
        {"prompt": [text, text]},
        {"input": text, "instructions": "Be brief."},
        {"input": [{"role": "user", "content": [{"type": "input_text", "text": text}]}]},
        chat(text) | {"system": [{"type": "text", "text": "Be brief."}]},
    ]
    assert {classify(request).workload for request in requests} == {workload}


@pytest.mark.parametrize(
    ("body", "workload"),
    [
        (chat(POEM, tools=TOOLS), "tool_use"),
        (chat(POEM, functions=TOOLS), "tool_use"),
        (chat(POEM, tools=[]), "chat"),
        (chat(SUM, tools=TOOLS, tool_choice="none"), "math"),
        (chat(SUM, tools=TOOLS, tool_choice={"type": "none"}), "math"),
        (chat(SUM, functions=TOOLS, function_call="none"), "math"),
        ({"messages": [{"role": "tool", "content": "12"}]}, "tool_use"),
        (chat(POEM, None, [{"type": "tool_result", "content": "12"}]), "tool_use"),
        ({"input": [{"type": "function_call_output", "output": "12"}]}, "tool_use"),
        ({"prompt": "hello", "suffix": "}"}, "code"),
    ],
)
def test_structure_comes_before_text(classify, body, workload):
    assert classify(body).workload == workload


def test_tools_described_in_the_system_prompt_make_tool_use(classify):
    system = "You can call these tools: add(a, b), divide(a, b). Reply with the call as JSON."
    assert classify(chat(SUM, system=system)).workload == "tool_use"
    assert classify(chat(SUM, system="You are a helpful assistant.")).workload == "math"


def test_a_follow_up_keeps_its_workload_and_a_new_topic_does_not(classify):
    code = (SORT, f"```python\n{SOURCE}```")
    assert classify(chat(*code, "now in Rust")).workload == "code"
    assert classify(chat(*code, "are you sure?")).workload == "code"
    assert classify(chat(SUM, "48 - 18 = 30.", "are you sure?")).workload == "math"
    assert classify(chat(*code, POEM)).workload == "chat"


@pytest.mark.parametrize(
    ("body", "traits"),
    [
        (chat(SORT), Traits.NONE),
        (chat(f"Fix the bug in this code:\n{SOURCE}"), Traits.COPIES),
        (chat(f"Repeat this code exactly:\n{SOURCE}"), Traits.COPIES),
        (chat(f"Explain what this does:\n{SOURCE}"), Traits.NONE),
        (chat(SORT, prediction={"type": "content", "content": SOURCE}), Traits.COPIES),
        (chat("Hãy kể cho tôi nghe về Hà Nội"), Traits.NON_ENGLISH),
        (chat("请介绍一下长城", temperature=1), Traits.NON_ENGLISH | Traits.HOT),
        (chat(POEM, temperature=0.7), Traits.NONE),
        (chat(POEM, temperature=1.2, top_k=1), Traits.NONE),
    ],
)
def test_traits(classify, body, traits):
    assert classify(body).traits == traits


def test_the_header_wins_and_traits_remain(classify):
    label = classify(chat(SUM, temperature=1.0), headers={HEADER: "Tool-Use"})
    assert label == Label("tool_use", Traits.HOT)


def test_an_unknown_name_in_the_header_lists_the_known_ones():
    classifier = load_classifier(rules=[WorkloadRule("Legal-Review")])
    assert classifier.classify(chat(POEM)).workload == "chat"
    assert classifier.classify({}, headers={HEADER: "legal review"}).workload == "legal_review"
    with pytest.raises(UnknownWorkload, match=r"'poetry'.*tool_use, legal_review"):
        classifier.classify({}, headers={HEADER: "poetry"})


def test_the_first_rule_whose_conditions_all_hold_wins():
    rules = [
        WorkloadRule("both", keys=("app",), models=("small",)),
        WorkloadRule("team", headers={"X-Team": "red"}),
        WorkloadRule("winter", pattern=r"(?i)\bSNOW\b"),
    ]
    classify = load_classifier(rules=rules).classify
    red = {"x-team": "red"}
    assert classify(chat(POEM, model="small"), key="app", headers=red).workload == "both"
    assert classify(chat(POEM, model="large"), key="app", headers=red).workload == "team"
    assert classify(chat(POEM, tools=TOOLS), headers={"x-team": "blue"}).workload == "winter"
    assert classify(chat(SUM, system="Let it snow")).workload == "winter"
    assert classify(chat(SUM, model="small")).workload == "math"


def test_a_pattern_that_would_backtrack_for_ever_finishes():
    classify = load_classifier(rules=[WorkloadRule("x", pattern="(a+)+$")], enabled=False).classify
    assert classify(chat("a" * 1000 + "!")).workload == "chat"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "a/b"}, "ASCII letters"),
        ({"name": "x", "pattern": "("}, "not valid RE2"),
        ({"name": "x", "pattern": "(?=a)"}, "lookaround"),
        ({"name": "x", "pattern": ""}, "empty"),
        ({"name": "x", "pattern": "[ab]{900}"}, "too large"),
    ],
)
def test_a_bad_rule_says_what_is_wrong(fields, message):
    with pytest.raises(ValueError, match=message):
        WorkloadRule(**fields)


def test_user_defined_workloads_are_limited():
    rules = [WorkloadRule(f"w{n}") for n in range(MAX_WORKLOADS + 1)]
    assert len(load_classifier(rules=rules[1:]).workloads) == len(WORKLOADS) + MAX_WORKLOADS
    with pytest.raises(UsageError, match=f"the limit is {MAX_WORKLOADS}"):
        load_classifier(rules=rules)


def test_switched_off_it_calls_everything_chat():
    assert load_classifier(enabled=False).classify(chat(SORT, tools=TOOLS)) == Label("chat")


@pytest.mark.parametrize("body", [None, [], {}, {"prompt": [1, 2]}, {"messages": 3}, chat(" ")])
def test_what_cannot_be_read_is_chat(classify, body):
    assert classify(body) == Label("chat")


def test_a_huge_request_is_cut_to_excerpts():
    huge = "x" * 5_000_000
    prompt = read_prompt(chat(*[huge] * 100_000, [{"text": huge}] * 100_000, system=huge))
    assert all(0 < len(text) <= EXCERPT for text in (prompt.latest, prompt.earlier, prompt.system))


FIELDS = "messages input prompt system role content text type tools tool_choice temperature model"
JSON = st.recursive(
    st.sampled_from([None, True, 10**400, 0.5, "user", "system", "assistant", "\ud800", "\r"])
    | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(FIELDS.split()), inner),
)
RULED = load_classifier(rules=[WorkloadRule("x", models=("m",)), WorkloadRule("y", pattern="é")])


@settings(deadline=None, max_examples=60)
@given(JSON, JSON)
def test_any_json_gets_a_label(value, content):
    for body in (value, chat(content, value, content, system=value)):
        assert RULED.classify(body).workload in RULED.workloads
