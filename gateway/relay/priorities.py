"""A request's priority, and how its engine is told."""

from gateway.relay.bodies import set_field
from gateway.relay.calls import Call

HEADER = "x-vllm-priority"  # vLLM prefers it to the body's `priority`
_LAST = 2**63 - 1  # vLLM's limit


async def settle_priority(call: Call, in_body: object) -> int:
    """The key's priority, or the request's own if that is lower in standing or there is no key."""
    own = _number(call.headers.get(HEADER))
    own = _number(in_body) if own is None else own
    if call.key is None:
        return own or 0
    priority = call.key.priority if own is None else max(own, call.key.priority)
    name = HEADER.encode()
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
