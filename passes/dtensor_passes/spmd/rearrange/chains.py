"""Runs each of several like chains of ops whole on one device, in place of each on all devices.

A chain is all that follows from one tensor alone, such as the iterations that orthogonalise one of Muon's updates.
Its products would each need a collective. Here the tensors are stacked and dealt out by one all-to-all, one copy of
the chain runs in a manual region, and another all-to-all brings the results back.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Sharding

from ..graph import Node, Region, Value
from ..uses import defined_by, depending_on, inputs_of, is_pure, with_inner
from .editor import Editor

_SMALL, _LEAST_GAIN = 64, 2
"""A value of so few elements, such as a learning rate, may join a chain from outside."""


class _Chain(NamedTuple):
    root: Value
    nodes: list[Node]
    inputs: list[Value]
    """But for those that come from constants."""
    outputs: list[Value]

    @property
    def axes(self) -> Axes:
        """Those of the devices that would work on it together."""
        return max((x.sharding.tiled for x in (self.root, *self.outputs)), key=ax.count)


def spread_chains(b: Editor) -> None:
    for region in b.body.regions():
        chains = [_chain(root, nodes) for root, nodes in _by_root(region).items() if any(map(_needs_traffic, nodes))]
        alike = defaultdict[Hashable, list[_Chain]](list)
        for chain in filter(_is_worthwhile, chains) if len(chains) > 1 else ():
            alike[_signature(chain)].append(chain)
        for group in (group for group in alike.values() if len(group) > 1):
            _spread_group(b, region, group)


def _by_root(region: Region) -> dict[Value, list[Node]]:
    """The nodes that follow from one tensor, and from nothing else that is large.

    A small value that is made of several tensors, as their joint norm is, ends their chains. New ones start after it.
    """
    roots, found = dict[Value, Value | None](), defaultdict[Value, list[Node]](list)
    joint = set[Value]()
    for node in region.nodes:
        large, is_joint = list[Value](), False
        for x in inputs_of(node):
            is_joint = is_joint or x in joint
            if not x.depth and (root := roots.get(x, x)) and root not in large and math.prod(root.shape) > _SMALL:
                large.append(root)
        if len(large) > 1 or is_joint:
            joint.update([x for x in node.results if not large or math.prod(x.shape) <= _SMALL])
        elif large and not node.is_result:
            found[large[0]].append(node)
            for x in node.results:
                roots[x] = large[0]
        if not large:
            roots |= dict.fromkeys(node.results)
    return found


def _chain(root: Value, nodes: list[Node]) -> _Chain:
    inside, made = set(with_inner(nodes)), [x for node in nodes for x in node.results]
    inputs = {x: None for node in nodes for x in inputs_of(node) if not x.depth and x.node not in inside}
    return _Chain(root, nodes, list(inputs), [x for x in made if not inside.issuperset(x.users)])


def _needs_traffic(node: Node) -> int:
    """About how many bytes a device receives for the op, if its operands are split as advised."""
    if node.regions:
        return (node.trips or 1) * sum(_needs_traffic(inner) for region in node.regions for inner in region.nodes)
    if not node.rules or node.rules[0].cheap:
        return 0
    rule, used = node.rules[0], [x for x in node.operands if not x.depth]
    wishes = [
        rule.project(dims, x.sharding, operand=True) for x, dims in zip(node.operands, rule.operands) if x in used
    ]
    axes = rule.merged(wishes, ())
    fits = all(
        tuple(own[: len(has)] for own, has in zip(rule.tiling(dims, axes, operand=True), x.sharding.dims))
        == x.sharding.dims
        for x, dims in zip(node.operands, rule.operands)
        if x in used
    )
    if fits and not any(axes[f] for f in rule.reduced):
        return 0
    sizes = [x.tensor.bytes for x in (node.results if fits else used)]
    return min(sizes) if rule.heavy or fits else max(sizes)


def _is_worthwhile(chain: _Chain) -> bool:
    manual, values = chain.root.sharding.manual, list(defined_by(chain.nodes))
    if not all(map(is_pure, chain.nodes)) or any(x.bound or x.sharding.manual != manual for x in values if not x.depth):
        return False
    dealt = sum(x.tensor.shard_bytes(x.sharding) for x in chain.inputs + chain.outputs)
    return sum(map(_needs_traffic, chain.nodes)) > _LEAST_GAIN * dealt


def _signature(chain: _Chain) -> Hashable:
    """Equal for chains that compute the same of their inputs."""
    numbers: dict[Value, Hashable] = {x: i for i, x in enumerate(chain.inputs)}
    found: list[Hashable] = [chain.root.sharding, chain.axes, *(x.tensor for x in chain.inputs)]

    def name(value: Value) -> Hashable:
        if value not in numbers and value.node:  # a constant from outside
            describe(value.node)
        return numbers[value]

    def describe(node: Node) -> None:
        operands = tuple(map(name, node.operands))
        for region in node.regions:
            numbers.update((x, len(numbers)) for x in region.arguments)
            for inner in region.nodes:
                describe(inner)
            found.append(tuple(map(name, region.results)))
        numbers.update((x, len(numbers)) for x in node.results)
        written = (key for key in node.attributes if key not in node.annotations and not key.startswith("sdy."))
        attributes = tuple((key, repr(node.attributes[key])) for key in written)
        is_opaque = not all(node.reducers) or node.name == "stablehlo.select_and_scatter"  # Its regions are not read.
        types = tuple(x.tensor for x in node.results)
        found.append((node.name, node.rules, operands, types, attributes, node.reducers, node if is_opaque else None))

    for node in chain.nodes:
        describe(node)
    return *found, tuple(map(name, chain.outputs))


def _spread_group(b: Editor, region: Region, chains: Sequence[_Chain]) -> None:
    """Deals the chains out in rounds. Together those are at least half full, and the last chain fills them up."""
    made = [x for chain in chains for x in chain.outputs]
    dependent = {*made, *defined_by(depending_on(made, region.nodes))}
    chains = [chain for chain in chains if dependent.isdisjoint(chain.inputs)]
    axes = chains[0].axes if len(chains) > 1 else ()
    while axes and ax.count(axes) > 2 * len(chains):
        axes = axes[:-1]
    for start in range(0, len(chains), ax.count(axes)) if axes else ():
        if not _bring_together(b, region, dealt := chains[start : start + ax.count(axes)]):
            return
        first, *others = (node for chain in dealt for node in chain.nodes)
        b.edits |= dict.fromkeys(others, lambda: None)
        b.edits[first] = functools.partial(_deal, b, dealt, axes)


def _bring_together(b: Editor, region: Region, chains: Sequence[_Chain]) -> bool:
    """Delays the chains, and all that needs them, until their last input is there. Effects would keep that from it."""
    nodes = [node for chain in chains for node in chain.nodes]
    makers = {x.node for node in nodes for x in inputs_of(node)} - set(nodes)
    ready = max((i + 1 for i, node in enumerate(region.nodes) if node in makers), default=0)
    members = set(nodes)
    earlier, later = (
        [node for node in part if node not in members] for part in (region.nodes[:ready], region.nodes[ready:])
    )
    outputs = [x for chain in chains for x in chain.outputs]
    delayed = depending_on(outputs, earlier)
    if not all(map(is_pure, delayed)) or not b.are_untouched(depending_on(outputs, earlier + later)):
        return False
    waiting = set(delayed)
    region.nodes = [node for node in earlier if node not in waiting] + nodes + delayed + later
    return True


def _deal(b: Editor, chains: Sequence[_Chain], axes: Axes) -> None:
    model, count, shared, stacked = chains[0], ax.count(axes), {}, {}

    def as_rows(stack: Value, like: Value) -> Value:
        """The stack, with each row split as `like` is advised to be."""
        return b.constrain(stack, Sharding(b.names.devices, ((), *like.sharding.dims), manual=b.manual))

    for x, *others in zip(*(chain.inputs for chain in [*chains, *[chains[-1]] * (count - len(chains))])):
        if set(others) == {x}:
            shared[x] = b.get(x)
        else:
            rows = [b.reshape(b.get(own), (1, *x.shape)) for own in (x, *others)]
            stacked[x] = as_rows(b.op("concatenate", x.tensor.with_shape((count, *x.shape)), *rows, dimension=0), x)

    with b.within(axes):
        values = {x: b.reshape(b.enter(stack, axes, 0), x.shape) for x, stack in stacked.items()}
        own = set(defined_by(model.nodes))
        for x in (x for node in model.nodes for x in inputs_of(node) if x not in own):
            b.brought_inside(x, values, lambda x: b.enter(shared[x], axes))
        b.inline(model.nodes, values)
        results = [b.reshape(values[x], (1, *x.shape)) for x in model.outputs]

    for result, outputs in zip(results, zip(*(chain.outputs for chain in chains))):
        stack = as_rows(b.leave(result, axes, 0), outputs[0])
        for row, x in enumerate(outputs):
            b.replace(x, b.reshape(b.block(stack, [row] + [0] * len(x.shape), (1, *x.shape)), x.shape))
