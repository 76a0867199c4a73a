"""Undo label switching, by matching components on all their parameters at once."""

import jax
import numpy as np
from scipy.optimize import linear_sum_assignment

from bayesgda.core.arrays import Array, take
from bayesgda.core.mixture import Mixture


def match(draws: Mixture, reference: Mixture, owners: Array) -> Array:
    """Return, (S, K), the component of each draw that plays each of the reference's.

    The order minimises the Kullback-Leibler divergence between the two joint distributions of a
    row and its component, so an empty component has no say. Components stay in their classes.
    """
    (S, K), density = draws.weights.shape, reference.replace(df=None).density()
    if draws.is_diagonal:
        traces = draws.factor**2 @ density.precisions().diagonal(axis1=1, axis2=2).T
    else:
        traces = draws.covariances.reshape(S, K, -1) @ density.precisions().reshape(K, -1).T
    fit = density.score(draws.flatten().means.T).log_joint.T.reshape(S, K, K) - traces / 2
    costs = np.where(owners[:, None] == owners, -draws.weights[..., None] * fit, np.inf).mT
    order = costs.argmin(1).argsort(1)
    for s in np.flatnonzero((np.sort(costs.argmin(1)) != np.arange(K)).any(1)):
        order[s] = linear_sum_assignment(costs[s])[1]
    return order


def find_orders(draws: Mixture, pivot: int, owners: Array) -> Array:
    """Match draws (S, K) to draw `pivot`, then to their own average until nothing changes.

    Within each class, the result is numbered by falling weight.
    """
    reference, order = take(draws, pivot), np.zeros(draws.weights.shape, int)
    for _ in range(10):
        order, before = match(draws, reference, owners), order
        if (order == before).all():
            break
        aligned = permute(draws, order)
        shares = aligned.weights / aligned.weights.sum(0)
        means = np.einsum("sk,skd->kd", shares, aligned.means)
        gaps = (aligned.means - means).transpose(1, 2, 0)
        spread = np.einsum("sk,skij->kij", shares, aligned.covariances)
        spread += (gaps * shares.T[:, None]) @ gaps.mT
        reference = Mixture.from_factor(aligned.weights.mean(0), means, np.linalg.cholesky(spread))
    return order[:, np.lexsort((-reference.weights, owners))]


def permute(tree: Array, order: Array) -> Array:
    """Reorder the component axis of every array in a pytree; `order` is (..., K)."""
    leading = np.indices(order.shape[:-1], sparse=True)
    return jax.tree.map(lambda leaf: leaf[*(index[..., None] for index in leading), order], tree)
