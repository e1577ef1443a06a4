"""The deployment files, checked as far as they can be without a container engine."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from dockerfile_parse import DockerfileParser

from tests.support.gateways import CHAT, DRAFTGATE, ROOT, GatewayProcess, chat, policy, write_policy

COMPOSE = ROOT / "deploy/compose"


@pytest.fixture(autouse=True)
def _secrets(monkeypatch):
    for name in ("APP_KEY", "ADMIN_KEY", "ENGINE_KEY", "REDIS_PASSWORD"):
        monkeypatch.setenv(name, f"{name.lower()}/+=")  # as `openssl rand -base64` gives


def test_the_compose_file_fits_its_schema():
    validate = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec"]
    assert subprocess.run([*validate, COMPOSE / "compose.yaml"]).returncode == 0


def test_the_compose_policy_passes_check():
    path, env = COMPOSE / "policy/policy.yaml", os.environ | {"HF_HUB_OFFLINE": "1"}
    assert subprocess.run([DRAFTGATE, "check", path], env=env).returncode == 0


class Image:
    """Follows the Dockerfile's steps in a folder, with this machine's Python as each base image."""

    def __init__(self, root):
        self.root = root
        self.stages = {}
        with (ROOT / "Dockerfile").open("rb") as file:
            for step in DockerfileParser(fileobj=file).structure:
                if step["instruction"] == "FROM":
                    steps = self.stages[step["value"].split()[-1]] = []
                elif self.stages:
                    steps.append((step["instruction"], step["value"]))

    def inside(self, text):
        return re.sub(r"(?<![\w.])/(opt|src|var|etc)\b", rf"{self.root}/\1", text)

    def build(self, *stages):
        """Returns the last stage's other instructions."""
        env = os.environ | {"PATH": f"{Path(sys.base_prefix) / 'bin'}:{os.environ['PATH']}"}
        folder = self.root
        for kind, value in (step for stage in stages for step in self.stages[stage]):
            value = self.inside(value)
            if kind == "WORKDIR":
                (folder := Path(value)).mkdir()
            elif kind == "COPY" and not value.startswith("--from"):
                *sources, target = value.split()
                for source in sources:
                    (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(
                        ROOT / source, folder / target
                    )
            elif kind == "RUN":
                # Caches only save time, and only root may change a folder's owner.
                command = re.sub(r" --no-cache(-dir)?| && chown .*", "", value)
                subprocess.run(command, shell=True, check=True, cwd=folder, env=env)
        return {kind: self.inside(value) for kind, value in self.stages[stages[-1]]}


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "stages", [("wheel", "environment", "gateway"), ("wheel", "rocm")], ids=lambda s: s[-1]
)
async def test_the_dockerfiles_steps_give_a_gateway_that_passes_its_health_check(
    tmp_path, engine, stages
):
    if subprocess.run([Path(sys.base_prefix) / "bin/python3", "-m", "pip", "-V"]).returncode:
        pytest.skip("the base images have pip, and this machine's Python does not")
    last = await asyncio.to_thread(Image(tmp_path).build, *stages)
    (tmp_path / "etc/draftgate").mkdir(parents=True)
    write_policy(tmp_path / "etc/draftgate", policy([await engine()]))
    command = json.loads(last["ENTRYPOINT"]) + json.loads(last["CMD"])
    env = dict(pair.split("=") for pair in last["ENV"].split())
    python = Path(command[0]).with_name("python")
    subprocess.run(
        [python, "-P", "-c", "import gateway.monitoring.tracing, gateway.kubernetes.api"],
        check=True,
    )

    def healthy(port):
        check = json.loads(last["HEALTHCHECK"].partition("CMD")[2])
        variables = os.environ | {"DRAFTGATE_SERVER__PORT": str(port)}
        return subprocess.run(check, env=variables, capture_output=True).returncode == 0

    def run():
        with GatewayProcess(tmp_path, "--host", "127.0.0.1", command=command, env=env) as gateway:
            gateway.wait_healthy()
            assert healthy(gateway.port)
            assert gateway.http.post(CHAT, json=chat()).status_code == 200
        assert not healthy(gateway.port)

    await asyncio.to_thread(run)
    assert list((tmp_path / "var/lib/draftgate").iterdir())
    assert stages[-1] == "rocm" or last["USER"] == "10001:10001"
