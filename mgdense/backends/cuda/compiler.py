"""Compiles kernels with NVRTC. CuPy's own compiler would flush float32 denormals to zero."""

from __future__ import annotations

from functools import cache
from importlib.resources import files
from typing import Any

from cuda.bindings import nvrtc

from mgdense.backends.cuda.codegen import Kernel, header
from mgdense.errors import DeviceError

# With contraction off, a * b + c rounds twice, as in NumPy.
_OPTIONS = (b"--std=c++17", b"--device-as-default-execution-space", b"--fmad=false")


@cache
def kernel_files() -> dict[str, bytes]:
    folder = files(__package__) / "kernels"
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def compile_kernel(kernel: Kernel, architecture: str) -> bytes:
    """The cubin for a compute capability such as "90"."""
    name = f"{kernel.template}.cu"
    headers = {file: text for file, text in kernel_files().items() if file.endswith(".cuh")}
    headers["program.cuh"] = header(kernel).encode()
    texts, names = list(headers.values()), [file.encode() for file in headers]
    source = kernel_files()[name]
    program = _checked(nvrtc.nvrtcCreateProgram(source, name.encode(), len(texts), texts, names))
    try:
        options = [*_OPTIONS, f"--gpu-architecture=sm_{architecture}".encode()]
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
