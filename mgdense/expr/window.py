"""Affine index maps. One map stands for any mix of slicing, transposing and broadcasting."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from mgdense.layout import Layout, Region, Shape, flipped, merged_layout, region_shape


class Axis(NamedTuple):
    """An array's index along one axis: `start + step * i[dim]`, or `start` with no `dim`."""

    start: int
    step: int
    dim: int | None


FIRST = Axis(0, 0, None)


class Window(NamedTuple):
    """Maps each index `i` of a space of `shape` to an element of an array."""

    shape: Shape
    axes: tuple[Axis, ...]

    @staticmethod
    def onto(region: Region) -> Window:
        axes = tuple(Axis(span.start, span.step, dim) for dim, span in enumerate(region))
        return Window(region_shape(region), axes)

    def region(self) -> Region:
        """The array's indices that the window touches."""
        return tuple(
            range(start, start + 1)
            if dim is None
            else range(start, start + step * self.shape[dim], step)
            for start, step, dim in self.axes
        )

    def within_region(self) -> tuple[Axis, ...]:
        """The same map onto a copy of `region()` alone."""
        return tuple(FIRST if dim is None else Axis(0, 1, dim) for _, _, dim in self.axes)

    def through(self, axes: tuple[Axis, ...]) -> Window:
        """The window onto the array of which ours is the view `axes`."""
        composed = []
        for start, step, dim in axes:
            inner = FIRST if dim is None else self.axes[dim]
            composed.append(Axis(start + step * inner.start, step * inner.step, inner.dim))
        return Window(self.shape, tuple(composed))

    def before_broadcast(self, operand: Shape) -> Window:
        """The window onto an operand that NumPy's rules broadcast to our array."""
        axes = self.axes[len(self.axes) - len(operand) :]
        pairs = zip(operand, axes, strict=True)
        return Window(self.shape, tuple(FIRST if size == 1 else axis for size, axis in pairs))


def linear(axes: tuple[Axis, ...], strides: Shape, ndim: int) -> tuple[int, Shape]:
    """The offset, and the stride along each of `ndim` dimensions, of `axes` over `strides`."""
    offset, along = 0, [0] * ndim
    for (start, step, dim), stride in zip(axes, strides, strict=True):
        offset += start * stride
        if dim is not None:
            along[dim] += step * stride
    return offset, tuple(along)


@lru_cache(maxsize=256)
def viewed_layout(source: Layout, window: Window, itemsize: int, large_bytes: int) -> Layout:
    shape, dims = window.shape, [axis.dim for axis in window.axes]
    order = flipped(source.order) if dims == [1, 0] else source.order
    if source.axis is None:
        return Layout(shape, order=order)
    if (dim := dims[source.axis]) is None:
        return replace(merged_layout(shape, itemsize, source.n_blocks, large_bytes), order=order)
    parts = [0] * source.n_blocks
    if shape[dim]:
        for block, positions in source.blocks_meeting(window.region()):
            parts[block] = len(positions)
    if window.axes[source.axis].step < 0:
        parts.reverse()
    return Layout(shape, dim, tuple(parts), order)
