"""A `LocalCUDACluster` whose workers each get the GPU and the RMM pool that they were assigned."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from itertools import cycle
from typing import Any

from dask_cuda import LocalCUDACluster

from mgdense.backends.machine import driver
from mgdense.backends.machine.detect import VISIBLE
from mgdense.callers import warn
from mgdense.errors import DeviceError
from mgdense.runtime.dask_internals import clusters, cuda_clusters
from mgdense.runtime.dask_internals.early_environment import with_early_environment
from mgdense.runtime.launch.assignments import (
    Assignment,
    Size,
    Sizes,
    assign,
    shortages,
    visible_cards,
)
from mgdense.runtime.launch.inventory import take_inventory


class AssignedCluster(LocalCUDACluster):  # type: ignore[misc]
    def __init__(self, assignments: list[Assignment], n_workers: int, **options: Any) -> None:
        """Assignments beyond `n_workers` serve a cluster that is scaled up."""
        self._assignments = assignments
        self._nanny = with_early_environment(options.pop("worker_class", None))
        first = assignments[0]
        super().__init__(
            CUDA_VISIBLE_DEVICES=[first.card.index],
            n_workers=n_workers,
            rmm_pool_size=first.pool,
            rmm_maximum_pool_size=first.maximum_pool,
            device_memory_limit=first.spill_limit,
            **options,
        )

    def new_worker_spec(self) -> dict[Any, Any]:
        name, assignment = next(x for x in self._named() if x[0] not in self.worker_spec)
        card = assignment.card
        options = cuda_clusters.new_worker_options(self, card.index, card.total is not None)
        options |= self._nanny["options"]
        options["env"][VISIBLE] = assignment.visible
        cuda_clusters.set_sizes(options, assignment)
        return {name: {"cls": self._nanny["cls"], "options": options}}

    def _named(self) -> Iterator[tuple[int | str, Assignment]]:
        """Workers with whole GPUs are named after them, as by dask-cuda."""
        indices = [x.card.index for x in self._assignments]
        if len(set(indices)) < len(indices):
            yield from ((f"worker-{n}", x) for n, x in enumerate(cycle(self._assignments)))
        yield from zip(indices, self._assignments, strict=True)
        raise ValueError(f"the cluster cannot grow beyond its {len(indices)} visible GPU(s)")


def cuda_cluster(
    visible: str | None, n_workers: int | None, rmm_pool_size: Size | None, options: dict[str, Any]
) -> Any:
    clusters.stop_gpu_monitor_if_refused()
    driver.survey()  # this process keeps its own GPUs, whatever is set while workers spawn
    sizes = Sizes(
        rmm_pool_size,
        options.pop("rmm_maximum_pool_size", None),
        options.pop("device_memory_limit", "default") or 0,
        bool(options.get("rmm_managed_memory")),
    )
    assignments = assign(inventory := take_inventory(visible), n_workers, sizes)
    if rmm_pool_size is None and (found := shortages(assignments)):
        warn(
            f"{'; '.join(found)}. Blocks are dealt out evenly, so the smallest pool sets what fits "
            f"without spilling; {VISIBLE} picks other GPUs",
            RuntimeWarning,
        )
    # UCX is not encrypted, so asking for TLS rules it out. A slice has no peer access.
    on_slices = any(x.card.uuid.startswith("MIG-") for x in assignments)
    may_use_ucx = len(assignments) > 1 and not (on_slices or options.get("security"))
    if options["protocol"] is None and may_use_ucx and find_spec("distributed_ucxx"):
        options["protocol"] = "ucx"
    if options["protocol"] == "ucx":
        options = {"enable_tcp_over_ucx": True, "enable_nvlink": True, **options}
    # Left alone, CuPy keeps a pool of its own, and the two starve each other.
    options.setdefault("rmm_allocator_external_lib_list", ["cupy"])
    spare: list[Assignment] = []
    peers = assignments[0].visible
    for card in visible_cards(inventory)[len(assignments) :]:
        with suppress(DeviceError):  # a card that is too full now is no reason not to start
            spare += assign(inventory._replace(visible=f"{card.uuid},{peers}"), 1, sizes)
    return AssignedCluster(assignments + spare, len(assignments), **options)
