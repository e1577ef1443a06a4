"""Which requests were within their SLO, and the share of them lately."""

from collections.abc import Iterable, Mapping
from math import inf
from typing import Any

from gateway.relay.calls import Call, Result
from policies.admission.slos import PercentileSLO

MET, MISSED = "met", "missed"
PREFIX = "slo "  # of the keys under which a row counts them


def key_of(name: str, verdict: str) -> str:
    return f"{PREFIX}{name} {verdict}"


def verdict_on(call: Call, slo: PercentileSLO, first_token: float | None) -> str | None:
    """None if the call says nothing about the service: it was at fault, or left in good time."""
    if call.result is Result.REFUSED:
        return MISSED if call.error_code == "queue_full" else None
    if call.result is Result.HUNG_UP:
        return MISSED if (first_token or call.queued) > slo.ttft else None
    if call.result is not Result.OK:
        return MISSED
    assert call.request is not None
    outcome, seconds = call.outcome, call.ended - call.started
    decoded = outcome.output_tokens / call.request.sequences - 1 if outcome else 0.0
    if first_token is not None:
        per_token = (outcome.decode_time or 0) / decoded if outcome and decoded >= 1 else 0.0
        return MET if slo.is_met(first_token, per_token) else MISSED
    # An unstreamed reply without timings has as long as the two limits allow together.
    allowed = slo.ttft + (decoded * slo.tpot if decoded > 0 else 0.0) if outcome else inf
    return MET if call.queued <= slo.ttft and seconds <= allowed else MISSED


def describe(slos: Iterable[PercentileSLO], counts: Mapping[str, float]) -> list[dict[str, Any]]:
    found = []
    for slo in slos:
        met, missed = (counts.get(key_of(slo.name, each), 0.0) for each in (MET, MISSED))
        found.append(
            {
                "name": slo.name,
                "ttft": slo.ttft if slo.ttft < inf else None,
                "tpot": slo.tpot if slo.tpot < inf else None,
                "percentile": slo.percentile,
                "requests": round(met + missed),
                "goodput": met / (met + missed) if met + missed else None,
            }
        )
    return found
