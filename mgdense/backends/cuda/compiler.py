"""Compiles kernels with NVRTC. CuPy's own compiler would flush float32 denormals to zero."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from mgdense.backends.cuda.codegen import Kernel, header
from mgdense.errors import DeviceError

# With contraction off, a * b + c rounds twice, as in NumPy.
_OPTIONS = (b"--std=c++17", b"--device-as-default-execution-space", b"--fmad=false")
_DIGEST = sha256().digest_size


@cache
def kernel_files() -> dict[str, bytes]:
    folder = files(__package__) / "kernels"
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def cached_kernel(kernel: Kernel, architecture: str) -> bytes:
    """As `compile_kernel`, but kept on disk, where allowed, for other workers and later runs."""
    target = _target(kernel, architecture)
    text = (header(kernel), kernel.template, target, nvrtc.nvrtcVersion()[1:], _OPTIONS)
    name = sha256(repr(text).encode() + _sources_digest()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mgdense")
    with suppress(OSError):
        stored = (folder / name).read_bytes()
        if sha256(stored[_DIGEST:]).digest() == stored[:_DIGEST]:  # it may be half written
            return stored[_DIGEST:]
    cubin = compile_kernel(kernel, architecture)
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        (folder / name).write_bytes(sha256(cubin).digest() + cubin)
    return cubin


def _target(kernel: Kernel, architecture: str) -> str:
    return f"sm_{architecture}{'a' * kernel.specific}"


@cache
def _sources_digest() -> bytes:
    return sha256(repr(sorted(kernel_files().items())).encode()).digest()


def compile_kernel(kernel: Kernel, architecture: str) -> bytes:
    """The cubin for a compute capability such as "90"."""
    if int(architecture) < (oldest := min(_checked(nvrtc.nvrtcGetSupportedArchs()))):
        raise DeviceError(
            f"this GPU has compute capability {int(architecture) / 10}, and the installed CUDA "
            f"compiles for {oldest / 10} and later; install the cu12 extra in place of cu13"
        )
    name = f"{kernel.template}.cu"
    headers = {file: text for file, text in kernel_files().items() if file.endswith(".cuh")}
    headers["program.cuh"] = header(kernel).encode()
    texts, names = list(headers.values()), [file.encode() for file in headers]
    source = kernel_files()[name]
    program = _checked(nvrtc.nvrtcCreateProgram(source, name.encode(), len(texts), texts, names))
    try:
        options = [*_OPTIONS, f"--gpu-architecture={_target(kernel, architecture)}".encode()]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(f"NVRTC could not compile {name}: {log[:-1].decode()}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise DeviceError(f"NVRTC failed with {returned[0].name}")
    return returned[-1]
