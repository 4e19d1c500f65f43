"""TensorFlow's three optimisation flags, as presets of the same rewrites."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.attributes import read_int
from dtensor_dialect.errors import Error
from dtensor_dialect.reader import is_tf_spelled
from dtensor_dialect.walk import all_ops

from ..analysis.sizes import bytes_of
from ..optimize.chains import fuse_chains
from ..optimize.colocation import CollectiveBatch, batches
from ..optimize.combine import replace_batch
from ..optimize.loops import sink_accumulations
from ..optimize.program import CollectiveProgram, CollectiveSite, identity
from ..optimize.spelling import tf_constant
from ..optimize.sums import merge_sums
from ..optimize.terms import WIDENING
from .upstream_flags import Preset

_CASTS = WIDENING | {("i32", "f32")}
_PART_ALIGNMENT, _BUFFER_ALIGNMENT = 32, 1024  # in elements


@dataclass(frozen=True)
class SumOptimization(Preset):
    """Turns a sum of all-reduces into one, and moves an all-reduce that a loop accumulates behind the loop.

    Unlike --optimize-collectives, it takes any loop whose sum starts at zero, even one that may not run, and it
    sums in f32 what is cast there from i32.
    """

    def rewrite(self, module: ir.Module) -> None:
        program = CollectiveProgram(module, lenient=True)
        merge_sums(program, _CASTS)
        sink_accumulations(program, _CASTS, as_tensorflow=True)


@dataclass(frozen=True)
class ScatterOptimization(Preset):
    """Turns an all-reduce whose only use is an all-scatter on the same groups into a reduce-scatter."""

    def rewrite(self, module: ir.Module) -> None:
        fuse_chains(
            CollectiveProgram(module, lenient=True), lambda chain: [c.kind for c in chain] == ["reduce_scatter"]
        )


@dataclass(frozen=True)
class CombineOptimization(Preset):
    """Combines independent tf.DTensorAllReduce ops of any size, in a buffer padded to a multiple of 1024 elements.

    The module's attributes dtensor.all_reduce_combiner.num_ops_in_group and .topological_distance limit the groups.
    """

    def rewrite(self, module: ir.Module) -> None:
        program = CollectiveProgram(module, lenient=True)
        max_count, max_distance = (_setting(module, name) for name in ("num_ops_in_group", "topological_distance"))
        depth, later = _levels(module, program)
        alike: dict[Hashable, list[CollectiveSite]] = defaultdict(list)
        run, block = 0, None  # a run is a stretch of all-reduces in one block, with none of another block between
        for site in program.single("all_reduce"):
            op, c = site.op, site.collective
            if block is None or op.block != block:
                run, block = run + 1, op.block
            if is_tf_spelled(op) and bytes_of(op.operands[0]) < math.inf and op.operands[0].type == op.result.type:
                alike[run, site.epoch, later[site.key], op.result.type.element_type, site.action, c.groups].append(site)
        for sites in alike.values():
            sites.sort(key=lambda site: depth[site.key])
            depths = [depth[site.key] for site in sites]
            cuts = [i for i in range(1, len(sites)) if max_distance and depths[i] - depths[i - 1] > max_distance]
            for start, end in zip([0, *cuts], [*cuts, len(sites)]):
                for batch in batches(sites[start:end], math.inf, max_count):
                    replace_batch(program, batch, _padded)


def _setting(module: ir.Module, name: str) -> int | None:
    name = f"dtensor.all_reduce_combiner.{name}"
    attribute = module.operation.attributes.get(name)
    try:
        return None if attribute is None else max(0, read_int(attribute, name)) or None
    except ValueError as error:
        raise Error(str(error), module.operation.location) from None


def _levels(module: ir.Module, program: CollectiveProgram) -> tuple[dict[Hashable, int], dict[Hashable, int]]:
    """For each op, the longest path of ops that leads to it, and the most collectives on a path that leaves it."""
    sources = {
        identity(op): [identity(x.owner.operation) for x in op.operands if isinstance(x, ir.OpResult)]
        for op in all_ops(module)
    }
    ops = list(sources)
    depth, later = dict.fromkeys(ops, 0), dict.fromkeys(ops, 0)
    for op in ops:
        depth[op] = max((depth[source] + 1 for source in sources[op]), default=0)
    for op in reversed(ops):
        for source in sources[op]:
            later[source] = max(later[source], later[op] + 1 if op in program.sites else later[op])
    return depth, later


def _padded(batch: CollectiveBatch) -> tuple[ir.Operation, list[ir.Value]]:
    ip, first = ir.InsertionPoint(batch.anchor), batch.members[0].op
    operands = [site.op.operands[0] for site in batch.members]
    element = operands[0].type.element_type

    def tf(name: str, shape: Sequence[int], *inputs: ir.Value | Sequence[int]) -> ir.Value:
        values = [x if isinstance(x, ir.Value) else tf_constant(x, ip) for x in inputs]
        return ir.Operation.create(f"tf.{name}", [ir.RankedTensorType.get(shape, element)], values, ip=ip).result

    sizes, starts = [math.prod(x.type.shape) for x in operands], [0]
    for size in sizes:
        starts.append(starts[-1] + size + -size % _PART_ALIGNMENT)
    whole = [starts[-1] + -starts[-1] % _BUFFER_ALIGNMENT]
    buffer = tf("Fill", whole, whole, tf("Cast", [], tf_constant(0, ip)))
    for x, start, size in zip(operands, starts, sizes):
        buffer = tf(
            "TensorStridedSliceUpdate", whole, buffer, [start], [start + size], [1], tf("Reshape", [size], x, [size])
        )
    op = first.clone(ip).operation
    op.operands[0] = buffer
    op.result.set_type(buffer.type)
    results = []
    for x, start, size in zip(operands, starts, sizes):
        results.append(tf("Reshape", x.type.shape, tf("Slice", [size], op.result, [start], [size]), x.type.shape))
    return op, results
