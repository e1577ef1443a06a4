"""Who may call what."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from gateway.config import Config
from gateway.errors import ApiError
from policies.admission.quotas import Quota

_EXPOSED = b"retry-after, x-request-id, x-draftgate-engine, x-draftgate-workload"
_PREFLIGHT_AGE = b"600"  # seconds for which a browser need not ask again
_NAMES = re.compile(r"[\w ,.-]*", re.ASCII)
_ORIGIN = re.compile(r"[!-~]+")


@dataclass(frozen=True, slots=True)
class Key:
    name: str
    models: tuple[str, ...]  # empty: all
    quota: Quota
    priority: int = 0

    def may_use(self, model: str) -> bool:
        return not self.models or model in self.models


class Access:
    """Secrets are held and compared as digests, so no timing depends on their characters."""

    def __init__(self, config: Config) -> None:
        self.quotas: dict[str, Quota] = {}  # by key name; they outlast a reload
        self.configure(config)

    def configure(self, config: Config) -> None:
        auth = config.auth
        self.quotas = {key.name: self.quotas.get(key.name) or Quota() for key in auth.api_keys}
        self._keys: dict[bytes, Key] = {}
        for key in auth.api_keys:
            quota = self.quotas[key.name]
            quota.requests.per_minute = key.requests_per_minute
            quota.tokens.per_minute = key.tokens_per_minute
            quota.max_concurrency = key.max_concurrency
            digest = _digest(key.key.get_secret_value())
            self._keys[digest] = Key(key.name, key.models, quota, key.priority)
        self._admin = _digest(auth.admin_key.get_secret_value()) if auth.admin_key else None
        self._loopback = is_loopback(config.server.host)
        self._hosts = {"localhost", *(host.lower() for host in config.server.allowed_hosts)}
        self.origins = frozenset(config.server.allowed_origins)

    @property
    def exposed(self) -> bool:
        return not self._keys and not self._loopback

    def client(self, headers: Mapping[str, str]) -> Key | None:
        """The caller's key, or None on a gateway that has no keys."""
        if not self._keys:
            if "origin" in headers:
                self._refuse_foreign_pages(headers)
            return None
        key = self._keys.get(_digest(_presented(headers)))
        if key is None:
            message = "A valid API key is required, as `Authorization: Bearer KEY`."
            raise ApiError(401, "invalid_api_key", message)
        return key

    def admin(self, headers: Mapping[str, str]) -> None:
        if self._admin:
            if not hmac.compare_digest(self._admin, _digest(_presented(headers))):
                message = "The admin key is required, as `Authorization: Bearer KEY`."
                raise ApiError(401, "invalid_admin_key", message)
        elif self._keys or not self._loopback:
            message = "The admin routes are closed. Set `auth.admin_key` in the policy file."
            raise ApiError(403, "admin_closed", message)
        else:
            self._refuse_foreign_pages(headers)

    def cors_headers(self, method: str, headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
        """What a browser needs to show a reply to a page of `server.allowed_origins`, or none."""
        origin = headers.get("origin", "")
        if not (origin in self.origins or "*" in self.origins) or not _ORIGIN.fullmatch(origin):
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

    def _refuse_foreign_pages(self, headers: Mapping[str, str]) -> None:
        """A browser names the page in Origin. A page that rebinds its DNS name shows in Host."""
        host = headers.get("host", "localhost").lower()
        origin = headers.get("origin")
        if origin is not None and origin.lower().partition("://")[2] != host:
            message = "A gateway without keys takes no requests from other sites' pages."
            raise ApiError(403, "foreign_origin", message)
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            name = ""
        if name not in self._hosts and _address(name) is None:
            message = f"Add {name[:100]!r} to `server.allowed_hosts`, or set keys under `auth`."
            raise ApiError(403, "foreign_host", message)


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _presented(headers: Mapping[str, str]) -> str:
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
