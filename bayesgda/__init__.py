"""Gaussian discriminant analysis and mixtures, by maximum likelihood and by posterior."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bayesgda.core.mixture import Mixture
from bayesgda.estimators.bayesian_discriminant import BayesianGDA, BayesianLDA, BayesianQDA
from bayesgda.estimators.bayesian_gmm import BayesianGMM
from bayesgda.estimators.discriminant import GDA, LDA, QDA
from bayesgda.estimators.errors import DegenerateFitError, SamplingWarning
from bayesgda.estimators.gmm import GMM
from bayesgda.estimators.gmm_search import GMMSearch
from bayesgda.inference.priors import (
    HierarchicalPrior,
    LearnedPrior,
    NormalInverseWishart,
    OrientationPrior,
    ShapePrior,
    StructuredPrior,
    VolumePrior,
)

if TYPE_CHECKING:
    from bayesgda.estimators.gda_search import GDASearch
    from bayesgda.estimators.selection import VariableSelector
    from bayesgda.report import plot
    from bayesgda.report.comparison import Comparison, compare
    from bayesgda.report.ranking import rank_models
    from bayesgda.report.saving import load, save
    from bayesgda.report.scores import score_models

__version__ = "0.1.0"

# These need pandas, xarray, Matplotlib or more of scikit-learn, so they load on first use.
_LAZY = {
    "Comparison": "report.comparison",
    "GDASearch": "estimators.gda_search",
    "VariableSelector": "estimators.selection",
    "compare": "report.comparison",
    "load": "report.saving",
    "plot": "report.plot",
    "rank_models": "report.ranking",
    "save": "report.saving",
    "score_models": "report.scores",
}

__all__ = [
    "GDA",
    "GMM",
    "LDA",
    "QDA",
    "BayesianGDA",
    "BayesianGMM",
    "BayesianLDA",
    "BayesianQDA",
    "Comparison",
    "DegenerateFitError",
    "GDASearch",
    "GMMSearch",
    "HierarchicalPrior",
    "LearnedPrior",
    "Mixture",
    "NormalInverseWishart",
    "OrientationPrior",
    "SamplingWarning",
    "ShapePrior",
    "StructuredPrior",
    "VariableSelector",
    "VolumePrior",
    "compare",
    "load",
    "plot",
    "rank_models",
    "save",
    "score_models",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_LAZY[name]}")
    return module if name == "plot" else getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
