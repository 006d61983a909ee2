"""The planner's three passes, checked as data."""

import logging
import re
from functools import partial
from itertools import permutations

import numpy as np
import pytest

import mgdense as mg
from mgdense.expr import operations as ops
from mgdense.expr import work
from mgdense.expr.nodes import ANYWHERE, ON_CLIENT, PARTIAL, REPLICATED, SPLIT, walk
from mgdense.plan import costs
from mgdense.plan.programs.stages import direct_stages
from mgdense.plan.programs.tasks import graph_parts
from mgdense.primitives.products.operations import Product
from tests.helpers import check, on_workers, plan_of, sample, steps_of
from tests.runtime.client.test_direct import tasks_made

on_four = partial(on_workers, 4)


def test_panels_are_whole_tiles_and_add_to_their_total_in_place_except_as_tasks(cpu):
    def multiplies(programs):
        return [x.work for each in programs for x in each.code if isinstance(x.work, work.Multiply)]

    a, b = (cpu.zeros((16384, 16384), dtype=np.float32, parts=2) + n for n in (1, 2))
    plan = on_workers(2, a @ b, goal="persist").plan
    direct = multiplies(direct_stages(plan)[0].remote)
    assert len(direct) > 4 and all(spec.a.shape[1] % 64 == 0 for spec in direct)
    assert all(spec.overwrites == (spec.start is not None) for spec in direct)
    for program in graph_parts(plan).tasks.values():
        assert not any(spec.overwrites for spec in multiplies([program])[:1])


def of_type(graph, kind):
    return [node for node in graph.nodes if type(node.op) is kind]


@pytest.fixture
def x(cpu):
    return cpu.asarray(sample((40, 8)), parts=4)


def test_placements(cpu, x):
    large = cpu.ones((600, 600), partition="replicated")
    for array, placement in [
        (x, SPLIT),
        (x + 1, SPLIT),
        (x.sum(axis=0), ON_CLIENT),
        (large.persist(), REPLICATED),
        (large, ANYWHERE),
        (cpu.random((40, 8), seed=0) * x.sum(), ANYWHERE),
    ]:
        assert array._node.placement is placement
    placed = on_four(x.sum()).placed
    assert [node.placement for node in placed.nodes] == [SPLIT, PARTIAL, ON_CLIENT]


def test_evaluation_changes_no_node(cpu, x):
    result = x.T @ mg.sigmoid(x @ np.ones(8) - x.mean())
    before = {node: node.__getstate__() for node in walk([result._node])}
    for _ in range(4):
        (result + 1).compute()
    assert all(node.__getstate__() == fields for node, fields in before.items())


@pytest.mark.parametrize(
    ("call", "moves"),
    [
        (lambda x, y: 2 * x + x[:, :1], False),
        (lambda x, y: x[::2].T - 1, False),
        (lambda x, y: x.sum(axis=1), False),
        (lambda x, y: x @ np.ones((8, 3)), False),
        (lambda x, y: x + y, True),
        (lambda x, y: x[::-1], True),
        (lambda x, y: x @ x.T, True),
        (lambda x, y: x.repartition("cols", 4), True),
    ],
)
def test_blocks_move_just_where_there_is_an_exchange(cpu, x, call, moves):
    y = cpu.asarray(sample((40, 8)), partition="cols", parts=4)
    placed, _, plan = on_four(call(x, y), goal="persist")
    assert bool(of_type(placed, ops.Exchange)) == bool(costs.traffic(plan).between_workers) == moves


def test_an_exchange_lists_its_pieces(x):
    placed, _, plan = on_four(x.repartition("cols", 4), goal="persist")
    ((position, pieces),) = plan.exchanges.items()
    assert of_type(placed, ops.Exchange)[0].op.args == (placed.nodes[position],)
    assert sorted(piece[:2] for piece in pieces) == list(permutations(range(4), 2))
    assert {piece.value.shape for piece in pieces} == {(10, 2)}


def test_fusion_gives_one_kernel_and_one_pass_for_any_number_of_blocks(cpu, x):
    y = cpu.asarray(sample((40, 8)), parts=4)
    _, fusion, plan = on_four(mg.nrm2(2 * x + y))
    ((formula, reads),) = fusion.kernels.values()
    assert [op.name for op in formula.instructions if op.name != "operand"] == ["multiply", "add"]
    assert [type(node.op) for node, _ in reads] == [ops.Constant, ops.Stored, ops.Stored]
    assert [type(step.work) for step in plan.steps] == [work.ReduceBlock] * 4 + [work.MergeStates]


def test_a_products_variant_suits_its_reader(cpu):
    a, b = cpu.ones((900, 8), parts=4).persist(), cpu.ones((8, 900), parts=4).persist()
    c = cpu.ones((900, 900), partition="cols", parts=4).persist()
    for array, stationary, axis in [(a @ b, "A", 0), (c + 2 * (a @ b), "C", 1)]:
        placed, _, plan = on_four(array, goal="persist")
        (product,) = of_type(placed, Product)
        assert (product.op.variant.stationary, product.layout.axis) == (stationary, axis)
        assert costs.traffic(plan).between_workers < c.nbytes / 10
        check(array, np.full((900, 900), 17.0 if axis else 8.0))


def test_a_product_is_planned_when_a_merged_repeat_leaves_its_scalar_unread(cpu, x):
    check((x * 2).T @ (x * 2), 4 * sample((40, 8)).T @ sample((40, 8)), scale=200)


def test_a_reader_that_is_cached_does_not_change_the_variant(cpu):
    a = cpu.asarray(sample((12, 7)), partition="cols", parts=(1, 3, 3))
    b = cpu.asarray(sample((7, 20_000)), partition="replicated")
    least, moved = abs(product := a @ b).min(), abs(product).repartition("cols", 2)
    first, second = (mg.compute(least, moved)[1] for _ in range(2))
    check(first, second, exact=True)


def test_explain_shows_each_pass_and_its_reasons(cluster):
    x = cluster.ones((40, 8), parts=2, order="F").persist()
    text = mg.explain(x.T @ mg.sigmoid(x @ np.ones(8)), (x + x[::-1]).sum())
    assert re.findall(r"^(Place|Fuse|Lower):", text, re.MULTILINE) == ["Place", "Fuse", "Lower"]
    assert "in C order" in text and "travels in 2 piece(s)" in text
    assert "since it runs a map_blocks function" in x.map_blocks(abs).explain()
    assert "Route: direct, in 1 round trip" in x.sum().explain()
    assert "Variant: A stays in place" in (x @ x.T).explain()


@pytest.mark.parametrize("rows", [999, 1000, 1001])
@pytest.mark.parametrize("labels", ["array", "numpy"])
def test_a_gradient_takes_one_pass_whether_or_not_the_matrix_is_square(ctx, rows, labels):
    a, b, w = sample((rows, 1000)), sample(rows, seed=1), sample(1000, seed=2) / 30
    x, y = ctx.asarray(a, parts=2), ctx.asarray(b, parts=2) if labels == "array" else b
    z = x @ w + 0.5
    loss, gradient = (np.logaddexp(0, z) - y * z).sum(), x.T @ (mg.sigmoid(z) - y)
    assert costs.passes(plan_of(gradient)) == costs.passes(plan_of(loss, gradient)) == 1
    found, z = mg.compute(loss, gradient), a @ w + 0.5
    check(found[0], (np.logaddexp(0, z) - b * z).sum(), scale=1000)
    check(found[1], a.T @ (1 / (1 + np.exp(-z)) - b), scale=1000)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(3000, 50), (50, 50), (40, 1100)])
def test_the_bits_and_the_plan_shown_do_not_depend_on_earlier_calls(ctx, shape, order, monkeypatch):
    x = ctx.asarray(sample(shape, np.float32), parts=2, order=order)
    z, ran, run = x @ sample(shape[1], np.float32), [], ctx._runtime.run
    monkeypatch.setattr(
        ctx._runtime, "run", lambda plan, values: (ran.append(plan), run(plan, values))
    )
    found = set()
    for turn in range(6):
        shown = plan_of(gradient := x.T @ mg.sigmoid(z))
        found.add(gradient.compute().tobytes())
        assert [step.label for step in ran[-1].steps] == [step.label for step in shown.steps]
        if turn == 2:
            z.compute()
    assert len(found) == 1


@pytest.mark.parametrize("columns", [362, 363, 700])
def test_a_gram_matrix_goes_direct_with_the_bits_of_a_stored_one(cluster, columns):
    x = cluster.random((1500, columns), seed=0, parts=3).persist()
    before = tasks_made(cluster)
    gram, scaled = mg.gram(x).compute(), (x.T @ x / 3).compute() if columns < 700 else None
    assert tasks_made(cluster) == before
    check(mg.gram(x).persist(), gram, exact=True)
    assert scaled is None or np.array_equal(scaled, gram / 3)


def test_partial_results_beyond_the_limit_are_merged_among_the_workers(cpu):
    def returned(columns):
        plan = on_four(mg.gram(cpu.ones((3000, columns), parts=4).persist())).plan
        return sum(len(x.returned) for x in direct_stages(plan)[0].remote)

    assert (returned(724), returned(725)) == (4, 1)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_nanargmax_makes_no_task(cluster, axis):
    (a := sample())[3, 2] = np.nan
    x = cluster.asarray(a, parts=4)
    before = tasks_made(cluster)
    check(np.nanargmax(x, axis), np.nanargmax(a, axis))
    assert tasks_made(cluster) == before


@pytest.mark.parametrize("shift", [1, 123])
def test_a_loop_of_joins_piles_up_no_blocks(cpu, shift):
    x = cpu.asarray(a := np.arange(1000.0), parts=4)
    for _ in range(300):
        x = np.concatenate([x[shift:], x[:shift]]).persist()
        assert len(x.parts) <= 24 and all(x.parts)
    check(x, np.roll(a, -300 * shift), exact=True)


def test_joining_many_arrays_looks_at_each_a_few_times(cpu, monkeypatch):
    looks, real = [], ops.intersection
    monkeypatch.setattr(ops, "intersection", lambda *spans: looks.append(1) or real(*spans))
    x = cpu.asarray(a := sample((4000, 3)))
    joined = mg.concatenate([x[n : n + 2] + 1 for n in range(0, 4000, 2)])
    check(joined.persist(), a + 1, exact=True)
    check(joined.sum(axis=0), (a + 1).sum(axis=0), scale=4000)
    assert len(looks) < 2000 * 10


@pytest.mark.parametrize(
    "call",
    [
        lambda x: (x @ x.T).persist(),
        lambda x: (x @ x.T).compute(),
        lambda x: x.repartition("cols", 1000).sum(axis=0).compute(),
    ],
)
def test_too_many_pieces_are_refused_after_a_few_blocks(cpu, call, monkeypatch):
    from mgdense.plan.lower.builder import PlanBuilder

    made, real = [], PlanBuilder.step
    monkeypatch.setattr(
        PlanBuilder, "step", lambda *args, **named: made.append(1) or real(*args, **named)
    )
    x = cpu.ones((2000, 1000), parts=1000).persist()
    with pytest.raises(mg.ShapeError, match="250,000 pieces"):
        call(x)
    assert len(made) < 10_000


def test_the_logger_gives_the_cause_of_each_fall_to_the_graph(caplog):
    with mg.Context.local(2, device="cpu") as ctx, caplog.at_level(logging.INFO, "mgdense"):
        x = ctx.asarray(np.full((500, 500), np.nan), parts=2)
        assert np.isnan(float(x.sum()))
        float(x.map_blocks(abs).sum())
        with pytest.raises(ValueError, match="All-NaN"):
            np.nanargmax(x, axis=1).compute()
        ctx.client.run(lambda dask_worker: dask_worker.data.fast and dask_worker.data.evict())
        float(x.max())
    ours = [record.message for record in caplog.records if record.name == "mgdense"]
    causes = [
        "runs a map_blocks",
        "that a map_blocks function gave",
        "spilled",
    ]
    for message, cause in zip(ours, causes, strict=True):
        assert cause in message


def test_the_logger_reports_stores_and_checkpoints(context_for, caplog):
    ctx = context_for("cpu-cluster")
    with caplog.at_level(logging.INFO, "mgdense"):
        x = ctx.ones((40, 8), order="F").persist()
        z = x @ np.ones(8)
        for _ in range(4):
            assert float(z.sum()) == 320
        assert not steps_of(z.sum(), kind=work.Multiply)
        for _ in range(34):
            x = (x + 1).persist()
        for _ in range(50):
            x = x + 1
        assert float(x.max()) == 85
    ours = [record.message for record in caplog.records if record.name == "mgdense"]
    for message, event in zip(ours, ["third call", "cut the lineage", "long chain"], strict=True):
        assert event in message
