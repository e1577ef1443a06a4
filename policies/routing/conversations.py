"""An agent's conversation drafts much as it did in its last turn, where drafts are looked up in it.

A turn is known by the hash of its whole prompt, which is among the prefixes of the next.
"""

from collections import OrderedDict

from policies.estimation.engines import Engine
from policies.estimation.observations import Observation
from policies.requests import Prefixes

MEMORY = 0.5  # the power of its last surprise; loadtests/agent_turns.py measures the choice
MAX_TURNS = 25_000  # about 4 MB
_LEAST_TOKENS = 16  # a shorter answer says too little
_MOST_SURPRISE = 4.0


def looks_up_drafts(engine: Engine) -> bool:
    return engine.setting is not None and engine.setting.method.startswith("ngram")


class RecentTurns:
    def __init__(self) -> None:
        self._factors: OrderedDict[int, float] = OrderedDict()

    def factor(self, prefixes: Prefixes) -> float:
        """The steps to expect of this conversation, over those of its workload and traits."""
        known = self._factors
        return next((known[digest] for digest, _ in reversed(prefixes) if digest in known), 1.0)

    def learn(self, engine: Engine, seen: Observation) -> None:
        """Call it before the engine learns the same."""
        if not (seen.steps and seen.prefixes and seen.output_tokens >= _LEAST_TOKENS):
            return
        if not looks_up_drafts(engine) or engine.is_nominal:
            return
        usual, _ = engine.estimates.steps_per_token.expect(seen.workload, seen.traits, 0.0)
        if usual:
            surprise = seen.steps / (seen.output_tokens - 1) / usual
            surprise = min(max(surprise, 1 / _MOST_SURPRISE), _MOST_SURPRISE)
            self._factors[seen.prefixes[-1][0]] = surprise**MEMORY
            if len(self._factors) > MAX_TURNS:
                self._factors.popitem(last=False)
