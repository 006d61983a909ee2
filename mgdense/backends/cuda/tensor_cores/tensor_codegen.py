"""Specializes `split.cu` and `tensor_product.cu` for their operands and epilogue."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from mgdense.backends.cuda.jit.codegen import THREADS, Access, Kernel, ceil_div, in_namespace
from mgdense.expr.elementwise import CAST
from mgdense.expr.formula import Formula, Fused
from mgdense.expr.reducers import Reducer

TILE, RUN, SHALLOW = 128, 64, 16
_PLANE_BYTES, _SCALES_BYTES = 2 * TILE * RUN, 8 * TILE
_STAGE_BYTES = 2 * (2 * _PLANE_BYTES + _SCALES_BYTES)
_GUARD_BYTES = 4096  # and the barriers
_MOST_STAGES = 3


def stages_in(shared_bytes: int) -> int:
    return min(_MOST_STAGES, (shared_bytes - _GUARD_BYTES) // _STAGE_BYTES)


def planes(formula: Formula) -> int:
    """How many float16 parts a value needs: one if it was half-precision or bool, else two."""
    name, args, _ = formula.instructions[formula.outputs[0]]
    return 1 if name == CAST and formula.instructions[args[0]].dtype.itemsize <= 2 else 2


def packed_bytes(values: Fused, lines: int, depth: int) -> int:
    tiles = ceil_div(lines, TILE) * ceil_div(depth, RUN)
    return tiles * (planes(values.formula) * _PLANE_BYTES + _SCALES_BYTES)


class SideType(NamedTuple):
    """What a kernel knows of an operand: the arguments of `Side` in `split.cuh`."""

    formula: Formula
    accesses: tuple[Access, ...]
    deep: bool
    whole_packs: bool
    ahead: bool
    """Whether `split.cu` has packed its tiles."""

    def definition(self, name: str) -> str:
        (code, (output,)), formula = self.formula, self.formula
        if divides := code[output].name == "divide":
            formula = Formula(code, (output, *code[output].args))
        arguments = f"{self.deep:d}, {self.whole_packs:d}, {planes(formula)}, {divides:d}"
        side = f"typedef Side<{name}::Formula, {arguments}> {name.title()};"
        return "\n".join(('#include "split.cuh"', in_namespace(name, formula, self.accesses), side))


class EpilogueType(NamedTuple):
    """What a kernel knows of an epilogue. It stores to `output`, or else reduces."""

    formula: Formula
    accesses: tuple[Access, ...]
    whole_packs: bool
    output: Access | None
    reducers: tuple[Reducer, ...] = ()
    by_rows: bool = False


@lru_cache(maxsize=256)
def split_kernel(side_type: SideType) -> Kernel:
    return Kernel("split", definitions=(side_type.definition("left"),))


@lru_cache(maxsize=256)
def product_kernel(
    left: SideType,
    right: SideType,
    mirrored: bool,
    shallow: bool,
    epilogue: EpilogueType,
    stages: int,
    wgmma: bool,
    one_tile: bool = False,
    plain: bool = False,
) -> Kernel:
    """`mirrored` sides are the same lines. `shallow` ones fill only two steps of a run.

    If they fill only `one_tile`, half of the splitting code need not be compiled.
    """
    definitions = (
        left.definition("left"),
        right.definition("right"),
        f"#define REDUCES {epilogue.output is None:d}",
        f"typedef {epilogue.output or 'void'} Output;",
        f"constexpr bool WHOLE_PACKS = {epilogue.whole_packs:d}, BY_ROWS = {epilogue.by_rows:d};",
        f"constexpr bool AHEAD_LEFT = {left.ahead:d}, AHEAD_RIGHT = {right.ahead:d};",
        f"constexpr int STAGES = {stages}, MIRRORED = {mirrored:d}, STEPS = {2 if shallow else 4};",
        f"constexpr bool ONE_TILE = {one_tile:d}, PLAIN = {plain:d};",
    )
    return Kernel(
        "tensor_product",
        epilogue.formula,
        epilogue.accesses,
        epilogue.reducers,
        definitions,
        threads=2 * THREADS,
        shared_bytes=stages * _STAGE_BYTES + _GUARD_BYTES,
        specific=wgmma,
    )
