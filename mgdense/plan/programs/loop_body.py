"""Joins the plans that a loop's step would run into one *body*, which can be repeated."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

from mgdense.expr.dtypes import BOOL, DType
from mgdense.expr.recursion import post_order
from mgdense.expr.work import Alias, Pick, Upload
from mgdense.layout import Order, Shape
from mgdense.plan.programs.tasks import Name, Tasks, tasks_of
from mgdense.plan.steps import CLIENT, Given, Limits, Plan, Step, Value


class Carried(NamedTuple):
    """A block, or a small array, of a loop's state."""

    shape: Shape
    dtype: DType
    order: Order
    slot: int
    on_host: bool
    """Whether it is in NumPy between two steps."""
    starts_on_host: bool
    ends_on_host: bool


_FLAG = Carried((), BOOL, "C", 0, True, True, True)


class Source(NamedTuple):
    number: int
    on_host: bool


class Wiring(NamedTuple):
    """All that a body depends on. Values have numbers: the state's first, and then as they come."""

    limits: Limits
    carried: tuple[Carried, ...]
    plans: tuple[tuple[Plan, tuple[int, ...]], ...]
    """Each with the numbers of its inputs, and then of the outputs that it makes."""
    results: tuple[Source, ...]
    done: Source | None


def made_by(plan: Plan) -> list[Value]:
    return [value for value in plan.outputs if value not in plan.given]


@dataclass(eq=False)
class Body:
    plan: Plan
    """The steps. They may start with uploads of the state, which run once."""
    starts: list[Value]
    """The state, as the caller gives it."""
    constants: dict[int, Value]
    """The other inputs, by their numbers."""
    state: list[Value]
    results: list[Value]
    """The next state."""
    done: Value | None
    """Whether the loop ends with those results."""
    ends_on_host: list[bool]

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what the receiver can work out."""
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return state | {"plan": replace(self.plan, _derived={})}

    @cached_property
    def inputs(self) -> list[Value]:
        return [*self.starts, *self.constants.values()]

    @cached_property
    def hoisted(self) -> set[Value]:
        """The values that are made once. A matrix is made again, as it would be with no loop."""
        varying, found = {*self.state}, {*self.state}.difference(self.starts)
        tuples = {x.inputs[0] for x in self.plan.steps if type(x.work) is Pick}
        for step in self.plan.steps:
            made = step.output
            if not varying.isdisjoint(step.inputs):
                varying.add(made)
            elif made not in tuples and not step.work.reads_file:
                is_small = made.nbytes <= self.plan.limits.tuning.small_bytes
                is_vector = sum(size > 1 for size in made.shape) < 2
                if is_small or is_vector or type(step.work) is Upload:
                    found.add(made)
        return found

    @cached_property
    def kept(self) -> dict[int, Name]:
        """By their position in the state, the names of the blocks that stay on the workers."""
        n_workers, pairs = self.plan.limits.n_workers, enumerate(self.state)
        stay = ((n, x.slot or 0) for n, x in pairs if not self.ends_on_host[n])
        return {n: Name("loop", slot % n_workers, n) for n, slot in stay}


def joined(wiring: Wiring) -> Body:
    state = [_value(x, x.on_host) for x in wiring.carried]
    starts, steps = list[Value](), list[Step]()
    for carried, value in zip(wiring.carried, state, strict=True):
        is_same = carried.starts_on_host == carried.on_host
        starts.append(value if is_same else _value(carried, carried.starts_on_host))
        steps += [] if is_same else [_transfer(starts[-1], value)]
    values, constants = dict(enumerate(state)), dict[int, Value]()
    for plan, numbers in wiring.plans:
        own = dict(zip((*plan.given, *made_by(plan)), numbers, strict=True))
        for value in sorted(plan.given, key=lambda x: bool(x.crop)):  # offsets before their crops
            if own[value] not in values:
                if crop := value.crop:
                    crop = crop._replace(offsets=values[own[crop.offsets]])
                values[own[value]] = constants[own[value]] = replace(value, crop=crop)
        new = {value: values[own[value]] for value in plan.given}
        steps += _copies(plan.steps, new)
        values |= {own[value]: new[value] for value in made_by(plan)}

    def found(source: Source, like: Carried) -> Value:
        if source.number not in values:  # a constant that no plan reads
            values[source.number] = constants[source.number] = _value(like, source.on_host)
        return values[source.number]

    def result(source: Source, like: Carried) -> Value:
        if (value := found(source, like)).on_host != like.on_host:
            steps.append(_transfer(value, value := _value(like, like.on_host)))
        return value

    results = [*map(result, wiring.results, wiring.carried)]
    done = wiring.done and found(wiring.done, _FLAG)
    outputs = [*dict.fromkeys([*results, *filter(None, [done])])]
    steps = _needed(steps, [*state, *outputs])
    inputs = enumerate([*starts, *constants.values()])
    given = {x: Given("data" if x.on_host else "block", n, None) for n, x in inputs}
    plan = Plan(wiring.limits, steps, given, [results], {}, {}, outputs, {})
    ends = [x.ends_on_host for x in wiring.carried]
    return Body(plan, starts, constants, state, results, done, ends)


def _value(like: Carried, on_host: bool) -> Value:
    return Value(like.shape, like.dtype, like.order, CLIENT if on_host else like.slot, on_host)


def _transfer(source: Value, target: Value) -> Step:
    if not target.on_host:
        return Step("receive", Upload(target.order or "C"), (source,), target, False)
    target.slot = source.slot
    return Step("fetch", Alias(), (source,), target, False)


def _copies(steps: Iterable[Step], new: dict[Value, Value]) -> list[Step]:
    """The steps with outputs of their own, which join `new`. In order, they need no tokens."""
    copies = []
    for step in steps:
        new[step.output] = replace(step.output)
        inputs = tuple([new.get(x, x) for x in step.inputs])
        copies.append(step._replace(inputs=inputs, output=new[step.output], after=()))
    return copies


def _needed(steps: Sequence[Step], outputs: list[Value]) -> list[Step]:
    makers = {step.output: step for step in steps}
    needed = {*post_order(outputs, lambda x: makers[x].inputs if x in makers else ())}
    return [step for step in steps if step.output in needed]


class Unrolled(NamedTuple):
    """So many steps of a loop, from which Dask can make its blocks again."""

    body: Body
    repeats: int

    def tasks(self) -> tuple[Tasks, list[Value]]:
        """The tasks, and the values that they are given."""
        body, state = self.body, self.body.state
        varying, once, repeated = {*state}, list[Step](), list[Step]()
        for step in body.plan.steps:
            varies = not varying.isdisjoint(step.inputs)
            varying.update([step.output] * varies)
            (repeated if varies else once).append(step)
        steps = once
        for _ in range(self.repeats):
            new = dict(zip(body.state, state, strict=True))
            steps += _copies(repeated, new)
            state = [new.get(x, x) for x in body.results]
        names: dict[Value, Name] = {}
        for number, name in body.kept.items():
            names[last := replace(body.state[number])] = name
            steps.append(Step("loop", Alias(), (state[number],), last, False))
        plan = replace(body.plan, steps=_needed(steps, [*names]), outputs=[*names], _derived={})
        tasks = tasks_of(plan, plan.steps, names).items()
        return {names.get(x.outputs[0], name): x for name, x in tasks}, body.inputs
