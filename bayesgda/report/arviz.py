"""A posterior under the user's names, as ArviZ's DataTree."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any, TypeAlias

import arviz_base
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bayesgda.backend.arrays import Array
from bayesgda.backend.errors import PriorUnavailableError, require_memory
from bayesgda.backend.locks import IMPORT_LOCK
from bayesgda.backend.trees import concatenate, merge_axes, take
from bayesgda.core.draws import Draws
from bayesgda.core.likelihood import pointwise_log_likelihood
from bayesgda.data.labels import LabelsLike, read_counts
from bayesgda.data.tables import TableLike
from bayesgda.fitted.model import FittedModel
from bayesgda.fitted.simulation import impute_draws, replicate
from bayesgda.posterior.posterior import Posterior
from bayesgda.posterior.prior_draws import sample_prior
from bayesgda.posterior.target import Chains
from bayesgda.report.panels import CHECKED_GROUPS, by_feature

Group: TypeAlias = dict[str, Array]

_N_PRIOR_DRAWS = 200
_BATCH = 256  # draws whose log-prior one call evaluates, so that candidates share a program
_SAMPLE_DIMS = ["chain", "draw"]


def to_datatree(
    model: FittedModel,
    X: TableLike,
    y: LabelsLike,
    sample_weight: ArrayLike | None,
    component_dim: str,
) -> xr.DataTree:
    """Return the tree of ``to_arviz``."""
    posterior, features = model.known_posterior, model.schema.feature_names
    chains, components, sizes = posterior.sampled(), model.component_names, dict[str, Array]()
    if (size := posterior.size) is not None and size.draws is not None:
        chains = Chains(size.draws, {"n_components": size.n_components})
        components = list(range(size.draws.n_components))
        sizes = {"n_components": size.n_components, "n_clusters": size.n_clusters}
    coords: Any = {
        component_dim: components,
        "feature": features,
        "feature_bis": features,
    }
    own = _prior_variables(model, chains, reserved=[*coords, *_SAMPLE_DIMS])
    parameters = _parameters(model, chains.draws)
    if sizes:
        is_absent = chains.draws.weights == 0
        parameters["means"] = np.where(is_absent[..., None], np.nan, parameters["means"])
        parameters["covariances"] = np.where(
            is_absent[..., None, None], np.nan, parameters["covariances"]
        )
    groups = {"posterior": own | sizes | parameters}
    if posterior.chains is not None:
        # ArviZ would read this total as one value per row, and under Gibbs it lags a sweep.
        groups["sample_stats"] = {k: v for k, v in chains.stats.items() if k != "log_likelihood"}
    if X is not None:
        coords["row"], of_data = _data_groups(model, chains, X, y, sample_weight)
        groups |= of_data

    of_parameters = {
        "weights": [component_dim],
        "means": [component_dim, "feature"],
        "covariances": [component_dim, "feature", "feature_bis"],
    }
    of_rows = {"x": ["row", "feature"], "y": ["row"]}
    dims: dict[str, Any] = {"posterior": of_parameters, "prior": of_parameters}
    dims |= dict.fromkeys([*CHECKED_GROUPS, "constant_data"], of_rows)
    dims |= {"log_likelihood": {"x": ["row"]}}
    tree = {
        name: arviz_base.dict_to_dataset(
            variables,
            coords=coords,
            dims=dims.get(name, {}),
            sample_dims=[] if name in ("observed_data", "constant_data") else _SAMPLE_DIMS,
            check_conventions=False,
        )
        for name, variables in groups.items()
    }
    return xr.DataTree.from_dict(tree if X is None else tree | by_feature(tree, features))


def _parameters(model: FittedModel, draws: Draws) -> Group:
    group = {"weights": draws.weights, "means": draws.means, "covariances": draws.covariances}
    if model.spec.df == "auto" and draws.df is not None:
        group["df"] = draws.df[..., 0]
    return group


def _prior_variables(model: FittedModel, chains: Chains, reserved: list[str]) -> Group:
    """Return the variables of a user's prior. One named like a dimension gains an underscore."""
    if not chains.sites or not model.known_posterior.candidates.models[0].shows_variables:
        return {}
    group = {}
    for name, values in chains.sites.items():
        # Relabelling cannot reach them, so a mixture exports the scalars only.
        if values.ndim == len(_SAMPLE_DIMS) or not model.spec.is_mixture:
            group[f"{name}_" if name in reserved else name] = values
    return group


def _data_groups(
    model: FittedModel, chains: Chains, X: TableLike, y: LabelsLike, sample_weight: ArrayLike | None
) -> tuple[Array, dict[str, Group]]:
    """Return the positions of the rows that bear on the posterior, and the groups about them."""
    posterior, classes = model.known_posterior, model.spec.component_class
    if posterior.size is not None:
        classes = np.zeros(chains.draws.n_components, int)
    values = model.schema.read(X)
    labels, weights = model.encode(y, len(values)), read_counts(sample_weight, len(values))
    # Other rows have a constant likelihood, on which ArviZ's importance sampling fails.
    is_seen = ~np.isnan(values).all(1) | (labels is not None and labels >= 0)
    rows = np.flatnonzero(is_seen & (weights > 0))
    values, labels, weights = take((values, labels, weights), rows)
    n = len(rows)
    what = "The posterior predictive draws, which fewer rows would shrink,"
    require_memory(what, math.prod(chains.draws.shape), *values.shape)
    rng = np.random.default_rng(posterior.seed)
    completed = values
    if np.isnan(values).any():
        # Cells missing at random leave a biased sample, so checks are of completed data.
        # ArviZ would also rank a NaN below every replicate.
        completed = impute_draws(model, X, y, 1, rng)[0][np.ix_(rows, model.schema.kept)]
    groups = {
        "observed_data": {"x": completed},
        # Replicates are drawn given the labels, so ArviZ must not compare those.
        "constant_data": {"x": values}
        | ({} if labels is None else {"y": np.asarray(y).ravel()[rows]}),
        "log_likelihood": {
            "x": weights * pointwise_log_likelihood(chains.draws, values, labels, classes)
        },
        "posterior_predictive": {"x": replicate(chains.draws, labels, classes, n, rng)},
    }
    if posterior.size is not None:  # the prior's variables then differ in number between draws
        return rows, groups
    with suppress(PriorUnavailableError):
        prior = sample_prior(posterior, model.mixture, model.spec.df, _N_PRIOR_DRAWS, rng)
        groups["prior"] = _parameters(model, prior)
        groups["prior_predictive"] = {"x": replicate(prior, labels, classes, n, rng)}
    with suppress(PriorUnavailableError):
        terms = _log_prior(posterior, chains)
        groups["log_prior"] = {f"{k}_" if k in _SAMPLE_DIMS else k: v for k, v in terms.items()}
    return rows, groups


def _log_prior(posterior: Posterior, chains: Chains) -> Group:
    """Evaluate each draw under its own candidate prior, centred so that their weights stay put."""
    with IMPORT_LOCK:
        from bayesgda.posterior.model import log_prior

    picks, pooled = chains.stats["candidate"], merge_axes((chains.draws, chains.sites))
    priors, group = posterior.candidates.models, dict[str, Any]()
    for candidate in np.unique(picks):
        places = np.flatnonzero(picks == candidate)
        batches = np.resize(places, (math.ceil(len(places) / _BATCH), _BATCH))
        terms = concatenate([log_prior(priors[candidate], *take(pooled, b)) for b in batches])
        for name, padded in terms.items():
            densities = padded[: len(places)]
            if len(priors) > 1:
                densities = densities - densities.mean()
            group.setdefault(name, np.zeros(picks.shape)).flat[places] = densities
    return group
