"""Estimates a device's memory along a per-device program, by assigning buffers much as XLA does.

Arguments and results have their buffers for the whole program, and a donated argument shares one with a result.
Any other value that is not fused takes memory from its launch to its last reader, unless it can borrow the
buffer of a result that is yet to be computed.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections import defaultdict
from dataclasses import dataclass

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import op_error
from dtensor_dialect.limits import MAX_INLINED_OPS

from .fusion import Launch, Sizes, launches_of
from .scratch import scratch_bytes
from .traffic import BRANCHES, CALLS, LOOPS, blocks_of, entry_of
from .trips import yielded

_DONATED = ("tf.aliasing_output", "jax.buffer_donor")
_GAPS = 0.15
"""The share by which gaps enlarge the temporary buffers beyond the largest. Fitted to what XLA compiles for CPU."""
_EARLY_LAUNCHES = 4
"""XLA may run a fusion as soon as its inputs are there. It is taken to come at most this many launches early."""
_MAX_LENT_RATIO = 4
"""A result's buffer is not lent to a value this many times smaller, since a larger one may come."""


@dataclass(eq=False)
class _Buffer:
    """Holds a value from the point `start` to the point `end`, both included."""

    size: int
    start: int
    end: int
    is_writable: bool = True


def live_bytes(module: ir.Module) -> list[tuple[int, ir.Operation]]:
    """One point for each launch in program order, a loop's body once."""
    main = entry_of(module)
    body, lifetimes = main.regions[0].blocks[0], _Lifetimes(module)
    marks = zip(body.arguments, main.attributes.get("arg_attrs") or ())
    donated = {value for value, attributes in marks if any(name in attributes for name in _DONATED)}
    arguments = [_Buffer(lifetimes.sizes.of(value), 0, 0, value in donated) for value in body.arguments]
    results = lifetimes.follow(body, arguments)
    return list(zip(_assign(arguments, results, lifetimes.buffers, len(lifetimes.points)), lifetimes.points))


class _Lifetimes:
    """Follows the program, and finds the buffers that its launches need."""

    def __init__(self, module: ir.Module) -> None:
        self.sizes, self.points, self.buffers = Sizes(), [entry_of(module)], list[_Buffer]()
        self._symbols, self._launches = ir.SymbolTable(module.operation), dict[ir.Block, list[Launch]]()
        self._homes: dict[ir.Value, _Buffer] = {}
        self._fence = 0
        """The latest point that no launch can be moved across: a barrier, or the start or end of a block."""

    def follow(self, block: ir.Block, arguments: list[_Buffer]) -> list[_Buffer]:
        """Gives the buffers of the block's results."""
        if block not in self._launches:
            self._launches[block] = launches_of(block, self.sizes, keeps_costly=True)
        *launches, end = self._launches[block]
        self._homes.update(zip(block.arguments, arguments))
        self._fence = len(self.points) - 1
        last = {value: launch for launch in (*launches, end) for value in launch.reads}
        own = {*block.arguments, *(value for launch in launches for value in launch.op.results)}
        # How many values that are still to be read each buffer holds. A barrier gives a buffer a second name.
        pending = defaultdict[_Buffer, int](int)
        for value in block.arguments:
            pending[self._homes[value]] += value in last
        for launch in launches:
            for value in launch.reads:
                if value in own and last[value] is launch:
                    pending[self._homes[value]] -= 1
            read = [(value, self._homes[value]) for value in launch.reads if value in self._homes]
            spent = [home for value, home in read if value in own and home.is_writable and not pending[home]]
            for value, home in zip(launch.op.results, self._run(launch, spent)):
                self._homes[value] = home
                pending[home] += value in last
        if len(self.points) > MAX_INLINED_OPS:
            raise op_error(self.points[0], f"has more than {MAX_INLINED_OPS} ops once its calls are inlined")
        self._keep(end)
        self._fence = len(self.points) - 1
        return [self._stored(end, index) for index in range(len(end.op.operands))]

    def _run(self, launch: Launch, spent: list[_Buffer]) -> list[_Buffer]:
        """The buffers of the op's results. Nothing reads the `spent` buffers after it."""
        op, name = launch.op, launch.name
        if name in LOOPS:
            return self._loop(launch, spent)
        if name in BRANCHES or name in CALLS:
            for block in blocks_of(op, self._symbols):
                operands = [self._stored(launch, index) for index in range(len(op.operands))] if name in CALLS else []
                for inner in self.follow(block, [_Buffer(x.size, x.start, x.end, False) for x in operands]):
                    inner.end = max(inner.end, len(self.points) - 1)
        self.points.append(op)
        self._keep(launch)
        if name == "stablehlo.optimization_barrier":
            self._fence = len(self.points) - 1
            return [self._stored(launch, index) for index in range(len(op.operands))]
        if scratch := scratch_bytes(launch, self.sizes):
            self._new(scratch)
        results = [self._new(self.sizes.of(value)) for value in op.results]
        overwritable = [self._homes.get(value) for value in launch.overwritable]
        if reused := next((home for home in spent if home in overwritable and home.size == results[0].size), None):
            reused.end -= 1
        elif launch.is_fusion:
            ready = max([self._fence, *(self._homes[x].start for x in launch.reads if x in self._homes)]) + 1
            results[0].start = min(results[0].start, max(ready, results[0].start - _EARLY_LAUNCHES))
        return results

    def _loop(self, launch: Launch, spent: list[_Buffer]) -> list[_Buffer]:
        """The state is updated in place, and what is only handed on is not copied."""
        op, body = launch.op, launch.op.regions[1].blocks[0]
        self._keep(launch)
        self.points.append(op)
        state, changed = [], dict[int, _Buffer]()
        for index, (before, after) in enumerate(zip(body.arguments, yielded(op.regions[1]).operands)):
            first = self._stored(launch, index)
            if before == after:
                state.append(first)
            else:
                state.append(changed.setdefault(index, self._new(first.size)))
        inside = [_Buffer(home.size, home.start, home.start, index in changed) for index, home in enumerate(state)]
        for index, new in enumerate(self.follow(body, inside)):
            if index in changed and new.start > state[index].start and inside[index].end < new.start:
                new.end = new.start - 1  # It is written straight into the state.
        taken = {first for index in changed if (first := self._stored(launch, index)) in spent}.difference(state)
        self._keep(launch, but=taken)
        for home in state:
            home.end = len(self.points) - 1
        return state

    def _new(self, size: int) -> _Buffer:
        self.buffers.append(buffer := _Buffer(size, len(self.points) - 1, len(self.points) - 1))
        return buffer

    def _keep(self, launch: Launch, but: set[_Buffer] | None = None) -> None:
        """What the launch reads lives up to the latest point."""
        for value in launch.reads:
            if (home := self._homes.get(value)) and not (but and home in but):
                home.end = len(self.points) - 1

    def _stored(self, launch: Launch, index: int) -> _Buffer:
        """The buffer of an operand. A constant has none, and so gets one that is not counted."""
        home = next((self._homes.get(value) for value in launch.operands[index]), None)
        return home or _Buffer(self.sizes.of(launch.op.operands[index]), 0, 0, False)


def _assign(arguments: list[_Buffer], results: list[_Buffer], buffers: list[_Buffer], points: int) -> list[int]:
    """The bytes in use at each point."""
    fixed, donors = sum(argument.size for argument in arguments), defaultdict[int, list[int]](list)
    for argument in sorted(arguments, key=lambda argument: argument.end):
        if argument.is_writable:
            donors[argument.size].append(argument.end)
    placed, vacancies = set[_Buffer](), list[_Buffer]()
    for result in sorted(results, key=lambda result: -result.start):
        free_from = 0
        if ends := donors[result.size]:
            free_from = ends.pop(max(0, bisect.bisect_left(ends, result.start) - 1)) + 1
        else:
            fixed += result.size
        if free_from <= result.start:  # Otherwise the result waits elsewhere, and is copied in the end.
            placed.add(result)
            vacancies.append(_Buffer(result.size, free_from, result.start - 1))
    changes = [0] * (points + 1)
    heap = _without_room(vacancies, [b for b in buffers if b not in placed and b.start <= b.end])
    for buffer in heap:
        changes[buffer.start] += buffer.size
        changes[buffer.end + 1] -= buffer.size
    largest = max((buffer.size for buffer in heap), default=0)
    return [fixed + used + int(max(0, used - largest) * _GAPS) for used in itertools.accumulate(changes)]


def _without_room(vacancies: list[_Buffer], buffers: list[_Buffer]) -> list[_Buffer]:
    """Lends each of the buffers, in program order, the smallest vacancy that lasts long enough. Gives the others."""
    coming = [(vacancy.start, vacancy.size, vacancy.end) for vacancy in vacancies]
    heapq.heapify(coming)
    sizes, ends, left = sorted({vacancy.size for vacancy in vacancies}), defaultdict[int, list[int]](list), []
    for buffer in sorted(buffers, key=lambda buffer: buffer.start):
        while coming and coming[0][0] <= buffer.start:
            _, size, end = heapq.heappop(coming)
            bisect.insort(ends[size], end)
        fitting = sizes[bisect.bisect_left(sizes, buffer.size) : bisect.bisect(sizes, buffer.size * _MAX_LENT_RATIO)]
        if lent := next((size for size in fitting if ends[size] and ends[size][-1] >= buffer.end), None):
            heapq.heappush(coming, (buffer.end + 1, lent, ends[lent].pop(bisect.bisect_left(ends[lent], buffer.end))))
        else:
            left.append(buffer)
    return left
