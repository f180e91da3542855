"""Leases."""

from __future__ import annotations

from ctypes import c_bool, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import TYPE_CHECKING

from . import _native
from ._errors import Error, Invalid
from ._native import natural
from ._request import Request, despite_signals, encode
from ._window import Window

if TYPE_CHECKING:
    # Python 3.10 lacks these, and type checkers bring the module with them.
    from typing_extensions import Self, Unpack


@dataclass(frozen=True)
class Die:
    index: int
    pci_address: str
    base: int
    """Its window's CPU physical address."""
    size: int
    """Its window's size in bytes."""
    uuid: str | None
    """Its name for CUDA_VISIBLE_DEVICES, if it has a driver that gives one."""
    nodes: tuple[str, ...] = ()
    """Its driver's device nodes, such as /dev/nvidia0."""


class Lease:
    """A lease ends with its `with` block, on `release`, or once it and its windows are dropped."""

    def __init__(self, handle: _native.Lease) -> None:
        self._handle = handle

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        try:
            self.release()
        except Error:
            # The block's own exception says more.
            if raised is None:
                raise

    def __repr__(self) -> str:
        try:
            return f"<barswap.Lease {self.id} on dies {[die.index for die in self.dies]}>"
        except Error:
            return "<barswap.Lease, not held>"

    @property
    def id(self) -> int:
        """Its number, as `barswap status` shows it."""
        number = c_uint64()
        _native.lease_id(self._handle, number)
        return number.value

    @property
    def dies(self) -> list[Die]:
        """Its dies, in the order of their indices."""
        count = c_size_t()
        _native.lease_die_count(self._handle, count)
        return [self._die_at(position) for position in range(count.value)]

    @property
    def is_recalled(self) -> bool:
        """Whether a kept lease must be released within the config's `recall_ms`."""
        recalled = c_bool()
        _native.is_recalled(self._handle, recalled)
        return recalled.value

    def window(self, die: int | None = None) -> Window:
        """Returns a raw die's memory. `die` may be left out if the lease has only one."""
        sizes = {own.index: own.size for own in self.dies}
        if die is None and len(sizes) > 1:
            raise Invalid(f"the lease holds dies {list(sizes)}; say which one's window")
        die = min(sizes) if die is None else natural("die", die)
        # This opens it, or says why it cannot be.
        _native.pointer(self._handle, die, c_void_p())
        return Window(self._handle, die, sizes[die])

    def advance(self, **request: Unpack[Request]) -> None:
        """Releases these dies and takes the next, in one call to the daemon.

        If the daemon refuses the next, the lease is left released, and can be advanced again.
        """
        encoded = encode(request)

        def advance(wait_ms: int) -> None:
            encoded.wait_ms = wait_ms
            _native.advance(self._handle, encoded)

        despite_signals(encoded.wait_ms, advance)

    def spill(self, sibling: int | None = None) -> Lease:
        """Takes another die of the same card, as a lease that ends with this one at the latest."""
        overflow = _native.Lease()
        die = _native.ANY_SIBLING if sibling is None else natural("sibling", sibling)
        _native.spill(self._handle, die, overflow)
        return Lease(overflow)

    def check(self) -> None:
        """Asks the daemon, and raises `LeaseEnded` or `Restarted` unless the lease still holds."""
        _native.check(self._handle)

    def release(self) -> None:
        """Ends the lease, or has it end when another thread's call on it returns.

        It raises if the lease was lost before. A second call does nothing, nor does a forked
        child's.
        """
        _native.release(self._handle)

    def _die_at(self, position: int) -> Die:
        die = _native.Die()
        _native.lease_die(self._handle, position, die)
        uuid = die.uuid.decode() or None
        count, node, nodes = c_size_t(), _native.Node(), []
        _native.lease_node_count(self._handle, position, count)
        for number in range(count.value):
            _native.lease_node(self._handle, position, number, node)
            nodes.append(node.path.decode())
        return Die(die.index, die.pci_address.decode(), die.base, die.size, uuid, tuple(nodes))


class JoinedLease(Lease):
    """A lease that lasts until this process and all that it starts have ended."""

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        pass

    def release(self) -> None:
        """Raises `Invalid`, since a job cannot give its dies back."""
        raise Invalid(
            f"lease {self.id} was joined, so it lasts until this process and all that it starts "
            "have ended; use lease() for dies that can be given back"
        )
