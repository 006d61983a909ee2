"""An array's state, which is a runtime and an expression, and `call`, which builds on arrays."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeVar, cast
from weakref import ref

import numpy as np

from mgdense import callers
from mgdense.arrays import aliasing, step_scope
from mgdense.arrays.columns import checks, names
from mgdense.arrays.columns.names import Names
from mgdense.errors import ContextError
from mgdense.evaluation import chains, checkpoints, donation, evaluator, growing
from mgdense.expr.dtypes import DType, HostArray
from mgdense.expr.nodes import CLIENT_DEPTH, MOST_WEIGHT, Node
from mgdense.expr.operations import Blocks, Stored
from mgdense.expr.window import Window
from mgdense.layout import Order, Partition, Shape
from mgdense.ops import views
from mgdense.ops.indexing import updates
from mgdense.ops.indexing.keys import column_window
from mgdense.ops.leaves import reads_files
from mgdense.runtime.base import Runtime

_WANT_FRAMES = ("sklearn.preprocessing.", "sklearn.utils._indexing.")
_OTHER_CONTEXT = "these arrays belong to different contexts; move one with ctx.asarray(X.compute())"
_NO_ARRAY = "expected an mgdense Array; make one with ctx.asarray(values)"
_PLAIN = frozenset((int, float, bool, str, type(None)))
_changing = threading.RLock()

Same = TypeVar("Same", bound="Handle")
Result = TypeVar("Result")


class _Followed(NamedTuple):
    """A column view's matrix, its window, and the matrix's expression at the last access."""

    base: Handle
    window: Window
    seen: Node


class _Donated:
    """Python finds this only while a `Donation` has the array's own expression."""

    def __get__(self, array: Handle | None, owner: type | None = None) -> Any:
        if array is None:
            return self
        with _changing:
            if (state := vars(array)).get("_own") is None:
                state["_own"] = array._donation.take_back()
                del array._donation
            return state["_own"]


class Handle:
    _own: Node = cast(Any, _Donated())
    _donation: donation.Donation
    _updated: ref[Blocks] | None = None
    """The blocks that we had before our updates, and might overwrite."""
    _source: aliasing.Source | None = None
    _place: aliasing.Place | None = None
    _unassigned: Sequence[aliasing.Unassigned] = ()
    _follows: _Followed | None = None
    _made_in: object = None
    """The call of a loop's step that made it."""

    def __init__(
        self,
        runtime: Runtime,
        node: Node,
        columns: tuple[str, ...] | None = None,
        named: Names | None = None,
    ) -> None:
        if type(node) is not Node:
            raise TypeError("arrays are made by a context, as in ctx.asarray(values)")
        self._runtime = runtime
        self._own = node
        self._own_names = named if columns is None else Names(columns)
        if step_scope.OPEN:
            self._made_in = step_scope.current()

    def _operand(self, may_cut: bool = True) -> Node:
        """Our expression, to build on. One that has grown long gets a checkpoint first."""
        if self._runtime.forked:
            self._runtime.check_open()
        if self._follows is not None:
            self._follows.base._operand(may_cut)
            return self._unchecked()
        if self._unassigned:
            self._check_assigned()
        if (own := self._own).tuning is not self._runtime.tuning:
            self._swap(own, own := own.tuned(self._runtime.tuning))
        if may_cut and (own.depth > CLIENT_DEPTH or own.weight > MOST_WEIGHT):
            self._swap(own, chains.cut_if_long(self._runtime, own))
        elif may_cut and id(own) in self._runtime.growing:
            self._swap(own, growing.add_checkpoint(self._runtime, own))
        return self._own

    @property
    def _node(self) -> Node:
        """Our expression, to evaluate or inspect."""
        return self._operand(may_cut=False)

    def _unchecked(self) -> Node:
        """Our current expression, with no check for a lost update of a slice."""
        if self._follows is not None:
            base, window, seen = self._follows
            if (current := base._own) is not seen:
                self._own = views.view(current, window)
                self._follows = _Followed(base, window, current)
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
        # scikit-learn takes any object with this attribute for a data frame. Its "passthrough"
        # then iterates over None, or asks for pandas's methods, and no hook can prevent that.
        asker = callers.asker()
        found = names.of_columns(self._names, self._own.ndim)
        if asker.startswith("sklearn.") and (found is None or asker.startswith(_WANT_FRAMES)):
            raise AttributeError("columns")
        return found

    @property
    def _names(self) -> Names | None:
        if self._follows is None:
            return self._own_names
        return names.after_view(self._follows.base._names, self._follows.window)

    @property
    def reads_files(self) -> bool:
        """Whether each evaluation reads a file, which `persist()` would do once."""
        return reads_files(self._node)

    def _like(self, node: Node) -> Self:
        return type(self)(self._runtime, node, named=self._names)

    def _swap(self, old: Node, new: Node) -> bool:
        """Replaces our expression. Returns False if another thread has replaced `old` first."""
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
        if step_scope.OPEN:
            step_scope.check_update(name, owner.shape, owner._made_in)
        if owner._source is not None and place is None:
            aliasing.check_writable(owner._source, name)
        while True:
            old = owner._operand()
            if self._follows is None:
                new = build(old)
            else:
                window = self._follows.window
                new = updates.patch(old, window, build(views.view(old, window)))
            if owner._swap(old, new):
                break
        if type(old.op) is Stored and new.op.args:
            owner._updated = ref(old.op.blocks)
        if place is not None:
            with _changing:
                aliasing.note_update(self._source, place, self, name)
        if new.depth > checkpoints.LEAST_RETAINING_DEPTH:  # a loop of updates may call nothing else
            if checkpoints.retains_copies(new):
                owner._swap(new, checkpoints.add_checkpoint(self._runtime, views.detach(new)))
            evaluator.free_history(self._runtime)

    def _update_in_place(self, blocks: Blocks | None) -> None:
        """Stores our value over these blocks, if they have no other owner."""
        self._check_assigned()
        with _changing:
            if not (offered := donation.offer(self._runtime, self._own, blocks)):
                return
            self._donation = offered
            del self._own
        offered.persist()

    def _check_assigned(self) -> None:
        with _changing:
            self._unassigned = waiting = [x for x in self._unassigned if x.is_open]
        aliasing.check_assigned(waiting, self.shape)

    def _as_view(self, result: Same, place: aliasing.Place | None = None) -> Same:
        """Marks `result` as what NumPy would make a view of this array."""
        further = (owner := self._owner)._source and aliasing.first_living(owner._source)
        result._source, result._place = aliasing.Source(ref(owner), further), place
        return result

    def _update(self, name: str, value: Any, *, operator: bool = False) -> None:
        values = self._unwrap(value)
        named = None if name in updates.PRODUCTS else self._names_after(value)
        self._change(name, lambda old: updates.conform(old, values, name), operator=operator)
        self._own_names = named

    def _names_after(self, value: Any) -> Names | None:
        """Our names after `value` has replaced all of our values."""
        named = self._names
        if self._follows is None:
            named = names.after_update(named, names.elementwise(self.shape, value))
        checks.check_names(named, checks.names_or_index(value))
        return named

    def _unwrap(self, values: Any) -> Any:
        """`values` with nodes in place of arrays, which must belong to our context."""
        return _nodes([values], [self], set())[0]

    def _column_view(self, start: int, stop: int | None) -> Self:
        window = column_window(self._own, start, stop)
        if self._follows is not None:
            window = window.through(self._follows.window.axes)
        node = self._owner._operand()
        view = type(self)(self._runtime, views.view(node, window))
        view._follows = _Followed(self._owner, window, node)
        return view


def call(  # type: ignore[type-var]
    build: Callable[..., Any], /, *args: Any, rule: checks.Rule | None = None, **kwargs: Any
) -> Result:
    """Calls a function of nodes with arrays, and returns arrays in place of the nodes it gives.

    `rule` checks the arguments' column names and names the results, if any argument has names.
    """
    arrays: list[Handle] = []
    named: set[int] = set()
    nodes = _nodes(args, arrays, named)
    keywords = _nodes([kwargs], arrays, named)[0] if kwargs else kwargs
    if not arrays:
        raise TypeError(_NO_ARRAY)
    built, like = build(*nodes, **keywords), arrays[0]
    name = None
    if named and rule:
        check, name = rule
        if check and len(named) > 1:  # it compares two sets of names or more
            check(*args, **kwargs)
    if type(built) is Node:
        found = name(built.shape, *args, **kwargs) if name else None
        built = type(like)(like._runtime, built, None, found)
    elif isinstance(built, (tuple, list)) and built and type(built[0]) is Node:
        built = tuple(
            type(like)(like._runtime, x, None, name(x.shape, *args, **kwargs) if name else None)
            for x in built
        )
    return built  # type: ignore[no-any-return]


def _nodes(values: Iterable[Any], arrays: list[Handle], named: set[int]) -> list[Any]:
    """`values` with nodes in place of arrays, inside tuples, lists and dicts too.

    It adds the arrays to `arrays`, and an id for each set of column names to `named`.
    """
    nodes = []
    for value in values:
        if isinstance(value, Handle):
            if arrays and value._runtime is not arrays[0]._runtime:
                raise ContextError(_OTHER_CONTEXT)
            arrays.append(value)
            if source := value._follows or value._own_names:
                named.add(id(source))
            value = value._operand()
        elif (kind := type(value)) in _PLAIN:
            pass
        elif kind is tuple or kind is list:
            value = kind(_nodes(value, arrays, named))
        elif kind is dict:
            value = dict(zip(value, _nodes(value.values(), arrays, named), strict=True))
        elif hasattr(value, "shape") and not isinstance(value, (np.ndarray, np.generic)):
            named.add(id(value))
        nodes.append(value)
    return nodes


def unwrapped(values: Any) -> tuple[Runtime, Any]:
    """The runtime that the arrays in `values` share, and `values` with their nodes."""
    arrays: list[Handle] = []
    (nodes,) = _nodes([values], arrays, set())
    if not arrays:
        raise TypeError(_NO_ARRAY)
    return arrays[0]._runtime, nodes


def runtime_of(*values: Any) -> Runtime:
    return unwrapped(values)[0]


def roots(arrays: Sequence[Handle]) -> tuple[Runtime, list[Node]]:
    """The runtime and the nodes of arrays that are to be evaluated together."""
    if not arrays:
        raise TypeError(_NO_ARRAY)
    runtime, nodes = arrays[0]._runtime, []
    for array in arrays:
        if array._runtime is not runtime:
            raise ContextError(_OTHER_CONTEXT)
        nodes.append(array._operand(may_cut=False))
    return runtime, nodes


def fetch(arrays: Sequence[Handle]) -> list[HostArray]:
    runtime, nodes = roots(arrays)
    values = evaluator.compute(runtime, nodes)
    for array, node in zip(arrays, nodes, strict=True):
        if array._follows is None:  # a value on the client need not keep its sources alive
            array._swap(node, evaluator.cached_leaf(runtime, node))
    return values
