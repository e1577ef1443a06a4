"""Stands in for the `vllm` command where a test is about processes, not about answers.

Like vLLM, it has a child that outlives it. It prints its arguments and environment to its log.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

COMMAND = [sys.executable, __file__]


async def serve(arguments):
    from tests.support.scripted import ScriptedEngine, as_vllm, hang

    engine = ScriptedEngine(hang if "--mute" in arguments else as_vllm, model=arguments[1])
    engine.port = int(arguments[arguments.index("--port") + 1])
    await engine.start()
    await asyncio.sleep(float(os.environ.get("FAKE_LIFE", 600)))
    sys.exit("Error in the request with the prompt: my diagnosis")


def main(arguments):
    if arguments == ["--version"]:
        print("INFO 12-25 [importing.py] Triton 3.1.0 is not installed")
        print(os.environ.get("FAKE_VERSION", "0.32.0+cpu"))
    elif "--help=all" in arguments:
        print(os.environ.get("FAKE_HELP", ""))
    else:
        child = subprocess.Popen(["/bin/sh", "-c", "trap '' TERM; sleep 600"])
        seen = {"argv": arguments, "env": dict(os.environ), "child": child.pid}
        print(json.dumps(seen), flush=True)
        if "--fail" in arguments:
            sys.exit("\x1b[31mValueError: the drafter does not fit\x1b[0m")
        if "--hang" in arguments:
            time.sleep(600)
        if "--unknown" in arguments:
            sys.exit("vllm: error: unrecognized arguments: --unknown")
        sys.path.insert(0, str(Path(__file__).parent.parent.parent))
        asyncio.run(serve(arguments))


if __name__ == "__main__":
    main(sys.argv[1:])
