"""The saved form of a stacked predictive. docs/saving.md lists the keys."""

from __future__ import annotations

from bayesgda.core.specification import Specification
from bayesgda.io.values import Fields
from bayesgda.predictive.candidates import Recipe
from bayesgda.predictive.scores import Scores
from bayesgda.predictive.stack import Candidate, Stack


def write_stack(stack: Stack) -> Fields:
    """Return its keys."""
    return {
        "candidates": [
            {
                "pooling": candidate.recipe.pooling,
                "pseudo_rows": candidate.recipe.pseudo_rows,
                "labelled_only": candidate.recipe.labelled_only,
                "distribution": candidate.conjugate,
                "weights": candidate.weights,
                "temperatures": candidate.temperatures,
                "spreads": candidate.spreads,
                "log_losses": candidate.log_losses,
                "density_weight": candidate.density_weight,
            }
            for candidate in stack.candidates
        ],
        "tails": stack.tails,
        "scores": {
            "log_proba": stack.scores.log_proba,
            "log_density": stack.scores.log_density,
            "n_rows": stack.scores.n_rows,
        },
    }


def read_stack(saved: Fields, spec: Specification) -> Stack:
    """Rebuild it."""
    candidates = [
        Candidate(
            Recipe(part["pooling"], part["pseudo_rows"], part["labelled_only"]),
            part["distribution"],
            weights=part["weights"],
            temperatures=part["temperatures"],
            spreads=part["spreads"],
            log_losses=part["log_losses"],
            density_weight=part["density_weight"],
        )
        for part in saved["candidates"]
    ]
    sums = saved["scores"]
    scores = Scores(sums["log_proba"], sums["log_density"], sums["n_rows"])
    return Stack(candidates, saved["tails"], scores, spec.component_class)
