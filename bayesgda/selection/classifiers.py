"""A search over a classifier's structures and its numbers of subclasses."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from bayesgda.backend.arrays import Array
from bayesgda.backend.errors import DegenerateFitError
from bayesgda.backend.progress import progress_bar
from bayesgda.core.specification import Specification
from bayesgda.core.structures import Structure
from bayesgda.data.training import TrainingData
from bayesgda.fitted.model import FittedModel
from bayesgda.mle.classifier import fit_classifier
from bayesgda.mle.enough_rows import RowsNeeded, falls_short
from bayesgda.mle.leaderboard import Leaderboard, penalised
from bayesgda.selection.folds import Fold
from bayesgda.selection.guard import Guard, Split, Verdict
from bayesgda.selection.mixtures import SearchResult

_N_LEADERS = 4  # structures for which the classes' counts are varied one by one
_DECIMALS = 9  # a cross-validated loss is for each row, so it ties only much further out than a BIC


class Candidate(NamedTuple):
    """A structure, and the subclasses of each class."""

    structure: Structure
    n_subclasses: tuple[int, ...]


class SharedOptions(NamedTuple):
    """What all the candidates have in common, as in `GDA`."""

    df: float | str | None
    shrinkage: float | str | None
    class_prior: Float[Array, " classes"] | None
    seed: int


class ClassifierSearch:
    """Candidates, each fitted once and scored by BIC or, given `folds`, by cross-validation.

    Given `guard_splits`, the winner is the first by BIC that the `Guard` does not pass over.
    """

    def __init__(
        self,
        training: TrainingData,
        names: dict[Structure, str],
        options: SharedOptions,
        folds: list[Fold],
        guard_splits: list[Split] | None = None,
    ) -> None:
        self.training, self.names, self.options, self.folds = training, names, options, folds
        self.guard_splits = guard_splits
        self._board: Leaderboard[Candidate, FittedModel] = Leaderboard(_DECIMALS)
        self._records: dict[Candidate, dict[str, Any]] = {}

    def run(self, choices: list[list[int]]) -> SearchResult:
        """Try level counts of subclasses under every structure, then uneven ones under the best.

        `choices` lists the counts that each class may have, in rising order.
        """
        levels = [
            tuple(own[min(level, len(own) - 1)] for own in choices)
            for level in range(max(map(len, choices)))
        ]
        n_leaders = min(_N_LEADERS, len(self.names)) if len(levels) > 1 else 0
        with progress_bar(len(self.names) + n_leaders, "Searching", "structure") as bar:
            bests = []
            for structure in self.names:
                bests.append(min((Candidate(structure, n) for n in levels), key=self._cost))
                bar.update()
            for leader in sorted(bests, key=self._cost)[:n_leaders]:
                self._descend(leader, choices)
                bar.update()
        return self._result()

    def _descend(self, best: Candidate, choices: list[list[int]]) -> None:
        """Change one class's count at a time, until no change helps."""
        before = None
        while best != before:
            before = best
            for c, own in enumerate(choices):
                counts = best.n_subclasses
                rivals = [
                    Candidate(best.structure, (*counts[:c], n, *counts[c + 1 :])) for n in own
                ]
                best = min(best, *rivals, key=self._cost)

    def _result(self) -> SearchResult:
        if not self._board.scores:
            candidate, reason = next(iter(self._board.excluded.items()))
            name = self.names[candidate.structure]
            raise DegenerateFitError(f"Every candidate was excluded, {name} as follows. {reason}")
        order = sorted(self._records, key=self._board.cost)
        records = {c: self._records[c] | {"excluded": self._board.excluded.get(c)} for c in order}
        best = order[0]
        if self.guard_splits is not None:
            verdicts = self._review(
                [c for c in order if c in self._board.scores], self.guard_splits
            )
            best = next(reversed(verdicts), best)
            for candidate, record in records.items():
                loss, error_rate, objection = verdicts.get(candidate, Verdict())
                record |= {"cv": loss, "error_rate": error_rate, "passed_over": objection}
        return SearchResult([records.pop(best), *records.values()], self._board.fits[best])

    def _review(self, ranking: list[Candidate], splits: list[Split]) -> dict[Candidate, Verdict]:
        """Return the guard's verdicts on the candidates down to the winner."""
        n_classes, d = len(self.training.schema.class_names), self.training.rows.n_features
        lda = self._specification(Candidate(Structure.parse("EEE", d), (1,) * n_classes))
        verdicts = Guard(splits, self._fit, lda).review(list(map(self._specification, ranking)))
        return dict(zip(ranking, verdicts, strict=False))

    def _specification(self, candidate: Candidate) -> Specification:
        structure, counts = candidate
        return Specification(structure, counts, self.options.df, self.options.shrinkage)

    def _cost(self, candidate: Candidate) -> float:
        if candidate not in self._board:
            self._evaluate(candidate)
        return self._board.cost(candidate)

    def _evaluate(self, candidate: Candidate) -> None:
        """Enter a candidate on the board, and write its row of the table."""
        structure, counts = candidate
        spec = self._specification(candidate)
        n_parameters = spec.n_parameters(self.training.rows.n_features)
        record: dict[str, Any] = {
            "covariance_type": self.names[structure],
            "n_subclasses": counts if len(set(counts)) > 1 else counts[0],
            **({"cv": np.nan, "error_rate": np.nan} if self.folds else {}),
            "bic": np.nan,
            "log_likelihood": np.nan,
            "n_parameters": n_parameters,
            "converged": False,
        }
        self._records[candidate] = record
        try:
            model = self._fit(self.training, spec)
        except DegenerateFitError as error:
            return self._board.exclude(candidate, str(error))
        assert model.estimate is not None
        value = model.estimate.log_likelihood
        record["bic"] = penalised("bic", value, n_parameters, self.training.rows.total_weight)
        record["log_likelihood"], record["converged"] = value, model.estimate.converged
        if not self.folds:
            return self._board.enter(candidate, model, record["bic"])
        try:
            record["cv"], record["error_rate"] = self._cross_validate(spec)
        except DegenerateFitError as error:
            return self._board.exclude(candidate, f"In a fold: {error}")
        return self._board.enter(candidate, model, record["cv"])

    def _fit(self, training: TrainingData, spec: Specification) -> FittedModel:
        """Fit a model, refusing the doubtful fits that `GDA` would only warn about."""
        d = training.rows.n_features
        spec = replace(spec, structure=Structure.parse(spec.structure.code, d))
        estimate, statistics = fit_classifier(training, spec, self.options.seed)
        if estimate.doubt is not None:
            raise DegenerateFitError(f"In the only fit found, {estimate.doubt}.")
        if estimate.support is not None:
            # Shrinkage supplies the correlations, so then the features count as one.
            needed = RowsNeeded.of(spec.structure, 1 if spec.shrinkage else d).to_win
            if (falls_short(estimate.support, needed) & spec.is_latent).any():
                raise DegenerateFitError(f"A subclass has fewer than {needed} distinct rows.")
        return FittedModel.of_estimate(training.schema, spec, estimate, statistics)

    @cached_property
    def _training_sets(self) -> list[TrainingData]:
        return [self.training.reweighted(fold.training_weights) for fold in self.folds]

    def _cross_validate(self, spec: Specification) -> tuple[float, float]:
        """Return the mean log-loss and the error rate of the rows held out."""
        rows, loss, errors, total = self.training.rows, 0.0, 0.0, 0.0
        for training, fold in zip(self._training_sets, self.folds, strict=True):
            rule = self._fit(training, spec).predictor.with_class_prior(self.options.class_prior)
            log_proba = np.asarray(training.schema.apply(rule.log_proba, rows.X[fold.test]))
            labels, weights = rows.classes[fold.test], rows.counts[fold.test]
            loss -= float(weights @ log_proba[np.arange(len(labels)), labels])
            errors += float(weights @ (log_proba.argmax(1) != labels))
            total += float(weights.sum())
        return loss / total, errors / total
