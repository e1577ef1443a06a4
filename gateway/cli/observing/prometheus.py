"""Engines' past /metrics pages, put together again from what a Prometheus has kept."""

import json
import os
import re
from collections import defaultdict
from math import ceil
from typing import Annotated
from urllib.parse import urlsplit

import httpx
import msgspec

from engines.files import printable
from engines.plugin import protocol
from engines.wire.metrics import SERIES
from gateway.access import is_loopback
from gateway.cli.observing.engines import Observed
from gateway.config.engines import engine_url
from gateway.errors import UsageError

TOKEN_VARIABLE = "PROMETHEUS_TOKEN"
MAX_REPLY = 256 << 20  # bytes

_POINTS = 120  # in a range
_TIMEOUT = 120.0  # seconds, as Prometheus's own for a query
_NAMES = f"vllm[:_]({SERIES})|{protocol.PREFIX}(info|draft_length|max_draft_length)"
_MATCHER = r'\s*[a-zA-Z_]\w*\s*(=~|!~|!=|=)\s*"([^"\\]|\\.)*"\s*'
# The labels that the engine gave a series. The plugin's must come in this order.
_OWN_LABELS = (
    *("mode", "reason", "model_name", "engine", "position", "sleep_state"),
    *("block_size", "num_gpu_blocks", "kv_cache_size_tokens"),
)


class _Series(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[Annotated[float, msgspec.Meta(ge=0, le=1e11)], str]]


class _Data(msgspec.Struct):
    result: list[_Series]


class _Reply(msgspec.Struct):
    status: str
    data: _Data | None = None
    error: str = ""


def read_range(url: str, match: str, start: float, end: float) -> list[Observed]:
    """Every engine with series that `match` selects, named by its `instance` label."""
    match = match.strip().removeprefix("{").removesuffix("}").strip(", ")
    if match and not re.fullmatch(f"{_MATCHER}(,{_MATCHER})*", match):
        raise UsageError("""--match takes label matchers, like 'job="vllm",namespace="prod"'""")
    query = f"{{__name__=~{json.dumps(_NAMES)},{match}}}"
    while True:
        step = ceil((end - start) / _POINTS)
        span = {"start": f"{end - (end - start) // step * step:.3f}", "end": f"{end:.3f}"}
        found = _ask(url, {"query": query, "step": str(step), **span})
        # Engines that ran for a small part of the range would have too few points, or just one.
        times = [time for series in found for time, _ in series.values] or [start, end]
        first, last = max(min(times) - step, start), min(max(times) + step, end)
        if step == 1 or not 0 < last - first < (end - start) / 2:
            break
        start, end = first, last
    # By engine, time and series. An engine that two jobs scrape then still counts once.
    pages: defaultdict[str, defaultdict[float, dict[str, str]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for series in found:
        labels = series.metric
        name = re.sub("^vllm_", "vllm:", labels.get("__name__", ""))
        labels |= {"reason": ""} if "mode" in labels and "reason" not in labels else {}
        own = [
            f"{key}={json.dumps(labels[key], ensure_ascii=False)}"
            for key in _OWN_LABELS
            if key in labels
        ]
        for time, value in series.values:
            page = pages[labels.get("instance") or labels.get("pod", "")][time]
            page[f"{name}{{{','.join(own)}}}" if own else name] = value
    engines = [Observed(name) for name in sorted(pages)]
    for engine in engines:
        for time, page in sorted(pages[engine.name].items()):
            lines = sorted(page.items(), key=lambda line: "_info" not in line[0])
            text = "".join(f"\n{series} {value}" for series, value in lines)
            engine.read(text.encode(errors="replace"), time, round((time - start) / step))
    return engines


def _ask(url: str, parameters: dict[str, str]) -> list[_Series]:
    try:
        url = engine_url(url)
    except ValueError:  # it is not quoted back, as it may hold a password
        fix = f"write it like http://127.0.0.1:9090, and put a bearer token in {TOKEN_VARIABLE}"
        raise UsageError(f"that is not a Prometheus's URL; {fix}") from None
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if token and not re.fullmatch(r"[!-~]+", token):
        raise UsageError(f"{TOKEN_VARIABLE} must be printable ASCII with no spaces")
    body = bytearray()
    try:
        with httpx.stream(
            "GET",
            f"{url}/api/v1/query_range",
            params=parameters,
            headers={"authorization": f"Bearer {token}"} if token else {},
            timeout=httpx.Timeout(_TIMEOUT, connect=5),
            trust_env=not is_loopback(urlsplit(url).hostname or ""),
        ) as reply:
            for piece in reply.iter_bytes():
                body += piece
                if len(body) > MAX_REPLY:
                    raise UsageError(f"the reply is over {MAX_REPLY >> 20} MiB; narrow --match")
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        cause = printable(str(error) or type(error).__name__)
        raise UsageError(f"can't reach a Prometheus at {url}: {cause}") from None
    if reply.status_code in (401, 403):
        raise UsageError(f"{url} answered {reply.status_code}; put its token in {TOKEN_VARIABLE}")
    try:
        found = msgspec.json.decode(body, type=_Reply)
    except (ValueError, RecursionError):
        raise UsageError(f"{url} is not a Prometheus: it answered {reply.status_code}") from None
    if found.data is None:
        raise UsageError(f"{url} refused the query: {printable(found.error[:300])}")
    return found.data.result
