"""What a gateway would learn from a simulated sequence's reply."""

from math import exp
from random import Random

from engines.simulator.profiles import Profile
from engines.simulator.sequences import Sequence
from policies.requests import Outcome, Source


def outcome(sequence: Sequence, profile: Profile, source: Source, rng: Random) -> Outcome:
    """REPLY has vLLM's per-request metrics, CHUNKS is a bare stream, the rest a bare reply."""
    assert sequence.scheduled is not None and sequence.first_token and sequence.finished
    job, noise = sequence.job, profile.assumptions.timing_noise
    queue_time = sequence.scheduled - sequence.arrived
    prefill_time = (sequence.first_token - sequence.scheduled) * exp(rng.gauss(0, noise))
    decode_time = (sequence.finished - sequence.first_token) * exp(rng.gauss(0, noise))
    elapsed = queue_time + prefill_time + decode_time
    if source is Source.REPLY:
        return Outcome(
            job.output_tokens,
            elapsed,
            source,
            sequence.steps,
            sequence.acceptance if profile.setting.speculates else None,
            job.prompt_tokens,
            sequence.cached_tokens,
            queue_time,
            prefill_time,
            decode_time,
        )
    if source is Source.CHUNKS:
        return Outcome(
            job.output_tokens,
            elapsed,
            source,
            sequence.steps,
            prompt_tokens=job.prompt_tokens,
            prefill_time=queue_time + prefill_time,
            decode_time=decode_time,
        )
    return Outcome(job.output_tokens, elapsed, prompt_tokens=job.prompt_tokens)
