"""Changes the Deployments that opt in. `canaries.py` has the steps of a trial."""

import logging
import socket
import time
from datetime import UTC, datetime

from gateway.kubernetes.discovery import Cluster
from gateway.kubernetes.objects import (
    ApiFailure,
    Json,
    at,
    deployment_of,
    is_canary,
    is_rolled_out,
    own_annotation,
    restarts,
)
from gateway.tuning.changes.canaries import Canary, edit
from gateway.tuning.changes.records import (
    OPT_IN,
    TRIAL,
    Deployment,
    TrialMark,
    canary_name,
    trial_mark,
)
from gateway.tuning.controls.board import Board, Seen
from gateway.tuning.journal import History
from gateway.tuning.targets import Overtaken, Surroundings, TrialSteps, TuningTarget
from policies.planning.tuner import Action, Decision
from policies.settings import Setting

log = logging.getLogger("draftgate")

_SCALED = ("spec", "scaleTargetRef")
_EVENTS = {
    Action.TRY: "TrialStarted",
    Action.KEEP: "SettingKept",
    Action.REJECT: "TrialLost",
    Action.ROLL_BACK: "RolledBack",
    Action.ABANDON: "TrialAbandoned",
    Action.HAND_OVER: "PatchHandedOver",
}


class Deployments:
    def __init__(self, around: Surroundings, cluster: Cluster, board: Board) -> None:
        self._around, self._cluster, self._board = around, cluster, board
        self._parsed: dict[str, Deployment] = {}  # by target

    def targets(self) -> list[TuningTarget]:
        pods: dict[str, list[Json]] = {}
        for watch in self._cluster.pods.values():
            for pod in watch.objects.values():
                if name := deployment_of(pod):  # it may have lent its only replica to its canary
                    own = pods.setdefault(f"{watch.namespace}/{name}", [])
                    own += [] if is_canary(pod) else [pod]
        self._parsed = {name: each for name in pods if (each := self._find(name))}
        return [self._target(name, each, pods[name]) for name, each in self._parsed.items()]

    def edited(self) -> list[str]:
        """Replicas see a change at different moments, so generations say whose view is newer."""
        found, board = [], self._board
        for target in self.targets() if self._around.config().tuning.acts and board.current else ():
            deployment, seen = self._parsed[target.name], board.seen(target.name)
            now = Seen(
                deployment.resource["metadata"]["uid"], deployment.generation, target.setting
            )
            if seen and seen.uid == now.uid:
                if seen.setting == now.setting or seen.generation >= now.generation:
                    continue
                by_tuner = deployment.tuned and deployment.tuned.generation > seen.generation
                offer = board.proposal(target)
                handed_over = offer and offer.is_patch and offer.decision.after == now.setting
                if deployment.opted_in and not by_tuner and not handed_over:
                    found.append(target.name)
            elif not deployment.opted_in:
                continue
            board.see(target.name, now)
        return found

    def change(self, target: TuningTarget) -> TrialSteps:
        deployment, owner = self._parsed[target.name], self._around.config().state.namespace
        lent = None if target.spare else deployment.replicas
        record = TrialMark(owner, time.time(), target.setting, target.setting, lent)
        return Canary(self._around, self._cluster, deployment, record, self._entry_of(deployment))

    async def revert(self, target: TuningTarget, history: History, decision: Decision) -> None:
        def patch(fresh: Deployment) -> Json:
            if fresh.history != target.history:
                raise Overtaken("another replica was quicker")
            return fresh.patch_with(history, self._around.config().state.namespace)

        await edit(self._cluster, self._parsed[target.name], patch)
        await self._around.record(decision)

    def leftovers(self) -> list[TrialSteps]:
        found: list[TrialSteps] = []
        for namespace, watch in self._cluster.deployments.items():
            pods = [each for each in self._cluster.pods.values() if each.namespace == namespace]
            for name, resource in watch.objects.items():
                marked = [resource, *(each.objects.get(canary_name(name)) for each in pods)]
                record = next(filter(None, map(trial_mark, marked)), None)
                if record and record.owner == self._around.config().state.namespace:
                    deployment = Deployment.of(resource)
                    entry = self._entry_of(deployment)
                    found.append(
                        Canary(self._around, self._cluster, deployment, record, entry, left=True)
                    )
        return found

    def patch_for(self, name: str, setting: Setting) -> Json | None:
        deployment = self._find(name)
        return deployment.patch_for(setting) if deployment else None

    async def announce(self, decision: Decision) -> None:
        """As an Event, which `kubectl describe` shows with the Deployment."""
        if not (deployment := self._find(decision.engine)):
            return
        change = f"{decision.before.label} to {decision.after.label}"
        now, uid = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}", deployment.resource["metadata"]["uid"]
        about = {"name": deployment.name, "namespace": deployment.namespace, "uid": uid}
        event = {
            "metadata": {"generateName": f"{deployment.name[:200]}-"},
            "involvedObject": {"apiVersion": "apps/v1", "kind": "Deployment", **about},
            "type": "Warning" if decision.action is Action.ROLL_BACK else "Normal",
            "reason": _EVENTS[decision.action],
            "message": f"{change}: {decision.reason}"[:1024],
            "source": {"component": "draftgate", "host": socket.gethostname()},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self._cluster.api.create("Event", deployment.namespace, event)
        except ApiFailure as failure:
            log.warning("tuner: no Event was recorded on %s: %s", decision.engine, failure)

    def _find(self, target: str) -> Deployment | None:
        namespace, _, name = target.partition("/")
        watch, known = self._cluster.deployments.get(namespace), self._parsed.get(target)
        if not watch or not (resource := watch.objects.get(name)):
            return None
        return known if known and known.resource is resource else Deployment.of(resource)

    def _entry_of(self, deployment: Deployment) -> str:
        """The first whose selector finds its pods."""
        for entry, watch in self._cluster.pods.items():
            owners = map(deployment_of, watch.objects.values())
            if watch.namespace == deployment.namespace and deployment.name in owners:
                return entry
        return ""

    def _target(self, name: str, deployment: Deployment, pods: list[Json]) -> TuningTarget:
        config, tuned = self._around.config(), deployment.tuned
        setting = deployment.vllm.setting or Setting()
        own = tuned if tuned and tuned.owner == config.state.namespace else None
        arguments = deployment.vllm.spec.get("args")
        current = [
            pod
            for pod in pods
            if any(e.get("args") == arguments for e in pod["spec"]["containers"])
        ]
        upstreams = self._around.fleet.upstreams.values()
        served = (each.model for each in upstreams if each.endpoint.deployment == name)
        models = [*deployment.vllm.models, *filter(None, served)]
        may_revert = own and deployment.opted_in and not deployment.manager
        return TuningTarget(
            name,
            tuple(dict.fromkeys(models)) or (name,),
            setting,
            own.declared if own and may_revert else setting,
            own.history if own and may_revert else (),
            crashes=max(map(restarts, current), default=0),
            spare=config.tuning.extra_gpu,
            obstacle=self._obstacle(deployment),
            busy=self._busy(deployment),
        )

    def _obstacle(self, deployment: Deployment) -> str | None:
        config, tuned = self._around.config(), deployment.tuned
        if not deployment.opted_in:
            return f'it has no annotation {OPT_IN}: "true"'
        if tuned and tuned.history and tuned.owner != config.state.namespace:
            return f"it was tuned by a gateway whose `state.namespace` is {tuned.owner}"
        if deployment.manager and not config.tuning.extra_gpu:
            return (
                f"{deployment.manager} manages its replicas, so a canary needs `tuning.extra_gpu`"
            )
        scalers = self._cluster.autoscalers[deployment.namespace].objects.values()
        scaled = {(at(each, *_SCALED, "kind"), at(each, *_SCALED, "name")) for each in scalers}
        if ("Deployment", deployment.name) in scaled and not config.tuning.extra_gpu:
            return "an autoscaler sets its replicas, so a canary needs `tuning.extra_gpu`"
        strategy = at(deployment.resource, "spec", "strategy", "type")
        if strategy == "Recreate" and deployment.replicas > 1 and not deployment.manager:
            return "its strategy, Recreate, would stop all its pods at once"
        return deployment.vllm.obstacle

    def _busy(self, deployment: Deployment) -> str | None:
        if problem := self._cluster.problem:
            return problem
        canary, pods = canary_name(deployment.name), self._cluster.pods.values()
        marked = own_annotation(deployment.resource, TRIAL)
        if marked or any(canary in each.objects for each in pods):
            return "it has a trial already"
        if deployment.resource["spec"].get("paused"):
            return "its rollouts are paused"
        return None if is_rolled_out(deployment.resource) else "it is rolling out or scaling"
