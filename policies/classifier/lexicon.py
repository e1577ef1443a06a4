"""Finds the known words of a text, in any script, without a tokenizer.

A text is first spelled in an alphabet of bytes, so that eight bytes hold eight letters, or three
Chinese characters. The eight bytes at each start of a word then make one integer. The texts that
begin with a given word form a range of those integers, so one binary search finds the longest
word that a text begins with, as a router finds the longest prefix of an address.

A change here changes what saved weights mean: raise `model.FORMAT` with it.
"""

import string

import numpy as np
from numpy.typing import NDArray

WORD_BYTES = 8
CHARACTERS = 1 << 16  # of UTF-16; the halves of rarer characters are spelled like any others

# The alphabet. ASCII stands for itself. A script without spaces can begin a word at any
# character, so each is spelled as a space, perhaps a byte of LETTERS or ENDINGS, and an ENDING.
PUNCTUATION = 1
PICTURE = 2
LETTERS = range(128, 192)
ENDINGS = range(192, 256)

_ASCII_LETTERS = string.ascii_letters.encode()
# A word starts wherever the rank rises, which includes a letter just after an ending.
_RANKS = bytes(
    1 if byte in ENDINGS else 2 if byte in LETTERS or byte in _ASCII_LETTERS else 0
    for byte in range(256)
)
_WORDS_ONLY = bytes(
    byte if _RANKS[byte] or byte in b"+#" else ord(" ") for byte in bytes(range(256)).lower()
)
_PADDING = b" " * WORD_BYTES
_BYTE, _CHARACTER, _KEY = np.dtype("u1"), np.dtype("<u2"), np.dtype(">u8")


class Lexicon:
    """`alphabet` has each character's spelling, and `words` each word's key, in ascending order.

    Both are filled up with zero bytes. The first word is the empty one, which begins any text.
    """

    def __init__(self, alphabet: NDArray[np.bytes_], words: NDArray[np.uint64]) -> None:
        if alphabet.shape != (CHARACTERS,):
            raise ValueError(f"the alphabet has the shape {alphabet.shape}")
        if words.ndim != 1 or not len(words) or words[0] or (words[1:] <= words[:-1]).any():
            raise ValueError("the words are not in order")
        self.alphabet = alphabet
        self.words = words
        self._bounds, self._owners = _ranges(words)

    def find(self, spelled: bytes) -> NDArray[np.int32]:
        """The index of the longest word at each start, other than at the very first byte."""
        ranks = np.frombuffer(spelled.translate(_RANKS), _BYTE)
        padded = spelled.translate(_WORDS_ONLY) + _PADDING
        at_each_byte = np.ndarray(len(spelled) - 1, _KEY, padded, 1, (1,))
        keys = at_each_byte[(ranks[1:] > ranks[:-1]).nonzero()].astype(np.uint64)
        keys.sort()  # so that each search retraces much of the last
        return self._owners.take(self._bounds.searchsorted(keys, "right"))


def spell(text: str, alphabet: NDArray[np.bytes_]) -> bytes:
    if text.isascii():
        spelled = text.encode()
    else:
        characters = np.frombuffer(text.encode("utf-16-le", "surrogatepass"), _CHARACTER)
        spelled = alphabet.take(characters).tobytes()
    return spelled.translate(None, b"\0\r")


def key_of(spelled: bytes) -> int:
    """The key of a word, or 0 if no word starts like that. A final space makes it match whole."""
    spelled = spelled.removeprefix(b" ")
    if not (spelled and _RANKS[spelled[0]]):
        return 0
    return int.from_bytes(spelled.translate(_WORDS_ONLY)[:WORD_BYTES].ljust(WORD_BYTES, b"\0"))


def _ranges(words: NDArray[np.uint64]) -> tuple[NDArray[np.uint64], NDArray[np.int32]]:
    """The keys at which the longest matching word changes, and that word before and after each."""
    masks = [np.uint64(256**count - 1) for count in reversed(range(WORD_BYTES))]
    unused = np.select([words & mask == 0 for mask in masks], masks)  # each word's zero bytes
    bounds = np.sort(np.concatenate([words, (words | unused) + np.uint64(1)]))
    bounds = bounds[1:][bounds[1:] != bounds[:-1]]
    firsts, lasts = (bounds.searchsorted(keys, "right") for keys in (words, words | unused))
    owners = np.zeros(len(bounds) + 1, np.int32)
    for mask in masks:  # the ranges of words of one length never overlap
        alike = (unused == mask).nonzero()[0]
        steps = np.zeros(len(owners) + 1, np.int32)
        steps[firsts[alike]] += alike
        steps[lasts[alike] + 1] -= alike
        # A word comes after all that it begins with, so the greater index is the longer word.
        np.maximum(owners, steps[:-1].cumsum(dtype=np.int32), out=owners)
    return bounds, owners
