"""Compiles every kernel template, table row and reducer with NVRTC. It needs no GPU."""

import numpy as np
import pytest

from mgdense.backends.cuda.codegen import Access, Kernel
from mgdense.backends.cuda.compiler import compile_kernel, kernel_files
from mgdense.backends.cuda.row_codegen import row_program
from mgdense.expr.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, widened
from mgdense.expr.elementwise import FUNCTIONS, UFUNC_NAMES
from mgdense.expr.program import OPERAND, Instruction, Program
from mgdense.expr.reducers import Reducer, Reduction
from mgdense.reducers import _subclasses, find

TYPES = [BOOL, INT32, INT64, FLOAT32, FLOAT64]
OUTPUT = "typedef Memory<float, FLAT, true> Output;"
PICKS = "constexpr bool PICK_OUTER = 1, PICK_INNER = 0;"
DEFINITIONS = {
    "map": (OUTPUT, PICKS),
    "map_tiled": (OUTPUT,),
    "reduce_inner": ("constexpr int LANES = 32, BATCH = 8, SURE = 0;",),
    "reduce_outer": ("constexpr int COLUMNS = 2, BATCH = 8, SURE = 0;",),
    "integer_product": ("typedef i64 Element;",),
}
ACCESSES = (
    Access("Memory", FLOAT32, "FLAT", aligned=True),
    Access("Memory", FLOAT32, "STRIDED", crossed=True),
    Access("Uniform", FLOAT32),
    Access("Ramp", INT64, "UNIT_INNER"),
)


def compiles(kernel, architecture="90"):
    return compile_kernel(kernel, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("architecture", ["75", "90"])
@pytest.mark.parametrize("file", sorted(name for name in kernel_files() if name.endswith(".cu")))
def test_template(file, architecture):
    template = file.removesuffix(".cu")
    reads = [Instruction(OPERAND, (k,), access.dtype) for k, access in enumerate(ACCESSES)]
    code = (*reads, Instruction("add", (0, 1), FLOAT32), Instruction("multiply", (4, 2), FLOAT32))
    reducers = ((best := find("argmax", FLOAT32, INT64)).reducer,)
    if template == "row_pass":
        code = (*code, Instruction(find("row_dot", FLOAT32, FLOAT32), (5, 0, 2), FLOAT32))
        generated = row_program(Program(code, (6, 3, 6)), ACCESSES, reducers, ("columns",))
        constants = "constexpr int COLUMNS = 50, LANES = 8, PREFETCH = 1;"
        assert compiles(Kernel(template, None, (), reducers, (constants, generated)), architecture)
        return
    kernel = Kernel(
        template,
        Program(code, (5, 3)),
        ACCESSES,
        reducers,
        DEFINITIONS.get(template, ()),
        ((0, best),),
    )
    assert compiles(kernel, architecture)


def test_every_function_in_every_loop():
    signatures = {
        (name, tuple(widened(code) for code in loop.replace("->", "")))
        for name in UFUNC_NAMES
        for loop in getattr(np, name).types
        if set(loop.partition("->")[0]) <= set("?ilfd")
    }
    for real in (FLOAT32, FLOAT64):
        signatures |= {
            ("sigmoid", (real, real)),
            ("mantissa", (real, real)),
            ("exponent", (real, INT32)),
        }
    signatures |= {("where", (BOOL, t, t, t)) for t in TYPES}
    signatures |= {("cast", (source, target)) for source in TYPES for target in TYPES}
    signatures |= {("as_float16", (real, FLOAT32)) for real in (FLOAT32, FLOAT64)}
    for name in ("int8", "int16", "uint8", "uint16", "uint32", "uint64"):
        signatures.add(
            (f"as_{name}", (INT64 if name == "uint64" else widened(name), widened(name)))
        )
    signatures |= {(name, (INT64,) * 3 + (FLOAT64,)) for name in FUNCTIONS if "random" in name}
    signatures.add(("permuted", (INT64,) * 5))
    assert {name for name, _ in signatures} == set(FUNCTIONS)
    code = [Instruction(OPERAND, (k,), dtype) for k, dtype in enumerate(TYPES)]
    code += [Instruction(name, tuple(map(TYPES.index, t[:-1])), t[-1]) for name, t in signatures]
    accesses = tuple(Access("Memory", dtype, "STRIDED") for dtype in TYPES)
    assert compiles(Kernel("map", Program(tuple(code), (3,)), accesses, (), DEFINITIONS["map"]))


FORMS = {
    form: None
    for kind in _subclasses(Reducer)
    for types in ((FLOAT32, FLOAT64), (INT32, INT64))
    for form in kind.forms(*types)
    if form.results != ("row_dot",)
}


@pytest.mark.parametrize("reducer", FORMS, ids=lambda form: f"{form.results[0]}-{form.wide}")
def test_reducer(reducer):
    code = tuple(Instruction(OPERAND, (k,), dtype) for k, dtype in enumerate((FLOAT32, INT64)))
    program, accesses = Program(code, (0, 1)[: reducer.arity]), (ACCESSES[0], ACCESSES[3])
    results = tuple((0, Reduction(reducer, n, FLOAT64)) for n in range(len(reducer.results)))
    assert compiles(Kernel("reduce_all", program, accesses, (reducer,), (), results))


@pytest.mark.parametrize("architecture", ["75", "90"])
@pytest.mark.parametrize("real", [FLOAT32, FLOAT64])
def test_float16_rounding_assembles(real, architecture):
    code = (Instruction(OPERAND, (0,), real), Instruction("as_float16", (0,), FLOAT32))
    accesses = (Access("Memory", real, "STRIDED"),)
    assert compiles(
        Kernel("map", Program(code, (1,)), accesses, (), DEFINITIONS["map"]), architecture
    )
