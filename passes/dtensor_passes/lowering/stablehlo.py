"""StableHLO in XLA's partition mode. A device's partition id is its global id."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir, stablehlo
from dtensor_dialect.attributes import body_text, int_attr, table_attr
from dtensor_dialect.collective import Collective
from dtensor_dialect.errors import Error
from dtensor_dialect.groups import Groups
from dtensor_dialect.limits import MAX_DEVICES
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.reader import find_collectives, reason_of
from dtensor_dialect.replica_groups import channel_of, device_counts
from dtensor_dialect.walk import ops_named
from dtensor_passes.emit.stablehlo import HloOps
from dtensor_passes.lowering.target import Target, all_to_all_attributes, division_type
from dtensor_passes.planners.pending import COMBINER_OPS

# Booleans use maximum and minimum too: XLA's CPU back end has no `or` and `and` reducers for every type.
_REDUCERS = COMBINER_OPS | {"Mean": "add", "All": "minimum", "Any": "maximum"}
_WIDTHS = (2, 4, 8, 16, 32, 64)  # of integers
_WIDER = {"i2": "i4", "ui2": "ui4"}  # XLA aborts on these.
# Keys need a float that is a sign and a magnitude, of which the largest is NaN. Floats under 8 bits have no NaN.
_WIDER_FOR_KEYS = {"f8E4M3FNUZ": "bf16", "f8E4M3B11FNUZ": "bf16", "f8E5M2FNUZ": "bf16", "f8E8M0FNU": "f32"}
_DEVICE_TO_DEVICE = 1  # a type of channel
_WITH_CHANNELS = "all_reduce all_gather reduce_scatter all_to_all collective_permute collective_broadcast send recv"
_CHANNEL_OPS = {f"{dialect}.{name}" for dialect in ("stablehlo", "mhlo") for name in _WITH_CHANNELS.split()}


@functools.lru_cache(maxsize=256)
def _rank_axes(groups: Groups) -> ax.Axes:
    return ax.from_table(groups.ranks, groups.size)


class StableHloTarget(Target):
    ops: HloOps

    def __init__(self, module: ir.Module, meshes: Iterable[Mesh], widen_bf16_above: int | None = None) -> None:
        super().__init__(widen_bf16_above)
        self._module, meshes = module, set(meshes)
        self._replicas, self._partitions = device_counts(module)
        if self._partitions == 1:
            # The devices outside a mesh form groups too, so there must be a multiple of its size.
            needed = max((max(mesh.ids) + 1 for mesh in meshes), default=1)
            multiple = math.lcm(*(mesh.size for mesh in meshes))
            self._partitions = -(-needed // multiple) * multiple
        if self._partitions * self._replicas > MAX_DEVICES:
            count = self._partitions * self._replicas
            raise Error(f"the module needs {count} devices; the limit is {MAX_DEVICES}", module.operation.location)
        self._channels = itertools.count(max(map(channel_of, ops_named(module, _CHANNEL_OPS)), default=0) + 1)
        self._builders: dict[tuple[ir.Block, Mesh], HloOps] = {}
        self._tables: dict[tuple[Mesh, Groups, int], ir.Attribute] = {}

    def finish(self) -> None:
        """Lowers the device ids that slices asked for, and leaves nothing that needs the `dtensor` dialect."""
        for op, collective in find_collectives(self._module):
            self.rewrite(op, collective)
        self._module.operation.attributes["mhlo.num_partitions"] = int_attr(self._partitions, 32)
        for op in [self._module.operation, *(view.operation for view in self._module.body)]:
            for name, attribute in op.attributes.items():
                if "#dtensor" in str(attribute):
                    op.attributes[name] = _as_text(attribute)

    def move_to(self, op: ir.Operation, collective: Collective) -> None:
        key = op.block, collective.mesh
        if key not in self._builders:
            if (last := max(collective.mesh.ids)) >= self._partitions:
                raise ValueError(f"has a mesh with device {last}, but mhlo.num_partitions is {self._partitions}")
            self._builders[key] = HloOps(collective.mesh, op.block, op.location)
        if collective.kind != "device_id" and not _can_move(element := op.operands[0].type.element_type):
            raise ValueError(f"has elements of type {element}, which target=stablehlo cannot move")
        self.ops = self._builders[key]
        self.ops.ip, self.ops.loc = ir.InsertionPoint(op), op.location

    def dims(self, x: ir.Value) -> list[Any]:
        if not x.type.has_static_shape:
            raise ValueError(f"needs a static shape for target=stablehlo, but got {x.type}")
        return x.type.shape

    def device_id(self) -> ir.Value:
        return self.ops.convert(self.ops.op("partition_id", [], ir.IntegerType.get_unsigned(32)), self.ops.i32)

    def retyped(self, x: ir.Value, type_: ir.Type) -> ir.Value:
        return ir.Operation.create("stablehlo.convert", [type_], [x], loc=self.ops.loc, ip=self.ops.ip).result

    def _replica_groups(self, collective: Collective, replicas: int) -> ir.Attribute:
        """Partition ids; or with several replicas, the global ids of those partitions in each replica."""
        mesh, groups = collective.mesh, collective.groups
        if (mesh, groups, replicas) not in self._tables:
            others = np.setdiff1d(np.arange(self._partitions), mesh.ids)
            if others.size % groups.size:
                raise ValueError(
                    f"has groups of {groups.size}, which do not divide the {self._partitions} partitions of the module"
                )
            table = np.concatenate([np.array(mesh.ids)[groups.table], others.reshape(-1, groups.size)])
            starts = np.arange(replicas)[:, None, None] * self._partitions
            self._tables[mesh, groups, replicas] = table_attr((starts + table).reshape(-1, groups.size))
        return self._tables[mesh, groups, replicas]

    def _kernel(self, collective: Collective, operands: list[ir.Value], **attributes: ir.Attribute) -> list[ir.Value]:
        """The collective, on a type for which XLA computes what the specification says."""
        element, ops = operands[0].type.element_type, self.ops
        keyed = collective.reduce_op in ("Min", "Max") and isinstance(element, ir.FloatType) and element.width >= 8
        if wide := (_WIDER_FOR_KEYS if keyed else _WIDER).get(str(element)):
            results = self._kernel(collective, [ops.convert(x, ir.Type.parse(wide)) for x in operands], **attributes)
            return [ops.convert(x, element) for x in results]
        if keyed and all(x.type.has_rank for x in operands):
            attributes["dtensor.keys_of"] = ir.TypeAttr.get(element)
            keys = self._emit(collective, [self._key(x, collective.reduce_op == "Max") for x in operands], attributes)
            return [ops.op("bitcast_convert", key.type.shape, element, self._reflected(key)) for key in keys]
        return self._emit(collective, operands, attributes)

    def _key(self, x: ir.Value, for_maximum: bool) -> ir.Value:
        """Integers in the order of the floats, with NaN the winner. XLA's own `Min` and `Max` collectives drop NaN."""
        ops, integer = self.ops, ir.IntegerType.get_signless(x.type.element_type.width)
        key = self._reflected(ops.op("bitcast_convert", x.type.shape, integer, x))
        largest = self._zero_and_largest(key)[1]
        return ops.select(ops.compare("NE", x, x), largest if for_maximum else ops.like("not", largest), key)

    def _reflected(self, bits: ir.Value) -> ir.Value:
        """Reverses the order of the negative numbers: from sign and magnitude to two's complement, and back."""
        zero, largest = self._zero_and_largest(bits)
        return self.ops.select(self.ops.compare("LT", bits, zero), self.ops.like("xor", bits, largest), bits)

    def _zero_and_largest(self, like: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Two tensors of that integer type. No constant has a dynamic shape, so those are computed from `like`."""
        ops, shape, integer = self.ops, like.type.shape, like.type.element_type
        if like.type.has_static_shape:
            return ops.fill(shape, integer, 0), ops.fill(shape, integer, (1 << integer.width - 1) - 1)
        zero = ops.like("xor", like, like)
        ones = ops.like("not", zero)
        return zero, ops.like("shift_right_logical", ones, ops.like("negate", ones))

    def _emit(self, collective: Collective, operands: list[ir.Value], attributes: dict[str, Any]) -> list[ir.Value]:
        kind, element = collective.kind, operands[0].type.element_type
        attributes["channel_handle"] = stablehlo.ChannelHandle.get(next(self._channels), _DEVICE_TO_DEVICE)
        if kind == "all_to_all":
            attributes["replica_groups"] = self._replica_groups(collective, 1)
        elif kind != "collective_permute":
            attributes["replica_groups"] = self._replica_groups(collective, self._replicas)
            attributes["use_global_device_ids"] = ir.UnitAttr.get()
        if reason := reason_of(self.op):
            attributes["dtensor.reason"] = ir.StringAttr.get(reason)
        if not all(x.type.has_rank for x in operands):
            raise ValueError("needs ranked operands for target=stablehlo")
        types = [ir.RankedTensorType.get(collective.result_shape(x.type.shape), element) for x in operands]
        regions, loc = 1 if collective.reduce_op else 0, self.ops.loc
        op = ir.Operation.create(f"stablehlo.{kind}", types, operands, attributes, None, regions, loc, self.ops.ip)
        if collective.reduce_op:
            self.ops.reducer(op.regions[0], _REDUCERS[collective.reduce_op], element)
        return [self._mean(x, collective.groups.size) if collective.reduce_op == "Mean" else x for x in op.results]

    def _mean(self, total: ir.Value, count: int) -> ir.Value:
        element, wide = total.type.element_type, division_type(total.type.element_type)
        divisor = self._filled(total, wide, count)
        return self.ops.convert(self.ops.like("divide", self.ops.convert(total, wide), divisor), element)

    def _filled(self, like: ir.Value, element: ir.Type, number: int) -> ir.Value:
        return self.ops.broadcast(self.ops.convert(self.ops.index(number), element), self.dims(like), [])

    def all_reduce(self, x: ir.Value, collective: Collective) -> ir.Value:
        return self._kernel(collective, [x])[0]

    def all_gather(self, x: ir.Value, collective: Collective) -> ir.Value:
        # One operand only: with several, XLA's CPU back end can give wrong values without an error.
        return self._kernel(collective, [x], all_gather_dim=int_attr(collective.concat[0][0]))[0]

    def all_scatter(self, x: ir.Value, collective: Collective) -> ir.Value:
        block, (dim, _) = collective.result_shape(self.dims(x)), collective.split[0]
        start = self.ops.coordinate(_rank_axes(collective.groups), block[dim])
        return self.ops.block(x, [start if d == dim else 0 for d in range(len(block))], block)

    def reduce_scatter(self, x: ir.Value, collective: Collective) -> ir.Value:
        return self._kernel(collective, [x], scatter_dimension=int_attr(collective.split[0][0]))[0]

    def all_to_all(self, x: ir.Value, collective: Collective) -> ir.Value:
        if _is_joined(x):  # XLA's CPU back end would send the parts in their own layouts, and then refuse them.
            x = self.ops.like("optimization_barrier", x)
        return self._kernel(collective, [x], **all_to_all_attributes(collective))[0]

    def collective_permute(self, x: ir.Value, collective: Collective) -> ir.Value:
        if not collective.pairs:
            return self._filled(x, x.type.element_type, 0)
        pairs = np.array(collective.mesh.ids)[np.array(collective.position_pairs())]
        return self._kernel(collective, [x], source_target_pairs=table_attr(pairs))[0]


def _can_move(element: ir.Type) -> bool:
    """Whether StableHLO's collectives take elements of this type."""
    if isinstance(element, ir.ComplexType):
        return isinstance(element.element_type, ir.F32Type | ir.F64Type)
    if isinstance(element, ir.IntegerType):
        return element.is_signless if element.width == 1 else element.width in _WIDTHS and not element.is_signed
    return isinstance(element, ir.FloatType) and element.width <= 64 and not isinstance(element, ir.FloatTF32Type)


def _is_joined(x: ir.Value) -> bool:
    """Whether it is made by a pad or a concatenation, which XLA takes apart again when it cuts chunks."""
    while isinstance(x, ir.OpResult):
        if (op := x.owner.operation).name != "stablehlo.reshape":
            return op.name in ("stablehlo.pad", "stablehlo.concatenate")
        x = op.operands[0]
    return False


def _as_text(attribute: ir.Attribute) -> ir.Attribute:
    """Turns each `#dtensor.mesh<text>` or `#dtensor.layout<text>` inside an attribute into the string of its text."""
    if isinstance(attribute, ir.ArrayAttr):
        return ir.ArrayAttr.get([_as_text(item) for item in attribute])
    if isinstance(attribute, ir.DictAttr):
        return ir.DictAttr.get({named.name: _as_text(named.attr) for named in attribute})
    if isinstance(attribute, ir.OpaqueAttr) and attribute.dialect_namespace == "dtensor":
        return ir.StringAttr.get(body_text(attribute.data.decode(errors="replace")))
    return attribute
