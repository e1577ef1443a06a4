"""How long an engine will be busy with the prompts that it has been sent.

A TTFT limit is broken by a few very long prompts, whose tokens cost several times as much as a
short one's. A line through the step times can't show that, so prompts are timed by their size.
"""

from typing import NamedTuple

from policies.estimation.acceptance import Mean

_HORIZON = 20  # prompts of one size
_UNHINDERED = 0.2  # of a TTFT: the most that others' prompts may have added, if it is to count


class Prefill(NamedTuple):
    tokens: float  # that are not cached
    sent: float
    backlog: float  # seconds that it was expected to wait,
    seconds: float  # and to take


class Prefills:
    def __init__(self) -> None:
        self.until = 0.0
        self._rates: dict[int, Mean] = {}  # seconds a token, by the size's power of two

    def seconds(self, tokens: float) -> float:
        """No token costs more than one of a longer prompt, whose time is the more exact."""
        if not (rates := self._rates):
            return 0.0
        size = min(int(tokens).bit_length(), max(rates))
        return tokens * min(rate.value for known, rate in rates.items() if known >= size)

    def backlog(self, now: float) -> float:
        return max(self.until - now, 0.0)

    def add(self, tokens: float, now: float) -> Prefill:
        prefill = Prefill(tokens, now, self.backlog(now), self.seconds(tokens))
        self.until = now + prefill.backlog + prefill.seconds
        return prefill

    def end(self, prefill: Prefill, measured: float, now: float) -> None:
        """Its request has ended, perhaps before it was prefilled. `measured` is 0 if unknown."""
        tokens, sent, backlog, seconds = prefill
        self.until -= min(max(sent + backlog + seconds - now, 0.0), seconds)
        if tokens >= 1 and backlog < _UNHINDERED * measured:
            rate = self._rates.setdefault(int(tokens).bit_length(), Mean())
            rate.add(measured / tokens, 1.0, _HORIZON)
