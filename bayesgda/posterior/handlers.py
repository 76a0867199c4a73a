"""Run a NumPyro model apart from any other. NumPyro has one stack of handlers for all threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from numpyro import handlers

_lock = threading.RLock()


@contextmanager
def own_handlers() -> Iterator[None]:
    """Hold the stack, and hide our sites from any handlers of the caller's that are on it.

    Call no jitted function in here that enters this itself: JAX may wait for another thread that
    is tracing the same function, while that thread waits for the stack.
    """
    with _lock, handlers.block():
        yield
