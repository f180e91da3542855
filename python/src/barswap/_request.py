"""What to lease, and on which terms."""

import math
import time
from collections.abc import Callable, Iterable
from ctypes import Array, c_size_t, sizeof
from typing import TypedDict

from . import _native
from ._errors import Interrupted, Invalid
from ._native import natural


class Request(TypedDict, total=False):
    """The keywords of `lease`, `join` and `Lease.advance`. Give one of the first four."""

    card: int
    die: int
    dies: Iterable[int]
    count: int
    """Take this many dies, whichever are free, on as few cards as possible."""
    raw: bool
    """Bind no driver. Windows need this."""
    wait: float
    """How many seconds to queue, or `math.inf`. A session that is using a lease never waits."""
    keep: bool
    """A release only puts the lease down, and the same request picks it up again."""
    next: Iterable[int]
    """The dies that will be wanted after these, as for `prefetch`."""
    share: bool
    """Changes nothing: where dies are paged, every lease shares the slots."""
    linger: bool
    """Whether the dies stay routed after the lease, until their slots are needed."""


def encode(request: Request) -> _native.Request:
    if unknown := request.keys() - Request.__annotations__.keys():
        raise TypeError(f"unknown keyword {min(unknown)}; use {', '.join(Request.__annotations__)}")
    if len(request.keys() & {"card", "die", "dies", "count"}) != 1:
        raise TypeError("give exactly one of card=, die=, dies= and count=")
    encoded = _native.Request(struct_size=sizeof(_native.Request))
    if "card" in request:
        encoded.want, encoded.card = _native.WANT_CARD, natural("card", request["card"])
    elif "count" in request:
        encoded.want, encoded.count = _native.WANT_ANY, natural("count", request["count"])
    else:
        dies = die_array([request["die"]] if "die" in request else request["dies"])
        encoded.want, encoded.dies, encoded.count = _native.WANT_DIES, dies, len(dies)
    if "next" in request:
        dies = die_array(request["next"])
        encoded.next, encoded.next_count = dies, len(dies)
    if request.get("raw"):
        encoded.flags |= _native.RAW
    if request.get("keep"):
        encoded.flags |= _native.KEEP
    if request.get("share"):
        encoded.flags |= _native.SHARE
    if "linger" in request:
        encoded.flags |= _native.LINGER if request["linger"] else _native.NO_LINGER
    encoded.wait_ms = milliseconds(request.get("wait", 0))
    return encoded


def die_array(dies: Iterable[int]) -> "Array[c_size_t]":
    numbers = [natural("a die", die) for die in dies]
    return (c_size_t * len(numbers))(*numbers)


def milliseconds(wait: float) -> int:
    if isinstance(wait, bool) or not wait >= 0:
        raise Invalid("wait must be 0 or more seconds, or math.inf to wait without end")
    return math.ceil(wait * 1000) if wait < 1 << 50 else _native.FOREVER


def despite_signals(wait_ms: int, call: Callable[[int], None]) -> None:
    """Calls again with the time left, as Python's own waits do unless a signal handler raises."""
    deadline = time.monotonic() + wait_ms / 1000
    while True:
        try:
            return call(wait_ms)
        except Interrupted:
            if wait_ms != _native.FOREVER:
                wait_ms = milliseconds(max(deadline - time.monotonic(), 0))
