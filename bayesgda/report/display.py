"""How a fit shows itself, in a notebook and under `print`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from bayesgda.backend.arrays import Array
from bayesgda.core.specification import Specification
from bayesgda.fitted.model import FittedModel
from bayesgda.mle.estimate import Estimate
from bayesgda.posterior.posterior import Posterior
from bayesgda.posterior.size_posterior import SizePosterior
from bayesgda.report.page import MOST_COLUMNS, Page, counted, title, to_resolution

_METHODS = {"exact": "exact posterior", "gibbs": "Gibbs sampling", "nuts": "NUTS"}
_SIZES_SHOWN = 3


def describe(estimator: object, model: FittedModel) -> Page:
    """Return the summary of an estimator that holds this fit."""
    model = _outline(model)
    facts = _model_facts(model)
    if model.estimate is not None:
        facts |= _estimate_facts(model.estimate, model.spec)
        if model.estimate.is_bounded is not None:
            facts["Bounded"] = _describe_bounds(model, model.estimate.is_bounded)
    if model.posterior is not None:
        facts |= _posterior_facts(model.posterior)
        if model.spec.is_classifier:
            facts["Predictive"] = describe_predictive(model)
    return Page(title(estimator), facts, {"Estimates": _estimates(model)})


def size_table(size: SizePosterior) -> pd.DataFrame:
    """Tabulate the prior and posterior probability of each number of components and clusters."""
    numbers = np.arange(1, len(size.log_prior) + 1)
    table = {
        "prior": np.exp(size.log_prior),
        "components": (size.n_components[..., None] == numbers).mean((0, 1)),
        "clusters": (size.n_clusters[..., None] == numbers).mean((0, 1)),
    }
    return pd.DataFrame(table, pd.RangeIndex(1, len(numbers) + 1, name="number"))


def predictive_table(model: FittedModel) -> pd.DataFrame:
    """Tabulate what a Bayesian classifier's probabilities are an average of."""
    if model.stack is None:
        index = pd.Index(["posterior"], name="candidate")
        return pd.DataFrame({"weight": 1.0, "temperature": 1.0}, index)
    rows = [
        {"weight": member.weight, "temperature": member.temperature}
        | member.candidate.recipe._asdict()
        | {"df": member.df, "log_loss": member.log_loss}
        for member in model.stack.members
    ]
    table = pd.DataFrame(rows).rename_axis("candidate")
    return table if table["labelled_only"].any() else table.drop(columns="labelled_only")


def describe_predictive(model: FittedModel) -> str:
    """Say in one line which predictive a Bayesian fit uses."""
    if model.stack is None:
        return "posterior predictive"
    members, weights = model.stack.members, model.stack.rule.weights
    temperature = np.exp(weights @ np.log(model.stack.rule.temperatures))
    text = f"stacked, {counted(len(members), 'candidate')}; typical temperature {temperature:.2g}"
    if not model.spec.structure.is_shared:
        poolings = np.array([member.candidate.recipe.pooling for member in members])
        text += f", pooling {weights @ poolings:.2f}"
    return text


def _outline(model: FittedModel) -> FittedModel:
    """Stand a candidate in for a posterior mean that waits: it has the same weights and means."""
    if model.point is not None or model.stack is None:
        return model
    return replace(model, point=model.stack.candidates[0].conjugate.predictive().replace(df=None))


def _kind_of_group(model: FittedModel) -> str:
    return "class" if model.spec.is_classifier else "component"


def _model_facts(model: FittedModel) -> dict[str, str]:
    mixture, schema = model.mixture, model.schema
    family = "Gaussian" if mixture.df is None else f"Student-t (df {mixture.df[0]:.3g})"
    sizes = [counted(len(model.labels), _kind_of_group(model))]
    if model.has_subclasses:
        sizes.append(counted(mixture.n_components, "subclass"))
    sizes.append(counted(mixture.n_features, "feature"))
    code = model.spec.structure.name(mixture.n_features)
    facts = {"Model": f"{family}, {code}; {', '.join(sizes)}"}
    if not schema.keeps_all:
        aside, names = np.flatnonzero(~schema.is_kept), schema.column_names
        facts["Set aside"] = f"{_listed([names[j] for j in aside])} (constant or redundant)"
    if model.unseen_pairs is not None:
        pairs = model.unseen_pairs.describe(schema)
        facts["Not identified"] = f"covariance of {pairs} (never observed together)"
    return facts


def _estimate_facts(estimate: Estimate, spec: Specification) -> dict[str, str]:
    parameters = counted(spec.n_parameters(estimate.mixture.n_features), "parameter")
    facts = {"Log-likelihood": f"{estimate.log_likelihood:,.2f} with {parameters}"}
    if estimate.n_iter > 1 or not estimate.converged:
        outcome = "converged" if estimate.converged else "NOT converged"
        facts["Fit"] = f"{outcome} after {counted(estimate.n_iter, 'iteration')}"
    if estimate.starts is not None and estimate.starts.n_made > 1 and spec.is_mixture:
        n_made, n_reached = estimate.starts
        facts["Starts"] = f"{n_reached} of {n_made} reached this maximum"
        if not n_reached:
            facts["Starts"] += "; it was found by moving a component"
    if estimate.shrinkage is not None:
        least, most = f"{estimate.shrinkage.min():.2f}", f"{estimate.shrinkage.max():.2f}"
        facts["Shrinkage"] = least if least == most else f"{least} to {most}"
    return facts


def _describe_bounds(model: FittedModel, is_bounded: Array) -> str:
    features, components = model.schema.feature_names, model.component_names
    kind = _kind_of_group(model)
    places = [f"{features[j]} in {kind} {components[k]}" for k, j in np.argwhere(is_bounded)]
    return f"{_listed(places)} (tied, so the variance rests on the column's resolution)"


def _listed(items: Sequence[object]) -> str:
    """Name the first few items, and count the rest."""
    text = ", ".join(map(str, items[:MOST_COLUMNS]))
    if len(items) > MOST_COLUMNS:
        text += f" and {len(items) - MOST_COLUMNS} more"
    return text


def _posterior_facts(posterior: Posterior) -> dict[str, str]:
    facts, checks = {"Inference": _METHODS[posterior.method]}, posterior.diagnostics
    if posterior.deferred is not None:
        facts["Inference"] += ", run when draws are asked for"
    if checks is not None:
        n_chains, n_draws = posterior.shape
        facts["Inference"] += f", {counted(n_chains, 'chain')} of {counted(n_draws, 'draw')}"
        facts["Diagnostics"] = f"R-hat {checks.r_hat:.3f}, effective sample size {checks.ess:,.0f}"
        if posterior.method == "nuts":
            facts["Diagnostics"] += f", {counted(checks.n_divergent, 'divergence')}"
        if not checks.is_mixed:
            facts["Diagnostics"] += "; NOT mixed"
    if posterior.size is not None:
        shares = size_table(posterior.size)["clusters"].nlargest(_SIZES_SHOWN)
        facts["Clusters"] = ", ".join(f"P({n}) = {p:.2f}" for n, p in shares[shares > 0].items())
    return facts


def _estimates(model: FittedModel) -> pd.DataFrame:
    variances = model.mixture.variances
    if model.estimate is not None and model.estimate.is_bounded is not None:
        variances = np.where(model.estimate.is_bounded, variances.max(0), variances)
    spreads = np.sqrt(variances.min(0))
    rows = [[f"{weight:#.3g}" for weight in model.group_weights]]
    for means, spread in zip(model.group_means.T, spreads, strict=True):
        rows.append([to_resolution(mean, spread) for mean in means.tolist()])
    index = ["weight", *(f"mean {name}" for name in model.schema.feature_names)]
    groups = pd.Index([str(label) for label in model.labels.tolist()], name=_kind_of_group(model))
    return pd.DataFrame(rows, index, groups)
