"""One data set as EM sees it: a sample for starts, floors for collapse, and rows on the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import TypeAlias

import jax
import numpy as np

from bayesgda.core.arrays import Array
from bayesgda.core.devices import compiled
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.rows import SMALL, Layout, Rows, pack
from bayesgda.core.tally import Tally, tally
from bayesgda.core.threads import map_threads
from bayesgda.inference.collapse import Floors, resolution
from bayesgda.inference.dataset import Chunk, Dataset
from bayesgda.inference.starts import Partitioner, canonical

SLOTS = 4, 9, 16, 32
Visit: TypeAlias = Callable[[Array, Mixture], Tally]  # of the components' classes and a mixture


@dataclass
class Problem:
    """One data set and all that EM needs to know about it, shared by every start and structure.

    Attributes
    ----------
    n_subclasses : (classes,)
        The components of each class; None without labels.
    df : float or "auto"
        The degrees of freedom of Student-t components; None for Gaussians.
    shrinkage, ridge
        As in `em.Settings`.
    slots : tuple of int
        A mixture is padded with empty components to the next of these sizes, to share its program.
    """

    data: Dataset
    is_diagonal: bool = False
    n_subclasses: Array = None
    df: float | str | None = None
    shrinkage: tuple[Array, Array] | None = None
    ridge: Array = None
    slots: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        # Collapse is judged on distinct rows, so a large table of repeats becomes a weighted one.
        if self.is_large and self.data.in_memory and len(self.sample.X) < 0.9 * SMALL / 2:
            self.data = Dataset(*self.data.load().distinct(), has_gaps=self.data.has_gaps)
            del self.sample

    @property
    def is_large(self) -> bool:
        """Whether starts see only a sample of the rows."""
        return self.data.n_rows > 2 * self._sample_size

    @property
    def _sample_size(self) -> int:
        return max(SMALL // 2, 0 if self.is_diagonal else 50 * self.data.n_features)

    @cached_property
    def sample(self) -> Chunk:
        """The distinct rows on which starts are tried."""
        size = self._sample_size if self.is_large else self.data.n_rows
        n_classes = 1 if self.n_subclasses is None else len(self.n_subclasses)
        return self.data.varied_sample(size, n_classes).distinct()

    @cached_property
    def groups(self) -> Moments:
        """The sample's moments by class, or as one group."""
        if self.n_subclasses is None:
            return self.sample.moments(np.zeros(len(self.sample.X), int), 1, self.is_diagonal)
        return self.sample.moments(self.sample.labels, len(self.n_subclasses), self.is_diagonal)

    @cached_property
    def centre(self) -> Array:
        """The point from which packed rows are measured."""
        return self.groups.overall()[0]

    @cached_property
    def steps(self) -> Array:
        """The resolution of each column."""
        return resolution(self.sample.X)

    @cached_property
    def floors(self) -> Floors:
        """The variances below which a component has collapsed."""
        groups, share = self.groups, len(self.sample.X) / self.data.n_rows
        if (
            self.is_large
            and (self.steps**2 > share * groups.squares / groups.counts[:, None]).any()
        ):
            # A coarse column's floor follows its variance, which a sample may overstate.
            labels = (
                np.zeros(self.data.n_rows, np.int8)
                if self.n_subclasses is None
                else self.data.labels
            )
            groups = replace(self.data, labels=labels).moments(len(groups.counts), self.is_diagonal)
        return Floors.of(self.steps, groups)

    @cached_property
    def rows(self) -> tuple[Rows, ...]:
        """The sample, on the device."""
        return self.pack(self.sample)

    def pack(self, chunk: Chunk) -> tuple[Rows, ...]:
        """Copy rows to the device that suits them."""
        n, d = chunk.X.shape
        return pack(*chunk, self.centre, Layout.of(n, d, self.is_diagonal))

    @cached_property
    def _whole(self) -> tuple[Dataset, Layout]:
        data = self.data if self.is_large else Dataset(*self.sample)
        return data, Layout.of(data.n_rows, data.n_features, self.is_diagonal, data.in_memory)

    @cached_property
    def _shards(self) -> list[tuple[Rows, ...]]:
        data, layout = self._whole
        cells = 2**28 if layout.device else 2**23
        return data.map(partial(_pack_chunk, self.centre, layout), cells, layout.n_threads)

    def source(self, on_sample: bool) -> tuple[Rows, ...] | Visit:
        """Return rows for a compiled loop or, where one core would be slow, a pass on several."""
        if on_sample or self.data.n_rows <= SMALL:
            return self.rows
        data, layout = self._whole
        if not data.in_memory:
            return partial(_visit_chunks, data, partial(_pack_chunk, self.centre, layout))
        if layout.device:
            return tuple(rows for shard in self._shards for rows in shard)
        return partial(_visit_shards, self._shards)

    def owners(self, n_components: int) -> Array:
        """Return the class of each component."""
        if self.n_subclasses is None:
            return np.zeros(n_components, int)
        return np.repeat(np.arange(len(self.n_subclasses)), self.n_subclasses)

    def start(self, labels: Array, n_components: int) -> Moments:
        """Summarise a partition of the sample, steadying small groups with the pooled variances."""
        moments = self.sample.moments(labels, n_components, self.is_diagonal)
        sizes = np.bincount(labels + 1, minlength=n_components + 1)[1:]
        doubt = np.minimum(1, (self.data.n_features / (sizes + 1)) ** 2)
        variances = np.maximum(moments.within(), 2 * self.floors.marginal)
        target = moments.embed(moments.counts[:, None] * variances)
        scatters = moments.scatters + moments.expand(doubt) * (target - moments.scatters)
        return moments._replace(scatters=scatters)

    def partitioner(self, use_units: bool) -> Callable[..., Array]:
        """Return ``partition(size, attempt, method, rng)``, which keeps rows in their classes."""
        whole, labels = Partitioner(self.sample, use_units), self.sample.labels
        if self.n_subclasses is None:
            return lambda *arguments: canonical(whole.partition(*arguments))
        members = [np.flatnonzero(labels == c) for c in range(len(self.n_subclasses))]
        parts = [Partitioner(self.sample.select(rows), use_units) for rows in members]
        firsts = np.cumsum(self.n_subclasses) - self.n_subclasses

        def partition(_: int, attempt: int, method: str, rng: np.random.Generator) -> Array:
            components = np.full(len(labels), -1)
            for c in np.argsort([rows[0] for rows in members]):  # not by name: draws follow order
                groups = parts[c].partition(self.n_subclasses[c], attempt, method, rng)
                components[members[c]] = firsts[c] + canonical(groups)
            return components if attempt % 2 or labels.min() >= 0 else whole.complete(components)

        return partition


def slots_for(data: Dataset) -> tuple[int, ...]:
    """Return the sizes to round a single fit up to: none, if padding costs more than compiling."""
    return SLOTS if data.n_rows <= 2048 and data.n_features <= 24 else ()


_tally = compiled(tally)


def _pack_chunk(centre: Array, layout: Layout, chunk: Chunk) -> tuple[Rows, ...]:
    return pack(*chunk, centre, layout)


def _visit_shards(shards: list[tuple[Rows, ...]], owners: Array, mixture: Mixture) -> Tally:
    return reduce(Tally.merge, map_threads(lambda rows: _tally(rows, mixture, owners), shards))


def _visit_chunks(data: Dataset, to_device: Callable, owners: Array, mixture: Mixture) -> Tally:
    visit = partial(_tally_chunk, jax.tree.map(np.asarray, mixture), owners, to_device)
    return reduce(Tally.merge, data.map(visit))


def _tally_chunk(mixture: Mixture, owners: Array, to_device: Callable, chunk: Chunk) -> Tally:
    return _tally(to_device(chunk), mixture, owners)
