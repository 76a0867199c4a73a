"""Draws of a mixture's parameters, from a posterior or a prior."""

from __future__ import annotations

import math

import jax
import numpy as np

from bayesgda.backend.arrays import Index
from bayesgda.backend.trees import merge_axes, take
from bayesgda.core.covariance import Covariance
from bayesgda.core.mixture import Mixture


@jax.tree_util.register_pytree_node_class
class Draws(Mixture):
    """One `Mixture` for each draw, with the leading axes (chain, draw).

    Every attribute and method of `Mixture` gives one result a draw, behind those two axes:

    ==========================================  ==============================================
    ``weights``, ``means``, ``covariances``     (chain, draw, K), (..., K, d), (..., K, d, d)
    ``log_prob(X)``, for X of shape (n, d)      (chain, draw, n)
    ``cdf(x)``, ``quantile(q)``                 (chain, draw), then the shape of x or q
    ``sample(n)``                               (chain, draw, n, d) and (chain, draw, n)
    ``marginal``, ``condition``, the algebra    `Draws`
    ==========================================  ==============================================

    Indexing picks draws: ``draws[0, 5]`` is a `Mixture`, and ``draws[:, ::10]`` is thinned `Draws`.

    Examples
    --------
    >>> import bayesgda as bg
    >>> from sklearn.datasets import load_iris
    >>> draws = bg.BayesianQDA(random_state=0).fit(*load_iris(return_X_y=True)).draws_
    >>> draws.condition([0, 1, 2], [6.0, 3.0, 4.5]).quantile([0.05, 0.95]).shape
    (4, 1000, 2)
    """

    @classmethod
    def from_mixture(cls, mixture: Mixture) -> Draws:
        """Take the parameters of a mixture, or of a stack of them, as draws."""
        return cls.of(mixture.weights, mixture.means, mixture.sigma, mixture.df)

    @property
    def shape(self) -> tuple[int, ...]:
        """The leading axes: the numbers of chains, and of draws in each."""
        return self.weights.shape[:-1]

    def __getitem__(self, index: Index) -> Mixture:
        positions = np.arange(math.prod(self.shape)).reshape(self.shape)[index]
        fields, _ = take(self.pooled(), positions).tree_flatten()
        return Draws.of(*fields) if positions.ndim else Mixture.of(*fields)

    def pooled(self) -> Draws:
        """Return the draws of all chains on one leading axis."""
        return merge_axes(self, len(self.shape))

    def parameter_means(self) -> Mixture:
        """Return the mixture whose weights, means, covariances and df are averages of the draws."""
        axes = tuple(range(len(self.shape)))
        parameters = self.weights, self.means, self.sigma.scatter(), self.df
        weights, means, covariances, df = jax.tree.map(lambda part: part.mean(axes), parameters)
        return Mixture.of(weights, means, Covariance.of(covariances, self.n_components), df)
