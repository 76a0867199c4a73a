"""Each reason not to trust a sampler's draws, in words, with what to do about it."""

from __future__ import annotations

import numpy as np

from bayesgda.fitted.model import FittedModel
from bayesgda.posterior.diagnostics import MAX_R_HAT, MIN_ESS


def reasons_for_doubt(model: FittedModel, n_rows: float) -> list[str]:
    """Return the reasons, of which an exact posterior has none."""
    posterior, reasons = model.known_posterior, []
    checks = posterior.diagnostics
    if checks is None:
        return []
    other_model, simpler_model = "another number of components", "fewer components"
    if posterior.size is not None:  # which already tries every number
        other_model = simpler_model = "fewer features"
    if checks.separate_modes:
        reasons.append(
            f"The chains settled in different modes (R-hat {checks.r_hat:.2f}), so the"
            " summaries blend or omit rival solutions and more draws will not help. Compare them"
            f" in to_arviz(), and try {other_model} or a simpler covariance_type."
        )
    elif not checks.is_mixed:
        reasons.append(
            f"The chains have not mixed: R-hat is {checks.r_hat:.3f} (it should be under"
            f" {MAX_R_HAT}) and the effective sample size {checks.ess:.0f} (over {MIN_ESS})."
            f" Raise n_draws, or simplify the model: {simpler_model}, or another structure."
        )
    if checks.n_divergent:
        reasons.append(
            f"NUTS diverged {checks.n_divergent} times, so it may have missed part of the"
            " posterior. Raise n_warmup, tighten the prior, or write it in non-centred form."
        )
    if posterior.size is None:
        empty = np.flatnonzero(posterior.often_empty(n_rows) & model.spec.is_latent)
        if empty.size:
            reasons.append(
                f"Components {[model.component_names[k] for k in empty]} are often empty, and"
                " then only repeat the prior. Use fewer, or let BayesianGMM('auto') count them."
            )
    return reasons
