import pickle
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from dask.base import tokenize
from sklearn import datasets, decomposition, linear_model, preprocessing
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import mgdense as mg
from mgdense.estimators import (
    PCA,
    KMeans,
    LinearRegression,
    LogisticRegression,
    NearestNeighbors,
    Ridge,
    StandardScaler,
)
from tests.helpers import check, each_layout, sample

ESTIMATORS = [LogisticRegression, LinearRegression, Ridge, PCA, StandardScaler]
TIGHT = {"tol": 1e-10, "max_iter": 5000}
pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def standardized(name):
    a, b = getattr(datasets, f"load_{name}")(return_X_y=True)
    return preprocessing.scale(a), b


def close(found, expected, tolerance=1e-5):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(found), expected, atol=tolerance, rtol=0)


def same_attributes(ours, theirs, names, tolerance=1e-5):
    for name in names.split():
        close(getattr(ours, name), getattr(theirs, name), tolerance)


@pytest.mark.parametrize("kind", [*ESTIMATORS, KMeans, NearestNeighbors])
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_own_checks(kind):
    # As in scikit-learn's own run, comparing weights with repeated rows needs a tight fit.
    options = {"tol": 1e-12, "max_iter": 1000} if kind is LogisticRegression else {}
    warnings.filterwarnings("ignore", "Number of distinct clusters")  # as scikit-learn's warns
    results = check_estimator(kind(device="cpu", **options), on_fail=None)
    assert len(results) > 35
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


@pytest.mark.parametrize("name", ["breast_cancer", "digits", "wine"])
def test_logistic_agrees_with_newtons_method(ctx, name):
    a, b = standardized(name)
    x, y = ctx.asarray(a, parts=(100, 0, len(a) - 100)), ctx.asarray(b)
    ours = LogisticRegression(**TIGHT).fit(x, y)
    theirs = linear_model.LogisticRegression(solver="newton-cholesky", **TIGHT).fit(a, b)
    same_attributes(ours, theirs, "coef_ intercept_ classes_")
    for method in ("decision_function", "predict_proba", "predict_log_proba", "predict"):
        found = getattr(ours, method)(x)
        assert isinstance(found, mg.Array)
        close(found, getattr(theirs, method)(a), 1e-4)
    assert ours.score(x, y) == ours.score(x, b) == pytest.approx(theirs.score(a, b))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"l1_ratio": 1},
        {"l1_ratio": 0.5, "class_weight": "balanced"},
        {"l1_ratio": 0.2, "class_weight": {0: 3}, "fit_intercept": False},
    ],
)
def test_penalties_and_weights(embedded, classes, options):
    a, b = standardized("wine")
    a, b, weights = a[:, :6] + 0.5, b % classes, 0.5 + np.arange(len(a)) % 3 / 2
    ours = LogisticRegression("elasticnet", C=0.1, **options, **TIGHT)
    ours.fit(embedded.asarray(a, parts=3), b, embedded.asarray(weights))
    theirs = linear_model.LogisticRegression(C=0.1, solver="saga", tol=1e-12, max_iter=10**5)
    if options.get("class_weight") == "balanced":  # scikit-learn 1.6 leaves the weights out of it
        factors = weights.sum() / (classes * np.bincount(b, weights))
        options = {**options, "class_weight": dict(enumerate(factors))}
    with warnings.catch_warnings(action="ignore"):
        theirs.set_params(penalty="elasticnet", random_state=0, **options).fit(a, b, weights)
    same_attributes(ours, theirs, "coef_ intercept_")
    assert np.array_equal(ours.coef_ == 0, theirs.coef_ == 0)


@pytest.mark.parametrize("labels", [(0, 1), (-1, 1), (1.0, 2.0), (False, True), ("no", "yes")])
def test_any_labels_and_a_block_with_no_rows(ctx, labels):
    x, b = ctx.asarray([[-2], [-1], [1], [2]], parts=(2, 0, 2)), np.repeat(labels, 2)
    y = b if b.dtype.kind == "U" else ctx.asarray(b, parts=(2, 0, 2))
    model = LogisticRegression(tol=1e-8).fit(x, y)
    close(model.coef_, [[1.00659]])
    close(model.intercept_, [0])
    check(model.predict(x), b)


def test_raw_float32_columns_converge(embedded):
    a, b = datasets.load_breast_cancer(return_X_y=True)
    ours = LogisticRegression(max_iter=300).fit(embedded.asarray(a, dtype=np.float32), b)
    theirs = linear_model.LogisticRegression(solver="newton-cholesky", **TIGHT).fit(a, b)
    assert ours.coef_.dtype == np.float32
    close(ours.predict_proba(a), theirs.predict_proba(a), 0.05)


def test_it_warns_when_it_stops_early_and_can_go_on(cpu):
    a, b = standardized("breast_cancer")
    with pytest.warns(ConvergenceWarning, match="after 3 steps.*raise max_iter") as caught:
        model = LogisticRegression(max_iter=3, warm_start=True).fit(cpu.asarray(a), b)
    assert caught[0].filename == __file__
    reached = model.loss_curve_[-1]
    assert model.set_params(max_iter=100).fit(cpu.asarray(a), b).loss_curve_[0] < reached


@pytest.mark.parametrize("name", ["diabetes", "breast_cancer", "digits", "wine"])
def test_the_direct_fits_agree_with_scikit_learn(ctx, name):
    a, b = standardized(name)
    x, y, weights = ctx.asarray(a, parts=3), ctx.asarray(b), 1 + np.arange(len(a)) % 3
    for ours, theirs in [
        (LinearRegression(), linear_model.LinearRegression()),
        (Ridge(3.0), linear_model.Ridge(3.0)),
    ]:
        for sample_weight in (None, weights):
            ours.fit(x, y, sample_weight), theirs.fit(a, b, sample_weight)
            same_attributes(ours, theirs, "coef_ intercept_", 1e-8)
            assert ours.score(x, y, weights) == pytest.approx(theirs.score(a, b, weights))
        close(ours.predict(x), theirs.predict(a))
    ours, theirs = PCA(0.9, whiten=True).fit(x), decomposition.PCA(0.9, whiten=True).fit(a)
    same_attributes(ours, theirs, "components_ explained_variance_ explained_variance_ratio_")
    same_attributes(ours, theirs, "singular_values_ mean_ noise_variance_ n_components_")
    close(ours.transform(x), theirs.transform(a))
    close(ours.inverse_transform(ours.transform(x)), theirs.inverse_transform(theirs.transform(a)))


@each_layout
@pytest.mark.parametrize("wide", [False, True])
def test_every_layout_and_several_targets(embedded, layout, wide):
    a, x = sample() + 3, embedded.asarray(sample(), **layout) + 3
    a, x = (a.T, x.T) if wide else (a, x)
    b = sample((len(a), 2), seed=1)
    for name, options in [
        ("LinearRegression", {}),
        ("LinearRegression", {"fit_intercept": False}),
        ("Ridge", {"alpha": np.array([0.5, 2])}),
    ]:
        ours = getattr(mg.estimators, name)(**options).fit(x, b)
        same_attributes(ours, getattr(linear_model, name)(**options).fit(a, b), "coef_", 1e-9)
    theirs = linear_model.Ridge(positive=True, tol=1e-12).fit(a, b)
    same_attributes(Ridge(positive=True).fit(x, b), theirs, "coef_ intercept_", 1e-3)
    same_attributes(PCA(4).fit(x), decomposition.PCA(4).fit(a), "components_ noise_variance_")
    labels = np.arange(len(a)) % 3
    theirs = linear_model.LogisticRegression(solver="newton-cholesky", **TIGHT).fit(a, labels)
    same_attributes(LogisticRegression(**TIGHT).fit(x, labels), theirs, "coef_")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_constant_column(ctx, dtype):
    a = np.column_stack((np.full(1001, 0.1), sample(1001))).astype(dtype)
    x = ctx.asarray(a, parts=3)
    scaler = StandardScaler().fit(x)
    check(scaler.transform(x)[:, 0], np.zeros(1001, dtype), exact=True)
    check(scaler.inverse_transform(scaler.transform(x)), a)
    model = LinearRegression().fit(x, 2 * a[:, 1] + 5)
    close([*model.coef_, model.intercept_, model.rank_], [0, 2, 5, 1])


@pytest.mark.parametrize("smallest", [0.1, 1e-7])
def test_leading_components_of_float32_data(embedded, smallest):
    a = (sample((500, 6)) * np.geomspace(1, smallest, 6)).astype(np.float32)
    ours = PCA(5).fit(embedded.asarray(a, parts=2))
    theirs = decomposition.PCA(5, svd_solver="full").fit(a.astype(np.float64))
    same_attributes(ours, theirs, "components_ explained_variance_ratio_", 1e-6)
    for name in ("explained_variance_", "noise_variance_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-6)


def test_the_scaler_in_parts_and_with_weights(embedded):
    a, weights = sample() * 5 + 100, np.arange(23.0)
    ours = StandardScaler().fit(embedded.asarray(a[:9]), sample_weight=weights[:9])
    ours.partial_fit(embedded.asarray(a[9:]), sample_weight=weights[9:])
    theirs = preprocessing.StandardScaler().fit(a, sample_weight=weights)
    same_attributes(ours, theirs, "mean_ var_ scale_ n_samples_seen_", 1e-10)


@pytest.mark.parametrize("kind", [kind for kind in ESTIMATORS if kind is not StandardScaler])
def test_bad_values_are_located(embedded, kind):
    a, b = sample(), np.arange(23.0) % 2
    a[17, 4] = np.nan
    for x in (a, embedded.asarray(a, parts=3)):
        with pytest.raises(mg.InvalidDataError, match=r"X holds 1 NaN.*row 17, column 4"):
            kind(device=embedded.device).fit(x, b)
    b[5] = np.inf
    for y in (b, embedded.asarray(b)) if hasattr(kind, "predict") else ():
        with pytest.raises(mg.InvalidDataError, match=r"y holds.*row 5"):
            kind().fit(embedded.asarray(sample()), y)


def test_bad_labels_and_weights(cpu):
    x, b = cpu.asarray(sample()), np.arange(23) % 2
    for y, weights, message in [
        (cpu.asarray(b + 0.5), None, "continuous.*0.5 at row 0"),
        (cpu.ones(23), None, "only one class"),
        (np.array(["a", "b", None] + ["a"] * 20, object), None, "missing.*row 2"),
        (b, b - 0.5, "-0.5 at row 0"),
    ]:
        with pytest.raises(mg.InvalidDataError, match=message):
            LogisticRegression().fit(x, y, weights)


@pytest.mark.filterwarnings("error:.*feature names")
def test_a_pipeline_keeps_names_and_pickles_without_its_context(device):
    a, b = datasets.load_wine(return_X_y=True, as_frame=True)
    with mg.Context(device=device) as ctx:
        model = make_pipeline(StandardScaler(), PCA(5), LogisticRegression())
        expected = model.fit(ctx.asarray(a), ctx.asarray(b)).predict(ctx.asarray(a)).compute()
        with pytest.raises(mg.InvalidDataError, match="'proline' where the fit had 'alcohol'"):
            model.predict(ctx.asarray(a[a.columns[::-1]]))
    saved = pickle.dumps(model)
    assert b"runtime" not in saved
    check(pickle.loads(saved).predict(a), expected)
    unnamed = pd.DataFrame(a.to_numpy())
    with mg.Context(device=device) as ctx:
        assert Ridge().fit(unnamed, ctx.asarray(b)).predict(unnamed).shape == b.shape
    assert isinstance(
        StandardScaler().set_output(transform="pandas").fit_transform(a), pd.DataFrame
    )


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_no_fit_copies_the_matrix(cpu, kind):
    a = sample((200_000, 64))
    a[:, 1] += a[:, 0] * 30
    b = a[:, 2] + a[:, 3] > sample(len(a), seed=1)
    lazy = 2 * cpu.asarray(a)
    for x in (a, lazy):
        tracemalloc.start()
        kind(device="cpu").fit(x, b)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < a.nbytes / 3


def test_centring_a_wide_matrix_adds_no_rank(cpu):
    a, b = sample((10, 30)), sample(10, seed=1)
    ours = LinearRegression().fit(cpu.asarray(a + 1e4), b)
    assert ours.rank_ == 9
    same_attributes(ours, linear_model.LinearRegression().fit(a, b), "coef_")


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_scikit_learns_parameters_and_a_failed_fit(cpu, kind):
    (theirs,) = (
        getattr(m, kind.__name__)
        for m in (linear_model, decomposition, preprocessing)
        if hasattr(m, kind.__name__)
    )
    model, b = kind(**theirs().get_params()), cpu.asarray(np.arange(23) % 2)
    with pytest.raises(mg.InvalidDataError, match="'b'"):
        model.fit(pd.DataFrame({"a": np.ones(23), "b": np.inf}), b)
    assert not hasattr(model, "n_features_in_") and model.fit(sample(), b).n_features_in_ == 9


@pytest.mark.parametrize("spread", [0, 16])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_column_of_dates_does_not_spoil_a_logistic_fit(embedded, dtype, spread):
    a = np.column_stack((sample((2000, 4)), 2 * np.round(spread * sample(2000, seed=1))))
    b, offset = a[:, :4] @ [1, 2, 3, 4] > sample(2000, seed=2), np.array([0, 0, 0, 0, 20240100])
    ours = LogisticRegression(tol=1e-6).fit(embedded.asarray(a + offset, dtype=dtype), b)
    theirs = linear_model.LogisticRegression(solver="newton-cholesky", **TIGHT).fit(a, b)
    same_attributes(ours, theirs, "coef_", 1e-3)
    close(ours.intercept_ + ours.coef_ @ offset, theirs.intercept_, 1e-2)


def test_a_named_penalty_overrules_l1_ratio(cpu):
    x, b = cpu.asarray(sample()), np.arange(23) % 2
    with pytest.warns(UserWarning, match="no effect with penalty='l2'"):
        model = LogisticRegression("l2", l1_ratio=0.9).fit(x, b)
    same_attributes(model, LogisticRegression().fit(x, b), "coef_", 0)


def test_a_failed_fit_leaves_the_scaler_its_rows(cpu):
    scaler = StandardScaler(device="cpu").fit(a := sample())
    with pytest.raises(mg.InvalidDataError):
        scaler.fit(a * np.inf)
    close(scaler.partial_fit(a + 100, sample_weight=cpu.ones(23)).mean_, a.mean(axis=0) + 50)


def test_a_constant_column_gets_no_positive_coefficient(cpu):
    for seed in range(8):
        a = np.column_stack((sample(200), np.full(200, 0.1)))
        model = LinearRegression(positive=True).fit(
            cpu.asarray(a), a[:, 0] + sample(200, seed=seed)
        )
        assert (model.coef_[1], model.rank_) == (0, 1)


@pytest.mark.parametrize("whiten", [False, True])
def test_the_likelihood_of_principal_components(cpu, whiten):
    x, theirs = cpu.asarray(a := sample()), decomposition.PCA(3).fit(sample())
    ours = PCA(3, whiten=whiten, device="cpu").fit(x)
    close(ours.score_samples(x), theirs.score_samples(a), 1e-9)
    close([ours.score(x), ours.score(a)], [theirs.score(a)] * 2, 1e-9)
    close(ours.get_covariance(), theirs.get_covariance(), 1e-12)
    close(ours.get_precision(), theirs.get_precision(), 1e-12)
    close(PCA(whiten=whiten).fit(cpu.asarray([[-3], [0], [3]])).get_covariance(), [[9]], 1e-12)
    raw = datasets.load_breast_cancer().data
    for options in ({"n_components": 10}, {"n_components": 15}, {}):
        expected = decomposition.PCA(**options, svd_solver="full").fit(a := raw[:, :20]).score(a)
        close(PCA(**options).fit(x := cpu.asarray(a, dtype=np.float32)).score(x), expected, 0.01)


def test_scoring_no_rows_or_one(cpu):
    x, y = cpu.asarray(sample()), cpu.asarray(np.arange(23) % 2)
    for model in (Ridge().fit(x, y), LogisticRegression().fit(x, y), PCA(2).fit(x)):
        with pytest.raises(mg.ShapeError, match="at least one row"):
            model.score(x[:0], y[:0])
    with pytest.warns(UserWarning, match="one row"):
        assert np.isnan(Ridge().fit(x, y).score(x[:1], y[:1]))


@pytest.mark.parametrize("classes", [(0, 1), (3.0, 5.0, 8.0), ("no", "yes"), ("a", "b", "c")])
def test_a_bad_row_gets_no_label(ctx, classes):
    a, b = sample(), np.resize(classes, 23)
    model = LogisticRegression(device="cpu").fit(a, b)
    for bad in (np.nan, -np.inf):
        a[17, 4] = bad
        x = ctx.asarray(a, parts=3)
        calls = [lambda x: model.predict(x), lambda x: model.score(x, b)]
        calls += [lambda x: model.score(x, ctx.asarray(b))] * (b.dtype.kind != "U")
        for call, given in [*((call, x) for call in calls), (model.predict, a)]:
            with pytest.raises(mg.InvalidDataError, match="row 17, column 4"):
                call(given)
    x = ctx.asarray(np.where(np.isinf(a), np.nan, a))
    assert np.flatnonzero(np.isnan(model.predict_proba(x).compute()).any(axis=1)) == [17]


def test_a_bad_value_of_no_weight_and_a_score_that_overflows(embedded):
    a, b = sample(dtype=np.float32), np.arange(23) % 2
    model = LogisticRegression(device="cpu").fit(a, b)
    model.coef_[:] = [0, *[100] * 8]
    for place, value, message in [(0, np.inf, "row 5, column 0"), (1, 3e38, "row 5 overflows")]:
        changed = a.copy()
        changed[5, place] = value
        with pytest.raises(mg.InvalidDataError, match=message):
            model.predict(embedded.asarray(changed))
    check(model.predict(embedded.asarray(a)[:0]), b[:0])


def test_multi_class_is_taken_where_it_changes_nothing(cpu):
    x, b = cpu.asarray(sample()), np.arange(23) % 3
    ours = LogisticRegression(multi_class="multinomial").fit(x, b)
    same_attributes(ours, LogisticRegression().fit(x, b), "coef_", 0)
    with pytest.raises(ValueError, match="OneVsRestClassifier"):
        LogisticRegression(multi_class="ovr").fit(x, b)


def test_dask_tells_differently_fitted_models_apart(cpu):
    fits = [mg.estimators.StandardScaler().fit(cpu.full((2, 1), value)) for value in (1.0, 2.0)]
    assert tokenize(fits[0]) != tokenize(fits[1])
