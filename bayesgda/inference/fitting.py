"""Maximum likelihood with anything latent: many short EM runs, then the best ones to the end."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import NamedTuple

import jax
import numpy as np

from bayesgda.core.arrays import Array, on_host, take
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.rows import Rows, Tally, block_size, pack, tally
from bayesgda.core.structures import Frame, Structure
from bayesgda.core.threads import map_threads
from bayesgda.inference import em
from bayesgda.inference.collapse import Flaw, Floors, explain_collapse, find_flaw, resolution
from bayesgda.inference.dataset import Chunk, Dataset
from bayesgda.inference.starts import Partitioner, canonical

TOL, MAX_ITER = 1e-8, 5000
SHORT_TOL, SHORT_ITER = 1e-4, 20
_SMALL = 8192  # up to this many rows, every start sees them all
_FINALISTS = 3
SLOTS = 4, 9, 16, 32
BEATEN = Flaw("another start did better")


class Fit(NamedTuple):
    """Where one EM run stands."""

    structure: Structure
    mixture: Mixture
    log_likelihood: float
    n_iter: int
    converged: bool
    flaw: Flaw | None
    moments: Moments  # expected, under `mixture`
    log_df: Array
    frame: Frame
    support: Array

    def rank(self) -> tuple[int, float]:
        """Order fits best first: sound ones by likelihood, then doubtful, then collapsed."""
        return 0 if self.flaw is None else 1 + self.flaw.fatal, -self.log_likelihood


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
        if self.is_large and self.data.in_memory and len(self.sample.X) < 0.9 * _SMALL / 2:
            self.data = Dataset(*self.data.load().distinct(), has_gaps=self.data.has_gaps)
            del self.sample

    @property
    def is_large(self) -> bool:
        """Whether starts see only a sample of the rows."""
        return self.data.n_rows > max(_SMALL, 100 * self.data.n_features)

    @cached_property
    def sample(self) -> Chunk:
        """The distinct rows on which starts are tried."""
        size = max(_SMALL // 2, 50 * self.data.n_features) if self.is_large else self.data.n_rows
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
        return pack(*self.sample, self.centre)

    @property
    def pack(self) -> Callable[[Chunk], tuple[Rows, ...]]:
        """The function that copies a chunk of the data to the device."""
        size = block_size(self.data.n_rows, self.data.n_features, self.is_diagonal)
        return partial(_pack_chunk, self.centre, size)

    @cached_property
    def _shards(self) -> list[tuple[Rows, ...]]:
        return self.data.map(self.pack, cells=2**22)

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

    def run(
        self,
        structure: Structure,
        start: Moments | Fit,
        max_iter: int = MAX_ITER,
        tol: float = TOL,
        *,
        on_sample: bool = False,
        frame: Frame | None = None,
        faithful: bool = False,
        to_beat: float = -np.inf,
    ) -> Fit:
        """Run EM from moments, or carry on from a fit, for at most `max_iter` more passes.

        A `faithful` run extrapolates only near the end, so it finds plain EM's own maximum.
        With ``tol=0`` all steps are plain. A run that falls short of the log-likelihood `to_beat`
        stops early and is marked as `BEATEN`.
        """
        log_df = None if self.df is None else np.log(10.0 if self.df == "auto" else float(self.df))
        n_before = 0
        if isinstance(start, Fit):
            log_df, frame, n_before = start.log_df, start.frame, start.n_iter
            start = start.moments
        start = start.as_diagonal(structure.is_diagonal)
        frame = frame or Frame.start(structure, start)
        K, d = start.means.shape
        index = np.minimum(np.arange(next((n for n in self.slots if n >= K), K)), K - 1)
        if len(index) > K:
            start, frame = _padded(start, index), frame._replace(volumes=frame.volumes[index])
        is_sample, ridge = self.is_large and on_sample, self.ridge
        if is_sample and ridge is None:  # a cluster that is sound may have few rows in the sample
            ridge = start.within()
        settings = em.Settings(
            self.owners(K)[index],
            self.floors.conditional * (ridge is None),
            np.zeros(d) if ridge is None else ridge,
            take(self.shrinkage, index),
            np.bool_(self.df == "auto"),
            np.int64(max_iter),
            np.float64(tol),
            np.float64(tol and (1e-6 if faithful else np.inf)),
            np.float64(to_beat),
        )
        arguments = structure.rule(), settings, em.Point(start, log_df), frame
        if self.is_large and not on_sample:
            outcome = em.run_distributed(partial(self._visit, settings.owners), *arguments)
        else:
            outcome = em.run(self.rows, *arguments)
        (mixture, frame, (moments, log_df), value, support), n_iter, status = outcome
        if len(index) > K:
            mixture, moments, support = take((mixture, moments, support), slice(K))
            frame = frame._replace(volumes=frame.volumes[:K])
        if is_sample:
            moments = moments._replace(scatters=moments.scatters + moments.embed(ridge))
            support = support * self.data.n_rows / len(self.sample.X)
        flaw = explain_collapse(moments, self.floors) if status == em.COLLAPSED else None
        if value < to_beat:
            flaw = BEATEN
        elif np.isfinite(value):
            flaw = self._judge(structure, mixture, support, flaw)
        progress = float(value), n_before + int(n_iter), bool(status == em.CONVERGED)
        return Fit(structure, mixture, *progress, flaw, moments, log_df, frame, support)

    def _judge(
        self, structure: Structure, mixture: Mixture, support: Array, known: Flaw | None
    ) -> Flaw | None:
        if self.shrinkage is not None:  # which makes up for missing rows
            support = support + structure.rows_needed(mixture.n_features) * (support > 0.5)
        flaw = find_flaw(structure, mixture, support, self.floors)
        return flaw if flaw and flaw.fatal else known or flaw

    def _visit(self, owners: Array, mixture: Mixture) -> Tally:
        if self.data.in_memory:
            parts = map_threads(lambda rows: _tally(rows, mixture, owners), self._shards)
        else:
            mixture = jax.tree.map(np.asarray, mixture)
            parts = self.data.map(partial(_tally_chunk, mixture, owners, self.pack))
        return reduce(Tally.merge, parts)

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


def _padded(moments: Moments, index: Array) -> Moments:
    """Repeat the last component as often as `index` does, with no rows in the copies."""
    counts, means, scatters, masses = (part[index] for part in moments)
    for total in counts, scatters, masses:
        total[index[-1] + 1 :] = 0
    return Moments(counts, means, scatters, masses)


def slots_for(data: Dataset) -> tuple[int, ...]:
    """Return the sizes to round a single fit up to: none, if padding costs more than compiling."""
    return SLOTS if data.n_rows <= 2048 and data.n_features <= 24 else ()


_tally = on_host(jax.jit(tally))


def _pack_chunk(centre: Array, size: int, chunk: Chunk) -> tuple[Rows, ...]:
    return pack(*chunk, centre, size)


def _tally_chunk(mixture: Mixture, owners: Array, to_device: Callable, chunk: Chunk) -> Tally:
    return _tally(to_device(chunk), mixture, owners)


def unique_partitions(partitions: Iterable[Array], size: int, seen: set[bytes]) -> list[Array]:
    """Keep the partitions that use all `size` groups and are not in `seen`, and add them to it."""
    fresh = []
    for labels in partitions:
        key = labels.tobytes()
        if key not in seen and np.bincount(labels + 1, minlength=size + 1)[1:].all():
            seen.add(key)
            fresh.append(labels)
    return fresh


def explore(
    problem: Problem,
    structure: Structure,
    n_components: int,
    rng: np.random.Generator,
    *,
    n_init: int = 10,
    method: str = "auto",
    max_iter: int = MAX_ITER,
    tol: float = TOL,
    n_finalists: int = _FINALISTS,
) -> list[Fit]:
    """Return finished runs, best first. More starts are tried while all of them collapse."""
    partition, seen = problem.partitioner(not structure.ignores_units), set[bytes]()
    n_short = min(SHORT_ITER, max_iter)
    finished: list[Fit] = []

    def begin(labels: Array) -> Fit:
        start = problem.start(labels, n_components)
        return problem.run(structure, start, n_short, tol and max(tol, SHORT_TOL), on_sample=True)

    def finish(fit: Fit) -> Fit:
        if fit.n_iter >= max_iter:
            return fit._replace(converged=fit.converged and tol >= SHORT_TOL)
        stop = tol and max(tol, 1e-6) if problem.is_large else tol
        return problem.run(structure, fit, max_iter - fit.n_iter, stop, on_sample=True)

    for attempts in range(n_init), range(n_init, n_init + 10), range(n_init + 10, n_init + 40):
        partitions = (partition(n_components, attempt, method, rng) for attempt in attempts)
        runs = map_threads(begin, unique_partitions(partitions, n_components, seen))
        runs = _distinct(sorted(runs, key=Fit.rank))
        while runs and not any(fit.flaw is None for fit in finished):
            batch, runs = runs[:n_finalists], runs[n_finalists:]
            finished += map_threads(finish, batch)
        if any(fit.flaw is None for fit in finished):
            break
    finished.sort(key=Fit.rank)
    if not problem.is_large:
        return finished
    # A component that is thin in the sample may be sound in the whole.
    finals = []
    for fit in finished[:_FINALISTS]:
        finals.append(problem.run(structure, fit._replace(n_iter=0), max_iter, tol))
        if finals[-1].flaw is None:
            break
    return sorted(finals, key=Fit.rank)


def _distinct(runs: list[Fit]) -> list[Fit]:
    """Drop runs that have joined a better one, so that the finalists differ."""
    kept: list[Fit] = []
    for fit in runs:
        counts = np.sort(fit.moments.counts)
        if not any(
            abs(fit.log_likelihood - other.log_likelihood) < 1e-4 * counts.sum()
            and np.abs(counts - np.sort(other.moments.counts)).max() < 2e-3 * counts.sum()
            for other in kept
        ):
            kept.append(fit)
    return kept
