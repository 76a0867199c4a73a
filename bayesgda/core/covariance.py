"""The components' covariances, factorised: dense or diagonal, shared or one each.

Code outside the E-step's kernels uses only the methods of `Covariance`, so a new layout, such as
diagonal plus low rank, is one more subclass and one more kernel.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import jax
import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array, append_axes, diagonal, namespace
from bayesgda.backend.errors import require_memory
from bayesgda.backend.linalg import cholesky, cholesky_of_product, invert_lower
from bayesgda.backend.trees import static, take_components
from bayesgda.core.scatter import DenseScatter, DiagonalScatter, Scatter

_SYMMETRY = 1e-6  # how far a correlation that a user typed may be from its mirror image


@dataclass(frozen=True)
class Covariance(ABC):
    """The covariances ``Sigma_k = sizes_k^2 L_g L_g'`` of K components, with any leading axes.

    Attributes
    ----------
    root
        The G distinct factors L, in the subclass's layout.
    repeats : int
        How many components in a row use each factor: 1 if each has its own, K if all share one.
    sizes : (..., K), optional
        Where components that share a factor differ in size, as in LDA's posterior predictive.
    """

    root: Array
    repeats: int = static(default=1)
    sizes: Array | None = None

    layout: ClassVar[type[Scatter]]  # of the same matrices, unfactorised

    @staticmethod
    def of(scatter: Scatter, n_components: int | None = None) -> Covariance:
        """Factorise matrices. If `n_components` is more than their number, they are shared."""
        repeats = 1 if n_components is None else n_components // scatter.n_matrices
        if scatter.is_diagonal:
            return DiagonalCovariance(namespace(scatter.values).sqrt(scatter.values), repeats)
        return DenseCovariance(cholesky(scatter.values), repeats)

    @staticmethod
    def placeholder(like: Scatter) -> Covariance:
        """Return meaningless covariances of the right type and shape, to start a compiled loop."""
        return (DiagonalCovariance if like.is_diagonal else DenseCovariance)(like.values)

    # What a layout provides. Arrays with a G axis ignore `sizes`.

    @abstractmethod
    def inverse_root(self) -> Array:
        """Return ``L^-1``, in the layout of `root`."""

    @abstractmethod
    def marginal(self, columns: Int[Array, " m"]) -> Covariance:
        """Return the covariances of some of the features."""

    @abstractmethod
    def condition(
        self, given: Int[Array, " g"], rest: Int[Array, " r"], residuals: Float[Array, "*batch K g"]
    ) -> tuple[Float[Array, "*batch K r"], Covariance]:
        """Return ``S_rg S_gg^-1 residuals`` and ``S_rr - S_rg S_gg^-1 S_gr``."""

    @abstractmethod
    def in_units(self, factors: Float[Array, " d"]) -> Covariance:
        """Return the covariances once each feature is multiplied by a non-zero factor."""

    @abstractmethod
    def mapped(self, matrix: Float[Array, "m d"]) -> Covariance:
        """Return ``matrix Sigma matrix'``."""

    @abstractmethod
    def _pivots(self) -> Float[Array, "*batch G d"]:
        """Return the diagonal of L."""

    @abstractmethod
    def _variances(self) -> Float[Array, "*batch G d"]:
        """Return the diagonal of ``L L'``."""

    @abstractmethod
    def _square(self, root: Array, transposed: bool = False) -> Scatter:
        """Return ``root root'``, or ``root' root``."""

    @abstractmethod
    def _multiply(self, root: Array, vectors: Array) -> Array:
        """Return ``root @ vectors``, (..., G, d, B)."""

    @abstractmethod
    def _colour_rows(self, noise: Float[Array, "n d"], matrices: Int[Array, " n"]) -> Array:
        """Multiply each row of noise by the factor that `matrices` names."""

    # One value for each of the K components

    @property
    def n_matrices(self) -> int:
        """G."""
        return self.root.shape[-1 - self.layout.n_axes]

    @property
    def n_components(self) -> int:
        """K."""
        return self.n_matrices * self.repeats

    @property
    def pivots(self) -> Float[Array, "*batch K d"]:
        """Each feature's standard deviation, given those before it."""
        return self._for_each(self._pivots(), n_axes=1, power=1)

    @property
    def variances(self) -> Float[Array, "*batch K d"]:
        """The diagonals of the covariances."""
        return self._for_each(self._variances(), n_axes=1, power=2)

    @property
    def log_determinants(self) -> Float[Array, "*batch K"]:
        """``log |Sigma_k|``."""
        pivots = self.pivots
        return 2 * namespace(pivots).log(pivots).sum(-1)

    @property
    def volumes(self) -> Float[Array, "*batch K"]:
        """``|Sigma_k|^(1/d)``."""
        return namespace(self.root, self.sizes).exp(self.log_determinants / self.root.shape[-1])

    @property
    def matrices(self) -> Float[Array, "*batch K d d"]:
        """The covariances, written out."""
        self._require_room()
        return self._for_each(self._square(self.root).matrices, n_axes=2, power=2)

    @property
    def cholesky(self) -> Float[Array, "*batch K d d"]:
        """Their lower Cholesky factors, written out."""
        self._require_room()
        return self._for_each(self.layout(self.root).matrices, n_axes=2, power=1)

    # Whitening and sampling

    def whiten(self, vectors: Float[Array, "*batch #K d B"]) -> Float[Array, "*batch K d B"]:
        """Return ``L_k^-1 v``, which is standard normal if v has covariance ``Sigma_k``."""
        return self.whitener()(vectors)

    def whitener(self) -> Callable[[Array], Array]:
        """Return `whiten` with the factors inverted once, for many calls."""
        return partial(self._apply, self.inverse_root(), power=-1)

    def unwhiten_slopes(self, slopes: Float[Array, "*batch K d B"]) -> Float[Array, "*batch K d B"]:
        """Return ``L_k^-T a``: the slopes in x of a function with slopes a in whitened x."""
        whiten = self.inverse_root()
        return self._apply(whiten if self.layout.is_diagonal else whiten.mT, slopes, power=-1)

    def colour(self, noise: Float[Array, "*batch K d B"]) -> Float[Array, "*batch K d B"]:
        """Return ``L_k z``, which has covariance ``Sigma_k`` if z is standard normal."""
        return self._apply(self.root, noise, power=1)

    def colour_rows(
        self, noise: Float[Array, "n d"], components: Int[Array, " n"]
    ) -> Float[Array, "n d"]:
        """Give each row of standard noise the covariance of its component. No leading axes."""
        rows = self._colour_rows(noise, components // self.repeats)
        return rows if self.sizes is None else rows * self.sizes[components, None]

    # Unfactorised forms, with one matrix if the components share it

    def scatter(self) -> Scatter:
        """Return the covariances as matrices that can be added and averaged."""
        own = self._without_sizes()
        return own._square(own.root)

    def precision(self) -> Scatter:
        """Return the inverse covariances."""
        own = self._without_sizes()
        return own._square(own.inverse_root(), transposed=True)

    def relative_trace(self, scatter: Scatter) -> Float[Array, "*batch G"]:
        """Return ``tr(Sigma^-1 W)``, where either side may be one matrix for all components."""
        whiten = self._without_sizes().inverse_root()
        if self.layout.is_diagonal:
            return (scatter.diagonal * whiten**2).sum(-1)
        return ((whiten @ scatter.matrices) * whiten).sum((-2, -1))

    def largest_ratio(self, scatter: Scatter) -> Float[Array, "*batch G"]:
        """Return ``max_v v' W v / v' Sigma v``: how much wider W is, in its widest direction."""
        whiten = self._without_sizes().inverse_root()
        if self.layout.is_diagonal:
            return (scatter.diagonal * whiten**2).max(-1)
        return np.linalg.eigvalsh(whiten @ scatter.matrices @ whiten.mT)[..., -1]

    # Other arrangements of the same covariances

    def scaled(self, sizes: Float[Array, "*batch K"]) -> Self:
        """Multiply each component's standard deviations by a number."""
        if self.repeats == 1:
            return replace(self, root=self.root * append_axes(sizes, self.layout.n_axes))
        return replace(self, sizes=sizes if self.sizes is None else sizes * self.sizes)

    def one_each(self) -> Self:
        """Give every component a factor of its own."""
        if self.repeats == 1 and self.sizes is None:
            return self
        return type(self)(self._for_each(self.root, self.layout.n_axes, power=1))

    def shared(self) -> Self:
        """Keep only the first factor, for covariances that are known to be equal."""
        return type(self)(self.layout(self.root).first().values, self.n_components)

    def is_constant(self) -> bool:
        """Whether all components, of all draws, have exactly the same covariance."""
        roots = self.root.reshape(-1, *self.layout.shape(self.root.shape[-1]))
        return self.sizes is None and bool((roots == roots[0]).all())

    def select(self, order: Int[Array, "*batch chosen"]) -> Self:
        """Return the covariances of some components, which may differ between draws."""
        if self.repeats > 1 and self.n_matrices == 1:
            return type(self)(self.root, order.shape[-1], take_components(self.sizes, order))
        return take_components(self.one_each(), order)

    def _without_sizes(self) -> Self:
        return self if self.sizes is None else self.one_each()

    def _for_each(self, values: Array, n_axes: int, power: int) -> Array:
        """Turn a value for each of the G factors into one for each component."""
        if self.repeats > 1:
            values = values.repeat(self.repeats, axis=-1 - n_axes)
        return values if self.sizes is None else values * append_axes(self.sizes**power, n_axes)

    def _apply(self, root: Array, vectors: Array, power: int) -> Array:
        """Multiply each component's vectors by its factor, without copying a shared one."""
        if self.n_matrices > 1 and self.repeats > 1:
            root = root.repeat(self.repeats, axis=-1 - self.layout.n_axes)
        product = self._multiply(root, vectors)
        return product if self.sizes is None else product * append_axes(self.sizes**power, 2)

    def _require_room(self) -> None:
        batch, d = self.root.shape[: -1 - self.layout.n_axes], self.root.shape[-1]
        require_memory("The covariances, written out,", *batch, self.n_components, d, d)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseCovariance(Covariance):
    """Any covariances: `root` holds lower Cholesky factors, (..., G, d, d)."""

    layout = DenseScatter

    def inverse_root(self) -> Array:
        return invert_lower(self.root)

    def marginal(self, columns: Array) -> Covariance:
        return replace(self, root=cholesky_of_product(self.root[..., columns, :]))

    def condition(self, given: Array, rest: Array, residuals: Array) -> tuple[Array, Covariance]:
        g, lower = len(given), self.marginal(np.concatenate([given, rest])).root
        slopes = lower[..., g:, :g] @ invert_lower(lower[..., :g, :g])
        shifts = self._apply(slopes, residuals[..., None], power=0)[..., 0]
        return shifts, replace(self, root=lower[..., g:, g:])

    def in_units(self, factors: Array) -> Covariance:
        signs = namespace(factors).sign(factors)  # which keep the diagonal positive
        return replace(self, root=factors[:, None] * self.root * signs)

    def mapped(self, matrix: Array) -> Covariance:
        return replace(self, root=cholesky_of_product(matrix @ self.root))

    def _pivots(self) -> Array:
        return diagonal(self.root)

    def _variances(self) -> Array:
        return (self.root**2).sum(-1)

    def _square(self, root: Array, transposed: bool = False) -> Scatter:
        return DenseScatter(root.mT @ root if transposed else root @ root.mT)

    def _multiply(self, root: Array, vectors: Array) -> Array:
        if vectors.shape[-1] == 1 and namespace(root, vectors) is not np:
            return (root * vectors.mT).sum(-1, keepdims=True)  # which XLA fuses with its neighbours
        return root @ vectors

    def _colour_rows(self, noise: Array, matrices: Array) -> Array:
        xp = namespace(noise, matrices, self.root)
        if xp is not np:
            return xp.einsum("nij,nj->ni", xp.asarray(self.root)[matrices], noise)
        # A matrix at a time, as a factor for every row would take d times the memory.
        order, rows = np.argsort(matrices, kind="stable"), np.empty_like(noise)
        present, starts = np.unique(matrices[order], return_index=True)
        for g, members in zip(present, np.split(order, starts[1:]), strict=False):
            rows[members] = noise[members] @ self.root[g].T
        return rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DiagonalCovariance(Covariance):
    """Uncorrelated features: `root` holds standard deviations, (..., G, d)."""

    layout = DiagonalScatter

    def inverse_root(self) -> Array:
        return 1 / self.root

    def marginal(self, columns: Array) -> Covariance:
        return replace(self, root=self.root[..., columns])

    def condition(self, given: Array, rest: Array, residuals: Array) -> tuple[Array, Covariance]:
        return np.zeros((*residuals.shape[:-1], len(rest))), self.marginal(rest)

    def in_units(self, factors: Array) -> Covariance:
        return replace(self, root=self.root * namespace(factors).abs(factors))

    def mapped(self, matrix: Array) -> Covariance:
        root = cholesky_of_product(matrix * self.root[..., None, :])
        return DenseCovariance(root, self.repeats, self.sizes)

    def _pivots(self) -> Array:
        return self.root

    def _variances(self) -> Array:
        return self.root**2

    def _square(self, root: Array, transposed: bool = False) -> Scatter:
        return DiagonalScatter(root**2)

    def _multiply(self, root: Array, vectors: Array) -> Array:
        return root[..., None] * vectors

    def _colour_rows(self, noise: Array, matrices: Array) -> Array:
        return noise * namespace(matrices, self.root).asarray(self.root)[matrices]


def require_positive_definite(matrices: Float[Array, "K d d"], name: str) -> None:
    """Raise unless every matrix is symmetric and positive definite, in any units."""
    with np.errstate(all="ignore"):
        spread = np.sqrt(diagonal(matrices))
        correlations = matrices / spread[..., None] / spread[..., None, :]
        is_good = np.array((np.abs(correlations - correlations.mT) < _SYMMETRY).all((-2, -1)))
    is_good[is_good] = np.linalg.eigvalsh(correlations[is_good])[:, 0] > 0
    if not is_good.all():
        raise ValueError(f"{name}[{is_good.argmin()}] is not symmetric and positive definite.")
