"""Stands in for the scheduler and the kubelet: runs an emulated engine for each vLLM pod.

As they do, it hands out GPUs, honours readiness gates, and lets a pod's streams end before it
stops the engine, which cuts any that remain. Each pod has a loopback address of its own.
"""

import asyncio
import contextlib
import json
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count

import httpx

from engines.emulator.__main__ import parse, to_options
from engines.emulator.server import emulate

ENGINE_KEY = "engine-key"
_STRATEGIC = {"content-type": "application/strategic-merge-patch+json"}
_POLL = 0.03  # seconds


class Kubelet:
    def __init__(self, http, namespace, gpus):
        self.gpus = gpus  # that are free
        self.pods = {}  # by name, as last watched
        self.emulators = {}  # by name
        self.loads = lambda pod: True  # while false, a pod's engine does not come up
        self.ends = lambda pod: True  # while false, a deleted pod stays
        self.unready = set()  # names whose readiness probe fails
        self.crashes = {}  # by name: the restart count to report
        self._http, self._path = http, f"/api/v1/namespaces/{namespace}/pods"
        self._lives, self._numbers = {}, count(2)

    @contextlib.asynccontextmanager
    async def running(self):
        watch = asyncio.create_task(self._watch())
        try:
            yield self
        finally:
            for task in (tasks := [watch, *self._lives.values()]):
                task.cancel()
            ends = await asyncio.gather(*tasks, return_exceptions=True)
        assert not [each for each in ends if isinstance(each, Exception)]

    async def _watch(self):
        while True:
            with contextlib.suppress(httpx.HTTPError):
                listed = (await self._http.get(self._path)).raise_for_status().json()
                self.pods = {}
                for pod in listed["items"]:
                    self._see(pod)
                query = {"watch": "1", "timeoutSeconds": 25}
                query["resourceVersion"] = listed["metadata"]["resourceVersion"]
                async with self._http.stream("GET", self._path, params=query) as reply:
                    async for line in reply.raise_for_status().aiter_lines():
                        event = json.loads(line)
                        if event["type"] == "DELETED":
                            self.pods.pop(event["object"]["metadata"]["name"], None)
                        elif event["type"] != "ERROR":
                            self._see(event["object"])
            await asyncio.sleep(0.2)

    def _see(self, pod):
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        if pod["spec"]["containers"][0]["name"] == "vllm":
            self.pods[name] = pod
            if uid not in self._lives:
                self._lives[uid] = asyncio.create_task(self._live(pod))

    async def _live(self, pod):
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]

        def wanted():
            now = self.pods.get(name, {"metadata": {}})["metadata"]
            return now.get("uid") == uid and "deletionTimestamp" not in now

        if not self.gpus:
            why = {"reason": "Unschedulable", "message": "Insufficient amd.com/gpu"}
            await self._report(name, conditions=[_condition("PodScheduled", False) | why])
        await _until(lambda: self.gpus or not wanted())
        if not wanted():
            return
        self.gpus -= 1
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "node"}}
        await self._send("POST", f"{name}/binding", json=binding)
        address = f"127.0.1.{next(self._numbers)}"
        await self._report(name, phase="Running", podIP=address, podIPs=[{"ip": address}])
        await _until(lambda: self.loads(pod) or not wanted())
        if wanted():
            await self._serve(pod, address, wanted)
        await _until(lambda: self.ends(pod))
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
        await self._send("DELETE", name, json=options)
        self.gpus += 1

    async def _serve(self, pod, address, wanted):
        name, container = pod["metadata"]["name"], pod["spec"]["containers"][0]
        flags = parse([*container["command"][1:], *container["args"]])
        options, reported = replace(to_options(flags), api_key=ENGINE_KEY), None
        async with emulate(options, address, flags.port) as self.emulators[name]:
            while wanted():
                if (state := self._state(self.pods[name])) != reported:
                    await self._report(name, **(reported := state))
                await asyncio.sleep(_POLL)
            await asyncio.sleep(0.3)  # the preStop hook, cut short once it has done its work
            engine = self.emulators[name].simulated
            await _until(lambda: not engine.running and not engine.waiting)
            await asyncio.sleep(0.1)  # for the last step to be sent
        del self.emulators[name]

    def _state(self, pod):
        name = pod["metadata"]["name"]
        true = {each["type"] for each in pod["status"]["conditions"] if each["status"] == "True"}
        gates = {gate["conditionType"] for gate in pod["spec"].get("readinessGates", ())}
        up = name not in self.unready
        container = {"name": "vllm", "ready": up, "restartCount": self.crashes.get(name, 0)}
        return {
            "conditions": [
                _condition("ContainersReady", up),
                _condition("Ready", up and gates <= true),
            ],
            "containerStatuses": [
                container | {"image": "vllm", "imageID": "", "state": {"running": {}}}
            ],
        }

    async def _report(self, name, **status):
        now = {"lastTransitionTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"}  # minReadySeconds
        if "conditions" in status:
            status["conditions"] = [each | now for each in status["conditions"]]
        await self._send("PATCH", f"{name}/status", json={"status": status}, headers=_STRATEGIC)

    async def _send(self, method, path, **options):
        while True:
            with contextlib.suppress(httpx.TransportError):
                reply = await self._http.request(method, f"{self._path}/{path}", **options)
                if reply.status_code < 500 and reply.status_code != 429:
                    assert reply.status_code in (200, 201, 404, 409), reply.text
                    return
            await asyncio.sleep(0.2)


def _condition(kind, status):
    return {"type": kind, "status": str(status)}


async def _until(condition):
    while not condition():
        await asyncio.sleep(_POLL)
