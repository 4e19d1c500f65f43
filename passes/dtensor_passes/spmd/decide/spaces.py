"""Which values are in the host's memory. No collective should take those: XLA would run it on the host, very slowly."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ...machine.host_buffers import VIEWS
from ...machine.tasks import is_host_memory
from ..graph import COPY, Node, Region, Value
from ..rules.placement import goes_to_host, is_placement
from ..uses import carries, only_carries

HOST_SLOWDOWN = 1024
"""What a collective on the host costs, over one on the devices. Only an annotation can make a plan pay that."""


def mark_host_values(body: Region, function: Node) -> None:
    """Sets `on_host` of the arguments that say so, of the copies to the host, and of what only holds parts of those."""
    marks = zip(body.arguments, function.attributes.get("arg_attrs") or ())
    pending = [value for value, attributes in marks if is_host_memory(attributes.get("mhlo.memory_kind"))]
    pending += [node.results[0] for node in body.walk() if is_placement(node) and goes_to_host(node)]
    holders = defaultdict[Value, list[Value]](list)
    for node in body.walk() if pending else ():
        for part, holder in _held_parts(node):
            holders[part].append(holder)
    while pending:
        value = pending.pop()
        value.on_host = True
        pending += holders.pop(value, ())


def is_view(node: Node) -> bool:
    """Whether the op's result lies in the same memory as its first operand. A splice may be slices that were fused."""
    is_slice = node.name == "splice" and len(node.operands) == 1
    return node.name in VIEWS or is_slice or (node.name == COPY and not node.is_result)


def _held_parts(node: Node) -> Iterator[tuple[Value, Value]]:
    """Pairs of which the second is on the host if the first is."""
    if only_carries(node):
        yield from ((source, target) for carry in carries(node) for source in carry.sources for target in carry.targets)
    elif node.name == "stablehlo.dynamic_update_slice":
        yield from ((operand, node.results[0]) for operand in node.operands[:2])
    elif is_view(node):
        yield node.operands[0], node.results[0]
