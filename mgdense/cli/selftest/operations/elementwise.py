"""Rows that make arrays, fetch them, or work on each element."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from scipy import special

import mgdense as mg
from mgdense.cli.selftest.operands import Operands
from mgdense.cli.selftest.operations.row import (
    EXACT,
    ROUNDED,
    Operation,
    applied,
    timed,
)

_UFUNCS_BY_OPERANDS = {
    "x": (
        "absolute arcsinh arctan cbrt ceil conjugate cos cosh deg2rad degrees exp exp2 expm1 fabs "
        "floor frexp modf negative positive rad2deg radians reciprocal rint sign signbit sin sinh "
        "square tanh trunc"
    ),
    "fractions": "arccos arcsin arctanh log log10 log1p log2 sqrt tan",
    "above_one": "arccosh",
    "holes": "isfinite isinf isnan",
    "x y": (
        "add arctan2 copysign divide equal fmax fmin greater greater_equal heaviside hypot less "
        "less_equal logaddexp logaddexp2 logical_and logical_or logical_xor maximum minimum "
        "multiply nextafter not_equal subtract"
    ),
    "x above_one": "divmod floor_divide fmod remainder",
    "above_one x": "float_power power",
    "x integers": "ldexp",
    "integers": "bitwise_count invert logical_not",
    "integers integers": "bitwise_and bitwise_or bitwise_xor gcd lcm left_shift right_shift",
}
UFUNCS = {name: key for key, names in _UFUNCS_BY_OPERANDS.items() for name in names.split()}
"""The names of each ufunc's operands."""


def _random(dist: Any, d: Operands) -> Any:
    """The reference is the NumPy back end's, on the client: NumPy has no generator by position."""
    return d.ctx.random(d.x.shape, seed=7, dist=dist, dtype=d.layout.dtype, **d.like_x)


def _full(d: Operands) -> Any:
    return d.ctx.full(d.x.shape, 2.5, dtype=d.layout.dtype, **d.like_x).persist()


def _larger(x: Any, y: Any) -> Any:
    return np.maximum(x, y).max(axis=1, keepdims=True)


def _diagonals(d: Operands) -> Any:
    return np.diag(d.x, -5), np.triu(d.x, -99), np.diag(d.v[:99], 1), np.outer(d.v, d.w)


def _made(name: str, *args: Any) -> Operation:
    return timed(
        f"Context.{name}",
        EXACT,
        lambda d: getattr(d.ctx, name)(d.x.shape, *args, dtype=d.layout.dtype),
        lambda d: getattr(np, name)(d.x.shape, *args, dtype=d.layout.dtype),
    )


def _copied_to_numpy(d: Operands) -> Any:
    np.copyto(target := d.once("target", lambda: np.empty(d.x.shape, d.x.dtype)), d.x)
    return target


# fmt: off
FAMILIES: dict[str, list[Operation]] = {
    "creation": [
        Operation("asarray", EXACT, lambda d: d.x),
        Operation("full", EXACT, _full, lambda d: np.full(d.x.shape, 2.5)),
        Operation("normal random", ROUNDED, partial(_random, "normal"), covers="Context.random"),
        Operation("uniform random", ROUNDED, partial(_random, "uniform"), covers="Context.random"),
        _made("zeros"),
        _made("ones"),
        _made("full", 2.5),
        timed("Context.asarray", EXACT, lambda d: d.ctx.asarray(d.once("on the host", d.x.compute)),
              lambda d: d.x),
        timed("Context.arange", EXACT, lambda d: d.ctx.arange(d.x.size),
              lambda d: np.arange(d.x.size)),
        timed("Context.eye", EXACT, lambda d: d.ctx.eye(len(d.x), len(d.w), dtype=d.layout.dtype),
              lambda d: np.eye(*d.x.shape)),
        timed("Context.permutation", EXACT, lambda d: d.ctx.permutation(len(d.x), seed=1)),
        timed("np.zeros_like", EXACT, lambda d: np.zeros_like(d.x)),
        timed("np.ones_like", EXACT, lambda d: np.ones_like(d.x)),
        timed("np.full_like", EXACT, lambda d: np.full_like(d.x, 2.5)),
    ],
    "evaluation": [
        timed("Array.compute", EXACT, lambda d: d.x.compute(), lambda d: d.x),
        timed("Array.item Array.__float__ Array.__int__ Array.__bool__ Array.__index__", EXACT,
              lambda d: d.x[5, 0].item()),
        timed("mg.compute", ROUNDED, lambda d: mg.compute(d.x.mean(axis=0), d.x.var(axis=0))),
        timed("mg.persist", ROUNDED, lambda d: mg.persist(d.x.mean(axis=1), d.x.var(axis=1))),
        timed("np.copyto", EXACT, _copied_to_numpy),
        timed("Array.__dlpack__ Array.to_cupy", EXACT,
              lambda d: d.x.__dlpack__() is not None),
        timed("Array.to_dask", EXACT, lambda d: d.x.to_dask().shape, lambda d: d.x.shape),
        timed("Array.__str__ Array._repr_html_", EXACT, lambda d: str(d.x).count("[")),
        timed("Array.__iter__", EXACT, lambda d: tuple(d.x[:3])),
        timed("Array.__contains__", EXACT, lambda d: 99.0 in d.x),
    ],
    "elementwise": [
        Operation("functions", ROUNDED, lambda d: np.exp(-d.x) + np.sqrt(abs(d.x)) * np.sin(d.x)),
        Operation("broadcasts", ROUNDED, lambda d: (d.x - d.w) * d.v[:, None],
                  covers="Array.__sub__ Array.__mul__"),
        Operation("two layouts", EXACT, lambda d: np.where(d.x > d.y, d.x, d.y), covers="np.where"),
        Operation("integers", EXACT, lambda d: (d.x * 64).astype(np.int32) // 3),
        Operation("map_blocks", EXACT, lambda d: d.x.map_blocks(np.negative), lambda d: -d.x,
                  covers="Array.map_blocks"),
        Operation("arange and eye", EXACT,
                  lambda d: d.ctx.eye(len(d.x), len(d.w), 1, **d.like_x) * d.ctx.arange(len(d.w)),
                  lambda d: np.eye(len(d.x), len(d.w), 1) * np.arange(len(d.w))),
        Operation("diagonals and outer", ROUNDED, _diagonals),
        Operation("roll and stack", EXACT, lambda d: np.stack([np.roll(d.x, 99)[:, 1], d.v], 1)),
        Operation("map_rows", EXACT, lambda d: d.x.map_rows(_larger, d.y, width=1),
                  lambda d: _larger(d.x, d.y)),
        timed("Array.persist", ROUNDED, lambda d: 2 * d.x + d.y, detail="2 * x + y"),
        timed("Array.map_rows", EXACT, lambda d: d.x.map_rows(np.maximum, d.y, width=len(d.w)),
              lambda d: np.maximum(d.x, d.y)),
        timed("mg.sigmoid", ROUNDED, lambda d: mg.sigmoid(d.x), lambda d: special.expit(d.x)),
        timed("Array.clip np.clip", EXACT, lambda d: d.x.clip(0, 1)),
        timed("Array.round Array.__round__ np.round np.around", EXACT, lambda d: d.x.round()),
        timed("Array.astype np.astype", EXACT, lambda d: d.x.astype(np.int32)),
        timed("np.nan_to_num", EXACT, lambda d: np.nan_to_num(d.holes, posinf=9, neginf=-9)),
        timed("np.isclose", EXACT, lambda d: np.isclose(d.x, d.y)),
        timed("np.isposinf", EXACT, lambda d: np.isposinf(d.holes)),
        timed("np.isneginf", EXACT, lambda d: np.isneginf(d.holes)),
        timed("np.diag", EXACT, lambda d: np.diag(d.square[0])),
        timed("np.diagonal", EXACT, lambda d: np.diagonal(d.square)),
        timed("np.triu", EXACT, lambda d: np.triu(d.x)),
        timed("np.tril", EXACT, lambda d: np.tril(d.x)),
        timed("np.outer", ROUNDED, lambda d: np.outer(d.v, d.w)),
    ],
    "ufuncs": [
        *(timed(f"np.{x}", ROUNDED, applied(getattr(np, x), UFUNCS[x])) for x in UFUNCS),
        timed("np.spacing", ROUNDED, lambda d: np.spacing(d.x),
              lambda d: np.spacing(d.x.astype(d.layout.dtype, copy=False))),
    ],
}
# fmt: on
