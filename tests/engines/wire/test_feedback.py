import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.wire.feedback import Exchange, decode, outcome_of
from engines.wire.metrics import parse_counters
from policies.requests import Acceptance, Source
from tests.support.captures import FOLDER, Capture
from tests.support.strategies import JSON

PAGE = (FOLDER / "spec_metrics.txt").read_bytes()


def outcome(name, **seen):
    return outcome_of(decode(Capture(name).body), Exchange(10.0, **seen))


def edited(change):
    reply = json.loads(Capture("spec_chat").body)
    change(reply)
    return outcome_of(decode(json.dumps(reply).encode()), Exchange(10.0))


def test_a_captured_reply_gives_steps_positions_and_times():
    found = outcome("spec_chat")
    assert (found.source, found.output_tokens, found.steps) == (Source.REPLY, 16, 4)
    assert found.acceptance == Acceptance(4, 12, 12, (4, 4, 4))
    assert (found.prefill_time, found.decode_time) == pytest.approx((0.3434, 1.413), rel=1e-3)


def test_steps_without_a_draft_are_counted():
    def rarely_drafts(reply):
        reply["usage"]["completion_tokens"] = 101
        reply["metrics"]["speculative_decoding"] |= {
            "acceptance_histogram": [1, 1, 0, 2],
            "num_accepted_draft_tokens": 7,
        }

    found = edited(rarely_drafts)
    assert (found.steps, found.acceptance.per_position) == (93, (3, 2, 2))
    assert outcome("spec_chat_no_drafts").steps == 2


def test_drafted_tokens_that_were_not_verified_do_not_count_against_acceptance():
    def trimmed(reply):
        counts = {"acceptance_histogram": [2, 2, 0, 0], "num_accepted_draft_tokens": 2}
        reply["metrics"]["speculative_decoding"] |= counts | {"num_verified_draft_tokens": 3}

    found = edited(trimmed).acceptance
    assert (found, found.is_plausible) == (Acceptance(4, 3, 2, (2, 0, 0)), True)


def test_replies_that_show_no_steps_claim_none():
    assert outcome("spec_chat_one_token").steps is None
    assert outcome("spec_chat_stop_string").steps is None
    assert outcome("spec_chat_n2", sequences=2, plain=True).steps is None
    assert outcome("nospec_chat", plain=True).steps == 15


@pytest.mark.parametrize(
    "nonsense",
    [
        {"num_spec_steps": -4},
        {"num_spec_steps": True},
        {"num_draft_tokens": 3},
        {"num_draft_tokens": 13},
        {"acceptance_histogram": [0, 0, 0, 5]},
        {
            "acceptance_histogram": [0, 0, 0, 40],
            "num_spec_steps": 40,
            "num_draft_tokens": 120,
            "num_accepted_draft_tokens": 120,
        },
    ],
)
def test_counts_that_cannot_be_true_are_dropped(nonsense):
    found = edited(lambda reply: reply["metrics"]["speculative_decoding"].update(nonsense))
    assert (found.acceptance, found.steps, found.output_tokens) == (None, None, 16)


@pytest.mark.parametrize("milliseconds", [-1, 0, 1e9, 10**400, float("nan"), "5"])
def test_times_that_cannot_be_true_are_dropped(milliseconds):
    found = edited(lambda reply: reply["metrics"].update(generation_time_ms=milliseconds))
    assert (found.decode_time, found.steps) == (None, 4)


@given(st.data())
def test_no_value_anywhere_in_a_reply_raises_or_gives_impossible_steps(data):
    def corrupt(reply):
        metrics = reply["metrics"]
        holder = data.draw(
            st.sampled_from([reply, reply["usage"], metrics, metrics["speculative_decoding"]])
        )
        holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(JSON)

    found = edited(corrupt)
    assert found is None or found.steps is None or 0 < found.steps <= found.output_tokens + 3


def test_the_captured_metrics_pages_are_read():
    counters = parse_counters(PAGE)
    assert counters.acceptance == Acceptance(241, 722, 451, (172, 146, 133))
    assert (counters.generated, counters.prefilled, counters.kv_capacity) == (1505, 2174, 11648)
    assert counters.started is not None
    hits = re.sub(rb"(vllm:prefix_cache_hits_total\S+) 0.0", rb"\1 1087.0", PAGE)
    assert (counters.cache_hit_rate, parse_counters(hits).cache_hit_rate) == (0, 0.5)
    assert parse_counters((FOLDER / "nospec_metrics.txt").read_bytes()).acceptance is None
    assert parse_counters(b"<html>") is None


def test_data_parallel_ranks_add_up_and_the_old_cache_name_is_known():
    page = b"""vllm:num_requests_running{engine="0",model_name="a} 9"} 2.0
vllm:num_requests_running{engine="1"} 3.0 1700000000
vllm:num_requests_waiting NaN
vllm:gpu_cache_usage_perc{engine="0"} 0.5
vllm:gpu_cache_usage_perc{engine="1"} 0.25
"""
    counters = parse_counters(page)
    assert (counters.running, counters.waiting, counters.kv_usage) == (5, None, 0.375)


def test_a_scrape_is_the_change_and_a_reset_is_a_restart():
    before = parse_counters(PAGE)
    page = PAGE.replace(b"} 241.0", b"} 243.0").replace(b"} 722.0", b"} 728.0")
    after = parse_counters(page.replace(b"} 451.0", b"} 452.0").replace(b"} 172.0", b"} 173.0"))
    assert after.follows(before)
    assert after.since(before).acceptance == Acceptance(2, 6, 1, (1, 0, 0))
    assert not parse_counters(PAGE.replace(b"} 1505.0", b"} 3.0")).follows(before)
