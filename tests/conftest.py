"""The contexts that the contract suite runs on: each back end, embedded and on a cluster."""

import signal
from importlib.util import find_spec
from itertools import groupby

import pytest
from hypothesis import HealthCheck, settings

import mgdense as mg

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# A shell ignores SIGINT in its background jobs, and the tests of Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def gpu_cluster(protocol):
    # A worker on every GPU, and at least two, so that blocks really travel.
    n_workers = max(2, len(mg.gpus().names))
    return mg.Context.local(n_workers, device="cuda", rmm_pool_size="512MiB", protocol=protocol)


def tcp_cluster():
    if not find_spec("distributed_ucxx"):
        pytest.skip("with no UCX installed, cuda-cluster is TCP already")
    return gpu_cluster("tcp")


SETUPS = {
    "cpu": lambda: mg.Context(device="cpu", threads=1),
    "cpu-cluster": lambda: mg.Context.local(2, device="cpu"),
    "cuda": lambda: mg.Context(device="cuda"),
    "cuda-cluster": lambda: gpu_cluster(None),  # over UCX, where that is installed
    "cuda-tcp": tcp_cluster,
}


def setup_of(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return next((x for x in values if isinstance(x, str) and x.startswith("cuda-")), "")


def thinned(items):
    """Keeps the GPU suite short, by running a staggered share of a test's cases.

    The CPU runs them all, so a GPU cluster takes a third. The embedded GPU checks the kernels, and
    leaves out only half of a long list of layouts.
    """
    for _, group in groupby(items, lambda item: (item.path, item.originalname, setup_of(item))):
        cases = list(group)
        on_gpu = [case for case in cases if case.get_closest_marker("gpu")]
        has_layouts = len(on_gpu) >= 18 and "layout" in cases[0].callspec.params
        step = 3 if setup_of(cases[0]) else 2 if has_layouts else 1
        left_out = {case for n, case in enumerate(on_gpu) if (n + n // 6) % step}
        yield from (case for case in cases if case not in left_out)


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="run every case on a GPU too")


def pytest_collection_modifyitems(config, items):
    # Each process takes a run of the list, and so starts few GPU clusters.
    items.sort(key=lambda item: (not item.get_closest_marker("early"), setup_of(item)))
    if not config.option.every_case:
        items[:] = thinned(items)
    if config.option.markexpr != "alone":
        for item in items:
            if item.get_closest_marker("alone"):
                item.add_marker(pytest.mark.skip(reason="runs only under `-m alone`"))
    if not find_spec("zarr"):  # as on an offline GPU host
        for item in items:
            if "zarr" in item.name:
                item.add_marker(pytest.mark.skip(reason="needs Zarr"))
    if problem := mg.gpus().problem:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {problem}"))


def setups(*names):
    return [pytest.param(name, marks=[pytest.mark.gpu] * name.startswith("cuda")) for name in names]


@pytest.fixture(scope="session")
def context_for():
    opened = {}

    def get(name):
        if name not in opened:
            opened[name] = SETUPS[name]()
        return opened[name]

    yield get
    for context in opened.values():
        context.close()


@pytest.fixture(params=setups("cpu", "cpu-cluster", "cuda", "cuda-cluster"))
def ctx(request, context_for):
    return context_for(request.param)


@pytest.fixture(params=setups("cpu", "cuda"))
def embedded(request, context_for):
    """For what does not depend on the runtime, such as a kernel's arithmetic."""
    return context_for(request.param)


@pytest.fixture(params=setups("cpu-cluster", "cuda-cluster", "cuda-tcp"))
def cluster(request, context_for):
    return context_for(request.param)


@pytest.fixture(params=setups("cpu", "cuda"))
def device(request):
    return request.param


@pytest.fixture
def tune(monkeypatch):
    """`tune(ctx, panel_bytes=512)` gives a context a record with these fields, for one test.

    In place of a context it takes a class of runtime, for the contexts that a command opens.
    """

    def change(ctx, **fields):
        runtime = getattr(ctx, "_runtime", ctx)
        monkeypatch.setattr(runtime, "tuning", runtime.tuning._replace(**fields))

    return change


@pytest.fixture
def own_context(request):
    """The context that the test takes, for a fixture that serves tests of any kind."""
    kinds = ("ctx", "embedded", "cluster", "cpu")
    (name,) = (x for x in kinds if x in request.fixturenames)
    return request.getfixturevalue(name)


@pytest.fixture
def cpu(context_for):
    """For checks made at the call, before any back end is involved."""
    return context_for("cpu")
