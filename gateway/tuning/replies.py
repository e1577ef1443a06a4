"""Advice as JSON, the same from /admin/advice and from `draftgate advise --json`."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from gateway.config import EngineConfig
from gateway.tuning import changes
from gateway.tuning.changes import Change
from policies.planning.advice import Advice


def reply(
    model: str, advice: Advice, each: Sequence[Change], entries: Sequence[EngineConfig]
) -> dict[str, Any]:
    return {
        "model": model,
        "pool": [change.after.to_config() for change in each],
        "confident": advice.confident,
        "engines": [change.engine for change in each],
        "summary": advice.summary,
        "reasons": advice.reasons,
        "expected_gain": None if advice.gain is None else round(advice.gain, 4),
        "change": changes.describe(each, entries),
        "predictions": advice.predictions,
        "train_for": asdict(advice.weakness) if advice.weakness else None,
        "for_varying_load": advice.flexible,
    }


def joined(replies: Sequence[dict[str, Any]], otherwise: str) -> dict[str, Any]:
    """One reply for a gateway's pools, each of which stays whole under `models`."""
    if len(replies) == 1:
        return replies[0] | {"models": list(replies)}
    whole = reply("", Advice([], False, otherwise, []), [], [])
    gains = [one["expected_gain"] for one in replies if one["expected_gain"]]
    engines = [len(one["pool"]) for one in replies if one["expected_gain"]]
    summary = "; ".join(f"for {one['model']}: {one['summary'].rstrip('.')}" for one in replies)
    return whole | {
        "model": None,
        "pool": [config for one in replies for config in one["pool"]],
        "confident": bool(replies) and all(one["confident"] for one in replies),
        "engines": [name for one in replies for name in one["engines"]],
        "summary": f"F{summary[1:]}." if replies else otherwise,
        "reasons": [f"{one['model']}: {reason}" for one in replies for reason in one["reasons"]],
        "expected_gain": round(fmean(gains, engines), 4) if gains else None,
        "change": "\n".join(one["change"] for one in replies if one["change"]),
        "models": list(replies),
    }
