"""Builds the values that had sorted rows anew: in their slots, or in the tokens' order. `routing.py` says when."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Sequence

import numpy as np

from dtensor_dialect import axes as ax

from ...planners.dtypes import I32
from ..graph import Node, Tensor, Value, note_if_rebuilt
from ..rules.indexing import GatherRule, IndexedRule
from ..rules.known import known_integers
from ..rules.ragged import grouped_rule, slotted_rule
from ..rules.splice import IndexSpan, Piece, SpliceRule
from .editor import Editor, advised
from .permutations import Permutation, origins
from .slots import Blocks, Slots, argsort
from .threads import Places, Thread, places_of


def sent_bytes(b: Editor, thread: Thread, value: Value) -> int:
    """Of the value, or of the rows that it is computed from if those are smaller, as for a broadcast."""
    if (node := value.node) is None or node not in thread.nodes:
        return value.tensor.bytes
    shares = (1 if x in thread.dims else 0 if x.uniform else b.names.devices for x in node.operands)
    return min(value.tensor.bytes, sum(share * x.tensor.bytes for share, x in zip(shares, node.operands)))


class SortedRows:
    """The `routed` values are built where they stood, and all others when they are first needed.

    The `scattered` ones are made by a scatter to the places that the inverse of the order lists.
    """

    def __init__(
        self,
        b: Editor,
        thread: Thread,
        order: Permutation,
        blocks: Blocks,
        sizes: Value,
        routed: Container[Value],
        scattered: Container[Value],
    ) -> None:
        self._b, self._thread, self._order, self._blocks = b, thread, order, blocks
        self._sizes, self._routed, self._scattered = sizes, routed, scattered
        self._slot_count = ax.count(blocks.tokens) * blocks.slots(order.size)
        self._in_slots: dict[tuple[Value, int], Value] = {}
        self._unsorted: dict[Value, Value] = {}

    def rebuild(self, node: Node) -> None:
        """A ragged dot, an op that uses a routed value, or one that combines the rows."""
        b, (result,), places = self._b, node.results, self._thread.nodes[node]
        dim, terms = places.get(len(node.operands)), 0 if node.name == "stablehlo.reduce" else len(node.operands) - 1
        is_sum = node.reducers == ("Add",) and not node.attributes.get("unique_indices")
        is_sum = is_sum and node.operands[terms] in self._routed
        if rule := grouped_rule(node):
            operands = [*self._operands_in_slots(node, places)[:2], self._slots.sizes, self._slots.hops]
            own = slotted_rule(rule, self._blocks.experts, ax.count(self._blocks.tokens), self._slot_count)
            (new,) = b.copy(node, operands, [_resized(result.shape, dim, self._slot_count)], rules=[own])
        elif dim is not None:
            new = self._copied_in_slots(node, places)
        elif is_sum and result.tensor.bytes * b.names.devices < node.operands[terms].tensor.bytes:  # a bias's gradient
            operands = self._operands_in_slots(node, places)
            operands[terms] = self._slots.without_blanks(operands[terms], places[terms])
            (new,) = b.copy(node, operands)
        else:
            new = self._copied(node, self._operands_of_tokens(node))
        if dim is None:
            b.replace(result, new)
        else:
            self._in_slots[result, dim] = advised(new, dim, self._blocks.dealt)

    def leave(self, node: Node) -> None:
        """A gather that takes the rows back to their tokens."""
        rows, indices = node.operands
        self._b.replace(node.results[0], self._copied(node, [self._of_tokens(rows), self._count_like(indices)]))

    @functools.cached_property
    def _slots(self) -> Slots:
        b, order, (experts,) = self._b, self._order, self._sizes.shape
        if order.is_counted_by(self._sizes):
            keys = b.get(order.sort.operands[0])
            b.advise_again(x for x in origins(keys) if not x.bound)  # The sort had them gathered.
            keys = b.convert(keys, I32) if keys.tensor.dtype.bits < 32 else keys
            return Slots(b, self._blocks, b.convert(_clamped(b, keys, experts), I32), experts)
        # A row's group is the number of groups that end before its place among all rows.
        square, wide = Tensor.of((experts, experts), I32), (order.size, experts)
        lengths = b.broadcast(_clamped(b, b.convert(b.get(self._sizes), I32), order.size), square.shape, [1])
        is_before = b.compare("GE", b.iota(square, 0), b.iota(square, 1))
        ends = b.broadcast(b.sum(b.select(is_before, lengths, b.fill(square, 0)), [1]), wide, [1])
        has_ended = b.compare("LE", ends, b.broadcast(b.reshape(self._inverse, wide[:1]), wide, [0]))
        return Slots(b, self._blocks, b.sum(b.convert(has_ended, I32), [1]), experts)

    @functools.cached_property
    def _inverse(self) -> Value:
        """Of the old sort, as one block. Each device needs all keys for it."""
        order = next(x for x in self._order.sort.results if self._order.is_inverse(x) is False)
        return argsort(self._b, self._b.reshape(self._b.convert(order, I32), (1, self._order.size)))

    def _slotted(self, value: Value, dim: int) -> Value:
        """The value's rows in their slots. If it is not of the thread, they are all the same."""
        if (value, dim) in self._in_slots:
            return self._in_slots[value, dim]
        b, node, rank = self._b, value.node, len(value.shape)
        if value in self._thread.dims and sent_bytes(b, self._thread, value) == value.tensor.bytes:
            new = self._slots.there(self._of_tokens(value), dim)
        elif node and (places := self._thread.nodes.get(node) or places_of(node, len(node.operands), dim)):
            new = advised(self._copied_in_slots(node, places), dim, self._blocks.dealt)
        else:
            row = b.block(b.get(value), [0] * rank, _resized(value.shape, dim, 1))
            new = b.broadcast(row, _resized(value.shape, dim, self._slot_count), range(rank))
        return self._in_slots.setdefault((value, dim), new)

    def _operands_in_slots(self, node: Node, places: Places) -> list[Value]:
        return [self._slotted(x, places[t]) if t in places else self._b.get(x) for t, x in enumerate(node.operands)]

    def _copied_in_slots(self, node: Node, places: Places) -> Value:
        rule, dim, operands = node.rules[0], places[len(node.operands)], self._operands_in_slots(node, places)
        shape = _resized(node.results[0].shape, dim, self._slot_count)
        if not isinstance(rule, SpliceRule):
            return self._b.copy(node, operands, [shape])[0]
        pieces = [Piece(i, (*spans[:dim], IndexSpan(0, shape[dim]), *spans[dim + 1 :])) for i, spans in rule.pieces]
        return self._b.splice(operands, pieces, shape, rule.disjoint)

    def _of_tokens(self, value: Value) -> Value:
        """The value's rows in the order that they had before the sort."""
        if value in self._unsorted:
            return self._unsorted[value]
        b, node, dim, sort = self._b, value.node, self._thread.dims[value], self._order.sort
        if value in self._routed:
            new = self._slots.back(self._in_slots[value, dim], dim)
        elif self._order.is_inverse(value) is False:
            new = self._count_like(value)
        elif node is sort:
            new = b.get(sort.operands[sort.results.index(value)])
        elif node and value in self._scattered:
            start, indices, rows = node.operands
            new = self._copied(node, [b.get(start), self._count_like(indices), b.get(rows)])
            advised(new, dim, self._blocks.tokens)
        elif node and node in self._thread.nodes:
            new = advised(self._copied(node, self._operands_of_tokens(node)), dim, self._blocks.tokens)
        else:  # It has one number for each row.
            new = b.reshape(b.take(b.reshape(b.get(value), self._inverse.shape), self._inverse), value.shape)
        return self._unsorted.setdefault(value, new)

    def _operands_of_tokens(self, node: Node) -> list[Value]:
        places, dims = self._thread.nodes[node], self._thread.dims
        return [
            self._of_tokens(x) if t in places and x in dims else self._b.get(x) for t, x in enumerate(node.operands)
        ]

    def _count_like(self, value: Value) -> Value:
        return self._b.reshape(self._b.iota(value.tensor.with_shape((self._order.size,)), 0), value.shape)

    def _copied(self, node: Node, operands: Sequence[Value]) -> Value:
        """A gather of each row k times in turn is a broadcast, and the scatter that adds such rows is a sum."""
        b, rule, x = self._b, node.rules[0], operands[0]
        if isinstance(rule, IndexedRule) and (k := _repeats(rule, x, operands[1])):
            shape = (x.shape[0], k, *x.shape[1:])
            if isinstance(rule, GatherRule):
                return b.reshape(b.broadcast(x, shape, [0, *range(2, len(shape))]), node.results[0].shape)
            if node.reducers == ("Add",) and x.tensor is node.results[0].tensor:
                rows = b.reshape(operands[2], shape)
                return b.like("add", x, b.sum(rows, [1]) if k > 1 else b.reshape(rows, x.shape))
        (new,) = b.copy(node, operands)
        assert new.node
        if isinstance(rule, IndexedRule):  # Its indices may be known now.
            new.node.rules = b.book.for_node(new.node)
        note_if_rebuilt(new.node)
        return new


def _repeats(rule: IndexedRule, table: Value, indices: Value) -> int | None:
    """k, if the indices name whole rows of the table, each k times in turn."""
    numbers, count = rule.numbers, math.prod(indices.shape)
    is_of_rows = numbers.mapped == numbers.collapsed == (0,) and rule.window[1:] == table.shape[1:]
    if not is_of_rows or numbers.batching or rule.batch_dims != tuple(range(len(rule.batch_dims))):
        return None
    k, known = count // table.shape[0], known_integers(indices, count)
    return k if known is not None and np.array_equal(known.ravel(), np.arange(table.shape[0]).repeat(k)) else None


def _clamped(b: Editor, x: Value, most: int) -> Value:
    return b.like("minimum", b.like("maximum", x, 0), most)


def _resized(shape: Sequence[int], dim: int | None, size: int) -> tuple[int, ...]:
    return tuple(size if d == dim else n for d, n in enumerate(shape))
