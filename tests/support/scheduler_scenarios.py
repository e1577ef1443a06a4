"""Runs in vLLM's environment, which has no pytest. Prints what happened in each scenario, as JSON.

Importing vLLM takes far longer than the scenarios do, so one process runs them all.
"""

import json
import os
import sys
import traceback
from types import SimpleNamespace
from unittest.mock import patch

import vllm
from vllm.config import CUDAGraphMode
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import RequestStatus

from engines.plugin import protocol
from engines.plugin import scheduler as plugin
from engines.plugin.graphs import SCHEDULE_KEY
from engines.plugin.install import capture_plan
from loadtests.plugin.stub import StubEngine, engine_config
from policies.lengths.rule import LengthRule

CLOCK = SimpleNamespace(now=0.0)
plugin.time = SimpleNamespace(perf_counter=lambda: CLOCK.now)


def ask(engine, **options):
    """As the route does it: through the engine core's utility call."""
    core = SimpleNamespace(scheduler=engine.scheduler)
    return json.loads(getattr(EngineCore, protocol.UTILITY)(core, json.dumps(options)))


def start(config, **options):
    engine = StubEngine(config, **options)

    def tick(output):  # flat up to 32 tokens, then rising with them
        CLOCK.now += max(0.008, 0.00025 * output.total_num_scheduled_tokens)

    engine.on_result = tick
    return engine


def with_graphs(config, max_tokens=512):
    compilation = config.compilation_config
    compilation.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    compilation.max_cudagraph_capture_size = max_tokens
    return config


def captured(is_async, slots=8, longest=7):
    """Launched as `draftgate plugin` says to."""
    plan = capture_plan(longest, slots)
    total, active = map(int, plan.flags[1::2])
    config = engine_config(is_async, total, longest, **{SCHEDULE_KEY: plan.schedule})
    config.scheduler_config.max_num_active_seqs = active
    return with_graphs(config)


def drive(engine, between=lambda number: None, most=3000):
    """Each step's drafted length, and the lengths that it verified by request."""
    steps = []
    while engine.busy and len(steps) < most:
        between(len(steps))
        output = engine.step()
        drafts = output.scheduled_spec_decode_tokens
        steps.append(
            {
                "drafted": output.num_spec_tokens_to_schedule,
                "verified": {n: len(drafts.get(n, ())) for n in output.num_scheduled_tokens},
                "preempted": len(output.preempted_req_ids or ()),
            }
        )
    return {"steps": steps, "made": engine.made, "status": ask(engine)[1]}


def follows_load(is_async):
    engine = start(captured(is_async, 64))
    engine.acceptance = 0.8
    engine.add("alone", 30, 3000)
    light = drive(engine, most=150)
    for number in range(80):
        engine.add(str(number), 30, 3000)
    return {"light": light, "heavy": drive(engine, most=90)}


def pins(is_async):
    engine = start(captured(is_async))
    for name in "abc":
        engine.add(name, 30, 200)
    plan = {5: 3, 10: 0, 15: 7, 20: None}
    return drive(engine, lambda step: step in plan and ask(engine, length=plan[step]))


def turmoil(is_async):
    """Too little memory, aborts, a grammar, and a length that changes every few steps."""
    engine = start(engine_config(is_async), blocks=28)
    for name in ("a", "b", "aborted", "c"):
        engine.add(name, 30, 150)
    engine.add("grammar", 30, 150, structured_outputs=StructuredOutputsParams(regex="a{400}"))

    def between(step):
        if step == 9:
            engine.scheduler.finish_requests("aborted", RequestStatus.FINISHED_ABORTED)
        if step % 3 == 0:
            ask(engine, length=(7, 0, None, 2, None, 5)[step // 3 % 6])

    result = drive(engine, between)
    steering = engine.scheduler.draftgate.steering
    return result | {"remembered": len(steering.control.rule._acceptance._hints)}


def _caps(config):
    engine = start(config)
    ask(engine, length=5)
    engine.add("free", 30, 400)
    engine.add("capped", 30, 40, extra_args={protocol.MAX_LENGTH: 2})
    odd = {protocol.MAX_LENGTH: "0", protocol.ACCEPTANCE: float("nan")}
    engine.add("odd", 30, 400, extra_args=odd)
    return drive(engine)


def caps_with_graphs(is_async):
    return _caps(captured(is_async))


def caps_without_graphs(is_async):
    return _caps(engine_config(is_async))


def caps_with_adaptive_verification(is_async):
    config = captured(is_async)
    config.speculative_config.enable_adaptive_verification = True
    return _caps(config)


def fixed_width(is_async):
    config = engine_config(is_async)
    config.speculative_config.method = "suffix"
    with patch.object(plugin, "_on_v2", lambda _: False):
        engine = start(config)
    ask(engine, length=2)
    engine.add("a", 30, 60)
    return drive(engine)


def _failing(is_async, method):
    engine = start(captured(is_async))
    ask(engine, length=None)
    engine.add("a", 30, 100)
    drive(engine, most=6)
    engine.add("b", 30, 100)
    with patch.object(LengthRule, method, side_effect=KeyError("a prompt's words")):
        return drive(engine) | {"pin": ask(engine, length=3)[0]}


def failing(is_async):
    methods = ("choose", "observe", "join", "leave", "step_times")
    return {method: _failing(is_async, method) for method in methods}


def hazards(is_async):
    def run(config):
        engine = start(config)
        engine.add("a", 30, 30)
        return drive(engine)

    def changed(section, **values):
        config = engine_config(is_async)
        vars(getattr(config, section)).update(values)
        return config

    results = {
        "data-parallel": run(changed("parallel_config", data_parallel_size=2)),
        "Data-parallel": run(changed("parallel_config", _data_parallel_master_port_list=[1])),
        "pipeline": run(changed("parallel_config", pipeline_parallel_size=2)),
        "capture schedule": run(with_graphs(engine_config(is_async))),
    }
    with patch.dict(os.environ, {protocol.TPOT_LIMIT: "50ms"}):
        results["tpot_limit"] = run(engine_config(is_async))
    with patch.object(plugin, "_OUTPUT_FIELDS", {"a_renamed_field"}):
        results["a_renamed_field"] = run(engine_config(is_async))

    stock = Scheduler.schedule

    def deaf(self, *args, **kwargs):
        self.dynamic_sd_lookup = None
        return stock(self, *args, **kwargs)

    with patch.object(Scheduler, "schedule", deaf):
        results["dynamic_sd_lookup"] = run(engine_config(is_async))
    for cause, on_v2 in (("V1 model runner", False), ("on a CPU", True)):
        engine = start(engine_config(is_async))
        hybrid = patch.object(type(engine.scheduler.vllm_config.model_config), "is_hybrid", True)
        with hybrid, patch.object(plugin, "_on_v2", return_value=on_v2):
            engine.scheduler.draftgate = plugin._Guard(engine.scheduler)
        engine.add("a", 30, 30)
        results[cause] = drive(engine)
    return results


def graphs():
    """0.35's own dispatcher, on vLLM's own capture sizes, for all that the plugin may choose."""
    from vllm.config.compilation import decode_cudagraph_capture_max_tokens
    from vllm.v1.worker.gpu import cudagraph_utils

    cudagraph_utils.get_pp_group = lambda: SimpleNamespace(is_first_rank=True, is_last_rank=True)
    cudagraph_utils.current_platform = SimpleNamespace(get_global_graph_pool=lambda: None)
    results = {}
    for name, config in {
        "8 slots, longest 7": captured(True, 8, 7),
        "64 slots, longest 3": captured(True, 64, 3),
        "64 slots, longest 15": captured(True, 64, 15),
        "default slots, longest 7": captured(True, None, 7),
        "hand-written": with_graphs(
            engine_config(True, 64, **{SCHEDULE_KEY: [[1, 8, 7], [9, 32, 3], [33, 64, 1]]})
        ),
    }.items():
        limits, compilation = config.scheduler_config, config.compilation_config
        compilation.max_cudagraph_capture_size = compilation.cudagraph_capture_sizes = None
        compilation.prefill_cudagraph_capture_token_sizes = None
        compilation.decode_cudagraph_capture_request_sizes = None
        compilation.max_prefill_cudagraph_capture_tokens = None
        compilation.max_decode_cudagraph_capture_requests = None
        with patch.object(config.model_config, "enforce_eager", False):
            config._set_cudagraph_sizes()
        widths = config.get_decode_cudagraph_query_lens(config.num_speculative_tokens + 1)
        manager = cudagraph_utils.CudaGraphManager(config, None, compilation.cudagraph_mode, widths)
        manager._graphs_captured = True
        allowed = start(config, blocks=100).scheduler.draftgate.steering._allowed
        results[name] = {"max_tokens": decode_cudagraph_capture_max_tokens(compilation)}
        results[name]["shapes"] = [
            [n, k, k in allowed[n], manager.dispatch(n, n * (k + 1), k + 1, 0, k + 1).cg_mode.name]
            for n in range(1, (limits.max_num_active_seqs or limits.max_num_seqs) + 1)
            for k in range(config.num_speculative_tokens + 1)
        ]
    return results


def attempt(scenario, *args):
    try:
        return scenario(*args)
    except Exception:
        return {"raised": traceback.format_exc()}


if __name__ == "__main__":
    scenarios = [follows_load, pins, turmoil, fixed_width, failing, hazards]
    scenarios += [caps_with_graphs, caps_without_graphs, caps_with_adaptive_verification]
    found = {"version": vllm.__version__}
    for kind in ("sync", "async"):
        found[kind] = {each.__name__: attempt(each, kind == "async") for each in scenarios}
    if vllm.__version__.startswith("0.35"):
        found["graphs"] = attempt(graphs)
    with open(sys.argv[1], "w") as file:  # noqa: PTH123
        json.dump(found, file)
