"""The saved form of the posterior over a mixture's size. docs/saving.md lists the keys."""

from __future__ import annotations

from bayesgda.io.values import Fields
from bayesgda.posterior.size_posterior import SizePosterior


def write_size(size: SizePosterior) -> Fields:
    """Return its keys."""
    saved: Fields = {
        "log_prior": size.log_prior,
        "n_components": size.n_components,
        "n_clusters": size.n_clusters,
        "predictive": size.predictive,
    }
    return saved if size.draws is None else saved | {"draws": size.draws}


def read_size(saved: Fields) -> SizePosterior:
    """Rebuild it."""
    return SizePosterior(
        saved["log_prior"],
        saved["n_components"],
        saved["n_clusters"],
        saved["predictive"],
        saved.get("draws"),
    )
