"""A connection to barswapd."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from ctypes import c_char_p
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from . import _native
from ._cards import Card, decode_card
from ._errors import Invalid, OutOfRange
from ._lease import JoinedLease, Lease
from ._native import natural
from ._progress import Reporter
from ._request import Request, despite_signals, die_array, encode, milliseconds

if TYPE_CHECKING:
    # Python 3.10 lacks this, and type checkers bring the module with them.
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Route:
    kind: Literal["peer", "relay"]
    """Whether the dies can use their own DMA while both are leased, or need host memory."""
    reason: str


@dataclass(frozen=True)
class Place:
    """One end of a copy. Without the lease that holds the die, the copy takes its own."""

    die: int
    offset: int = 0
    lease: Lease | None = None


@dataclass(frozen=True)
class Copied:
    route: Route
    """What an engine with its own DMA could have used."""
    took_turns: bool
    """Whether the two dies took turns on one slot."""


class Session:
    """Calls take turns on a session. It closes when nothing refers to it or its leases."""

    def __init__(self, socket: str | os.PathLike[str] | None = None) -> None:
        """Connects to `socket`, or to $BARSWAP_SOCKET, or else to the default one."""
        path = None if socket is None else os.fsencode(socket)
        if path is not None and b"\0" in path:
            raise Invalid("a socket's path cannot contain NUL")
        self._handle = _native.Session()
        _native.connect(path, self._handle)

    def lease(self, **request: Unpack[Request]) -> Lease:
        """Takes a lease; see `Request`. Raises `Busy` if the dies are not free in time."""
        return Lease(self._take(_native.acquire, request))

    def join(self, **request: Unpack[Request]) -> Lease:
        """Takes a lease and makes this process its job, as `barswap run` does with a command.

        The job has the dies until this process and all that it starts have ended. This sets
        CUDA_VISIBLE_DEVICES, so call it before anything starts CUDA.
        """
        lease = JoinedLease(self._take(_native.join, request))
        uuids = [die.uuid or "" for die in lease.dies]
        # CUDA numbers only the GPUs that it can open, and in the job those are the lease's.
        names = uuids if all(uuids) else [str(number) for number in range(len(uuids))]
        os.environ.update(CUDA_VISIBLE_DEVICES=",".join(names), CUDA_DEVICE_ORDER="PCI_BUS_ID")
        return lease

    def _take(self, call: Callable[..., None], request: Request) -> _native.Lease:
        encoded, handle = encode(request), _native.Lease()

        def acquire(wait_ms: int) -> None:
            encoded.wait_ms = wait_ms
            call(self._handle, encoded, handle)

        despite_signals(encoded.wait_ms, acquire)
        return handle

    def borrow(self, id: int) -> Lease:
        """Uses a lease that something else holds, such as `barswap run`, and never ends it."""
        handle = _native.Lease()
        _native.borrow(self._handle, natural("id", id), handle)
        return Lease(handle)

    def cards(self) -> list[Card]:
        """Returns the machine's cards, in order."""
        return [decode_card(card) for card in self.status()["cards"]]

    def status(self) -> dict[str, Any]:
        """Returns the slots, cards, leases and queue, as `barswap status --json` has them."""
        text = c_char_p()
        try:
            _native.status_json(self._handle, text)
            status: dict[str, Any] = json.loads(text.value or b"")
        finally:
            _native.json_free(text)
        return status

    def prefetch(self, dies: Iterable[int]) -> None:
        """Names the dies that will be wanted next, soonest first. It reserves nothing."""
        array = die_array(dies)
        _native.prefetch(self._handle, array, len(array))

    def route(self, source: int, target: int) -> Route:
        """Returns how data can go from one die to another just now."""
        route = _native.Route()
        _native.find_route(self._handle, natural("a die", source), natural("a die", target), route)
        return _decode(route)

    def copy(
        self,
        source: Place,
        target: Place,
        length: int,
        *,
        wait: float = 0,
        progress: Callable[[int], object] | None = None,
    ) -> Copied:
        """Has the CPU copy `length` bytes, waiting up to `wait` seconds for each lease it takes.

        `progress` gets the bytes done so far, and stops the copy by raising.
        """
        ends, length = (_encode(source), _encode(target)), natural("length", length, OutOfRange)
        reporter, copied = Reporter(progress), _native.Copied()

        # The ranges never overlap, so starting again is harmless.
        def copy(wait_ms: int) -> None:
            try:
                _native.copy(self._handle, *ends, length, wait_ms, reporter.callback, None, copied)
            finally:
                reporter.raise_what_stopped_it()

        despite_signals(milliseconds(wait), copy)
        return Copied(_decode(copied.route), copied.took_turns)


def _encode(place: Place) -> _native.Place:
    if not isinstance(place, Place):
        raise TypeError("each end of a copy is a barswap.Place(die, offset, lease)")
    lease = None if place.lease is None else place.lease._handle.value
    offset = natural("offset", place.offset, OutOfRange)
    return _native.Place(natural("a die", place.die), offset, lease)


def _decode(route: _native.Route) -> Route:
    return Route("peer" if route.is_peer else "relay", route.reason.decode())
