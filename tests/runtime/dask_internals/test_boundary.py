"""Outside `dask_internals`, the source uses only the documented interface of Dask and its kin."""

import ast
from pathlib import Path

import mgdense

ROOT = Path(mgdense.__file__).parent
LIBRARIES = ("dask", "distributed", "dask_cuda", "distributed_ucxx", "ucxx", "zict", "tornado")
DOCUMENTED = {
    "dask": "get",
    "dask.array": "",
    "dask.highlevelgraph": "HighLevelGraph",
    "dask.sizeof": "sizeof",
    "dask.task_spec": "DataNode Task TaskRef",
    "dask.utils": "parse_bytes parse_timedelta typename",
    "dask_cuda": "CUDAWorker LocalCUDACluster",
    "distributed": "Client Future KilledWorker LocalCluster SchedulerPlugin Security Status "
    "WorkerPlugin get_worker",
    "distributed.comm": "CommClosedError connect get_address_host get_address_host_port",
    "distributed.protocol": "to_serialize",
}
# Ruff's SLF001 finds underscored names in the runtime, and mypy the fields of a `TaskState`.
UNDOCUMENTED = """
    add_callback asyncio_loop connection_args device_buffer fast generation host_buffer last_worker
    memory_manager nanny new_spec periodic_callbacks plugins rpc run_spec scheduler_comm slow
    stream_comms stream_handlers transitions update_data who_has who_wants worker_restrictions
    executors extensions handlers
""".split()  # noqa: SIM905


def nodes(folder):
    for path in folder.rglob("*.py"):
        if "dask_internals" not in path.parts:
            yield from ((path.name, node) for node in ast.walk(ast.parse(path.read_text())))


def imports(node):
    if isinstance(node, ast.Import):
        return [(alias.name, None) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [(node.module, alias.name) for alias in node.names]
    return []


def test_only_documented_names_are_imported():
    found = [
        (file, module, name)
        for file, node in nodes(ROOT / "runtime")
        for module, name in imports(node)
        if module.partition(".")[0] in LIBRARIES
        and not (module in DOCUMENTED and name in (None, *DOCUMENTED[module].split()))
    ]
    assert not found


def test_no_undocumented_attribute_is_used():
    adapters = {path.stem for path in (ROOT / "runtime/dask_internals").glob("*.py")}
    found = [
        (file, node.lineno, node.attr)
        for file, node in nodes(ROOT / "runtime")
        if isinstance(node, ast.Attribute)
        and node.attr in UNDOCUMENTED
        and ast.unparse(node.value) not in adapters
    ]
    assert not found
