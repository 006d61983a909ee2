"""The entry point: where arrays live, and the constructors that make them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, cast

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from mgdense.arrays.array import Array, checked
from mgdense.backends.base import Device, WorkerInfo
from mgdense.backends.machine.detect import Gpus, choose_device, detect_gpus
from mgdense.callers import warn
from mgdense.eager.interop import importing
from mgdense.errors import ContextError, ShapeError
from mgdense.expr import rounding
from mgdense.expr.dtypes import HALVES, INT64, DType, HostArray, held, widened
from mgdense.expr.formula import Precision
from mgdense.interrupts import interrupt_deferred
from mgdense.io import files
from mgdense.io.keys.public import Keys
from mgdense.io.selection import Columns, Selection
from mgdense.layout import Layout, Order, Partition, Parts, checked_layout, checked_shape
from mgdense.ops import creation, views
from mgdense.ops.algebra import products
from mgdense.ops.interop import frames
from mgdense.ops.shapes import ranges
from mgdense.runtime.base import Runtime
from mgdense.runtime.embedded import Embedded
from mgdense.runtime.probes import Machine, probe_embedded

DeviceChoice = Literal["auto", "cuda", "cpu"]
ShapeLike = int | Sequence[int]


def gpus() -> Gpus:
    """The GPUs that this process sees, and what, if anything, keeps mgdense from using them.

    >>> isinstance(mg.gpus().names, tuple)
    True
    """
    return detect_gpus()


class Context:
    """Where arrays live and work runs.

    With no `client`, that is this process. With a `distributed.Client`, it is that cluster, which
    the context never closes. `Context.local` starts a cluster of its own.

    `device="cuda"` never falls back to the CPU. `threads` limits the CPU's BLAS during our calls.
    After `timeout` seconds a silent worker counts as dead, and an empty cluster is an error.
    `stream` is a CUDA stream for an embedded context to borrow. The context stays on that stream's
    GPU, or else on the one that is current now.

    `rmm_pool_size` is the most device memory that the context takes: bytes, a size such as "8GB",
    or a fraction of the GPU. Running workers keep their pools, which must not have grown larger.

    With `backup`, blocks that cannot be recomputed are also kept in another worker's host memory.
    With `progress`, a call that runs for over a second shows a bar.

    `precision` is that of every product that names none. "auto" lets float32 products use tensor
    cores where they stay as accurate, "highest" is plain float32, and "tf32" lets a GPU round
    float32 operands to 11 bits.

    >>> with mg.Context(device="cpu") as own:
    ...     float(own.ones((3, 2)).sum())
    6.0
    """

    def __init__(
        self,
        client: Any = None,
        *,
        device: DeviceChoice = "auto",
        threads: int | None = None,
        timeout: float = 60,
        stream: Any = None,
        rmm_pool_size: int | float | str | None = None,
        backup: bool = False,
        progress: bool = False,
        precision: Precision = "auto",
    ) -> None:
        _check_options(device, threads, timeout, backup, progress, precision)
        pool_size = _pool_size(rmm_pool_size)
        if stream is not None:
            _check_stream(stream, client, device)
            device = "cuda"
        self._runtime: Runtime
        if client is None:
            chosen = "cpu" if device == "cpu" else choose_device(device, [detect_gpus()])
            self._runtime = Embedded(chosen, threads, stream, pool_size)
        else:
            from mgdense.runtime.client.cluster import Cluster

            self._runtime = Cluster(client, device, threads, timeout)
            self._check_pools(rmm_pool_size)
        self._configure(backup, progress, precision)

    def _check_pools(self, size: int | float | str | None) -> None:
        if size is None or self.device == "cpu":
            return
        for pool, total in cast(Any, self._runtime).pools():
            if pool > (_pool_size(size)(total) or 0):
                self.close()
                raise ValueError(
                    f"rmm_pool_size is {size!r}, and a running worker may take {pool:,} bytes; "
                    "start the workers with that rmm_pool_size, or leave it out here"
                )

    def _configure(self, backup: bool, progress: bool, precision: Precision) -> None:
        self._runtime.precision = precision
        self._runtime.backup, self._runtime.progress = bool(backup), bool(progress)
        if backup and self.client is not None and self._runtime.n_workers < 2:
            warn(
                "backup=True needs a second worker, and the cluster has one; "
                "nothing is backed up until another joins",
                RuntimeWarning,
            )

    @classmethod
    def local(
        cls,
        n_workers: int | None = None,
        *,
        rmm_pool_size: int | float | str | None = None,
        protocol: str | None = None,
        device: DeviceChoice = "auto",
        threads: int | None = None,
        timeout: float = 60,
        backup: bool = False,
        progress: bool = False,
        precision: Precision = "auto",
        **cluster_options: Any,
    ) -> Self:
        """Starts and owns a `LocalCUDACluster` or, with no GPU, a `LocalCluster`.

        There is one worker for each GPU or core, unless `n_workers` says otherwise; more workers
        than GPUs share them. `rmm_pool_size` is each GPU worker's pool: bytes, a size such as
        "8GB", or a fraction of its own device. `CUDA_VISIBLE_DEVICES=` picks the GPUs, in place of
        the environment's. Other keywords go to the cluster.

        `protocol` is "tcp" or "ucx", and the other parameters are those of `Context`. Starting the
        workers takes some seconds.

        >>> with mg.Context.local(2) as cluster:  # doctest: +SKIP
        ...     len(cluster.workers())
        2
        """
        from mgdense.runtime.launch import local_cluster

        _check_options(device, threads, timeout, backup, progress, precision)
        _check_count("n_workers", n_workers)
        _pool_size(rmm_pool_size)
        if "stream" in cluster_options:
            raise ValueError("stream= is for an embedded context; each worker owns its stream")
        options = {"protocol": protocol, **cluster_options}
        visible = local_cluster.checked_visible(options.pop("CUDA_VISIBLE_DEVICES", None))
        chosen = "cpu" if device == "cpu" else choose_device(device, [detect_gpus(visible)])
        context = cls.__new__(cls)
        context._runtime = local_cluster.start(
            chosen, visible, n_workers, threads, timeout, rmm_pool_size, options
        )
        context._configure(backup, progress, precision)
        return context

    @classmethod
    def connect(
        cls,
        address: str | None = None,
        *,
        scheduler_file: files.PathLike | None = None,
        device: DeviceChoice = "auto",
        threads: int | None = None,
        timeout: float = 60,
        n_workers: int | None = 1,
        tls_ca_file: files.PathLike | None = None,
        tls_cert: files.PathLike | None = None,
        tls_key: files.PathLike | None = None,
        rmm_pool_size: int | float | str | None = None,
        backup: bool = False,
        progress: bool = False,
        precision: Precision = "auto",
    ) -> Self:
        """Connects to a running scheduler, with a client that the context owns.

        It waits until there are `n_workers` (one for None), for up to `timeout` seconds for each
        next one. `tls_ca_file` is the authority's certificate, and `tls_cert` and `tls_key` are the
        client's certificate and key.

        Give the scheduler's `address` or its `scheduler_file`. The other parameters are those of
        `Context`.

        >>> cluster = mg.Context.connect("tcp://scheduler:8786", n_workers=8)  # doctest: +SKIP
        """
        from mgdense.runtime.launch import remote_cluster

        _check_options(device, threads, timeout, backup, progress, precision)
        _check_count("n_workers", n_workers)
        _pool_size(rmm_pool_size)
        if (address is None) == (scheduler_file is None):
            raise TypeError("connect takes an address or scheduler_file=, and not both")
        context = cls.__new__(cls)
        context._runtime = remote_cluster.connect(
            address,
            scheduler_file,
            device,
            threads,
            timeout,
            n_workers or 1,
            (tls_ca_file, tls_cert, tls_key),
        )
        context._check_pools(rmm_pool_size)
        context._configure(backup, progress, precision)
        return context

    @classmethod
    def of(cls, x: Array | Keys) -> Self:
        """The context that `x`, an Array or `Keys`, belongs to. It runs nothing.

        >>> mg.Context.of(ctx.ones(3)) == ctx
        True
        """
        context = cls.__new__(cls)
        context._runtime = checked(x._rows if isinstance(x, Keys) else x)._runtime
        return context

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Context) and other._runtime is self._runtime

    def __hash__(self) -> int:
        return hash(self._runtime)

    @property
    def device(self) -> Device:
        """Where the work runs: "cuda" or "cpu".

        >>> ctx.device
        'cpu'
        """
        return self._runtime.device

    @property
    def client(self) -> Any:
        """The `distributed.Client`, or `None` when embedded.

        >>> ctx.client is None
        True
        """
        return self._runtime.client

    @property
    def precision(self) -> Precision:
        """The precision of every product that names none, as given to `Context`.

        >>> ctx.precision
        'auto'
        """
        return self._runtime.precision

    @property
    def progress(self) -> bool:
        """Whether a long call shows a bar. It can be set at any time.

        >>> ctx.progress
        False
        """
        return self._runtime.progress

    @progress.setter
    def progress(self, shown: bool) -> None:
        _check_flag("progress", shown)
        self._runtime.progress = bool(shown)

    def workers(self) -> tuple[WorkerInfo, ...]:
        """Each worker's processor and memory. An embedded context is one worker.

        On a cluster it takes one round trip.

        >>> len(ctx.workers())
        1
        """
        self._runtime.check_open()
        return self._runtime.workers()

    def can_hold(self, nbytes: int) -> bool:
        """Whether this many bytes could be persisted, with room left to work and nothing on disk.

        `nbytes` is a count such as `X.nbytes`. On a cluster it takes one round trip.

        >>> ctx.can_hold(ctx.ones((1000, 8)).nbytes)
        True
        """
        self._runtime.check_open()
        if not isinstance(nbytes, numbers.Real) or not 0 <= float(nbytes) < math.inf:
            raise ValueError(f"can_hold takes a number of bytes, such as X.nbytes, got {nbytes!r}")
        return self._runtime.can_hold(int(nbytes))

    def probe(self) -> Machine:
        """Measures each worker's copy rates and the links between workers, as `selftest` does.

        It copies up to 256 MiB for each rate, which takes some seconds on a cluster.

        >>> len(ctx.probe().workers)
        1
        """
        self._runtime.check_open()
        if self.client is None:
            return probe_embedded(self._runtime)
        from mgdense.runtime.client.probe import probe_cluster

        return probe_cluster(self._runtime)

    def close(self) -> None:
        """Releases what the context owns. Its arrays cannot be evaluated afterwards.

        It waits for any workers that it started to end. Leaving a `with` block calls it.

        >>> own = mg.Context(device="cpu")
        >>> own.close()
        >>> own
        <mgdense.Context cpu, embedded, closed>
        """
        if not self._runtime.closed:
            with interrupt_deferred():
                self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        place = "embedded" if self.client is None else f"{self._runtime.n_workers} workers"
        return f"<mgdense.Context {self.device}, {place}{', closed' * self._runtime.closed}>"

    def asarray(
        self,
        a: Any,
        *,
        dtype: DTypeLike | None = None,
        partition: Partition = "rows",
        order: Order | None = None,
        parts: Parts | None = None,
        copy: bool | None = True,
    ) -> Array:
        """Copies an array or a frame of another library, or nested lists, to the workers.

        It takes whatever has NumPy's, Arrow's or DLPack's protocol, and Dask's arrays and frames.
        Column names are kept, and a null or a masked cell becomes NaN. Half precision becomes
        float32, unless `dtype` names it. An integer is rounded only if `dtype` is a real type, and
        a value beyond the range of `dtype` is an error. An Array is converted as by `astype`.

        It keeps `a`'s storage order unless `order` is given. With `copy=False`, an embedded context
        borrows `a`'s memory, which must then stay unchanged; if it cannot, that is an error.

        `partition` is "rows", "cols" or "replicated". `parts` is the number of blocks, or their
        sizes. `order` is "C" or "F". The copy is made at the call, and on a cluster it passes
        through the client, unless `a` is Dask's.

        >>> X = ctx.asarray([[1, 2], [3, 4], [5, 6]], dtype="float32", parts=2)
        >>> X.shape, X.parts
        ((3, 2), (2, 1))
        """
        asked = None if dtype is None else np.dtype(dtype)
        found = frames.labelled(a, rounding.accepts_rounding(asked))
        values, names = found.values, found.names
        if isinstance(values, Array):
            given: Array = values if names is None else values.with_columns(names)
            if given._runtime is not self._runtime:
                raise ContextError("the array belongs to another context; pass X.compute()")
            same = given if copy is False else given.copy()
            same = same.astype(given.dtype if dtype is None else dtype)
            if parts is None and partition == given.partition != "replicated":
                parts = given.parts
            layout = self._layout(given.shape, same.dtype, partition, order or given.order, parts)
            return same._like(views.relayout(same._operand(), layout))
        self._runtime.check_open()
        array = importing.readable(self._runtime, values, asked)
        if dtype is None or array.dtype.kind != "f":
            widened(array.dtype)
        wanted = widened(array.dtype) if dtype is None else held(dtype)
        parts = importing.own_parts(array, partition) if parts is None else parts
        layout = self._layout(
            array.shape, wanted, partition, order or creation.order_of(array), parts
        )
        if copy is False:
            node = importing.borrowed(self._runtime, a, array, wanted, layout)
        else:
            final = wanted if asked is None else asked
            node = importing.imported(self._runtime, array, final, layout, names)
        return Array(self._runtime, node, names)

    def full(
        self,
        shape: ShapeLike,
        value: Any,
        *,
        dtype: DTypeLike | None = None,
        partition: Partition = "rows",
        order: Order = "C",
        parts: Parts | None = None,
    ) -> Array:
        """One value everywhere. Lazy: it takes no memory until it is persisted.

        `shape` has at most two sizes, and `dtype` defaults to that of `value`. `partition`, `order`
        and `parts` say how it is cut into blocks, as in `asarray`.

        >>> ctx.full((2, 2), 7).compute().tolist()
        [[7, 7], [7, 7]]
        """
        if np.ndim(value):
            raise ShapeError(f"full takes one value, got shape {np.shape(value)}; use asarray")
        asked = None if dtype is None else np.dtype(dtype)
        given = creation.host_array(value, rounding.accepts_rounding(asked))
        own = widened(given.dtype)
        fill = rounding.converted(given, own if asked is None else asked, "the value", asked=True)
        layout = self._layout(shape, fill.dtype, partition, order, parts)
        return Array(self._runtime, creation.constant(fill[()], fill.dtype, layout))

    def zeros(
        self,
        shape: ShapeLike,
        *,
        dtype: DTypeLike | None = None,
        partition: Partition = "rows",
        order: Order = "C",
        parts: Parts | None = None,
    ) -> Array:
        """`full(shape, 0.0)`, with the same options. Lazy: it takes no memory until persisted.

        >>> ctx.zeros(3).compute().tolist()
        [0.0, 0.0, 0.0]
        """
        return self.full(shape, 0.0, dtype=dtype, partition=partition, order=order, parts=parts)

    def ones(
        self,
        shape: ShapeLike,
        *,
        dtype: DTypeLike | None = None,
        partition: Partition = "rows",
        order: Order = "C",
        parts: Parts | None = None,
    ) -> Array:
        """`full(shape, 1.0)`, with the same options. Lazy: it takes no memory until persisted.

        >>> ctx.ones((1, 2), dtype=int).compute().tolist()
        [[1, 1]]
        """
        return self.full(shape, 1.0, dtype=dtype, partition=partition, order=order, parts=parts)

    def arange(
        self,
        start: Any = None,
        stop: Any = None,
        step: Any = 1,
        dtype: DTypeLike | None = None,
        *,
        partition: Partition = "rows",
        parts: Parts | None = None,
    ) -> Array:
        """As `np.arange`. Lazy: each value is made where it is read.

        The values go from `start` by `step`, and end before `stop`. `partition` and `parts` are as
        in `asarray`.

        >>> ctx.arange(2, 10, 3).compute().tolist()
        [2, 5, 8]
        """
        start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
        start, stop, step = map(ranges.number, (start, stop, step))
        length = ranges.arange_length(start, stop, step)
        own = np.result_type(np.int64, start, stop, step)
        wanted = held(own if dtype is None else dtype)
        layout = self._layout(length, wanted, partition, "C", parts)
        values = ranges.arange(start, step, own if dtype is None else np.dtype(dtype), layout)
        return Array(self._runtime, values)

    def permutation(
        self, n: int, *, seed: int, partition: Partition = "rows", parts: Parts | None = None
    ) -> Array:
        """The integers below `n` in a random order, which depends on `n` and the seed alone.

        Lazy: each value is made where it is read.

        `partition` and `parts` are as in `asarray`.

        >>> sorted(ctx.permutation(4, seed=0).compute().tolist())
        [0, 1, 2, 3]
        """
        if not hasattr(n, "__index__") or np.ndim(n):
            raise TypeError(f"permutation takes a count, got {n!r}; mg.shuffle reorders an array")
        layout = self._layout(n, INT64, partition, "C", parts)
        return Array(self._runtime, creation.permutation(layout, seed))

    def eye(
        self,
        N: int,
        M: int | None = None,
        k: int = 0,
        dtype: DTypeLike | None = None,
        *,
        partition: Partition = "rows",
        order: Order = "C",
        parts: Parts | None = None,
    ) -> Array:
        """As `np.eye`. Lazy: it takes no memory until it is persisted.

        It has `N` rows and `M` columns, with ones on the diagonal that is `k` above the main one.
        `partition`, `order` and `parts` say how it is cut into blocks, as in `asarray`.

        >>> ctx.eye(2, 3, k=1, dtype=int).compute().tolist()
        [[0, 1, 0], [0, 0, 1]]
        """
        wanted = held(np.float64 if dtype is None else dtype)
        layout = self._layout((N, N if M is None else M), wanted, partition, order, parts)
        return Array(self._runtime, ranges.eye(k, wanted, layout))

    def random(
        self,
        shape: ShapeLike,
        *,
        seed: int,
        dist: Literal["normal", "uniform"] = "normal",
        dtype: DTypeLike | None = None,
        partition: Partition = "rows",
        order: Order = "C",
        parts: Parts | None = None,
    ) -> Array:
        """Standard normal values, or uniform ones in [0, 1), lazily.

        Each depends on the seed and its position alone, not on the layout.

        `dist` is "normal" or "uniform", and `dtype` a real type, float64 by default. `partition`,
        `order` and `parts` say how it is cut into blocks, as in `asarray`. The values are made
        again at each use, until `persist()`.

        >>> A, B = (ctx.random((100, 3), seed=1, parts=n) for n in (1, 4))
        >>> bool((A == B).all())
        True
        """
        wanted = held(np.float64 if dtype is None else dtype)
        layout = self._layout(shape, wanted, partition, order, parts)
        values = Array(self._runtime, creation.random(layout, widened(wanted), seed, dist))
        if dist == "uniform" and wanted in HALVES:  # which would round the largest up to 1
            values = values.clip(max=1 - float(ml_dtypes.finfo(wanted).epsneg))
        return values.astype(wanted, copy=False)

    def read(
        self,
        path: files.PathLike,
        *,
        columns: Columns | None = None,
        exclude: Columns | None = None,
        format: str | None = None,
        dataset: str | None = None,
        decode: bool | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        thousands: str | None = None,
        header: bool | None = None,
        skip_rows: int | None = None,
        encoding: str | None = None,
        empty_rows: Literal["skip", "nan"] | None = None,
        totals: Literal["skip", "keep"] | None = None,
        dtype: DTypeLike | None = None,
        partition: Partition = "rows",
        order: Order | None = None,
        parts: Parts | None = None,
        widen: bool = True,
    ) -> Array:
        """Opens a file, or a folder or glob of parts, of which each worker reads its share.

        A text file is parsed now. Any other is read whenever it is needed, until `persist()`.
        `columns` and `exclude` take names or numbers; one column that is not in a list gives a
        vector. `format` says what the suffix does not. `dataset` picks an array in a container, and
        `decode=False` leaves its stored values unscaled and unmasked. With `widen=False` and no
        `dtype`, a file in half precision stays so.

        A text file's first lines usually show how it is written. Where they do not, give
        `delimiter` (such as ";"), `decimal` ("." or ","), `thousands` (",", ".", " " or "'"),
        `header` (whether the first row holds names), `skip_rows` (the number of lines above the
        table), `encoding` (such as "cp1252"; UTF-8 by default), `empty_rows` ("skip" or "nan") or
        `totals` ("skip" or "keep", for rows that may sum up the others).

        `partition`, `order` and `parts` say how it is cut into blocks, as in `asarray`.

        >>> mg.write(ctx.eye(3).with_columns(["a", "b", "c"]), "table.parquet", overwrite=True)
        >>> ctx.read("table.parquet", exclude="b").columns
        ('a', 'c')
        """
        self._runtime.check_open()
        _check_flag("widen", widen)
        options = {
            "format": format,
            "dataset": dataset,
            "decode": decode,
            "delimiter": delimiter,
            "decimal": decimal,
            "thousands": thousands,
            "header": header,
            "skip_rows": skip_rows,
            "encoding": encoding,
            "empty_rows": empty_rows,
            "totals": totals,
        }
        return files.read(
            self._runtime,
            path,
            Selection(columns, exclude),
            None if dtype is None else np.dtype(dtype),
            options,
            lambda shape, kind, own: self._layout(
                shape, kind, partition, order or own, parts, of_file=True
            ),
            widen,
        )

    def read_labels(
        self,
        path: files.PathLike,
        column: Columns | None = None,
        *,
        exclude: Columns | None = None,
        missing: str | Sequence[str] | None = None,
        parts: Parts | None = None,
        **options: Any,
    ) -> tuple[Array, HostArray]:
        """Reads a CSV or Parquet column of text now, as `codes, labels`.

        `labels` holds the distinct texts, sorted. `codes` is a float64 vector of each row's place
        in it, with NaN where the label is missing. `column` and `exclude` must leave one column.
        `missing` replaces the texts that stand for no label, such as NA. `options` are those of
        `read` for a text file.

        It reads the column twice, and stores `codes` in `parts` blocks.

        >>> mg.write(ctx.askeys({"tree": ["oak", "ash", None]}), "trees.parquet", overwrite=True)
        >>> codes, labels = ctx.read_labels("trees.parquet", "tree")
        >>> codes.compute().tolist(), labels.tolist()
        ([1.0, 0.0, nan], ['ash', 'oak'])
        """
        self._runtime.check_open()
        return files.read_labels(
            self._runtime,
            path,
            Selection(column, exclude),
            missing,
            options,
            lambda shape, kind: self._layout(shape, kind, "rows", "C", parts),
        )

    def read_keys(self, path: files.PathLike, columns: Columns, **options: Any) -> Keys:
        """Opens columns of any type in a CSV or Parquet file or folder, for `mg.write` to carry.

        `columns` are names or numbers. `options` are `format` and those of `read` for a text file,
        and the same ones give the same rows. A text file's rows are counted now, and its cells
        stay text. The values are read when they are written, so the file must not change.

        >>> from pathlib import Path
        >>> _ = Path("people.csv").write_text("id,age\\n007,41\\n008,\\n009,29\\n")
        >>> keys, age = ctx.read_keys("people.csv", "id"), ctx.read("people.csv", columns="age")
        >>> known = np.isfinite(age)
        >>> mg.write({"id": keys[known], "age": age[known]}, "known.csv", overwrite=True)
        >>> Path("known.csv").read_text().split()
        ['"id","age"', '"007",41', '"009",29']
        """
        self._runtime.check_open()
        table = files.read_keys(self._runtime, path, columns, options)
        return Keys(table, self.arange(table.height))

    def read_stored(
        self,
        path: files.PathLike,
        *,
        columns: Columns | None = None,
        exclude: Columns | None = None,
        **options: Any,
    ) -> tuple[Keys | None, Keys | None]:
        """Opens what `read` does not keep of a table, as `index, stored`.

        `index` is the pandas index or R's row names, unless `exclude` names it or `columns` is
        given. `mg.write` writes it as an index again. `stored` is the Parquet columns that `read`
        gives, each in its own type. Either is None if there is none. `options` are as in
        `read_keys`.

        >>> mg.write({"n": ctx.arange(2), "x": ctx.ones(2)}, "mixed.parquet", overwrite=True)
        >>> index, stored = ctx.read_stored("mixed.parquet")
        >>> index, stored.compute().to_pydict()
        (None, {'n': [0, 1], 'x': [1.0, 1.0]})
        """
        self._runtime.check_open()
        tables = files.read_stored(self._runtime, path, Selection(columns, exclude), options)
        index, stored = (None if x is None else Keys(x, self.arange(x.height)) for x in tables)
        return index, stored

    def askeys(self, values: Any) -> Keys:
        """`Keys` from a small frame or dict of columns, such as the names of classes.

        `values` is whatever `pyarrow.table` takes. All of it goes to each block that is written.

        >>> names = ctx.askeys({"kind": ["ash", "birch"]})
        >>> names[ctx.asarray([1, 0, 1])].compute()["kind"].to_pylist()
        ['birch', 'ash', 'birch']
        """
        from mgdense.io.keys.opening import held_table

        table = held_table(values)
        return Keys(table, self.arange(table.height))

    def _layout(
        self,
        shape: ShapeLike,
        dtype: DType,
        partition: Partition,
        order: Order,
        parts: Parts | None,
        of_file: bool = False,
    ) -> Layout:
        self._runtime.check_open()
        sizes = checked_shape(shape)
        if parts is None and partition != "replicated":
            self._runtime.spread()
        default = self._runtime.file_parts if of_file else self._runtime.default_parts
        count = default(math.prod(sizes) * dtype.itemsize)
        return checked_layout(sizes, partition, parts, order, count)


def _pool_size(size: int | float | str | None) -> Callable[[int], int | None]:
    """Its bytes on a GPU of a given size."""
    if size is None:
        return lambda total: None
    from mgdense.runtime.launch.assignments import pool_bytes

    pool_bytes(size, lambda: 1 << 40)  # so that a bad one is refused on the CPU too
    return lambda total: pool_bytes(size, lambda: total)


def _check_count(name: str, count: int | None) -> None:
    if count is not None and (not isinstance(count, int | np.integer) or count < 1):
        raise ValueError(f"{name} must be an integer of 1 or more, or None, got {count!r}")


def _check_flag(name: str, flag: bool) -> None:
    if not isinstance(flag, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {flag!r}")


def _check_options(
    device: str,
    threads: int | None,
    timeout: float,
    backup: bool,
    progress: bool,
    precision: Precision,
) -> None:
    products.checked_precision(precision)
    _check_flag("backup", backup)
    _check_flag("progress", progress)
    if device not in ("auto", "cuda", "cpu"):
        raise ValueError(f"device must be 'auto', 'cuda' or 'cpu', got {device!r}")
    _check_count("threads", threads)
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, got {timeout!r}")


def _check_stream(stream: Any, client: Any, device: str) -> None:
    if not hasattr(stream, "__cuda_stream__"):
        raise TypeError(
            "stream must be an object with __cuda_stream__, such as a CuPy or PyTorch stream, "
            f"got {type(stream).__name__}; a bare handle could not be kept alive"
        )
    if client is not None:
        raise ValueError("stream= is for an embedded context; each worker owns its stream")
    if device == "cpu":
        raise ValueError("stream= needs a GPU, got device='cpu'; leave one of them out")
