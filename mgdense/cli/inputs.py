"""Opens the files that a command reads."""

from __future__ import annotations

import argparse
from pathlib import Path

import mgdense as mg


def read(ctx: mg.Context, path: Path, args: argparse.Namespace) -> mg.Array:
    x = ctx.read(path)
    if not x.ndim:
        raise mg.ShapeError(f"{path} holds a single number, not a matrix or a vector")
    return x


def as_matrix(x: mg.Array) -> mg.Array:
    return x if x.ndim == 2 else x[:, None]


def names_of(x: mg.Array) -> list[str]:
    return list(x.columns or map(str, range(x.shape[1])))
