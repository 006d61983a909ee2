import pickle

import numpy as np
import pytest
from sklearn import cluster as theirs
from sklearn import datasets, neighbors
from sklearn.exceptions import ConvergenceWarning

import mgdense as mg
from mgdense.estimators import KMeans, NearestNeighbors
from tests.eager.distances.reference import brute_force, normal
from tests.helpers import check, each_layout

stops_early = pytest.mark.filterwarnings("ignore:KMeans did not converge")


def blobs(count=3000, centres=6):
    return datasets.make_blobs(count, 12, centers=centres, random_state=0)


def same_steps(x, a, init, weights=None, **options):
    ours = KMeans(len(init), init=init, **options).fit(x, sample_weight=weights)
    expected = theirs.KMeans(len(init), init=init, n_init=1, **options).fit(
        a, sample_weight=weights
    )
    assert ours.n_iter_ == expected.n_iter_
    np.testing.assert_array_equal(ours.labels_, expected.labels_)
    np.testing.assert_allclose(ours.cluster_centers_, expected.cluster_centers_, 1e-9, 1e-9)
    assert ours.inertia_ == pytest.approx(expected.inertia_)
    return ours, expected


@each_layout
def test_every_layout(ctx, layout):
    a = normal((23, 9), np.float64)
    same_steps(ctx.asarray(a, **layout), a, a[:3])


@stops_early
@pytest.mark.parametrize("options", [{}, {"tol": 0}, {"tol": 0.01}, {"max_iter": 3}])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_it_takes_scikit_learns_steps(embedded, options, is_weighted):
    a = normal((2000, 5), np.float64)
    weights = 1 + np.arange(2000) % 4 if is_weighted else None
    ours, expected = same_steps(x := embedded.asarray(a, parts=3), a, a[:9], weights, **options)
    np.testing.assert_array_equal(ours.predict(x + 0.1), expected.predict(a + 0.1))
    np.testing.assert_allclose(ours.transform(x), expected.transform(a))
    assert ours.score(x, sample_weight=weights) == pytest.approx(-expected.inertia_)


@pytest.mark.parametrize("weights", [None, 1 + np.arange(500) % 3])
@stops_early
def test_an_empty_cluster_takes_the_farthest_row(embedded, weights):
    a = normal((500, 5), np.float64)
    init = np.concatenate([a[:3], np.full((1, 5), 99)])
    for steps in (1, 300):
        same_steps(embedded.asarray(a, parts=2), a, init, weights, max_iter=steps)


@pytest.mark.parametrize("count", [40, 4000])
def test_too_few_distinct_rows_warn(embedded, count):
    x = embedded.asarray(normal((3, 4))[np.arange(count) % 3])
    with pytest.warns(
        ConvergenceWarning, match=r"\(3\) found smaller than n_clusters \(5\)"
    ) as caught:
        model = KMeans(5, random_state=0).fit(x)
    assert caught[0].filename == __file__
    assert model.inertia_ == 0 and np.isfinite(model.cluster_centers_).all()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.filterwarnings("ignore:Number of distinct")
def test_a_mean_that_rounds_starts_no_cycle(cpu, seed):
    a = np.repeat(normal((4, 3), np.float64, seed), 700, 0)
    assert KMeans(7, init=a[::400]).fit(cpu.asarray(a)).n_iter_ <= 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@stops_early
def test_each_assignment_is_exact_far_from_the_origin(embedded, dtype):
    x = embedded.asarray(normal((4000, 24)) + 30, dtype=dtype)
    model = KMeans(150, max_iter=2, init="random", n_init=1, random_state=0).fit(x)
    assert model.cluster_centers_.dtype == np.float32
    distances = brute_force(x.compute(), model.cluster_centers_, "euclidean")
    check(model.labels_, distances.argmin(axis=1))
    assert model.inertia_ == pytest.approx((distances.min(axis=1) ** 2).sum(), 1e-12)


def test_seeding_finds_small_far_clusters(embedded):
    a, labels = blobs(6000, 20)
    a[:3] += 1e4
    model = KMeans(21, random_state=0).fit(embedded.asarray(a, parts=2))
    assert model.cluster_sizes_.min() == 3
    assert len({*zip(model.labels_.compute()[3:], labels[3:], strict=True)}) == 20


@pytest.mark.parametrize("init", ["k-means++", "random"])
@stops_early
def test_a_seed_gives_one_model_on_any_workers(ctx, cpu, init):
    a = normal((2500, 6))
    models = [
        KMeans(7, init=init, n_init=1, max_iter=4, random_state=3).fit(x)
        for x in (ctx.asarray(a, parts=(700, 0, 1800)), cpu.asarray(a, parts=1))
    ]
    assert models[0].cluster_centers_.tobytes() == models[1].cluster_centers_.tobytes()
    check(models[0].labels_, models[1].labels_.compute())


def test_rows_of_no_weight_are_no_seeds(cpu):
    a, weights = normal((3000, 2)), np.ones(3000)
    a[::2] += 1000
    weights[::2] = 0
    for init in ("k-means++", "random"):
        model = KMeans(4, init=init, n_init=1, random_state=0)
        assert abs(model.fit(cpu.asarray(a), sample_weight=weights).cluster_centers_).max() < 9


def test_a_model_outlives_its_context():
    a, _ = blobs(300)
    with mg.Context(device="cpu") as ctx:
        model = KMeans(6, random_state=0, verbose=1, device="cpu").fit(ctx.asarray(a))
        labels = model.labels_.compute()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(a), labels)
    assert len(model.inertia_curve_) == model.n_iter_ + 1
    assert (np.diff(model.inertia_curve_) <= 1e-9).all()


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (KMeans(9), "n_samples=5 should be >= n_clusters=9"),
        (KMeans(2.0), "integer 1 or more, got 2.0"),
        (KMeans(2, init="best"), "got 'best'"),
        (KMeans(2, init=np.ones((2, 2))), r"shape \(2, 2\).*\(2, 3\)"),
        (KMeans(2, n_init=0), "n_init.* got 0"),
        (NearestNeighbors(p=1), "p=1"),
        (NearestNeighbors(metric="manhattan"), "got 'manhattan'"),
    ],
)
def test_bad_parameters(cpu, model, words):
    with pytest.raises(ValueError, match=words):
        model.fit(cpu.asarray(normal((5, 3))))


@pytest.mark.parametrize("model", [KMeans(2), KMeans(2, tol=0), NearestNeighbors()])
def test_bad_values(cpu, model):
    with pytest.raises(mg.InvalidDataError, match="NaN"):
        model.fit(cpu.asarray([[0, 1], [np.nan, 2], [3, 4]]))


@pytest.mark.parametrize("metric", ["minkowski", "cosine"])
@pytest.mark.parametrize("fitted_on", ["array", "numpy"])
def test_nearest_neighbors_agree_with_scikit_learns(embedded, metric, fitted_on):
    a, b = normal((200, 4), np.float64), normal((30, 4), np.float64, 1)
    options = {"n_neighbors": 3, "radius": 0.1 if metric == "cosine" else 1.0, "metric": metric}
    expected = neighbors.NearestNeighbors(**options).fit(a)
    ours = NearestNeighbors(**options, device=embedded.device)
    ours.fit(embedded.asarray(a, parts=2) if fitted_on == "array" else a)
    assert isinstance(ours.kneighbors(embedded.asarray(b))[0], mg.Array)
    assert isinstance(ours.kneighbors(b, 2, return_distance=False), np.ndarray)
    for model in (ours, pickle.loads(pickle.dumps(ours))):
        for queries in (b, None):
            pairs = [*zip(model.kneighbors(queries), expected.kneighbors(queries), strict=True)]
            lists = (x.radius_neighbors(queries, sort_results=True) for x in (model, expected))
            pairs += [tuple(map(np.concatenate, both)) for both in zip(*lists, strict=True)]
            for name in ("kneighbors_graph", "radius_neighbors_graph"):
                graphs = (getattr(x, name)(queries, mode="distance") for x in (model, expected))
                pairs.append([graph.toarray() for graph in graphs])
            for found, right in pairs:
                np.testing.assert_allclose(found, right, 1e-9)


def test_ordinary_data_takes_scikit_learns_steps(cpu):
    a = np.random.default_rng(0).random((5000, 2))
    same_steps(cpu.asarray(a), a, a[:30])


def with_outlier(a, value):
    return np.r_[a, np.full((1, a.shape[1]), value)]


@pytest.mark.parametrize("kind", ["an outlier", "two dates", "one date", "tiny"])
def test_no_scale_stops_it_early(embedded, kind):
    a = datasets.make_blobs(1500, 2, centers=5, cluster_std=1.5, random_state=1)[0]
    expected = theirs.KMeans(5, init=a[:5], n_init=1, tol=0).fit(a)
    values, starts = {
        "an outlier": (with_outlier(a, 1e7), [*range(5), -1]),
        "two dates": (
            np.c_[np.r_[a, a], np.repeat([0, 1.7e9], 1500)],
            [*range(5), *range(1500, 1505)],
        ),
        "one date": (np.c_[a, np.full(1500, 1.7123456789e18)], range(5)),
        "tiny": (a * 1e-200, range(5)),
    }[kind]
    model = KMeans(len(starts), init=values[starts]).fit(embedded.asarray(values, parts=2))
    assert expected.n_iter_ > 5
    assert (model.labels_.compute()[:1500] != expected.labels_).mean() < 0.005


@pytest.mark.parametrize("most_greedy", [4096, 0])
@pytest.mark.parametrize("kind", ["an outlier", "far groups", "tiny"])
def test_seeding_finds_each_cluster_at_any_scale(embedded, kind, most_greedy, tune):
    tune(embedded, greedy_centres=most_greedy)
    labels = np.arange(2000) % 16
    a = np.c_[labels % 4, labels // 4] + 1e-3 * normal((2000, 2), np.float64)
    values = {
        "an outlier": with_outlier(a, 1e15),
        "far groups": a + 1.7e12 * (labels[:, None] >= 8),
        "tiny": a * 1e-200,
    }[kind]
    model = KMeans(16 + len(values) - 2000, random_state=0).fit(embedded.asarray(values))
    assert sorted(model.cluster_sizes_)[-16:] == [125] * 16
    assert len({*zip(model.labels_.compute(), labels, strict=False)}) == 16


def test_an_outlier_leaves_no_cluster_empty(cpu):
    a = with_outlier(normal((300, 2), np.float64), 1e20)
    model = KMeans(3, init=[[0, 0], [99, 99], a[-1]]).fit(cpu.asarray(a))
    assert model.cluster_sizes_.all()


def test_reaching_max_iter_is_told(cpu, recwarn):
    x = cpu.asarray(a := normal((500, 2)))
    steps = KMeans(4, init=a[:4]).fit(x).n_iter_
    KMeans(4, init=a[:4], max_iter=steps).fit(x)
    assert not recwarn
    with pytest.warns(ConvergenceWarning, match=f"max_iter={steps - 1} steps; raise"):
        KMeans(4, init=a[:4], max_iter=steps - 1).fit(x)


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_a_million_centres_are_refused(cpu, init):
    with pytest.raises(mg.ShapeError, match="at most 100,000, got 1,000,000; use fewer"):
        KMeans(1_000_000, init=init).fit(cpu.zeros((10**10, 2)))


def test_thousands_of_centres_are_seeded_in_batches(embedded):
    grid = np.stack(np.divmod(np.arange(4200), 70), axis=1).astype(np.float32)
    model = KMeans(4200, random_state=0).fit(embedded.asarray(np.tile(grid, (2, 1)), parts=2))
    assert model.inertia_ == 0 and (model.cluster_sizes_ == 2).all()


TIMES = 1_750_000_000_000_000_000 + np.array([[0], [40], [70]])
each_form = pytest.mark.parametrize("form", ["array", "numpy", "list", "frame"])


def in_form(ctx, form, a):
    if form == "frame":
        return pytest.importorskip("pandas").DataFrame(a, columns=["time"])
    return {"array": ctx.asarray(a), "numpy": a, "list": a.tolist()}[form]


@each_form
def test_centres_that_would_round_integers_are_refused(cpu, form):
    with pytest.raises(mg.InvalidDataError, match=f"KMeans: column 0 holds {TIMES[1, 0]}"):
        KMeans(2, device="cpu").fit(in_form(cpu, form, TIMES))
    model = KMeans(2, device="cpu").fit(in_form(cpu, form, TIMES - TIMES[0]))
    assert sorted(model.cluster_centers_.ravel()) in ([0, 55], [20, 70])
    for call in (model.predict, model.transform, model.score):
        with pytest.raises(mg.InvalidDataError, match=f"KMeans: column 0 holds {TIMES[1, 0]}"):
            call(in_form(cpu, form, TIMES))


@each_form
def test_nearest_neighbors_of_long_integers_are_exact(cpu, form):
    model = NearestNeighbors(n_neighbors=1, device="cpu").fit(in_form(cpu, form, TIMES))
    for ours in (model, pickle.loads(pickle.dumps(model))):
        assert np.ravel(mg.compute(*ours.kneighbors())).tolist() == [40, 30, 30, 1, 2, 1]
        found = ours.kneighbors(in_form(cpu, form, TIMES + 16))
        assert np.ravel(mg.compute(*found)).tolist() == [16, 14, 16, 0, 2, 2]
        assert ours.radius_neighbors(radius=30)[1][1].tolist() == [2]


@pytest.mark.parametrize("model", [KMeans(2, device="cpu"), NearestNeighbors(device="cpu")])
def test_long_integers_beside_reals_are_refused(model):
    frame = pytest.importorskip("pandas").DataFrame({"time": TIMES[:, 0], "size": [0.5, 1, 2]})
    with pytest.raises(mg.InvalidDataError, match=f"{TIMES[1, 0]}, which float64 would round"):
        model.fit(frame)


def test_an_infinite_tolerance_takes_one_step(cpu):
    assert KMeans(2, tol=np.inf, random_state=0).fit(cpu.random((30, 2), seed=0)).n_iter_ == 1
