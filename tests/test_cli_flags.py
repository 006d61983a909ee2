"""The flags: their help, their abbreviations, and the messages that recommend them."""

import argparse
import os
import re
from pathlib import Path

import pytest

import mgdense as mg
from mgdense.cli.arguments import parse, parser
from mgdense.cli.main import main
from tests.test_release import recorded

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
RELEASED = recorded("flags")


def flags_of(command):
    return {flag for action in COMMANDS[command]._actions for flag in action.option_strings}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text))


@pytest.mark.parametrize("command", COMMANDS)
def test_every_argument_says_more_than_its_default(command):
    for action in COMMANDS[command]._actions:
        assert len((action.help or "").partition("default:")[0].split()) >= 2, action.dest
    assert COMMANDS[command].format_help().startswith(f"usage: mgdense {command}")


def abbreviations(flags):
    for flag in flags:
        for short in (flag[:end] for end in range(3, len(flag))):
            if [other for other in flags if other.startswith(short)] == [flag]:
                yield short, flag


@pytest.mark.parametrize("command", sorted({x.split()[0] for x in RELEASED} - {"mgdense"}))
def test_every_released_abbreviation_means_what_it_did(command, capsys):
    def outcome(word, flag):
        known = RELEASED[f"{command} {flag}"]
        value = "" if flag.endswith("-options") else (known["choices"] or ["1"])[-1]
        words = [*CALLS.get(command, "").split(), word, *[value] * known["takes_value"]]
        try:
            return COMMANDS[command].parse_args(words)
        except SystemExit as end:
            assert (end.code, flag) == (0, "--help"), capsys.readouterr().err
            return capsys.readouterr().out

    flags = [x.split()[1] for x in RELEASED if x.startswith(f"{command} --")]
    pairs = [*abbreviations(flags)]
    assert ("--js", "--json") in pairs
    for short, flag in pairs:
        assert outcome(short, flag) == outcome(flag, flag), short


def test_abbreviations_reach_a_second_input_and_leave_the_rest_alone(capsys):
    assert parse(["gemm", "a", "b", "c", "--b-options=--no"]).second.header is False
    assert parse(["check", "x", "--no-d"]).no_decode
    assert parse(["check", "--", "--no"]).file == Path("--no")
    with pytest.raises(SystemExit):
        parse(["fit", "linear", "x", "--target=y", "--no"])
    assert "could match" in capsys.readouterr().err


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
