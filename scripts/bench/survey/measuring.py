"""Checks and times cases in turns, within a budget."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from statistics import median

import numpy as np

from mgdense.cli.selftest.answers import difference
from mgdense.cli.selftest.operations import TIMED
from mgdense.cli.selftest.operations.row import SOLVED
from scripts.bench.survey.bench import Sample
from scripts.bench.survey.case import Case
from scripts.bench.survey.peers import PEERS
from scripts.bench.survey.process import Failure, Process
from scripts.bench.survey.sizes import SMALL, for_compiling

PEER, RUNTIMES, BEFORE = "peer", ("embedded", "cluster"), " before"
SLOWER = 1.1
"""The ratio to an earlier time from which a line counts as slower."""
_TURNS, _TURNS_IF_SLOWER = 3, 9
_REPEATED_RUNS = 2
_MOST_SECONDS_A_TURN = 0.005


@dataclass
class Line:
    case: Case
    ms: dict[str, float] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)

    def ratio(self, name: str, other: str) -> float | None:
        return self.ms[name] / self.ms[other] if {name, other} <= self.ms.keys() else None

    def slower(self) -> list[str]:
        return [name for name in RUNTIMES if (self.ratio(name, name + BEFORE) or 0) > SLOWER]


def compile_kernels(processes: list[Process], cases: list[Case], deadline: float) -> None:
    """Runs each case once in one of the processes, which fills the cache of kernels on disk."""
    waiting: SimpleQueue[Case] = SimpleQueue()
    for case in cases:
        waiting.put(for_compiling(case))

    def work(process: Process) -> None:
        with closing(process), suppress(Empty):
            while time.monotonic() < deadline:
                with suppress(Failure):  # it is reported when the case is timed
                    process.ask(deadline, "sample", waiting.get_nowait())

    with ThreadPoolExecutor(len(processes)) as threads:
        list(threads.map(work, processes))


def measured(processes: dict[str, Process], cases: list[Case], deadline: float) -> list[Line]:
    """The lines that were finished in time. Each case may repeat for its share of what is left."""
    lines = []
    for done, case in enumerate(cases):
        share = (deadline - time.monotonic()) / (len(cases) - done)
        if share <= 0:
            break
        line = _line(processes, case, share, deadline)
        if time.monotonic() < deadline:
            lines.append(line)
    return lines


def confirmed(processes: dict[str, Process], lines: list[Line], deadline: float) -> list[Line]:
    """Times the slower lines again in new processes.

    The state of a process's allocator can make one line three times as slow, at every turn.
    """
    for _ in range(_REPEATED_RUNS):
        cases = [line.case for line in lines if line.slower() and not line.problems]
        if not cases or time.monotonic() > deadline:
            break
        for process in processes.values():
            process.close()
            process.start()
        again = {line.case: line for line in measured(processes, cases, deadline)}
        lines = [again.get(line.case, line) for line in lines]
    return lines


def _line(processes: dict[str, Process], case: Case, share: float, deadline: float) -> Line:
    line, start = Line(case), time.monotonic()

    def answers(method: str, *args: object) -> dict[str, list]:
        found = {}
        for name, process in processes.items():
            if name not in line.problems:
                try:
                    found[name] = process.ask(deadline, method, case, *args)
                except Failure as failure:
                    line.problems[name] = str(failure)
        return found

    samples = answers("sample")
    line.problems |= _wrong(processes[PEER], case, samples, deadline)
    times: dict[str, list[float]] = {name: [] for name in samples}
    patience = min(share / (2 * _TURNS * len(processes)), _MOST_SECONDS_A_TURN)
    for turn in range(1, _TURNS_IF_SLOWER + 1):
        found = answers("times", patience)
        for name, seconds in found.items():
            times[name] += seconds
        line.ms = {name: 1e3 * median(times[name]) for name in found}
        # Half a share, so that time is left for the cases whose first calls take longer than one.
        is_enough = turn >= _TURNS or time.monotonic() - start > share / 2
        if line.slower():
            is_enough = turn >= _TURNS and time.monotonic() - start > 8 * share
        if is_enough:
            break
    return line


def _wrong(
    peer: Process, case: Case, samples: dict[str, list[Sample]], deadline: float
) -> dict[str, str]:
    """Small results are held to NumPy in float64, and all are compared with the peer's."""
    ours = {name: sample for name, sample in samples.items() if name != PEER}
    problems = {}
    if PEER in samples:
        problems = {name: against_peer(case, x, samples[PEER]) for name, x in ours.items()}
    if case.shape == SMALL:
        try:
            wanted = peer.ask(deadline, "reference", case)
        except Failure as failure:
            return {PEER: f"the reference failed: {failure}"}
        problems = {x: against_reference(case, ours[x], wanted) or problems.get(x) for x in ours}
    return {name: problem for name, problem in problems.items() if problem}


def against_reference(case: Case, found: list[Sample], wanted: list[Sample]) -> str | None:
    if (shapes := [x[0] for x in found]) != (right := [x[0] for x in wanted]):
        return f"the shapes are {shapes}, not {right}"
    tolerance = TIMED[case.row].tolerance[case.dtype]
    pairs = zip(found, wanted, strict=True)
    return next(filter(None, (difference(a, b, tolerance) for (_, a), (_, b) in pairs)), None)


def against_peer(case: Case, found: list[Sample], peers: list[Sample]) -> str | None:
    """The peer rounds too, so a hundredth of the values may differ, as labels near a tie do."""
    tolerance = 10 * max(TIMED[case.row].tolerance[case.dtype], SOLVED[case.dtype])
    for (shape, ours), (right, theirs) in zip(found, peers, strict=False):
        if shape != right:
            return f"the shape is {shape}, and the peer's {right}"
        typical = np.abs(theirs[np.isfinite(theirs)]).mean() if theirs.size else 0
        close = np.isclose(ours, theirs, tolerance, tolerance * typical, equal_nan=True)
        if PEERS[case.row].is_comparable and (wrong := (~close).sum()) > close.size / 100:
            return f"{wrong:,} of {close.size:,} sampled values differ from the peer's"
    return None
