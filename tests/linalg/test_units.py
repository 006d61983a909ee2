"""No answer of a solver or an estimator depends on the data's units, or takes rounding for data."""

import numpy as np
import pandas as pd
import pytest
import scipy.linalg

import mgdense as mg
from mgdense.estimators import (
    PCA,
    LinearRegression,
    LogisticRegression,
    MinMaxScaler,
    Ridge,
    RobustScaler,
    SimpleImputer,
    StandardScaler,
)
from tests.helpers import check, each_float, sample
from tests.linalg.test_iterative import iterating  # noqa: F401
from tests.linalg.test_linalg import positive_definite

pytestmark = pytest.mark.filterwarnings("error")


def with_timestamps(shape, dtype, *spans):
    a = sample(shape)
    a[:, :3] *= [10, 5, 3]
    a[:, -len(spans) :] = np.random.default_rng(1).random((len(a), len(spans))) * spans
    return a.astype(dtype)


def jacobi_values(a):
    """Jacobi's method keeps the digits of every value, however the columns are scaled."""
    s, _, _, scales, *_ = scipy.linalg.lapack.dgejsv(a, joba=0, jobu=3, jobv=3, jobr=0, jobp=0)
    return s * scales[0] / scales[1]


@pytest.mark.parametrize("iterates", [False, True])
@pytest.mark.parametrize(
    ("dtype", "spans"),
    [(np.float32, [3e10]), (np.float32, [3e16]), (np.float64, [3e16]), (np.float64, [1e9, 1e18])],
)
def test_timestamps_do_not_hide_the_other_components(embedded, request, dtype, spans, iterates):
    if iterates:
        request.getfixturevalue("iterating")
    a, k = with_timestamps((500, 260), dtype, *spans), 3 + len(spans)
    x, tol = embedded.asarray(a, parts=2), 2e-4 if dtype == np.float32 else 1e-7
    np.testing.assert_allclose(mg.linalg.svd(x, k)[1], jacobi_values(a.astype(float))[:k], rtol=tol)
    expected, pca = jacobi_values(a - a.mean(axis=0, dtype=np.float64)), PCA(k).fit(x)
    np.testing.assert_allclose(pca.singular_values_, expected[:k], rtol=tol)
    np.testing.assert_allclose(pca.noise_variance_, (expected[k:] ** 2).mean() / 499, rtol=10 * tol)
    scores = pca.set_params(whiten=True).transform(x).compute()
    np.testing.assert_allclose(np.cov(scores.T), np.eye(k), atol=1e-2)


def test_a_wide_matrix_with_timestamps_is_right_or_refused(embedded):
    a = with_timestamps((30, 200), np.float64, 3e10)
    expected = PCA(4, device="cpu").fit(np.pad(a - a.mean(axis=0), ((0, 200), (0, 0))))
    found = PCA(4).fit(embedded.asarray(a)).singular_values_
    np.testing.assert_allclose(found, expected.singular_values_, rtol=1e-5)
    for call in (PCA(4).fit, mg.linalg.svd):
        with pytest.raises(mg.InvalidDataError, match=r"column 199 holds.*scale"):
            call(embedded.asarray(with_timestamps((30, 200), np.float64, 3e16)))


@pytest.mark.parametrize("iterates", [False, True])
def test_an_outlying_row_hides_no_component_or_is_refused(embedded, request, iterates):
    if iterates:
        request.getfixturevalue("iterating")
    a = with_timestamps((500, 260), np.float32, 1)
    a[77] = 3e10 * sample(260, seed=1)
    expected = scipy.linalg.svdvals(a - a.mean(axis=0, dtype=np.float64))[:4]
    np.testing.assert_allclose(PCA(4).fit(embedded.asarray(a)).singular_values_, expected, 2e-4)
    a[77], a[:, 9] = a[77] * 1e6, 3e16 * sample(500, seed=2)
    for call in (PCA(4).fit, lambda x: mg.linalg.svd(x, 4)):
        with pytest.raises(mg.InvalidDataError, match=r"row 77 holds .* leave it out"):
            call(embedded.asarray(a))


@pytest.mark.parametrize("shape", [(300, 4), (6, 20)])
@pytest.mark.parametrize("fit", [LinearRegression().fit, Ridge().fit, mg.linalg.lstsq])
def test_a_code_in_several_columns_lowers_no_rank(embedded, fit, shape):
    def solved(values):
        found = fit(embedded.asarray(values), sample(len(a), seed=1))
        return found.coef_ if hasattr(found, "coef_") else found.x.compute()

    a, coded = sample(shape, np.float32), slice(2 if shape[1] == 4 else None)
    a[3, coded] = 999_999_999
    np.testing.assert_allclose(solved(a), solved(a.astype(np.float64)), atol=1e-6)
    assert abs(solved(a)[:2]).min() > 1e-4
    a[3, coded] = 1e20
    with pytest.raises(mg.InvalidDataError, match=r"row 3 holds 1e\+20"):
        solved(a)


def test_the_least_norm_does_not_spoil_the_fit(cpu):
    t = np.linspace(0, 100, 400)
    x, y = cpu.asarray(t[:, None] ** np.arange(1, 20), dtype="float32"), t + sample(400)
    model = LinearRegression().fit(x, y)
    assert model.rank_ < 19 and model.score(x, y) > 0.99


def test_a_low_rank_is_no_outlier(cpu):
    t = np.linspace(0, 1, 400)[:, None]
    kernel = np.exp(-(((t - t[::2].T) / 0.05) ** 2))
    for a in (kernel, kernel[:, [5, 5, 90]], (100 * t) ** np.arange(20), np.zeros((5, 3))):
        x = cpu.asarray(a)
        assert mg.linalg.lstsq(x, a[:, 0]).residual_norm < 1e-6
        np.testing.assert_allclose(mg.linalg.svd(x)[1][0], np.linalg.norm(a, 2))
        assert PCA().fit(x).n_components_ == a.shape[1]


@pytest.mark.parametrize(("a", "b"), [(1e-30, 1e30), (1e30, 1e-30)])
def test_cg_is_judged_on_what_it_returns(embedded, a, b):
    matrix, side = (a * np.eye(4)).astype(np.float32), np.full(4, b, np.float32)
    for given in (matrix, embedded.asarray(matrix)):
        result = mg.linalg.cg(given, side)
        assert not result.converged and result.residual_norm > b
    assert not mg.linalg.cg(np.eye(4) * 1e-200, np.full(4, 1e200)).converged


def test_cg_solves_for_unknowns_in_any_units(embedded):
    a, b, units = positive_definite(), sample(30, seed=1), np.where(np.arange(30) < 2, 1e8, 1)
    result = mg.linalg.cg(embedded.asarray(a * units * units[:, None]), b * units)
    assert result.converged
    np.testing.assert_allclose(result.x.compute() * units, np.linalg.solve(a, b), atol=1e-4)


def test_a_solution_that_its_type_cannot_hold_is_refused(cpu):
    x, y = cpu.asarray(sample(dtype=np.float32) * 1e-30), sample(23, np.float32) * 1e30
    for call in (mg.linalg.lstsq, LinearRegression().fit, Ridge(0).fit):
        with pytest.raises(mg.InvalidDataError, match="float32 cannot hold; use float64"):
            call(x, y)


@pytest.mark.parametrize("seed", range(6))
def test_the_regressions_on_outliers_and_mixed_units(embedded, seed):
    rng = np.random.default_rng(seed)
    a, units = rng.standard_normal((400, 5)), 10.0 ** rng.integers(-9, 10, 5)
    y = a @ np.arange(1, 6) + rng.standard_normal(400)
    a[3, 1], a[7] = 999_999, a[7] * 1e4
    x = embedded.asarray(a * units, parts=2)
    for alpha, model in ((0, LinearRegression()), (2, Ridge(2))):
        stacked = np.vstack((a - a.mean(axis=0), np.sqrt(alpha) * np.diag(1 / units)))
        norms = np.linalg.norm(stacked, axis=0)
        expected = np.linalg.lstsq(stacked / norms, np.pad(y - y.mean(), (0, 5)))[0] / norms
        np.testing.assert_allclose(model.fit(x, y).coef_ * units, expected, rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("rows", [6, 60, 60_000])
def test_the_cut_off_of_a_linear_regression(embedded, rows):
    a, y = sample((rows, 9)) * np.geomspace(1, 1e-8, 9), sample(rows, seed=1)
    expected, _, rank, _ = np.linalg.lstsq(a - a.mean(axis=0), y - y.mean(), 3e-3)
    model = LinearRegression(tol=3e-3).fit(embedded.asarray(a, parts=2), y)
    assert model.rank_ == rank == 3
    np.testing.assert_allclose(model.coef_, expected, atol=1e-8)


@each_float
def test_constant_columns_hold_no_signal(ctx, dtype):
    a = np.column_stack((np.full(1001, 0.1), np.full(1001, 0.7), sample(1001))).astype(dtype)
    x, weights = ctx.asarray(a, parts=3), 1 + np.arange(1001) % 3 / 7
    expected = np.full((3, 3), np.nan)
    expected[2, 2] = 1
    check(np.corrcoef(x, rowvar=False), expected)
    for options in ({}, {"aweights": weights}):
        assert not np.cov(x, rowvar=False, **options).compute()[:2].any()
    assert not x.std(axis=0).compute()[:2].any() and not np.nanstd(x, axis=0).compute()[:2].any()
    assert not PCA(1).fit(x[:, :2]).explained_variance_ratio_.any()
    for sample_weight in (None, weights):
        fit = LogisticRegression(alpha=0, tol=1e-9).fit(x, sample(1001, seed=1) > 0, sample_weight)
        assert not fit.coef_[0, :2].any()
    assert Ridge().fit(x, x[:, 2]).score(x, x[:, 0], weights) == 0


@pytest.mark.parametrize("unit", [1e-18, 1e-8, 1e12])
@pytest.mark.parametrize(
    "model", [MinMaxScaler(), RobustScaler(), StandardScaler(), PCA(whiten=True)], ids=repr
)
def test_a_scaled_column_is_the_same_in_any_unit(embedded, model, unit):
    a = np.arange(1, 6, dtype=np.float32)[:, None]
    expected = model.fit_transform(embedded.asarray(a)).compute()
    assert np.ptp(expected) >= 1
    check(model.fit_transform(embedded.asarray(a * np.float32(unit))), expected)


def test_float32_dates_are_centred(embedded):
    z = StandardScaler().fit_transform(embedded.asarray([[20240100], [20240102]], dtype="float32"))
    check(z, np.float32([[-1], [1]]))


def test_a_scale_beyond_the_types_range_is_refused(cpu):
    for model, a in [
        (StandardScaler(), np.array([[1e-200], [2e-200]])),
        (MinMaxScaler(), np.float32([[0], [1e-42]])),
        (MinMaxScaler(), np.float32([[-3e38], [3e38]])),
    ]:
        with pytest.raises(mg.InvalidDataError, match=r"scale them up|cannot hold"):
            model.fit(cpu.asarray(a))


@pytest.mark.parametrize("mark", [pd.NA, None])
def test_the_imputer_takes_any_null_for_a_gap(cpu, mark):
    frame = pd.DataFrame({"a": [1, None, 3], "b": [1.5, 2.5, None]}).convert_dtypes()
    for given in (frame, cpu.asarray(frame)):
        imputer = SimpleImputer(missing_values=mark, add_indicator=True, device="cpu")
        check(imputer.fit_transform(given), [[1, 1.5, 0, 0], [2, 2.5, 1, 0], [3, 2, 0, 1]])


@pytest.mark.parametrize(
    "kind",
    [StandardScaler, MinMaxScaler, RobustScaler, SimpleImputer, PCA, Ridge, LogisticRegression],
)
def test_no_fit_rounds_integers_unasked(cpu, kind):
    times, y = 1_750_000_000_000_000_000 + np.array([[0], [40], [80]]), [0, 1, 1]
    for given in (times, cpu.asarray(times), pd.DataFrame({"t": times[:, 0], "v": [0.5, 1, 2]})):
        with pytest.raises(mg.InvalidDataError, match=r"holds 1750000000000000040.*float64"):
            kind(device="cpu").fit(given, y)
    for given in (times - times[0], times.astype(np.float64)):
        assert kind(device="cpu").fit(given, y).n_features_in_ == 1
