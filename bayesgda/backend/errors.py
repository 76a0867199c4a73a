"""What can go wrong with a fit, beyond bad input."""

import inspect
import math
import warnings

from sklearn.exceptions import ConvergenceWarning

MEMORY_LIMIT = 8 * 2**30  # bytes in one array of parameters or draws


class DegenerateFitError(ValueError):
    """The likelihood has no sound maximum for these data and this model."""


class PriorUnavailableError(ValueError):
    """A prior cannot be evaluated or simulated, although its posterior is known."""


class SamplingWarning(ConvergenceWarning):
    """The sampler's diagnostics say not to trust the posterior as it stands."""


def warn(message: str, category: type[Warning] = ConvergenceWarning) -> None:
    """Warn at the user's line, however deep in the package the cause is."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("bayesgda."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def require_memory(what: str, *shape: int) -> None:
    """Refuse a float64 array past `MEMORY_LIMIT` before any of it is allocated."""
    needed = 8 * math.prod(map(int, shape))
    if needed > MEMORY_LIMIT:
        raise MemoryError(
            f"{what} ({' x '.join(map(str, shape))} numbers) would need {needed / 2**30:,.1f} GiB;"
            f" the limit is {MEMORY_LIMIT // 2**30} GiB."
        )
