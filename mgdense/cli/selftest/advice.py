"""What to change about a machine, as a pure function of what was measured on it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from mgdense.cli.report import per_second

_SLOW_HOST_RATE = 8e9  # 16 lanes of PCIe 3 give 12 GB/s, and half of them 6
_SLOW_LINK_RATES = {"cuda": 3e9, "cpu": 0.15e9}  # under any peer access; gigabit Ethernet
_LAGGING_SHARE = 0.5
_MOST_NAMED = 8

_USE_UCX = (
    "use protocol ucx, which --workers does by itself if the cu12 or cu13 extra is installed; "
    "give your own scheduler and workers --protocol ucx. UCX is not encrypted"
)
_FULL_UCX = (
    "the UCX wheels have no InfiniBand, so install a full UCX and start the workers with "
    "RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true (see docs/clusters.md)"
)
_ALLOW_IPC = "start the workers with --enable-nvlink, and leave cuda_ipc in any UCX_TLS"
_INTERFACE = "give the workers --interface with the fastest network's name"
# By whether the transport is UCX, and by what the two workers share.
_GPU_REMEDIES = {
    (False, "one GPU"): f"Blocks pass through host memory; {_USE_UCX}",
    (False, "one host"): f"Blocks pass through host memory; {_USE_UCX}",
    (False, "different hosts"): f"Either {_INTERFACE}, or {_USE_UCX}, and {_FULL_UCX}",
    (True, "one GPU"): f"Unless the GPU is busy, CUDA IPC is off; {_ALLOW_IPC}",
    (True, "one host"): (
        "The GPUs seem to have no peer access, which `nvidia-smi topo -p2p r` shows; choose GPUs "
        f"that have it, let each worker see them all, {_ALLOW_IPC}"
    ),
    (True, "different hosts"): f"Check UCX_NET_DEVICES; {_FULL_UCX}",
}
_CPU_REMEDIES = {
    "one host": "The host may be busy; stop other work, or start fewer workers",
    "different hosts": f"If there is a faster network, {_INTERFACE}",
}


def warnings_of(machine: dict[str, Any], device: str) -> list[str]:
    workers = dict(enumerate(machine["workers"]))
    of_gpus = (
        [*_shared(workers), *_lagging(workers), *_slow_to_host(workers)] if device == "cuda" else []
    )
    return [*of_gpus, *_slow_links(machine, device)]


def _shared(workers: dict[int, Any]) -> Iterator[str]:
    users = defaultdict(list)
    for number, worker in workers.items():
        users[worker["uuid"]].append(number)
    for uuid, numbers in users.items():
        if len(numbers) > 1:
            yield (
                f"{_named(numbers)} share one GPU, {uuid}, and so its memory and speed. Start one "
                "worker for each GPU: with --workers up to their number, with `dask cuda worker`, "
                "or with its own CUDA_VISIBLE_DEVICES for each, set before CUDA starts."
            )


def _lagging(workers: dict[int, Any]) -> Iterator[str]:
    def lags(worker: Any) -> bool:
        return any(
            worker["copy_rate"] < _LAGGING_SHARE * other["copy_rate"]
            and worker["uuid"] != other["uuid"]
            and all(worker[key] == other[key] for key in ("name", "sample_bytes"))
            for other in workers.values()
        )

    if slow := [number for number, worker in workers.items() if lags(worker)]:
        yield (
            f"{_named(slow)}: the GPU copies at under half the rate of another of its model, and "
            "holds the rest up. Look for other processes or throttling with `nvidia-smi -q`."
        )


def _slow_to_host(workers: dict[int, Any]) -> Iterator[str]:
    rates = {n: min(x["to_host_rate"], x["from_host_rate"]) for n, x in workers.items()}
    if slow := [number for number, rate in rates.items() if rate < _SLOW_HOST_RATE]:
        yield (
            f"{_named(slow)}: the link to the host is slow, down to "
            f"{per_second(min(rates.values()))}, which limits reading, writing and spilling. Check "
            "the PCIe generation and width with `nvidia-smi -q`, and use a slot with 16 lanes."
        )


def _slow_links(machine: dict[str, Any], device: str) -> Iterator[str]:
    slow = defaultdict(list)
    for link in machine["links"]:
        if link["rate"] is not None and link["rate"] < _SLOW_LINK_RATES[device]:
            ends = (machine["workers"][link[end]] for end in ("source", "target"))
            slow[_in_common(*ends)].append(link)
    for shared, links in slow.items():
        transport, worst = machine["transport"], min(links, key=lambda link: link["rate"])
        on_gpus = _GPU_REMEDIES["ucx" in transport, shared]
        yield (
            f"{transport.upper()} is slow between workers on {shared}, on {len(links)} of the "
            f"links and down to {per_second(worst['rate'])} from {worst['source']} to "
            f"{worst['target']}. {on_gpus if device == 'cuda' else _CPU_REMEDIES[shared]}."
        )


def _in_common(first: Any, second: Any) -> str:
    if first["uuid"] and first["uuid"] == second["uuid"]:
        return "one GPU"
    return "one host" if first["host"] == second["host"] else "different hosts"


def _named(numbers: Iterable[int]) -> str:
    shown = [str(number) for number in numbers]
    more = f" and {len(shown) - _MOST_NAMED} more" * (len(shown) > _MOST_NAMED)
    return f"Worker{'s' * (len(shown) > 1)} {', '.join(shown[:_MOST_NAMED])}{more}"
