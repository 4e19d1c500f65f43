"""Lets each device run the trips of a loop whose rows it holds, if no trip reads another's result.

`lax.map` over 16 chunks that are split among 8 devices becomes a manual region with a loop of 2 trips.
"""

from __future__ import annotations

import functools
import math

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Shape

from ...planners.dtypes import I32
from ...planners.pending import COMBINER_OPS, Operation, commutes_with_sum
from ...planners.window import ceil_div
from ..graph import Node, Region, Tensor, Value, prune
from ..loop_state import simplify_state
from ..restructure.scans import Carried, Scan, Stack, scan_in_chunks
from ..restructure.trip_indices import TripIndices
from ..uses import WHILE, defined_by, depending_on, inputs_of, is_pure, with_inner
from .editor import Editor
from .row_writes import write_by_updates

_SMALL_BYTES = 64 << 20


def spread_trips(b: Editor) -> None:
    loops, spread = [node for node in b.walked if node.name == WHILE and node.trips], set[Value]()
    # A loop that is spread writes split stacks, which a later one may read. So each is judged when its turn comes.
    if any(_may_read_split_stacks(b, loop) for loop in loops):
        b.edits |= {loop: functools.partial(_spread_or_keep, b, loop, spread) for loop in loops}
        b.apply()
        if spread and any(inner.name == WHILE for loop in loops for inner in loop.regions[1].nodes):
            spread_trips(b)  # A map inside a map may run over another split dimension.


def _may_read_split_stacks(b: Editor, loop: Node) -> bool:
    """A quick test: whether the loop slices a split dimension into as many parts as it has trips."""
    slices = (node for node in loop.regions[1].nodes if node.name == "stablehlo.dynamic_slice")
    pairs = [(node.operands[0], node.results[0]) for node in slices]
    cuts = {(x.tensor, d) for x, part in pairs for d, n in enumerate(part.shape) if n * (loop.trips or 0) == x.shape[d]}
    stacks = (x for x in map(b.get, inputs_of(loop) if cuts else ()) if not x.depth)
    return any(axes and (x.tensor, d) in cuts for x in stacks for d, axes in enumerate(x.sharding.dims))


def _spread_or_keep(b: Editor, loop: Node, spread: set[Value]) -> None:
    """`spread` has the stacks that were written by the loops that were spread before."""
    if not _may_read_split_stacks(b, loop):
        b.keep(loop)
        return
    values = {x: b.get(x) for x in inputs_of(loop)}
    with b.at([]):
        b.inline([loop], values)
        plain = Region([], b.nodes, [values[x] for x in loop.results])
    simplify_state(plain)
    for copy in plain.nodes:
        write_by_updates(b, copy)
    prune(plain, loop)
    scan = next(map(scan_in_chunks, plain.nodes), None)
    if scan is None or not is_pure(loop) or not (axes := _axes_of_trips(scan)) or not _may_spread(scan, axes, spread):
        b.keep(loop)
        return
    made = _spread(b, scan, axes)
    # JAX saves the trips' offsets for the gradient's loop, which must know them to be spread.
    for stack in scan.writes:
        if stack.whole.tensor.dtype.is_integer and (offsets := TripIndices(scan.loop).series(stack.layer)) is not None:
            table = b.table(offsets[:: -1 if scan.layers.backward else 1].tolist())
            made[stack.whole] = b.convert(table, stack.whole.tensor.dtype)
    spread |= {made[stack.whole] for stack in scan.writes}
    for old, new in zip(loop.results, plain.results):
        b.replace(old, made.get(new, new))
    b.advise_again(defined_by(depending_on(loop.results, (node for node in b.walked if node.position > loop.position))))


def _reduction(state: Carried) -> str | None:
    """How the trips combine their terms with a carried value, if they do nothing else and any order gives the same."""
    dtype = state.result.tensor.dtype
    kinds = {"bool": ("Any", "All"), "complex": ("Add",)}.get(dtype.kind, ("Add", "Max", "Min"))
    found = (name for name in kinds if state.addends(COMBINER_OPS[name]))
    return next(found, None) if commutes_with_sum(Operation.ADD, dtype) else None


def _axes_of_trips(scan: Scan) -> Axes:
    """Those that split the largest stack along the trips. Where they do not divide it, trips on zeros fill it up.

    An inner loop of unknown length might never end on those.
    """
    stack = max(scan.reads, key=lambda x: math.prod(x.whole.shape) * bool(x.whole.sharding.dims[x.layer_dim]))
    axes = stack.whole.sharding.dims[stack.layer_dim]
    may_pad = all(node.trips is not None for node in with_inner(scan.nodes) if node.name == WHILE)
    while scan.layers.count % ax.count(axes) and not (may_pad and scan.layers.count > ax.count(axes)):
        axes = axes[:-1]
    return axes


def _invariants(scan: Scan) -> list[Value]:
    """What every trip takes from outside the loop, apart from its layers of the stacks."""
    inside = set(defined_by([scan.loop]))
    used = [x for node in scan.nodes for x in inputs_of(node)] + [stack.layer for stack in scan.writes]
    return [x for x in dict.fromkeys(used + [state.returned for state in scan.carried]) if x not in inside]


def _may_spread(scan: Scan, axes: Axes, spread: set[Value]) -> bool:
    def has_axes(value: Value) -> bool:
        return not ax.independent(value.sharding.tiled + value.sharding.partial + axes)

    if any(node.owner is not None or node.manual != scan.loop.manual for node in with_inner(scan.nodes) if node.manual):
        return False
    if any(x.bound and (has_axes(x) or x.sharding.owner is not None) for x in defined_by([scan.loop])):
        return False
    # What every trip uses is gathered. That must move less than the rows would, and leave the memory much as it was.
    gathered = sum(x.tensor.bytes for x in _invariants(scan) if has_axes(x) and not x.depth)
    rows = sum(stack.whole.tensor.bytes for stack in scan.reads if has_axes(stack.whole))
    if gathered > min(rows, max(rows / ax.count(axes), _SMALL_BYTES)):
        return False
    sums = [state.result for state in scan.carried]
    if not all(map(_reduction, scan.carried)):
        return False
    # A loop that adds up large gradients is there to keep each trip small, unless it undoes one that was spread.
    is_light = sum(math.prod(x.shape) for x in sums) <= max(math.prod(stack.layer.shape) for stack in scan.reads) / 8
    is_twin = any(stack.whole in spread for stack in scan.reads)
    return is_light or is_twin


def _spread(b: Editor, scan: Scan, axes: Axes) -> dict[Value, Value]:
    """Builds the new loop, and gives what stands for each result of the scan."""
    count, (_, is_backward, counters) = scan.layers.count, scan.layers
    made = {c.result: b.fill(c.result.tensor, c.start + c.step * count) for c in counters}
    trips = ceil_div(count, ax.count(axes))
    padded, reductions = trips * ax.count(axes), [_reduction(own) or "" for own in scan.carried]

    def shape_for(length: int, stack: Stack) -> Shape:
        """Of the stack in a loop of this length."""
        return tuple(n * length if d == stack.layer_dim else n for d, n in enumerate(stack.layer.shape))

    def resized(x: Value, shape: Shape) -> Value:
        new = b.resize(x, shape)
        new.sharding = x.sharding
        return new

    wholes = {stack.layer: (resized(stack.whole, shape_for(padded, stack)), stack.layer_dim) for stack in scan.reads}
    is_real = b.compare("LT", b.iota(Tensor.of((padded,), I32), 0), count)
    for argument, _, start, step in counters:  # A counter is one more stack.
        start, step = (start + step * (count - 1), -step) if is_backward else (start, step)
        series = b.iota(argument.tensor.with_shape((padded,)), 0)
        series = b.like("multiply", series, abs(step))
        wholes[argument] = b.like("add" if step > 0 else "subtract", b.fill(series.tensor, start), series), 0

    with b.within(axes):
        values = dict[Value, Value]()
        for x in _invariants(scan):
            b.brought_inside(x, values, lambda x: b.enter(x, axes))
        stacks = {layer: (b.enter(whole, axes, dim), dim) for layer, (whole, dim) in wholes.items()}
        is_real = b.enter(is_real, axes, 0)

        def trip(index: Value, state: list[Value]) -> list[Value]:
            def at(x: Value, dim: int) -> list[Value | int]:
                chunk = x.shape[dim] // trips
                start = index if chunk == 1 else b.like("multiply", index, chunk)
                return [start if d == dim else 0 for d in range(len(x.shape))]

            for layer, (stack, dim) in stacks.items():
                values[layer] = b.reshape(b.block(stack, at(stack, dim), layer.shape or (1,)), layer.shape)
            values.update(zip((own.argument for own in scan.carried), state[len(scan.writes) :]))
            b.inline(scan.nodes, values)
            written = [b.update(x, values[own.layer], at(x, own.layer_dim)) for x, own in zip(state, scan.writes)]
            sums = [values[own.returned] for own in scan.carried]
            if padded > count:
                counts = b.reshape(b.block(is_real, [index], (1,)), ())
                sums = [b.select(counts, new, old) for new, old in zip(sums, state[len(written) :])]
            return written + sums

        state = [b.fill(stack.whole.tensor.with_shape(shape_for(trips, stack)), 0) for stack in scan.writes]
        for own, name in zip(scan.carried, reductions):  # Only a sum must not count its initial value twice.
            state.append(b.fill(own.result.tensor, 0) if name == "Add" else b.enter(own.initial, axes))
        state = b.loop(trips, state, trip)

    for stack, x in zip(scan.writes, state):
        made[stack.whole] = resized(b.leave(x, axes, stack.layer_dim), stack.whole.shape)
    for own, name, x in zip(scan.carried, reductions, state[len(scan.writes) :]):
        made[own.result] = b.like(COMBINER_OPS[name], own.initial, b.leave(x, axes, summed=True, by=name))
    return made
