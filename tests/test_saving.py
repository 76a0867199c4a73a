"""Saved estimators come back as they were, and bad files are refused clearly."""

import datetime as dt
import enum
import json
import os
import sys
from decimal import Decimal
from zoneinfo import ZoneInfo

import h5netcdf
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fixtures import make
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import RepeatedStratifiedKFold
from support import ROOT, two

import bayesgda as bg
from bayesgda.io import files
from bayesgda.io.estimators import ESTIMATORS, records
from bayesgda.io.values import Encoder, decode

pytestmark = pytest.mark.filterwarnings("ignore::bayesgda.SamplingWarning")

FEW = {"n_chains": 2, "n_draws": 30, "n_warmup": 20, "random_state": 0}
MODELS = [
    bg.LDA(shrinkage="auto", class_prior=pd.Series({0: 0.2, 1: 0.8})),
    bg.QDA(),
    bg.GDA("VVI", n_subclasses={0: 2, 1: 1}, df="auto", unlabeled=np.nan, random_state=0),
    bg.GMM(2, init=bg.Mixture([0.5, 0.5], [[0, 0], [4, 0]], [np.eye(2)] * 2)),
    bg.BayesianQDA(**FEW),
    bg.BayesianLDA(prior=bg.NormalInverseWishart(0, 1, 5, np.eye(2)), **FEW),
    bg.BayesianGDA("VEI", **FEW),
    bg.BayesianGMM("auto", covariance_type="VVI", n_components_prior=[1, 1, 1], **FEW),
    bg.GMMSearch(range(1, 3), covariance_types="VVV", random_state=0),
    bg.GDASearch(["EEE", "VVV"], criterion="cv", cv=RepeatedStratifiedKFold(n_repeats=1)),
    bg.VariableSelector(),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"


def reloaded(model, path):
    bg.save(model, path)
    return bg.load(path)


def test_every_public_estimator_can_be_saved():
    public = [getattr(bg, name) for name in bg.__all__ if name[0].isupper()]
    assert {kind for kind in public if issubclass(kind, BaseEstimator)} == set(ESTIMATORS.values())
    assert set(map(type, MODELS)) == set(ESTIMATORS.values())


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_a_loaded_fit_is_identical(model, path):
    X, y = two()
    X = pd.DataFrame(X, columns=["a", "b"])
    model = clone(model).fit(X, y)
    loaded = reloaded(model, path)
    assert type(loaded) is type(model)
    assert vars(loaded).keys() == vars(model).keys()
    X.iloc[0, 0] = np.nan
    for name in "predict", "predict_proba", "score_samples", "transform", "impute":
        if hasattr(model, name):
            assert_array_equal(getattr(loaded, name)(X), getattr(model, name)(X), strict=True)
    if hasattr(model, "sample"):
        assert_array_equal(loaded.sample(9, 0)[0], model.sample(9, 0)[0])
    for name in "results_", "steps_":
        if hasattr(model, name):
            pd.testing.assert_frame_equal(getattr(loaded, name), getattr(model, name))
    if hasattr(model, "draws_"):
        assert_array_equal(loaded.draws_.covariances, model.draws_.covariances)
        pd.testing.assert_frame_equal(loaded.summary(), model.summary(), check_exact=True)
        assert loaded.predict_uncertainty(X[:3]).identical(model.predict_uncertainty(X[:3]))
        assert loaded.to_arviz()["posterior"].equals(model.to_arviz()["posterior"])


def test_unfitted_and_partly_fitted_estimators_carry_on(path):
    X, y = two()
    assert reloaded(bg.GMM(3, tol=0.5), path).get_params() == bg.GMM(3, tol=0.5).get_params()
    resumed = reloaded(bg.QDA().partial_fit(X[:30], y[:30]), path).partial_fit(X[30:], y[30:])
    assert_allclose(resumed.predict_proba(X), bg.QDA().fit(X, y).predict_proba(X), atol=1e-12)


NAMES = [
    ["naïve/é", ""],
    [3, -(2**40)],
    [False, True],
    [0.1, 1e300],
    [1, "1"],
    [("a", 1), ("a", 2)],
    [dt.date(2020, 1, 1), dt.date(2021, 1, 1)],
    list(pd.date_range("2020-01-01", periods=2)),
    list(pd.date_range("2020-01-01", periods=2, tz="Europe/Oslo")),
    list(pd.interval_range(0, 2)),
]


@pytest.mark.parametrize("names", NAMES, ids=str)
def test_labels_and_column_names_keep_their_types(names, path):
    X, y = two()
    X, y = pd.DataFrame(X, columns=names), pd.Series([names[k] for k in y])
    model = bg.QDA().fit(X, y)
    loaded = reloaded(model, path)
    assert repr(loaded.classes_) == repr(model.classes_)
    assert repr(loaded.fitted_model().schema.names) == repr(model.fitted_model().schema.names)
    assert_array_equal(loaded.predict(X.iloc[:, ::-1]), model.predict(X), strict=True)


@pytest.mark.parametrize(
    "value",
    [
        [np.nan, -np.inf, -0.0, 2**70, b"\0", 1j, Decimal("1.10"), pd.NA, pd.NaT, range(1, 9, 2)],
        [np.float32(0.1), np.str_("a"), np.True_, np.datetime64("NaT", "s"), {1: {2}}],
        [dt.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo")), dt.time(3)],
        [pd.Period("2020Q1"), pd.Timedelta(1), dt.timedelta(1), pd.Timestamp(1, tz="UTC")],
        [np.zeros((0, 2)), np.array([b"a", b"bc"]), np.arange(99, dtype="f2"), np.eye(9) > 0],
    ],
)
def test_values_survive_encoding(value):
    encoder = Encoder({})
    text = json.dumps(encoder.encode(value, "value"), allow_nan=False)
    assert repr(decode(json.loads(text), encoder.arrays.__getitem__, {})) == repr(value)


@pytest.mark.parametrize(
    "rng",
    [np.random.default_rng(1), np.random.Generator(np.random.Philox(1)), np.random.RandomState(1)],
)
def test_generators_resume_where_they_were(rng, path):
    rng.standard_normal(3)
    loaded = reloaded(bg.GMM(random_state=rng), path).random_state
    assert type(loaded) is type(rng)
    assert_array_equal(loaded.standard_normal(5), rng.standard_normal(5))


def test_a_prior_function_is_saved_by_name_only(path):
    def unit_prior(K, d):
        import numpyro
        import numpyro.distributions as dist

        means = numpyro.sample("centres", dist.Normal(0, 5).expand((K, d)))
        return {"means": means, "covariances": np.eye(d)}

    X, y = two()
    model = bg.BayesianLDA(prior=unit_prior, **FEW).fit(X, y)
    loaded = reloaded(reloaded(model, path), path)
    assert (loaded.prior_.function, loaded.prior_.name) == (None, "unit_prior")
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    assert "centres" in loaded.to_arviz(X, y)["posterior"]
    for action in loaded.sample_prior, lambda: clone(loaded).fit(X, y):
        with pytest.raises(ValueError, match=r"set_params\(prior=unit_prior\)"):
            action()
    assert model.prior is unit_prior


def test_scikit_learn_s_settings_and_a_user_s_attributes_are_kept(path):
    X, y = two()
    with config_context(enable_metadata_routing=True):
        model = bg.LDA().set_fit_request(sample_weight=True).set_score_request(sample_weight="w")
    model.set_output(transform="pandas").fit(X, y).note = {"site": 3}
    loaded = reloaded(model, path)
    routing = loaded.get_metadata_routing()
    assert routing.fit.requests == {"sample_weight": True}
    assert routing.score.requests == {"sample_weight": "w"}
    assert list(loaded.transform(X).columns) == ["lda0"]
    assert loaded.note == {"site": 3}


def test_every_key_of_the_format_is_public_and_documented():
    def names(node):
        if isinstance(node, dict):
            # These hold the user's own names, or public ones that other pages list.
            named = "options", "best_params", "sample_stats", "variables"
            yield from node
            node = [None, *(part for key, part in node.items() if key not in named)]
        if isinstance(node, list) and node and not str(node[0]).startswith("prior:"):
            for part in node[1:]:
                yield from names(part)

    found = set()
    for file in FIXTURES:
        encoder = Encoder(records())
        found |= set(names(encoder.encode(bg.load(file), "file")))
    manual = (ROOT / "docs" / "saving.md").read_text()
    assert {"kept_columns", "n_clusters", "factors"} < found
    assert not {name for name in found if f"`{name}`" not in manual}


def test_what_cannot_be_saved_is_named(path):
    with pytest.raises(TypeError, match=r"QDA\.options\.unlabeled.*Mark"):
        bg.save(bg.QDA(unlabeled=enum.Enum("Mark", "UNKNOWN").UNKNOWN), path)
    with pytest.raises(TypeError, match=r"save\(estimator, path\)"):
        bg.save(path, bg.QDA())
    with pytest.raises(FileNotFoundError, match=r"fit\.nc"):
        bg.save(bg.QDA(), path.parent / "absent" / "fit.nc")


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def disk_full(*_):
        raise OSError("No space left on device")

    bg.save(bg.GMM(7), path)
    monkeypatch.setattr(files, "_write", disk_full)
    with pytest.raises(OSError, match="No space"):
        bg.save(bg.GMM(2), path)
    assert os.listdir(path.parent) == [path.name]
    assert bg.load(path).n_components == 7


def test_truncated_and_damaged_files_are_refused(path):
    model = bg.QDA().fit(*two(d=40))
    bg.save(model, path)
    whole = path.read_bytes()
    mean = model.means_[0, 0].tobytes()
    altered = [whole.replace(b'"QDA"', b'"LDA"'), whole.replace(mean, bytes(8))]
    for content in b"", whole[:5], whole[: len(whole) // 2], whole[:-1], *altered:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated or damaged"):
            bg.load(path)


def test_foreign_and_newer_files_are_refused(path):
    with pytest.raises(FileNotFoundError):
        bg.load(path)
    for write in lambda p: p.write_text("a,b\n1,2\n"), xr.Dataset({"x": 1}).to_netcdf:
        write(path)
        with pytest.raises(ValueError, match=r"not written by bayesgda\.save"):
            bg.load(path)
    bg.save(bg.QDA().fit(*two()), path)
    assert xr.load_dataset(path, engine="h5netcdf").attrs["estimator"] == "QDA"
    with h5netcdf.File(path, "a") as file:
        file.attrs["format_version"] = files.FORMAT_VERSION + 1
    with pytest.raises(ValueError, match="newer format"):
        bg.load(path)


def test_a_name_outside_the_format_is_not_imported():
    with pytest.raises(ValueError, match="not part of the format"):
        decode(["tabnanny.NannyNag", {}], None, {})
    assert "tabnanny" not in sys.modules


FIXTURES = sorted((ROOT / "tests" / "fixtures").glob("format_*/*.nc"))


# A refit takes today's default prior and predictive, which these were saved without.
OLD_DEFAULTS = (
    *("learned", "learned_qda", "learned_one_feature"),
    *("conjugate_diagonal", "conjugate_spherical"),
)


@pytest.mark.parametrize("name", OLD_DEFAULTS)
def test_partial_fit_carries_an_old_default_fit_on_as_a_new_one(name):
    model = bg.load(ROOT / "tests" / "fixtures" / "format_1" / f"{name}.nc")
    X, y = (np.concatenate(parts) for parts in zip(make.table(), make.table(seed=1), strict=True))
    X = pd.DataFrame(X, columns=make.COLUMNS).assign(twice=lambda X: 2 * X["length"], site=1.0)
    X = X[model.feature_names_in_]
    whole = clone(model).fit(X, y)
    model.partial_fit(X[40:], y[40:])
    assert_allclose(model.covariances_, whole.covariances_, rtol=1e-7, atol=1e-12)
    assert_allclose(model.predict_proba(X), whole.predict_proba(X), atol=0.1)


def test_there_are_files_of_every_format():
    for version in range(1, files.FORMAT_VERSION + 1):
        saved = [file for file in FIXTURES if file.parent.name == f"format_{version}"]
        assert {type(bg.load(file)) for file in saved} == set(ESTIMATORS.values())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # ArviZ's, about chains of ten draws
@pytest.mark.parametrize("file", FIXTURES, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_an_old_file_gives_what_it_gave_also_once_saved_again(file, path):
    expected = json.loads((file.parent / "expected.json").read_text())["expected"][file.stem]
    for model in bg.load(file), reloaded(bg.load(file), path):
        seen = make.observe(model)
        if file.stem in OLD_DEFAULTS:
            expected.pop("after partial_fit", None)
        assert seen.keys() >= expected.keys()
        assert set(seen["options"]) >= set(expected["options"])
        for name in expected.keys() - {"options"}:
            if np.asarray(expected[name]).dtype.kind == "f":
                assert_allclose(seen[name], expected[name], rtol=1e-7, atol=1e-12, err_msg=name)
            else:
                assert seen[name] == expected[name], name


@pytest.mark.parametrize("version", range(1, files.FORMAT_VERSION + 1))
def test_every_kind_of_value_in_an_old_file_is_kept(version, path):
    model = bg.load(ROOT / "tests" / "fixtures" / f"format_{version}" / "values.nc")
    for values in model.unlabeled, reloaded(model, path).unlabeled:
        assert repr(values) == repr(make.unusual_values())
