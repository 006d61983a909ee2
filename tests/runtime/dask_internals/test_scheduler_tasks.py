"""What `SchedulerView` assumes of tasks."""

import asyncio
from operator import neg

import pytest
from dask.task_spec import DataNode, Task, TaskRef
from distributed import Worker

from mgdense.runtime.dask_internals import clients, graphs, scheduler_state, workers
from mgdense.runtime.dask_internals.scheduler_state import Replica
from tests.helpers import eventually
from tests.runtime.dask_internals.waiting import wait


@pytest.fixture
def add(client, view, on_loop):
    """Adds a task as a direct call does, and returns a future of it. It does not run yet."""

    def add(spec, *sources, on=None, rank=0):
        task = view.add_task(spec.key, spec, rank)
        for source in sources:
            scheduler_state.add_dependency(task, view.tasks[source.key])
        if on:
            scheduler_state.restrict(task, on)
        view.announce([task], "sender")
        future = clients.new_future(task.key, client)
        view.hold([task.key], clients.name(client))
        return [future]

    return lambda *args, **kwargs: on_loop(add, *args, **kwargs)[0]


def test_a_task_knows_its_state_spec_neighbours_holders_and_clients(client, view, worker):
    first = client.submit(neg, 1, workers=[worker.address], pure=False)
    wait(second := client.submit(neg, first, workers=[worker.address]))
    source, task = view.tasks[first.key], view.tasks[second.key]
    assert (task.key, task.state) == (second.key, "memory")
    assert scheduler_state.spec_of(task).dependencies == {first.key}
    assert scheduler_state.is_ready(task)
    assert [*scheduler_state.dependents(source)] == [task]
    assert view.holders(task.key) == {worker.address} and not view.holders("unknown")
    assert scheduler_state.wanted_by(task) == {clients.name(client)} <= {*view.clients()}
    assert scheduler_state.can_recompute(task, known := set()) and known == {task, source}
    assert not scheduler_state.has_failed(task)


def test_scattered_data_cannot_run_again(client, view):
    future = client.scatter(1, hash=False)
    assert not scheduler_state.can_recompute(view.tasks[future.key], set())


def test_a_task_whose_source_was_forgotten_has_lost_dependencies(client, view, on_loop):
    wait(future := client.submit(neg, source := client.submit(neg, 1, pure=False)))
    source.release()
    assert eventually(lambda: view.tasks[source.key].state == "released")
    scheduler_state.replace_spec(view.tasks[source.key], None)
    on_loop(view.move, [source.key], "forgotten")
    task = view.tasks[future.key]
    assert not scheduler_state.can_recompute(task, set())
    on_loop(view.start_from, task, Task(future.key, neg, 1))
    assert scheduler_state.can_recompute(task, set())


def test_an_error_marks_the_tasks_that_depend_on_it(client, view):
    wait(future := client.submit(neg, client.submit(neg, None, pure=False)))
    assert scheduler_state.has_failed(view.tasks[future.key])


def test_a_client_that_does_not_exist_can_hold_and_release_a_key(client, view, on_loop):
    wait(future := client.submit(neg, 1, pure=False))
    on_loop(view.hold, [future.key], "owner")
    future.release()
    task = view.tasks[future.key]
    assert eventually(lambda: scheduler_state.wanted_by(task) == {"owner"})
    assert task.state == "memory"
    on_loop(view.release, [future.key, "unknown"], "owner")
    assert task.state == "forgotten"


def test_a_report_on_an_unknown_key_cancels_its_future(client, view, on_loop, key):
    future = clients.new_future(key, client)
    on_loop(view.cancel_future, key, clients.name(client))
    assert eventually(future.cancelled)


def test_an_added_task_runs_where_it_is_restricted_once_it_is_moved_to_waiting(
    client, view, peer, add, on_loop, key
):
    wait(source := client.submit(neg, 3, pure=False))
    future = add(Task(key, neg, TaskRef(source.key)), source, on=peer.address)
    assert view.tasks[key].state == "released"
    on_loop(view.move, [key], "waiting")
    assert future.result(30) == 3 and view.holders(key) == {peer.address}


def test_announced_tasks_join_our_span_and_reach_other_plugins(scheduler, add, add_plugin, key):
    seen = []
    for name in ("sender", "other"):
        add_plugin(
            name, update_graph=lambda _, *, tasks, name=name, **__: seen.append((name, tasks))
        )
    future = add(Task(key, neg, 1))
    assert seen == [("other", [future.key])]
    assert scheduler.tasks[key].group.span_id == graphs.SPAN


def test_a_span_keeps_the_groups_of_forgotten_tasks_until_they_are_pruned(
    scheduler, view, add, on_loop, key
):
    add(Task(key, neg, 1)).release()
    assert eventually(lambda: key not in view.tasks)
    span = scheduler.extensions["spans"].spans[graphs.SPAN]
    assert span.groups
    on_loop(view.prune_records)
    assert not span.groups


def test_a_stored_value_completes_a_task_that_never_ran_and_the_task_recomputes_it(
    client, view, worker, add, on_loop, key
):
    future = add(Task(key, str, "recomputed"))
    nbytes = on_loop(workers.store, worker, {key: "stored"})[key]
    on_loop(view.add_replicas, {key: Replica(worker.address, nbytes, "str")})
    assert future.result(30) == "stored" and client.nbytes(summary=False) == {key: nbytes}
    on_loop(view.move, [key], "released")
    assert eventually(lambda: future.result(30) == "recomputed")


def test_a_task_that_is_restricted_to_no_worker_waits_until_it_is_moved(
    view, worker, add, add_plugin, on_loop, key
):
    states = []
    add_plugin(transition=lambda key, start, finish, *_, **__: states.append(finish))
    future = add(DataNode(key, 5), on="nowhere")
    on_loop(view.move, [key], "waiting")
    assert states[-1] == view.tasks[key].state == "no-worker" and not view.unblocked()
    scheduler_state.restrict(view.tasks[key], worker.address)
    assert on_loop(view.unblocked) == [key]
    on_loop(view.move, [key], "processing")
    assert future.result(30) == 5


def test_a_waiting_task_runs_its_new_spec_after_a_release_and_its_old_source_is_freed(
    client, view, worker, add, on_loop, key
):
    def replace():
        sources = scheduler_state.replace_spec(task := view.tasks[key], Task(key, neg, 7))
        scheduler_state.restrict(task, worker.address)
        view.move([key], "released")
        view.free_if_unneeded(sources)

    wait(source := client.submit(neg, 1, pure=False))
    future = add(DataNode(key, None), source, on="nowhere")
    on_loop(view.move, [key], "waiting")
    source.release()
    assert eventually(lambda: not scheduler_state.wanted_by(view.tasks[source.key]))
    on_loop(replace)
    assert future.result(30) == -7 and source.key not in view.tasks


def test_a_plugin_can_rank_and_restrict_a_graphs_tasks_before_they_run(
    client, view, peer, add_plugin, key
):
    def reverse(scheduler, *, keys, **_):
        for each in keys:
            assert view.tasks[each].state == "released"
            scheduler_state.set_rank(view.tasks[each], -each[1])
            scheduler_state.restrict(view.tasks[each], peer.address)

    add_plugin(update_graph=reverse)
    graph = {(key, n): Task((key, n), neg, n) for n in range(3)}
    wait(futures := client.get(graph, list(graph), sync=False))
    assert [view.holders(x.key) for x in futures] == [{peer.address}] * 3
    assert sorted(graph, key=lambda x: peer.state.tasks[x].priority) == [*graph][::-1]


def test_a_task_counts_the_workers_that_died_with_it(scheduler, view, add, on_loop, key):
    async def kill_a_worker_that_runs_it():
        async with Worker(scheduler.address, host="127.0.0.1", nthreads=1) as worker:
            while len(scheduler.running) < 3:
                await asyncio.sleep(0.01)
            scheduler_state.restrict(view.tasks[key], worker.address)
            view.move([key], "waiting")
            await scheduler.remove_worker(worker.address, stimulus_id="test")

    task = view.tasks[(future := add(Task(key, neg, 1))).key]
    on_loop(kill_a_worker_that_runs_it)
    assert task.suspicious == 1 and not future.done()
    scheduler_state.clear_suspicion(task)
    assert task.suspicious == 0
