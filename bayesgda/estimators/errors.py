"""What can go wrong with a fit, beyond bad input."""

import inspect
import warnings

from sklearn.exceptions import ConvergenceWarning


class DegenerateFitError(ValueError):
    """The likelihood has no sound maximum for these data and this model."""


class SamplingWarning(ConvergenceWarning):
    """The sampler's diagnostics say not to trust the posterior as it stands."""


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the user's line, however deep in the package the cause is."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("bayesgda."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
