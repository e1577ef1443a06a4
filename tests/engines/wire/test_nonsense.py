"""Whatever an engine sends, estimates stay finite, recover, and can be stored and read back."""

import json
import re
from collections import Counter, deque
from random import Random

import pytest

from engines.wire.dialects import CHAT
from engines.wire.feedback import Exchange, decode, outcome_of
from engines.wire.health import parse_models
from engines.wire.metrics import parse_counters
from engines.wire.verdicts import Verdict, judge_reply
from policies.estimation.engines import Engine
from policies.requests import Request
from policies.routing.router import Router
from policies.settings import Setting
from tests.support.captures import FOLDER, Capture

ODD = [
    *(b"0", b"1", b"-1", b"0.5", b"1e-320", b"99", b"30000", b"60000000", b"4294967296"),
    *(b"18446744073709551615", b"1e308", b"1e999", b"NaN", b"-Infinity", b"null", b'"7"', b"[]"),
]
NUMBER = re.compile(rb"(?<=[ :,\[])[0-9][0-9.e+-]*(?=[,\]}\n])")
REPLY = Capture("spec_chat").body
STEPS, STEP_TIME, USERS = 4, 0.02, 8  # the captured reply made 15 tokens in 4 steps


class Pool:
    """Two equal engines and a router, joined by the bytes of replies and /metrics pages."""

    def __init__(self, rng, setting):
        self.rng, self.now, self.router = rng, 0.0, Router(Random(0))
        self.engines = [Engine(name, name, setting) for name in "ab"]
        self.answered, self.counters, self.open = Counter(), {}, deque()
        for engine in self.engines:
            self.router.add(engine)

    def run(self, requests, damage):
        """`damage` is the chance that each number which engine a sends is replaced."""
        placed = Counter()
        for number in range(requests):
            self.now += (STEPS + 1) * STEP_TIME / USERS
            request = Request(str(number), "m", "chat", prompt_tokens=50, max_tokens=20)
            self.open.append(self.router.route(request, self.engines, self.now))
            placed[self.open[-1].engine.name] += 1
            if len(self.open) > USERS:
                self._answer(self.open.popleft(), damage)
            for engine in self.engines if number % 10 == 0 else ():
                self._scrape(engine, damage)
        return placed

    def _load(self, engine):
        return sum(each.engine is engine for each in self.open)

    def _damaged(self, engine, text, damage):
        def swap(number):
            return self.rng.choice(ODD) if self.rng.random() < damage else number[0]

        return NUMBER.sub(swap, text) if damage and engine.name == "a" else text

    def _answer(self, placement, damage):
        engine, reply = placement.engine, json.loads(REPLY)
        step = 1000 * STEP_TIME * (0.6 + 0.05 * self._load(engine))
        reply["metrics"] |= {"time_to_first_token_ms": step, "generation_time_ms": STEPS * step}
        feedback = decode(self._damaged(engine, json.dumps(reply).encode(), damage))
        self.answered[engine.name] += 1
        outcome = None
        if judge_reply(CHAT, 200, b"", feedback) is Verdict.SERVED:
            seen = Exchange(self.now - placement.started, most_prompt=2048, most_output=20)
            outcome = outcome_of(feedback, seen)
        if observation := self.router.finish(placement, outcome, self.now):
            self.router.learn(observation, self.now)

    def _scrape(self, engine, damage):
        replies = self.answered[engine.name]
        series = {
            "num_requests_running": self._load(engine),
            "num_requests_waiting": 0,
            "kv_cache_usage_perc": 0.01,
            "generation_tokens_total": 16 * replies,
            "prompt_tokens_total": 50 * replies,
            "spec_decode_num_drafts_total": 4 * replies,
            "spec_decode_num_draft_tokens_total": 12 * replies,
            "spec_decode_num_accepted_tokens_total": 12 * replies,
        }
        page = "".join(f"vllm:{name} {value}\n" for name, value in series.items()).encode()
        before = self.counters.get(engine.name)
        now = parse_counters(self._damaged(engine, page, damage), before)
        self.counters[engine.name] = now
        if before and not now.follows(before):
            self.router.restarted(engine, self.now)
        else:
            self.router.read(engine, now.since(before or now), self.now)

    def estimates(self):
        return [self.router.describe(engine, ["chat"]) for engine in self.engines]


@pytest.mark.parametrize("seed", range(12))
def test_estimates_are_finite_recover_and_can_be_stored(seed):
    rng = Random(seed)
    pool = Pool(rng, rng.choice([None, Setting("ngram", 3)]))
    for _ in range(4):
        pool.run(rng.randrange(10, 120), rng.choice([0, 0.02, 0.1, 0.5]))
        json.dumps(pool.estimates(), allow_nan=False)
        stored = json.loads(json.dumps(pool.router.dump(), allow_nan=False))
        (other := Router(Random(0))).load(stored)
        assert json.loads(json.dumps(other.dump())) == stored
    pool.run(300, damage=0)
    assert 80 <= pool.run(200, damage=0)["a"] <= 120
    a, b = pool.estimates()
    assert a["workloads"]["chat"]["tokens_per_step"] == pytest.approx(15 / STEPS, rel=0.1)
    assert a["step_time"] == pytest.approx(b["step_time"], rel=0.3)


@pytest.mark.parametrize("seed", range(4))
def test_an_engine_has_its_half_back_soon_after_six_seconds_of_nonsense(seed):
    pool = Pool(Random(seed), None)
    pool.run(100, damage=0)
    pool.run(480, damage=0.5)
    pool.run(100, damage=0)
    assert 40 <= pool.run(100, damage=0)["a"] <= 60
    assert not pool.estimates()[0]["warnings"]


@pytest.mark.parametrize("value", [b"18446744073709551615", b"1e6", b"-1", b"NaN", b"+Inf", b"x"])
def test_a_gauge_that_cannot_be_true_is_unknown(value):
    page = (FOLDER / "spec_metrics.txt").read_bytes()
    gauges = rb"(\nvllm:(?:num_requests_(?:running|waiting)|kv_cache_usage_perc)\S+) \S+"
    counters = parse_counters(re.sub(gauges, rb"\1 " + value, page))
    assert (counters.running, counters.waiting, counters.kv_usage) == (None, None, None)
    assert counters.generated == 1505


def test_a_total_that_cannot_be_true_is_neither_growth_nor_a_restart():
    before = parse_counters(b"vllm:generation_tokens_total 100\n")
    for value in (b"NaN", b"1e30", b"1e12"):
        now = parse_counters(b"vllm:generation_tokens_total %b\n" % value, before)
        assert (now.follows(before), now.since(before).generated) == (True, 0)


def test_a_model_card_keeps_only_what_can_be_passed_on():
    cards = b"""{"data": [7, {"id": 5}, {"id": "\\ud800"}, {"id": "m", "max_model_len": 1e999,
        "created": NaN, "root": "\\ud800", "permission": [{"x": Infinity}], "owned_by": "vllm"}]}"""
    (model,) = parse_models(cards).values()
    assert model.card == {"id": "m", "max_model_len": None, "owned_by": "vllm"}
    assert model.context is None
