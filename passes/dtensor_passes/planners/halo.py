"""Plans how each device gets its stretch of one dimension, in few collectives however many devices there are.

An exchange takes a round for each tile that a device reads, or for each device that reads a tile. Where that is too
many, the tiles are first made larger, in the cheaper of two ways:

    a wide window      neighbours gather their tiles, and the exchange then moves these larger ones
    a short prefix     all devices add up the one span that anybody reads, and each cuts its stretch from that
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes

from .cost import BYTES, Transfer
from .exchange import Column, Exchange
from .window import Stretch, plan_stretch

# An exchange may always take a few rounds, and more while planning them, which is a step for each device, stays quick.
_FEW_ROUNDS, _MANY_ROUNDS, _MAX_PIECES = 4, 16, 4096


class HaloPlan(NamedTuple):
    exchange: Exchange
    """The last step."""
    joined: Axes = ()
    """The axes along which tiles are gathered first, or along which `span` is added up."""
    span: range | None = None


@functools.lru_cache(4096)
def plan_halo(tile: int, have: Axes, held: Column, stretch: Stretch, can_mask: bool) -> HaloPlan:
    """The dimension is split along `have` into tiles of `tile` elements, and participant `t` holds tile `held[t]`.

    `can_mask` says whether the elements have a zero, with which those that a device lacks can be masked in a sum.
    """
    parts = np.array([(t, low, high) for t, own in enumerate(stretch.parts) for low, high, _ in own if low < high])
    limit = max(_FEW_ROUNDS, min(_MANY_ROUNDS, _MAX_PIECES // len(held))) * len(stretch.parts[0])
    if not len(parts) or _rounds(parts, tile, ax.count(have), len(held)) <= limit:
        return HaloPlan(plan_stretch(tile, held, stretch))

    for kept in reversed(range(len(have))):
        group = ax.count(have[kept:])
        if _rounds(parts, tile * group, ax.count(have[:kept]), len(held)) <= limit:
            break
    plans = [HaloPlan(plan_stretch(tile * group, tuple(t // group for t in held), stretch), have[kept:])]
    if can_mask:
        span = range(int(parts[:, 1].min()), int(parts[:, 2].max()))
        plans.append(HaloPlan(plan_stretch(len(span), (0,) * len(held), stretch.shifted(-span.start)), have, span))
    return min(plans, key=lambda plan: BYTES.total(halo_transfers(plan, tile, have, 1)))


def halo_transfers(plan: HaloPlan, tile: int, axes: Axes, element_bytes: int) -> list[Transfer]:
    """`axes` are the participants'. An element of the dimension takes `element_bytes`, over all other dimensions."""
    transfers = [Transfer("collective_permute", axes, size * element_bytes) for size in plan.exchange.permuted]
    if plan.span is not None:
        transfers.insert(0, Transfer("all_reduce", plan.joined, len(plan.span) * element_bytes))
    elif plan.joined:
        transfers.insert(0, Transfer("all_gather", plan.joined, tile * element_bytes))
    return transfers


def _rounds(parts: ax.Table, tile: int, tiles: int, participants: int) -> int:
    """About how many rounds an exchange takes, for rows of (reader, low, high). One piece is taken to be local."""
    reader, first, end = parts[:, 0], parts[:, 1] // tile, (parts[:, 2] - 1) // tile + 1
    most_tiles = np.bincount(reader, end - first).max()
    most_readers = np.cumsum(np.bincount(first, minlength=tiles + 1) - np.bincount(end, minlength=tiles + 1)).max()
    return int(max(most_tiles, -(-most_readers * tiles // participants))) - 1
