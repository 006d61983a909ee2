"""The core table's work, written for each peer in the fastest ways we know."""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import cupy as cp
from cupy import cublas

from scripts.bench.timing import finished

Ways = dict[str, list[Callable[[], Any]]]


def logistic(library: Any, x: Any, labels: Any, w: Any) -> tuple[Any, Any]:
    z = x @ w + 0.5
    loss = (library.logaddexp(library.zeros_like(z[:1]), z) - labels * z).sum()
    return loss, (1 / (1 + library.exp(-z)) - labels) @ x


def _logistic_inputs(y: Any) -> tuple[Any, Any]:
    return (y[:, 0] > 0).astype(y.dtype), cp.full(y.shape[1], 0.01, y.dtype)


def cupy_ways(x: Any, y: Any, dirty: Any) -> Ways:
    flat, (labels, w) = x.ravel(), _logistic_inputs(y)
    return {
        "vdot": [lambda: float(cp.vdot(x, y)), lambda: float(cublas.dot(flat, y.ravel()))],
        "nrm2": [lambda: float(cp.linalg.norm(flat)), lambda: float(cublas.nrm2(flat))],
        "all_finite": [lambda: bool(cp.isfinite(x).all())],
        "fused": [lambda: float(cublas.nrm2((2 * x + y).ravel()))],
        "moments": [lambda: (x.mean(axis=0).get(), x.var(axis=0).get())],
        "drop_nonfinite": [
            lambda: finished(dirty.take(cp.flatnonzero(cp.isfinite(dirty).all(axis=1)), axis=0))
        ],
        "copy_if": [lambda: finished(x[x > 0])],
        "logistic": [lambda: [part.get() for part in logistic(cp, x, labels, w)]],
    }


def torch_ways(*arrays: Any) -> Ways:
    import torch

    x, y, dirty, labels, w = map(torch.from_dlpack, (*arrays, *_logistic_inputs(arrays[1])))
    norm = torch.linalg.vector_norm
    return {
        "vdot": [lambda: torch.dot(x.view(-1), y.view(-1)).item()],
        "nrm2": [lambda: norm(x).item()],
        "all_finite": [lambda: torch.isfinite(x).all().item()],
        "fused": [lambda: norm(torch.add(y, x, alpha=2)).item()],
        "moments": [lambda: [part.cpu() for part in torch.var_mean(x, dim=0, correction=0)]],
        "drop_nonfinite": [lambda: finished(dirty[torch.isfinite(dirty).all(dim=1)])],
        "copy_if": [lambda: finished(torch.masked_select(x.view(-1), x.view(-1) > 0))],
        "logistic": [lambda: [part.cpu() for part in logistic(torch, x, labels, w)]],
    }


def jax_ways(*arrays: Any) -> Ways:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import jax.numpy as jnp

    x, y, dirty, labels, w = map(jnp.from_dlpack, (*arrays, *_logistic_inputs(arrays[1])))

    def jitted(function: Callable[..., Any], *args: Any) -> list[Callable[[], Any]]:
        compiled = jax.jit(function)
        return [lambda: jax.device_get(compiled(*args))]

    good_rows = jax.jit(lambda a: jnp.isfinite(a).all(axis=1))
    return {
        "vdot": jitted(lambda a, b: jnp.vdot(a, b, precision="highest"), x, y),
        "nrm2": jitted(jnp.linalg.norm, x),
        "all_finite": jitted(lambda a: jnp.isfinite(a).all(), x),
        "fused": jitted(lambda a, b: jnp.linalg.norm(2 * a + b), x, y),
        "moments": jitted(lambda a: (a.mean(axis=0), a.var(axis=0)), x),
        "drop_nonfinite": [lambda: dirty[good_rows(dirty)].block_until_ready()],
        "logistic": jitted(lambda *args: logistic(jnp, *args), x, labels, w),
    }


def installed() -> dict[str, Callable[..., Ways]]:
    peers = {
        "CuPy": ("cupy", cupy_ways),
        "PyTorch": ("torch", torch_ways),
        "JAX": ("jax", jax_ways),
    }
    return {name: ways for name, (module, ways) in peers.items() if find_spec(module)}


def release_memory() -> None:
    cp.get_default_memory_pool().free_all_blocks()
    if find_spec("torch"):
        import torch

        torch.cuda.empty_cache()
