"""Runs `draftgate serve` and `draftgate train` on CPU vLLM, as a user would."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import yaml

from engines.launch.process import free_port, local_url, log_tail

Json = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 48

_ROOT = Path(__file__).parent.parent.parent
_DRAFTGATE = str(Path(sys.executable).with_name("draftgate"))
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
_VLLM = Path(os.environ.get("CPU_VLLM_HOME") or _CACHE / "draftgate/cpu-vllm")
_SPECULATORS = Path(os.environ.get("SPECULATORS_HOME") or _VLLM.with_name("speculators"))
_START_TIMEOUT = 900  # seconds
_TRAINER = "--loss-implementation eager --num-workers 0 --optimizer adamw"


def policy(folder: Path, engines: list[Json], **sections: Any) -> Path:
    """With the flags and variables of examples/cpu.yaml."""
    base = yaml.safe_load((_ROOT / "examples/cpu.yaml").read_text())
    base["launch"]["command"] = str(_VLLM / "bin/vllm")
    base["launch"]["args"] = base["launch"]["args"].replace("-seqs 8", "-seqs 32")
    base |= {"engines": [{"model": MODEL} | each for each in engines]}
    base |= {"state": {"directory": "state"}, "tuning": {"mode": "off"}}
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / "policy.json").write_text(json.dumps(base | sections))
    return path


@contextlib.contextmanager
def gateway(config: Path) -> Iterator[httpx.Client]:
    """Enters once every engine serves."""
    port, log = free_port(), config.with_name("gateway.log")
    argv = [_DRAFTGATE, "serve", "--config", str(config), "--port", str(port)]
    with (
        log.open("wb") as output,
        subprocess.Popen(argv, stdout=output, stderr=output, env=_environment()) as process,
        httpx.Client(base_url=local_url(port), timeout=600, trust_env=False) as http,
    ):
        try:
            deadline = time.monotonic() + _START_TIMEOUT
            while not _serves(http):
                failed = process.poll() is not None or "exited with" in log.read_text()
                if failed or time.monotonic() > deadline:
                    raise RuntimeError(f"the engines did not start:\n{log_tail(log, 30)}")
                time.sleep(0.5)
            yield http
        finally:
            process.terminate()


def engines(http: httpx.Client) -> dict[str, Json]:
    return {each["name"]: each for each in http.get("/admin/state").json()["engines"]}


def ask(
    http: httpx.Client, texts: Iterable[str], users: int, **fields: Any
) -> list[httpx.Response]:
    """Greedy answers, in the order of the prompts."""

    def send(text: str) -> httpx.Response:
        request: Json = {"model": MODEL, "messages": [{"role": "user", "content": text}]}
        request |= {"temperature": 0, "max_tokens": MAX_TOKENS, **fields}
        return http.post("/v1/chat/completions", json=request).raise_for_status()

    with ThreadPoolExecutor(users) as threads:
        return list(threads.map(send, texts))


def acceptance_length(replies: list[httpx.Response]) -> float:
    counts = [each.json()["metrics"]["speculative_decoding"] for each in replies]
    steps: int = sum(each["num_spec_steps"] for each in counts)
    accepted: int = sum(each["num_accepted_draft_tokens"] for each in counts)
    return 1 + accepted / steps


def train(data: Path, config: Path, *flags: object, trainer: str = "") -> Json:
    """The candidate that `draftgate train` prints."""
    argv = [_DRAFTGATE, "train", data, "--config", config, "--hidden-states", "offline", *flags]
    argv += ["--seq-length", 256, "--speculators", _SPECULATORS / "bin/speculators"]
    argv += ["--trainer-args", f"{_TRAINER} {trainer}"]
    helped = json.dumps({"PYTHONPATH": str(_ROOT / "tests/support/cpu_training")})
    env = _environment() | {"DRAFTGATE_LAUNCH__ENV": helped}
    output = subprocess.check_output(list(map(str, argv)), env=env, text=True)
    candidate: Json = yaml.safe_load(output[output.index("tuning:") :])["tuning"]["candidates"][0]
    return {key: value for key, value in candidate.items() if key not in ("lengths", "target")}


def _serves(http: httpx.Client) -> bool:
    try:
        return all(each["healthy"] for each in engines(http).values())
    except httpx.TransportError:
        return False


def _environment() -> dict[str, str]:
    path = f"{_VLLM / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path, "HF_HUB_DISABLE_TELEMETRY": "1"}
