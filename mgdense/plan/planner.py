"""The planner: three passes, each a pure function of the one before."""

from __future__ import annotations

from typing import NamedTuple

from mgdense.plan.fuse import Fusion, fuse
from mgdense.plan.graph import Graph
from mgdense.plan.lower.roots import lower
from mgdense.plan.place import place
from mgdense.plan.steps import Goal, Limits, Plan


class Planned(NamedTuple):
    placed: Graph
    fusion: Fusion
    plan: Plan


def planned(graph: Graph, goal: Goal, limits: Limits) -> Planned:
    placed = place(graph, goal, limits)
    fusion = fuse(placed)
    return Planned(placed, fusion, lower(placed, fusion, goal, limits))
