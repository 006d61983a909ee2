"""Text tables of very many columns."""

import subprocess
import sys

import numpy as np
import pytest

import mgdense as mg
from mgdense.tuning import DEFAULT
from tests.helpers import check, sample

WIDE = DEFAULT.wide_text_columns

# In a process of its own, since a peak is never reset.
WRITING = """
import re, sys
import numpy as np
import mgdense as mg

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

with mg.Context(device="cpu") as ctx:
    x = ctx.asarray(np.arange(2e6).reshape(20, -1) / 4)
    mg.write(x[:2, :2], sys.argv[1])
    before = peak()
    mg.write(x, sys.argv[1], overwrite=True)
    print(peak() - before)
"""


def test_writing_takes_memory_in_proportion_to_the_values(tmp_path):
    grown = int(
        subprocess.check_output([sys.executable, "-c", WRITING, path := tmp_path / "x.csv"])
    )
    assert grown < 250e6
    check(np.loadtxt(path, delimiter=","), np.arange(2e6).reshape(20, -1) / 4, exact=True)


@pytest.mark.parametrize("name", ["x.csv", "x.tsv"])
def test_a_round_trip(ctx, tmp_path, name, tune):
    tune(ctx, text_piece_bytes=50_000, text_batch_values=777)
    a, names = sample((5, WIDE + 1)), [f"g, {j}" for j in range(WIDE + 1)]
    a[1, 0], a[2, -1] = np.nan, -np.inf
    mg.write(ctx.asarray(a, parts=(2, 0, 3)).with_columns(names), path := tmp_path / name)
    check(x := ctx.read(path, partition="cols"), a, exact=True)
    assert x.columns == tuple(names)
    check(ctx.read(path, columns="g, 7"), a[:, 7], exact=True)


def test_labels_and_totals_beside_many_columns(cpu, tmp_path):
    rows = [("id", "g"), ('"p, ""1"""', "1.5"), ("q", "2"), ("Total", "3.5")]
    text = "".join(label + f",{cell}" * WIDE + "\r\n" for label, cell in rows)
    (path := tmp_path / "x.csv").write_bytes(text.encode())
    check(cpu.read(path, exclude=0), np.repeat([[1.5], [2]], WIDE, axis=1), exact=True)
    assert cpu.read_labels(path, "id")[1].tolist() == ['p, "1"', "q"]
