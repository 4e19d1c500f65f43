"""Writes a bucket of collectives as one of PyTorch's functional collectives, on a flat buffer."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Proxy

from dtensor_dialect.collective import Collective
from dtensor_lower.torch._ranks import Group

_REDUCTIONS = {"Add": "sum", "Mul": "product", "Min": "min", "Max": "max", "Any": "max", "All": "min"}
_CARRIERS = {torch.bool: torch.uint8, torch.int16: torch.int32}  # for the types that gloo or NCCL cannot reduce
_c10d = torch.ops._c10d_functional


class RankCollective(NamedTuple):
    """One collective of one tensor, as this rank sees it. `member` is its place in the group."""

    collective: Collective
    group: Group
    member: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return len(self.group.ranks)

    @property
    def nbytes(self) -> int:
        """Of the operand or the result, whichever is larger."""
        return math.prod(self.shape) * self.dtype.itemsize * (self.size if self.collective.kind == "all_gather" else 1)

    @property
    def bucket(self) -> Hashable:
        """Equal for the exchanges that can travel together."""
        return (
            self.collective.kind,
            self.collective.groups,
            self.collective.reduce_op,
            self.collective.pairs,
            self.dtype,
        )

    @property
    def block(self) -> list[int]:
        """The shape of what one member sends to another."""
        split = dict(self.collective.split)
        return [size // split.get(dim, 1) for dim, size in enumerate(self.shape)]


def start(exchanges: Sequence[RankCollective], operands: Sequence[Proxy]) -> Proxy:
    """Gives the buffer that is being received. Where it has a block for each member, each is a row."""
    first, rows = exchanges[0], [_packed(exchange, x) for exchange, x in zip(exchanges, operands)]
    buffer = torch.cat(rows, -1) if rows[1:] else rows[0].contiguous()
    (name, ranks), kind, reduction = (
        first.group,
        first.collective.kind,
        _REDUCTIONS.get(first.collective.reduce_op or ""),
    )
    if first.dtype in _CARRIERS:
        buffer = buffer.to(_CARRIERS[first.dtype])
    if first.collective.split:
        buffer = _reordered(buffer, sorted(range(first.size), key=ranks.__getitem__)).reshape(-1)
    length = sum(math.prod(exchange.block) for exchange in exchanges)
    if kind == "all_reduce":
        return _c10d.all_reduce.default(buffer, reduction, name)
    if kind == "all_gather":
        return _c10d.all_gather_into_tensor.default(buffer, first.size, name)
    if kind == "reduce_scatter":
        return _c10d.reduce_scatter_tensor.default(buffer, reduction, first.size, name)
    received, sent = [length] * first.size, [length] * first.size
    if kind == "collective_permute":
        pairs, me = {(ranks[source], ranks[target]) for source, target in first.collective.pairs}, ranks[first.member]
        received = [length if (other, me) in pairs else 0 for other in range(first.size)]
        sent = [length if (me, other) in pairs else 0 for other in range(first.size)]
        buffer = buffer.narrow(0, 0, sum(sent))
    return _c10d.all_to_all_single.default(buffer, received, sent, name)


def finish(exchanges: Sequence[RankCollective], buffer: Proxy) -> list[Proxy]:
    """Waits for the buffer that `start` gave, and gives each exchange's result."""
    first, lengths = exchanges[0], [math.prod(exchange.block) for exchange in exchanges]
    buffer = _c10d.wait_tensor.default(buffer)
    if first.dtype in _CARRIERS:
        buffer = buffer.to(first.dtype)
    if first.collective.concat:
        buffer = _reordered(buffer.reshape(first.size, sum(lengths)), first.group.ranks)
    elif first.collective.pairs and all(target != first.member for _, target in first.collective.pairs):
        buffer = torch.cat([buffer, buffer.new_zeros(sum(lengths))])
    parts = buffer.split(lengths, -1) if lengths[1:] else [buffer]
    return [_unpacked(exchange, parts[index]) for index, exchange in enumerate(exchanges)]


def _packed(exchange: RankCollective, x: Proxy) -> Proxy:
    if not exchange.collective.split:
        return x.reshape(-1)
    ((dim, count),), block = exchange.collective.split, exchange.block
    return x.reshape([*block[:dim], count, *block[dim:]]).movedim(dim, 0).reshape(count, math.prod(block))


def _unpacked(exchange: RankCollective, part: Proxy) -> Proxy:
    if exchange.collective.concat:
        ((dim, count),) = exchange.collective.concat
        part = part.reshape([count, *exchange.block]).movedim(0, dim)
    return part.reshape(exchange.collective.result_shape(exchange.shape))


def _reordered(rows: Proxy, order: Sequence[int]) -> Proxy:
    return rows if list(order) == sorted(order) else torch.stack([rows[index] for index in order])
