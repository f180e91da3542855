"""Page-locked host memory.

It is an mmap rather than libbarswap's buffer, because an mmap refuses to close under a view.
"""

import ctypes
import mmap
import os

from ._buffers import address_of
from ._errors import CannotLock, Invalid
from ._native import natural

# A child gets zeros. If it shared the pages, the parent's next write would move one from under the
# device; if it lacked them, touching the buffer would crash it.
_MADV_WIPEONFORK = 18

_mlock = ctypes.CDLL(None, use_errno=True).mlock
_mlock.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def pinned_buffer(size: int) -> mmap.mmap:
    """Returns zeroed, page-aligned and page-locked memory, with the buffer protocol.

    For a GPU to reach it by DMA, register it with the driver, as by cuMemHostRegister.
    """
    if natural("size", size) == 0:
        raise Invalid("size must be at least 1")
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        memory.madvise(_MADV_WIPEONFORK)
        if _mlock(address_of(memoryview(memory)), size) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    except OSError as error:
        raise CannotLock(
            f"cannot page-lock {size} bytes: {error.strerror}. Ask for less, or raise `ulimit -l`"
        ) from error
    return memory
