"""Treat a pytree of arrays, such as a stack of mixtures, as one array along its leading axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from bayesgda.backend.arrays import Array, Flag, Index, append_axes, namespace

Tree = TypeVar("Tree")


def static(**options: Any) -> Any:
    """Declare a dataclass field that is part of a compiled program, not an input to it."""
    return field(metadata={"static": True}, **options)


def stack(trees: Sequence[Tree]) -> Tree:
    """Stack like pytrees along a new first axis."""
    return jax.tree.map(lambda *leaves: namespace(*leaves).stack(leaves), *trees)


def concatenate(trees: Sequence[Tree], axis: int = 0) -> Tree:
    """Join like pytrees along an existing leading axis."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=axis), *trees)


def take(tree: Tree, index: Index) -> Tree:
    """Index the leading axes of every array."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def choose(condition: Flag, if_true: Tree, if_false: Tree) -> Tree:
    """Select between like pytrees on a traced condition."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def choose_each(conditions: Bool[Array, " n"], if_true: Tree, if_false: Tree) -> Tree:
    """Select between like pytrees for each entry of their first axis."""

    def select(a: Array, b: Array) -> Array:
        return jnp.where(append_axes(conditions, a.ndim - 1), a, b)

    return jax.tree.map(select, if_true, if_false)


def merge_axes(tree: Tree, n_axes: int = 2) -> Tree:
    """Merge the first `n_axes` axes, such as (chain, draw), into one."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[n_axes:]), tree)


def evenly_spaced(tree: Tree, n: int) -> Tree:
    """Take up to `n` evenly spaced entries from the axes (chain, draw), on to one leading axis."""
    n_chains, n_draws = jax.tree.leaves(tree)[0].shape[:2]
    total = n_chains * n_draws
    positions = np.linspace(0, total - 1, min(n, total)).astype(int)
    return take(tree, np.divmod(positions, n_draws))


def take_components(tree: Tree, order: Int[Array, "*batch chosen"]) -> Tree:
    """Index the axis after `batch`, with a different `order` for each entry of the batch."""
    leading = [index[..., None] for index in np.indices(order.shape[:-1], sparse=True)]
    return take(tree, (*leading, order))
