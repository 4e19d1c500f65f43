"""The program as the partitioner sees it: calls inlined, tuples flattened, shapes global.

A graph is plain data, and can be planned without MLIR. A node that was read from a module has the number of its op in
that module's `Originals`, which only materialising needs. `build.py` makes nodes that have no such op.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from dtensor_dialect.axes import Axes
from dtensor_dialect.errors import Error
from dtensor_dialect.quoting import quote
from dtensor_dialect.sharding import Shape, Sharding

from ..planners.dtypes import Dtype

if TYPE_CHECKING:
    from .axis_names import AxisNames
    from .rules.rule import Rule

_NO_ATTRIBUTES: Mapping[str, Any] = MappingProxyType({})
_MAX_REBUILD_DEPTH = 24

COPY = "copy"
"""The name of the node that stands for a sharding constraint."""


class Tensor:
    """A type. `Tensor.of` gives one object for each, so tensors compare by identity. A token counts as a scalar."""

    __slots__ = ("__weakref__", "_sizes", "dtype", "is_token", "itemsize", "shape")

    def __init__(self, shape: Shape, dtype: Dtype) -> None:
        self.shape, self.dtype, self.itemsize, self.is_token = shape, dtype, dtype.itemsize, dtype.kind == "token"
        self._sizes: dict[tuple[Axes, ...], int] = {}

    @staticmethod
    def of(shape: Shape, dtype: Dtype) -> Tensor:
        with _TENSORS_LOCK:
            return _TENSORS.get((shape, dtype)) or _TENSORS.setdefault((shape, dtype), Tensor(shape, dtype))

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def with_shape(self, shape: Shape) -> Tensor:
        return self if shape == self.shape else Tensor.of(shape, self.dtype)

    def shard_bytes(self, sharding: Sharding) -> int:
        found = self._sizes.get(sharding.dims)
        if found is None:
            found = self._sizes[sharding.dims] = math.prod(sharding.shard_shape(self.shape)) * self.itemsize
        return found

    def __str__(self) -> str:
        return self.dtype.name if self.is_token else f"{self.dtype.name}[{','.join(map(str, self.shape))}]"


_TENSORS = weakref.WeakValueDictionary[tuple[Shape, Dtype], Tensor]()
_TENSORS_LOCK = threading.Lock()


class Value:
    """A global tensor. If it is `bound`, the user wrote its `sharding`; otherwise that is propagation's advice."""

    __slots__ = ("bound", "depth", "node", "on_host", "open", "shape", "sharding", "tensor", "uniform", "users")

    def __init__(self, tensor: Tensor, sharding: Sharding, node: Node | None = None) -> None:
        self.tensor, self.shape, self.sharding, self.node = tensor, tensor.shape, sharding, node
        self.bound = False
        self.open: frozenset[int] | None = None
        """The dimensions that propagation may split further; None for all."""
        self.depth = 0
        """Positive if each device can build any part of it alone: the length of the chain of ops that does so."""
        self.uniform: tuple[int, ...] = ()
        """The dimensions along which all its elements are the same."""
        self.on_host = False
        """Whether it lies in the host's memory. That is found when the graph is planned."""
        self.users: list[Node] = []
        """The last one first."""

    def unbound(self) -> Value:
        """A value like this one, for which the sharding is only advice."""
        twin = Value(self.tensor, self.sharding, self.node)
        twin.uniform, twin.on_host, twin.users = self.uniform, self.on_host, [self.node] if self.node else []
        return twin

    def bind(self, sharding: Sharding, open_dims: frozenset[int] = frozenset()) -> None:
        self.sharding, self.bound, self.open = sharding, True, open_dims


class Source(NamedTuple):
    """An op of the input."""

    number: int
    """Its index in the module's `Originals`."""
    name: str
    attributes: Mapping[str, Any]
    locate: weakref.WeakMethod[Callable[[int], str | None]] | None = None
    """Asks the `Originals`, while they exist, for an op's location. That is slow, and only messages need it."""

    @property
    def location(self) -> str | None:
        ask = self.locate and self.locate()
        return ask(self.number) if ask else self.attributes.get("$location")


class Node:
    """An op, and in `rules` the ways to partition it.

    Its per-device form is a copy of `source` with the attributes in `edits`. A node that `is_built` is made from its
    name and `edits` alone, and takes only its location from `source`.
    """

    __slots__ = (
        "annotations",
        "attributes",
        "calls",
        "edits",
        "is_built",
        "name",
        "operands",
        "owner",
        "position",
        "reducers",
        "regions",
        "results",
        "rules",
        "source",
        "trips",
    )

    def __init__(self, name: str, source: Source | None, operands: list[Value]) -> None:
        self.name, self.source, self.operands = name, source, operands
        self.attributes = source.attributes if source else _NO_ATTRIBUTES
        """As plain data, with the `edits`."""
        self.edits, self.is_built = _NO_ATTRIBUTES, source is None
        self.results: list[Value] = []
        self.regions: tuple[Region, ...] = ()
        self.rules: tuple[Rule, ...] = ()
        self.reducers: tuple[str | None, ...] = ()
        """For each result of a combiner region, the reduction that it is, if that is known."""
        self.annotations: tuple[str, ...] = ()
        """The attributes of `source` that the per-device op must not have."""
        self.calls: tuple[Source, ...] = ()
        """The inlined calls around it, innermost first."""
        self.owner: int | None = None
        self.trips: int | None = None
        """Of a loop, if that is known."""
        self.position = 0

    def __copy__(self) -> Node:
        """Several times as fast as the default."""
        new = Node.__new__(Node)
        for name in Node.__slots__:
            setattr(new, name, getattr(self, name))
        return new

    @property
    def op_name(self) -> str:
        """The op's name in the input, such as `sdy.sharding_constraint` for a `COPY`."""
        return self.name if self.is_built or self.source is None else self.source.name

    @property
    def location(self) -> str | None:
        """`file:line:col`, if that is known."""
        return self.source.location if self.source else None

    def error(self, message: str) -> Error:
        return Error(f"'{self.op_name}' op {message}", self.location)

    @property
    def is_result(self) -> bool:
        """Whether the node returns a value from the function."""
        if self.name != COPY:
            return self.name == "function"
        return "$is_result" in self.edits or self.op_name == "func.return"

    @property
    def manual(self) -> Axes:
        return max((v.sharding.manual for v in (*self.operands, *self.results)), key=len, default=())

    @property
    def diverges(self) -> Axes:
        """The axes along which devices may take different branches of a conditional, or leave a loop apart."""
        if not self.regions or self.trips is not None:
            return ()
        predicate = self.regions[0].results[0] if self.name == "stablehlo.while" else self.operands[0]
        return predicate.sharding.manual

    @property
    def label(self) -> str:
        if "$label" in self.edits:
            return str(self.edits["$label"])
        if self.op_name == "stablehlo.custom_call":
            return f"custom call {quote(self.attributes['call_target_name'])}"
        return self.name.partition(".")[2] or self.op_name.partition(".")[2] or self.name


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

    def regions(self) -> list[Region]:
        """This one, and all inside it."""
        return [self, *(region for node in self.walk() for region in node.regions)]


@dataclass(frozen=True)
class Graph:
    """One entry function. `function` stands for its caller, who uses its results."""

    name: str
    function: Node
    body: Region
    names: AxisNames
    by_shardy: bool
    donated: frozenset[Value]
    is_eager: bool = False
    """Whether its nodes are a framework's kernels, which run as they stand. They can be repeated, but not rewritten."""
    is_open: bool = False
    """Whether auto-sharding is to find its shardings, so that those which it has may be only advice."""

    @property
    def devices(self) -> int:
        return self.names.devices

    @functools.cached_property
    def has_unreduced(self) -> bool:
        """Whether an annotation says that some value is a pending sum."""
        values = itertools.chain(self.body.arguments, (value for node in self.body.walk() for value in node.results))
        return any(value.bound and value.sharding.partial for value in values)

    def release(self) -> None:
        """Breaks the cycles between nodes and values, so that the graph is freed as soon as it goes."""
        for node in list(self.body.walk()):
            node.operands, node.results, node.regions = [], [], ()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """The graph only grows, so Python's cycle collector would scan it again and again and find nothing."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def note_if_rebuilt(node: Node) -> None:
    """Sets the `depth` of the node's result, if each device can build any part of it alone."""
    if node.rules and node.rules[0].cheap and not node.results[0].sharding.partial:
        depth = 0
        for operand in node.operands if 0 not in node.results[0].shape else ():
            if not 0 < operand.depth < _MAX_REBUILD_DEPTH:
                return
            depth = max(depth, operand.depth)
        node.results[0].depth = depth + 1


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
