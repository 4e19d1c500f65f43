"""Random numbers."""

from __future__ import annotations

from ..graph import Node
from .book import rules_for, table_for
from .elementwise import generated
from .rule import Rule, can_mask


class RngRule(Rule):
    """Factor `d` is dimension `d` of the result."""


@rules_for("rng")
def rng(node: Node) -> list[Rule]:
    """Each element is drawn on one device, so shards differ and replicas agree."""
    if not can_mask(node):
        raise ValueError(f"draws elements of type {node.results[0].tensor.dtype.name}; draw f32 and convert them")
    return generated(node, RngRule, everywhere=True, verb="draws random numbers once along")


@rules_for("rng_bit_generator")
def rng_bit_generator(node: Node) -> list[Rule]:
    """Computed whole on every device and then sliced, so random bits equal the unsharded run's."""
    return [Rule(*table_for(node).split(len(node.operands)))]
