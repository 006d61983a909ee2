"""Writes `formula.cuh`, the part of a kernel that depends on the expression.

The text is built from the tables alone: no value, name or path of the user's reaches it.
"""

from __future__ import annotations

from typing import NamedTuple

from mgdense.expr.dtypes import TYPES, DType
from mgdense.expr.elementwise import FUNCTIONS
from mgdense.expr.formula import OPERAND, Formula
from mgdense.expr.reducers import Reducer, Reduction

THREADS, PACK = 256, 4
_SOURCES = {
    "OUTER_ONLY": "same_outer",
    "INNER_ONLY": "same_inner",
    "UNIT_INNER_ONLY": "same_inner",
    "": "any",
}


class Access(NamedTuple):
    """How a kernel reaches one operand: a struct of `operands.cuh`."""

    struct: str
    dtype: DType
    mode: str = ""
    aligned: bool = False
    crossed: bool = False
    """Stored in the other order, and staged through shared memory."""

    @property
    def is_matrix(self) -> bool:
        return self.struct == "Memory" and not self.mode.endswith("ONLY")

    def __str__(self) -> str:
        element = TYPES[self.dtype].c_name
        if self.struct == "Memory":
            return f"Memory<{element}, {self.mode}, {str(self.aligned).lower()}>"
        return f"{self.struct}<{self.mode or element}>"


class Kernel(NamedTuple):
    """All that a compiled kernel depends on. `template` names a `.cu` file."""

    template: str
    formula: Formula | None = None
    accesses: tuple[Access, ...] = ()
    reducers: tuple[Reducer, ...] = ()
    definitions: tuple[str, ...] = ()
    results: tuple[tuple[int, Reduction], ...] = ()
    """The arrays that it finishes, each with the number of its reducer."""
    threads: int = THREADS
    shared_bytes: int = 0
    """Of dynamic shared memory."""
    specific: bool = False
    """Whether it may use instructions that only this very architecture has."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _bytes_loaded(accesses: tuple[Access, ...]) -> int:
    return sum(max(access.dtype.itemsize, 4) for access in accesses if access.struct == "Memory")


def packs_in_flight(accesses: tuple[Access, ...]) -> int:
    """About 64 bytes of loads for each thread hide the memory's latency and spill no register."""
    loaded = _bytes_loaded(accesses)
    if loaded == 4 and any(x.struct == "Memory" and x.dtype.itemsize == 2 for x in accesses):
        return 8
    return 4 if loaded == 4 else 2 if 0 < loaded <= 12 else 1


def loads_in_flight(accesses: tuple[Access, ...]) -> int:
    loaded = _bytes_loaded(accesses)
    return 8 if 0 < loaded <= 12 else 4 if loaded <= 32 else 2


def finished(state: str, reduction: Reduction, parameter: str) -> str:
    """The C++ expression for a reduction's value."""
    which = f", {reduction.result}" * (len(reduction.reducer.results) > 1)
    return f"mg_convert<{TYPES[reduction.dtype].c_name}>({state}.finish({parameter}{which}))"


def header(kernel: Kernel) -> str:
    lines = [
        "#pragma once",
        '#include "operands.cuh"',
        '#include "reducers.cuh"',
        *kernel.definitions,
    ]
    if kernel.formula is not None:
        lines += _formula(kernel.formula, kernel.accesses)
    if kernel.reducers:
        lines += _state(kernel.reducers, kernel.results)
    return "\n".join(lines) + "\n"


def in_namespace(name: str, formula: Formula, accesses: tuple[Access, ...]) -> str:
    """For a kernel that runs several formulas."""
    return "\n".join([f"namespace {name} {{", *_formula(formula, accesses), "}"])


def _formula(formula: Formula, accesses: tuple[Access, ...]) -> list[str]:
    types = [TYPES[instruction.dtype].c_name for instruction in formula.instructions]
    body = []
    for number, (name, args, _) in enumerate(formula.instructions):
        value = (
            f"x.in{args[0]}"
            if name == OPERAND
            else FUNCTIONS[str(name)].cuda.format(*(f"v{arg}" for arg in args), T=types[number])
        )
        body.append(f"const {types[number]} v{number} = {value};")
    numbers = range(len(accesses))
    fields = [f"{TYPES[access.dtype].c_name} in{k};" for k, access in enumerate(accesses)]
    crossed = [k for k in numbers if accesses[k].crossed]
    return [
        f"constexpr int PACKS_IN_FLIGHT = {packs_in_flight(accesses)};",
        f"constexpr int LOADS_IN_FLIGHT = {loads_in_flight(accesses)};",
        "struct Formula {",
        *(f"{access} in{k};" for k, access in enumerate(accesses)),
        f"typedef {types[formula.outputs[0]]} Result;",
        "struct Loaded {", *fields, "};",
        "struct Crossed {", *(fields[k] for k in crossed), "};",
        "struct Values {",
        *(f"{types[value]} out{k};" for k, value in enumerate(formula.outputs)),
        "};",
        "Loaded load(At at) const { Loaded x;",
        *(f"x.in{k} = in{k}.get(at);" for k in numbers if k not in crossed),
        "return x; }",
        "void prefetch(At at) const {",
        *(f"in{k}.prefetch(at);" for k in numbers if accesses[k].is_matrix),
        "}",
        # Repeats of a value that were loaded on either side of a branch would each take a register.
        "static Loaded deduplicated(Loaded x, const Loaded& same_outer, const Loaded& same_inner,",
        "const Loaded& any) {",
        *(f"x.in{k} = {by}.in{k};" for k in numbers if (by := _SOURCES.get(accesses[k].mode))),
        "return x; }",
        "Crossed load_crossed(At at) const { Crossed x;",
        *(f"x.in{k} = in{k}.get(at);" for k in crossed),
        "return x; }",
        "static void fill_crossed(const Crossed& from, Loaded& x) {",
        *(f"x.in{k} = from.in{k};" for k in crossed),
        "}",
        "void load_pack(const At (&at)[PACK], Loaded (&x)[PACK]) const {",
        *(f"const auto pack{k} = in{k}.get_pack(at);" for k in numbers),
        "#pragma unroll",
        "for (int v = 0; v < PACK; ++v) {",
        *(f"x[v].in{k} = pack{k}.item[v];" for k in numbers),
        "} }",
        "static __forceinline__ Values compute(const Loaded& x) {",
        *body,
        f"return {{{', '.join(f'v{value}' for value in formula.outputs)}}}; }}",
        "};",
    ]  # fmt: skip


def _state(reducers: tuple[Reducer, ...], results: tuple[tuple[int, Reduction], ...]) -> list[str]:
    numbers = range(len(reducers))
    outputs = iter(range(sum(reducer.arity for reducer in reducers)))
    arguments = [", ".join(f"x.out{next(outputs)}" for _ in range(r.arity)) for r in reducers]
    return [
        "struct State {",
        *(f"{reducers[k].cuda} r{k};" for k in numbers),
        "template <class Values> void add(const Values& x) {",
        *(f"r{k}.add({arguments[k]});" for k in numbers),
        "}",
        "void seal() {", *(f"r{k}.seal();" for k in numbers), "}",
        "void merge(const State& other) {", *(f"r{k}.merge(other.r{k});" for k in numbers), "}",
        "};",
        f"static_assert(sizeof(State) == {8 * sum(reducer.words for reducer in reducers)});",
        "struct Results {",
        *(f"{TYPES[x.dtype].c_name}* out{k}; double given{k};" for k, (_, x) in enumerate(results)),
        "void put(i64 i, const State& state) const {",
        *(f"out{k}[i] = {finished(f'state.r{n}', x, f'given{k}')};"
          for k, (n, x) in enumerate(results)),
        "} };",
    ]  # fmt: skip
