"""The policy file as a whole, and the checks that span its sections."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from engines.launch.command import Launch, LengthGoal
from gateway.config.engines import EngineConfig, LaunchConfig
from gateway.config.fields import Many, Mistake, Seconds, Section, require_unique
from gateway.config.routing import ClassifierConfig, RoutingConfig
from gateway.config.sections import (
    MAX_SLOS,
    AuthConfig,
    CaptureConfig,
    HoldoutConfig,
    LoggingConfig,
    MetricsConfig,
    SloConfig,
    StateConfig,
    TracingConfig,
)
from gateway.config.tuning import TuningConfig
from policies.admission.slos import PercentileSLO, strictest

VERSION = 1
MAX_ENGINES = 1024


def _origin(text: str) -> str:
    """As a browser spells it."""
    origin = text.strip().lower().removesuffix("/")
    if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+", origin):
        raise ValueError("write it like https://chat.example.com, with no path, or as '*'")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


class ServerConfig(Section):
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    workers: Annotated[int, Field(ge=1, le=64)] = 1
    drain_timeout: Seconds = 25  # within the 30 s that Kubernetes allows by default
    allowed_hosts: Many[str] = ()
    allowed_origins: Many[Annotated[str, AfterValidator(_origin)]] = ()


class LimitsConfig(Section):
    max_body_size: Annotated[ByteSize, Field(gt=0)] = ByteSize(64 << 20)
    body_memory: Annotated[ByteSize, Field(gt=0)] = ByteSize(512 << 20)
    max_in_flight: PositiveInt | None = None
    queue_size: NonNegativeInt = 1024
    queue_timeout: Seconds = 30
    retries: NonNegativeInt = 2
    probe_interval: Seconds = 1
    stall_timeout: Seconds = 30


class Config(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="DRAFTGATE_", env_nested_delimiter="__", extra="forbid", frozen=True
    )

    version: int
    launch: LaunchConfig = LaunchConfig()
    engines: Annotated[tuple[EngineConfig, ...], Field(max_length=MAX_ENGINES)]
    server: ServerConfig = ServerConfig()
    routing: RoutingConfig = RoutingConfig()
    classifier: ClassifierConfig = ClassifierConfig()
    limits: LimitsConfig = LimitsConfig()
    slos: Annotated[tuple[SloConfig, ...], Field(max_length=MAX_SLOS)] = ()
    tuning: TuningConfig = TuningConfig()
    holdout: HoldoutConfig = HoldoutConfig()
    state: StateConfig = StateConfig()
    auth: AuthConfig = AuthConfig()
    capture: CaptureConfig = CaptureConfig()
    logging: LoggingConfig = LoggingConfig()
    metrics: MetricsConfig = MetricsConfig()
    tracing: TracingConfig = TracingConfig()

    _pool_name: str = "default"

    @classmethod
    def settings_customise_sources(cls, settings_cls: Any, *args: Any, **sources: Any) -> Any:
        # `load_config` layers file, environment and flags, so that it can say which was wrong.
        return (sources["init_settings"],)

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version != VERSION:
            raise ValueError(f"this draftgate reads version {VERSION}; write `version: {VERSION}`")
        return version

    @field_validator("engines")
    @classmethod
    def _complete(cls, engines: Iterable[EngineConfig], info: ValidationInfo) -> Any:
        completed = []
        for index, engine in enumerate(engines):
            try:
                completed.append(engine.completed(info.data.get("launch", LaunchConfig())))
            except Mistake as mistake:
                raise Mistake(str(mistake), index, *mistake.key) from None
        return tuple(completed)

    @model_validator(mode="after")
    def _engines_differ(self) -> Self:
        if not self.engines:
            example = "{name: a, url: 'http://127.0.0.1:8001'}"
            raise Mistake(f"list at least one engine, like {example}", "engines")
        require_unique([engine.name for engine in self.engines], "engines")
        seen: dict[str | int, str] = {self.server.port: "the gateway"}
        for index, engine in enumerate(self.engines):
            key, address = ("url", engine.url) if engine.url else ("port", engine.port)
            if address in seen:
                message = f"{seen[address]} has this {key} already; give each its own"
                raise Mistake(message, "engines", index, key)
            if engine.config_file and self.launch.config_file:
                message = "`launch.args` has a --config file already, and vLLM reads only one"
                raise Mistake(message, "engines", index, "args")
            if engine.launched and (used := set(engine.gpus) & set(self.tuning.spare_gpus)):
                message = f"GPU {min(used)} is not spare, since engine {engine.name!r} has it"
                raise Mistake(message, "tuning", "spare_gpus")
            if address:
                seen[address] = f"engine {engine.name!r}"
        return self

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        engines = [engine.name for engine in self.engines]
        keys = [key.name for key in self.auth.api_keys]
        workloads = self.classifier.names
        if self.server.allowed_origins and not keys:
            message = "pages are let in only with a key; add one under `auth.api_keys`"
            raise Mistake(message, "server", "allowed_origins")
        for index, rule in enumerate(self.routing.rules):
            at = ("routing", "rules", index)
            _require_known(rule.pin, engines, "engine", *at, "pin")
            _require_known(rule.bar, engines, "engine", *at, "bar")
            _require_known(rule.keys, keys, "key", *at, "keys")
            _require_known(rule.workloads, workloads, "workload", *at, "workloads")
        for workload, weights in self.routing.weights.items():
            _require_known([workload], workloads, "workload", "routing", "weights", workload)
            _require_known(weights, engines, "engine", "routing", "weights", workload)
        _require_known(self.capture.workloads, workloads, "workload", "capture", "workloads")
        for index, defined in enumerate(self.classifier.workloads):
            _require_known(defined.keys, keys, "key", "classifier", "workloads", index, "keys")
        return self

    @model_validator(mode="after")
    def _slos_apply(self) -> Self:
        require_unique([slo.name for slo in self.slos], "slos")
        for index, slo in enumerate(self.slos):
            if earlier := next((each for each in self.slos[:index] if each.hides(slo)), None):
                message = f"{earlier.name!r} covers all of its requests first; list this one before"
                raise Mistake(message, "slos", index)
        return self

    @property
    def state_directory(self) -> Path:
        """Where this gateway keeps what outlives it. By default, each pool has its own."""
        if self.state.directory:
            return self.state.directory
        home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        return home / "draftgate" / self._pool_name

    def name_pool(self, path: Path | None) -> None:
        """Name the pool after its file, which outlasts edits, or else after its engines."""
        origin = path.absolute() if path else sorted(str(engine.url) for engine in self.engines)
        digest = hashlib.sha256(os.fsencode(str(origin))).hexdigest()[:8]
        self._pool_name = f"{path.stem if path else 'engines'}-{digest}"

    def engine_key(self, engine: EngineConfig) -> str | None:
        key = engine.api_key or self.auth.engine_key
        return key.get_secret_value() if key else None

    def launch_of(self, engine: EngineConfig) -> Launch:
        logs = self.launch.log_directory or self.state_directory / "logs"
        launch = engine.to_launch(self.launch, logs, self.engine_key(engine))
        return replace(launch, goal=self.length_goal(launch.served_models))

    def length_goal(self, models: Collection[str] = ()) -> LengthGoal:
        slo = self.slo_on(models)
        limit = min(slo.tpot if slo else inf, self.tuning.max_time_per_token or inf)
        return LengthGoal(self.routing.objective, limit if limit < inf else None)

    def slo_on(self, models: Collection[str]) -> PercentileSLO | None:
        """What an engine of these models must keep to."""
        return strictest([each.slo for each in self.slos], models)

    @property
    def launches(self) -> list[Launch]:
        return [self.launch_of(engine) for engine in self.engines if engine.launched]


def _require_known(
    names: Iterable[str], known: Collection[str], kind: str, *key: str | int
) -> None:
    for name in names:
        if name not in known:
            fix = f"use one of: {', '.join(known)}" if known else "define it first"
            named = "with this name" if kind == "key" else f"named {name!r}"  # it may be the secret
            raise Mistake(f"there is no {kind} {named}; {fix}", *key)
