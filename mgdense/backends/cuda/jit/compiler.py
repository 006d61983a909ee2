"""Compiles kernels with NVRTC. CuPy's own compiler would flush float32 denormals to zero."""

from __future__ import annotations

from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from mgdense.backends.cuda.jit.codegen import Kernel, header
from mgdense.errors import DeviceError

# With contraction off, a * b + c rounds twice, as in NumPy.
_OPTIONS = (b"--std=c++17", b"--device-as-default-execution-space", b"--fmad=false")
_OLDEST_FOR_CUDA_12 = 50


@cache
def kernel_files() -> dict[str, bytes]:
    """By name, which is unique, so that an `#include` needs no folder."""
    folder = Path(__file__).parents[1]
    return {file.name: file.read_bytes() for file in folder.glob("*/*.cu*")}


def identity(kernel: Kernel, architecture: str, assertions: str) -> str:
    """A digest of all that `compile_kernel`'s result depends on."""
    target = _target(kernel, architecture)
    text = (header(kernel), assertions, kernel.template, target, nvrtc.nvrtcVersion()[1:], _OPTIONS)
    return sha256(repr(text).encode() + _sources_digest()).hexdigest()


def _target(kernel: Kernel, architecture: str) -> str:
    """A GPU that NVRTC does not know gets PTX for an earlier one, which its driver compiles."""
    wanted, known = int(architecture), _checked(nvrtc.nvrtcGetSupportedArchs())
    if wanted < min(known):
        remedy = "install the cu12 extra in place of cu13"
        if wanted < _OLDEST_FOR_CUDA_12:
            remedy = "not even the cu12 extra supports it, so use another GPU or device='cpu'"
        raise DeviceError(
            f"this GPU has compute capability {wanted / 10}, and the installed CUDA compiles for "
            f"{min(known) / 10} and later; {remedy}"
        )
    if wanted in known:
        return f"sm_{wanted}{'a' * kernel.specific}"
    return f"compute_{max(x for x in known if x < wanted)}"


@cache
def _sources_digest() -> bytes:
    return sha256(repr(sorted(kernel_files().items())).encode()).digest()


def compile_kernel(kernel: Kernel, architecture: str, assertions: str = "") -> bytes:
    """The cubin, or else the PTX, for a compute capability such as "90"."""
    target = _target(kernel, architecture)
    name = f"{kernel.template}.cu"
    headers = {file: text for file, text in kernel_files().items() if file.endswith(".cuh")}
    headers["formula.cuh"] = header(kernel).encode()
    texts, names = list(headers.values()), [file.encode() for file in headers]
    source = kernel_files()[name] + assertions.encode()
    program = _checked(nvrtc.nvrtcCreateProgram(source, name.encode(), len(texts), texts, names))
    try:
        options = [*_OPTIONS, f"--gpu-architecture={target}".encode()]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(f"NVRTC could not compile {name}: {log[:-1].decode()}")
        size_of, copy = nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN
        if target.startswith("compute_"):
            size_of, copy = nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX
        _checked(copy(program, code := bytearray(_checked(size_of(program)))))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise DeviceError(f"NVRTC failed with {returned[0].name}")
    return returned[-1]
