"""A running gateway's admin routes, as the commands see them."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

import httpx
import typer

from engines.files import open_text, printable, read_bounded
from gateway.access import is_loopback
from gateway.config.engines import engine_url
from gateway.errors import UsageError

DEFAULT_URL = "http://127.0.0.1:8000"
KEY_VARIABLE = "DRAFTGATE_ADMIN_KEY"
_MAX_KEY_FILE = 16 << 10  # bytes; more than servers take in a header

# A key is never a flag's value, which other users of the machine could read.
AdminKeyFile = Annotated[
    Path | None,
    typer.Option(
        "--admin-key-file",
        metavar="FILE",
        help=f"A file that holds the gateway's admin key. Or set {KEY_VARIABLE}.",
    ),
]


class NoGateway(UsageError):
    """Nothing answers now. It may later."""


class Remote:
    """Every failure is a UsageError. Text in replies is raw: pass it through `printable`."""

    def __init__(self, url: str, key_file: Path | None = None, timeout: float = 30) -> None:
        self.url = _gateway_url(url)
        self._key = _admin_key(key_file)
        self._http = httpx.Client(
            headers={"authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(timeout, connect=5),
            trust_env=not is_loopback(urlsplit(self.url).hostname or ""),  # a proxy can't reach it
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def get(self, route: str, expect: str) -> dict[str, Any]:
        """The JSON object at a route such as `/admin/state`, which must have the field `expect`."""
        return self._ask("GET", route, None, expect)

    def post(self, route: str, body: dict[str, Any], expect: str) -> dict[str, Any]:
        return self._ask("POST", route, body, expect)

    def _ask(self, method: str, route: str, sent: object, expect: str) -> dict[str, Any]:
        try:
            reply = self._http.request(method, self.url + route, json=sent)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            cause = printable(str(error) or type(error).__name__)
            raise NoGateway(f"can't reach a gateway at {self.url}: {cause}") from None
        try:
            body = reply.json()
        except (ValueError, RecursionError):
            body = None
        if reply.is_success and isinstance(body, dict) and expect in body:
            return body
        error_body = body.get("error") if isinstance(body, dict) else None
        raise self._failure(route, reply, error_body if isinstance(error_body, dict) else {})

    def _failure(self, route: str, reply: httpx.Response, error: dict[str, Any]) -> UsageError:
        code, status = error.get("code"), reply.status_code
        if code == "invalid_admin_key":
            problem = "refused this admin key" if self._key else "needs its admin key"
            fix = f"put the value of `auth.admin_key` in {KEY_VARIABLE}, or use --admin-key-file"
            return UsageError(f"the gateway at {self.url} {problem}; {fix}")
        if code == "unknown_route":
            fix = "check the URL's path, and the gateway's version"
            return UsageError(f"the gateway at {self.url} has no {route}; {fix}")
        if isinstance(code, str) and "message" in error:
            message = printable(str(error["message"])[:500])
            kind = NoGateway if status >= 500 else UsageError
            return kind(f"the gateway at {self.url} answered {status}: {message}")
        if status in (502, 503, 504):
            return NoGateway(f"can't reach a gateway at {self.url}: it answered {status}")
        return UsageError(
            f"{self.url} is not a draftgate gateway: its reply to {route} (status {status}) "
            "is not a gateway's; give the gateway's URL, not an engine's"
        )


def _gateway_url(text: str) -> str:
    try:
        return engine_url(text.partition("#")[0]).removesuffix("/dashboard")
    except ValueError:
        # The text is not quoted back, as it may hold a password.
        fix = f"write it like {DEFAULT_URL}, with no query and no credentials"
        raise UsageError(f"that is not a gateway's URL; {fix}") from None


def _admin_key(file: Path | None) -> str:
    key = (
        open_text(read_bounded(file, _MAX_KEY_FILE), "replace").read()
        if file
        else os.environ.get(KEY_VARIABLE, "")
    ).strip()
    if (key or file) and not re.fullmatch(r"[!-~]+", key):
        shape = "only the admin key: one word of printable ASCII"
        raise UsageError(f"{file or KEY_VARIABLE} must hold {shape}")
    return key
