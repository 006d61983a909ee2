"""Hosts that we do not have: their inventories, and a stand-in for NVML that describes them."""

import os
from types import SimpleNamespace

from distributed.diagnostics import nvml

from mgdense.runtime.launch.assignments import Card

GIB = 1 << 30


def card(index, total=80, free=None, name="H100", uuid=None):
    free = total if free is None else free
    return Card(uuid or f"GPU-{index}a{index}b-c", index, name, total * GIB, int(free * GIB))


EQUAL = tuple(map(card, range(4)))
BUSY = (card(0), card(1), card(2, free=0.5), card(3))
MIXED = (card(0), card(1, 24, name="L4"), card(2, 48, name="L40S"), card(3, 141, name="H200"))
SLICES = tuple(card(0, 10 * n, name=f"H100 MIG {n}g", uuid=f"MIG-{n}f-e") for n in (1, 2))
UNIFIED = (Card("GPU-0a-c", 0, "GB10", None, None),)


def describe(monkeypatch, pynvml, cards):
    """Makes NVML answer for these cards. GPU n is near the core n.

    Like the real one, it refuses to give the memory of a GPU that is in MIG mode.
    """
    slices = [x for x in cards if x.uuid.startswith("MIG-")]
    whole = [x for x in cards if x not in slices] or [card(0)]

    def memory(handle):
        if slices and handle not in slices:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        if handle.total is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(total=handle.total, free=handle.free, used=0)

    def slice_at(handle, number):
        if number >= len(slices):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return slices[number]

    def utilization(handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def by_uuid(uuid):
        return next(x for x in cards if x.uuid.encode() == uuid)

    # Dask's monitor then asks the stand-in too, and registers nothing that outlasts it.
    monkeypatch.setattr(nvml, "NVML_STATE", nvml.NVMLState.INITIALIZED)
    monkeypatch.setattr(nvml, "NVML_OWNER_PID", os.getpid())
    for name, answer in {
        "Init": lambda: None,
        "DeviceGetCount": lambda: len(whole),
        "DeviceGetHandleByIndex": whole.__getitem__,
        "DeviceGetHandleByUUID": by_uuid,
        "DeviceGetUtilizationRates": utilization,
        "DeviceGetMigMode": lambda handle: [bool(slices)] * 2,
        "DeviceGetMaxMigDeviceCount": lambda handle: 7,
        "DeviceGetMigDeviceHandleByIndex": slice_at,
        "DeviceGetMemoryInfo": memory,
        "DeviceGetName": lambda handle: handle.name,
        "DeviceGetUUID": lambda handle: handle.uuid,
        "DeviceGetCpuAffinity": lambda handle, words: [1 << handle.index],
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
