"""Draws the benchmark's tables: how many times as fast as its fastest peer each work is."""

from __future__ import annotations

import re
from pathlib import Path

_OURS, _PEERS = "mgdense", ("Peer", "CuPy", "PyTorch", "JAX", "flashlib", "cuBLAS")
_FASTER, _SLOWER = "#4d8a00", "#c2571a"


def speedups(markdown: str) -> dict[str, list[tuple[str, float]]]:
    """By heading, from every table that has our time and a peer's."""
    found: dict[str, list[tuple[str, float]]] = {}
    title, heads = "", []
    for line in markdown.replace("`", "").splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if line.startswith("#"):
            title = line.lstrip("# ")
        if not line.startswith("|"):
            heads = []
        elif not heads:
            heads = [cell.removesuffix(", ms") for cell in cells]
        else:
            times = {
                name: float(cell.replace(",", ""))
                for name, cell in zip(heads, cells, strict=True)
                if re.fullmatch(r"[\d,.]+", cell)
            }
            if _OURS in times and (peers := [times[name] for name in _PEERS if name in times]):
                found.setdefault(title, []).append((cells[0], min(peers) / times[_OURS]))
    return found


def draw(source: Path, target: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    if not (groups := speedups(source.read_text(encoding="utf-8"))):
        raise SystemExit(f"{source} has no table with times of {_OURS} and a peer")
    heights = [len(rows) + 1 for rows in groups.values()]
    with rc_context({"text.parse_math": False, "font.size": 8, "svg.hashsalt": _OURS}):
        figure = Figure((9, 0.2 * sum(heights) + 1), layout="constrained")
        panels = figure.subplots(len(groups), sharex=True, height_ratios=heights, squeeze=False)
        for (axes,), (title, rows) in zip(panels, groups.items(), strict=True):
            labels, ratios = zip(*rows, strict=True)
            colours = [_FASTER if ratio >= 1 else _SLOWER for ratio in ratios]
            bars = axes.barh(range(len(rows)), [x - 1 for x in ratios], left=1, color=colours)
            axes.bar_label(bars, [f"{ratio:.2g}" for ratio in ratios], padding=2)
            axes.set_yticks(range(len(rows)), labels)
            axes.set(xscale="log", xlim=(0.2, 40), ylim=(len(rows) - 0.5, -0.5))
            axes.set_title(title, loc="left", fontweight="bold")
            axes.axvline(1, color="black", linewidth=0.8)
            axes.spines[["top", "right", "left"]].set_visible(False)
        ticks = [0.25, 0.5, 1, 2, 4, 8, 16, 32]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
        axes.set_xlabel("Times as fast as the fastest peer")
        figure.savefig(target, dpi=110)
