"""A posterior under the user's names: as a table, and as ArviZ's DataTree."""

from typing import TYPE_CHECKING, Any

import arviz_base
import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats

from bayesgda.core.arrays import Array, require_memory, take
from bayesgda.core.density import Scores, normalise
from bayesgda.core.mixture import Mixture
from bayesgda.core.scoring import map_scores
from bayesgda.estimators.labels import read_weights
from bayesgda.inference.posterior import Posterior, join, pool_chains
from bayesgda.inference.priors import UserPrior
from bayesgda.inference.target import Chains

if TYPE_CHECKING:
    from bayesgda.estimators.base import MixtureEstimator
    from bayesgda.estimators.bayesian import Bayesian

_N_PRIOR_DRAWS = 200


def free_parameters(
    estimator: "MixtureEstimator", mixture: Mixture, is_diagonal: bool
) -> dict[str, Array]:
    """Name each weight, mean and covariance entry of `mixture`, which may hold draws.

    The lower triangle, the zeros of a diagonal structure and a lone weight of 1 are left out.
    """
    components, features = list(enumerate(estimator._component_names)), estimator._feature_names
    d, covariances = len(features), mixture.covariances
    pairs = [(i, j) for i in range(d) for j in range(i, i + 1 if is_diagonal else d)]
    named = {f"weights[{c}]": mixture.weights[..., k] for k, c in components if len(components) > 1}
    named |= {
        f"means[{c}, {f}]": mixture.means[..., k, j]
        for k, c in components
        for j, f in enumerate(features)
    }
    named |= {
        f"covariances[{c}, {features[i]}, {features[j]}]": covariances[..., k, i, j]
        for k, c in components
        for i, j in pairs
    }
    if estimator.df == "auto":
        named["df"] = mixture.df[..., 0]
    return named


def summarise(estimator: "Bayesian", prob: float, *, diagnostics: bool = True) -> pd.DataFrame:
    """Return the table of `Bayesian.summary`."""
    draws = estimator.draws_
    named = free_parameters(estimator, draws, draws.is_diagonal)
    # A user's prior may hold entries fixed, and these have no posterior to report.
    named = {
        name: values for name, values in named.items() if values.size == 1 or np.ptp(values) > 0
    }
    values = np.stack(list(named.values()))
    flat = values.reshape(len(values), -1)
    lower, upper = np.quantile(flat, [(1 - prob) / 2, (1 + prob) / 2], axis=1)
    # An exact posterior's means are known without Monte Carlo error.
    exact = free_parameters(estimator, estimator.mixture_, draws.is_diagonal)
    table = {
        "mean": [float(exact[name]) for name in named],
        "sd": flat.std(1),
        "lower": lower,
        "upper": upper,
    }
    if diagnostics:
        n_chains, n_draws = values.shape[1:]
        halves = values[:, 0, : n_draws - n_draws % 2].reshape(len(values), 2, -1)
        table["ess_bulk"] = array_stats.ess(values, method="bulk")
        table["ess_tail"] = array_stats.ess(values, method="tail", prob=(0.05, 0.95))
        table["r_hat"] = array_stats.rhat(values if n_chains > 1 else halves)
        table["mcse_mean"] = table["sd"] / np.sqrt(table["ess_bulk"])
    return pd.DataFrame(table, pd.Index(list(named), name="parameter"))


def to_datatree(
    estimator: "Bayesian", X: Any, y: Any, sample_weight: Any, component_dim: str
) -> Any:
    """Return the tree of `Bayesian.to_arviz`."""
    estimator._require_fitted()
    posterior = estimator._posterior_
    chains = posterior.sampled()
    groups = {"posterior": _variables(estimator, chains.draws)}
    if isinstance(posterior.priors[0], UserPrior) and chains.sites:
        # Relabelling cannot reach the user's own variables, so a mixture exports the scalars only.
        is_labelled = len(getattr(estimator, "classes_", ())) == len(estimator._owners)
        own = {k: v for k, v in chains.sites.items() if is_labelled or v.ndim == 2}
        groups["posterior"] = {**own, **groups["posterior"]}
    if posterior.chains is not None:
        # ArviZ would read this total as one value per row, and under Gibbs it lags a sweep.
        groups["sample_stats"] = {k: v for k, v in chains.stats.items() if k != "log_likelihood"}
    if X is not None:
        groups |= _data_groups(estimator, chains, X, y, sample_weight)
    features = estimator._feature_names
    coords: Any = {component_dim: estimator._component_names}
    coords |= {"feature": features, "feature_bis": features}
    dims = {"weights": [component_dim], "means": [component_dim, "feature"]}
    dims |= {"covariances": [*dims["means"], "feature_bis"], "x": ["row", "feature"], "y": ["row"]}
    special: Any = {"log_likelihood": {"x": ["row"]}, "log_prior": {}}
    tree = {
        name: arviz_base.dict_to_dataset(
            variables,
            coords=coords,
            dims=special.get(name, dims),
            sample_dims=[] if name == "observed_data" else ["chain", "draw"],
            check_conventions=False,
        )
        for name, variables in groups.items()
    }
    return xr.DataTree.from_dict(tree)


def _variables(estimator: "Bayesian", draws: Mixture) -> dict[str, Array]:
    variables = {"weights": draws.weights, "means": draws.means, "covariances": draws.covariances}
    return variables | ({"df": draws.df[..., 0]} if estimator.df == "auto" else {})


def _data_groups(
    estimator: "Bayesian", chains: Chains, X: Any, y: Any, sample_weight: Any
) -> dict[str, dict[str, Array]]:
    posterior, owners = estimator._posterior_, estimator._owners
    values = estimator._read_checked(X)
    labels = None if y is None else estimator._encode(y, len(values))
    weights = read_weights(1.0 if sample_weight is None else sample_weight, len(values))
    n_draws = chains.draws.weights[..., 0].size
    require_memory(
        "The posterior predictive draws, which fewer rows would shrink,", n_draws, *values.shape
    )
    rng = np.random.default_rng(posterior.seed)
    groups = {
        "observed_data": {"x": values} | ({} if labels is None else {"y": np.asarray(y).ravel()}),
        "log_likelihood": {
            "x": weights * pointwise_log_likelihood(chains.draws, owners, values, labels)
        },
        "posterior_predictive": {"x": _replicate(chains.draws, owners, labels, len(values), rng)},
    }
    # With an unknown number of components the draws are a selection, to which no prior belongs;
    # and a function given as the prior is not saved to file.
    if posterior.sizes is None and getattr(posterior.priors[0], "function", True) is not None:
        prior = estimator.sample_prior(_N_PRIOR_DRAWS, rng)
        groups["prior"] = _variables(estimator, prior)
        groups["prior_predictive"] = {"x": _replicate(prior, owners, labels, len(values), rng)}
        groups["log_prior"] = _log_prior(posterior, chains)
    return groups


def pointwise_log_likelihood(draws: Mixture, owners: Array, X: Array, labels: Array) -> Array:
    """Return ``log p(x, y | theta)``, or ``log p(x | theta)`` without a label, (..., n)."""
    density, K = draws.density(), len(owners)
    values = np.empty((len(X), *draws.weights.shape[:-1]))
    for label in [-1] if labels is None else np.unique(labels):
        rows = slice(None) if labels is None else labels == label
        allowed = (owners == label) | (label < 0)

        def reduce(scores: Scores, allowed: Array = allowed) -> Array:
            joint = scores.log_joint.reshape(*values.shape[1:], K, -1)
            return normalise(np.moveaxis(joint, -2, 0)[allowed])[1]

        values[rows] = map_scores(density, X[rows], reduce)
    return np.moveaxis(values, 0, -1)


def _replicate(
    draws: Mixture, owners: Array, labels: Array, n: int, rng: np.random.Generator
) -> Array:
    """Simulate `n` rows under each draw, each within its observed class if it has one."""
    flat = pool_chains(draws)
    allowed = np.ones((n, len(owners)), bool)
    if labels is not None:
        allowed = (labels[:, None] < 0) | (labels[:, None] == owners)
    rows = np.empty((len(flat.weights), n, draws.n_features))
    for s, weights in enumerate(flat.weights):
        cumulative = (allowed * weights).cumsum(1)
        components = (cumulative[:, :-1] <= cumulative[:, -1:] * rng.random((n, 1))).sum(1)
        rows[s] = take(flat, s).sample_components(components, rng)
    return rows.reshape(*draws.weights.shape[:2], n, -1)


def _log_prior(posterior: Posterior, chains: Chains) -> dict[str, Array]:
    """Evaluate each draw under its own candidate prior, centred so that their weights stay put."""
    from bayesgda.inference.models import log_prior

    picks, flat = chains.stats["candidate"], pool_chains((chains.draws, chains.sites))
    values: dict[str, Array] = {}
    for candidate in np.unique(picks):
        where, prior = np.flatnonzero(picks == candidate), posterior.priors[candidate]
        # Batches of one size let the candidates share a program.
        batches = np.resize(where, (-(-len(where) // 256), 256))
        for name, padded in join([log_prior(prior, *take(flat, b)) for b in batches]).items():
            densities = padded[: len(where)]
            centred = densities - densities.mean() * (len(posterior.priors) > 1)
            values.setdefault(name, np.zeros(picks.shape)).flat[where] = centred
    return values
