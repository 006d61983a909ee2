"""`mgdense info`: what was found, and what is missing."""

from __future__ import annotations

import argparse
import platform
from dataclasses import asdict
from importlib import metadata
from typing import Any

import mgdense as mg
from mgdense.cli.cluster import open_context
from mgdense.cli.report import gigabytes, table

# Each package, with the names that it is distributed under.
_PACKAGES = {
    "numpy": ("numpy",),
    "ml_dtypes": ("ml_dtypes",),
    "dask": ("dask",),
    "distributed": ("distributed",),
    "cupy": ("cupy-cuda13x", "cupy-cuda12x", "cupy"),
    "rmm": ("rmm-cu13", "rmm-cu12", "rmm"),
    "dask-cuda": ("dask-cuda",),
    "numba": ("numba",),
}


def run(args: argparse.Namespace) -> dict[str, Any]:
    gpus = mg.gpus()
    packages = {
        package: next(
            (d.version for name in names for d in metadata.distributions(name=name)), None
        )
        for package, names in _PACKAGES.items()
    }
    with open_context(args) as ctx:
        return {
            "mgdense": mg.__version__,
            "python": platform.python_version(),
            "packages": packages,
            "missing": [package for package, version in packages.items() if version is None],
            "driver": gpus.driver,
            "gpus": gpus.names,
            "gpu_problem": gpus.problem,
            "device": ctx.device,
            "workers": [asdict(worker) for worker in ctx.workers()],
        }


def describe(found: dict[str, Any]) -> str:
    rows = [
        ("mgdense", found["mgdense"]),
        ("Python", found["python"]),
        *((name, version or "missing") for name, version in found["packages"].items()),
        ("Driver", f"CUDA {found['driver']}" if found["driver"] else "missing"),
        ("GPUs", ", ".join(found["gpus"]) or "none"),
        ("Device", found["device"]),
        *(("Worker", f"{w['name']}, {gigabytes(w['memory'])}") for w in found["workers"]),
    ]
    notes = [f"No GPU can be used in this process: {found['gpu_problem']}."] * bool(
        found["gpu_problem"]
    )
    if found["missing"]:
        notes.append(
            "The cu12 or cu13 extra, whichever matches the driver, installs what is missing."
        )
    return "\n\n".join([table(rows), *notes])
