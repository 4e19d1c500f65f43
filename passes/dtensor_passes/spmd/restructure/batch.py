"""Follows the batch: a factor that runs through some nodes untouched, until it is summed away.

Each node then runs on a part of the batch in one of four ways:

    it has a cut       it computes the part's own rows of its results
    it makes a term    it has a cut but its results have no rows: it computes the part's term of a sum
    it is a meeting    it needs the rows of several parts at once, so it cannot run on one
    it is none         each part computes all of it

A maximum, a minimum, an `any` or an `all` over the batch counts as a sum too, with another way to join its terms.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from dtensor_dialect.sharding import Shape

from ...planners.factors import Dims
from ..graph import Node, Value
from ..rules.convolution import ConvolutionRule
from ..rules.dynamic import DynamicUpdateRule
from ..rules.rule import Rule, can_contract
from ..rules.splice import SpliceRule
from ..rules.window import RunningRule
from ..uses import Carry, carries, defined_by, moved_operands, only_carries, steering, with_inner
from .facts import only_copies

_PICKING = ("stablehlo.gather", "stablehlo.dynamic_slice")
_NEVER_CUT = {"stablehlo.broadcast", "stablehlo.rng", "stablehlo.rng_bit_generator"}
_NEVER_CUT |= {"chlo.ragged_dot", "mhlo.ragged_dot"}
"""Ops that need more than a smaller shape to compute some rows."""
JOINS = {"Add": "add", "Max": "maximum", "Min": "minimum", "Any": "or", "All": "and"}
"""For each reduction that may be cut into terms, the op that joins two of them."""

Terms: TypeAlias = dict[Value, str]
"""Values of which a part computes one term, each with its reduction."""


class Rows(NamedTuple):
    """Where a tensor has the batch. `dim` may merge it with other dimensions, of which `inner` elements are minor."""

    dim: int
    inner: int = 1


class Cut(NamedTuple):
    """How an op runs on a part: which of its factors has the batch, and where its tensors have that."""

    factor: int
    operands: tuple[Rows | None, ...]
    results: tuple[Rows | None, ...]

    @property
    def is_term(self) -> bool:
        return not any(self.results)


@dataclass(frozen=True)
class Batch:
    size: int
    rows: dict[Value, Rows] = field(default_factory=dict)
    """For the seeds and the values that the nodes define. Other inputs, and constants, are cut anew for each use."""
    cuts: dict[Node, Cut] = field(default_factory=dict)
    """A node that is not here runs whole, and those of its results that have rows are cut afterwards."""
    meetings: dict[Node, None] = field(default_factory=dict)
    """In the order in which they were found."""

    def touches(self, node: Node) -> bool:
        """Whether the node, or one in its regions, works on rows."""
        return any(inner in self.cuts for inner in with_inner([node])) or any(x in self.rows for x in node.results)


class Follower:
    """Follows batches through these nodes and their regions, forward and backward."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._own = {value for value in defined_by(nodes) if not value.depth}
        self._carries: dict[Value, list[tuple[Node, Carry]]] = defaultdict(list)
        self._places: dict[Value, list[tuple[Node, int]]] = defaultdict(list)
        """Each node that has the value as its `t`th tensor, counting operands first."""
        for node in with_inner(nodes):
            for carry in carries(node):
                for value in carry.sources + carry.targets:
                    self._carries[value].append((node, carry))
            for t, value in enumerate(node.operands + node.results) if not only_carries(node) else ():
                self._places[value].append((node, t))

    def follow(self, seeds: Mapping[Value, Rows], size: int) -> Batch:
        """`seeds` have a batch of `size` rows. They may be inputs of the nodes."""
        batch, pending = Batch(size, dict(seeds)), list(seeds)

        def spread(node: Node, places: Iterable[tuple[Value, Rows | None]]) -> bool:
            wanted = [(value, rows) for value, rows in places if rows and (value in self._own or value in seeds)]
            fresh = {value: rows for value, rows in wanted if value not in batch.rows}
            if any(batch.rows.get(value, fresh.get(value)) != rows for value, rows in wanted):
                batch.meetings[node] = None
                return False
            batch.rows.update(fresh)
            pending.extend(fresh)
            return True

        while pending:
            rows = batch.rows[value := pending.pop()]
            for node, carry in self._carries.get(value, ()):
                spread(node, [(other, rows) for other in carry.sources + carry.targets])
            for node, t in self._places.get(value, ()):
                cut = cut_of(node, t, rows, size)
                if node in batch.meetings or (cut is None and t >= len(node.operands) and node not in batch.cuts):
                    continue
                if cut is None or batch.cuts.get(node, cut) != cut:
                    batch.meetings[node] = None
                    batch.cuts.pop(node, None)
                elif spread(node, zip(node.operands + node.results, cut.operands + cut.results)):
                    batch.cuts[node] = cut
        return batch


class Sums(NamedTuple):
    """Where a node's results are sums over the batch, and how the terms get to them through its regions.

    This is the one rule for cutting a sum into terms: only an op whose rule is `linear` in them may work on terms.
    """

    terms: Terms
    needed_whole: Node | None = None
    """A node that makes terms whose whole sum is needed inside a region, so that the node cannot run on a part."""


def sums_in(node: Node, batch: Batch) -> Sums:
    """Terms are followed no further than the node's results, where the caller adds them up."""
    making = [inner for inner in with_inner([node]) if inner in batch.cuts and batch.cuts[inner].is_term]
    pending, terms = [(value, inner) for inner in making for value in inner.results], Terms()
    while pending:
        value, origin = pending.pop()
        reduction = origin.rules[0].reduction
        if value in batch.rows or terms.get(value, reduction) != reduction:
            return Sums(terms, origin)
        if value in terms:
            continue
        terms[value] = reduction
        for user in value.users if value not in node.results else ():
            if only_carries(user):
                if value in steering(user):
                    return Sums(terms, origin)
                pending += [(x, origin) for carry in carries(user) if value in carry.sources for x in carry.targets]
            elif reduction != "Add" and user.name == f"stablehlo.{JOINS[reduction]}":  # as in a running maximum
                pending.append((user.results[0], origin))
            elif reduction != "Add" and not (moved_operands(user) or only_copies(user)):
                return Sums(terms, origin)
            elif {i for i, x in enumerate(user.operands) if x in terms} <= set(summed_operands(user, batch)):
                pending += [(result, origin) for result in user.results]
            else:
                return Sums(terms, origin)
    return Sums(terms)


def summed_operands(node: Node, batch: Batch) -> Sequence[int]:
    """The operands that must be terms, for the node's results to be terms."""
    if cut := batch.cuts.get(node):
        return node.rules[0].once if cut.is_term else ()
    return (0,) if only_copies(node) else node.rules[0].linear if node.rules else ()


def cut_of(node: Node, tensor: int, rows: Rows, size: int) -> Cut | None:
    """How the op runs on a part if one of its tensors, counting operands first, has these rows."""
    if not node.rules or node.name in _NEVER_CUT:
        return None
    rule, shapes = node.rules[0], [value.shape for value in node.operands + node.results]
    tensors = rule.operands + rule.results
    for factor in tensors[tensor][rows.dim]:
        start = _position(rule, tensors[tensor], shapes[tensor], factor)
        if start is None or rows.inner % start.inner or rule.sizes[factor] % (rows.inner // start.inner * size):
            continue
        places = []
        for dims, shape in zip(tensors, shapes):
            place = _position(rule, dims, shape, factor)
            if place is None and any(factor in factors for factors in dims):
                return None
            places.append(place and Rows(place.dim, place.inner * rows.inner // start.inner))
        if node.name == "stablehlo.concatenate":  # An operand without elements has no factors.
            places = [places[-1] if 0 in shape else place for place, shape in zip(places, shapes)]
        cut = Cut(factor, tuple(places[: len(node.operands)]), tuple(places[len(node.operands) :]))
        return cut if _keeps_rows_apart(node, rule, cut) else None
    return None


def _position(rule: Rule, dims: Dims, shape: Shape, factor: int) -> Rows | None:
    for d, factors in enumerate(dims):
        sizes = [rule.sizes[f] for f in factors]
        if factor in factors and math.prod(sizes) == shape[d]:
            return Rows(d, math.prod(sizes[factors.index(factor) + 1 :]))
    return None


def _keeps_rows_apart(node: Node, rule: Rule, cut: Cut) -> bool:
    """Whether the same op on some rows gives those rows of its results, or their term of a sum."""
    f = cut.factor
    if f in rule.whole or f in rule.pinned or not rule.reduced.isdisjoint(rule.pinned):
        return False
    if any(rows and (i, rows.dim) in rule.elastic for i, rows in enumerate(cut.operands)):
        return False
    if isinstance(rule, ConvolutionRule) and (
        any(s.factor == f for s in rule.spatial) or (rule.group_count and f == 0)
    ):
        return False
    if f in rule.reduced:
        can_join = rule.reduction == "Add" or (
            rule.reduction in JOINS and node.results[0].tensor.dtype.kind != "complex"
        )
        return can_join and node.name not in _PICKING and can_contract(node) and cut.is_term
    if isinstance(rule, RunningRule) and f == rule.dim:
        return False
    if isinstance(rule, SpliceRule) and any(v.shape and not rows for v, rows in zip(node.operands, cut.operands)):
        return False
    is_update = isinstance(rule, DynamicUpdateRule) or node.name == "stablehlo.scatter"
    updates = 1 if isinstance(rule, DynamicUpdateRule) else -1
    has_rows = (rows or 0 in x.shape for x, rows in zip(node.results, cut.results))  # A workspace may be empty.
    return not cut.is_term and all(has_rows) and not (is_update and cut.operands[updates] is None)


def batch_sizes(total: int, nodes: Iterable[Node]) -> list[int]:
    """Of a dimension, the largest first. It may be a batch and a sequence in one, which some reshape has apart."""
    found = {total}
    for node in (node for node in nodes if node.name == "stablehlo.reshape" and node.rules):
        rule = node.rules[0]
        for value, dims in ((node.operands[0], rule.operands[0]), (node.results[0], rule.results[0])):
            for factors in (factors for size, factors in zip(value.shape, dims) if size == total):
                found.update(itertools.accumulate((rule.sizes[f] for f in factors), operator.mul))
    return sorted((size for size in found if size > 1), reverse=True)
