"""The ways to run an op: every way to give its factors the mesh's axes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Sharding

from ..planners.factors import Assignment
from ..spmd.decide.choose import make_choice
from ..spmd.graph import Node
from ..spmd.rules.rule import Choice, Rule

_MAX_ASSIGNMENTS, _MAX_ORDERED = 700, 130


@dataclass(frozen=True)
class Strategies:
    """`units` are the mesh's axes. With `mixed_mesh` one factor may take several."""

    units: tuple[Axes, ...]
    mixed_mesh: bool = True
    split_batch: bool = False
    batch_axis: Axes = ()

    def assignments(self, rule: Rule, hints: Sequence[Assignment], reserved: Axes) -> list[Assignment]:
        """`hints` add what the user's annotations suggest, which may use parts of axes or other device orders."""
        factors = [f for f in rule.splittable if rule.sizes[f] > 1]
        units = [unit for unit in self.units if ax.independent(reserved + unit)]
        while len(units) > 1 and (len(factors) + 1) ** len(units) > _MAX_ASSIGNMENTS:
            units[-2:] = [units[-2] + units[-1]]
        any_order = len(units) <= 3 and (len(factors) + 1) ** len(units) <= _MAX_ORDERED
        found = []
        for order in itertools.permutations(units) if any_order else [tuple(units)]:
            for places in itertools.product([None, *factors], repeat=len(units)):
                axes: list[Axes] = [()] * len(rule.sizes)
                for unit, f in zip(order, places):
                    if f is not None and (self.mixed_mesh or not axes[f]):
                        axes[f] += unit
                if all(size % ax.count(a) == 0 or size > 2 * ax.count(a) for size, a in zip(rule.sizes, axes)):
                    found.append(tuple(axes))
        found += [rule.merged(hints[i:], reserved) for i in range(len(hints))]
        return list(dict.fromkeys(map(rule.legal, dict.fromkeys(found))))

    def pending(self, shardings: list[Sharding]) -> list[Sharding]:
        """Each sharding as it is, and as a sum that is pending over any of the axes that it leaves free."""
        subsets = (sum(some, ()) for n in range(1, 4) for some in itertools.combinations(self.units, n))
        sums = [s.with_partial(axes) for axes in subsets for s in shardings if ax.independent(s.axes + axes)]
        return shardings + sums[:_MAX_ASSIGNMENTS]

    def choices(self, node: Node, pendings: Sequence[Axes] = (), batch: int | None = None) -> list[Choice]:
        """The op's linear operands may stay pending over any of `pendings`. `batch` is the factor that is the batch."""
        found = list(self._choices(node, pendings))
        if self.batch_axis and batch is not None:
            found = [c for c in found if c.axes[batch] == self.batch_axis] or found
        if self.split_batch and node.name == "stablehlo.dot_general":
            rule = node.rules[0]
            shared = [f for (f,) in rule.results[0] if all((f,) in dims for dims in rule.operands)]
            most = max(sum(bool(c.axes[f]) for f in shared) for c in found)
            found = [c for c in found if sum(bool(c.axes[f]) for f in shared) == most]
        return found

    def _choices(self, node: Node, pendings: Sequence[Axes]) -> Iterator[Choice]:
        seen = set()
        for rule in node.rules:
            hints = [rule.project(dims, v.sharding, operand=False) for dims, v in zip(rule.results, node.results)]
            hints += [rule.project(dims, v.sharding, operand=True) for dims, v in zip(rule.operands, node.operands)]
            for pending in ((), *pendings):
                for axes in self.assignments(rule, hints, node.manual + pending):
                    choice = make_choice(node, rule, axes, pending, rule.linear)
                    key = choice.operands, choice.results, rule.halo_side
                    if key not in seen and rule.traffic(node, choice) is not None:
                        seen.add(key)
                        yield choice


def following(node: Node, operand: int, held: Sequence[Sharding]) -> list[Choice] | None:
    """For each sharding of an operand, the choice that takes it as it is; None if the op cannot always do so."""
    rule, found = node.rules[0], {}
    for sharding in dict.fromkeys(held):
        axes = rule.merged([rule.project(rule.operands[operand], sharding, operand=True)], node.manual)
        choice = found[sharding] = make_choice(node, rule, axes, sharding.partial, (operand,))
        if choice.operands[operand] != sharding or rule.traffic(node, choice) != []:
            return None
    return [found[sharding] for sharding in held]


def followable(node: Node) -> list[int]:
    """The operands whose sharding settles how a cheap op runs, and that are no better moved before it than after."""
    rule = node.rules[0]
    if rule.heavy or rule.everywhere or rule.pinned:
        return []
    factors = {f for f in rule.splittable if rule.sizes[f] > 1}
    itemsize = max(value.tensor.itemsize for value in node.results)
    return [
        i
        for i, (value, dims) in enumerate(zip(node.operands, rule.operands))
        if factors.issubset(sum(dims, ())) and value.tensor.itemsize >= itemsize
    ]
