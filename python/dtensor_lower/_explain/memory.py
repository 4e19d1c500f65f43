"""Turns a simulation's memory into the figures of a report, with what a budget did to lower it."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict

from dtensor_passes.machine.memory import MemoryUse
from dtensor_passes.machine.timeline import Timeline, walk
from dtensor_passes.spmd.restructure.memory.parts import PARTS

from .fields import Held, Memory, Recomputed
from .origins import Origins, name_of_task, node_of, shard_text

_POINTS, _HOLDERS = 200, 100


def memory_points(memory: MemoryUse, origins: Origins) -> list[Memory]:
    """The highest point of each of some stretches of the step, which are about equally long."""
    moments, points = memory.moments, []
    starts = list(itertools.accumulate((moment.seconds for moment in moments), initial=0.0))
    scale = (_POINTS - 1) / (starts[-1] or 1)
    for _, group in itertools.groupby(zip(starts, moments), key=lambda pair: int(pair[0] * scale)):
        stretch = [moment for _, moment in group]
        size, task, _ = max(stretch, key=lambda moment: moment.bytes)
        points.append(Memory(name_of_task(task), origins.place(task), size, sum(moment.seconds for moment in stretch)))
    return points


def peak_holders(memory: MemoryUse, origins: Origins) -> list[Held]:
    """Buffers that differ in nothing share an entry. The last has what is left of the peak, so all add up to it."""
    alike = Counter((x.role, origins.holder(x), origins.place(x.task), x.buffer.shard) for x in memory.holders)
    held = [
        Held(role, name, place, shard_text(shard), count, count * shard.size)
        for (role, name, place, shard), count in alike.items()
    ]
    held = sorted(held, key=lambda entry: -entry.bytes)[:_HOLDERS]
    if rest := memory.peak.bytes - sum(entry.bytes for entry in held):
        others = len(memory.holders) - sum(entry.count for entry in held)
        held.append(Held("other", "smaller buffers, and gaps" if others else "gaps", "", "", others, rest))
    return held


def recomputed_in(step: Timeline, origins: Origins) -> list[Recomputed]:
    """The dearest first. A fusion counts if the op that it ends in is done again."""
    runs, seconds = defaultdict[tuple[str, str], float](float), defaultdict[tuple[str, str], float](float)
    for event, times in walk(step):
        if event.activity in ("matmul", "compute") and (node := node_of(event.tag)) and origins.is_second_run(node):
            key = name_of_task(event.launch.task), origins.place(event.launch.task)
            runs[key] += times
            seconds[key] += times * event.seconds
    found = [Recomputed(*key, round(runs[key]), seconds[key]) for key in seconds if seconds[key]]
    return sorted(found, key=lambda entry: -entry.seconds)


def batch_parts_in(step: Timeline) -> list[int]:
    """For each stretch that runs in parts of the batch, how many there are. At most one is not a loop."""
    nodes = (node_of(event.tag) for event, _ in walk(step) if event.runs or event.activity == "compute")
    marked = {node if node.regions else None: node.edits[PARTS] for node in nodes if node and PARTS in node.edits}
    return list(marked.values())
