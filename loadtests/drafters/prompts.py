"""Two narrow workloads, from model-written templates: a few thousand prompts each."""

from collections.abc import Iterator
from random import Random

from policies.requests import CODE, MATH

_NAMES = [
    "Anna",
    "Ben",
    "Carla",
    "David",
    "Elena",
    "Farid",
    "Grace",
    "Hiro",
    "Ines",
    "Jonas",
    "Kim",
    "Luis",
]
_THINGS = [
    "apples",
    "books",
    "coins",
    "pencils",
    "stamps",
    "tickets",
    "eggs",
    "marbles",
    "cookies",
    "shells",
]
_PROBLEMS = (
    "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?",
    "{name} had {c} {things} and gave away {b}. How many are left?",
    "A box holds {b} {things}. How many {things} are in {a} boxes?",
    "{name} shares {c} {things} equally among {b} friends. How many does each get?",
    "Solve for x: {b}x + {a} = {c}.",
    "What is {b}0% of {c}? Show your steps.",
    "A rectangle is {a} cm long and {b} cm wide. Find its area and its perimeter.",
    "A train travels {c} km in {b} hours. What is its average speed?",
)
_REQUESTS = (
    "Write a Python function that {verb} the {which} {items} in a {holder}.",
    "In Python, write code that {verb} the {which} {items} of a {holder}.",
    "Give me a Python function, with a docstring, that {verb} the {which} {items} in a {holder}.",
)
_PARTS = {
    "verb": ["returns", "counts", "removes", "prints", "sorts", "finds", "reverses", "copies"],
    "which": ["largest", "smallest", "first", "last", "unique", "duplicate", "empty", "longest"],
    "items": ["numbers", "strings", "words", "values", "keys", "lines"],
    "holder": ["list", "file", "dictionary", "tuple", "set"],
}


def prompts(workload: str) -> Iterator[str]:
    """Always in the same order, and none twice."""
    rng, seen = Random(workload), set[str]()
    while True:
        if (text := {MATH: _problem, CODE: _request}[workload](rng)) not in seen:
            seen.add(text)
            yield text


def _problem(rng: Random) -> str:
    numbers = {"a": rng.randint(2, 40), "b": rng.randint(2, 9), "c": rng.randint(41, 200)}
    return rng.choice(_PROBLEMS).format(
        name=rng.choice(_NAMES), things=rng.choice(_THINGS), **numbers
    )


def _request(rng: Random) -> str:
    return rng.choice(_REQUESTS).format(**{key: rng.choice(each) for key, each in _PARTS.items()})
