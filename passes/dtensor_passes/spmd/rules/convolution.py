"""Convolutions."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from dtensor_dialect import axes as ax

from ...planners.window import LocalWindow, Window, split_kernel, split_outputs
from ..graph import Node
from .book import rules_for, table_for
from .rule import Choice, Halo, Rule, can_contract
from .window import is_pointwise


class Split(enum.Enum):
    """What a spatial dimension's factor splits, as (input, kernel, output). The last two spell dots as convolutions."""

    OUTPUTS = (0, 2)
    KERNEL = (0, 1)
    KERNEL_AND_OUTPUTS = (1, 2)
    ALL = (0, 1, 2)


@dataclass(frozen=True)
class Spatial:
    window: Window
    split: Split
    dims: tuple[int, ...]
    """Where the dimension is in the input, the kernel and the output."""
    factor: int


_INPUT, _KERNEL, _OUTPUT = range(3)


def _split(w: Window, filter_gradient: bool) -> Split:
    n = w.kernel
    if n > 1 and w == Window(1, n, n, 1, n - 1, n - 1, reverse=True):
        return Split.KERNEL_AND_OUTPUTS
    if n > 1 and w == Window(n, n, n, n - 1, base=n):
        return Split.ALL
    return Split.KERNEL if filter_gradient and n > 1 and w.base == 1 and n >= w.outputs else Split.OUTPUTS


@rules_for(
    "convolution",
    "dimension_numbers window_strides padding lhs_dilation rhs_dilation window_reversal"
    " feature_group_count batch_group_count",
)
def convolution(node: Node) -> list[Rule]:
    """Batch, output features and groups with no traffic; input features leave a pending sum. A spatial dimension
    splits the outputs, with a halo exchange, or the kernel, as in a filter gradient, which leaves a pending sum."""
    windows = _windows(node)
    forward = [_split(w, filter_gradient=False) for w in windows]
    backward = [_split(w, filter_gradient=True) for w in windows]
    by_outputs = _rule(node, windows, forward, None)
    if forward == backward:
        return [by_outputs]
    by_kernel = [_rule(node, windows, backward, side) for side in ("lhs", "rhs")]
    large_kernel = any(s is Split.KERNEL and w.kernel > w.outputs and w.kernel > 3 for s, w in zip(backward, windows))
    return [*by_kernel, by_outputs] if large_kernel else [by_outputs, *by_kernel]


def _spatial_dims(node: Node) -> list[tuple[int, ...]]:
    numbers = node.attributes["dimension_numbers"]
    return list(zip(*(numbers[f"{tensor}_spatial_dimensions"] for tensor in ("input", "kernel", "output"))))


def _windows(node: Node) -> list[Window]:
    lhs, rhs, out = (value.shape for value in node.operands + node.results)
    attributes, rank = node.attributes, len(lhs) - 2
    strides, base, dilation = (
        attributes.get(name, [1] * rank) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    padding, reverse = attributes.get("padding", [(0, 0)] * rank), attributes.get("window_reversal", [False] * rank)
    return [
        Window(lhs[a], rhs[b], out[c], strides[s], padding[s][0], padding[s][1], base[s], dilation[s], reverse[s])
        for s, (a, b, c) in enumerate(_spatial_dims(node))
    ]


def _rule(node: Node, windows: list[Window], splits: list[Split], halo_side: str | None) -> Rule:
    numbers, table = node.attributes["dimension_numbers"], table_for(node)
    kernel, out = node.operands[1].shape, node.results[0].shape
    in_batch = _INPUT, numbers["input_batch_dimension"]
    in_feature = _INPUT, numbers["input_feature_dimension"]
    kernel_in = _KERNEL, numbers["kernel_input_feature_dimension"]
    kernel_out = _KERNEL, numbers["kernel_output_feature_dimension"]
    out_batch = _OUTPUT, numbers["output_batch_dimension"]
    out_feature = _OUTPUT, numbers["output_feature_dimension"]

    by_feature = node.attributes["feature_group_count"] > 1
    group_count = "feature_group_count" if by_feature else "batch_group_count"
    groups, reduced = node.attributes[group_count], set()
    if groups > 1:
        table.add(groups, in_feature if by_feature else in_batch, kernel_out, out_feature)
    if (size := out[out_batch[1]]) > 1 or groups == 1:
        table.add(size, in_batch, out_batch)
    if (size := out[out_feature[1]] // groups) > 1 or groups == 1:
        table.add(size, kernel_out, out_feature)
    if (size := kernel[kernel_in[1]]) > 1 or groups == 1:
        reduced.add(table.add(size, in_feature, kernel_in))

    spatial = []
    for w, split, dims in zip(windows, splits, _spatial_dims(node)):
        factor = table.add(w.kernel if split is Split.KERNEL else w.outputs, *((t, dims[t]) for t in split.value))
        if split is Split.KERNEL:
            reduced.add(factor)
        spatial.append(Spatial(w, split, dims, factor))
    fetched = [s for s in spatial if s.split in (Split.OUTPUTS, Split.KERNEL) and not is_pointwise(s.window)]
    return ConvolutionRule(
        *table.split(2),
        reduced=frozenset(reduced),
        whole=frozenset(() if can_contract(node) else reduced),
        elastic=frozenset((t, s.dims[t]) for s in fetched for t in s.split.value if t != _OUTPUT),
        heavy=True,
        verb="contracts",
        halo_side=halo_side,
        spatial=tuple(spatial),
        group_count=group_count if groups > 1 else None,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvolutionRule(Rule):
    spatial: tuple[Spatial, ...]
    group_count: str | None
    """The attribute that counts the groups, which are factor 0."""

    def local_window(self, s: Spatial, choice: Choice) -> LocalWindow | None:
        tiles = ax.count(choice.axes[s.factor])
        if tiles == 1 or (0, s.dims[0]) not in self.elastic:
            return None
        if s.split is Split.OUTPUTS:
            return split_outputs(s.window, tiles)
        return split_kernel(s.window, tiles, self.halo_side == "rhs")

    def halos(self, choice: Choice) -> Sequence[Halo]:
        return [
            Halo(t, s.dims[t], choice.axes[s.factor], stretch)
            for s in self.spatial
            if (local := self.local_window(s, choice))
            for t, stretch in enumerate((local.input, local.kernel))
            if stretch
        ]
