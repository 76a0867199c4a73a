"""Independent priors on volume, shape and orientation."""

from __future__ import annotations

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from bayesgda.backend.arrays import Array, diagonal, namespace
from bayesgda.backend.linalg import cholesky
from bayesgda.backend.random import Stream, chi_square
from bayesgda.backend.trees import choose_each, static, take
from bayesgda.core.covariance import (
    Covariance,
    DenseCovariance,
    DiagonalCovariance,
    require_positive_definite,
)
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import DenseScatter, DiagonalScatter, Scatter
from bayesgda.core.specification import Specification
from bayesgda.core.structures import Structure
from bayesgda.priors.conjugate import Conjugate, Location
from bayesgda.priors.normal_inverse_wishart import sample_means
from bayesgda.priors.orientations import Orientations
from bayesgda.priors.protocol import Prior, PriorModel, Sites, are_alike, sample_weights, saved_as
from bayesgda.priors.scales import PriorScales, given, not_given, positive

_ORTHONORMAL = 1e-6  # how far from it the axes that a user typed may be
_MIXTURE_FLOOR = 0.25  # rows' worth of the pooled spread: a free shape alone allows a needle


@saved_as("volume")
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


@saved_as("shape")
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
    scale: ArrayLike | None = None


@saved_as("orientation")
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

    axes: ArrayLike | None = None
    concentration: float = 0.0


@saved_as("structured")
@dataclass(frozen=True, eq=False)
class StructuredPrior(Prior):
    """Independent priors on volume, shape and orientation, for any of the 14 structures.

    Parameters
    ----------
    volume : VolumePrior
    shape : ShapePrior
    orientation : OrientationPrior
    mean, mean_strength, concentration
        As in `NormalInverseWishart`.
    floor : float or array-like of shape (d,) or (d, d), default 0 for classifiers
        A matrix, or its diagonal. Multiplies the density by
        ``exp(-sum_k tr(floor Sigma_k^-1) / 2)``, which bars vanishing variances. For mixtures the
        default follows the pooled covariance and the data's resolution.
    """

    volume: VolumePrior = VolumePrior()
    shape: ShapePrior = ShapePrior()
    orientation: OrientationPrior = OrientationPrior()
    mean: ArrayLike | None = None
    mean_strength: ArrayLike | None = None
    concentration: ArrayLike = 1.0
    floor: ArrayLike | None = None

    def left_out(self) -> list[str]:
        names = not_given(mean=self.mean, mean_strength=self.mean_strength)
        return names + not_given(
            **{"volume.scale": self.volume.scale, "shape.scale": self.shape.scale}
        )

    def fill(self, scales: PriorScales) -> StructuredPrior:
        axes, spreads, volume = self._pooled_geometry(scales)
        floor = given(self.floor, 0.0 if scales.floor is None else scales.floored(_MIXTURE_FLOOR))
        shape_scale = scales.by_feature(given(self.shape.scale, spreads), "shape scale")
        return replace(
            self,
            volume=replace(self.volume, scale=given(self.volume.scale, volume)),
            shape=replace(self.shape, scale=shape_scale),
            orientation=replace(self.orientation, axes=axes),
            mean=scales.by_feature(given(self.mean, scales.mean), "mean"),
            mean_strength=given(self.mean_strength, scales.mean_strength),
            floor=scales.by_feature(floor, "floor", n_axes=2 if np.ndim(floor) > 1 else 1),
        )

    def _pooled_geometry(self, scales: PriorScales) -> tuple[Array | None, Array, float]:
        """Return the prior's axes, the pooled variances along them, and the pooled volume."""
        if scales.structure.is_diagonal:
            variances = scales.variances
            is_spherical = scales.structure.shape == "I"
            volume = variances.mean() if is_spherical else np.exp(np.log(variances).mean())
            return None, variances, float(volume)
        covariance = scales.covariance
        if self.orientation.axes is None:
            axes, spreads = _principal_axes(covariance)
        else:
            axes = scales.by_feature(self.orientation.axes, "axes", n_axes=2)
            if not np.allclose(axes.T @ axes, np.eye(len(axes)), atol=_ORTHONORMAL):
                raise ValueError("The prior's axes must be orthonormal.")
            spreads = diagonal(axes.T @ covariance @ axes)
        return axes, spreads, float(np.exp(np.linalg.slogdet(covariance)[1] / len(axes)))

    def build(self, spec: Specification, n_features: int) -> StructuredModel:
        structure, K = spec.structure, spec.n_components
        assert self.mean is not None and self.mean_strength is not None, "fill comes first"
        pull = positive(self.orientation.concentration, "orientation concentration", or_zero=True)
        axes, spreads = np.asarray(self.orientation.axes), positive(self.shape.scale, "shape scale")
        orientations = None
        shape_scale: Scatter = DiagonalScatter(spreads[None])
        if structure.axes in ("own", "common"):
            chart = np.tile(axes, (K if structure.axes == "own" else 1, 1, 1))
            orientations = Orientations(axes, pull, chart)
        elif pull:
            raise ValueError(f"{structure.code} has no separate orientation to concentrate.")
        elif structure.axes == "implicit":
            shape_scale = DenseScatter(((axes * spreads) @ axes.T)[None])
        return StructuredModel(
            location=Location.read(self.concentration, self.mean, self.mean_strength, K),
            volume_df=positive(self.volume.df, "volume df"),
            volume_scale=positive(self.volume.scale, "volume scale"),
            shape_df=positive(self.shape.df, "shape df"),
            shape_scale=shape_scale,
            orientations=orientations,
            floor=structure.layout.convert(_read_floor(self.floor)),
            structure=structure,
        )


def _read_floor(floor: ArrayLike | None) -> Scatter:
    """Return it as a stack of one matrix."""
    values = np.asarray(floor, dtype=float)
    if values.ndim < 2:
        return DiagonalScatter(positive(values, "floor", or_zero=True)[None])
    if values.ndim > 2:
        raise ValueError(f"The prior's floor must be one matrix; got shape {values.shape}.")
    require_positive_definite(values[None], "The prior's floor")
    return DenseScatter(values[None])


def _principal_axes(covariance: Float[Array, "d d"]) -> tuple[Array, Array]:
    """Through the sorted Cholesky factor, small axes stay accurate beside very large ones."""
    factor = np.linalg.cholesky(covariance)
    order = np.argsort(-np.linalg.norm(factor, axis=1))
    axes, roots, _ = np.linalg.svd(factor[order])
    return axes[np.argsort(order)], roots**2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StructuredModel(PriorModel):
    """`StructuredPrior`, filled in for one fit.

    The variables are ``volumes``, ``shapes`` and ``axes``, each with one entry if equal and K if
    variable. A shape is a factor, as in `Covariance`. It is kept at the size it was drawn and
    divided by that when used: its size is the auxiliary variable that makes the prior conjugate.
    """

    location: Location
    volume_df: Float[Array, ""]
    volume_scale: Float[Array, ""]
    shape_df: Float[Array, ""]
    shape_scale: Scatter  # one matrix, which is dense where the axes are implicit
    orientations: Orientations | None  # where the axes are variables of their own
    floor: Scatter  # one matrix
    structure: Structure = static()

    has_gibbs_step = True

    @property
    def concentration(self) -> Float[Array, " K"]:
        return self.location.concentration

    @property
    def layout(self) -> type[Scatter]:
        return self.structure.layout

    @property
    def n_features(self) -> int:
        """d."""
        return self.location.mean.shape[-1]

    def numpyro_model(self) -> Mixture:
        import numpyro
        import numpyro.distributions as dist

        from bayesgda.priors.distributions import InverseWishart

        weights, n_shapes = sample_weights(self.concentration), self._copies(self.structure.shape)
        volume = dist.InverseGamma(self.volume_df / 2, self.volume_df * self.volume_scale / 2)
        n_volumes = self._copies(self.structure.volume)
        sites = {"volumes": numpyro.sample("volumes", volume.expand([n_volumes]))}
        if self.structure.axes == "implicit":
            root = Covariance.of(self.shape_scale).root[0]
            shape = InverseWishart(self._wishart_df * jnp.ones(n_shapes), scale_tril=root)
            sites["shapes"] = numpyro.sample("shapes", shape)
        elif self.structure.shape != "I":
            rates = jnp.tile(self.shape_scale.diagonal / 2, (n_shapes, 1))
            variances = dist.InverseGamma(self.shape_df / 2, rates)
            roots = dist.TransformedDistribution(variances, dist.transforms.PowerTransform(0.5))
            sites["shapes"] = numpyro.sample("shapes", roots)
        if self.orientations is not None:
            sites["axes"] = self.orientations.numpyro_model()
        sigma = self.covariance(sites)
        traces = sigma.relative_trace(self.floor)
        numpyro.factor("floor", -sigma.repeats * traces.sum() / 2)
        return Mixture.of(weights, sample_means(self.location, sigma), sigma)

    def gibbs_step(self, sites: Sites, moments: Moments, rng: Stream) -> tuple[Sites, Conjugate]:
        """Draw orientations, shapes and volumes with the means integrated out, then the means."""
        n_floors = len(moments.counts) / moments.scatters.n_matrices  # a pooled scatter takes all
        moments = moments._replace(
            scatters=moments.scatters + self.floor.times(jnp.array(n_floors))
        )
        spreads: Scatter = self.location.added_scatter(moments).over(sites["volumes"])
        sites = dict(sites)
        if self.orientations is not None:
            sites |= self._swap_axes(sites, rng)
            precisions = _unit(self._shapes(sites)).root ** -2
            sites["axes"], along = self.orientations.turn(
                sites["axes"], precisions, spreads.matrices, rng
            )
            spreads = DiagonalScatter(along)
        if "shapes" in sites:
            spreads = spreads.pooled() if self.structure.shape == "E" else spreads
            sites["shapes"] = self._draw_shapes(self._shapes(sites), spreads, rng).root
        given_forms = Conjugate(
            self.location,
            df=self.volume_df * jnp.ones_like(self.concentration),
            scale=self._forms(sites).scatter().times(self.volume_df * self.volume_scale),
            shared=self.structure.volume == "E",
            form="scalar",
        )
        posterior = given_forms.condition(moments)
        sigma = posterior.draw_covariances(rng)
        sites["volumes"] = sigma.volumes[: len(sites["volumes"])]
        sites["means"] = posterior.draw_means(sigma, rng)
        return sites, posterior

    def _swap_axes(self, sites: Sites, rng: Stream) -> Sites:
        """Let random pairs of axes trade places, each with its variances.

        Every order gives the same covariances but has its own prior, and so its own posterior
        mode. With more than a few rows, turning alone would never leave the first.
        """
        d, affinity = self.n_features, self._axis_affinity(sites)
        index, uniforms = jnp.arange(d), rng.random((d + 1,))
        partners = ((d * uniforms[d]).astype(int) - index) % d
        gain = affinity[index, partners] - diagonal(affinity)
        is_swapped = uniforms[jnp.minimum(index, partners)] < jax.nn.sigmoid(gain + gain[partners])
        return _axes_in_order(sites, jnp.where(is_swapped, partners, index))

    def _axis_affinity(self, sites: Sites) -> Float[Array, "d d"]:
        """Return the log-prior of putting axis j and its variances in place i."""
        assert self.orientations is not None
        costs = self.shape_scale.diagonal.T * (sites["shapes"] ** -2).sum(0) / 2
        return self.orientations.alignment(sites["axes"]) - costs

    def _draw_shapes(self, shapes: Covariance, scatters: Scatter, rng: Stream) -> Covariance:
        """Draw forms C of determinant 1 from ``exp(-T/2)``, where ``T = tr(C^-1 B)``.

        An inverse-Wishart draw on v degrees of freedom, rescaled to determinant 1, has density
        ``T^(-vd/2)``. Matching the slopes at a typical T makes it a Metropolis proposal that is
        nearly always accepted, for any amount of data.
        """
        n_sets, d, current = shapes.n_matrices, self.n_features, _unit(shapes)
        precision = chi_square(rng, d * self._wishart_df * jnp.ones(n_sets))
        precision /= current.relative_trace(self.shape_scale)
        total = self.shape_scale.times(precision) + scatters
        least_trace = d * Covariance.of(total).volumes
        if self.structure.axes == "implicit":
            form, n_free, least_df = "full", d * (d + 1) // 2 - 1, d
        else:
            form, n_free, least_df = "diagonal", d - 1, 1
        df = jnp.maximum((least_trace + n_free) / d, least_df)
        proposer = Conjugate(take(self.location, slice(n_sets)), df, total, form=form)
        proposal = _unit(proposer.draw_covariances(rng))
        new, old = proposal.relative_trace(total), current.relative_trace(total)
        log_odds = (df * d * jnp.log(new / old) - (new - old)) / 2
        is_accepted = jnp.log(rng.random((n_sets,))) < log_odds
        return choose_each(is_accepted, proposal, current).scaled(precision**-0.5)

    def variables(self, mixture: Mixture) -> Sites:
        from scipy.optimize import linear_sum_assignment

        structure, sigma = self.structure, mixture.sigma.one_each()
        n_volumes, n_shapes, n_axes = map(self._copies, structure)
        sites = {"means": mixture.means, "volumes": sigma.volumes[:n_volumes]}
        typical_size = Covariance.of(self.shape_scale).volumes / self._wishart_df
        if structure.axes == "implicit":
            sites["shapes"] = _unit(sigma).scaled(typical_size**0.5).root[:n_shapes]
        elif structure.shape != "I":
            sites["shapes"] = np.sqrt(
                typical_size * structure.shapes(sigma, mixture.weights)[:n_shapes]
            )
        if self.orientations is not None:
            sites["axes"] = structure.orientations(sigma, mixture.weights)[:n_axes]
            order = linear_sum_assignment(self._axis_affinity(sites), maximize=True)[1]
            sites |= _axes_in_order(sites, order)
        return sites

    def anchored(self, sites: Sites) -> tuple[StructuredModel, Sites]:
        if self.orientations is None:
            return self, sites
        n_sets, d, _ = sites["axes"].shape
        anchored = replace(self, orientations=self.orientations._replace(chart=sites["axes"]))
        return anchored, {**sites, "tilt": np.zeros((n_sets, d * (d - 1) // 2))}

    def covariance(self, sites: Sites) -> Covariance:
        forms, sizes = self._forms(sites), sites["volumes"] ** 0.5
        if self.structure.is_shared:
            return replace(forms, root=forms.root * sizes)
        return forms.one_each().scaled(sizes)

    def is_exchangeable(self) -> bool:
        return are_alike(*self.location)

    def affinity(self, start: Mixture) -> Float[Array, "K K"]:
        return self.location.affinity(start)

    def _copies(self, rule: str) -> int:
        """Return how many values a variable has under the rule E or V."""
        return len(self.concentration) if rule == "V" else 1

    @property
    def _wishart_df(self) -> Array:
        """The shapes' degrees of freedom, as the inverse-Wishart counts them if it applies."""
        if self.structure.axes == "implicit":
            return self.shape_df + (self.n_features - 1)
        return self.shape_df

    def _shapes(self, sites: Sites) -> Covariance:
        if self.structure.axes == "implicit":
            return DenseCovariance(sites["shapes"])
        ones = namespace(sites["volumes"]).ones((1, self.n_features))
        return DiagonalCovariance(sites.get("shapes", ones))

    def _forms(self, sites: Sites) -> Covariance:
        """Return ``D_k A_k D_k'``, which have determinant 1."""
        forms = _unit(self._shapes(sites))
        if self.orientations is not None:
            roots = sites["axes"] * forms.root[:, None]
            forms = DenseCovariance(cholesky(roots @ roots.mT))
        return replace(forms, repeats=len(self.concentration) // forms.n_matrices)


def _axes_in_order(sites: Sites, order: Array) -> Sites:
    return {name: sites[name][..., order] for name in ("axes", "shapes")}


def _unit(sigma: Covariance) -> Covariance:
    """Rescale covariances to determinant 1."""
    return sigma.scaled(sigma.volumes**-0.5)
