"""Routers that exist only to be compared with: they see what no gateway can."""

from collections.abc import Callable
from functools import partial
from hashlib import blake2b

from engines.simulator.engine import SimulatedEngine
from engines.simulator.live import LiveEngine
from engines.simulator.sequences import Job
from engines.simulator.traffic import Session, Traffic

# Returns an index into the list.
BaselinePolicy = Callable[[list[SimulatedEngine], Job, Session, Traffic], int]


def ideal(
    engines: list[SimulatedEngine],
    job: Job,
    session: Session,
    traffic: Traffic,
    most_knock_on: float = 2.0,
) -> int:
    """The least added time, by the true curve, acceptance, label and caches.

    It does not know the answer's length. Nor does it know how far a delay to others knocks on,
    which depends on the traffic to come, so benchmarks take the best of the variants in `IDEALS`.
    """
    costs = [_true_cost(engine, job, traffic.mean_output, most_knock_on) for engine in engines]
    return costs.index(min(costs))


def conversation_hash(
    engines: list[SimulatedEngine], job: Job, session: Session, traffic: Traffic
) -> int:
    return blake2b(b"%d" % session.id).digest()[0] * len(engines) // 256


def by_workload(
    engines: list[SimulatedEngine], job: Job, session: Session, traffic: Traffic
) -> int:
    """A workload goes to its own engine, unless that is a tenth fuller than the emptiest."""
    loads = [len(engine.running) + len(engine.waiting) for engine in engines]
    own = list(traffic.mix).index(job.label.workload) % len(engines)
    return own if loads[own] <= 1.1 * min(loads) + 2 else loads.index(min(loads))


IDEALS: dict[str, BaselinePolicy] = {
    "ideal": ideal,
    "ideal_near": partial(ideal, most_knock_on=1.0),
    "ideal_far": partial(ideal, most_knock_on=5.0),
}
BASELINES = IDEALS | {"conversation_hash": conversation_hash, "by_workload": by_workload}


def _true_cost(engine: SimulatedEngine, job: Job, output: float, most_knock_on: float) -> float:
    profile, curve = engine.profile, engine.profile.curve
    own = job.prompt_tokens + output / 2
    total = len(engine.running) + len(engine.waiting) + 1
    context = engine.context + engine.queued_tokens + own
    fits = int(total * profile.kv_capacity / (context - engine.cache.shared))
    batch = max(min(total, profile.batch_limit, fits), 1)
    each = context / total

    def decoding(batch: int) -> tuple[float, float, int]:
        """The step time, the tokens a step and the draft length."""
        live = isinstance(engine, LiveEngine) and engine.control.mean
        length = round(live) if live else profile.length_at(batch)
        drafting = profile.drafting(job.label, length)
        seconds = curve.passes(batch, length, batch * drafting.drafted_per_step, 0, False)
        seconds += curve.attention(batch, length, batch * each)
        return seconds, 1 + engine.health * (drafting.tokens_per_step - 1), length

    step, tokens, length = decoding(batch)
    step_before, tokens_before, length_before = decoding(max(batch - 1, 1))
    # Where a schedule shortens the draft, the others also lose tokens a step.
    slope = max(step - step_before * tokens / tokens_before, 0.0)
    stall = min(engine.prefilled_per_token * tokens * profile.prefill_time_per_token, step)
    step += (batch - 1) * stall
    knock_on = step / max(step - (batch - 1) * (slope + stall), step / most_knock_on)
    if length != length_before and most_knock_on == 1:
        slope = 0.0  # this variant crosses a schedule's edge freely
    slope += curve.attention(1, length, own) - curve.attention(1, length, each)

    steps, cached = output / tokens, engine.cache.find(job.prefixes)
    prefill = (job.prompt_tokens - cached) * profile.prefill_time_per_token
    prefill += curve.prefill_attention(cached, job.prompt_tokens - cached)
    queue = engine.queued_tokens * profile.prefill_time_per_token
    if waiting := total - batch:
        queue += steps * step * (2 * waiting / batch + min(waiting / 2, 2))
    delay = (batch - 1) * (steps * slope + prefill) * knock_on
    return engine.slowdown * (queue + prefill + steps * step + delay)
