"""`draftgate advise --results`, on the published figures and on a sweep's own CSV."""

import csv
import io
import json
from importlib.resources import files

import pytest
import yaml
from typer.testing import CliRunner

from gateway.cli import build_app
from gateway.config import EngineConfig, load_config
from gateway.errors import UsageError
from gateway.tuning.replies import Change, describe, joined, reply
from policies.planning.advice import Advice
from policies.settings import Setting
from tests.support.gateways import policy, write_policy

PUBLISHED = files("engines").joinpath("data/mi300x.csv").read_text()
GEMMA = "google/gemma-4-26B-A4B-it"
SWEEP = """\
target,method,dataset,workload,num_speculative_tokens,speedup,mean_accepted_length,per_position,\
concurrency,speculative,tpot_ms,kv_cache_tokens,flags,format_version
m,plain,p,code,0,1.0,,,1,,20,900000,,1
m,eagle3,p,code,2,1.8,2.5,0.85 0.65,1,"{""method"": ""eagle3"", ""model"": ""d""}",11.1,400000,,1
m,eagle3,p,code,5,2.4,3.8,0.85 0.65 0.5 0.42 0.38,1,"{""method"": ""eagle3"", ""model"": ""d""}",8.3,400000,,1
m,plain,p,code,0,1.0,,,64,,30,900000,,1
m,eagle3,p,code,2,1.4,2.5,0.85 0.65,64,"{""method"": ""eagle3"", ""model"": ""d""}",41,400000,,1
m,eagle3,p,code,5,1.0,3.8,0.85 0.65 0.5 0.42 0.38,64,"{""method"": ""eagle3"", ""model"": ""d""}",60,400000,,1
"""  # noqa: E501


@pytest.fixture
def advise(tmp_path):
    def run(contents, *flags, as_json=True):
        path = tmp_path / "results.csv"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        words = ["advise", "--results", path, *flags, *(["--json"] if as_json else [])]
        done = CliRunner().invoke(build_app(["advise"]), map(str, words), catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return json.loads(done.output) if as_json else done.output

    return run


def rows_of(*wanted, lengths=None):
    header, *rows = PUBLISHED.splitlines()
    rows = [row for row in rows if set(wanted) <= set(row.split(","))]
    return "\n".join([header, *(r for r in rows if not lengths or int(r.split(",")[5]) in lengths)])


def labels(advice):
    return [Setting.from_config(config).label for config in advice["pool"]]


def test_the_published_file_gives_a_config_that_vllm_can_launch(advise):
    advice = advise(PUBLISHED, "--target", "qwen3-8b", "--engines", 2)
    assert labels(advice) == ["dspark-7"] * 2 and advice["confident"]
    assert advice["pool"][0]["model"] == "deepseek-ai/dspark_qwen3_8b_block7"
    assert advise(rows_of(GEMMA, "gemma4_mtp"))["pool"][0]["method"] == "mtp"


def test_a_length_between_the_two_given_is_chosen_without_confidence(advise):
    ends = rows_of(GEMMA, "dflash", "gsm8k", lengths=(3, 15))
    advice = advise(ends)
    assert labels(advice) == ["dflash-7"] and not advice["confident"]
    unheard_of = advise(ends.replace(GEMMA, "acme/new"))
    assert unheard_of["expected_gain"] == advice["expected_gain"]
    assert any("add its `model`" in reason for reason in unheard_of["reasons"])


def test_the_advice_follows_the_file_and_not_what_was_published(advise):
    text = (
        f"target,method,num_speculative_tokens,speedup\n{GEMMA},dflash,3,1.5\n{GEMMA},dflash,15,0.7"
    )
    assert labels(advise(text)) == ["dflash-3"]


def test_speculation_that_only_loses_is_turned_off(advise):
    advice = advise(rows_of("Qwen/Qwen3-8B", "eagle3", lengths=(1, 2)), "--engines", 3)
    assert advice["pool"] == [None] * 3 and advice["summary"].startswith("Turn speculation off")


def test_a_baseline_alone_is_not_enough_evidence(advise):
    advice = advise("\n".join(SWEEP.splitlines()[:2]))
    assert (advice["pool"], advice["confident"]) == ([None], False)
    assert "Not enough evidence" in advice["summary"]


def test_workloads_that_want_different_engines_get_a_mixed_pool(advise):
    text = "method,workload,num_speculative_tokens,speedup\nngram,code,8,3\nngram,chat,8,0.5\n"
    advice = advise(text, "--engines", 4)
    assert labels(advice) == ["plain", "plain", "plain", "ngram-8"]
    assert advice["expected_gain"] == pytest.approx(1.5, rel=0.02)
    assert labels(advise(text, "--engines", 4, "--mix", "code=1")) == ["ngram-8"] * 4


def test_the_length_depends_on_concurrency_and_a_schedule_is_suggested(advise):
    busy, quiet = advise(SWEEP), advise(SWEEP, "--concurrency", 2)
    assert labels(busy) + labels(quiet) == ["eagle3-2", "eagle3-5"]
    schedule = busy["for_varying_load"]["num_speculative_tokens_per_batch_size"]
    assert schedule == [[1, 8, 5], [9, 4096, 2]]


def test_where_the_best_length_varies_it_says_that_live_length_would_help(advise):
    advice = advise(SWEEP)
    assert advice["live_length"] == {"num_speculative_tokens": 5, "gain": round(2.4 / 1.8, 4)}
    assert any("at a concurrency of 1, eagle3-5 gives 33%" in each for each in advice["reasons"])
    assert advise("\n".join(SWEEP.splitlines()[:4]))["live_length"] is None


def test_live_engines_get_advice_on_their_drafter_and_none_on_its_length(advise, tmp_path):
    def for_engines(*entries):
        path = write_policy(tmp_path, policy([{"model": "m"} | each for each in entries]))
        return advise(SWEEP, "--config", path)

    eagle = {"method": "eagle3", "model": "d", "num_speculative_tokens": 7}
    live = {"speculative": eagle, "live_length": True}
    same = for_engines(live)
    assert (same["pool"], same["change"], same["for_varying_load"]) == ([eagle], "", None)
    assert same["summary"].startswith("Run eagle3-live") and same["live_length"] is None
    other = for_engines(live | {"speculative": {"method": "ngram", "num_speculative_tokens": 3}})
    assert labels(other) == ["eagle3-5"] and "live_length" not in other["change"]
    assert labels(for_engines(live | {"gpus": [0]}, {"gpus": [1]})) == ["eagle3-7", "eagle3-2"]


def test_kv_memory_bounds_the_choice(advise):
    advice = advise(SWEEP, "--context", 10_000)
    assert advice["pool"] == [None] and any("KV memory" in each for each in advice["reasons"])


def test_the_policy_file_gives_the_slo_and_names_and_takes_the_change_back(advise, tmp_path):
    engines = [{"model": "m", "gpus": [0]}, {"model": "m", "gpus": [1]}]
    bound = write_policy(tmp_path, policy(engines, tuning={"max_time_per_token": 0.035}))
    assert advise(SWEEP, "--config", bound)["pool"] == [None, None]

    advice = advise(SWEEP, "--config", write_policy(tmp_path, policy(engines)))
    pasted = yaml.safe_load(advice["change"])["engines"]
    merged = [entry | change for entry, change in zip(engines, pasted, strict=True)]
    config = load_config(write_policy(tmp_path, policy(merged)))
    assert [each.setting.to_config() for each in config.engines] == advice["pool"]


def _resaved(text, delimiter, cell=lambda value: value):
    saved = io.StringIO()
    rows = [list(map(cell, row)) for row in csv.reader(io.StringIO(text))]
    csv.writer(saved, delimiter=delimiter).writerows([["Our sweep"], [], *rows, [""] * 5])
    return saved.getvalue()


def _in_german(value):
    if value.isdecimal():
        return f"{int(value):,}".replace(",", ".")
    return value.replace(".", ",") if value.replace(".", "").isdecimal() else value


@pytest.mark.parametrize(
    "save",
    [
        lambda text: _resaved(text, ",").encode("utf-8-sig"),
        lambda text: _resaved(text, ";", _in_german),
        lambda text: _resaved(text, "\t").encode("utf-16"),
        lambda text: text.replace("0.85 ", "85% ").replace(",1.4,", ",140%,"),
    ],
)
def test_a_file_that_a_spreadsheet_saved_again_gives_the_same_advice(advise, save):
    assert advise(save(SWEEP), "--context", 100) == advise(SWEEP, "--context", 100)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "no header"),
        (PUBLISHED, "several targets; give --target"),
        (SWEEP.replace(",2.4,", ",fast,"), "line 4: speedup 'fast' is not a number"),
        (SWEEP.replace(",2.4,", ",2400,"), "line 4: speedup '2400' can't be a speedup"),
        (SWEEP.replace("0.85 0.65,", "850 650,"), "line 3: per_position"),
        (SWEEP.replace('""d""}', '""d""'), "line 3: speculative"),
        (SWEEP.replace(",,1\n", ",,2\n"), "format_version '2' is newer"),
        (b"PK\x03\x04", "workbook"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_its_cause(advise, contents, message):
    with pytest.raises(UsageError, match=message):
        advise(contents)


def test_text_from_the_file_cannot_drive_the_terminal(advise):
    text = advise("method,workload,num_speculative_tokens,speedup\nmtp,\x1b[2j,3,2", as_json=False)
    assert "2.00×" in text and "\x1b" not in text


def test_kubernetes_gets_replica_counts_and_a_changed_flag():
    def entry(name, config):
        return EngineConfig(name=name, url=f"vllm-{name}:8000", discover=True, speculative=config)

    plain, short = (
        entry("plain", None),
        entry("mtp", {"method": "mtp", "num_speculative_tokens": 2}),
    )

    def lines(after):
        pods = [
            Change(f"pod-{n}", e, e.setting, after) for n, e in enumerate([plain, plain, short])
        ]
        return describe(pods, [plain, short]).splitlines()

    assert lines(short.setting) == [
        "kubectl scale deployment/vllm-mtp --replicas=3",
        "kubectl scale deployment/vllm-plain --replicas=0",
    ]
    flag = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 4}'"""
    assert lines(Setting("mtp", 4))[0] == f"# Run deployment/vllm-plain with {flag}"
    assert "kubectl scale deployment/vllm-plain --replicas=3" in lines(Setting("mtp", 4))


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        ({"method": "mtp", "length": 3}, "the key is `lengths`"),
        ({"method": "mtp", "lengths": [0]}, "lengths"),
        ({"method": "mtp", "lengths": 3, "num_speculative_tokens": 3}, "not both"),
    ],
)
def test_a_mistaken_candidate_is_refused(tmp_path, candidate, message):
    contents = policy([{"model": "m"}], tuning={"candidates": [candidate]})
    with pytest.raises(UsageError, match=message):
        load_config(write_policy(tmp_path, contents))


def test_a_ceiling_that_nothing_meets_does_not_turn_speculation_off(advise, tmp_path):
    rows = "method,num_speculative_tokens,speedup,ttft_ms,tpot_ms\nplain,0,1,300,20\n"
    config = policy([{"url": "http://a"}], tuning={"max_time_to_first_token": 0.05})
    advice = advise(rows + "eagle3,3,1.21,330,16", "--config", write_policy(tmp_path, config))
    assert (labels(advice), advice["confident"]) == (["eagle3-3"], False)
    assert advice["summary"].startswith("No setting meets the SLO.")


def test_several_models_share_one_engines_block():
    changes = [[Change(name, None, Setting(), Setting("mtp", 2))] for name in "ab"]
    both = joined([reply("m", Advice([], True, "", []), each, []) for each in changes], "")
    assert [each["name"] for each in yaml.safe_load(both["change"])["engines"]] == ["a", "b"]


def benchmark(speed, positions=(), **more):
    """As `vllm bench serve --save-result` writes it."""
    found = {"model_id": GEMMA, "label": None, "request_rate": "inf", "max_concurrency": 8}
    found |= {"completed": 10, "failed": 0, "total_input_tokens": 900, "total_output_tokens": 2010}
    found |= {"output_throughput": speed, "mean_ttft_ms": 50.0, "mean_tpot_ms": 8000 / speed}
    if positions:
        drafts = round(2000 / (1 + sum(positions)))
        found |= {"spec_decode_num_drafts": drafts, "spec_decode_accepted_tokens": 2000 - drafts}
        found |= {"spec_decode_per_position_acceptance_rates": positions}
    return json.dumps(found | more)


def test_results_of_vllm_bench_serve_are_compared_with_their_plain_run(tmp_path):
    def advised(*paths):
        words = ["advise", "--json", "--results", *map(str, paths)]
        return json.loads(CliRunner().invoke(build_app(), words, catch_exceptions=False).stdout)

    files = {
        "base.json": benchmark(500.0) + "\n" + benchmark(90.0, max_concurrency=1),
        "mtp-short.json": benchmark(650.0, [0.8]),
        "long.json": benchmark(900.0, [0.8, 0.6], method="mtp", num_speculative_tokens="2"),
        "mtp-broken.json": benchmark(5000.0, [0.9] * 3, failed=3),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-16" if name == "long.json" else "utf-8")
    advice = advised(*(tmp_path / name for name in files))
    assert (labels(advice), advice["expected_gain"]) == (["mtp-2"], 1.8)
    assert advised(tmp_path) == advised(*sorted(tmp_path.glob("*.json")))
    assert "1 runs had failed requests" in str(advice["reasons"])

    paced = [
        benchmark(100.0, request_rate=2),
        benchmark(100.0, [0.8], request_rate=2, mean_tpot_ms=40),
    ]
    (tmp_path / "paced.json").write_text(f"[{','.join(paced)}]")
    assert advised(tmp_path / "paced.json")["expected_gain"] == pytest.approx(2, rel=0.01)
    with pytest.raises(UsageError, match="needs a plain run"):
        advised(tmp_path / "long.json")
    (tmp_path / "other.json").write_text("\n")
    with pytest.raises(UsageError, match=r"other\.json is empty"):
        advised(tmp_path)
    (tmp_path / "other.json").write_text('{"completed": 3}')
    with pytest.raises(UsageError, match=r"other\.json is not a result.*output_throughput"):
        advised(tmp_path)
