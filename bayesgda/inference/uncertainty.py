"""The spread of a new row's class probabilities, under the posterior given that row too."""

from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from bayesgda.core.arrays import Array, diagonal, take
from bayesgda.core.density import normalise
from bayesgda.core.linalg import invert_lower
from bayesgda.core.mixture import Mixture
from bayesgda.core.random import chi_square
from bayesgda.core.scoring import map_blocks, score_rows
from bayesgda.inference.conjugate import Conjugate, draw_weights
from bayesgda.inference.posterior import Atoms, Posterior, average, spread_out
from bayesgda.inference.prediction import Predictor

N_DRAWS = 2000


class Spread(NamedTuple):
    """Summaries over draws of the class probabilities p, for n rows."""

    lower: Array  # (n, classes)
    upper: Array  # (n, classes)
    information: Array  # (n,) ``H(E p) - E H(p)``
    effective_size: Array  # (n,) of the weighted draws


def probability_spread(
    posterior: Posterior, X: Array, owners: Array, class_prior: Array, prob: float
) -> Spread:
    """Summarise each row's class probabilities, holding only a few rows' draws at a time."""
    membership = (np.arange(owners.max() + 1)[:, None] == owners).astype(float)
    n_classes, d = len(membership), X.shape[1]
    out = np.empty((len(X), 2 * n_classes + 2))
    for rows, columns in patterns(X):
        if posterior.atoms:
            rng = np.random.default_rng(posterior.seed)
            n_each = -(-N_DRAWS // sum(len(atoms.shares) for atoms in posterior.atoms))
            sources = [
                _Updated(atoms, columns, n_each, owners, class_prior, rng)
                for atoms in posterior.atoms
            ]
        else:
            draws = reweight(spread_out(posterior.draws(), 2 * N_DRAWS), owners, class_prior)
            sources = [_Reweighted(draws, columns)]  # type: ignore[list-item]
        values = X[rows][:, columns]

        def summarise(block: slice, sources: list = sources, values: Array = values) -> Array:
            parts = [source.draw(np.asarray(values[block], dtype=float)) for source in sources]
            log_joint, log_weights = (np.concatenate(p, axis=-1) for p in zip(*parts, strict=True))
            proba = np.tensordot(membership, normalise(log_joint)[0], 1)
            return _summarise(proba, normalise(log_weights.T)[0].T, prob)

        out[rows] = map_blocks(summarise, len(rows), N_DRAWS * len(owners) * d)
    return Spread(out[:, :n_classes], out[:, n_classes:-2], out[:, -2], out[:, -1])


def reweight(mixture: Mixture, owners: Array, class_prior: Array) -> Mixture:
    """Give the classes the shares `class_prior`, if any, in each mixture of a stack."""
    if class_prior is None:
        return mixture
    weights = mixture.weights
    within = weights / (weights @ (owners[:, None] == owners))
    return mixture.replace(weights=within * class_prior[owners])


def patterns(X: Array) -> list[tuple[Array, Array]]:
    """Group rows by which cells they have; return each group's rows and observed columns."""
    observed = ~np.isnan(X)
    if observed.all():
        return [(np.arange(len(X)), np.arange(X.shape[1]))]
    masks, inverse, counts = np.unique(observed, axis=0, return_inverse=True, return_counts=True)
    groups = np.split(inverse.ravel().argsort(kind="stable"), counts.cumsum()[:-1])
    return [(rows, np.flatnonzero(mask)) for rows, mask in zip(groups, masks, strict=True)]


def _summarise(proba: Array, weights: Array, prob: float) -> Array:
    """Reduce probabilities (classes, B, S) with weights (B, S) to the rows of a `Spread`."""
    order = proba.argsort(-1)
    cumulative = np.take_along_axis(weights[None], order, -1).cumsum(-1)
    bounds = []
    for level in (1 - prob) / 2, (1 + prob) / 2:
        rank = np.minimum((cumulative < level).sum(-1, keepdims=True), proba.shape[-1] - 1)
        bounds.append(np.take_along_axis(proba, np.take_along_axis(order, rank, -1), -1)[..., 0])
    mean = (proba * weights).sum(-1)
    information = (xlogy(proba, proba).sum(0) * weights).sum(-1) - xlogy(mean, mean).sum(0)
    return np.vstack([*bounds, information, 1 / (weights**2).sum(-1)])


class _Reweighted:
    """Posterior draws weighted by ``p(x | theta)``, where there is no conjugate form."""

    def __init__(self, draws: Mixture, columns: Array) -> None:
        self.weights = draws.weights
        self.density = draws.marginal(columns).density() if len(columns) else None

    def draw(self, X: Array) -> tuple[Array, Array]:
        """Return ``log p(x, k | theta)``, (K, B, S), and the draws' log-weights, (B, S)."""
        log_joint = _log_joint(self.density, self.weights, X).transpose(1, 2, 0)
        return log_joint, normalise(log_joint)[1]


def _log_joint(density: Array, weights: Array, X: Array) -> Array:
    """Return (S, K, B) scores; without a density, as for a row of gaps, only the weights count."""
    if density is None:
        with np.errstate(divide="ignore"):
            return np.log(weights)[..., None] + np.zeros(len(X))
    return score_rows(density, X).log_joint.reshape(*weights.shape, -1)


class _Updated:
    """Exact draws given a new row x: an atom and a component k, then theta given (x, k) too.

    In an atom's whitened coordinates, adding the row changes the scale from I to ``I + v v'``.
    So one set of Bartlett factors serves all rows, and no matrix is factorised per row.
    Arrays are (atoms, replicates, K, d, B).
    """

    def __init__(
        self,
        atoms: Atoms,
        columns: Array,
        n_each: int,
        owners: Array,
        class_prior: Array,
        rng: np.random.Generator,
    ) -> None:
        self.atoms: Conjugate = take(atoms.conjugates.marginal(columns), np.s_[:, None])
        own, d = self.atoms, len(columns)
        size, K = (len(atoms.shares), n_each), len(owners)
        predictive = reweight(take(own, np.s_[:, 0]).predictive(), owners, class_prior)
        self.weights = predictive.weights * atoms.shares[:, None]
        self.density = predictive.replace(weights=self.weights).density() if d else None
        self.whiten = 1 / own.root() if own.is_diagonal else invert_lower(own.root())
        pivots = self.whiten if own.is_diagonal else diagonal(self.whiten)
        self.log_det = np.log(pivots).sum(-1)[..., None]

        bartlett = own.bartlett(rng, size)
        pivots = diagonal(bartlett) if own.form == "full" else bartlett
        gained = np.full(pivots.shape, max(d, 1) if own.form == "scalar" else 1.0)
        # Without the new row, and with the degree of freedom that it adds.
        self.pivots = np.stack([pivots, np.sqrt(pivots**2 + chi_square(rng, gained))])[..., None]
        self.log_pivots = np.log(self.pivots).sum(-2) * (d if own.form == "scalar" else 1)
        self.noise = rng.standard_normal((*size, K, d, 1))
        if own.form == "full":
            # Both ways, and by component: (2, atoms, K, replicates, d, d).
            self.roots = np.array([bartlett.swapaxes(1, 2)] * 2, order="C")
            self.roots[..., range(d), range(d)] = self.pivots[..., 0].swapaxes(2, 3)
        self.levels = (np.arange(n_each)[:, None, None] + rng.random((*size, 1, 1))) / n_each

        # The weights given one more row in component k, for each k: (atoms, replicates, K, k).
        counts = own.concentration[..., None, :] + np.eye(K) + np.zeros((*size, 1, 1))
        drawn = Mixture.from_factor(draw_weights(rng, counts), None, None)
        self.log_shares = np.log(reweight(drawn, owners, class_prior).weights.mT + 1e-300)

    def draw(self, X: Array) -> tuple[Array, Array]:
        """Return ``log p(x, k | theta)``, (K, B, S), and the draws' log-weights, (B, S)."""
        own, K = self.atoms, self.weights.shape[1]
        shares, log_weights = normalise(_log_joint(self.density, self.weights, X).swapaxes(0, 1))
        chosen = (shares.swapaxes(0, 1).cumsum(1)[:, None, :-1] < self.levels).sum(2, keepdims=True)
        is_own = chosen == np.arange(K)[:, None]

        gaps = X.T - own.mean[..., None]
        gaps = self.whiten[..., None] * gaps if own.is_diagonal else self.whiten @ gaps
        is_free = own.form == "full" and not own.shared
        distances, log_growth = (self._free if is_free else self._general)(gaps, is_own)
        log_det = np.where(is_own | own.shared, *self.log_pivots[::-1]) + self.log_det
        log_joint = np.take_along_axis(self.log_shares, chosen, -1) + log_det
        log_joint = (log_joint - (distances + log_growth) / 2).reshape(-1, K, len(X))
        return log_joint.transpose(1, 2, 0), np.repeat(log_weights.T, chosen.shape[1], axis=1)

    def _general(self, gaps: Array, is_own: Array) -> tuple[Array, Array]:
        """Return the squared distances to the drawn means, and ``log|I + v v'|``.

        Full covariances come here only if shared.
        """
        own, is_own = self.atoms, is_own[:, :, :, None]
        strength = own.strength[..., None, None]
        kept = strength / (strength + 1)
        v, z = gaps * (is_own * np.sqrt(kept)), gaps * np.where(is_own, kept, 1.0)
        v = v.sum(2, keepdims=True) if own.shared else v
        growth = 1 + (v**2 if own.form == "diagonal" else _dot(v, v)[..., None, :])
        if own.form == "full":
            z -= v * (_dot(v, z)[..., None, :] / (growth + np.sqrt(growth)))
            z = self.roots[1].swapaxes(1, 2) @ z
        else:
            pivots = self.pivots[1] if own.shared else np.where(is_own, *self.pivots[::-1])
            z *= pivots / np.sqrt(growth)
        z -= self.noise / np.sqrt(strength + is_own)
        return _dot(z, z), np.log(growth).sum(-2) * (z.shape[-2] if own.form == "scalar" else 1)

    def _free(self, gaps: Array, is_own: Array) -> tuple[Array, Array]:
        """Do as `_general` for unrelated full covariances, where v lies along the row's own gap.

        The row then only shortens its gap, so all replicates take one matrix product.
        """
        strength, distances = self.atoms.strength[..., None], []
        kept = strength / (strength + 1)
        growth = 1 + kept * _dot(gaps, gaps)
        shortened = gaps * (kept / np.sqrt(growth))[..., None, :]
        for added, (roots, z) in enumerate(zip(self.roots, (gaps, shortened), strict=True)):
            (n_atoms, K, n_each, d, _), B = roots.shape, z.shape[-1]
            z = roots.reshape(n_atoms, K, n_each * d, d) @ z[:, 0]
            z = z.reshape(n_atoms, K, n_each, d, B).swapaxes(1, 2)
            z -= self.noise / np.sqrt(strength + added)[..., None]
            distances.append(_dot(z, z))
        return np.where(is_own, *distances[::-1]), is_own * np.log(growth)


def _dot(a: Array, b: Array) -> Array:
    return np.einsum("...db,...db->...b", a, b)


def typicality(predictive: Mixture, X: Array, seed: int) -> Array:
    """Return ``P(p(X') <= p(x))`` for X' from the predictive, on the cells that each row has.

    Half of the simulated rows come from a Cauchy copy of the predictive, with importance weights,
    so that small p-values are resolved.
    """
    n = len(predictive.weights)
    few = average(take(predictive, np.linspace(0, n - 1, min(n, 32)).astype(int))).flatten()
    wide = few.replace(df=np.ones_like(few.weights))
    rng = np.random.default_rng(seed)
    simulated = np.vstack([few.sample(3000, rng)[0], wide.sample(3000, rng)[0]])
    values = np.ones(len(X))
    for rows, columns in patterns(X):
        if len(columns):
            own, other = (Predictor(take(m.marginal(columns), None)) for m in (few, wide))
            heights = own.log_density(simulated[:, columns])
            order = heights.argsort()
            weights = normalise(np.stack([heights, other.log_density(simulated[:, columns])]))[0][0]
            below = weights[order].cumsum() / weights.sum()
            seen = own.log_density(X[rows][:, columns])
            values[rows] = np.interp(seen, heights[order], below, left=0.0)
    return values
