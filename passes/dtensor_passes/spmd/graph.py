"""The program as the partitioner sees it: calls inlined, tuples flattened, shapes global.

The graph carries MLIR's ops and types for the emitters, but never looks into them: what it needs is plain data.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Shape, Sharding

from ..planners.dtypes import Dtype

if TYPE_CHECKING:
    from dtensor_dialect._jaxlib import ir

    from .read.annotations import Annotations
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
    _sizes: dict[tuple[Axes, ...], int] = field(default_factory=dict)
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
        found = self._sizes.get(sharding.dims)
        if found is None:
            found = self._sizes[sharding.dims] = math.prod(sharding.shard_shape(self.shape)) * self.itemsize
        return found


class Value:
    """A global tensor. If it is `bound`, the user wrote its `sharding`; otherwise that is propagation's advice."""

    __slots__ = ("bound", "depth", "node", "open", "shape", "sharding", "tensor", "uniform", "users")

    def __init__(self, tensor: Tensor, sharding: Sharding, node: Node | None = None) -> None:
        self.tensor, self.shape, self.sharding, self.node = tensor, tensor.shape, sharding, node
        self.bound = False
        self.open: frozenset[int] | None = None
        """The dimensions that propagation may split further; None for all."""
        self.depth = 0
        """Positive if each device can build any part of it alone: the length of the chain of ops that does so."""
        self.uniform: tuple[int, ...] = ()
        """The dimensions along which all its elements are the same."""
        self.users: list[Node] = []
        """The last one first."""

    def unbound(self) -> Value:
        """A value like this one, for which the sharding is only advice."""
        twin = Value(self.tensor, self.sharding, self.node)
        twin.uniform, twin.users = self.uniform, [self.node] if self.node else []
        return twin

    def bind(self, sharding: Sharding, open_dims: frozenset[int] = frozenset()) -> None:
        self.sharding, self.bound, self.open = sharding, True, open_dims


class Pin(NamedTuple):
    """A choice that auto-sharding made: which of the op's rules, and the axes of its factors as a sharding's dims."""

    rule: int
    factors: Sharding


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
        "pin",
        "position",
        "reducers",
        "regions",
        "results",
        "rules",
        "trips",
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
        self.pin: Pin | None = None
        self.trips: int | None = None
        """Of a loop, if that is known."""
        self.position = 0

    @property
    def is_result(self) -> bool:
        """Whether the node returns a value from the function."""
        return self.name == "function" or (self.name == COPY and self.op.name == "func.return")

    @property
    def manual(self) -> Axes:
        return max((v.sharding.manual for v in (*self.operands, *self.results)), key=len, default=())

    @property
    def label(self) -> str:
        if self.op.name == "stablehlo.custom_call":
            return f"custom call {self.op.attributes['call_target_name']}"
        if self.op.name == "sdy.manual_computation" and "dtensor.pipeline" in self.op.attributes:
            return "pipeline"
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


@dataclass(frozen=True)
class Graph:
    """One entry function. `function` stands for its caller, who uses its results."""

    name: str
    function: Node
    body: Region
    names: Annotations
    by_shardy: bool
    donated: frozenset[Value]
    module: ir.Operation
    """The working copy of the module, which owns the nodes' ops."""

    @property
    def devices(self) -> int:
        return self.names.devices

    def release(self) -> None:
        """Breaks the cycles between nodes and values, so that the graph and its module are freed as soon as they go."""
        for node in list(self.body.walk()):
            node.operands, node.results, node.regions = [], [], ()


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
