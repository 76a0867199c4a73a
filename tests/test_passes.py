"""Every kernel and blocking of the pass over rows gives the sums that SciPy's densities imply."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from support import load

import bayesgda as bg
from bayesgda.backend.devices import compiled
from bayesgda.core.bayes_rule import normalise
from bayesgda.core.e_step import e_step
from bayesgda.core.rows import Blocking, pack
from bayesgda.core.structures import CODES, Structure
from bayesgda.data.dataset import Dataset
from bayesgda.mle.plans import Effort, RunPlan
from bayesgda.mle.problem import SLOTS, Problem
from bayesgda.mle.runs import make_runs
from bayesgda.mle.starts import Partitioner

visit = compiled(e_step)


def random_mixture(d, apart, is_diagonal, df):
    rng = np.random.default_rng(d)
    roots = np.eye(d) + rng.normal(size=(3, d, d)) / (3 * d)
    means = 50 + apart * rng.normal(size=(3, d)) / np.sqrt(d)
    mixture = bg.Mixture([0.5, 0.3, 0.2], means, roots @ roots.mT, df)
    return mixture.replace(factor=np.sqrt(mixture.variances)) if is_diagonal else mixture


@pytest.mark.parametrize(
    ("d", "apart", "is_diagonal", "df", "is_marked"),
    [
        (1, 2, True, None, False),
        (5, 2, False, None, False),
        (5, 2, False, 4.0, True),
        (5, 1e6, False, None, True),
        (37, 2, True, None, True),
        (37, 2, False, None, False),
        (53, 2, False, 4.0, True),
        (37, 1e6, False, None, False),
    ],
)
@pytest.mark.parametrize("accelerated", [False, True])
def test_a_pass_matches_scipy(d, apart, is_diagonal, df, is_marked, accelerated):
    mixture, rng = random_mixture(d, apart, is_diagonal, df), np.random.default_rng(0)
    X, truth = mixture.sample(700, rng)
    weights = rng.gamma(1, size=700) if is_marked else None
    labels = np.where(rng.random(700) < 0.3, truth, -1) if is_marked else None
    blocking = Blocking(512, 1, jax.local_devices()[0]) if accelerated else Blocking()
    seen = visit(pack(X, labels, weights, X.mean(0), blocking), mixture, np.arange(3))

    parts = list(zip(mixture.means, mixture.covariances, strict=True))
    family = stats.multivariate_normal if df is None else lambda *a: stats.multivariate_t(*a, df)
    joint = np.log(mixture.weights)[:, None] + [family(*part).logpdf(X) for part in parts]
    if is_marked:
        joint[(labels >= 0) & (labels != np.arange(3)[:, None])] = -np.inf
    weights, shares = np.ones(700) if weights is None else weights, special.softmax(joint, axis=0)
    assert_allclose(seen.log_likelihood, weights @ special.logsumexp(joint, axis=0), rtol=1e-10)
    assert_allclose(seen.support, shares.sum(1), rtol=1e-9)
    assert_allclose(seen.moments.counts, shares @ weights, rtol=1e-9)
    for k, (mean, scale) in enumerate(parts):
        distances = ((X - mean) * np.linalg.solve(scale, (X - mean).T).T).sum(1)
        masses = weights * shares[k] * (1 if df is None else (df + d) / (df + distances))
        scatter = masses.sum() * np.cov(X.T, aweights=masses, ddof=0).reshape(d, d)
        assert_allclose(seen.moments.means[k], np.average(X, 0, masses), rtol=1e-11)
        assert_allclose(
            seen.moments.scatters.values[k],
            scatter.diagonal() if is_diagonal else scatter,
            atol=1e-6,
        )


def test_the_compiled_log_density_and_its_gradient_keep_every_digit():
    scores = np.random.default_rng(0).normal(size=(40, 3000)) * np.geomspace(1e-3, 50, 3000)
    with jax.enable_x64(True):
        values = jax.jit(lambda s: normalise(s)[1])(scores)
        slopes = jax.grad(lambda s: normalise(s)[1].sum())(scores)
    assert_allclose(values, special.logsumexp(scores, axis=0), rtol=1e-15, atol=2e-15)
    assert_allclose(slopes, special.softmax(scores, axis=0), atol=1e-14)


def test_a_run_ends_the_same_alone_and_in_a_batch():
    problem = Problem(Dataset(load("iris")[0]), slots=SLOTS)
    partition, rng = Partitioner(problem.sample).partition, np.random.default_rng(0)
    plans = [
        RunPlan(
            Structure(*code), problem.start(partition(K, 1, "auto", rng), K), Effort(3 * K + i, 0.0)
        )
        for K in (2, 3, 4)
        for i, code in enumerate(CODES[:8])
    ]
    for plan, fit in zip(plans, make_runs(problem, plans), strict=True):
        (alone,) = make_runs(problem, [plan])
        assert (fit.structure, fit.n_iter) == (plan.structure, plan.effort.max_iter)
        assert fit.log_likelihood == alone.log_likelihood
        assert_allclose(fit.mixture.factor, alone.mixture.factor, rtol=0)
