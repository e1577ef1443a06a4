"""The policy file's smaller sections: from `auth` to `state`."""

from importlib.util import find_spec
from math import inf
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    ByteSize,
    Field,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

from gateway.config.engines import engine_url
from gateway.config.fields import (
    Location,
    Many,
    Mistake,
    Name,
    Seconds,
    Secret,
    Section,
    Spelled,
    Workload,
    require_unique,
)
from policies.admission.slos import PercentileSLO

_OTLP_PATH = "/v1/traces"
MAX_SLOS = 64

Priority = Annotated[int, Field(ge=-(2**31), lt=2**31)]


class SloConfig(Section):
    name: Name
    ttft: Seconds | None = None
    tpot: Seconds | None = None
    percentile: Annotated[float, Field(lt=100)] = 95
    models: Many[str] = ()
    priorities: Many[Priority] = ()

    @model_validator(mode="after")
    def _promises_something(self) -> Self:
        if not self.ttft and not self.tpot:
            raise ValueError("an SLO needs `ttft` or `tpot`, in seconds, like `ttft: 2`")
        if self.percentile < 50:
            raise Mistake("give it in percent, from 50, like `percentile: 95`", "percentile")
        return self

    @property
    def slo(self) -> PercentileSLO:
        limits = self.ttft or inf, self.tpot or inf
        return PercentileSLO(self.name, *limits, self.percentile, self.models, self.priorities)

    def hides(self, later: "SloConfig") -> bool:
        """Whether it covers every request that a later one does."""
        pairs = (self.models, later.models), (self.priorities, later.priorities)
        return all(not own or (other and {*other} <= {*own}) for own, other in pairs)


class KeyConfig(Section):
    name: Name
    key: Secret
    models: Many[str] = ()
    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    max_concurrency: PositiveInt | None = None
    capture: bool = True
    priority: Priority = 0


class AuthConfig(Section):
    api_keys: Many[KeyConfig] = ()
    admin_key: Secret | None = None
    engine_key: Secret | None = None

    @model_validator(mode="after")
    def _keys_differ(self) -> Self:
        require_unique([key.name for key in self.api_keys], "api_keys")
        taken = [self.admin_key]
        for index, key in enumerate(self.api_keys):
            if key.key in taken:
                message = "another key, or the admin key, has this secret; give each its own"
                raise Mistake(message, "api_keys", index, "key")
            taken.append(key.key)
        return self


class CaptureConfig(Section):
    directory: Location | None = None  # None: off
    sample: Annotated[float, Field(ge=0, le=1)] = 0.05
    workloads: Many[Workload] = ()  # empty: all
    max_size: Annotated[ByteSize, Field(gt=0)] = ByteSize(10**10)
    retention_days: Annotated[float, Field(gt=0)] = 7
    min_free_space: Annotated[ByteSize, Field(ge=0)] = ByteSize(10**8)

    @model_validator(mode="after")
    def _has_a_place(self) -> Self:
        if self.model_fields_set and "directory" not in self.model_fields_set and self.sample:
            raise Mistake("missing; name a folder for the captured traffic", "directory")
        return self


class HoldoutConfig(Section):
    share: Annotated[float, Field(ge=0, le=0.5)] = 0.0  # of the pool's time; 0: off
    spell: Annotated[Seconds, Field(ge=1, le=3600)] = 60


class LoggingConfig(Section):
    level: Annotated[Literal["debug", "info", "warning", "error"], Spelled] = "info"
    format: Annotated[Literal["text", "json"], Spelled] = "text"
    requests: bool = True
    file: Location | None = None


_Bounds = Annotated[Many[Seconds], Field(max_length=64)]


class BucketsConfig(Section):
    request_duration: _Bounds = ()
    time_to_first_token: _Bounds = ()
    time_per_output_token: _Bounds = ()
    queue_wait: _Bounds = ()


class MetricsConfig(Section):
    buckets: BucketsConfig = BucketsConfig()


def _collector_url(text: str) -> str:
    try:
        url = engine_url(text)
    except ValueError:
        example = "write it like http://127.0.0.1:4318, with no credentials"
        raise ValueError(f"this is not the URL of an OTLP collector; {example}") from None
    try:
        installed = find_spec("opentelemetry.exporter.otlp.proto.http") is not None
    except ModuleNotFoundError:
        installed = False
    if not installed:
        raise ValueError("spans need the `otel` extra; in the checkout, run: pip install '.[otel]'")
    return url.removesuffix(_OTLP_PATH) + _OTLP_PATH


class TracingConfig(Section):
    endpoint: Annotated[str, AfterValidator(_collector_url)] | None = None
    sample: Annotated[float, Field(ge=0, le=1)] = 1.0


class StateConfig(Section):
    redis_url: SecretStr | None = None
    redis_password: SecretStr | None = None
    namespace: Name = "default"
    directory: Location | None = None

    @field_validator("redis_url")
    @classmethod
    def _usable(cls, secret: SecretStr | None) -> SecretStr | None:
        url = secret.get_secret_value().strip() if secret else ""
        if not url:
            return None  # so that an empty variable switches Redis off
        if not _is_redis_url(url):
            # Neither the URL nor a parser's complaint is quoted: both can hold the password.
            raise ValueError(
                "expected a URL like redis://:PASSWORD@HOST:6379/0, rediss://... for TLS, or "
                "unix:///PATH, with only options that redis-py knows; percent-encode any "
                "'/', '?', '#' or '@' in the password, or give it as `redis_password`"
            )
        return SecretStr(url)


def _is_redis_url(url: str) -> bool:
    from redis.asyncio import ConnectionPool  # slow to import, and most gateways never need it

    try:
        parts = urlsplit(url)
        ConnectionPool.from_url(url).make_connection()  # type: ignore[no-untyped-call]
    except Exception:  # each option fails in a way of its own
        return False
    if parts.scheme == "unix":
        return bool(parts.path)
    database = parts.path.strip("/") or "0"
    stray = "@" in parts.query or parts.fragment
    return bool(parts.hostname) and database.isdecimal() and not stray
