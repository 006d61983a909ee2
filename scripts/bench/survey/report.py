"""The survey's tables, with the worst lines first, and its lines as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from scripts.bench.survey.case import Case
from scripts.bench.survey.measuring import BEFORE, PEER, RUNTIMES, SLOWER, Line
from scripts.bench.survey.peers import PEERS
from scripts.bench.survey.sizes import SMALL
from scripts.bench.timing import heading, row

_WORST, _CLIFF = 15, 1.5

Sides = dict[str, tuple[Case, Case]]


def show(lines: list[Line], sides: Sides, left_out: list[Case]) -> None:
    if any(name.endswith(BEFORE) for line in lines for name in line.ms):
        _slower(lines)
    swept = {case for pair in sides.values() for case in pair}
    large = [line for line in lines if line.case.shape != SMALL and line.case not in swept]
    small = [line for line in lines if line.case.shape == SMALL]
    for runtime in RUNTIMES:
        for size, some in (("large", large), ("small", small)):
            _times(f"The worst ratios: {size}, {runtime}", _worst(some, runtime))
    _cliffs(lines, sides)
    problems = [
        (str(line.case), name, " ".join(problem.split())[:200])
        for line in lines
        for name, problem in line.problems.items()
    ]
    _table("Wrong or failed", ("Case", "Where", "Problem"), problems)
    if left_out:
        print("\n### Left out when the budget ended\n\n" + "; ".join(map(str, left_out)))
    _times("Every line", lines)
    print(
        f"\n{len(lines)} cases ran, with {len(problems)} problems; {len(left_out)} were left out."
    )


def _table(title: str, names: Iterable[str], rows: list[Any]) -> None:
    if rows:
        print(f"\n### {title}\n")
        heading(*names)
        for cells in rows:
            row(*cells)


def _ms(line: Line, name: str) -> str | None:
    return f"{line.ms[name]:.3f}" if name in line.ms else None


def _worst(lines: list[Line], runtime: str) -> list[Line]:
    """The worst line of each row, so that one slow operation does not fill the table."""
    worst: dict[str, Line] = {}
    timed = [line for line in lines if line.ratio(runtime, PEER)]
    for line in sorted(timed, key=lambda line: -line.ratio(runtime, PEER)):
        worst.setdefault(line.case.row, line)
    return list(worst.values())[:_WORST]


def _times(title: str, lines: list[Line]) -> None:
    rows = [
        (
            str(line.case),
            PEERS[line.case.row].library,
            _ms(line, PEER),
            *(cell for name in RUNTIMES for cell in (_ms(line, name), line.ratio(name, PEER))),
        )
        for line in lines
    ]
    _table(title, ("Case", "Peer", "ms", "Embedded, ms", "Ratio", "Cluster, ms", "Ratio"), rows)


def _slower(lines: list[Line]) -> None:
    rows = [
        (str(x.case), name, _ms(x, name + BEFORE), _ms(x, name), x.ratio(name, name + BEFORE))
        for x in lines
        for name in x.slower()
    ]
    rows.sort(key=lambda cells: -cells[-1])
    print(f"\n{len(rows)} lines take over {SLOWER} times as long as before.")
    _table("Slower than before", ("Case", "Runtime", "Before, ms", "ms", "Ratio"), rows)


def _cliffs(lines: list[Line], sides: Sides) -> None:
    by_case, rows = {line.case: line for line in lines}, []
    for what, pair in sides.items():
        below, above = (by_case.get(case, Line(case)) for case in pair)
        steps = {x: above.ms[x] / below.ms[x] for x in below.ms.keys() & above.ms.keys()}
        for name in filter(steps.__contains__, RUNTIMES):
            factor = max(steps[name], 1 / steps[name])
            times = (_ms(below, name), _ms(above, name), steps[name], steps.get(PEER))
            rows.append((factor, (what, name, *times, "CLIFF" * (factor >= _CLIFF))))
    rows.sort(key=lambda pair: -pair[0])
    names = ("Limit", "Runtime", "Below, ms", "Above, ms", "Step", "The peer's step", "")
    _table("Where a method changes", names, [cells for _, cells in rows])


def save(path: Path, machine: str, lines: list[Line], left_out: list[Case]) -> None:
    saved = {str(line.case): {"ms": line.ms, "problems": line.problems} for line in lines}
    whole = {"machine": machine, "lines": saved, "left_out": list(map(str, left_out))}
    path.write_text(json.dumps(whole, indent=1))


def add_earlier_times(lines: list[Line], saved: dict[str, Any]) -> None:
    for line in lines:
        earlier = saved["lines"].get(str(line.case), {"ms": {}})["ms"]
        line.ms |= {name + BEFORE: earlier[name] for name in RUNTIMES if name in earlier}
