import numpy as np
import pytest
from sklearn import impute, preprocessing
from sklearn.pipeline import make_union
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import check_estimator

import mgdense as mg
from mgdense import estimators
from mgdense.expr.operations import Stored
from tests.helpers import each_layout, sample

NAMES = ["StandardScaler", "RobustScaler", "MinMaxScaler", "SimpleImputer"]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Skipping features")


def with_gaps():
    a = np.round(sample() * 3)
    a[sample(seed=1) > 1], a[:, 2], a[:, 5] = np.nan, np.nan, 7
    return a


def both(name, **options):
    theirs = getattr(impute if name == "SimpleImputer" else preprocessing, name)
    return getattr(estimators, name)(**options, device="cpu"), theirs(**options)


def same_attributes(ours, theirs):
    names = [name for name in vars(theirs) if name.endswith("_") and name[0] != "_"]
    assert len(names) > 1
    for name in {*names} - {"indicator_"}:
        if (expected := getattr(theirs, name)) is None:
            assert getattr(ours, name) is None
        else:
            np.testing.assert_allclose(getattr(ours, name), np.array(expected, float), atol=1e-12)


@pytest.mark.parametrize("name", NAMES[1:])
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_own_checks(name):
    results = check_estimator(both(name)[0], on_fail=None)
    assert len(results) > 35
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


@each_layout
def test_gaps_are_skipped_on_every_layout(ctx, layout):
    x = ctx.asarray(a := with_gaps(), **layout)
    for ours, theirs in map(both, NAMES):
        z = ours.fit_transform(x)
        assert type(z._node.op) is not Stored
        np.testing.assert_allclose(z, theirs.fit_transform(a), atol=1e-12)
        same_attributes(ours, theirs)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("StandardScaler", {"with_mean": False}),
        ("RobustScaler", {"quantile_range": (10, 80), "unit_variance": True}),
        ("RobustScaler", {"with_centering": False}),
        ("RobustScaler", {"with_scaling": False}),
        ("MinMaxScaler", {"feature_range": (-2, 5), "clip": True}),
        ("SimpleImputer", {"strategy": "median", "keep_empty_features": True}),
        ("SimpleImputer", {"strategy": "most_frequent", "add_indicator": True}),
        ("SimpleImputer", {"strategy": "constant", "fill_value": 9, "keep_empty_features": True}),
    ],
)
def test_options(embedded, name, options):
    x, (ours, theirs) = embedded.asarray(a := with_gaps(), parts=3), both(name, **options)
    same_attributes(ours.fit(x), theirs.fit(a))
    np.testing.assert_allclose(ours.transform(x * 2), theirs.transform(a * 2), atol=1e-12)
    assert ours.get_feature_names_out().tolist() == theirs.get_feature_names_out().tolist()
    if name != "SimpleImputer" or ours.add_indicator:
        np.testing.assert_allclose(ours.inverse_transform(ours.transform(x)), a, atol=1e-12)


def test_another_mark_for_a_gap(cpu):
    a, (ours, theirs) = np.nan_to_num(with_gaps(), nan=-999), both(NAMES[3], missing_values=-999)
    np.testing.assert_allclose(ours.fit_transform(cpu.asarray(a)), theirs.fit_transform(a))
    with pytest.raises(mg.InvalidDataError, match="NaN"):
        ours.fit(with_gaps())


@pytest.mark.parametrize("name", ["StandardScaler", "MinMaxScaler"])
def test_parts_add_up_when_a_column_is_missing_from_one(name):
    a, (ours, theirs) = with_gaps(), both(name)
    a[:9, 0] = a[9:, 1] = np.nan
    same_attributes(ours.partial_fit(a[:9]).partial_fit(a[9:]), theirs.fit(a))


def test_weights_with_gaps():
    a, weights, (ours, theirs) = with_gaps(), np.arange(23) % 3, both(NAMES[0])
    same_attributes(ours.fit(a, sample_weight=weights), theirs.fit(a, sample_weight=weights))


@pytest.mark.parametrize("name", NAMES)
def test_an_infinity_is_no_gap(cpu, name):
    a = with_gaps()
    a[4, 1] = -np.inf
    with pytest.raises(
        mg.InvalidDataError, match="1 infinite values, the first at row 4, column 1"
    ):
        both(name)[0].fit(cpu.asarray(a))


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("SimpleImputer", {"strategy": "mode"}, "got 'mode'"),
        ("SimpleImputer", {"strategy": "constant", "fill_value": "x"}, "got 'x'"),
        ("RobustScaler", {"quantile_range": (75, 25)}, r"from 0 to 100.*\(75, 25\)"),
        ("MinMaxScaler", {"feature_range": (1, 1)}, r"\(1, 1\)"),
    ],
)
def test_bad_parameters(name, options, words):
    with pytest.raises(ValueError, match=words):
        both(name, **options)[0].fit(sample())


def test_the_warning_of_an_empty_column_names_the_users_line(cpu):
    imputer = estimators.SimpleImputer(device="cpu").fit(a := with_gaps())
    for call in (
        lambda: imputer.transform(a),
        lambda: imputer.fit_transform(cpu.asarray(a)),
        lambda: make_union(imputer).fit_transform(a),
    ):
        with pytest.warns(UserWarning, match=r"Skipping features.*\['x2'\]") as caught:
            call()
        places = [(x.filename, x.lineno) for x in caught if x.category is UserWarning]
        assert places == [(__file__, call.__code__.co_firstlineno)]


@pytest.mark.parametrize("name", [*NAMES, "PCA", "KMeans"])
def test_every_transformer_declares_that_it_keeps_float32(name):
    tags = get_tags(getattr(estimators, name)())
    assert tags.transformer_tags.preserves_dtype == ["float64", "float32"]
