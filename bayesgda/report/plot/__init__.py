"""Plots of fitted models. Each takes ``ax=``, returns the axes, and changes no global style.

Trace, rank and forest plots belong to ArviZ, and confusion matrices to scikit-learn.
"""

from bayesgda.report.plot.curves import bic_curves, rejection, reliability
from bayesgda.report.plot.marginals import density, ellipses, pairs, projection
from bayesgda.report.plot.regions import decision_regions

__all__ = [
    "bic_curves",
    "decision_regions",
    "density",
    "ellipses",
    "pairs",
    "projection",
    "rejection",
    "reliability",
]
