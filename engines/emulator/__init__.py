"""A simulated engine that speaks HTTP as vLLM 0.32 does. No model runs, and its text means nothing.

As a process it takes vLLM's command line and ignores flags that it doesn't know, so a policy file
can say `launch: {command: python -m engines.emulator}`:

    python -m engines.emulator serve Qwen/Qwen3-8B --port 8001 \\
        --speculative-config '{"method": "dflash", "num_speculative_tokens": 7}' \\
        --enable-per-request-metrics --per-request-spec-decode-metrics summary

Its own flags are `--time-scale` (0.1 runs ten times as fast), `--target` (whose published figures
to use, where MODEL has none) and `--startup-delay`. In process, where feedback is on by default:

    from engines.emulator.options import Options
    from engines.emulator.server import emulate

    async with emulate(Options("Qwen/Qwen3-8B", Setting("dflash", 7), time_scale=0.1)) as engine:
        engine.url
        engine.simulated.health = 0.1  # acceptance collapses; `slowdown = 2` doubles each step

`POST /emulator` with `{"health": 0.1, "slowdown": 2}` does the same to a process.

Acceptance follows what a request truly is, which its sender states in a body field that vLLM
ignores. Every key is optional:

    "simulated": {"workload": "code", "copies": true, "lang": "de", "output_tokens": 100}

Without a workload, a request with tools is `tool_use` and any other is `chat`. Without a length,
one is drawn from the prompt's hash, with a median of 250 tokens. A greedy answer depends on the
request alone, never on the setting.
"""
