"""Ctrl-C, a start that fails, and closing a cluster."""

import _thread
import subprocess
import sys
import threading
import time

import psutil
import pytest
from distributed import Status

import mgdense as mg
from tests.helpers import POOL, eventually


def test_ctrl_c_cancels_the_work_and_leaves_the_context_usable(context_for, tmp_path):
    def slow(block):
        (tmp_path / str(time.time())).touch()
        time.sleep(0.3)
        return block

    def interrupt():
        eventually(lambda: any(tmp_path.iterdir()))
        _thread.interrupt_main()

    ctx = context_for("cpu-cluster")
    (thread := threading.Thread(target=interrupt)).start()
    with pytest.raises(KeyboardInterrupt):
        ctx.ones(100, parts=100).map_blocks(slow).persist()
    thread.join()
    assert float(ctx.ones(4).persist().sum()) == 4
    assert len(list(tmp_path.iterdir())) < 50


def run_script(text, tmp_path):
    (tmp_path / "job.py").write_text(text)
    line = [sys.executable, tmp_path / "job.py"]
    return subprocess.run(line, capture_output=True, text=True, timeout=100, start_new_session=True)


INTERRUPTED = """
import os, signal, time, distributed, numpy as np, mgdense as mg

def press_ctrl_c(block):
    os.killpg(0, signal.SIGINT)  # as a terminal or a notebook does
    time.sleep(1)
    return block

if __name__ == "__main__":
    with {} as ctx:
        x, workers = ctx.asarray(np.ones((1000, 500))), ctx.client.run(os.getpid)
        try:
            ctx.ones(1, parts=1).map_blocks(press_ctrl_c, dtype=float).persist()
        except KeyboardInterrupt:
            print(float(x.sum()), ctx.client.run(os.getpid) == workers)
"""


def check_ctrl_c_spares_the_workers(context, tmp_path):
    done = run_script(INTERRUPTED.format(context), tmp_path)
    assert done.stdout == "500000.0 True\n" and "Traceback" not in done.stderr, done.stderr


def test_ctrl_c_at_a_terminal_spares_the_workers_and_their_blocks(tmp_path, device):
    check_ctrl_c_spares_the_workers(f"mg.Context.local(2, device={device!r}, **{POOL})", tmp_path)


def test_ctrl_c_at_a_terminal_spares_a_users_own_cluster(tmp_path):
    client = "distributed.Client(n_workers=1, host='127.0.0.1', dashboard_address='127.0.0.1:0')"
    check_ctrl_c_spares_the_workers(f"{client} as own, mg.Context(own, device='cpu')", tmp_path)


def test_programs_that_a_task_starts_still_obey_ctrl_c(context_for):
    line = ["sh", "-c", "kill -INT $$"]
    assert context_for("cpu-cluster").client.submit(subprocess.call, line).result() == -2


INTERRUPTED_START = """
import multiprocessing, os, signal, threading, time, psutil, mgdense as mg

def press_ctrl_c():
    while not multiprocessing.active_children():
        time.sleep(0.01)
    os.killpg(0, signal.SIGINT)

if __name__ == "__main__":
    threading.Thread(target=press_ctrl_c).start()
    try:
        mg.Context.local(1, device="cpu")
    except KeyboardInterrupt:
        ports = [x for x in psutil.Process().net_connections() if x.status == "LISTEN"]
        print(multiprocessing.active_children(), ports)
"""


def test_ctrl_c_while_a_cluster_starts_leaves_no_process_or_port(tmp_path):
    assert run_script(INTERRUPTED_START, tmp_path).stdout == "[] []\n"


INTERRUPTED_CALL = """
import asyncio, os, signal, time, mgdense as mg

def press_ctrl_c():
    time.sleep(0.5)  # holds the event loop until the main thread waits
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.5)

async def call():
    if {begun}:
        press_ctrl_c()
    await asyncio.sleep(1)

if __name__ == "__main__":
    with mg.Context.local(1, device="cpu") as ctx:
        if not {begun}:
            ctx.client.loop.add_callback(press_ctrl_c)
        try:
            ctx.client.sync(call)
        except KeyboardInterrupt:
            print(float(ctx.ones(4).sum()))
        ctx.client.loop.add_callback(int, "a real fault")
"""


@pytest.mark.parametrize("begun", [False, True])
def test_ctrl_c_during_a_call_to_dask_logs_real_faults_alone(tmp_path, begun):
    done = run_script(INTERRUPTED_CALL.format(begun=begun), tmp_path)
    assert done.stdout == "4.0\n"
    assert done.stderr.count("Traceback") == 1 and "a real fault" in done.stderr, done.stderr


def test_a_script_with_no_main_guard_gets_a_message(tmp_path):
    done = run_script(
        "import mgdense as mg\nprint('top')\nmg.Context.local(2, device='cpu')", tmp_path
    )
    assert done.returncode == 1 and done.stdout.count("top") <= 5
    assert 'if __name__ == "__main__"' in done.stderr.splitlines()[-1]


CLOSING = """
import multiprocessing, threading, time, mgdense as mg
if __name__ == "__main__":
    with mg.Context.local(2, device={!r}, rmm_pool_size="256MiB", protocol="tcp") as ctx:
        x = ctx.ones(9).persist()
        float(x.sum())
    time.sleep(1)
    print(multiprocessing.active_children(), *sorted(t.name for t in threading.enumerate()))
"""


def test_closing_leaves_no_process_or_thread(tmp_path, device):
    left = set(run_script(CLOSING.format(device), tmp_path).stdout.split())
    assert left - {"Dask-Offload_0"} == {"[]", "MainThread"}  # Dask keeps that one for the process


CLOSED_IN_A_HEARTBEAT = """
import asyncio, threading, mgdense as mg
if __name__ == "__main__":
    async def answer_late(**heartbeat):
        asked.set()
        await asyncio.sleep(3)

    with mg.Context.local(1, device="cpu") as ctx:
        asked = threading.Event()
        ctx.client.cluster.scheduler.handlers["heartbeat_worker"] = answer_late
        assert asked.wait(30)
"""


def test_closing_during_a_heartbeat_prints_nothing(tmp_path):
    done = run_script(CLOSED_IN_A_HEARTBEAT, tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


def test_closing_does_not_wait_for_a_nanny_that_missed_its_workers_start(monkeypatch):
    monkeypatch.setattr("mgdense.runtime.launch.local_cluster._RESTART_SECONDS", 0.5)
    with mg.Context.local(1, device="cpu") as ctx:
        (nanny,) = ctx.client.cluster.workers.values()
        worker, nanny.process.status = psutil.Process(nanny.pid), Status.starting
        nanny.process.running.clear()
    assert not worker.is_running()
