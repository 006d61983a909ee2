"""Iterative methods for the tests of loops. Each gives its step and its first state."""

import numpy as np

import mgdense as mg
from tests.helpers import sample

SIZE = 48


def definite(ctx, dtype, layout):
    values = sample((SIZE, SIZE))
    return ctx.asarray(values @ values.T / SIZE + np.eye(SIZE), dtype=dtype, **layout)


def vector(ctx, dtype, layout, size=SIZE):
    return ctx.asarray(1 + sample(size, seed=1) ** 2, dtype=dtype, parts=layout.get("parts"))


def power(ctx, dtype, layout):
    def step(x):
        return (y := step.matrix @ x) / mg.nrm2(y)

    step.matrix = definite(ctx, dtype, layout)
    return step, vector(ctx, dtype, layout)


def conjugate_gradients(ctx, dtype, layout):
    a, b = definite(ctx, dtype, layout), vector(ctx, dtype, layout)

    def step(state):
        x, r, p, size = state
        product = a @ p
        alpha = size / (p @ product)
        r = r - alpha * product
        return x + alpha * p, r, r + (r @ r / size) * p, r @ r

    return step, (0 * b, b, b, b @ b)


def sinkhorn(ctx, dtype, layout):
    kernel = np.exp(-abs(definite(ctx, dtype, layout))).persist()
    mass = vector(ctx, dtype, layout)

    def step(state):
        u = mass / (kernel @ state[1])
        return u, mass / (kernel.T @ u)

    return step, (mass, mass)


def descent(ctx, dtype, layout):
    x = ctx.asarray(sample((300, 7)), dtype=dtype, **layout)
    y = (vector(ctx, dtype, layout, 300) > 2).persist()

    def step(state):
        w, count, _ = state
        error, rate = mg.sigmoid(x @ w) - y, np.exp(-0.01 * count).astype(dtype) / 300
        return w - rate * (x.T @ error), count + 1, (error**2).mean()

    return step, (np.zeros(7, dtype), np.int64(0), ctx.zeros((), dtype=dtype))


def newton(ctx, dtype, layout):
    x = ctx.asarray(sample((300, 7)), dtype=dtype, **layout)
    y = (vector(ctx, dtype, layout, 300) > 2).persist()

    parts = layout.get("parts")

    def step(w):
        p = mg.sigmoid(x @ w)
        hessian = x.T @ (x * (p * (1 - p))[:, None]) + ctx.eye(7, dtype=dtype, parts=parts)
        return w - np.linalg.solve(hessian, x.T @ (p - y) + w)

    return step, ctx.zeros(7, dtype=dtype, parts=parts)


def nmf(ctx, dtype, layout):
    v = ctx.asarray(abs(sample((200, 12))), dtype=dtype, **layout)

    def step(state):
        w, h = state
        h = h * (w.T @ v) / (w.T @ w @ h + 1e-9)
        return w * (v @ h.T) / (w @ (h @ h.T) + 1e-9), h

    w = ctx.asarray(abs(sample((200, 3), seed=1)), dtype=dtype, parts=layout.get("parts"))
    return step, (w, abs(sample((3, 12), dtype, seed=2)))


def softmax(ctx, dtype, layout):
    x = ctx.asarray(sample((300, 7)), dtype=dtype, **layout)
    y = ctx.asarray(sample((300, 3), seed=1) > 0, dtype=dtype, parts=layout.get("parts"))

    def step(w):
        scores = np.exp(x @ w)
        return w - 0.001 * (x.T @ (scores / scores.sum(axis=1, keepdims=True) - y))

    return step, ctx.zeros((7, 3), dtype=dtype, partition="replicated")


def stencil(ctx, dtype, layout):
    def step(u):
        new = u.copy()
        new[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
        return new

    return step, ctx.asarray(sample((20, 16)), dtype=dtype, **layout)


METHODS = {
    x.__name__: x
    for x in (power, conjugate_gradients, sinkhorn, descent, newton, nmf, softmax, stencil)
}


def plain_loop(step, state, steps, until=None):
    items = state if isinstance(state, tuple) else (state,)
    ctx = mg.Context.of(next(x for x in items if isinstance(x, mg.Array)))

    def persisted(state):
        if not isinstance(state, tuple):
            return state.persist()
        given = (
            x if isinstance(x, mg.Array) else ctx.asarray(x, partition="replicated") for x in state
        )
        return mg.persist(*given)

    state, count = persisted(state), 0
    while count < steps and not (until and until(state)):
        state, count = persisted(step(state)), count + 1
    return state, count


def check_same(found, expected):
    pairs = zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]
    for ours, theirs in pairs:
        assert (ours.dtype, ours.partition, ours.parts) == (
            theirs.dtype,
            theirs.partition,
            theirs.parts,
        )
        np.testing.assert_array_equal(ours.compute(), theirs.compute())
