"""Whether a prior names the components, and if so which cluster of a start each name is for.

Chains seldom swap whole clusters. So under such a prior, one that starts with the names mixed up
stays that way, and its posterior is wrong with no sign of it.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import combinations, pairwise

import numpy as np
from jaxtyping import Int

from bayesgda.backend.arrays import Array
from bayesgda.backend.locks import IMPORT_LOCK
from bayesgda.backend.threads import map_threads
from bayesgda.posterior.relabel import assign
from bayesgda.posterior.target import Start, Target

_SAME_DENSITY = 0.05  # in the log-density of two modes: more than the optimiser's error


def name_components(target: Target, starts: list[Start]) -> tuple[list[Start], Int[Array, " K"]]:
    """Return the starts in the order that the prior prefers, and a kind for each component.

    Neither the labels nor the prior tell components of one kind apart, so they need relabelling.
    """
    classes = target.component_class
    neighbours = _within_classes(target, pairwise(range(len(classes))))
    if not neighbours:  # every component is named by its class
        return starts, classes
    is_exchangeable = target.prior.is_exchangeable()
    if is_exchangeable is None:
        # Swaps of neighbours generate every order, so they show any preference.
        potentials = _potentials(target, [starts[0], *_swapped(starts[0], neighbours)])
        if np.ptp(potentials) >= _SAME_DENSITY:
            ordered = [_by_trial(target, start) for start in starts]
            return [start for start, _ in ordered], _kinds(len(classes), ordered[0][1])
    elif not is_exchangeable:
        return _by_affinity(target, starts)
    return starts, classes


def _by_affinity(target: Target, starts: list[Start]) -> tuple[list[Start], Int[Array, " K"]]:
    affinities = np.stack([target.prior.affinity(start.mixture) for start in starts])
    orders, first = assign(affinities, target.component_class), affinities[0]
    pairs = _within_classes(target, combinations(range(len(first)), 2))
    alike = [(i, j) for i, j in pairs if np.allclose(first[i], first[j])]
    ordered = [start.select(order) for start, order in zip(starts, orders, strict=True)]
    return ordered, _kinds(len(first), alike)


def _by_trial(target: Target, start: Start) -> tuple[Start, list[tuple[int, int]]]:
    """Swap the pair of components that most raises the posterior's mode, until none does.

    Also return the pairs whose swap then changes nothing.
    """
    pairs = _within_classes(target, combinations(range(len(target.component_class)), 2))
    (least,) = _potentials(target, [start])
    while True:
        rivals = _swapped(start, pairs)
        changes = np.array(_potentials(target, rivals)) - least
        if changes.min() > -_SAME_DENSITY:
            return start, [pairs[i] for i in np.flatnonzero(changes < _SAME_DENSITY)]
        start, least = rivals[changes.argmin()], least + changes.min()


def _kinds(n_components: int, alike: list[tuple[int, int]]) -> Int[Array, " K"]:
    """Give one number to the components that a chain of pairs connects."""
    kinds = np.arange(n_components)
    for i, j in alike:
        kinds[kinds == kinds[j]] = kinds[i]
    return kinds


def _within_classes(target: Target, pairs: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    classes = target.component_class
    return [(i, j) for i, j in pairs if classes[i] == classes[j]]


def _swapped(start: Start, pairs: list[tuple[int, int]]) -> list[Start]:
    rivals = []
    for i, j in pairs:
        order = np.arange(start.mixture.n_components)
        order[[i, j]] = j, i
        rivals.append(start.select(order))
    return rivals


def _potentials(target: Target, starts: list[Start]) -> list[float]:
    with IMPORT_LOCK:
        from bayesgda.posterior.mode import find_mode

    return map_threads(lambda start: find_mode(target, start).potential, starts)
