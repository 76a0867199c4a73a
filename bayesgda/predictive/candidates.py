r"""The conjugate posteriors that a stack is made of, which are more and less pooled and shrunk.

With pooling :math:`f` and :math:`m` pseudo-rows, a component with scatter :math:`W_k` on
:math:`r_k = n_k - 1` degrees of freedom gets the scale and degrees of freedom

.. math::
    \Psi_k = W_k + f \sum_{j \ne k} W_j + m \operatorname{diag}(v), \qquad
    \nu_k = r_k + f \sum_{j \ne k} r_j + m,

where :math:`v` holds the pooled variances. The means are flat.
"""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from bayesgda.backend.arrays import Array
from bayesgda.core.m_step import Frame, Rule
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import DiagonalScatter, Scatter
from bayesgda.core.structures import Structure
from bayesgda.mle.labelled import m_step_on_host
from bayesgda.priors.conjugate import Conjugate, Location, form_of
from bayesgda.priors.scales import within_variances

_POOLINGS = 0.0, 0.3, 1.0
_PSEUDO_ROWS = 0.5, 4.0, 32.0, 1000.0
_FEW_FEATURES = 8  # past which a full covariance needs pseudo-rows in proportion to its size
_ROWS_TO_SPARE = 2  # for each feature, from which a covariance is also tried with no pseudo-rows
_ROUNDING = 1e-9  # of all rows: the pseudo-rows that only keep a singular scatter invertible
_LEAST_STRENGTH = 1e-3  # rows behind the mean of a subclass that EM left empty
_CYCLES = 10  # of an iterative M-step, whose every cycle gives covariances of the right structure


class Recipe(NamedTuple):
    """How a candidate borrows strength, and whether it sets any unlabelled rows aside."""

    pooling: float
    pseudo_rows: float
    labelled_only: bool = False

    def conjugate(self, structure: Structure, moments: Moments) -> Conjugate:
        """Return the candidate's posterior, given the components' moments."""
        counts, d = moments.counts, moments.means.shape[1]
        is_shared, own_rows = self.pooling == 1, np.maximum(counts - 1, 0)
        pseudo_rows = max(self.pseudo_rows, _ROUNDING * counts.sum())
        rows = self.rows(own_rows) + pseudo_rows
        scale: Scatter = moments.scatters.pooled()
        if not is_shared:
            others = scale.times(np.array([self.pooling]))
            scale = moments.scatters.times(np.array([1 - self.pooling])) + others
        scale += moments.layout.of_diagonal(pseudo_rows * _target(moments)[None])
        if not (is_shared or structure.is_conjugate):
            scale = _with_structure(structure, moments._replace(counts=rows, scatters=scale))
        form, df = form_of(structure), rows
        if form == "full":
            df = rows + d - 1
        elif form == "scalar":
            df, scale = (
                d * rows,
                DiagonalScatter(scale.diagonal.sum(-1, keepdims=True) * np.ones(d)),
            )
        location = Location(counts + 1, moments.means, np.maximum(moments.masses, _LEAST_STRENGTH))
        return Conjugate(location, df, scale, is_shared, form)

    def rows(self, own: Float[Array, " K"]) -> Float[Array, " K"]:
        """Return the degrees of freedom that each component has, with those that it borrows."""
        return (1 - self.pooling) * own + self.pooling * own.sum()


def recipes(structure: Structure, moments: Moments) -> list[Recipe]:
    """List the candidates for a structure. None has freer covariances than it has.

    The list's length depends on the structure alone, so that scores add up over batches of rows.
    Where rows are too few for a candidate without pseudo-rows, its neighbour takes its place.
    """
    if structure.is_shared and structure.is_diagonal:  # there is nothing to pool or to shrink
        return [Recipe(1.0, _PSEUDO_ROWS[0])]
    poolings = _POOLINGS if structure.is_conjugate else (0.0, 1.0)
    depth = 1 if structure.is_diagonal else moments.means.shape[1]
    levels = [rows * max(1, depth / _FEW_FEATURES) for rows in _PSEUDO_ROWS]
    listed = []
    for pooling, level in product((1.0,) if structure.is_shared else poolings, (0.0, *levels)):
        recipe = Recipe(pooling, level)
        if not level and recipe.rows(moments.counts - 1).min() < _ROWS_TO_SPARE * depth:
            recipe = Recipe(pooling, levels[0])
        listed.append(recipe)
    return listed


def _target(moments: Moments) -> Float[Array, " d"]:
    """Return the pooled variances, allowing for the row that each mean uses up."""
    n_rows, n_free = moments.counts.sum(), np.maximum(moments.counts - 1, 0).sum()
    return within_variances(moments) * (n_rows / n_free if n_free >= 1 else 1.0)


def _with_structure(structure: Structure, moments: Moments) -> Scatter:
    """Replace scatters by their most likely values under a structure that has no conjugate form."""
    n_cycles = 1 if structure.is_closed_form else _CYCLES
    rule, frame = Rule.of(structure), Frame.start(structure, moments)
    for _ in range(n_cycles):
        sigma, frame = m_step_on_host(rule, moments, frame)
    return sigma.scatter().times(moments.counts)
