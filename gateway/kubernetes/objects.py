"""What the gateway reads from pods and Deployments. They stay plain JSON, so no field is lost."""

import json
from typing import Any

Json = dict[str, Any]

MANAGER = "draftgate"  # in `managedFields`, where the API server notes who wrote each field
CANARY = "draftgate/canary"  # a label of the pods that the tuner makes
CHECKED = "draftgate/checked"  # their readiness gate, which opens once their answers are right

_GITOPS = {  # the labels, annotations and field managers by which each marks what it applies
    "Argo CD": {
        *("argocd.argoproj.io/tracking-id", "argocd.argoproj.io/instance"),
        *("argocd-controller", "argocd-application-controller"),
    },
    "Flux": {
        *("kustomize.toolkit.fluxcd.io/name", "helm.toolkit.fluxcd.io/name"),
        *("kustomize-controller", "helm-controller"),
    },
}

_APPLIERS = ("helm", "kubectl-client-side-apply")  # that apply a manifest, but not server-side
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


class ApiFailure(Exception):
    """`status` is HTTP's, or 0 where the API server could not be asked."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def passing(self) -> bool:
        return self.status in (0, 429) or self.status >= 500


def at(value: Any, *keys: str, default: Any = None) -> Any:
    """A nested field. The API server leaves out those that are empty."""
    for key in keys:
        value = value.get(key) if value else None
    return default if value is None else value


def name_of(resource: Json) -> str:
    return str(resource["metadata"]["name"])


def annotation(resource: Json, key: str) -> str:
    return str(at(resource, "metadata", "annotations", key, default=""))


def own_annotation(resource: Json, key: str) -> str:
    """Empty if another wrote it. `kubectl rollout undo` brings back a revision's annotations."""
    writers = _writers(resource, "f:metadata", "f:annotations", f"f:{key}")
    return "" if any(each["manager"] != MANAGER for each in writers) else annotation(resource, key)


def is_applied(deployment: Json, container: Json) -> bool:
    """Whether a manifest has been applied that gives the container its present arguments."""
    path = ("spec", "template", "spec", "containers")
    key = f'k:{{"name":"{container["name"]}"}}'
    writers = _writers(deployment, *(f"f:{each}" for each in path), key, "f:args")
    if any(each["operation"] == "Apply" or each["manager"] in _APPLIERS for each in writers):
        return True
    try:  # `kubectl apply` does not claim a field that it finds as it should be
        applied = at(json.loads(annotation(deployment, _LAST_APPLIED)), *path, default=[])
        return any(each.get("args") == container.get("args") for each in applied)
    except (ValueError, AttributeError, TypeError, RecursionError):
        return False


def _writers(resource: Json, *path: str) -> list[Json]:
    entries = at(resource, "metadata", "managedFields", default=[])
    return [each for each in entries if at(each, "fieldsV1", *path) is not None]


def condition(resource: Json, kind: str) -> Json:
    conditions = at(resource, "status", "conditions", default=[])
    return next((each for each in conditions if each["type"] == kind), {})


def is_leaving(resource: Json) -> bool:
    return "deletionTimestamp" in resource["metadata"]


def is_ready(pod: Json) -> bool:
    ready = condition(pod, "Ready").get("status") == "True"
    return ready and bool(at(pod, "status", "podIP")) and not is_leaving(pod)


def is_canary(pod: Json) -> bool:
    return CANARY in at(pod, "metadata", "labels", default={})


def is_unschedulable(pod: Json) -> bool:
    return condition(pod, "PodScheduled").get("reason") == "Unschedulable"


def restarts(pod: Json) -> int:
    return sum(each["restartCount"] for each in at(pod, "status", "containerStatuses", default=[]))


def trouble(pod: Json) -> str:
    """Why a pod is not ready, in Kubernetes' words."""
    if is_unschedulable(pod):
        return str(condition(pod, "PodScheduled").get("message") or "Unschedulable")
    statuses = [
        *at(pod, "status", "initContainerStatuses", default=[]),
        *at(pod, "status", "containerStatuses", default=[]),
    ]
    states = [
        at(each, *path, "reason")
        for each in statuses
        if not each.get("ready")
        for path in (("lastState", "terminated"), ("state", "waiting"), ("state", "terminated"))
    ]
    reasons = [at(pod, "status", "reason"), *states, "its readiness probe does not pass"]
    return str(next(filter(None, reasons)))


def deployment_of(pod: Json) -> str | None:
    """A ReplicaSet's name is its Deployment's and the template's hash."""
    suffix = "-" + at(pod, "metadata", "labels", "pod-template-hash", default="")
    for owner in at(pod, "metadata", "ownerReferences", default=[]):
        if owner["kind"] == "ReplicaSet" and owner["name"].endswith(suffix):
            return str(owner["name"]).removesuffix(suffix)
        if owner["kind"] == "Deployment" and is_canary(pod):
            return str(owner["name"])
    return None


def is_rolled_out(deployment: Json) -> bool:
    """Whether it has just the pods that its spec asks for, all of them available."""
    status, wanted = deployment.get("status", {}), deployment["spec"]["replicas"]
    counts = (status.get(key, 0) for key in ("replicas", "updatedReplicas", "availableReplicas"))
    return _is_observed(deployment) and all(count == wanted for count in counts)


def may_lack_pods(deployment: Json) -> bool:
    """Whether it has no pod available, or has old ones that a rollout is about to end."""
    status = deployment.get("status", {})
    replacing = status.get("updatedReplicas", 0) != status.get("replicas", 0)
    lacking = replacing or not status.get("availableReplicas") or not _is_observed(deployment)
    return lacking and deployment["spec"]["replicas"] > 0


def waits_for_room(deployment: Json, pods: list[Json]) -> bool:
    """Whether a new pod lacks a GPU or quota that no old one is giving up, while enough serve.

    The pods are counted here, since the Deployment's own count lags behind them.
    """
    refused = condition(deployment, "ReplicaFailure").get("status") == "True"
    whole = sum(map(is_ready, pods)) >= deployment["spec"]["replicas"]
    return (
        whole and not any(map(is_leaving, pods)) and (refused or any(map(is_unschedulable, pods)))
    )


def is_stuck(deployment: Json) -> bool:
    late = condition(deployment, "Progressing").get("reason") == "ProgressDeadlineExceeded"
    return _is_observed(deployment) and late


def _is_observed(deployment: Json) -> bool:
    observed = at(deployment, "status", "observedGeneration", default=0)
    return bool(observed >= deployment["metadata"]["generation"])


def manager_of(deployment: Json) -> str | None:
    """The program that would undo a change to it."""
    metadata = deployment["metadata"]
    marks = {*metadata.get("labels", ()), *metadata.get("annotations", ())}
    marks |= {each.get("manager") for each in metadata.get("managedFields", ())}
    owners = (each for each in metadata.get("ownerReferences", ()) if each.get("controller"))
    found = [
        *(name for name, own in _GITOPS.items() if own & marks),
        *(f"{each['kind']} {each['name']}" for each in owners),
    ]
    return found[0] if found else None
