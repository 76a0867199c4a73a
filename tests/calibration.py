"""Check that every sampler draws from the posterior it claims: ``python tests/calibration.py``.

Each case fixes a prior, which is simulated here from its documentation alone, and is tested twice.

- Simulation-based calibration. Draw parameters, then rows, then a chain. The true value of any
  quantity must rank like a posterior draw: on average in the middle, and as far from the centre.
- Given no rows, one long chain must reproduce the prior. This is far more sensitive to a wrong
  Jacobian or acceptance ratio than any affordable number of simulated data sets.

Both compare averages with what they must be, so autocorrelation costs power but raises no alarm.
Arguments select the cases whose names contain all of them, as in ``EEV nuts``.
"""

import sys
import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from scipy import special, stats
from support import build_prior

import bayesgda as bg
from bayesgda.backend.trees import stack, take
from bayesgda.core.moments import Moments
from bayesgda.core.rows import pack
from bayesgda.core.structures import CODES
from bayesgda.posterior import gibbs, nuts
from bayesgda.posterior.target import Start, Target

CONJUGATE = ("EII", "VII", "EEI", "VVI", "EEE", "VVV")
FALSE_ALARM = 0.01  # the chance that a whole run of correct samplers fails
N_ROWS = 8  # so few that the prior, and an error of one degree of freedom, both show
SIZE_PRIOR = np.array([0.2, 0.3, 0.3, 0.2])
N_BATCHES = 40


class Effort(NamedTuple):
    """How much to simulate."""

    n_data_sets: int
    n_warmup: int
    n_draws: int
    n_prior_draws: int


EFFORT = {
    "exact": Effort(1000, 0, 30, 20_000),
    "gibbs": Effort(250, 45, 75, 8000),
    "host": Effort(600, 15, 45, 8000),
    "nuts": Effort(50, 55, 45, 2000),
}


class Parameters(NamedTuple):
    """Sets of parameters along a first axis."""

    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray
    df: np.ndarray | None = None

    def __call__(self, index):
        return Parameters(*(None if part is None else part[index] for part in self))


@dataclass(frozen=True)
class Case:
    """A model, a prior and a sampler."""

    code: str
    sampler: str
    labels: str = "all"  # or "some", "none"
    prior: str = "plain"  # or "structured", "oriented", "floored", "hierarchical", "huang-wand"
    df: float | str | None = None
    missing: bool = False
    unknown_size: bool = False
    d: int = 3

    def __str__(self):
        kind = {"all": "classifier", "some": "partial-labels", "none": "mixture"}[self.labels]
        extras = [
            self.prior != "plain" and self.prior,
            self.df and f"df={self.df}",
            self.missing and "missing",
            self.unknown_size and "unknown-K",
        ]
        return " ".join([self.code, self.sampler, kind, *filter(None, extras)])

    @property
    def n_components(self):
        return len(SIZE_PRIOR) if self.unknown_size else 2

    def public_prior(self):
        """Return the prior as a user would write it, with nothing left to depend on the data."""
        d, is_named = self.d, self.labels != "none"
        mean, scale = np.array([1.0, -2.0, 0.5])[:d], np.array([3.0, 0.7, 1.5])[:d]
        axes = np.linalg.qr(np.array([[2.0, 1, 0], [1, -1, 2], [1, 2, 1]])[:d, :d])[0]
        common = {"mean": mean, "concentration": np.array([2.0, 3.5]) if is_named else 1.5}
        if self.prior == "hierarchical":
            return bg.HierarchicalPrior(
                **common, mean_variance=scale / 2, df=d + 3.0, scale=4 * scale, scale_df=5.0,
                floor=3 * scale,
            )  # fmt: skip
        if self.prior == "huang-wand":
            is_own = is_named and "V" in self.code
            return bg.HuangWandPrior(
                **common, mean_variance=2 * scale, df=5.0, floor=scale / 2,
                scale=np.array([scale, scale[::-1]]) if is_own else scale,
            )  # fmt: skip
        if self.prior == "plain" and self.code in CONJUGATE:
            scale = 4 * (axes * scale) @ axes.T
            return bg.NormalInverseWishart(**common, mean_strength=0.7, df=d + 3.0, scale=scale)
        return bg.StructuredPrior(
            bg.VolumePrior(6.0, 1.3),
            bg.ShapePrior(5.0, scale),
            bg.OrientationPrior(axes, 2.0 * (self.prior == "oriented")),
            **common,
            mean_strength=0.7,
            floor=scale[::-1] / 4 * (self.prior == "floored"),
        )


def all_cases():
    """List every structure with every sampler that applies, and then each special feature."""
    cases = [Case(code, "exact") for code in CONJUGATE]
    for sampler, d in ("gibbs", 3), ("nuts", 2):
        mixture = {"sampler": sampler, "labels": "none", "d": d}
        cases += [Case(code, sampler) for code in CODES]
        cases += [Case(code, **mixture) for code in CODES]
        cases += [
            Case("VEV", sampler, prior="oriented"),
            Case("EVE", sampler, prior="oriented"),
            Case("VEV", sampler, prior="floored"),
            Case("VVV", sampler, prior="structured"),
            Case("VVV", prior="hierarchical", **mixture),
            Case("EII", sampler, prior="hierarchical"),
            Case("VVV", sampler, prior="huang-wand", d=d),
            Case("EEE", sampler, "some", "huang-wand", df=4.0, missing=True, d=d),
            Case("VVV", sampler, "some", missing=True, d=d),
            Case("VVI", df=4.0, **mixture),
            Case("EEE", sampler, df="auto", missing=True, d=d),
        ]
    cases += [Case(code, "gibbs", "none", "hierarchical") for code in ("VII", "EEI", "VVI", "EEE")]
    cases += [Case(code, "host", prior="huang-wand") for code in CONJUGATE]
    cases += [Case("VVV", "gibbs", "none", "huang-wand", d=2)]
    cases += [Case("VEE", "gibbs", "none", df="auto"), Case("EVI", "gibbs", "some", missing=True)]
    unknown = {"sampler": "gibbs", "labels": "none", "unknown_size": True, "d": 2}
    cases += [Case(code, **unknown) for code in ("VVV", "EEE", "VII", "VEV")]
    return [*cases, Case("VVV", prior="hierarchical", **unknown), Case("VVI", df=4.0, **unknown)]


# The priors, written from their docstrings with NumPy and SciPy only.


def draw_prior(case, n, rng):
    """Draw `n` sets of parameters."""
    prior, K, d = case.public_prior(), case.n_components, case.d
    noise = rng.standard_normal((n, K, d))
    if isinstance(prior, bg.StructuredPrior):
        covariances = _by_rejection(lambda: _structured(case, prior, n, rng), n, rng)
    elif isinstance(prior, bg.HierarchicalPrior):
        covariances = _by_rejection(lambda: _hierarchical(case, prior, n, rng), n, rng)
    elif isinstance(prior, bg.HuangWandPrior):
        covariances = _by_rejection(lambda: _huang_wand(case, prior, n, rng), n, rng)
    else:
        covariances = _inverse_wishart(case, prior.df, np.broadcast_to(prior.scale, (n, d, d)), rng)
    if isinstance(prior, bg.HierarchicalPrior | bg.HuangWandPrior):
        means = prior.mean + np.sqrt(prior.mean_variance) * noise
    else:
        roots = np.linalg.cholesky(covariances / prior.mean_strength)
        means = prior.mean + np.einsum("nkij,nkj->nki", roots, noise)
    weights = rng.gamma(prior.concentration, size=(n, K))
    if case.unknown_size:
        weights *= np.arange(K) <= rng.choice(K, (n, 1), p=SIZE_PRIOR)
    df = (
        None
        if case.df is None
        else rng.gamma(2, 10, n)
        if case.df == "auto"
        else np.full(n, case.df)
    )
    return Parameters(weights / weights.sum(1, keepdims=True), means, covariances, df)


def _by_rejection(propose, n, rng):
    kept = []
    while sum(map(len, kept)) < n:
        values, chance = propose()
        kept.append(values[rng.random(len(values)) < chance])
    return np.concatenate(kept)[:n]


def _standard_inverse_wishart(df, d, shape, rng):
    precisions = stats.wishart(df, np.eye(d)).rvs(np.prod(shape), rng)
    return np.linalg.inv(precisions).reshape(*shape, d, d)


def _inverse_wishart(case, df, scale, rng):
    (n, d, _), K = scale.shape, case.n_components
    shape = n, K if "V" in case.code else 1
    variances = np.einsum("nii->ni", scale)[:, None]
    if case.code[1] == "I":
        spread = variances.mean(-1, keepdims=True) / rng.chisquare(df - d + 1, (*shape, 1))
        covariances = spread[..., None] * np.eye(d)
    elif case.code[2] == "I":
        covariances = (variances / rng.chisquare(df - d + 1, (*shape, d)))[..., None] * np.eye(d)
    else:
        root = np.linalg.cholesky(scale)[:, None]
        covariances = root @ _standard_inverse_wishart(df, d, shape, rng) @ root.mT
    return np.broadcast_to(covariances, (n, K, d, d))


def _hierarchical(case, prior, n, rng):
    shape = n, 1 if case.code[1] == "I" else case.d
    psi = prior.scale * rng.chisquare(prior.scale_df, shape) / prior.scale_df
    covariances = _inverse_wishart(case, prior.df, psi[..., None] * np.eye(case.d), rng)
    return covariances, (psi > prior.floor).all(1)


def _huang_wand(case, prior, n, rng):
    K, d = case.n_components, case.d
    scales, floor, each = np.broadcast_to(prior.scale, (K, d)), prior.floor, []
    if case.code[1] == "I":
        scales, floor = scales.mean(1, keepdims=True), floor.mean()
    psi = prior.df * scales * rng.chisquare(1, (n, *scales.shape))
    for k in range(K if "V" in case.code else 1):
        matrices = _inverse_wishart(case, prior.df + d - 1, psi[:, k, :, None] * np.eye(d), rng)
        each.append(matrices[:, k])
    covariances = np.broadcast_to(np.stack(each, axis=1), (n, K, d, d))
    return covariances, (psi[:, : len(each)] > floor).all((1, 2))


def _structured(case, prior, n, rng):
    K, d, centre = case.n_components, case.d, prior.orientation.axes
    n_volumes, n_shapes, n_axes = (K if rule == "V" else 1 for rule in case.code)

    def orientations():
        axes = np.linalg.qr(rng.standard_normal((n * n_axes, d, d)))[0]  # uniform but for signs
        alignment = ((axes * centre).sum(1) ** 2).sum(1)
        return axes, np.exp(prior.orientation.concentration * (alignment - d))

    forms = (prior.shape.scale / rng.chisquare(prior.shape.df, (n, n_shapes, d)))[..., None]
    forms = forms * np.eye(d)
    if case.code[1] == "I":
        forms = np.eye(d)
    elif case.code[1] == case.code[2]:
        root = centre * np.sqrt(prior.shape.scale)
        standard = _standard_inverse_wishart(prior.shape.df + d - 1, d, (n, n_shapes), rng)
        forms = root @ standard @ root.T
    elif case.code[2] != "I":
        axes = _by_rejection(orientations, n * n_axes, rng).reshape(n, n_axes, d, d)
        forms = axes @ forms @ axes.mT
    volumes = prior.volume.df * prior.volume.scale / rng.chisquare(prior.volume.df, (n, n_volumes))
    sizes = volumes / np.linalg.det(forms) ** (1 / d)
    covariances = np.broadcast_to(sizes[..., None, None] * forms, (n, K, d, d))
    penalty = np.einsum("nkii,i->n", np.linalg.inv(covariances), prior.floor)
    return covariances, np.exp(-penalty / 2)


def draw_rows(case, truth, rng):
    """Draw rows and their labels, and hide what the case does not observe."""
    labels = rng.choice(case.n_components, N_ROWS, p=truth.weights)
    noise = rng.standard_normal((N_ROWS, case.d))
    if case.df is not None:
        noise /= np.sqrt(rng.chisquare(truth.df, (N_ROWS, 1)) / truth.df)
    roots = np.linalg.cholesky(truth.covariances)[labels]
    X = truth.means[labels] + np.einsum("nij,nj->ni", roots, noise)
    if case.missing:
        X[0, 0] = X[3, -1] = X[4, 1:] = X[7, 0] = np.nan
    labels[{"all": N_ROWS, "some": N_ROWS // 2, "none": 0}[case.labels] :] = -1
    return X, labels


def log_likelihood(parameters, X, labels):
    """Return the log-probability of what was observed, under each set of parameters."""
    weights, means, covariances, df = parameters
    seen = ~np.isnan(X)[:, None, None]
    p, residuals = seen.sum(-1), np.where(seen, X[:, None, None] - means, 0.0)
    blocks = covariances[None]
    if not seen.all():
        blocks = np.where(seen[..., None] & seen[..., None, :], blocks, np.eye(X.shape[1]))
    distances = np.einsum("...i,...ij,...j", residuals, np.linalg.inv(blocks), residuals)
    scores = -(distances + p * np.log(2 * np.pi)) / 2
    if df is not None:
        v = df[:, None]
        scores = special.gammaln((v + p) / 2) - special.gammaln(v / 2) - p / 2 * np.log(v * np.pi)
        scores = scores - (v + p) / 2 * np.log1p(distances / v)
    allowed = (labels[:, None] < 0) | (labels[:, None] == np.arange(weights.shape[1]))
    scores = np.where(allowed[:, None] & (weights > 0), scores, -np.inf)
    scores += np.log(np.maximum(weights, 1e-300)) - np.linalg.slogdet(blocks)[1] / 2
    return np.logaddexp.reduce(scores, axis=-1).sum(0)


def quantities(case, parameters, rows=None):
    """Name functions of the parameters; in a mixture, ones that ignore the components' order."""
    weights, means, covariances, df = parameters
    gaps, spectrum = means - case.public_prior().mean, np.linalg.eigvalsh(covariances)
    each = {
        "weight": weights,
        "volume": np.log(spectrum).sum(-1),
        "elongation": np.log(spectrum[..., -1] / spectrum[..., 0]),
        "pull": np.einsum("...i,...ij,...j", gaps, np.linalg.inv(covariances), gaps),
    }
    for i in range(case.d):
        each[f"mean{i}"], each[f"variance{i}"] = means[..., i], covariances[..., i, i]
        for j in range(i):
            spreads = np.sqrt(covariances[..., i, i] * covariances[..., j, j])
            each[f"correlation{j}{i}"] = covariances[..., i, j] / spreads
    named = {}
    for name, values in each.items():
        centre = (weights * values).sum(1)
        if case.labels == "none":
            named[f"average {name}"] = centre
        else:
            named |= {f"{name}[{k}]": column for k, column in enumerate(values.T)}
        named[f"contrast in {name}"] = (weights * np.abs(values - centre[:, None])).sum(1)
    named["K"] = (weights > 0).sum(1)
    if df is not None:
        named["df"] = df
    if rows is not None:
        named["log-likelihood"] = log_likelihood(parameters, *rows)
    # Rounding makes ties of whatever the structure holds constant.
    return list(named), np.stack(list(named.values()), axis=1).round(8)


# The samplers under test.


def prior_model(case):
    """Return the prior as the samplers take it."""
    return build_prior(case.public_prior(), case.code, case.n_components, case.d)


def draw_posterior(case, prior, rows, guess, n_warmup, n_draws, rng, row_weight=1.0):
    """Run one chain from `guess`, which knows nothing of the truth."""
    (X, labels), K, seed = rows, case.n_components, int(rng.integers(2**62))
    guessed = np.where(labels < 0, np.arange(N_ROWS) % K, labels)
    moments = Moments.of_rows(np.nan_to_num(X), guessed, None, K, prior.layout)
    evidence = moments = jax.tree.map(lambda part: row_weight * part, moments)
    if case.labels != "all" or case.missing or case.df:
        known = None if case.labels == "none" else labels
        groups = pack(X, known, np.full(N_ROWS, row_weight), np.full(case.d, 0.5))
        evidence = tuple(map(_without_padding, groups))
    target = Target(
        prior,
        evidence,
        np.arange(K) * (case.labels != "none"),
        guess.df,
        np.log(SIZE_PRIOR) if case.unknown_size else None,
        case.df == "auto",
    )
    mixture = bg.Mixture(*guess[:3])
    mixture = (
        mixture.replace(factor=mixture.variances**0.5) if prior.layout.is_diagonal else mixture
    )
    start = Start(mixture, moments)
    if case.sampler == "exact":
        draws = prior.closed_form().condition(moments).draw(rng, (1, n_draws))
    elif case.sampler == "host":  # the same Gibbs step, in NumPy, where it has a further move
        sites, kept = stack([prior.variables(mixture)]), []
        for _ in range(n_warmup + n_draws):
            sites = prior.gibbs_step(sites, moments, rng)[0]
            kept.append(take(sites, 0))
        sites = take(stack(kept[n_warmup:]), None)
        weights = rng.dirichlet(prior.concentration + moments.counts, (1, n_draws))
        draws = bg.Draws.of(weights, sites["means"], prior.covariance(sites))
    elif case.sampler == "gibbs":
        state = gibbs.GibbsState.begin(target, start, seed)
        draws = gibbs.sample(target, [state], n_warmup, n_draws)[1].draws
    else:
        draws = nuts.sample(target, [start], np.array([seed]), n_warmup, n_draws).draws
    df = None if case.df is None else draws.df[..., 0]
    return Parameters(draws.weights, draws.means, draws.covariances, df)(0)


def _without_padding(rows):
    """Shorten the block, whose padding would take most of the time. A little is left in."""

    def cut(blocks):
        return None if blocks is None else np.asarray(blocks)[:1, ..., : N_ROWS + 1]

    return replace(
        rows, **{key: cut(getattr(rows, key)) for key in ("values", "weights", "labels")}
    )


# The tests.


class Verdict(NamedTuple):
    """The worst of a test's comparisons, with its p-value multiplied by their number."""

    p_value: float
    quantity: str


def _verdict(names, departures):
    """Judge independent rows (n, 2, quantities) of departures, whose means should be zero."""
    if not np.isfinite(departures).all():
        return Verdict(0.0, "not finite")
    labels = [f"{aspect} of {name}" for aspect in ("location", "spread") for name in names]
    values = departures.reshape(len(departures), -1)
    t = np.abs(values.mean(0)) / (stats.sem(values) + 1e-9)
    p_value = 2 * stats.t.sf(t.max(), len(values) - 1) * np.count_nonzero(values.any(0))
    return Verdict(min(p_value, 1.0), labels[t.argmax()])


def _generator(case, test):
    return np.random.default_rng(zlib.crc32(f"{case} {test}".encode()))


def check_ranks(case, effort):
    """Run simulation-based calibration."""
    rng, prior, departures = _generator(case, "ranks"), prior_model(case), []
    pool = draw_prior(case, 2 * effort.n_data_sets, rng)
    for i in range(effort.n_data_sets):
        rows = draw_rows(case, pool(i), rng)
        draws = draw_posterior(case, prior, rows, pool(-1 - i), *effort[1:3], rng)
        together = jax.tree.map(lambda *parts: np.concatenate(parts), pool([i]), draws)
        names, values = quantities(case, together, rows)
        # The centre comes from early draws and is judged on late ones, nearly independent of them.
        third = effort.n_draws // 3
        distances = np.abs(values - np.median(values[1 : third + 1], axis=0))
        departures.append(
            [
                np.sign(values[0] - values[1:]).mean(0),
                np.sign(distances[0] - distances[-third:]).mean(0),
            ]
        )
    return _verdict(names, np.array(departures))


def check_prior(case, effort):
    """Compare a chain that is given no rows with the prior, by batch means of pooled ranks."""
    rng, n = _generator(case, "prior"), effort.n_prior_draws
    direct = draw_prior(case, n, rng)
    rows = draw_rows(case, direct(0), rng)
    draws = draw_posterior(case, prior_model(case), rows, direct(1), effort.n_warmup, n, rng, 0.0)
    names, expected = quantities(case, direct)
    ranks = stats.rankdata(np.vstack([quantities(case, draws)[1], expected]), axis=0) / (2 * n)
    both = np.stack([ranks, np.abs(ranks - 0.5)], axis=1)
    sampled, wanted = both.reshape(2, N_BATCHES, -1, *both.shape[1:]).mean(2)
    return _verdict(names, sampled - wanted)


def check(case, effort=None):
    """Return the verdicts of both tests."""
    effort = effort or EFFORT[case.sampler]
    return check_ranks(case, effort), check_prior(case, effort)


def threshold(n_cases):
    """Return the p-value below which one of the two tests of `n_cases` cases fails."""
    return FALSE_ALARM / (2 * n_cases)


def main(words):
    """Print a table of the chosen cases, and return whether any failed."""
    cases = [case for case in all_cases() if all(word in str(case) for word in words)]
    if not cases:
        sys.exit(f"No case's name contains all of {words}.")
    limit, n_failed = threshold(len(cases)), 0
    print(f"{'case':<46}{'p (ranks)':>10}{'p (prior)':>11}   failing below {limit:.1g}")
    for index, case in enumerate(cases, 1):
        ranks, prior = check(case)
        worst = min(ranks, prior)
        n_failed += worst.p_value < limit
        outcome = f"FAILED: {worst.quantity}" if worst.p_value < limit else "ok"
        print(f"{case!s:<46}{ranks.p_value:>10.2g}{prior.p_value:>11.2g}   {outcome}", flush=True)
        if index % 20 == 0:
            jax.clear_caches()  # the compiled programs would add up to gigabytes
    print(f"{len(cases) - n_failed} of {len(cases)} cases passed.")
    return n_failed > 0


if __name__ == "__main__":
    sys.exit(int(main(sys.argv[1:])))
