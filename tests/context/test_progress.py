"""`progress=True`: a bar for a call that runs long."""

import re
import time
from itertools import count

import numpy as np
import pytest

import mgdense as mg
from mgdense.estimators import LogisticRegression
from tests.helpers import check, round_trips, sample


@pytest.fixture
def shown(ctx, monkeypatch):
    monkeypatch.setattr("mgdense.progress.DELAY_SECONDS", 0.01)
    monkeypatch.setattr("mgdense.progress._REFRESH_SECONDS", 0.02)
    monkeypatch.setattr(ctx, "progress", True)
    return ctx


def slowly(x):
    return x.map_blocks(lambda block: time.sleep(0.15) or block)


def counts(text):
    return [(int(done), int(total)) for done, total in re.findall(r"(\d+)/(\d+) steps", text)]


def test_a_long_call_counts_its_steps_and_leaves_no_line(shown, capsys):
    check(slowly(shown.ones(16, parts=8)).sum(), 16.0)
    out, err = capsys.readouterr()
    seen = counts(err)
    assert not out and "\n" not in err and seen == sorted(seen) and len(set(seen)) > 2


def test_a_direct_call_is_followed_too(context_for, monkeypatch, capsys):
    ctx = context_for("cpu-cluster")
    monkeypatch.setattr("mgdense.progress.DELAY_SECONDS", 0.01)
    monkeypatch.setattr("mgdense.progress._REFRESH_SECONDS", 0.01)
    monkeypatch.setattr(ctx, "progress", True)
    total = np.sin(ctx.random((40_000, 500), seed=0, parts=16)).sum()
    assert round_trips(total) == 1 and np.isfinite(total.compute())
    assert any(0 < done < steps for done, steps in counts(capsys.readouterr().err))


def test_nothing_is_shown_unasked_or_for_a_short_call(ctx, monkeypatch, capsys):
    monkeypatch.setattr("mgdense.progress.DELAY_SECONDS", 0)
    slowly(ctx.ones(4, parts=2)).sum().compute()
    monkeypatch.setattr("mgdense.progress.DELAY_SECONDS", 600)
    monkeypatch.setattr(ctx, "progress", True)
    LogisticRegression().fit(ctx.asarray(sample()), sample()[:, 0] > 0)
    assert capsys.readouterr() == ("", "")


def test_solvers_count_their_steps(shown, monkeypatch, capsys):
    monkeypatch.setattr("mgdense.progress.DELAY_SECONDS", 0)
    LogisticRegression().fit(x := shown.asarray(sample()), sample()[:, 0] > 0)
    mg.linalg.cg(mg.gram(x), np.ones(9))
    assert re.search(r"Fitting: \d+ steps.*Solving: \d+ steps", capsys.readouterr().err, re.S)


def test_a_failed_call_clears_its_bar(shown, capsys):
    with pytest.raises(ZeroDivisionError):
        slowly(shown.ones(4, parts=1)).map_blocks(lambda block: 1 // 0).compute()
    assert counts(capsys.readouterr().err)
    time.sleep(0.1)
    assert not counts(capsys.readouterr().err)


def test_the_option_is_checked(cpu):
    with pytest.raises(TypeError, match="progress must be True or False, got 1"):
        mg.Context(progress=1)
    with pytest.raises(TypeError, match="progress must be True or False, got 'yes'"):
        cpu.progress = "yes"


def test_a_loop_counts_its_steps(shown, capsys, tune, monkeypatch):
    tune(shown, segment_seconds=0.02)
    monkeypatch.setattr("tqdm.std.time", count().__next__)  # a second passes at each look
    monkeypatch.setattr("mgdense.progress.DELAY_SECONDS", 0)
    mg.loop(np.sin, shown.ones((300, 300)), steps=100)
    seen = [int(x) for x in re.findall(r"Looping.*?(\d+)/\d+ ", capsys.readouterr().err)]
    assert seen == sorted(seen) and seen[-1] > 0
