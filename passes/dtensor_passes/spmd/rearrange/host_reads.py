"""Moves a value from the host to the device before it is reshaped or sliced across a split dimension.

    to_device(reshape(w))        becomes        reshape(to_device(w))

Such an op needs a collective, which XLA would run on the host. Its result goes back there for the users that expect it.
"""

from __future__ import annotations

import functools

from ..decide.spaces import is_view, mark_host_values
from ..graph import Node, Value
from ..rules.placement import goes_to_host, is_placement
from .editor import Editor


def exchange_on_the_device(b: Editor) -> None:
    mark_host_values(b.body, b.function)
    on_device = dict[Value, Value]()
    for region in b.body.regions():
        moved = set[Value]()
        for node in (node for node in region.nodes if node.operands and node.operands[0].on_host):
            x = node.operands[0]
            if is_view(node) and (_crosses_a_split(node) or (x in moved and len(x.users) == 1)):
                moved.add(node.results[0])
                b.edits[node] = functools.partial(_view_on_the_device, b, node, on_device, x in moved)
            elif x in moved and is_placement(node) and not goes_to_host(node):
                b.edits[node] = lambda node=node, x=x: b.replace(node.results[0], on_device[x])  # type: ignore[misc]


def _crosses_a_split(node: Node) -> bool:
    rule, sharding = node.rules[0], node.operands[0].sharding
    axes = rule.legal(rule.project(rule.operands[0], sharding, operand=True))
    keeps_tiles = rule.tiling(rule.operands[0], axes, operand=True) == sharding.dims
    return not keeps_tiles or any(axes[f] for f in rule.reduced) or any(sharding.dims[d] for _, d in rule.elastic)


def _view_on_the_device(b: Editor, node: Node, on_device: dict[Value, Value], has_moved: bool) -> None:
    (x, *indices), (result,) = node.operands, node.results
    source = on_device[x] if has_moved else b.place(b.get(x), "device")
    (on_device[result],) = b.copy(node, [source, *map(b.get, indices)])
    b.replace(result, b.place(on_device[result], "pinned_host"))
