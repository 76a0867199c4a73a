"""Rows as compiled code takes them: in blocks, on the device that suits their size."""

from dataclasses import dataclass, field, replace

import jax
import numpy as np

from bayesgda.core.arrays import Array, take
from bayesgda.core.devices import accelerator_for, place

SMALL = 8192  # up to this many rows share one program


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """Rows in blocks, padded to one of a few sizes so that programs are reused.

    Only the first `n_blocks` blocks are read, and padding within them has weight zero.
    """

    values: Array  # (capacity, d, B), less `centre`
    weights: Array  # (capacity, B)
    labels: Array  # (capacity, B) classes, -1 where unknown; None if all are unknown
    centre: Array  # (d,)
    n_blocks: Array
    width: int = field(metadata={"static": True})  # at most this many NaN cells a row
    is_weighted: bool = field(metadata={"static": True})  # if not, weights only mark the padding

    def joined(self) -> "Rows":
        """Return the blocks in use as one block, for work that needs all rows at once."""
        blocks = {"values": self.values, "weights": self.weights, "labels": self.labels}
        used = jax.tree.map(
            lambda all_: np.hstack([*np.asarray(all_)[: int(self.n_blocks)]])[None], blocks
        )
        return replace(self, **used, n_blocks=np.int32(1))


@dataclass(frozen=True)
class Layout:
    """Where rows go, and how many make a block."""

    block_size: int = 256
    accelerator: jax.Device | None = None

    @classmethod
    def of(cls, n_rows: int, n_features: int) -> "Layout":
        """Fit a block's temporaries to a processor's cache, or make them enough to fill a GPU."""
        if n_rows <= SMALL:
            return cls()
        if accelerator := accelerator_for(n_rows, n_features):
            most = 2**27 // (n_features * min(n_features, 64) + 64)
            return cls(2 ** min(most, 2 * n_rows - 1).bit_length() // 2, accelerator)
        return cls(1024 if n_features <= 2 else 512 if n_features <= 12 else 256)


def pack(
    X: Array, labels: Array, weights: Array, centre: Array, layout: Layout = Layout()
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
    n_blocks, whole = -(-n // size), n // size
    # Unused blocks cost no memory on the host, but an accelerator would get a copy of them.
    capacity = max(1 if layout.accelerator else 32, 2 ** (n_blocks - 1).bit_length())

    def blocked(column: Array, fill: Array, dtype: type) -> Array:
        out = _aligned((capacity, *column.shape[1:], size), dtype)
        view = np.moveaxis(out, -1, 1)
        view[:whole] = column[: whole * size].reshape(view[:whole].shape)
        view[whole:n_blocks] = fill
        view[whole:n_blocks, : n - whole * size] = column[whole * size :]
        return out

    values = blocked(X, centre, np.float64)
    values[:n_blocks] -= centre[:, None]
    weights = blocked(np.broadcast_to(1.0, n) if weights is None else weights, 0.0, np.float64)
    labels = None if labels is None else blocked(labels, -1, np.int32)
    rows = Rows(values, weights, labels, centre, np.int32(n_blocks), width, is_weighted)
    return place(rows, layout.accelerator)


def _aligned(shape: tuple[int, ...], dtype: type) -> Array:
    """Allocate zeros that JAX can adopt without a copy. Pages never written cost no memory."""
    n_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(n_bytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + n_bytes].view(dtype).reshape(shape)
