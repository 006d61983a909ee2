"""Tells from the workers' hosts, GPUs and transport whether blocks will travel slowly."""

from __future__ import annotations

import socket
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from mgdense.backends.base import Device
from mgdense.backends.machine import driver


class LinkEnd(NamedTuple):
    protocol: str
    host: str
    uuid: str | None
    cut_off_from: tuple[str, ...]
    """The GPUs of its host that it has no peer access to."""
    has_infiniband: bool


def link_end(device: Device, dask_worker: Any) -> LinkEnd:
    on_gpu = device == "cuda"
    return LinkEnd(
        dask_worker.address.partition(":")[0],
        socket.gethostname(),
        driver.survey().gpus[0].uuid if on_gpu else None,
        driver.cut_off_from(0) if on_gpu else (),
        # UCX loads this module if it was built with verbs.
        b"libuct_ib" in Path("/proc/self/maps").read_bytes(),
    )


def slowness(ends: Collection[LinkEnd]) -> str | None:
    """The slow way that some blocks take, and the remedy."""
    if not all(end.protocol.startswith("ucx") for end in ends):
        on_gpus = any(end.uuid for end in ends)
        return "over TCP" + on_gpus * (
            "; between the GPUs of one host, UCX (protocol ucx, which is not encrypted) is about "
            "100 times faster"
        )
    if len({end.host for end in ends}) > 1 and not all(end.has_infiniband for end in ends):
        return (
            "with a UCX that has no InfiniBand, so between hosts over TCP; install a full UCX, and "
            "set RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true (docs/clusters.md has the steps)"
        )
    used = {end.uuid for end in ends}
    for end in ends:
        if apart := sorted(used.intersection(end.cut_off_from), key=str):
            return (
                f"through host memory, since the GPU {end.uuid} has no peer access to {apart[0]}; "
                "pick GPUs that have it (`nvidia-smi topo -p2p r`) with CUDA_VISIBLE_DEVICES"
            )
    return None
