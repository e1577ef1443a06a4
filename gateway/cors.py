"""Lets the pages of `server.allowed_origins` call the clients' routes. They still need a key."""

import re
from collections.abc import Collection, Mapping

Headers = list[tuple[bytes, bytes]]

_EXPOSED = b"retry-after, x-request-id, x-draftgate-engine, x-draftgate-workload"
_PREFLIGHT_AGE = b"600"  # seconds for which a browser need not ask again
_NAMES = re.compile(r"[\w ,.-]*", re.ASCII)
_ORIGIN = re.compile(r"[!-~]+")


def cors_headers(origins: Collection[str], method: str, headers: Mapping[str, str]) -> Headers:
    """What the reply needs for the browser to show it to the page. Empty if it must not."""
    origin = headers.get("origin", "")
    if not (origin in origins or "*" in origins) or not _ORIGIN.fullmatch(origin):
        return []
    reply = [(b"access-control-allow-origin", origin.encode()), (b"vary", b"origin")]
    if method != "OPTIONS":
        return [*reply, (b"access-control-expose-headers", _EXPOSED)]
    asked = headers.get("access-control-request-headers", "")
    return [
        *reply,
        (b"access-control-allow-methods", b"GET, POST"),
        (b"access-control-allow-headers", asked.encode() if _NAMES.fullmatch(asked) else b""),
        (b"access-control-max-age", _PREFLIGHT_AGE),
    ]
