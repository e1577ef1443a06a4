"""What users install works away from the checkout."""

import asyncio
import json
import shutil
import subprocess
import sys

import pytest

from tests.support.gateways import CHAT, ROOT, GatewayProcess, chat
from tests.support.programs import require


def run(*argv, cwd):
    done = subprocess.run(argv, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.timeout(600)
@pytest.mark.parametrize("origin", ["wheel", "git"])
async def test_an_install_runs_outside_the_checkout(tmp_path, engine, origin):
    uv = shutil.which("uv") or require(ROOT / ".tools/bin/uv")
    if origin == "wheel":
        run(uv, "build", "--wheel", "--out-dir", tmp_path, cwd=ROOT)
        (source,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    run(uv, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    run(uv, "pip", "install", "--python", "env", source, cwd=tmp_path)
    draftgate = tmp_path / "env/bin/draftgate"

    assert "simulate" in run(draftgate, "--help", cwd=tmp_path)  # which imports every command
    (tmp_path / "in.jsonl").write_text(json.dumps(chat("Write a quicksort in Rust.")))
    assert run(draftgate, "classify", "in.jsonl", cwd=tmp_path) == "code\n"
    assert "dflash" in run(
        draftgate, "init", "--target", "Qwen/Qwen3-8B", "--gpus", "8", "--out", "-", cwd=tmp_path
    )

    def use(gateway):
        gateway.wait_healthy()
        assert gateway.http.post(CHAT, json=chat()).status_code == 200
        assert gateway.http.get("/dashboard").status_code == 200

    url = (await engine()).url
    with GatewayProcess(tmp_path, "--engine", url, command=(draftgate, "serve")) as gateway:
        await asyncio.to_thread(use, gateway)
