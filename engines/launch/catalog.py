"""Recipes for known targets: GPUs, flags and draft checkpoints.

`TARGETS` have published measurements, and `UNMEASURED` only published drafters.
The former follow the launch commands of the source in `engines.published`, with these changes.
A target has one set of flags, whatever its method, so that only the setting differs within a pool.
Drafters get Triton attention: with ROCm's default, acceptance is reported to fall under load.
Every target parses tool calls, and none quantizes its all-reduce, which would change its output.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from engines import published
from engines.launch.command import Launch
from policies.requests import canonical_name
from policies.settings import PLAIN, Setting

SEQUENTIAL_LENGTHS = (1, 2, 3, 4, 5, 6, 7)  # each token costs the drafter one more pass
BLOCK_LENGTHS = (3, 7, 11, 15)  # the drafter fills a block in one pass
NGRAM_LENGTHS = (3, 5, 8)
BLOCK_METHODS = ("dflash", "dspark")

ROCM_ENV = {"VLLM_ROCM_USE_AITER": "1"}  # AMD's own kernels
DRAFT_ATTENTION = {"attention_backend": "TRITON_ATTN"}

_METHODS = {
    name.replace("_", ""): name
    for name in ("eagle3", "dflash", "dspark", "ngram", "ngram_gpu", "draft_model", "gemma4_mtp")
} | dict.fromkeys(("none", "off", "baseline"), PLAIN)
_GEMMA4_MTP = "gemma4_mtp"


@dataclass(frozen=True, slots=True)
class Method:
    """One way for a target to speculate."""

    name: str  # vLLM's `method`
    checkpoint: str | None = None  # None: nothing to load beside the target
    lengths: tuple[int, ...] = SEQUENTIAL_LENGTHS  # those worth trying
    max_length: int | None = None  # None: the drafter sets no limit
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)  # more of its config

    def setting(self, length: int) -> Setting:
        config = {"method": self.name, "model": self.checkpoint, "num_speculative_tokens": length}
        return Setting.from_config(config | dict(self.options))


NGRAM = Method("ngram", None, NGRAM_LENGTHS, None, {"prompt_lookup_min": 2, "prompt_lookup_max": 4})


@dataclass(frozen=True, slots=True)
class Target:
    model: str
    gpus: int  # for one engine
    methods: tuple[Method, ...]
    args: tuple[str, ...] = ()  # for every engine; tensor parallelism follows from its GPUs
    env: Mapping[str, str] = field(default_factory=lambda: dict(ROCM_ENV), hash=False)
    hardware: str = "MI300X"
    weights: int | None = None  # bytes, about: its parameters at their precision
    base: str | None = None  # the known target that it is a variant of

    def method(self, name: str) -> Method | None:
        """The method of that name, as vLLM or the published rows spell it."""
        return next((each for each in self.methods if each.name == launched_method(name)), None)

    def launch(self, log: Path) -> Launch:
        """A plain engine on the first GPUs."""
        gpus = tuple(range(self.gpus))
        return Launch(PLAIN, self.model, log, args=self.args, env=self.env, gpus=gpus)

    def speedups(self) -> dict[Setting, float]:
        """Each published setting's speedup, averaged over the data sets, best first.

        A variant has those of its base.
        """
        known = find(self.base or self.model) or self
        return {
            method.setting(length): speedup
            for (name, length), speedup in published.mean_speedups(known.model).items()
            if (method := self.method(name)) and method == known.method(name)
        }


def find(model: str) -> Target | None:
    """A measured target by its name, the part after the slash, or a folder so named."""
    return _among(TARGETS, model)


def listed(model: str) -> Target | None:
    """The same, measured or not."""
    return _among(TARGETS | UNMEASURED, model)


def _among(targets: Mapping[str, Target], model: str) -> Target | None:
    wanted = model.strip().rstrip("/").lower()
    if is_path(wanted):
        wanted = wanted.rpartition("/")[2]
    for name, target in targets.items():
        if wanted in (name.lower(), name.lower().partition("/")[2]):
            return target
    return None


def generic(model: str, gpus: int = 1) -> Target:
    """A recipe for any other model: n-gram lookup needs no draft checkpoint."""
    return Target(model, gpus, (NGRAM,))


def recipe(model: str) -> Target:
    """The recipe to launch `model` with. A folder stays the model, whatever recipe it gets."""
    target = listed(model) or generic(model)
    return replace(target, model=model) if is_path(model) else target


def bare_method(name: str) -> Method:
    """A method for which no recipe names a checkpoint."""
    lengths = BLOCK_LENGTHS if name in BLOCK_METHODS else SEQUENTIAL_LENGTHS
    return NGRAM if name == NGRAM.name else Method(name, lengths=lengths)


def is_path(checkpoint: str) -> bool:
    """Whether it can only be a folder. A hub's names have at most one slash, and none in front."""
    return checkpoint.startswith(("/", ".", "~")) or (
        checkpoint.rstrip("/").count("/") > 1 and "://" not in checkpoint
    )


def canonical_method(text: str) -> str:
    """vLLM's spelling of a method, so that `EAGLE-3` is `eagle3`. Unknown ones are kept."""
    name = canonical_name(text)
    return _METHODS.get(name.replace("_", ""), name)


def launched_method(name: str) -> str:
    """vLLM's `method` for a method as published: `gemma4_mtp` is `mtp`."""
    return "mtp" if name == _GEMMA4_MTP else name


def published_method(model: str, name: str) -> str:
    """The name under which a method of this model was published: Gemma's `mtp` is `gemma4_mtp`."""
    target = find(model)
    is_gemma = target is not None and _GEMMA4_MTP in published.methods(target.model)
    return _GEMMA4_MTP if name == "mtp" and is_gemma else name


def _mtp(assistant: str | None = None, **options: str) -> Method:
    return Method("mtp", assistant, options=DRAFT_ATTENTION | options)


def _eagle3(checkpoint: str) -> Method:
    return Method("eagle3", checkpoint, options=DRAFT_ATTENTION)


def _block(name: str, checkpoint: str) -> Method:
    # A block of 16 holds 15 proposals. Every checkpoint here was also measured at that length.
    return Method(name, checkpoint, BLOCK_LENGTHS, max(BLOCK_LENGTHS), DRAFT_ATTENTION)


def parser_args(reasoning: str | None, tools: str | None) -> tuple[str, ...]:
    return (
        *(("--reasoning-parser", reasoning) if reasoning else ()),
        *(("--enable-auto-tool-choice", "--tool-call-parser", tools) if tools else ()),
    )


def _args(reasoning: str, tools: str, more: str) -> tuple[str, ...]:
    return (*more.split(), *parser_args(reasoning, tools))


_GEMMA_ARGS = _args(
    "gemma4",
    "gemma4",
    "--language-model-only --max-model-len 32768 --max-num-batched-tokens 16384 "
    "--attention-backend TRITON_ATTN --gpu-memory-utilization 0.8",
)
_QWEN_ARGS = _args("qwen3", "qwen3_xml", "--max-num-batched-tokens 32768")

TARGETS = {
    target.model: target
    for target in (
        Target(
            "google/gemma-4-26B-A4B-it",
            2,
            (
                _mtp("google/gemma-4-26B-A4B-it-assistant"),
                _eagle3("RedHatAI/gemma-4-26B-A4B-it-speculator.eagle3"),
                _block("dflash", "z-lab/gemma-4-26B-A4B-it-DFlash"),
            ),
            _GEMMA_ARGS,
        ),
        Target(
            "google/gemma-4-31B-it",
            2,
            (
                _mtp("google/gemma-4-31B-it-assistant"),
                _eagle3("RedHatAI/gemma-4-31B-it-speculator.eagle3"),
                _block("dflash", "z-lab/gemma-4-31B-it-DFlash"),
                _block("dspark", "RedHatAI/gemma-4-31B-it-speculator.dspark"),
            ),
            _GEMMA_ARGS,
        ),
        Target(
            "Qwen/Qwen3-8B",
            1,
            (
                _eagle3("RedHatAI/Qwen3-8B-Thinking-speculator.eagle3"),
                _block("dflash", "z-lab/Qwen3-8B-DFlash-b16"),
                _block("dspark", "deepseek-ai/dspark_qwen3_8b_block7"),
            ),
            _args(
                "qwen3", "hermes", "--max-num-batched-tokens 16384 --gpu-memory-utilization 0.85"
            ),
        ),
        Target(
            "Qwen/Qwen3.5-27B",
            2,
            (_mtp(), _block("dflash", "z-lab/Qwen3.5-27B-DFlash")),
            _QWEN_ARGS,
        ),
        Target(
            "Qwen/Qwen3.5-122B-A10B",
            4,
            (_mtp(), _block("dflash", "z-lab/Qwen3.5-122B-A10B-DFlash")),
            _QWEN_ARGS,
        ),
        Target(
            "Qwen/Qwen3.6-27B",
            2,
            (_mtp(), _block("dflash", "z-lab/Qwen3.6-27B-DFlash")),
            _QWEN_ARGS,
        ),
        Target(
            "Qwen/Qwen3.6-35B-A3B",
            2,
            (_mtp(moe_backend="triton"), _block("dflash", "z-lab/Qwen3.6-35B-A3B-DFlash")),
            _args("qwen3", "qwen3_xml", "--max-num-batched-tokens 16384 --mm-encoder-tp-mode data"),
        ),
        Target(
            "moonshotai/Kimi-K2.5",
            4,
            (
                # This drafter uses latent attention (MLA), which TRITON_ATTN does not implement.
                Method("eagle3", "lightseekorg/kimi-k2.5-eagle3-mla"),
                _block("dflash", "z-lab/Kimi-K2.5-DFlash"),
            ),
            _args("kimi_k2", "kimi_k2", "--trust-remote-code --language-model-only"),
        ),
        Target(
            "MiniMaxAI/MiniMax-M3-MXFP8",
            8,
            (_eagle3("Inferact/MiniMax-M3-EAGLE3"),),
            _args(
                "minimax_m3",
                "minimax_m3",
                "--language-model-only --block-size 128 --attention-backend TRITON_ATTN "
                "--attention-config.indexer_kv_dtype fp8 --linear-backend emulation",
            ),
            ROCM_ENV | {"VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS": "1"},
            hardware="MI355X",
        ),
    )
}


def _unmeasured(
    model: str, gb: int, gpus: int, parsers: tuple[str | None, str | None], *methods: Method
) -> tuple[str, Target]:
    return model, Target(model, gpus, methods, parser_args(*parsers), weights=gb * 10**9)


def _speculator(name: str) -> Method:
    return _eagle3(f"RedHatAI/{name}-speculator.eagle3")


def _dflash(checkpoint: str, lengths: tuple[int, ...] = (3, 7)) -> Method:
    """Some blocks hold only 7 proposals."""
    return Method("dflash", checkpoint, lengths, None, DRAFT_ATTENTION)


_LLAMA, _GPT_OSS = (None, "llama3_json"), ("openai_gptoss", "openai")
_QWEN3, _QWEN3_INSTRUCT = ("qwen3", "hermes"), (None, "hermes")
_MLA_MTP = Method("mtp")  # latent attention, which TRITON_ATTN does not implement

# The drafters are named in the READMEs of vllm-project/speculators, z-lab/dflash and EAGLE, and the
# parsers in vLLM's page on tool calling.
UNMEASURED = dict(
    [
        _unmeasured(
            "meta-llama/Llama-3.1-8B-Instruct", 16, 1, _LLAMA,
            _speculator("Llama-3.1-8B-Instruct"),
            _dflash("z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
        ),
        _unmeasured(
            "meta-llama/Llama-3.3-70B-Instruct", 140, 2, _LLAMA,
            _speculator("Llama-3.3-70B-Instruct"),
        ),
        _unmeasured(
            "openai/gpt-oss-20b", 13, 1, _GPT_OSS,
            _speculator("gpt-oss-20b"), _dflash("z-lab/gpt-oss-20b-DFlash"),
        ),
        _unmeasured(
            "openai/gpt-oss-120b", 65, 1, _GPT_OSS,
            _speculator("gpt-oss-120b"), _dflash("z-lab/gpt-oss-120b-DFlash"),
        ),
        _unmeasured(
            "Qwen/Qwen3-4B", 8, 1, _QWEN3, _dflash("z-lab/Qwen3-4B-DFlash-b16", BLOCK_LENGTHS)
        ),
        _unmeasured("Qwen/Qwen3-14B", 29, 1, _QWEN3, _speculator("Qwen3-14B")),
        _unmeasured("Qwen/Qwen3-32B", 65, 1, _QWEN3, _speculator("Qwen3-32B")),
        _unmeasured(
            "Qwen/Qwen3-30B-A3B-Instruct-2507", 61, 1, _QWEN3_INSTRUCT,
            _speculator("Qwen3-30B-A3B-Instruct-2507"),
        ),
        _unmeasured("Qwen/Qwen3-235B-A22B", 470, 4, _QWEN3, _speculator("Qwen3-235B-A22B")),
        _unmeasured(
            "Qwen/Qwen3-235B-A22B-Instruct-2507", 470, 4, _QWEN3_INSTRUCT,
            _speculator("Qwen3-235B-A22B-Instruct-2507"),
        ),
        _unmeasured(
            "deepseek-ai/DeepSeek-R1-Distill-Llama-8B", 16, 1, ("deepseek_r1", None),
            _eagle3("yuhuili/EAGLE3-DeepSeek-R1-Distill-LLaMA-8B"),
        ),
        _unmeasured("deepseek-ai/DeepSeek-V3", 671, 8, (None, "deepseek_v3"), _MLA_MTP),
        _unmeasured("deepseek-ai/DeepSeek-V3.1", 671, 8, ("deepseek_v3", "deepseek_v31"), _MLA_MTP),
        _unmeasured("deepseek-ai/DeepSeek-R1", 671, 8, ("deepseek_r1", "deepseek_v3"), _MLA_MTP),
    ]
)  # fmt: skip
