import csv
import subprocess

import pytest

from tests.support.gateways import DRAFTGATE, ROOT


def test_a_sweep_of_real_engines_finds_that_copying_code_is_drafted_well(pool, tmp_path):
    engines = pool.engines()
    command = [DRAFTGATE, "sweep", "--prompts", ROOT / "examples/prompts.jsonl"]
    command += ["--engine", engines["plain"]["url"]]
    command += ["--engine", f"ngram={engines['ngram-8']['url']}"]
    command += ["--workload", "code", "--concurrency", "2", "--requests", "2", "--repeats", "1"]
    done = subprocess.run(
        [*command, "--max-tokens", "32"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    plain, ngram = csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines())
    assert (plain["setting"], ngram["setting"], ngram["simulated"]) == ("plain", "ngram-8", "false")
    assert (ngram["acceptance_source"], float(ngram["greedy_match"])) == ("per_request", 1)
    shares = [float(share) for share in ngram["per_position"].split()]
    assert len(shares) == 8 and shares == sorted(shares, reverse=True)
    assert float(ngram["mean_accepted_length"]) == pytest.approx(1 + sum(shares), abs=0.001)
    assert float(ngram["tokens_per_step"]) > 1.2
