"""A prior that separates each class's correlations (LKJ) from its standard deviations."""

import numpyro
import numpyro.distributions as dist


def prior(K, d):
    """For standardised columns. A concentration above 1 favours weak correlations."""
    means = numpyro.sample("means", dist.Normal(0, 2).expand([K, d]))
    scales = numpyro.sample("scales", dist.LogNormal(-0.5, 1).expand([K, d]))
    root = numpyro.sample("correlation_root", dist.LKJCholesky(d, concentration=2.0).expand([K]))
    cholesky = scales[..., None] * root
    return {"means": means, "covariances": cholesky @ cholesky.mT}


if __name__ == "__main__":
    from sklearn.datasets import load_iris
    from sklearn.preprocessing import scale

    import bayesgda as bg

    X, y = load_iris(return_X_y=True)
    model = bg.BayesianQDA(prior=prior, random_state=0).fit(scale(X), y)
    print(model.summary().round(3).to_string())
    print(model.diagnostics_)
