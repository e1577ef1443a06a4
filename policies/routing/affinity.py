"""Which engines are likely to hold which starts of prompts in their prefix caches."""

from policies.estimation.load import Load
from policies.requests import Prefixes

GENERATION = 25_000  # prefixes; two generations are kept, about 20 MB in all
_MOST_HOLDERS = 256  # of a prefix; chosen, as more are caches of engines that have restarted
_RETRIES = 2  # chosen: so many branches may be one user's retries, and more make a prefix shared
_BLOCK = 16  # tokens; vLLM caches nothing shorter


class Holders(dict[int, float]):
    """For each cache that saw a prefix, the tokens it had written by then."""

    __slots__ = ("branches",)
    branches: int  # how often prompts went separate ways from here


Matches = list[tuple[int, Holders]]  # (tokens, holders), longest first


class Affinity:
    """A bounded memory of prefixes. One that goes unused for a whole generation is dropped."""

    def __init__(self) -> None:
        self._young: dict[int, Holders] = {}
        self._old: dict[int, Holders] = {}

    def __len__(self) -> int:
        return len(self._young) + len(self._old)

    def find(self, prefixes: Prefixes) -> Matches:
        young, old = self._young, self._old
        return [
            (tokens, holders)
            for digest, tokens in reversed(prefixes)
            if (holders := young.get(digest) or old.get(digest))
        ]

    def record(self, prefixes: Prefixes, load: Load) -> None:
        young = self._young
        for digest, tokens in prefixes:
            if tokens < _BLOCK:
                continue
            holders = young.get(digest)
            if holders is None:
                holders = self._old.pop(digest, None)
                if holders is None:
                    holders = Holders()
                    holders.branches = 0
                young[digest] = holders
            holders[load.cache] = load.written
            if len(holders) > _MOST_HOLDERS:
                del holders[min(holders)]
        if len(young) >= GENERATION:
            self._young, self._old = {}, young


def cached_tokens(matches: Matches, load: Load) -> tuple[float, float]:
    """The tokens that an engine has cached, and the tokens that it should not be charged for.

    The second is larger for a prefix that many prompts share, such as a system prompt: loading it
    on one more engine serves all that follow, so one request pays only its share.
    """
    cached = shared = 0.0
    for tokens, holders in matches:
        written = holders.get(load.cache)
        if written is not None and load.written - written < load.cache_size:
            cached = tokens * load.hit_rate
            break
        if not shared and holders.branches > _RETRIES:
            shared, branches = tokens, holders.branches
    if shared:
        return cached, shared - (shared - cached) / branches
    return cached, cached
