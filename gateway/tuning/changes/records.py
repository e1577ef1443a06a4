"""What the tuner writes on Deployments and canaries, so that any gateway can take up its work.

Each annotation is written in the same request as the change that it describes.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import msgspec

from gateway.cluster.state.files import pack, unpack
from gateway.kubernetes.containers import VllmContainer
from gateway.kubernetes.objects import (
    CANARY,
    CHECKED,
    Json,
    annotation,
    at,
    is_applied,
    manager_of,
    name_of,
    own_annotation,
)
from gateway.tuning.journal import MAX_STEPS, History, check_settings
from policies.settings import Setting

T = TypeVar("T")

OPT_IN = "draftgate/tune"  # by the operator: "true", or "hand-over"
TRIAL = "draftgate/trial"
TUNED = "draftgate/tuned"
VERSION = 1
_LIFETIME = 24 * 3600  # seconds after which Kubernetes ends a canary on an extra GPU


@dataclass(frozen=True, slots=True)
class TrialMark:
    """On the canary, and on a Deployment that has lent it a replica or is rolling it out."""

    owner: str  # the gateway's `state.namespace`
    began: float
    origin: Setting
    setting: Setting
    replicas: int | None = None  # to return to, if one was lent


@dataclass(frozen=True, slots=True)
class TunedRecord:
    owner: str
    generation: int  # of the Deployment, once this was written
    declared: Setting
    original: dict[str, Any]  # the container's command and args, as the operator wrote them
    history: History

    @property
    def setting(self) -> Setting:
        return self.history[-1].setting if self.history else self.declared


def trial_mark(resource: Json | None) -> TrialMark | None:
    return _read(resource, TRIAL, TrialMark, lambda each: [each.origin, each.setting])


def annotations(key: str, record: TrialMark | TunedRecord | None) -> Json:
    return {key: record and pack(VERSION, record).decode()}


def _read(
    resource: Json | None, key: str, kind: type[T], settings: Callable[[T], list[Setting]]
) -> T | None:
    if not resource or not (text := own_annotation(resource, key)):
        return None
    try:
        record = msgspec.convert(unpack(text.encode(), VERSION), kind)
        check_settings(settings(record))
    except (ValueError, msgspec.ValidationError):
        return None
    return record


@dataclass(frozen=True)
class Deployment:
    resource: Json
    vllm: VllmContainer
    tuned: TunedRecord | None  # None too if a person has changed the setting, or adopted it

    @classmethod
    def of(cls, resource: Json) -> Self:
        vllm = VllmContainer.of(resource["spec"]["template"]["spec"])
        tuned = _read(
            resource, TUNED, TunedRecord, lambda r: [r.declared, *(e.setting for e in r.history)]
        )
        if tuned and tuned.history and is_applied(resource, vllm.spec):
            tuned = None
        return cls(resource, vllm, tuned if tuned and tuned.setting == vllm.setting else None)

    @property
    def name(self) -> str:
        return name_of(self.resource)

    @property
    def namespace(self) -> str:
        return str(self.resource["metadata"]["namespace"])

    @property
    def replicas(self) -> int:
        return int(self.resource["spec"]["replicas"])

    @property
    def generation(self) -> int:
        return int(self.resource["metadata"]["generation"])

    @property
    def history(self) -> History:
        return self.tuned.history if self.tuned else ()

    @property
    def opted_in(self) -> bool:
        return annotation(self.resource, OPT_IN).strip().lower() in ("true", "hand-over")

    @property
    def manager(self) -> str | None:
        """Who makes its changes, if the tuner may not."""
        by_choice = annotation(self.resource, OPT_IN).strip().lower() == "hand-over"
        return manager_of(self.resource) or ("its operator" if by_choice else None)

    def patch_for(self, setting: Setting) -> Json:
        return _template_patch(self.vllm.with_setting(setting))

    def patch_with(self, history: History, owner: str) -> Json:
        """Gives it the last setting of this history or, if that is empty, the operator's own."""
        assert self.vllm.setting is not None
        spec = self.vllm.spec
        own = {"name": spec["name"], "command": spec.get("command"), "args": spec.get("args")}
        tuned = self.tuned or TunedRecord(owner, 0, self.vllm.setting, own, ())
        original = VllmContainer(spec | {k: v or [] for k, v in tuned.original.items()})
        # Word for word, so that Helm and `kubectl diff` see no change. Unless other flags have.
        intact = original.with_setting(tuned.setting)["args"] == spec.get("args")
        if not tuned.history:
            tuned, intact = replace(tuned, original=own), True
        tuned = replace(
            tuned, owner=owner, generation=self.generation + 1, history=history[-MAX_STEPS:]
        )
        verbatim = intact and not history
        patch = _template_patch(tuned.original) if verbatim else self.patch_for(tuned.setting)
        return patch | {"metadata": {"annotations": annotations(TUNED, tuned)}}

    def canary(self, record: TrialMark) -> Json:
        """It has the template's labels, so Services and llm-d find it, but no ReplicaSet's."""
        template = copy.deepcopy(self.resource["spec"]["template"])
        spec, metadata = template["spec"], template["metadata"]
        changed = self.vllm.with_setting(record.setting)
        next(each for each in spec["containers"] if each["name"] == changed["name"]).update(changed)
        spec["readinessGates"] = [*spec.get("readinessGates", ()), {"conditionType": CHECKED}]
        if record.replicas is None:
            spec["activeDeadlineSeconds"] = _LIFETIME
        uid = self.resource["metadata"]["uid"]
        owner = {"apiVersion": "apps/v1", "kind": "Deployment", "name": self.name, "uid": uid}
        return {
            "metadata": {
                "name": canary_name(self.name),
                "labels": metadata["labels"] | {CANARY: "true"},
                "annotations": at(metadata, "annotations", default={}) | annotations(TRIAL, record),
                "ownerReferences": [owner],
            },
            "spec": spec,
        }


def canary_name(deployment: str) -> str:
    """There is one name, so the API server allows one canary."""
    return f"{deployment}-canary"


def _template_patch(container: Json) -> Json:
    return {"spec": {"template": {"spec": {"containers": [container]}}}}
