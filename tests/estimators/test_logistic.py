"""The default logistic fit reaches the optimum, on data that is made to mislead it."""

import warnings

import numpy as np
import pytest
from scipy.spatial.distance import pdist
from scipy.special import softmax
from sklearn import linear_model

import mgdense as mg
from mgdense.estimators import LogisticRegression
from mgdense.estimators.fitting.sample import has_twins
from tests.estimators.logistic import FLAWS, full, objective, problem, reference
from tests.estimators.test_estimators import TIGHT, close, same_attributes

pytestmark = pytest.mark.filterwarnings("error")
each_flaw = pytest.mark.parametrize("flaw", FLAWS)
each_count = pytest.mark.parametrize("classes", [2, 4])


def flawed(flaws, seed, dtype=np.float64, **sizes):
    rng, a, scores = problem(seed, **sizes)
    for flaw in flaws:
        flaw(rng, a, scores)
    return a.astype(dtype), scores.argmax(axis=1)


def model_of(fit):
    return np.vstack((fit.coef_.T, fit.intercept_)).astype(np.float64)


def check_optimum(ctx, a, y, **options):
    fit = LogisticRegression(**options).fit(x := ctx.asarray(a, parts=2), y)
    a = a.astype(np.float64)
    best = reference(a, y)
    assert objective(a, y, model_of(fit), 1) <= objective(a, y, best, 1) * (1 + 2e-6)
    expected = softmax(a @ full(best)[:-1] + full(best)[-1], axis=1)
    close(fit.predict_proba(x), expected, 0.02 if x.dtype == np.float32 else 0.005)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("outlier", [999_999, 1e12, 1e30])
def test_one_outlier_on_the_right_side_changes_next_to_nothing(embedded, outlier, dtype):
    rng = np.random.default_rng(0)
    a = rng.standard_normal((5000, 2)).astype(dtype)
    y = 2 * a[:, 0] + rng.logistic(size=5000) > 0
    expected = linear_model.LogisticRegression(solver="newton-cholesky", **TIGHT)
    expected.fit(a[1:].astype(np.float64), y[1:])
    a[0, 0], y[0] = outlier, True
    same_attributes(LogisticRegression().fit(embedded.asarray(a), y), expected, "coef_ intercept_")


@each_flaw
@each_count
def test_each_flaw(embedded, flaw, classes):
    for seed, dtype in enumerate((np.float64, np.float32)):
        check_optimum(embedded, *flawed([flaw], seed, dtype, classes=classes))


@pytest.mark.parametrize("seed", range(12))
def test_several_flaws_at_once(cpu, seed):
    flaws = np.random.default_rng(seed).choice(FLAWS, 3, replace=False)
    check_optimum(cpu, *flawed(flaws, seed, rows=2000, columns=5, classes=2 + seed % 2))


@each_count
def test_newtons_method_on_workers(cluster, classes):
    check_optimum(cluster, *flawed(FLAWS[:1], 0, classes=classes))


@each_flaw
def test_a_flaw_that_a_sample_of_rows_may_miss(embedded, flaw, tune):
    tune(embedded, client_sample_bytes=0)
    check_optimum(embedded, *flawed([flaw], 2, rows=40_000, columns=3))


@each_flaw
def test_a_model_too_large_for_a_dense_hessian(embedded, flaw, tune):
    tune(embedded, factored_columns=6, whitened_columns=4)
    check_optimum(embedded, *flawed([flaw], 4, rows=1000, classes=3))
    check_optimum(embedded, *flawed([flaw], 6, rows=1000, columns=8))


@each_flaw
@each_count
@pytest.mark.parametrize("ratio", [0.5, 1])
def test_an_l1_penalty(cpu, flaw, classes, ratio):
    """At the optimum, each coefficient's slope is what the penalties allow."""
    a, y = flawed([flaw], 3, rows=1000, classes=classes)
    x, l1, l2 = cpu.asarray(a), 5 * ratio, 5 * (1 - ratio)
    found, best = (
        model_of(LogisticRegression(alpha=5, l1_ratio=ratio, **options).fit(x, y))
        for options in ({}, {"tol": 1e-7})
    )
    assert objective(a, y, found, l2, l1) <= objective(a, y, best, l2, l1) * (1 + 1e-5)
    errors = softmax(a @ full(best)[:-1] + full(best)[-1], axis=1) - np.eye(classes)[y]
    errors, w = errors[:, -best.shape[1] :], best[:-1]
    slopes = a.T @ errors + l2 * w
    missed = np.where(w == 0, abs(slopes) - l1, abs(slopes + l1 * np.sign(w)))
    assert (missed <= 1e-4 * (abs(a).T @ abs(errors) + l1)).all()


@each_count
@pytest.mark.parametrize(("rows", "wrong"), [(2000, 1), (2000, 200), (40_000, 5)])
def test_wrong_end_times_do_not_hide_the_duration(embedded, rows, wrong, classes):
    """Neither column has an outlier, but their difference does."""
    a, y = flawed([], 0, rows=rows, columns=2, classes=classes)
    a[:, 1] = np.random.default_rng(1).random(rows) * 1e7
    y[: wrong * 8 : 8] = y[a[:, 0].argmax()]
    a[: wrong * 8 : 8, 0] = 2e7
    a[:, 0] += a[:, 1]
    check_optimum(embedded, a, y)


@each_count
@pytest.mark.parametrize("partition", ["rows", "cols"])
def test_columns_that_agree_to_ten_digits(embedded, classes, partition):
    a, y = flawed([], 0, rows=500, classes=classes)
    a[:, 1] *= 1e10
    best = full(reference(a, y))
    expected = softmax(a @ best[:-1] + best[-1], axis=1)
    a[:, 1:3] = a[:, 1:3] @ [[1, 1], [-1, 1]] / np.sqrt(2)  # a rotation keeps the penalty
    x = embedded.asarray(a, partition=partition, parts=2)
    close(LogisticRegression().fit(x, y).predict_proba(x), expected, 0.005)


def test_a_rounded_total_needs_no_penalty(cpu):
    a, y = flawed([], 0, np.float32)
    a[:, 3] = a[:, 0] + a[:, 1]
    assert LogisticRegression(alpha=0).fit(cpu.asarray(a), y).n_iter_[0] < 15


def test_an_outlier_that_float64_cannot_fit_is_refused(cpu):
    """Between two classes that it should leave equally likely, 30 digits would decide."""
    a, y = flawed([], 0, rows=200, classes=3)
    a[7, 0], y[7] = 1e30, np.argsort([a[y == k, 0].mean() for k in range(3)])[1]
    with pytest.raises(mg.InvalidDataError, match=r"row 7 holds 1e\+30"):
        LogisticRegression().fit(cpu.asarray(a), y)


def test_weights_count_as_repeated_rows(embedded):
    a, y = flawed(FLAWS[:2], 5, rows=500)
    counts = np.arange(500) % 3
    counts[7], a[9] = 2000, 1e20  # the second has no weight
    fit = LogisticRegression().fit(embedded.asarray(a), y, counts)
    a, y = a.repeat(counts, axis=0), y.repeat(counts)
    assert objective(a, y, model_of(fit), 1) <= objective(a, y, reference(a, y), 1) * (1 + 1e-6)


def test_classes_that_no_penalty_keeps_together(cpu):
    _, a, scores = problem(0, rows=500)
    assert (
        LogisticRegression(alpha=0).fit(x := cpu.asarray(a), a[:, 0] > 0).score(x, a[:, 0] > 0) == 1
    )
    y = scores.argmax(axis=1)
    a[:, 3], y[:3] = np.arange(500) < 3, 1
    fit = LogisticRegression(alpha=0).fit(cpu.asarray(a), y)
    close(fit.coef_[0, :3], reference(a[3:, :3], y[3:], 0)[:3, 0])
    assert fit.coef_[0, 3] > 10


def test_ordinary_data_needs_no_hessian(embedded, monkeypatch):
    monkeypatch.delattr("mgdense.estimators.fitting.rotation.newton")
    for sizes in ({"columns": 40}, {"classes": 10}, {"columns": 1100}):
        a, y = flawed([], 0, np.float32, rows=10_000, **sizes)
        for unit in (1, 100):
            assert LogisticRegression().fit(embedded.asarray(a * unit), y).n_iter_[0] < 25


@pytest.mark.parametrize("class_weight", [None, {0: 0.3}])
def test_the_first_gradient_shares_the_pass_of_the_moments(embedded, class_weight):
    a, y = flawed([], 0, rows=1000)
    x, options = embedded.asarray(a + 3, parts=2), {"class_weight": class_weight, "tol": 1e-3}
    cold = LogisticRegression(**options).fit(x, y)
    # A warm start from the same constant model evaluates its first gradient as any other.
    warm, totals = LogisticRegression(**options, warm_start=True), np.bincount(y) * 1.0
    totals[0] *= class_weight[0] if class_weight else 1
    warm.coef_, warm.intercept_ = np.zeros((1, a.shape[1])), np.diff(np.log(totals))
    close(cold.loss_curve_, warm.fit(x, y).loss_curve_, 1e-10)


def test_alpha_is_the_inverse_of_c(cpu):
    a, y = flawed([], 0, rows=100)
    expected = LogisticRegression(C=0.125).fit(x := cpu.asarray(a), y)
    unused = dict.fromkeys(("C", "dual", "intercept_scaling"), "deprecated") | {"solver": "auto"}
    for options in ({}, unused):
        same_attributes(LogisticRegression(alpha=8, **options).fit(x, y), expected, "coef_", 0)
    with pytest.raises(ValueError, match="not alpha=8 and C=2"):
        LogisticRegression(alpha=8, C=2).fit(x, y)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
@pytest.mark.parametrize("scaling", [0.2, 1, 10])
def test_liblinear_penalizes_the_intercept(cpu, penalty, scaling):
    a, y = flawed([], 0, rows=200)
    options = {"solver": "liblinear", "C": 0.3, "intercept_scaling": scaling}
    theirs = linear_model.LogisticRegression(penalty, **options, random_state=0, tol=1e-10)
    ours = LogisticRegression(penalty, **options).fit(x := cpu.asarray(a + 2), y)
    with warnings.catch_warnings(action="ignore"):
        theirs.set_params(max_iter=10**5).fit(a + 2, y)
    same_attributes(ours, theirs, "coef_ intercept_")
    with pytest.raises(ValueError, match="fits two classes, and y has 3"):
        ours.fit(x, np.arange(200) % 3)


@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_too_many_classes_are_refused(cpu):
    x, y = cpu.zeros((100_000, 2)), np.arange(100_000) // 2
    for labels in (y, cpu.asarray(y), y.astype(str)):
        with pytest.raises(mg.InvalidDataError, match=r"50,000 classes.*at most 10,000"):
            LogisticRegression().fit(x, labels)


def test_an_l1_fit_of_nearly_equal_columns_is_right_or_refused(cpu):
    a, y = flawed([], 0)
    expected = LogisticRegression(l1_ratio=1).fit(cpu.asarray(a[:, 1:]), y).coef_[0]
    start = np.random.default_rng(1).standard_normal(len(a))
    a[:, 0], a[:, 1] = 1e6 * start, 1e6 * start + a[:, 1]
    close(LogisticRegression(l1_ratio=1).fit(cpu.asarray(a), y).coef_[0, 1:], expected, 0.02)
    a[:, :2] += 1e10 * start[:, None]
    with pytest.raises(mg.InvalidDataError, match=r"columns 0 and 1 agree.*their difference"):
        LogisticRegression(l1_ratio=1).fit(cpu.asarray(a), y)


def test_twins_are_found_as_by_comparing_all_pairs():
    rng, reach = np.random.default_rng(0), 0.05
    for _ in range(300):
        sketch = rng.standard_normal((8, 200)) / 10
        apart = rng.standard_normal(8) ** 5  # mostly along one or two axes
        apart *= reach * rng.uniform(0.8, 1.2) / np.linalg.norm(apart)
        sketch[:, 7] = rng.choice([-1, 1]) * (sketch[:, 99] + apart)
        assert has_twins(sketch, reach) == (pdist((sketch * np.sign(sketch[0])).T).min() < reach)
