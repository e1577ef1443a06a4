"""Two views of a text, shared by the model and its training.

Words carry meaning, across languages. Pairs of character classes carry the look of code and
formulas. Each counts once however often it occurs. Most of the cost is in the number of NumPy
calls, not in the text's length, so the two views share theirs.

A change here changes what saved weights mean: raise `model.FORMAT` with it.
"""

import string
from typing import AnyStr

import numpy as np
from numpy.typing import NDArray

from policies.classifier.lexicon import LETTERS, PICTURE, PUNCTUATION, Lexicon, spell

_CLASSES = [
    b"\0",  # no text has it
    *(mark.encode() for mark in string.punctuation),
    string.ascii_lowercase.encode(),
    string.ascii_uppercase.encode(),
    string.digits.encode(),
    b" \t",
    b"\n",
    bytes(LETTERS),
    bytes([PUNCTUATION]),
    bytes([PICTURE]),
]
_CLASS_OF = bytes(
    next((index for index, members in enumerate(_CLASSES) if byte in members), len(_CLASSES))
    for byte in range(256)
)
_PAIR = np.dtype("<u2")  # two classes, read as one number
PAIRS = 256 * (len(_CLASSES) + 1)  # the pairs' rows in a table come first, and then the words'
_ROW = np.dtype(np.int32)
_FIRST_WORD = np.array(PAIRS, _ROW)  # NumPy would convert a scalar at each use


def extract(
    text: str, lexicon: Lexicon, size: int
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """The rows of the features in `size` bytes from the text's two ends, and each one's weight."""
    spelled = _ends(spell(_ends(text, size, " "), lexicon.alphabet), size, b" ")
    spelled = b"\0\0\n%b\n" % spelled  # so there is always a row 0, to compare the next with
    pairs = np.ndarray(len(spelled) - 1, _PAIR, spelled.translate(_CLASS_OF), 0, (1,))
    rows = np.concatenate((pairs.astype(_ROW), lexicon.find(spelled) + _FIRST_WORD))
    rows.sort()
    rows = rows[1:][rows[1:] != rows[:-1]]
    # Each view has unit length, so that long texts don't shout.
    pair_count = int(rows.searchsorted(_FIRST_WORD))
    shares = np.empty(len(rows), np.float32)
    shares.fill((len(rows) - pair_count or 1) ** -0.5)
    shares[:pair_count].fill(pair_count**-0.5)
    return rows, shares


def _ends(text: AnyStr, size: int, gap: AnyStr) -> AnyStr:
    if len(text) <= size:
        return text
    tail = size * 2 // 5
    return text[: size - tail] + gap + text[-tail:]
