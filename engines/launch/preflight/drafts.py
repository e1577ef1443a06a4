"""Checks that a draft checkpoint exists, suits its target and method, and can draft that far."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.launch import catalog
from engines.launch.checkpoints import Checkpoint, dig, is_offline
from engines.launch.command import Launch
from engines.launch.preflight import ERROR, NOTE, WARNING, Finding, Level, nearest
from engines.launch.preflight.machine import runs_vllm
from policies.settings import INFERRED

_NEED_CHECKPOINT = ("eagle", "eagle3", "dflash", "draft_model", "medusa", "mlp_speculator")
_NEED_LENGTH = ("ngram", "ngram_gpu", "draft_model")  # no checkpoint of theirs has a default
_READ_HIDDEN_STATES = ("eagle3", *catalog.BLOCK_METHODS)
_WITHOUT_MTP = ("Qwen/Qwen3-8B",)  # vLLM has no MTP model for this architecture
_BLOCK_IN_NAME = re.compile(r"[-_](?:b|block)(\d{1,2})$", re.IGNORECASE)
MODEL = ("speculative", "model")
LENGTH = ("speculative", "num_speculative_tokens")

# Each draft checkpoint of the catalog, in lower case, with its target and method.
_KNOWN = {
    method.checkpoint.lower(): (target, method)
    for target in (catalog.TARGETS | catalog.UNMEASURED).values()
    for method in target.methods
    if method.checkpoint
}


@dataclass(frozen=True, slots=True)
class Pairing:
    """An engine's target and drafter, with whatever was found of each."""

    launch: Launch
    target: Checkpoint
    draft: Checkpoint

    def check(self) -> Iterator[Finding]:
        setting = self.launch.setting
        if self.target.missing:
            yield self._absent(("model",), self.target.missing)
        if setting.method in _NEED_LENGTH and not setting.length:
            yield self._say(ERROR, LENGTH, f"missing; {setting.method} has no default, so add it")
        if setting.drafter and setting.drafter != "ngram":
            yield from self._check_presence(setting.drafter)
            mismatch = self._catalog_mismatch() if self._known else self._config_mismatch()
            yield from [mismatch] if mismatch else self._check_length()
        elif setting.speculates:
            yield from self._check_no_drafter()

    @property
    def _method(self) -> str:
        name = self.launch.setting.method
        if name == INFERRED and self._known:
            return self._known[1].name
        return "mtp" if name.endswith("_mtp") else name

    @property
    def _known(self) -> tuple[catalog.Target, catalog.Method] | None:
        name = (self.launch.setting.drafter or "").lower().rstrip("/")
        if catalog.is_path(name):
            name = next((each for each in _KNOWN if Path(each).name == Path(name).name), name)
        return _KNOWN.get(name)

    @property
    def _fix(self) -> str:
        target = catalog.listed(self.launch.model)
        if target and (method := target.method(self._method)):
            return f"use `model: {method.checkpoint}`" if method.checkpoint else "remove `model`"
        return f"name a {self._method} checkpoint that was trained for {self.launch.model}"

    def _say(self, level: Level, key: tuple[str, ...], message: str) -> Finding:
        return Finding(level, self.launch.name, key, message)

    def _absent(self, key: tuple[str, ...], why: str) -> Finding:
        if runs_vllm(self.launch):
            return self._say(ERROR, key, f"{why}; correct the name, or download it")
        return self._say(WARNING, key, f"{why}, unless `launch.command` sees other files")

    def _check_no_drafter(self) -> Iterator[Finding]:
        method, target = self._method, catalog.find(self.launch.model)
        config = self.launch.setting.to_config() or {}
        # vLLM 0.35 also looks for a drafter in a subfolder of the target.
        if "subfolder" in config or _is_folder(Path(self.launch.model, method)):
            return
        recipe = target.method(method) if target else None
        if method in _NEED_CHECKPOINT or (recipe and recipe.checkpoint):
            yield self._say(ERROR, MODEL, f"{method} needs a draft checkpoint; {self._fix}")
        elif method == "mtp" and target and target.model in _WITHOUT_MTP:
            others = ", ".join(each.name for each in target.methods)
            message = f"{target.model} has no MTP layers; use one of: {others}, ngram"
            yield self._say(ERROR, ("speculative", "method"), message)
        elif method == "mtp" and self.target.config and not self.target.has_mtp:
            # Only a warning, since a few architectures declare theirs in other ways.
            cause = "its config or its weight index shows no MTP layers"
            yield self._say(WARNING, ("speculative", "method"), f"{cause}; use another method")
        elif method == "dspark":
            message = f"few targets ship DSpark weights of their own; otherwise {self._fix}"
            yield self._say(ERROR if target else WARNING, MODEL, message)

    def _check_presence(self, drafter: str) -> Iterator[Finding]:
        if self.draft.missing:
            yield self._absent(MODEL, self.draft.missing)
        elif self.draft.config is not None or self._known or _is_folder(Path(drafter)):
            return
        elif is_offline(self.launch.env):
            yield self._absent(MODEL, f"{drafter!r} is not downloaded, and HF_HUB_OFFLINE is set")
        elif close := nearest(drafter, [m.checkpoint or "" for _, m in _KNOWN.values()], 0.93):
            yield self._say(WARNING, MODEL, f"{drafter!r} is unknown; did you mean `{close}`?")
        else:
            why = self.draft.unchecked or "it is not on this machine; `check --online` asks the hub"
            yield self._say(NOTE, MODEL, f"{drafter!r} was not checked: {why}")

    def _catalog_mismatch(self) -> Finding | None:
        assert self._known is not None
        (owner, method), drafter = self._known, self.launch.setting.drafter
        target = catalog.find(self.launch.model)
        if method.name != self._method:
            fix = f"set `method: {method.name}`, or {self._fix}"
            return self._say(ERROR, MODEL, f"{drafter} is a checkpoint for {method.name}; {fix}")
        cause = f"{drafter} drafts for {owner.model}, not {self.launch.model}"
        if target and target is not owner:
            return self._say(ERROR, MODEL, f"{cause}; {self._fix}")
        if any(catalog.listed(base) is owner for base in self.target.bases):
            return None
        # A fine-tuned or quantized copy of the target can use its drafter.
        if not target and Path(owner.model).name.lower() not in self.launch.model.lower():
            warning = self._say(
                WARNING, MODEL, f"{cause}; unless yours derives from it, {self._fix}"
            )
            return self._config_mismatch() or warning
        return None

    def _config_mismatch(self) -> Finding | None:
        draft, target, method = self.draft.config or {}, self.target.config or {}, self._method
        declared = declared_method(draft)
        if declared and method not in (declared, INFERRED):
            message = f"this is a checkpoint for {declared}; set `method: {declared}`"
            return self._say(ERROR, MODEL, f"{message}, or {self._fix}")
        verifier = dig(draft, "speculators_config", "verifier", "name_or_path")
        trained_for, ours = catalog.find(str(verifier)), catalog.find(self.launch.model)
        if trained_for and ours and trained_for is not ours:
            return self._say(ERROR, MODEL, f"it was trained for {trained_for.model}; {self._fix}")
        for what, theirs, own in self._dimensions(draft, target.get("text_config") or target):
            if type(theirs) is int and type(own) is int and theirs != own:
                message = f"it is made for a target with {what} {theirs}, and this one has {own}"
                return self._say(ERROR, MODEL, f"{message}; {self._fix}")
        return None

    def _dimensions(self, draft: Mapping[str, Any], target: Any) -> Iterator[tuple[str, Any, Any]]:
        width = dig(draft, "target_hidden_size") or dig(draft, "backbone_hidden_size")
        if self._method in _READ_HIDDEN_STATES:
            layer = draft.get("transformer_layer_config") or draft
            width = width or dig(layer, "hidden_size")
            depth = draft.get("num_target_layers")
            yield "a layer count of", depth, dig(target, "num_hidden_layers")
        yield "a hidden size of", width, dig(target, "hidden_size")
        config = self.launch.setting.to_config() or {}
        if self._method == "draft_model" and not config.get("use_heterogeneous_vocab"):
            words = dig(draft.get("text_config") or draft, "vocab_size")
            yield "a vocabulary of", words, dig(target, "vocab_size")

    def _check_length(self) -> Iterator[Finding]:
        if self._method not in catalog.BLOCK_METHODS:
            return
        length, block = self.launch.setting.length, self._block_size()
        published = self._known[1].max_length if self._known else None
        trained = block and block - (not self._anchor_drafts())
        limit = max(trained or 0, published or 0)
        if limit and length > limit:
            cause = f"this checkpoint proposes at most {limit} tokens"
            yield self._say(ERROR, LENGTH, f"{length} is beyond the block size: {cause}; lower it")
        elif trained and length > trained:
            message = (
                f"{length} is beyond the block size, which holds {trained} tokens; the published "
                f"runs went up to {published} all the same, so measure it with `draftgate sweep`"
            )
            yield self._say(WARNING, LENGTH, message)
        elif not limit and length >= 16:
            message = "the block size is unknown, and the usual block of 16 holds 15 tokens"
            yield self._say(WARNING, LENGTH, message)

    def _block_size(self) -> int | None:
        draft = self.draft.config
        found = dig(draft, "dflash_config", "block_size") or dig(draft, "block_size")
        if type(found := found or dig(draft, "dspark_block_size")) is int:
            return found
        named = _BLOCK_IN_NAME.search((self.launch.setting.drafter or "").rstrip("/"))
        return int(named[1]) if named else None

    def _anchor_drafts(self) -> bool:
        """Whether a block's first slot proposes a token too. The defaults are vLLM's."""
        draft = self.draft.config
        for section in (dig(draft, "dflash_config"), draft):
            if (said := dig(section, "sample_from_anchor")) is not None:
                return bool(said)
        return self._method == "dspark" and not dig(draft, "speculators_model_type")


def declared_method(config: Mapping[str, Any]) -> str | None:
    described = str(config.get("speculators_model_type") or config.get("architectures")).lower()
    named = [method for method in _READ_HIDDEN_STATES if method in described]
    return named[0] if len(named) == 1 else None


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError:
        return False
