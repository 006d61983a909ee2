"""What one step does to one block. Plans are made of these values, and back ends run them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from mgdense.expr.block_primitives import Routine
from mgdense.expr.distances import Distance
from mgdense.expr.dtypes import FLOAT64, INT64, DType
from mgdense.expr.files import Sink, Source
from mgdense.expr.formula import Fused, Precision
from mgdense.expr.reducers import Reducer, Reduction
from mgdense.layout import Order, Region, Shape, region_shape, resized

Where = Literal["gpu", "host"]
Scope = Literal["columns", "all", "rows", "across", "back"]
"""What is reduced: each column, all elements, one value from each row, or each row. "back"
multiplies each column by the transpose of another matrix."""


@dataclass(frozen=True)
class Work:
    def result(self, inputs: Sequence[Any]) -> tuple[Shape, DType, Order | None]:
        return _result_of(self, inputs)


@dataclass(frozen=True)
class Assemble(Work):
    """A new block, with each piece evaluated into its region in turn."""

    shape: Shape
    dtype: DType
    order: Order
    pieces: tuple[tuple[Fused, Region], ...]
    in_transit: bool = False
    """Whether it is only to be sent. A view of an input will then do, if one is contiguous."""


@dataclass(frozen=True)
class Fetch(Work):
    """A new NumPy array."""

    values: Fused
    order: Order


@dataclass(frozen=True)
class Upload(Work):
    """A block with the values of a NumPy input, and none of its memory."""

    order: Order


@dataclass(frozen=True)
class Adopt(Work):
    """A block with the values of another library's NumPy or CuPy array, and none of its memory."""

    shape: Shape
    dtype: DType
    order: Order


@dataclass(frozen=True)
class Reshape(Work):
    """The input with axes of length 1 added or dropped. It copies nothing."""

    shape: Shape


@dataclass(frozen=True)
class Keep(Work):
    """The input itself, which another worker made, under a key that belongs to this one."""


@dataclass(frozen=True)
class House(Work):
    """The input in a GPU's own memory or in the host's, where it is then left."""

    where: Where


@dataclass(frozen=True)
class Load(Work):
    source: Source
    region: Region
    dtype: DType
    order: Order
    lasting: bool
    """Whether the block outlives the plan. If not, it may stay in the file until it is used."""


@dataclass(frozen=True)
class Store(Work):
    values: Fused
    sink: Sink
    region: Region
    block: int
    beside: tuple[Fused, ...] = ()
    """More matrices of the same rows, for a table."""


@dataclass(frozen=True)
class UserFunction(Work):
    """A function of the inputs, which must give a block of this shape."""

    function: Callable[..., Any]
    caller: str | None
    """The method that a user gave it to. None for one of our own."""
    shape: Shape
    dtype: DType
    order: Order
    cast: bool


class Result(NamedTuple):
    """An array that follows from the states of reducer number `state`.

    Where the shape is `()` though several elements were kept, their states are merged first. Only
    the CPU does that.
    """

    state: int
    reduction: Reduction
    parameter: float
    shape: Shape


Finish = tuple[Result, ...]


@dataclass(frozen=True)
class ReduceBlock(Work):
    """One pass that feeds the formula's outputs to the reducers.

    Without `finish` it gives their states: an int64 array of words by kept elements.
    """

    values: Fused
    reducers: tuple[Reducer, ...]
    axis: int | None
    order: Order
    finish: Finish | None


@dataclass(frozen=True)
class RowPass(Work):
    """One pass by whole rows, whose formula may reduce each row on the way.

    It gives states for each column, like `ReduceBlock`; a total's are to be merged over the
    columns. Outputs beyond the reducers' have one value a row, and follow the states as vectors.
    """

    values: Fused
    reducers: tuple[Reducer, ...]
    scopes: tuple[Scope, ...]
    matrix: Fused | None = None
    """That of the scope "back", which then comes last."""

    @property
    def written(self) -> list[DType]:
        code, outputs = self.values.formula
        return [code[n].dtype for n in outputs[sum(reducer.arity for reducer in self.reducers) :]]


@dataclass(frozen=True)
class MergeStates(Work):
    """Merges the inputs, which are states, in their order."""

    reducers: tuple[Reducer, ...]
    finish: Finish | None


@dataclass(frozen=True)
class Pick(Work):
    """One array of a pass that gave several."""

    index: int
    shape: Shape
    dtype: DType


@dataclass(frozen=True)
class RunRoutine(Work):
    """A routine on the block at `region`. Gives an array of `shape` for each type, in C order."""

    routine: Routine
    values: Fused
    tables: tuple[Fused, ...]
    region: Region
    shape: Shape
    dtypes: tuple[DType, ...]


@dataclass(frozen=True)
class Select(Work):
    """A vector of the values whose flag is set, in row-major order."""

    flags: Fused
    values: Fused
    count: int | None = None
    """How many are set, if an earlier call counted them."""


@dataclass(frozen=True)
class Gather(Work):
    """The rows or columns that input number `picks` lists. `ascending` rules out repeats."""

    values: Fused
    picks: int
    axis: int
    order: Order
    ascending: bool


@dataclass(frozen=True)
class Route(Work):
    """Sorts the inputs, which are parts of an index, into a list without repeats for each holder.

    The holders have `lengths` rows each. Positions count through them all in a row, once those of
    the block from `starts[i]` on are moved by `shifts[i]`. The result is a tuple: where each entry
    is in all the lists in a row, and then the lists. With the entries' own `numbers`, a list has a
    second row, with the number of each position's last mention.
    """

    starts: tuple[int, ...]
    shifts: tuple[int, ...]
    lengths: tuple[int, ...]
    numbers: tuple[range, ...]


@dataclass(frozen=True)
class Item(Work):
    """One of a route's lists, with the shape that an even spread would give it."""

    index: int
    shape: Shape


@dataclass(frozen=True)
class Collect(Work):
    """Of `parts` in a row, the rows or columns that the last input lists, in ascending order."""

    parts: tuple[Fused, ...]
    axis: int
    order: Order


@dataclass(frozen=True)
class Join(Work):
    """The inputs in a row, which make at most `shape`."""

    shape: Shape
    axis: int
    order: Order


@dataclass(frozen=True)
class Reorder(Work):
    """For the joined rows and their route: the rows for a span of the route's entries."""

    span: range
    axis: int
    order: Order


@dataclass(frozen=True)
class Claim(Work):
    """For a span of positions, the last mention in any of the inputs, which are numbered lists."""

    span: range


@dataclass(frozen=True)
class Count(Work):
    """The input's length along an axis."""

    axis: int


@dataclass(frozen=True)
class Describe(Work):
    """The input's type character, and then its length and stride along each axis."""


@dataclass(frozen=True)
class Multiply(Work):
    """`a @ b` as `dtype`, plus input number `start`. If `symmetric`, `a` is `b` transposed."""

    a: Fused
    b: Fused
    start: int | None
    dtype: DType
    order: Order
    symmetric: bool
    precision: Precision
    scratch_bytes: int
    overwrites: bool = False
    """Whether the result may take the memory of `start`. The bits are the same."""
    epilogue: Fused | None = None
    """If there is one, its values are the result. It reads the product as one further input."""
    distance: Distance | None = None


@dataclass(frozen=True)
class Factor(Work):
    """The square R, in NumPy, of float64 matrices joined along `axis`. Only the CPU joins rows."""

    groups: tuple[Fused, ...]
    axis: int
    scratch_bytes: int

    @property
    def width(self) -> int:
        return sum(group.shape[1] for group in self.groups[: None if self.axis else 1])


def _result_of(spec: Work, inputs: Sequence[Any]) -> tuple[Shape, DType, Order | None]:
    match spec:
        case Assemble() | Adopt() | UserFunction():
            return spec.shape, spec.dtype, spec.order
        case Keep() | House() | Upload() | Reshape():
            shape, order = (getattr(spec, x, getattr(inputs[0], x)) for x in ("shape", "order"))
            return shape, inputs[0].dtype, order
        case Select(count=int(count)):
            return (count,), spec.values.dtype, "C"
        case Fetch() | Select():
            return spec.values.shape, spec.values.dtype, getattr(spec, "order", "C")
        case Gather():
            shape = resized(spec.values.shape, spec.axis, inputs[spec.picks].shape[0])
            return shape, spec.values.dtype, spec.order
        case Route():
            return (2 * sum(x.shape[0] for x in inputs),), INT64, "C"
        case Item():
            return spec.shape, INT64, "C"
        case Collect():
            first_part = spec.parts[0]
            shape = resized(first_part.shape, spec.axis, inputs[-1].shape[0])
            return shape, first_part.dtype, spec.order
        case Join():
            return spec.shape, inputs[0].dtype, spec.order
        case Reorder():
            return resized(inputs[0].shape, spec.axis, len(spec.span)), inputs[0].dtype, spec.order
        case Claim():
            return (len(spec.span),), INT64, "C"
        case Load():
            return region_shape(spec.region), spec.dtype, spec.order
        case Multiply():
            return (spec.a.shape[0], spec.b.shape[1]), spec.dtype, spec.order
        case Factor():
            return (spec.width, spec.width), FLOAT64, "C"
        case RunRoutine():
            shape = (len(spec.dtypes), *spec.shape) if spec.dtypes[1:] else spec.shape
            return shape, spec.dtypes[-1], "C"
        case Pick():
            return spec.shape, spec.dtype, "C"
        case ReduceBlock() | MergeStates() if spec.finish:
            together = (sum(math.prod(result.shape) for result in spec.finish),)
            first = spec.finish[0]
            return together if spec.finish[1:] else first.shape, first.reduction.dtype, "C"
        case ReduceBlock() | RowPass():
            axis = getattr(spec, "axis", 0)
            kept = 1 if axis is None else spec.values.shape[1 - axis]
            return (sum(reducer.words for reducer in spec.reducers), kept), INT64, "C"
        case MergeStates():
            return inputs[0].shape, INT64, "C"
    return (5,) if type(spec) is Describe else (), INT64, "C"
