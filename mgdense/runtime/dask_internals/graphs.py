"""Dask's collections, and the submission of their graphs. It does not import distributed."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from dask.base import annotate, get_annotations, get_scheduler

SPAN = "mgdense"
SPAN_ANNOTATION = {"name": (SPAN,), "ids": (SPAN,)}


def in_our_span() -> AbstractContextManager[Any]:
    """Dask would open a span whenever the cluster has been idle, and keep each one for good."""
    return annotate(span=get_annotations().get("span") or SPAN_ANNOTATION)


def default_scheduler() -> Any:
    """What `dask.compute` would run on: a client, a local scheduler's function, or None."""
    return getattr(get := get_scheduler(), "__self__", get)


def meta_of(collection: Any) -> Any:
    """An empty array or frame of the type of a Dask collection's chunks."""
    return getattr(collection, "_meta", None)
