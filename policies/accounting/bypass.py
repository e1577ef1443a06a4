"""Requests that did not pass through the gateway, as mean observations for the router to learn.

Counters give only sums, so all such requests look alike, and their workload is not known.
"""

from policies.accounting.work import Work
from policies.estimation.engines import Engine
from policies.estimation.observations import Observation
from policies.requests import UNCLASSIFIED, Acceptance, Source

_MOST = 64  # observations from one stretch of one engine, to bound the CPU that they take


def observations(engine: Engine, model: str, work: Work) -> list[Observation]:
    """One for each request that began in this work."""
    count = round(work.requests)
    if not (count and work.is_timed and work.tokens >= count):
        return []
    steps = min(max(round(work.sequence_steps / count), 1), int(work.tokens / count))
    scale = steps / work.sequence_steps  # from the work to one request, which has whole steps
    positions = tuple(round(each * scale) for each in work.positions)
    drafts, drafted = round(work.drafts * scale), round(work.drafted * scale)
    accepted = min(round(work.accepted * scale), drafted)
    seen = Observation(
        engine=engine.name,
        identity=engine.identity,
        model=model,
        workload=UNCLASSIFIED,
        traits=0,
        source=Source.COUNTERS,
        prompt_tokens=round(work.prompt_tokens / count),
        output_tokens=1 + steps * (work.tokens_per_step or 1.0),
        steps=steps,
        acceptance=Acceptance(drafts, drafted, accepted, positions) if drafts else None,
        seconds=work.decode_seconds * scale,
        with_prefill=False,
        batch=work.batch,
        prompts=work.context * work.batch,
        age=0.0,  # `prompts` has all that the sequences held
        prefill_rate=work.prefilled / work.busy_seconds * (1 - 1 / work.batch),
        uncached=work.prefilled / count,
        prefill_time=None,
        queue_time=None,
        hit_rate=None,
        prefixes=(),
    )
    return [seen] * min(count, _MOST)
