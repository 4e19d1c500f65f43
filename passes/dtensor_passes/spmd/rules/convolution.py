"""Convolutions."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir

from ...emit.local import shape_of
from ...emit.stablehlo import array, i64
from ...planners.window import LocalWindow, Window, ceil_div, split_kernel, split_outputs
from ..graph import Node
from .book import numbers, pairs, pairs_attr, rules_for, table_for
from .contraction import can_sum
from .rule import Choice, Halo, Rule, Site
from .window import is_pointwise


class _Split(enum.Enum):
    """What a spatial dimension's factor splits, as (input, kernel, output). The last two spell dots as convolutions."""

    OUTPUTS = (0, 2)
    KERNEL = (0, 1)
    KERNEL_AND_OUTPUTS = (1, 2)
    ALL = (0, 1, 2)


@dataclass(frozen=True)
class _Spatial:
    window: Window
    split: _Split
    dims: tuple[int, ...]
    factor: int


def _split(w: Window, filter_gradient: bool) -> _Split:
    n = w.kernel
    if n > 1 and w == Window(1, n, n, 1, n - 1, n - 1, reverse=True):
        return _Split.KERNEL_AND_OUTPUTS
    if n > 1 and w == Window(n, n, n, n - 1, base=n):
        return _Split.ALL
    return _Split.KERNEL if filter_gradient and n > 1 and w.base == 1 and n >= w.outputs else _Split.OUTPUTS


@rules_for(
    "convolution",
    "dimension_numbers window_strides padding lhs_dilation rhs_dilation window_reversal"
    " feature_group_count batch_group_count",
)
def convolution(node: Node) -> list[Rule]:
    """Batch, output features and groups with no traffic; input features leave a pending sum. A spatial dimension
    splits the outputs, with a halo exchange, or the kernel, as in a filter gradient, which leaves a pending sum."""
    lhs, rhs, out = (value.shape for value in node.operands + node.results)
    labels = [
        re.findall(r"\w+", group) for group in re.findall(r"\[(.*?)\]", str(node.op.attributes["dimension_numbers"]))
    ]
    rank = len(lhs) - 2
    places = [tuple(side.index(str(s)) for side in labels) for s in range(rank)]
    strides, base, dilation = (
        numbers(node, name, [1] * rank) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    padding, reverse = pairs(node, "padding", rank), numbers(node, "window_reversal", [False] * rank)
    windows = [
        Window(lhs[a], rhs[b], out[c], strides[s], *padding[s], base[s], dilation[s], reverse[s])
        for s, (a, b, c) in enumerate(places)
    ]
    feature_groups, batch_groups = (node.op.attributes[f"{kind}_group_count"].value for kind in ("feature", "batch"))

    def at(tensor: int, label: str) -> tuple[int, int]:
        return tensor, labels[tensor].index(label)

    def build(splits: list[_Split], side: str | None) -> Rule:
        table, groups, reduced = table_for(node), feature_groups * batch_groups, set()
        if groups > 1:
            table.add(groups, at(0, "f" if feature_groups > 1 else "b"), at(1, "o"), at(2, "f"))
        for size, *where in (
            (out[at(2, "b")[1]], at(0, "b"), at(2, "b")),
            (out[at(2, "f")[1]] // groups, at(1, "o"), at(2, "f")),
            (rhs[at(1, "i")[1]], at(0, "f"), at(1, "i")),
        ):
            if size > 1 or groups == 1:
                factor = table.add(size, *where)
                reduced |= {factor} if where[1][0] == 1 else set()
        spatial = []
        for w, split, dims in zip(windows, splits, places):
            factor = table.add(w.kernel if split is _Split.KERNEL else w.outputs, *((t, dims[t]) for t in split.value))
            reduced |= {factor} if split is _Split.KERNEL else set()
            spatial.append(_Spatial(w, split, dims, factor))
        fetched = [s for s in spatial if s.split in (_Split.OUTPUTS, _Split.KERNEL) and not is_pointwise(s.window)]
        return _Convolution(
            *table.split(2),
            reduced=frozenset(reduced),
            whole=frozenset(() if can_sum(node) else reduced),
            elastic=frozenset((t, s.dims[t]) for s in fetched for t in s.split.value if t < 2),
            heavy=True,
            verb="contracts",
            halo_side=side,
            spatial=tuple(spatial),
            group_count="feature_group_count" if feature_groups > 1 else "batch_group_count" if groups > 1 else None,
        )

    forward, backward = ([_split(w, flag) for w in windows] for flag in (False, True))
    if forward == backward:
        return [build(forward, None)]
    rules = [build(backward, "lhs"), build(backward, "rhs")]
    large_kernel = any(s is _Split.KERNEL and w.kernel > w.outputs and w.kernel > 3 for s, w in zip(backward, windows))
    return [*rules, build(forward, None)] if large_kernel else [build(forward, None), *rules]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Convolution(Rule):
    spatial: tuple[_Spatial, ...]
    group_count: str | None
    """The attribute that counts the groups, which are factor 0."""

    def _local(self, s: _Spatial, choice: Choice) -> LocalWindow | None:
        tiles = ax.count(choice.axes[s.factor])
        if tiles == 1 or (0, s.dims[0]) not in self.elastic:
            return None
        if s.split is _Split.OUTPUTS:
            return split_outputs(s.window, tiles)
        return split_kernel(s.window, tiles, self.halo_side == "rhs")

    def halos(self, choice: Choice) -> Sequence[Halo]:
        return [
            Halo(t, s.dims[t], choice.axes[s.factor], stretch)
            for s in self.spatial
            if (local := self._local(s, choice))
            for t, stretch in enumerate((local.input, local.kernel))
            if stretch
        ]

    def emit(self, site: Site) -> Sequence[ir.Value]:
        # Back ends multiply by zeros to keep groups and dot dimensions apart, which would spread a NaN in padding.
        apart = [s.factor for s in self.spatial if s.split in (_Split.ALL, _Split.KERNEL_AND_OUTPUTS)]
        b, choice, operands = site.b, site.choice, site.without_padding(frozenset(apart + [0] * bool(self.group_count)))
        for halo in self.halos(choice):
            operands[halo.operand] = site.fetch(operands[halo.operand], halo, 0)
        shape, starts = list(site.shape), [b.coordinate(())] * len(site.shape)
        padding, strides, base = [], [], []
        for s in self.spatial:
            w, n = s.window, shape_of(operands[1])[s.dims[1]]
            if local := self._local(s, choice):
                shape[s.dims[2]] = local.outputs
                starts[s.dims[2]] = b.lookup(choice.axes[s.factor], local.skip or [0])
            padding.append(
                local.padding if local else (n - 1, n - 1) if s.split is _Split.KERNEL_AND_OUTPUTS else (w.low, w.high)
            )
            strides.append(max(1, n - 1) if s.split is _Split.ALL else w.stride)
            base.append(n if s.split is _Split.ALL else w.base)
        attrs = {"padding": pairs_attr(padding), "window_strides": array(strides), "lhs_dilation": array(base)}
        if self.group_count:
            attrs[self.group_count] = i64(ceil_div(self.sizes[0], ax.count(choice.axes[0])))
        return [b.block(site.clone(operands, shape, **attrs)[0], starts, site.shape)]
