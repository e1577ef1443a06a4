"""The price of a request on an engine: the time that it adds, its own and everyone else's.

    cost = queue wait + prefill of what is not cached + steps × step time + delay to the others

The delay rises with load. So each workload settles where its comparative advantage lies, and no
engine is stampeded. `objective: latency` leaves the delay out.
"""

from math import sqrt
from typing import NamedTuple

from policies.estimation.engines import Engine
from policies.requests import Request
from policies.routing.affinity import Matches, cached_tokens
from policies.routing.conversations import looks_up_drafts

_WAITING_PENALTY = 0.75  # times the request's own decoding, for each that waits for a slot; tuned
_VENTURE_PENALTY = 4.0  # likewise, for each deviation of a Poisson count past a proven load; tuned
MOST_KNOCK_ON = 3.0  # tuned: 1 loses 4% on conversations, and 4 loses 1% on a busy dense model
_EDGE_PENALTY = 1.0  # times the request's own decoding, where drafting would stop; tuned
# Times the request's own decoding, for a squared gap in acceptance. Tuned: 15 and 35 gain alike.
_MISFIT_PENALTY = 20.0
_MISFIT_LOAD = 32  # sequences at which half is charged; in a small batch one length suits all
_new = tuple.__new__  # skips the slow constructor that NamedTuple generates


class Price(NamedTuple):
    """The seconds that one request would add on one engine, and the figures behind them."""

    cost: float  # the sum of the next four
    queue: float
    prefill: float
    decode: float
    delay: float  # inflicted on the engine's other requests
    engine: str
    running: float
    cached_tokens: float
    steps: float
    step_time: float
    standard_error: float  # of the cost, as a share of it


class Enquiry(NamedTuple):
    """What is known of a request before any engine is priced."""

    request: Request
    output: float  # tokens expected
    matches: Matches
    max_length: int | None  # the rules' cap on its draft length
    shared: bool  # whether the delay to others counts
    history: float = 1.0  # its conversation's steps a token over the usual, with n-gram drafts


def price(engine: Engine, enquiry: Enquiry, total: float, now: float) -> Price | None:
    """Price an engine that has `total` sequences, or return None if it was not yet measured."""
    request, output, matches, cap, shared, history = enquiry
    if engine.fitter.bands:
        engine.twin = engine
        engine.fitter.choose_band(total + request.sequences)
    load, sequences, times = engine.load, request.sequences, engine.twin.fitter.measured
    if times is None:
        return None
    steps, variance = output, times.variance
    if not engine.plain:
        means = engine.estimates.steps_per_token
        per_token, own_variance = means.expect(request.workload, request.traits, 1.0)
        if history != 1.0 and looks_up_drafts(engine):
            per_token = min(per_token * history, max(per_token, 1.0))
        steps *= per_token
        variance += own_variance

    own = (request.prompt_tokens + output / 2) * sequences
    each = times.context / times.batch
    if load.sequences:
        each = load.prompts / load.sequences + load.progress
    batch, context = total + sequences, each * total + own
    waiting = 0.0
    if batch > load.limit or context > load.kv_tokens:
        waiting = batch - load.slots(batch, context)
        context *= 1 - waiting / batch
        batch -= waiting
    step = times.at(batch, context)
    slope = times.slope * sequences + times.context_slope * own

    cached, free = cached_tokens(matches, load) if matches else (0.0, 0.0)
    prefill = (request.prompt_tokens * request.prompts - free) * times.prefill_time_per_token
    decode = steps * step
    queue, delay = max(load.prefilling_until - now, 0.0), 0.0
    if waiting > 0:
        queue += waiting * (engine.fitter.mean_steps.value or steps) * step / batch
        if shared:
            # It holds a slot that others wait for. And waiting makes no tokens, so a slot that is
            # free on a slower engine comes first.
            delay = decode * waiting / batch
            if batch >= load.limit:
                delay += decode * waiting * _WAITING_PENALTY
    elif batch > load.proven:
        queue += decode * (batch - load.proven) / sqrt(batch) * _VENTURE_PENALTY
    if shared and batch > sequences:
        # Those it delays stay longer, and so delay others in turn. By Little's law that multiplies
        # the delay by the step over its fixed part, a ratio too noisy to trust beyond a point.
        knock_on = min(step / times.fixed, MOST_KNOCK_ON)
        delay += (batch - sequences) * steps * slope * knock_on
        delay += total * prefill * knock_on
    if engine.edges:  # one more sequence would shorten everyone's drafts
        delay += decode * _EDGE_PENALTY * engine.edges.get(total, 0.0)
    if cap is not None and not load.capped and cap < (length := engine.mean_length.value):
        delay += total * decode * (1 - cap / length)  # the plugin holds the whole batch to a cap
    if engine.live and shared:
        delay += decode * _misfit(engine, request, total)
    if load.unserved:
        queue += load.shunned * (prefill + decode + delay)
    cost = queue + prefill + decode + delay
    name = engine.name
    return _new(
        Price,
        (cost, queue, prefill, decode, delay, name, total, cached, steps, step, sqrt(variance)),
    )


def _misfit(engine: Engine, request: Request, total: float) -> float:
    """A live batch has one draft length, which is best only for requests that accept alike."""
    batch = engine.batch_acceptance
    own, _ = engine.estimates.first_token.expect(request.workload, request.traits, batch.value)
    gap = own - batch.value if batch.weight else 0.0
    return _MISFIT_PENALTY * gap * gap * total / (total + _MISFIT_LOAD)
