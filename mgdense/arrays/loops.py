"""`mg.loop`: checks the state and the user's functions, and shows the progress."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from mgdense import progress
from mgdense.arrays import step_scope
from mgdense.arrays.array import Array
from mgdense.arrays.handle import roots
from mgdense.errors import ContextError, ShapeError
from mgdense.evaluation import evaluator
from mgdense.evaluation.loops import Loop
from mgdense.evaluation.tracing import trace_of
from mgdense.expr.dtypes import BOOL, FLOAT32, FLOAT64, DType
from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.layout import checked_layout
from mgdense.ops import views
from mgdense.ops.elementwise import as_node
from mgdense.ops.leaves import leaves

_NUMBERS = (bool, int, float)


def loop(
    step: Callable[[Any], Any],
    state: Any,
    *,
    steps: int,
    until: Callable[[Any], Any] | None = None,
) -> tuple[Any, int]:
    """Runs `state = step(state)` on the workers, at most `steps` times. Returns `state, count`.

    `state` is an Array, or a tuple of Arrays, NumPy arrays and numbers with at least one Array.
    `step` gets Arrays, and returns the same structure, shapes and types. `until(state)` gives a
    boolean scalar Array, and is tested before each step. The result is persisted, and has the bits
    of the same loop written with `mg.persist`.

    Both functions are traced, and not called for each step. So they cannot ask for a value that
    depends on the state, as `float`, `if` and `X[mask]` do. All else that they read is constant.

    >>> A = ctx.asarray([[2.0, 0.0], [0.0, 1.0]])
    >>> def step(x):
    ...     y = A @ x
    ...     return y / mg.nrm2(y)
    >>> x, count = mg.loop(step, ctx.ones(2), steps=100, until=lambda x: x[1] < 1e-3)
    >>> count
    10
    """
    return titled_loop("Looping", step, state, steps, until)


def titled_loop(
    title: str,
    step: Callable[[Any], Any],
    state: Any,
    steps: int,
    until: Callable[[Any], Any] | None,
) -> tuple[Any, int]:
    """As `loop`, with a title for its bar."""
    if not callable(step) or not (until is None or callable(until)):
        raise TypeError(f"step and until must be functions of the state, got {step!r}, {until!r}")
    if isinstance(steps, bool) or not hasattr(steps, "__index__") or steps < 0:
        raise ValueError(f"steps must be an integer of 0 or more, got {steps!r}")
    user = _UserLoop(step, until, state)
    with (
        progress.step_count(title, steps, user.runtime.progress) as show,
        closing(Loop(user.runtime, user.step, until and user.until, show)) as runner,
    ):
        nodes, count = runner.run(user.first_state(runner), operator.index(steps))
    return user.wrapped(nodes), count


class _OtherTypes(Exception):
    """Ends a trace. Its args are the position and new type of each Python number that needs one."""


class _UserLoop:
    """The user's functions of arrays, as functions of nodes."""

    def __init__(self, step: Any, until: Any, state: Any) -> None:
        self._step, self._until, self._like = step, until, state
        self._items = [*state] if isinstance(state, tuple) else [state]
        if not (arrays := [x for x in self._items if isinstance(x, Array)]):
            raise TypeError(
                f"the state must be an Array, or a tuple with one, got {_described(state)}; make "
                "one with ctx.asarray(values)"
            )
        self.runtime, nodes = roots(arrays)
        if trace_of(nodes):
            raise TypeError("mg.loop cannot run inside another's step; write a `for` loop there")
        self._may_adapt = False

    def first_state(self, runner: Loop) -> list[Node]:
        """The persisted state. A Python number takes the type that the step needs."""
        nodes = evaluator.keep(self.runtime, [self._node(x, None) for x in self._items])
        for self._may_adapt in (True, True, False):
            try:
                runner.trace(nodes)
                break
            except _OtherTypes as other:
                for n, dtype in other.args:
                    nodes[n] = evaluator.persist(self.runtime, self._node(self._items[n], dtype))
        self._may_adapt = False
        return nodes

    def _node(self, item: Any, dtype: DType | None) -> Node:
        if isinstance(item, Array):
            if item._runtime is not self.runtime:
                raise ContextError("step or until returned an array of another context")
            return item._node
        if not isinstance(item, (*_NUMBERS, np.ndarray, np.generic)):
            raise TypeError(
                f"a loop's state holds Arrays, NumPy arrays and numbers, got {_described(item)}; "
                "put several of them in one flat tuple"
            )
        if (node := as_node(item, dtype).tuned(self.runtime.tuning)).placement is ON_CLIENT:
            return node
        count = self.runtime.default_parts(node.nbytes)
        layout = checked_layout(node.shape, "rows", None, node.layout.order, count)
        return views.relayout(node, layout)

    def wrapped(self, nodes: Sequence[Node]) -> Any:
        arrays = [
            like._like(node) if isinstance(like, Array) else Array(self.runtime, node)
            for like, node in zip(self._items, nodes, strict=True)
        ]
        if not isinstance(self._like, tuple):
            return arrays[0]
        return getattr(self._like, "_make", tuple)(arrays)

    def step(self, state: list[Node]) -> list[Node]:
        with step_scope.opened():
            given = self._step(self.wrapped(state))
        items = [*given] if isinstance(given, tuple) else [given]
        if isinstance(given, tuple) != isinstance(self._like, tuple) or len(items) != len(state):
            raise TypeError(
                f"step must return what it is given, {_described(self.wrapped(state))}, got "
                f"{_described(given)}"
            )
        results = [
            self._node(new, old.dtype if type(new) in _NUMBERS and _fits(new, old.dtype) else None)
            for new, old in zip(items, state, strict=True)
        ]
        self._check(state, results)
        return results

    def _check(self, state: list[Node], results: list[Node]) -> None:
        pairs = [*enumerate(zip(state, results, strict=True))]
        for n, (old, new) in pairs:
            if new.shape != old.shape:
                raise ShapeError(
                    f"step turned {self._name(n)} of shape {old.shape} into {new.shape}; it must "
                    "keep the shapes"
                )
        changed = {n: new.dtype for n, (old, new) in pairs if new.dtype != old.dtype}
        if changed and self._may_adapt and (types := self._adapted(state, results)):
            raise _OtherTypes(*types)
        for n, dtype in changed.items():
            raise TypeError(
                f"step turned {self._name(n)} from {state[n].dtype} into {dtype}; start with that "
                f"type, or apply .astype({state[n].dtype.name!r}) to it or to a count that it reads"
            )

    def _adapted(self, state: list[Node], results: list[Node]) -> list[tuple[int, DType]]:
        """Floats that widen an array become float32. If none do, numbers take their new types."""
        numbers = {n: x for n, x in enumerate(self._items) if type(x) in _NUMBERS}
        changed = [n for n, old in enumerate(state) if results[n].dtype != old.dtype]
        widened = (results[n] for n in changed if n not in numbers and state[n].dtype == FLOAT32)
        read = {leaf for result in widened for leaf in leaves(result)}
        floats = [(n, FLOAT32) for n in numbers if state[n] in read and state[n].dtype == FLOAT64]
        own = [(n, results[n].dtype) for n in changed if n in numbers]
        return floats or [(n, dtype) for n, dtype in own if _fits(numbers[n], dtype)]

    def _name(self, n: int) -> str:
        return f"state[{n}]" if isinstance(self._like, tuple) else "the state"

    def until(self, state: list[Node]) -> Node:
        with step_scope.opened():
            flag = self._until(self.wrapped(state))
        if not isinstance(flag, Array) or flag.shape or flag.dtype != BOOL:
            raise TypeError(
                f"until must return a boolean scalar Array, got {_described(flag)}; write a "
                "comparison such as mg.nrm2(r) < 1e-6, or end one with .all()"
            )
        return self._node(flag, None)


def _fits(number: Any, dtype: DType) -> bool:
    """Whether a Python number would take this type from an array in NumPy."""
    return bool(np.result_type(dtype, number) == dtype)


def _described(value: Any) -> str:
    if isinstance(value, Array):
        return f"an Array of shape {value.shape} and type {value.dtype}"
    return f"a tuple of {len(value)}" if isinstance(value, tuple) else type(value).__name__
