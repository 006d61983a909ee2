"""The choice of GPUs, pools, extras and warnings, for hosts unlike the one that runs the tests."""

import asyncio
import os
import sys
from importlib.util import find_spec
from types import ModuleType

import dask
import pytest

import mgdense as mg
from mgdense.backends.machine import detect, driver
from mgdense.backends.machine.driver import Survey, VisibleGpu
from mgdense.runtime.client.probe import describe_slow_link
from mgdense.runtime.launch.assignments import Inventory, Sizes, assign, shortages
from mgdense.runtime.worker.probes import LinkEnd
from tests.runtime.launch.hosts import BUSY, EQUAL, GIB, MIXED, SLICES, UNIFIED, card, describe


def assigned(cards, visible=None, n_workers=None, **sizes):
    return assign(Inventory(cards, visible), n_workers, Sizes(**sizes))


def pools(assignments):
    return pytest.approx([x.pool / GIB for x in assignments], abs=1e-6)


def test_equal_cards_get_a_worker_each_who_sees_its_own_first():
    found = assigned(EQUAL)
    assert [x.card for x in found] == list(EQUAL) and pools(found) == [0.85 * 79] * 4
    for x in found:
        own, *peers = x.visible.split(",")
        assert own == x.card.uuid and sorted([own, *peers]) == [x.uuid for x in EQUAL]
        assert (x.maximum_pool, x.spill_limit) == (x.pool, int(0.7 * x.pool))
    assert shortages(found) == []


def test_only_the_cards_that_are_shared_split_their_memory():
    assert pools(assigned(EQUAL, n_workers=5)) == [0.85 * x for x in (39, 79, 79, 79, 39)]


def test_a_busy_card_is_named_and_shrinks_no_other_pool():
    found = assigned(BUSY)
    assert pools(found) == [0.85 * 79, 0.85 * 79, 1 / 16, 0.85 * 79]
    (shortage,) = shortages(found)
    assert f"GPU 2 (H100, {BUSY[2].uuid}) is busy" in shortage
    assert shortages(assigned(BUSY, "0,1,3")) == []


def test_mixed_cards_get_pools_and_fractions_of_their_own_memory():
    assert pools(assigned(MIXED)) == [0.85 * x for x in (79, 23, 47, 140)]
    found = assigned(MIXED, pool="0.5", spill_limit=0.25)
    assert pools(found) == [40, 12, 24, 70.5]
    assert [x.spill_limit / GIB for x in found] == [20, 6, 12, 35.25]
    (shortage,) = shortages(assigned(MIXED, "0,1,2"))
    assert "GPU 1 (L4" in shortage and "is small" in shortage


@pytest.mark.parametrize(
    ("visible", "n_workers", "indices"),
    [
        ("2,3", None, [2, 3]),
        ("3,0", 1, [3]),
        (" 3, 0", 3, [3, 0, 3]),
        ("GPU-1a,GPU-3a3b-c", None, [1, 3]),
        ("1,-1,2", None, [1]),
    ],
)
def test_visible_cards_are_taken_in_the_order_given(visible, n_workers, indices):
    found = assigned(MIXED, visible, n_workers, pool=0.25)
    assert [x.card.index for x in found] == indices
    assert [x.pool for x in found] == [MIXED[n].total // 4 for n in indices]


def test_a_slice_has_its_own_size_and_no_peers():
    found = assigned(SLICES)
    assert pools(found) == [0.85 * 9, 0.85 * 19]
    assert [x.visible for x in found] == [x.uuid for x in SLICES]
    assert pools(assigned(SLICES, SLICES[1].uuid, pool=0.5)) == [10]


def test_unified_memory_needs_a_size_in_bytes():
    for pool in (None, 0.5):
        with pytest.raises(mg.DeviceError, match=r"GB10.*rmm_pool_size='32GB'"):
            assigned(UNIFIED, pool=pool)
    (found,) = assigned(UNIFIED, pool="2GiB")
    assert (found.pool, found.spill_limit) == (2 * GIB, None)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"visible": "0,4"}, mg.DeviceError, "'4' names no GPU"),
        ({"visible": "GPU-9"}, mg.DeviceError, "'GPU-9' names no GPU"),
        ({"pool": "10GB"}, mg.DeviceError, r"GPU 2 .* has 0.5 GB free"),
        *(({"pool": x}, ValueError, "rmm_pool_size must") for x in (0, -1, "lots", float("nan"))),
    ],
)
def test_what_cannot_be_assigned_is_named(options, error, message):
    with pytest.raises(error, match=message):
        assigned(BUSY, **options)


@pytest.fixture
def host(monkeypatch):
    pynvml = pytest.importorskip("pynvml")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # dask-cuda sets variables
    driver.survey()  # so that a real driver does not start while the stand-in's cards are visible

    def become(cards, cuda_order=()):
        describe(monkeypatch, pynvml, cards)
        seen = tuple(VisibleGpu("", cards[n].uuid[4:], 90) for n in cuda_order)
        answer = Survey(13000, 0, seen)
        monkeypatch.setattr("mgdense.runtime.launch.inventory.survey_in_child", lambda _: answer)

    return become


@pytest.mark.parametrize("cards", [EQUAL, BUSY, MIXED, SLICES, UNIFIED])
def test_the_inventory_is_what_nvml_describes(host, cards):
    from mgdense.runtime.launch.inventory import take_inventory

    host(cards)
    assert take_inventory() == (cards, None)


def test_numbers_mean_what_they_mean_to_cuda(host):
    from mgdense.runtime.launch.inventory import take_inventory

    host(MIXED, cuda_order=(3, 0, 2, 1))
    assert [x.card.name for x in assign(take_inventory("0,3"), None, Sizes())] == ["H200", "L4"]


@pytest.fixture
def dask_cuda(monkeypatch):
    """The real one, up to the point where it would start workers."""
    module = pytest.importorskip("dask_cuda")
    if not find_spec("rmm"):
        monkeypatch.setitem(sys.modules, "rmm", ModuleType("rmm"))  # it checks that this imports
    monkeypatch.setattr(module.LocalCUDACluster, "_correct_state", lambda _: asyncio.sleep(0))
    with dask.config.set({"distributed-ucxx": dask.config.get("distributed-ucxx", {})}):
        yield module


def equipment(env, options):
    """A worker's GPU, its cores, and its pool and spilling limit in GiB."""
    plugins = {type(plugin).__name__: plugin for plugin in options["plugins"]}
    pool, limit = plugins["RMMSetup"], options["data"][1]["device_memory_limit"]
    assert pool.maximum_pool_size == pool.initial_pool_size
    own, cores = env["CUDA_VISIBLE_DEVICES"].split(",")[0], list(plugins["CPUAffinity"].cores)
    return own, cores, round(pool.initial_pool_size / GIB, 2), pytest.approx(limit / GIB, abs=0.01)


def expected(card, pool):
    return card.uuid, [card.index], round(pool, 2), round(0.7 * pool, 2)


def local_cluster(visible, n_workers=None, pool=None):
    from mgdense.runtime.launch.cuda_cluster import cuda_cluster

    options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    return cuda_cluster(visible, n_workers, pool, options)


def equipped(cluster):
    specs = cluster.worker_spec.items()
    return {name: equipment(spec["options"]["env"], spec["options"]) for name, spec in specs}


def test_a_local_cluster_equips_each_worker_for_its_own_card(host, dask_cuda):
    host(MIXED)
    with pytest.warns(RuntimeWarning, match="L4.* is small"), local_cluster("3,1,0", 2) as cluster:
        first = {3: expected(MIXED[3], 0.85 * 140), 1: expected(MIXED[1], 0.85 * 23)}
        assert equipped(cluster) == first
        cluster.scale(3)
        assert equipped(cluster) == first | {0: expected(MIXED[0], 0.85 * 79)}
        with pytest.raises(ValueError, match="beyond its 3 visible"):
            cluster.scale(4)


@pytest.mark.parametrize("visible", [None, "0,1", ",".join(x.uuid for x in SLICES)])
def test_a_local_cluster_on_slices(host, dask_cuda, visible):
    host(SLICES)
    if visible:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
    with local_cluster(None, pool=0.5) as cluster:
        assert [*equipped(cluster).values()] == [expected(SLICES[0], 5), expected(SLICES[1], 10)]


def test_cpu_workers_start_on_a_host_with_slices(host):
    host(SLICES)
    with mg.Context.local(1, device="cpu") as ctx:
        assert float(ctx.ones(1 << 18).persist().sum()) == 1 << 18
        monitored = ctx.client.run(dask.config.get, "distributed.diagnostics.nvml")
        assert [*monitored.values()] == [False]


@pytest.mark.parametrize(
    ("present", "visible", "cards"),
    [(MIXED, None, MIXED), (MIXED, "3,1", [MIXED[3], MIXED[1]]), (SLICES, None, SLICES)],
)
def test_a_hosts_workers_each_get_their_own_cores_and_fractions(
    host, dask_cuda, present, visible, cards
):
    from mgdense.runtime.cuda_workers import assigned_workers

    async def prepared():
        sizes = {"rmm_pool_size": "0.50", "rmm_maximum_pool_size": "0.50"}
        workers = assigned_workers("tcp://127.0.0.1:1", **sizes, device_memory_limit="0.3500")
        await workers.close()
        return [equipment(nanny.env, nanny.worker_kwargs) for nanny in workers.nannies]

    host(present)
    if visible:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
    assert asyncio.run(prepared()) == [expected(x, x.total / GIB / 2) for x in cards]


def survey(version, *capabilities):
    names = {61: "GTX 1050", 70: "V100", 75: "T4", 90: "H100"}
    return Survey(version, 0, tuple(VisibleGpu(names[x], card(0).uuid, x) for x in capabilities))


@pytest.mark.parametrize(
    ("found", "extra"),
    [
        (survey(13000, 90), "cu13"),
        (survey(14000, 75), "cu13"),
        (survey(13000, 70), "cu12"),
        (survey(13000, 90, 70), "cu12"),
        (survey(12080, 90), "cu12"),
        (survey(11080, 70), None),
        (survey(None), None),
    ],
)
def test_the_extra_suits_the_driver_and_every_card(found, extra):
    assert driver.extra_for(found) == extra
    if extra:
        assert f"install the {extra} extra" in detect.diagnose(found, True, frozenset()).problem


def test_cuda_13_is_a_problem_where_no_card_can_use_it():
    cu12, cu13 = frozenset({"cupy", "rmm"}), frozenset({"cupy", "rmm", "cupy-cuda13x"})
    for found in (survey(13000, 70), survey(12080, 90)):
        assert "needs the cu12 extra" in detect.diagnose(found, True, cu13).problem
        assert detect.diagnose(found, True, cu12).problem is None
    assert detect.diagnose(survey(13000, 90, 61), True, cu13).problem is None


@pytest.mark.parametrize(
    ("architecture", "message"),
    [("35", r"3\.5.*not even the cu12 extra.*'cpu'"), ("70", r"7\.0.*install the cu12 extra")],
)
def test_a_kernel_for_too_old_a_card_names_the_remedy(architecture, message):
    compiler = pytest.importorskip("mgdense.backends.cuda.jit.compiler")
    if int(architecture) in compiler.nvrtc.nvrtcGetSupportedArchs()[1]:
        pytest.skip("this NVRTC compiles for that card")
    with pytest.raises(mg.DeviceError, match=message):
        compiler.compile_kernel(None, architecture)


def test_the_survey_is_the_same_in_another_process():
    assert driver.survey_in_child() == driver.survey()


@pytest.mark.parametrize("visible", ["1,0", "GPU-bbbb,GPU-aaaa"])
def test_a_worker_on_anothers_gpu_is_refused(monkeypatch, visible):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible})
    monkeypatch.setattr(
        driver, "survey_in_child", lambda: Survey(13000, 0, (VisibleGpu("", "bbbb-1", 90),))
    )
    detect.check_assigned_gpu("bbbb-1")
    with pytest.raises(mg.DeviceError, match=r"runs on the GPU 1aaa-1, not on its own, bbbb-1"):
        detect.check_assigned_gpu("1aaa-1")


def ends(protocol="ucx", hosts="aa", cut_off=(), infiniband=False, uuids="xy"):
    return [LinkEnd(protocol, *x, cut_off, infiniband) for x in zip(hosts, uuids, strict=True)]


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (ends("tls"), "over TCP; between the GPUs of one host, UCX"),
        (ends("tcp", uuids=(None, None)), "over TCP"),
        (ends(hosts="ab"), "RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true"),
        (ends(cut_off=("y",)), "x has no peer access to y"),
        (ends(), None),
        (ends(cut_off=("unused",)), None),
        (ends(hosts="ab", infiniband=True), None),
    ],
)
def test_a_slow_link_is_named_with_its_remedy(found, message):
    advice = describe_slow_link(found)
    assert advice is None if message is None else message in advice
