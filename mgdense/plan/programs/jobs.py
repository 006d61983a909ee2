"""The former name of `whole_program`, until `evaluation/` uses the new one."""

from types import SimpleNamespace

from mgdense.plan.programs.program import whole_program
from mgdense.plan.steps import Plan


def one_job(plan: Plan) -> SimpleNamespace:
    program = plan.derived(whole_program)
    read_last = [[program.values[x] for x in step.frees] for step in program.code]
    return SimpleNamespace(steps=program.steps, read_last=read_last)
