"""Tells from the workers' hosts, GPUs and transport whether blocks will travel slowly."""

from __future__ import annotations

from collections.abc import Collection

from mgdense.runtime.worker.probes import LinkEnd


def describe_slow_link(ends: Collection[LinkEnd]) -> str | None:
    """Names the slow way that some blocks take, if there is one, and the remedy."""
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
