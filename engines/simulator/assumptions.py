"""Everything that the simulator assumes. What was measured is in `engines.published`.

docs/reference/simulator.md gives the working behind each figure.
"""

from dataclasses import dataclass
from enum import StrEnum

from engines.published import Measurement


class CurveKind(StrEnum):
    BENT = "bent"  # from the GPU's bandwidth and compute and the target's shape
    LINE = "line"


@dataclass(frozen=True, slots=True)
class Assumptions:
    sweep: tuple[Measurement, ...] = ()  # a user's own, in place of the published figures

    # The source states no concurrency, so its figures are taken to hold at this load.
    published_batch: int = 32
    published_context: int = 400  # tokens a sequence

    curve: CurveKind = CurveKind.BENT
    load_factor: float = 1.0  # scales what tokens and context cost, on either curve
    no_graph_overhead: float = 0.14  # of an idle plain step; reported for vLLM's piecewise graphs

    # The straight line, in shares of an idle plain step. `token_cost` is fitted to the fall of
    # EAGLE-3's speedup from batch 1 to 128 in figure 1 of arXiv 2601.11580 (Qwen3-8B, H100).
    token_cost: float = 0.0025  # for each token verified or prefilled
    context_cost: float = 5e-6  # for each token of KV cache read; from Qwen3-8B's bytes a token
    drafter_prefill: float = 1.05  # a draft model reads the prompt too

    # Factors on the chance that the next draft token is accepted, from the mean of math and code.
    chat: float = 0.80  # between MiniMax-M3 with EAGLE-3 (AMD) and Qwen3.6 with DSpark (Red Hat)
    tool_use: float = 0.87  # Qwen3.6 with DSpark
    non_english: float = 0.68  # halves the gain of EAGLE-3, whose vocabulary is small (SPEED-Bench)
    hot: float = 0.90  # a guess
    request_spread: float = 0.5  # a third of requests are easier, a third harder; a guess

    # n-gram: (share of steps with a draft, chance that its next token is accepted). Between the
    # same H100 figure and SmolLM2 on CPU vLLM.
    ngram_copying: tuple[float, float] = (0.75, 0.85)
    ngram_chat: tuple[float, float] = (0.18, 0.50)
    ngram_other: tuple[float, float] = (0.25, 0.55)
    ngram_overhead: float = 0.03  # of an idle plain step

    idle_drafter_overhead: float = 0.15  # the least at length 0; 7 to 22% is reported for vLLM

    batch_limit: int = 256
    step_tokens: int = 16_384  # `--max-num-batched-tokens` of the published Gemma runs
    kv_capacity: int = 500_000  # tokens, on a plain engine
    drafter_memory: float = 0.10  # the share of that which a draft model takes

    timing_noise: float = 0.03  # the standard deviation of the log of each reported time


DEFAULT = Assumptions()
LINE = Assumptions(curve=CurveKind.LINE)
