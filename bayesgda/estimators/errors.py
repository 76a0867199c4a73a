"""What can go wrong with a fit, beyond bad input."""

from sklearn.exceptions import ConvergenceWarning


class DegenerateFitError(ValueError):
    """The likelihood has no sound maximum for these data and this model."""


class SamplingWarning(ConvergenceWarning):
    """The sampler's diagnostics say not to trust the posterior as it stands."""
