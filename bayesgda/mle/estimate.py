"""A maximum-likelihood estimate, and the reasons why there may be none."""

from __future__ import annotations

from typing import NamedTuple

from jaxtyping import Bool, Float

from bayesgda.backend.arrays import Array
from bayesgda.backend.errors import DegenerateFitError
from bayesgda.core.mixture import Mixture
from bayesgda.core.specification import Specification
from bayesgda.data.schema import Schema
from bayesgda.mle.plans import Run, Starts

MOST_NAMED = 12  # columns that an error lists


class Estimate(NamedTuple):
    """The parameters that maximise a likelihood, and how they were reached.

    Attributes
    ----------
    shrinkage : optional
        The amount for each component.
    doubt : str, optional
        Why a true maximum may be only chance.
    support : optional
        The distinct rows in each component, if EM found the estimate.
    is_bounded : optional
        Marks the variances that rest on their column's resolution, if any do.
    starts : optional
        If EM found the estimate.
    """

    mixture: Mixture
    log_likelihood: float
    n_iter: int
    converged: bool
    shrinkage: Float[Array, " K"] | None = None
    doubt: str | None = None
    support: Float[Array, " K"] | None = None
    is_bounded: Bool[Array, "K d"] | None = None
    starts: Starts | None = None


def best_estimate(runs: list[Run], spec: Specification, schema: Schema) -> Estimate:
    """Return the estimate of the first run, which is the best, or say why it has none."""
    if not runs:
        raise _collapse("no start gave every component a row", spec, schema)
    run, flaw = runs[0], runs[0].flaw
    if flaw is not None and flaw.fatal:
        reason = flaw.reason
        if flaw.column is not None:
            reason += f" in column {schema.identify([flaw.column])[0]!r}"
        if flaw.component is not None and spec.is_classifier:
            reason += f" (class {schema.class_names[spec.component_class[flaw.component]]!r})"
        raise _collapse(reason, spec, schema)
    mixture = run.mixture
    if spec.structure.is_shared:
        mixture = mixture.replace(sigma=mixture.sigma.shared())
    return Estimate(
        mixture,
        run.log_likelihood,
        run.n_iter,
        run.converged,
        doubt=None if flaw is None else flaw.reason,
        support=run.support,
        is_bounded=run.is_bounded if run.is_bounded.any() else None,
        starts=run.starts,
    )


def remedy(spec: Specification, schema: Schema) -> str:
    """Say what to try when a model has no sound maximum."""
    if not spec.is_classifier:
        return "Try fewer components, a simpler covariance_type, or BayesianGMM."
    if spec.shrinkage:
        return f"Use Bayesian{schema.estimator}, or a simpler model."
    return f"Use shrinkage='auto', Bayesian{schema.estimator}, or a simpler model."


def _collapse(reason: str, spec: Specification, schema: Schema) -> DegenerateFitError:
    return DegenerateFitError(f"EM collapsed from every start: {reason}. {remedy(spec, schema)}")
