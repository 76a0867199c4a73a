"""Spread independent work (blocks, starts, chains) over the cores."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import joblib
import scipy.linalg  # noqa: F401  (loads the BLAS that JAX calls, so that the controller sees it)
from threadpoolctl import ThreadpoolController

from bayesgda.backend.locks import BLAS_LOCK

T = TypeVar("T")
R = TypeVar("R")

_WORKER = "bayesgda"


@cache
def n_cores() -> int:
    """Return the number of cores this process may use.

    joblib and Dask give each of their worker processes its share as ``OMP_NUM_THREADS``.
    """
    share = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if share.isdecimal() and int(share) > 0:
        return min(int(share), joblib.cpu_count())
    return joblib.cpu_count()


@cache
def _pool(process: int) -> ThreadPoolExecutor:  # one a process: threads do not survive a fork
    return ThreadPoolExecutor(n_cores(), thread_name_prefix=_WORKER)


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep BLAS from competing with our threads.

    Only the thread that set a limit can lift it, and some builds have a limit for each thread. So
    a caller undoes what it did itself, and one that finds BLAS serial does nothing.
    """
    with BLAS_LOCK:
        threaded = [lib.filepath for lib in _blas().lib_controllers if lib.num_threads != 1]
        if threaded:
            limit = _blas().select(filepath=threaded).limit(limits=1).__enter__()
    try:
        yield
    finally:
        if threaded:
            with BLAS_LOCK:
                limit.__exit__(None, None, None)


def map_threads(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return ``[function(item) for item in items]``, computed on every core."""
    items = list(items)
    if len(items) < 2 or threading.current_thread().name.startswith(_WORKER):
        return [function(item) for item in items]
    with serial_blas():
        # Again in each worker, as the limit may be a thread's own, or another fit's to lift.
        return list(_pool(os.getpid()).map(serial_blas()(function), items))
