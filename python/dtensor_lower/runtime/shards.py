"""Between global arrays and each device's shard of them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from dtensor_dialect import axes as ax
from dtensor_dialect.sharding import Sharding

_REDUCTIONS: dict[str, np.ufunc] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Min": np.minimum,
    "Max": np.maximum,
    "Any": np.logical_or,
    "All": np.logical_and,
    "And": np.bitwise_and,
    "Or": np.bitwise_or,
    "Xor": np.bitwise_xor,
}
_JUNK_INTEGER = 101


class HeldTile(NamedTuple):
    device: int
    box: tuple[slice, ...]
    """Its place in the global array."""
    data: np.ndarray


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or "float" in dtype.name


def split(array: np.ndarray, sharding: Sharding) -> list[np.ndarray]:
    """Each device's shard. Padding holds NaN, or a number that shows if it is used."""
    filler = np.nan if is_inexact(array.dtype) else _JUNK_INTEGER
    junk = np.full(sharding.shard_shape(array.shape), filler).astype(array.dtype)
    parts = _parts(array, ax.count(sharding.partial), sharding.reduction)
    shards = []
    for device, (box, part) in enumerate(
        zip(sharding.boxes(array.shape), ax.coordinates(sharding.partial, sharding.devices))
    ):
        shards.append(shard := junk.copy())
        if sharding.owner in (None, device):
            shard[_local(box)] = parts[part][box]
    return shards


def split_all(arrays: Sequence[np.ndarray], shardings: Sequence[Sharding], devices: int) -> list[list[np.ndarray]]:
    """The shards of a program's arguments, indexed [device][argument]."""
    columns = [split(array, sharding) for array, sharding in zip(arrays, shardings, strict=True)]
    return [[column[device] for column in columns] for device in range(devices)]


def tiles(shards: Sequence[np.ndarray], sharding: Sharding, shape: Sequence[int]) -> Iterator[HeldTile]:
    """What each device holds, without padding. Devices that share an unreduced tile give its reduction, once."""
    boxes = sharding.boxes(shape)
    for group in sharding.groups(sharding.partial).tolist():
        device = group[0]
        if sharding.owner in (None, device):
            parts = [shards[member][_local(boxes[device])] for member in group]
            yield HeldTile(device, boxes[device], _reduced(parts, sharding.reduction))


def assemble(shards: Sequence[np.ndarray], sharding: Sharding, shape: Sequence[int]) -> np.ndarray:
    array = np.empty(shape, shards[0].dtype)
    for tile in tiles(shards, sharding, shape):
        array[tile.box] = tile.data
    return array


def _local(box: tuple[slice, ...]) -> Any:
    return (*(slice(side.stop - side.start) for side in box), ...)


def _reduced(parts: Sequence[np.ndarray], reduction: str) -> np.ndarray:
    dtype = parts[0].dtype
    if len(parts) > 1 and is_inexact(dtype) and dtype.itemsize < 4:  # so that the sum is rounded once
        parts = [part.astype(np.float32) for part in parts]
    with np.errstate(all="ignore"):
        return np.asarray(functools.reduce(_REDUCTIONS[reduction], parts)).astype(dtype, copy=False)


def _parts(array: np.ndarray, count: int, reduction: str) -> list[np.ndarray]:
    """Arrays that reduce to exactly `array`, in any order. A program that takes one for the whole goes wrong.

    The parts take turns, element by element. An element x of a sum is 2x in one part and -x in the next, if there is
    room for that. Of a maximum it is x in one part, and x or something smaller in the others.
    """
    if count == 1:
        return [array]
    turn = np.arange(array.size).reshape(array.shape) % count
    with np.errstate(all="ignore"):
        if reduction == "Add":
            first, second, others = _terms(array)
        else:
            first = array
            second = others = _neutral_beside(array, reduction)
    return [np.where(turn == i, first, np.where((turn + 1) % count == i, second, others)) for i in range(count)]


def _neutral_beside(array: np.ndarray, reduction: str) -> np.ndarray:
    """An array that leaves `array` as it is when the two are reduced."""
    if reduction in ("Max", "Min"):
        neighbour = np.roll(array, 1)
        return np.where(neighbour < array if reduction == "Max" else neighbour > array, neighbour, array)
    return np.full(array.shape, _REDUCTIONS[reduction].identity).astype(array.dtype)


def _terms(array: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Two arrays whose sum is `array`, and zeros that leave the sign of a zero in it alone."""
    zeros = np.zeros_like(array)
    if array.dtype == np.bool_:
        return array, zeros, zeros
    if not is_inexact(array.dtype):
        return np.asarray(array + array), np.asarray(zeros - array), zeros
    zeros = np.where(array == zeros, array, -zeros)
    size = np.abs(array.astype(np.complex128))
    has_room = (size > 0) & (size < float(ml_dtypes.finfo(array.dtype).max) ** 0.5)
    return np.where(has_room, array + array, array), np.where(has_room, -array, zeros), zeros
