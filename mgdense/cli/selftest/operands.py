"""The data that the self-test works on, once in NumPy and once in blocks on every worker."""

from __future__ import annotations

from dataclasses import dataclass, replace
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
