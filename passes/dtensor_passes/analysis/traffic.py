"""Counts the bytes that a per-device StableHLO program receives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import Error, op_error
from dtensor_dialect.limits import MAX_INLINED_OPS
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.replica_groups import GROUPED, channel_of, device_counts, tabulate_replica_groups

from ..machine.links import Span, together_in
from ..machine.topology import Topology
from ..planners.cost import PRICED_AS, ragged_bytes, received_bytes
from ..planners.timetable import Timetable, job_of
from .attributes import plain_attributes
from .calls import main_function
from .sizes import bytes_of
from .trips import counted_trips

RAGGED = "ragged_all_to_all"
"""The target of a custom call."""
KERNELS = {f"stablehlo.{kind}": kind for kind in PRICED_AS if kind != RAGGED}
LOOPS = ("stablehlo.while", "tf.WhileRegion")
CALLS = ("func.call", "stablehlo.composite", "tf.PartitionedCall", "tf.StatefulPartitionedCall")
BRANCHES = ("stablehlo.case", "stablehlo.if", "tf.IfRegion", "tf.CaseRegion")


class Kernel(NamedTuple):
    """One collective and how often it runs. Each row of `peers` holds partitions between which data moves."""

    op: ir.Operation
    group_size: int
    peers: np.ndarray
    operand_bytes: float
    trips: int = 1
    trips_known: bool = True
    conditional: bool = False
    job: str | None = None
    """Of the pipeline whose loop is next around it."""

    @property
    def kind(self) -> str:
        return KERNELS.get(self.op.name, RAGGED)

    @property
    def priced_as(self) -> str:
        return PRICED_AS[self.kind]

    @property
    def bytes_per_trip(self) -> float:
        return received_bytes(self.priced_as, self.group_size, self.operand_bytes) if self.group_size > 1 else 0

    @property
    def received(self) -> float:
        return self.bytes_per_trip * self.trips

    def repeated(self, times: int, is_known: bool, table: Timetable | None) -> Kernel:
        """In a loop. A pipeline's job runs only in some of the ticks."""
        times = table.runs(self.job) if table and self.job and self.job in table.jobs else times
        return self._replace(trips=self.trips * times, trips_known=self.trips_known and is_known, job=None)

    def axes(self, meshes: Sequence[Mesh]) -> dict[str, int]:
        """The axes along which peers differ, with their sizes, on the first mesh that holds one set of them."""
        for mesh in meshes:
            rows = self.peers[np.isin(self.peers, mesh.ids).all(axis=1)]
            if rows.size and mesh.names:
                order = np.argsort(mesh.ids)
                coordinates = np.unravel_index(order[np.searchsorted(mesh.ids, rows, sorter=order)], mesh.sizes)
                return {name: size for name, size, c in zip(mesh.names, mesh.sizes, coordinates) if np.ptp(c, 1).any()}
        return {}

    def seconds_per_trip(self, topology: Topology, meshes: Sequence[Mesh]) -> float:
        return topology.seconds(self.priced_as, self.span(topology, meshes), self.operand_bytes)

    def span(self, topology: Topology, meshes: Sequence[Mesh]) -> Span:
        if self.group_size < 2:
            return Span(1, 1)
        axes, size, peers = self.axes(meshes), self.group_size, self.peers
        if self.kind == "collective_permute":
            size = max(size, math.prod(axes.values()))
        elif peers.shape[1] != size:  # The group has several replicas, which are taken to be neighbours.
            peers = np.arange(size)[None]
        devices = max([size, *(mesh.size for mesh in meshes)])
        return Span(size, devices, together_in(peers, size, topology.levels), tuple(axes))


def entry_of(module: ir.Module) -> ir.Operation:
    """`@main`, or else the only public function."""
    if (main := main_function(module)) is None:
        raise Error("there is no function to explain; expected @main", module.operation.location)
    return main.op


def blocks_of(op: ir.Operation, symbols: ir.SymbolTable) -> list[ir.Block]:
    """The blocks that an op runs: its own, or those of the function that it calls."""
    if op.name in CALLS:
        callee = next((op.attributes[key] for key in ("callee", "decomposition", "f") if key in op.attributes), None)
        if not isinstance(callee, ir.FlatSymbolRefAttr) or callee.value not in symbols:
            raise op_error(op, "calls no function of this module")
        op = symbols[callee.value].operation
    return [block for region in op.regions for block in region.blocks] if len(op.regions) else []


def kernels_of(module: ir.Module) -> list[Kernel]:
    """In program order. Of an op's branches only the costliest counts; the kernels of the others have no trips."""
    symbols, known = ir.SymbolTable(module.operation), dict[ir.Block, list[Kernel] | None]()
    replicas, partitions = device_counts(module)

    def within(block: ir.Block) -> list[Kernel]:
        if block not in known:
            known[block] = None
            known[block] = [kernel for view in block for kernel in of_op(view.operation)]
        if (found := known[block]) is None or len(found) > MAX_INLINED_OPS:
            raise op_error(block.owner, f"is recursive, or runs more than {MAX_INLINED_OPS} collectives")
        return found

    def of_op(op: ir.Operation) -> list[Kernel]:
        if op.name in GROUPED:
            with module.context, op.location:
                tabulate_replica_groups(op, module.operation)
        if op.name in KERNELS or is_ragged_all_to_all(op):
            return [_kernel(op, replicas, partitions)]
        parts = [within(block) for block in blocks_of(op, symbols)]
        if any(parts) and op.name in LOOPS:
            trips = counted_trips(op)
            times = (1, 1) if trips is None else (trips + 1, trips)
            table = Timetable.of(plain_attributes(op, {}))
            parts = [[k.repeated(n, trips is not None, table) for k in part] for part, n in zip(parts, times)]
        elif op.name in BRANCHES and (job := job_of(plain_attributes(op, {}))):
            parts = [[k._replace(job=job) for k in part] for part in parts]
        elif any(parts) and op.name in BRANCHES:
            worst = max(parts, key=lambda part: sum(k.received for k in part))
            parts = [
                [k._replace(trips=k.trips if part is worst else 0, conditional=True) for k in part] for part in parts
            ]
        return [kernel for part in parts for kernel in part]

    return of_op(entry_of(module))


def is_ragged_all_to_all(op: ir.Operation) -> bool:
    if op.name != "stablehlo.custom_call" or op.attributes["call_target_name"].value_bytes != RAGGED.encode():
        return False
    config = op.attributes.get("backend_config")
    return len(op.operands) > 1 and isinstance(config, ir.DictAttr) and "replica_groups" in config


def _ragged_kernel(op: ir.Operation, partitions: int) -> Kernel:
    table = op.attributes["backend_config"]["replica_groups"]
    rows = np.array(table).reshape(table.type.shape)
    return Kernel(op, rows.shape[1], rows % partitions, ragged_bytes([*map(bytes_of, op.operands)]))


def _kernel(op: ir.Operation, replicas: int, partitions: int) -> Kernel:
    attributes, size = op.attributes, sum(map(bytes_of, op.operands))
    if size == math.inf:
        raise op_error(op, "moves a tensor whose size is not static, so its bytes cannot be counted")
    if op.name not in KERNELS:
        return _ragged_kernel(op, partitions)
    table = attributes.get("replica_groups", attributes.get("source_target_pairs"))
    rows = np.array(table).reshape(table.type.shape)
    in_partitions, global_ids = channel_of(op) > 0, "use_global_device_ids" in attributes
    lists_replicas = not in_partitions or not (global_ids or op.name.endswith(("to_all", "permute", "broadcast")))
    if op.name == "stablehlo.collective_permute":
        width = 1 + bool(rows.size and np.ptp(rows, 1).any())
    else:
        everyone = replicas if lists_replicas else partitions * (replicas if global_ids else 1)
        width = int((rows >= 0).sum(1).max()) if rows.size else everyone
        width *= partitions if lists_replicas and in_partitions else 1
    if lists_replicas or not rows.size:
        rows = np.arange(partitions if in_partitions else 1)[None]
    return Kernel(op, width, np.where(rows < 0, rows[:, :1], rows) % partitions, size)
