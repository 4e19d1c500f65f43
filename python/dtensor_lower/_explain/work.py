"""The matmul work of one device, and how much of it other devices repeat."""

from __future__ import annotations

import functools

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir
from dtensor_passes.analysis.trips import trip_count
from dtensor_passes.spmd.graph import Node
from dtensor_passes.spmd.rules.rule import Choice, matmul_flops

from .report import Work
from .traffic import LOOPS


def work_of(node: Node, choice: Choice, location: str) -> Work:
    """Of one run of a dot or a convolution."""
    copies = node.results[0].sharding.devices // ax.count(sum(choice.axes, node.manual))
    return Work(node.label, location, copies, matmul_flops(node, choice))


def summed(runs: list[tuple[Work, ir.Block]]) -> list[Work]:
    """Over the trips of the loops around each block, and over the ops that differ in nothing else."""

    @functools.cache
    def trips(block: ir.Block) -> int:
        op = block.owner.operation
        if op.name == "func.func":
            return 1
        count = trip_count(op) if op.name in LOOPS else None
        return trips(op.block) * (1 if count is None else count)

    totals: dict[tuple[str, str, int], int] = {}
    for work, block in runs:
        key = work.op, work.location, work.copies
        totals[key] = totals.get(key, 0) + work.flops * trips(block)
    return [Work(*key, flops) for key, flops in totals.items()]
