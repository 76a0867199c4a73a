"""Gaussian discriminant analysis and mixtures, by maximum likelihood and by posterior."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bayesgda.backend.errors import DegenerateFitError, SamplingWarning
from bayesgda.backend.locks import IMPORT_LOCK
from bayesgda.core.draws import Draws
from bayesgda.core.mixture import Mixture
from bayesgda.estimators.bayesian_discriminant import BayesianGDA, BayesianLDA, BayesianQDA
from bayesgda.estimators.bayesian_gmm import BayesianGMM
from bayesgda.estimators.discriminant import GDA, LDA, QDA
from bayesgda.estimators.gda_search import GDASearch
from bayesgda.estimators.gmm import GMM
from bayesgda.estimators.gmm_search import GMMSearch
from bayesgda.priors.hierarchical import HierarchicalPrior
from bayesgda.priors.huang_wand import HuangWandPrior
from bayesgda.priors.learned import LearnedPrior
from bayesgda.priors.normal_inverse_wishart import NormalInverseWishart
from bayesgda.priors.structured import OrientationPrior, ShapePrior, StructuredPrior, VolumePrior
from bayesgda.version import __version__ as __version__

if TYPE_CHECKING:
    from bayesgda import numpyro as numpyro
    from bayesgda.estimators.selection import VariableSelector
    from bayesgda.io.files import load, save
    from bayesgda.report import plot
    from bayesgda.report.comparison import Comparison, compare
    from bayesgda.report.ranking import rank_models
    from bayesgda.report.scores import score_models

# These need HDF5, NumPyro, Matplotlib or more of scikit-learn, so they load on first use.
_LAZY_MODULES = {"numpyro": "numpyro", "plot": "report.plot"}
_LAZY_NAMES = {
    "Comparison": "report.comparison",
    "VariableSelector": "estimators.selection",
    "compare": "report.comparison",
    "load": "io.files",
    "rank_models": "report.ranking",
    "save": "io.files",
    "score_models": "report.scores",
}

# Without "numpyro", which ``from bayesgda import *`` would put in place of the library.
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
    "Draws",
    "GDASearch",
    "GMMSearch",
    "HierarchicalPrior",
    "HuangWandPrior",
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
    with IMPORT_LOCK:
        if name in _LAZY_MODULES:
            return import_module(f"{__name__}.{_LAZY_MODULES[name]}")
        if name in _LAZY_NAMES:
            return getattr(import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "numpyro", "__version__"]
