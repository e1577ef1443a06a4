"""Advice as JSON, for /admin/advice and `draftgate advise`, with the change as text to paste."""

import json
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count
from statistics import fmean
from typing import Any

from gateway.config import EngineConfig
from gateway.tuning.pools import undeclared_on
from policies.planning.advice import Advice
from policies.planning.lengths import family
from policies.planning.search import arrange
from policies.settings import Setting

_FLAG = "--speculative-config"
_OPENING = ("# In the policy file, set these keys and keep the entries' others.", "engines:")


@dataclass(frozen=True, slots=True)
class Change:
    engine: str
    entry: EngineConfig | None  # None for an engine that the policy file does not have
    before: Setting | None
    after: Setting
    deployment: str | None = None  # NAMESPACE/NAME, where Kubernetes has told it

    @property
    def is_pod(self) -> bool:
        return self.entry is not None and self.entry.finds_pods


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
        "change": describe(each, entries),
        "engines_lacking": advice.lacking,
        "predictions": advice.predictions,
        "train_for": asdict(advice.weakness) if advice.weakness else None,
        "for_varying_load": advice.flexible,
        "live_length": asdict(advice.live_length) if advice.live_length else None,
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
        "change": _as_one([one["change"] for one in replies]),
        "engines_lacking": sum(one["engines_lacking"] for one in replies),
        "models": list(replies),
    }


def _as_one(changes: Sequence[str]) -> str:
    """With one `engines:` block, since YAML would keep only the last of several."""
    lines = [line for change in changes for line in change.splitlines() if line not in _OPENING]
    entries = [line for line in lines if line.startswith("  ")]
    commands = [line for line in lines if not line.startswith("  ")]
    return "\n".join([*(_OPENING if entries else ()), *entries, *commands])


def assign(pool: Sequence[Setting], entries: Sequence[EngineConfig]) -> list[Change]:
    """Give a pool's settings to a policy file's engines, changing few. Others are made up."""
    if deployments := [entry for entry in entries if entry.finds_pods]:
        return [Change(f"pod-{n}", deployments[0], None, new) for n, new in enumerate(pool, 1)]
    names = (f"engine-{n}" for n in count(1) if all(e.name != f"engine-{n}" for e in entries))
    listed = [(entry.name, entry, entry.setting) for entry in entries[: len(pool)]]
    added = [(next(names), None, None) for _ in pool[len(listed) :]]
    everyone: list[tuple[str, EngineConfig | None, Setting | None]] = [*listed, *added]
    settings = arrange(Counter(pool), [before for _, _, before in everyone])
    return [
        Change(name, entry, before, _staying_live(before, after))
        for (name, entry, before), after in zip(everyone, settings, strict=True)
    ]


def _staying_live(before: Setting | None, after: Setting) -> Setting:
    """A live engine that already has the advised drafter finds the length by itself."""
    same = before and before.live and family(before) == replace(family(after), live=True)
    return before if before and same else after


def describe(changes: Sequence[Change], entries: Sequence[EngineConfig] = ()) -> str:
    """`entries` are the policy file's for this model, even those that have no engine now."""
    others = [each for each in changes if not each.is_pod and each.before != each.after]
    pods = [each for each in changes if _deployment(each)]
    loose = Counter(
        (each.entry.name, each.after)
        for each in changes
        if each.entry and each.is_pod and not _deployment(each) and each.before != each.after
    )
    lines = [f"# Run {n} pod(s) of {name} {_flag(new)}" for (name, new), n in loose.items()]
    by_dns = [entry for entry in entries if entry.discover]
    return "\n".join([*_policy_lines(others), *_kubectl_lines(pods, by_dns), *lines])


def _deployment(change: Change) -> str:
    """As kubectl takes it. Empty if the engine is not known to be a Deployment's pod."""
    if change.deployment:
        namespace, _, name = change.deployment.partition("/")
        return f"deployment/{name} -n {namespace}"
    return _named_after(change.entry) if change.entry and change.entry.discover else ""


def _named_after(entry: EngineConfig) -> str:
    return f"deployment/vllm-{entry.name}"


def _policy_lines(changes: Sequence[Change]) -> list[str]:
    if not changes:
        return []
    lines = list(_OPENING)
    for change in changes:
        lines.append(f"  - name: {json.dumps(change.engine)}")
        if source := undeclared_on(change.after):
            lines.append(f"    # Restart it with the {_FLAG} of engine {source!r}.")
            continue
        lines.append(f"    speculative: {json.dumps(change.after.to_config())}")
        if change.after.live != bool(change.before and change.before.live):
            lines.append(f"    live_length: {json.dumps(change.after.live)}")
        if change.entry and change.entry.url:
            lines.append(f"    # It is attached, so restart it yourself, {_flag(change.after)}")
    return lines


def _kubectl_lines(pods: Sequence[Change], entries: Sequence[EngineConfig]) -> list[str]:
    """Scale up before scaling down, and reuse a Deployment that would be left empty."""
    present = Counter(_deployment(pod) for pod in pods if pod.before is not None)
    unseen = bool(pods) and not present  # advice from a sweep knows no replica counts
    present.update(_named_after(entry) for entry in entries if unseen)
    wanted = Counter(_deployment(pod) for pod in pods if pod.before == pod.after)
    homes = {entry.setting: _named_after(entry) for entry in entries}
    homes |= {pod.before: _deployment(pod) for pod in pods if pod.deployment and pod.before}
    homeless: Counter[Setting] = Counter()
    for pod in pods:
        if pod.before != pod.after and pod.after in homes:
            wanted[homes[pod.after]] += 1
        elif pod.before != pod.after:
            homeless[pod.after] += 1
    lines = []
    for setting, replicas in homeless.items():
        if emptied := next((name for name in present if not wanted[name]), None):
            wanted[emptied] = replicas
            lines.append(f"# Run {emptied} {_flag(setting)}")
        else:
            lines.append(f"# Copy a Deployment, for {replicas} more pod(s), {_flag(setting)}")
        if entries and not undeclared_on(setting):
            lines.append(f"# In its policy entry, speculative: {json.dumps(setting.to_config())}")
    scaled = [name for name in {**present, **wanted} if unseen or wanted[name] != present[name]]
    return lines + [
        f"kubectl scale {name} --replicas={wanted[name]}"
        for name in sorted(scaled, key=lambda name: present[name] - wanted[name])
    ]


def _flag(setting: Setting) -> str:
    if source := undeclared_on(setting):
        return f"with the {_FLAG} of engine {source!r}"
    if not setting.speculates:
        return f"without {_FLAG} and --per-request-spec-decode-metrics"
    config = shlex.quote(json.dumps(setting.to_config()))
    if setting.live:
        return f"with the flags that `draftgate plugin {_FLAG} {config}` prints"
    return f"with {_FLAG} {config}"
