"""The policy file's `logging` and `tracing` sections."""

from importlib.util import find_spec
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from gateway.config.engines import engine_url
from gateway.config.fields import Location, Section, Spelled

_OTLP_PATH = "/v1/traces"


class LoggingConfig(Section):
    level: Annotated[Literal["debug", "info", "warning", "error"], Spelled] = "info"
    format: Annotated[Literal["text", "json"], Spelled] = "text"
    requests: bool = True
    file: Location | None = None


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
