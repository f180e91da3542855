"""The calls that use the thread's own session."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ._cards import Card
from ._lease import Lease
from ._request import Request
from ._session import Copied, Place, Route, Session

if TYPE_CHECKING:
    # Python 3.10 lacks this, and type checkers bring the module with them.
    from typing_extensions import Unpack


class _Thread(threading.local):
    session: Session | None = None


_thread = _Thread()
os.register_at_fork(after_in_child=lambda: setattr(_thread, "session", None))


def thread_session() -> Session:
    """Returns this thread's session, which connects on first use. A forked child gets a new one."""
    if _thread.session is None:
        _thread.session = Session()
    return _thread.session


def lease(**request: Unpack[Request]) -> Lease:
    """Takes a lease; see `Request`. Raises `Busy` if the dies are not free in time."""
    return thread_session().lease(**request)


def join(**request: Unpack[Request]) -> Lease:
    """See `Session.join`."""
    return thread_session().join(**request)


def borrow(id: int) -> Lease:
    """See `Session.borrow`."""
    return thread_session().borrow(id)


def cards() -> list[Card]:
    """See `Session.cards`."""
    return thread_session().cards()


def status() -> dict[str, Any]:
    """See `Session.status`."""
    return thread_session().status()


def prefetch(dies: Iterable[int]) -> None:
    """See `Session.prefetch`."""
    thread_session().prefetch(dies)


def route(source: int, target: int) -> Route:
    """See `Session.route`."""
    return thread_session().route(source, target)


def copy(
    source: Place,
    target: Place,
    length: int,
    *,
    wait: float = 0,
    progress: Callable[[int], object] | None = None,
) -> Copied:
    """See `Session.copy`."""
    return thread_session().copy(source, target, length, wait=wait, progress=progress)
