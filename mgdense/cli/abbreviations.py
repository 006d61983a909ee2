"""Keeps the abbreviations of released flags working when a newer flag begins the same way."""

from __future__ import annotations

import argparse
from itertools import takewhile
from typing import Any

_NEWER = ("--no-decode", "--test-size")
"""Flags that leave an abbreviation to the one other flag that shares it."""


class Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = [*map(self._spelled_out, takewhile(lambda word: word != "--", args))]
        return super().parse_known_args([*words, *args[len(words) :]], namespace)

    def _spelled_out(self, word: str) -> str:
        if not (word.startswith("--") and any(flag.startswith(word) for flag in _NEWER)):
            return word
        flags = (flag for action in self._actions for flag in action.option_strings)
        older = [flag for flag in flags if flag.startswith(word) and flag not in _NEWER]
        return older[0] if len(older) == 1 else word
