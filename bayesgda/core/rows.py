"""Rows as compiled code takes them: in blocks, on the device that suits their size."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from bayesgda.core.arrays import Array, take
from bayesgda.core.devices import accelerator, place
from bayesgda.core.threads import n_cores

SMALL = 8192  # up to this many rows share one program
_CALL = 2e-4  # seconds that a thread's call into JAX holds Python's lock
_ACCELERATED = 4e-3  # a pass of this many seconds gains more on a GPU than its launches cost


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """Rows in blocks, padded to one of a few sizes so that programs are reused.

    Only the first `n_blocks` blocks are read, and padding within them has weight zero.
    """

    values: Array  # (capacity, d, B), less `centre`
    weights: Array  # (capacity, B); if not `is_weighted`, (2, B): of a full block, and of the last
    labels: Array  # (capacity, B) classes, -1 where unknown; None if all are unknown
    centre: Array  # (d,)
    n_blocks: Array
    width: int = field(metadata={"static": True})  # at most this many NaN cells a row
    is_weighted: bool = field(metadata={"static": True})

    def block_weights(self, index: Array) -> Array:
        """Return the weights of one block, (B,), or of several."""
        return self.weights[index if self.is_weighted else 1 * (index == self.n_blocks - 1)]

    def joined(self) -> "Rows":
        """Return the blocks in use as one block, for work that needs all rows at once."""
        rows = jax.tree.map(np.asarray, self)
        used = np.arange(rows.n_blocks)
        blocks = *take((rows.values, rows.labels), used), rows.block_weights(used)
        values, labels, weights = jax.tree.map(lambda parts: np.hstack([*parts])[None], blocks)
        return Rows(values, weights, labels, rows.centre, np.int32(1), self.width, True)


class Layout(NamedTuple):
    """How many rows make a block, how many threads share a pass, and any accelerator for it."""

    block_size: int = 256
    n_threads: int = 1
    device: jax.Device | None = None

    @classmethod
    def of(cls, n_rows: int, n_features: int, is_diagonal: bool, resident: bool = True) -> "Layout":
        """Fit a block's temporaries to a processor's cache, or make them enough to fill a GPU.

        Only `resident` rows, which are copied once for many passes, repay the trip to a GPU.
        """
        if n_rows <= SMALL:
            return cls()
        products = n_features * (2 if is_diagonal else n_features / 4)
        seconds = 1e-9 * n_rows * (10 + products)  # a rough pass on one core
        if resident and seconds > _ACCELERATED and (device := accelerator()):
            most = 2**27 // (n_features * min(n_features, 64) + 64)
            return cls(2 ** min(most, 2 * n_rows - 1).bit_length() // 2, 1, device)
        # This many threads make the least of ``seconds / n + n * _CALL``.
        n_threads = min(max(round(math.sqrt(seconds / _CALL)), 1), n_cores())
        # The expansion's features grow as d^2; past 64 columns, panels take over from them.
        return cls(512 if n_features <= 8 else 128 if 16 < n_features <= 64 else 256, n_threads)


FEW_ROWS = Layout()


def pack(
    X: Array, labels: Array, weights: Array, centre: Array, layout: Layout = FEW_ROWS
) -> tuple[Rows, ...]:
    """Copy rows (n, d) to the device, keeping those with gaps apart so the others stay fast."""
    if not np.isnan(X.sum()):
        return (_pack(X, labels, weights, centre, layout, 0),)
    widths = np.isnan(X).sum(1)
    # A row costs the cube of its group's width, so a few nearly empty rows get their own group.
    usual = max(6, int(np.quantile(widths[widths > 0], 0.9)))
    groups = []
    for low, high in (-1, 0), (0, usual), (usual, X.shape[1]):
        if (rows := np.flatnonzero((widths > low) & (widths <= high))).size:
            width = int(widths[rows].max())
            x, own_labels, own_weights = take((X, labels, weights), rows)
            groups.append(_pack(x, own_labels, own_weights, centre, layout, width + width % 2))
    return tuple(groups)


def _pack(
    X: Array, labels: Array, weights: Array, centre: Array, layout: Layout, width: int
) -> Rows:
    n, size, is_weighted = len(X), layout.block_size, weights is not None
    if layout.device:  # each gap adds a row and a column to the matrices that a block holds
        size = max(size >> (width**2 // 8).bit_length(), 256)
    n_blocks, whole = -(-n // size), n // size
    # Unused blocks cost no memory on the host, but an accelerator would get a copy of them.
    capacity = max(1 if layout.device else 32, 2 ** (n_blocks - 1).bit_length())

    def blocked(column: Array, fill: Array, dtype: type) -> Array:
        out = _aligned((capacity, *column.shape[1:], size), dtype)
        view = np.moveaxis(out, -1, 1)
        view[:whole] = column[: whole * size].reshape(view[:whole].shape)
        view[whole:n_blocks] = fill
        view[whole:n_blocks, : n - whole * size] = column[whole * size :]
        return out

    values = blocked(X, centre, np.float64)
    values[:n_blocks] -= centre[:, None]
    if is_weighted:
        weights = blocked(weights, 0.0, np.float64)
    else:
        weights = 1.0 * (np.arange(size) < [[size], [n - (n_blocks - 1) * size]])
    labels = None if labels is None else blocked(labels, -1, np.int32)
    rows = Rows(values, weights, labels, centre, np.int32(n_blocks), width, is_weighted)
    return place(rows, layout.device)


def _aligned(shape: tuple[int, ...], dtype: type) -> Array:
    """Allocate zeros that JAX can adopt without a copy. Pages never written cost no memory."""
    n_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(n_bytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + n_bytes].view(dtype).reshape(shape)
