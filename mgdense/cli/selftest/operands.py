"""The data that the operations work on, once in NumPy and once in blocks on every worker."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

import mgdense as mg

_ROWS, _LEAST_COLUMNS = 10_007, 37  # primes, so that blocks are uneven and end within a tile
_MOST_SECOND_PARTS = 4


class Layout(NamedTuple):
    partition: Literal["rows", "cols"]
    order: Literal["C", "F"]
    dtype: str

    def __str__(self) -> str:
        return f"{self.partition}, {self.order} order, {self.dtype}"


LAYOUTS = (Layout("rows", "C", "float32"), Layout("cols", "F", "float64"))


def _derived(make: Callable[[Operands], Any]) -> cached_property[Any]:
    """An operand that is made and stored at its first use, which the survey does not time."""
    return cached_property(lambda d: x.persist() if isinstance(x := make(d), mg.Array) else x)


def _scrambled(d: Operands, bound: int) -> Any:
    return (abs(d.v) * 2**26).astype(np.int64) % 1_000_000_007 * 48_271 % 2_147_483_647 % bound


def _positive_definite(d: Operands) -> Any:
    """Its eigenvalues are near 1, so that its determinant stays in range."""
    centred = d.x - 0.5
    values = np.asarray(centred.T @ centred) / (8 * len(d.x))
    return d.ctx.asarray(values + 0.875 * np.eye(len(values), dtype=values.dtype))


def _conditioned(d: Operands) -> Any:
    """The first two columns are so alike that the condition number is about `k`."""
    mixing = np.eye(len(d.w), dtype=d.x.dtype)
    mixing[:2, 1] = 1, 2 * d.k / (d.k**2 - 1)
    return (d.x - 0.5) @ mixing


@dataclass(frozen=True)
class Operands:
    ctx: mg.Context
    layout: Layout
    parts: int
    folder: Path | None
    x: Any
    """Tall and well conditioned, in `layout`, with a block on every worker."""
    holes: Any
    """`x` with some NaN and inf."""
    y: Any
    """Of the same shape, partitioned the other way."""
    b: Any
    """As many rows as `x` has columns."""
    v: Any
    """A value for each row of `x`, which depends on that row."""
    w: Any
    """A value for each column of `x`, always in NumPy."""
    k: int = field(default=8, kw_only=True)
    """A size that the shapes do not give, such as a count of results, queries or groups."""
    _made: dict[str, Any] = field(default_factory=dict, init=False)

    fractions = _derived(lambda d: abs(d.x) / 16 + 1 / 16)
    same = _derived(lambda d: d.x + 0)
    above_one = _derived(lambda d: abs(d.y) + 1)
    near_one = _derived(lambda d: (d.x - 0.5) / 64 + 1)
    integers = _derived(lambda d: (abs(d.y) * 2).astype(np.int32))
    gaps = _derived(lambda d: np.where(np.isfinite(d.holes), d.holes, np.nan))
    index = _derived(lambda d: _scrambled(d, len(d.x)))
    labels = _derived(lambda d: _scrambled(d, d.k))
    classes = _derived(lambda d: d.v > 1)
    edges = _derived(lambda d: np.linspace(-4, 4, 1025, dtype=d.x.dtype))
    square = _derived(_positive_definite)
    conditioned = _derived(_conditioned)
    graded = _derived(lambda d: (d.x - 0.5) / np.arange(1, len(d.w) + 1, dtype=d.x.dtype))
    clustered = _derived(lambda d: d.x + 4 * d.labels.astype(d.x.dtype)[:, None])
    twins = _derived(lambda d: np.concatenate([d.x, d.x[:99] + 0.01]))

    def once(self, name: str, make: Callable[[], Any]) -> Any:
        """What a row needs and should not be timed for, such as a fitted model or a file."""
        if name not in self._made:
            self._made[name] = make()
        return self._made[name]

    @property
    def like_x(self) -> dict[str, Any]:
        return {"partition": self.layout.partition, "order": self.layout.order, "parts": self.parts}

    @property
    def like_y(self) -> dict[str, Any]:
        """Few parts, or the tasks of an exchange would grow as the square of the workers."""
        other = "cols" if self.layout.partition == "rows" else "rows"
        return {"partition": other, "parts": min(self.parts, _MOST_SECOND_PARTS)}


def in_numpy(cpu: mg.Context, layout: Layout, n_workers: int, folder: Path | None) -> Operands:
    """float64 arrays, whose values the layout's type holds exactly."""
    rng, parts = np.random.default_rng(0), max(n_workers, 2)
    columns = max(_LEAST_COLUMNS, parts + 3)
    # Away from 0, so that no sum cancels to its own rounding.
    x, y = rng.normal(0.5, size=(2, max(_ROWS, 16 * columns), columns))
    b, w = rng.normal(size=(columns, 19)), rng.normal(size=columns)
    v = (x - 0.5) @ w / np.linalg.norm(w) + rng.normal(1, size=len(x))
    holes = x.copy()
    places = rng.choice(x.size, 900, replace=False)
    holes.flat[places] = rng.choice([np.nan, np.inf, -np.inf], len(places))
    rounded = (a.astype(layout.dtype).astype(np.float64) for a in (x, holes, y, b, v, w))
    return Operands(cpu, layout, parts, folder, *rounded)


def on_workers(ctx: mg.Context, host: Operands) -> Operands:
    def sent(values: Any, **layout: Any) -> mg.Array:
        return ctx.asarray(values.astype(host.layout.dtype), **layout)

    return replace(
        host,
        ctx=ctx,
        x=sent(host.x, **host.like_x),
        holes=sent(host.holes, **host.like_x),
        y=sent(host.y, **host.like_y),
        b=sent(host.b, **host.like_y),
        v=sent(host.v, parts=host.parts),
        w=host.w.astype(host.layout.dtype),
    )
