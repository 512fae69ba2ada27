"""A few bits for each row, to tell whether a table shares many of them.

It is a Bloom filter with one hash. A fifth of all other rows match too, so it says
little about any one row.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.special import bdtrc

from .._typing import Array

_BITS_A_ROW, _MAX_ROWS = 4, 2**16
_ROUNDED = 9  # the lowest bits of a value may depend on the dtype that it came in


@dataclass(frozen=True, eq=False)
class RowSketch:
    bits: Array  # packed
    stride: int  # only the rows whose hash is a multiple of this are kept
    repeats: float  # the share of rows that equal another, as a new row may too

    @classmethod
    def of(cls, table: Any) -> Self:
        keys, counts = np.unique(_hashes(table), return_counts=True)
        repeats = counts[counts > 1].sum() / counts.sum()
        return cls.of_keys(keys, len(keys), _MAX_ROWS, repeats)

    @classmethod
    def of_keys(cls, keys: Array, room: int, most: int, repeats: float) -> Self:
        """Sketch rows by their hashes, with room for that many, but at most `most`."""
        stride = room // most + 1
        keys = keys[keys % stride == 0] // stride
        bits = np.zeros(8 * (room // stride * _BITS_A_ROW // 8 + 1), bool)
        bits[keys % len(bits)] = True
        return cls(np.packbits(bits), stride, repeats)

    def __or__(self, other: Self) -> Self:
        return replace(self, bits=self.bits | other.bits)

    def overlaps(self, table: Any) -> bool:
        return self.has_many(_hashes(table))

    def has_many(self, keys: Array) -> bool:
        """Tell whether far more rows match than new ones would."""
        keys, bits = np.unique(keys), np.unpackbits(self.bits)
        found = bits[keys[keys % self.stride == 0] // self.stride % len(bits)]
        chance = 1 - (1 - bits.mean()) * max(0.95 - 2 * self.repeats, 0)
        return bool(bdtrc(int(found.sum()) - 1, len(found), chance) < 1e-9)

    def covers(self, other: Self) -> bool:
        """Tell whether this surely holds the rows of another sketch of its size."""
        chance = 1 - (1 - np.unpackbits(self.bits).mean()) * max(1 - self.repeats, 0)
        is_sure = chance ** int(np.unpackbits(other.bits).sum()) < 1e-5
        return bool(is_sure and not (other.bits & ~self.bits).any())


def _hashes(table: Any) -> Array:
    """Hash each row's float32 values, alike in any process and for sparse rows."""
    factors = np.random.RandomState(0).randint(0, 2**64, table.shape[1], np.uint64) | 1
    with np.errstate(over="ignore"):
        table = table.astype(np.float32)
    if sparse.issparse(table):
        table.data = table.data.view(np.uint32) >> _ROUNDED
        sums = table @ factors
    else:
        sums = np.einsum("ij,j->i", table.view(np.uint32) >> _ROUNDED, factors)
    return (sums >> 24).astype(np.int64)
