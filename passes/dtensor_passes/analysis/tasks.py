"""Reads a lowered per-device module into the simulator's tasks. The tags are its ops and their values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import op_error
from dtensor_dialect.limits import MAX_INLINED_OPS
from dtensor_dialect.mesh import Mesh

from ..emit.local import dtype_of
from ..machine.kernel_fusion import FUSIBLE
from ..machine.simulator import Simulation
from ..machine.tasks import (
    BranchTask,
    Buffer,
    CollectiveTask,
    ComputeTask,
    LoopTask,
    Routine,
    Shard,
    Task,
    is_host_memory,
    local_task,
)
from ..machine.topology import Topology
from ..planners.dtypes import Dtype
from ..plugins import describe_failure
from ..registry import rule_for
from .attributes import plain, plain_attributes
from .traffic import BRANCHES, CALLS, LOOPS, Kernel, blocks_of, entry_of, kernels_of
from .trips import counted_trips

_DONATED = ("tf.aliasing_output", "jax.buffer_donor")
_NO_TENSOR = Shard((), Dtype("token", "token", 0), 0)


def simulate_module(
    module: ir.Module, topology: Topology, meshes: Sequence[Mesh] = (), kernels: Sequence[Kernel] | None = None
) -> Simulation:
    """`meshes` name the axes of the groups. A caller that already has `kernels_of(module)` may pass them."""
    main = entry_of(module)
    reader = _ModuleReader(module, topology, meshes, kernels_of(module) if kernels is None else kernels)
    routine = reader.routine(main.regions[0].blocks[0])
    marks = dict(zip(routine.arguments, plain(main.attributes.get("arg_attrs")) or ()))
    for buffer, attributes in marks.items():
        buffer.on_host = is_host_memory(attributes.get("mhlo.memory_kind"))
    donated = [buffer for buffer, attributes in marks.items() if any(name in attributes for name in _DONATED)]
    return Simulation(routine._replace(donated=donated), topology)


class _ModuleReader:
    """Calls are inlined, as XLA inlines them."""

    def __init__(self, module: ir.Module, topology: Topology, meshes: Sequence[Mesh], kernels: Sequence[Kernel]):
        self._topology, self._meshes, self._kernels = topology, meshes, {kernel.op: kernel for kernel in kernels}
        self._main, self._symbols, self._ops = entry_of(module), ir.SymbolTable(module.operation), 0
        self._buffers: dict[ir.Value, Buffer] = {}
        self._shards: dict[ir.Type, Shard] = {}
        self._attributes: dict[ir.Attribute, Any] = {}

    def routine(self, block: ir.Block) -> Routine:
        arguments, tasks = self._new(block.arguments), list[Task]()
        return Routine(arguments, tasks, self._read(block, tasks))

    def _read(self, block: ir.Block, tasks: list[Task]) -> list[Buffer]:
        """Adds the block's tasks, and gives its results."""
        *ops, end = [view.operation for view in block]
        self._ops += len(ops) + 1
        if self._ops > MAX_INLINED_OPS:
            raise op_error(self._main, f"has more than {MAX_INLINED_OPS} ops once its calls are inlined")
        for op in ops:
            name, reads = op.name, self._old(op.operands)
            if name in FUSIBLE:
                tasks.append(ComputeTask(name, reads, self._new(op.results), op))
            elif name in CALLS and (callee := blocks_of(op, self._symbols)):
                self._buffers.update(zip(callee[0].arguments, reads))
                self._buffers.update(zip(op.results, self._read(callee[0], tasks)))
            else:
                tasks.append(self._task(op, name, reads, self._new(op.results)))
        return self._old(end.operands)

    def _task(self, op: ir.Operation, name: str, reads: list[Buffer], writes: list[Buffer]) -> Task:
        if kernel := self._kernels.get(op):
            span = kernel.span(self._topology, self._meshes)
            return CollectiveTask(kernel.priced_as, reads, writes, op, span, kernel.operand_bytes)
        attributes = plain_attributes(op, self._attributes)
        if name in LOOPS:
            condition, body = map(self.routine, blocks_of(op, self._symbols))
            return LoopTask(reads, writes, op, body, counted_trips(op), condition, attributes)
        if name in BRANCHES:
            return BranchTask(reads, writes, op, [*map(self.routine, blocks_of(op, self._symbols))], attributes)
        flops = None
        target = attributes.get("call_target_name") if name == "stablehlo.custom_call" else None
        if (target or not name.startswith("stablehlo.")) and (rule := rule_for(target or name)) and rule.flops:
            try:
                flops = rule.counted_flops([x.shard.shape for x in reads], [x.shard.shape for x in writes], attributes)
            except Exception as error:
                raise op_error(op, f"cannot use its registered rule: {describe_failure(error)}") from error
        return local_task(name, reads, writes, op, attributes, flops)

    def _old(self, values: Sequence[ir.Value]) -> list[Buffer]:
        return [self._buffers[value] for value in values]

    def _new(self, values: Sequence[ir.Value]) -> list[Buffer]:
        made = []
        for value in values:
            if (shard := self._shards.get(type_ := value.type)) is None:
                shard = self._shards[type_] = shard_of(type_)
            made.append(buffer := Buffer(shard, value))
            self._buffers[value] = buffer
        return made


def shard_of(type_: ir.Type) -> Shard:
    """What is no static tensor has no bytes."""
    is_static = isinstance(type_, ir.RankedTensorType) and type_.has_static_shape
    return Shard.of(type_.shape, dtype_of(type_.element_type)) if is_static else _NO_TENSOR
