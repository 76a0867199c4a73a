"""The model's parts, for use inside your own NumPyro program.

`sample_mixture` samples the parameters, and `observe` scores rows under them. In between, a
`Mixture` can be changed in any way that JAX can differentiate. Both run in JAX's own precision, so
call ``numpyro.enable_x64()`` first unless the columns have about unit scale.
"""

from __future__ import annotations

import jax
import numpy as np
import numpyro
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from bayesgda.backend.arrays import Array
from bayesgda.backend.options import require_count, require_df
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.specification import Specification
from bayesgda.core.structures import Structure
from bayesgda.data.chunk import Chunk
from bayesgda.data.labels import read_raw_weights
from bayesgda.data.tables import TableLike, read_table, require_finite
from bayesgda.posterior.model import row_log_likelihoods, sample_parameters
from bayesgda.priors.defaults import PriorOption, read_prior, weak_prior
from bayesgda.priors.scales import PriorScales

__all__ = ["observe", "sample_mixture"]


def sample_mixture(
    n_components: int,
    n_features: int,
    covariance_type: str = "VVV",
    prior: PriorOption = None,
    *,
    df: float | str | None = None,
    X: TableLike = None,
    y: ArrayLike | None = None,
) -> Mixture:
    """Sample a mixture's weights, means and covariances, as variables of the enclosing model.

    The variables are ``weights`` and ``means``, and those of the prior's covariances: ``cholesky``
    or ``variances``, with ``stretch`` if hierarchical; or ``volumes``, ``shapes`` and ``tilt``. To
    sample several mixtures in one model, give each a ``numpyro.handlers.scope``.

    Parameters
    ----------
    n_components, n_features : int
        K and d.
    covariance_type : str, default "VVV"
        As in `GDA`.
    prior : NormalInverseWishart, StructuredPrior, HierarchicalPrior or callable, optional
        By default `NormalInverseWishart` where it applies, and otherwise `StructuredPrior`. A
        structured prior's ``floor`` and orientation ``concentration`` are NumPyro factors, which
        inference honours and ``Predictive`` ignores.
    df : float or "auto", optional
        Makes the components Student-t; "auto" samples ``df`` from a Gamma(2, 0.1).
    X, y : optional
        Concrete rows (n, d) and class numbers (n,), from which the prior takes the settings that
        it leaves out. They are not observed. Unless every row has a label, the spread is that of
        all rows together.

    Returns
    -------
    Mixture
    """
    K, d = require_count(n_components, "n_components"), require_count(n_features, "n_features")
    structure = Structure.parse(covariance_type, d)
    chosen = read_prior(prior) or weak_prior(structure)
    if X is not None:
        moments = _moments_for_defaults(X, y, K, d, structure)
    elif left_out := chosen.left_out():
        raise ValueError(
            f"The prior leaves out {', '.join(left_out)}, which depend on the data's units. Set"
            " them, or pass X= to take them from the data."
        )
    else:  # any will do, as nothing that depends on them is left to fill in
        moments = Moments.empty(1, d, structure.layout).steadied(np.ones(d))
        moments = moments._replace(masses=moments.counts)
    filled = chosen.fill(PriorScales(structure, moments, is_kept=np.ones(d, bool)))
    return sample_parameters(filled.build(Specification(structure, (K,)), d), require_df(df))


def observe(
    mixture: Mixture,
    X: TableLike,
    y: ArrayLike | None = None,
    *,
    sample_weight: ArrayLike | None = None,
    component_class: ArrayLike | None = None,
    name: str = "x",
) -> Float[Array, " n"]:
    """Add ``sum_i w_i log p(x_i, y_i)`` to the enclosing model's log-density.

    Unknown labels are summed out, and NaN cells integrated out, so NUTS needs no variables for
    them. The site holds one term a row, as ``numpyro.infer.log_likelihood`` and ArviZ expect.

    Parameters
    ----------
    mixture : Mixture
    X : array-like or data frame of shape (n, d)
        It may be traced, such as data less an offset that the model samples.
    y : array-like of shape (n,), optional
        Class numbers from 0, with -1 or NaN for a row without a label.
    sample_weight : array-like of shape (n,), optional
        Used as given, whatever their total, as a model may observe its rows in several parts.
    component_class : array-like of shape (K,), default ``arange(K)``
        The class of each component, where classes have several.
    name : str, default "x"
        Of the site, which must differ between calls in one model.

    Returns
    -------
    array of shape (n,)
        The terms of the sum.
    """
    if not isinstance(mixture, Mixture) or mixture.weights.ndim != 1:
        raise ValueError(f"observe takes one Mixture, with no leading axes; got {mixture!r}.")
    values, K = _read_rows(X, mixture.n_features), mixture.n_components
    classes = np.arange(K) if component_class is None else np.asarray(component_class)
    if classes.shape != (K,):
        raise ValueError(f"component_class must have one entry for each of the {K} components.")
    labels = None if y is None else _read_class_numbers(y, len(values), classes)
    terms = row_log_likelihoods(mixture, values, labels, classes)
    if sample_weight is not None:
        weights = _read_weights(sample_weight, len(values))
        terms = weights * jax.numpy.where(weights > 0, terms, 0.0)
    numpyro.factor(name, terms)
    return terms


def _read_rows(X: TableLike, n_features: int) -> Float[Array, "n d"]:
    is_traced = isinstance(X, jax.core.Tracer)
    values = X if is_traced else np.asarray(read_table(X).values, dtype=float)
    if values.shape[1:] != (n_features,):
        raise ValueError(f"X must have shape (n, {n_features}); got {values.shape}.")
    if not is_traced:
        require_finite(values, list(range(n_features)))
    return values


def _read_weights(sample_weight: ArrayLike, n_rows: int) -> Float[Array, " n"]:
    if not isinstance(sample_weight, jax.core.Tracer):
        return read_raw_weights(sample_weight, n_rows)
    if sample_weight.shape not in ((), (n_rows,)):
        raise ValueError(f"sample_weight has shape {sample_weight.shape}; X has {n_rows} rows.")
    return jax.numpy.broadcast_to(sample_weight, (n_rows,))


def _read_class_numbers(y: ArrayLike, n_rows: int, classes: Int[Array, " K"]) -> Int[Array, " n"]:
    """Return labels with -1 for unknown. Traced ones can be checked only for their shape."""
    if np.shape(y) != (n_rows,):
        raise ValueError(f"X has {n_rows} rows but y has shape {np.shape(y)}.")
    if isinstance(y, jax.core.Tracer):
        return jax.numpy.nan_to_num(y, nan=-1).astype(int)
    numbers = np.asarray(y)
    if (
        numbers.dtype.kind not in "fiub"
        or not (np.isin(numbers, [-1, *classes]) | np.isnan(numbers)).all()
    ):
        raise ValueError(
            f"y must hold the class numbers {np.unique(classes).tolist()}, or -1 for none;"
            " pandas.factorize(y, sort=True) numbers other labels."
        )
    return np.nan_to_num(numbers, nan=-1).astype(int)


def _moments_for_defaults(
    X: TableLike, y: ArrayLike | None, K: int, d: int, structure: Structure
) -> Moments:
    if isinstance(X, jax.core.Tracer) or isinstance(y, jax.core.Tracer):
        raise ValueError("The X and y that set a prior's defaults must be concrete, not traced.")
    values = _read_rows(X, d)
    labels: Array = np.zeros(len(values), int)
    if y is not None and (given := _read_class_numbers(y, len(values), np.arange(K))).min() >= 0:
        labels = given
    moments = Chunk(np.asarray(values), labels, None).moments(labels, K, structure.layout)
    if (is_flat := ~(moments.overall()[1] > 0)).any():
        raise ValueError(
            f"Column {is_flat.argmax()} of X does not vary, so it gives the prior no scale."
        )
    return moments
