"""Reads what a checkpoint says of itself: in its folder, the hub's cache, or if asked, the hub."""

import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml

from engines.files import open_text
from engines.launch.catalog import is_path

HUB_TIMEOUT = 8.0  # seconds for all look-ups together
MAX_CONFIG_BYTES = 64 << 20  # an index lists every expert of every layer

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SHARD = re.compile(r"model[^/]*\.safetensors")  # some repositories hold a second copy beside these
_MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


@dataclass(frozen=True, slots=True)
class Reference:
    name: str
    revision: str = "main"


@dataclass(frozen=True, slots=True)
class Checkpoint:
    config: Mapping[str, Any] | None = None
    missing: str | None = None  # why it certainly can't be loaded
    unchecked: str | None = None  # why the hub gave no config
    weights: int | None = None  # bytes
    bases: tuple[str, ...] = ()  # the models that its card says it was made from
    lacks_mtp: bool = False  # its index has no MTP weights, which quantizers often drop

    @property
    def decoder(self) -> Mapping[str, Any]:
        nested = dig(self.config, "text_config")
        return nested if isinstance(nested, Mapping) else self.config or {}

    def size(self, key: str) -> int:
        """A count in the config, or 0."""
        value = self.decoder.get(key) or dig(self.config, key)
        return value if type(value) is int and 0 < value < 1 << 40 else 0

    @property
    def has_mtp(self) -> bool:
        return any(map(self.size, _MTP_KEYS)) and not self.lacks_mtp


def dig(config: Any, *keys: str) -> Any:
    for key in keys:
        config = config.get(key) if isinstance(config, Mapping) else None
    return config


def find_locally(reference: Reference, env: Mapping[str, str]) -> Checkpoint:
    folder = Path(reference.name)
    try:
        if folder.is_dir():
            if (folder / "params.json").exists() and not (folder / "config.json").exists():
                return Checkpoint()  # Mistral's format
            return _read_folder(folder)
        if folder.exists():
            return Checkpoint()  # a single file, such as GGUF
        if is_path(reference.name):
            hint = "; vLLM does not expand `~`" if reference.name.startswith("~") else ""
            return Checkpoint(missing=f"there is no folder {str(folder.absolute())!r}{hint}")
        return replace(_read_folder(_snapshot(reference, env)), missing=None)
    except (OSError, ValueError):
        return Checkpoint()


def _snapshot(reference: Reference, env: Mapping[str, str]) -> Path:
    cache = Path(env.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface"
    hub = Path(env.get("HF_HUB_CACHE") or Path(env.get("HF_HOME") or cache) / "hub")
    repository = hub.expanduser() / f"models--{reference.name.replace('/', '--')}"
    pointer = repository / "refs" / reference.revision
    commit = pointer.read_text().strip() if pointer.exists() else reference.revision
    return repository / "snapshots" / commit


def _read_folder(folder: Path) -> Checkpoint:
    found = _read(folder / "config.json")
    if found.config is None:
        return found
    index = _read(folder / "model.safetensors.index.json").config
    tensors = dig(index, "weight_map")
    shards = [folder / "model.safetensors"]
    if isinstance(tensors, dict) and tensors:
        shards = [folder / name for name in set(map(str, tensors.values()))]
        # MTP layers have a name of their own, or are numbered after the last layer.
        mtp = re.compile(rf"mtp|nextn|layers\.{found.size('num_hidden_layers')}\.")
        found = replace(found, lacks_mtp=not any(map(mtp.search, tensors)))
    if all(each.is_file() for each in shards):
        weights = sum(each.stat().st_size for each in shards)
    else:  # second best, since a quantizer may leave the figure of the model that it started from
        weights = dig(index, "metadata", "total_size")
    return replace(found, weights=_bytes(weights), bases=_bases(_card(folder / "README.md")))


def _card(path: Path) -> Any:
    """The YAML at the top of a model card."""
    with contextlib.suppress(OSError, ValueError, IndexError, yaml.YAMLError, RecursionError):
        with path.open("rb") as file:
            text = open_text(file.read(1 << 16), "replace").read()
        return yaml.safe_load(re.split(r"(?m)^---\s*$", text)[1])


def _bases(card: Any) -> tuple[str, ...]:
    named = dig(card, "base_model")
    listed = named if isinstance(named, list) else [named]
    return tuple(each for each in listed if isinstance(each, str))


def _bytes(value: Any) -> int | None:
    return int(value) if type(value) in (int, float) and 0 < value < 1e15 else None


def _read(path: Path) -> Checkpoint:
    try:
        with path.open("rb") as file:
            return Checkpoint(_parse(file.read(MAX_CONFIG_BYTES)))
    except FileNotFoundError:
        return Checkpoint(missing=f"{str(path.parent)!r} holds no config.json")
    except ValueError:
        return Checkpoint(missing=f"{str(path)!r} is not a JSON object")


def _parse(data: bytes) -> dict[str, Any]:
    try:
        config = json.loads(data)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(config, dict):
        raise ValueError("not an object")
    return config


def find_on_hub(references: Iterable[Reference]) -> dict[Reference, Checkpoint]:
    """Ask for all at once."""
    from huggingface_hub import constants, get_token, hf_hub_url

    names = {each for each in references if _HUB_NAME.fullmatch(each.name)}
    found = dict.fromkeys(names, Checkpoint(unchecked="the hub did not answer in time"))
    endpoint, token = os.environ.get("HF_ENDPOINT") or constants.ENDPOINT, get_token()

    def fetch(each: Reference) -> None:
        try:
            url = hf_hub_url(each.name, "config.json", revision=each.revision, endpoint=endpoint)
        except ValueError:
            found[each] = Checkpoint(missing=f"{each.name!r} is no folder, nor a name on the hub")
        else:
            found[each] = _download(url, token)
        if found[each].config is not None:
            listing = f"{each.name}/revision/{quote(each.revision, safe='')}?blobs=true"
            about = _download(f"{endpoint.rstrip('/')}/api/models/{listing}", token).config
            bases = _bases(dig(about, "cardData"))
            found[each] = replace(found[each], weights=_listed_weights(about), bases=bases)

    # Daemon threads, because no timeout covers a name lookup that hangs.
    threads = [threading.Thread(target=fetch, args=(each,), daemon=True) for each in names]
    deadline = time.monotonic() + HUB_TIMEOUT
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return dict(found)


def _listed_weights(about: Any) -> int | None:
    files = dig(about, "siblings")
    sizes = [
        _bytes(dig(file, "size")) or 0
        for file in (files if isinstance(files, list) else ())
        if _SHARD.fullmatch(str(dig(file, "rfilename")))
    ]
    return _bytes(sum(sizes) or dig(about, "safetensors", "totalFileSize"))  # mirrors list no sizes


def is_offline(env: Mapping[str, str]) -> bool:
    return env.get("HF_HUB_OFFLINE", "0").lower() in ("1", "true", "yes", "on")


def find(name: str) -> Checkpoint:
    """What is here, or else what the hub says, unless HF_HUB_OFFLINE is set."""
    here = find_locally(reference := Reference(name), os.environ)
    if here.weights or here.missing or os.path.exists(name):  # noqa: PTH110 (a long name raises)
        return here
    if is_offline(os.environ):
        return replace(here, unchecked="it is not downloaded, and HF_HUB_OFFLINE is set")
    there = find_on_hub([reference]).get(reference, here)
    return here if here.config and not there.config else there


def _download(url: str, token: str | None) -> Checkpoint:
    import httpx

    headers = {"authorization": f"Bearer {token}"} if token else {}
    try:
        reply = httpx.get(url, headers=headers, follow_redirects=True, timeout=HUB_TIMEOUT)
        if reply.status_code == 200:
            return Checkpoint(_parse(reply.content))
    except (httpx.HTTPError, ValueError) as error:
        return Checkpoint(unchecked=f"the hub gave no config ({type(error).__name__})")
    if reply.headers.get("x-error-code") in ("RepoNotFound", "RevisionNotFound"):
        return Checkpoint(missing="the hub has no such checkpoint, or it is private")
    if reply.status_code in (401, 403):
        return Checkpoint(unchecked="the hub won't show it: it is misspelt, or needs HF_TOKEN")
    return Checkpoint(unchecked=f"the hub answered {reply.status_code}")
