"""The keys that find pods and confine the tuner."""

from datetime import datetime

import pytest

from gateway.config import load_config
from gateway.config.checks import nothing_to_tune, preflight
from gateway.errors import UsageError
from tests.support.gateways import policy, write_policy

ATTACHED = {"url": "http://127.0.0.1:1"}
NIGHTS = {"days": "Mon–Fri", "start": "22:00", "end": "6:00", "timezone": "Europe/Berlin"}


@pytest.fixture
def load(tmp_path):
    return lambda *engines, **tuning: load_config(
        write_policy(tmp_path, policy(engines or [ATTACHED], tuning=tuning))
    )


@pytest.mark.parametrize(
    ("now", "opens"),
    [
        ("2027-01-04T20:59Z", "2027-01-04T21:00Z"),  # a Monday
        ("2027-01-04T21:00Z", None),
        ("2027-01-09T04:59Z", None),  # Friday's runs into Saturday
        ("2027-01-09T05:00Z", "2027-01-11T21:00Z"),
        ("2027-03-27T12:00Z", "2027-03-29T20:00Z"),  # summer time begins in between
    ],
)
def test_a_window_follows_its_time_zone_over_midnight_and_the_weekend(load, now, opens):
    found = load(windows=[NIGHTS]).tuning.next_window(datetime.fromisoformat(now))
    assert found == (opens and datetime.fromisoformat(opens))


def test_any_of_several_windows_will_do(load):
    weekend = {"days": ["Saturday", "sun"], "start": "00:00", "end": "24:00", "timezone": "UTC"}
    tuning = load(windows=[NIGHTS, weekend]).tuning
    assert tuning.next_window(datetime.fromisoformat("2027-01-10T23:59Z")) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"timezone": "Berlin"}, "time zone's name"),
        ({"timezone": "../etc/passwd"}, "time zone's name"),
        ({"timezone": "Europe"}, "time zone's name"),
        ({"days": "mo"}, "mon-fri"),
        ({"days": 1}, "mon-fri"),
        ({"start": "10pm"}, "24-hour clock"),
        ({"end": 6}, "24-hour clock"),
    ],
)
def test_a_bad_window_is_refused_with_its_key(load, change, message):
    with pytest.raises(UsageError, match=rf"windows\[0\].{next(iter(change))}: .*{message}"):
        load(windows=[NIGHTS | change])


@pytest.mark.parametrize(
    ("selector", "read"),
    [
        ({"app": "vllm", "llm-d.ai/serving": True}, "app=vllm,llm-d.ai/serving=true"),
        ({"matchLabels": {"app": "vllm"}}, "app=vllm"),
        (" app = vllm, role in (a, b),!old", "app = vllm, role in (a, b),!old"),
    ],
)
def test_a_selector_is_read_as_kubectl_or_a_manifest_writes_it(load, selector, read):
    (engine,) = load({"kubernetes": {"selector": selector, "port": "8200"}}).engines
    assert (engine.kubernetes.selector, engine.kubernetes.port) == (read, 8200)


@pytest.mark.parametrize(
    ("keys", "beside", "message"),
    [
        ({"selector": ""}, {}, "by their labels"),
        ({"selector": {}}, {}, "by their labels"),
        ({"selector": "app: vllm"}, {}, "by their labels"),
        ({"selector": {"matchExpressions": [{"key": "a"}]}}, {}, "by their labels"),
        ({"namespace": "../secrets"}, {}, "lower-case"),
        ({"port": 0}, {}, "the number or the name"),
        ({}, ATTACHED, "read from each pod"),
        ({}, {"args": ["--seed=1"]}, "only for launched engines"),
    ],
)
def test_a_bad_kubernetes_entry_is_refused(load, keys, beside, message):
    with pytest.raises(UsageError, match=message):
        load({"kubernetes": {"selector": "app=vllm"} | keys} | beside)


def test_a_gpu_in_use_is_not_spare(load):
    with pytest.raises(UsageError, match="GPU 1 is not spare"):
        load({"model": "m", "gpus": [0, 1]}, spare_gpus=[1, 2])


def test_a_mode_that_can_change_nothing_is_warned_of(load):
    said, one, drafts = [], {"model": "m", "gpus": [0, 1]}, {"candidates": ["ngram"]}
    preflight(load(mode="auto"), None, tell=said.append)
    assert said[0].startswith("warning: tuning.mode: nothing can be changed")
    assert "no `tuning.candidates`" in nothing_to_tune(load(one, ATTACHED, mode="approve"))
    assert "spare_gpus" in nothing_to_tune(load(one, mode="auto", spare_gpus=[2], **drafts))
    assert not nothing_to_tune(load(one, mode="auto", spare_gpus=[2, 3], **drafts))
    assert not nothing_to_tune(load(one, ATTACHED, mode="auto", **drafts))
    assert not nothing_to_tune(load(mode="advise"))
