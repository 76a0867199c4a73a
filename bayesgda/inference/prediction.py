"""Bayes' rule, densities and imputation from a fitted mixture or a stack of them."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from bayesgda.core.arrays import Array
from bayesgda.core.density import Density, log_normalise, normalise
from bayesgda.core.mixture import Mixture
from bayesgda.core.random import chi_square
from bayesgda.core.scoring import group_by_width, map_blocks, score_rows


class UnscorableRowError(ValueError):
    """A row is infinite, or so far out that its squared distance overflows."""


class Predictor:
    """Predictions from a stack (S, K) of mixtures whose weights sum to 1 overall.

    `owners` (K,) gives each component's class; by default each is a class of its own.
    """

    def __init__(self, stacked: Mixture, owners: Array = None) -> None:
        self.stacked = stacked
        self.owners = np.arange(stacked.n_components) if owners is None else owners

    @cached_property
    def density(self) -> Density:
        """The components of all the mixtures, side by side."""
        flat = self.stacked.flatten()
        # Where the number of components is unknown, most slots of most draws are unused.
        used = flat.weights > 0 if self.owners[-1] == 0 else slice(None)
        df = None if flat.df is None else flat.df[used]
        return Density.of(flat.weights[used], flat.means[used], flat.factor[used], df)

    @cached_property
    def _linear(self) -> tuple[Array, Array, Array] | None:
        """Under one Gaussian covariance the quadratic term cancels; return what is left.

        Far from the data that term would swamp the rest. Classes very far apart would do the same
        to the linear form, so they keep the quadratic one.
        """
        density, factor = self.density, self.stacked.factor
        if density.df is not None or np.abs(density.offsets).max() > 1e3:
            return None
        return None if (factor != factor[0, 0]).any() else self.linear_terms()

    def linear_terms(self) -> tuple[Array, Array, Array]:
        """Return the slopes, intercepts and origin of the scores under the first covariance."""
        density = self.density
        whiten, origin = density.whiten[0], density.centre
        slopes = density.offsets * whiten if density.is_diagonal else density.offsets @ whiten
        intercepts = density.log_weights - (density.offsets**2).sum(1) / 2
        # Centring is a pass over the rows, worth making only if their offset would cost digits.
        if (np.abs(slopes) @ np.abs(origin)).max() < 1e4:
            return slopes, intercepts - slopes @ origin, None
        return slopes, intercepts, origin

    def with_prior(self, class_prior: Array) -> "Predictor":
        """Return a predictor whose Bayes' rule uses these class shares, if any are given."""
        if class_prior is None:
            return self
        weights = self.stacked.weights
        ratios = class_prior / np.bincount(self.owners, weights.sum(0))
        other = Predictor(self.stacked.replace(weights=weights * ratios[self.owners]), self.owners)
        with np.errstate(divide="ignore"):
            other.density = self.density._replace(log_weights=np.log(other.stacked.weights.ravel()))
        return other

    def log_joint(self, X: Array, *, relative: bool = False) -> Array:
        """Return ``log p(x, class)``, (n, classes); if `relative`, less any term common to all."""
        return self._map(X, lambda scores: scores, relative)

    def log_density(self, X: Array) -> Array:
        """Return ``log p(x)``, (n,)."""
        return self._map(X, lambda scores: normalise(scores)[1], relative=False)

    def proba(self, X: Array) -> Array:
        """Return ``p(class | x)``, (n, classes)."""
        return self._map(X, _softmax)

    def log_proba(self, X: Array) -> Array:
        """Return ``log p(class | x)``, (n, classes)."""
        return self._map(X, log_normalise)

    def best(self, X: Array) -> Array:
        """Return the most probable class of each row, (n,)."""
        return self._map(X, lambda scores: scores.argmax(0)).astype(int)

    def _map(self, X: Array, reduce: Callable[[Array], Array], relative: bool = True) -> Array:
        density, linear = self.density, self._linear if relative else None

        def block(rows: slice) -> Array:
            x, scores = X[rows], None
            with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
                if linear is not None:
                    slopes, intercepts, origin = linear
                    scores = np.dot(slopes, (x if origin is None else x - origin).T)
                    scores += intercepts[:, None]
                if scores is None or not np.isfinite(scores.sum()):
                    scores = score_rows(density, x).log_joint
                    if not np.isfinite(scores.max(0)).all():
                        raise UnscorableRowError
                return reduce(self._by_class(scores))

        cells = density.means.size if linear is None else sum(density.means.shape)
        return map_blocks(block, len(X), cells)

    def _by_class(self, scores: Array) -> Array:
        K = len(self.owners)
        if self.owners[-1] == 0:
            return _log_sum(scores)[None]
        if len(scores) > K:
            scores = _log_sum(scores.reshape(-1, K, scores.shape[-1]))
        if self.owners[-1] + 1 < K:
            scores = np.logaddexp.reduceat(scores, np.flatnonzero(np.diff(self.owners, prepend=-1)))
        return scores

    def impute(self, X: Array, labels: Array, rng: np.random.Generator | None = None) -> Array:
        """Fill NaN cells with their conditional means or, given `rng`, with one draw.

        `labels` (n,), with -1 for unknown, or None, restricts rows to their classes.
        """
        density, filled = self.density, np.array(X, dtype=np.float64)
        widths = np.isnan(filled).sum(1)
        owners = np.resize(self.owners, len(density.means))[:, None]
        for rows, width in group_by_width(widths, density.means.size):
            if not width:
                continue
            scores = density.score(filled[rows].T, width)
            log_joint, gaps = scores.log_joint, scores.gaps
            assert gaps is not None
            if labels is not None:
                log_joint = np.where(
                    (labels[rows] < 0) | (labels[rows] == owners), log_joint, -np.inf
                )
            shares, residuals = normalise(log_joint)[0], gaps.residuals
            if rng is not None:
                chosen = (shares.cumsum(0)[:-1] < rng.random(len(rows))).sum(0)
                shares = chosen == np.arange(len(shares))[:, None]
                noise = rng.standard_normal((1, width, len(rows)))
                if density.df is not None:
                    df = density.df[:, None]
                    scale = (df + scores.distances) / chi_square(rng, df + scores.n_observed)
                    noise = noise * np.sqrt(scale)[:, None]
                residuals = gaps.perturb(noise)
            completed = np.einsum("kb,kdb->bd", shares, residuals + density.means[:, :, None])
            filled[rows] = np.where(np.isnan(filled[rows]), completed, filled[rows])
        return filled


def _softmax(scores: Array) -> Array:
    """Apply Bayes' rule in place, which on few features halves the time of a prediction."""
    scores -= scores.max(0)
    np.exp(scores, out=scores)
    scores *= 1 / scores.sum(0)
    return scores


def _log_sum(values: Array) -> Array:
    top = np.maximum(values.max(0), np.finfo(float).min)
    return top + np.log(np.exp(values - top).sum(0))
