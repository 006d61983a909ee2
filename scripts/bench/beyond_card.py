"""Fits on a matrix a fifth larger than the whole GPU, with default options."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pynvml

import mgdense as mg
from mgdense.estimators import PCA, LogisticRegression
from scripts.bench.beyond_pool import contexts, labels_for, matrix
from scripts.bench.solvers import COLUMNS, TRUTH
from scripts.bench.timing import agree, heading, row

_DIRECTION = (np.sin(np.arange(COLUMNS)) / np.linalg.norm(np.sin(np.arange(COLUMNS)))).astype("f4")


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def fits(name: str, ctx: mg.Context, nbytes: int) -> None:
    noise = matrix(ctx, nbytes)
    strengths = ctx.random(len(noise), seed=3, dtype=np.float32, parts=noise.parts)
    x, storing = timed((noise + 2 * strengths[:, None] * _DIRECTION).persist)
    labels = labels_for(x)
    model, fitting = timed(lambda: LogisticRegression().fit(x, labels))
    pca, analysing = timed(lambda: PCA(2).fit(x))
    axis = pca.components_[0] * np.sign(pca.components_[0] @ _DIRECTION)
    agree("the coefficients", model.coef_[0], TRUTH, 0.01)
    agree("the first component", axis, _DIRECTION, 0.01)
    errors = [
        np.linalg.norm(a - b) / np.linalg.norm(b)
        for a, b in ((model.coef_[0], TRUTH), (axis, _DIRECTION))
    ]
    in_host = sum(worker.in_host or 0 for worker in ctx.workers()) / 1e9
    row(
        name,
        x.nbytes / 1e9,
        in_host,
        storing,
        fitting,
        f"{errors[0]:.1e}",
        analysing,
        f"{errors[1]:.1e}",
    )


def run(args: argparse.Namespace) -> None:
    pynvml.nvmlInit()
    total = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).total
    heading(
        "Runtime",
        "GB",
        "In host memory",
        "`persist()`, s",
        "Logistic fit, s",
        "Error",
        "`PCA(2)`, s",
        "Error",
    )
    for name, opened in reversed(contexts(None).items()):
        with opened() as ctx:
            fits(name, ctx, int(1.2 * total))
