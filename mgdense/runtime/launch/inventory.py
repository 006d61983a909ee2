"""Lists the host's GPUs through NVML, which starts no CUDA."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pynvml

from mgdense.backends.machine.detect import VISIBLE
from mgdense.backends.machine.driver import survey_in_child
from mgdense.errors import DeviceError
from mgdense.runtime.launch.assignments import Card, Inventory


def take_inventory(visible: str | None = None) -> Inventory:
    try:
        pynvml.nvmlInit()
        cards = [card for index in range(pynvml.nvmlDeviceGetCount()) for card in _cards(index)]
    except pynvml.NVMLError as error:
        raise DeviceError(
            f"NVML cannot describe the GPUs ({error}); see that `nvidia-smi` works, or use an "
            "embedded mg.Context()"
        ) from error
    if not cards:
        raise DeviceError("NVML finds no GPU, nor any slice of a GPU that is in MIG mode")
    # NVML counts along the bus, and CUDA by default from the fastest card on.
    unmasked = survey_in_child({name: x for name, x in os.environ.items() if name != VISIBLE})
    ordinals = {gpu.uuid: number for number, gpu in enumerate(unmasked.gpus)}
    cards.sort(key=lambda card: ordinals.get(card.uuid.partition("-")[2], len(ordinals)))
    return Inventory(tuple(cards), os.environ.get(VISIBLE) if visible is None else visible)


def _cards(index: int) -> Iterator[Card]:
    # A batch system may deny us the GPUs of other jobs.
    with suppress(pynvml.NVMLError_NoPermission):
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        if not _is_sliced(handle):
            yield _card(handle, index)
            return
        for number in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
                yield _card(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, number), index)


def _is_sliced(handle: Any) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0])
    except pynvml.NVMLError_NotSupported:
        return False


def _card(handle: Any, index: int) -> Card:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
    except pynvml.NVMLError_NotSupported:
        total = free = None
    name = pynvml.nvmlDeviceGetName(handle)
    return Card(pynvml.nvmlDeviceGetUUID(handle), index, name, total, free)
