"""Lets the preparation of a request notice, however deep in a call it is, that its caller has left."""

import threading
from contextvars import ContextVar

from evenstream.errors import Cancelled

caller_left: ContextVar[threading.Event | None] = ContextVar("caller_left", default=None)


def check_cancelled() -> None:
    """Call it often in work whose length a caller decides. Outside a request's preparation it does nothing."""
    if (event := caller_left.get()) and event.is_set():
        raise Cancelled("The caller has left.")
