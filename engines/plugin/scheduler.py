"""The plugin's side in vLLM's engine core: a scheduler that asks the rule for each step's length.

It wraps two methods of vLLM's own scheduler, `schedule` and `update_from_output`, and pulls two
levers. `dynamic_sd_lookup`, vLLM's table of lengths by batch size, sets how much is drafted in a
step. `request.spec_token_ids` sets how much of a request's draft is verified in the next.

An exception in a scheduler kills the engine. So all of the plugin's work is in `_Steering`, and
the first error in it gives scheduling back to vLLM for good.
"""

import json
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import fields
from importlib import import_module
from itertools import repeat
from operator import attrgetter, countOf
from typing import Any

from vllm.logger import init_logger

from engines.plugin import protocol
from engines.plugin.graphs import SCHEDULE_KEY, Graphs, is_capture_schedule
from policies.lengths.control import LengthControl, fixed_status
from policies.lengths.rule import FOLLOWED, StepResult, draft_lengths

log = init_logger("vllm.draftgate")  # only loggers under `vllm` reach the engine's log

# Drafters of the V1 model runner that take a shorter length. In 0.32 suffix and ngram_gpu crash
# on one, and a block drafter would be run at a width that it was not trained for.
_SHORTEN_ON_V1 = {"ngram", "eagle", "eagle3", "mtp", "draft_model"}
_OUTPUT_FIELDS = {
    "num_spec_tokens_to_schedule",
    "scheduled_spec_decode_tokens",
    "num_scheduled_tokens",
    "total_num_scheduled_tokens",
    "scheduled_new_reqs",
    "finished_req_ids",
}
_MAX_IN_FLIGHT = 64  # steps scheduled and not yet returned; vLLM keeps 2
_computed = attrgetter("num_computed_tokens")


class _StandAside(Exception):
    """The plugin can't work on this engine. The message says why."""


class LiveLengthScheduler:
    """For `vllm serve --scheduler-cls`. It builds on the class that vLLM would have used."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        stock = _stock_class(kwargs["vllm_config"] if "vllm_config" in kwargs else args[0])
        return type(f"Live{stock.__name__}", (_Hooks, stock), {})(*args, **kwargs)


def _stock_class(config: Any) -> Any:
    kind = "Async" if config.scheduler_config.async_scheduling else ""
    if getattr(config, "diffusion_config", None) is not None:
        module, name = "diffusion_scheduler", f"Diffusion{kind}Scheduler"
    else:
        module, name = "async_scheduler" if kind else "scheduler", f"{kind}Scheduler"
    return getattr(import_module(f"vllm.v1.core.sched.{module}"), name)


class _Hooks:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.draftgate = _Guard(self)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self.draftgate.run(_Steering.before_schedule)
        output = super().schedule(*args, **kwargs)  # type: ignore[misc]
        self.draftgate.run(_Steering.after_schedule, output)
        return output

    def update_from_output(self, *args: Any, **kwargs: Any) -> Any:
        self.draftgate.run(_Steering.before_update, *args, **kwargs)
        outputs = super().update_from_output(*args, **kwargs)  # type: ignore[misc]
        self.draftgate.run(_Steering.after_update)
        return outputs


class _Guard:
    """Runs the plugin's work until some of it fails."""

    def __init__(self, scheduler: Any) -> None:
        self.steering: _Steering | None = None
        self._scheduler = scheduler
        self._stock_lookup = getattr(scheduler, "dynamic_sd_lookup", None)
        self._reason = ""
        try:
            core = import_module("vllm.v1.engine.core").EngineCore
            setattr(core, protocol.UTILITY, _answer_utility_call)
            schedule = getattr(scheduler.vllm_config.speculative_config, SCHEDULE_KEY, None)
            if schedule and is_capture_schedule(schedule, scheduler.num_spec_tokens):
                self._stock_lookup = None  # it is no policy to fall back on
            self.steering = _Steering(scheduler)
            log.info("draftgate: live draft lengths %s", self.steering.control.rule.lengths)
        except Exception as error:
            self._stand_aside(error)

    def run(self, work: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.steering:
            try:
                work(self.steering, *args, **kwargs)
            except Exception as error:
                self._stand_aside(error)

    def answer(self, body: str) -> tuple[int, dict[str, Any]]:
        try:
            return protocol.answer(body, self._status, self._configure)
        except Exception as error:
            self._stand_aside(error)
            return protocol.answer(body, self._status, self._configure)

    def _status(self) -> dict[str, Any]:
        if self.steering:
            return self.steering.control.status()
        return fixed_status(self._reason, getattr(self._scheduler, "num_spec_tokens", 0))

    def _configure(self, options: dict[str, Any]) -> None:
        assert self.steering
        self.steering.control.configure(options)
        log.info("draftgate: set %s", json.dumps(options))

    def _stand_aside(self, error: Exception) -> None:
        expected = isinstance(error, _StandAside)
        # An error's own message could quote a request, so only the engine's log gets it.
        self._reason = str(error) if expected else f"the plugin failed with {type(error).__name__}"
        self.steering = None
        self._scheduler.dynamic_sd_lookup = self._stock_lookup
        log.warning("draftgate: the draft length is fixed: %s", self._reason, exc_info=not expected)


def _answer_utility_call(core: Any, body: str) -> str:
    return json.dumps(core.scheduler.draftgate.answer(body))


class _Steering:
    def __init__(self, scheduler: Any) -> None:
        _check(scheduler)
        config = scheduler.vllm_config
        self._scheduler = scheduler
        self._graphs = _graphs(scheduler)
        self.control = LengthControl(sorted(self._graphs.widest))
        try:
            self.control.configure(protocol.options_from(os.environ))
        except ValueError as error:
            raise _StandAside(f"in the LIVE_LENGTH variables, {str(error).rstrip('.')}") from None
        speculative = config.speculative_config
        self._shortens = _on_v2(config) or (
            speculative.method in _SHORTEN_ON_V1
            and not getattr(speculative, "parallel_drafting", False)
        )
        sizes = range(config.scheduler_config.max_num_seqs + 1)
        self._allowed = [self._graphs.lengths(batch) for batch in sizes]
        self._lookups = {length: [length] * len(sizes) for length in self.control.rule.lengths}
        self._caps: dict[str, int] = {}  # by request
        self._length = self._drafted = scheduler.num_spec_tokens  # chosen, and asked of vLLM
        self._context = self._began = self._ended = 0.0
        self._in_flight: dict[int, tuple[float, int, float]] = {}  # start, length and context
        self._returned: tuple[float, int, float, dict[tuple[int, int], int], int] | None = None
        self._followed = 0

    def before_schedule(self) -> None:
        self._began = time.perf_counter()
        running = self._scheduler.running
        batch = len(running)
        allowed, verified = self._allowed[min(batch, len(self._allowed) - 1)], self._length
        if self._caps:
            allowed = self._apply_caps(running, allowed)
        if verified not in allowed:
            verified = max((each for each in allowed if each < verified), default=verified)
        if verified < self._drafted:
            _trim(running, verified)
        self._context = sum(map(_computed, running)) / batch if batch else self._context
        self._length = self.control.choose(batch, self._context, allowed)
        self._drafted = self._length if self._shortens else self._scheduler.num_spec_tokens
        self._scheduler.dynamic_sd_lookup = self._lookups[self._drafted]

    def _apply_caps(self, running: list[Any], allowed: tuple[int, ...]) -> tuple[int, ...]:
        """A cap always holds. Where trimming one request would cost the graph, it holds all."""
        capped = [
            (each, self._caps[each.request_id]) for each in running if each.request_id in self._caps
        ]
        if not capped:
            return allowed
        caps = [cap for _, cap in capped]
        if not self._graphs.may_be_ragged(len(running)):
            limit = min(caps)
        elif len(capped) == len(running):
            limit = max(caps)
        else:
            limit = allowed[-1]
        for request, cap in capped:
            _trim([request], cap)
        return tuple(each for each in allowed if each <= limit) or self.control.rule.lengths[:1]

    def after_schedule(self, output: Any) -> None:
        rule = self.control.rule
        for request_id in output.finished_req_ids:
            rule.leave(request_id)
            self._caps.pop(request_id, None)
        for new in output.scheduled_new_reqs:
            acceptance, cap = protocol.hints(getattr(new.sampling_params, "extra_args", None))
            rule.join(new.req_id, acceptance)
            if cap is not None and cap < rule.lengths[-1]:
                self._caps[new.req_id] = cap
        if not output.total_num_scheduled_tokens:
            return
        if output.num_spec_tokens_to_schedule != self._drafted:
            raise _StandAside("this vLLM does not take its draft length from `dynamic_sd_lookup`")
        if len(self._in_flight) >= _MAX_IN_FLIGHT:
            raise _StandAside("this vLLM does not hand its steps to `update_from_output`")
        self._in_flight[id(output)] = self._began, self._length, self._context

    def before_update(
        self, scheduler_output: Any, model_runner_output: Any, *_: Any, **__: Any
    ) -> None:
        """Count before vLLM does, since it cuts the tokens of a request that has ended."""
        self._returned = None
        scheduled = self._in_flight.pop(id(scheduler_output), None)
        if scheduled is None:
            return
        drafts = scheduler_output.scheduled_spec_decode_tokens
        ids, sampled = model_runner_output.req_ids, model_runner_output.sampled_token_ids or ()
        outcomes: dict[tuple[int, int], int] = {}
        if drafts:
            # No Python runs for each request: this is most of the plugin's cost in a large batch.
            verified = map(len, map(drafts.get, ids, repeat(())))
            counts = Counter(zip(verified, map(len, sampled), strict=False))
            outcomes = {(k, made - 1): n for (k, made), n in counts.items() if k and made}
            if self.control.rule.follows_requests:
                self._follow(ids, sampled, drafts)
        tokens = scheduler_output.num_scheduled_tokens
        if len(drafts) < len(tokens) and (undrafted := countOf(tokens.values(), 1)):
            outcomes[0, 0] = undrafted
        decoded = sum([(k + 1) * requests for (k, _), requests in outcomes.items()])
        self._returned = *scheduled, outcomes, scheduler_output.total_num_scheduled_tokens - decoded

    def _follow(self, ids: list[str], sampled: Any, drafts: dict[str, list[int]]) -> None:
        self._followed += FOLLOWED
        for turn in range(self._followed, self._followed + min(FOLLOWED, len(sampled))):
            index = turn % len(sampled)
            if ids[index] in drafts:
                self.control.rule.observe_request(ids[index], len(sampled[index]) > 1)

    def after_update(self) -> None:
        if self._returned is None:
            return
        began, length, context, outcomes, prefill = self._returned
        # Under async scheduling a step is scheduled early, and starts when the one before ends.
        began, self._ended = max(began, self._ended), time.perf_counter()
        self.control.observe(StepResult(self._ended - began, length, outcomes, context, prefill))


def _trim(requests: list[Any], length: int) -> None:
    for request in requests:
        if len(request.spec_token_ids) > length:
            # A new list: under async scheduling all requests share one.
            request.spec_token_ids = request.spec_token_ids[:length]


def _on_v2(config: Any) -> bool:
    return bool(getattr(config, "use_v2_model_runner", True))  # 0.35 has no other


def _check(scheduler: Any) -> None:
    output = import_module("vllm.v1.core.sched.output").SchedulerOutput
    missing = _OUTPUT_FIELDS - {field.name for field in fields(output)}
    wanted = ("dynamic_sd_lookup", "num_spec_tokens", "running", "vllm_config")
    missing |= {name for name in wanted if not hasattr(scheduler, name)}
    if missing:
        raise _StandAside(f"this vLLM's scheduler has no {', '.join(sorted(missing))}")
    config = scheduler.vllm_config
    if getattr(config, "diffusion_config", None) is not None:
        raise _StandAside("a diffusion model has a scheduler of its own")
    if config.speculative_config is None or not scheduler.num_spec_tokens:
        raise _StandAside("the engine does not speculate")
    parallel = config.parallel_config
    # A dense model's ranks are each told that they are alone, but keep the ports of their group.
    if parallel.data_parallel_size > 1 or getattr(parallel, "_data_parallel_master_port_list", ()):
        raise _StandAside("data-parallel ranks that chose their lengths apart could deadlock")
    if parallel.pipeline_parallel_size > 1:
        raise _StandAside("under pipeline parallelism steps overlap, and can't be timed")
    if config.model_config.is_hybrid and not _on_v2(config):
        raise _StandAside(
            "on the V1 model runner, a step with no drafts can corrupt a hybrid model's state"
        )
    if config.model_config.is_hybrid and config.device_config.device_type == "cpu":
        raise _StandAside("on a CPU, a shorter draft can corrupt a hybrid model's state")


def _graphs(scheduler: Any) -> Graphs:
    config, longest = scheduler.vllm_config, scheduler.num_spec_tokens
    compilation, slots = config.compilation_config, config.scheduler_config.max_num_seqs
    mode = compilation.cudagraph_mode
    ragged = getattr(config.speculative_config, "enable_adaptive_verification", False)
    if ragged or not mode or not mode.has_full_cudagraphs():
        return Graphs(dict.fromkeys(draft_lengths(longest), slots), max_tokens=0)
    lookup = scheduler.dynamic_sd_lookup or [longest] * (slots + 1)
    widest = {length: batch for batch, length in enumerate(lookup) if batch}
    if len(widest) < 2 or longest not in widest:
        raise _StandAside(
            f"only length {max(widest)} has graphs; give the speculative config "
            f"a capture schedule in {SCHEDULE_KEY}, as `draftgate plugin` prints it"
        )
    max_tokens = compilation.max_cudagraph_capture_size
    decode_tokens = getattr(compilation, "max_decode_cudagraph_capture_tokens", None)
    return Graphs(widest, min(max_tokens, decode_tokens or max_tokens))
