"""A posterior as a table, with a row for each parameter under the user's names."""

from __future__ import annotations

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats

from bayesgda.backend.arrays import Array
from bayesgda.core.mixture import Mixture
from bayesgda.core.scatter import Scatter
from bayesgda.fitted.model import FittedModel
from bayesgda.posterior.diagnostics import r_hat

_TAILS = 0.05, 0.95  # the quantiles whose effective size ArviZ reports as ess_tail


def named_parameters(
    model: FittedModel, mixture: Mixture, layout: type[Scatter]
) -> dict[str, Array]:
    """Name each weight, mean and covariance entry of `mixture`, which may hold draws.

    The lower triangle, the zeros of a diagonal `layout` and a lone weight of 1 are left out.
    """
    components, features, named = model.component_names, model.schema.feature_names, {}
    if len(components) > 1:
        for k, component in enumerate(components):
            named[f"weights[{component}]"] = mixture.weights[..., k]
    for k, component in enumerate(components):
        for j, feature in enumerate(features):
            named[f"means[{component}, {feature}]"] = mixture.means[..., k, j]
    rows, columns, entries = layout.convert(mixture.sigma.scatter()).entries()
    entries = np.broadcast_to(entries, (*mixture.weights.shape, len(rows)))
    for k, component in enumerate(components):
        for place, (i, j) in enumerate(zip(rows.tolist(), columns.tolist(), strict=True)):
            name = f"covariances[{component}, {features[i]}, {features[j]}]"
            named[name] = entries[..., k, place]
    if model.spec.df == "auto" and mixture.df is not None:
        named["df"] = mixture.df[..., 0]
    return named


def summarise(model: FittedModel, prob: float, *, diagnostics: bool = True) -> pd.DataFrame:
    """Return the table of ``summary()``."""
    draws = model.known_posterior.draws()
    # A user's prior may hold entries fixed, and these have no posterior to report.
    named = {
        name: values
        for name, values in named_parameters(model, draws, draws.sigma.layout).items()
        if values.size == 1 or np.ptp(values) > 0
    }
    if not named:
        raise ValueError("The chain never moved, so there is nothing to summarise; raise n_warmup.")
    traces = np.stack(list(named.values()))
    pooled = traces.reshape(len(traces), -1)
    lower, upper = np.quantile(pooled, [(1 - prob) / 2, (1 + prob) / 2], axis=1)
    # An exact posterior's means are known without Monte Carlo error.
    means = named_parameters(model, model.mixture, draws.sigma.layout)
    table = {
        "mean": [float(means[name]) for name in named],
        "sd": pooled.std(1),
        "lower": lower,
        "upper": upper,
    }
    if diagnostics:
        table["ess_bulk"] = array_stats.ess(traces, method="bulk")
        table["ess_tail"] = array_stats.ess(traces, method="tail", prob=_TAILS)
        table["r_hat"] = r_hat(traces)
        table["mcse_mean"] = table["sd"] / np.sqrt(table["ess_bulk"])
    return pd.DataFrame(table, pd.Index(list(named), name="parameter"))
