"""Each kernel is compiled once on a host, and those of one plan side by side."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("cuda.bindings.nvrtc")

from mgdense.backends.cuda.jit import cache
from mgdense.backends.cuda.jit.codegen import Kernel

COUNTING = """
from mgdense.backends.cuda.jit import cache, codegen
plain = cache.compile_kernel
cache.compile_kernel = lambda *args: print("compiled") or plain(*args)
print("ready", flush=True)
input()
assert cache.cached_kernel(codegen.Kernel("checksum"), "90", "").startswith(b"\\x7fELF")
"""


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """With an empty cache: each compiled template, and the thread that did it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    seen, plain = [], cache.compile_kernel

    def noted(kernel, *args):
        seen.append((kernel, threading.current_thread()))
        return plain(kernel, *args)

    monkeypatch.setattr(cache, "compile_kernel", noted)
    return seen


def checksum_kernel(_=None):
    return cache.cached_kernel(Kernel("checksum"), "90", "")


def test_processes_that_start_together_compile_once(compiled):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[3]}
    children = [subprocess.Popen([sys.executable, "-c", COUNTING], **pipes) for _ in range(3)]
    assert [child.stdout.readline() for child in children] == [b"ready\n"] * 3
    with ThreadPoolExecutor(3) as threads:
        printed = threads.map(lambda child: child.communicate(b"\n")[0], children)
    assert b"".join(printed) == b"compiled\n" and not any(x.returncode for x in children)


def test_threads_do_too_and_a_damaged_file_is_made_again(compiled, tmp_path):
    with ThreadPoolExecutor(4) as threads:
        (code,) = {*threads.map(checksum_kernel, range(4))}
    (stored,) = (x for x in (tmp_path / "mgdense").iterdir() if not x.suffix)
    stored.write_bytes(stored.read_bytes()[:-9])
    assert checksum_kernel() == checksum_kernel() == code and len(compiled) == 2


def test_a_cache_that_cannot_be_written_is_no_error(compiled, tmp_path):
    (tmp_path / "mgdense").touch()
    assert checksum_kernel().startswith(b"\x7fELF")


@pytest.mark.gpu
def test_a_plans_later_kernels_are_compiled_in_other_threads(context_for, compiled):
    x = context_for("cuda").ones((300, 300), dtype="float32")
    first = np.cbrt(np.sinh(x) + 7).sum(axis=0)  # formulas that no other test has loaded
    found = np.arctan(np.cosh(x * first / 999) + 7).max(axis=1).compute()
    assert np.allclose(found, np.arctan(np.cosh(300 * np.cbrt(np.sinh(1) + 7) / 999) + 7))
    kernels, threads = zip(*compiled, strict=True)
    assert len(kernels) == len({*kernels}) > 1 and len({*threads}) > 1
