"""Repeats a loop's program in one process: embedded, on the client or on a worker."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from mgdense.backends.base import Block
from mgdense.expr.work import Upload
from mgdense.plan.programs.rounds import LoopProgram, Round
from mgdense.plan.steps import Value
from mgdense.runtime.execution.executor import Executor

Tick = Callable[[int], bool]
"""Is told how many steps are finished, and says whether there is time for more. It may raise."""


class Peers(Protocol):
    def swap(self, sent: Sequence[tuple[Any, list[int]]], senders: Sequence[int]) -> list[Any]:
        """Sends each message to its receivers, and returns one from each of the `senders`."""


class Loop:
    def __init__(
        self,
        executor: Executor,
        program: LoopProgram,
        inputs: Sequence[Block],
        peers: Peers | None = None,
    ) -> None:
        self._executor, self._program, self._peers = executor, program, peers
        self._values: dict[Value, Any] = dict(zip(program.inputs, inputs, strict=True))

    def run(self, steps: int, tick: Tick) -> tuple[list[Any], list[Block]]:
        """Takes at least one step. Returns what the program returns, and what it keeps."""
        program, values = self._program, self._values
        for each in program.setup:
            self._run_round(each, False, is_first=True)
        temporary = {*program.results}.difference(values)
        count, is_done, is_late = self._on_gpu(steps, tick)
        while count < steps and not (is_done or is_late):
            # Without a leader, the clock could stop one worker and not another.
            is_late = not tick(count) and program.leader in (None, program.id.worker)
            for each in program.rounds:
                is_late = self._run_round(each, is_late, is_first=not count)
            is_done = bool(program.done and self._fetched(values[program.done]))
            values.update([*zip(program.state, map(values.get, program.results), strict=True)])
            for result in temporary:
                del values[result]
            count += 1
        small = [self._fetched(values[x]) for x in program.returned[1:]]
        return [np.array([count, is_done]), *small], [values[x] for x in program.kept]

    def _on_gpu(self, steps: int, tick: Tick) -> tuple[int, bool, bool]:
        """Takes as many steps as can be replayed with no wait for the host."""
        program, values = self._program, self._values
        if program.exchanges or any(x.on_host for x in program.state):
            return 0, False, False
        changes = {x: y for x, y in zip(program.state, program.results, strict=True) if x is not y}
        outputs = [*changes.values(), *filter(None, [program.done])]
        body = program.rounds[0].program
        found = self._executor.repeat(body, [*changes], outputs, values, steps, tick)
        values.update(zip(changes, found.state, strict=True))
        return found.steps, found.is_done, found.is_late

    def _run_round(self, each: Round, is_late: bool, is_first: bool) -> bool:
        """Returns whether time is up, which the leader's message says."""
        values, (program, sends, receives, frees) = self._values, each
        if program.steps:
            inputs = [*map(values.__getitem__, program.inputs)]
            if is_first and (memory := self._executor.memory):
                memory.prepare(program, inputs, lambda: self._program.peak_bytes, is_whole=True)
                values.update(zip(program.inputs, inputs, strict=True))
            values.update(zip(program.outputs, self._executor.run(program, inputs), strict=True))
        if self._peers and (sends or receives):
            messages = [
                ((is_late, [self._fetched(values[x]) for x in sent]), receivers)
                for sent, receivers in sends.items()
            ]
            replies = self._peers.swap(messages, [*receives])
            for wanted, (was_late, arrays) in zip(receives.values(), replies, strict=True):
                values.update(zip(wanted, map(self._uploaded, wanted, arrays), strict=True))
                is_late = is_late or was_late
        for value in frees:
            del values[value]
        return is_late

    def _fetched(self, block: Any) -> Any:
        if isinstance(block, np.ndarray):
            return block
        with (backend := self._executor.backend).active(waits=False):
            return backend.on_host(block)

    def _uploaded(self, value: Value, array: Any) -> Block:
        if value.on_host or self._executor.memory is None:
            return array
        with (backend := self._executor.backend).active():
            return backend.run(Upload("C" if array.flags.c_contiguous else "F"), [array])
