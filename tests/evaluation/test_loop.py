"""`mg.loop` gives the bits of the same loop written with `mg.persist`."""

import weakref
from collections import namedtuple

import numpy as np
import pytest

import mgdense as mg
from tests.helpers import check, sample
from tests.methods import METHODS, check_same, plain_loop

each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
LAYOUTS = {"one": {"parts": 1}, "rows": {"parts": 3}, "cols": {"parts": 2, "partition": "cols"}}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@each_method
@each_layout
def test_the_bits_are_those_of_the_plain_loop(ctx, method, layout):
    step, state = method(ctx, np.float32, layout)
    found, count = mg.loop(step, state, steps=37)
    assert count == 37
    check_same(found, plain_loop(step, state, 37)[0])


@each_method
def test_small_values_that_stay_beside_a_block_keep_those_bits(ctx, tune, method):
    tune(ctx, resident_devices=("cuda", "cpu"))
    step, state = method(ctx, np.float64, {"parts": 1})
    expected = plain_loop(step, state, 5)[0]
    for _ in range(3):  # a GPU runs a step, records it, and then replays it from the start
        check_same(mg.loop(step, state, steps=5)[0], expected)


def test_power_iteration_finds_numpys_eigenvector(ctx):
    step, state = METHODS["power"](ctx, np.float64, {})
    matrix = step.matrix.compute()
    found = mg.loop(step, state, steps=400)[0].compute()
    check(abs(found @ np.linalg.eigh(matrix)[1][:, -1]), np.float64(1), scale=1e6)


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("limit", [0, 1, 2, 5, 20, 41, 99])
def test_until_is_tested_before_each_step(ctx, parts, limit):
    def step(state):
        return state[0] + state[1], state[1] * 1

    def until(state):
        return state[0].max() >= limit

    start = ctx.zeros((7, 3), parts=parts), ctx.ones(3, parts=1)
    (total, _), count = mg.loop(step, start, steps=60, until=until)
    assert count == min(limit, 60)
    check(total, np.full((7, 3), float(count)))
    check(start[0], np.zeros((7, 3)))


def test_the_step_is_traced_and_not_called_each_time(ctx):
    calls, x = [], ctx.asarray(sample(), parts=2)
    found, count = mg.loop(lambda x: calls.append(0) or x / 2, x, steps=50)
    assert len(calls) == 1
    check(found, sample() / 2.0**count, exact=True)
    assert "Steps: none" in found.explain()


def test_no_steps_give_the_state_persisted(ctx):
    (x, n), count = mg.loop(lambda state: state, (ctx.ones(4) * 2, 3), steps=0)
    assert (count, n.item(), x.compute().tolist()) == (0, 3, [2] * 4)


def test_numbers_take_the_types_that_the_step_needs(ctx):
    def step(state):
        x, rate, _, count, seconds = state
        return x * rate, rate / 2, mg.nrm2(x), count + 1, np.float64(2) * seconds

    state = ctx.ones(9, dtype="float32"), 1.0, 0, 0, np.float64(0.1)
    (x, rate, norm, count, seconds), _ = mg.loop(step, state, steps=3)
    check(x, np.full(9, 0.125, np.float32))
    check(rate, np.float32(0.125))
    check(norm, np.float32(1.5))
    check(count, np.int64(3))
    check(seconds, np.float64(0.8))


def test_a_float_that_widens_no_array_keeps_its_digits(cpu):
    first = cpu.ones(4, dtype="float32"), 0.5, 1e9 + 1
    state, count = mg.loop(
        lambda s: (s[0] * s[1], s[1], s[2] + 1), first, steps=9, until=lambda s: s[2] > 1e9 + 2
    )
    assert (count, state[0].dtype, float(state[2])) == (2, np.float32, 1e9 + 3)


@pytest.mark.parametrize("flag", [True, False])
def test_until_may_read_a_constant_that_the_step_returns(ctx, flag):
    first = ctx.ones(4).persist(), False
    state, count = mg.loop(lambda s: (s[0] * 2, flag), first, steps=5, until=lambda s: s[1])
    assert count == (1 if flag else 5)
    check(state[0], np.full(4, 2.0**count))
    same = mg.loop(lambda s: (s[0], flag), first, steps=5, until=lambda s: s[1])
    assert same[1] == count


def test_a_loop_keeps_nothing_alive(cpu):
    step, state = METHODS["power"](cpu, np.float64, {})
    block = weakref.ref(step.matrix._node.op.blocks[0])
    mg.loop(step, state, steps=5, until=lambda x: x.max() > 1)
    del step.matrix
    assert block() is None


def test_parts_of_the_state_may_pass_through_swap_or_be_constant(ctx):
    a, b = (ctx.asarray(sample(seed=n), parts=1 + n) for n in range(2))
    other, state = ctx.asarray(sample(seed=2), parts=1), (a, a, a, b, sample(9), 0.0)

    def step(state):
        x, y, _, same, w, _ = state
        return y, (total := x + y), other, same, w, total.sum()

    for steps in (1, 2, 25):
        check_same(mg.loop(step, state, steps=steps)[0], plain_loop(step, state, steps)[0])


def test_a_step_may_persist_update_and_be_long(ctx):
    def step(x):
        x = x.copy()
        y = (x @ x.T).persist()
        x += y[:, :9] / (1 + mg.nrm2(y))
        x[1:3] = 0.5
        for _ in range(70):
            x = (x + 1) / 2
        return x.persist()

    x = ctx.asarray(sample(), parts=2)
    check_same(mg.loop(step, x, steps=4)[0], plain_loop(step, x, 4)[0])


def test_a_step_may_read_slices_of_its_state_and_of_constants(ctx):
    data = ctx.asarray(sample((400, 9)), parts=2)

    def step(w):
        rows = data[210:250]
        return w - 0.01 * (rows.T @ (rows @ w)) + w[2:3]

    w = ctx.asarray(sample(9), parts=1)
    check_same(mg.loop(step, w, steps=20)[0], plain_loop(step, w, 20)[0])


def test_layouts_that_change_at_each_step_are_followed(ctx):
    x = ctx.asarray(sample((6, 6)), parts=2)
    found, _ = mg.loop(lambda x: x.T + 1, x, steps=7)
    check(found, sample((6, 6)).T + 7)


def test_names_and_named_tuples_are_kept(ctx):
    State = namedtuple("State", "table count")
    table = ctx.asarray(sample((4, 2))).with_columns(["a", "b"])
    found, _ = mg.loop(lambda s: State(s.table * 2, s.count + 1), State(table, 0), steps=2)
    assert (found.table.columns, found.count.item()) == (("a", "b"), 2)


def test_large_numpy_arrays_work_as_state_and_as_constants(ctx, tune):
    tune(ctx, small_bytes=256)
    factor = np.eye(9) / 2
    (x, y), _ = mg.loop(
        lambda s: (s[0] @ factor, s[1] + s[0]), (ctx.ones((23, 9)), sample()), steps=3
    )
    check(x, np.full((23, 9), 1 / 8))
    check(y, sample() + 1.75)


def test_a_users_function_is_run_in_each_step(ctx):
    shift = ctx.ones((23, 9)).map_blocks(lambda block: 2 * block)
    found, count = mg.loop(lambda x: x.map_blocks(abs) - shift, ctx.asarray(sample()), steps=3)
    check(found, abs(abs(abs(sample()) - 2) - 2) - 2)
    assert count == 3


def test_a_constant_from_a_users_function_is_made_once(ctx):
    calls, shift = [], ctx.ones((23, 9)).map_blocks(lambda block: 2 * block)
    found, _ = mg.loop(lambda x: calls.append(0) or x + shift, ctx.zeros((23, 9)), steps=30)
    check(found, np.full((23, 9), 60.0))
    assert len(calls) <= 3


@pytest.mark.parametrize("source", ["file", "host"])
def test_the_matrix_may_lie_in_a_file_or_in_host_memory(ctx, tmp_path, source):
    np.save(path := tmp_path / "x.npy", sample((60, 9)))
    x = ctx.read(path, parts=3)
    x = x if source == "file" else x.persist(where="host")

    def step(w):
        return (v := x.T @ (x @ w)) / mg.nrm2(v)

    check_same(mg.loop(step, ctx.ones(9), steps=20)[0], plain_loop(step, ctx.ones(9), 20)[0])
    if source == "file":
        np.save(path, sample((60, 9), seed=1))
        with pytest.raises(mg.InvalidDataError, match="read it again"):
            mg.loop(step, ctx.ones(9), steps=20)


def test_an_error_in_a_step_is_raised_and_the_context_goes_on(ctx):
    def step(state):
        return state[0] - ctx.eye(3), np.linalg.solve(state[0], np.ones(3))

    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        mg.loop(step, (4 * ctx.eye(3), np.zeros(3)), steps=9)
    check(mg.loop(step, (4 * ctx.eye(3), np.zeros(3)), steps=3)[0][1], np.full(3, 0.5))


@pytest.mark.parametrize(
    "needs_value",
    [
        lambda x: x * float(x.sum()),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x + x[x > 0].sum(),
        lambda x: x + x.compute(),
        lambda x: x + x[x.argmax()],
        lambda x: x[x.astype(int)],
        lambda x: x + np.unique(x).sum(),
    ],
)
@pytest.mark.parametrize("steps", [0, 5])
def test_a_call_that_needs_a_value_says_what_to_write(cpu, needs_value, steps):
    with pytest.raises(TypeError, match=r"np\.where.*until="):
        mg.loop(needs_value, cpu.ones(4), steps=steps)
    with pytest.raises(TypeError, match=r"np\.where.*until="):
        mg.loop(abs, cpu.ones(4), steps=steps, until=lambda x: needs_value(x).any())


def test_values_that_do_not_depend_on_the_state_can_be_asked_for(cpu):
    b = cpu.asarray([3.0, 4.0])
    check(mg.loop(lambda x: x + float(mg.nrm2(b)), cpu.zeros(2), steps=2)[0], [10.0, 10.0])


@pytest.mark.parametrize(
    ("error", "match", "options"),
    [
        (mg.ShapeError, r"\(4,\) into \(2,\)", {"step": lambda x: x[:2]}),
        (TypeError, r"float64 into float32.*astype", {"step": lambda x: x.astype("float32")}),
        (TypeError, "got a tuple of 2", {"step": lambda x: (x, x)}),
        (TypeError, "got NoneType", {"step": lambda x: None}),
        (TypeError, "functions of the state", {"step": 3}),
        (TypeError, "boolean scalar Array, got an Array of shape", {"until": lambda x: x > 0}),
        (TypeError, "boolean scalar Array, got bool", {"until": lambda x: True}),
        (TypeError, "must be an Array.*got ndarray", {"state": np.ones(4)}),
        (ValueError, "steps must be.*got -1", {"steps": -1}),
        (ValueError, r"steps must be.*got 2\.0", {"steps": 2.0}),
        (TypeError, "inside another's step", {"step": lambda x: mg.loop(abs, x, steps=2)[0]}),
    ],
)
def test_bad_arguments_are_refused(cpu, error, match, options):
    with pytest.raises(error, match=match):
        mg.loop(**{"step": abs, "state": cpu.ones(4), "steps": 3} | options)


def test_an_array_from_inside_the_step_has_no_value_outside(cpu):
    seen = []
    mg.loop(lambda x: seen.append(x + 1) or x, cpu.ones(4), steps=2)
    with pytest.raises(TypeError, match="make it a part of the state"):
        seen[0].compute()


@pytest.mark.parametrize("function", ["step", "until"])
@pytest.mark.parametrize(
    "update",
    [
        lambda total, w: total.__iadd__(w),
        lambda total, w: total.__iadd__(1),
        lambda total, w: total.fill(2),
        lambda total, w: total.__setitem__(slice(2), w[:2]),
        lambda total, w: np.add(w, 1, out=total),
    ],
)
def test_an_update_of_an_array_from_outside_is_refused(cpu, function, update):
    total = cpu.zeros(5)

    def updating(w):
        update(total, w)
        return w if function == "step" else w[0] > 9

    with pytest.raises(TypeError, match=r"shape \(5,\) from outside the step"):
        mg.loop(**{"step": lambda w: w, function: updating}, state=cpu.ones(5), steps=3)
    total += 1
    check(total, np.ones(5))
