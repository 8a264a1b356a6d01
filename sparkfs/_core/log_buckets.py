"""Ordered bins on a logarithmic scale, computed from a float's bits.

Bins are narrowest around zero, which has a separate bin. That suits normal, skewed and
zero-inflated values that are centered on their median, and costs a few nanoseconds per value.
"""

import numpy as np
from numpy.typing import NDArray

from sparkfs._core.arrays import Floats

_MANTISSA_BITS = 23
_EXPONENT_COUNT = 32
_MIN_MAGNITUDE = np.float32(2.0**-20)


def count_log_bins(precision_bits: int) -> int:
    return 2 * (_EXPONENT_COUNT << precision_bits) + 1


def to_log_bins(x: Floats, precision_bits: int) -> NDArray[np.int32]:
    """Return ``2**precision`` bins per octave of |x| from 2**-20 to 2**12. NaN gets an end bin."""
    with np.errstate(over="ignore"):
        bits = x.astype(np.float32).view(np.int32)
    zero_index, shift = _EXPONENT_COUNT << precision_bits, _MANTISSA_BITS - precision_bits
    sign = np.sign(bits)
    bits &= 0x7FFFFFFF
    sign *= bits != 0
    bits >>= shift
    bits -= int(_MIN_MAGNITUDE.view(np.int32)) >> shift
    np.clip(bits, 1, zero_index, out=bits)
    bits *= sign
    bits += zero_index
    return bits
