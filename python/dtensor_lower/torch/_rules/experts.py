"""The kernels of a mixture of experts, in which no rank holds all tokens or all experts.

Rows travel once, by all-to-all, to where a split index names them. Sorted by expert they are split evenly, so each rank
has the same work, and fetches the few experts that its rows need. How much goes where depends on the index or on the
experts' offsets, which the host must therefore wait for.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_lower.torch._recording.calls import Kernel
from dtensor_lower.torch._rules.factors import Function, Inner, OpRule, Site, in_blocks
from dtensor_lower.torch._rules.registry import rule_for

_c10d = torch.ops._c10d_functional


@rule_for("dtensor_lower.grouped_mm")
def _grouped_product(call: Kernel) -> list[OpRule]:
    """The offsets count rows of the first operand, or the contracted dimension.

    Where rows are split, a rank needs only the one or two experts that its rows belong to. The further rules fetch
    those from weights that are split along the same axes, or send their gradients there.
    """
    a, b, offsets = call.operands
    rule = OpRule([["rows", "k"], [None, "k", "j"], [None], ["rows", "j"]], ["k"], local=_own_rows, placed=["rows"])
    rule, weights = rule.but(flops=2 * math.prod(a.shape) * b.shape[-1]), 1 if b.rank == 3 else 3
    if b.rank == 2:
        rule = rule.but(labels=[["i", "rows"], ["rows", "j"], [None], [None, "i", "j"]], summed=["rows"])
    kind = "all_gather" if b.rank == 3 else "reduce_scatter"
    inner = [Inner(kind, "rows", weights, is_of_whole=b.rank == 2, experts=max(1, *offsets.shape))]
    found = [rule]
    for dim in (1, 2):
        labels = [list(own) for own in rule.labels]
        labels = [[None if label == labels[weights][dim] else label for label in own] for own in labels]
        labels[weights][dim] = "rows"
        found.append(rule.but(labels=labels, inner=inner, local=functools.partial(_with_own_experts, dim)))
    return found


def _own_rows(site: Site) -> Function:
    """The offsets count all rows, and a rank has some of them."""
    if (rows := site.spans.get("rows")) is None:
        return grouped_mm
    return lambda a, b, ends: grouped_mm(a, b, (ends - rows.start).clamp(0, len(rows)))


def _opaque(fake: Function) -> Callable[[Function], Function]:
    """For a function that cannot run on fake tensors. To those it is one op, whose result `fake` gives."""

    def register(function: Function) -> Function:
        op = torch.library.custom_op(f"dtensor_lower::{function.__name__.lstrip('_')}", function, mutates_args=())
        op.register_fake(fake)
        return lambda x, *others: (op if is_fake(x) else function)(x, *others)

    return register


def aligned(x: Tensor) -> Tensor:
    """Some kernels read the rows of a matrix 16 bytes at a time."""
    if x.stride(-1) == 1 and not any(stride % 8 for stride in x.stride()[:-1]):
        return x
    return torch.constant_pad_nd(x, (0, -x.shape[-1] % 8)).contiguous()[..., : x.shape[-1]]


@_opaque(lambda a, b, ends: a.new_empty([*(ends.shape if b.ndim == 2 else ()), a.shape[0], b.shape[-1]]))
def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    a, b = (aligned(x.mT).mT if x.stride(-2) == 1 else aligned(x) for x in (a, b))
    return torch._grouped_mm(a, b, ends).contiguous()


def peers_along(site: Site, along: Axes) -> tuple[str, list[int]]:
    """The group along some of the axes that split the first operand, and the coordinate of each of its ranks."""
    if not along:
        return "", [0]
    name, positions = site.mover.group(along, site.shardings[0].axes)
    return name, ax.coordinates(along, along[0].devices)[list(positions)].tolist()


def _exchanged(x: Tensor, received: Sequence[int], sent: Sequence[int], group: str) -> Tensor:
    return _c10d.wait_tensor(_c10d.all_to_all_single(x.contiguous(), received, sent, group)) if group else x


def routed(site: Site) -> Function:
    """For a kernel whose operands are a table, an index into its rows, and perhaps the values for those."""
    if "rows" not in site.axes:
        return site.kernel.bound()
    group, tiles = peers_along(site, site.axes["rows"])
    if len(site.kernel.operands) == 2:
        return lambda table, index: _fetch_rows(table, index, group, tiles)
    adds = bool(site.kernel.name == "index_add" or site.kernel.get("accumulate"))
    return lambda table, index, values: _put_rows(table, index, values, adds, group, tiles)


def _route(index: Tensor, rows: int, group: str, tiles: list[int]) -> tuple[Tensor, Tensor, list[int], list[int]]:
    """Gives the order in which the index leaves, the rows that others name here, and how many arrive and leave."""
    index = torch.where(index < 0, index + rows * len(tiles), index)
    ranks, order = (
        index.new_tensor(tiles).argsort()[(index // rows).masked_fill(index < 0, len(tiles))].sort(stable=True)
    )
    counts, ones = torch.bincount(ranks, minlength=len(tiles)), [1] * len(tiles)
    received, sent = torch.stack([_exchanged(counts, ones, ones, group), counts]).tolist()
    return order, _exchanged(index[order] % rows, received, sent, group), received, sent


@_opaque(lambda table, index, *_: table.new_empty(len(index), *table.shape[1:]))
def _fetch_rows(table: Tensor, index: Tensor, group: str, tiles: list[int]) -> Tensor:
    order, asked, received, sent = _route(index, len(table), group, tiles)
    rows = _exchanged(table[asked], sent, received, group)
    return torch.empty_like(rows).index_copy_(0, order, rows)


@_opaque(lambda table, *_: table.new_empty(table.shape))
def _put_rows(table: Tensor, index: Tensor, values: Tensor, adds: bool, group: str, tiles: list[int]) -> Tensor:
    order, named, received, sent = _route(index, len(table), group, tiles)
    return table.index_put([named], _exchanged(values[order], received, sent, group), adds).contiguous()


def _with_own_experts(dim: int, site: Site) -> Function:
    """For a grouped product whose weights, or their gradients, are split along `dim` as its rows are.

    Each part of an expert reaches a block of ranks once, and is then shared inside it, where links are faster.
    """
    if "rows" not in site.axes:
        return grouped_mm
    axes, (experts,) = site.axes["rows"], site.kernel.operands[2].shape
    between, within = (peers_along(site, along) for along in in_blocks(axes, experts))
    tile = int(ax.coordinates(axes, axes[0].devices)[site.mover.position])
    return lambda a, b, ends: _expert_product(a, b, ends, list(site.shape), dim, tile, *between, *within)


@_opaque(lambda a, b, ends, shape, *_: a.new_empty(shape))
def _expert_product(
    a: Tensor,
    b: Tensor,
    ends: Tensor,
    shape: list[int],
    dim: int,
    tile: int,
    between: str,
    blocks: list[int],
    within: str,
    places: list[int],
) -> Tensor:
    """`blocks` and `places` are the coordinates of the ranks in the groups `between` and `within`."""
    rows, listed, length = b.shape[0] if b.ndim == 2 else a.shape[0], ends.tolist(), len(places)
    expert_of = functools.partial(bisect.bisect_right, listed, hi=len(listed) - 1)
    spans = [slice(expert_of(at * length * rows), expert_of((at + 1) * length * rows - 1) + 1) for at in blocks]
    own = (ends[spans[blocks.index(tile // length)]] - tile * rows).clamp(0, rows)
    counts, own_counts = [span.stop - span.start for span in spans], [len(own)] * len(blocks)
    tiles = [block * length + place for place in places for block in blocks]
    if b.ndim == 3:
        parts = _exchanged(torch.cat([b[span] for span in spans]), own_counts, counts, between)
        parts = _c10d.wait_tensor(_c10d.all_gather_into_tensor(parts, length, within)) if within else parts
        by_tile = dict(zip(tiles, parts.split(len(own))))
        return grouped_mm(a, torch.cat([by_tile[each] for each in sorted(tiles)], dim), own)
    total = a.new_zeros(shape, dtype=torch.promote_types(a.dtype, torch.float32))
    chunks = grouped_mm(a, b, own).chunk(len(tiles), dim)
    parts = torch.cat([chunks[each] for each in tiles])
    if within:
        parts = _c10d.wait_tensor(_c10d.reduce_scatter_tensor(parts.to(total.dtype), "sum", length, within))
    for span, term in zip(spans, _exchanged(parts, counts, own_counts, between).split(counts)):
        total[span] += term
    return total.to(a.dtype)
