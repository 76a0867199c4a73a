"""The priors that users set, in their own units, and the defaults for whatever they leave out."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from bayesgda.core.arrays import Array, diagonal
from bayesgda.inference.conjugate import Conjugate
from bayesgda.inference.context import Context, given, positive
from bayesgda.inference.hierarchical import Hierarchical
from bayesgda.inference.learned import Recipe
from bayesgda.inference.structured import Structured


@dataclass(frozen=True, eq=False)
class NormalInverseWishart:
    """The conjugate prior, for the structures EII, VII, EEI, VVI, EEE and VVV.

    ``Sigma_k ~ InverseWishart(df, scale)``, so that ``E[Sigma_k] = scale / (df - d - 1)``, and
    ``mu_k | Sigma_k ~ N(mean, Sigma_k / mean_strength)``. Diagonal structures take each variance's
    marginal, ``scale_jj / chi2(df - d + 1)``, and spherical ones the same with the mean diagonal.
    Every parameter may have a first axis of length K, to differ between components.

    Parameters
    ----------
    mean : float or array-like of shape (d,), default the mean of the data
    mean_strength : float, default at most 0.01
        Rows' worth of belief in `mean`.
    df : float, default d + 2
        Above d - 1.
    scale : float or array-like of shape (d,) or (d, d), default the pooled variances
    concentration : float, default 1
        Of the weights' Dirichlet prior.
    """

    mean: Any = None
    mean_strength: Any = None
    df: Any = None
    scale: Any = None
    concentration: Any = 1.0

    def fill(self, context: Context) -> "NormalInverseWishart":
        """Return this prior over the kept columns, with the defaults written out."""
        d = len(context.variances)
        scale = given(self.scale, context.variances + context.floor)
        n_given = (
            np.shape(scale)[-1] if np.ndim(scale) and self.scale is not None else len(context.kept)
        )
        if self.df is not None and not np.all(positive(self.df, "df") > n_given - 1):
            raise ValueError(f"The prior's df must exceed d - 1 = {n_given - 1}; got {self.df}.")
        df = d + 2.0 if self.df is None else np.asarray(self.df, dtype=float) - (n_given - d)
        return replace(
            self, **context.location(self), df=df, scale=context.matrices(scale, "scale")
        )

    def build(self, context: Context) -> Conjugate:
        """Return a filled-in prior as the samplers take it."""
        structure = context.structure
        if not structure.is_conjugate:
            raise ValueError(
                f"{type(self).__name__} does not apply to {structure.code}, which shares only part"
                " of its covariances; use StructuredPrior."
            )
        df, scale = (
            context.by_component(self.df, "df"),
            context.by_component(self.scale, "scale", 2),
        )
        if structure.is_shared and not ((df == df[0]).all() and (scale == scale[0]).all()):
            raise ValueError(f"{structure.code} has one covariance, so give one df and one scale.")
        form = "full"
        if structure.is_diagonal:
            form, df, scale = "diagonal", df - scale.shape[-1] + 1, diagonal(scale).copy()
        if structure.shape == "I":
            form, scale = "scalar", scale.mean(-1, keepdims=True) * np.ones_like(scale)
        return Conjugate(*context.common(self), df, scale, structure.is_shared, form)


@dataclass(frozen=True, eq=False)
class VolumePrior:
    """``lambda_k = df * scale / chi2(df)``, where ``lambda_k = |Sigma_k|^(1/d)``.

    Parameters
    ----------
    df : float, default 3
    scale : float, default the volume of the pooled covariance
    """

    df: float = 3.0
    scale: float | None = None


@dataclass(frozen=True, eq=False)
class ShapePrior:
    """The variances along the axes are ``scale_j / chi2(df)``, rescaled to have product 1.

    In EEE, VEE, EVV and VVV, shape and orientation are one matrix: it is
    ``InverseWishart(df + d - 1, axes diag(scale) axes')``, rescaled to determinant 1.

    Parameters
    ----------
    df : float, default 3
    scale : array-like of shape (d,), default the pooled variances along the prior's axes
        Only its ratios matter.
    """

    df: float = 3.0
    scale: Any = None


@dataclass(frozen=True, eq=False)
class OrientationPrior:
    """``p(D) ∝ exp(concentration * sum_j (D_j . axes_j)^2)``: uniform by default.

    Parameters
    ----------
    axes : array-like of shape (d, d), default the pooled covariance's, widest first
        Orthonormal columns.
    concentration : float, default 0
        For EVE, VVE, EEV and VEV; elsewhere `ShapePrior.df` holds the orientation too.
    """

    axes: Any = None
    concentration: float = 0.0


@dataclass(frozen=True, eq=False)
class StructuredPrior:
    """Independent priors on volume, shape and orientation, for any of the 14 structures.

    Parameters
    ----------
    volume : VolumePrior
    shape : ShapePrior
    orientation : OrientationPrior
    mean, mean_strength, concentration
        As in `NormalInverseWishart`.
    floor : float or array-like of shape (d,), default 0 for classifiers
        Multiplies the density by ``exp(-sum_k tr(diag(floor) Sigma_k^-1) / 2)``, which bars
        vanishing variances. For mixtures the default follows the data's resolution.
    """

    volume: VolumePrior = VolumePrior()
    shape: ShapePrior = ShapePrior()
    orientation: OrientationPrior = OrientationPrior()
    mean: Any = None
    mean_strength: Any = None
    concentration: Any = 1.0
    floor: Any = None

    def fill(self, context: Context) -> "StructuredPrior":
        """Return this prior over the kept columns, with the defaults written out."""
        structure, covariance = context.structure, context.covariance
        if structure.is_diagonal:
            covariance = np.diag(context.variances)
        axes, spreads = np.eye(len(covariance)), diagonal(covariance)
        if not structure.is_diagonal:
            # Through the Cholesky factor, small axes stay accurate beside very large ones.
            axes, roots = _principal_axes(np.linalg.cholesky(covariance))
            spreads = roots**2
            if self.orientation.axes is not None:
                axes = context.by_feature(self.orientation.axes, "axes", 2)
                spreads = diagonal(axes.T @ covariance @ axes)
        if not np.allclose(axes.T @ axes, np.eye(len(axes)), atol=1e-6):
            raise ValueError("The prior's axes must be orthonormal.")
        volume = np.exp(np.linalg.slogdet(covariance)[1] / len(axes))
        volume = spreads.mean() if structure.shape == "I" else volume
        spreads = context.by_feature(given(self.shape.scale, spreads), "shape scale")
        return replace(
            self,
            **context.location(self),
            volume=replace(self.volume, scale=given(self.volume.scale, float(volume))),
            shape=replace(self.shape, scale=spreads),
            orientation=replace(self.orientation, axes=axes),
            floor=context.by_feature(given(self.floor, context.floor), "floor"),
        )

    def build(self, context: Context) -> Structured:
        """Return a filled-in prior as the samplers take it."""
        structure, axes = context.structure, self.orientation.axes
        scale = positive(self.shape.scale, "shape scale")
        if self.orientation.concentration and structure.axes not in ("own", "common"):
            raise ValueError(f"{structure.code} has no separate orientation to concentrate.")
        return Structured(
            *context.common(self),
            positive(self.volume.df, "volume df"),
            positive(self.volume.scale, "volume scale"),
            positive(self.shape.df, "shape df"),
            (axes * scale) @ axes.T if structure.axes == "implicit" else scale,
            axes,
            positive(self.orientation.concentration, "orientation concentration", or_zero=True),
            positive(self.floor, "floor", or_zero=True),
            structure,
        )


def _principal_axes(factor: Array) -> tuple[Array, Array]:
    order = np.argsort(-np.linalg.norm(factor, axis=1))
    axes, roots, _ = np.linalg.svd(factor[order])
    return axes[np.argsort(order)], roots


@dataclass(frozen=True, eq=False)
class HierarchicalPrior:
    """Means independent of covariances, and a common scale learned from all components.

    ``mu_k ~ N(mean, diag(mean_variance))`` and ``Sigma_k ~ InverseWishart(df, diag(psi))``, with
    ``psi_j ~ scale_j chi2(scale_df) / scale_df``, cut off below `floor`. It applies to the same
    structures as `NormalInverseWishart`, and in the same way.

    Parameters
    ----------
    mean : float or array-like of shape (d,), default the mean of the data
    mean_variance : float or array-like of shape (d,), default 4 times the data's variance
    df : float, default d + 3
    scale : float or array-like of shape (d,), default twice the pooled variances
    scale_df : float, default 1
    concentration : float, default 1
    floor : float or array-like of shape (d,), default from the data's resolution
    """

    mean: Any = None
    mean_variance: Any = None
    df: float | None = None
    scale: Any = None
    scale_df: float = 1.0
    concentration: Any = 1.0
    floor: Any = None

    @classmethod
    def richardson_green(cls, x: Any) -> "HierarchicalPrior":
        """Return the prior of Richardson and Green (1997) for one-dimensional data of range R.

        Means are ``N(midrange, R^2)``, precisions ``Gamma(2, beta)``, and
        ``beta ~ Gamma(0.2, 10 / R^2)``.
        """
        values = np.asarray(x, dtype=float)
        if values.size != len(values):
            raise ValueError(f"This prior is for one feature; got shape {values.shape}.")
        low, high = np.nanmin(values), np.nanmax(values)
        width = (high - low) ** 2
        return cls((low + high) / 2, width, df=4.0, scale=0.04 * width, scale_df=0.4, floor=0.0)

    def fill(self, context: Context) -> "HierarchicalPrior":
        """Return this prior over the kept columns, with the defaults written out."""
        mean, total = context.moments.overall()
        defaults = {
            "mean": mean,
            "mean_variance": 4 * total,
            "scale": 2 * (context.variances + context.floor),
            "floor": context.floor,
        }
        filled: dict[str, Any] = {
            name: context.by_feature(given(getattr(self, name), default), name)
            for name, default in defaults.items()
        }
        return replace(self, **filled, df=given(self.df, len(mean) + 3.0))

    def build(self, context: Context) -> Hierarchical:
        """Return a filled-in prior as the samplers take it."""
        if not context.structure.is_conjugate:
            raise ValueError(
                f"HierarchicalPrior cannot serve {context.structure.code}; use StructuredPrior."
            )
        fixed = NormalInverseWishart(self.mean, 1.0, self.df, self.scale, self.concentration)
        base = fixed.fill(context).build(context)
        least = positive(self.floor, "floor", or_zero=True) / self.scale
        return Hierarchical(
            base,
            positive(self.mean_variance, "mean_variance"),
            positive(self.scale_df, "scale_df"),
            least.min(keepdims=True) if base.form == "scalar" else least,
        )


@dataclass(frozen=True, eq=False, repr=False)
class LearnedPrior:
    """The default prior of `BayesianLDA` and `BayesianQDA`, as it was learned.

    Pass it as ``prior=`` to use the same candidates and weights again.

    Attributes
    ----------
    recipe : Recipe
        The weight and settings of each candidate.
    candidates : list of Conjugate
    """

    recipe: Recipe
    candidates: list[Conjugate]

    @property
    def table(self) -> dict[str, Array]:
        """The candidates' weights and settings, as columns named in plain words."""
        return self.recipe.describe()

    def __repr__(self) -> str:
        weights, table = self.recipe.weights, self.table
        headline = (
            f"LearnedPrior: on average {weights @ self.recipe.pooling:.0%} of the way from QDA to"
            f" LDA, with {weights @ self.recipe.pseudo_rows:.1f} uncorrelated rows added"
        )
        columns = [[f"{value:>{len(name)}.2f}" for value in table[name]] for name in table]
        return "\n".join([headline, *map("  ".join, [list(table), *zip(*columns, strict=True)])])


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class UserPrior:
    """A user's NumPyro function. Each fit wraps it anew, in case what it refers to has changed.

    A saved file holds no code, so once loaded there is only the function's `name`.
    """

    function: Callable[[int, int], Any] | None
    n_components: int
    n_features: int
    name: str = ""
    is_diagonal: bool = field(default=False, init=False, repr=False)
