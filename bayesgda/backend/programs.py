"""Compile functions, and keep a bounded number of the programs.

JAX keeps thousands for each function. Each holds megabytes and hundreds of memory maps, and Linux
ends a process at 65,530 maps.
"""

from collections.abc import Callable
from functools import wraps
from itertools import count
from typing import Any, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")

MOST_PROGRAMS = 64  # a search over every structure needs about ten

_jitted: dict[Callable, Callable] = {}
_traces = count(1)


def jit(function: Callable[P, T], **options: Any) -> Callable[P, T]:
    """Return ``jax.jit(function, **options)``, whose programs count towards `MOST_PROGRAMS`.

    At the limit all of ours are let go, and those still in use are compiled again. JAX frees a
    function's programs with the function, so no cache of anyone else's is cleared.
    """

    def fresh() -> Callable[P, T]:
        @wraps(function)
        def counted(*args: P.args, **kwargs: P.kwargs) -> T:  # runs only when JAX traces it
            if next(_traces) % MOST_PROGRAMS == 0:
                _jitted.clear()
            return function(*args, **kwargs)

        return jax.jit(counted, **options)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return (_jitted.get(call) or _jitted.setdefault(call, fresh()))(*args, **kwargs)

    return call
