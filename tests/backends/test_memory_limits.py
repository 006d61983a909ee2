"""Resource limits and cgroups bound what is held, as the machine's memory does."""

import numpy as np
import pytest

import mgdense as mg
from mgdense.backends.machine import host
from tests.runtime.launch.test_starting import output

GB = 10**9
UNDER_A_LIMIT = """
    import resource, sys
    import numpy as np, psutil
    import mgdense as mg

    def limit():
        used = psutil.Process().memory_info().{counted}
        resource.setrlimit(resource.{kind}, (used + 500_000_000, resource.RLIM_INFINITY))

    if __name__ == "__main__":
        with {context} as ctx:
            print(ctx.can_hold(10**8), ctx.can_hold(600_000_000))
            X = mg.drop_nonfinite(ctx.read({path!r}))
            print(X.shape[0], float(X.sum()))
            try:
                ctx.ones(10**8).compute()
            except mg.OutOfMemoryError as error:
                print("800,000,000" in str(error))
"""


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    """640 MB, nearly all of it a hole."""
    path = tmp_path_factory.mktemp("limits") / "X.npy"
    values = np.lib.format.open_memmap(path, "w+", np.float64, (1_000_000, 80))
    values[[0, 500_000, 999_999], 3] = 1.5, np.nan, 2
    values.flush()
    return str(path)


@pytest.mark.parametrize(
    ("kind", "counted", "context"),
    [
        ("RLIMIT_AS", "vms", "limit() or mg.Context(device='cpu', threads=2)"),
        ("RLIMIT_DATA", "data", "limit() or mg.Context(device='cpu', threads=2)"),
        (
            "RLIMIT_AS",
            "vms",
            "(c := mg.Context.local(1, device='cpu', preload='import __main__; __main__.limit()'),"
            " limit())[0]",
        ),
    ],
    ids=["address-space", "data", "cluster"],
)
def test_a_file_streams_under_a_resource_limit(tmp_path, large_file, kind, counted, context):
    text = UNDER_A_LIMIT.format(kind=kind, counted=counted, context=context, path=large_file)
    assert output(tmp_path, text) == ["True", "False", "999999", "3.5", "True"]


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Writes the files that the kernel shows, since a test may not make cgroups."""

    def forget():
        host._limiting_cgroups.cache_clear()
        host.total_bytes.cache_clear()

    def join(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(host, "_MOUNT", tmp_path)
        forget()

    yield join
    forget()


def version_2(folder, limit="memory.max"):
    stat = f"anon 1\nactive_file {GB // 10}\ninactive_file {GB // 5}"
    files = {limit: GB, "memory.current": 8 * GB // 10, "memory.stat": stat}
    return {f"{folder}/{name}": text for name, text in files.items()}


VERSION_1 = {
    "memory/job/memory.limit_in_bytes": GB,
    "memory/job/memory.usage_in_bytes": 8 * GB // 10,
    "memory/job/memory.stat": f"total_active_file {GB // 10}\ntotal_inactive_file {GB // 5}",
    "memory/job/step/memory.limit_in_bytes": 2**63 - 4096,
}


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", version_2(".")),
        ("0::/job", version_2("job", "memory.high")),
        ("0::/job/step", version_2("job") | {"job/step/memory.max": "max"}),
        ("4:memory:/job/step\n1:cpu:/other\n0::/", VERSION_1),
    ],
    ids=["container", "high", "batch-job", "version-1"],
)
def test_a_cgroups_limit_counts_less_what_its_processes_hold(cgroups, membership, files):
    cgroups(membership, files)
    assert (host.total_bytes(), host.available_bytes()) == (GB, GB // 2)
    with mg.Context(device="cpu") as ctx:
        assert ctx.can_hold(3 * GB // 10) and not ctx.can_hold(GB // 2)
        with pytest.raises(mg.OutOfMemoryError, match=r"800,000,000 bytes.* 500,000,000 are free"):
            ctx.ones(10**8).persist()
