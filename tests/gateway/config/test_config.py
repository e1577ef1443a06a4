import json

import pytest
import yaml

from gateway.config import load_config
from gateway.errors import UsageError
from policies.settings import Setting

CLEAN = """\
version: 1
engines:
  - {name: a, url: "http://127.0.0.1:8001"}
  - name: b
    model: Qwen/Qwen3-8B
    gpus: [1]
    speculative: {method: eagle3, model: org/drafter, num_speculative_tokens: 3, new: [1]}
routing:
  policy: least_load
  rules:
    - {workloads: [tool_use], pin: [a]}
tuning: {mode: off}
"""
LARGE_PATTERNS = "classifier: {workloads: [&x {name: x, pattern: '[ab]{400}'}, *x, *x]}"


@pytest.fixture
def load(tmp_path):
    def read(text, **options):
        path = tmp_path / "policy.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(path, **options)

    return read


def test_a_clean_file_reads_as_written(load):
    config = load(CLEAN)
    assert config.tuning.mode == "off"
    assert [engine.setting for engine in config.engines] == [
        None,
        Setting("eagle3", 3, "org/drafter", '{"new": [1]}'),
    ]
    assert [launch.name for launch in config.launches] == ["b"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("tool_use", "Tool-Use").replace("eagle3", "EAGLE-3"),
        CLEAN.replace("least_load", "Least-Load").replace("[a]", "a").replace("off", "OFF"),
        CLEAN.replace("8001", "8001/"),
        CLEAN.replace("8001", "8001/v1/").replace("http://", ""),
        CLEAN + "auth:\nstate:\n",
        json.dumps(yaml.safe_load(CLEAN.replace("off", "'off'")), indent="\t"),
    ],
)
def test_however_it_was_saved_or_spelled_it_reads_the_same(load, text):
    assert load(text) == load(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1\n", "", ":1: version: missing; add `version: 1`"),
        ("version: 1", "version: 2", ":1: version: this draftgate reads version 1"),
        ("  policy:", "  polcy:", ":9: routing.polcy: unknown key; did you mean `policy`?"),
        ("gpus:", "gpu:", ":6: engines[1].gpu: unknown key; did you mean `gpus`?"),
        ("[1]\n", "2\n", ":6: engines[1].gpus: list the GPUs by their index, like [2]"),
        ("least_load", "fastest", ":9: routing.policy: should be 'adaptive', 'least_load'"),
        ("least_load", "static", "routing.weights: the static policy needs weights"),
        ("name: b", "name: a", ":4: engines[1].name: the name 'a' is used twice"),
        ("name: b", 'name: "../b\\r\\nx"', ":4: engines[1].name: this can't be a name"),
        (
            "pin: [a]",
            "pin: [c]",
            ":11: routing.rules[0].pin: there is no engine named 'c'; use one of: a, b",
        ),
        ("tool_use", "tools", "there is no workload named 'tools'; use one of: math, code"),
        ("http://", "ftp://", ":3: engines[0].url: this is not an engine's URL"),
        ("http://", "http://me:secret@", "put the engine's key in `api_key`"),
        ("    model: Qwen/Qwen3-8B\n", "", ":4: engines[1]: give a `url`"),
        ("tokens: 3", "tokens: 0", "num_speculative_tokens: should be greater than 0 (found 0)"),
        ("gpus: [1]", "args: --port=9", "engines[1].args: draftgate sets --port itself"),
        ("tuning", "routing", ":12: not valid YAML: `routing` appears twice"),
        ("version: 1", "version:\xa01", "line 1 has a no-break space"),
        ("  policy", "\tpolicy", "indent with spaces"),
        (
            "org/drafter",
            '"${NO_SUCH}"',
            ":7: engines[1].speculative.model: the variable NO_SUCH is not set",
        ),
        (
            "tuning: {mode: off}",
            "auth: {admin_key: a secret}",
            ":12: auth.admin_key: a key must be",
        ),
        ("tuning: {mode: off}", "auth: {api_keys: [secret]}", "auth.api_keys[0]: expected keys"),
        ("tuning: {mode: off}", "loop: &a [*a]", "more than 100,000 values or 32 levels"),
        ("tuning: {mode: off}", "deep: " + "[" * 900, "nested deeper than 32"),
        ("tuning: {mode: off}", LARGE_PATTERNS, "classifier.workloads: the patterns are too large"),
        (CLEAN, "", "expected the keys `version: 1`"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(load, old, new, message):
    with pytest.raises(UsageError) as raised:
        load(CLEAN.replace(old, new))
    (line,) = str(raised.value).splitlines()
    assert "policy.yaml" in line and message in line
    assert "secret" not in line.partition("policy.yaml")[2]


@pytest.mark.parametrize("secret", ["sk-Ab3dEf9", "hunter2", "opensesame", "hf_AbCdEfGh"])
@pytest.mark.parametrize(
    "slip",
    [
        "auth: {api_keys: [{name: app, key KEY}]}",
        "auth: {api_keys: [{name: app, key:KEY}]}",
        "auth: {api_keys: [{name: app, KEY}]}",
        "auth: {api_keys: [{KEY: app}]}",
        "auth: {api_keys: [{name: app KEY, key: k}]}",
        "auth: {api_keys: [{name: app, key: k, capture: KEY}]}",
        "auth: {admin_key: *KEY}",
        "auth: {admin_key: !KEY }",
        "auth: {admin_key: !!int KEY}",
        "auth: {admin_key: !!bool KEY}",
        "auth: {admin_key: '${KEY}'}",
        "auth: {admin_key: [KEY]}",
        "auth: {admin_key: {KEY}}",
        "admin_key KEY: ",
        "state: {redis_url:redis://:KEY@host}",
        "launch: {env: {HF_TOKEN KEY}}",
        "launch: {env: {HF_TOKEN=KEY}}",
        "launch: {args: [--hf-token KEY]}",
        "launch: {args: --api-key KEY}",
        "launch: {command: HF_TOKEN=KEY vllm}",
        "engines: [{name: a, url: 'https://host', tls: {certificate: KEY}}]",
        "classifier: {workloads: [{name: mine, keys: KEY}]}",
        "engines: [{name: a, url: 'http://host?key=KEY'}]",
        "engines: [{name: a, url: host, api_key:KEY}]",
        "engines: [{name: a, url: host, KEY}]",
    ],
)
def test_no_slip_puts_a_secret_into_the_error(load, slip, secret):
    start = "version: 1\n" if slip.startswith("engines") else CLEAN
    with pytest.raises(UsageError, match=r"policy\.yaml") as raised:
        load(start + slip.replace("KEY", secret))
    assert secret not in str(raised.value).partition("policy.yaml")[2]


def test_variables_override_the_file_and_flags_override_both(load, monkeypatch):
    monkeypatch.setenv("DRAFTGATE_ROUTING__OBJECTIVE", "latency")
    monkeypatch.setenv("DRAFTGATE_ROUTING__POLICY", "round_robin")
    monkeypatch.setenv("DRAFTGATE_SERVER__PORT", "9000")
    monkeypatch.setenv("DRAFTGATE_PORT", "tcp://10.0.0.1:80")  # Kubernetes sets this for a Service
    config = load(CLEAN, flags={"routing": {"policy": "adaptive"}}, engines=["127.0.0.1:8002"])
    assert (config.routing.policy, config.routing.objective) == ("adaptive", "latency")
    assert (config.server.port, len(config.routing.rules)) == (9000, 1)
    assert config.engines[2].url == "http://127.0.0.1:8002"


def test_a_mistake_in_a_variable_or_a_flag_is_not_blamed_on_the_file(load, monkeypatch):
    with pytest.raises(UsageError, match=r"^--policy: should be"):
        load(CLEAN, flags={"routing": {"policy": "x"}})
    monkeypatch.setenv("DRAFTGATE_SERVER__PORT", "high")
    with pytest.raises(UsageError, match=r"^DRAFTGATE_SERVER__PORT: server.port: should be"):
        load(CLEAN)


def test_secrets_come_from_the_environment_or_a_file_and_stay_hidden(load, monkeypatch, tmp_path):
    monkeypatch.setenv("APP_KEY", "sk: ${not} #again".replace(" ", ""))
    (tmp_path / "admin").write_bytes(b"\xef\xbb\xbfsk-admin\r\n")
    keys = '[{name: app, key: "${APP_KEY}"}, {name: old, key: 0123}]'
    auth = load(CLEAN + f'auth: {{api_keys: {keys}, admin_key: "${{file:admin}}"}}').auth
    assert [key.key.get_secret_value() for key in auth.api_keys] == ["sk:${not}#again", "0123"]
    assert auth.admin_key.get_secret_value() == "sk-admin"
    assert "sk" not in repr(auth)


def test_paths_are_relative_to_the_file(load, tmp_path):
    assert load(CLEAN + "launch: {log_directory: logs}").launches[0].log == tmp_path / "logs/b.log"
