"""A prior that pools the classes' covariances, and learns how much: between LDA and QDA."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


def prior(K, d):
    """For standardised columns. Each covariance has mean ``common``, worth ``pooling`` rows."""
    means = numpyro.sample("means", dist.Normal(0, 2).expand([K, d]))
    scales = numpyro.sample("scales", dist.LogNormal(-0.5, 1).expand([d]))
    root = scales[:, None] * numpyro.sample("correlation_root", dist.LKJCholesky(d))
    numpyro.deterministic("common", root @ root.T)
    pooling = numpyro.sample("pooling", dist.LogNormal(jnp.log(10), 1))
    wishart = dist.InverseWishartCholesky(pooling + d + 1, scale_tril=jnp.sqrt(pooling) * root)
    cholesky = numpyro.sample("cholesky", wishart.expand([K]))
    return {"means": means, "covariances": cholesky @ cholesky.mT}


if __name__ == "__main__":
    from sklearn.datasets import load_iris
    from sklearn.preprocessing import scale

    import bayesgda as bg

    X, y = load_iris(return_X_y=True)
    model = bg.BayesianQDA(prior=prior, random_state=0).fit(scale(X), y)
    low, high = model.to_arviz().posterior["pooling"].quantile([0.05, 0.95]).values
    print(f"The common covariance is worth {low:.0f} to {high:.0f} rows (90%); a class has 50.")
    print(model.diagnostics_)
