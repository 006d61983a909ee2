"""Gives each block its own random numbers, where workers have copies of one generator."""

from __future__ import annotations

import gc
import os
import pickle
import random
import sys
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np
from numpy.random import BitGenerator, Generator, RandomState, SeedSequence

from mgdense.expr.calls import Function
from mgdense.runtime.interop.pickling import PURE_PACKAGES, contents, package_of

_KINDS = (Generator, BitGenerator, RandomState, SeedSequence, random.Random)
_REFUSED = {("cupy", "Generator"), ("cupy", "RandomState"), ("torch", "Generator")}
_UNSEARCHED = PURE_PACKAGES | sys.stdlib_module_names | {"__main__", "distributed"}
_SEED_BYTES = 16
_IMPORT = uuid.uuid4()


def seeded_by_block(function: Function, caller: str, number: int) -> Callable[[int], Function]:
    """`function` for each block, with its generators seeded by a draw that advances the user's.

    `number` differs from one array to the next.
    """
    held = contents(function)
    for item in held:
        if not isinstance(item, type) and (package_of(item), type(item).__name__) in _REFUSED:
            raise TypeError(
                f"the {caller} function holds a {package_of(item)} {type(item).__name__}, of which "
                "each block would get a copy, and so the same numbers; make the generator inside "
                "the function, with a seed that it draws from a NumPy Generator"
            )
    generators = [item for item in held if issubclass(type(item), _KINDS)]
    seeds = [*map(_draw_seed, generators)]
    sent = cloudpickle.dumps((function, generators)) if generators else function
    packages = frozenset(map(package_of, held)) - _UNSEARCHED
    return _Seeded(sent, seeds, packages, number, _process())


@dataclass(frozen=True)
class _Seeded:
    sent: bytes | Function
    seeds: list[int]
    packages: frozenset[str]
    """Those that the function refers to, which a worker imports for itself."""
    number: int
    client: tuple[uuid.UUID, int]

    def __call__(self, index: int) -> Function:
        sent = self.sent
        function, generators = pickle.loads(sent) if isinstance(sent, bytes) else (sent, [])
        for generator, seed in zip(generators, self.seeds, strict=True):
            _reseed(generator, [seed, index])
        # A module that seeds a generator as it is imported does the same on every worker.
        if self.client != _process():
            count = len(sys.modules)
            for generator in {
                *_module_generators(count),
                *_package_generators(self.packages, count),
            }:
                _reseed(generator, [_draw_seed(generator), self.number, index])
        result: Function = function
        return result


def _process() -> tuple[uuid.UUID, int]:
    return _IMPORT, os.getpid()


@lru_cache(1)
def _module_generators(n_modules: int) -> list[Any]:
    """The generators that are globals of a module. Those behind `np.random` and `random` are."""
    modules = [x for x in [*sys.modules.values()] if type(x) is ModuleType]
    found = (x for module in modules for x in [*vars(module).values()])
    return [x for x in found if issubclass(type(x), _KINDS)]


@lru_cache(16)
def _package_generators(packages: frozenset[str], n_modules: int) -> list[Any]:
    """The generators anywhere in these packages' objects, classes, closures and containers."""
    modules = {name: x for name, x in sys.modules.copy().items() if type(x) is ModuleType}
    stack: list[Any] = [x for name, x in modules.items() if name.partition(".")[0] in packages]
    skipped = [x for name, x in modules.items() if name.partition(".")[0] in _UNSEARCHED]
    found, seen = [], {id(x): x for module in skipped for x in (module, vars(module))}
    while stack:
        if id(item := stack.pop()) not in seen:
            seen[id(item)] = item
            if issubclass(type(item), _KINDS):
                found.append(item)
            elif package_of(item) != "distributed":  # a worker holds other functions' generators
                stack += filter(gc.is_tracked, gc.get_referents(item))
    return found


def _draw_seed(generator: Any) -> int:
    if isinstance(generator, SeedSequence):
        generator = generator.spawn(1)[0]
    if isinstance(generator, random.Random):
        return generator.getrandbits(8 * _SEED_BYTES)
    source = generator if isinstance(generator, RandomState) else np.random.default_rng(generator)
    return int.from_bytes(source.bytes(_SEED_BYTES))


def _reseed(generator: Any, entropy: Sequence[int]) -> None:
    seed = SeedSequence(entropy)
    if isinstance(generator, random.Random):
        generator.seed(_draw_seed(seed))
    elif isinstance(generator, RandomState):
        bits = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state(bits(seed).state | {"has_gauss": 0, "gauss": 0.0})
    elif isinstance(generator, SeedSequence):  # its own numbers stay, and its children change
        others = generator.state | {"n_children_spawned": _draw_seed(seed) % 2**31}
        SeedSequence.__init__(generator, **others)
    else:
        bits = generator.bit_generator if isinstance(generator, Generator) else generator
        bits.state = type(bits)(seed).state
