"""A block's triangular factor from two Gram matrices, at the speed of GEMM.

The first one's eigenvectors rotate the block so that its columns are nearly orthogonal. A Gram
matrix's rounding is relative to each column's own norm, so the second one then resolves singular
values down to the rounding of the data, as Householder reflections do, at any rank.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from mgdense.backends.base import Block
from mgdense.backends.cpu.products import triangle_of
from mgdense.backends.cuda.binding import on_device
from mgdense.backends.cuda.device.cublas import Matrix
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.elementwise import maps
from mgdense.backends.cuda.transfers import copies
from mgdense.expr.dtypes import FLOAT64, HostArray
from mgdense.expr.work import Factor, Fetch
from mgdense.layout import spans

_ALIGNMENT = 16


def factor(gpu: Gpu, work: Factor, inputs: Sequence[Block]) -> HostArray:
    height, width = work.groups[0].shape[0], work.width
    if height * width <= gpu.tuning.host_factor_elements or height <= 2 * width:
        groups = [copies.fetch(gpu, Fetch(x, "C"), inputs) for x in work.groups]
        return triangle_of([np.hstack(groups)], width)
    blocks = on_device(gpu, inputs)
    norms, _, vectors = _scaled_spectrum(_gram(gpu, work, blocks, None))
    rotation = gpu.upload(vectors / np.where(norms > 0, norms, 1)[:, None], "C")
    rotated_norms, values, rotated_vectors = _scaled_spectrum(_gram(gpu, work, blocks, rotation))
    root = np.sqrt(np.maximum(values, 0))[:, None] * rotated_vectors.T * rotated_norms
    return triangle_of([(root @ vectors.T * norms)[::-1]], width)


def _scaled_spectrum(gram: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """The columns' norms, and the eigenvalues and vectors once each norm is made 1."""
    norms = np.sqrt(np.diag(gram))
    divisors = np.where(norms > 0, norms, 1)
    return norms, *np.linalg.eigh(gram / divisors / divisors[:, None])


def _gram(gpu: Gpu, work: Factor, blocks: Sequence[Block], rotation: Block | None) -> HostArray:
    height, width = work.groups[0].shape[0], work.width
    padded, columns = -(-width // _ALIGNMENT) * _ALIGNMENT, range(width)
    slabs = spans(height, work.scratch_bytes // (16 * padded))
    slab, rotated = (gpu.empty((len(slabs[0]), padded), FLOAT64) for _ in range(2))
    total = gpu.empty((width, width), FLOAT64)
    starts = list(accumulate((group.shape[1] for group in work.groups), initial=0))
    for rows in slabs:
        top = range(len(rows))
        for group, start, stop in zip(work.groups, starts, starts[1:], strict=False):
            values = group.part((rows, range(stop - start)))
            maps.evaluate_into(gpu, slab, (top, range(start, stop)), values, blocks, "C")
        a = Matrix.of(slab).part(top, columns)
        if rotation is not None:
            a, plain = Matrix.of(rotated).part(top, columns), a
            gpu.cublas.gemm(plain, Matrix.of(rotation), a, add=False, tf32=False)
        gpu.cublas.gemm(a.T, a, Matrix.of(total), add=rows.start > 0, tf32=False)
    return gpu.download(total)
