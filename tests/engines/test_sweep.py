import csv
import json
from dataclasses import replace
from html.parser import HTMLParser
from importlib.resources import files

import pytest
from msgspec import structs

from engines.emulator.options import Options
from engines.emulator.server import emulate
from engines.sweep import SweepError, summary
from engines.sweep.journal import Conditions, EngineRecord, RequestRecord, Round, open_journal
from engines.sweep.prompts import PromptSet
from engines.sweep.report import to_html
from engines.sweep.results import summarize
from engines.sweep.runner import Runner
from engines.sweep.subjects import identify, line_up
from engines.sweep.table import to_csv
from policies.requests import Acceptance
from policies.settings import Setting
from tests.support.amd import install_amd_smi, usage
from tests.support.captures import Capture
from tests.support.scripted import as_vllm, drop, hang

QWEN = "Qwen/Qwen3-8B"
CONDITIONS = Conditions(QWEN, "digest", max_tokens=48, temperature=None, requests=6, repeats=2)
ONCE = structs.replace(CONDITIONS, repeats=1)
DSPARK, NGRAM = Setting("dspark", 7), Setting("ngram", 3)


def workload(name="math", count=6, **fields):
    fields["simulated"] = {"workload": name}
    messages = [[{"role": "user", "content": f"Question {at}"}] for at in range(count)]
    return PromptSet(name, "prompts", tuple({"messages": each, **fields} for each in messages))


@pytest.fixture
def emulated(stack):
    def start(setting=None, **options):
        options = Options(QWEN, setting or Setting(), time_scale=0.02, **options)
        return stack.enter_async_context(emulate(options))

    return start


@pytest.fixture
def sweep(tmp_path):
    async def run(engines, workloads=None, loads=(2,), conditions=CONDITIONS, **options):
        """`engines` pairs each with its declared setting. Returns the journal and its results."""
        subjects = line_up([await identify(each.url, setting) for each, setting in engines])
        with open_journal(tmp_path / "journal", conditions) as journal:
            await Runner(journal, subjects, workloads or [workload()], loads, **options).run()
        results = summarize(journal.engines, journal.rounds.values())
        return journal, {(each.engine.name, each.concurrency): each for each in results}

    return run


async def test_replies_and_counters_give_the_same_acceptance_and_the_output_matches(
    emulated, sweep
):
    told, untold = await emulated(DSPARK), await emulated(DSPARK, acceptance=False)
    _, results = await sweep([(told, DSPARK), (untold, None), (await emulated(), None)])
    plain, first, second = (results[name, 2] for name in ("plain", "dspark-7", "unknown-7"))
    assert (first.decoding.source, second.decoding.source) == ("per_request", "engine_metrics")
    assert first.decoding.acceptance == second.decoding.acceptance
    assert first.decoding.per_position == pytest.approx(second.decoding.per_position, abs=0.03)
    assert first.decoding.acceptance_length > 3
    assert (plain.speedup, plain.decoding.acceptance_length) == (1, 1)
    assert (first.greedy_same, first.greedy_compared, first.flags) == (12, 12, {})
    assert (first.engine.hardware, first.engine.simulated) == ("simulated", True)


async def test_acceptance_that_collapses_in_a_batch_is_flagged(emulated, sweep):
    sound, faulty = await emulated(Setting("eagle3", 3)), await emulated(DSPARK)

    def collapse(line):
        faulty.simulated.health = 0.3 if "] dspark-7," in line else faulty.simulated.health

    engines = [(await emulated(), None), (sound, Setting("eagle3")), (faulty, DSPARK)]
    _, results = await sweep(engines, loads=(1, 8), conditions=ONCE, say=collapse)
    flagged = {cell: list(each.flags) for cell, each in results.items() if each.flags}
    assert flagged == {("dspark-7", 8): ["acceptance_falls"]}


@pytest.mark.parametrize(
    ("adaptive", "verified", "accepted", "flagged"),
    [
        (True, 3000, 2400, False),  # as 0.35 counts them
        (True, 7000, 2400, False),  # as 0.32 does
        (True, 3000, 600, True),
        (False, 7000, 2400, True),
    ],
)
def test_drafts_that_adaptive_verification_trims_are_no_fault(
    adaptive, verified, accepted, flagged
):
    config = DSPARK.to_config() | {"enable_adaptive_verification": adaptive}
    engines = {
        name: EngineRecord(name, name, each, "gpu", False, None)
        for name, each in (("plain", None), ("dspark", config))
    }
    counts = {1: Acceptance(1000, 7000, 4200, ()), 64: Acceptance(1000, verified, accepted, ())}
    answers = [RequestRecord(0, 10, 6000, 0.1, 9.0)]
    rounds = [
        Round(name, "math", "x", load, 0, 10.0, answers, counted=each if name != "plain" else None)
        for name in engines
        for load, each in counts.items()
    ]
    assert any(each.flags for each in summarize(engines, rounds)) == flagged


async def test_sampled_prompts_still_get_a_greedy_check(emulated, sweep):
    engines = [(await emulated(), None), (await emulated(DSPARK), DSPARK)]
    _, results = await sweep(engines, [workload(temperature=0.9)], conditions=ONCE)
    assert (results["dspark-7", 2].greedy_same, results["dspark-7", 2].greedy_compared) == (4, 4)


async def test_no_prompt_meets_itself_in_the_cache_and_warm_up_is_not_counted(engine, sweep):
    plain, drafting = await engine(), await engine()
    prompts = workload(count=4, max_tokens=9999, n=3, model="another")
    _, results = await sweep([(plain, Setting()), (drafting, NGRAM)], [prompts])
    sent = [[each.json for each in one.requests] for one in (plain, drafting)]
    keys = [(each["cache_salt"], str(each["messages"])) for each in sent[0] + sent[1]]
    assert len(set(keys)) == len(keys)
    assert sorted(str(each["messages"]) for each in sent[0]) == sorted(
        str(each["messages"]) for each in sent[1]
    )
    assert (len(sent[1]), results["ngram-3", 2].requests) == (2 + 12, 12)
    last = sent[1][-1]
    assert (last["max_tokens"], last["model"], "n" in last) == (48, plain.cards[0]["id"], False)


async def test_another_answer_is_flagged(engine, sweep):
    async def garbled(exchange):
        events = Capture("spec_chat_stream_usage").events
        await exchange.stream([each.replace(b'"content":"', b'"content":"#') for each in events])

    _, results = await sweep([(await engine(), Setting()), (await engine(garbled), NGRAM)])
    assert results["ngram-3", 2].greedy_same == 0
    assert list(results["ngram-3", 2].flags) == ["output_differs"]


async def test_a_refused_request_is_counted_and_the_rest_are_measured(engine, sweep):
    async def picky(exchange):
        if b"Question 1" in exchange.body:
            await exchange.reply({"error": {"message": "too \x1b[31mlong"}}, 400)
        else:
            await as_vllm(exchange)

    _, results = await sweep([(await engine(), Setting()), (await engine(picky), NGRAM)])
    result = results["ngram-3", 2]
    assert (result.requests, result.refused) == (10, 2)
    assert result.flags["requests_refused"].endswith(r"too \x1b[31mlong")


@pytest.mark.parametrize(("fault", "reason"), [(drop, "closed"), (hang, "sent nothing")])
async def test_an_engine_that_fails_is_skipped_and_tried_again_on_resuming(
    engine, sweep, fault, reason
):
    plain, flaky = await engine(), await engine()

    def break_it(line):
        flaky.script = fault if "] ngram-3," in line else flaky.script

    engines = [(plain, Setting()), (flaky, NGRAM)]
    journal, results = await sweep(engines, say=break_it, timeout=2 if fault is hang else 60)
    assert reason in journal.failures["ngram-3"]
    assert (results["plain", 2].repeats, results["ngram-3", 2].repeats) == (2, 1)
    flaky.script, asked = as_vllm, len(plain.requests)
    journal, results = await sweep(engines)
    assert (journal.failures, results["ngram-3", 2].repeats) == ({}, 2)
    assert len(plain.requests) == asked


async def test_a_baseline_that_fails_ends_the_sweep(engine, sweep):
    drafting = await engine()
    with pytest.raises(SweepError, match="the baseline failed"):
        await sweep([(await engine(drop), Setting()), (drafting, NGRAM)])
    assert not drafting.requests


async def test_other_traffic_on_an_engine_is_flagged(engine, sweep):
    async def shared(exchange):
        busy.metrics = b"vllm:generation_tokens_total %d\n" % (1000 * len(busy.requests))
        await as_vllm(exchange)

    busy = await engine(shared)
    busy.metrics = b"vllm:generation_tokens_total 0\n"
    _, results = await sweep([(busy, Setting()), (await engine(), NGRAM)])
    assert results["ngram-3", 2].flags["other_traffic"].startswith("plain served other traffic")


async def test_gpu_memory_and_hardware_come_from_amd_smi(engine, tmp_path, monkeypatch):
    install_amd_smi(tmp_path, monkeypatch, [usage(0, 5), usage(1, 1000), usage(2, 2000)])
    subject = await identify((await engine()).url, Setting(), gpus=(1, 2))
    with open_journal(tmp_path / "journal", ONCE) as journal:
        await Runner(journal, [subject], [workload()], [1]).run()
    (result,) = summarize(journal.engines, journal.rounds.values())
    assert (result.gpu_memory_mb, result.engine.hardware) == (3000, "MI300X")


async def test_a_wrong_declaration_is_noticed(emulated):
    url = (await emulated(DSPARK)).url
    assert "but it drafts 7 tokens" in (await identify(url, Setting())).problem
    assert "declared as dspark-3" in (await identify(url, Setting("dspark", 3))).problem


async def test_another_config_under_the_same_name_is_not_mixed_in(engine, sweep):
    plain, drafting = await engine(), await engine()
    await sweep([(plain, Setting()), (drafting, NGRAM)])
    other = replace(NGRAM, options='{"prompt_lookup_max": 9}')
    with pytest.raises(SweepError, match="ngram-3 with another speculative config"):
        await sweep([(plain, Setting()), (drafting, other)])


def recorded(name="ngram-3", label="code"):
    """Of 100 steps, 10 had a draft: vLLM would call the accepted length 3."""
    plain = RequestRecord(0, 10, tokens=121, first_token=0.1, decode_time=1.2, steps=120)
    drafted = structs.replace(
        plain, decode_time=1.25, steps=100, acceptance=Acceptance(10, 30, 20, (10, 6, 4))
    )
    return [
        EngineRecord("plain", "a", None, label, False, 1000),
        EngineRecord(name, "b", NGRAM.to_config() | {"model": label}, label, False, 900),
        *(Round("plain", label, label, 1, at, 2.0, [plain]) for at in range(2)),
        *(Round(name, label, label, 1, at, took, [drafted]) for at, took in enumerate((1.0, 4.0))),
    ]


def journal_of(path, records, conditions=CONDITIONS):
    with open_journal(path, conditions) as journal:
        for record in records:
            journal.add(record)
    return journal, summarize(journal.engines, journal.rounds.values())


def test_the_csv_has_the_published_columns_and_counts_steps_without_a_draft(tmp_path):
    _, results = journal_of(tmp_path / "journal", recorded())
    plain, row = csv.DictReader(to_csv(QWEN, results).splitlines())
    header = files("engines").joinpath("data/mi300x.csv").read_text().split("\n")[0]
    assert ",".join(row).startswith(header + ",")
    assert (plain["method"], plain["num_speculative_tokens"], plain["speculative"]) == (
        ("plain", "0", "")
    )
    assert json.loads(row["speculative"])["num_speculative_tokens"] == 3
    assert row["per_position"] == "0.1000 0.0600 0.0400"
    expected = {
        "mean_accepted_length": 1.2,
        "acceptance_rate": 20 / 30,
        "baseline_tok_s": 60.5,
        "tok_s": 48.4,
        "speedup": 0.8,
        "speedup_sd": 1.5 / 2**0.5,
        "ttft_ms": 100,
        "tpot_ms": 1250 / 120,
        "draft_latency_ms": 2.5,
        "step_cost": 1.25,
        "format_version": 1,
    }
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["=1+1", " @SUM(A1)", "\t-2", "a;=1", "a\r=1"])
def test_no_cell_is_a_formula(tmp_path, name):
    _, results = journal_of(tmp_path / "journal", recorded(name, name))
    lines = to_csv(name, results).splitlines()
    for separator in ",;":
        cells = [cell for row in csv.reader(lines, delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]


def test_the_report_stands_alone_and_shows_names_as_text(tmp_path):
    name = '"><img src=x onerror=alert(1)>'
    conditions = structs.replace(CONDITIONS, target=name)
    journal, results = journal_of(tmp_path / "journal", recorded(name, name), conditions)
    journal.failures[name] = f"{name}\n{name}"
    tags, links, text = [], [], []

    class Page(HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.append(tag)
            links.extend(value for key, value in attrs if key in ("src", "href"))

        def handle_data(self, data):
            text.append(data)

    Page().feed(to_html(journal, results))
    assert {"svg", "polyline", "table"} <= set(tags)
    assert not {"img", "script"} & set(tags)
    assert links == ["data:,"]
    assert {name, "10", "6", "4", "0.80 ± 1.06"} <= set(text)


def test_a_lead_within_its_spread_is_called_so(tmp_path):
    _, (plain, other) = journal_of(tmp_path / "journal", recorded())
    assert summary.verdict([plain, other]) == "plain"
    assert summary.verdict([plain, replace(other, tok_s=70)]).endswith("(within its spread)")


def test_an_unfinished_sweep_and_a_step_cheaper_than_a_plain_one_are_warned_of(tmp_path):
    assert summary.warnings(*journal_of(tmp_path / "whole", recorded())) == []
    journal, (plain, other) = journal_of(tmp_path / "cut", recorded()[:-1])
    cheap, short = summary.warnings(journal, [plain, replace(other, baseline_step_time=0.025)])
    assert "took 50% of a plain step's time" in cheap
    assert short == "Unfinished: 1 of the results have fewer than 2 repeats."


def test_a_journal_cut_anywhere_resumes_from_its_whole_lines(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    path, records = tmp_path / "journal", recorded()
    journal_of(path, records)
    whole = path.read_bytes()
    for size in range(0, len(whole), 7):
        path.write_bytes(whole[:size])
        kept = max(whole[:size].count(b"\n") - 1, 0)
        journal_of(path, records[kept:])
        assert path.read_bytes() == whole


def test_a_damaged_journal_is_refused_and_left_as_it_is(tmp_path):
    path = tmp_path / "journal"
    journal_of(path, recorded())
    path.write_bytes(damaged := path.read_bytes().replace(b'"identity"', b"\0\0", 1))
    with pytest.raises(SweepError, match="journal:2 is damaged"):
        journal_of(path, [])
    assert path.read_bytes() == damaged


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompts": "other"}, "other prompts"),
        ({"max_tokens": 64}, "--max-tokens 48"),
        ({"temperature": 1.0}, "no --temperature"),
    ],
)
def test_other_prompts_or_options_are_not_mixed_in(tmp_path, change, message):
    journal_of(tmp_path / "journal", recorded())
    with pytest.raises(SweepError, match=message):
        journal_of(tmp_path / "journal", [], structs.replace(CONDITIONS, **change))


def test_one_sweep_holds_a_journal_at_a_time(tmp_path):
    with open_journal(tmp_path / "j", CONDITIONS), pytest.raises(SweepError, match="another sweep"):
        journal_of(tmp_path / "j", [])


def test_the_report_marks_ties_and_says_which_engine_is_which(tmp_path):
    journal, (plain, first) = journal_of(tmp_path / "journal", recorded())
    first = replace(first, tok_s=90, speedup_sd=0.05)
    for speed, tied in ((88, True), (70, False)):
        engine = structs.replace(first.engine, name="ngram-3.2", url="http://gpu-2:8000")
        journal.engines[engine.name] = engine
        results = [plain, first, replace(first, engine=engine, tok_s=speed)]
        assert summary.verdict(results).endswith("tied with ngram-3.2") == tied
        page = to_html(journal, results)
        assert (page.count("(tie)"), page.count('class="best"')) == ((2, 2) if tied else (0, 1))
    assert "<td>ngram-3.2</td><td>http://gpu-2:8000</td>" in page
