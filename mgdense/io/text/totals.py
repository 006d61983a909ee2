"""Finds the rows at a table's ends that sum up the others: by their label, then by their values."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mgdense.errors import InvalidDataError, Remedy
from mgdense.expr.dtypes import HostArray
from mgdense.io.text.cells import Row, is_any_number, is_word
from mgdense.io.text.dialect import Dialect

_SUM = re.compile(
    r"(\b|_)((sub)?total(s|e|es|i|t)?|totaal|sums?|summe|summa|somme|somma|suma|soma|(ins)?gesamt\w*"
    r"|razem|celkem|toplam|yhteensä|ergebnis|итого|всего)\b|合计|合計|总计|總計|総計|합계|[Σ∑]",
    re.IGNORECASE,
)
_MEAN = re.compile(
    r"^\W*(all\b.*|overall|means?|averages?|avg|mittelwert|durchschnitt|moyenne|media|promedio)"
    r"\W*$",
    re.IGNORECASE,
)
# These cannot be checked, so they go only with a sum or a mean beside them.
_STATISTIC = re.compile(r"^\W*(median|std|stdev|sd|min|max|minimum|maximum|count|n)\W*$", re.I)
_MOST_COLUMNS = 64
_LEAST_VALUES = 6  # fewer may add up by chance
# Every reading of a file must leave out the same rows, so both are tried whatever the options.
_DECIMAL_MARKS = ".,"

Tally = Callable[[list[int]], HostArray]
"""Gives `column_totals` for these columns, over all rows."""


class _Match(NamedTuple):
    columns: int
    sure: bool = False
    """Whether too many values add up for it to be chance."""
    doubled: bool = False
    """Whether the other rows add up to twice as much, as they do with subtotals among them."""


def column_totals(cells: pa.Array, width: int) -> HostArray:
    """Sums, sums of sizes, counts and counts of non-zeros, for each decimal mark and column."""
    found = []
    for mark in _DECIMAL_MARKS:
        values = _values(cells, mark).reshape(-1, width)
        known, values = np.isfinite(values), np.nan_to_num(values, posinf=0, neginf=0)
        with np.errstate(over="ignore", invalid="ignore"):
            found.append([x.sum(axis=0) for x in (values, abs(values), known, values != 0)])
    return np.array(found, float)


def summary_lines(
    path: Path,
    sample: list[Row],
    last: list[Row],
    tally: Tally,
    dialect: Dialect,
    choice: str | None,
) -> frozenset[int]:
    """The line numbers of the totals, which may be the first row or among the `last` few."""
    if len(last) < 2 or not sample or choice == "keep":
        return frozenset()
    inner = [row for row in sample[1:] if row.line < last[-1].line]
    firsts = [row.cells[0].strip() for row in (sample[0], *inner)]
    named = all(firsts if dialect.has_header else map(is_word, firsts))
    seen = {row.line: row for row in (*sample, *last)}.values()

    def has(label: re.Pattern[str], row: Row) -> bool:
        """A label that another row has too is a class, such as N or Average."""
        return any(
            label.search(cell) and sum(x.cells[j : j + 1] == [cell] for x in seen) == 1
            for j, cell in enumerate(row.cells)
        )

    def may_sum(row: Row) -> bool:
        return _says_sum(row) or has(_MEAN, row) or (named and not row.cells[0].strip())

    def is_marked(row: Row) -> bool:
        return may_sum(row) or has(_STATISTIC, row)

    foot = list[Row]()
    for row in last[:0:-1]:
        if not is_marked(row) and any(map(is_any_number, row.cells)):
            break
        foot.insert(0, row)  # a row with no number may be a note below the totals
    blocks = [foot[n:] for n in reversed(range(len(foot))) if is_marked(foot[n])]
    blocks = [rows for rows in (*blocks, sample[:1]) if any(map(may_sum, rows))]
    figures = {
        j for rows in blocks for x in rows for j, c in enumerate(x.cells) if is_any_number(c)
    }
    columns = sorted(figures & set(range(len(sample[0].cells))))[:_MOST_COLUMNS]
    if not columns:
        return frozenset()
    whole, best, most = tally(columns), list[Row](), (0, False)
    for block in blocks:
        cells = [["".join(row.cells[j : j + 1]) for j in columns] for row in block]
        others = whole - column_totals(pa.array([x for row in cells for x in row]), len(columns))
        count, sure = 0, False
        for row, own in zip(block, cells, strict=True):
            if not may_sum(row):
                continue
            match = max(
                _match(own, mark, other, _says_sum(row), has(_MEAN, row))
                for mark, other in zip(_DECIMAL_MARKS, others, strict=True)
            )
            if match.doubled and any(_says_sum(x) for x in seen if x.line != row.line):
                raise InvalidDataError(
                    f"{path}: line {row.line + 1} holds totals, and the other rows add up to twice "
                    "as much, so some are subtotals",
                    "save the table without them",
                    Remedy("read all as data with {totals}", totals="keep"),
                )
            count += match.columns * (has(_SUM, row) or not _says_sum(row))
            sure |= match.sure
        if count > most[0] and (sure or not dialect.quoted or block[0].cells[0].strip()):
            best, most = block, (count, sure and not dialect.quoted)
    if best and not (most[1] or choice):
        raise InvalidDataError(
            f"{path}: line {best[0].line + 1} may hold totals, or data that adds up by chance",
            Remedy("settle it with {totals}", totals=("skip", "keep")),
        )
    return frozenset(row.line for row in best)


def _says_sum(row: Row) -> bool:
    return any(map(_SUM.search, row.cells))


def _match(
    cells: Sequence[str], mark: str, others: HostArray, is_sum: bool, is_mean: bool
) -> _Match:
    """In how many columns a row holds the sum or mean of the others."""
    values = _values(pa.array(cells), mark)
    if not (used := np.flatnonzero(np.isfinite(values) & (others[2] > 0))).size:
        return _Match(0)
    values, (sums, sizes, counts, nonzeros) = values[used], others[:, used]
    texts = _plain(pa.array(cells), mark).take(used).to_pylist()
    rounding = 10.0 ** np.clip([int(Decimal(x).as_tuple().exponent) for x in texts], -300, 300) / 2

    def near(expected: HostArray, terms: HostArray | int) -> HostArray:
        # Each term was rounded as it was printed, but small counts are exact.
        slack = np.minimum(rounding * (terms + 1), abs(values) / (20 if is_sum else 100))
        slack = np.maximum(slack, rounding * (rounding < 0.5)) + 1e-12 * sizes
        return np.asarray(abs(values - expected) <= slack)

    summed, mean = near(sums, counts), near(sums / counts, 1)
    if is_sum:  # rates do not add up, so one column will do
        holds = summed.all() or (summed & (nonzeros > 1)).any()
    else:
        holds = (summed.all() or (is_mean and mean.all())) and counts.min() > 1 and nonzeros.any()
    if holds:
        # Among many small counts, a few add up by chance.
        count, backing = int((summed | mean).sum()), nonzeros[summed | mean].sum()
        return _Match(count, backing >= _LEAST_VALUES and 3 * count >= len(used))
    return _Match(0, doubled=is_sum and bool((near(sums / 2, counts) & (nonzeros > 2)).any()))


def _plain(cells: pa.Array, mark: str) -> pa.Array:
    """With a decimal point and no thousands separator, or null."""
    separators = "[" + ".,".replace(mark, "") + " '\u00a0\u202f\u2019]"
    text = pc.replace_substring(pc.replace_substring_regex(cells, separators, ""), mark, ".")
    valid = pc.match_substring_regex(text, r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?$")
    return pc.if_else(valid, text, None)


def _values(cells: pa.Array, mark: str) -> HostArray:
    return np.asarray(_plain(cells, mark).cast(pa.float64()).to_numpy(zero_copy_only=False))
