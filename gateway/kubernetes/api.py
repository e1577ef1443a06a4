"""The API server, through lightkube. Only this module needs the `kubernetes` extra."""

import contextlib
import os
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx2
import yaml
from lightkube import ApiError, AsyncClient, ConfigError, KubeConfig
from lightkube.generic_resource import create_namespaced_resource
from lightkube.types import PatchType

from gateway.kubernetes.objects import MANAGER, ApiFailure, Json

_KINDS: dict[str, Any] = {
    kind: create_namespaced_resource(group, version, kind, f"{kind.lower()}s")
    for group, version, kind in (
        ("", "v1", "Pod"),
        ("", "v1", "Event"),
        ("", "v1", "ConfigMap"),
        ("apps", "v1", "Deployment"),
        ("autoscaling", "v2", "HorizontalPodAutoscaler"),
    )
}


class Api:
    """Every method raises ApiFailure."""

    def __init__(self) -> None:
        """~/.kube/config is never assumed, since it is often an administrator's."""
        path = os.environ.get("KUBECONFIG", "").partition(os.pathsep)[0]
        try:
            config = KubeConfig.from_file(path) if path else KubeConfig.from_service_account()
            self._client = AsyncClient(config, field_manager=MANAGER, trust_env=False)
        except (ConfigError, OSError, yaml.YAMLError, ValueError, LookupError, TypeError) as error:
            # A parser's complaint may quote a token.
            cause = error if isinstance(error, ConfigError | OSError) else "it is not a kubeconfig"
            problem = f"KUBECONFIG can't be used: {cause}"
            missing = "there are no credentials; mount a service account's token, or set KUBECONFIG"
            raise ApiFailure(0, problem if path else missing) from None
        self.namespace: str = self._client.namespace

    async def close(self) -> None:
        await self._client.close()

    async def list(self, kind: str, namespace: str, selector: str = "") -> tuple[list[Json], str]:
        """The objects, and the version from which to watch them."""
        with _translated():
            found = self._client.list(_KINDS[kind], namespace=namespace, labels=_labels(selector))
            return [dict(each) async for each in found], found.resourceVersion

    async def watch(
        self, kind: str, namespace: str, selector: str, version: str
    ) -> AsyncIterator[tuple[str, Json]]:
        with _translated():
            events: Any = self._client.watch(
                _KINDS[kind],
                namespace=namespace,
                labels=_labels(selector),
                resource_version=version,
            )
            async with contextlib.aclosing(events):
                async for event, resource in events:
                    yield event, dict(resource)

    async def get(self, kind: str, namespace: str, name: str) -> Json | None:
        with _unless_absent(), _translated():
            return dict(await self._client.get(_KINDS[kind], name, namespace=namespace))
        return None

    async def create(self, kind: str, namespace: str, body: Json, dry_run: bool = False) -> Json:
        placed = body | {"metadata": body["metadata"] | {"namespace": namespace}}
        with _translated():
            return dict(await self._client.create(_KINDS[kind](placed), dry_run=dry_run))

    async def patch(self, kind: str, namespace: str, name: str, patch: Json) -> Json:
        """A strategic merge. With a `resourceVersion`, it fails with 409 on any other."""
        return await self._patch(_KINDS[kind], namespace, name, patch)

    async def set_condition(self, namespace: str, pod: str, kind: str, status: bool) -> None:
        patch = {"status": {"conditions": [{"type": kind, "status": str(status)}]}}
        await self._patch(_KINDS["Pod"].Status, namespace, pod, patch)

    async def delete(self, kind: str, namespace: str, name: str) -> None:
        with _unless_absent(), _translated():
            await self._client.delete(_KINDS[kind], name, namespace=namespace)

    async def _patch(self, resource: Any, namespace: str, name: str, patch: Json) -> Json:
        with _translated():
            patched = self._client.patch(
                resource, name, patch, namespace=namespace, patch_type=PatchType.STRATEGIC
            )
            return dict(await patched)


def _labels(selector: str) -> Any:
    """lightkube writes a key that has no value as it stands, so kubectl's syntax passes whole."""
    return {selector: None} if selector else None


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise ApiFailure(error.status.code or 500, str(error.status.message)[:500]) from None
    except httpx2.HTTPStatusError as error:  # of a watch
        status = error.response.status_code
        raise ApiFailure(status, f"the API server refused a watch with status {status}") from None
    except (httpx2.HTTPError, ConfigError, OSError, ValueError) as error:
        cause = str(error)[:200] or type(error).__name__
        raise ApiFailure(0, f"the API server does not answer ({cause})") from None


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except ApiFailure as failure:
        if failure.status != 404:
            raise
