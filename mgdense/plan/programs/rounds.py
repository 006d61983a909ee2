"""Divides a loop's body among the workers. Each does the client's steps itself.

A *round* is a program, and then an exchange of the values that other workers need. All workers make
the same merges in the same order, so their copies of the small values stay equal.
"""

from __future__ import annotations

import uuid
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from mgdense.expr.dtypes import INT64
from mgdense.expr.work import Solve
from mgdense.plan.costs import peak_bytes
from mgdense.plan.programs.loop_body import Body
from mgdense.plan.programs.program import Program, program_of
from mgdense.plan.programs.stages import ProgramId, changes_worker
from mgdense.plan.programs.tasks import Name
from mgdense.plan.steps import CLIENT, Plan, Step, Value, with_offsets

Need = tuple[Value, int]
"""A value, and a worker that must have it."""


class Round(NamedTuple):
    program: Program
    sends: dict[tuple[Value, ...], list[int]]
    """Each message, with its receivers."""
    receives: dict[int, list[Value]]
    """By sender."""
    frees: list[Value]


@dataclass(frozen=True, eq=False)
class LoopProgram:
    """One worker's part in a loop."""

    id: ProgramId
    leader: int | None
    """The worker that says when time is up. None if this one works alone."""
    inputs: list[Value]
    setup: list[Round]
    rounds: list[Round]
    state: list[Value]
    results: list[Value]
    done: Value | None
    returned: list[Value]
    """A vector of the steps taken and whether the loop is done, and then some of the `state`."""
    kept: dict[Value, Name]
    peak_bytes: int
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def exchanges(self) -> bool:
        return self.leader is not None


def loop_programs(body: Body) -> list[LoopProgram] | str:
    """A program for each worker that has a part, or else why the steps must be separate calls."""
    if (found := _PROGRAMS.get(body)) is None:
        found = _PROGRAMS[body] = _programs(body)
    return found


_PROGRAMS: WeakKeyDictionary[Body, list[LoopProgram] | str] = WeakKeyDictionary()


def _programs(body: Body) -> list[LoopProgram] | str:
    plan, worker = body.plan, body.plan.limits.worker
    if obstacle := next(filter(None, (_obstacle(plan, step) for step in plan.steps)), None):
        return obstacle
    placed = (worker(x.slot) for x in (*body.state, *(step.output for step in plan.steps)))
    leader, *_ = workers = sorted({x for x in placed if x is not None}) or [0]
    homes = [leader if x.slot is None else worker(x.slot) or 0 for x in body.state]
    following = dict(zip(body.state, body.results, strict=True))
    wanted = [*zip(body.state, homes, strict=True)]
    wanted += [(body.done, w) for w in workers if body.done]
    repeated = _Division(plan, wanted, body.hoisted, following)
    repeated.ensure_messages(leader, workers[1:])  # even an empty one says whether time is up
    once = _Division(plan, repeated.inputs, (), {})
    if (most := repeated.most_received()) > plan.limits.tuning.exchanged_bytes:
        return f"a worker receives {most:,} bytes in each step"
    programs, peak = [], peak_bytes(plan)
    for own in workers:
        state = [x for x in body.state if (x, own) in repeated.inputs]
        results = [following[x] for x in state]
        rounds = repeated.rounds(own, [*results, *filter(None, [body.done])])
        at_home = [(n, x) for n, x in enumerate(body.state) if homes[n] == own]
        program = LoopProgram(
            ProgramId(0, own),
            leader if workers[1:] else None,
            with_offsets([x for x, w in once.inputs if w == own]),
            once.rounds(own, with_offsets([x for x, w in repeated.inputs if w == own])),
            rounds,
            state,
            results,
            body.done,
            [Value((2,), INT64, "C", own, True), *(x for n, x in at_home if n not in body.kept)],
            {x: body.kept[n] for n, x in at_home if n in body.kept},
            peak + sum(x.nbytes for x in state),
        )
        programs.append(program)
    return programs


def _obstacle(plan: Plan, step: Step) -> str | None:
    if plan.limits.n_workers > 1 and step.work.is_piece:
        return "it gathers rows from other workers"
    if type(step.work) is Solve and step.inputs[0].nbytes > plan.limits.tuning.small_bytes:
        return "it solves a large system, with as many threads as the client has"
    if step.slot is not CLIENT and changes_worker(plan, step):
        return "a stored block changes its worker"
    return step.work.needs_task


class _Division:
    """Which workers make or receive each value, and in which round."""

    def __init__(
        self,
        plan: Plan,
        wanted: Iterable[Need],
        given: Collection[Value],
        following: Mapping[Value, Value],
    ) -> None:
        """A worker that reads a key of `following` must also have its value, for the next step."""
        self._plan = plan
        makers = {step.output: step for step in plan.steps if step.output not in given}
        self.inputs: dict[Need, None] = {}
        readers, stack = defaultdict[Value, set[int]](set), [*wanted]
        while stack:
            value, worker = stack.pop()
            if worker in readers[value]:
                continue
            readers[value].add(worker)
            if value in following:
                stack.append((following[value], worker))
            if value not in makers:
                self.inputs[value, worker] = None
            elif (home := plan.limits.worker(value.slot)) in (CLIENT, worker):
                stack += [(x, worker) for x in makers[value].inputs]
            else:
                stack.append((value, home or 0))
        self._steps = defaultdict[tuple[int, int], list[Step]](list)
        """By worker and round."""
        self._messages = defaultdict[tuple[int, int, int], list[Value]](list)
        """By sender, receiver and round."""
        self._schedule(makers.values(), readers)

    def _schedule(self, steps: Iterable[Step], readers: Mapping[Value, set[int]]) -> None:
        ready = Counter[Need]()
        for step in steps:
            made, home = step.output, self._plan.limits.worker(step.slot)
            for worker in sorted(readers[made], key=lambda w: w != home):
                if home is None or home == worker:
                    ready[made, worker] = max((ready[x, worker] for x in step.inputs), default=0)
                    self._steps[worker, ready[made, worker]].append(step)
                else:
                    ready[made, worker] = ready[made, home] + 1
                    self._messages[home, worker, ready[made, home]].append(made)
        self._count = 1 + max(ready.values(), default=0)

    def ensure_messages(self, sender: int, receivers: list[int]) -> None:
        for receiver in receivers:
            self._messages.setdefault((sender, receiver, 0), [])

    def most_received(self) -> int:
        received = Counter[int]()
        for (_, receiver, _), values in self._messages.items():
            received[receiver] += sum(x.nbytes for x in values)
        return max(received.values(), default=0)

    def rounds(self, worker: int, outputs: list[Value]) -> list[Round]:
        """A worker's rounds, after which it holds only its inputs and these outputs."""
        later, rounds = {*outputs}, list[Round]()
        lasting = later | {*with_offsets([x for x, _ in self.inputs])}
        for number in reversed(range(self._count)):
            messages = [(a, b, x) for (a, b, n), x in self._messages.items() if n == number]
            sends: dict[tuple[Value, ...], list[int]] = {}
            for receiver, values in ((b, x) for a, b, x in messages if a == worker):
                sends.setdefault(tuple(values), []).append(receiver)
            receives = {sender: x for sender, receiver, x in messages if receiver == worker}
            sent, steps = {x for each in sends for x in each}, self._steps[worker, number]
            made = [step.output for step in steps if step.output in later or step.output in sent]
            program = program_of(self._plan, steps, made)
            used = sent.union(program.inputs)
            rounds.append(Round(program, sends, receives, [*used - later - lasting]))
            later |= used
        return rounds[::-1]
