"""Spread independent work (blocks, starts, chains) over the cores."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import joblib
import scipy.linalg  # noqa: F401  (loads the BLAS that JAX calls, so that the controller sees it)
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")

_WORKER = "bayesgda"
_lock = threading.Lock()
_limits: list[Any] = []


@cache
def n_cores() -> int:
    """Return the number of cores this process may use."""
    return joblib.cpu_count()


@cache
def _pool(process: int) -> ThreadPoolExecutor:  # one a process: threads do not survive a fork
    return ThreadPoolExecutor(n_cores(), thread_name_prefix=_WORKER)


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep BLAS from competing with our threads; the last caller to leave restores it."""
    with _lock:
        _limits.append(None if _limits else _blas().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            if limit := _limits.pop():
                limit.restore_original_limits()


def map_threads(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return ``[function(item) for item in items]``, computed on every core."""
    items = list(items)
    if len(items) < 2 or threading.current_thread().name.startswith(_WORKER):
        return [function(item) for item in items]
    with serial_blas():
        return list(_pool(os.getpid()).map(function, items))
