"""`mgdense kmeans`: the clusters of a file's rows."""

from __future__ import annotations

import argparse
import time
from itertools import count
from typing import Any

import mgdense as mg
from mgdense.cli.files import inputs
from mgdense.cli.models import fitting, plots
from mgdense.cli.report import Steps, listing, table
from mgdense.estimators import KMeans


def run(args: argparse.Namespace) -> dict[str, Any]:
    with fitting.open_after_checks(args) as ctx:
        start, given = time.perf_counter(), inputs.read_named(ctx, args, widen=False)
        with (steps := Steps(2)).step("read"):
            (x,) = fitting.finite_rows(args, given)
        if args.k > len(x):
            raise mg.ShapeError(f"-k can be at most the number of rows, {len(x):,}, got {args.k}")
        options = {name: getattr(args, name) for name in ("n_init", "max_iter", "tol")}
        kmeans = KMeans(args.k, random_state=args.seed, verbose=1, **options)
        with steps.step("cluster"), fitting.printing_warnings():
            model = fitting.fitted(args, kmeans, x)
        result = {
            "dtype": str(x.dtype),
            **fitting.common_result(args, x, len(given) - len(x)),
            "inertia": kmeans.inertia_,
            "n_iter": kmeans.n_iter_,
            "inertia_curve": kmeans.inertia_curve_.tolist(),
            "sizes": kmeans.cluster_sizes_.tolist(),
            "seconds": time.perf_counter() - start,
        }
    fitting.save(args, model, kmeans, result)
    if args.plot:
        plots.clusters(args.plot, result["inertia_curve"], result["sizes"])
    return result


def describe(result: dict[str, Any]) -> str:
    facts = [*fitting.common_facts(result), ("Steps", result["n_iter"])]
    facts.append(("Inertia", result["inertia"]))
    sizes = result["sizes"]
    shares = [f"{size / sum(sizes):.2%}" for size in sizes]
    rows = list(zip(count(), (f"{size:,}" for size in sizes), shares))
    return f"{table(facts)}\n\n{listing(('Cluster', 'Rows', 'Share'), rows)}"
