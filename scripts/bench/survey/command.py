"""`scripts/benchmark survey`."""

from __future__ import annotations

import argparse
import json
import os
import time
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import mgdense as mg
from mgdense.cli.selftest.operations import OPERATIONS, TIMED
from scripts.bench.survey import peers, report, sizes
from scripts.bench.survey.case import Case
from scripts.bench.survey.measuring import (
    BEFORE,
    PEER,
    RUNTIMES,
    Line,
    compile_kernels,
    confirmed,
    measured,
)
from scripts.bench.survey.process import ROOT, Process, Setup, with_our_table

_COMPILING_SHARE, _CONFIRMING_SHARE = 0.35, 0.15  # of the budget
_MOST_COMPILERS = 12
_POOL, _PEER_POOL, _COMPILER_POOL = 0.15, 0.08, 0.06  # of the GPU's memory
_FAMILIES = {row.name: name for name, rows in OPERATIONS.items() for row in rows if row.covers}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark survey",
        description="Times every public operation beside a peer. "
        "Exits with 1 if a line is wrong, fails, is left out, or is slower than before.",
    )
    add = parser.add_argument
    add("words", nargs="*", metavar="WORD", help="keep the cases with one of these in their "
        "name, size, family or public names; 'limits' keeps the sweeps")  # fmt: skip
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--runtime", choices=RUNTIMES, help="only this one")
    add("--workers", type=int, default=1, help="of the cluster")
    add("--budget", type=float, default=280, metavar="SECONDS", help="280 by default")
    add("--compilers", type=int, metavar="N", help="processes that first compile the kernels")
    add("--save", type=Path, metavar="JSON")
    add("--against", type=Path, metavar="PATH", help="a checkout to time in turns, or a saved run")
    return parser


def main(arguments: list[str]) -> int:
    start, parser = time.monotonic(), _parser()
    args = parser.parse_args(arguments)
    gpus = mg.gpus()
    if args.device == "cuda" and gpus.problem:
        parser.error(f"give --device cpu, or use a GPU: {gpus.problem}")
    saved = None
    if args.against and args.against.is_file():
        saved, args.against = json.loads(args.against.read_text()), None
    if args.against and not (args.against / "mgdense").is_dir():
        parser.error(f"{args.against} is neither a saved run nor a checkout of mgdense")
    if args.save and not args.save.parent.is_dir():
        parser.error(f"there is no folder {args.save.parent} to save in")
    cases, sides = _chosen(args.words, args.device)
    if not cases:
        parser.error(f"no case has any of {args.words}")
    if not peers.torch and any(peers.PEERS[x.row].library == peers.TORCH for x in cases):
        parser.error("these cases need PyTorch; install the benchmark extra")
    machine = gpus.names[0] if args.device == "cuda" else "the CPU"
    print(f"\n## survey, on {machine}", flush=True)
    lines = _run(args, cases, start)
    finished = {line.case for line in lines}
    left_out = [case for case in cases if case not in finished]
    if args.save:
        report.save(args.save, machine, lines, left_out)
    if saved:
        report.add_earlier_times(lines, saved)
    report.show(lines, sides, left_out)
    return int(bool(left_out) or any(line.slower() or _has_failed(line) for line in lines))


def _has_failed(line: Line) -> bool:
    """What only the other checkout cannot do is no fault of this one."""
    return any(not name.endswith(BEFORE) for name in line.problems)


def _chosen(words: list[str], device: str) -> tuple[list[Case], report.Sides]:
    def is_kept(case: Case, more: str = "") -> bool:
        text = f"{case} {_FAMILIES[case.row]} {TIMED[case.row].covers} {more}".lower()
        return not words or any(word.lower() in text for word in words)

    sides = {x.what: x.sides() for x in sizes.SWEEPS if x.runs_on(device)}
    sides = {what: pair for what, pair in sides.items() if is_kept(pair[0], f"limits {what}")}
    swept = [case for pair in sides.values() for case in pair]
    cases = [*filter(is_kept, sizes.cases(device)), *swept]
    # If the budget ends, the ufuncs are missed least.
    return sorted(dict.fromkeys(cases), key=lambda case: _FAMILIES[case.row] == "ufuncs"), sides


def _run(args: argparse.Namespace, cases: list[Case], start: float) -> list[Line]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="mgdense-survey-")))
        roots = {"": ROOT}
        if args.against:
            roots[BEFORE] = with_our_table(args.against, folder / "before")
        compilers = args.compilers
        if compilers is None:
            compilers = min(len(os.sched_getaffinity(0)), _MOST_COMPILERS) * (args.device == "cuda")
        for number, root in enumerate(roots.values() if compilers else (), 1):
            setup = Setup(args.device, folder, _COMPILER_POOL)
            deadline = start + args.budget * _COMPILING_SHARE * number / len(roots)
            compile_kernels([Process(setup, root) for _ in range(compilers)], cases, deadline)
        processes = {PEER: Process(Setup(args.device, folder, _PEER_POOL, is_peer=True))}
        for runtime in [args.runtime] if args.runtime else RUNTIMES:
            setup = Setup(args.device, folder, _POOL, args.workers * (runtime == "cluster"))
            processes |= {runtime + when: Process(setup, root) for when, root in roots.items()}
        for process in processes.values():
            stack.enter_context(closing(process)).start()
        deadline = start + args.budget
        reserve = args.budget * _CONFIRMING_SHARE if args.against else 0
        return confirmed(processes, measured(processes, cases, deadline - reserve), deadline)
