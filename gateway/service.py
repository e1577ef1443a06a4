"""The gateway's parts, put together."""

import contextlib
import logging
import random
import time
from collections.abc import AsyncIterator

from gateway.access import Access
from gateway.capture.recorder import Recorder
from gateway.cluster.state.files import StateFile
from gateway.cluster.state.sharing import Sharing
from gateway.cluster.workers.channel import WorkerStatus
from gateway.cluster.workers.lead import Workers
from gateway.config import Config
from gateway.config.classifiers import load_classifier
from gateway.kubernetes.discovery import Cluster
from gateway.monitoring.service import Monitoring
from gateway.pool.discovery import Discovery
from gateway.pool.endpoints import Endpoint
from gateway.pool.fleet import Fleet
from gateway.pool.launcher import Launcher
from gateway.pool.rollouts import STORED_VERSION, from_stored
from gateway.relay.decoding import Decoder
from gateway.relay.dispatch import Dispatcher
from gateway.relay.intake import Intake
from gateway.relay.lifecycle import Relay
from gateway.relay.summaries import Summarizer
from gateway.tasks import background
from gateway.tuning.service import Tuning
from policies.classifier import Classifier
from policies.routing.router import Router

log = logging.getLogger("draftgate")


class Gateway:
    """Builds the parts, starts and stops them in order, and hands them each new policy."""

    def __init__(self, config: Config, leads: bool = True) -> None:
        self.config = config
        self.leads = leads  # of a gateway's processes, one launches engines and tunes
        self.handed_endpoints: list[
            Endpoint
        ] = []  # in the others: the engines that it launched or found
        self.started = time.time()
        self.simulated = False  # its engines are emulated, as in `draftgate demo`
        self.warnings: dict[str, str] = {}  # for operators, by the topic that may clear them
        self.classifier = _classifier(config)
        warn = self.warn

        self.access = access = Access(config)
        self.router = router = Router(random.Random())
        self.fleet = fleet = Fleet(router, warn)
        self.discovery = Discovery(self._refresh_pool)
        self.cluster = cluster = Cluster(self._refresh_pool, warn)
        path = config.state_directory / "launches.json"
        good = StateFile(path, STORED_VERSION, from_stored, warn)
        self.launcher = launcher = Launcher(fleet, self._refresh_pool, warn, good.read, good.write)

        self.sharing = sharing = Sharing(config, leads, fleet, router, access, warn)
        self.workers = Workers(config, sharing, fleet, self._own_endpoints, self.status)
        self.tuner = Tuning(config, fleet, router, launcher, cluster, sharing, self._backlog, warn)
        launcher.as_tuned = self.tuner.as_tuned
        self.monitoring = Monitoring(config, leads, fleet, router, self.tuner, warn)

        self._decoder = Decoder()
        self._intake = Intake(fleet, self._decoder, self.classifier)
        self.dispatcher = Dispatcher(fleet, router, config.limits, sharing.learning.share)
        self.recorder = recorder = Recorder(fleet, self._decoder, warn)
        ended = [self.dispatcher.learn, recorder.finish, self.monitoring.end]
        self.relay = Relay(access, fleet, self._intake, self.dispatcher, recorder.consider, ended)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._decoder.close)
            stack.push_async_callback(self.cluster.close)
            stack.push_async_callback(self.launcher.close)
            stack.push_async_callback(self.fleet.close)  # first, or probes report the engines down
            self._apply(self.config)
            await stack.enter_async_context(self.monitoring.running())
            await stack.enter_async_context(background(self.recorder.run))
            # Sharing starts last, but holds the lease until the tuner has stopped.
            sharing = await stack.enter_async_context(contextlib.AsyncExitStack())
            await self.cluster.first_look()
            if self.leads:
                await stack.enter_async_context(self.tuner.running())
            await self.discovery.look()
            jobs = (self.launcher.run, self.discovery.run, self.cluster.run, self.dispatcher.run)
            await stack.enter_async_context(background(*jobs))
            await self.fleet.first_look()
            await sharing.enter_async_context(self.sharing.running())
            yield

    def status(self) -> WorkerStatus:
        warnings, captures = list(self.warnings.values()), dict(self.recorder.counts)
        return WorkerStatus(self.dispatcher.queued, warnings, captures)

    def hand_endpoints(self, endpoints: list[Endpoint]) -> None:
        self.handed_endpoints = endpoints
        self._refresh_pool()

    def reconfigure(self, config: Config) -> None:
        """Take on a new policy. If this raises UsageError, nothing has changed."""
        if config.classifier != self.config.classifier or config.classifier.model:
            self.classifier = _classifier(config)
            self._intake.summarizer = Summarizer(self.classifier)
        self._apply(config)

    def warn(self, topic: str, message: str | None) -> None:
        """Show a warning, in the log and to operators, until it is cleared with None."""
        if message is None:
            self.warnings.pop(topic, None)
        elif self.warnings.get(topic) != message:
            self.warnings[topic] = message
            log.warning("%s", message)

    def _backlog(self) -> int:
        """Requests that the tuner plans for. With an SLO by priority, others are meant to wait."""
        return 0 if any(slo.priorities for slo in self.config.slos) else self.workers.queued

    def _apply(self, config: Config) -> None:
        self.config = self.workers.config = config
        self.monitoring.configure(config)
        self.access.configure(config)
        self.recorder.configure(config)
        self.dispatcher.limits = config.limits
        self.tuner.configure(config)
        self.discovery.want(config.engines)
        if self.leads:
            self.launcher.want(config)
            self.cluster.want(config.engines)
        self._refresh_pool()
        exposed = (
            f"NO API KEYS: anyone who can reach {config.server.host} can use these engines. "
            "Set `auth.api_keys` in the policy file, or listen on 127.0.0.1."
        )
        self.warn("access", exposed if self.access.exposed else None)

    def _own_endpoints(self) -> list[Endpoint]:
        return [*self.launcher.endpoints(), *self.cluster.endpoints()]

    def _refresh_pool(self) -> None:
        order = {engine.name: index for index, engine in enumerate(self.config.engines)}
        endpoints = [
            *self._own_endpoints(),
            *self.handed_endpoints,
            *self.discovery.endpoints(),
        ]
        self.fleet.update(
            self.config, sorted(endpoints, key=lambda endpoint: order.get(endpoint.entry, 0))
        )


def _classifier(config: Config) -> Classifier:
    section = config.classifier
    return load_classifier(section.model, section.rules, enabled=section.enabled)
