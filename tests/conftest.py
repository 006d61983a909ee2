"""The contexts that the contract suite runs on: each back end, embedded and on a cluster."""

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

SETUPS = {
    "cpu": lambda: mg.Context(device="cpu"),
    "cpu-cluster": lambda: mg.Context.local(2, device="cpu"),
    "cuda": lambda: mg.Context(device="cuda"),
    # A worker on every GPU, and at least two, so that blocks really travel.
    "cuda-cluster": lambda: mg.Context.local(
        max(2, len(mg.gpus().names)), device="cuda", rmm_pool_size="512MiB"
    ),
}


def pytest_collection_modifyitems(items):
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


@pytest.fixture(params=setups(*SETUPS))
def ctx(request, context_for):
    return context_for(request.param)


@pytest.fixture(params=setups("cpu", "cuda"))
def embedded(request, context_for):
    """For what does not depend on the runtime, such as a kernel's arithmetic."""
    return context_for(request.param)


@pytest.fixture(params=setups("cpu-cluster", "cuda-cluster"))
def cluster(request, context_for):
    return context_for(request.param)


@pytest.fixture(params=setups("cpu", "cuda"))
def device(request):
    return request.param


@pytest.fixture
def cpu(context_for):
    """For checks made at the call, before any back end is involved."""
    return context_for("cpu")
