"""A trial on a Deployment.

    lend a replica → create the canary → open its gate → change the template → await the rollout
    (not with an extra GPU)                              (if it won)           ↓
                                       return the replica ← delete the canary ←┘

`close` reads how far a trial got from the cluster alone, and does the last three steps. So it is
also how a gateway finishes or undoes the trial of one that crashed.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from itertools import count
from typing import TypeVar

from engines.wire.client import Client, EngineError
from engines.wire.metrics import parse_counters
from gateway.kubernetes import objects
from gateway.kubernetes.discovery import RETRY, Cluster, engine_name, pod_url
from gateway.kubernetes.objects import CHECKED, ApiFailure, Json, at, condition
from gateway.pool.launcher import DRAIN_TIMEOUT
from gateway.tuning.changes.records import (
    TRIAL,
    Deployment,
    TrialMark,
    annotations,
    canary_name,
    trial_mark,
)
from gateway.tuning.journal import Step
from gateway.tuning.targets import POLL, CalledOff, Failed, Overtaken, Surroundings
from policies.planning.tuner import Action, Decision
from policies.settings import Setting

log = logging.getLogger("draftgate")

T = TypeVar("T")

_NOTICE = 2.0  # seconds for every balancer to learn that a pod is not ready
_SETTLES = 2.0  # seconds; a rollout may create a pod just before it ends the one that makes room
_HURRY = 3.0  # seconds that a stopping gateway spends on tidying up
_APPEARS = 30.0  # seconds for a pod to show in the watch, or a ready one in the pool
_REFUSALS = 5  # in a row; a server that has just started has not read its roles yet


async def insist(call: Callable[[], Awaitable[T]]) -> T:
    """Outlasts the API server's absence, and conflicts. `call` must be safe to repeat."""
    refusals = count()
    while True:
        try:
            return await call()
        except ApiFailure as failure:
            lasting = failure.status not in (401, 403) or next(refusals) >= _REFUSALS
            if lasting and not failure.passing and failure.status != 409:
                raise Overtaken(f"the API server refused: {failure}") from None
            await asyncio.sleep(POLL if failure.status == 409 else RETRY)


async def edit(
    cluster: Cluster, deployment: Deployment, patch_for: Callable[[Deployment], Json | None]
) -> Deployment:
    """Patches the Deployment only if it is still as `patch_for` saw it."""
    where = "Deployment", deployment.namespace, deployment.name

    async def attempt() -> Deployment:
        resource = await cluster.api.get(*where)
        if not resource or resource["metadata"]["uid"] != deployment.resource["metadata"]["uid"]:
            raise Overtaken("the Deployment was deleted")
        if patch := patch_for(Deployment.of(resource)):
            version = {"resourceVersion": resource["metadata"]["resourceVersion"]}
            metadata = {"metadata": patch.get("metadata", {}) | version}
            resource = await cluster.api.patch(*where, patch | metadata)
        if watch := cluster.deployments.get(deployment.namespace):
            watch.note(resource)
        return Deployment.of(resource)

    return await insist(attempt)


class Canary:
    def __init__(
        self,
        around: Surroundings,
        cluster: Cluster,
        deployment: Deployment,
        record: TrialMark,
        entry: str,
        left: bool = False,
    ) -> None:
        """`left` means that the trial is one that was left behind."""
        self._around, self._cluster, self._entry, self._left = around, cluster, entry, left
        self._deployment, self._record = deployment, record  # as this trial last saw or left it
        self._namespace, self._name = deployment.namespace, canary_name(deployment.name)
        self.engine, self.began = engine_name(entry, self._name), record.began
        self.runs_a_candidate = False
        self._lent = left and record.replicas is not None
        self._seen = False  # the canary has shown in the watch
        self._client: Client | None = None

    def check(self) -> None:
        if self._entry not in self._cluster.pods:
            raise Overtaken("its entry left the policy file")
        self._give_way(self._watched(self._deployment.name))
        pod = self._pod()
        if self._seen and (pod is None or objects.is_leaving(pod)):
            raise Overtaken("someone deleted its canary")
        self._seen = pod is not None
        if pod and at(pod, "status", "phase") == "Failed":
            raise CalledOff(f"Kubernetes ended its canary: {objects.trouble(pod)}")
        if pod and objects.restarts(pod):
            raise Failed(f"its canary crashed: {objects.trouble(pod)}")

    async def make_room(self, setting: Setting) -> None:
        record = self._record = replace(self._record, setting=setting)
        if record.replicas is None:
            return
        await insist(self._rehearse)
        await self._write(lambda fresh: {"spec": {"replicas": fresh.replicas - 1}}, self._is_own)
        self._lent = True
        # Until the pod is gone it holds its GPU and its quota, and a canary would be an extra one.
        template = self._deployment.resource["spec"]["template"]
        deadline = time.monotonic() + template["spec"]["terminationGracePeriodSeconds"] + _APPEARS
        while len(self._replicas()) > self._deployment.replicas and time.monotonic() < deadline:
            await asyncio.sleep(POLL)
            self.check()

    async def start(self, setting: Setting) -> Client:
        self.runs_a_candidate = True
        await insist(self._create)
        patience, waited = self._deployment.resource["spec"]["progressDeadlineSeconds"], 0.0
        while not (pod := self._pod()) or condition(pod, "ContainersReady").get("status") != "True":
            await asyncio.sleep(POLL)
            watch = self._cluster.pods.get(self._entry)
            waited += POLL if watch and watch.current else 0
            if pod is None and waited > _APPEARS:
                raise CalledOff(f"the selector of {self._entry} does not match its canary")
            if pod and waited > patience:
                kind = CalledOff if at(pod, "status", "phase") == "Pending" else Failed
                raise kind(f"its canary was not ready in {patience} s: {objects.trouble(pod)}")
        if client := self._connect(pod):
            return client
        raise CalledOff(f"its canary lacks the port of {self._entry}")

    async def admit(self) -> None:
        await self._open_gate(True)
        waited = 0.0
        while not (found := self._around.fleet.upstreams.get(self.engine)) or not found.in_service:
            await asyncio.sleep(POLL)
            self.check()
            waited += POLL if self._cluster.pods[self._entry].current else 0
            if waited > _APPEARS:
                raise CalledOff("its canary passed its checks, but did not come into service")

    async def keep(self, setting: Setting) -> Action:
        if self._deployment.manager:
            return Action.HAND_OVER
        step, owner = Step(self.began, setting), self._record.owner
        await self._write(lambda fresh: fresh.patch_with((*fresh.history, step), owner), self._won)
        return Action.KEEP

    async def undo(self) -> None:
        pass  # the Deployment's pods never had the setting, and `close` removes the canary

    async def close(self, hurry: bool) -> None:
        try:
            async with asyncio.timeout(_HURRY if hurry else None):
                await self._close(hurry)
        except (Overtaken, TimeoutError) as error:
            cause = str(error) or "the API server did not answer in time"
            log.warning("tuner: the trial on %s is not tidied up: %s", self._target, cause)
        finally:
            if self._client:
                self._client.close()

    async def _close(self, hurry: bool) -> None:
        deployment = await edit(self._cluster, self._deployment, lambda _: None)
        won = self._won(deployment)
        if won and hurry:
            return  # the canary carries load until the next gateway sees the rollout end
        if won:
            await self._await_rollout(deployment)
        if not hurry:
            await self._stand_in(lambda now: self._serves() and objects.may_lack_pods(now))
        removed = await self._remove_canary(hurry)
        lent = self._owes(deployment)
        await edit(self._cluster, deployment, self._returning)
        if (removed or lent) and not won and (hurry or self._left):
            await self._note(Action.ABANDON, "the gateway stopped during the trial")

    async def _await_rollout(self, deployment: Deployment) -> None:
        def unfinished(now: Json) -> bool:
            own = now["spec"]["template"] == deployment.resource["spec"]["template"]
            return own and not objects.is_rolled_out(now) and not now["spec"].get("paused")

        await self._stand_in(lambda now: unfinished(now) and not objects.is_stuck(now))
        if (now := self._watched(deployment.name)) and unfinished(now):
            await self._take_back(deployment)

    async def _stand_in(self, needed: Callable[[Json], bool]) -> None:
        """Waits while a rollout needs that and makes progress. The canary serves, if it may stay.

        Kubernetes does not time every rollout: not one to an earlier revision of a single pod.
        """
        before, waited = None, 0.0
        while (now := self._watched(self._deployment.name)) and needed(now):
            counts = (at(now, "status", key) for key in ("replicas", "updatedReplicas"))
            progress = now["metadata"]["generation"], *counts
            waited = waited + POLL * (not self._cluster.problem) if progress == before else 0.0
            if now["spec"].get("paused") or waited > now["spec"]["progressDeadlineSeconds"]:
                return
            if self._pod() and self._blocks(now, waited):
                await self._remove_canary(hurry=False)
            before = progress
            await asyncio.sleep(POLL)

    def _blocks(self, now: Json, stalled: float) -> bool:
        """Whether the Deployment has been scaled, or waits for the canary's GPU or quota."""
        waits = stalled >= _SETTLES and objects.waits_for_room(now, self._replicas())
        return waits or now["spec"]["replicas"] != self._deployment.replicas

    async def _take_back(self, deployment: Deployment) -> None:
        def patch(fresh: Deployment) -> Json | None:
            own = self._won(fresh)
            return fresh.patch_with(fresh.history[:-1], self._record.owner) if own else None

        await edit(self._cluster, deployment, patch)
        self._around.blame(self._target, self._record.setting)
        await self._note(Action.ROLL_BACK, "its rollout passed the Deployment's progress deadline")

    async def _remove_canary(self, hurry: bool) -> bool:
        """Returns whether there was one. SIGTERM cuts vLLM's streams, so they end first."""
        if not (pod := await self._fetch()):
            return False
        if objects.is_ready(pod) and not hurry:
            with contextlib.suppress(Overtaken):
                await self._open_gate(False)
            await asyncio.sleep(_NOTICE)
            await self._drain(pod)
        if await self._fetch():
            await insist(lambda: self._cluster.api.delete("Pod", self._namespace, self._name))
        # Its GPU is free only once it is gone, and the next canary needs its name.
        deadline = time.monotonic() + pod["spec"]["terminationGracePeriodSeconds"] + _APPEARS
        while self._pod() and not hurry and time.monotonic() < deadline:
            await asyncio.sleep(POLL)
        return not objects.is_leaving(pod)

    async def _drain(self, pod: Json) -> None:
        """By its own count, which includes the requests of other balancers."""
        client, deadline = self._connect(pod), time.monotonic() + DRAIN_TIMEOUT
        with contextlib.suppress(EngineError):
            while client and time.monotonic() < deadline:
                counters = parse_counters((await client.fetch("/metrics", timeout=5)).body, None)
                busy = counters and (counters.running or counters.waiting)
                if not busy and not self._around.fleet.in_flight(self.engine):
                    return
                await asyncio.sleep(5 * POLL)

    def _returning(self, fresh: Deployment) -> Json | None:
        patch: Json = {"metadata": {"annotations": annotations(TRIAL, None)}}
        if self._owes(fresh):
            return patch | {"spec": {"replicas": self._record.replicas}}
        return patch if self._is_own(fresh) else None

    def _owes(self, fresh: Deployment) -> bool:
        """A count that someone else has set stands. An edit may have removed the trial's mark."""
        own = self._is_own(fresh) or (self._lent and not trial_mark(fresh.resource))
        return own and self._record.replicas == fresh.replicas + 1

    async def _write(
        self, patch_for: Callable[[Deployment], Json], done: Callable[[Deployment], bool]
    ) -> None:
        """`done` tells whether an attempt got through whose reply was lost."""

        def marked(fresh: Deployment) -> Json | None:
            if done(fresh):
                return None
            self._give_way(fresh.resource)
            patch = patch_for(fresh)
            marks = at(patch, "metadata", "annotations", default={})
            return patch | {"metadata": {"annotations": marks | annotations(TRIAL, self._record)}}

        self._deployment = await edit(self._cluster, self._deployment, marked)

    def _give_way(self, now: Json | None) -> None:
        before = self._deployment
        if now is None or now["metadata"]["uid"] != before.resource["metadata"]["uid"]:
            raise Overtaken("the Deployment was deleted")
        if now["metadata"]["resourceVersion"] == before.resource["metadata"]["resourceVersion"]:
            return
        if now["spec"]["replicas"] != before.replicas:
            raise Overtaken(f"the Deployment was scaled to {now['spec']['replicas']}")
        if now["spec"] != before.resource["spec"]:
            raise Overtaken("someone changed the Deployment")
        fresh = Deployment.of(now)
        if not fresh.opted_in or fresh.manager != before.manager:
            raise Overtaken("the Deployment is no longer the tuner's to change")
        if (other := trial_mark(now)) and other.began != self.began:
            raise Overtaken("another gateway has begun a trial on it")
        self._deployment = fresh

    async def _rehearse(self) -> None:
        """No replica is stopped for a canary that would be refused. Stopping it frees quota."""
        try:
            await self._create(dry_run=True)
        except ApiFailure as failure:
            if "exceeded quota" not in str(failure):
                raise

    async def _create(self, dry_run: bool = False) -> None:
        try:
            body = self._deployment.canary(self._record)
            await self._cluster.api.create("Pod", self._namespace, body, dry_run)
        except ApiFailure as failure:
            if failure.status != 409:
                raise
            if not await self._fetch():
                raise Overtaken(f"there is a pod named {self._name} already") from None

    async def _open_gate(self, status: bool) -> None:
        api = self._cluster.api
        await insist(lambda: api.set_condition(self._namespace, self._name, CHECKED, status))

    async def _fetch(self) -> Json | None:
        pod = await insist(lambda: self._cluster.api.get("Pod", self._namespace, self._name))
        return pod if self._marks(pod) else None

    def _pod(self) -> Json | None:
        watch = self._cluster.pods.get(self._entry)
        pod = watch.objects.get(self._name) if watch else None
        return pod if self._marks(pod) else None

    def _serves(self) -> bool:
        pod = self._pod()
        return pod is not None and objects.is_ready(pod)

    def _replicas(self) -> list[Json]:
        """The Deployment's own pods that hold a GPU or wait for one."""
        watch = self._cluster.pods.get(self._entry)
        return [
            pod
            for pod in (watch.objects.values() if watch else ())
            if objects.deployment_of(pod) == self._deployment.name and not objects.is_canary(pod)
            if at(pod, "status", "phase") not in ("Failed", "Succeeded")
        ]

    def _watched(self, name: str) -> Json | None:
        watch = self._cluster.deployments.get(self._namespace)
        return watch.objects.get(name) if watch else None

    def _connect(self, pod: Json) -> Client | None:
        config = self._around.config()
        entry = next((each for each in config.engines if each.name == self._entry), None)
        if not self._client and entry and entry.kubernetes and (url := pod_url(pod, entry)):
            self._client = Client(url, config.engine_key(entry))
        return self._client

    def _marks(self, resource: Json | None) -> bool:
        record = trial_mark(resource)
        return record is not None and record.began == self.began

    def _is_own(self, deployment: Deployment) -> bool:
        return self._marks(deployment.resource)

    def _won(self, deployment: Deployment) -> bool:
        return any(step.time == self.began for step in deployment.history[-1:])

    @property
    def _target(self) -> str:
        return f"{self._namespace}/{self._deployment.name}"

    async def _note(self, action: Action, reason: str) -> None:
        tried, origin = self._record.setting, self._record.origin
        await self._around.record(Decision(self._target, action, tried, origin, reason))
