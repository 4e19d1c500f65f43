"""Plans the move of a tensor from one sharding to another.

The planner builds a few routes and takes the cheapest that fits in memory:

- axis by axis: slices, reductions, all-to-alls and gathers that each bring a dimension closer;
- permutes to a finer tiling of the target, then one gather;
- one all-to-all that gets the tile sizes right, one permute that gets the owners right, then one gather.

Pending reductions complete first, on as small a piece as the devices allow. Where uneven tiles do not line up,
each route is also tried between two shifts of the tiles' borders. Where some links are slower than others, it is also
tried with its collectives split, so that less crosses those.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_dialect.errors import Error
from dtensor_dialect.sharding import Shape, Sharding

from .cost import BYTES, CostModel, Transfer
from .steps import Defer, Permute, Retile, Shuffle, Spread, Step, nests

MAX_COLLECTIVES = 4
PADDING_SLACK = 1.25  # by which an uneven tensor's buffers may exceed the larger shard, if that saves bytes
_MAX_WAYPOINTS = 6
_LONG_MESSAGE = 1 << 30

Route = tuple[Step, ...]


@dataclass(frozen=True)
class PricedRoute:
    steps: Route
    transfers: tuple[Transfer, ...]
    cost: float


class _RouteRank(NamedTuple):
    """Orders routes. The smallest wins, field by field."""

    too_many_collectives: bool
    excess_elements: float
    """By which the largest buffer exceeds what is allowed."""
    cost: float
    peak_elements: int
    steps: int


@functools.lru_cache(1 << 17)
def plan_reshard(
    shape: Shape, source: Sharding, target: Sharding, itemsize: int = 4, model: CostModel = BYTES
) -> PricedRoute:
    """The cheapest plan found. Both shardings must have the same manual axes."""
    if source == target:
        return PricedRoute((), (), 0)
    if 0 in shape:
        return PricedRoute((Permute(shape, source, target),), (), 0)
    bound = max(math.prod(sharding.shard_shape(shape)) for sharding in (source, target))
    allowed = bound * (1 if source.is_even(shape) and target.is_even(shape) else PADDING_SLACK)

    def rank(route: Route, transfers: list[Transfer]) -> _RouteRank:
        peak = max([bound, *(step.peak for step in route)])
        cost = round(model.total(transfers), 9)
        return _RouteRank(len(transfers) > MAX_COLLECTIVES, max(0, peak - allowed), cost, peak, len(route))

    # Planning a permute takes long, so a route is priced in full only while its lower bound could still win.
    routes = dict.fromkeys([*_routes(shape, source, target), *_retiled(shape, source, target)])
    for fast in _fast_axes(source.tiled + source.partial, model):
        routes |= dict.fromkeys([split for route in routes for split in _split_at_slow_links(route, fast)])
    hopes = [(rank(route, [t for step in route for t in step.least_transfers(itemsize)]), route) for route in routes]
    best = None
    for hope, route in sorted(hopes, key=lambda pair: pair[0]):
        if best and best[0] <= hope:
            break
        transfers = [t for step in route for t in step.transfers(itemsize)]
        found = rank(route, transfers)
        if best is None or found < best[0]:
            best = found, PricedRoute(route, tuple(transfers), model.total(transfers))
    assert best
    return best[1]


def _fast_axes(axes: Axes, model: CostModel) -> list[Axes]:
    """For each speed that the links along the axes have, but the lowest, the axes that are at least that fast."""
    seconds = [model.seconds(Transfer("collective_permute", (axis,), _LONG_MESSAGE)) for axis in axes]
    return [tuple(a for a, own in zip(axes, seconds) if own <= limit) for limit in sorted(set(seconds))[:-1]]


def _split_at_slow_links(route: Route, fast: Axes) -> Iterator[Route]:
    """The route with its gathers and reduce-scatters in two stages, and then also its all-reduce in three."""
    route = tuple(replace(step, fast=fast) if isinstance(step, Shuffle) else step for step in route)
    yield route
    for index, step in enumerate(route):
        if isinstance(step, Shuffle) and (reduced := dict(step.stages).get("all_reduce")):
            inside, shape, after = tuple(axis for axis in reduced if axis in fast), step.shape, step.after
            if not step.shape or any(step.lost) or len(inside) == len(reduced):
                continue
            if (scattered := _parked(shape, after, after, inside, _roomy(shape, after, after)[0])) != after:
                halves = Shuffle(shape, step.before, scattered, fast), Shuffle(shape, scattered, after)
                yield (*route[:index], *halves, *route[index + 1 :])


def _retiled(shape: Shape, source: Sharding, target: Sharding) -> Iterator[Route]:
    """Routes for a tensor with enough padding that the source's and the target's tiles line up."""
    padded = tuple(
        size if max(a, b) % min(a, b) == 0 and nests(size, min(a, b), max(a, b)) else size + -size % math.lcm(a, b)
        for size, a, b in zip(shape, source.counts, target.counts)
    )
    if padded != shape:
        ends = Retile(padded, source, source, shape), Retile(shape, target, target, padded)
        first, last = ((step,) if step.dims else () for step in ends)
        yield from ((*first, *route, *last) for route in _routes(padded, source, target))


def _routes(shape: Shape, source: Sharding, target: Sharding) -> Iterator[Route]:
    kept = tuple(a for a in target.partial if a in source.partial and source.reduction == target.reduction)
    if kept != target.partial:
        before = target.with_partial(kept, target.reduction)
        yield from ((*route, Defer(shape, before, target)) for route in _routes(shape, source, before))
        dims = tuple(tuple(itertools.takewhile(lambda a: a not in target.partial, axes)) for axes in source.dims)
        lost = tuple(a for a in source.tiled if a not in sum(dims, ()))
        spread = source._replace(dims=dims).with_partial(source.partial + lost)
        if lost and source.reduction == target.reduction == "Add" and _all_nest(shape, source, spread):
            yield from ((Spread(shape, source, spread), *route) for route in _routes(shape, spread, target))
    elif source.owner is not None:
        yield from _from_one_device(shape, source, target)
    else:
        target = target._replace(dims=tuple(ax.refactored(a, source.axes) for a in target.dims), owner=None)
        source = source._replace(dims=tuple(ax.refactored(a, target.axes) for a in source.dims))
        yield from _reducing(shape, source, target)
        sparse = [d for d, (a, b) in enumerate(zip(source.dims, target.dims)) if shape[d] < ax.count(a) and a != b]
        if sparse and source.reduction == "Add":
            dims = tuple(() if d in sparse else axes for d, axes in enumerate(source.dims))
            spread = source._replace(dims=dims).with_partial(sum((source.dims[d] for d in sparse), source.partial))
            yield from ((Spread(shape, source, spread), *route) for route in _reducing(shape, spread, target))


def _from_one_device(shape: Shape, source: Sharding, target: Sharding) -> Iterator[Route]:
    if target.owner is not None or source.devices <= MAX_COLLECTIVES + 1:
        yield (Permute(shape, source, target),)
    if target.owner is None:
        spread = source._replace(owner=None).with_partial(ax.complement((), source.devices, target.axes))
        yield from ((Spread(shape, source, spread), *route) for route in _reducing(shape, spread, target))


def _reducing(shape: Shape, source: Sharding, target: Sharding) -> Iterator[Route]:
    pending = tuple(a for a in source.partial if a not in target.partial)
    if not pending:
        yield from _moving(shape, source, target)
        return
    start = _advance(shape, source, target, may_lose=False)
    left = tuple(a for a in pending if a not in start.tiled)
    spare = ax.complement(start.tiled + left + target.partial + start.manual, source.devices, target.tiled)
    options = [start]
    if left:  # Reducing a slice and gathering afterwards beats reducing the whole tensor.
        for extra in dict.fromkeys((left, spare + left)):
            options += [_parked(shape, start, target, extra, first) for first in _roomy(shape, start, target)]
    for reduced in dict.fromkeys(options):
        for route in _moving(shape, reduced, target):
            yield (Shuffle(shape, source, reduced), *route)


def _roomy(shape: Shape, state: Sharding, target: Sharding) -> list[int]:
    """The dimensions to try first for extra axes: those that the target splits further, then the longest."""
    shard, have, want = state.shard_shape(shape), state.counts, target.counts
    return sorted(range(len(shape)), key=lambda d: (want[d] <= have[d], -shard[d]))[:2]


def _parked(shape: Shape, state: Sharding, target: Sharding, axes: Axes, first: int) -> Sharding:
    """Splits `state` further by as many of `axes` as divide it evenly, or pad it little."""
    base = state.counts
    for axis in axes:
        have, want = state.counts, target.counts
        for d in sorted(range(len(shape)), key=lambda d: (want[d] % (have[d] * axis.size) != 0, d != first)):
            tiles = have[d] * axis.size
            if nests(shape[d], base[d], tiles) and (shape[d] % tiles == 0 or shape[d] > 2 * tiles):
                state = state.with_dim(d, (*state.dims[d], axis))
                break
    return state


def _shared(size: int, have: Axes, want: Axes) -> Axes:
    """The major axes that a dimension can keep on its way from `have` to `want`."""
    prefix = ax.common_prefix(have, want)
    while not (nests(size, ax.count(prefix), ax.count(have)) and nests(size, ax.count(prefix), ax.count(want))):
        prefix = prefix[:-1]
    return prefix


def _advance(shape: Shape, state: Sharding, target: Sharding, may_lose: bool) -> Sharding:
    """One shuffle in which dimensions gain the axes that they want next, if those are free or can be given up."""
    shared = [_shared(*dim) for dim in zip(shape, state.dims, target.dims)]
    dims = list(state.dims)
    for d, want in enumerate(target.dims):
        if len(shared[d]) < len(state.dims[d]):
            continue
        trial = list(dims)
        for axis in want[len(dims[d]) :]:
            holder = next((e for e, axes in enumerate(trial) if axis in axes), None)
            if holder is not None:
                if not may_lose:
                    break
                rest = trial[holder][: trial[holder].index(axis)]
                trial[holder] = _shared(shape[holder], state.dims[holder], rest)
            trial[d] += (axis,)
            if not ax.independent(ax.ordered(state.axes + sum(trial, ()))):
                break
            tiles = ax.count(trial[d])
            if nests(shape[d], ax.count(state.dims[d]), tiles) and nests(shape[d], tiles, ax.count(want)):
                dims = list(trial)
    return target._replace(dims=tuple(dims))


def _axis_by_axis(shape: Shape, state: Sharding, target: Sharding) -> Route:
    steps: list[Step] = []
    while state != target:
        after = _advance(shape, state, target, may_lose=True)
        shared = tuple(_shared(*dim) for dim in zip(shape, after.dims, target.dims))
        surplus = [d for d, (axes, keep) in enumerate(zip(after.dims, shared)) if axes != keep]
        if shared == target.dims and _all_nest(shape, state, target):
            after = target
        elif after == state:  # Stuck: gather a dimension that is in the way, or else all that are too fine.
            blocked = [d for d in surplus if shared[d] != target.dims[d]]
            for d in blocked[:1] or surplus:
                after = after.with_dim(d, shared[d])
            if after == state:
                raise Error("a value cannot be resharded: its sharding splits it along manual or unreduced axes")
        steps.append(Shuffle(shape, state, after))
        state = after
    return tuple(steps)


def _moving(shape: Shape, source: Sharding, target: Sharding) -> Iterator[Route]:
    route = _axis_by_axis(shape, source, target)
    even = source.is_even(shape) and target.is_even(shape)
    yield route
    if even and len(route) < 2 and all(len(step.transfers(1)) < 2 for step in route):
        return
    for waypoint in _waypoints(shape, source, target):
        gather = (Shuffle(shape, waypoint, target),) if waypoint != target else ()
        if _pieces_per_shard(shape, source, waypoint) <= (MAX_COLLECTIVES + 1) * (1 if even else 2):
            yield (Permute(shape, source, waypoint), *gather)
        # Also the same tiles, spelt so that the factors which a dimension keeps are its major axes.
        kept = map(math.gcd, source.counts, waypoint.counts)
        respelt = source._replace(dims=tuple(sum(ax.split(axes, major), ()) for axes, major in zip(source.dims, kept)))
        for start in dict.fromkeys((source, respelt)):
            if (sized := _resized(shape, start, waypoint)) is not None:
                yield (Shuffle(shape, start, sized), Permute(shape, sized, waypoint), *gather)


def _pieces_per_shard(shape: Shape, source: Sharding, target: Sharding) -> int:
    """About how many source tiles a target shard touches, or a source shard is cut into beyond its replicas."""
    pairs = list(zip(source.shard_shape(shape), target.shard_shape(shape)))
    senders = math.prod(-(-size // old) for size, (old, _) in zip(shape, pairs)) / ax.count(source.tiled)
    receivers = math.prod(-(-size // new) for size, (_, new) in zip(shape, pairs)) / ax.count(target.tiled)
    return math.ceil(math.prod(-(-new // old) for old, new in pairs) * max(1, receivers / senders))


def _waypoints(shape: Shape, source: Sharding, target: Sharding) -> list[Sharding]:
    """The target, and finer tilings of it that use its replicas to stay close to the source's tile size."""
    spare = ax.complement(target.axes, target.devices, source.tiled)
    excess = [have // math.gcd(have, want) for have, want in zip(source.counts, target.counts)]
    found = [target]
    for order in itertools.islice(itertools.permutations(d for d, e in enumerate(excess) if e > 1), _MAX_WAYPOINTS):
        state, left = target, list(spare)
        for d in order:
            for prime in ax.primes(excess[d]):
                fitting = sorted((a for a in left if a.size == prime), key=lambda a: a not in source.dims[d])
                if fitting and nests(shape[d], target.counts[d], state.counts[d] * prime):
                    state = state.with_dim(d, (*state.dims[d], fitting[0]))
                    left.remove(fitting[0])
        found.append(state)
    return list(dict.fromkeys(found))


def _resized(shape: Shape, source: Sharding, target: Sharding) -> Sharding | None:
    """A sharding one shuffle from `source` whose tiles are closer to the size of `target`'s."""
    have, want = source.counts, target.counts
    dims, pool = list(source.dims), list(ax.complement(source.axes, source.devices, target.tiled))
    lacking = [
        (d, prime) for d in range(len(shape)) if want[d] % have[d] == 0 for prime in ax.primes(want[d] // have[d])
    ]
    for d, prime in lacking * len(lacking):  # A dimension gives its minor axis first, so some have to wait their turn.
        if want[d] % (ax.count(dims[d]) * prime):
            continue
        axis = next((a for a in pool if a.size == prime), None)
        if axis is not None:
            pool.remove(axis)
        else:
            fine = (e for e, axes in enumerate(dims) if want[e] % ax.count(axes) and axes[-1].size == prime)
            if (giver := next(fine, None)) is None:
                continue
            dims[giver], axis = dims[giver][:-1], dims[giver][-1]
        dims[d] += (axis,)
    sized = source._replace(dims=tuple(dims))
    useful = sized != source and _pieces_per_shard(shape, sized, target) <= MAX_COLLECTIVES
    return sized if useful and _all_nest(shape, source, sized) else None


def _all_nest(shape: Shape, first: Sharding, second: Sharding) -> bool:
    return all(nests(size, min(a, b), max(a, b)) for size, a, b in zip(shape, first.counts, second.counts))
