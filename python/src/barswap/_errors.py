"""One exception for each of libbarswap's failures."""


class Error(Exception):
    """The base of barswap's exceptions."""

    # Tracebacks then show the public name.
    __module__ = "barswap"

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "barswap"


class Invalid(Error, ValueError):
    """An argument is malformed, or names a card or die that is not there."""


class Busy(Error):
    """Others hold the dies or their slots. Waiting may help."""


class NeverFits(Error):
    """Waiting would not help."""


class NotRunning(Error):
    """Nothing listens on the socket."""


class Restarted(Error):
    """The connection is lost, and its leases with it. The session's next call connects again."""


class LeaseEnded(Error):
    """The lease was released or revoked, or never existed."""


class OutOfRange(Error, ValueError):
    """A range does not lie within its window."""


class Interrupted(Error):
    """A signal cut a wait short. Users see only what its handler raises."""


class NotPermitted(Error):
    """The socket, the lease or the die is not the caller's to use."""


class CannotLock(Error):
    """The process may not page-lock that much memory."""


class Forked(Error):
    """The session or lease was made before a fork, and is the parent's."""


class Failed(Error):
    """The hardware, the system or barswap itself failed."""


BY_STATUS: dict[int, type[Error]] = {
    1: Invalid,
    2: Busy,
    3: NeverFits,
    4: NotRunning,
    5: Restarted,
    6: LeaseEnded,
    7: OutOfRange,
    8: Interrupted,
    9: NotPermitted,
    10: CannotLock,
    11: Forked,
    12: Failed,
}
