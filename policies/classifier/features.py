"""Three views of a text, shared by the model and its training.

Tokens carry meaning across languages but cost the most a byte, so they cover only the text's
two ends. Hashed runs of four bytes catch keywords and pairs of character classes catch the look
of code and formulas, over the whole excerpt.

A change here changes what saved weights mean: raise `model.FORMAT` with it.
"""

import string
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sentencepiece import SentencePieceProcessor

_GRAM_BITS = 15
GRAMS = 1 << _GRAM_BITS
_GOLDEN = np.uint32(0x9E3779B1)  # Fibonacci hashing: 2^32 divided by the golden ratio
_SHIFT = np.uint32(32 - _GRAM_BITS)
_SCANNED_BYTES = 1536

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
SHAPES = int(_CLASS_COUNT) ** 2
_ONE_DIGIT = bytes.maketrans(b"123456789\n\t", b"000000000  ")


@dataclass(frozen=True, slots=True)
class Features:
    tokens: NDArray[np.intp]  # each once
    grams: NDArray[np.intp]  # each once
    shapes: NDArray[np.float32]  # of unit length


def extract(text: str, tokenizer: SentencePieceProcessor, tokenized_bytes: int) -> Features:
    data = _ends(text.encode(errors="replace"), _SCANNED_BYTES).replace(b"\r", b"")
    lower = data.lower()
    tokens = set(tokenizer.encode(_ends(lower, tokenized_bytes)))
    return Features(np.fromiter(tokens, np.intp, len(tokens)), _grams(lower), _shapes(data))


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
    runs = np.ndarray((len(lower),), "<u4", padded, 0, (1,))
    seen = np.zeros(GRAMS, np.bool_)
    seen[((runs * _GOLDEN) >> _SHIFT).astype(np.intp)] = True
    return seen.nonzero()[0]


def _shapes(data: bytes) -> NDArray[np.float32]:
    classes = np.frombuffer((b"\n%b\n" % data).translate(_CLASS_OF), np.uint8)
    pairs = classes[:-1] * _CLASS_COUNT + classes[1:]
    shares = np.bincount(pairs, minlength=SHAPES).astype(np.float32)
    shares *= 1 / len(pairs)
    return np.sqrt(shares, out=shares)
