"""Writes the `RowProgram` of `row_pass.cu`."""

from __future__ import annotations

from collections.abc import Sequence

from mgdense.backends.cuda.codegen import Access, finished
from mgdense.expr.dtypes import TYPES
from mgdense.expr.elementwise import FUNCTIONS
from mgdense.expr.program import OPERAND, Program
from mgdense.expr.reducers import Reducer
from mgdense.expr.work import Scope


def row_program(
    program: Program,
    accesses: Sequence[Access],
    reducers: Sequence[Reducer],
    scopes: Sequence[Scope],
) -> str:
    code = program.instructions
    types = [TYPES[instruction.dtype].c_name for instruction in code]
    # Whether a value differs from column to column, and so is an array in each thread.
    wide: list[bool] = []

    def value(number: int) -> str:
        return f"v{number}[k]" if wide[number] else f"v{number}"

    fields: dict[str, list[str]] = {"fixed": [], "line": []}
    loads: dict[str, list[str]] = {"fixed": [], "line": []}
    body = []
    for number, (name, args, _) in enumerate(code):
        kind = types[number]
        if not isinstance(name, str):
            wide.append(False)
            added = ", ".join(map(value, args[:-1]))
            body += [
                f"{name.reducer.cuda} r{number};",
                f"EACH_COLUMN if (has_column(lane, k)) r{number}.add({added});",
                f"r{number}.seal(), merge_lanes(r{number}, LANES);",
                f"const {kind} v{number} = to_row({finished(f'r{number}', name, f'v{args[-1]}')});",
            ]
            continue
        if name == OPERAND:
            access = accesses[args[0]]
            wide.append(access.struct != "Uniform" and access.mode != "OUTER_ONLY")
            holder = (
                "fixed" if access.struct == "Uniform" or access.mode == "INNER_ONLY" else "line"
            )
            fields[holder].append(f"{kind} v{number}{'[PER_LANE]' * wide[number]};")
            at = f"element({'row' if holder == 'line' else 0}, lane, {'k' if wide[number] else 0})"
            loads[holder].append(
                f"{'EACH_COLUMN ' * wide[number]}x.{value(number)} = in{args[0]}.get({at});"
            )
            expression = f"{holder}.{value(number)}"
        else:
            wide.append(any(wide[arg] for arg in args))
            expression = FUNCTIONS[name].cuda.format(*map(value, args), T=kind)
        declared = f"{kind} v{number}[PER_LANE]; EACH_COLUMN" if wide[number] else f"const {kind}"
        body.append(f"{declared} {value(number)} = {expression};")

    outputs, sums = iter(program.outputs), []
    for number, (reducer, scope) in enumerate(zip(reducers, scopes, strict=True)):
        added = ", ".join(value(next(outputs)) for _ in range(reducer.arity))
        when = "if (lane == 0)" if scope == "rows" else "EACH_COLUMN if (has_column(lane, k))"
        sums.append(f"{when} states[{'k' if scope == 'columns' else 0}].r{number}.add({added});")
    written = list(outputs)
    return "\n".join([
        '#include "rows.cuh"',
        "struct RowProgram {",
        *(f"{access} in{k};" for k, access in enumerate(accesses)),
        *(f"{types[output]}* out{k};" for k, output in enumerate(written)),
        "struct Fixed {", *fields["fixed"], "};",
        "struct Line {", *fields["line"], "};",
        "void load_fixed(Fixed& x, int lane) const {", *loads["fixed"], "}",
        "void load_line(Line& x, i64 row, int lane) const {", *loads["line"], "}",
        "template <class State> __forceinline__ void run(const Fixed& fixed, const Line& line,",
        "i64 row, bool live, int lane, State (&states)[PER_LANE]) const {",
        *body,
        "if (!live) return;",
        *sums,
        *(f"if (lane == 0) out{k}[row] = v{output};" for k, output in enumerate(written)),
        "} };",
    ])  # fmt: skip
