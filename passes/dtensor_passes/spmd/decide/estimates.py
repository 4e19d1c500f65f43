"""Estimates of all reshards of a tensor at once. Planning each takes too long; only those that get chosen are."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Sharding

from ...planners.cost import Cost, Transfer
from ..graph import Value
from .network import Array, Indices
from .prices import Prices

_Item = TypeVar("_Item", bound=Hashable)
_PROBE_BYTES = 1 << 30


class Distances:
    """The price of a reshard between any two shardings of values like this one. All are listed before any is priced."""

    def __init__(self, value: Value, prices: Prices) -> None:
        self._value, self._prices = value, prices
        self._numbers: dict[Sharding, int] = {}

    def numbers(self, shardings: Sequence[Sharding]) -> Indices:
        return np.array([self._numbers.setdefault(sharding, len(self._numbers)) for sharding in shardings])

    @functools.cached_property
    def _shardings(self) -> list[Sharding]:
        return list(self._numbers)

    def exact(self, source: int, target: int) -> float:
        """Plans one reshard, whose price then replaces its estimate."""
        if source != target:
            move = self._prices.move(self._value, self._shardings[source], self._shardings[target])
            self.matrix[source, target] = move.price
        return float(self.matrix[source, target])

    @functools.cached_property
    def sizes(self) -> Array:
        return np.array([self._value.tensor.shard_bytes(sharding) for sharding in self._shardings], float)

    @functools.cached_property
    def matrix(self) -> Array:
        """A row for each source. A reshard is taken to move the fewest bytes that it could, in one collective."""
        received, crossed, axes = self._least_traffic()
        masks, places = _distinct(crossed.ravel().tolist())
        paces = [self._pace(tuple(axis for i, axis in enumerate(axes) if mask >> i % 62 & 1)) for mask in masks]
        latency, per_byte = np.array(paces)[places.reshape(crossed.shape)].transpose(2, 0, 1)
        model, touched = self._prices.model, self.sizes * (1 - np.eye(len(self.sizes)))
        seconds = (
            latency + received * per_byte + touched * (self.sizes > self.sizes[:, None]) * model.local_seconds(0, 1)
        )
        return np.asarray(model.price(Cost(received, crossed > 0, 0, touched, seconds)))  # type: ignore[arg-type]

    def _least_traffic(self) -> tuple[Array, Indices, Axes]:
        """The bytes that each reshard must bring, and a bit for each of the returned axes that they travel along."""
        value, shardings = self._value, self._shardings
        axes = ax.ordered(axis for sharding in shardings for axis in sharding.axes)
        bits = {axis: 1 << i % 62 for i, axis in enumerate(axes)}

        def mask(some: Axes) -> int:
            return sum({bits[axis] for axis in some})

        shard = np.full(len(shardings), float(value.tensor.itemsize))
        overlap, given_up = np.outer(shard, np.ones(len(shard))), np.zeros((len(shard), len(shard)), np.int64)
        for d, size in enumerate(value.shape):
            if d not in value.uniform:
                tilings, places = _distinct([sharding.dims[d] for sharding in shardings])
                shard *= np.array([-(-size // ax.count(tiling)) for tiling in tilings])[places]
                overlap *= np.array([[_shared(size, a, b) for b in tilings] for a in tilings])[places][:, places]
                lost = [[mask(a[len(ax.common_prefix(a, b)) :]) for b in tilings] for a in tilings]
                given_up |= np.array(lost)[places][:, places]
        sums, places = _distinct([sharding.partial for sharding in shardings])
        group = np.array([[ax.count(tuple(x for x in a if x not in b)) for b in sums] for a in sums])[places][:, places]
        pending = np.array([mask(axes) for axes in sums])[places]
        crossed = (given_up | pending[:, None]) & ~pending
        # A sum is finished on the smallest piece that the devices allow, and what is then missing is fetched.
        piece = (shard * [ax.count(sharding.axes) / sharding.devices for sharding in shardings])[:, None] / group
        missing = shard - np.where(group > 1, np.minimum(overlap, piece), overlap)
        return (piece * (group - 1) + missing) * (crossed > 0), crossed, axes

    def _pace(self, axes: Axes) -> tuple[float, float]:
        """The latency of a collective along these axes, and its seconds for each byte received."""
        if not axes:
            return 0, 0
        model, empty, full = self._prices.model, *(Transfer("reduce_scatter", axes, size) for size in (0, _PROBE_BYTES))
        return model.seconds(empty), (model.seconds(full) - model.seconds(empty)) / model.received(full)


class MoveTable:
    """The reshards from each of some shardings to each of some others. One holds the copy that it makes."""

    def __init__(self, distances: Distances, sources: Indices, targets: Indices) -> None:
        self._distances, self._sources, self._targets = distances, sources, targets

    @property
    def estimate(self) -> Array:
        return self._distances.matrix.take(self._sources, 0).take(self._targets, 1)

    @functools.cached_property
    def held(self) -> Array:
        """A slice of what the device has takes no memory, since it is fused into its user."""
        before, after = self._distances.sizes[self._sources, None], self._distances.sizes[self._targets]
        return after * ((self._sources[:, None] != self._targets) & (after >= before))

    def price(self, row: int, column: int) -> float:
        return self._distances.exact(self._sources[row], self._targets[column])


def _distinct(items: Sequence[_Item]) -> tuple[list[_Item], Indices]:
    """The different items, and each item's index among them."""
    seen: dict[_Item, int] = {}
    places = np.array([seen.setdefault(item, len(seen)) for item in items])
    return list(seen), places


def _shared(size: int, have: Axes, want: Axes) -> int:
    """How many elements along a dimension every device has in both tilings."""
    nested = ax.common_prefix(have, want) in (have, want)
    return -(-size // max(ax.count(have), ax.count(want))) if nested else 0
