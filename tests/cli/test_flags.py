"""The flags: their help, their spelling, and the messages that recommend them."""

import argparse
import os
import re
from pathlib import Path

import pytest

import mgdense as mg
from mgdense.cli.arguments import parse, parser
from mgdense.cli.main import main

(COMMANDS,) = (x.choices for x in parser()._actions if isinstance(x, argparse._SubParsersAction))
CALLS = {
    "summarize": "in.csv",
    "check": "in.csv",
    "clean": "in.csv out.csv",
    "convert": "in.csv out.csv",
    "gemm": "in.csv in.csv out.csv",
    "fit": "linear in.csv --target x",
    "pca": "in.csv -k 1",
    "kmeans": "in.csv -k 1",
    "neighbors": "in.csv out.csv -k 1",
    "dedup": "in.csv out.csv --radius 0",
}


def flags_of(command):
    return {flag for action in COMMANDS[command]._actions for flag in action.option_strings}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text))


@pytest.mark.parametrize("command", COMMANDS)
def test_every_argument_says_more_than_its_default(command):
    for action in COMMANDS[command]._actions:
        assert len((action.help or "").partition("default:")[0].split()) >= 2, action.dest
    assert COMMANDS[command].format_help().startswith(f"usage: mgdense {command}")


@pytest.mark.parametrize(
    "line",
    [
        "--vers",
        *(f"{command} {CALLS[command]} --js" for command in CALLS),
        "gemm a b c --b-options=--no-head",
        "fit linear x --target y --target-options=--head",
        "neighbors a b -k 1 --queries-options=--kee=id",
    ],
)
def test_an_abbreviated_flag_is_refused(line):
    with pytest.raises(SystemExit) as end:
        parse(line.split())
    assert end.value.code == 2


@pytest.mark.parametrize("command", CALLS)
def test_large_ids_get_advice_that_the_command_can_follow(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text(f"id,x\n{2**60 + 1},0.5\n2,1.5\n")
    assert main([command, *CALLS[command].split(), "--device=cpu"]) == 2
    advised = flags_in(capsys.readouterr().err)
    assert advised == {"--dtype", "--exclude", "--keep"} & flags_of(command)
    assert os.listdir() == ["in.csv"]


def test_the_readers_advise_only_flags_that_every_reading_command_has():
    sources = (Path(mg.__file__).parent / "io").rglob("*.py")
    advised = flags_in("".join(path.read_text() for path in sources))
    # The test above covers --keep.
    assert "--dtype" in advised and advised - {"--keep"} <= set.intersection(*map(flags_of, CALLS))
