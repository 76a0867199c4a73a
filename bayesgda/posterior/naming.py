"""Whether a prior names the components, and if so which cluster of a start each name is for.

Chains seldom swap whole clusters. So under such a prior, one that starts with the names mixed up
stays that way, and its posterior is wrong with no sign of it.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import combinations, pairwise

import numpy as np

from bayesgda.backend.threads import map_threads
from bayesgda.posterior.relabel import assign
from bayesgda.posterior.target import Start, Target

_SAME_DENSITY = 0.05  # in the log-density of two modes: more than the optimiser's error


def name_components(target: Target, starts: list[Start]) -> tuple[list[Start], bool]:
    """Return the starts in the order that the prior prefers, and whether it is indifferent."""
    classes = target.component_class
    neighbours = _within_classes(target, pairwise(range(len(classes))))
    if not neighbours:  # every component is named by its class
        return starts, False
    is_exchangeable = target.prior.is_exchangeable()
    if is_exchangeable is None:
        # Swaps of neighbours generate every order, so they show any preference.
        potentials = _potentials(target, [starts[0], *_swapped(starts[0], neighbours)])
        if np.ptp(potentials) < _SAME_DENSITY:
            return starts, True
        return [_by_trial(target, start) for start in starts], False
    if is_exchangeable:
        return starts, True
    affinities = np.stack([target.prior.affinity(start.mixture) for start in starts])
    orders = assign(affinities, classes)
    return [start.select(order) for start, order in zip(starts, orders, strict=True)], False


def _by_trial(target: Target, start: Start) -> Start:
    """Swap the pair of components that most raises the posterior's mode, until none does."""
    pairs = _within_classes(target, combinations(range(len(target.component_class)), 2))
    (least,) = _potentials(target, [start])
    while True:
        rivals = _swapped(start, pairs)
        potentials = _potentials(target, rivals)
        if min(potentials) > least - _SAME_DENSITY:
            return start
        start, least = rivals[np.argmin(potentials)], min(potentials)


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
    from bayesgda.posterior.mode import find_mode

    return map_threads(lambda start: find_mode(target, start).potential, starts)
