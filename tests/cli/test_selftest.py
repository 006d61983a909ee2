"""`mgdense selftest`, on sound workers and on broken ones."""

import json
import re
from collections import Counter
from contextlib import contextmanager
from functools import partial
from itertools import chain, permutations

import numpy as np
import pytest

import mgdense as mg
from mgdense.cli.main import main
from mgdense.cli.selftest import advice, answers, describe, operands
from mgdense.cli.selftest.operations import CHECKS, products
from mgdense.expr import work
from mgdense.runtime.client.probe import link_rounds
from mgdense.runtime.worker.plugin import worker_backend

N_CHECKS = 2 * sum(map(len, CHECKS.values()))


def selftest(capsys, *options):
    status = main(["selftest", "--json", *map(str, options)])
    out, err = capsys.readouterr()
    assert out, err
    return status, json.loads(out)


def on(cluster):
    return "--scheduler", cluster.client.scheduler.address, "--device", cluster.device


def check_passed(status, found, n_workers):
    assert (found["failures"], status, found["ok"], len(found["checks"])) == ([], 0, True, N_CHECKS)
    links = {(link["source"], link["target"]): link["rate"] for link in found["links"]}
    assert sorted(links) == list(permutations(range(n_workers), 2))
    assert len(found["workers"]) == n_workers and all(rate > 0 for rate in links.values())
    on_gpu = found["device"] == "cuda"
    for worker in found["workers"]:
        assert worker["intact"] and worker["copy_rate"] > 0
        assert [bool(worker[x]) for x in ("uuid", "to_host_rate", "from_host_rate")] == [on_gpu] * 3
    uses = Counter(worker["uuid"] for worker in found["workers"] if on_gpu)
    shared = [text for text in found["warnings"] if "share one GPU" in text]
    assert len(shared) == sum(count > 1 for count in uses.values())
    print(text := describe(found))
    assert "Passed" in text.splitlines()[-1]


@pytest.fixture
def products_only(monkeypatch):
    monkeypatch.setattr(answers, "CHECKS", {"products": CHECKS["products"][:3]})


def test_it_passes_embedded(capsys, device):
    status, found = selftest(capsys, "--device", device)
    check_passed(status, found, 1)
    assert found["transport"] is None


def sample_handlers(dask_worker):
    return [name for name in dask_worker.handlers if "sample" in name]


def test_it_passes_on_a_cluster_and_leaves_nothing_behind(capsys, cluster, tmp_path):
    status, found = selftest(capsys, *on(cluster), "--folder", tmp_path)
    check_passed(status, found, len(cluster.workers()))
    assert cluster.client.scheduler.address.startswith(f"{found['transport']}://")
    assert not any(tmp_path.iterdir()) and not any(cluster.client.run(sample_handlers).values())
    if cluster.device == "cuda" and found["transport"] == "tcp":
        assert any("protocol ucx" in text for text in found["warnings"])


@pytest.mark.gpu
def test_four_workers_that_share_a_card_pass_with_a_warning(capsys, monkeypatch):
    # A default pool would take the whole GPU from the tests that run beside this one.
    monkeypatch.setattr(mg.Context, "local", partial(mg.Context.local, rmm_pool_size="256MiB"))
    count = 4 * len(mg.gpus().names)
    status, found = selftest(capsys, "--device", "cuda", "--workers", count)
    assert (found["failures"], status) == ([], 0)
    assert set(Counter(worker["uuid"] for worker in found["workers"]).values()) == {4}
    assert found["workers"][0]["uuid"] in "".join(found["warnings"])
    if count == 4:
        check_passed(status, found, 4)


def spoil_products(device):
    kind = type(worker_backend(device, None))
    right = kind.bind

    def bind(backend, job, fetch=False):
        multiply = right(backend, job)

        def wrong(inputs):
            product = multiply(inputs)
            with backend.library():
                product *= 1.0003  # what TF32 would lose
            return backend.on_host(product) if fetch else product

        return wrong if isinstance(job, work.Multiply) else right(backend, job, fetch)

    kind.bind = bind
    return partial(setattr, kind, "bind", right)


def flip_a_received_bit():
    from distributed.protocol import dask_deserialize

    right = dask_deserialize.dispatch(np.ndarray)

    def wrong(header, frames):
        if (array := right(header, frames)).nbytes >= 1 << 20 and array.dtype == np.int64:
            (array := array.copy())[-1] ^= 1
        return array

    dask_deserialize.register(np.ndarray, wrong)
    return partial(dask_deserialize.register, np.ndarray, right)


def refuse_peers():
    from distributed import Worker

    (worker,) = Worker._instances
    right = worker.rpc.connect

    async def wrong(address, *args, **options):
        if address != worker.scheduler.address:
            raise ConnectionRefusedError("refused")
        return await right(address, *args, **options)

    worker.rpc.connect = wrong
    return partial(delattr, worker.rpc, "connect")


@contextmanager
def one_worker_broken(cluster, fault):
    address = max(cluster.client.nthreads())
    run = partial(cluster.client.run, workers=[address])
    run(lambda dask_worker: setattr(dask_worker, "mend", fault()))
    try:
        yield address
    finally:
        run(lambda dask_worker: bool(dask_worker.mend()))


def test_a_worker_that_multiplies_wrongly_fails_it(capsys, cluster, products_only):
    with one_worker_broken(cluster, partial(spoil_products, cluster.device)):
        status, found = selftest(capsys, *on(cluster))
    assert (status, found["ok"]) == (3, False)
    assert all(check["problem"] for check in found["checks"] if "rows" in check["layout"])
    assert re.match(r"products, tall times small \(rows.* values are wrong", found["failures"][0])
    assert describe(found).splitlines()[-1].startswith("FAILED")
    assert any("--folder" in text for text in found["skipped"])


@pytest.mark.parametrize(
    ("fault", "cause", "checks"), [(flip_a_received_bit, "bytes", 6), (refuse_peers, "refused", 0)]
)
def test_a_bad_link_fails_it(capsys, context_for, products_only, fault, cause, checks):
    with one_worker_broken(cluster := context_for("cpu-cluster"), fault) as address:
        status, found = selftest(capsys, *on(cluster))
    (bad,) = (link for link in found["links"] if link["problem"])
    assert (status, found["workers"][bad["target"]]["address"]) == (3, address)
    assert cause in found["failures"][0] and len(found["checks"]) == checks
    assert "failed" in describe(found)


def test_a_folder_that_is_not_there_is_a_wrong_call(capsys, tmp_path):
    assert main(["selftest", "--folder", str(tmp_path / "no")]) == 2
    assert capsys.readouterr().err == f"mgdense: {tmp_path}/no: No such file or directory\n"


@pytest.mark.parametrize("n_workers", [1, 4, 64])
def test_every_worker_gets_blocks_and_every_product_variant_runs(cpu, n_workers):
    variants = set()
    for layout in operands.LAYOUTS:
        placed = operands.on_workers(cpu, operands.in_numpy(cpu, layout, n_workers, None))
        assert len(placed.x.parts) >= n_workers and all(placed.x.parts)
        for operation in CHECKS["products"][:4]:
            found = re.findall(r"(\w) stays in place(, and)?", operation.ours(placed).explain())
            variants |= {"summed" if summed else name for name, summed in found}
        strips = products._long(placed) @ placed.w[: placed.like_y["parts"] + 1]
        assert "summed" in strips.explain() and strips.partition != "replicated"
    assert variants == {"A", "B", "C", "summed"}


@pytest.mark.parametrize(
    ("found", "said"),
    [([1, 2.1], "at [1], is 2.1, not 2"), ([1, np.nan], "is nan"), ([[1, 2]], "shape is (1, 2)")],
)
def test_differences_are_found(found, said):
    assert said in answers.difference(np.array(found), np.array([1, 2]), 1e-3)


def test_samples_fit_a_small_pool(embedded, monkeypatch):
    monkeypatch.setattr(embedded._runtime.backend, "room", lambda needed: 20 << 20)
    (worker,) = embedded.probe().workers
    assert (worker.sample_bytes, worker.intact) == (2 << 20, True)


@pytest.mark.parametrize(("n_hosts", "each"), [(1, 2), (1, 8), (2, 4), (8, 1), (8, 8), (1, 64)])
def test_links_are_measured_alone_and_in_bounded_time(n_hosts, each):
    hosts = [f"host-{n}" for n in range(n_hosts) for _ in range(each)]
    rounds, everyone = link_rounds(hosts), set(range(len(hosts)))
    pairs = list(chain(*rounds))
    assert len(rounds) <= 72 and len(set(pairs)) == len(pairs)
    assert {source for source, _ in pairs} == {target for _, target in pairs} == everyone
    assert len(hosts) > 8 or set(pairs) == set(permutations(everyone, 2))
    assert n_hosts == 1 or {i for i, j in pairs if hosts[i] != hosts[j]} == everyone
    for together in rounds:
        busy = [host for pair in together for host in {hosts[number] for number in pair}]
        assert len(busy) == len(set(busy))


def machine(transport="ucx", rate=1e11, **second):
    first = {"host": "a", "name": "H100", "uuid": "GPU-1", "sample_bytes": 1 << 28}
    first |= {"copy_rate": 1.3e12, "to_host_rate": 5e10, "from_host_rate": 5e10}
    return {
        "transport": transport,
        "workers": [first, first | {"uuid": "GPU-2"} | second],
        "links": [{"source": 0, "target": 1, "rate": rate}],
    }


@pytest.mark.parametrize(
    ("measured", "words"),
    [
        (machine(), None),
        (machine(name="L4", copy_rate=1.2e11), None),
        (machine(uuid="GPU-1"), "Workers 0, 1 share one GPU, GPU-1"),
        (machine("tcp", 5e8), "use protocol ucx"),
        (machine("tls", 5e8, host="b"), "--interface"),
        (machine(rate=3e8), "no peer access"),
        (machine(rate=3e8, host="b"), "RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true"),
        (machine(to_host_rate=3e9), "Worker 1: the link to the host is slow, down to 3.0 GB/s"),
        (machine(copy_rate=4e11), "Worker 1: the GPU copies at under half"),
    ],
)
def test_advice(measured, words):
    assert [words in text for text in advice.warnings_of(measured, "cuda")] == [True] * bool(words)
