"""Where compiled code runs: on the processor, unless its rows were placed on an accelerator.

A step on a few thousand rows is over before a GPU has launched its kernels, so only large passes
go there.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from bayesgda.backend.forks import require_unforked
from bayesgda.backend.programs import jit

P = ParamSpec("P")
T = TypeVar("T")


@cache
def _processor() -> jax.Device | None:
    with suppress(RuntimeError):  # JAX_PLATFORMS may leave it out
        return jax.local_devices(backend="cpu")[0]
    return None


def accelerator() -> jax.Device | None:
    """Return JAX's first GPU, if there is one. TPUs and Apple's chips lack float64."""
    device = jax.local_devices()[0]
    return device if device.platform in ("gpu", "cuda", "rocm") else None


@contextmanager
def _scope() -> Iterator[None]:
    """Set, for this thread, each of JAX's options that could change our results or stop them."""
    require_unforked()
    with (
        jax.enable_x64(True),
        jax.default_device(_processor()),
        jax.default_matmul_precision(None),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.threefry_partitionable(True),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
        jax.debug_nans(False),  # a collapsed run is NaN, and a padded component's weight log 0
        jax.debug_infs(False),
        jax.debug_key_reuse(False),
        jax.check_tracer_leaks(False),
    ):
        yield


def place(tree: T, device: jax.Device | None = None) -> T:
    """Hand NumPy arrays to JAX once, for many calls; those calls then run on any `device` given."""
    with _scope():
        return jax.device_put(tree, device)


def on_host(function: Callable[P, T]) -> Callable[P, T]:
    """Run JAX code in float64, in this thread only, and bring its results back to NumPy."""

    @wraps(function)
    def scoped(*args: P.args, **kwargs: P.kwargs) -> T:
        with _scope():
            return jax.tree.map(np.asarray, function(*args, **kwargs))

    return scoped


def compiled(function: Callable[P, T], **options: Any) -> Callable[P, T]:
    """Compile a function of rows with the widest vectors that the processor has, `on_host`."""
    wide_vectors = {"xla_cpu_prefer_vector_width": 512}
    return on_host(jit(function, compiler_options=wide_vectors, **options))
