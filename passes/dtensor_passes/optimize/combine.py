"""Runs independent small collectives on the same groups as one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.collective import Collective
from dtensor_dialect.dtensor_spelling import VARIADIC
from dtensor_dialect.reader import is_tf_spelled
from dtensor_dialect.walk import enclosing

from ..emit.tensorflow import TfOps
from ..lowering.blocks import block_shape, from_rows, to_rows
from .batches import Batch, batches, size_of
from .program import CollectiveProgram, attributes_of, bytes_of, inherit
from .spelling import build_tf, tf_can_spell

# A combined gather or reduce-scatter holds several unsharded tensors at once, which is what sharding is there to
# avoid. Beyond a size that never matters, they may take only a share of the memory of the function's arguments.
_NEGLIGIBLE_BYTES = 4096
_SHARE_OF_ARGUMENTS = 1 / 16

Packer = Callable[[Batch], tuple[ir.Operation, list[ir.Value]]]
"""Builds one collective for a batch, before its anchor, and gives it with each member's result."""


def combine_small(program: CollectiveProgram, max_bytes: int) -> None:
    alike = defaultdict[Hashable, list](list)
    for site in program.single(*VARIADIC):
        op = site.op
        if 0 < size_of(site) < max_bytes and "no_share" not in op.attributes and bytes_of(op.result) < math.inf:
            alike[op.block, site.epoch, op.result.type.element_type, site.action].append(site)
    argument_bytes: dict[ir.Operation, float] = {}  # functions do not change here
    for sites in (sites for sites in alike.values() if len(sites) > 1):
        if is_tf_spelled(sites[0].op) and not tf_can_spell(_on_rows(sites[0].collective)):
            continue
        limit: float = max_bytes
        if sites[0].collective.kind != "all_reduce" and (function := enclosing(sites[0].op, "func.func")) is not None:
            if function not in argument_bytes:
                sizes = map(bytes_of, function.regions[0].blocks[0].arguments)
                argument_bytes[function] = sum(size for size in sizes if size < math.inf)
            limit = min(limit, max(_NEGLIGIBLE_BYTES, argument_bytes[function] * _SHARE_OF_ARGUMENTS))
        for batch in batches([site for site in sites if size_of(site) < limit], limit):
            replace_batch(program, batch, _concatenated if is_tf_spelled(batch.anchor) else _variadic)


def replace_batch(program: CollectiveProgram, batch: Batch, pack: Packer) -> None:
    parts = [site.op for site in batch.members]
    with batch.anchor.location:
        op, results = pack(batch)
    inherit(op, parts)
    for part, result in zip(parts, results):
        program.replace(part, [result])


def _variadic(batch: Batch) -> tuple[ir.Operation, list[ir.Value]]:
    parts = [site.op for site in batch.members]
    types, operands = [part.result.type for part in parts], [part.operands[0] for part in parts]
    attributes = attributes_of(batch.members[0])
    op = ir.Operation.create(parts[0].name, types, operands, attributes, ip=ir.InsertionPoint(batch.anchor))
    return op, list(op.results)


def _on_rows(c: Collective) -> Collective:
    leading = ((0, c.groups.size),)
    return replace(c, split=c.split and leading, concat=c.concat and leading)


def _concatenated(batch: Batch) -> tuple[ir.Operation, list[ir.Value]]:
    """`tf.DTensor*` ops take one tensor, so the members' blocks go side by side in a matrix, a row for each rank."""
    first, ops = batch.members[0], TfOps()
    ops.before(batch.anchor)
    c = first.collective
    operands = [site.op.operands[0] for site in batch.members]
    blocks = [block_shape(x.type.shape, c.split) for x in operands]
    rows = ops.concatenate([to_rows(ops, x, block, c.split) for x, block in zip(operands, blocks)], 1)
    (op,) = build_tf([_on_rows(c)], rows, [first], batch.anchor)
    results, start = [], 0
    for block in blocks:
        part = ops.block(op.result, [0, start], [op.result.type.shape[0], math.prod(block)])
        results.append(from_rows(ops, part, block, c.concat))
        start += math.prod(block)
    return op, results
