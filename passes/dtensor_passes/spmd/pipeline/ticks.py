"""Builds the pipeline for one loop: a manual region over the stages, and in it a loop over the schedule's ticks.

In a tick each stage runs its own layers on one micro-batch, and hands that on to the next stage. An idle stage runs
them too, on whatever it has, and keeps nothing of the outcome.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.sharding import Shape
from dtensor_dialect.walk import is_unused

from ...emit.local import Index, along, element_of, shape_of
from ...emit.stablehlo import HloOps, array, i64
from ..read.annotations import PIPELINE
from .batch import Batch, Rows, only_accumulates
from .layer import LayerBuilder, build_while, collect, convert_term, counted_once, deal, dealt_shape, micro_shape
from .loops import LayerLoop, Stack, Sweep
from .queues import Queue
from .schedule import Schedule
from .source import FlatFunction
from .stages import Crossing, StageAxes, StageRegion

_HANDING_ON = "hands a micro-batch to the next stage"
_QUEUEING = "moves waiting and finished micro-batches"


@dataclass(frozen=True)
class Pipeline:
    """All that was found out and decided about one loop."""

    function: FlatFunction
    loop: LayerLoop
    batch: Batch
    stages: StageAxes
    schedule: Schedule


class Work(NamedTuple):
    """What a stage does in one tick, as scalars. The indices are in range even if it is idle."""

    is_busy: ir.Value
    round: ir.Value
    microbatch: ir.Value
    starts_anew: ir.Value
    """Whether this is the first stage in the first round, which takes a new micro-batch."""
    finishes: ir.Value
    """Whether this is the last stage in the last round, and busy."""


class TickState(NamedTuple):
    arrived: list[ir.Value]
    """For each carried value that travels, what the stage before has sent."""
    totals: list[ir.Value]
    """For each carried sum, the terms that this stage has added up."""
    written: list[ir.Value]
    carousels: list[ir.Value]
    queues: list[ir.Value]


def build_pipeline(pipeline: Pipeline) -> dict[ir.Value, ir.Value]:
    """Builds in front of the loop, and gives the values that replace its results."""
    return _PipelineBuilder(pipeline).build()


class _PipelineBuilder:
    def __init__(self, pipeline: Pipeline) -> None:
        self._function, self._loop, self._batch = pipeline.function, pipeline.loop, pipeline.batch
        self._schedule, self._count = pipeline.schedule, pipeline.schedule.stages
        loop, schedule, rows = self._loop, self._schedule, self._batch.rows
        outside = HloOps(self._function.names.mesh, self._function.op.regions[0].blocks[0], loop.op.location)
        outside.ip = ir.InsertionPoint(loop.op)
        self._outside = outside
        self._queues = {
            i: Queue(shape_of(state.argument), rows[state.argument], schedule)
            for i, state in enumerate(loop.carried)
            if state.argument in rows
        }
        self._sums = [i for i, state in enumerate(loop.carried) if state.argument in self._batch.sums]
        accumulators = {i for i in self._sums if only_accumulates(loop.carried[i])}
        self._travelling = [i for i in range(len(loop.carried)) if i not in accumulators]
        """A sum to which the layers only add need not: each stage adds up its own terms."""
        self._order = list(range(self._count))[:: -1 if loop.layers.backward else 1]
        """The stages, in the order in which a micro-batch passes them."""

        carried = [
            self._queues[i].entering(outside, state.initial) if i in self._queues else Crossing(state.initial, None)
            for i, state in enumerate(loop.carried)
        ]
        reads = [Crossing(self._dealt(outside, stack), self._layer_dim(stack)) for stack in loop.reads]
        inputs = [Crossing(value, None) for value in loop.inputs]
        entering = [Crossing(outside.iota([self._count], 0), 0), *carried, *reads, *inputs]
        self._region = StageRegion(outside, pipeline.stages, entering)
        self._b = b = self._region.b
        (stage,), self._initial, self._stacks, self._inputs = _grouped(
            self._region.arguments, [0], carried, reads, inputs
        )
        stage = b.reshape(stage, [])
        self._position = b.like("subtract", b.index(self._count - 1), stage) if loop.layers.backward else stage

    def build(self) -> dict[ir.Value, ir.Value]:
        b, schedule, first = self._b, self._schedule, self._first_state()

        def tick(index: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
            return [x for part in self._tick(index, TickState(*_grouped(state, *first))) for x in part]

        loop = _counted_loop(b, schedule.ticks, [x for part in first for x in part], tick)
        figures = {name: i64(getattr(schedule, name)) for name in ("stages", "microbatches", "rounds")}
        loop.attributes[PIPELINE] = ir.DictAttr.get({**figures, "reverse": ir.BoolAttr.get(self._loop.layers.backward)})
        last = TickState(*_grouped(list(loop.results)[1:], *first))
        written = [Crossing(x, self._layer_dim(stack)) for x, stack in zip(last.written, self._loop.writes)]
        carried = self._finished(last)
        return self._replacements(*_grouped(self._region.close(carried + written), carried, written))

    def _first_state(self) -> TickState:
        b = self._b
        queues = [self._mirrored(self._initial[i]) for i in self._queues]
        carousels = [layout.load(b, queue, 0) for layout, queue in zip(self._queues.values(), queues)]
        carried = [state.argument for state in self._loop.carried]
        arrived = [b.fill(self._micro_shape(carried[i]), element_of(carried[i]), 0) for i in self._travelling]
        totals = [self._zeros(shape_of(carried[i]), carried[i]) for i in self._sums]
        written = []
        for stack in self._loop.writes:
            shape, dim = self._dealt_shape(stack), self._layer_dim(stack)
            written.append(self._zeros(along(dim, shape[dim] // self._count, shape), stack.layer))
        return TickState(arrived, totals, written, carousels, queues)

    def _tick(self, tick: ir.Value, state: TickState) -> TickState:
        b, work, arrived = self._b, self._work(tick), dict(zip(self._travelling, state.arrived))
        waiting = dict(enumerate(self._initial)) | dict(zip(self._queues, state.carousels))
        waiting |= {i: counted_once(b, waiting[i], work.microbatch) for i in self._sums if i in arrived}
        taken = [
            b.select(work.starts_anew, x, arrived[i]) if i in arrived else b.fill(shape_of(x), element_of(x), 0)
            for i, x in waiting.items()
        ]
        swapped = [b.select(work.starts_anew, arrived[i], waiting[i]) for i in self._queues]
        carousels = [self._shifted(x, -1, _QUEUEING) for x in swapped]  # before the layers, behind which it can hide
        carried, written = self._own_layers(work, taken, state.written)
        sent = [self._shifted(carried[i], 1, _HANDING_ON) for i in self._travelling]
        totals = [
            b.select(work.finishes if i in arrived else work.is_busy, _plus_term(b, total, carried[i]), total)
            for i, total in zip(self._sums, state.totals)
        ]
        return TickState(sent, totals, written, *self._changed_groups(tick, carousels, state.queues))

    def _work(self, tick: ir.Value) -> Work:
        b, schedule = self._b, self._schedule
        step = b.like("subtract", tick, self._position)
        has_started, step = b.compare("GE", step, b.index(0)), self._with("maximum", step, 0)
        group = self._with("divide", step, self._count * schedule.rounds)
        member = self._with("remainder", step, self._count)
        number = b.like("add", self._with("multiply", group, self._count), member)
        is_busy = b.like("and", has_started, b.compare("LT", number, b.index(schedule.microbatches)))
        if schedule.is_stage_major:
            number = b.like("add", self._with("multiply", member, schedule.groups), group)
        microbatch = self._with("minimum", number, schedule.microbatches - 1)
        round_ = self._with("remainder", self._with("divide", step, self._count), schedule.rounds)
        passed = b.like("add", self._with("multiply", round_, self._count), self._position)
        finishes = b.like("and", is_busy, b.compare("EQ", passed, b.index(self._count * schedule.rounds - 1)))
        return Work(is_busy, round_, microbatch, b.compare("EQ", passed, b.index(0)), finishes)

    def _changed_groups(
        self, tick: ir.Value, carousels: list[ir.Value], queues: list[ir.Value]
    ) -> tuple[list[ir.Value], list[ir.Value]]:
        """Where group `g` is due next, it goes on the carousel, which gives group `g - 2` back to the queue."""
        b, schedule = self._b, self._schedule
        if schedule.groups == 1:
            return carousels, queues
        period, done = self._count * schedule.rounds, self._with("add", tick, 1)
        is_due, due = (
            b.compare("EQ", self._with("remainder", done, period), b.index(0)),
            self._with("divide", done, period),
        )
        gives_back = b.like("and", is_due, b.compare("GE", due, b.index(2)))
        old, new = (
            self._with("maximum", self._with("subtract", due, 2), 0),
            self._with("minimum", due, schedule.groups - 1),
        )
        loaded, stored = [], []
        for layout, carousel, queue in zip(self._queues.values(), carousels, queues):
            stored.append(layout.store(b, queue, old, b.select(gives_back, carousel, layout.load(b, queue, old))))
            loaded.append(b.select(is_due, layout.load(b, stored[-1], new), carousel))
        return loaded, stored

    def _finished(self, state: TickState) -> list[Crossing]:
        """The last micro-batch has just come round to the first stage, and the carousel has stopped within a turn."""
        b, schedule = self._b, self._schedule
        parts = dict(zip(self._travelling, state.arrived)) | dict(zip(self._sums, state.totals))
        found = [Crossing(b.reshape(parts[i], (1, *shape_of(parts[i]))), 0) for i in sorted(parts)]
        is_first = b.compare("EQ", self._position, b.index(0))
        for (i, layout), carousel, queue in zip(self._queues.items(), state.carousels, state.queues):
            group = b.select(is_first, parts[i], carousel)
            group = self._shifted(group, schedule.microbatches - 1, _QUEUEING)
            found[i] = Crossing(self._mirrored(layout.store(b, queue, schedule.groups - 1, group)), layout.stage_dim)
        return found

    def _own_layers(self, work: Work, carried: list[ir.Value], written: list[ir.Value]) -> list[list[ir.Value]]:
        count = self._loop.layers.trips // self._count

        def layer(index: Index, state: list[ir.Value]) -> list[ir.Value]:
            return self._layer(work, index, *_grouped(state, carried, written))

        if count == 1:
            return _grouped(layer(0, carried + written), carried, written)
        return _grouped(list(_counted_loop(self._b, count, carried + written, layer).results)[1:], carried, written)

    def _layer(self, work: Work, index: Index, carried: list[ir.Value], written: list[ir.Value]) -> list[ir.Value]:
        b, loop, count = self._b, self._loop, self._loop.layers.trips // self._count
        values = dict(zip(loop.inputs, self._inputs)) | {state.argument: x for state, x in zip(loop.carried, carried)}
        trip = b.like("add", self._with("multiply", self._position, count), b.index(index))
        for sweep, number in ((loop.layers, trip), (loop.rounds, work.round)):
            for counter in sweep.counters:
                counted = self._with("add", self._with("multiply", number, counter.step), counter.start)
                values[counter.argument] = b.convert(counted, element_of(counter.argument))
        layer, round_ = (
            self._visited(loop.layers, count, index),
            self._visited(loop.rounds, loop.rounds.trips, work.round),
        )

        def box(stack: Stack, x: ir.Value) -> tuple[list[Index], list[int]]:
            """Where a stage's part of a stack has this layer of this micro-batch."""
            rows, starts = self._batch.rows.get(stack.layer), {self._layer_dim(stack): layer}
            if stack.round_dim is not None:
                starts[self._dealt_dim(stack, stack.round_dim)] = round_
            if rows:
                starts[stack.dim_of(rows.dim) + 1] = work.microbatch
            shape = shape_of(x)
            return [starts.get(d, 0) for d in range(len(shape))], [1 if d in starts else n for d, n in enumerate(shape)]

        for stack, x in zip(loop.reads, self._stacks):
            values[stack.layer] = b.reshape(b.block(x, *box(stack, x)), self._micro_shape(stack.layer))
        builder = LayerBuilder(b, self._function, self._batch, self._schedule, work.microbatch, values)
        builder.build(loop.ops)
        results = [builder.like(state.returned, state.argument) for state in loop.carried]
        for stack, x in zip(loop.writes, written):
            starts, shape = box(stack, x)
            old, new = b.block(x, starts, shape), b.reshape(values[stack.layer], shape)
            if stack.layer in self._batch.sums:
                new = _plus_term(b, old, new)
            results.append(b.update(x, b.select(work.is_busy, new, old), starts))
        return results

    def _replacements(self, carried: list[ir.Value], written: list[ir.Value]) -> dict[ir.Value, ir.Value]:
        b, loop, found = self._outside, self._loop, {}
        for counter in (sweep := loop.rounds if len(loop.blocks) > 1 else loop.layers).counters:
            found[counter.result] = b.scalar(element_of(counter.result), counter.start + counter.step * sweep.trips)
        for i, (state, x) in enumerate(zip(loop.carried, carried)):
            shape, element = shape_of(state.result), element_of(state.result)
            if is_unused(state.result):
                continue
            if i in self._queues:
                found[state.result] = self._queues[i].left(b, x)
            elif i in self._sums:
                total = _summed_over_stages(b, x)
                if i not in self._travelling:
                    total = b.like("add", b.convert(state.initial, element_of(x)), total)
                found[state.result] = b.convert(total, element)
            else:
                found[state.result] = b.reshape(b.block(x, [self._order[0]] + [0] * len(shape), (1, *shape)), shape)
        for stack, x in zip(loop.writes, written):
            if rows := self._stack_rows(stack):
                x = collect(b, x, rows, self._schedule, shape_of(stack.whole))
            found[stack.whole] = b.convert(x, element_of(stack.whole))
        return found

    def _stack_rows(self, stack: Stack) -> Rows | None:
        rows = self._batch.rows.get(stack.layer)
        return rows and rows._replace(dim=stack.dim_of(rows.dim))

    def _dealt(self, b: HloOps, stack: Stack) -> ir.Value:
        rows = self._stack_rows(stack)
        return deal(b, stack.whole, rows, self._schedule) if rows else stack.whole

    def _dealt_shape(self, stack: Stack) -> Shape:
        rows = self._stack_rows(stack)
        return dealt_shape(shape_of(stack.whole), rows, self._schedule) if rows else shape_of(stack.whole)

    def _dealt_dim(self, stack: Stack, dim: int) -> int:
        rows = self._stack_rows(stack)
        return dim + 2 if rows and rows.dim < dim else dim

    def _layer_dim(self, stack: Stack) -> int:
        return self._dealt_dim(stack, stack.layer_dim)

    def _micro_shape(self, value: ir.Value) -> Shape:
        return micro_shape(shape_of(value), self._batch.rows.get(value), self._schedule)

    def _zeros(self, shape: Sequence[int], model: ir.Value) -> ir.Value:
        """Sums are kept in at least f32. In a narrower float, later micro-batches would be lost to rounding."""
        element = element_of(model)
        if model in self._batch.sums and isinstance(element, ir.FloatType) and element.width < 32:
            element = ir.F32Type.get()
        return self._b.fill(shape, element, 0)

    def _visited(self, sweep: Sweep, count: int, step: Index) -> Index:
        """The index that is visited in this step of `count`."""
        if not sweep.backward:
            return step
        return count - 1 - step if isinstance(step, int) else self._b.like("subtract", self._b.index(count - 1), step)

    def _with(self, name: str, x: ir.Value, number: int) -> ir.Value:
        return self._b.like(name, x, self._b.index(number))

    def _shifted(self, x: ir.Value, steps: int, purpose: str) -> ir.Value:
        """Sends the value so many stages on, round the ring."""
        steps = -steps if self._loop.layers.backward else steps
        return self._region.permute(x, [(stage + steps) % self._count for stage in range(self._count)], purpose)

    def _mirrored(self, queue: ir.Value) -> ir.Value:
        """A loop that runs backward counts the stages from the other end."""
        return self._region.permute(queue, self._order, _QUEUEING)


def _grouped(flat: Sequence[ir.Value], *models: Sequence[object]) -> list[list[ir.Value]]:
    """Cuts a list into lists as long as the `models`."""
    left = iter(flat)
    return [[next(left) for _ in model] for model in models]


def _counted_loop(
    b: HloOps, trips: int, state: list[ir.Value], body: Callable[[ir.Value, list[ir.Value]], list[ir.Value]]
) -> ir.Operation:
    """Its first result is the counter."""

    def step(arguments: list[ir.Value]) -> list[ir.Value]:
        results = body(arguments[0], arguments[1:])
        return [b.like("add", arguments[0], b.index(1)), *results]

    return build_while(b, [b.index(0), *state], lambda arguments: [b.compare("LT", arguments[0], b.index(trips))], step)


def _plus_term(b: HloOps, total: ir.Value, term: ir.Value) -> ir.Value:
    return b.like("add", total, convert_term(b, term, element_of(total)))


def _summed_over_stages(b: HloOps, x: ir.Value) -> ir.Value:
    element = element_of(x)
    total, scalar = (ir.RankedTensorType.get(list(shape), element) for shape in (shape_of(x)[1:], ()))
    attributes = {"dimensions": array([0])}
    op = ir.Operation.create(
        "stablehlo.reduce", [total], [x, b.scalar(element, 0)], attributes, regions=1, loc=b.loc, ip=b.ip
    )
    block = ir.Block.create_at_start(op.regions[0], [scalar, scalar], [b.loc] * 2)
    with b.at(ir.InsertionPoint(block)):
        ir.Operation.create("stablehlo.return", [], [b.like("add", *block.arguments)], loc=b.loc, ip=b.ip)
    return op.result
