# Sourced by the other scripts: moves to the checkout's root and makes `uv` available.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

export DO_NOT_TRACK=1 VLLM_NO_USAGE_STATS=1 HF_HUB_DISABLE_TELEMETRY=1
# Many images set this, and uv installs no bytecode. Each Python process would then compile all that
# it imports, which doubles the time that the gateway and vLLM take to start.
unset PYTHONDONTWRITEBYTECODE
# Outside the checkout, so that several clones share the 2 GB.
export CPU_VLLM_HOME="${CPU_VLLM_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/draftgate/cpu-vllm}"
export VLLM_SOURCE_HOME="${VLLM_SOURCE_HOME:-$(dirname "$CPU_VLLM_HOME")/vllm-0.35.0}"
export PATH="$PWD/.venv/bin:$PATH:$PWD/.tools/bin"

if ! command -v uv >/dev/null; then
    echo "Installing uv into .tools" >&2
    # Some systems ship Python without venv, others without pip.
    { python3 -m venv .tools >/dev/null && .tools/bin/pip install --quiet uv; } ||
        { rm -rf .tools && python3 -m pip install --quiet --target .tools uv; } ||
        { echo "Could not install uv. Install it, or Python's pip or venv, and run this again." >&2; exit 1; }
fi
