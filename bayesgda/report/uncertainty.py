"""Each new row's probabilities, with how well they are known, as a labelled table."""

from __future__ import annotations

from functools import partial

import numpy as np
import xarray as xr
from scipy.special import entr

from bayesgda.backend.arrays import Array
from bayesgda.data.tables import TableLike, row_index
from bayesgda.fitted.model import FittedModel
from bayesgda.posterior.given_row import ClassShares
from bayesgda.posterior.typicality import typicality
from bayesgda.posterior.uncertainty import Spread, posterior_sources, probability_spread
from bayesgda.predictive.given_row import TemperedGivenRow


def uncertainty_table(model: FittedModel, X: TableLike, prob: float) -> xr.Dataset:
    """Return the result of ``predict_uncertainty``."""
    posterior, values = model.known_posterior, model.schema.read(X)
    proba = np.asarray(model.schema.apply(model.rule.proba, X))
    spread = _spread(model, values, prob)
    entropy = entr(proba).sum(1)
    epistemic = np.clip(spread.information, 0, entropy)
    typical = typicality(model.density.stacked, values, posterior.seed)
    typical[model.schema.breaks_a_relation(X)] = 0.0
    variables = {
        "proba": (("row", "label"), proba),
        "lower": (("row", "label"), spread.lower),
        "upper": (("row", "label"), spread.upper),
        "entropy": ("row", entropy),
        "aleatoric": ("row", entropy - epistemic),
        "epistemic": ("row", epistemic),
        "typicality": ("row", typical),
        "effective_size": ("row", spread.effective_size),
    }
    coords = {"row": row_index(X, len(values)).to_numpy(), "label": model.labels}
    return xr.Dataset(variables, coords, {"prob": prob})


def _spread(model: FittedModel, values: Array, prob: float) -> Spread:
    """Summarise draws of the probabilities, under whichever predictive the fit uses."""
    posterior = model.known_posterior
    if model.stack is None:
        shares = ClassShares(model.groups, model.class_prior)
        sources = partial(posterior_sources, posterior, shares)
        return probability_spread(sources, values, model.groups, prob)
    source = partial(TemperedGivenRow, model.stack, model.class_prior, posterior.seed)
    classes = np.arange(len(model.labels))
    return probability_spread(lambda columns: [source(columns)], values, classes, prob)
