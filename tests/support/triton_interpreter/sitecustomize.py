"""Lets CPU vLLM use its V2 model runner, the one that GPUs use, whose kernels are in Triton.

Triton's own interpreter runs them in NumPy, slowly. vLLM asks only that a CPU backend be listed.
"""

import os
from types import SimpleNamespace

os.environ |= {"TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1"}

from triton.backends import backends

backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False), compiler=None)
