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
from .book import RuleBook, by_dimension, rules_for
from .rule import Choice, Rule
from .splice import Piece, SpliceRule, splice_rule

_REVERSE = "stablehlo.reverse"
_Users = Mapping[Value, list[Node | None]]
"""None stands for the region that returns the value."""


def _sort_dim(node: Node) -> int:
    return int(node.attributes.get("dimension", -1)) % len(node.operands[0].shape)


def _others(node: Node, dim: int, split_operands: bool) -> tuple[Shape, tuple[Dims, ...], tuple[Dims, ...]]:
    """A factor for each dimension. That of `dim` is only in the operands, or in nothing."""
    having = len(node.operands) if split_operands else 0
    return by_dimension(node, node.operands[0].shape, lambda tensor, d: d != dim or tensor < having)


@rules_for("sort", "dimension")
def sort(node: Node) -> list[Rule]:
    """The other dimensions. A sharded sort dimension moves onto another, or is gathered; if only k elements at its ends
    are used, each device sends just its own k. That holds for a descending sort too."""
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


@dataclass(frozen=True, eq=False, kw_only=True)
class CutSortRule(TournamentRule):
    """Of a sort whose results were shortened to k elements."""

    last: int
    """How many of them are the last ones. The others are the first."""
    reverses: bool
    """Whether the operands are reversed along `dim` before they are sorted."""


class TopKRule(TournamentRule):
    pass


def cut_sorts(body: Region, book: RuleBook) -> None:
    """Shortens the results of each sort of which only some first and last elements are used."""
    sorts = [node for node in body.walk() if node.name == "stablehlo.sort" and 0 not in node.operands[0].shape]
    users = _users_in(body) if sorts else {}
    for node in sorts:
        dim = _sort_dim(node)
        size, flipped = node.operands[0].shape[dim], _sorted_values(node, dim, users)
        cuts = [(v, user) for v in flipped for user in users[v] if not user or flipped.keys().isdisjoint(user.results)]
        if any(user is None or not user.rules for _, user in cuts):
            continue
        readers = [(value, user) for value, user in cuts if user and 0 not in user.results[0].shape]
        spans = [(flipped[value], span) for value, user in readers for span in _spans(value, user, dim)]
        gap = _widest_gap([_mirrored(span, size) if is_flipped else span for is_flipped, span in spans], size)
        if not 0 < (k := size - len(gap)) < size:
            continue
        for value in flipped:
            value.tensor = value.tensor.with_shape((*value.shape[:dim], k, *value.shape[dim + 1 :]))
            value.shape, value.sharding = value.tensor.shape, value.sharding.with_dim(dim, ())
            value.bound, value.open = False, None
            if value.node and value.node is not node:
                value.node.rules = book.for_node(value.node)
        sources = [value.node for value in node.operands if value.node and not value.bound]
        reverses = [(s.name, s.attributes.get("dimensions")) for s in sources] == [(_REVERSE, (dim,))] * len(
            node.operands
        )
        if reverses:
            node.operands = [source.operands[0] for source in sources]
        even = frozenset([dim] if gap.start and gap.stop < size else ())  # Padding would have to go between the ends.
        rule = CutSortRule(*_others(node, dim, True), even=even, dim=dim, k=k, last=size - gap.stop, reverses=reverses)
        node.rules = book.shared(node, [rule])
        dropped = {value: _mirrored(gap, size) if is_flipped else gap for value, is_flipped in flipped.items()}
        for user in dict.fromkeys(user for _, user in readers):
            _read_shortened(user, dim, dropped, book)


def _users_in(body: Region) -> _Users:
    """`Value.users` is not set while a graph is still being made."""
    users = defaultdict[Value, list[Node | None]](list)
    for region in body.regions():
        for value in region.results:
            users[value].append(None)
        for node in region.nodes:
            for value in node.operands:
                users[value].append(node)
    return users


def _sorted_values(sort: Node, dim: int, users: _Users) -> dict[Value, bool]:
    """The sort's results, their reversals and what unary ops make of them, each with whether it runs backward."""
    waiting, found = [(value, False) for value in sort.results], {}
    while waiting:
        value, is_flipped = waiting.pop(0)
        found[value] = is_flipped
        for user in users[value]:
            if user and (user.name in (COPY, _REVERSE) or _is_unary(user)):
                flips = user.name == _REVERSE and dim in user.attributes["dimensions"]
                waiting.append((user.results[0], is_flipped != flips))
    return found


def _is_unary(node: Node) -> bool:
    rule = node.rules[0] if node.rules else None
    is_pointwise = type(rule) is Rule and rule.cheap and rule.operands == rule.results
    return is_pointwise and node.operands[0].shape == node.results[0].shape


def _spans(value: Value, user: Node, dim: int) -> list[range]:
    """The stretch along `dim` of each part of the value that the op reads."""
    if not isinstance(rule := user.rules[0], SpliceRule):
        return [range(value.shape[dim])]
    spans = [piece.spans[dim] for piece in rule.pieces if user.operands[piece.operand] is value]
    return [range(span.start, span.start + (span.length - 1) * span.stride + 1) for span in spans]


def _mirrored(span: range, size: int) -> range:
    return range(size - span.stop, size - span.start)


def _widest_gap(spans: list[range], size: int) -> range:
    starts = [0, *(span.stop for span in spans)]
    gaps = (range(start, min([size, *(span.start for span in spans if span.stop > start)])) for start in starts)
    return max(gaps, key=len)


def _read_shortened(user: Node, dim: int, dropped: Mapping[Value, range], book: RuleBook) -> None:
    """Gives a splice the rule for operands that have lost these elements along `dim`."""
    rule, pieces = user.rules[0], []
    assert isinstance(rule, SpliceRule)
    for operand, spans in rule.pieces:
        span, gap = spans[dim], dropped.get(user.operands[operand], range(0))
        span = span._replace(start=span.start - len(gap)) if span.start >= gap.stop else span
        pieces.append(Piece(operand, (*spans[:dim], span, *spans[dim + 1 :])))
    if tuple(pieces) != rule.pieces:
        user.name = "splice"
    user.rules = book.shared(user, splice_rule(user, pieces, disjoint=rule.disjoint))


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
