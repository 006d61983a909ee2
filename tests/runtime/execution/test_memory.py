"""Which blocks are evicted, brought back and prefetched, on a GPU that holds ten of them."""

import numpy as np
import pytest

import mgdense as mg
from mgdense.plan.programs.stages import direct_stages
from mgdense.runtime.embedded import Embedded
from mgdense.runtime.execution.executor import Executor
from mgdense.runtime.execution.memory import MemoryManager
from tests.helpers import on_workers
from tests.runtime.execution.small_gpu import SmallGpu

BLOCK = 1 << 20


@pytest.fixture
def gpu():
    return SmallGpu(10 * BLOCK + 4096)


@pytest.fixture
def small(gpu, monkeypatch):
    with mg.Context(device="cpu") as ctx:
        monkeypatch.setattr("mgdense.runtime.embedded.make_backend", lambda *_, **__: gpu)
        ctx._runtime = Embedded("cuda", None, None, lambda total: None)
        yield ctx


def blocks(ctx, count, where="auto"):
    return ctx.ones((count * BLOCK // 64, 8), parts=count).persist(where=where)


def spaces(x):
    """For each block, G if it is on the GPU and h if it is in host memory."""
    return "".join("Gh"[x._runtime.backend.in_host(held.block)] for held in x._node.op.blocks)


def events_of(gpu, call):
    gpu.events.clear()
    call()
    return [event for event in gpu.events if event != "wait"]


def test_what_fits_stays_on_the_gpu_and_nothing_is_copied(small, gpu):
    x = blocks(small, 10)
    assert spaces(x) == "G" * 10 and {*events_of(gpu, x.sum().compute)} == {"step"}


def test_an_array_that_does_not_fit_gives_up_its_last_blocks(small):
    assert spaces(blocks(small, 16)) == "G" * 7 + "h" * 9


def test_a_repeated_scan_evicts_nothing_and_copies_each_host_block_once(small, gpu):
    x = blocks(small, 16)
    for n in range(3):
        events = events_of(gpu, (x + n).sum().compute)
        assert events.count("to GPU") == 9 and {*events} == {"step", "to GPU"}
        assert spaces(x) == "G" * 7 + "h" * 9 and gpu.in_use == 7 * BLOCK


def test_each_host_block_is_copied_before_the_step_ahead_of_its_own(small, gpu):
    x = blocks(small, 3, "host")
    assert events_of(gpu, x.sum().compute) == ["to GPU", "to GPU", "step", "to GPU", "step", "step"]


def test_only_a_program_that_leaves_nothing_in_flight_skips_the_last_wait(small, gpu):
    x = blocks(small, 1)
    assert gpu.waited_at_the_end
    assert float(x.sum()) == x.size and not gpu.waited_at_the_end
    in_host = blocks(small, 1, "host")
    assert float(in_host.sum()) == x.size and gpu.waited_at_the_end


def test_a_few_rows_are_read_where_they_lie(small, gpu):
    x = blocks(small, 2, "host")
    assert {*events_of(gpu, x[::100].sum().compute)} == {"step in host memory"}


def test_with_no_room_for_a_copy_a_block_is_read_where_it_lies(small, gpu):
    x, full = blocks(small, 2, "host"), blocks(small, 10, "gpu")
    assert {*events_of(gpu, x.sum().compute)} == {"step in host memory"}
    assert spaces(full) == "G" * 10


def test_the_oldest_stored_blocks_leave_once_the_new_ones_have(small):
    older, newer = blocks(small, 5), blocks(small, 5)
    newest = blocks(small, 2)
    assert [*map(spaces, (older, newer, newest))] == ["hhhGG", "GGGGG", "hh"]


def test_blocks_come_back_when_they_are_scanned_and_there_is_room(small):
    other, x, fixed = blocks(small, 7), blocks(small, 6), blocks(small, 1, "host")
    assert spaces(x) == "hhhhhh"
    del other
    assert float(x.sum() + fixed.sum()) == x.size + fixed.size
    assert (spaces(x), spaces(fixed)) == ("GGGGGG", "h")


def test_an_array_that_comes_back_in_part_leaves_room_for_later_calls(small):
    other, x = blocks(small, 7), blocks(small, 9)
    del other
    for _ in range(2):
        assert float((x * 1).sum()) == x.size and spaces(x) == "G" * 5 + "h" * 4


def test_others_make_room_for_an_array_that_must_be_on_the_gpu(small):
    other, fixed = blocks(small, 8), blocks(small, 5, "gpu")
    assert (spaces(other), spaces(fixed)) == ("hhhhhhGG", "GGGGG")
    assert spaces(blocks(small, 8)) == "h" * 8 and spaces(fixed) == "GGGGG"


def test_a_failed_allocation_evicts_the_oldest_block_that_the_program_does_not_hold(small):
    read, other, memory = blocks(small, 2), blocks(small, 2), small._runtime._executor.memory
    answers = []

    def allocate(block):
        answers.append(memory.evict_for_allocation())
        return block[:, :1].copy()

    read.map_rows(allocate, width=1).sum().compute()
    assert answers == [True, True] and (spaces(read), spaces(other)) == ("GG", "hh")
    assert [memory.evict_for_allocation() for _ in range(3)] == [True, True, False]


class ScriptedPeers:
    """They send zeros, once the program has nothing else to do."""

    def __init__(self, program, events):
        self._due, self._events = list(program.received), events

    def send(self, messages):
        self._events.append("send")

    def receive(self, wait):
        value = self._due.pop(0) if wait else None
        return {value: np.zeros(value.shape, value.dtype, value.order)} if value else {}

    def await_room(self):
        pass


def test_a_program_with_peers_prefetches_and_waits_for_its_stream_before_it_sends(cpu):
    x = cpu.ones((8 * BLOCK // 64, 8), parts=8).persist()
    plan = on_workers(2, x + x[::-1], goal="persist").plan
    program, gpu = direct_stages(plan)[0].remote[0], SmallGpu(100 * BLOCK)
    inputs = [gpu.to_host(np.ones(value.shape)) for value in program.inputs]
    executor = Executor(gpu, cpu._runtime.cpu, MemoryManager(gpu))
    outputs = executor.run(program, inputs, peers=ScriptedPeers(program, gpu.events))
    assert len(outputs) == 4 and all((block == 1).all() for block in outputs)
    assert gpu.events.count("to GPU") == 4 and gpu.events.count("step") >= 4
    sends = [n for n, event in enumerate(gpu.events) if event == "send"]
    assert sends and {gpu.events[n - 1] for n in sends} == {"wait"}
