"""One engine as the gateway works with it: its connections, health and requests."""

import contextlib
import json
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

from engines.launch.supervisor import Phase
from engines.wire.client import Client
from engines.wire.health import ModelCard, Monitor
from engines.wire.lengths import LengthStatus, pin_length
from engines.wire.verdicts import Verdict
from gateway.errors import Warn
from gateway.pool.endpoints import Endpoint
from policies.admission.breakers import Breaker
from policies.estimation.engines import Engine
from policies.lengths.control import FIXED
from policies.requests import Scrape
from policies.routing.rooms import Room
from policies.routing.router import Router

log = logging.getLogger("draftgate")


class Upstream:
    def __init__(
        self,
        endpoint: Endpoint,
        router: Router,
        on_change: Callable[[], None],
        warn: Warn,
    ) -> None:
        self.name = endpoint.name
        self.endpoint = endpoint
        self.client = Client(endpoint.url, endpoint.api_key, endpoint.address, endpoint.tls)
        self.monitor = Monitor(self.client, self._changed, self._restarted, self._read)
        if endpoint.ready:  # a rollout ends the old pod at this moment, before any probe of ours
            self.monitor.problem = None
        self.breaker = Breaker()
        self.cut_at = -math.inf  # when it last ended a stream with an error
        self.drained = False  # by an operator
        self.retired = False  # no longer in the pool, but finishing its requests
        self.max_in_flight: int | None = None
        self.elsewhere = 0  # requests from other processes
        self.run = 0  # restarts seen by any replica; stands for a start time that /metrics lacks
        self._router = router
        self._on_change = on_change
        self._warn = warn
        self._warned = False
        self._logged: str | None = ""
        self.engine = Engine(self.name, "", None)
        self._identify()

    @property
    def in_flight(self) -> int:
        """This process's requests."""
        return len(self.monitor.prompts)

    @property
    def all_in_flight(self) -> int:
        return self.in_flight + self.elsewhere

    @property
    def room(self) -> Room | None:
        """None unless an SLO applies to it."""
        return self._router.rooms.get(self.engine)

    @property
    def problem(self) -> str | None:
        if self.endpoint.phase is Phase.FAILED:
            return "it stopped, and will be started again"
        if self.endpoint.phase in (Phase.LOADING, Phase.STOPPED):
            return f"it is {self.endpoint.phase}"
        return self.monitor.problem

    @property
    def wedged(self) -> bool:
        """Whether it is out of service, holds no request, and a restart may cure it."""
        return self.monitor.wedged and not self.all_in_flight

    @property
    def in_service(self) -> bool:
        return self.problem is None and not self.drained and not self.endpoint.held

    @property
    def models(self) -> dict[str, ModelCard]:
        return self.monitor.models or {
            name: ModelCard({"id": name, "object": "model", "created": 0, "owned_by": "vllm"})
            for name in self.endpoint.models
        }

    @property
    def model(self) -> str | None:
        """The first name that it serves, which is not an adapter's."""
        return next((name for name, model in self.models.items() if not model.is_adapter), None)

    @property
    def plain(self) -> bool:
        """Whether the policy file or its counters say that it is, and neither denies it."""
        setting, counters = self.endpoint.setting, self.monitor.counters
        speculates = (setting and setting.speculates) or (counters and counters.acceptance)
        return bool(setting or counters) and not speculates

    @property
    def length(self) -> LengthStatus:
        """As the plugin reports it, or else as the counters or the policy file give it."""
        setting, counters, reported = (
            self.endpoint.setting,
            self.monitor.counters,
            self.monitor.length,
        )
        if reported and reported.mode != FIXED:
            return reported
        counted = len(counters.acceptance.per_position) if counters and counters.acceptance else 0
        known = 0 if self.plain else counted or (setting and setting.length) or None
        return LengthStatus(FIXED, known, known, reported.reason if reported else None)

    @property
    def takes_hints(self) -> bool:
        if reported := self.monitor.length:
            return reported.mode != FIXED
        return bool(self.endpoint.setting and self.endpoint.setting.live)

    @property
    def label(self) -> str | None:
        """Of its setting, which is live if the plugin says so, whatever the policy file says."""
        if setting := self.endpoint.setting:
            return (replace(setting, live=True) if self.takes_hints else setting).label
        return "plain" if self.plain else None

    @property
    def warnings(self) -> list[str]:
        setting, counters, length = self.endpoint.setting, self.monitor.counters, self.length
        if length.reason:
            return [f"the live length plugin leaves the length fixed: {length.reason}"]
        if setting is None or counters is None:
            return []
        drafts = bool(counters.acceptance)
        if drafts != setting.speculates or (drafts and setting.length not in (0, length.longest)):
            shown = f"drafts of {length.longest} tokens" if drafts else "no speculation"
        elif setting.live and length.mode == FIXED:
            shown = "no live length plugin"
        else:
            return []
        return [f"the policy file says {setting.label}, but the engine's /metrics shows {shown}"]

    async def pin(self, length: int | None, seconds: float = 0) -> None:
        """The engine keeps the pin, so other workers and replicas see it at their next probe."""
        self.monitor.length = await pin_length(self.client, length, seconds)
        self.monitor.look_now()

    async def watch(self) -> None:
        """Probe it until it has retired and finished its requests."""
        with contextlib.closing(self.client):
            await self.monitor.run(until=lambda: self.retired and not self.in_flight)

    def note(self, verdict: Verdict, reason: str = "") -> None:
        """Count a reply for the engine or against it."""
        breaker = self.breaker
        if verdict is Verdict.SERVED:
            breaker.succeeded()
        elif verdict is Verdict.REFUSED:
            breaker.refusals += 1
        else:
            breaker.failed(time.monotonic(), verdict is Verdict.BUSY)
            if not breaker.busy:
                self.monitor.look_now()
        if not breaker.open:
            self._withdraw_warning()
        elif reason and not self._warned and not self.retired:
            # To be full of the gateway's other requests is no fault.
            self._warned = not breaker.busy or self.all_in_flight <= 1
            message = f"Engine {self.name} is not serving requests: {reason}."
            self._warn(f"engine {self.name}", message if self._warned else None)

    def pardon(self) -> None:
        self.breaker.pardon()
        if not self.breaker.open:
            self._withdraw_warning()

    def retire(self) -> None:
        self.retired, self.elsewhere = True, 0
        self._router.remove(self.name)
        self.monitor.look_now()
        self._withdraw_warning()

    def _withdraw_warning(self) -> None:
        if self._warned:
            self._warned = False
            self._warn(f"engine {self.name}", None)

    def move_to(self, endpoint: Endpoint) -> None:
        before, self.endpoint = self.endpoint, endpoint
        if endpoint.pid != before.pid and before.pid:
            self.monitor.expect_restart()
        if endpoint.phase is not before.phase:
            self.monitor.look_now()
        self._identify()

    def reach_run(self, run: int) -> None:
        if run > self.run:
            self.run = run
            self._identify()

    def _identify(self) -> None:
        """Tie the router's estimates to the setting or, where that is unknown, to this run."""
        endpoint, counters = self.endpoint, self.monitor.counters
        if endpoint.setting is None:
            parts = [
                self.name,
                endpoint.url,
                counters.started if counters and counters.started else f"run {self.run}",
            ]
        else:
            config = json.dumps(endpoint.setting.to_config(), sort_keys=True)
            config += " live" * endpoint.setting.live
            parts = [self.model or "", f"{len(endpoint.gpus) or 1} GPU", config]
        identity = " | ".join(parts)
        known = self.engine.identity, self.engine.load.batch_limit
        if known != (identity, endpoint.batch_limit) and not self.retired:
            self.engine = Engine(self.name, identity, endpoint.setting, endpoint.batch_limit)
            self._router.add(self.engine)

    def _changed(self) -> None:
        self._identify()
        problem = self.monitor.problem
        if problem is None and self._logged is not None:
            log.info("engine %s is up at %s, serving %s", self.name, self.endpoint.url, self.model)
        elif problem and self.endpoint.phase in (None, Phase.RUNNING) and not self.endpoint.held:
            log.warning("engine %s is out of service: %s", self.name, problem)
        self._logged = problem
        self._on_change()

    def _restarted(self) -> None:
        if self.retired:
            return
        self.run += 1
        self.breaker = Breaker()
        self._withdraw_warning()
        self._identify()
        self._router.restarted(self.engine, time.monotonic())
        self._on_change()

    def _read(self, scrape: Scrape) -> None:
        if not self.retired:
            self._router.read(self.engine, scrape, time.monotonic())
