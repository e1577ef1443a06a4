"""Two specialist drafters on real CPU engines: does the gateway find out which is for what?

    python -m loadtests.drafters FOLDER

It captures math and code, trains an EAGLE-3 drafter on each, and serves prompts that neither has
seen. The gateway is told nothing of the drafters' workloads. Run it again to reuse the drafters.
"""

import argparse
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from random import Random

import httpx

from loadtests.drafters import rig
from loadtests.drafters.prompts import prompts
from policies.requests import CODE, MATH

_WORKLOADS = (MATH, CODE)
_LENGTH = 3
_WINDOW = 20  # a workload's latest requests, of which the goal's share must go to its specialist
_GOAL = 0.8
_NEW_WEIGHTS = "--draft-attn-impl sdpa --draft-vocab-size 2048"

Case = tuple[str, str]  # a workload, and a prompt of it


def specialists(folder: Path, samples: int, epochs: int) -> list[rig.Json]:
    capture = {"directory": "traffic", "sample": 1}
    config = rig.policy(folder, [{"name": "a"}, {"name": "b"}], capture=capture)
    if not (done := folder / "captured").exists():
        with rig.gateway(config) as http:
            rig.ask(http, [text for _, text in cases(0, samples)], 64)
        done.touch()

    def engine(workload: str) -> rig.Json:
        flags = ("--workload", workload, "--from-scratch", "--epochs", epochs)
        drafter = rig.train(folder / workload, config, *flags, trainer=_NEW_WEIGHTS)
        return {"name": workload, "speculative": drafter | {"num_speculative_tokens": _LENGTH}}

    with ThreadPoolExecutor() as threads:
        return list(threads.map(engine, _WORKLOADS))


def cases(first: int, count: int) -> list[Case]:
    found = [(w, text) for w in _WORKLOADS for text in islice(prompts(w), first, first + count)]
    Random(0).shuffle(found)
    return found


def serve(folder: Path, pool: list[rig.Json], policy: str, sent: list[Case], users: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # so that it starts with nothing learned
    with rig.gateway(rig.policy(folder, pool, routing={"policy": policy})) as http:
        for engine in rig.engines(http).values():  # a first request is slow
            with httpx.Client(base_url=engine["url"], timeout=600, trust_env=False) as direct:
                rig.ask(direct, ["Hello"], 1)
        replies = rig.ask(http, [text for _, text in sent], users)
    served = [each.headers["x-draftgate-engine"] for each in replies]
    rows = list(zip([workload for workload, _ in sent], served, replies, strict=True))

    print(f"\n{policy}: {1 / rig.acceptance_length(replies):.3f} steps a token")
    print("| workload | on the math drafter | on the code drafter | to its own | goal met after |")
    print("|---|--:|--:|--:|--:|")
    for workload in _WORKLOADS:
        cells = [workload]
        for name in _WORKLOADS:
            own = [reply for *pair, reply in rows if pair == [workload, name]]
            cells.append(f"{rig.acceptance_length(own):.2f} of {len(own)}" if own else "")
        hits = [(at, to == workload) for at, (w, to, _) in enumerate(rows, 1) if w == workload]
        cells.append(f"{sum(hit for _, hit in hits) / len(hits):.0%}")
        print(f"| {' | '.join(cells)} | {_first_met(hits) or 'never'} |", flush=True)


def _first_met(hits: list[tuple[int, bool]]) -> int | None:
    """Requests of either workload, up to the end of the first window that meets the goal."""
    for end in range(_WINDOW, len(hits) + 1):
        if sum(hit for _, hit in hits[end - _WINDOW : end]) >= _GOAL * _WINDOW:
            return hits[end - 1][0]
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--samples", type=int, default=300, help="of each workload, to train on")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--requests", type=int, default=150, help="of each, for each policy")
    parser.add_argument("--users", type=int, default=8)
    flags = parser.parse_args()
    if flags.samples + flags.requests > 5000:
        parser.error("a workload has only about 5,000 prompts")
    pool = specialists(flags.folder.resolve(), flags.samples, flags.epochs)
    held_out = cases(flags.samples, flags.requests)
    for policy in ("least_load", "adaptive"):
        serve(flags.folder.resolve() / policy, pool, policy, held_out, flags.users)


if __name__ == "__main__":
    main()
