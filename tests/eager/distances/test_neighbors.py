import numpy as np
import pytest

import mgdense as mg
from tests.eager.distances.reference import (
    HARD,
    METRICS,
    brute_force,
    check_neighbors,
    hard,
    normal,
)
from tests.helpers import each_layout

each_metric = pytest.mark.parametrize("metric", METRICS)


@each_layout
def test_every_layout(ctx, layout):
    x = ctx.asarray(a := normal((23, 9)), **layout)
    q = ctx.asarray(b := normal((23, 9), seed=1), **layout)
    check_neighbors(mg.neighbors(x, q, k=23), a, b, 23, "euclidean")
    check_neighbors(mg.neighbors(x * 2, b[:3], k=4), a * 2, b[:3], 4, "euclidean")
    check_neighbors(mg.neighbors(a, q, k=1), a, b, 1, "euclidean")
    check_neighbors(mg.neighbors(x, k=22), a, None, 22, "euclidean")


@each_metric
@pytest.mark.parametrize("kind", HARD)
def test_hard_data_is_exact(embedded, kind, metric):
    a = hard(kind, 1500)
    rows, x = a[:1300], embedded.asarray(a[:1300], parts=2)
    for queries, k in ((a[1295:1311], 10), (a[1200:], 10), (a[1200:], 1)):
        check_neighbors(mg.neighbors(x, queries, k=k, metric=metric), rows, queries, k, metric)


@pytest.mark.parametrize(
    ("count", "width", "queries", "k"),
    [
        (20_001, 1, 70, 3),
        (40_000, 3, 300, 1),
        (3000, 100, 33, 128),
        (2000, 257, 64, 700),
        (700, 4096, 513, 5),
        (129, 64, 2500, 1),
        (1, 8, 100, 1),
    ],
)
def test_sizes(embedded, count, width, queries, k):
    a, b = normal((count, width)), normal((queries, width), seed=1)
    found = mg.neighbors(embedded.asarray(a), embedded.asarray(b), k=k)
    check_neighbors(found, a, b, k, "euclidean")


@pytest.mark.parametrize(
    ("ours", "theirs", "result"),
    [
        ("float16", "float16", "float32"),
        ("bfloat16", "float32", "float32"),
        ("float32", "float64", "float64"),
        ("int64", "bool", "float64"),
    ],
)
def test_types(embedded, ours, theirs, result):
    x = embedded.asarray(3 * normal((900, 30)), dtype=ours)
    q = embedded.asarray(normal((80, 30), seed=1).clip(0), dtype=theirs)
    found = mg.neighbors(x, q, k=6)
    assert found[0].dtype == result
    check_neighbors(found, x.compute(), q.compute(), 6, "euclidean")


@each_metric
def test_a_row_is_not_its_own_neighbour_but_its_copy_is(embedded, metric):
    a = normal((200, 40))
    a[50:70], a[100] = a[60], 0
    distances, indices = found = mg.neighbors(embedded.asarray(a, parts=3), k=4, metric=metric)
    check_neighbors(found, a, None, 4, metric)
    if metric != "inner":
        assert indices[[50, 69]].compute().tolist() == [[51, 52, 53, 54], [50, 51, 52, 53]]
        assert not distances[50:70].any()
    if metric == "cosine":
        assert (distances[100] == 1).all() and indices[100].compute().tolist() == [0, 1, 2, 3]


def test_the_cosine_ignores_any_scale(embedded):
    a = normal((40, 3), np.float64)
    x = embedded.asarray(np.ldexp(a, np.arange(-1000, 1000, 50)[:, None]), parts=2)
    check_neighbors(mg.neighbors(x, k=3, metric="cosine"), a, None, 3, "cosine")
    expected = brute_force(a, a, "cosine")
    np.testing.assert_allclose(mg.cdist(x, x, metric="cosine"), expected, atol=1e-14)
    assert len(mg.pairs_within(x, 0.1, metric="cosine")[0]) == np.triu(expected <= 0.1, 1).sum()


def test_queries_travel_in_panels(ctx, tune):
    tune(ctx, panel_bytes=8 << 10, large_bytes=1 << 10, small_bytes=1 << 10)
    x = ctx.asarray(a := normal((330, 9)), parts=(100, 0, 2, 228))
    distances, indices = found = mg.neighbors(x, k=5)
    check_neighbors(found, a, None, 5, "euclidean")
    assert distances.parts == indices.parts == x.parts
    check_neighbors(mg.neighbors(x, a[:70] + 1, k=5), a, a[:70] + 1, 5, "euclidean")


def test_many_blocks_merge_in_a_tree(cpu):
    a = hard("a grid with ties", 400)
    check_neighbors(mg.neighbors(cpu.asarray(a, parts=70), a[:9], k=30), a, a[:9], 30, "euclidean")


def test_no_queries(embedded):
    found = mg.neighbors(embedded.asarray(normal((5, 2))), np.empty((0, 2)), k=2)
    assert [x.compute().shape for x in found] == [(0, 2), (0, 2)]


@each_metric
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_is_named(ctx, metric, value):
    good, bad = normal((700, 40)), normal((700, 40))
    bad[601, 7] = value
    for rows, queries, name in (
        (bad, good[:2], "X"),
        (bad, good[:99], "X"),
        (good, bad[:602], "Q"),
    ):
        with pytest.raises(mg.InvalidDataError, match=rf"{name} holds .* \(601, 7\); mg.drop_"):
            mg.neighbors(ctx.asarray(rows, parts=2), queries, k=1, metric=metric)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: mg.neighbors(x, k=5), mg.ShapeError, "other rows, 4, got 5"),
        (lambda x: mg.neighbors(x, x, k=6), mg.ShapeError, "X's rows, 5, got 6"),
        (lambda x: mg.neighbors(x, k=0), mg.ShapeError, "got 0"),
        (lambda x: mg.neighbors(x, k=2.0), TypeError, "got 2.0"),
        (lambda x: mg.neighbors(x, x[:, :2], k=1), mg.ShapeError, "X has 3 and Q has 2"),
        (lambda x: mg.neighbors(x, x[0], k=1), mg.ShapeError, r"\(3,\); v\[None\]"),
        (lambda x: mg.neighbors(x, k=1, metric="l1"), ValueError, "'inner', got 'l1'"),
        (lambda x: mg.neighbors(np.sign(x) * 1e308, k=4), mg.InvalidDataError, "overflows"),
        (lambda x: mg.cdist(x, x[:, :2]), mg.ShapeError, "A has 3 and B has 2"),
        (lambda x: mg.cdist(x, x / 0), mg.InvalidDataError, "B holds"),
    ],
)
def test_bad_calls(cpu, call, error, words):
    with pytest.raises(error, match=words):
        call(cpu.asarray(normal((5, 3), np.float64)))


@pytest.mark.gpu
@each_metric
def test_both_back_ends_give_the_same_bits(context_for, metric):
    a = np.round(normal((3000, 40), np.float64), 1)
    found = [
        mg.compute(*mg.neighbors(context_for(name).asarray(a), k=7, metric=metric))
        for name in ("cpu", "cuda")
    ]
    assert all(ours.tobytes() == theirs.tobytes() for ours, theirs in zip(*found, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["mma.sync", "no pipeline", "little memory"])
@pytest.mark.parametrize("k", [1, 9])
def test_other_cards_ways(context_for, monkeypatch, way, k):
    target, value = {
        "mma.sync": ("tensor_cores.launch.uses_wgmma", False),
        "no pipeline": ("distances.screening.has_pipeline", False),
        "little memory": ("distances.screening.scratch_bytes", 300_000),
    }[way]
    monkeypatch.setattr(f"mgdense.backends.cuda.{target}", lambda gpu: value)
    a, b, ctx = normal((6000, 72)) + 5, normal((2100, 72), seed=1) + 5, context_for("cuda")
    for rows in (a, a[:900]):
        found = mg.neighbors(ctx.asarray(rows, order="F"), ctx.asarray(b), k=k)
        check_neighbors(found, rows, b, k, "euclidean")


@each_layout
def test_cdist_on_every_layout(ctx, layout):
    x, b = ctx.asarray(a := normal((23, 9), np.float64), **layout), normal((5, 9), seed=1)
    for metric in METRICS:
        mg.testing.assert_allclose(mg.cdist(x, b, metric=metric), brute_force(a, b, metric), 1e-11)
    mg.testing.assert_allclose(mg.cdist(x, x), brute_force(a, a, "euclidean"), 1e-11)


@pytest.mark.parametrize("metric", METRICS[:2])
@pytest.mark.parametrize(("dtype", "offset"), [("float32", 0), ("float32", 1e3), ("float64", 1e4)])
def test_cdist_keeps_its_digits_far_from_the_origin(embedded, metric, dtype, offset):
    a = (normal((300, 40), np.float64) + offset).astype(dtype)
    found = mg.cdist(x := embedded.asarray(a, parts=2), x, metric=metric).compute()
    assert found.dtype == dtype and not np.diag(found).any()
    np.testing.assert_allclose(found, brute_force(a, a, metric), 3e-7)


@pytest.mark.parametrize("outlier", [1e10, 1e37])
def test_an_outlier_spoils_no_other_distance(cpu, outlier):
    a, b = normal((100, 8)), normal((100, 8), seed=1)
    a[7, 2] = b[50, 1] = outlier
    np.testing.assert_allclose(mg.cdist(cpu.asarray(a), b), brute_force(a, b, "euclidean"), 3e-7)


@pytest.mark.parametrize("call", [mg.cdist, lambda x, q: mg.neighbors(x, q, k=1)])
def test_columns_in_another_order_are_refused(cpu, call):
    x = cpu.asarray(normal((5, 2))).with_columns(["a", "b"])
    with pytest.raises(mg.InvalidDataError, match="'a' would be paired with 'b'"):
        call(x, x[["b", "a"]])


def test_cdist_of_zeros_and_of_nothing(cpu):
    x = cpu.asarray([[0.0, 0], [3, 4], [-3, -4]])
    expected = [[1, 1, 1], [1, 0, 2], [1, 2, 0]]
    mg.testing.assert_allclose(mg.cdist(x, x, metric="cosine"), np.array(expected, float), 1e-15)
    assert mg.cdist(x[:0], x).compute().shape == (0, 3)


def test_a_kernel_matrix_times_a_vector_stores_nothing(cpu):
    from mgdense.plan.costs import peak_bytes
    from tests.helpers import plan_of

    x = cpu.random((200_000, 8), seed=0, dtype=np.float32, parts=2).persist()
    plan = plan_of(np.exp(-(mg.cdist(x, x) ** 2)) @ x[:, 0])
    assert peak_bytes(plan, plan.steps) < 1 << 30
    a = (x := x[:2000]).compute()
    expected = np.exp(-(brute_force(a, a, "euclidean") ** 2)) @ a[:, 0]
    np.testing.assert_allclose(np.exp(-(mg.cdist(x, x) ** 2)) @ x[:, 0], expected, atol=1e-4)
