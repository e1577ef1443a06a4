"""The engines that the gateway knows now, and which of them serve each model."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gateway.config import Config
from gateway.config.routing import RoutingConfig
from gateway.errors import Warn
from gateway.pool.endpoints import Endpoint
from gateway.pool.upstreams import Upstream
from gateway.tasks import spawn
from policies.routing.balancing import Rule
from policies.routing.router import Router

UNLIMITED = 1 << 62  # the context of an engine that doesn't state one
_RELIST_PAUSE = 0.1  # seconds between the looks at /v1/models that clients can cause


@dataclass(slots=True)
class Serving:
    """One model's engines. Rebuilt when any of them changes, so a request only reads it."""

    card: dict[str, Any]
    upstreams: list[Upstream] = field(default_factory=list)  # in service
    contexts: dict[str, int] = field(default_factory=dict)  # tokens, by engine name
    shortest: int = UNLIMITED
    longest: int = 0  # also of engines that are down


class Fleet:
    def __init__(self, router: Router, warn: Warn) -> None:
        self.upstreams: dict[str, Upstream] = {}
        self.serving: dict[str, Serving] = {}
        self.base_models: set[str] = set()
        self.drained: set[str] = set()  # names; kept while the engine is out of the pool
        self.on_change: list[Callable[[], object]] = []
        self.rules: list[Rule] = []
        self.aliases: dict[str, str] = {}
        self._relisting = asyncio.Lock()
        self._relisted_at = 0.0  # when the engines were last asked
        self._router = router
        self._warn = warn
        self._watches: dict[Upstream, asyncio.Task[None]] = {}  # also of those that are leaving

    @property
    def ready(self) -> bool:
        return any(serving.upstreams for serving in self.serving.values())

    @property
    def simulated(self) -> bool:
        """Whether any engine is the emulator, which says so in its list of models."""
        models = (
            model for upstream in self.upstreams.values() for model in upstream.models.values()
        )
        return any(model.card.get("simulated") is True for model in models)

    def update(self, config: Config, endpoints: Iterable[Endpoint]) -> None:
        """Make these the pool. An engine that leaves finishes the requests that it has."""
        entries = {engine.name: engine for engine in config.engines}
        # A launched engine serves as it was started, until the launcher has applied the file.
        wanted = {each.name: each for each in endpoints if each.phase or each.entry in entries}
        for name, each in wanted.items():
            if not each.phase:
                wanted[name] = replace(each, api_key=config.engine_key(entries[each.entry]))
        for name, upstream in list(self.upstreams.items()):
            if name not in wanted or wanted[name].connection != upstream.endpoint.connection:
                self.upstreams.pop(name).retire()
        for name, endpoint in wanted.items():
            upstream = self.upstreams.get(name) or self._admit(endpoint)
            upstream.move_to(endpoint)
            entry = entries.get(endpoint.entry)
            upstream.max_in_flight = (entry and entry.max_in_flight) or config.limits.max_in_flight
            upstream.monitor.interval = config.limits.probe_interval
            upstream.monitor.stall_timeout = config.limits.stall_timeout
        self.upstreams = {name: self.upstreams[name] for name in wanted}
        self._configure_router(config.routing)
        priorities = {key.priority for key in config.auth.api_keys}
        self._router.rooms.configure([each.slo for each in config.slos], priorities)
        self.aliases = config.routing.aliases
        self.refresh()

    def drain(self, name: str, drained: bool = True) -> None:
        (self.drained.add if drained else self.drained.discard)(name)
        self.refresh()

    def in_flight(self, name: str) -> int:
        """Requests on an engine from every replica, even if it has just left the pool."""
        return sum(each.all_in_flight for each in self._watches if each.name == name)

    def refresh(self) -> None:
        serving: dict[str, Serving] = {}
        for upstream in self.upstreams.values():
            upstream.drained = upstream.name in self.drained
            for name, model in upstream.models.items():
                entry = serving.setdefault(name, Serving(model.card))
                context = entry.contexts[upstream.name] = model.context or UNLIMITED
                if upstream.monitor.models and context > entry.longest:
                    entry.card, entry.longest = model.card, context
                if upstream.in_service:
                    entry.upstreams.append(upstream)
                    entry.shortest = min(entry.shortest, context)
        self.serving = serving
        self.base_models = {
            upstream.model for upstream in self.upstreams.values() if upstream.model
        }
        for listener in self.on_change:
            listener()

    async def ask_for_models(self) -> None:
        """Return with lists that were read after this call. Callers share one look."""
        asked = time.monotonic()
        async with self._relisting:
            if self._relisted_at < asked:
                await asyncio.sleep(max(self._relisted_at + _RELIST_PAUSE - time.monotonic(), 0))
                self._relisted_at = time.monotonic()
                up = [each for each in self.upstreams.values() if not each.problem]
                await asyncio.gather(*(each.monitor.relist() for each in up))

    async def first_look(self, timeout: float = 2.0) -> None:
        """Wait briefly for attached engines to answer, so that the first request finds them."""
        looks = [upstream.monitor.looked.wait() for upstream in self.upstreams.values()]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*looks), timeout)

    async def close(self) -> None:
        for watch in (watches := list(self._watches.values())):
            watch.cancel()
        await asyncio.gather(*watches, return_exceptions=True)

    def _admit(self, endpoint: Endpoint) -> Upstream:
        upstream = Upstream(endpoint, self._router, self.refresh, self._warn)
        self.upstreams[endpoint.name] = upstream
        watch = self._watches[upstream] = spawn(upstream.watch)
        watch.add_done_callback(lambda _: self._watches.pop(upstream))
        return upstream

    def _configure_router(self, routing: RoutingConfig) -> None:
        """Rules and weights name the file's engines, and the router knows discovered ones."""

        def spread(entries: Sequence[str]) -> tuple[str, ...]:
            found = [
                name for name, each in self.upstreams.items() if each.endpoint.entry in entries
            ]
            return tuple(dict.fromkeys([*entries, *found]))

        rules = [each.rule for each in routing.rules]
        self.rules = [replace(r, pin=spread(r.pin), bar=spread(r.bar)) for r in rules]
        self._router.configure(
            policy=routing.policy,
            objective=routing.objective,
            exploration=routing.exploration,
            rules=self.rules,
            weights={
                workload: {name: w for entry, w in weights.items() for name in spread([entry])}
                for workload, weights in routing.weights.items()
            },
        )
