"""What an array is underneath: a runtime and an expression, which an update rebinds."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar
from weakref import ref

from mgdense import callers
from mgdense.arrays import aliasing
from mgdense.arrays.columns import checks, names
from mgdense.arrays.columns.names import Names
from mgdense.eager.indexing import indexing
from mgdense.errors import ContextError
from mgdense.evaluation import chains, evaluator
from mgdense.expr.dtypes import DType, HostArray
from mgdense.expr.formula import Precision
from mgdense.expr.nodes import CLIENT_DEPTH, MOST_WEIGHT, Node
from mgdense.expr.window import Window
from mgdense.layout import Order, Partition, Shape
from mgdense.ops import views
from mgdense.ops.algebra import products
from mgdense.ops.indexing import updates
from mgdense.ops.leaves import reads_files
from mgdense.plan.steps import Goal
from mgdense.runtime.base import Runtime

_WANT_FRAMES = ("sklearn.preprocessing.", "sklearn.utils._indexing.")
_PLAIN = (str, int, float)  # an operation's name, or a number
_changing = threading.RLock()

Same = TypeVar("Same", bound="Handle")


class _Followed(NamedTuple):
    """A column view's matrix, and the matrix's expression when the view last looked."""

    base: Handle
    window: Window
    seen: Node


class Handle:
    _source: aliasing.Source | None = None
    _place: aliasing.Place | None = None
    _unassigned: Sequence[aliasing.Unassigned] = ()

    def __init__(
        self, runtime: Runtime, node: Node, columns: tuple[str, ...] | None = None
    ) -> None:
        if not isinstance(runtime, Runtime):
            raise TypeError("arrays are made by a context, as in ctx.asarray(values)")
        self._runtime = runtime
        self._own = node
        self._own_names = None if columns is None else Names(columns)
        self._follows: _Followed | None = None

    @property
    def _node(self) -> Node:
        if self._runtime.forked:
            self._runtime.check_open()
        if self._follows is None and not self._unassigned:
            return self._own
        if self._owner._unassigned:
            self._owner._check_assigned()
        return self._unchecked()

    def _unchecked(self) -> Node:
        """Our expression, though an update of a slice may have missed it."""
        if self._follows is not None:
            base, window, seen = self._follows
            if (current := base._own) is not seen:
                self._own, self._follows = (
                    views.view(current, window),
                    _Followed(base, window, current),
                )
        return self._own

    @property
    def shape(self) -> Shape:
        """The length of each dimension. Reading it runs nothing."""
        return self._own.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions: 0, 1 or 2."""
        return self._own.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._own.size

    @property
    def dtype(self) -> DType:
        """The NumPy type of the elements."""
        return self._own.dtype

    @property
    def nbytes(self) -> int:
        """The bytes that one copy of the values takes, whether or not they are stored."""
        return self._own.nbytes

    @property
    def partition(self) -> Partition:
        """How it is cut into blocks: by "rows", by "cols", or "replicated" on every worker."""
        return self._own.layout.partition

    @property
    def parts(self) -> tuple[int, ...]:
        """Each block's size along the partitioned axis. A replicated array is one block of rows."""
        return self._own.layout.parts or self.shape[:1]

    @property
    def order(self) -> Order:
        """The memory order within each block: "C" for row-major, or "F" for column-major."""
        return self._own.layout.order

    @property
    def columns(self) -> tuple[str, ...] | None:
        """A matrix's column names, if it has any. They follow their columns."""
        # scikit-learn takes whatever has this attribute for a frame, and then demands of it names
        # that it has not recorded, and pandas's methods. To it we are a plain array.
        asker = callers.asker()
        if asker.startswith("sklearn.") and (
            self._columns is None or asker.startswith(_WANT_FRAMES)
        ):
            raise AttributeError("columns")
        return self._columns

    @property
    def _columns(self) -> tuple[str, ...] | None:
        own = self._names
        return own.labels if own and own.axis == names.COLUMNS and self.ndim == 2 else None

    @property
    def _names(self) -> Names | None:
        if self._follows is None:
            return self._own_names
        return names.viewed(self._follows.base._names, self._follows.window)

    @property
    def reads_files(self) -> bool:
        """Whether each evaluation reads a file, which `persist()` would do once."""
        return reads_files(self._node)

    def _like(self, node: Node) -> Self:
        return self._named(node, self._names)

    def _named(self, node: Node, named: Names | None) -> Self:
        result = type(self)(self._runtime, node)
        result._own_names = named
        return result

    def _operand(self) -> Node:
        """Our expression, to build on. One that has grown long is marked for a cut."""
        if self._follows is not None:
            self._follows.base._operand()
        elif (own := self._own).depth > CLIENT_DEPTH or own.weight > MOST_WEIGHT:
            self._swap(own, chains.bounded(self._runtime, own))
        return self._node

    def _evaluated(self, node: Node) -> None:
        """After `node` was computed: a value on the client need not keep its sources alive."""
        if node is self._own and self._follows is None:
            self._swap(node, evaluator.known(self._runtime, node))

    def _swap(self, old: Node, new: Node) -> bool:
        """False if another thread has replaced `old` in the meantime."""
        with _changing:
            if is_current := self._own is old:
                self._own = new
        return is_current

    @property
    def _owner(self) -> Handle:
        """The array that our updates change."""
        return self if self._follows is None else self._follows.base

    def _change(self, name: str, build: Callable[[Node], Node], *, operator: bool = False) -> None:
        """Becomes what `build` makes of our expression. `name` may be an in-place `operator`."""
        owner, place = self._owner, self._place if operator else None
        if owner._source is not None and place is None:
            aliasing.check_writable(owner._source, name)
        while True:
            old = owner._operand()
            if self._follows is None:
                new = build(old)
            else:
                window = self._follows.window
                new = updates.patched(old, window, build(views.view(old, window)))
            if owner._swap(old, new):
                break
        if place is not None:
            update = aliasing.unassigned(place, self, name)
            with _changing:
                for source in aliasing.living(self._source):
                    source._unassigned = aliasing.with_latest(source._unassigned, update)

    def _check_assigned(self) -> None:
        with _changing:
            self._unassigned = waiting = [x for x in self._unassigned if x.is_open]
        if update := aliasing.lost(waiting):
            raise aliasing.reported(update, self.shape)

    def _as_view(self, result: Same, place: aliasing.Place | None = None) -> Same:
        """Marks `result` as what NumPy would make a view of this array."""
        owner = self._owner
        result._source = aliasing.Source(ref(owner), aliasing.first_living(owner._source))
        result._place = place
        return result

    def _update(self, name: str, value: Any, *, operator: bool = False) -> None:
        values = self._beside(value)
        named = None if name in updates.PRODUCTS else self._names_after(value)
        self._change(name, lambda old: updates.conformed(old, values, name), operator=operator)
        self._own_names = named

    def _names_after(self, value: Any) -> Names | None:
        """Ours, once `value` has replaced all of our values."""
        named = self._names
        if self._follows is None:
            named = names.updated(named, names.elementwise([value], self.shape))
        checks.check_names(named, checks.claimed(value))
        return named

    def _beside(self, values: Any) -> Any:
        """`values` unwrapped, once it is known that any arrays among them share our context."""
        return unwrapped(values, self)[1]

    def _column_view(self, start: int, stop: int | None) -> Self:
        window = indexing.column_window(self._own, start, stop)
        if self._follows is not None:
            window = window.through(self._follows.window.axes)
        node = self._owner._operand()
        view = type(self)(self._runtime, views.view(node, window))
        view._follows = _Followed(self._owner, window, node)
        return view


def unwrapped(values: Any, *known: Handle) -> tuple[Runtime, Any]:
    """Nested tuples, lists and dicts with nodes in place of arrays, and those arrays' runtime."""
    met = [*known]
    nodes = _nodes_of(values, met)
    return _of_one_context(met)._runtime, nodes


def _nodes_of(value: Any, met: list[Handle]) -> Any:
    if isinstance(value, Handle):
        met.append(value)
        return value._operand()
    if (kind := type(value)) is tuple or kind is list:
        return kind([_nodes_of(item, met) for item in value])
    if kind is dict:
        return {name: _nodes_of(item, met) for name, item in value.items()}
    return value


def _of_one_context(handles: list[Handle]) -> Handle:
    if not handles:
        raise TypeError("expected an mgdense Array; make one with ctx.asarray(values)")
    last = handles[-1]
    for handle in handles:
        if handle._runtime is not last._runtime:
            raise ContextError(
                "these arrays belong to different contexts; move one with ctx.asarray(X.compute())"
            )
    return last


def _wrapped(like: Handle, result: Any) -> Any:
    if isinstance(result, Node):
        return type(like)(like._runtime, result)
    if isinstance(result, tuple | list):
        return tuple(_wrapped(like, item) for item in result)
    return result


def computed(arrays: Sequence[Handle]) -> list[HostArray]:
    nodes = [array._node for array in arrays]
    values = evaluator.compute(_of_one_context([*arrays])._runtime, nodes)
    for array, node in zip(arrays, nodes, strict=True):
        array._evaluated(node)
    return values


def explained(arrays: Sequence[Handle], goal: Goal) -> str:
    return evaluator.explain(_of_one_context([*arrays])._runtime, [x._node for x in arrays], goal)


def lazily(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function of expressions with arrays."""
    met: list[Handle] = []
    nodes, named = _nodes_of(args, met), kwargs and _nodes_of(kwargs, met)
    return _wrapped(_of_one_context(met), build(*nodes, **named))


def with_names(result: Any, rule: names.Rule, *args: Any, **kwargs: Any) -> Any:
    """Gives each new array in `result` the names that `rule` finds for its shape."""
    for array in result if type(result) is tuple else (result,):
        if isinstance(array, Handle):
            array._own_names = rule(array.shape, *args, **kwargs)
    return result


def by_element(build: Callable[..., Any], *args: Any) -> Any:
    """`lazily` for elementwise work, through which names pass."""
    # Every operator comes this way, so it takes no call that it can do without.
    met: list[Handle] = []
    nodes = [arg if type(arg) in _PLAIN else _nodes_of(arg, met) for arg in args]
    like = _of_one_context(met)
    built = build(*nodes)
    if type(built) is Node and _share_names(args, named := like._names, built.shape):
        return like._named(built, named)
    if any(handle._names for handle in met):
        checks.check_elementwise(*args)
    return with_names(_wrapped(like, built), names.of_operands, *args)


def _share_names(operands: Sequence[Any], named: Names | None, shape: Shape) -> bool:
    """Whether all but plain values are arrays that bear `named`, and none broadcasts them."""
    for operand in operands:
        if isinstance(operand, Handle):
            if operand._names is not named or (named and operand.shape != shape):
                return False
        elif type(operand) not in _PLAIN:
            return False
    return True


def multiplied(build: Callable[..., Node], precision: Precision | None, *args: Any) -> Any:
    """`lazily` for a product, whose last argument is `precision`, or else the context's."""
    met: list[Handle] = []
    nodes, like = _nodes_of(args, met), _of_one_context(met)
    chosen = like._runtime.precision if precision is None else products.checked_precision(precision)
    return type(like)(like._runtime, build(*nodes, chosen))


def eagerly(run: Callable[..., Any], *args: Any) -> Any:
    """`lazily` for a function that may evaluate, and so takes the runtime first."""
    met: list[Handle] = []
    nodes, like = _nodes_of(args, met), _of_one_context(met)
    return _wrapped(like, run(like._runtime, *nodes))
