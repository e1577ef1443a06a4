"""Four views of a text, shared by the model and its training.

Tokens carry meaning across languages but cost the most a byte, so they cover only the text's
two ends. Over a wider part, hashed runs of four bytes catch phrases, pairs of character
classes catch the look of code and formulas, and cues count the words that give a topic away.

A change here changes what saved weights mean: raise `model.FORMAT` with it.
"""

import string
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sentencepiece import SentencePieceProcessor

from policies.classifier.cues import CUES

_GRAM_BITS = 15
GRAMS = 1 << _GRAM_BITS
_GOLDEN = np.uint32(0x9E3779B1)  # Fibonacci hashing: 2^32 divided by the golden ratio
_SHIFT = np.uint32(32 - _GRAM_BITS)
_SCANNED = 3  # bytes that the cheaper views read for each one tokenized

_CLASSES = [
    *(mark.encode() for mark in string.punctuation),
    string.ascii_lowercase.encode(),
    string.ascii_uppercase.encode(),
    string.digits.encode(),
    b" \t",
    b"\n",
    bytes(range(0xC2, 0xCA)),  # UTF-8 lead bytes of accented Latin letters
    b"\xe2",  # of typographic and mathematical signs
    b"\xf0",  # of emoji
]
_CLASS_OF = bytes(
    next((index for index, members in enumerate(_CLASSES) if byte in members), len(_CLASSES))
    for byte in range(256)
)
_CLASS_COUNT = np.uint16(len(_CLASSES) + 1)
PAIRS = int(_CLASS_COUNT) ** 2
_CUE_STEPS = 3  # a list's first, second and third word each have a weight; more add nothing
SHAPES = PAIRS + len(CUES) * _CUE_STEPS
_STEPS = np.tri(_CUE_STEPS + 1, _CUE_STEPS, -1, np.float32)  # row n has n ones
# A word has a 1 in the byte of each list that holds it, so one sum counts for all the lists.
# The scanned bytes are too few for 256 different words of a list.
_TALLIES: Counter[bytes] = sum(
    (Counter({word.encode(): 256**index for word in words}) for index, words in enumerate(CUES)),
    Counter(),
)
_CUE_WORDS = frozenset(_TALLIES)
_WORDS_ONLY = bytes(
    byte if chr(byte) in f"{string.ascii_lowercase}+#" else ord(" ") for byte in range(256)
)
_ONE_DIGIT = bytes.maketrans(b"123456789\n\t", b"000000000  ")


@dataclass(frozen=True, slots=True)
class Features:
    tokens: NDArray[np.intp]  # each once
    grams: NDArray[np.intp]  # each once
    shapes: NDArray[np.float32]  # the pairs, of unit length, and then the cues


def extract(text: str, tokenizer: SentencePieceProcessor, tokenized_bytes: int) -> Features:
    data = _ends(text.encode(errors="replace"), _SCANNED * tokenized_bytes).replace(b"\r", b"")
    lower = data.lower()
    tokens = set(tokenizer.encode(_ends(data, tokenized_bytes)))
    shapes = _shapes(data)
    shapes[PAIRS:] = _cues(lower)
    return Features(np.fromiter(tokens, np.intp, len(tokens)), _grams(lower), shapes)


def pooling(count: int) -> float:
    """The weight of each of `count` tokens or grams, so that long texts don't shout."""
    return float(max(count, 1) ** -0.5)


def _ends(data: bytes, size: int) -> bytes:
    if len(data) <= size:
        return data
    tail = size * 2 // 5
    return b"%b %b" % (data[: size - tail], data[-tail:])


def _grams(lower: bytes) -> NDArray[np.intp]:
    padded = b" %b  " % lower.translate(_ONE_DIGIT)
    hashes = np.ndarray((len(lower),), "<u4", padded, 0, (1,)) * _GOLDEN
    hashes >>= _SHIFT
    # This is `np.unique`, without overheads that would outweigh the work.
    hashes.sort()
    is_first = np.empty(len(hashes), np.bool_)
    is_first[:1] = True
    np.not_equal(hashes[1:], hashes[:-1], out=is_first[1:])
    return np.asarray(hashes[is_first], np.intp)


def _shapes(data: bytes) -> NDArray[np.float32]:
    classes = np.frombuffer((b"\n%b\n" % data).translate(_CLASS_OF), np.uint8)
    pairs = classes[:-1] * _CLASS_COUNT + classes[1:]
    shares = np.bincount(pairs, minlength=SHAPES).astype(np.float32)
    shares *= 1 / len(pairs)
    return np.sqrt(shares, out=shares)


def _cues(lower: bytes) -> NDArray[np.float32]:
    found = _CUE_WORDS.intersection(lower.translate(_WORDS_ONLY).split())
    counts = sum(map(_TALLIES.__getitem__, found)).to_bytes(len(CUES), "little")
    return _STEPS.take(np.frombuffer(counts, np.uint8), 0, mode="clip").ravel()
