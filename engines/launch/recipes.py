"""Works out how to launch any model: from the catalog, from its base's recipe, or from its files.

Whatever is inferred or assumed is told to `note`.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from engines.launch import catalog, checkpoints, memory
from engines.launch.catalog import Method, Target
from engines.launch.checkpoints import Checkpoint, dig
from engines.launch.memory import Footprint, gb, loaded
from engines.launch.preflight import ERROR, nearest
from engines.launch.preflight.drafts import LENGTH, MODEL, Pairing, declared_method
from engines.launch.preflight.machine import this_machine
from policies.settings import PLAIN

Note = Callable[[str], None]

NEED_NO_CHECKPOINT = ("ngram", "mtp", "suffix")
_TAKE_CHECKPOINT = ("eagle3", "dflash", "dspark", "eagle", "mtp", "draft_model")
_REMOTE_CODE = "--trust-remote-code"
# Words after a base's name that make it another model: a size, a version, or another training.
_OTHER_MODEL = re.compile(r"\b(a?[\d.]+[bm]|distill|lite|base|thinking|vl|omni|embedding)\b")

# A pattern for "model_type name", and its reasoning and tool parsers. The first match holds.
PARSERS = (
    (r"\S+ .*r1-(distill|0528-qwen)", "deepseek_r1", None),
    (r"gpt_oss ", "openai_gptoss", "openai"),
    (r"gemma4", "gemma4", "gemma4"),
    (r"qwen3_5", "qwen3", "qwen3_xml"),
    (r"qwen3\S* .*coder", None, "qwen3_xml"),
    (r"qwen3\S* .*instruct", None, "hermes"),
    (r"qwen3", "qwen3", "hermes"),
    (r"qwen2", None, "hermes"),
    (r"llama4", None, "llama4_pythonic"),
    (r"llama .*llama-?3", None, "llama3_json"),
    (r"mi(s|x|nis)tral", None, "mistral"),
    (r"kimi_k2|\S+ .*kimi-k2", "kimi_k2", "kimi_k2"),
    (r"deepseek_v32 ", "deepseek_v3", "deepseek_v32"),
    (r"deepseek_v4 ", "deepseek_v4", "deepseek_v4"),
    (r"deepseek_v3 .*v3\.1", "deepseek_v3", "deepseek_v31"),
    (r"deepseek_v3 .*r1", "deepseek_r1", "deepseek_v3"),
    (r"deepseek_v3 ", None, "deepseek_v3"),
    (r"glm4_moe\S* .*4\.7", "glm45", "glm47"),
    (r"glm4_moe", "glm45", "glm45"),
    (r"minimax_m2", "minimax_m2", "minimax_m2"),
    (r"minimax_m3", "minimax_m3", "minimax_m3"),
)


class RecipeError(Exception):
    pass


def resolve(
    model: str,
    note: Note,
    method: str | None = None,
    draft_model: str | None = None,
    gpus: int | None = None,
) -> Target:
    """With `method` among its methods, and that one first if it has a `draft_model`.

    `gpus` is the user's word on those of one engine. Raises RecipeError.
    """
    known = catalog.listed(model)
    files = Checkpoint() if known else checkpoints.find(model)
    recipe = catalog.recipe(model) if known else _derived(model, files, note)
    draft = checkpoints.find(draft_model) if draft_model else Checkpoint()
    if draft_model:
        own = _drafting(recipe, files, method, draft_model, draft, note)
        others = [each for each in recipe.methods if each.name != own.name]
        recipe = replace(recipe, methods=(own, *others))
    elif method and method != PLAIN and not recipe.method(method):
        recipe = replace(recipe, methods=(*recipe.methods, _bare(recipe, files, method, note)))
    if files.weights:
        return _sized(recipe, Footprint(files, loaded(files) + loaded(draft)), gpus, note)
    if not known:
        why = files.missing or files.unchecked or "no safetensors weights were found"
        assumed = "" if gpus else f" An engine gets {recipe.gpus} GPU(s), which may be too few."
        note(f"the size of {model} is unknown: {why}.{assumed}")
    elif gpus and gpus < recipe.gpus:
        note(f"the catalog gives each engine {recipe.gpus} GPUs; it may not fit fewer")
    return replace(recipe, gpus=gpus or recipe.gpus)


def base_of(model: str, files: Checkpoint) -> Target | None:
    """The known target that `model` was quantized or fine-tuned from, by its card or its name."""
    for name in (*files.bases, str(dig(files.config, "_name_or_path") or "")):
        if found := catalog.listed(name):
            return found
    own = Path(model).name.lower().replace("_", "-")
    known = (catalog.TARGETS | catalog.UNMEASURED).values()
    for target in sorted(known, key=lambda each: -len(Path(each.model).name)):
        before, name, after = f"-{own}-".partition(f"-{Path(target.model).name.lower()}-")
        if name and not _OTHER_MODEL.search(f"{before} {after}"):
            return target
    return None


def _derived(model: str, files: Checkpoint, note: Note) -> Target:
    if base := base_of(model, files):
        note(
            f"{model} is taken for a variant of {base.model}, and gets its flags and drafters. "
            "A fine-tuned model may accept fewer of their drafts."
        )
        if _REMOTE_CODE in base.args:
            note(f"{base.model} needs {_REMOTE_CODE}. Add it if you trust {model} to run code.")
        methods = [
            each for each in base.methods if each.checkpoint or files.has_mtp or not files.config
        ]
        args = tuple(each for each in base.args if each != _REMOTE_CODE)
        drafters = tuple(methods) or (catalog.NGRAM,)
        return replace(
            base, model=model, methods=drafters, args=args, weights=None, base=base.model
        )
    close = None if files.config else nearest(model, catalog.TARGETS | catalog.UNMEASURED, 0.85)
    hint = f" Did you mean {close}?" if close else ""
    if not files.has_mtp:
        note(f"no drafter is known for {model}; name one with --draft-model.{hint}")
    methods = [_native_mtp(files) if files.has_mtp else catalog.NGRAM]
    return Target(model, 1, tuple(methods), _parser_args(model, files, note))


def _parser_args(model: str, files: Checkpoint, note: Note) -> tuple[str, ...]:
    subject = f"{dig(files.config, 'model_type')} {Path(model).name}".lower()
    found = [parsers for pattern, *parsers in PARSERS if re.match(pattern, subject)]
    if not found or not files.config:
        note("no tool or reasoning parser was chosen; if the model has one, add its flag")
        return ()
    args = catalog.parser_args(*found[0])
    note(f"by its architecture and name, it gets {' '.join(args)}")
    return args


def _native_mtp(files: Checkpoint) -> Method:
    is_latent = files.size("kv_lora_rank") or not files.config  # which TRITON_ATTN can't run
    return Method("mtp", options={} if is_latent else catalog.DRAFT_ATTENTION)


def _bare(recipe: Target, files: Checkpoint, name: str, note: Note) -> Method:
    """A method that the recipe lacks, and for which no checkpoint was named."""
    if name not in NEED_NO_CHECKPOINT:
        cause = f"there is no recipe for --method {name!r} with {recipe.model}"
    elif name != "mtp":
        return catalog.bare_method(name)
    elif catalog.listed(recipe.model) or (files.config and not files.has_mtp):
        cause = f"{recipe.model} has no MTP layers"
    else:
        if not files.config:
            note(f"whether {recipe.model} has MTP layers was not checked")
        return _native_mtp(files)
    listed = ", ".join(dict.fromkeys([*(each.name for each in recipe.methods), "ngram", PLAIN]))
    raise RecipeError(f"{cause}; name a checkpoint with --draft-model, or use: {listed}")


def _drafting(
    recipe: Target, files: Checkpoint, name: str | None, drafter: str, draft: Checkpoint, note: Note
) -> Method:
    """The method of a user's own checkpoint, with the lengths that it can draft."""
    by_name = declared_method({"architectures": Path(drafter).name.replace("-3", "3")})
    if not (name := name or declared_method(draft.config or {}) or by_name):
        raise RecipeError(f"add --method, since {drafter} doesn't say which it is for")
    if name not in _TAKE_CHECKPOINT:
        raise RecipeError(f"--draft-model goes with --method {', '.join(_TAKE_CHECKPOINT)}")
    is_latent = draft.size("kv_lora_rank") or name == "draft_model" or not this_machine().rocm
    options = {} if is_latent else catalog.DRAFT_ATTENTION
    method = replace(catalog.bare_method(name), checkpoint=drafter, options=options)
    findings = {}
    for length in method.lengths:
        launch = replace(recipe.launch(Path()), setting=method.setting(length))
        findings[length] = list(Pairing(launch, files, draft).check())
    lengths = [n for n, found in findings.items() if all(each.key != LENGTH for each in found)]
    for finding in (each for each in findings[method.lengths[0]] if each.key == MODEL):
        if finding.level == ERROR:
            raise RecipeError(f"--draft-model {drafter}: {finding.message}")
        note(f"--draft-model: {finding.message}")
    return replace(method, lengths=tuple(lengths) or (1,))


def _sized(recipe: Target, footprint: Footprint, gpus: int | None, note: Note) -> Target:
    each = this_machine().gpu_memory or memory.MI300X
    size = f"the weights of {recipe.model} take {gb(footprint.weights)}"
    if not (gpus := gpus or footprint.gpus(each)):
        raise RecipeError(
            f"{size}, more than {memory.HOST_GPUS} GPUs of {gb(each)} hold. Serve a quantized "
            "copy, or run it on several hosts: docs/guides/kubernetes.md shows how to attach it."
        )
    tokens = footprint.kv_tokens(gpus, each * memory.USABLE - memory.WORKSPACE)
    cache = f", which leaves a KV cache of about {round(tokens, -3):,.0f} tokens"
    if tokens <= 0 or not footprint.kv_per_token(gpus):
        cache = "" if tokens > 0 else ", which they may not fit"
    note(f"{size}. An engine gets {gpus} GPU(s) of {gb(each)}{cache}.")
    args = recipe.args
    if 0 < tokens < footprint.context and "--max-model-len" not in args:
        note(f"that is less than its context of {footprint.context:,}, so vLLM will shorten that")
        args += ("--max-model-len", "auto")
    return replace(recipe, gpus=gpus, args=args)
