"""Custom calls that XLA and JAX use for memory spaces and callbacks."""

from __future__ import annotations

from ..graph import Node
from .book import rules_for, table_for
from .rule import Rule


@rules_for("@annotate_device_placement @MoveToHost @MoveToDevice")
def placement(node: Node) -> list[Rule]:
    """Any dimension, with no traffic: each device moves its own shard between its memory and the host's."""
    if len(node.operands) != 1 or [value.shape for value in node.results] != [node.operands[0].shape]:
        raise ValueError("moves a value between memories, so it needs one operand and a result of the same shape")
    table = table_for(node)
    for d, size in enumerate(node.results[0].shape):
        table.add(size, (0, d), (1, d))
    return [Rule(*table.split(1))]
