"""A rule says how an op's dimensions relate, and what splitting them costs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Sharding

from ...planners.cost import Transfer
from ...planners.exchange import Column
from ...planners.factors import Assignment, Factors
from ...planners.window import Stretch, plan_stretch
from ..graph import Node


class Choice(NamedTuple):
    """One way to run an op: the axes of each factor, and the shardings that follow."""

    rule: Rule
    axes: Assignment
    operands: tuple[Sharding, ...]
    results: tuple[Sharding, ...]


class Halo(NamedTuple):
    """The stretch of one dimension of an operand that each coordinate along `axes` needs."""

    operand: int
    dim: int
    axes: Axes
    stretch: Stretch

    def held(self, choice: Choice) -> Column:
        """The operand's tile at each coordinate along `axes`."""
        have, tiles = choice.operands[self.operand].dims[self.dim], ax.count(self.axes)
        if have != self.axes[: len(have)]:
            return tuple(reversed(range(tiles)))  # a mirrored factor
        return tuple(t * ax.count(have) // tiles for t in range(tiles))


@dataclass(frozen=True, eq=False, kw_only=True)
class Rule(Factors):
    linear: tuple[int, ...] = ()
    """Operands in which the op is jointly linear: if they are pending sums, so are the results."""
    once: tuple[int, ...] = ()
    """Operands that must enter a reduction once, however many devices take part."""
    elastic: frozenset[tuple[int, int]] = frozenset()
    """The (operand, dimension)s that are fetched by exchange, and so may be split less than their factor."""
    heavy: bool = False
    """Work that is never repeated on several devices to save bytes."""
    cheap: bool = False
    """Work that is repeated rather than moved, if the operands are constant."""
    verb: str = "reduces"
    """What the op does to a reduction factor, for the reason of the collective that finishes it."""
    halo_side: str | None = None
    """Which operand is exchanged, where another rule of the same op exchanges the other."""
    has_effects: bool = False
    everywhere: bool = False
    """Replicas would compute different values, so one computes and the results are pending over the others."""

    @classmethod
    def of(cls, factors: Factors, **fields: Any) -> Rule:
        return cls(factors.sizes, factors.operands, factors.results, factors.reduced, whole=factors.whole, **fields)

    def halos(self, choice: Choice) -> Sequence[Halo]:
        return ()

    def traffic(self, node: Node, choice: Choice) -> list[Transfer] | None:
        """The collectives inside the per-device op; None if it cannot be built. Of the node, only its types matter."""
        shapes = [list(s.shard_shape(v.shape)) for v, s in zip(node.operands, choice.operands)]
        found = []
        for halo in self.halos(choice):
            found += halo_traffic(halo, choice, shapes[halo.operand], node.operands[halo.operand].tensor.itemsize)
        return found


def matmul_flops(node: Node, choice: Choice) -> int:
    """Twice the product of the local extents of all factors, and of the windows that have none."""
    rule = choice.rule
    extents = [-(-size // ax.count(axes)) for size, axes in zip(rule.sizes, choice.axes)]
    for value, dims in ((node.operands[1], rule.operands[1]), (node.results[0], rule.results[0])):
        extents += [size for size, factors in zip(value.shape, dims) if not factors]
    return 2 * math.prod(extents)


def halo_traffic(halo: Halo, choice: Choice, shape: list[int], itemsize: int) -> list[Transfer]:
    """The permutes that fetch a halo for a shard of `shape`, which is updated."""
    plan = plan_stretch(shape[halo.dim], halo.held(choice), halo.stretch)
    across = itemsize * math.prod(shape[: halo.dim] + shape[halo.dim + 1 :])
    shape[halo.dim] = halo.stretch.length
    return [Transfer("collective_permute", halo.axes, size * across) for size in plan.permuted]
