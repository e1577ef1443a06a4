"""Who goes next, and who is turned away, while every engine is full.

Priorities go in order, lowest number first. Within one, the key that has been served the fewest
tokens since it began to wait goes next, as in the Virtual Token Counter (Sheng et al., OSDI 2024).
A key's own requests go in order of arrival.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")

PASSES = 19  # turns before a lower priority gets one; so it has a twentieth of them at least


@dataclass(slots=True, eq=False)
class _Line(Generic[T]):
    """The waiting requests of one key at one priority."""

    priority: int
    key: str | None
    served: float  # tokens
    places: dict[T, int] = field(default_factory=dict)  # the number that each drew on arrival

    @property
    def head(self) -> int:
        return next(iter(self.places.values()))


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self._lines: dict[tuple[int, str | None], _Line[T]] = {}
        self._line_of: dict[T, _Line[T]] = {}
        self._numbers = count()
        self._passes = 0  # turns since one went to the line that had waited longest

    def __len__(self) -> int:
        return len(self._line_of)

    def __contains__(self, item: T) -> bool:
        return item in self._line_of

    def add(self, item: T, priority: int, key: str | None) -> None:
        line = self._lines.get((priority, key))
        if line is None:  # time spent away earns nothing
            peers = (each.served for each in self._lines.values() if each.priority == priority)
            line = self._lines[priority, key] = _Line(priority, key, min(peers, default=0.0))
        line.places[item] = next(self._numbers)
        self._line_of[item] = line

    def discard(self, item: T) -> None:
        if line := self._line_of.pop(item, None):
            del line.places[item]
            if not line.places:
                del self._lines[line.priority, line.key]

    def in_order(self) -> Iterator[tuple[T, bool]]:
        """Each waiter, and whether it is owed a turn. Begin again after any change."""
        lines = sorted(
            self._lines.values(), key=lambda each: (each.priority, each.served, each.head)
        )
        if lines and self._passes >= PASSES and (passed := self._passed_over(lines[0].priority)):
            yield next(iter(passed.places)), True
        for line in lines:
            for item in line.places:
                yield item, False

    def serve(self, item: T, tokens: float) -> None:
        """Note its turn, and the tokens that it is expected to take. `discard` it next."""
        line = self._line_of[item]
        line.served += tokens
        self._passes = self._passes + 1 if self._is_ahead(line) else 0

    def charge(self, priority: int, key: str | None, tokens: float) -> None:
        """Correct the price of a turn, once the answer's length is known."""
        if line := self._lines.get((priority, key)):
            line.served += tokens

    def last(self) -> T:
        """The one to turn away: the newest request of the longest line at the lowest priority."""
        line = max(
            self._lines.values(),
            key=lambda each: (
                each.priority,
                len(each.places),
                next(reversed(each.places.values())),
            ),
        )
        return next(reversed(line.places))

    def _passed_over(self, priority: int) -> _Line[T] | None:
        lower = (each for each in self._lines.values() if each.priority > priority)
        return min(lower, key=lambda each: each.head, default=None)

    def _is_ahead(self, line: _Line[T]) -> bool:
        passed = self._passed_over(line.priority)
        return passed is not None and passed.head < line.head
