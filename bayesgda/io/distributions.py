"""The saved form of mixtures, conjugate distributions and priors. docs/saving.md lists the keys."""

from __future__ import annotations

import dataclasses
from typing import Any

from bayesgda.core.covariance import DenseCovariance, DiagonalCovariance
from bayesgda.core.draws import Draws
from bayesgda.core.mixture import Mixture
from bayesgda.core.scatter import DenseScatter, DiagonalScatter, Scatter
from bayesgda.io.values import Fields, Record
from bayesgda.priors.conjugate import Conjugate, Location
from bayesgda.priors.protocol import SAVED_SETTINGS

PRIOR_TAG = "prior:"  # followed by the name that the prior is saved as
_COVARIANCES: dict[str, Any] = {"dense": DenseCovariance, "diagonal": DiagonalCovariance}
_SCATTERS: dict[str, Any] = {"dense": DenseScatter, "diagonal": DiagonalScatter}


def distribution_records() -> dict[str, Record]:
    """Return their tags, with those of every prior that has been defined so far."""
    records = {
        "mixture": Record((Mixture,), _mixture_fields, lambda fields: _mixture(Mixture, fields)),
        "draws": Record((Draws,), _mixture_fields, lambda fields: _mixture(Draws, fields)),
        "conjugate": Record((Conjugate,), _conjugate_fields, _conjugate),
        "matrices": Record(tuple(_SCATTERS.values()), _scatter_fields, _scatter),
    }
    return records | {PRIOR_TAG + name: _settings(kind) for name, kind in SAVED_SETTINGS.items()}


def _name_in(table: dict[str, Any], value: object) -> str:
    return next(name for name, kind in table.items() if kind is type(value))


def _mixture_fields(mixture: Mixture) -> Fields:
    return {
        "weights": mixture.weights,
        "means": mixture.means,
        "df": mixture.df,
        "layout": _name_in(_COVARIANCES, mixture.sigma),
        "factors": mixture.sigma.root,
        "components_per_factor": mixture.sigma.repeats,
        "sizes": mixture.sigma.sizes,
    }


def _mixture(kind: type[Mixture], fields: Fields) -> Mixture:
    layout = _COVARIANCES[fields["layout"]]
    sigma = layout(fields["factors"], fields["components_per_factor"], fields["sizes"])
    return kind.of(fields["weights"], fields["means"], sigma, fields["df"])


def _scatter_fields(scatter: Scatter) -> Fields:
    return {"layout": _name_in(_SCATTERS, scatter), "values": scatter.values}


def _scatter(fields: Fields) -> Scatter:
    return _SCATTERS[fields["layout"]](fields["values"])


def _conjugate_fields(conjugate: Conjugate) -> Fields:
    return {
        "concentration": conjugate.location.concentration,
        "mean": conjugate.location.mean,
        "mean_strength": conjugate.location.strength,
        "df": conjugate.df,
        "scale": conjugate.scale,
        "shared": conjugate.shared,
        "form": conjugate.form,
    }


def _conjugate(fields: Fields) -> Conjugate:
    location = Location(fields["concentration"], fields["mean"], fields["mean_strength"])
    return Conjugate(location, fields["df"], fields["scale"], fields["shared"], fields["form"])


def _settings(kind: type) -> Record:
    """Save a prior as its public settings, but for any marked as not saved."""
    names = [field.name for field in dataclasses.fields(kind) if field.metadata.get("saved", True)]

    def fields(prior: object) -> Fields:
        return {name: getattr(prior, name) for name in names}

    return Record((kind,), fields, lambda settings: kind(**settings))
