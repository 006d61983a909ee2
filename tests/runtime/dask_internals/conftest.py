"""One small cluster in this process, with none of our plugins, which the contract tests share."""

import inspect
import uuid

import pytest
from distributed import Client, SchedulerPlugin

from mgdense.runtime.dask_internals.scheduler_state import SchedulerView
from tests.runtime.client.test_direct import small_cluster


@pytest.fixture(scope="package")
def shared_client():
    with (
        small_cluster(2, memory_limit="1TB", scheduler_kwargs={"validate": True}) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def client(shared_client):
    """Each test must leave a state that Dask finds valid. Its tasks are then forgotten."""

    def clear(dask_scheduler):
        try:
            dask_scheduler.validate_state()
        finally:
            for name in list(dask_scheduler.clients):
                dask_scheduler.client_releases_keys(list(dask_scheduler.tasks), name)
            dask_scheduler.transitions(dict.fromkeys(dask_scheduler.tasks, "forgotten"), "test")

    yield shared_client
    shared_client.run_on_scheduler(clear)


@pytest.fixture
def scheduler(client):
    return client.cluster.scheduler


@pytest.fixture
def worker(client):
    return client.cluster.workers[0]


@pytest.fixture
def peer(client):
    return client.cluster.workers[1]


@pytest.fixture
def view(scheduler):
    return SchedulerView(scheduler)


@pytest.fixture
def key():
    return f"key-{uuid.uuid4().hex}"


@pytest.fixture
def on_loop(client):
    """Calls a function on the event loop, which the scheduler, workers and client share."""

    async def call(function, args, kwargs):
        result = function(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    return lambda function, *args, **kwargs: client.sync(call, function, args, kwargs)


@pytest.fixture
def add_plugin(scheduler):
    """Adds a scheduler plugin with these methods, until the test ends."""
    names = []

    def add(name="test", **methods):
        names.append(name)
        hooks = {hook: staticmethod(method) for hook, method in methods.items()}
        scheduler.add_plugin(type(name, (SchedulerPlugin,), hooks)(), name=name)

    yield add
    for name in names:
        scheduler.remove_plugin(name)
