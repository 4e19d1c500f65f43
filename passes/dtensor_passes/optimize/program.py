"""The collectives of a module while it is being rewritten.

Rewrites start from these and look only at their neighbours, so the other ops cost one walk.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.collective import Collective
from dtensor_dialect.edit import replace_op
from dtensor_dialect.groups import Groups
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.reader import KINDS, CollectiveReader
from dtensor_dialect.walk import all_ops

_BARRIERS = ("stablehlo.optimization_barrier", "mhlo.optimization_barrier", "tf.XlaOptimizationBarrier")


@dataclass(eq=False)
class CollectiveSite:
    op: ir.Operation
    key: Hashable
    collective: Collective
    epoch: int
    """How many optimisation barriers come before it."""

    @property
    def action(self) -> Hashable:
        """Equal for collectives that do the same to an operand, however their groups are spelled."""
        c = self.collective
        devices = _devices(c.mesh, c.groups, c.kind == "all_reduce")
        return self.op.name, devices, c.device_type, c.reduce_op, c.split, c.concat, c.pairs


@functools.lru_cache(1024)
def covers(mesh: Mesh, groups: Groups) -> bool:
    """False only for the inconsistent ops that a lenient reader lets through."""
    return np.array_equal(np.sort(groups.table, axis=None), np.arange(mesh.size))


@functools.lru_cache(1024)
def _devices(mesh: Mesh, groups: Groups, any_order: bool) -> Groups:
    if not covers(mesh, groups):
        return groups
    ids = np.array(mesh.ids)[groups.table]
    return Groups(np.sort(ids) if any_order else ids)


def identity(op: ir.Operation) -> Hashable:
    """A key for the op. The op itself will not do: its hash changes with its operands and attributes."""
    results = op.results
    return results[0] if len(results) else op


class CollectiveProgram:
    def __init__(self, module: ir.Module, lenient: bool = False) -> None:
        self.sites: dict[Hashable, CollectiveSite] = {}  # by `identity`
        reader, epoch = CollectiveReader(lenient), 0
        notable = {*KINDS, *_BARRIERS, "dtensor.reshard"}
        ops = [op for op in all_ops(module) if op.name in notable]
        self.dialects = {op.name.partition(".")[0] for op in ops if op.name not in _BARRIERS}
        for op in ops:
            if op.name in _BARRIERS:
                epoch += 1
            elif op.name not in ("dtensor.device_id", "dtensor.reshard"):
                self.add(op, reader.read(op), epoch)

    def add(self, op: ir.Operation, collective: Collective, epoch: int) -> CollectiveSite:
        self.sites[identity(op)] = site = CollectiveSite(op, identity(op), collective, epoch)
        return site

    def single(self, *kinds: str) -> list[CollectiveSite]:
        """The collectives with one result, of any of `kinds` if some are given."""
        found = [site for site in self.sites.values() if not kinds or site.collective.kind in kinds]
        return [site for site in found if len(site.op.results) == 1]

    def producer(self, value: ir.Value) -> CollectiveSite | None:
        """The collective whose only result is `value`."""
        site = self.sites.get(value)
        return site if site and len(site.op.results) == 1 else None

    def __contains__(self, site: CollectiveSite) -> bool:
        return self.sites.get(site.key) is site

    def replace(self, op: ir.Operation, values: Sequence[ir.Value]) -> None:
        self.sites.pop(identity(op), None)
        replace_op(op, values)


def sole_user(value: ir.Value, block: ir.Block) -> ir.Operation | None:
    """The op that has the only use of `value`, if it lies directly in `block`."""
    uses = iter(value.uses)
    if (use := next(uses, None)) is None or next(uses, None) is not None:
        return None
    user = use.owner.operation
    return user if user.block == block else None
