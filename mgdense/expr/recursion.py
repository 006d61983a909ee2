"""Ways to walk an expression that is deeper than Python's stack."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from itertools import repeat
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Recursion = Generator[Any, Any, Result]
"""A function that yields each call of another such function, and is sent its result."""

_FRAMES_PER_LEVEL = 25
_SHARE_OF_STACK = 4


def post_order(roots: Sequence[Item], children: Callable[[Item], Sequence[Item]]) -> Iterator[Item]:
    """Every item under `roots` once, depth first, each after its children."""
    seen, stack = set[Item](), [(root, False) for root in reversed(roots)]
    while stack:
        item, expanded = stack.pop()
        if expanded:
            yield item
        elif item not in seen:
            seen.add(item)
            stack += [(item, True), *zip(reversed(children(item)), repeat(False))]


def trampoline(call: Recursion[Result]) -> Result:
    """Runs `call`, whose nested calls wait in a list, and not on the stack."""
    waiting: list[Recursion[Any]] = [call]
    result: Any = None
    while waiting:
        try:
            waiting.append(waiting[-1].send(result))
            result = None
        except StopIteration as returned:
            waiting.pop()
            result = returned.value
    return result  # type: ignore[no-any-return]


def call_each(calls: Iterable[Recursion[Result]]) -> Recursion[tuple[Result, ...]]:
    results = []
    for call in calls:
        results.append((yield call))
    return tuple(results)


class _Nesting(threading.local):
    levels = 0


_nesting = _Nesting()


def nested(function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)`, as one level of a recursion that passes through many functions.

    Once the levels have taken their share of the stack, it goes on in a new thread, and so on a
    new stack. This thread waits, so the order of the work is the same.
    """
    if (levels := _nesting.levels) * _FRAMES_PER_LEVEL * _SHARE_OF_STACK >= sys.getrecursionlimit():
        return _on_new_stack(function, args)
    _nesting.levels = levels + 1
    try:
        return function(*args)
    finally:
        _nesting.levels = levels


def _on_new_stack(function: Callable[..., Result], args: tuple[Any, ...]) -> Result:
    outcome = Future[Result]()

    def run() -> None:
        try:
            outcome.set_result(nested(function, *args))
        except BaseException as error:
            outcome.set_exception(error)

    context = copy_context()  # which holds NumPy's error state
    threading.Thread(target=context.run, args=[run], name="mgdense-planning", daemon=True).start()
    return outcome.result()
