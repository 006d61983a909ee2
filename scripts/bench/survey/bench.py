"""Runs cases in this process: makes their operands, waits for results, and samples them."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli.selftest.operands import Layout, Operands
from mgdense.cli.selftest.operations import TIMED
from scripts.bench.survey.case import Case
from scripts.bench.timing import seconds_of

_MOST_FETCHED = 4096
_SAMPLED = 1 << 14

Sample = tuple[tuple[int, ...], np.ndarray]
"""A result's shape, and some of its rows."""


def operands(ctx: mg.Context, case: Case, folder: Path) -> Operands:
    """They depend on seeds alone, so that every process has the same values."""

    def normal(shape: Any, seed: int) -> mg.Array:
        return ctx.random(shape, seed=seed, dtype=case.dtype, partition="rows", parts=case.parts)

    (rows, columns), rng = case.shape, np.random.default_rng(0)
    x, y = ((normal(case.shape, seed) + 0.5).persist() for seed in (1, 2))
    holes = np.where(y > 3.8, np.nan, np.where(abs(y + 3) < 0.1, x * np.inf, x)).persist()
    v = (x[:, 0] + normal(rows, 3) + 0.5).persist()
    w = (rng.normal(size=columns) / columns**0.5).astype(case.dtype)
    b = ctx.asarray((rng.normal(size=(columns, case.k)) / columns**0.5).astype(case.dtype))
    layout = Layout("rows", "C", case.dtype)
    return Operands(ctx, layout, len(x.parts), folder, x, holes, y, b, v, w, k=case.k)


class Converted:
    """Operands in another library's arrays, each converted at its first use."""

    once = Operands.once

    def __init__(self, source: Operands, convert: Callable[[Any], Any], ctx: mg.Context) -> None:
        self._source, self._convert, self._made, self.ctx = source, convert, {}, ctx

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._source, name)
        if isinstance(value, mg.Array | np.ndarray):
            value = self._convert(value)
        setattr(self, name, value)
        return value


def _each(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple) else (results,)


class Bench:
    """Runs mgdense."""

    def __init__(self, ctx: mg.Context, folder: Path) -> None:
        self.ctx, self.folder, self.data = ctx, folder, None

    def sample(self, case: Case) -> list[Sample]:
        """Also the warm-up, which compiles and plans."""
        return [self._sampled(result) for result in self._call(case)()]

    def times(self, case: Case, patience: float) -> list[float]:
        return seconds_of(self._call(case), repeats=9, patience=patience, least=1)

    def _load(self, case: Case) -> None:
        self.d = None  # its memory is needed for the next
        self.d = operands(self.ctx, case, Path(mkdtemp(dir=self.folder)))

    def _call(self, case: Case) -> Callable[[], tuple[Any, ...]]:
        if case.data != self.data:
            self.data = None
            self._load(case)
            self.data = case.data
        return self._bound(case)

    def _bound(self, case: Case) -> Callable[[], tuple[Any, ...]]:
        ours, d = TIMED[case.row].ours, self.d
        return lambda: _finished(_each(ours(d)))

    def _sampled(self, result: Any) -> Sample:
        if isinstance(result, Path):
            result = self.ctx.read(result).compute()
        elif not hasattr(result, "shape"):
            result = np.asarray(result)
        shape = tuple(result.shape)
        if (step := int(np.prod(shape)) // _SAMPLED) > 1:
            result = result[:: step | 1] if shape[0] >= shape[-1] else result[:, :: step | 1]
        return shape, np.array(
            result.cpu().numpy() if hasattr(result, "cpu") else np.asarray(result)
        )


def _finished(results: tuple[Any, ...]) -> tuple[Any, ...]:
    """Small results are fetched together, and large ones persisted."""
    lazy = [x for x in results if isinstance(x, mg.Array)]
    if lazy and all(x.size <= _MOST_FETCHED for x in lazy):
        return mg.compute(*results)
    return tuple(x.persist() if isinstance(x, mg.Array) else x for x in results)


class PeerBench(Bench):
    """Runs the peers, and the references in float64."""

    def __init__(self, ctx: mg.Context, folder: Path) -> None:
        from scripts.bench.survey import peers  # PyTorch takes seconds to import

        super().__init__(ctx, folder)
        self.peers, self.torch, self.cpu = peers, peers.torch, mg.Context(device="cpu")

    def reference(self, case: Case) -> list[Sample]:
        self._call(case)
        return [self._sampled(x) for x in _each(TIMED[case.row].reference(self.exact))]

    def _load(self, case: Case) -> None:
        self.tensors = self.host = self.exact = None
        if self.torch and self.ctx.device == "cuda":
            self.torch.cuda.empty_cache()
        super()._load(case)
        self.tensors, self.host, self.exact = (
            Converted(self.d, convert, self.cpu) for convert in (self._tensor, np.array, _widened)
        )

    def _tensor(self, values: Any) -> Any:
        borrowed = self.torch.from_dlpack(values)
        tensor = borrowed.to(self.ctx.device, copy=True).contiguous()
        self._wait()
        return tensor

    def _wait(self) -> None:
        if self.ctx.device == "cuda":
            self.torch.cuda.synchronize()

    def _bound(self, case: Case) -> Callable[[], tuple[Any, ...]]:
        peer = self.peers.PEERS[case.row]
        if peer.library != self.peers.TORCH:
            on_host = peer.call or TIMED[case.row].reference
            return lambda: _each(on_host(self.host))

        def call() -> tuple[Any, ...]:
            results = _each(peer.call(self.tensors))
            self._wait()
            return tuple(
                x.cpu() if self.torch.is_tensor(x) and x.numel() <= _MOST_FETCHED else x
                for x in results
            )

        return call


def _widened(values: Any) -> np.ndarray:
    values = np.array(values)
    return values.astype(np.float64) if values.dtype.kind == "f" else values
