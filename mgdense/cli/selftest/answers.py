"""Runs each operation on each layout, and compares its answer with NumPy's."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli.report import Steps
from mgdense.cli.selftest import operands
from mgdense.cli.selftest.operations import CHECKS
from mgdense.cli.selftest.operations.files import FILES
from mgdense.cli.selftest.operations.row import Operation


def checked(
    ctx: mg.Context, n_workers: int, folder: Path | None, steps: Steps
) -> Iterator[dict[str, Any]]:
    """An entry for each check. They end early if a GPU or the cluster fails."""
    families = {name: rows for name, rows in CHECKS.items() if folder or name != FILES}
    steps.expected += len(families) * len(operands.LAYOUTS)
    with mg.Context(device="cpu") as cpu:
        for layout in operands.LAYOUTS:
            host = operands.in_numpy(cpu, layout, n_workers, folder)
            ours = operands.on_workers(ctx, host)
            for family, rows in families.items():
                with steps.step(family):
                    for operation in rows:
                        entry = {"family": family, "name": operation.name, "layout": str(layout)}
                        try:
                            yield entry | {"problem": _problem(operation, ours, host)}
                        except Exception as error:
                            yield entry | {"problem": f"{type(error).__name__}: {error}"}
                            if isinstance(error, mg.DeviceError):
                                return


def _problem(operation: Operation, ours: operands.Operands, host: operands.Operands) -> Any:
    found, wanted = _values(operation.ours(ours)), _values(operation.reference(host))
    tolerance = operation.tolerance[host.layout.dtype]
    differences = (difference(*pair, tolerance) for pair in zip(found, wanted, strict=True))
    return next(filter(None, differences), None)


def _values(results: Any) -> list[Any]:
    results = results if isinstance(results, tuple) else (results,)
    return [np.asarray(value) for value in mg.compute(*results)]


def difference(found: Any, wanted: Any, tolerance: float) -> str | None:
    if found.shape != wanted.shape:
        return f"the shape is {found.shape}, not {wanted.shape}"
    typical = np.abs(wanted).mean(where=np.isfinite(wanted)) if tolerance else 0
    wrong = ~np.isclose(found, wanted, tolerance, tolerance * typical, equal_nan=True)
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    if not at:
        return f"it is {found}, not {wanted}"
    return (
        f"{wrong.sum():,} of {wrong.size:,} values are wrong; "
        f"the first, at {list(at)}, is {found[at]}, not {wanted[at]}"
    )
