"""Rows that reduce arrays, test their values, or keep a part of them."""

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
    applied,
    timed,
)

_EVERY_AXIS = (None, 0, 1)
REDUCTIONS: dict[str, tuple[str, tuple[int | None, ...]]] = {
    **dict.fromkeys(("sum", "var", "max", "argmax"), ("x", _EVERY_AXIS)),
    **dict.fromkeys(("mean", "std", "min", "argmin", "count_nonzero"), ("x", (0,))),
    **dict.fromkeys(("any", "all"), ("x", (1,))),
    **dict.fromkeys(("nansum", "nanmean", "nanvar", "nanstd"), ("gaps", (0,))),
    **dict.fromkeys(("nanmin", "nanmax", "nanargmin", "nanargmax"), ("gaps", (0,))),
    **dict.fromkeys(("prod", "nanprod"), ("near_one", (1,))),
}
"""The name of each reduction's operand, and the axes that are timed."""


def _moments(axis: int | None, d: Operands) -> Any:
    return d.x.sum(axis=axis), d.x.std(axis=axis)


def _extremes(axis: int | None, d: Operands) -> Any:
    return d.x.min(axis=axis), d.x.argmax(axis=axis)


def _validity(d: Operands) -> Any:
    report = mg.validate(d.holes)
    return report.nan, report.posinf, report.neginf, np.array(report.first)


def _numpy_validity(d: Operands) -> Any:
    counts = (test(d.holes).sum() for test in (np.isnan, np.isposinf, np.isneginf))
    return *counts, np.argwhere(~np.isfinite(d.holes))[0]


def _reductions() -> list[Operation]:
    rows = []
    for name, (operand, axes) in REDUCTIONS.items():
        covers = f"np.{name}" + f" Array.{name}" * hasattr(mg.Array, name)
        covers += f" np.a{name}" * (name in ("min", "max"))
        for axis in axes:
            ours = applied(getattr(np, name), operand, axis=axis)
            rows.append(timed(covers, ROUNDED, ours, detail=f"axis {axis}"))
    return rows


def _compared(testing: Any, d: Operands) -> Any:
    testing.assert_allclose(d.x, d.same)
    return True


# fmt: off
FAMILIES: dict[str, list[Operation]] = {
    "reductions": [
        *(
            Operation(f"{name}, axis {axis}", tolerance, partial(call, axis))
            for name, tolerance, call in [
                ("sum and std", ROUNDED, _moments), ("min and argmax", EXACT, _extremes)
            ]
            for axis in (None, 0, 1)
        ),
        *_reductions(),
        timed("np.average", ROUNDED, lambda d: np.average(d.x, axis=0, weights=abs(d.v))),
        timed("np.trace", ROUNDED, lambda d: np.trace(d.square)),
        timed("mg.map_reduce", ROUNDED, lambda d: mg.map_reduce(np.multiply, "max", d.x, d.y),
              lambda d: (d.x * d.y).max()),
    ],
    "norms and validity": [
        Operation("vdot", ROUNDED, lambda d: mg.vdot(d.x, d.y), lambda d: np.vdot(d.x, d.y),
                  covers="mg.vdot np.vdot"),
        Operation("norms", ROUNDED, lambda d: (mg.nrm1(d.x), mg.nrm2(d.x), mg.nrm_max(d.x)),
                  lambda d: (abs(d.x).sum(), np.linalg.norm(d.x), abs(d.x).max())),
        Operation("validate", EXACT, _validity, _numpy_validity, covers="mg.validate"),
        timed("mg.dot", ROUNDED, lambda d: mg.dot(d.v, d.v), lambda d: d.v @ d.v),
        timed("mg.squared_norm", ROUNDED, lambda d: mg.squared_norm(d.x),
              lambda d: np.vdot(d.x, d.x)),
        timed("mg.nrm1", ROUNDED, lambda d: mg.nrm1(d.x), lambda d: abs(d.x).sum()),
        timed("mg.nrm2", ROUNDED, lambda d: mg.nrm2(d.x), lambda d: np.linalg.norm(d.x)),
        timed("mg.nrm_max", EXACT, lambda d: mg.nrm_max(d.x), lambda d: abs(d.x).max()),
        timed("np.linalg.norm", ROUNDED, lambda d: np.linalg.norm(d.x, axis=1)),
        timed("mg.all_of", EXACT, lambda d: mg.all_of(d.x, lambda x: x < 99),
              lambda d: (d.x < 99).all()),
        timed("mg.any_of", EXACT, lambda d: mg.any_of(d.x, lambda x: x > 99),
              lambda d: (d.x > 99).any()),
        timed("mg.none_of", EXACT, lambda d: mg.none_of(d.x, lambda x: x > 99),
              lambda d: ~(d.x > 99).any()),
        timed("mg.all_finite", EXACT, lambda d: mg.all_finite(d.x),
              lambda d: np.isfinite(d.x).all()),
        timed("np.allclose", EXACT, lambda d: np.allclose(d.x, d.same)),
        timed("np.array_equal", EXACT, lambda d: np.array_equal(d.x, d.same)),
        timed("testing.assert_allclose", EXACT, partial(_compared, mg.testing),
              partial(_compared, np.testing)),
    ],
    "compaction": [
        Operation("drop_nonfinite", EXACT, lambda d: mg.drop_nonfinite(d.holes),
                  lambda d: d.holes[np.isfinite(d.holes).all(axis=1)], covers="mg.drop_nonfinite"),
        Operation("copy_if", EXACT, lambda d: mg.copy_if(d.x, lambda x: x > 1),
                  lambda d: d.x[d.x > 1], covers="mg.copy_if"),
        timed("mg.remove_if", EXACT, lambda d: mg.remove_if(d.x, lambda x: x > 1),
              lambda d: d.x[d.x <= 1]),
        timed("mg.compress", EXACT, lambda d: mg.compress(d.v > 1, d.x), lambda d: d.x[d.v > 1]),
        timed("mg.flatnonzero np.flatnonzero", EXACT, lambda d: np.flatnonzero(d.x > 2)),
        timed("np.nonzero Array.nonzero", EXACT, lambda d: np.nonzero(d.x > 2)),
        timed("np.argwhere", EXACT, lambda d: np.argwhere(d.x > 2)),
    ],
}
# fmt: on
