"""One data set as EM sees it: a sample for starts, floors for collapse, and rows on the device."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.backend.devices import compiled
from bayesgda.backend.threads import map_threads
from bayesgda.backend.trees import take
from bayesgda.core.e_step import EStep, e_step
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.rows import SMALL, Blocking, Rows, pack
from bayesgda.core.scatter import DenseScatter, Scatter
from bayesgda.core.specification import Specification
from bayesgda.data.chunk import Chunk
from bayesgda.data.dataset import Dataset, class_totals
from bayesgda.mle.collapse import Floors, resolution
from bayesgda.mle.fences import fenced
from bayesgda.mle.pooling import pooled_covariance
from bayesgda.mle.shrinkage import Shrinkage
from bayesgda.mle.ties import Recording

SLOTS = 4, 9, 16, 32  # numbers of components that have a program; 9 is a default search's most
_PADDED_ROWS, _PADDED_FEATURES = 2048, 24  # past either, empty slots cost more than compiling
_SAMPLE_ROWS = SMALL // 2  # so that a table is sampled only if that at least halves it
_SAMPLE_ROWS_PER_FEATURE = 50  # for full covariances, which a wide table must still support
_MOSTLY_DISTINCT = 0.9  # a sample with a smaller share of distinct rows shows a table of repeats
_SHARD_CELLS, _GPU_SHARD_CELLS = 2**23, 2**28  # numbers copied to a device at a time

# An E-step made elsewhere, given the components' classes and a mixture.
Pass: TypeAlias = Callable[[Array, Mixture], EStep]


@dataclass
class Problem:
    """One data set and all that EM needs to know about it, shared by every start and structure.

    Attributes
    ----------
    n_subclasses : tuple of int, optional
        The components of each class. Without labels, runs may have any number of components.
    df : float or "auto", optional
        The degrees of freedom of Student-t components.
    shrinkage, pseudo_row : optional
        As in `em.Settings`.
    slots : tuple of int
        A mixture is padded with empty components to the next of these sizes, to share its program.
    rng : optional
        Draws the sample of a large table.
    """

    data: Dataset
    layout: type[Scatter] = DenseScatter
    n_subclasses: tuple[int, ...] | None = None
    df: float | str | None = None
    shrinkage: Shrinkage | None = None
    pseudo_row: Scatter | None = None
    slots: tuple[int, ...] = ()
    rng: np.random.Generator | None = None

    def __post_init__(self) -> None:
        # Collapse is judged on distinct rows, so a large table of repeats becomes a weighted one.
        if not (self.is_large and self.data.in_memory):
            return
        if len(self.sample.X) < _MOSTLY_DISTINCT * _SAMPLE_ROWS:
            X, labels, weights = self.data.load().distinct()
            self.data = Dataset(X, labels, weights, has_gaps=self.data.has_gaps)
            del self.sample

    @classmethod
    def of(
        cls, data: Dataset, spec: Specification, rng: np.random.Generator | None = None
    ) -> Problem:
        """Set EM up for one model."""
        n_subclasses = spec.n_subclasses if spec.is_classifier else None
        problem = cls(data, spec.structure.layout, n_subclasses, spec.df, rng=rng)
        if spec.is_mixture and data.n_rows <= _PADDED_ROWS and data.n_features <= _PADDED_FEATURES:
            problem.slots = SLOTS
        if spec.shrinkage is not None:
            groups = problem.groups
            if problem.is_large and spec.df is None:
                groups = data.moments(spec.n_classes, problem.layout)
            elif problem.is_large:  # only the sample is fenced
                totals = class_totals(data.classes, spec.n_classes, data.weights)
                groups = groups.times(totals / groups.counts)
            problem.shrinkage = take(Shrinkage.of(spec, groups), spec.component_class)
        return problem

    @property
    def n_classes(self) -> int:
        """The number of classes, which is 1 without labels."""
        return 1 if self.n_subclasses is None else len(self.n_subclasses)

    @property
    def is_large(self) -> bool:
        """Whether starts see only a sample of the rows."""
        return self.data.n_rows > 2 * self._sample_size

    @property
    def _sample_size(self) -> int:
        if self.layout.is_diagonal:
            return _SAMPLE_ROWS
        return max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_FEATURE * self.data.n_features)

    @cached_property
    def sample(self) -> Chunk:
        """The distinct rows on which starts are tried."""
        size = self._sample_size if self.is_large else self.data.n_rows
        return self.data.varied_sample(size, self.n_classes, self.rng).distinct()

    @cached_property
    def groups(self) -> Moments:
        """The sample's moments by class, or as one group, as starts see them."""
        classes = self.sample.classes
        return self.start_rows(classes).moments(classes, self.n_classes, self.layout)

    @cached_property
    def centre(self) -> Float[Array, " d"]:
        """The point from which packed rows are measured."""
        return self.groups.overall()[0]

    @cached_property
    def steps(self) -> Float[Array, " d"]:
        """The resolution of each column."""
        return resolution(self.sample.X)

    @cached_property
    def floors(self) -> Floors:
        """The variances below which a component has collapsed."""
        groups, share = self.groups, len(self.sample.X) / self.data.n_rows
        # A coarse column's floor follows its variance, which a sample may overstate.
        is_coarse = self.steps**2 > share * groups.squares / groups.counts[:, None]
        if self.is_large and is_coarse.any():
            groups = self.data.moments(self.n_classes, self.layout)
        return Floors.of(self.steps, groups)

    @cached_property
    def recording(self) -> Recording:
        """What ties are judged by."""
        return Recording.of(self.sample, self.steps, self.groups)

    def with_sample(self, sample: Chunk) -> Problem:
        """Return the same problem, with the same floors and programs, but another `sample`."""
        other = copy(self)
        other.centre, other.floors, other.recording = self.centre, self.floors, self.recording
        other.sample = sample
        vars(other).pop("_packed_sample", None)
        return other

    def component_class(self, n_components: int) -> Int[Array, " K"]:
        """Return the class of each component."""
        return np.arange(self.n_classes).repeat(self.n_subclasses or n_components)

    def is_latent(self, n_components: int) -> Bool[Array, " K"]:
        """Mark the components that no label names."""
        classes = self.component_class(n_components)
        return np.bincount(classes)[classes] > 1

    def start_rows(self, groups: Int[Array, " n"]) -> Chunk:
        """Return the sample as starts see it, given a group for each row."""
        return self.sample if self.df is None else fenced(self.sample, groups)

    def start(self, partition: Int[Array, " n"], n_components: int) -> Moments:
        """Summarise a partition of the sample, steadying small groups with the pooled spread."""
        moments = self.start_rows(partition).moments(partition, n_components, self.layout)
        sizes = class_totals(partition, n_components)
        amount = np.minimum(1, (self.data.n_features / (sizes + 1)) ** 2)
        variances = np.maximum(moments.within(), 2 * self.floors.marginal)
        target = self.layout.of_diagonal(variances[None])
        if self.pseudo_row is not None:
            target = pooled_covariance(moments, variances)
        change = target.times(moments.counts) - moments.scatters
        return moments._replace(scatters=moments.scatters + change.times(amount))

    # The rows, where EM reads them

    def pack(self, chunk: Chunk) -> tuple[Rows, ...]:
        """Copy rows to the device that suits them."""
        n, d = chunk.X.shape
        return _pack_chunk(self.centre, Blocking.of(n, d, self.layout), chunk)

    def source(self, on_sample: bool) -> tuple[Rows, ...] | Pass:
        """Return rows for a compiled loop or, where one core would be slow, a pass on several."""
        if on_sample or self.data.n_rows <= SMALL:
            return self._packed_sample
        data, blocking = self._whole
        if not data.in_memory:
            return partial(_pass_over_chunks, data, partial(_pack_chunk, self.centre, blocking))
        if blocking.device:
            return tuple(rows for shard in self._shards for rows in shard)
        return partial(_pass_over_shards, self._shards)

    @cached_property
    def _packed_sample(self) -> tuple[Rows, ...]:
        return self.pack(self.sample)

    @cached_property
    def _whole(self) -> tuple[Dataset, Blocking]:
        sample = self.sample
        data = self.data if self.is_large else Dataset(sample.X, sample.labels, sample.weights)
        return data, Blocking.of(data.n_rows, data.n_features, self.layout, data.in_memory)

    @cached_property
    def _shards(self) -> list[tuple[Rows, ...]]:
        data, blocking = self._whole
        cells = _GPU_SHARD_CELLS if blocking.device else _SHARD_CELLS
        return data.map(partial(_pack_chunk, self.centre, blocking), cells, blocking.n_threads)


_compiled_e_step = compiled(e_step)


def _pack_chunk(centre: Array, blocking: Blocking, chunk: Chunk) -> tuple[Rows, ...]:
    return pack(chunk.X, chunk.labels, chunk.weights, centre, blocking)


def _pass_over_shards(
    shards: list[tuple[Rows, ...]], component_class: Array, mixture: Mixture
) -> EStep:
    parts = map_threads(lambda rows: _compiled_e_step(rows, mixture, component_class), shards)
    return reduce(EStep.merge, parts)


def _pass_over_chunks(
    data: Dataset, to_device: Callable, component_class: Array, mixture: Mixture
) -> EStep:
    mixture = jax.tree.map(np.asarray, mixture)  # to be sent to Dask's workers
    parts = data.map(partial(_pass_over_chunk, to_device, component_class, mixture))
    return reduce(EStep.merge, parts)


def _pass_over_chunk(
    to_device: Callable, component_class: Array, mixture: Mixture, chunk: Chunk
) -> EStep:
    return _compiled_e_step(to_device(chunk), mixture, component_class)
