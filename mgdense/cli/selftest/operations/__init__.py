"""The table of operations that `mgdense selftest` checks and `scripts/benchmark survey` times."""

from mgdense.cli.selftest.operations import (
    elementwise,
    estimators,
    files,
    indexing,
    ordering,
    products,
    reductions,
    solvers,
)

_SUBJECTS = (elementwise, reductions, ordering, indexing, products, solvers, estimators, files)

OPERATIONS = {name: rows for subject in _SUBJECTS for name, rows in subject.FAMILIES.items()}
CHECKS = {
    name: checks
    for name, rows in OPERATIONS.items()
    if (checks := [row for row in rows if row.in_selftest])
}
TIMED = {row.name: row for rows in OPERATIONS.values() for row in rows if row.covers}
