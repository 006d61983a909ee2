"""The public interface of the mgdense that is imported, as plain data.

`python -m tests.release.interface FOLDER`, in a release's checkout, records what its manual shows.
"""

import argparse
import inspect
import re
import sys
from pathlib import Path

import mgdense as mg
from mgdense.cli.arguments import parser
from tests.release.record import save

MODULES = (mg, mg.linalg, mg.estimators, mg.testing)


def parameters(function):
    """Each parameter's name, kind and default, in order."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("mgdense")


def members(kind):
    """What our own classes define, without what scikit-learn or Python add to them."""
    found = {name for base in kind.__mro__ if is_ours(base) for name in vars(base)}
    for name in sorted(found | set(getattr(kind, "__dataclass_fields__", ()))):
        member = getattr(kind, name, None)
        is_special = name.startswith("__") and inspect.isfunction(member) and is_ours(member)
        if (is_special or not name.startswith("_")) and not name.endswith("_request"):
            yield name, member


def names():
    """Maps each public name to its parameters, its base classes or, for a value, None."""
    found = {}
    results = {"Gpus": type(mg.gpus())}
    with mg.Context(device="cpu") as ctx:
        results["WorkerInfo"] = type(ctx.workers()[0])
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in MODULES
        for name in getattr(module, "__all__", None)
        or [name for name, x in vars(module).items() if name[0] != "_" and is_own(x, module)]
    }
    for path, thing in (public | results).items():
        found[path] = parameters(thing) if inspect.isfunction(thing) else None
        if inspect.isclass(thing):
            if issubclass(thing, Exception):
                found[path] = [base.__name__ for base in thing.__mro__]
            for name, member in members(thing):
                is_called = inspect.isfunction(member) or inspect.ismethod(member)
                is_made_by_users = name != "__init__" or path in public
                found[f"{path}.{name}"] = (
                    parameters(member) if is_called and is_made_by_users else None
                )
    return found


def is_own(thing, module):
    return getattr(thing, "__module__", None) == module.__name__


def flags():
    """Maps each command's flags, and its positions, to what they take."""
    top = parser()
    (commands,) = (a for a in top._actions if isinstance(a, argparse._SubParsersAction))
    found = {}
    for command, own in {"mgdense": top, **commands.choices}.items():
        positional = [a for a in own._actions if not a.option_strings and a is not commands]
        for action in own._actions:
            if action is not commands:
                for flag in action.option_strings or [f"<{positional.index(action)}>"]:
                    found[f"{command} {flag}"] = {
                        "choices": action.choices and list(action.choices),
                        "required": action.required,
                        "takes_value": action.nargs != 0,
                    }
    return found


def documented(entries):
    """Those that the user's pages name. Operators and positions have no name to look for."""
    pages = [Path("README.md"), *Path("docs").rglob("*.md")]
    text = " ".join(page.read_text() for page in pages if page.name != "internals.md")
    words = {*re.findall(r"\w+", text), *re.findall(r"(?<![\w-])-[\w-]+", text)}
    return {
        key: value
        for key, value in entries.items()
        if (last := re.split("[. ]", key)[-1]) in words or last.startswith(("__", "<"))
    }


if __name__ == "__main__":
    for listing in (names, flags):
        save(Path(sys.argv[1], f"{listing.__name__}.json"), documented(listing()))
