"""A plan: steps, and the values that flow between them. A worker runs these very steps."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, TypeVar

from mgdense.expr.dtypes import DType
from mgdense.expr.operations import Side
from mgdense.expr.work import Work
from mgdense.layout import Order, Shape
from mgdense.tuning import DEFAULT, Tuning

Slot = int | None
"""Where a step runs. Block `i` belongs to slot `i`, and the runtime maps slots to workers."""

CLIENT: Slot = None
Derived = TypeVar("Derived")

Goal = Literal["fetch", "persist", "blocks"]
"""Each root in NumPy; where its placement says; or as blocks on the workers, however small."""

Stay = Literal["never", "plan", "calls", "loop"]
"""How long a small value stays on the GPU that made it. Between "calls", a scalar root does not."""


class Limits(NamedTuple):
    """All that a plan knows of the runtime. Slots that are equal modulo `n_workers` share one."""

    n_workers: int
    panel_bytes: int
    tile_bytes: int
    loaded_bytes: int = sys.maxsize
    """How much of its files a worker may hold at once."""
    room_bytes: int | None = None
    """What a CPU worker of a cluster can hold at once, with everything else spilled."""
    tuning: Tuning = DEFAULT
    """The record that the sizes above follow from, with the workers' memory."""
    stay: Stay = "never"

    @property
    def reused_bytes(self) -> int:
        """The largest array that is stored unasked. A step of a loop holds two of them."""
        return self.n_workers * self.loaded_bytes // 2

    def worker(self, slot: Slot) -> Slot:
        return CLIENT if slot is None else slot % self.n_workers


class Crop(NamedTuple):
    """The part of a stored block that the executor gives to steps in the block's place."""

    block: Value
    offsets: Value
    shape: Shape


@dataclass(eq=False, slots=True)
class Value:
    """An array in a plan. Where the data decides its shape, `shape` is an upper bound.

    For a piece of a lookup it is what an even spread would give.
    """

    shape: Shape
    dtype: DType
    order: Order | None
    slot: Slot
    on_host: bool
    """Whether it is in NumPy on any back end, and so can pass through the client."""
    crop: Crop | None = None
    """For an input of which steps see only a view. Its `shape` is still the whole block's."""

    @property
    def base(self) -> Value:
        """The same for all crops of one block, so that its memory is counted once."""
        return self.crop.block if self.crop else self

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __reduce__(self) -> tuple[Any, ...]:
        return Value, (self.shape, self.dtype, self.order, self.slot, self.on_host, self.crop)


def with_offsets(inputs: Collection[Value]) -> list[Value]:
    return [*inputs, *dict.fromkeys([x.crop.offsets for x in inputs if x.crop])]


class Role(Enum):
    """The part that a step plays in a transfer between workers."""

    SEND = auto()
    """It cuts a piece from a block, for another step to take."""
    RECEIVE = auto()
    """It gives a value from elsewhere a key on this worker."""
    TOKEN = auto()
    """It makes a small value that other steps wait for, to bound the transfers in flight."""
    MOVE = auto()
    """It takes a stored block to its new worker."""


class Step(NamedTuple):
    label: str
    """A name for `explain()`, progress and the dashboard. Nothing may depend on it."""
    work: Work
    inputs: tuple[Value, ...]
    output: Value
    on_host: bool
    """Whether NumPy does the work on any back end."""
    after: tuple[Value, ...] = ()
    """Values to wait for, which are not read."""
    role: Role | None = None

    @property
    def slot(self) -> Slot:
        return self.output.slot

    @property
    def awaited(self) -> tuple[Value, ...]:
        return self.inputs + self.after

    @property
    def temporary_bytes(self) -> int:
        return self.work.temporary_bytes(self.output.nbytes)

    @property
    def urgent(self) -> bool:
        """Whether it is quick, and feeds or frees a transfer that should overlap other work."""
        return self.role in (Role.SEND, Role.RECEIVE, Role.TOKEN)


class Given(NamedTuple):
    """Where a value comes from, so that a plan holds no data and can be used again."""

    kind: Literal["data", "block", "copy"]
    node: int
    """Its number in the expression."""
    part: Any
    """What to ask of the operation's `data`, or for a copy its worker."""


class Piece(NamedTuple):
    """What an exchange takes from one slot to another."""

    source: int
    target: Slot
    value: Value


@dataclass(eq=False)
class Plan:
    limits: Limits
    steps: list[Step]
    """Depth first, which frees each partial result soonest."""
    given: dict[Value, Given]
    roots: list[list[Value]]
    results: dict[int, list[Value]]
    """By node: the intermediate results that the evaluator keeps."""
    copies: dict[tuple[int, int], Value]
    """By node and worker: the new lasting copies of large replicated arrays."""
    outputs: list[Value]
    """The roots, results and copies. Those on the host come to the client, and the rest stay."""
    exchanges: dict[int, list[Piece]]
    """By the position of a placed node: its pieces that leave their worker."""
    sides: dict[Value, Side] = field(default_factory=dict)
    """Of the small outputs, if any may stay on a GPU."""
    reuses: bool = False
    """Whether it stores an array only to save time, so that another plan needs less memory."""
    _derived: dict[Any, Any] = field(default_factory=dict)

    def derived(self, function: Callable[[Plan], Derived]) -> Derived:
        """`function(self)`, worked out once."""
        if function not in self._derived:
            self._derived[function] = function(self)
        result: Derived = self._derived[function]
        return result
