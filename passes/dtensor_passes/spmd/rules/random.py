"""Random numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dtensor_dialect import axes as ax

from ...planners.cost import Transfer
from ...planners.window import ceil_div
from ..graph import Node
from .book import rules_for, table_for
from .elementwise import generated
from .rule import Choice, Rule, can_mask


class RngRule(Rule):
    """Factor `d` is dimension `d` of the result."""


@dataclass(frozen=True, eq=False, kw_only=True)
class CounterRule(Rule):
    """Of a generator whose bits follow from a counter, which runs through the elements in row-major order.

    A device skips to its own rows by adding to the counter. Only the major dimension has a factor.
    """

    algorithm: str
    per_count: int
    """How many elements one value of the counter gives."""
    row: int
    """How many elements each index of the major dimension has."""

    def traffic(self, node: Node, choice: Choice) -> list[Transfer] | None:
        """A tile must start where a value of the counter does. ThreeFry's two words go to neighbouring rows."""
        (axes,) = choice.axes
        rows = ceil_div(self.sizes[0], ax.count(axes))
        aligned = (rows if self.algorithm == "THREE_FRY" else rows * self.row) % self.per_count == 0
        return [] if aligned or not axes else None


class ShardStreamRule(Rule):
    """Each shard's bits come from a key of its own. Factor `d` is dimension `d` of the bits."""


@rules_for("rng")
def rng(node: Node) -> list[Rule]:
    """Each element is drawn on one device, so shards differ and replicas agree."""
    if not can_mask(node):
        raise ValueError(f"draws elements of type {node.results[0].tensor.dtype.name}; draw f32 and convert them")
    return generated(node, RngRule, everywhere=True, verb="draws random numbers once along")


@rules_for("rng_bit_generator", "rng_algorithm")
def rng_bit_generator(node: Node) -> list[Rule]:
    """The bits equal the unsharded run's. Philox and ThreeFry split their major dimension; the back end's default
    algorithm is computed whole on every device. With `random-bits=per-shard` any dimension is split, and each shard has
    a stream of its own."""
    exact = _counter_rule(node) or Rule(*table_for(node).split(1))
    state = node.operands[0]
    if len(state.shape) != 1 or not state.tensor.dtype.is_integer:
        return [exact]
    return [*generated(node, ShardStreamRule, changes_random_bits=True), exact]


def _counter_rule(node: Node) -> CounterRule | None:
    algorithm, (state, bits) = node.attributes["rng_algorithm"], node.results
    words = {"PHILOX": ((2,), (3,)), "THREE_FRY": ((2,),)}.get(algorithm, ())
    major = next((d for d, size in enumerate(bits.shape) if size > 1), None)
    if major is None or state.shape not in words or state.tensor.dtype.name != "ui64":
        return None
    per_count = (128 if algorithm == "PHILOX" else 64) // max(32, bits.tensor.dtype.bits)
    if algorithm == "THREE_FRY" and bits.shape[major] % per_count:
        return None
    table = table_for(node)
    table.add(bits.shape[major], (-1, major))
    row = math.prod(bits.shape[major + 1 :])
    return CounterRule(*table.split(1), algorithm=algorithm, per_count=per_count, row=row)
