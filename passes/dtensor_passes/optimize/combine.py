"""Runs independent small collectives on the same groups as one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.dtensor_spelling import VARIADIC
from dtensor_dialect.reader import is_tf_spelled
from dtensor_dialect.walk import enclosing

from ..analysis.sizes import bytes_of
from ..emit.tensorflow import TfOps
from ..lowering.blocks import block_shape, on_rows, pack_rows, unpack_rows
from .batches import CollectiveBatch, batches, size_of
from .program import CollectiveProgram, CollectiveSite, attributes_of, inherit
from .spelling import build_tf, tf_can_spell
from .sums import merge_scattered_pair

if TYPE_CHECKING:
    from .timing import Timing

# A combined gather or reduce-scatter holds several unsharded tensors at once, which is what sharding is there to
# avoid. Beyond a size that never matters, they may take only a share of the memory of the function's arguments.
_NEGLIGIBLE_BYTES = 4096
_SHARE_OF_ARGUMENTS = 1 / 16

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
            for batch in batches(sites, limits.of(sites[0]), adviser=limits.timing):
                replace_batch(program, batch, _concatenated if in_tf else _variadic)


class Limits:
    """The most bytes that a combined collective may have.

    With `timing`, that follows from the topology, and memory may be spent up to `spare_bytes` as well as `max_bytes`.
    """

    def __init__(self, max_bytes: int, timing: Timing | None = None, spare_bytes: int = 0) -> None:
        self._max_bytes, self.timing, self._spare_bytes = max_bytes, timing, spare_bytes
        self._unsharded: dict[ir.Block, float] = {}

    def of(self, site: CollectiveSite) -> float:
        if self.timing is None:
            return self._for_memory(site)
        return min(max(_NEGLIGIBLE_BYTES, self.timing.max_bytes(site)), max(self._spare_bytes, self._for_memory(site)))

    def _for_memory(self, site: CollectiveSite) -> float:
        if site.collective.kind == "all_reduce":
            return self._max_bytes
        if (block := site.op.block) not in self._unsharded:
            share = math.inf
            if (function := enclosing(site.op, "func.func")) is not None:
                sizes = map(bytes_of, function.regions[0].blocks[0].arguments)
                share = _SHARE_OF_ARGUMENTS * sum(size for size in sizes if size < math.inf)
            self._unsharded[block] = min(self._max_bytes, max(_NEGLIGIBLE_BYTES, share))
        return self._unsharded[block]


def replace_batch(program: CollectiveProgram, batch: CollectiveBatch, pack: Packer) -> None:
    parts = [site.op for site in batch.members]
    with batch.anchor.location:
        op, results = pack(batch)
    inherit(op, parts)
    for part, result in zip(parts, results):
        program.replace(part, [result])


def _variadic(batch: CollectiveBatch) -> tuple[ir.Operation, list[ir.Value]]:
    parts = [site.op for site in batch.members]
    types, operands = [part.result.type for part in parts], [part.operands[0] for part in parts]
    attributes = attributes_of(batch.members[0])
    op = ir.Operation.create(parts[0].name, types, operands, attributes, ip=ir.InsertionPoint(batch.anchor))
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
