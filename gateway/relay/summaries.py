"""Reduces a body to what the gateway needs. It imports little, for the helper process's sake."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from engines.wire.dialects import DIALECTS, RESPONSES
from engines.wire.lengths import XARGS
from gateway.errors import ApiError
from gateway.relay.decoding import parse_body
from gateway.relay.sizes import Size, size_of
from policies.classifier import Classifier, UnknownWorkload
from policies.classifier.classifier import HEADER
from policies.requests import Traits


@dataclass(frozen=True, slots=True)
class Aliases:
    """Other names for the served models, for clients that cannot be told the real ones."""

    models: Mapping[str, str]  # by alias; one that ends in `*` stands for all that begin so
    served: Collection[str]

    def resolve(self, name: str) -> str:
        """A served name comes first, then an exact alias, and then the patterns in order."""
        if name in self.served:
            return name
        patterns = (
            model
            for alias, model in self.models.items()
            if alias.endswith("*") and name.startswith(alias[:-1])
        )
        return self.models.get(name) or next(patterns, name)


class BodySummary(msgspec.Struct, gc=False):
    """All that the gateway needs of a decoded body."""

    model: str | None  # as the client named it, or as its alias stands for
    size: Size
    xargs: Any  # its `vllm_xargs`
    priority: Any = None
    workload: str = ""
    traits: Traits = Traits.NONE
    edits: dict[str, Any] | None = None  # that make a stream end with its usage
    steps_show: bool = False
    follows: str | None = None
    renamed: bool = False  # the client named an alias


@dataclass(frozen=True, slots=True)
class Summarizer:
    """The only code that sees a decoded body. For a heavy one, it runs in another process."""

    classifier: Classifier

    def summarize(
        self,
        body: bytes,
        path: str,
        headers: Mapping[str, str],
        key: str | None,
        aliases: Aliases | None,
    ) -> BodySummary:
        fields, dialect = parse_body(body), DIALECTS[path]
        model = name if type(name := fields.get("model")) is str else None
        if aliases and model:
            model = fields["model"] = aliases.resolve(model)
        renamed = model is not None and model != name
        size = size_of(fields, dialect, len(body))
        xargs, priority = fields.get(XARGS), fields.get("priority")
        if not dialect.generates:
            return BodySummary(model, size, xargs, priority, renamed=renamed)
        try:
            label = self.classifier.classify(fields, headers=headers, key=key)
        except UnknownWorkload as error:
            raise ApiError(400, "unknown_workload", str(error), param=HEADER) from None
        summary = BodySummary(
            model, size, xargs, priority, label.workload, label.traits, renamed=renamed
        )
        if dialect.usage_on_request and fields.get("stream"):
            # Tool parsers and stop strings hold text back, which merges steps into one event.
            summary.steps_show = not any(map(fields.get, ("stop", "tools", "functions", "echo")))
            summary.edits = usage_request(fields)
        elif dialect.frames:  # here the stream shows whether a tool was called
            summary.steps_show = not (fields.get("stop") or fields.get("stop_sequences"))
            if dialect is RESPONSES and type(previous := fields.get("previous_response_id")) is str:
                summary.follows = previous
        return summary


def usage_request(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The edit that makes a stream end with its usage. Empty if none is needed, or safe."""
    options = fields.get("stream_options")
    if fields.get("stream") is not True or not isinstance(options, dict | None):
        return {}
    options = dict(options or {})
    if options.get("include_usage") not in (None, False):
        return {}
    if options.get("continuous_usage_stats") in (True, "true"):
        options["continuous_usage_stats"] = False  # it was dormant, and must stay so
    return {"stream_options": options | {"include_usage": True}}
