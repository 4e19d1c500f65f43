"""TensorFlow on CPU and GPU.

Its kernels work along dimension 0 and order a group by its ring, whatever the mesh says. A device's place in the ring
is its *slot*; blocks are reordered between ranks and slots around each kernel.

The ring follows `collective_ring_order` if the process sets it; otherwise CPUs follow their names, and GPUs their
strongest links. Only the running program can know that, so the group gathers its members' ranks.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.attributes import int_attr
from dtensor_dialect.collective import DYNAMIC, Collective
from dtensor_dialect.groups import Groups
from dtensor_dialect.mesh import Mesh
from dtensor_passes.emit.tensorflow import TfOps
from dtensor_passes.lowering.tensorflow.keys import Keys
from dtensor_passes.lowering.tensorflow.swaps import plan_swaps
from dtensor_passes.lowering.tensorflow.target import TensorFlowTarget

_MAX_SUBDIVISIONS = 16  # of a large tensor, whose parts go round the ring at the same time; as in DTensor
_MERGE_AND_FINAL_OPS = {"Mean": ("Add", "Div")} | {name: (name, "Id") for name in ("Add", "Mul", "Min", "Max")}


@functools.lru_cache(maxsize=64)
def names_follow_ids(mesh: Mesh) -> bool:
    """False if the mesh names its devices in another order than it numbers them."""
    named = zip(mesh.ids, mesh.global_devices) if mesh.global_devices else zip(mesh.local_ids, mesh.local_devices)
    names = [re.sub(r"\d+", lambda number: number[0].zfill(9), name) for _, name in sorted(named)]
    if names != sorted(names) and len(names) < mesh.size:
        raise ValueError("has a mesh whose local devices are out of order; list its global devices, for all clients")
    return names == sorted(names)


@functools.lru_cache(maxsize=64)
def _ranks_by_slot(mesh: Mesh, groups: Groups) -> np.ndarray | None:
    """A row for each group, or one row if they agree; None if every rank is its own slot."""
    ranks = np.argsort(np.array(mesh.ids)[groups.table], axis=1)
    if (ranks == np.arange(groups.size)).all():
        return None
    return ranks[0] if (ranks == ranks[0]).all() else ranks


class HostTarget(TensorFlowTarget):
    reduce_kernel = "CollectiveReduceV2"
    pads_dynamic_shapes = True

    def __init__(
        self,
        ops: TfOps,
        device: str,
        keys: Keys,
        nccl: bool,
        fill_gather: bool,
        widen_bf16_above: int | None = None,
        any_ring_order: bool = True,
    ) -> None:
        super().__init__(ops, device, fill_gather, widen_bf16_above)
        self._keys, self.nccl = keys, nccl and device == "GPU"
        self._any_ring_order = any_ring_order or device == "GPU"
        self._hint = {"communication_hint": ir.StringAttr.get("nccl")} if self.nccl else {}
        self._reductions = {
            name: {"merge_op": ir.StringAttr.get(merge), "final_op": ir.StringAttr.get(final)}
            | {"max_subdivs_per_device": int_attr(_MAX_SUBDIVISIONS)}
            for name, (merge, final) in _MERGE_AND_FINAL_OPS.items()
        }

    def slots_follow_ids(self, collective: Collective) -> bool:
        """Whether each group's ring is certain to be in the order of its device ids."""
        return not self._any_ring_order and names_follow_ids(collective.mesh)

    def in_slot_order(self, collective: Collective) -> bool:
        """Whether every rank is certain to be its own slot."""
        return self.slots_follow_ids(collective) and _ranks_by_slot(collective.mesh, collective.groups) is None

    def takes(self, x: ir.Value, collective: Collective) -> bool:
        if collective.kind == "all_scatter" or (collective.reduce_op and not self._scatters_natively(x, collective)):
            return self.slices(x, collective)
        if collective.kind == "all_gather" and self.fills(x):
            return True
        dims = [dim for dim, _ in collective.split + collective.concat]
        return dims == [0] and self.in_slot_order(collective) and not self._needs_padding(x)

    def _needs_padding(self, x: ir.Value) -> bool:
        return self.pads_dynamic_shapes and not x.type.has_static_shape

    def _group(self, collective: Collective) -> tuple[ir.Value, ir.Value]:
        """The size and the key of this device's group."""

        def build() -> tuple[ir.Value, ir.Value]:
            key = self._key(collective.mesh, collective.groups.table.tolist())
            return self.ops.constant(collective.groups.size), key

        return self.ops.shared((self.device, collective.mesh, collective.groups), build)

    def _key(self, mesh: Mesh, rows: Iterable[Sequence[int]]) -> ir.Value:
        return self.ops.table_lookup(mesh, self._keys.groups(mesh, self.device, rows))

    def _kernel(
        self, name: str, type_: ir.Type, x: ir.Value, group: Sequence[ir.Value], attrs: object = None
    ) -> ir.Value:
        """Kernels crash on an empty tensor, which a `?` may turn out to be. So then each row gets one more element."""
        if type_.has_static_shape or not self._needs_padding(x):
            return self._keyed(name, type_, x, group, attrs)
        ops, element, keeps_shape = self.ops, x.type.element_type, name == "CollectiveReduceV2"
        before, after = (1, 1) if keeps_shape else (x.type.shape[0], type_.shape[0])
        rows = ops.op("Reshape", [before, DYNAMIC], element, x, ops.constant([before, -1], np.int64))
        rows = ops.like("Pad", rows, ops.constant([[0, 0], [1, 0]], np.int64))
        rows = self._keyed(name, ir.RankedTensorType.get([after, DYNAMIC], element), rows, group, attrs)
        rows = ops.block(rows, [0, 1], [after, DYNAMIC])
        if keeps_shape:
            return ops.typed("Reshape", type_, [rows, ops.op("Shape", [DYNAMIC], ops.i64, x)])
        return ops.reshape(rows, [ops.dims(rows)[0], *ops.dims(x)[1:]])

    def _keyed(self, name: str, type_: ir.Type, x: ir.Value, group: Sequence[ir.Value], attrs: object) -> ir.Value:
        ops = self.ops
        key = ir.DenseElementsAttr.get_splat(ops.scalar_i32, ir.IntegerAttr.get(ops.i32, self._keys.instance()))
        instance = ops.typed("Const", ops.scalar_i32, (), {"value": key})
        return ops.typed(name, type_, (x, *group, instance), attrs or self._hint)

    def _gather_ranks(self, mesh: Mesh, ranks: np.ndarray, size: int, group: Sequence[ir.Value]) -> ir.Value:
        """The rank at each slot of this device's group, as its members tell each other. `ranks` is by position."""
        own = self.ops.table_lookup(mesh, ranks[:, None], np.int64)
        return self._kernel("CollectiveGatherV2", ir.RankedTensorType.get([size], self.ops.i64), own, group)

    def _reorder(self, rows: ir.Value, collective: Collective, to_slots: bool) -> ir.Value:
        """From a row for each rank to a row for each slot, or back."""
        if self.in_slot_order(collective):
            return rows
        ops, mesh, groups = self.ops, collective.mesh, collective.groups

        def ranks_by_slot() -> ir.Value:
            if not self.slots_follow_ids(collective):
                return self._gather_ranks(mesh, groups.ranks, groups.size, self._group(collective))
            table = ops.constant(np.asarray(_ranks_by_slot(mesh, groups)))
            return table if table.type.rank == 1 else ops.take(table, ops.table_lookup(mesh, groups.rows))

        order = ops.shared(("ranks by slot", self.device, mesh, groups), ranks_by_slot)
        if not to_slots:
            order = ops.shared(("inverse", order), lambda: ops.like("InvertPermutation", order))
        return ops.take(rows, order)

    def reduce(self, x: ir.Value, collective: Collective, reduce_op: str) -> ir.Value:
        attributes = self._reductions[reduce_op]
        if self._nccl_reduces(x, reduce_op):
            attributes = attributes | self._hint
        return self._kernel("CollectiveReduceV2", x.type, x, self._group(collective), attributes)

    def _nccl_reduces(self, x: ir.Value, reduce_op: str | None) -> bool:
        """NCCL's minimum and maximum drop NaN, so those of floats are left to TensorFlow's own ring."""
        return self.nccl and not (reduce_op in ("Min", "Max") and isinstance(x.type.element_type, ir.FloatType))

    def _scatters_natively(self, x: ir.Value, collective: Collective) -> bool:
        has_kernel = self._nccl_reduces(x, collective.reduce_op)
        return has_kernel and self.has_carrier(x, collective, "CollectiveReduceScatterV2")

    def reduce_scatter(self, x: ir.Value, collective: Collective) -> ir.Value:
        def emit(x: ir.Value, collective: Collective, reduce_op: str) -> ir.Value:
            type_ = self.result_type(x, collective)
            x, attributes = self._reorder(x, collective, to_slots=True), self._reductions[reduce_op] | self._hint
            return self._kernel("CollectiveReduceScatterV2", type_, x, self._group(collective), attributes)

        if not self._scatters_natively(x, collective):
            return super().reduce_scatter(x, collective)
        return self.reduction(x, collective, "CollectiveReduceScatterV2", emit)

    def gather(self, x: ir.Value, collective: Collective) -> ir.Value:
        def emit(x: ir.Value) -> ir.Value:
            type_ = self.result_type(x, collective)
            gathered = self._kernel("CollectiveGatherV2", type_, x, self._group(collective))
            return self._reorder(gathered, collective, to_slots=False)

        return self.moved(x, "CollectiveGatherV2", emit)

    def all_to_all(self, x: ir.Value, collective: Collective) -> ir.Value:
        def emit(x: ir.Value) -> ir.Value:
            x = self._reorder(x, collective, to_slots=True)
            exchanged = self._kernel("CollectiveAllToAllV2", x.type, x, self._group(collective))
            return self._reorder(exchanged, collective, to_slots=False)

        return self.moved(x, "CollectiveAllToAllV2", emit)

    def collective_permute(self, x: ir.Value, collective: Collective) -> ir.Value:
        """There is no permute kernel: swap twice within pairs, or gather the group where that moves no more."""
        ops, mesh, groups = self.ops, collective.mesh, collective.groups
        sources = np.full(groups.size, -1)
        for source, target in collective.pairs:
            sources[target] = source
        rounds = ops.shared(("rounds", collective), lambda: plan_swaps(collective.position_pairs(), mesh.size))

        def emit(x: ir.Value) -> ir.Value:
            if not rounds or len(rounds) < groups.size - 1:
                for partners in rounds:
                    x = self._swap(x, collective, partners)
            else:
                gather = replace(collective, kind="all_gather", concat=((0, groups.size),))
                stacked = self.gather(ops.reshape(x, [1, *self.dims(x)]), gather)
                x = ops.take(stacked, ops.table_lookup(mesh, np.maximum(sources, 0)[groups.ranks]))
            if sources.min() >= 0:
                return x
            is_target = ops.convert(ops.table_lookup(mesh, sources[groups.ranks] >= 0), ir.IntegerType.get_signless(1))
            return ops.typed("SelectV2", x.type, [is_target, x, ops.scalar(x.type.element_type, 0)])

        return self.moved(x, "CollectiveGatherV2", emit)

    def _swap(self, x: ir.Value, collective: Collective, partners: list[int]) -> ir.Value:
        """The `x` of this device's partner. A device that is its own partner is a group of one."""
        ops, mesh = self.ops, collective.mesh

        def pair_and_partners_slot() -> tuple[Sequence[ir.Value], ir.Value]:
            ids = np.array(mesh.ids)
            pair = ops.table_lookup(mesh, np.where(ids[partners] == ids, 1, 2)), self._key(mesh, enumerate(partners))
            partners_rank = ops.table_lookup(mesh, ids[partners] > ids)
            if self.slots_follow_ids(collective):
                return pair, partners_rank
            # Every order of one or two devices is its own inverse.
            return pair, ops.take(self._gather_ranks(mesh, ids > ids[partners], DYNAMIC, pair), partners_rank)

        pair, slot = ops.shared(("swap", self.device, mesh, tuple(partners)), pair_and_partners_slot)
        row = ops.reshape(x, [1, *self.dims(x)])
        type_ = ir.RankedTensorType.get([DYNAMIC, *x.type.shape], x.type.element_type)
        return ops.take(self._kernel("CollectiveGatherV2", type_, row, pair), slot)
