"""Pooling and its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir

from ...emit.local import element_of, identity
from ...planners.window import LocalWindow, Window, split_inputs, split_outputs
from ..graph import Node
from .book import numbers, pairs, pairs_attr, rules_for, table_for
from .reduce import neutral
from .rule import Choice, Halo, Rule, Site


def _windows(node: Node, outputs: Sequence[int]) -> tuple[Window, ...]:
    shape = node.operands[0].shape
    kernel, strides, base, dilation = (
        numbers(node, name, [1] * len(shape))
        for name in ("window_dimensions", "window_strides", "base_dilations", "window_dilations")
    )
    padding = pairs(node, "padding", len(shape))
    return tuple(
        Window(size, kernel[d], outputs[d], strides[d], *padding[d], base[d], dilation[d])
        for d, size in enumerate(shape)
    )


def is_pointwise(w: Window) -> bool:
    return w == Window(w.size, 1, w.size, dilation=w.dilation, reverse=w.reverse)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Windowed(Rule):
    windows: tuple[Window, ...]

    def _local(self, choice: Choice) -> dict[int, LocalWindow]:
        split = split_inputs if isinstance(self, _SelectAndScatter) else split_outputs
        sharded = (d for d, axes in enumerate(choice.axes) if axes and not is_pointwise(self.windows[d]))
        return {d: split(self.windows[d], ax.count(choice.axes[d])) for d in sharded}

    def _run(self, site: Site, operands: list[ir.Value], lengths: dict[int, int]) -> list[ir.Value]:
        """The op on fetched operands, cut down to the shard."""
        local, b = self._local(site.choice), site.b
        padding = [local[d].padding if d in local else (w.low, w.high) for d, w in enumerate(self.windows)]
        shape = [lengths.get(d, size) for d, size in enumerate(site.shape)]
        starts = [b.lookup(axes, local[d].skip) if d in local else 0 for d, axes in enumerate(site.choice.axes)]
        return [b.block(x, starts, site.shape) for x in site.clone(operands, shape, padding=pairs_attr(padding))]


def _rule(node: Node, kind: type[_Windowed], windows: tuple[Window, ...], inputs: int, whole: set[int]) -> list[Rule]:
    table, tensors = table_for(node), [t for t, value in enumerate(node.operands + node.results) if value.shape]
    for d, size in enumerate(node.results[0].shape):
        table.add(size, *((t, d) for t in tensors))
    elastic = frozenset((i, d) for i in range(inputs) for d, w in enumerate(windows) if not is_pointwise(w))
    return [kind(*table.split(len(node.operands)), windows=windows, elastic=elastic, whole=frozenset(whole))]


class _ReduceWindow(_Windowed):
    def halos(self, choice: Choice) -> Sequence[Halo]:
        local = self._local(choice).items()
        return [Halo(i, d, choice.axes[d], w.input) for i in range(len(self.results)) for d, w in local]

    def emit(self, site: Site) -> Sequence[ir.Value]:
        operands, count = list(site.operands), len(self.results)
        for halo in self.halos(site.choice):
            i = halo.operand
            operands[i] = site.fetch(operands[i], halo, neutral(site, i, operands[count + i]))
        return self._run(site, operands, {d: w.outputs for d, w in self._local(site.choice).items()})


@rules_for("reduce_window", "window_dimensions window_strides base_dilations window_dilations padding")
def reduce_window(node: Node) -> list[Rule]:
    """Any dimension; each device fetches the halo that its windows read."""
    return _rule(node, _ReduceWindow, _windows(node, node.results[0].shape), len(node.results), set())


@dataclass(frozen=True, eq=False, kw_only=True)
class _SelectAndScatter(_Windowed):
    def halos(self, choice: Choice) -> Sequence[Halo]:
        local = self._local(choice).items()
        stretches = [(i, d, stretch) for d, w in local for i, stretch in enumerate((w.input, w.kernel))]
        return [Halo(i, d, choice.axes[d], stretch) for i, d, stretch in stretches if stretch]

    def emit(self, site: Site) -> Sequence[ir.Value]:
        operands = list(site.operands)
        for halo in self.halos(site.choice):
            x, name = operands[halo.operand], site.node.reducers[0] if halo.operand else _selects(site.node)
            operands[halo.operand] = site.fetch(x, halo, identity(name, element_of(x)) if name else 0)
        return self._run(site, operands, {d: w.input.length for d, w in self._local(site.choice).items()})


def _selects(node: Node) -> str | None:
    """ "Max" or "Min", if the select region is a plain comparison."""
    block = node.op.regions[0].blocks[0]
    compare = block.operations[0].operation
    if len(block.operations) != 2 or compare.name != "stablehlo.compare":
        return None
    direction = str(compare.attributes["comparison_direction"])[-3:-1]
    in_order = list(compare.operands) == list(block.arguments)
    return None if direction in ("EQ", "NE") else "Max" if direction.startswith("G") == in_order else "Min"


@rules_for("select_and_scatter", None)
def select_and_scatter(node: Node) -> list[Rule]:
    """Any dimension; each device fetches every window that touches its tile. A padded dimension needs a plain
    comparison as the selector, and a windowed one a known combiner; otherwise it is not split."""
    windows = _windows(node, node.operands[1].shape)
    whole = {
        d
        for d, w in enumerate(windows)
        if not is_pointwise(w) and (not node.reducers[0] or ((w.low > 0 or w.high > 0) and not _selects(node)))
    }
    return _rule(node, _SelectAndScatter, windows, 2, whole)
