"""Joins a product's step to the elementwise step that alone reads it. The bits stay the same."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from mgdense.expr import work
from mgdense.expr.formula import Elements
from mgdense.expr.window import Window
from mgdense.layout import whole
from mgdense.plan.steps import Step, Value


def with_epilogues(steps: list[Step], outputs: list[Value]) -> list[Step]:
    multiplies = (step for step in steps if type(step.work) is work.Multiply)
    products = {step.output: step for step in multiplies if 1 not in step.output.shape}
    if not products:
        return steps
    uses = Counter([*outputs, *(x for step in steps for x in step.awaited)])
    joined, gone = dict[Value, Step](), set[Value]()
    for step in steps:
        for source in step.inputs:
            is_private = source in products and uses[source] == 1
            if is_private and (both := _join(products[source], step)):
                joined[step.output] = both
                gone.add(source)
                break
    return [joined.get(step.output, step) for step in steps if step.output not in gone]


def _join(product: Step, reader: Step) -> Step | None:
    multiply, assemble, made = product.work, reader.work, product.output
    assert isinstance(multiply, work.Multiply)
    if multiply.start is not None or made.on_host or reader.on_host:
        return None
    if type(assemble) is not work.Assemble or assemble.in_transit or len(assemble.pieces) != 1:
        return None
    ((values, region),) = assemble.pieces
    if values.products or region != whole(assemble.shape):
        return None
    own, output = reader.inputs.index(made), reader.output
    is_alike = (made.slot, made.shape, made.order) == (output.slot, output.shape, output.order)
    in_step = Elements(own, Window.onto(whole(made.shape)).axes)
    if not is_alike or [read for read in values.reads if read.input == own] != [in_step]:
        return None
    inputs = tuple(dict.fromkeys((*product.inputs, *(x for x in reader.inputs if x is not made))))
    numbers = [len(inputs) if x is made else inputs.index(x) for x in reader.inputs]
    epilogue = values.with_reads(lambda read: read._replace(input=numbers[read.input]))
    fused = replace(multiply, epilogue=epilogue)
    after = (*product.after, *reader.after)
    return Step(f"{product.label}_{reader.label}", fused, inputs, reader.output, False, after)
