"""Reshapes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.sharding import Shape

from ...emit.local import shape_of
from ...planners.cost import Transfer
from ...planners.window import Stretch
from ..graph import Node
from .book import rules_for, table_for
from .rule import Choice, Halo, Rule, Site, halo_traffic

Group = tuple[list[int], list[int]]
"""Dimensions of the operand and of the result that hold the same elements, leaving out those of size 1."""


def _groups(old: Shape, new: Shape) -> Iterator[Group]:
    left, right = ([d for d, size in enumerate(shape) if size > 1][::-1] for shape in (old, new))
    while left:
        sources, targets = [left.pop()], [right.pop()]
        while (a := math.prod(old[d] for d in sources)) != (b := math.prod(new[d] for d in targets)):
            sources.append(left.pop()) if a < b else targets.append(right.pop())
        yield sources, targets


@rules_for("reshape")
def reshape(node: Node) -> list[Rule]:
    """No traffic where the tiles of both shapes hold the same elements; otherwise neighbours exchange the rest."""
    old, new, table = node.operands[0].shape, node.results[0].shape, table_for(node)
    groups, whole = list(_groups(old, new)), set()
    for sources, targets in groups:
        left, right = [[d, old[d]] for d in sources], [[d, new[d]] for d in targets]
        while left and (shared := math.gcd(left[0][1], right[0][1])) > 1:
            table.add(shared, (0, left[0][0]), (1, right[0][0]))
            for side in (left, right):
                side[0][1] //= shared
                side[:] = side[side[0][1] == 1 :]
        whole |= {table.add(size, (tensor, d)) for tensor, side in enumerate((left, right)) for d, size in side}
    rules = [Rule(*table.split(1), whole=frozenset(whole), linear=(0,), cheap=True)]
    if any(len(sources) + len(targets) > 2 for sources, targets in groups):
        table = table_for(node)
        for sources, targets in groups:
            table.add(max(old[sources[0]], new[targets[0]]), (0, sources[0]), (1, targets[0]))
        rules.append(_Shifting(*table.split(1), linear=(0,), groups=tuple(groups), new=new))
    return rules


@dataclass(frozen=True, eq=False, kw_only=True)
class _Shifting(Rule):
    """Splits the major dimension of each group on both sides. Flattened, their tiles differ only in length."""

    groups: tuple[Group, ...]
    new: Shape

    def halos(self, choice: Choice) -> Sequence[Halo]:
        shard, found = choice.results[0].shard_shape(self.new), []
        for f, (_, targets) in enumerate(self.groups):
            tile, size = (math.prod(shape[d] for d in targets) for shape in (shard, self.new))
            starts = range(0, ax.count(choice.axes[f]) * tile, tile)
            found.append(Halo(0, f, choice.axes[f], Stretch.of(tile, size, ((s, s + tile, s) for s in starts))))
        return found

    def _flat(self, choice: Choice, shard: Shape) -> tuple[Choice, list[int]]:
        flat = choice._replace(operands=(choice.operands[0]._replace(dims=choice.axes),))
        return flat, [math.prod(shard[d] for d in sources) for sources, _ in self.groups]

    def traffic(self, node: Node, choice: Choice) -> list[Transfer]:
        (value,) = node.operands
        flat, shape = self._flat(choice, choice.operands[0].shard_shape(value.shape))
        return [t for halo in self.halos(choice) for t in halo_traffic(halo, flat, shape, value.tensor.itemsize)]

    def emit(self, site: Site) -> Sequence[ir.Value]:
        halos = self.halos(site.choice)
        site.choice, shape = self._flat(site.choice, shape_of(site.operands[0]))
        x = site.b.reshape(site.operands[0], shape)
        for halo in halos:
            x = site.fetch(x, halo)
        return [site.b.reshape(x, site.shape)]
