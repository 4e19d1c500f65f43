"""Sends sorted rows to their experts block by block, so that no device sorts or holds the rows of all.

    order = argsort(experts);   y = ragged_dot(x[order // 2], w, sizes);   y[argsort(order)]

Between the sort and its undoing, only the ragged dots care where a row lies, and they only for its group. So those
rows may lie in slots instead. What enters and leaves is in the tokens' order, as if the sort had moved nothing.
The old sort stays for whoever else needs it.
"""

from __future__ import annotations

import functools
import math

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes

from ..decide.choices import independent_part
from ..graph import Node, Value
from ..rules.indexing import GatherRule, IndexedRule, ScatterRule
from ..rules.ragged import grouped_rule
from .editor import Editor
from .permutations import Permutation, origins
from .slots import Blocks
from .sorted_rows import SortedRows, sent_bytes
from .threads import Places, Thread, follow, is_uniform, places_of

_LEAST_ROWS = 64
"""From a block to each device. With fewer, even a routing at random would often need more than the spare slots."""


def route_by_blocks(b: Editor) -> None:
    followed = set[Node]()
    for node in b.walked:
        if (rule := grouped_rule(node)) and node not in followed:
            if not (thread := follow(node.operands[0], rule.ragged, _passes)):
                continue
            followed.update(thread.nodes)
            makers = sorted((end for end, value in thread.ends if end and end is value.node), key=lambda x: x.position)
            order = next(filter(None, map(Permutation.made_by, makers)), None)
            if order and order.sort.position < node.position:
                _route(b, thread, order)


def _passes(node: Node, tensor: int, dim: int) -> Places | None:
    """Also through ragged dots, and into a scatter that overwrites each place once."""
    if rule := grouped_rule(node):
        places = rule.places(rule.ragged)
    elif node.rules and isinstance(node.rules[0], ScatterRule) and _lists_an_order(node.operands[len(node.results)]):
        places = node.rules[0].places(node.rules[0].operands[len(node.results)][0][0])
    else:
        places = places_of(node, tensor, dim) or {}
    return places if places.get(tensor) == dim and len(node.results) == 1 else None


def _lists_an_order(indices: Value) -> bool:
    *_, source = origins(indices, wrapping=True)
    order = Permutation.made_by(source.node)
    return bool(order and indices.shape == (order.size, 1) and order.is_inverse(source) is False)


def _route(b: Editor, thread: Thread, order: Permutation) -> None:
    """A value is *routed* if it follows from a ragged dot. The ops that use one are rebuilt, or nothing is."""
    routed, rebuilt = set[Value](), list[Node]()
    for node in sorted(thread.nodes, key=lambda node: node.position):
        if grouped_rule(node) or not routed.isdisjoint(node.operands):
            routed.update(x for x in node.results if x in thread.dims)
            rebuilt.append(node)
    borders = [(node, x) for node, x in thread.ends if node is x.node or x in routed]
    undoing = {node: x for node, x in borders if node and _undoes(node, x, thread.dims[x], order)}
    # No other op may see routed rows. It may make one number for each row, which is cheap to fetch from its place.
    others = (x for node, x in borders if node is None or undoing.get(node) is not x)
    if any(x in routed or math.prod(x.shape) > order.size for x in others):
        return
    exits = [node for node, x in undoing.items() if x in routed]
    products = list(filter(grouped_rule, rebuilt))
    sizes, nodes = products[0].operands[2], {*rebuilt, *exits}
    around = next((region.nodes for region in b.body.regions() if {order.sort, *nodes} <= set(region.nodes)), None)
    if around is None or not b.are_untouched(nodes) or any(node.operands[2] is not sizes for node in products):
        return
    entering = {x for node in rebuilt for x in node.operands if x in thread.dims} - routed
    moved = sum(undoing[node].tensor.bytes for node in exits) + sum(sent_bytes(b, thread, x) for x in entering)
    if (blocks := _blocks(b, thread, order, products, moved)) is None:
        return
    rows = SortedRows(b, thread, order, blocks, sizes, routed, {x for x in undoing.values() if x not in routed})
    # Other sums over the sorted rows, such as the gates' gradient, then do not need the old sort either.
    later = (node for node in around if node in thread.nodes and node.position > order.sort.position)
    rebuilt += [node for node in later if node.results[0] not in thread.dims and node not in b.edits]
    b.edits |= {node: functools.partial(rows.rebuild, node) for node in rebuilt}
    b.edits |= {node: functools.partial(rows.leave, node) for node in exits}
    # JAX checks that the inverse's indices are in range. They always are, and the check would keep the old sort.
    for check in (user for node in undoing for x in origins(node.operands[1], wrapping=True) for user in x.users):
        if (outcome := order.outcome(check)) is not None:
            b.edits[check] = functools.partial(_decide, b, check, outcome)


def _undoes(node: Node, rows: Value, dim: int, order: Permutation) -> bool:
    """Whether the op takes each of the rows back to its token, or makes them by scattering each token's."""
    rule = node.rules[0] if node.rules else None
    if not isinstance(rule, IndexedRule) or rule.numbers.mapped != (dim,) or rule.window[dim] != 1:
        return False
    if isinstance(rule, GatherRule):
        is_of_rows = rows is node.operands[0]
    else:
        is_of_rows = node.results == [rows] and is_uniform(node.operands[0], dim)
    return is_of_rows and order.is_inverse(node.operands[1]) is True


def _decide(b: Editor, check: Node, outcome: bool) -> None:
    b.replace(check.results[0], b.fill(check.results[0].tensor, outcome))


def _blocks(b: Editor, thread: Thread, order: Permutation, products: list[Node], moved: int) -> Blocks | None:
    """Rows travel along as few axes as leave a device with fewer bytes of matrices than its share of the `moved` ones:
    along none, along the mesh's last axis, which joins the nearest devices, or along all that split the experts."""
    matrices = [
        ((node.operands + node.results)[t], d)
        for node in products
        if (rule := grouped_rule(node)) and rule.groups is not None
        for t, d in rule.places(rule.groups).items()
    ]
    (groups,), manual = products[0].operands[2].shape, products[0].manual
    if b.is_open:  # Each device gets a block, and as few experts as possible.
        tokens = independent_part(sum(b.names.mesh_axes, ()), manual)
        experts = next(tokens[i:] for i in range(len(tokens) + 1) if groups % ax.count(tokens[i:]) == 0)
    else:
        rows = [(order.sort.operands[0], 0), *((x, d) for x, d in thread.dims.items() if not x.depth)]
        rows += [(node.operands[0], 0) for node in thread.nodes if node.name == "stablehlo.gather"]
        tokens, experts = _first_split(rows), _first_split(matrices)
    near = experts[len(experts) - sum(axis in b.names.mesh_axes[-1] for axis in experts) :]
    share = moved / ax.count(independent_part(tokens + experts, ()))
    held = sum(x.tensor.bytes for x, _ in matrices)
    blocks = Blocks.of(tokens, next((axes for axes in ((), near) if held <= share * ax.count(axes)), experts))
    count, devices = ax.count(blocks.tokens), ax.count(blocks.experts)
    # All devices meet in each hop, so all must count the same hops, which those of a manual region may not.
    is_possible = count > 1 and order.size % count == groups % devices == 0 and not (manual and blocks.experts)
    return blocks if is_possible and order.size >= _LEAST_ROWS * count * devices else None


def _first_split(dims: list[tuple[Value, int]]) -> Axes:
    return next((x.sharding.dims[d] for x, d in dims if x.shape and x.sharding.dims[d]), ())
