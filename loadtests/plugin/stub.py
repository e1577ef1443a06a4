"""vLLM's real scheduler, with a stub in place of the model. It runs in vLLM's own environment.

The CPU build of vLLM has only sync scheduling and no graphs, and 0.35 has no CPU build at all.
This drives what a GPU would run, in the order of vLLM's engine core.
"""

import inspect
import time
from collections import deque
from collections.abc import Callable
from functools import cache
from random import Random
from typing import Any

import torch
from vllm import SamplingParams
from vllm import config as configs
from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from engines.plugin import protocol

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # only its config and its tokenizer are read
TOKEN, WRONG_TOKEN = 81, 82  # "a", which is all that the stub says, and "b"
_BLOCK = 16  # tokens

type(current_platform).check_and_update_config = classmethod(lambda *_: None)  # no kernel runs


@cache
def _model_config() -> Any:
    return configs.ModelConfig(model=MODEL, dtype="float32", max_model_len=8192, enforce_eager=True)


def engine_config(
    is_async: bool, slots: int = 8, longest: int = 7, plugin: bool = True, **speculative: Any
) -> Any:
    model = _model_config()
    config = configs.VllmConfig(
        model_config=model,
        device_config=configs.DeviceConfig("cpu"),
        cache_config=configs.CacheConfig(block_size=_BLOCK, enable_prefix_caching=False),
        scheduler_config=configs.SchedulerConfig(
            max_num_seqs=slots,
            max_num_batched_tokens=8192,
            max_model_len=8192,
            is_encoder_decoder=False,
            scheduler_cls=protocol.SCHEDULER if plugin else None,
        ),
        speculative_config=configs.SpeculativeConfig(
            method="ngram",
            num_speculative_tokens=longest,
            target_model_config=model,
            target_parallel_config=configs.ParallelConfig(),
            **speculative,
        ),
    )
    config.scheduler_config.async_scheduling = is_async  # the CPU platform turns it off
    return config


def _cache_config(blocks: int) -> Any:
    kind = getattr(caches, "FullAttentionSpec", caches.AttentionSpec)
    spec = kind(block_size=_BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
    if hasattr(caches, "KVCacheGroupSpec"):
        group = caches.KVCacheGroupSpec(["layer"], spec)
    else:
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        group = caches.KVCacheGroup.from_layers({"layer": FullAttentionManager.layer_config(spec)})
    return caches.KVCacheConfig(num_blocks=blocks, kv_cache_tensors=[], kv_cache_groups=[group])


class StubEngine:
    def __init__(self, config: Any, blocks: int = 50_000) -> None:
        config.cache_config.num_gpu_blocks = blocks
        self.grammars = StructuredOutputManager(config)
        kind = config.scheduler_config.get_scheduler_cls()
        stats = "collect_stats" if _takes(Scheduler, "collect_stats") else "log_stats"
        self.scheduler = kind(
            vllm_config=config,
            kv_cache_config=_cache_config(blocks),
            structured_output_manager=self.grammars,
            block_size=_BLOCK,
            hash_block_size=_BLOCK,
            **{stats: True},
        )
        self.acceptance = 0.7  # of each draft token
        self.on_result: Callable[[Any], None] = lambda output: None  # as a step's result returns
        self.made: dict[str, int] = {}  # tokens, by request
        self.cpu = 0.0  # seconds in the scheduler
        self._lag = int(config.scheduler_config.async_scheduling)
        self._in_flight: deque[tuple[Any, Any]] = deque()
        self._rng = Random(0)
        self._indexed = _takes(ModelRunnerOutput, "req_id_to_index")

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.has_requests() or self._in_flight)

    def add(self, name: str, prompt_tokens: int, max_tokens: int, **sampling: Any) -> None:
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **sampling)
        request = Request(name, [TOKEN] * prompt_tokens, params, None)
        if request.use_structured_output:
            params.structured_outputs._backend = "xgrammar"
            self.grammars.grammar_init(request)
            while not request.structured_output_request.is_grammar_ready:
                time.sleep(0.01)
        self.made[name] = 0
        self._timed(self.scheduler.add_request, request)

    def step(self) -> Any:
        """Schedule one step, and return vLLM's SchedulerOutput."""
        output = self._timed(self.scheduler.schedule)
        names, drafts = list(output.num_scheduled_tokens), output.scheduled_spec_decode_tokens
        chunks = {name for name in names if self.scheduler.requests[name].is_prefill_chunk}
        if self._lag and output.pending_structured_output_tokens:
            self._return_results(0)
            held = {name: self._draft(len(draft)) for name, draft in drafts.items()}
            self.scheduler.update_draft_token_ids_in_output(_as_drafts(held), output)
        self.scheduler.get_grammar_bitmask(output)
        sampled = [[] if name in chunks else self._verify(drafts.get(name, [])) for name in names]
        index = {"req_id_to_index": {n: i for i, n in enumerate(names)}} if self._indexed else {}
        result = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, **index)
        self._in_flight.append((output, result))
        self._return_results(self._lag if names else 0)
        if not self._lag:
            made = {name: self._draft(output.num_spec_tokens_to_schedule) for name in names}
            self._timed(self.scheduler.update_draft_token_ids, _as_drafts(made))
        return output

    def _draft(self, length: int) -> list[int]:
        return [self._guess() for _ in range(length)]

    def _guess(self) -> int:
        return TOKEN if self._rng.random() < self.acceptance else WRONG_TOKEN

    def _verify(self, draft: list[int]) -> list[int]:
        sampled = [TOKEN]
        for token in draft:
            # Under async scheduling the worker holds the draft, and the scheduler has placeholders.
            if (self._guess() if self._lag and draft[0] == -1 else token) != TOKEN:
                break
            sampled.append(TOKEN)
        return sampled

    def _return_results(self, keep: int) -> None:
        while len(self._in_flight) > keep:
            output, result = self._in_flight.popleft()
            self.on_result(output)
            for client in self._timed(self.scheduler.update_from_output, output, result).values():
                for each in client.outputs:
                    self.made[each.request_id] += len(each.new_token_ids)

    def _timed(self, call: Callable[..., Any], *args: Any) -> Any:
        start = time.thread_time()
        result = call(*args)
        self.cpu += time.thread_time() - start
        return result


def _as_drafts(drafts: dict[str, list[int]]) -> Any:
    return DraftTokenIds(list(drafts), list(drafts.values()))


def _takes(kind: type, parameter: str) -> bool:
    return parameter in inspect.signature(kind).parameters
