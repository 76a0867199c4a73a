"""The estimators keep scikit-learn's contract."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks
from support import load, two

import bayesgda as bg

# The checks' tables are tiny and the chains short; sampling quality is tested elsewhere.
pytestmark = pytest.mark.filterwarnings("ignore::bayesgda.SamplingWarning")

ESTIMATORS = [
    bg.LDA(),
    bg.QDA(),
    bg.GDA("VVI"),
    bg.GMM(random_state=0),
    bg.GMMSearch([1, 2], covariance_types="VII", random_state=0),
    bg.BayesianLDA(),
    bg.BayesianQDA(),
    bg.BayesianGDA("VVI"),
    bg.BayesianGMM(covariance_type="VII", n_draws=20, n_warmup=5, n_chains=2, random_state=0),
]
each_estimator = pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda e: type(e).__name__)


# On these checks' data no maximum-likelihood estimate exists, and the only right answer is to say
# so. Estimators that do have a fit there (shrunk, spherical or Bayesian) must pass them.
WIDE = "check_sample_weight_equivalence_on_dense_data"  # 15 rows and 30 columns
FLAT = "check_sample_weights_shape", "check_sample_weights_not_overwritten"  # y is a column of X
NO_MAXIMUM = {"LDA": (WIDE, *FLAT), "QDA": (WIDE, *FLAT), "GDA": (WIDE, *FLAT), "GMM": (WIDE,)}


@estimator_checks.parametrize_with_checks(ESTIMATORS)
def test_estimator_checks(estimator, check):
    if check.func.__name__ in NO_MAXIMUM.get(type(estimator).__name__, ()):
        with pytest.raises(bg.DegenerateFitError):
            check(estimator)
        estimator = (
            bg.GDA("EII") if hasattr(estimator, "shrinkage") else bg.GMM(covariance_type="VII")
        )
    check(estimator)


@pytest.mark.parametrize(
    "estimator", [bg.LDA(shrinkage="auto"), bg.QDA(shrinkage="auto")], ids=repr
)
def test_shrinkage_fits_the_wide_table(estimator):
    getattr(estimator_checks, WIDE)(type(estimator).__name__, estimator)


# These checks mix arrays and frames between fit and transform on purpose.
@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_global_set_output_transform_polars",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_get_feature_names_out_error",
    ],
)
def test_lda_as_a_transformer(check):
    getattr(estimator_checks, check)("LDA", bg.LDA())


@each_estimator
def test_a_clone_is_unfitted_and_a_pickle_predicts_the_same(estimator):
    X, y = two()
    model = clone(estimator).fit(X, y)
    expected = model.predict_proba(X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(X), expected)
    assert clone(model).get_params() == estimator.get_params()
    with pytest.raises(NotFittedError):
        clone(model).predict(X)


@each_estimator
def test_cross_validation_of_a_pipeline(estimator):
    X, y = two()
    order = np.random.default_rng(0).permutation(len(X))
    pipeline = make_pipeline(StandardScaler(), estimator)
    scores = cross_val_score(pipeline, X[order], y[order], cv=3, error_score="raise")
    assert scores.mean() > (0.9 if hasattr(estimator, "class_prior") else -4)


def test_a_pipeline_passes_frames_from_the_projection_to_a_classifier():
    X, y = load("wine")
    pipeline = make_pipeline(bg.LDA(), bg.BayesianQDA()).set_output(transform="pandas").fit(X, y)
    assert list(pipeline[-1].feature_names_in_) == ["lda0", "lda1"]
    assert pipeline.score(X, y) > 0.99


def test_grid_search_over_structures():
    X, y = load("iris")
    grid = {"covariance_type": ["EII", "EEE"]}
    search = GridSearchCV(bg.GDA(), grid, scoring="neg_log_loss", error_score="raise").fit(X, y)
    assert search.best_params_ == {"covariance_type": "EEE"}
