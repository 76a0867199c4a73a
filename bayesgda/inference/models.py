"""Every prior as a NumPyro model, and the likelihood that completes it."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.util import compute_log_probs

from bayesgda.core.arrays import Array, diagonal
from bayesgda.core.devices import on_host
from bayesgda.core.linalg import cholesky, each_matrix
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.random import new_key
from bayesgda.core.tally import restrict
from bayesgda.inference.conjugate import Conjugate, Sites, relative_trace
from bayesgda.inference.hierarchical import Hierarchical
from bayesgda.inference.priors import UserPrior
from bayesgda.inference.structured import Structured
from bayesgda.inference.supervised import log_likelihood
from bayesgda.inference.target import DF_RATE, DF_SHAPE, Prior, Target

_SIGN_PULL = 3.0  # any value is exact; less lets chains stray, and more forces shorter steps


class _Normal(dist.MultivariateNormal):
    """NumPyro's, evaluated through `each_matrix`."""

    def log_prob(self, value: Array) -> Array:
        def piece(root: Array, mean: Array, value: Array) -> Array:
            return dist.MultivariateNormal(mean, scale_tril=root).log_prob(value)

        return each_matrix(piece, self.scale_tril, self.loc, value)


class _InverseWishart(dist.InverseWishartCholesky):
    """NumPyro's, evaluated through `each_matrix`."""

    def log_prob(self, value: Array) -> Array:
        def piece(value: Array, df: Array, root: Array) -> Array:
            return dist.InverseWishartCholesky(df, scale_tril=root).log_prob(value)

        root = jnp.broadcast_to(self.scale_tril, value.shape)
        return each_matrix(piece, value, self.concentration, root)


def model(target: Target, chart: Array = None) -> Mixture:
    """Sample the parameters and observe the evidence, with any unknown labels summed out."""
    mixture = parameters(target.prior, chart)
    if target.df is not None:
        df = (
            numpyro.sample("df", dist.Gamma(DF_SHAPE, DF_RATE)) if target.estimate_df else target.df
        )
        mixture = mixture.replace(df=df * jnp.ones_like(mixture.weights))
    if isinstance(target.evidence, Moments):
        value = log_likelihood(mixture, target.evidence)
    else:
        value = 0.0
        for rows in target.evidence:
            density = mixture.replace(means=mixture.means - rows.centre).density()
            scores = density.score(rows.values[0], rows.width).log_joint
            labels = None if rows.labels is None else rows.labels[0]
            value += rows.block_weights(0) @ jax.nn.logsumexp(
                restrict(scores, labels, target.owners), 0
            )
    numpyro.factor("log_likelihood", value)
    return mixture


def parameters(prior: Prior, chart: Array = None) -> Mixture:
    """Sample weights, means and covariances. Any orientations are measured from `chart`."""
    if isinstance(prior, UserPrior):
        return _user(prior)
    weights = _weights(prior.concentration)
    if isinstance(prior, Hierarchical):
        means, factor = _hierarchical(prior)
    else:
        factor = _structured(prior, chart) if isinstance(prior, Structured) else _conjugate(prior)
        if prior.is_diagonal:
            normal = dist.Normal(prior.mean, factor / jnp.sqrt(prior.strength)[:, None])
        else:
            tril = factor / jnp.sqrt(prior.strength)[:, None, None]
            normal = _Normal(prior.mean, scale_tril=tril)
        means = numpyro.sample("means", normal)
    return Mixture.from_factor(weights, means, factor)


def _weights(concentration: Array) -> Array:
    if len(concentration) == 1:
        return jnp.ones(1)
    return numpyro.sample("weights", dist.Dirichlet(concentration))


def _conjugate(prior: Conjugate) -> Array:
    groups = slice(1 if prior.shared else None)
    df, scale = prior.df[groups], prior.scale[groups]
    if prior.form == "full":
        wishart = _InverseWishart(df, scale_tril=prior.root()[groups])
        return prior.factor({"cholesky": numpyro.sample("cholesky", wishart)})
    gamma = dist.InverseGamma(
        df[:, None] / 2, scale[:, : 1 if prior.form == "scalar" else None] / 2
    )
    return prior.factor({"variances": numpyro.sample("variances", gamma)})


def _hierarchical(prior: Hierarchical) -> tuple[Array, Array]:
    above = dist.constraints.greater_than(prior.least_stretch)
    stretch = numpyro.sample("stretch", dist.ImproperUniform(above, prior.least_stretch.shape, ()))
    half = prior.scale_df / 2
    numpyro.factor("stretch_density", dist.Gamma(half, half).log_prob(stretch).sum())
    means = numpyro.sample("means", dist.Normal(prior.base.mean, jnp.sqrt(prior.mean_variance)))
    return means, _conjugate(prior.stretched(stretch))


def _structured(prior: Structured, chart: Array) -> Array:
    n_volumes, n_shapes, _ = map(prior.copies, prior.structure)
    volume = dist.InverseGamma(prior.volume_df / 2, prior.volume_df * prior.volume_scale / 2)
    sites = {"volumes": numpyro.sample("volumes", volume.expand([n_volumes]))}
    if prior.structure.axes == "implicit":
        root = cholesky(prior.shape_scale)
        shape = _InverseWishart(prior.wishart_df * jnp.ones(n_shapes), scale_tril=root)
        sites["shapes"] = numpyro.sample("shapes", shape)
    elif prior.structure.shape != "I":
        variances = dist.InverseGamma(
            prior.shape_df / 2, jnp.tile(prior.shape_scale / 2, (n_shapes, 1))
        )
        shape = dist.TransformedDistribution(variances, dist.transforms.PowerTransform(0.5))
        sites["shapes"] = numpyro.sample("shapes", shape)
    if prior.has_axes:
        sites["axes"] = numpyro.deterministic("axes", _orientations(prior, chart))
    factor = prior.factor(sites)
    floor = prior.floor if prior.is_diagonal else jnp.diag(prior.floor)
    numpyro.factor("floor", -relative_trace(factor, floor, prior.is_diagonal).sum() / 2)
    return factor


def _orientations(prior: Structured, chart: Array) -> Array:
    """Sample ``chart (I + S)^-1 (I - S)``, S skew; uniform axes have density ``|I + S|^(1-d)``."""
    n_sets, d, _ = chart.shape
    free = dist.ImproperUniform(dist.constraints.real, (n_sets, d * (d - 1) // 2), ())
    skew = jnp.zeros_like(chart).at[:, *np.triu_indices(d, 1)].set(numpyro.sample("tilt", free))
    forward = jnp.eye(d) + skew - skew.mT
    turn = each_matrix(jnp.linalg.solve, forward, forward.mT)
    numpyro.factor("signs", _log_sign_share(diagonal(turn)).sum())
    axes = chart @ turn
    alignment = prior.axes_concentration * (diagonal(prior.axes.T @ axes) ** 2).sum()
    log_det = each_matrix(lambda piece: jnp.linalg.slogdet(piece)[1], forward).sum()
    numpyro.factor("orientation", alignment + (1 - d) * log_det)
    return axes


def _log_sign_share(cosines: Array) -> Array:
    """Return a rotation's share among its copies with pairs of axes reversed.

    The copies give the same covariances, but lie at the chart's infinity, where chains get lost.
    Shares in proportion to ``exp(c trace)`` sum to 1 over the copies, so weighting by them keeps
    chains near the chart's centre and leaves the posterior of the covariances exactly as it was.
    """
    scores = 2 * _SIGN_PULL * cosines
    even = jnp.log((1 + jnp.tanh(scores / 2).prod(-1)) / 2)
    return jax.nn.log_sigmoid(scores).sum(-1) - even


def _user(prior: UserPrior) -> Mixture:
    K, d = prior.n_components, prior.n_features
    allowed: dict[str, list] = {
        "weights": [(K,)],
        "means": [(K, d)],
        "covariances": [(K, d, d), (d, d)],
    }
    if prior.function is None:
        raise ValueError(
            f"The prior was the function {prior.name!r}, and a saved file holds no code. Give it"
            f" again with set_params(prior={prior.name}), and fit."
        )
    drawn = prior.function(K, d)
    if not isinstance(drawn, Mapping) or not {"means", "covariances"} <= set(drawn) <= set(allowed):
        got = sorted(drawn) if isinstance(drawn, Mapping) else type(drawn).__name__
        raise ValueError(
            "A prior function must return a dict with 'means', 'covariances' and optionally"
            f" 'weights'; got {got}."
        )
    for name, value in drawn.items():
        if jnp.shape(value) not in allowed[name]:
            raise ValueError(
                f"The prior function returned {name} of shape {jnp.shape(value)}; with K = {K}"
                f" and d = {d} kept features it must be {' or '.join(map(str, allowed[name]))}."
            )
    weights = jnp.asarray(drawn["weights"]) if "weights" in drawn else _weights(jnp.ones(K))
    # Traced values cannot raise, so wrong weights void the density, which the sampler reports.
    weights = jnp.where(jnp.abs(weights.sum() - 1) < 1e-6, weights, jnp.nan)
    factor = jnp.broadcast_to(cholesky(jnp.asarray(drawn["covariances"])), (K, d, d))
    return Mixture.from_factor(weights, jnp.asarray(drawn["means"]), factor)


def with_chart(sites: Sites) -> tuple[Sites, Array]:
    """Express orientations as the model samples them: no tilt, from a chart at those axes."""
    if "axes" not in sites or "volumes" not in sites:
        return sites, None
    n_sets, d, _ = sites["axes"].shape
    return {**sites, "tilt": np.zeros((n_sets, d * (d - 1) // 2))}, sites["axes"]


@on_host
@jax.jit
def log_prior(prior: Prior, draws: Mixture, sites: Sites | None) -> Sites:
    """Return each variable's log-density, up to a constant, at a flat stack of draws."""

    def one(arguments: tuple[Mixture, Sites | None]) -> Sites:
        draw, sites = arguments
        values, chart = with_chart(sites or {**prior.sites(draw), "weights": draw.weights})
        return compute_log_probs(parameters, (prior, chart), {}, values)[0]

    return jax.lax.map(one, (draws, sites))


@on_host
def sample_user_prior(prior: UserPrior, n: int, seed: int) -> Mixture:
    """Run a user's prior forwards `n` times."""
    keys = jax.random.split(new_key(seed), n)
    return jax.jit(jax.vmap(lambda key: numpyro.handlers.seed(parameters, key)(prior)))(keys)
