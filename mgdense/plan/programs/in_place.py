"""Lets a step write its result over an input that has no other owner and no other use."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat

from mgdense.expr.formula import Elements
from mgdense.expr.work import Assemble, Work
from mgdense.layout import Shape
from mgdense.plan.steps import Plan, Step, Value


def in_place(steps: Sequence[Step], shared: Collection[Value], in_order: bool) -> list[Work]:
    """Each step's work, allowed to overwrite its inputs wherever that is safe.

    The `shared` values leave the program. Unless the steps run `in_order`, any other reader of a
    value could run later, so only a value's sole reader may overwrite it.
    """
    works = [step.work for step in steps]
    fresh = {x.output for x in steps if not x.output.on_host and x.work.is_new}
    if not (owned := fresh.difference(shared)):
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


def shared_blocks(plan: Plan) -> set[Value]:
    """The blocks that the plan gives a second owner: an array, a view or a user's function."""
    owners = Counter(chain(plan.given, *plan.roots, *plan.results.values()))
    outputs, shared = {*plan.outputs}, set[Value]()
    for step in reversed(plan.steps):
        escapes = step.output in outputs or step.output in shared
        if not step.work.is_new and (escapes or step.work.needs_task):
            shared.update([step.output], step.inputs, [x.base for x in step.inputs])
    return {x for x in shared | outputs if not x.on_host and (x in shared or owners[x] > 1)}


def divided(
    plan: Plan, donated: Sequence[Value | None], offsets: Mapping[Value, Shape]
) -> tuple[Plan, Plan]:
    """The plan in two parts. The second has only steps that overwrite blocks, and cannot fail.

    Each block of the one root may overwrite its `donated` block. `offsets` are those of the cropped
    inputs. The first part's root lists the values that the second needs.
    """
    (root,), makers = plan.roots, {step.output: step for step in plan.steps}
    operands = [x for new in root if new in makers for x in makers[new].inputs if x in makers]
    shared = shared_blocks(replace(plan, outputs=[*plan.outputs, *operands]))
    read = set[Value]().union(*plan.results.values(), *[step.awaited for step in plan.steps])
    # The CPU reads a block from its file during the step that uses it, which may fail.
    loaded = {step.output for step in plan.steps if step.work.reads_file}
    found: dict[Value, Step] = {}
    for old, new in zip(donated, root, strict=True):
        if old and new in makers and new not in read and shared.isdisjoint((old, new)):
            step = _overwriting(makers[new], old, offsets)
            if step and loaded.isdisjoint(step.inputs):
                found[old] = step
    readers = Counter(x for step in found.values() for x in step.inputs)
    last = [step for old, step in found.items() if readers[old] == 1]
    waiting = {x for step in last for x in step.inputs if x in makers}
    if sum(x.nbytes for x in waiting) >= sum(step.output.nbytes for step in last):
        last = []  # keeping the operands would take all the memory that is saved
    late = {step.output for step in last}
    needed = dict.fromkeys(x for x in chain(root, *[x.inputs for x in last]) if x not in late)
    outputs = [x for x in (*plan.outputs, *needed) if x in makers and x not in late]
    rest = [step for step in plan.steps if step.output not in late]
    given = plan.given | {value.base: source for value, source in plan.given.items()}
    first = replace(plan, steps=rest, given=given, roots=[[*needed]], outputs=outputs, _derived={})
    return first, replace(plan, steps=last, _derived={})


def _overwriting(step: Step, old: Value, offsets: Mapping[Value, Shape]) -> Step | None:
    """The step with its result in the memory of `old`, if that is safe.

    It reads whole blocks in place of their crops, which would hide that they overlap the result.
    """
    if type(work := step.work) is not Assemble or not work.cannot_fail:
        return None
    inputs = tuple(dict.fromkeys(x.base for x in step.inputs))

    def uncropped(read: Elements) -> Elements:
        starts = offsets.get(source := step.inputs[read.input], repeat(0))
        axes = (x._replace(start=x.start + n) for x, n in zip(read.axes, starts, strict=False))
        return Elements(inputs.index(source.base), tuple(axes))

    copying = replace(work, pieces=tuple((x.with_reads(uncropped), at) for x, at in work.pieces))
    if old not in inputs or (work := copying.in_place({inputs.index(old): old})) is copying:
        return None
    return step._replace(work=work, inputs=inputs)
