"""A weighted set of conjugate priors, which classifiers saved in format 1 may hold."""

from __future__ import annotations

from dataclasses import dataclass, replace

from jaxtyping import Float

from bayesgda.backend.arrays import Array
from bayesgda.core.scatter import DiagonalScatter
from bayesgda.core.specification import Specification
from bayesgda.priors.conjugate import Conjugate
from bayesgda.priors.normal_inverse_wishart import ConjugateModel
from bayesgda.priors.protocol import Candidates, Prior, PriorModel, saved_as


@saved_as("recipe")
@dataclass(frozen=True)
class Recipe:
    """What was learned about the prior, free of units. Each array has one entry per candidate.

    Attributes
    ----------
    weights
        Share of each candidate in the posterior; they sum to 1.
    pooling
        Fraction of the other classes' scatter borrowed. At 1 there is one covariance.
    pseudo_rows
        Rows' worth of uncorrelated data added to each covariance.
    mean_strength
        Rows' worth of pull on each class mean towards the overall mean.
    stretch
        Factor on the prior scale, carrying the error of what was borrowed.
    """

    weights: Float[Array, " candidates"]
    pooling: Float[Array, " candidates"]
    pseudo_rows: Float[Array, " candidates"]
    mean_strength: Float[Array, " candidates"]
    stretch: Float[Array, " candidates"]

    def describe(self) -> dict[str, Array]:
        """Return the columns of a table of the candidates, named in plain words."""
        return {
            "weight": self.weights,
            "pooling (0 is QDA, 1 is LDA)": self.pooling,
            "uncorrelated rows added": self.pseudo_rows,
            "rows pulling means together": self.mean_strength.round(2),
            "prior variance factor": self.stretch,
        }


@saved_as("learned")
@dataclass(frozen=True, eq=False, repr=False)
class LearnedPrior(Prior):
    """The `prior_` of a default `BayesianLDA` or `BayesianQDA` that version 0.1 saved.

    It was fitted to the data for prediction, and its intervals are too narrow. Pass it as
    ``prior=`` to use the same candidates and weights again.

    Attributes
    ----------
    recipe : Recipe
        The weight and settings of each candidate.
    candidates : list of Conjugate
    """

    recipe: Recipe
    candidates: list[Conjugate]

    is_generative = False

    @property
    def table(self) -> dict[str, Array]:
        """The candidates' weights and settings, as columns named in plain words."""
        return self.recipe.describe()

    def build(self, spec: Specification, n_features: int) -> PriorModel:
        raise ValueError(
            "A LearnedPrior is a set of priors whose posteriors are averaged, not one model of the"
            " data. Use NormalInverseWishart, StructuredPrior or HierarchicalPrior."
        )

    def build_candidates(self, spec: Specification, n_features: int) -> Candidates:
        structure, candidates = spec.structure, self.candidates
        shape = candidates[0].location.mean.shape
        if spec.is_mixture or shape != (spec.n_components, n_features):
            raise ValueError("This LearnedPrior was learned for other classes or features.")
        if n_features > 1 and structure.code not in ("EEE", "VVV"):
            raise ValueError(f"A LearnedPrior is for EEE or VVV, not {structure.code}.")
        if structure.is_shared and not all(candidate.shared for candidate in candidates):
            raise ValueError(
                f"This LearnedPrior gives each class its own covariance, but {structure.code} has"
                " one for all. Use it with BayesianQDA, or take the prior_ of a BayesianLDA."
            )
        if n_features == 1:  # where a covariance is a number
            candidates = [
                replace(candidate, scale=DiagonalScatter.convert(candidate.scale), form="scalar")
                for candidate in candidates
            ]
        return Candidates(list(map(ConjugateModel, candidates)), self.recipe.weights)

    def __repr__(self) -> str:
        weights, table = self.recipe.weights, self.table
        headline = (
            f"LearnedPrior: on average {weights @ self.recipe.pooling:.0%} of the way from QDA to"
            f" LDA, with {weights @ self.recipe.pseudo_rows:.1f} uncorrelated rows added"
        )
        columns = [[f"{value:>{len(name)}.2f}" for value in table[name]] for name in table]
        lines = ["  ".join(cells) for cells in zip(*columns, strict=True)]
        return "\n".join([headline, "  ".join(table), *lines])
