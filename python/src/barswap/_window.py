"""A leased die's memory."""

from __future__ import annotations

from ctypes import c_void_p
from typing import TYPE_CHECKING

from . import _native
from ._buffers import address_of
from ._errors import OutOfRange
from ._native import natural

if TYPE_CHECKING:
    from typing_extensions import Buffer


class Window:
    """`Lease.window` returns this. Once the lease has ended, each call raises `LeaseEnded`."""

    def __init__(self, lease: _native.Lease, die: int, size: int) -> None:
        self._lease = lease
        self._die = die
        self._size = size

    @property
    def size(self) -> int:
        """Its size in bytes."""
        return self._size

    @property
    def address(self) -> int | None:
        """Its address for native code until the lease ends, or None without the kernel module."""
        pointer = c_void_p()
        _native.pointer(self._lease, self._die, pointer)
        return pointer.value

    def read(self, offset: int, length: int) -> bytearray:
        # Before so much is allocated.
        if (
            natural("offset", offset, OutOfRange) + natural("length", length, OutOfRange)
            > self.size
        ):
            raise OutOfRange(
                f"{length} bytes at offset {offset:#x} pass the end of die {self._die}'s window, "
                f"which is {self.size:#x} bytes long"
            )
        data = bytearray(length)
        self.read_into(offset, data)
        return data

    def read_into(self, offset: int, buffer: Buffer) -> None:
        """Fills a writable, C-contiguous buffer, such as a bytearray or a NumPy array."""
        offset = natural("offset", offset, OutOfRange)
        with memoryview(buffer) as view:
            if view.readonly or not view.c_contiguous:
                raise TypeError("read_into needs a writable, C-contiguous buffer; or use read")
            _native.read(self._lease, self._die, offset, address_of(view), view.nbytes)

    def write(self, offset: int, data: Buffer) -> None:
        """Returns once the die has it all. Only data that is not C-contiguous is copied first."""
        offset = natural("offset", offset, OutOfRange)
        with memoryview(data) as view:
            source = address_of(view) if view.c_contiguous else view.tobytes()
            _native.write(self._lease, self._die, offset, source, view.nbytes)
