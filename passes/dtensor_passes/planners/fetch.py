"""The exchange in which every device fetches its new shard from devices that hold the pieces."""

from __future__ import annotations

import functools

import numpy as np

from dtensor_dialect import axes as ax
from dtensor_dialect.sharding import Shape, Sharding

from .exchange import Block, Exchange, Round, Want, plan_exchange


@functools.lru_cache(1024)
def plan_fetch(shape: Shape, before: Sharding, after: Sharding) -> Exchange:
    if not shape:  # A scalar has no dimension to mask along.
        return plan_fetch((1,), before._replace(dims=((),)), after._replace(dims=((),)))
    old, new = before.shard_shape(shape), after.shard_shape(shape)
    within = all(b % a == 0 and held == b // a * n for a, b, held, n in zip(before.counts, after.counts, old, new))
    if within and before.owner is None and after.owner is None and 0 not in shape:
        return _from_one_tile_each(shape, before, after)
    tiles = [tile if before.owner in (None, device) else None for device, tile in enumerate(before.tiles())]
    wants = []
    for device, box in enumerate(after.boxes(shape)):
        low = tuple(side.start for side in box)
        wants.append([Want(low, tuple(side.stop for side in box), low)] if after.owner in (None, device) else [])
    realms = ax.coordinates(before.manual + before.partial, before.devices).tolist()
    return plan_exchange(old, tiles, wants, new, realms, tight=True)


def _from_one_tile_each(shape: Shape, before: Sharding, after: Sharding) -> Exchange:
    """The usual case, for all devices at once: each new shard lies inside one old tile."""
    devices, size, realm = before.devices, after.shard_shape(shape), before.manual + before.partial
    # Old tiles are numbered realm by realm. Each device holds one, and needs the one that contains its new shard.
    held, needed = ax.coordinates(realm + before.tiled, devices), ax.coordinates(realm, devices)
    offsets, filled = np.zeros((len(shape), devices), np.int64), np.ones(devices, bool)
    for d, (old, new) in enumerate(zip(before.counts, after.counts)):
        tile = ax.coordinates(after.dims[d], devices)
        needed, offsets[d] = needed * old + tile // (new // old), tile % (new // old) * size[d]
        filled &= tile * size[d] < shape[d]
    # The replicas of a tile take turns at serving those who need it.
    holders = np.argsort(held, kind="stable").reshape(ax.count(realm + before.tiled), -1)
    remote = np.flatnonzero(filled & (held != needed))
    remote = remote[np.argsort(needed[remote], kind="stable")]
    turn, replica = np.divmod(
        np.arange(len(remote)) - np.searchsorted(needed[remote], needed[remote]), holders.shape[1]
    )
    local = np.flatnonzero(filled & (held == needed))
    moves = [(local, local)] if len(local) else []  # (senders, receivers) of each round
    moves += [(holders[needed[remote], replica][turn == t], remote[turn == t]) for t in range(turn.max(initial=-1) + 1)]

    rounds, zeros = list[Round](), (0,) * devices
    for senders, receivers in moves:
        read, ends = np.repeat(offsets[:, receivers[:1]], devices, 1), np.zeros(devices, np.int64)
        read[:, senders], ends[receivers] = offsets[:, receivers], size[0]
        keep = ((zeros, tuple(ends.tolist())), *((zeros, (n,) * devices) for n in size[1:])) if rounds else None
        block = Block(size, (), tuple(map(tuple, read.tolist())), (zeros,) * len(shape), keep)
        rounds.append(Round((block,), () if senders is local else tuple(zip(senders.tolist(), receivers.tolist()))))
    return Exchange(size, tuple(rounds))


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
