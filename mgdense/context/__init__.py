"""The entry point: opens, describes and closes the place where arrays live."""

from __future__ import annotations

import math
import numbers
from typing import Any, Self, cast

from mgdense.arrays.array import Array, checked
from mgdense.backends.base import Device, WorkerInfo
from mgdense.backends.machine.detect import Gpus, choose_device, detect_gpus
from mgdense.callers import warn
from mgdense.context.files import FileReaders
from mgdense.context.options import DeviceChoice, Options, check_count, check_flag, check_stream
from mgdense.expr.formula import Precision
from mgdense.interrupts import interrupt_deferred
from mgdense.io.keys.public import Keys
from mgdense.io.storage.paths import PathLike
from mgdense.runtime.base import Backup
from mgdense.runtime.embedded import Embedded
from mgdense.runtime.probes import Machine, probe_worker

__all__ = ["Context", "DeviceChoice", "gpus"]


def gpus() -> Gpus:
    """The GPUs that this process sees, and what, if anything, keeps mgdense from using them.

    >>> isinstance(mg.gpus().names, tuple)
    True
    """
    return detect_gpus()


class Context(FileReaders):
    """Where arrays live and work runs.

    With no `client`, that is this process. With a `distributed.Client`, it is that cluster, which
    the context never closes. `Context.local` starts a cluster of its own.

    `device="cuda"` never falls back to the CPU. `threads` limits the CPU's BLAS during our calls.
    After `timeout` seconds a silent worker counts as dead, and an empty cluster is an error.
    `stream` is a CUDA stream for an embedded context to borrow. The context stays on that stream's
    GPU, or else on the one that is current now.

    `rmm_pool_size` is the most device memory that the context takes: bytes, a size such as "8GB",
    or a fraction of the GPU. Running workers keep their pools, which must not have grown larger.

    A `backup` keeps blocks that cannot be recomputed in another worker's host memory too. "auto"
    makes one wherever a second worker has room, True insists on it, and False makes none.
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
        backup: Backup = "auto",
        progress: bool = False,
        precision: Precision = "auto",
    ) -> None:
        options = Options(device, threads, timeout, rmm_pool_size, backup, progress, precision)
        if stream is not None:
            check_stream(stream, client, device)
            device = "cuda"
        if client is None:
            chosen = "cpu" if device == "cpu" else choose_device(device, [detect_gpus()])
            self._runtime = Embedded(chosen, threads, stream, options.pool_bytes)
        else:
            from mgdense.runtime.client.cluster import Cluster

            self._runtime = Cluster(client, device, threads, timeout)
            self._check_pools(options)
        self._configure(options)

    def _check_pools(self, options: Options) -> None:
        if (size := options.rmm_pool_size) is None or self.device == "cpu":
            return
        for pool, total in cast(Any, self._runtime).pools():
            if pool > (options.pool_bytes(total) or 0):
                self.close()
                raise ValueError(
                    f"rmm_pool_size is {size!r}, and a running worker may take {pool:,} bytes; "
                    "start the workers with that rmm_pool_size, or leave it out here"
                )

    def _configure(self, options: Options) -> None:
        self._runtime.precision = options.precision
        self._runtime.progress = bool(options.progress)
        self._runtime.backup = backup = "auto" if options.backup == "auto" else bool(options.backup)
        if backup is True and self.client is not None and self._runtime.n_workers < 2:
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
        backup: Backup = "auto",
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

        options = Options(device, threads, timeout, rmm_pool_size, backup, progress, precision)
        check_count("n_workers", n_workers)
        if "stream" in cluster_options:
            raise ValueError("stream= is for an embedded context; each worker owns its stream")
        cluster_options["protocol"] = protocol
        visible = local_cluster.checked_visible(cluster_options.pop("CUDA_VISIBLE_DEVICES", None))
        chosen = "cpu" if device == "cpu" else choose_device(device, [detect_gpus(visible)])
        context = cls.__new__(cls)
        context._runtime = local_cluster.start(
            chosen, visible, n_workers, threads, timeout, rmm_pool_size, cluster_options
        )
        context._configure(options)
        return context

    @classmethod
    def connect(
        cls,
        address: str | None = None,
        *,
        scheduler_file: PathLike | None = None,
        device: DeviceChoice = "auto",
        threads: int | None = None,
        timeout: float = 60,
        n_workers: int | None = 1,
        tls_ca_file: PathLike | None = None,
        tls_cert: PathLike | None = None,
        tls_key: PathLike | None = None,
        rmm_pool_size: int | float | str | None = None,
        backup: Backup = "auto",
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

        options = Options(device, threads, timeout, rmm_pool_size, backup, progress, precision)
        check_count("n_workers", n_workers)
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
        context._check_pools(options)
        context._configure(options)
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
        check_flag("progress", shown)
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
        if isinstance(self._runtime, Embedded):
            return Machine(None, (probe_worker(self._runtime.backend),), ())
        machine: Machine = cast(Any, self._runtime).probe()
        return machine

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
        where = "embedded" if self.client is None else f"{self._runtime.n_workers} workers"
        return f"<mgdense.Context {self.device}, {where}{', closed' * self._runtime.closed}>"
