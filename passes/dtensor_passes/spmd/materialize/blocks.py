"""Builds one block of a chain of ops, where a loop rather than the mesh splits a factor."""

from __future__ import annotations

import numpy as np

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.axes import Axis
from dtensor_dialect.sharding import Sharding

from ...emit.local import shape_of
from ..decide.choose import is_deferred, make_choice
from ..graph import Node, Value
from ..rules.rule import Choice
from .engine import Engine
from .ops import emit_op
from .site import Site


class Blocks:
    """The block's index is the coordinate along a made-up axis, so rules mask and offset as they do for a shard."""

    def __init__(self, engine: Engine, count: int, user: Node) -> None:
        self.engine, self.user, devices = engine, user, engine.names.devices
        self.axes = (Axis(devices, count, 0, np.zeros(devices, np.int64)),)
        self._sources: dict[tuple[Value, Sharding], ir.Value] = {}

    def dim(self, sharding: Sharding) -> int | None:
        return sharding.dims.index(self.axes) if self.axes in sharding.dims else None

    def whole(self, sharding: Sharding) -> Sharding:
        """The sharding of all blocks together."""
        partial = tuple(axis for axis in sharding.partial if axis not in self.axes)
        dims = tuple(() if axes == self.axes else axes for axes in sharding.dims)
        return sharding._replace(dims=dims).with_partial(partial, sharding.reduction)

    def choice(self, node: Node, sharding: Sharding, *, operand: int | None = None) -> Choice:
        """How the node runs if its result, or the given operand, has this sharding."""
        rule = node.rules[0]
        dims = rule.results[0] if operand is None else rule.operands[operand]
        return make_choice(node, rule, rule.project(dims, sharding, operand=operand is not None))

    def _rebuilds(self, value: Value, sharding: Sharding) -> Choice | None:
        if self.dim(sharding) is None or not is_deferred(value) or not value.node:
            return None
        rule = value.node.rules[0]
        simple = not rule.elastic and all(len(dim) == 1 for dim in rule.results[0])
        return self.choice(value.node, sharding) if simple and value.node.name != "stablehlo.reshape" else None

    def prepare(self, value: Value, sharding: Sharding) -> None:
        """Before the loop: gets whatever the value's blocks are cut from, or built from."""
        if choice := self._rebuilds(value, sharding):
            assert value.node
            for operand, needed in zip(value.node.operands, choice.operands):
                self.prepare(operand, needed)
        else:
            self._sources[value, sharding] = self.engine.get(value, self.whole(sharding), self.user)

    def block(self, value: Value, sharding: Sharding, built: dict[tuple[Value, Sharding], ir.Value]) -> ir.Value:
        """The current block of a prepared value. `built` has those that exist already."""
        if (value, sharding) not in built:
            if choice := self._rebuilds(value, sharding):
                assert value.node
                return self.build(value.node, choice, built)
            x, dim = self._sources[value, sharding], self.dim(sharding)
            built[value, sharding] = x if dim is None else self._cut(x, dim)
        return built[value, sharding]

    def _cut(self, x: ir.Value, dim: int) -> ir.Value:
        """A block that overhangs `x` is cut further back and then shifted, which spares a padded copy of all of `x`."""
        b, count, size = self.engine.b, self.axes[0].size, shape_of(x)[dim]
        length = -(-size // count)
        shape = [length if d == dim else n for d, n in enumerate(shape_of(x))]
        starts = [min(i * length, size - length) for i in range(count)]
        for column in (starts, [i * length - start for i, start in enumerate(starts)]):
            x = b.resize(x, [max(n, length + column[-1]) if d == dim else n for d, n in enumerate(shape_of(x))])
            x = b.block(x, [b.lookup(self.axes, column) if d == dim else 0 for d in range(len(shape))], shape)
        return x

    def build(self, node: Node, choice: Choice, built: dict[tuple[Value, Sharding], ir.Value]) -> ir.Value:
        operands = [self.block(value, sharding, built) for value, sharding in zip(node.operands, choice.operands)]
        (x,) = emit_op(Site(self.engine.b, self.engine.names, node, choice, operands))
        built[node.results[0], choice.results[0]] = x
        return x
