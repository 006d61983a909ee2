"""Rows that select, update or rearrange."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli.selftest.operands import Operands
from mgdense.cli.selftest.operations.row import (
    EXACT,
    ROUNDED,
    Operation,
    timed,
)


def _listed_rows(d: Operands) -> Any:
    return d.x[np.random.default_rng(1).integers(len(d.x), size=d.parts + 20)]


def _assigned(d: Operands) -> Any:
    z = d.x.copy()
    z[3:-3, 1:-1] = d.y[3:-3, 1:-1]
    z[z < 0] = 0
    return z


def _through_an_index(d: Operands) -> Any:
    index, z = (d.v * 2**20).astype(np.int64) % len(d.x), d.x.copy()
    z[index] = d.y
    return z, d.x[index]


def _from_host_memory(d: Operands) -> Any:
    x = d.x.persist(where="host")
    return x.sum(axis=0), x.T @ x, x[::7], x.persist(where="gpu")


def _updated(update: Any, d: Operands) -> Any:
    """Updates a copy of `x`, so that each call does the same work."""
    update(z := d.x.copy(), d)
    return z


def _update(covers: str, update: Any, numpy: Any = None, detail: str = "") -> Operation:
    return timed(covers, ROUNDED, partial(_updated, update), numpy, detail)


# fmt: off
FAMILIES: dict[str, list[Operation]] = {
    "indexing and updates": [
        Operation("slices", EXACT, lambda d: d.x[::-3, 1::2], covers="Array.__getitem__"),
        Operation("listed rows", EXACT, _listed_rows),
        Operation("assignment", EXACT, _assigned),
        Operation("gather and scatter", EXACT, _through_an_index),
        Operation("shuffle", EXACT, lambda d: mg.shuffle(d.x, seed=1),
                  lambda d: d.x[mg.Context(device="cpu").permutation(len(d.x), seed=1).compute()],
                  covers="mg.shuffle"),
        Operation("reshape", EXACT, lambda d: d.y.reshape(len(d.w), -1).ravel("F")),
        Operation("axpy", ROUNDED, partial(_updated, lambda z, d: z.axpy(2, d.x, z)),
                  lambda d: 3 * d.x),
        timed("Array.__getitem__", ROUNDED, lambda d: d.x[:, 3] + 1, detail="column"),
        timed("Array.__getitem__", EXACT, lambda d: d.x[d.index], detail="index"),
        timed("Array.__getitem__", EXACT, lambda d: d.x[np.arange(d.k) * 3 // 2], detail="list"),
        timed("Array.take np.take", EXACT, lambda d: d.x.take([7, 2, 3], axis=1)),
        timed("Array.col_slice Array.col_ref", ROUNDED, lambda d: d.x.col_slice(2, 9) + 1,
              lambda d: d.x[:, 2:9] + 1),
        timed("Array.T Array.transpose np.transpose", ROUNDED, lambda d: d.square.T + d.square),
        timed("Array.reshape np.reshape", ROUNDED, lambda d: d.x.reshape(len(d.w), -1) + 1),
        timed("Array.ravel Array.flatten np.ravel", EXACT, lambda d: d.x.ravel("F")),
        timed("np.roll", EXACT, lambda d: np.roll(d.x, 99, axis=0)),
        _update("Array.__setitem__", lambda z, d: z.__setitem__(np.s_[3:-3], d.y[3:-3]),
                detail="slice"),
        _update("Array.__setitem__", lambda z, d: z.__setitem__(z < 0, 0), detail="mask"),
        _update("Array.__setitem__", lambda z, d: z.__setitem__(d.index, 0), detail="index"),
        _update("Array.__iadd__", lambda z, d: z.__iadd__(d.y)),
        _update("Array.fill", lambda z, d: z.fill(2)),
        _update("Array.ax", lambda z, d: z.ax(2, d.y), lambda d: 2 * d.y),
        _update("Array.axpy", lambda z, d: z.axpy(2, d.y, z), lambda d: 2 * d.y + d.x),
        _update("Array.assign", lambda z, d: z.assign(np.multiply, z, d.y), lambda d: d.x * d.y),
        _update("Array.copy_from", lambda z, d: z.copy_from(d.y), lambda d: d.y),
        timed("Array.copy Array.__copy__ Array.__deepcopy__ np.copy", EXACT, lambda d: d.x.copy()),
    ],
    "repartition": [
        Operation("the other way", EXACT, lambda d: d.x.repartition(**d.like_y).persist(),
                  lambda d: d.x),
        Operation("other parts", EXACT, lambda d: d.x.repartition(parts=d.parts + 1).persist(),
                  lambda d: d.x),
        Operation("host memory", ROUNDED, _from_host_memory,
                  lambda d: (d.x.sum(axis=0), d.x.T @ d.x, d.x[::7], d.x)),
        Operation("concatenate", EXACT, lambda d: np.concatenate([d.x, d.y]),
                  covers="mg.concatenate np.concatenate np.vstack"),
        timed("Array.repartition", EXACT, lambda d: d.x.repartition(order="F"), lambda d: d.x),
        timed("Array.persist", EXACT, lambda d: d.x.persist(where="host")[:1], lambda d: d.x[:1],
              "host"),
        timed("np.hstack", EXACT, lambda d: np.hstack([d.x, d.y])),
        timed("np.stack np.column_stack", EXACT, lambda d: np.stack([d.v, d.v], 1)),
    ],
}
# fmt: on
