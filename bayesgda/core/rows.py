"""Rows as compiled code takes them: in blocks, on the device that suits their size."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array, Scalar
from bayesgda.backend.devices import accelerator, place
from bayesgda.backend.threads import n_cores
from bayesgda.backend.trees import static, take
from bayesgda.core.scatter import Scatter

_USUAL_BLOCK = 256
_LEAST_CAPACITY = 32  # blocks, so that all small tables share one program
SMALL = _USUAL_BLOCK * _LEAST_CAPACITY  # the rows of such a table
_CALL_SECONDS = 2e-4  # for which a thread's call into JAX holds Python's lock
_GPU_SECONDS = 4e-3  # a pass this long on one core gains more on a GPU than its launches cost
_GPU_CELLS = 2**27  # numbers in a block's temporaries on a GPU: a gigabyte
MOST_EXPANDED = 64  # columns for which the E-step forms every product; past them it uses panels
_NARROW, _MIDDLING = 8, 16  # columns whose products fit the cache in a double block, and in one
_CHEAP_WIDTH = 6  # gaps a row that cost too little to be worth keeping apart
_USUAL_ROWS = 0.9  # of those with gaps; the emptier rest get a group of their own
_ALIGNMENT = 64  # bytes; JAX adopts an array so aligned without a copy


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """Rows in blocks, padded to one of a few sizes so that programs are reused.

    Only the first `n_blocks` blocks are read, and padding within them has weight zero.

    Attributes
    ----------
    values
        The rows, less `centre`.
    weights
        (capacity, B). If not `is_weighted`, (2, B): those of a full block, and of the last.
    labels
        Classes, -1 where unknown; None if there are none.
    width
        The most NaN cells that a row may have.
    """

    values: Float[Array, "capacity d B"]
    weights: Array
    labels: Int[Array, "capacity B"] | None
    centre: Float[Array, " d"]
    n_blocks: Scalar
    width: int = static()
    is_weighted: bool = static()

    @property
    def n_places(self) -> Scalar:
        """The rows in the blocks that are read, with their padding."""
        # Outside compiled code, JAX's own arithmetic would run under the user's settings.
        is_traced = isinstance(self.n_blocks, jax.core.Tracer)
        return (self.n_blocks if is_traced else int(self.n_blocks)) * self.weights.shape[1]

    def block_weights(self, index: Scalar) -> Array:
        """Return the weights of one block, (B,), or of several."""
        if self.is_weighted:
            return take(self.weights, index)
        is_last = index == self.n_blocks - 1
        return take(self.weights, 1 * is_last)

    def joined(self) -> Rows:
        """Return the blocks in use as one block, for work that needs all rows at once."""
        rows = jax.tree.map(np.asarray, self)
        used = np.arange(rows.n_blocks)
        blocks = *take((rows.values, rows.labels), used), rows.block_weights(used)
        values, labels, weights = jax.tree.map(lambda parts: np.hstack([*parts])[None], blocks)
        return Rows(values, weights, labels, rows.centre, np.int32(1), self.width, is_weighted=True)


class Blocking(NamedTuple):
    """How many rows make a block, how many threads share a pass, and any accelerator for it."""

    block_size: int = _USUAL_BLOCK
    n_threads: int = 1
    device: jax.Device | None = None

    @classmethod
    def of(
        cls, n_rows: int, n_features: int, layout: type[Scatter], resident: bool = True
    ) -> Blocking:
        """Fit a block's temporaries to a processor's cache, or make them enough to fill a GPU.

        Only `resident` rows, which are copied once for many passes, repay the trip to a GPU.
        """
        if n_rows <= SMALL:
            return cls()
        seconds = _pass_seconds(n_rows, n_features, layout)
        if resident and seconds > _GPU_SECONDS and (device := accelerator()):
            cells_per_row = n_features * min(n_features, MOST_EXPANDED) + MOST_EXPANDED
            most = min(_GPU_CELLS // cells_per_row, 2 * n_rows - 1)
            return cls(block_size=2 ** most.bit_length() // 2, device=device)
        # This many threads make the least of ``seconds / n + n * _CALL_SECONDS``.
        n_threads = min(max(round(math.sqrt(seconds / _CALL_SECONDS)), 1), n_cores())
        return cls(_cached_block_size(n_features), n_threads)


FEW_ROWS = Blocking()


def _pass_seconds(n_rows: int, n_features: int, layout: type[Scatter]) -> float:
    """Estimate a pass on one core, from the nanoseconds a row that benchmarks/speed.py shows."""
    products = 2 * n_features if layout.is_diagonal else n_features**2 / 4
    return 1e-9 * n_rows * (10 + products)


def _cached_block_size(n_features: int) -> int:
    """The expansion's features grow as d^2, until panels take over from them."""
    if n_features <= _NARROW:
        return 2 * _USUAL_BLOCK
    if _MIDDLING < n_features <= MOST_EXPANDED:
        return _USUAL_BLOCK // 2
    return _USUAL_BLOCK


def pack(
    X: Float[np.ndarray, "n d"],
    labels: Int[Array, " n"] | None,
    weights: Float[Array, " n"] | None,
    centre: Float[Array, " d"],
    blocking: Blocking = FEW_ROWS,
) -> tuple[Rows, ...]:
    """Copy rows to the device, keeping those with gaps apart so that the others stay fast."""
    if not np.isnan(X.sum()):
        return (_pack(X, labels, weights, centre, blocking, width=0),)
    widths = np.isnan(X).sum(1)
    # A row costs the cube of its group's width, which a few nearly empty rows must not set.
    usual = max(_CHEAP_WIDTH, int(np.quantile(widths[widths > 0], _USUAL_ROWS)))
    groups = []
    for fewest, most in (0, 0), (1, usual), (usual + 1, X.shape[1]):
        members = np.flatnonzero((widths >= fewest) & (widths <= most))
        if members.size:
            width = int(widths[members].max())
            width += width % 2  # which halves the number of programs
            groups.append(_pack(*take((X, labels, weights), members), centre, blocking, width))
    return tuple(groups)


def _pack(
    X: Array,
    labels: Array | None,
    weights: Array | None,
    centre: Array,
    blocking: Blocking,
    width: int,
) -> Rows:
    n, size = len(X), blocking.block_size
    if blocking.device:  # each gap adds a row and a column to the matrices that a block holds
        size = max(size >> (width**2 // 8).bit_length(), _USUAL_BLOCK)
    n_blocks, n_full = math.ceil(n / size), n // size
    # Unused blocks cost no memory on the host, but an accelerator would get a copy of them.
    capacity = max(1 if blocking.device else _LEAST_CAPACITY, 2 ** (n_blocks - 1).bit_length())

    def blocked(column: Array, fill: Scalar, dtype: type) -> np.ndarray:
        out = _aligned_zeros((capacity, *column.shape[1:], size), dtype)
        view = np.moveaxis(out, -1, 1)
        view[:n_full] = column[: n_full * size].reshape(view[:n_full].shape)
        view[n_full:n_blocks] = fill
        view[n_full:n_blocks, : n - n_full * size] = column[n_full * size :]
        return out

    values = blocked(X, centre, np.float64)
    values[:n_blocks] -= centre[:, None]
    if weights is None:
        n_last = n - (n_blocks - 1) * size
        block_weights = 1.0 * (np.arange(size) < np.array([[size], [n_last]]))
    else:
        block_weights = blocked(weights, 0.0, np.float64)
    rows = Rows(
        values=values,
        weights=block_weights,
        labels=None if labels is None else blocked(labels, -1, np.int32),
        centre=centre,
        n_blocks=np.int32(n_blocks),
        width=width,
        is_weighted=weights is not None,
    )
    return place(rows, blocking.device)


def _aligned_zeros(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Allocate zeros that JAX can adopt without a copy. Pages never written cost no memory."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(n_bytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + n_bytes].view(dtype).reshape(shape)
