"""Labels are for display, so a plan runs in the same way whatever its steps are called."""

from dataclasses import replace

import pytest

from mgdense.plan.costs import peak_bytes
from mgdense.plan.programs.spilling import step_bytes
from mgdense.plan.programs.stages import direct_stages
from mgdense.plan.programs.tasks import graph_parts
from mgdense.plan.steps import Role
from tests.helpers import on_workers


def programs(plan, labels, room):
    """All that is decided about how the plan runs, once its steps have these labels."""
    steps = [step._replace(label=label) for step, label in zip(plan.steps, labels, strict=True)]
    plan = replace(plan, steps=steps, limits=plan.limits._replace(room_bytes=room), _derived={})
    tasks = [
        (name.worker, name.rank, [(step.work, len(step.after)) for step in job.steps])
        for name, job in graph_parts(plan).tasks.items()
    ]
    direct = [(x.id, x.senders, x.sent) for stage in direct_stages(plan) for x in stage.remote]
    return tasks, direct, peak_bytes(plan), step_bytes(plan)


@pytest.mark.parametrize("room", [None, 1 << 22])
def test_scrambled_labels_give_the_same_programs(cpu, room):
    a, b = (cpu.ones((768, 768), parts=4).persist() for _ in range(2))
    plan = on_workers(2, a @ b, goal="persist", panel_bytes=1 << 19).plan
    assert {Role.SEND, Role.TOKEN} <= {step.role for step in plan.steps}
    labels = [step.label for step in plan.steps]
    expected = programs(plan, labels, room)
    for scrambled in (labels[::-1], *([label] * len(labels) for label in {*labels, "move"})):
        assert programs(plan, scrambled, room) == expected
