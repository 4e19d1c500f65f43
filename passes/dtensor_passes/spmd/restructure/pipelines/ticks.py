"""Builds the loop over the ticks of a `Timetable`.

    state = zeros                         `state.py` says what is in it
    while tick < ticks:
        for each job:                     start, forward, head, backward, finish, weights
            item = table[job][tick, stage]
            if item != IDLE: state = job(item, state)          `work.py` builds each
        send what is under way to the next stage

All devices of a stage take the same branches, and only the sending joins different stages.
"""

from __future__ import annotations

import functools

from dtensor_dialect.axes import Axes

from ....planners.timetable import IDLE, Timetable, job_mark
from ...build import GraphCopier
from ...graph import Value
from ..rows import Split
from ..scans import Stack
from .jobs import Jobs
from .manual import Stages
from .state import Key, State, Storage, Use, state_loop
from .work import Setting, Work

_SENDING = "the pipeline hands a micro-batch to the next stage"


def build_ticks(b: GraphCopier, jobs: Jobs, axes: Axes, table: Timetable, split: Split) -> dict[Value, Value]:
    """The copier gains the values that the jobs compute. Gives the sums of the layers, as stacks of `Shelf.for_sum`."""
    storage, stages = Storage(jobs, table, split), Stages(b, axes)
    setting = Setting(b, storage, stages, _enter(b, storage, stages))

    def one_tick(tick: Value, state: State) -> State:
        cell = b.like("add", b.like("multiply", tick, table.stages), stages.own)
        for job in table.jobs:
            state = state | _unless_idle(b, job, Work(setting, job, cell, state), state)
        return state | _sent(b, table, axes, tick, state)

    with b.within(axes):
        marks = {**table.mark, "$label": "pipeline"}
        last = state_loop(b, table.ticks, storage.empty(b), one_tick, **marks)
    return _leave(b, storage, stages, last)


def _enter(b: GraphCopier, storage: Storage, stages: Stages) -> dict[Stack, Value]:
    """Gives each stage its layers of the stacks that the scans read and do not write."""
    divisions, entered = storage.jobs.divisions, {}
    written = {stack.whole for division in divisions for stack in division.writes}
    for stack in (stack for division in divisions for stack in division.scan.reads if stack.whole not in written):
        shelf = storage.shelf(stack)
        dealt = b.reshape(b.values[stack.whole], storage.split.dealt_shape(shelf.shape, shelf.rows))
        entered[stack] = stages.enter(dealt, shelf.stage_dim)
    return entered


def _unless_idle(b: GraphCopier, job: str, work: Work, state: State) -> State:
    """The entries of the state that the job changes. A stage that is idle keeps them as they are."""
    changed = State()

    def busy() -> list[Value]:
        changed.update(work.build())
        return list(changed.values())

    def idle() -> list[Value]:
        return [state[key] for key in changed]

    is_idle = b.convert(b.compare("EQ", work.item, IDLE), work.item.tensor.dtype)
    results = b.case(is_idle, [busy, idle], **job_mark(job))
    return dict(zip(changed, results))


def _sent(b: GraphCopier, table: Timetable, axes: Axes, tick: Value, state: State) -> State:
    """What is under way, once it has arrived at the next stage. Even and odd ticks may have different routes."""
    keys = [key for key in state if key.use is Use.UNDER_WAY]

    def send(routes: list[dict[int, int]]) -> list[Value]:
        return [b.permute(state[key], axes, routes[key.leg], _SENDING) for key in keys]

    phases = [functools.partial(send, routes) for routes in table.routes]
    arrived = phases[0]() if len(phases) == 1 else b.case(b.like("remainder", tick, len(phases)), phases)
    return dict(zip(keys, arrived))


def _leave(b: GraphCopier, storage: Storage, stages: Stages, state: State) -> dict[Value, Value]:
    """Makes global values of the stages' last state."""
    axes, sums = stages.axes, {}
    for number, division, ending, _, stacks in storage.legs:
        for stack in stacks:
            if not storage.is_saved(stack):
                dealt = b.leave(state[Key(Use.STACK, stack.whole)], axes, storage.shelf(stack).stage_dim)
                b.values[stack.whole] = b.reshape(dealt, stack.whole.shape)
        for value in division.sums:
            sums[value] = b.convert(b.leave(state[Key(Use.TOTAL, value)], axes, 1), value.tensor.dtype)
        last = storage.table.last_stage(number)
        for value, reduction in ending.sums.items():  # To a sum, the stages that never run the ending add zeros.
            total = state[Key(Use.TOTAL, value)]
            total = b.leave(total, axes, summed=True) if reduction == "Add" else stages.leave_from(total, last)
            b.values[value] = b.convert(total, value.tensor.dtype)
        for value in ending.kept:
            b.values[value] = b.reshape(stages.leave_from(state[Key(Use.KEPT, value)], last), value.shape)
    return sums
