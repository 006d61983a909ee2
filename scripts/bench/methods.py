"""Iterative methods, each written once for mgdense, PyTorch and JAX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import mgdense as mg

State = tuple[Any, ...]
BATCH = 4096


class Library(NamedTuple):
    norm: Callable[[Any], Any]
    sigmoid: Callable[[Any], Any]
    solve: Callable[[Any, Any], Any]


OURS = Library(mg.nrm2, mg.sigmoid, np.linalg.solve)


class Method(NamedTuple):
    name: str
    steps: int
    step: Callable[[Library, State, State], State]
    """Takes the constants and the state."""
    constants: State
    state: State
    is_traceable: bool = True


def _power(xp: Library, constants: State, state: State) -> State:
    y = constants[0] @ state[0]
    return (y / xp.norm(y),)


def _cg(xp: Library, constants: State, state: State) -> State:
    x, r, p, size = state
    product = constants[0] @ p
    alpha = size / (p @ product)
    r = r - alpha * product
    following = r @ r
    return x + alpha * p, r, r + following / size * p, following


def _sinkhorn(xp: Library, constants: State, state: State) -> State:
    kernel, mass = constants
    u = mass / (kernel @ state[1])
    return u, mass / (kernel.T @ u)


def _minibatch(xp: Library, constants: State, state: State) -> State:
    (x, y), (w, start) = constants, state
    rows = x[start : start + BATCH]
    error = xp.sigmoid(rows @ w) - y[start : start + BATCH]
    return w - 1e-4 * (rows.T @ error), start + BATCH


def _nmf(xp: Library, constants: State, state: State) -> State:
    (v,), (w, h) = constants, state
    w = w * (v @ h.T) / (w @ (h @ h.T) + 1e-9)
    return w, h * (w.T @ v) / ((w.T @ w) @ h + 1e-9)


def _newton(xp: Library, constants: State, state: State) -> State:
    (x, y, eye), (w,) = constants, state
    p = xp.sigmoid(x @ w)
    hessian = x.T @ (x * (p * (1 - p))[:, None]) + eye
    return (w - xp.solve(hessian, x.T @ (p - y) + w),)


def square(ctx: mg.Context, size: int, dtype: str, partition: Any = "rows") -> list[Method]:
    values = ctx.random((size, size), seed=0, dtype=dtype, dist="uniform", partition=partition)
    ones = ctx.ones(size, dtype=dtype).persist()
    # A wide spectrum, so that 100 steps of conjugate gradients do not reach a residual of 0.
    spread = ctx.eye(size, dtype=dtype) * (1 + ctx.arange(size) ** 2 / size).astype(dtype)
    definite = ((values + values.T) / size**0.5 + spread).persist()
    kernel = np.exp(-values).persist()
    first = mg.persist(0 * ones, ones, ones, ones @ ones)
    return [
        Method("Power", 200, _power, (kernel,), (ones,)),
        Method("CG", 100, _cg, (definite,), first),
        Method("Sinkhorn", 100, _sinkhorn, (kernel, ones), (ones, ones)),
    ]


def tall(ctx: mg.Context, rows: int, dtype: str) -> list[Method]:
    x = ctx.random((rows, 200), seed=1, dtype=dtype).persist()
    y = (x[:, 0] + x[:, 1] * x[:, 2] > 0).astype(dtype).persist()
    w = ctx.zeros(200, dtype=dtype, partition="replicated").persist()
    left = ctx.random((rows, 20), seed=2, dtype=dtype, dist="uniform")
    right = ctx.random((20, 200), seed=3, dtype=dtype, dist="uniform", partition="replicated")
    return [
        Method("Minibatch", min(300, rows // BATCH), _minibatch, (x, y), (w, 0), False),
        Method("NMF", 10, _nmf, (abs(x).persist(),), mg.persist(left, right)),
        Method("Newton", 5, _newton, (x, y, ctx.eye(200, dtype=dtype)), (w,)),
    ]


def plainly(method: Method) -> State:
    state = method.state
    for _ in range(method.steps):
        state = mg.persist(*method.step(OURS, method.constants, state))
    return state


def by_loop(method: Method) -> State:
    def step(state: State) -> State:
        return method.step(OURS, method.constants, state)

    state: State = mg.loop(step, method.state, steps=method.steps)[0]
    return state
