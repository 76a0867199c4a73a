"""Which model is meant, apart from any prior: what every way of fitting starts from."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from bayesgda.backend.arrays import Array
from bayesgda.core.structures import Structure


@dataclass(frozen=True, eq=False)
class Specification:
    """A covariance structure, the components of each class, and their tails.

    Attributes
    ----------
    n_subclasses : tuple of int
        The components of each class. A mixture is one unnamed class that holds them all.
    df : float, "auto" or None
        The degrees of freedom of Student-t components; None for Gaussians.
    shrinkage : float, "auto" or None
        Of a maximum-likelihood fit's correlations.
    """

    structure: Structure
    n_subclasses: tuple[int, ...]
    df: float | str | None = None
    shrinkage: float | str | None = None

    @property
    def n_classes(self) -> int:
        """The number of classes, which is 1 for a mixture."""
        return len(self.n_subclasses)

    @property
    def n_components(self) -> int:
        """K."""
        return sum(self.n_subclasses)

    @property
    def component_class(self) -> Int[Array, " K"]:
        """The class of each component."""
        return np.arange(self.n_classes).repeat(self.n_subclasses)

    @property
    def is_classifier(self) -> bool:
        """Whether rows have classes."""
        return self.n_classes > 1

    @property
    def is_mixture(self) -> bool:
        """Whether a label leaves a row's component unknown: there are no classes, or subclasses."""
        return not self.is_classifier or self.n_components > self.n_classes

    @property
    def is_latent(self) -> Bool[Array, " K"]:
        """Mark the components that no label would name."""
        shares_a_class = np.array(self.n_subclasses)[self.component_class] > 1
        return shares_a_class | (not self.is_classifier)

    def n_parameters(self, n_features: int) -> int:
        """Count the free parameters."""
        return self.structure.n_parameters(self.n_components, n_features, self.df)
