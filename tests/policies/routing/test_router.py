import json
import math
from collections import Counter
from itertools import count
from random import Random

import msgspec
import pytest
from msgspec.structs import replace

from policies.estimation.engines import Engine
from policies.estimation.observations import Observation
from policies.requests import Acceptance, Outcome, Request, Scrape, Source, Traits
from policies.routing import affinity
from policies.routing.balancing import Rule, allowed
from policies.routing.router import EXPLAINED, MAX_IDENTITIES, POLICIES, Router
from policies.settings import Setting

PLAIN, SHORT, LONG = Setting(), Setting("ngram", 3), Setting("ngram", 8)
CODE = Request("r", "m", "code", prompt_tokens=100)


class Bench:
    """A router before engines that answer 81 tokens, one request at a time."""

    def __init__(self, *settings, seed=0, **options):
        self.router = Router(Random(seed), **options)
        self.engines = [Engine(name, s.label, s) for name, s in zip("abcd", settings, strict=False)]
        self.now, self.ids = 0.0, count()
        for engine in self.engines:
            self.router.add(engine)

    def route(self, request=CODE):
        request = replace(request, id=str(next(self.ids)))
        return self.router.route(request, self.engines, self.now)

    def answer(self, placement):
        length = placement.engine.setting.length
        steps = {0: 80, 3: 40, 8: 20}[length]
        counts = Acceptance(steps, steps * length, 80 - steps, (steps,) * (80 // steps - 1))
        prefill = 0.01 + 1e-4 * (placement.request.prompt_tokens - placement.cached)
        self.now += prefill + steps * 0.01
        return Outcome(
            81,
            prefill + steps * 0.01,
            Source.REPLY,
            steps,
            counts if length else None,
            queue_time=0.0,
            prefill_time=prefill,
            decode_time=steps * 0.01,
        )

    def send(self, times=1, request=CODE):
        chosen = Counter()
        for _ in range(times):
            placement = self.route(request)
            observation = self.router.finish(placement, self.answer(placement), self.now)
            self.router.learn(observation, self.now)
            chosen[placement.engine.name] += 1
        return chosen

    def describe(self, index):
        return self.router.describe(self.engines[index], ["code", "chat"])


def test_round_robin_takes_turns_and_least_load_counts_other_replicas():
    assert Bench(PLAIN, SHORT, LONG, policy="round_robin").send(9) == dict.fromkeys("abc", 3)
    bench = Bench(PLAIN, PLAIN, policy="least_load")
    bench.engines[0].load.elsewhere = 6
    assert Counter(bench.route().engine.name for _ in range(5)) == {"b": 5}


def test_static_follows_its_weights_and_balances_what_they_leave_out():
    bench = Bench(PLAIN, SHORT, LONG, policy="static", weights={"code": {"a": 3, "b": 1}})
    chosen = bench.send(400)
    assert set(chosen) == {"a", "b"}
    assert 260 < chosen["a"] < 340
    assert set(bench.send(3, replace(CODE, workload="chat"))) == {"a", "b", "c"}


def test_every_policy_learns_and_a_reload_keeps_it():
    bench = Bench(PLAIN, SHORT, LONG, policy="round_robin")
    bench.send(30)
    bench.router.configure(policy="adaptive", exploration=0)
    assert bench.send(20) == {"c": 20}


@pytest.mark.parametrize("option", [{"policy": "x"}, {"objective": "x"}, {"exploration": 2}])
def test_a_bad_option_is_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Router(Random(0), **option)


def test_a_rule_needs_all_of_its_lists_to_match():
    rules = [Rule(workloads=("code",), keys=("app",), pin=("a", "b")), Rule(bar=("b",))]
    keyed = replace(CODE, key="app")
    assert [allowed(rules, keyed, name) for name in "abc"] == [True, False, False]
    assert [allowed(rules, CODE, name) for name in "abc"] == [True, False, True]


@pytest.mark.parametrize("policy", POLICIES)
def test_rules_hold_under_exploration_and_failover(policy):
    rules, weights = [Rule(workloads=("code",), pin=("a", "b"))], {"code": {"c": 1}}
    bench = Bench(PLAIN, SHORT, LONG, policy=policy, rules=rules, weights=weights, exploration=1)
    assert "c" not in bench.send(400)
    assert bench.router.route(CODE, bench.engines[2:], bench.now) is None


def test_a_capped_request_goes_to_an_engine_that_can_obey_while_there_is_one():
    rules = [Rule(workloads=("code",), max_length=3), Rule(max_length=5)]
    bench = Bench(
        LONG, SHORT, PLAIN, Setting("ngram", 8, live=True), policy="round_robin", rules=rules
    )
    assert set(bench.send(8)) == {"b", "c", "d"}
    placement = bench.router.route(CODE, bench.engines[:1], bench.now)
    assert (placement.engine.name, placement.max_length) == ("a", 3)


def test_capped_requests_are_kept_together_since_a_cap_holds_a_whole_batch():
    live = Setting("ngram", 8, live=True)
    bench = Bench(live, live, live, rules=[Rule(workloads=("chat",), max_length=0)], exploration=0)
    chat = replace(CODE, workload="chat")
    bench.send(30), bench.send(30, chat)
    for engine in bench.engines:
        bench.router.read(engine, Scrape(0, 0, 0.0, length_mode="live", mean_length=6), bench.now)
    for _ in range(30):
        bench.route()
        bench.now += 0.1
    assert len({bench.route(chat).engine.name for _ in range(5)}) == 1


@pytest.mark.parametrize(("mode", "length"), [("live", 8), ("live", 0), ("pinned", 0)])
def test_slower_tokens_are_an_ailment_only_if_the_length_has_not_moved(mode, length):
    bench = Bench(Setting("ngram", 8, live=True))
    for scrape, stretch in [(("live", 8), 1), ((mode, length), 3)]:
        for number in range(40):
            if number % 10 == 0:
                bench.router.read(
                    bench.engines[0], Scrape(0, 0, 0, None, 0, 0, 0, None, *scrape), 0
                )
            placement = bench.route()
            outcome = replace(bench.answer(placement), decode_time=0.2 * stretch)
            bench.router.learn(bench.router.finish(placement, outcome, bench.now), bench.now)
    assert bool(bench.describe(0)["warnings"]) == (length == 8)


def test_requests_carry_their_expected_acceptance_to_an_engine_that_shows_the_plugin():
    bench = Bench(LONG)
    bench.send(10)
    assert bench.route().acceptance is None
    bench.router.read(bench.engines[0], Scrape(0, 0, 0.0, length_mode="live"), bench.now)
    assert bench.route().acceptance == pytest.approx(1)
    assert bench.route(replace(CODE, workload="chat")).acceptance is None


def test_exploration_keeps_trying_poor_engines_within_its_share():
    bench = Bench(PLAIN, SHORT, LONG, exploration=0.01)
    bench.send(300)
    chosen = bench.send(1500)
    assert chosen["a"] and chosen["b"]
    assert chosen["a"] + chosen["b"] <= 15


def test_a_failed_request_releases_its_load_once_and_earns_nothing():
    bench = Bench(LONG)
    placement = bench.route()
    assert placement.load.total == 1
    assert [bench.router.finish(placement, None, 1.0) for _ in range(2)] == [None, None]
    assert placement.load.total == 0
    assert bench.describe(0)["workloads"]["code"]["requests"] == 0


@pytest.mark.parametrize("policy", ["adaptive", "least_load"])
@pytest.mark.parametrize("measured", [0, 30])
@pytest.mark.parametrize("reply", [None, Outcome(0, 0.001)])
def test_an_engine_that_answers_at_once_without_serving_does_not_look_idle(policy, measured, reply):
    bench, refused = Bench(LONG, PLAIN, PLAIN, PLAIN, policy=policy), 0
    bench.send(measured)
    for _ in range(240):
        placement = bench.route()
        if placement.engine.name == "a":
            refused += 1
            bench.router.finish(placement, reply, bench.now, refused=reply is None)
    assert 0 < refused <= 12
    for _ in range(4):
        bench.router.read(bench.engines[0], Scrape(0, 0, 0.0), bench.now)
    assert bench.send(10)["a"] == 10


def test_every_prompt_of_a_request_is_priced():
    bench = Bench(PLAIN)
    bench.send(5)
    one, eight = (bench.route(replace(CODE, prompts=n, sequences=n)).prices[0] for n in (1, 8))
    assert eight.prefill == pytest.approx(8 * one.prefill)


def test_a_replaced_engine_finishes_its_requests_and_teaches_its_successor_nothing():
    bench = Bench(LONG)
    bench.send(5)
    placement = bench.route()
    bench.engines = [Engine("a", "other", SHORT)]
    bench.router.add(bench.engines[0])
    bench.router.learn(bench.router.finish(placement, bench.answer(placement), 9.0), 9.0)
    assert (placement.load.total, bench.router.engines["a"].load.total) == (0, 0)
    assert bench.describe(0)["workloads"]["code"]["tokens_per_step"] is None


def test_the_description_has_measured_figures_and_none_for_the_rest():
    bench = Bench(PLAIN, LONG)
    chosen = bench.send(60)
    state = json.loads(json.dumps(bench.describe(1), allow_nan=False))
    assert state["step_time"] == pytest.approx(0.01, rel=0.05)
    assert state["workloads"]["code"] == {
        "requests": chosen["b"],
        "weight": pytest.approx(0.97, abs=0.03),
        "tokens_per_step": pytest.approx(4),
        "acceptance_rate": pytest.approx(3 / 8),
        "per_position": pytest.approx([1, 1, 1]),
        "source": "per_request",
    }
    assert not any(state["workloads"]["chat"].values())


def test_a_recent_request_is_explained_and_old_ones_are_dropped():
    bench = Bench(PLAIN, LONG, exploration=0)
    bench.send(EXPLAINED + 1, replace(CODE, traits=Traits.COPIES | Traits.HOT, max_tokens=50))
    latest = bench.router.explain(str(EXPLAINED))
    assert bench.router.explain("0") is None
    assert bench.router.recent(3)[0][1] == latest
    assert (latest["traits"], latest["expected_output_tokens"]) == (["copies", "hot"], 50)
    assert (latest["engine"], latest["reason"]) == ("b", "lowest cost")
    assert [cost["engine"] for cost in latest["costs"]] == ["b", "a"]
    for cost in latest["costs"]:
        parts = sum(cost[part] for part in ("queue", "prefill", "decode", "delay"))
        assert cost["cost"] == pytest.approx(parts, abs=1e-5)


@pytest.mark.parametrize(("objective", "charged"), [("throughput", True), ("latency", False)])
def test_only_the_throughput_objective_charges_for_delaying_others(objective, charged):
    bench = Bench(LONG, objective=objective)
    bench.send(5)
    bench.route(), bench.route()
    assert (bench.router.recent(1)[0][1]["costs"][0]["delay"] > 0) == charged


def turn(*hashes):
    prefixes = tuple((digest, 20_000 * n) for n, digest in enumerate(hashes, 1))
    return replace(CODE, prompt_tokens=prefixes[-1][1], prefixes=prefixes)


def test_a_long_history_stays_on_its_engine_until_that_restarts():
    bench = Bench(SHORT, LONG, policy="round_robin")
    for n in range(20):
        bench.send(request=turn(100 + n))
    assert bench.send(request=turn(1)) == {"a": 1}
    bench.router.configure(policy="adaptive", exploration=0)
    assert bench.send(request=turn(2)) == {"b": 1}
    assert bench.send(request=turn(1, 3)) == {"a": 1}
    bench.router.restarted(bench.engines[0], bench.now)
    assert bench.send(request=turn(1, 3, 4)) == {"b": 1}


def test_a_shared_system_prompt_does_not_pin_everyone_to_one_engine():
    bench = Bench(LONG, LONG, LONG, LONG)
    for n in range(20):
        bench.send(request=turn(100 + n))
    requests = [replace(turn(1), prefixes=((1, 19_900), (n, 20_000))) for n in range(2, 42)]
    chosen = Counter()
    for request in requests:
        chosen[bench.route(request).engine.name] += 1
        bench.now += 0.5  # the prompt takes 2 s to prefill
    assert min(chosen[name] for name in "abcd") >= 7


def test_the_memory_of_prefixes_is_bounded_and_keeps_those_in_use(monkeypatch):
    monkeypatch.setattr(affinity, "GENERATION", 50)
    memory, load = affinity.Affinity(), Bench(PLAIN).router.engines["a"].load
    for n in range(1000):
        memory.record(((-1, 100), (n, 200)), load)
    assert len(memory) <= 100
    assert memory.find(((-1, 100),)) and not memory.find(((0, 200),))


def test_a_replica_learns_estimates_and_affinity_from_anothers_observations():
    one, other = Bench(SHORT, LONG, policy="round_robin"), Bench(SHORT, LONG, exploration=0)
    for n in range(21):
        placement = one.route(turn(n))
        sent = msgspec.msgpack.encode(one.router.finish(placement, one.answer(placement), one.now))
        observation = msgspec.msgpack.decode(sent, type=Observation)
        one.router.learn(observation, one.now)
        other.router.learn(observation, -5e6)
        other.router.learn(replace(observation, engine="unknown"), 0.0)
    assert other.describe(1) == one.describe(1)
    assert other.route(turn(20, 99)).engine.name == "a"


def test_replicas_with_one_stale_view_do_not_all_rush_to_the_idle_engine():
    chosen = Counter()
    for seed in range(8):
        bench = Bench(PLAIN, PLAIN, PLAIN, PLAIN, seed=seed, policy="least_load")
        for engine in bench.engines:
            engine.load.elsewhere = 70
        for _ in range(40):
            bench.route()
            bench.now += 1
        bench.engines[0].load.elsewhere = 40
        chosen.update(bench.route().engine.name for _ in range(20))
    # Even shares of the 160 would be 62 and 33 each; without the allowance it takes all.
    assert chosen["a"] < 80


def test_load_from_clients_that_bypass_the_gateway_counts():
    bench = Bench(PLAIN, PLAIN, policy="least_load")
    for second in range(3):
        bench.router.read(bench.engines[0], Scrape(9, 0, 0.1, generated=500), second)
    assert bench.send(4) == {"b": 4}


@pytest.mark.parametrize("early", [True, False])
def test_a_dump_restores_the_estimates_before_or_after_engines_are_added(early):
    bench, fresh = Bench(PLAIN, SHORT, LONG), Bench(PLAIN, SHORT, LONG, exploration=0)
    bench.send(50)
    if early:
        fresh.router = Router(Random(0), exploration=0)
    fresh.router.load(json.loads(json.dumps(bench.router.dump(), allow_nan=False)))
    for engine in fresh.engines if early else ():
        fresh.router.add(engine)
    assert fresh.send(5) == {"c": 5}


def damaged(value):
    """Every copy of `value` with one leaf or branch spoilt."""
    yield "junk"
    if isinstance(value, float):
        yield math.nan
    if isinstance(value, dict):
        for key in value:
            yield from (value | {key: spoilt} for spoilt in damaged(value[key]))
    if isinstance(value, list) and value:
        yield from ([spoilt, *value[1:]] for spoilt in damaged(value[0]))


def test_a_damaged_dump_is_refused_and_changes_nothing():
    bench, other = Bench(LONG), Bench(LONG)
    bench.send(20), other.send(3)
    good, before = json.loads(json.dumps(bench.router.dump())), other.router.dump()
    for data in (*damaged(good), good | {"version": 3}, {}):
        with pytest.raises(ValueError, match="damaged"):
            other.router.load(data)
    assert other.router.dump() == before


def test_estimates_of_settings_no_longer_run_are_bounded():
    router = Router(Random(0))
    for n in range(2 * MAX_IDENTITIES):
        router.add(Engine("a", str(n), None))
    assert len(router.estimates) == MAX_IDENTITIES + 1


def test_nonsense_figures_never_spoil_the_estimates():
    bench, rng = Bench(PLAIN, LONG), Random(0)
    bench.send(30)
    times = [None, 0.0, -1.0, math.nan, math.inf, 1e-12, 1e12]
    for _ in range(500):
        counts = Acceptance(*rng.choices([-1, 0, 9], k=3), (rng.choice([-1, 99]),))
        outcome = Outcome(
            rng.choice([-5, 0, 1, 2, 81]),
            rng.choice(times[1:]),
            Source.REPLY,
            rng.choice([None, -1, 0, 3, 10**9]),
            counts,
            *rng.choices([None, -1, 0, 10**9], k=2),
            *rng.choices(times, k=3),
        )
        if observation := bench.router.finish(bench.route(), outcome, bench.now):
            bench.router.learn(observation, bench.now)
    bench.router.load(json.loads(json.dumps(bench.router.dump(), allow_nan=False)))
    assert bench.send(100)["b"] > 90
    assert bench.describe(1)["workloads"]["code"]["tokens_per_step"] == pytest.approx(4, rel=0.2)


@pytest.mark.parametrize("seed", range(6))
def test_any_observations_from_a_replica_leave_estimates_that_can_be_stored_and_that_heal(seed):
    bench, rng = Bench(PLAIN, Setting("ngram", 8, live=bool(seed % 2))), Random(seed)
    placement = bench.router.route(CODE, bench.engines[1:], 0.0)
    true = bench.router.finish(placement, bench.answer(placement), bench.now)
    figures = "output_tokens steps seconds batch prompts age prefill_rate uncached prefill_time"
    odd = [0, 1e-9, 1e-3, 1, 30, 1e5, 1e6, 1e10, 1e300, -1, math.nan]
    for _ in range(400):
        wrong = {name: rng.choice(odd) for name in rng.sample(figures.split(), rng.randrange(4))}
        bench.router.learn(replace(true, **wrong), bench.now)
        json.dumps(bench.describe(1), allow_nan=False)
    Router(rng).load(json.loads(json.dumps(bench.router.dump(), allow_nan=False)))
    for _ in range(2000):
        bench.router.learn(true, bench.now)
    (price,) = bench.router.route(replace(CODE, max_tokens=80), bench.engines[1:], bench.now).prices
    assert price.decode == pytest.approx(true.seconds, rel=0.1)


@pytest.mark.parametrize("scale", [1e-3, 1.0, 30.0])
@pytest.mark.parametrize(
    ("source", "sequences"),
    [(Source.REPLY, 1), (Source.CHUNKS, 1), (Source.TIMINGS, 1), (Source.TIMINGS, 3)],
)
def test_thirty_noisy_requests_find_the_fast_engine_at_any_time_scale(source, sequences, scale):
    for seed in range(10):
        bench, rng, warm = Bench(PLAIN, SHORT, LONG, seed=seed), Random(seed), set()
        for _ in range(30):
            placement = bench.route(replace(CODE, sequences=sequences))
            steps = {"a": 80, "b": 28, "c": 18}[placement.engine.name]
            seconds = steps * 0.06 * scale * rng.lognormvariate(0, 0.5)
            seconds *= 1 if placement.engine.name in warm else 50
            warm.add(placement.engine.name)
            bench.now += seconds
            outcome = Outcome(81 * sequences, seconds)
            if source is not Source.TIMINGS:
                outcome = replace(outcome, source=source, steps=steps, decode_time=seconds)
            bench.router.learn(bench.router.finish(placement, outcome, bench.now), bench.now)
        assert bench.describe(0)["workloads"]["code"]["weight"] < 0.25


def test_an_agents_next_turn_is_priced_by_how_its_own_last_one_drafted():
    bench, turn = Bench(SHORT, Setting("eagle3", 3)), replace(CODE, workload="tool_use")
    bench.send(40, turn)
    placement = bench.router.route(
        replace(turn, prefixes=((1, 50), (2, 100))), bench.engines[:1], 9e3
    )
    easy = replace(bench.answer(placement), steps=20, acceptance=None)
    bench.router.learn(bench.router.finish(placement, easy, 9e3 + 1), 9e3 + 1)

    def steps(*digests):
        prefixes = tuple((digest, 50 * place) for place, digest in enumerate(digests, 1))
        return [price.steps for price in bench.route(replace(turn, prefixes=prefixes)).prices]

    own, other = steps(1, 2, 3), steps(1, 4)
    assert own == pytest.approx([other[0] * 0.5**0.5, other[1]])
