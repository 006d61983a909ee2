"""How a plan runs with no task: as round trips, in each of which a worker runs one leg."""

from __future__ import annotations

import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from mgdense.expr import work
from mgdense.plan.costs import peak_bytes, sure_bytes
from mgdense.plan.lower.sweeps import is_swept
from mgdense.plan.programs.jobs import Job, Name, job_of, names
from mgdense.plan.steps import CLIENT, Plan, Role, Step, Value

MOST_MERGED_BYTES = 16 << 20
"""Past it, the workers merge partial results among themselves, and not the client."""
_PARTIAL_BYTES = 32 << 10
"""What a partial result costs the client, however small it is."""
MOST_CARRIED_BYTES = 256 << 20
"""Between the client and one worker. A call holds them all at once, where tasks could spill."""


class Stop(NamedTuple):
    """When and where a leg runs."""

    wave: int
    worker: int


class Supplier(NamedTuple):
    """What one leg takes from another."""

    stop: Stop
    parcels: dict[int, Value]
    """By rank."""
    prompt: bool
    """Whether the first is a cut of stored blocks, and so waits for no other work."""


@dataclass(frozen=True, eq=False)
class Leg:
    """One worker's part in one round trip."""

    stop: Stop
    job: Job
    given: list[Value]
    """What the client sends or names."""
    returned: list[Value]
    kept: dict[Value, Name]
    suppliers: list[Supplier]
    """In the order in which they are needed."""
    readers: dict[Value, tuple[int, list[Stop]]]
    """For each value that other legs take, its rank and those legs."""
    peak_bytes: int
    panel_bytes: int
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def is_alone(self) -> bool:
        return not (self.suppliers or self.readers)


class Wave(NamedTuple):
    """The client's job, and then one concurrent call to each worker."""

    local: Job
    remote: list[Leg]


def direct_waves(plan: Plan) -> list[Wave] | str:
    """The plan as direct calls, or else why it cannot run that way."""
    if obstacle := next(filter(None, (_obstacle(plan, step) for step in plan.steps)), None):
        return obstacle
    ready, stops = _schedule(plan)
    groups: dict[Stop, list[Step]] = {}
    local: list[list[Step]] = [[] for _ in range(max(ready.values(), default=0) + 1)]
    for step in plan.steps:
        made = step.output
        (groups.setdefault(stops[made], []) if made in stops else local[ready[made]]).append(step)
    local += [[] for _ in range(len(local), max(groups, default=Stop(0, 0)).wave + 1)]
    waves = [Wave(job_of(plan, steps), []) for steps in local]
    wanted = {*plan.outputs, *(x for wave in waves for x in wave.local.inputs)}
    for leg in _legs(plan, groups, stops, wanted):
        carried = sum(x.nbytes for x in (*leg.given, *leg.returned) if x.on_host)
        if carried > MOST_CARRIED_BYTES:
            return f"{carried:,} bytes pass between the client and one worker"
        # While it waited for a peer, it would load its whole share, which Dask could not spill.
        if not leg.is_alone and any(isinstance(x.work, work.Load) for x in leg.job.steps):
            return "it reads a file, and workers exchange values meanwhile"
        waves[leg.stop.wave].remote.append(leg)
    return waves


def _obstacle(plan: Plan, step: Step) -> str | None:
    """Long work, and a user's, is left to tasks, between which Dask can spill and report."""
    if step.slot is CLIENT:
        return None
    if isinstance(step.work, work.Store) or (
        isinstance(step.work, work.Load) and not plan.derived(_only_sweeps)
    ):
        return "it reads or writes a file"
    if isinstance(step.work, work.UserFunction) and step.work.caller:
        return f"it runs a {step.work.caller} function"
    if isinstance(step.work, work.Adopt):
        return "it reads a Dask array"
    worker = plan.limits.worker
    stored = (x for x in step.inputs if x in plan.given and not x.on_host)
    if step.role is Role.MOVE or any(worker(x.slot) != worker(step.slot) for x in stored):
        return "a stored block changes its worker"
    return None


def _only_sweeps(plan: Plan) -> bool:
    """Such a plan stores nothing, and a leg can read each block while it works on the last."""
    keeps = any(not value.on_host for value in plan.outputs)
    return not keeps and is_swept(plan.steps, plan.outputs, plan.limits)


def _schedule(plan: Plan) -> tuple[dict[Value, int], dict[Value, Stop]]:
    """The wave in which the client makes each of its values, and where the rest are made."""
    on_client, named = _merges_on_client(plan), plan.derived(names)
    ready: dict[Value, int] = {}
    stops: dict[Value, Stop] = {}
    for step in plan.steps:
        if step.slot is CLIENT or (step.on_host and on_client):
            waves = (stops[x].wave + 1 if x in stops else ready.get(x, 0) for x in step.inputs)
            ready[step.output] = max(waves, default=0)
        else:
            waves = (stops[x].wave if x in stops else ready.get(x, 0) for x in step.awaited)
            stops[step.output] = Stop(max(waves, default=0), named[step.output].worker)
    return ready, stops


def _merges_on_client(plan: Plan) -> bool:
    """Whether the client does all NumPy work. The tree of merges is the same either way."""
    partials = [step.output for step in plan.steps if step.output.on_host and not step.on_host]
    return sum(max(x.nbytes, _PARTIAL_BYTES) for x in partials) <= MOST_MERGED_BYTES


def _makes_blocks(plan: Plan) -> bool:
    made = (sure_bytes(step, {}) for step in plan.steps)
    return plan.limits.room_bytes is not None and max(made, default=0) > plan.limits.panel_bytes


def _legs(
    plan: Plan, groups: dict[Stop, list[Step]], stops: dict[Value, Stop], wanted: set[Value]
) -> list[Leg]:
    named, made_by = plan.derived(names), {step.output: step for step in plan.steps}
    taken: dict[Stop, dict[Stop, dict[int, Value]]] = {stop: {} for stop in groups}
    readers: dict[Stop, dict[Value, tuple[int, list[Stop]]]] = defaultdict(dict)
    held: dict[tuple[Value, int], Stop] = {}  # so that nothing travels to a worker twice
    for stop in sorted(groups):
        for value in dict.fromkeys(x for step in groups[stop] for x in step.awaited):
            if stops.get(value, stop) != stop:
                source, rank = held.get((value, stop.worker), stops[value]), named[value].rank
                taken[stop].setdefault(source, {})[rank] = value
                readers[source].setdefault(value, (rank, []))[1].append(stop)
                held[value, stop.worker] = stop

    def is_prompt(source: Stop, parcels: dict[int, Value]) -> bool:
        cuts = (made_by[x] for x in parcels.values() if stops[x] == source)
        return any(cut.urgent and stops.keys().isdisjoint(cut.awaited) for cut in cuts)

    legs, peak = [], 0
    keeps = any(x in stops and not x.on_host for x in plan.outputs)
    # A pass that makes whole blocks on its way could take a CPU worker past its limit.
    if readers or keeps or _makes_blocks(plan):
        peak = peak_bytes(plan, sorted(plan.steps, key=lambda x: stops.get(x.output, (0,))[0]))
    for stop, steps in groups.items():
        outputs = [step.output for step in steps if step.output in wanted]
        job = job_of(plan, steps, outputs)
        legs.append(
            Leg(
                stop,
                job,
                given=[x for x in job.inputs if x not in stops],
                returned=[x for x in outputs if x.on_host],
                kept={x: named[x] for x in outputs if not x.on_host},
                suppliers=[Supplier(*pair, is_prompt(*pair)) for pair in taken[stop].items()],
                readers=readers.get(stop, {}),
                peak_bytes=peak,
                panel_bytes=plan.limits.panel_bytes,
            )
        )
    return legs
