"""A quick part of the calibration suite, and proof that it notices broken samplers."""

from dataclasses import replace

import jax
import pytest
from calibration import CONJUGATE, Case, Effort, all_cases, check, threshold

from bayesgda.core.structures import CODES
from bayesgda.priors import conjugate, orientations

QUICK = {
    "exact": Effort(200, 0, 30, 4000),
    "gibbs": Effort(100, 30, 45, 4000),
    "host": Effort(150, 15, 45, 4000),
    "nuts": Effort(20, 55, 45, 1200),
}
CASES = [
    *(Case(code, "exact") for code in CONJUGATE),
    Case("VVV", "host", prior="huang-wand"),
    Case("EEE", "host", prior="huang-wand"),
    Case("EVV", "gibbs"),
    Case("EVE", "gibbs", prior="oriented"),
    Case("VVV", "gibbs", "none", "hierarchical", unknown_size=True, d=2),
    Case("VII", "gibbs", "none", unknown_size=True, d=2),  # with splits and merges
    Case("VEI", "gibbs", "some", df="auto", missing=True, d=2),
    Case("VEV", "nuts", prior="oriented"),
]
LIMIT = threshold(len(CASES))


def p_value(case):
    return min(check(case, QUICK[case.sampler])).p_value


@pytest.fixture
def sabotage(monkeypatch):
    """Patch the package, so that neither the right nor the wrong code outlives it compiled."""
    jax.clear_caches()
    yield monkeypatch.setattr
    jax.clear_caches()


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.slow
def test_sampler_is_calibrated(case):
    assert p_value(case) > LIMIT


def test_long_run_covers_every_structure_with_every_sampler():
    cases = all_cases()
    assert len(set(map(str, cases))) == len(cases)
    plain = {(case.code, case.sampler, case.labels) for case in cases if case.prior == "plain"}
    assert plain >= {(c, s, y) for c in CODES for s in ("gibbs", "nuts") for y in ("all", "none")}


def test_a_miscounted_degree_of_freedom_is_noticed(monkeypatch):
    condition = conjugate.Conjugate.condition

    def miscount(self, moments):
        posterior = condition(self, moments)
        return replace(posterior, df=posterior.df - (moments.counts > 0))

    monkeypatch.setattr(conjugate.Conjugate, "condition", miscount)
    assert p_value(Case("VVV", "exact")) < LIMIT


@pytest.mark.slow
def test_an_orientation_step_that_half_ignores_the_rows_is_noticed(sabotage):
    terms = orientations.pair_terms
    sabotage(orientations, "pair_terms", lambda *args: (terms(*args)[0], 0 * terms(*args)[1]))
    assert p_value(Case("EEV", "gibbs")) < LIMIT
