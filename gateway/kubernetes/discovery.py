"""Makes an engine of each ready pod that the policy file selects.

Each kind of object is listed and then watched. While the API server is away, the last that was
seen holds, and the gateway's own probes still take dead engines out of service.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from gateway.config import EngineConfig
from gateway.errors import Warn
from gateway.kubernetes.containers import VllmContainer
from gateway.kubernetes.objects import ApiFailure, Json, deployment_of, is_canary, is_ready, name_of
from gateway.pool.endpoints import Endpoint
from gateway.tasks import spawn

if TYPE_CHECKING:
    from gateway.kubernetes.api import Api

RESYNC = 60.0  # seconds after which a watch starts afresh, in case its connection died silently
RETRY = 1.0  # seconds; 10 times that after a refusal
MAX_PODS = 1024  # for one entry
_FIRST_LOOK = 3.0  # seconds


class Watch:
    """The objects of one kind in one namespace, by name."""

    def __init__(
        self, api: "Api", kind: str, namespace: str, selector: str, on_change: Callable[[], None]
    ) -> None:
        self.objects: dict[str, Json] = {}
        self.namespace = namespace
        self.problem: str | None = None  # why they may be out of date
        self.looked = asyncio.Event()
        self._api, self._subject, self._on_change = api, (kind, namespace, selector), on_change
        self.task = spawn(self._run)

    @property
    def current(self) -> bool:
        return self.looked.is_set() and self.problem is None

    def note(self, resource: Json) -> None:
        """Take in the reply to a write, which the watch may bring only later."""
        known = self.objects.get(name_of(resource))
        if known and _version(resource) > _version(known):
            self.objects[name_of(resource)] = resource

    async def _run(self) -> None:
        refusals = 0
        while True:
            began = time.monotonic()
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(RESYNC):
                        await self._follow()
            except ApiFailure as failure:
                if failure.status != 410:  # the watch has expired, which a new list mends
                    self._settle(str(failure))
                # A server that has just started refuses everyone until it has read its roles.
                refusals = refusals + 1 if failure.status in (401, 403) else 0
                await asyncio.sleep(began + RETRY * (10 if refusals > 5 else 1) - time.monotonic())

    async def _follow(self) -> None:
        listed, version = await self._api.list(*self._subject)
        before, self.objects = self.objects, {name_of(each): each for each in listed}
        for each in before.values():
            self.note(each)
        self._settle(None)
        async for event, resource in self._api.watch(*self._subject, version):
            if event == "DELETED":
                self.objects.pop(name_of(resource), None)
            else:
                self.objects.setdefault(name_of(resource), resource)
                self.note(resource)
            self._on_change()

    def _settle(self, problem: str | None) -> None:
        self.problem = problem
        self.looked.set()
        self._on_change()


def _version(resource: Json) -> int:
    return int(resource["metadata"]["resourceVersion"])


class Cluster:
    def __init__(self, on_change: Callable[[], None], warn: Warn) -> None:
        self.pods: dict[str, Watch] = {}  # by the policy file's entry
        self.deployments: dict[str, Watch] = {}  # by namespace, as are the autoscalers
        self.autoscalers: dict[str, Watch] = {}
        self._api: Api | None = None
        self._entries: list[EngineConfig] = []
        self._watches: dict[tuple[str, str, str], Watch] = {}
        self._endpoints: list[Endpoint] = []
        self._read: dict[str, VllmContainer] = {}  # by the pod's uid; its arguments can't change
        self._on_change, self._warn = on_change, warn

    @property
    def api(self) -> "Api":
        if self._api is None:
            raise ApiFailure(0, "there are no credentials for Kubernetes")
        return self._api

    @property
    def namespace(self) -> str | None:
        """Of the first entry."""
        return next((watch.namespace for watch in self.pods.values()), None)

    @property
    def problem(self) -> str | None:
        """Why something that the gateway knows of the cluster may be out of date."""
        stale = (each for each in self._watches.values() if not each.current)
        return next((each.problem or "the API server has yet to answer" for each in stale), None)

    def want(self, engines: Sequence[EngineConfig]) -> None:
        self._entries = [engine for engine in engines if engine.kubernetes]
        if self._api:
            self._rewatch()

    def endpoints(self) -> list[Endpoint]:
        return self._endpoints

    async def first_look(self) -> None:
        await self._connect()
        looks = [watch.looked.wait() for watch in self._watches.values()]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*looks), _FIRST_LOOK)

    async def run(self) -> None:
        """A reload may bring the first entry, and credentials may be mounted late."""
        while self._api is None:
            await asyncio.sleep(RETRY)
            await self._connect()

    async def close(self) -> None:
        for task in (tasks := [watch.task for watch in self._watches.values()]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._api:
            await self._api.close()

    async def _connect(self) -> None:
        if not self._entries:
            return self._warn("kubernetes", None)
        try:
            self._api = await asyncio.to_thread(
                lambda: import_module("gateway.kubernetes.api").Api()
            )
        except (ApiFailure, ImportError) as error:
            return self._warn("kubernetes", f"No pods can be found: {error}.")
        return self._rewatch()

    def _rewatch(self) -> None:
        before, self._watches = self._watches, {}

        def watch(kind: str, namespace: str, selector: str) -> Watch:
            subject = kind, namespace, selector
            changed = self._refresh if kind == "Pod" else lambda: None
            found = self._watches.get(subject) or before.pop(subject, None)
            self._watches[subject] = found or Watch(self.api, kind, namespace, selector, changed)
            return self._watches[subject]

        earlier, self.pods, self.deployments, self.autoscalers = self.pods, {}, {}, {}
        for entry in self._entries:
            assert entry.kubernetes is not None
            namespace = entry.kubernetes.namespace or self.api.namespace
            pods = self.pods[entry.name] = watch("Pod", namespace, entry.kubernetes.selector)
            self.deployments[namespace] = watch("Deployment", namespace, "")
            self.autoscalers[namespace] = watch("HorizontalPodAutoscaler", namespace, "")
            if not pods.looked.is_set() and entry.name in earlier:
                pods.objects = dict(earlier[entry.name].objects)  # until the new selector's come
        for unwanted in before.values():
            unwanted.task.cancel()
        self._refresh()

    def _refresh(self) -> None:
        problems: list[str] = []
        seen: set[str] = set()
        found = [each for entry in self._entries for each in self._of(entry, seen, problems)]
        self._read = {uid: self._read[uid] for uid in seen}
        self._warn("kubernetes", "\n".join(problems[:5]) or None)
        if found != self._endpoints:
            self._endpoints = found
            self._on_change()

    def _of(self, entry: EngineConfig, seen: set[str], problems: list[str]) -> Iterator[Endpoint]:
        """A pod that two entries select belongs to the first."""
        assert entry.kubernetes is not None
        watch = self.pods[entry.name]
        if watch.problem:
            problems.append(
                f"The pods of {entry.name} can't be watched: {watch.problem}. "
                "Requests go to those that were last seen."
            )
        elif watch.current and not watch.objects:
            selector = entry.kubernetes.selector
            problems.append(f"No pod in namespace {watch.namespace} matches {selector}.")
        for name, pod in sorted(watch.objects.items())[:MAX_PODS]:
            if not is_ready(pod) or (uid := pod["metadata"]["uid"]) in seen:
                continue
            seen.add(uid)
            vllm = self._read[uid] = self._read.get(uid) or VllmContainer.of(pod["spec"])
            if not (url := pod_url(pod, entry)):
                problems.append(f"Pod {name} has no port named {entry.kubernetes.port}.")
                continue
            deployment = deployment_of(pod)
            yield Endpoint(
                name=engine_name(entry.name, name),
                entry=entry.name,
                url=url,
                setting=vllm.setting or entry.setting,
                models=(entry.model,) if entry.model else vllm.served_models,
                gpus=tuple(range(vllm.gpus)),  # as the container counts them
                batch_limit=entry.max_num_seqs or vllm.batch_limit,
                deployment=deployment and f"{watch.namespace}/{deployment}",
                ready=True,
                canary=is_canary(pod),
            )


def engine_name(entry: str, pod: str) -> str:
    return f"{entry}.{pod}"


def pod_url(pod: Json, entry: EngineConfig) -> str | None:
    assert entry.kubernetes is not None
    port, address = entry.kubernetes.port, pod["status"]["podIP"]
    if isinstance(port, str):
        containers = [*pod["spec"]["containers"], *pod["spec"].get("initContainers", ())]
        ports = (one for each in containers for one in each.get("ports", ()))
        port = next((each["containerPort"] for each in ports if each.get("name") == port), 0)
    host = f"[{address}]" if ":" in address else address
    return f"http://{host}:{port}" if port else None
