"""The flags: their help, their spelling, and the messages that recommend them."""

import argparse
import ast
import os
import re
from pathlib import Path

import pytest

import mgdense as mg
from mgdense.cli.arguments import parse, parser
from mgdense.cli.main import main
from mgdense.cli.options import flag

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


def test_the_library_knows_no_flag_and_advises_only_options_that_have_one():
    root = Path(mg.__file__).parent
    sources = [*root.glob("io/**/*.py"), root / "expr/rounding.py"]
    assert flags_in("".join(path.read_text() for path in sources)) == set()
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_text())))
    texts = (x.value for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str))
    named = {name for text in texts for name in re.findall(r" \{([a-z_]+)[:}]", text)}
    advised = {flag(name, False if name == "decode" else None) for name in named}
    # The test above covers --keep.
    assert "--dtype" in advised and advised - {"--keep"} <= set.intersection(*map(flags_of, CALLS))


@pytest.mark.parametrize(
    ("text", "in_python", "as_flags"),
    [
        ("a\n1\n\n2\n", "empty_rows='skip' or 'nan'", "--empty-rows skip or --empty-rows nan"),
        ("0,1\n2,5\n", "header=True or False", "--header or --no-header"),
        ("a;b\n1,234;2\n", "decimal=',' or thousands=','", "--decimal ',' or --thousands ','"),
        ('a,"b,c"\n1,x\n', "exclude=['b,c']", """--exclude '"b,c"'"""),
    ],
)
def test_a_remedy_is_spelled_for_its_reader(cpu, tmp_path, capsys, text, in_python, as_flags):
    (path := tmp_path / "in.csv").write_text(text)
    with pytest.raises(mg.InvalidDataError) as raised:
        cpu.read(path)
    assert in_python in str(raised.value) and not flags_in(str(raised.value))
    assert main(["check", str(path), "--device=cpu"]) == 2
    said = capsys.readouterr().err
    assert as_flags in said and "=" not in said
