"""What this machine and its vLLM can do. Nothing here imports vLLM, which takes many seconds."""

import ast
import json
import re
import shlex
import subprocess
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from engines.launch.command import Launch
from engines.launch.gpus import read_gpu_memory

TIMEOUT = 10.0  # seconds for vLLM's interpreter to say where vLLM is

_LOCATE = """
import importlib.metadata as m, importlib.util as u, json
plugins = [e.value for e in m.entry_points(group="vllm.general_plugins")]
print(json.dumps([u.find_spec("vllm").origin, m.version("vllm"), plugins]))
"""


@dataclass(frozen=True, slots=True)
class Machine:
    amd: bool = False
    nvidia: bool = False
    gpus: frozenset[int] = field(default_factory=frozenset)  # those that amd-smi lists
    gpu_memory: int | None = None  # bytes, of the largest

    @property
    def rocm(self) -> bool:
        """A machine with no GPU is taken to be checking a file for one with AMD's."""
        return self.amd or not self.nvidia


def this_machine() -> Machine:
    gpus = read_gpu_memory()
    amd, nvidia = bool(gpus) or Path("/dev/kfd").exists(), Path("/dev/nvidiactl").exists()
    memory = max((each.total_mb << 20 for each in gpus.values()), default=None)
    return Machine(amd, nvidia, frozenset(gpus), memory)


@dataclass(frozen=True, slots=True)
class Installation:
    version: str
    methods: frozenset[str]
    keys: frozenset[str]  # of the speculative config
    has_plugins: bool = False  # which may register more methods

    @property
    def release(self) -> tuple[int, ...] | None:
        """None for a build from source, which calls itself 0.1.dev."""
        match = re.match(r"(\d+)\.(\d+)\.\d", self.version)
        return tuple(map(int, match.groups())) if match else None

    @property
    def on_cpu(self) -> bool:
        return self.version.endswith("cpu")


def runs_vllm(launch: Launch) -> bool:
    """False for a wrapper, a container or a stand-in, whose vLLM and files can't be seen."""
    return len(launch.command) == 1 and Path(launch.command[0]).name == "vllm"


def is_simulated(launch: Launch) -> bool:
    return "engines.emulator" in launch.command


def find_installation(launch: Launch) -> Installation | None:
    script = launch.executable
    return _installation(script.resolve()) if script and runs_vllm(launch) else None


@cache
def _installation(script: Path) -> Installation | None:
    try:
        found = subprocess.run(
            [*_interpreter(script), "-c", _LOCATE],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT,
            cwd=script.parent,  # or a `vllm` folder where we stand would be found first
            check=True,
        )
        origin, version, plugins = json.loads(found.stdout.splitlines()[-1])
        methods, keys = read_source(Path(origin).parent.joinpath("config/speculative.py"))
    except (OSError, ValueError, TypeError, LookupError, SyntaxError, subprocess.SubprocessError):
        return None
    others = any(not plugin.startswith("vllm.") for plugin in plugins)
    return Installation(version, methods, keys, others) if methods and keys else None


def _interpreter(script: Path) -> list[str]:
    with script.open("rb") as file:
        first = file.readline(4096).decode(errors="replace")
    if first.startswith("#!") and "python" in first:
        return shlex.split(first[2:])
    return [str(script.with_name("python"))]  # installers start with /bin/sh where a path is long


def read_source(path: Path) -> tuple[frozenset[str], frozenset[str]]:
    """The methods and the config keys that vLLM's `config/speculative.py` declares."""
    body = ast.parse(path.read_bytes()).body
    aliases = {
        target.id: node.value
        for node in body
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }

    def literals(alias: ast.expr) -> set[str]:
        found = set()
        for node in ast.walk(alias):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                found.add(node.value)
            elif isinstance(node, ast.Name) and node.id in aliases:
                found |= literals(aliases[node.id])
        return found

    keys = {
        member.target.id
        for node in body
        if isinstance(node, ast.ClassDef) and node.name == "SpeculativeConfig"
        for member in node.body
        if isinstance(member, ast.AnnAssign) and isinstance(member.target, ast.Name)
    }
    return frozenset(literals(aliases["SpeculativeMethod"])), frozenset(keys)
