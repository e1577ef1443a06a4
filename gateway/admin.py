"""The routes under /admin."""

import dataclasses
import os
import time
from importlib.metadata import version
from math import inf
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Request, Response

from engines.launch.supervisor import Phase
from engines.wire.client import EngineError
from engines.wire.lengths import PinRefused
from gateway.errors import ApiError
from gateway.monitoring.history import WINDOWS
from gateway.monitoring.recent import ENDED, RUNNING, Search
from gateway.monitoring.savings.reports import MAX_PRICE
from gateway.monitoring.savings.stores import DAYS
from gateway.pool.upstreams import Upstream
from gateway.relay.calls import Result
from gateway.service import Gateway
from gateway.tuning.adviser import heeding
from gateway.tuning.controls.orders import Verb
from gateway.tuning.targets import target_name
from policies.requests import MAX_DRAFT_LENGTH, UNCLASSIFIED
from policies.settings import Setting

VERSION = version("draftgate")
_RESULTS = (*Result, RUNNING, ENDED)


def admin_routes(gateway: Gateway) -> APIRouter:
    """Handlers are `async`, so that they read the router from the one thread that changes it."""
    routes = APIRouter(prefix="/admin")

    @routes.get("/state")
    async def state() -> Any:
        return await describe(gateway)

    @routes.get("/overview")
    async def overview() -> Response:
        return _json(gateway.monitoring.overview.add_to(await describe(gateway)))

    @routes.get("/history")
    async def history(window: int = min(WINDOWS)) -> Response:
        if window not in WINDOWS:
            message = f"The windows are {', '.join(map(str, WINDOWS))} seconds."
            raise ApiError(400, "invalid_parameter", message, param="window")
        return _json(gateway.monitoring.history.report(window))

    @routes.get("/report")
    async def report(
        days: Annotated[int, Query(ge=1, le=DAYS)] = 7,
        gpu_hour_price: Annotated[float | None, Query(ge=0, le=MAX_PRICE)] = None,
    ) -> Response:
        await gateway.workers.catch_up()
        try:
            return _json(await gateway.monitoring.report(days, gpu_hour_price))
        except (OSError, ValueError) as error:
            message = f"The history can't be read: {error}."
            raise ApiError(503, "no_history", message, retry_after=5) from None

    @routes.get("/requests")
    async def recent(
        limit: Annotated[int, Query(ge=1, le=1000)] = 50,
        request_id: Annotated[str, Query(alias="id")] = "",
        key: str = "",
        model: str = "",
        result: str = "",
    ) -> Response:
        if result not in ("", *_RESULTS):
            message = f"The results are {', '.join(_RESULTS)}."
            raise ApiError(400, "invalid_parameter", message, param="result")
        search = Search(limit, request_id or None, key or None, model or None, result or None)
        return _json({"requests": await _find(gateway, search)})

    @routes.get("/requests/{request_id:path}")
    async def explain(request_id: str) -> Response:
        if found := await _find(gateway, Search(id=request_id)):
            return _json(found[0])
        raise ApiError(404, "request_not_found", "No recent request has this id.")

    @routes.get("/advice")
    async def advice(engines: Annotated[int | None, Query(ge=1, le=1024)] = None) -> Any:
        found = await gateway.tuner.fresh_advice(engines)
        return heeding(found, (await describe(gateway))["engines"])

    @routes.get("/tuning")
    @routes.get("/tuning/status")
    async def tuning() -> Response:
        return _json(gateway.tuner.report())

    @routes.post("/tuning/{verb}")
    async def order(verb: Verb, request: Request) -> Response:
        try:
            asked = msgspec.json.decode((await request.body()).strip() or b"{}", type=_Order)
        except (ValueError, RecursionError) as error:
            message = f'Send no body, or one like {{"engine": "a", "all": false}}: {error}.'
            raise ApiError(400, "invalid_parameter", message[:300]) from None
        if request.query_params:  # passing over `?engine=a` would roll back another engine
            raise ApiError(400, "invalid_parameter", "Give `engine` and `all` in a JSON body.")
        return _json(await gateway.tuner.order(verb, asked.engine, asked.all))

    @routes.post("/engines/{name}/drain")
    async def drain(name: str) -> Any:
        return _set_drained(gateway, name, True)

    @routes.post("/engines/{name}/resume")
    async def resume(name: str) -> Any:
        return _set_drained(gateway, name, False)

    @routes.post("/engines/{name}/length")
    async def length(name: str, request: Request) -> Any:
        upstream = _upstream(gateway, name)
        await _pin(upstream, await request.body())
        return _describe_engine(gateway, upstream, gateway.tuner.declared())

    return routes


def _json(value: object) -> Response:
    """FastAPI's own encoder would hold the event loop many times longer."""
    headers = {"cache-control": "no-store"}
    return Response(msgspec.json.encode(value), media_type="application/json", headers=headers)


async def _find(gateway: Gateway, search: Search) -> list[dict[str, Any]]:
    timed = gateway.monitoring.recent.find(search)
    for answer in await gateway.workers.ask("requests", search):
        timed += answer
    timed.sort(key=lambda entry: entry[0], reverse=True)
    return [account for _, account in timed[: search.limit]]


def _workloads(gateway: Gateway) -> list[str]:
    known = list(gateway.classifier.workloads)
    bypassed = any(UNCLASSIFIED in each.workloads for each in gateway.router.traffic.values())
    return known + [UNCLASSIFIED] * (bypassed and UNCLASSIFIED not in known)


async def describe(gateway: Gateway) -> dict[str, Any]:
    await gateway.workers.catch_up()
    config, declared = gateway.config, gateway.tuner.declared()
    return {
        "version": VERSION,
        "simulated": gateway.simulated or gateway.fleet.simulated,
        "uptime": time.time() - gateway.started,
        "policy": config.routing.policy,
        "objective": config.routing.objective,
        "workloads": _workloads(gateway),
        "queued": gateway.workers.queued,
        "slos": gateway.monitoring.goodput(),
        "warnings": gateway.workers.warnings,
        "sharing": gateway.sharing.describe(),
        "workers": [os.getpid(), *gateway.workers.pids],
        "capture": gateway.recorder.describe(gateway.workers.captures),
        "engines": [
            _describe_engine(gateway, each, declared) for each in gateway.fleet.upstreams.values()
        ],
    }


def _describe_engine(
    gateway: Gateway, upstream: Upstream, declared: dict[str, Setting]
) -> dict[str, Any]:
    endpoint, monitor = upstream.endpoint, upstream.monitor
    written = declared.get(target_name(upstream) or "", endpoint.setting)
    gauges = monitor.counters if monitor.scraped_at else None
    useful = upstream.room.useful(upstream.engine) if upstream.room else inf
    learned = gateway.router.describe(upstream.engine, _workloads(gateway))
    slow = [] if learned["warnings"] else gateway.monitoring.savings.warnings(upstream.name)
    return {
        "name": upstream.name,
        "url": endpoint.url,
        "healthy": upstream.problem is None,
        "status": _status(upstream),
        "problem": upstream.problem,
        "in_flight": upstream.all_in_flight,
        "useful_concurrency": round(useful) if useful < inf else None,
        "model": upstream.model,
        "models": {name: model.context for name, model in upstream.models.items()},
        "setting": upstream.label,
        "length": dataclasses.asdict(upstream.length),
        "speculative": endpoint.setting.to_config() if endpoint.setting else None,
        "declared": written.label if written else None,
        "deployment": endpoint.deployment,
        "canary": endpoint.canary,
        "launched": endpoint.phase is not None,
        "pid": endpoint.pid,
        "gpus": endpoint.gpus,
        "running": gauges.running if gauges else None,
        "waiting": gauges.waiting if gauges else None,
        "kv_cache_usage": gauges.kv_usage if gauges else None,
        **learned,
        "warnings": [*upstream.warnings, *learned["warnings"], *slow],
    }


def _status(upstream: Upstream) -> str:
    if upstream.endpoint.held:
        return "restarting"
    if upstream.problem:
        return "loading" if upstream.endpoint.phase is Phase.LOADING else "down"
    if upstream.drained:
        return "drained"
    if upstream.breaker.busy:
        return "busy"
    return "failing" if upstream.breaker.open else "up"


def _upstream(gateway: Gateway, name: str) -> Upstream:
    upstreams = gateway.fleet.upstreams
    if name not in upstreams:
        message = f"There is no engine `{name[:100]}`. The engines are: {', '.join(upstreams)}."
        raise ApiError(404, "engine_not_found", message)
    return upstreams[name]


def _set_drained(gateway: Gateway, name: str, drained: bool) -> dict[str, Any]:
    upstream = _upstream(gateway, name)
    gateway.fleet.drain(name, drained)
    return _describe_engine(gateway, upstream, gateway.tuner.declared())


class _Order(msgspec.Struct, forbid_unknown_fields=True):
    engine: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    all: bool = False


class _Pin(msgspec.Struct, forbid_unknown_fields=True):
    length: Annotated[int, msgspec.Meta(ge=0, le=MAX_DRAFT_LENGTH)] | None


async def _pin(upstream: Upstream, body: bytes) -> None:
    try:
        length = msgspec.json.decode(body, type=_Pin).length
    except (ValueError, RecursionError) as error:
        message = f'Send {{"length": 3}} to pin, or {{"length": null}} to release: {error}.'
        raise ApiError(400, "invalid_length", message[:300], param="length") from None
    unchanged = f"The length of engine {upstream.name} was not changed."
    try:
        await upstream.pin(length)
    except PinRefused as refusal:
        status, code = (409, "length_fixed") if refusal.fixed else (400, "invalid_length")
        raise ApiError(status, code, f"{unchanged} {refusal}", param="length") from None
    except EngineError as error:
        message = f"Engine {upstream.name} did not confirm the length: {error}."
        raise ApiError(502, "engine_failed", message, retry_after=1) from None
