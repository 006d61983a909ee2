"""What one step does to one block. Plans are made of these values, and back ends run them."""

from mgdense.expr.work.algebra import Factor as Factor
from mgdense.expr.work.algebra import Multiply as Multiply
from mgdense.expr.work.base import Work as Work
from mgdense.expr.work.block_primitives import BlockPrimitive as BlockPrimitive
from mgdense.expr.work.block_primitives import RunPrimitive as RunPrimitive
from mgdense.expr.work.blocks import Alias as Alias
from mgdense.expr.work.blocks import Assemble as Assemble
from mgdense.expr.work.blocks import Count as Count
from mgdense.expr.work.blocks import Describe as Describe
from mgdense.expr.work.blocks import Pick as Pick
from mgdense.expr.work.blocks import Reshape as Reshape
from mgdense.expr.work.blocks import UserFunction as UserFunction
from mgdense.expr.work.indexing import Collect as Collect
from mgdense.expr.work.indexing import Gather as Gather
from mgdense.expr.work.indexing import Join as Join
from mgdense.expr.work.indexing import LastMentions as LastMentions
from mgdense.expr.work.indexing import Reorder as Reorder
from mgdense.expr.work.indexing import Select as Select
from mgdense.expr.work.indexing import SplitIndex as SplitIndex
from mgdense.expr.work.reductions import Finish as Finish
from mgdense.expr.work.reductions import MergeStates as MergeStates
from mgdense.expr.work.reductions import ReduceBlock as ReduceBlock
from mgdense.expr.work.reductions import Result as Result
from mgdense.expr.work.reductions import RowPass as RowPass
from mgdense.expr.work.reductions import Scope as Scope
from mgdense.expr.work.transfers import Fetch as Fetch
from mgdense.expr.work.transfers import ImportChunk as ImportChunk
from mgdense.expr.work.transfers import Load as Load
from mgdense.expr.work.transfers import MemorySpace as MemorySpace
from mgdense.expr.work.transfers import SetMemorySpace as SetMemorySpace
from mgdense.expr.work.transfers import Store as Store
from mgdense.expr.work.transfers import Upload as Upload

Adopt, House, Keep, Route, Claim = ImportChunk, SetMemorySpace, Alias, SplitIndex, LastMentions
RunRoutine, Where = RunPrimitive, MemorySpace


def Item(index, shape):
    from mgdense.expr.dtypes import INT64

    return Pick(index, shape, INT64, True)
