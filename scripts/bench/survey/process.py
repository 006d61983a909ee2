"""A bench in a process of its own, so that a crash or a hang costs one line of the survey."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple

import mgdense as mg
from scripts.bench.survey.bench import Bench, PeerBench

ROOT = Path(__file__).parents[3]
_MOST_SECONDS, _CLOSING_SECONDS = 45, 3


class Failure(Exception):
    pass


class Setup(NamedTuple):
    device: str
    folder: Path
    pool: float | None = None
    """Its share of the GPU's memory."""
    workers: int = 0
    is_peer: bool = False


class Process:
    def __init__(self, setup: Setup, root: Path = ROOT) -> None:
        self.setup, self.root, self.child = setup, root, None

    def start(self) -> None:
        self.pipe, theirs = Pipe()
        path = os.pathsep.join(filter(None, [str(self.root), os.environ.get("PYTHONPATH")]))
        with theirs:
            self.child = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                cwd=self.root,
                env=os.environ | {"PYTHONPATH": path},
                stdout=sys.__stderr__,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pipe.send(tuple(self.setup))

    def ask(self, deadline: float, method: str, *args: Any) -> Any:
        """Calls a method of the bench, in a new process if the last one has ended."""
        if self.child is None:
            self.start()
        seconds = max(min(deadline - time.monotonic(), _MOST_SECONDS), 0)
        try:
            self.pipe.send((method, args))
            if not self.pipe.poll(seconds):
                raise TimeoutError(f"no answer in {seconds:.0f} s")
            answer, problem, is_fatal = self.pipe.recv()
        except (OSError, EOFError) as error:
            problem, is_fatal = str(error) or "the process ended", True
        if is_fatal:
            self.close(0)
        if problem:
            raise Failure(problem)
        return answer

    def close(self, patience: float = _CLOSING_SECONDS) -> None:
        if self.child is not None:
            self.pipe.close()
            with suppress(subprocess.TimeoutExpired):
                self.child.wait(patience)
            with suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)  # with any workers that it started
            self.child.wait()
            self.child = None


def with_our_table(checkout: Path, folder: Path) -> Path:
    """A copy of another checkout's mgdense, with this one's survey and table of operations."""
    table = "mgdense/cli/selftest"
    shutil.copytree(checkout / "mgdense", folder / "mgdense", ignore=lambda *_: ["selftest"])
    for part in (table, "scripts"):
        shutil.copytree(ROOT / part, folder / part)
    (folder / table / "__init__.py").write_text("")  # the command needs this checkout's other parts
    return folder


def _serve(pipe: Connection) -> None:
    setup = Setup(*pipe.recv())
    warnings.simplefilter("ignore")
    options = {"device": setup.device, "rmm_pool_size": setup.pool}
    ctx = mg.Context.local(setup.workers, **options) if setup.workers else mg.Context(**options)
    with ctx, suppress(EOFError, ConnectionError):
        bench = (PeerBench if setup.is_peer else Bench)(ctx, setup.folder)
        while True:
            method, args = pipe.recv()
            try:
                reply = getattr(bench, method)(*args), None, False
            except Exception as error:
                # An error in a kernel spoils every later call of its process.
                is_fatal = isinstance(error, mg.DeviceError) or "CUDA error" in str(error)
                reply = None, f"{type(error).__name__}: {error}", is_fatal
            pipe.send(reply)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
