"""Lets a step write its result over an input that has no other owner and no other use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from mgdense.expr.work import Work
from mgdense.plan.steps import Step, Value


def in_place(
    steps: Sequence[Step], donated: Collection[Value], shared: Collection[Value], in_order: bool
) -> list[Work]:
    """Each step's work, allowed to overwrite its inputs wherever that is safe.

    The `shared` values leave the program. Unless the steps run `in_order`, any other reader of a
    value could run later, so only a value's sole reader may overwrite it.
    """
    works = [step.work for step in steps]
    fresh = [x.output for x in steps if not x.output.on_host and x.work.is_new]
    if not (owned := {*donated, *fresh}.difference(shared)):
        return works
    readers: dict[Value, list[int]] = defaultdict(list)
    for number, step in enumerate(steps):
        if not step.work.is_new:  # its result may be a view of any input
            owned.difference_update(step.inputs)
        for value in step.inputs if step.work.reads_values else ():
            readers[value].append(number)
    unshared: dict[int, dict[int, Value]] = defaultdict(dict)
    for value, (*others, last) in readers.items():
        if value in owned and last not in others and (in_order or not others):
            unshared[last][steps[last].inputs.index(value)] = value
    for number, inputs in unshared.items():
        if not steps[number].on_host:
            works[number] = works[number].in_place(inputs)
    return works
