"""One record holds the limits that depend on the machine, and tests pass another."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import mgdense as mg
from mgdense.backends.cpu.backend import CpuBackend
from mgdense.plan.programs.program import whole_program
from mgdense.tuning import DEFAULT, Tuning
from tests.helpers import check, plan_of, sample

ROOT = Path(__file__).parents[2]
_NAME = r"(_?[A-Z][A-Z_0-9]+)"
_PATCH = re.compile(
    rf"""(?:setattr|patch(?:\.object)?)\(\s*(?:f?["'][\w.{{}}]+\.|[^,\n]+,\s*["']){_NAME}["']"""
    rf"|^\s*\w[\w.]*\.{_NAME}(?:, [\w.]+)* = ",
    re.MULTILINE,
)
_NOT_TUNING = {
    "It is a time to wait": (
        "DELAY_SECONDS _DELAY_SECONDS _REFRESH_SECONDS _RESTART_SECONDS _SPARE_SECONDS"
    ),
    "It is a path of the kernel's, or a table": "_MEMBERSHIP _MOUNT CHECKS",
    "It is a solver's default, for which PCA has no parameter": "_MOST_PASSES",
    "It is Dask's": "NVML_STATE NVML_OWNER_PID",
    "It is the CPU kernels' tile, which fixes the order of their sums": "TILE",
}


def texts(*folders):
    return [path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py")]


def test_no_test_or_script_patches_a_constant():
    found = (pair for text in texts("tests", "scripts") for pair in _PATCH.findall(text))
    assert {*map("".join, found)} == {*" ".join(_NOT_TUNING.values()).split()}


def test_every_field_is_read():
    read = {*re.findall(r"(?:tuning|DEFAULT)\.(\w+)", "".join(texts("mgdense")))}
    assert {*Tuning._fields} - read == set()


def test_the_default_travels_by_name_and_another_by_value():
    assert pickle.loads(message := pickle.dumps(DEFAULT)) is DEFAULT and len(message) < 50
    assert pickle.loads(pickle.dumps(other := Tuning(gap_bytes=1))) == other


def test_a_plan_is_cached_for_one_record(cpu, tune, monkeypatch):
    x, run, plans = cpu.asarray(sample((40, 30)), parts=2), cpu._runtime.run, []
    monkeypatch.setattr(cpu._runtime, "run", lambda *args: plans.append(args[0]) or run(*args))
    for gap in (1, 1, 2):
        tune(cpu, gap_bytes=gap)
        x.sum().compute()
    assert plans[0] is plans[1] is not plans[2]
    assert plans[2].derived(whole_program).tuning.gap_bytes == 2


def test_builders_follow_the_record_of_an_older_arrays_context(cpu, tune):
    x = cpu.asarray(a := sample((40, 30)), parts=2)
    assert mg.gram(x).partition == "replicated"
    tune(cpu, large_bytes=100, small_bytes=64)
    assert mg.gram(x).partition == x.sum(axis=0).partition == "rows"
    check(mg.gram(x), a.T @ a)
    assert not any(step.on_host for step in plan_of(x @ a[0], goal="persist").steps)


def test_a_tuned_back_end_shares_all_but_its_record():
    other = (backend := CpuBackend(1)).tuned(Tuning(piece_bytes=8))
    other.threads = 2
    assert (backend.threads, backend.tuning, other.tuning.piece_bytes) == (2, DEFAULT, 8)


@pytest.mark.parametrize(("slab_bytes", "groups"), [(DEFAULT.slab_bytes, 1), (800, 10)])
def test_the_record_reaches_the_back_end_that_writes(ctx, tune, tmp_path, slab_bytes, groups):
    import pyarrow.parquet as pq

    tune(ctx, slab_bytes=slab_bytes)
    mg.write(ctx.asarray(np.ones((500, 2)), parts=1), path := tmp_path / "x.parquet")
    assert pq.ParquetFile(path).num_row_groups == groups
