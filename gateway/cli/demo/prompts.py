"""A small set of prompts, written by a language model.

Each is a template whose blanks are drawn at random. A request opens with a random number, in its
first tool where it has tools, so that no two share a prefix that an engine could cache.
"""

from random import Random
from string import Template
from typing import Any

from gateway.cli.jsonl import Row
from policies.requests import CHAT, CODE, MATH, TOOL_USE

_BLANKS = {
    "city": "Lisbon Osaka Nairobi Quito Tallinn Perth Montreal Jaipur Bergen Accra",
    "goods": "apples bricks tickets notebooks candles bolts stamps tiles",
    "record": "order invoice sensor ticket shipment account booking device",
    "field": "price weight score age amount level",
    "language": "Python Rust Go TypeScript Java C++",
    "hobby": "gardening running baking chess pottery cycling birdwatching sketching",
    "day": "Monday Tuesday Wednesday Thursday Friday",
}

_QUESTIONS = {
    MATH: (
        "A shop sells $a $goods a day at $b cents each. How much does it earn in $c days?",
        "Solve ${c}x + $a = ${b}x - $c for x. Show each step.",
        "Find the remainder when $a^$b is divided by $c, and justify it.",
        "A train leaves $city at $a km/h. Another follows $c hours later, $b km/h faster. "
        "How far have they gone when they meet?",
        "A bag holds $a red and $b blue marbles. What is the probability that $c marbles, drawn "
        "without replacement, are all red?",
        "Compute the integral of ${a}x^$c + $b sin(x) from 0 to pi.",
        "The legs of a right triangle measure $a and $b. Find the radius of its inscribed circle.",
        "Prove by induction that $c^n - 1 is divisible by $c - 1 for every positive integer n.",
    ),
    CODE: (
        "Write a $language function that returns the $c ${record}s with the highest $field.",
        "Implement an LRU cache of $a entries in $language, with unit tests.",
        "Write a SQL query for the average $field of each $record over the last $a days.",
        "In $language, parse a CSV file of ${record}s and drop rows whose $field is over $a.",
        "Write a $language client that retries a failed HTTP request $c times, with backoff.",
        "Write a bash script that compresses log files older than $b days and deletes the rest.",
    ),
    CHAT: (
        "I have $c days in $city. What should I see, and what can I skip?",
        "I took up $hobby $c months ago and I am losing heart. Any advice?",
        "Write a friendly email that moves our $day meeting to next week.",
        "Tell me a short story about a lighthouse keeper who collects $goods.",
        "What are the arguments for and against closing the centre of $city to cars?",
        "Explain to a curious child why people enjoy $hobby.",
        "Suggest a relaxed dinner for $c friends on $day. One of them is vegetarian.",
    ),
    TOOL_USE: (
        "What will the weather be in $city over the next $c days?",
        "Book a table for $c in $city on $day.",
        "Look up $record $a$b and tell me its status.",
        "Put an hour of $hobby in my calendar on $day.",
        "Find me a flight to $city under ${a}0 euros.",
    ),
}
_OTHER_LANGUAGES = {
    "de": "Ich bin für $c Tage in $city. Was sollte ich mir unbedingt ansehen?",
    "es": "Escribe una carta breve para invitar a $c amigos a visitar $city.",
    "zh": "我打算去$city旅行$c天，请帮我安排一下行程。",
}
_OTHER_LANGUAGE_SHARE = 0.15  # of chat

_EDITS = (
    "Rename `total` to `subtotal` in this code. Return the whole file, otherwise unchanged.",
    "Add type hints to this code and return the complete file.",
    "Change the limit of $a to $b in this code. Reply with the full updated file.",
)
_SOURCE = """
```python
def summarize_${record}s(${record}s, limit=$a):
    total = 0
    skipped = []
    for $record in ${record}s:
        if $record.$field is None:
            skipped.append($record.id)
            continue
        total += min($record.$field, limit)
    return {"total": total, "skipped": skipped}


def group_${record}s(${record}s, width=$c):
    groups = {}
    for $record in ${record}s:
        key = $record.$field // width
        groups.setdefault(key, []).append($record)
    return groups
```"""
_EDIT_SHARE = 0.4  # of code

# One for each tool question, in the same order: its description and its parameters' types.
_TOOLS = {
    "get_forecast": ("The weather forecast for a city", {"city": "string", "days": "integer"}),
    "book_table": ("Reserve a restaurant table", {"city": "string", "guests": "integer"}),
    "find_record": ("Fetch a record by its number", {"kind": "string", "number": "integer"}),
    "add_event": ("Add an event to the calendar", {"title": "string", "day": "string"}),
    "search_flights": ("Search for flights", {"destination": "string", "budget": "number"}),
}

FOLLOW_UPS = {
    MATH: ("Check that result by another method.", "Now solve it with every number doubled."),
    CODE: ("Add error handling to that code.", "Now write unit tests for it."),
    CHAT: ("Thanks! Could you make that shorter?", "What else would you suggest?"),
    TOOL_USE: ("Do the same for the day after.", "Please look that up once more."),
}


def draw_prompt(workload: str, rng: Random) -> Row:
    """A chat request, with its true labels."""
    lang, copies, number = "en", False, rng.randrange(10**6)
    template = rng.choice(_QUESTIONS[workload])
    if workload == CODE and rng.random() < _EDIT_SHARE:
        template, copies = rng.choice(_EDITS) + _SOURCE, True
    elif workload == CHAT and rng.random() < _OTHER_LANGUAGE_SHARE:
        lang, template = rng.choice(list(_OTHER_LANGUAGES.items()))
    blanks = {name: rng.choice(words.split()) for name, words in _BLANKS.items()}
    numbers = {"a": rng.randint(20, 99), "b": rng.randint(11, 60), "c": rng.randint(2, 9)}
    text = f"({number}) " + Template(template).substitute(blanks | numbers)
    request: dict[str, Any] = {"messages": [{"role": "user", "content": text}]}
    if workload == TOOL_USE:
        needed = list(_TOOLS)[_QUESTIONS[TOOL_USE].index(template)]
        names = dict.fromkeys([needed, *rng.sample(list(_TOOLS), 3)])
        request["tools"] = [_tool(name, number) for name in names]
    return Row(0, request, workload, lang=lang, copies=copies)


def _tool(name: str, account: int) -> dict[str, Any]:
    description, kinds = _TOOLS[name]
    properties = {parameter: {"type": kind} for parameter, kind in kinds.items()}
    function = {
        "name": name,
        "description": f"Account {account}. {description}.",
        "parameters": {"type": "object", "properties": properties, "required": list(kinds)},
    }
    return {"type": "function", "function": function}
