"""Runs independent small collectives on the same groups as one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable

import numpy as np

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.dtensor_spelling import VARIADIC
from dtensor_dialect.reader import is_tf_spelled
from dtensor_dialect.walk import enclosing

from ..analysis.sizes import bytes_of
from ..emit.merged import inherit, variadic
from ..emit.tensorflow import TfOps
from ..lowering.blocks import block_shape, on_rows, pack_rows, unpack_rows
from ..machine.links import Span, together_in
from ..machine.topology import Topology
from ..planners.bucket_sizes import NEGLIGIBLE_BYTES, large_enough, most_unsharded
from .colocation import CollectiveBatch, batches, size_of
from .program import CollectiveProgram, CollectiveSite
from .spelling import build_tf, tf_can_spell
from .sums import merge_scattered_pair

Packer = Callable[[CollectiveBatch], tuple[ir.Operation, list[ir.Value]]]
"""Builds one collective for a batch, before its anchor, and gives it with each member's result."""


def combine_small(program: CollectiveProgram, limits: Limits) -> None:
    for site in program.single("reduce_scatter"):
        while site in program and size_of(site) < limits.of(site) and merge_scattered_pair(program, site):
            pass
    alike = defaultdict[Hashable, list[CollectiveSite]](list)
    for site in program.single(*VARIADIC):
        op = site.op
        if 0 < size_of(site) < limits.of(site) and "no_share" not in op.attributes and bytes_of(op.result) < math.inf:
            alike[op.block, site.epoch, op.result.type.element_type, site.action].append(site)
    for sites in (sites for sites in alike.values() if len(sites) > 1):
        in_tf = is_tf_spelled(sites[0].op)
        if not in_tf or tf_can_spell(on_rows(sites[0].collective)):
            for batch in batches(sites, limits.of(sites[0]), passes_matmuls=limits.topology is None):
                replace_batch(program, batch, _concatenated if in_tf else _variadic)


def split_large(program: CollectiveProgram, max_bytes: int) -> None:
    """Takes apart the collectives that were combined to more than `max_bytes`."""
    for site in [site for site in program.sites.values() if len(site.op.results) > 1]:
        op = site.op
        if sum(max(bytes_of(x), bytes_of(y)) for x, y in zip(op.operands, op.results)) > max_bytes:
            parts = [variadic([x], ir.InsertionPoint(op)) for x in op.results]
            program.replace(op, [part.result for part in parts])
            for part in parts:
                program.add(part, site.collective, site.epoch)


class Limits:
    """The most bytes that a combined collective may have: `max_bytes`, or what follows from the `topology`."""

    def __init__(self, max_bytes: int, topology: Topology | None = None) -> None:
        self._max_bytes, self.topology = max_bytes, topology
        self._unsharded: dict[ir.Block, float] = {}
        self._spans: dict[Hashable, Span] = {}

    def of(self, site: CollectiveSite) -> float:
        most = self._max_bytes if self.topology is None else self._by_latency(site, self.topology)
        return most if site.collective.kind == "all_reduce" else min(most, self._share_of_arguments(site))

    def _by_latency(self, site: CollectiveSite, topology: Topology) -> float:
        collective, size = site.collective, bytes_of(site.op.operands[0])
        mesh, groups = key = collective.mesh, collective.groups
        if key not in self._spans:
            together = together_in(np.array(mesh.ids)[groups.table], groups.size, topology.levels)
            self._spans[key] = Span(groups.size, mesh.size, together, collective.axes or ())
        if not 0 < size < math.inf:
            return 0
        latency, whole = (topology.seconds(collective.kind, self._spans[key], n) for n in (0, size))
        return max(NEGLIGIBLE_BYTES, large_enough(size_of(site), topology.launch + latency, whole - latency))

    def _share_of_arguments(self, site: CollectiveSite) -> float:
        if (block := site.op.block) not in self._unsharded:
            function = enclosing(site.op, "func.func")
            sizes = map(bytes_of, function.regions[0].blocks[0].arguments) if function else ()
            self._unsharded[block] = most_unsharded(sum(filter(math.isfinite, sizes))) if function else math.inf
        return self._unsharded[block]


def replace_batch(program: CollectiveProgram, batch: CollectiveBatch, pack: Packer) -> None:
    parts = [site.op for site in batch.members]
    with batch.anchor.location:
        op, results = pack(batch)
    inherit(op, parts)
    for part, result in zip(parts, results):
        program.replace(part, [result])


def _variadic(batch: CollectiveBatch) -> tuple[ir.Operation, list[ir.Value]]:
    op = variadic([site.op.result for site in batch.members], ir.InsertionPoint(batch.anchor))
    return op, list(op.results)


def _concatenated(batch: CollectiveBatch) -> tuple[ir.Operation, list[ir.Value]]:
    """`tf.DTensor*` ops take one tensor, so the members' blocks go side by side in a matrix, a row for each rank."""
    first, ops = batch.members[0], TfOps()
    ops.before(batch.anchor)
    operands = [site.op.operands[0] for site in batch.members]
    blocks = [block_shape(x.type.shape, first.collective.split) for x in operands]
    rows = pack_rows(ops, operands, blocks, first.collective.split)
    (op,) = build_tf([on_rows(first.collective)], rows, [first], batch.anchor)
    return op, unpack_rows(ops, op.result, blocks, first.collective.concat)
