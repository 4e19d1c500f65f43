"""Sorts and top-k."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from dtensor_dialect import axes as ax
from dtensor_dialect.sharding import Shape

from ...planners.cost import Transfer
from ...planners.factors import Dims
from ...planners.window import ceil_div
from ..graph import COPY, Node, Region, Value
from .book import RuleBook, rules_for, table_for
from .rule import Choice, Rule


def _sort_dim(node: Node) -> int:
    return int(node.attributes.get("dimension", -1)) % len(node.operands[0].shape)


def _others(node: Node, dim: int, split_operands: bool) -> tuple[Shape, tuple[Dims, ...], tuple[Dims, ...]]:
    """A factor for each dimension. That of `dim` is only in the operands, or in nothing."""
    table, operands = table_for(node), len(node.operands)
    for d, size in enumerate(node.operands[0].shape):
        tensors = operands + len(node.results)
        if d == dim:
            tensors = operands if split_operands else 0
        table.add(size, *((t, d) for t in range(tensors) if (node.operands + node.results)[t].shape))
    return table.split(operands)


@rules_for("sort", "dimension")
def sort(node: Node) -> list[Rule]:
    """The other dimensions. A sharded sort dimension moves onto another, or is gathered; if only the first k elements
    are used, each device sends just its own first k."""
    return [Rule(*_others(node, _sort_dim(node), False), whole=frozenset([_sort_dim(node)]))]


@dataclass(frozen=True, eq=False, kw_only=True)
class TournamentRule(Rule):
    """Each device finds its own first k along `dim`, and all devices find the first k of those."""

    dim: int
    k: int

    def traffic(self, node: Node, choice: Choice) -> list[Transfer]:
        axes = choice.axes[self.dim]
        sent = min(self.k, ceil_div(self.sizes[self.dim], ax.count(axes)))
        sizes = (v.tensor.shard_bytes(s) // self.k * sent for v, s in zip(node.results, choice.results))
        return [Transfer("all_gather", axes, size) for size in sizes if axes]


class CutSortRule(TournamentRule):
    """Of a sort whose results were shortened to the first k elements."""


class TopKRule(TournamentRule):
    pass


def cut_sorts(body: Region, book: RuleBook) -> None:
    """Shortens the results of each sort of which only the first elements are used."""
    if not any(node.name == "stablehlo.sort" for node in body.walk()):
        return
    users: dict[Value, list[Node | None]] = defaultdict(list)
    for region in (body, *(region for node in body.walk() for region in node.regions)):
        for value in region.results:
            users[value].append(None)
        for node in region.nodes:
            for value in node.operands:
                users[value].append(node)

    def slices(value: Value) -> list[tuple[Value, Node | None]]:
        """The users of a sorted value, looking through constraints."""
        copies = [user.results[0] for user in users[value] if user and user.name == COPY]
        direct = [(value, user) for user in users[value] if not user or user.name != COPY]
        return direct + [(value, user) for copy in copies for _, user in slices(copy)]

    for node in list(body.walk()):
        if node.name != "stablehlo.sort" or 0 in node.operands[0].shape:
            continue
        uses, dim = [use for value in node.results for use in slices(value)], _sort_dim(node)
        cuts = [(value, user) for value, user in uses if user and user.name == "stablehlo.slice"]
        k = max((user.attributes["limit_indices"][dim] for _, user in cuts), default=0)
        if len(cuts) < len(uses) or not 0 < k < node.operands[0].shape[dim]:
            continue
        for value in node.results:
            value.tensor = value.tensor.with_shape((*value.shape[:dim], k, *value.shape[dim + 1 :]))
            value.shape, value.sharding, value.bound = value.tensor.shape, value.sharding.with_dim(dim, ()), False
        node.rules = book.shared(node, [CutSortRule(*_others(node, dim, True), dim=dim, k=k)])
        for value, user in cuts:
            if 0 not in user.results[0].shape:
                user.operands = [value]
                user.rules = book.for_node(user)
        for copy in (user for value in node.results for user in users[value] if user and user.name == COPY):
            copy.operands = copy.results  # Nothing uses it any more, and it must not advise the shorter results.


@rules_for("chlo.top_k mhlo.topk @TopK @mhlo.topk", None)
def top_k(node: Node) -> list[Rule]:
    """Any dimension. Along the last one each device sends only its own k largest; ties go to the lower index."""
    if len(node.operands) != 1 or len(node.results) != 2 or not node.results[0].shape or 0 in node.results[0].shape:
        return []
    dim, k = len(node.results[0].shape) - 1, node.results[0].shape[-1]
    settings = [node.attributes, *map(node.attributes.get, ("mhlo.attributes", "mhlo.backend_config"))]
    if any(isinstance(some, Mapping) and not some.get("largest", True) for some in settings):
        return []
    whole = frozenset(() if node.operands[0].tensor.dtype.has_zero else [dim])  # Padding needs a sign, to be least.
    return [TopKRule(*_others(node, dim, True), whole=whole, dim=dim, k=k)]


@rules_for("@ApproxTopK", None)
def approximate_top_k(node: Node) -> list[Rule]:
    """The other dimensions. A sharded searched dimension moves onto another, or is gathered."""
    dim = node.attributes["mhlo.backend_config"]["reduction_dim"]
    return [Rule(*_others(node, dim, False), whole=frozenset([dim]))]
