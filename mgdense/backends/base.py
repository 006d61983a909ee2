"""What a runtime needs from a back end."""

from __future__ import annotations

import math
import socket
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from mgdense.backends import routing, tiling
from mgdense.backends.block_primitives import ordering
from mgdense.backends.block_primitives.ordering_kernels import FiberKernels
from mgdense.backends.block_primitives.pair_kernels import PairKernels
from mgdense.errors import InvalidDataError, OutOfMemoryError, ShapeError
from mgdense.expr import work
from mgdense.expr.dtypes import BFLOAT16, INT64, DType, HostArray, as_type
from mgdense.layout import Order, Region, part_of

Block = Any
"""A bare NumPy or CuPy array."""

Device = Literal["cuda", "cpu"]
Handler = Callable[[Any, Any, Sequence[Block]], Any]

HOST_SLAB_BYTES = 64 << 20
HELD_SHARE = 0.7
"""How much of a GPU holds blocks when not all fit. The rest is room for work."""


class Allowance(NamedTuple):
    """What a CUDA back end may take."""

    host: Callable[[], int]
    """How many more bytes of host memory, just now."""
    device: Callable[[int], int | None] = lambda total: None
    """The most bytes of a GPU of this size, if there is a limit."""


@dataclass(frozen=True)
class WorkerInfo:
    """One worker's processor and memory, in bytes."""

    name: str
    memory: int
    """What it could hold: its pool's size, or else the memory that was free at the start."""
    in_use: int | None = None
    """What is allocated from the RMM pool; `None` on the CPU."""
    uuid: str | None = None
    """Of the GPU or MIG slice in use, as `nvidia-smi -L` ends it; `None` on the CPU."""
    host: str = field(default_factory=socket.gethostname)
    in_host: int | None = None
    """The blocks that a GPU worker keeps in host memory; `None` on the CPU."""
    on_disk: int = 0
    """What Dask has spilled to disk."""


class Backend(ABC):
    """A worker's resources. Each handler gets them, the work, and the step's inputs."""

    device: ClassVar[Device]
    handlers: ClassVar[Mapping[type[work.Work], Handler]]

    def bind(self, spec: work.Work) -> Callable[[Sequence[Block]], Any]:
        """A function of the inputs that starts this work. A formula keeps it for every repeat."""
        return partial(self.run, spec)

    def run(self, spec: work.Work, inputs: Sequence[Block]) -> Any:
        """Starts one step. Call it inside `active()`."""
        try:
            return self._handle(spec, inputs)
        except OutOfMemoryError:
            raise
        except MemoryError as error:
            raise OutOfMemoryError(
                f"out of {self.device} memory ({error}), with {self.room(sys.maxsize):,} bytes "
                "free; drop persisted arrays that are not needed, or use more parts or workers"
            ) from error

    def _handle(self, spec: work.Work, inputs: Sequence[Block]) -> Any:
        return (tiling.handler_for(spec) or self.handlers[type(spec)])(self, spec, inputs)

    def resident(self, inputs: Sequence[Block]) -> Sequence[Block]:
        """The inputs in the back end's own memory, for work that reads them many times."""
        return inputs

    def tile_reducer(self, spec: work.ReduceBlock) -> Handler | None:
        """A handler that gives the states for any part of `spec`, and stores no product's tile."""
        return None

    def fuses_forward(self, spec: work.RowPass) -> bool:
        """Whether its own handler makes the pass's product on the way."""
        return False

    def on_host(self, result: Any) -> Any:
        """A step's result, or tuple of them, in NumPy."""
        return result

    @abstractmethod
    def active(self) -> AbstractContextManager[None]:
        """Makes the resources current. Leaving waits for all work started, on errors too."""

    @abstractmethod
    def library(self) -> AbstractContextManager[Any]:
        """Gives NumPy or CuPy, set to work with the back end's own stream and memory."""

    @abstractmethod
    def fiber_kernels(self) -> FiberKernels: ...

    @abstractmethod
    def pair_kernels(self) -> PairKernels: ...

    @abstractmethod
    def info(self) -> WorkerInfo: ...

    @abstractmethod
    def room(self, needed: int) -> int:
        """The bytes that could still be allocated, or any figure of at least `needed`."""

    @abstractmethod
    def close(self) -> None: ...

    def imported(self, array: Any, wanted: DType | None = None) -> Block:
        """A GPU array of another library as one of ours, ordered after the work that fills it.

        Its values must fit the type that is `wanted` of them, or else the one that holds its own.
        """
        raise NotImplementedError

    def exported(self, block: Block) -> Block:
        """A block as an array that other libraries may keep."""
        view = block.view()
        view.flags.writeable = False
        return view


def as_numpy(array: Any) -> HostArray:
    if isinstance(array, np.ma.MaskedArray):
        raise InvalidDataError("a masked array's mask would be lost; fill it with np.nan first")
    return np.asarray(array.get(order="A") if hasattr(array, "__cuda_array_interface__") else array)


def as_storable(array: Any, dtype: DType) -> HostArray:
    """In NumPy, and such that a plain cast to `dtype` rounds as we do."""
    return as_type(as_numpy(array), dtype) if dtype == BFLOAT16 else as_numpy(array)


def check_adopted(array: Any, spec: work.Adopt) -> None:
    if array.dtype.kind in "fV" and spec.dtype.kind == "i":
        raise InvalidDataError(
            f"the Dask array's chunks hold {array.dtype}, not {spec.dtype} values"
        )
    if np.shape(array) != spec.shape:
        raise ShapeError(
            f"the Dask array's chunks make shape {np.shape(array)} where they declare {spec.shape}"
        )


def check_returned(result: Block, block: Block, spec: work.UserFunction) -> None:
    """Rejects what a user's function returned for `block`, unless it is what was declared."""
    library, who = type(block).__module__.partition(".")[0], f"the {spec.caller} function"
    if not isinstance(result, type(block)):
        raise TypeError(f"{who} must return a {library} array, got {type(result).__name__}")
    if result.shape != spec.shape:
        remedy = "it must keep the shape"
        if spec.caller == "map_rows":
            remedy = f"{spec.shape} was expected: keep the rows, and give the columns as width="
        raise ShapeError(
            f"{who} turned a block of shape {block.shape} into {result.shape}; {remedy}"
        )
    if result.dtype != spec.dtype and not spec.cast:
        named = "'bfloat16'" if result.dtype == BFLOAT16 else f"np.{result.dtype}"
        raise TypeError(
            f"{who} returned {result.dtype} for {spec.dtype} blocks; "
            f"say which you want with dtype=, such as dtype={named}"
        )


def is_contiguous(block: Block, order: Order) -> bool:
    return bool(block.flags.c_contiguous if order == "C" else block.flags.f_contiguous)


def _store(backend: Backend, spec: work.Store, inputs: Sequence[Block]) -> None:
    members, sink = (spec.values, *spec.beside), spec.sink

    def fetched(piece: Region) -> Any:
        if not spec.beside:
            return backend.run(work.Fetch(spec.values.part(piece), sink.order), inputs)
        parts = (x.part((piece[0], range(x.shape[1]))) for x in members)
        return [backend.run(work.Fetch(part, sink.order), inputs) for part in parts]

    nbytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in members)
    most = HOST_SLAB_BYTES * math.prod(spec.values.shape) // max(nbytes, 1)
    cuts = sink.pieces(spec.region, max(most, 1)) if all(spec.region) else ()
    sink.write(spec.block, ((part_of(spec.region, piece), fetched(piece)) for piece in cuts))


def _reshape(backend: Backend, spec: work.Reshape, inputs: Sequence[Block]) -> Block:
    return inputs[0].reshape(spec.shape)


def _keep(backend: Backend, spec: work.Work, inputs: Sequence[Block]) -> Block:
    return inputs[0]


def _pick(backend: Backend, spec: work.Pick, inputs: Sequence[Block]) -> Block:
    return inputs[0][spec.index].reshape(spec.shape)


def _count(backend: Backend, spec: work.Count, inputs: Sequence[Block]) -> HostArray:
    return np.array(inputs[0].shape[spec.axis], INT64)


def _describe(backend: Backend, spec: work.Describe, inputs: Sequence[Block]) -> HostArray:
    (block,) = inputs
    axes = zip(block.shape, block.strides, strict=True)
    return np.array([ord(block.dtype.char), *(number for axis in axes for number in axis)], INT64)


SHARED_HANDLERS: dict[type[work.Work], Handler] = {
    **routing.HANDLERS,
    work.RunRoutine: ordering.run_routine,
    work.Store: _store,
    work.Keep: _keep,
    work.House: _keep,
    work.Reshape: _reshape,
    work.Pick: _pick,
    work.Count: _count,
    work.Describe: _describe,
}
