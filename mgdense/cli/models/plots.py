"""The pictures of `--plot`."""

from __future__ import annotations

import argparse
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from mgdense.cli.files import outputs
from mgdense.cli.report import printable

_MOST_BARS, _MOST_LETTERS = 25, 40
_STYLE = {
    # A column's name is text, whatever the user's matplotlibrc says.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def check(path: Path | None, overwrite: bool, coming_folder: Path | None) -> None:
    if path is None:
        return
    if not find_spec("matplotlib"):
        raise argparse.ArgumentTypeError("--plot needs matplotlib; install it, or the plot extra")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"--plot takes a .png, .svg or .pdf file, got {path}")
    if path.exists() or coming_folder is None or coming_folder.resolve() != path.parent.resolve():
        outputs.check_file(path, overwrite)


@contextmanager
def _axes(path: Path, count: int = 1, **labels: str) -> Iterator[Any]:
    """One pair of axes, or several side by side. The picture is saved at the end."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((4 + 3 * count, 4.5), 130, layout="constrained")
        yield figure.subplots(1, count, subplot_kw={"axisbelow": True, **labels})
        figure.savefig(picture := io.BytesIO(), format=path.suffix[1:].lower())
    outputs.save(path.parent, {path.name: picture.getvalue()})


def convergence(path: Path, objective: list[float]) -> None:
    with _axes(path, title="Convergence", xlabel="Step", ylabel="Objective") as axes:
        axes.plot(np.arange(len(objective)) + 1, objective, marker=".")
        axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.3)


def coefficients(path: Path, names: list[str], values: Any) -> None:
    """Of the first target, if there are several."""
    first = np.atleast_2d(values)[0]
    shown = np.argsort(np.abs(first))[-_MOST_BARS:]
    title = "Coefficients" if len(shown) == len(first) else f"The {len(shown)} largest coefficients"
    with _axes(path, title=title, ylabel="Column") as axes:
        labels = [printable(names[j])[:_MOST_LETTERS] for j in shown]
        axes.barh(range(len(shown)), first[shown], tick_label=labels)
        axes.grid(axis="x", alpha=0.3)


def explained_variance(path: Path, shares: list[float]) -> None:
    percent, numbers = 100 * np.array(shares), np.arange(len(shares)) + 1
    with _axes(
        path, title="Explained variance", xlabel="Component", ylabel="% of the total"
    ) as axes:
        axes.bar(numbers, percent, label="Each")
        axes.plot(numbers, percent.cumsum(), "C1.-", label="Together")
        axes.locator_params(axis="x", integer=True)
        axes.set_ylim(0, 102)
        axes.grid(axis="y", alpha=0.3)
        axes.legend()


def clusters(path: Path, inertia: list[float], sizes: list[int]) -> None:
    with _axes(path, 2) as (steps, rows):
        steps.set(title="Inertia", xlabel="Steps taken", ylabel="Sum of squared distances")
        steps.plot(inertia, marker=".")
        rows.set(title="Cluster sizes", xlabel="Clusters, largest first", ylabel="Rows")
        if len(sizes) <= _MOST_BARS:
            order = np.argsort(np.negative(sizes), kind="stable")
            rows.bar(range(len(sizes)), np.take(sizes, order), tick_label=order)
        else:
            rows.stairs(sorted(sizes, reverse=True), fill=True)
        steps.locator_params(axis="x", integer=True)
        for axes in (steps, rows):
            axes.grid(axis="y", alpha=0.3)
