"""The local ops of a plan, in TensorFlow's dialect."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from dtensor_dialect import axes as ax
from dtensor_dialect import ops
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.attributes import int_attr
from dtensor_dialect.axes import Axes
from dtensor_dialect.mesh import Mesh

from ...emit.local import Index, LocalOps, Scalar, element_of, shape_of
from ...emit.tensorflow import TfOps


class TfLocalOps(LocalOps):
    """Builds before `anchor`. Indices are i64 scalars, and masks have size 1 where they do not vary."""

    def __init__(self, mesh: Mesh, tf: TfOps, anchor: ir.Operation, on_tpu: bool) -> None:
        tf.before(anchor)
        super().__init__(mesh, tf.ip, tf.loc)
        self._tf, self._on_tpu = tf, on_tpu

    def lookup(self, axes: Axes, column: Sequence[int]) -> Index:
        if len(set(column)) == 1:
            return int(column[0])
        tf, ids = self._tf, list(self.mesh.ids)
        table = np.zeros(max(ids) + 1, np.int64)
        table[ids] = np.array(column)[ax.coordinates(axes, self.mesh.size)]
        device = tf.shared(self.mesh, lambda: ops.device_id(self.mesh, loc=self.loc, ip=self.ip))
        return tf.shared((device, table.tobytes()), lambda: tf.take(tf.constant(table, np.int64), device))

    def _index(self, index: Index) -> ir.Value:
        return self._tf.constant(index, np.int64) if isinstance(index, int) else index

    def _vector(self, indices: Sequence[Index]) -> ir.Value:
        if all(isinstance(index, int) for index in indices):
            return self._tf.constant(indices, np.int64)
        return self._tf.op("Pack", [len(indices)], self._tf.i64, *map(self._index, indices), axis=int_attr(0))

    def fill(self, shape: Sequence[int], element: ir.Type, value: Scalar) -> ir.Value:
        return self._tf.fill(shape, element, value)

    def reshape(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self._tf.reshape(x, shape)

    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        return self._tf.transpose(x, order)

    def broadcast(self, x: ir.Value, shape: Sequence[int], dims: Sequence[int]) -> ir.Value:
        if dims:
            x = self.reshape(x, [size if d in dims else 1 for d, size in enumerate(shape)])
        return self._tf.op("BroadcastTo", shape, element_of(x), x, self._vector(shape))

    def pad(self, x: ir.Value, low: Sequence[int], high: Sequence[int]) -> ir.Value:
        if not any((*low, *high)):
            return x
        shape = [a + size + b for a, size, b in zip(low, shape_of(x), high)]
        return self._tf.op("Pad", shape, element_of(x), x, self._tf.constant(list(zip(low, high)), np.int64))

    def block(self, x: ir.Value, starts: Sequence[Index], shape: Sequence[int]) -> ir.Value:
        return x if shape_of(x) == tuple(shape) else self._tf.block(x, self._vector(starts), shape)

    def update(self, x: ir.Value, block: ir.Value, starts: Sequence[Index]) -> ir.Value:
        return block if x.type == block.type else self._tf.update(x, block, self._vector(starts), self._on_tpu)

    def within(self, shape: Sequence[int], bounds: Mapping[int, tuple[Index, Index]]) -> ir.Value | None:
        tf, i1, mask = self._tf, ir.IntegerType.get_signless(1), None
        for dim, (low, high) in bounds.items():
            tests = [("GreaterEqual", low)] if not isinstance(low, int) or low > 0 else []
            tests += [("Less", high)] if not isinstance(high, int) or high < shape[dim] else []
            for name, bound in tests:
                line = tf.op("Range", [shape[dim]], tf.i64, *map(self._index, (0, shape[dim], 1)))
                line = tf.to(name, i1, line, self._index(bound))
                line = self.reshape(line, [size if d == dim else 1 for d, size in enumerate(shape)])
                if mask is not None:
                    line = tf.op("LogicalAnd", list(map(max, shape_of(mask), shape_of(line))), i1, mask, line)
                mask = line
        return mask

    def select(self, mask: ir.Value | None, x: ir.Value, otherwise: ir.Value) -> ir.Value:
        return x if mask is None else self._tf.typed("SelectV2", x.type, [mask, x, otherwise])
