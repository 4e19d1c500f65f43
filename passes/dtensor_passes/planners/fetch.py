"""The exchange in which every device fetches its new shard from devices that hold the pieces."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Table
from dtensor_dialect.sharding import Shape, Sharding

from .exchange import Block, Column, Exchange, Round, Want, plan_exchange


@functools.lru_cache(1024)
def plan_fetch(shape: Shape, before: Sharding, after: Sharding) -> Exchange:
    if not shape:  # A scalar has no dimension to mask along.
        return plan_fetch((1,), before._replace(dims=((),)), after._replace(dims=((),)))
    old, new = before.shard_shape(shape), after.shard_shape(shape)
    sizes = list(zip(before.counts, after.counts, old, new))
    within = all(b % a == 0 and held == b // a * n for a, b, held, n in sizes)
    aligned = before.is_even(shape) and after.is_even(shape) and all(max(a, b) % min(a, b) == 0 for a, b, _, _ in sizes)
    if (within or aligned) and before.owner is None and after.owner is None and 0 not in shape:
        return _in_equal_pieces(shape, before, after)
    tiles = [tile if before.owner in (None, device) else None for device, tile in enumerate(before.tiles())]
    wants = []
    for device, box in enumerate(after.boxes(shape)):
        low = tuple(side.start for side in box)
        wants.append([Want(low, tuple(side.stop for side in box), low)] if after.owner in (None, device) else [])
    realms = ax.coordinates(before.manual + before.partial, before.devices).tolist()
    return plan_exchange(old, tiles, wants, new, realms, tight=True)


class _Move(NamedTuple):
    """One round: each sender's receiver, and for every device which piece of its new shard it would get."""

    senders: Table
    receivers: Table
    pieces: Table


def _in_equal_pieces(shape: Shape, before: Sharding, after: Sharding) -> Exchange:
    """The usual case, for all devices at once: along each dimension, the tiles of one side lie inside the other's.

    The coarser tiles of each dimension cut the tensor into cells. A new shard lies in one cell, and has one piece
    from each old tile there.
    """
    devices, new, realm = before.devices, after.shard_shape(shape), before.manual + before.partial
    size = tuple(map(min, before.shard_shape(shape), new))
    grid = tuple(whole // part for whole, part in zip(new, size))
    old_cell = new_cell = ax.coordinates(realm, devices)
    own_piece, filled = np.zeros(devices, np.int64), np.ones(devices, bool)
    offsets = np.zeros((len(shape), devices), np.int64)
    for d, (old_count, new_count) in enumerate(zip(before.counts, after.counts)):
        old_tile, new_tile = (ax.coordinates(sharding.dims[d], devices) for sharding in (before, after))
        cells = min(old_count, new_count)
        old_cell, own_piece = old_cell * cells + old_tile // grid[d], own_piece * grid[d] + old_tile % grid[d]
        new_cell = new_cell * cells + new_tile // (new_count // cells)
        offsets[d] = new_tile % (new_count // cells) * size[d]
        filled &= new_tile * new[d] < shape[d]

    rounds, zeros = list[Round](), (0,) * devices
    for senders, receivers, pieces in _moves(old_cell, new_cell, own_piece, math.prod(grid), filled):
        read, ends = np.repeat(offsets[:, receivers[:1]], devices, 1), np.zeros(devices, np.int64)
        read[:, senders], ends[receivers] = offsets[:, receivers], size[0]
        write = [index * part for index, part in zip(np.unravel_index(pieces, grid), size)]
        keep = None
        if rounds and len(receivers) < devices:
            keep = ((zeros, tuple(ends.tolist())), *((zeros, (n,) * devices) for n in size[1:]))
        block = Block(size, (), _columns(read), _columns(write), keep)
        pairs = () if senders is receivers else tuple(zip(senders.tolist(), receivers.tolist()))
        rounds.append(Round((block,), pairs))
    return Exchange(new, tuple(rounds))


def _moves(old_cell: Table, new_cell: Table, own_piece: Table, count: int, filled: NDArray[np.bool_]) -> list[_Move]:
    """The devices of a cell start at different ones of its `count` pieces and go round, so no sender is asked twice."""
    held, stays = old_cell * count + own_piece, old_cell == new_cell
    holders = np.argsort(held, kind="stable").reshape(held.max() + 1, -1)
    first = own_piece
    if not stays.all():
        first = np.argsort(np.argsort(new_cell, kind="stable")) % count
    local = np.flatnonzero(filled & stays)
    moves = [_Move(local, local, own_piece)] if len(local) else []
    for step in range(count):
        pieces = (first + step) % count
        needed = new_cell * count + pieces
        remote = np.flatnonzero(filled & (held != needed))
        remote = remote[np.argsort(needed[remote], kind="stable")]
        replica = np.arange(len(remote)) - np.searchsorted(needed[remote], needed[remote])
        if len(remote):
            moves.append(_Move(holders[needed[remote], replica], remote, pieces))
    return moves


def _columns(rows: Iterable[Table]) -> tuple[Column, ...]:
    return tuple(tuple(row.tolist()) if row.any() else (0,) * len(row) for row in rows)


def least_to_fetch(shape: Shape, before: Sharding, after: Sharding) -> tuple[int, int]:
    """The most pieces, and the most elements, that any device lacks. No exchange has fewer rounds or moves less."""
    if before.owner is not None or after.owner is not None:
        return 0, 0
    wanted, held, pieces = (np.ones(before.devices, np.int64) for _ in range(3))
    for size, old, new, *axes in zip(
        shape, before.shard_shape(shape), after.shard_shape(shape), before.dims, after.dims
    ):
        start, low = (ax.coordinates(along, before.devices) * tile for along, tile in zip(axes, (old, new)))
        high = np.minimum(low + new, size)
        wanted *= np.maximum(high - low, 0)
        held *= np.maximum(np.minimum(high, start + old) - np.maximum(low, start), 0)
        pieces *= (high - 1) // old - low // old + 1
    remote = np.where(held > 0, pieces - 1, pieces)
    return int(remote[wanted > 0].max(initial=0)), int((wanted - held).max())
