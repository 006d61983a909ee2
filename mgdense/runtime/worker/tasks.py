"""Programs as Dask tasks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dask.task_spec import Task, TaskRef

from mgdense.backends.base import Device
from mgdense.plan.programs.tasks import Tasks
from mgdense.plan.steps import Value
from mgdense.runtime.protocol.keys import Key, task_key
from mgdense.runtime.worker.plugin import run_task


def dask_tasks(
    tasks: Tasks,
    token: str,
    settings: tuple[Device, int | None],
    argument: Callable[[Value, int], Any],
) -> tuple[dict[Key, Task], dict[Value, Key]]:
    """The graph, and each result's key. `argument` supplies an input that no task makes."""
    graph, keys = dict[Key, Task](), dict[Value, Key]()
    for name, program in tasks.items():
        step, slot = program.steps[-1], name.worker
        inputs = [TaskRef(keys[x]) if x in keys else argument(x, slot) for x in program.inputs]
        after: dict[str, Any] = {f"after_{n}": TaskRef(keys[x]) for n, x in enumerate(step.after)}
        keys[step.output] = key = task_key(name, token)
        graph[key] = Task(key, run_task, *settings, program, *inputs, **after)
    return graph, keys
