"""Runs a command in this process, on a machine with no vLLM, no GPU and no downloaded model."""

import pytest
from typer.testing import CliRunner

from engines.launch.preflight import machine, pool
from gateway.cli import build_app


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("ROCR_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pool, "this_machine", machine.Machine)


def run(command, *arguments):
    """The result of a command that succeeds. One that is refused raises its UsageError."""
    argv = [command, *map(str, arguments)]
    result = CliRunner().invoke(build_app([command]), argv, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result
