"""Turns a request's body into what the router needs, and into what the engine will get."""

from collections.abc import Iterable

from engines.wire.lengths import XARGS, without_hints
from gateway.errors import ApiError
from gateway.pool.fleet import Fleet
from gateway.relay.bodies import edit_body, set_field
from gateway.relay.calls import Call
from gateway.relay.decoding import Decoder
from gateway.relay.summaries import Summarizer
from policies.classifier import Classifier
from policies.requests import Request


class Intake:
    def __init__(self, fleet: Fleet, decoder: Decoder, classifier: Classifier) -> None:
        self.summarizer = Summarizer(classifier)
        self._fleet = fleet
        self._decoder = decoder

    async def take_in(self, call: Call) -> None:
        key = call.key.name if call.key else None
        summary = await self._decoder.run(
            call.body, self.summarizer.summarize, call.dialect.path, call.headers, key
        )
        call.size = size = summary.size
        call.request = Request(
            call.id,
            _model(call, summary.model, self._fleet),
            summary.workload,
            summary.traits,
            -(-size.prompt_tokens // size.prompts),
            size.max_tokens,
            size.sequences,
            size.prefixes,
            key,
            size.prompts,
        )
        call.steps_show, call.follows = summary.steps_show, summary.follows
        if summary.edits and (edited := edit_body(call.body, summary.edits)):
            call.body, call.hide_usage = edited, True
        call.xargs = xargs = summary.xargs
        if type(xargs) is dict and len(kept := without_hints(xargs)) < len(xargs):
            call.xargs = kept
            call.body = await set_field(call.body, XARGS, kept)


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
