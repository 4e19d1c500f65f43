"""Replaces some nodes of a graph, and leaves the others as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Shape

from ..build import GraphBuilder
from ..graph import Graph, Node, Region, Value, note_if_rebuilt, prune
from ..read.propagate import propagate
from ..read.uniform import find_uniform_dims
from ..rules import RuleBook
from ..rules.splice import Piece, splice_rule
from ..uses import defined_by


class Editor(GraphBuilder):
    """A rewrite fills `edits`. Each is called where its node stands, and builds what takes the node's place."""

    def __init__(self, graph: Graph, book: RuleBook) -> None:
        super().__init__(graph.names, book)
        self.body, self.function, self.is_open = graph.body, graph.function, graph.is_open
        self.walked = list(self.body.walk())
        """All nodes, as they were after the last `apply`."""
        self.edits: dict[Node, Callable[[], object]] = {}
        self._successors: dict[Value, Value] = {}

    def get(self, value: Value) -> Value:
        """What stands for an old value now."""
        return self._successors.get(value, value)

    def replace(self, old: Value, new: Value) -> None:
        """Later nodes use `new`, which is annotated as `old` was."""
        is_met = not old.bound or (new.bound and new.sharding == old.sharding)
        self._successors[old] = new if is_met else self.constrain(new, old.sharding)

    def keep(self, node: Node) -> None:
        node.operands = list(map(self.get, node.operands))
        self.nodes.append(node)
        for region in node.regions:
            self._edit(region)

    def are_untouched(self, nodes: Iterable[Node]) -> bool:
        return self.edits.keys().isdisjoint(nodes)

    def apply(self) -> None:
        if not self.edits:
            return
        self._edit(self.body)
        propagate(self.body, self._unadvised)
        for value in (*self.body.arguments, *defined_by(self.body.nodes)):
            value.users = []
        prune(self.body, self.function)
        self.walked, self.edits, self._successors, self._unadvised = list(self.body.walk()), {}, {}, set()
        find_uniform_dims(self.walked)

    def splice(self, operands: Sequence[Value], pieces: Sequence[Piece], shape: Shape, disjoint: bool = True) -> Value:
        """Boxes of the operands, placed in a tensor of this shape. Its other elements may hold anything."""
        (result,) = self.node("splice", operands, [operands[0].tensor.with_shape(shape)], rules=())
        assert result.node
        result.node.rules = self.book.shared(result.node, splice_rule(result.node, pieces, disjoint=disjoint))
        note_if_rebuilt(result.node)
        return result

    def take(self, x: Value, indices: Value) -> Value:
        """Along the last dimension of the indices. Those before it are batch dimensions, which `x` starts with."""
        dim, rank = len(indices.shape) - 1, len(x.shape)
        numbers = {
            "offset_dims": tuple(range(dim + 1, rank)),
            "collapsed_slice_dims": (dim,),
            "operand_batching_dims": tuple(range(dim)),
            "start_indices_batching_dims": tuple(range(dim)),
            "start_index_map": (dim,),
            "index_vector_dim": dim + 1,
        }
        tensor, sizes = x.tensor.with_shape(indices.shape + x.shape[dim + 1 :]), (1,) * (dim + 1) + x.shape[dim + 1 :]
        return self.op("gather", tensor, x, indices, dimension_numbers=numbers, slice_sizes=sizes)

    def brought_inside(self, value: Value, values: dict[Value, Value], enter: Callable[[Value], Value]) -> None:
        """Adds an input of a manual region to `values`. One that comes from constants alone is built there again."""
        if value in values:
            return
        if value.depth and value.node:
            for operand in value.node.operands:
                self.brought_inside(operand, values, enter)
            self.inline([value.node], values)
        else:
            values[value] = enter(value)

    def _edit(self, region: Region) -> None:
        with self.at([]):
            for node in region.nodes:
                if edit := self.edits.get(node):
                    self.cause, self.manual = node, node.manual
                    edit()
                else:
                    self.keep(node)
            region.nodes, region.results = self.nodes, list(map(self.get, region.results))


def advised(value: Value, dim: int, axes: Axes) -> Value:
    """Edits the value, so that these axes split this dimension."""
    rest = value.sharding._replace(dims=tuple(tuple(a for a in own if a not in axes) for own in value.sharding.dims))
    if ax.independent(rest.with_dim(dim, axes).axes):
        value.sharding = rest.with_dim(dim, axes)
    return value
