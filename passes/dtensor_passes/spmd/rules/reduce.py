"""Reductions."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.axes import Axes

from ...emit.local import element_of, identity, shape_of
from ...emit.stablehlo import array
from ...planners.cost import Transfer
from ..graph import Node, splat_of
from .book import numbers, rules_for, table_for
from .rule import Choice, Rule, Site


def collective_reduction(node: Node) -> str | None:
    """The op's combiner, if an all-reduce can finish it."""
    name = node.reducers[0] if len(node.reducers) == 1 else None
    return name if name in ("Add", "Mul", "Min", "Max", "Any", "All") else None


def neutral(site: Site, index: int, init: ir.Value) -> ir.Value:
    """What padding must hold for a combiner: its identity if that is known, else the initial value."""
    name = site.node.reducers[index]
    return init if name is None else site.b.scalar(element_of(init), identity(name, element_of(init)))


@rules_for("reduce", "dimensions")
def reduce(node: Node) -> list[Rule]:
    """Kept dimensions with no traffic. A reduced one leaves a pending sum, product, minimum or maximum; with any other
    combiner or several results, the devices' results are gathered and reduced again."""
    count, dims, table = len(node.results), numbers(node, "dimensions"), table_for(node)
    shape = node.operands[0].shape
    kept = [d for d in range(len(shape)) if d not in dims]
    for d, size in enumerate(shape):
        outputs = [(2 * count + i, kept.index(d)) for i in range(count) if d in kept]
        table.add(size, *((i, d) for i in range(count)), *outputs)
    if name := collective_reduction(node):
        exact = name == "Add" and node.operands[0].tensor.element == node.results[0].tensor.element
        return [_Reduce(*table.split(2), reduced=frozenset(dims), reduction=name, once=(1,), linear=(0,) * exact)]
    return [_TwoStages(*table.split(2 * count))]


class _Reduce(Rule):
    def emit(self, site: Site) -> Sequence[ir.Value]:
        b, (x, init) = site.b, site.without_padding()
        nothing = identity(self.reduction, element_of(init))
        if not any(site.choice.axes[f] for f in self.reduced) or splat_of(site.node.operands[1]) == nothing:
            return site.clone([x, init])
        # XLA takes the initial value for an identity, and drops it if a shard has only one element to reduce.
        (result,) = site.clone([x, b.scalar(element_of(init), nothing)])
        return [b.combine(self.reduction, result, b.broadcast(b.convert(init, element_of(result)), site.shape, []))]


class _TwoStages(Rule):
    def _across(self, node: Node, choice: Choice) -> Axes:
        return sum((choice.axes[d] for d in sorted(numbers(node, "dimensions"))), ())

    def traffic(self, node: Node, choice: Choice) -> list[Transfer]:
        axes = self._across(node, choice)
        sizes = (value.tensor.shard_bytes(sharding) for value, sharding in zip(node.results, choice.results))
        return [Transfer("all_gather", axes, size) for size in sizes if axes]

    def emit(self, site: Site) -> Sequence[ir.Value]:
        b, count, axes = site.b, len(site.node.results), self._across(site.node, site.choice)
        if not axes:
            return site.clone(site.operands)
        inits = site.operands[count:]
        fills = [neutral(site, i, init) for i, init in enumerate(inits)]
        padded = site.padded_dims(0, frozenset(numbers(site.node, "dimensions")))
        shape = shape_of(site.operands[0])
        mask = b.within(shape, {d: site.valid(0, d) for d in padded})
        inputs = [
            b.select(mask, x, b.broadcast(fill, shape, [])) if padded else x for x, fill in zip(site.operands, fills)
        ]
        parts = [site.gather(b.reshape(x, [1, *site.shape]), axes, 0, "reduces") for x in site.clone(inputs + fills)]
        inits = [b.convert(init, element_of(part)) for init, part in zip(inits, parts)]
        return site.clone(parts + inits, dimensions=array([0]))
