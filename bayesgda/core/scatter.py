"""Sums of squares and products, kept in full or as their diagonals.

A `Scatter` is a stack of G symmetric matrices that can be added and scaled: the data's scatters, or
a Wishart's scale. G is the number of components, or 1 if they are pooled. Its factorised
counterpart, which evaluates densities, is `Covariance`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import jax
import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import (
    Array,
    Index,
    append_axes,
    diagonal,
    embed,
    move_axis,
    namespace,
    safe_divide,
)


@dataclass(frozen=True)
class Scatter(ABC):
    """G symmetric d x d matrices, with any leading axes. Subclasses decide what is stored."""

    values: Array
    n_axes: ClassVar[int]  # the trailing axes of `values` that make one matrix
    is_diagonal: ClassVar[bool]

    @classmethod
    @abstractmethod
    def outer(cls, vectors: Float[Array, "*batch d"]) -> Self:
        """Return ``v v'`` for each vector."""

    @classmethod
    @abstractmethod
    def cross(cls, left: Float[Array, "*batch d B"], right: Float[Array, "*batch d B"]) -> Self:
        """Return ``sum_b left_b right_b'``, for columns that differ only by a weight each."""

    @classmethod
    @abstractmethod
    def of_diagonal(cls, diagonals: Float[Array, "*batch d"]) -> Self:
        """Return diagonal matrices."""

    @classmethod
    @abstractmethod
    def convert(cls, other: Scatter) -> Self:
        """Return `other` in this layout. Entries that it never kept become zero."""

    @property
    @abstractmethod
    def diagonal(self) -> Float[Array, "*batch G d"]:
        """The diagonals."""

    @property
    @abstractmethod
    def matrices(self) -> Float[Array, "*batch G d d"]:
        """The matrices, written out."""

    @abstractmethod
    def entries(self) -> tuple[Int[Array, " m"], Int[Array, " m"], Float[Array, "*batch G m"]]:
        """Return the row, column and value of each free entry, on or above the diagonal."""

    @abstractmethod
    def select(self, columns: Int[Array, " m"]) -> Self:
        """Return the rows and columns of some features."""

    @classmethod
    def zeros(cls, n_matrices: int, n_features: int) -> Self:
        """Return the scatters of no rows."""
        return cls(np.zeros((n_matrices, *cls.shape(n_features))))

    @classmethod
    def shape(cls, n_features: int) -> tuple[int, ...]:
        """Return the shape in which one matrix is stored."""
        return (n_features,) * cls.n_axes

    @property
    def n_matrices(self) -> int:
        """G."""
        return self.values.shape[-1 - self.n_axes]

    def __add__(self, other: Scatter) -> Scatter:
        if type(other) is type(self):
            return type(self)(self.values + other.values)
        return DenseScatter(self.matrices + other.matrices)

    def __sub__(self, other: Scatter) -> Scatter:
        return type(self)(self.values - other.values)

    def times(self, numbers: Float[Array, " *each"]) -> Self:
        """Multiply each matrix by its number, (..., G), or all by one."""
        return type(self)(self.values * append_axes(numbers, self.n_axes))

    def over(self, counts: Float[Array, "*batch G"]) -> Self:
        """Divide each matrix by its count; where that is zero, it is left as it is."""
        return type(self)(safe_divide(self.values, append_axes(counts, self.n_axes)))

    def in_units(self, factors: Float[Array, "*batch d"]) -> Self:
        """Return ``diag(factors) W diag(factors)``: the scatters once the columns are rescaled."""
        return type(self)(self.values * self.outer(factors).values)

    def pooled(self) -> Self:
        """Return the sum of the G matrices, as a stack of one."""
        return type(self)(self.values.sum(-1 - self.n_axes, keepdims=True))

    def total(self, weights: Float[Array, "*batch K"]) -> Self:
        """Return ``sum_k weights_k W_k`` as a stack of one, where one matrix may serve all k."""
        if self.n_matrices == 1:
            return self.times(weights.sum(-1, keepdims=True))
        return self.times(weights).pooled()

    def first(self) -> Self:
        """Return the first matrix, as a stack of one."""
        index: Index = (..., slice(1), *[slice(None)] * self.n_axes)
        return type(self)(self.values[index])

    def plus_outer(self, vectors: Float[Array, "*batch K d"], weights: Array) -> Scatter:
        """Add ``weights_k v_k v_k'`` to each component's matrix, or all to a pooled one."""
        if self.n_matrices == vectors.shape[-2]:
            return self + self.outer(vectors).times(weights)
        columns = vectors.mT[..., None, :, :]
        return self + self.cross(columns * weights[..., None, None, :], columns)

    def plus_diagonal(self, diagonals: Array) -> Scatter:
        """Add diagonals (..., K, d) to each component's matrix, or all to a pooled one."""
        if self.n_matrices == 1:
            diagonals = diagonals.sum(-2, keepdims=True)
        return self + self.of_diagonal(diagonals)

    def towards(self, diagonals: Array, amount: Array) -> Scatter:
        """Move each matrix a fraction `amount` (..., G) of the way to a diagonal one."""
        return self + (self.of_diagonal(diagonals) - self).times(amount)

    def weighted_sum(self, weights: Float[Array, "S K"]) -> Self:
        """Sum a stack (S, G) over its first axis, with weights of its own for each component."""
        by_matrix = move_axis(self.values.reshape(len(weights), self.n_matrices, -1), 0, 1)
        total = weights.T[:, None] @ by_matrix
        return type(self)(total.reshape(-1, *self.values.shape[2:]))

    def traces_with(self, other: Scatter) -> Float[Array, "*batch G H"]:
        """Return ``tr(A_g B_h)`` for every matrix A here and each of the H matrices B."""
        if self.is_diagonal or other.is_diagonal:
            return self.diagonal @ other.diagonal.T
        size = self.values.shape[-1] ** 2
        return self.values.reshape(*self.values.shape[:-2], size) @ other.values.reshape(-1, size).T


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseScatter(Scatter):
    """Scatters in full: `values` is (..., G, d, d)."""

    n_axes = 2
    is_diagonal = False

    @classmethod
    def outer(cls, vectors: Array) -> Self:
        return cls(vectors[..., None] * vectors[..., None, :])

    @classmethod
    def cross(cls, left: Array, right: Array) -> Self:
        return cls(left @ right.mT)

    @classmethod
    def of_diagonal(cls, diagonals: Array) -> Self:
        return cls(embed(diagonals))

    @classmethod
    def convert(cls, other: Scatter) -> Self:
        return cls(other.matrices)

    @property
    def diagonal(self) -> Array:
        return diagonal(self.values)

    @property
    def matrices(self) -> Array:
        return self.values

    def entries(self) -> tuple[Array, Array, Array]:
        rows, columns = np.triu_indices(self.values.shape[-1])
        return rows, columns, self.values[..., rows, columns]

    def select(self, columns: Array) -> Self:
        return type(self)(self.values[..., columns][..., columns, :])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DiagonalScatter(Scatter):
    """Sums of squares alone: `values` is (..., G, d)."""

    n_axes = 1
    is_diagonal = True

    @classmethod
    def outer(cls, vectors: Array) -> Self:
        return cls(vectors**2)

    @classmethod
    def cross(cls, left: Array, right: Array) -> Self:
        return cls(sum_products(left, right))

    @classmethod
    def of_diagonal(cls, diagonals: Array) -> Self:
        return cls(diagonals)

    @classmethod
    def convert(cls, other: Scatter) -> Self:
        return cls(other.diagonal)

    @property
    def diagonal(self) -> Array:
        return self.values

    @property
    def matrices(self) -> Array:
        return embed(self.values)

    def entries(self) -> tuple[Array, Array, Array]:
        features = np.arange(self.values.shape[-1])
        return features, features, self.values

    def select(self, columns: Array) -> Self:
        return type(self)(self.values[..., columns])


def sum_products(left: Array, right: Array) -> Array:
    """Return ``(left * right).sum(-1)``; in NumPy, without holding the products."""
    if namespace(left, right) is np:
        return np.einsum("...b,...b->...", left, right)
    return (left * right).sum(-1)
