"""Range reduction for the hash tables that kernels read."""

import numpy as np

from moodwire.jit.decorators import inline_kernel

_HALF_WIDTH = np.uint64(32)


@inline_kernel
def reduce_hash(key: np.uint64, size: int) -> np.uint64:
    """Map the high 32 bits of `key` onto `range(size)` without a division, preserving order. `size` is below 2**32."""
    return (key >> _HALF_WIDTH) * np.uint64(size) >> _HALF_WIDTH
