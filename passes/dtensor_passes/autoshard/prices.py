"""What strategies and reshards cost, as tables over the shardings that two variables may choose."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Shape, Sharding

from ..planners.cost import Transfer
from ..planners.reshard import plan_reshard
from ..planners.topology import TimeModel
from ..spmd.graph import Node
from ..spmd.rules.rule import Choice, matmul_flops
from .network import Array, Indices, Price, Table

# Cost is time, in units of one byte on the topology's main link. Ties go to fewer bytes, then to fewer
# collectives, then to less memory.
_PER_BYTE, _PER_COLLECTIVE, _PER_BYTE_HELD = 2**-14, 2**-3, 2**-24


@dataclass(frozen=True, eq=False)
class Options:
    """A tensor's sharding under each label of a variable. Equal ones are one object."""

    shardings: tuple[Sharding, ...]


class Prices:
    """Equal tables are one object, which is how repeated layers are recognised."""

    def __init__(self, model: TimeModel) -> None:
        self._model, self._topology = model, model.topology
        self.options = functools.cache(Options)
        self.holding = functools.cache(self._holding)
        self.moving = functools.cache(self._moving)
        self._reshard = functools.cache(self._price_reshard)
        self._pace = functools.cache(self._pace_across)

    def _cost(self, seconds: Array | float, received: Array | float, collectives: Array | float) -> Array | float:
        return seconds * self._topology.link.bandwidth + received * _PER_BYTE + collectives * _PER_COLLECTIVE

    def _price(self, seconds: float, transfers: Sequence[Transfer]) -> Price:
        seconds += sum(map(self._model.seconds, transfers))
        received = sum(map(self._model.received, transfers))
        return Price(float(self._cost(seconds, received, len(transfers))), seconds, received)

    def running(self, node: Node, choices: Iterable[Choice], fused: bool) -> Table:
        """The op's own work and traffic. An op that is `fused` into its neighbour takes no time."""
        prices, flops, bandwidth = [], self._topology.flops, self._topology.memory_bandwidth
        for choice in choices:
            shards = zip(node.operands + node.results, choice.operands + choice.results)
            touched = [value.tensor.shard_bytes(sharding) for value, sharding in shards]
            if choice.rule.heavy:
                seconds = matmul_flops(node, choice) / flops + sum(touched) / bandwidth
            else:
                seconds = 0 if fused else max(touched) / (bandwidth if bandwidth < math.inf else flops)
            prices.append(self._price(seconds, choice.rule.traffic(node, choice) or _written(node, choice)))
        costs = np.array([[price.cost] for price in prices])
        return Table(costs, np.zeros_like(costs), lambda i, _: prices[i])

    def _holding(self, shape: Shape, itemsize: int, options: Options) -> Table:
        held = np.array([[itemsize * math.prod(s.shard_shape(shape))] for s in options.shardings], float)
        return Table(held * _PER_BYTE_HELD, held, lambda i, _: Price(held[i, 0] * _PER_BYTE_HELD))

    def _price_reshard(self, shape: Shape, itemsize: int, source: Sharding, target: Sharding) -> Price:
        transfers = plan_reshard(shape, source, target._replace(manual=source.manual), itemsize).transfers
        before, after = (itemsize * math.prod(sharding.shard_shape(shape)) for sharding in (source, target))
        return self._price(after / self._topology.memory_bandwidth if after > before else 0, transfers)

    def _moving(self, shape: Shape, itemsize: int, sources: Options, targets: Options, finishes: bool) -> Table:
        """A reshard, which holds its copy. One that `finishes` an op holds what the op made instead, and can
        leave a sum pending only as it is."""
        (old, rows), (new, columns) = _distinct(sources.shardings), _distinct(targets.shardings)
        estimate, moves = self._estimate(shape, itemsize, old, new)
        for j, target in enumerate(new):
            if finishes and target.partial:
                estimate[:, j] = [0 if source == target else np.inf for source in old]
        size = self.holding(shape, itemsize, sources if finishes else targets).held
        estimate, held = estimate[np.ix_(rows, columns)], moves[np.ix_(rows, columns)] * (size if finishes else size.T)

        def price(i: int, j: int) -> Price:
            if estimate[i, j] == np.inf:
                return Price(np.inf)
            return self._reshard(shape, itemsize, sources.shardings[i], targets.shardings[j])

        return Table(estimate, held, price)

    def _estimate(self, shape: Shape, itemsize: int, old: list[Sharding], new: list[Sharding]) -> tuple[Array, Array]:
        """The cost of the fewest bytes that each reshard could move, and whether it moves any."""
        overlap, crossed = np.full((len(old), len(new)), float(itemsize)), np.zeros((len(old), len(new)), np.int64)
        bits = {axis: 1 << i for i, axis in enumerate(ax.ordered(a for s in old for a in s.axes))}

        def mask(axes: Axes) -> int:
            return sum(bits.get(axis, 0) for axis in axes)

        for d, size in enumerate(shape):
            (have, rows), (want, columns) = (_distinct([s.dims[d] for s in side]) for side in (old, new))
            shared = np.array([[_shared(size, a, b) for b in want] for a in have])
            given_up = np.array([[mask(a[len(ax.common_prefix(a, b)) :]) for b in want] for a in have])
            overlap *= shared[np.ix_(rows, columns)]
            crossed |= given_up[np.ix_(rows, columns)]
        before, after = (np.array([[itemsize * math.prod(s.shard_shape(shape))] for s in side]) for side in (old, new))
        group = np.array([[ax.count(s.partial)] for s in old])
        piece = before * np.array([[ax.count(s.axes) / s.devices] for s in old]) / group
        crossed = (crossed | np.array([[mask(s.partial)] for s in old])) & ~np.array([mask(s.partial) for s in new])
        missing = after.T - np.where(group > 1, np.minimum(overlap, piece), overlap)
        received = (piece * (group - 1) + missing) * (crossed > 0)
        masks, places = np.unique(crossed, return_inverse=True)
        paces = np.array([self._pace(tuple(axis for axis, bit in bits.items() if bit & m)) for m in masks])
        latency, bandwidth = paces[places.reshape(crossed.shape)].transpose(2, 0, 1)
        seconds = latency * (1 + ((group > 1) & (missing > 0))) + received / bandwidth
        seconds += after.T * (before < after.T) / self._topology.memory_bandwidth
        return np.asarray(self._cost(seconds, received, 1.0 * (crossed > 0))), 1.0 * (crossed > 0)

    def _pace_across(self, axes: Axes) -> tuple[float, float]:
        return self._model.seconds(Transfer("all_gather", axes, 0)), self._model.link(axes).bandwidth


def _distinct(items: Sequence) -> tuple[list, Indices]:
    seen: dict[object, int] = {}
    places = np.array([seen.setdefault(item, len(seen)) for item in items])
    return list(seen), places


def _shared(size: int, have: Axes, want: Axes) -> int:
    """How many elements along a dimension every device has in both tilings."""
    nested = ax.common_prefix(have, want) in (have, want)
    return -(-size // max(ax.count(have), ax.count(want))) if nested else 0


def _written(node: Node, choice: Choice) -> list[Transfer]:
    """The op itself, if it is a collective in a manual region."""
    kind, groups = node.name.removeprefix("stablehlo."), node.op.attributes.get("replica_groups")
    if kind not in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_permute"):
        return []
    axes = node.manual
    if isinstance(groups, ir.DenseIntElementsAttr) and len(groups):
        members = [groups[i] % choice.results[0].devices for i in range(groups.type.shape[-1])]
        axes = tuple(axis for axis in axes if len(set(axis.coordinates[members])) > 1)
    return [Transfer(kind, axes, v.tensor.shard_bytes(s)) for v, s in zip(node.operands, choice.operands)]
