"""The program as the partitioner sees it: calls inlined, tuples flattened, shapes global.

The graph carries MLIR's ops and types for the emitters, but never looks into them: what it needs is plain data.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Shape, Sharding

from ..planners.dtypes import Dtype

if TYPE_CHECKING:
    from dtensor_dialect._jaxlib import ir

    from .rules.rule import Rule

_NO_ATTRIBUTES: Mapping[str, Any] = MappingProxyType({})

COPY = "copy"
"""The name of the node that stands for a sharding constraint."""


@dataclass(eq=False, slots=True)
class Tensor:
    """A type. A token counts as a scalar with no element type."""

    type: ir.Type
    shape: Shape
    element: ir.Type | None
    dtype: Dtype
    with_shape: Callable[[Shape], Tensor]
    """The tensor of the same element type and another shape."""
    itemsize: int = field(init=False)
    _shards: dict[Sharding, ir.Type] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.itemsize = self.dtype.itemsize

    def shard(self, sharding: Sharding) -> ir.Type:
        found = self._shards.get(sharding)
        if found is None:
            shape = sharding.shard_shape(self.shape)
            found = self._shards[sharding] = self.type if shape == self.shape else self.with_shape(shape).type
        return found

    def shard_bytes(self, sharding: Sharding) -> int:
        return math.prod(sharding.shard_shape(self.shape)) * self.itemsize


class Value:
    """A global tensor.

    `sharding` binds if the user wrote it, and is advice if propagation found it. `copies` are the
    per-device values that hold it so far.
    """

    __slots__ = (
        "bound",
        "cause",
        "copies",
        "depth",
        "fetched",
        "node",
        "open",
        "overruled",
        "shape",
        "sharding",
        "summed",
        "tensor",
        "users",
    )

    def __init__(self, tensor: Tensor, sharding: Sharding, node: Node | None = None) -> None:
        self.tensor, self.shape, self.sharding, self.node = tensor, tensor.shape, sharding, node
        self.bound = False
        self.open: frozenset[int] | None = None
        """The dimensions that propagation may split further; None for all."""
        self.depth = 0
        """Positive if each device can build any part of it alone: the length of the chain of ops that does so."""
        self.users: list[Node] = []
        self.copies: dict[Sharding, ir.Value] = {}
        self.cause: Node | None = None
        """The op that left it a pending reduction."""
        self.fetched = False
        """Whether it leads to a halo exchange, which is free if the value has not been sliced before it must be."""
        self.overruled = False
        """Whether its users are expected to take it as it is computed, and not as it is advised."""
        self.summed = False
        """Whether it only goes into a running sum of its loop, which may stay pending until the loop ends."""

    def bind(self, sharding: Sharding, open_dims: frozenset[int] = frozenset()) -> None:
        self.sharding, self.bound, self.open = sharding, True, open_dims


class Node:
    """An op. `op` is the one in the input; `rules` are the ways to partition it."""

    __slots__ = (
        "annotations",
        "attributes",
        "calls",
        "name",
        "op",
        "operands",
        "owner",
        "position",
        "reducers",
        "regions",
        "results",
        "rules",
    )

    def __init__(self, name: str, op: ir.Operation, operands: list[Value]) -> None:
        self.name, self.op, self.operands = name, op, operands
        self.attributes = _NO_ATTRIBUTES
        """Those of `op` as plain data, for a node that may have rules."""
        self.results: list[Value] = []
        self.regions: tuple[Region, ...] = ()
        self.rules: tuple[Rule, ...] = ()
        self.reducers: tuple[str | None, ...] = ()
        """For each result of a combiner region, the reduction that it is, if that is known."""
        self.annotations: tuple[str, ...] = ()
        """The attributes of `op` that the per-device op must not have."""
        self.calls: tuple[ir.Location, ...] = ()
        """Where the inlined calls around it were, innermost first."""
        self.owner: int | None = None
        self.position = 0

    @property
    def manual(self) -> Axes:
        return max((v.sharding.manual for v in (*self.operands, *self.results)), key=len, default=())

    @property
    def label(self) -> str:
        if self.op.name == "stablehlo.custom_call":
            return f"custom call {self.op.attributes['call_target_name']}"
        return self.name.partition(".")[2] or self.op.name.partition(".")[2]


@dataclass(slots=True)
class Region:
    arguments: list[Value]
    nodes: list[Node]
    results: list[Value]

    def walk(self) -> Iterator[Node]:
        """All nodes in program order, each before those in its regions."""
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()


def prune(body: Region, function: Node) -> None:
    """Drops the nodes that nothing needs, and records each value's users and each node's position."""

    def sweep(region: Region, parent: Node) -> None:
        for value in region.results:
            value.users.append(parent)
        kept = []
        for node in reversed(region.nodes):
            for result in node.results:
                if result.users:
                    break
            else:
                if _is_pure(node):
                    continue
            kept.append(node)
            for inner in node.regions:
                sweep(inner, node)
            for operand in node.operands:
                operand.users.append(node)
        region.nodes = kept[::-1]

    sweep(body, function)
    for position, node in enumerate(body.walk()):
        node.position = position
    function.position = 1 << 62


def _is_pure(node: Node) -> bool:
    if node.regions:
        return all(_is_pure(inner) for region in node.regions for inner in region.nodes)
    return bool(node.rules) and not node.rules[0].has_effects


_SAME_ELEMENTS = {COPY, *(f"stablehlo.{name}" for name in ("broadcast_in_dim", "reshape", "slice", "transpose"))}


def splat_of(value: Value) -> int | float | None:
    """The number that fills the whole tensor, if it is a real constant."""
    node = value.node
    while node is not None and value.depth and node.name in _SAME_ELEMENTS:
        node = node.operands[0].node
    return node.attributes.get("$splat") if node and node.name == "stablehlo.constant" else None
