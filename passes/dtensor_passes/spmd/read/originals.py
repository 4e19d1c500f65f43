"""The MLIR that a graph was read from, and that its per-device program is made of."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import describe_location
from dtensor_dialect.sharding import Sharding

from ..graph import Graph, Node, Source, Tensor
from .op_attributes import AttributeDecoder


class Originals:
    """Holds the ops that nodes refer to by number. For a graph that was built and not read, `module` is empty."""

    def __init__(self, module: ir.Operation) -> None:
        self.module = module
        """The working copy, which owns the ops."""
        self._ops: list[ir.Operation] = []
        self._decoder = AttributeDecoder()
        self._locate = weakref.WeakMethod[Callable[[int], str | None]](self._describe_location)
        self._shards: dict[tuple[Tensor, Sharding], ir.Type] = {}
        self._elements: dict[str, ir.Type] = {}

    def add(self, op: ir.Operation) -> Source:
        self._ops.append(op)
        name = op.name
        return Source(len(self._ops) - 1, name, self._decoder.decode(op, name), self._locate)

    def _describe_location(self, number: int) -> str | None:
        return describe_location(self._ops[number].location)

    def op(self, node: Node) -> ir.Operation:
        """The op that a node which is not built stands for."""
        assert node.source is not None and not node.is_built
        return self._ops[node.source.number]

    def location(self, node: Node) -> ir.Location:
        return (self._ops[node.source.number] if node.source else self.module).location

    def locations(self, node: Node) -> list[ir.Location]:
        """The node's own, and those of the inlined calls around it."""
        return [self.location(node), *(self._ops[call.number].location for call in node.calls)]

    def argument_locations(self, graph: Graph) -> list[ir.Location]:
        if graph.function.is_built:
            return [self.location(graph.function)] * len(graph.body.arguments)
        return [argument.location for argument in self.op(graph.function).regions[0].blocks[0].arguments]

    def element(self, tensor: Tensor) -> ir.Type:
        name = tensor.dtype.name
        if name not in self._elements:
            self._elements[name] = ir.Type.parse(name, self.module.context)
        return self._elements[name]

    def type(self, tensor: Tensor) -> ir.Type:
        element = self.element(tensor)
        if tensor.is_token:
            return element
        return ir.RankedTensorType.get(list(tensor.shape), element, loc=self.module.location)

    def shard(self, tensor: Tensor, sharding: Sharding) -> ir.Type:
        """The type of one device's part."""
        found = self._shards.get((tensor, sharding))
        if found is None:
            found = self._shards[tensor, sharding] = self.type(tensor.with_shape(sharding.shard_shape(tensor.shape)))
        return found
