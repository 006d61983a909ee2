"""Launches every kernel template on awkward sizes, for compute-sanitizer to watch."""

import numpy as np

import mgdense as mg
from mgdense.backends.cuda import compaction, compiler, resources
from tests.helpers import check, sample

compaction._LEAST_SIFTED, compaction._SAMPLES = 10_000, 8

with mg.Context(device="cuda") as ctx:
    for shape in [(8203, 7), (37, 101), (3, 8209)]:
        a = sample(shape, np.float32)
        x, crossed = ctx.asarray(a), ctx.asarray(a, order="F")
        check(x + crossed, a + a)
        check(x[1:, 1:] * 2, a[1:, 1:] * 2)
        for axis in (None, 0, 1):
            check(x.var(axis), a.var(axis, np.float64).astype(np.float32))
        check(
            x.T @ (x @ a[0]), (a.T @ (a.astype(np.float64) @ a[0])).astype(np.float32), scale=a.size
        )
        check(mg.copy_if(x, lambda v: v > 0), a[a > 0])
        wide = ctx.asarray(a, dtype=np.float64)
        check(mg.copy_if(wide, lambda v: v < 0), a[a < 0].astype(np.float64))
        check(x[a[:, 0] > 0][:, a[0] > 0], a[a[:, 0] > 0][:, a[0] > 0])
    labels = ctx.asarray(sample((9, 5), np.int64))
    check(labels.T @ labels, sample((9, 5), np.int64).T @ sample((9, 5), np.int64))

launched = {f"{kernel.template}.cu" for _, kernel in resources._functions}
assert launched == {name for name in compiler.kernel_files() if name.endswith(".cu")}
print("every kernel ran")
