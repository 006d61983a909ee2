"""Keeps compiled kernels on disk, so that a host compiles each one once."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from hashlib import sha256
from pathlib import Path

from mgdense.backends.cuda.jit.codegen import Kernel
from mgdense.backends.cuda.jit.compiler import compile_kernel, identity

_DIGEST = sha256().digest_size
_MOST_WAIT_SECONDS, _POLL_SECONDS = 30, 0.005
"""For another process's compilation. That process may have been stopped."""

on_miss: ContextVar[Callable[[], None] | None] = ContextVar("on_miss", default=None)
"""Is called before this thread compiles, to start on the kernels that it will need next."""


def cached_kernel(kernel: Kernel, architecture: str, assertions: str) -> bytes:
    """As `compile_kernel`. It works without the disk too."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mgdense")
    path = folder / identity(kernel, architecture, assertions)
    if code := _stored(path):
        return code
    from filelock import FileLock

    if start_others := on_miss.get():
        start_others()
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            lock = FileLock(path.with_suffix(".lock"))
            stack.enter_context(lock.acquire(_MOST_WAIT_SECONDS, _POLL_SECONDS))
        if not (code := _stored(path)):
            code = compile_kernel(kernel, architecture, assertions)
            with suppress(OSError):
                path.write_bytes(sha256(code).digest() + code)
    return code


def _stored(path: Path) -> bytes:
    """Empty if the file is missing or half written."""
    with suppress(OSError):
        stored = path.read_bytes()
        if sha256(stored[_DIGEST:]).digest() == stored[:_DIGEST]:
            return stored[_DIGEST:]
    return b""
