"""Finds the ops around a wide value, such as the logits, that can run on parts of the batch."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from dtensor_dialect.sharding import Sharding
from dtensor_lower.torch._planning.graph import tensor_of
from dtensor_lower.torch._planning.parts import Marked, in_parts
from dtensor_lower.torch._recording.program import ARRIVED, COTANGENT, Op, Program
from dtensor_lower.torch._rules.registry import rules_of
from dtensor_passes.spmd.graph import Node, Value
from dtensor_passes.spmd.restructure.batch import Cut
from dtensor_passes.spmd.restructure.memory.stretches import NARROWER, stretches_of_passes
from dtensor_passes.spmd.rules import RuleBook
from dtensor_passes.spmd.rules.rule import Rule

_SHAPES = 3
"""Of the wide values, only the first few that differ in their shapes are asked for a batch."""
_MOST_OPS = 128
"""A longer stretch would take too long to plan, once it is written out for each part."""


class Anchor(NamedTuple):
    """The batch is this dimension of an op's first result."""

    op: int
    dim: int


class Stretch(NamedTuple):
    """It knows ops by their `Program.names`, and so serves other sizes, and ranks that take slightly other paths."""

    ops: frozenset[Hashable]
    anchor: Hashable
    dim: int
    parts: int

    def applied_to(self, program: Program) -> Marked:
        """The batch is followed anew, so the values are right whichever ops have those names."""
        among = {name: index for index, name in enumerate(program.names) if name in self.ops}
        if self.anchor not in among:
            return Marked(program, {})
        anchor = Anchor(among[self.anchor], self.dim)
        size = _size(program, anchor)
        cuts = RowGraph(program, among.values()).cuts(anchor) if size > 1 else {}
        return in_parts(program, cuts, size, self.parts)


class RowGraph:
    """These ops of a program, as nodes whose rules say only which rows stay apart."""

    def __init__(self, program: Program, indices: Iterable[int]) -> None:
        self._program, self.nodes, self._values, book = program, dict[int, Node](), dict[int, Value](), RuleBook()
        for index in indices:
            op = program.ops[index]
            name = "stablehlo.reshape" if op.kernel.name == "reshape" else f"aten.{op.kernel.name}"
            node = self.nodes[index] = Node(name, None, [*map(self._value, op.operands)])
            node.results, node.position = [self._value(x, node) for x in op.used], index
            node.rules = book.for_node(node) if op.kernel.name == "reshape" else _rules_for_rows(op)
            for value in node.operands:
                value.users.append(node)

    def anchors(self, seed: int) -> Iterator[tuple[Anchor, int]]:
        """The batches of what follows from this op, each with the bytes that would then exist only in parts."""
        ops, forms, seed = self._program.ops, self._program.forms, self._runs(seed)[0]
        least, reached = math.prod(forms[ops[seed].used[0]].shape) / NARROWER, {*ops[seed].used}
        shapes: dict[tuple[int, ...], int] = {}
        for index, op in enumerate(ops[seed : seed + _MOST_OPS], seed):
            is_reached = index == seed or not (op.is_backward or reached.isdisjoint(op.operands))
            if is_reached and math.prod(shape := forms[op.used[0]].shape) >= least:
                reached.add(op.used[0])
                shapes.setdefault(shape, index)
        for shape, index in itertools.islice(shapes.items(), _SHAPES):
            for anchor in (Anchor(index, dim) for dim, size in enumerate(shape) if size > 1):
                cuts = self.cuts(anchor)
                nodes = [self.nodes[at] for at, cut in cuts.items() if not cut.is_term]
                inner = (x for node in nodes for x in node.results if all(user.position in cuts for user in x.users))
                if index in cuts and len(cuts) <= _MOST_OPS and (size := sum(x.tensor.bytes for x in inner)):
                    yield anchor, size

    def stretch(self, anchor: Anchor, parts: int) -> Stretch:
        names = self._program.names
        return Stretch(frozenset(names[index] for index in self.cuts(anchor)), names[anchor.op], anchor.dim, parts)

    def cuts(self, anchor: Anchor) -> dict[int, Cut]:
        """Of the ops in the stretch."""
        ops = self._program.ops
        passes = [[node for at, node in self.nodes.items() if ops[at].is_backward == way] for way in (False, True)]
        seeds = [self.nodes[at].results[0] for at in self._runs(anchor.op)]
        nodes, batch = stretches_of_passes(passes, seeds, anchor.dim)
        cuts, size = {node.position: batch.cuts[node] for node in nodes}, seeds[0].shape[anchor.dim]
        return {at: cut for at, cut in cuts.items() if not _merges_an_output(self._program, at, cut, size)}

    def _runs(self, index: int) -> list[int]:
        """The op, with its other run if it is in a checkpoint."""
        keys = {at: (op.region, op.kernel, op.source) for at in self.nodes for op in [self._program.ops[at]]}
        return [at for at, key in keys.items() if key == keys[index]] if keys[index][0] else [index]

    def _value(self, number: int, node: Node | None = None) -> Value:
        if number not in self._values:
            form = self._program.forms[number]
            self._values[number] = Value(tensor_of(form), Sharding.replicated(1, form.rank), node)
        return self._values[number]


def _size(program: Program, anchor: Anchor) -> int:
    shape = program.forms[program.ops[anchor.op].used[0]].shape
    return shape[anchor.dim] if anchor.dim < len(shape) and 0 not in shape else 0


def _merges_an_output(program: Program, index: int, cut: Cut, size: int) -> bool:
    """The gradient at an output can be joined only along a dimension that is all rows."""
    kernel, rows = program.ops[index].kernel, cut.results[0]
    return kernel.name == ARRIVED and rows is not None and kernel.results[0].shape[rows.dim] != size


def _rules_for_rows(op: Op) -> tuple[Rule, ...]:
    """A factor stays whole if the kernel must know where its shard lies, or if it adds an operand to its sum."""
    written = (rule := rules_of(op)[0]).written
    placed = [*written.placed, *(one.label for one in written.windows), *(one.label for one in written.inner)]
    whole = {factor for factor, label in enumerate(rule.labels) if label in placed} | (
        rule.reduced if rule.once else set()
    )
    has_effects = op.kernel.name == COTANGENT or (rule.has_effects and op.kernel.name != ARRIVED)
    return (dataclasses.replace(rule, whole=rule.whole | whole, has_effects=has_effects),)
