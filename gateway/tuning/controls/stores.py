"""Where replicas share the controls: a key in Redis, or a ConfigMap."""

import contextlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from gateway.kubernetes.discovery import Cluster
from gateway.kubernetes.objects import ApiFailure, Json, at

if TYPE_CHECKING:
    from gateway.cluster.state.redis_store import RedisStore

_KEY = "controls.json"


class ControlStore(Protocol):
    """Both methods raise ConnectionError."""

    name: str

    async def read(self) -> bytes:
        """Empty if it holds nothing."""

    async def write(self, document: bytes) -> bool:
        """False if another has written since the last `read`, and nothing was written."""


class InRedis:
    name = "Redis"

    def __init__(self, redis: "RedisStore") -> None:
        self._redis, self._held = redis, b""

    async def read(self) -> bytes:
        self._held = await self._redis.controls()
        return self._held

    async def write(self, document: bytes) -> bool:
        return await self._redis.swap_controls(self._held, document)


class InConfigMap:
    """It outlasts every pod of the gateway, and Redis."""

    def __init__(self, cluster: Cluster, state_namespace: str) -> None:
        self._cluster, self._held = cluster, Json()
        self._own = "draftgate-tuning-" + re.sub("[._]", "-", state_namespace.lower()).rstrip("-")
        self.name = f"ConfigMap {self._own}"

    async def read(self) -> bytes:
        with _as_connection_error():
            self._held = await self._cluster.api.get("ConfigMap", self._namespace, self._own) or {}
        return str(at(self._held, "data", _KEY, default="")).encode()

    async def write(self, document: bytes) -> bool:
        version = at(self._held, "metadata", "resourceVersion")
        metadata = {"resourceVersion": version} if version else {"name": self._own}
        body = {"metadata": metadata, "data": {_KEY: document.decode()}}
        with _as_connection_error():
            if version:
                await self._cluster.api.patch("ConfigMap", self._namespace, self._own, body)
            else:
                await self._cluster.api.create("ConfigMap", self._namespace, body)
            return True
        return False

    @property
    def _namespace(self) -> str:
        return self._cluster.namespace or ""


@contextlib.contextmanager
def _as_connection_error() -> Iterator[None]:
    """A conflict is passed over."""
    try:
        yield
    except ApiFailure as failure:
        if failure.status != 409:
            raise ConnectionError(str(failure)) from None
