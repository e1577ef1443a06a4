"""Where an engine is, and what the operator said about it: a value that workers can be sent."""

from dataclasses import dataclass, field

from engines.launch.command import Launch
from engines.launch.supervisor import Phase
from engines.wire.client import Tls
from gateway.config import EngineConfig
from policies.settings import Setting


@dataclass(frozen=True, slots=True)
class Endpoint:
    name: str
    entry: str  # the policy file's engine; discovery makes several endpoints of one
    url: str
    address: str | None = None  # found by discovery
    setting: Setting | None = None
    models: tuple[str, ...] = ()  # expected, until the engine lists its own
    gpus: tuple[int, ...] = ()
    batch_limit: int | None = None
    tls: Tls | None = None
    api_key: str | None = field(default=None, repr=False)
    deployment: str | None = None  # a pod's, as NAMESPACE/NAME
    ready: bool = False  # Kubernetes says so
    canary: bool = False  # the tuner runs it, for a trial
    # Launched engines only:
    phase: Phase | None = None
    pid: int | None = None
    held: bool = False  # out of service for a restart

    @property
    def connection(self) -> object:
        """If this changes, the engine needs another client."""
        return self.url, self.tls, self.api_key


def attached_endpoint(engine: EngineConfig, address: str | None = None) -> Endpoint:
    assert engine.url is not None
    suffix = "." + address.replace(".", "-").replace(":", "-") if address else ""
    return Endpoint(
        name=engine.name + suffix,
        entry=engine.name,
        url=engine.url,
        address=address,
        setting=engine.setting,
        models=(engine.model,) if engine.model else (),
        gpus=engine.gpus,
        batch_limit=engine.max_num_seqs,
        tls=engine.tls.files if engine.tls else None,
    )


def launched_endpoint(
    launch: Launch, url: str, phase: Phase, pid: int | None, held: bool
) -> Endpoint:
    return Endpoint(
        name=launch.name,
        entry=launch.name,
        url=url,
        setting=launch.setting,
        models=tuple(launch.served_models),
        gpus=launch.gpus,
        batch_limit=launch.batch_limit,
        phase=phase,
        pid=pid,
        held=held,
        api_key=launch.api_key,
    )
