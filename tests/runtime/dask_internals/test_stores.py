"""What `dask_internals.stores` assumes of dask-cuda's store. NumPy stands in for the GPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from mgdense.runtime.dask_internals import stores
from tests.helpers import eventually
from tests.runtime.execution.small_gpu import SmallGpu

DeviceHostFile = pytest.importorskip("dask_cuda.device_host_file").DeviceHostFile
NBYTES = 8000


class DeviceArray(np.ndarray):
    """dask-cuda takes whatever has this attribute to be in device memory."""

    __cuda_array_interface__ = None


class Gpu(SmallGpu):
    anchored = None

    def library(self):
        return nullcontext(SimpleNamespace(ndarray=DeviceArray))

    def is_anchored(self, block):
        return block is self.anchored

    def anchored_bytes(self):
        return 0 if self.anchored is None else self.anchored.nbytes

    def as_host_array(self, block):
        return np.asarray(block)

    def block(self, value, where="gpu"):
        return self._copy(np.full(NBYTES // 8, float(value)).view(DeviceArray), where)


@pytest.fixture
def gpu():
    return Gpu(1 << 30)


@pytest.fixture
def owner(worker, tmp_path):
    """Like a worker whose GPU and host memory each have room for two blocks."""
    data = DeviceHostFile(tmp_path, device_memory_limit=20_000, memory_limit=20_000)
    return SimpleNamespace(data=data, loop=worker.loop)


@pytest.fixture
def store(owner, gpu):
    return stores.CudaStore(owner, gpu, lambda key: key != "foreign")


def test_only_a_store_with_a_device_limit_has_a_buffer(owner, worker, tmp_path):
    unlimited = SimpleNamespace(data=DeviceHostFile(tmp_path))
    assert [*map(stores.CudaStore.suits, (owner, unlimited, worker))] == [True, False, False]
    assert stores.room_before_spilling(unlimited, "cuda") == np.inf


def test_the_buffer_gives_its_weight_its_limit_and_its_order_of_use(owner, gpu, store):
    owner.data.update(a=gpu.block(1), b=gpu.block(2))
    assert owner.data["a"][0] == 1 and [key for key, _ in store.oldest_first()] == ["b", "a"]
    store.lower_limit(17_000)
    assert store.usage() == (2 * NBYTES, 17_000)
    assert stores.room_before_spilling(owner, "cuda") == 1000


def test_the_buffer_evicts_through_our_hook_and_a_read_then_moves_nothing(owner, gpu, store):
    owner.data.update(a=gpu.block(1), b=gpu.block(2), c=gpu.block(3))
    assert gpu.in_host(owner.data["a"]) and stores.is_readable_in_place(owner, "a", "cuda")
    assert stores.keys_in_host_memory(owner) == ["a"] and gpu.events == ["to host"]


def test_a_block_can_be_evicted_by_its_key_and_replaced_by_a_copy(owner, gpu, store):
    owner.data["a"] = block = gpu.block(1)
    pinned = store.evict("a", block)
    assert gpu.in_host(pinned) and not store.oldest_first()
    store.replace([(pinned, copy := gpu.block(1))])
    assert eventually(store.oldest_first) and owner.data["a"] is copy
    assert not stores.keys_in_host_memory(owner)


def test_a_pinned_block_enters_host_memory_and_evicts_nothing(owner, gpu, store):
    owner.data.update(a=gpu.block(1), b=gpu.block(2), c=gpu.block(3, "host"))
    assert stores.keys_in_host_memory(owner) == ["c"] and not gpu.events


def test_pinned_blocks_count_as_host_memory_and_come_back_from_disk(owner, gpu, store):
    owner.data.update({name: gpu.block(n, "host") for n, name in enumerate("abc", 1)})
    assert stores.keys_on_disk(owner) == ["a"]
    assert not stores.is_readable_in_place(owner, "a", "cuda")
    assert owner.data["a"].sum() == NBYTES // 8


def test_a_foreign_value_is_serialized_by_dask_cuda(owner, gpu, store):
    owner.data.update(foreign=gpu.block(1), b=gpu.block(2), c=gpu.block(3))
    assert not gpu.events and not stores.is_readable_in_place(owner, "foreign", "cuda")
    assert owner.data["foreign"].sum() == NBYTES // 8


def test_a_block_that_says_it_spills_by_itself_is_never_evicted_but_takes_room(owner, gpu, store):
    gpu.anchored = gpu.block(1)
    owner.data.update(a=gpu.anchored, b=gpu.block(2), c=gpu.block(3))
    assert stores.keys_in_host_memory(owner) == ["b"] and owner.data["a"] is gpu.anchored
    assert stores.is_readable_in_place(owner, "a", "cuda")
