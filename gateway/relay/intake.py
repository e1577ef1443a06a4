"""Turns a request's body into what the router needs, and into what the engine will get."""

from collections.abc import Iterable

from starlette.datastructures import QueryParams

from engines.wire.lengths import XARGS, without_hints
from gateway.errors import ApiError
from gateway.pool.fleet import Fleet
from gateway.relay.bodies import edit_body, set_field
from gateway.relay.calls import Call
from gateway.relay.decoding import Decoder
from gateway.relay.forms import BYTES_PER_TOKEN, Form
from gateway.relay.sizes import Size
from gateway.relay.summaries import Aliases, BodySummary, Summarizer
from policies.classifier import Classifier
from policies.requests import Request

_PRIORITY = "x-vllm-priority"  # vLLM prefers it to the body's `priority`
_LAST = 2**63 - 1  # vLLM's limit


class Intake:
    def __init__(self, fleet: Fleet, decoder: Decoder, classifier: Classifier) -> None:
        self.summarizer = Summarizer(classifier)
        self._fleet = fleet
        self._decoder = decoder

    async def take_in(self, call: Call) -> None:
        key, dialect, fleet = call.key.name if call.key else None, call.dialect, self._fleet
        aliases = Aliases(fleet.aliases, set(fleet.serving)) if fleet.aliases else None
        if dialect.is_form or dialect.method == "GET":
            summary = await self._without_json(call, aliases)
        else:
            summary = await self._decoder.run(
                call.body, self.summarizer.summarize, dialect.path, call.headers, key, aliases
            )
        if summary.model and summary.model not in fleet.serving:
            await fleet.ask_for_models()  # it may be an adapter that has just been loaded
        priority = call.key.priority if call.key else 0
        if priority or summary.priority is not None or _PRIORITY in call.headers:
            priority = await _settle_priority(call, summary.priority)
        call.size = size = summary.size
        call.request = Request(
            call.id,
            _model(call, summary.model, fleet),
            summary.workload,
            summary.traits,
            -(-size.prompt_tokens // size.prompts),
            size.max_tokens,
            size.sequences,
            size.prefixes,
            key,
            size.prompts,
            priority,
        )
        call.steps_show, call.follows = summary.steps_show, summary.follows
        if summary.edits and (edited := edit_body(call.body, summary.edits)):
            call.body, call.hide_usage = edited, True
        if summary.renamed:
            call.body = await set_field(call.body, "model", summary.model)
        call.xargs = xargs = summary.xargs
        if type(xargs) is dict and len(kept := without_hints(xargs)) < len(xargs):
            call.xargs = kept
            call.body = await set_field(call.body, XARGS, kept)

    async def _without_json(self, call: Call, aliases: Aliases | None) -> BodySummary:
        if call.dialect.is_form:
            form = Form(call.body, call.headers)
            named, size = await form.model(), Size(sum(map(len, call.body)) // BYTES_PER_TOKEN)
            model = aliases.resolve(named) if aliases and named else named
            if model and model != named:
                call.body = form.with_model(model)
            return BodySummary(model, size, None)
        usable = [
            name
            for name, serving in self._fleet.serving.items()
            if serving.upstreams and (not call.key or call.key.may_use(name))
        ]
        model = QueryParams(call.scope["query_string"]).get("model") or next(iter(usable), None)
        return BodySummary(aliases.resolve(model) if aliases and model else model, Size(), None)


async def _settle_priority(call: Call, in_body: object) -> int:
    """The key's priority, or the request's own if that is lower in standing or there is no key."""
    own = _number(call.headers.get(_PRIORITY))
    own = _number(in_body) if own is None else own
    if call.key is None:
        return own or 0
    priority = call.key.priority if own is None else max(own, call.key.priority)
    name = _PRIORITY.encode()
    others = [header for header in call.scope["headers"] if header[0] != name]
    call.scope["headers"] = [*others, (name, b"%d" % priority)]
    if call.dialect.priority_in_body and in_body != priority:
        call.body = await set_field(call.body, "priority", priority)
    return priority


def _number(value: object) -> int | None:
    try:
        return max(min(int(value), _LAST), -_LAST) if isinstance(value, int | float | str) else None
    except (ValueError, OverflowError):
        return None


def _model(call: Call, model: str | None, fleet: Fleet) -> str:
    if model and model in fleet.serving and not (call.key and call.key.models):
        return model
    known = [name for name in fleet.serving if not call.key or call.key.may_use(name)]
    if not fleet.serving:
        raise ApiError(503, "no_engine", "No engine is up yet.", retry_after=5)
    if not model:
        # vLLM serves its own model when none is named, and explains a wrong type itself.
        bases = [name for name in known if name in fleet.base_models]
        if len(bases) == 1:
            return bases[0]
        message = f"Name a model in `model`. This gateway serves: {', '.join(known)}."
        raise ApiError(400, "model_required", message, param="model")
    if model in known:
        return model
    if model in fleet.serving:
        message = f"This key may not use `{model}`. It may use: {', '.join(known)}."
        raise ApiError(403, "model_not_allowed", message, param="model")
    raise unknown_model(model, known)


def unknown_model(model: str, known: Iterable[str]) -> ApiError:
    message = f"The model `{model[:200]}` does not exist. This gateway serves: {', '.join(known)}."
    return ApiError(404, "model_not_found", message, param="model")
