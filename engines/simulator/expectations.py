"""The costs that a published model's steps are expected to have, for `policies.accounting`."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from engines.simulator.profiles import MAX_LENGTH, Profile, methods, vllm_method
from policies.accounting.baselines import KNOTS, Array
from policies.settings import Setting

_BATCH, _CONTEXT, _PROMPT = 16, 2048, 2048  # at which the costs of context and prefill are read
_LEAST = 1e-5  # of an idle step, for a sequence; a cost of 0 has no logarithm


@lru_cache(256)
def expected_costs(target: str, setting: Setting, length: int = 0) -> Array | None:
    """At a draft length, for an engine launched with `setting`. None if it was not published."""
    if setting.speculates and vllm_method(setting.method) not in methods(target):
        return None
    length = min(length, MAX_LENGTH)
    try:
        launched = replace(setting, length=max(setting.length, length), options="{}")
        curve = Profile(target, launched).curve
    except ValueError:
        return None

    def passes(batch: float, prefill: int = 0) -> float:
        return curve.passes(batch, length, batch * length, prefill, False)

    near, far = (curve.attention(_BATCH, length, _BATCH * each) for each in (0, _CONTEXT))
    loads = np.append(KNOTS, 2 * KNOTS[-1])
    steps = np.array([passes(load) + curve.attention(load, length, 0) for load in loads])
    slopes = np.maximum(np.diff(steps) / np.diff(loads), _LEAST * steps[0])
    held = (far - near) / (_BATCH * _CONTEXT)
    prefill = (passes(_BATCH, _PROMPT) - passes(_BATCH)) / _PROMPT
    pairs = curve.prefill_attention(_PROMPT, _PROMPT) / (1.5 * _PROMPT**2)
    return np.array([steps[0], *slopes, held, prefill, pairs])
