"""Reads a plan into the simulator's tasks. Each task's tag is its step, and each buffer's is its copy."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

import numpy as np

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes

from ..machine.simulator import Simulation
from ..machine.tasks import (
    BarrierTask,
    BranchTask,
    Buffer,
    CollectiveTask,
    ComputeTask,
    LoopTask,
    Routine,
    Shard,
    Task,
    local_task,
)
from ..machine.topology import TimeModel
from ..planners.cost import PRICED_AS, Transfer, ragged_bytes
from .graph import Node, Tensor
from .plan import (
    Body,
    BucketStep,
    ComputeStep,
    Copy,
    CutStep,
    MoveStep,
    Plan,
    PlanStep,
    RegionStep,
    RingStep,
    WaitStep,
    WholeStep,
)
from .rules.blockwise import RingRule
from .rules.ragged import SlottedRule


def simulate(plan: Plan, clock: TimeModel, keeps_order: bool = False) -> Simulation:
    """The time and the memory of one device's step. Unless it `keeps_order`, XLA is taken to schedule it again."""
    routine = _PlanReader(clock).routine(plan.body)
    donated = [buffer for buffer in routine.arguments if buffer.tag.value in plan.graph.donated]
    return Simulation(routine._replace(donated=donated), clock.topology, keeps_order)


def written_collective(node: Node) -> tuple[str, Axes] | None:
    """If the user wrote the op as a collective in a manual region: the kind that it costs as, and along which axes."""
    attributes, name = node.attributes, node.name.removeprefix("stablehlo.")
    if name == "custom_call" and isinstance(config := attributes.get("backend_config"), dict) and node.operands[1:]:
        attributes, name = config, attributes["call_target_name"]
    if name not in PRICED_AS:
        return None
    axes, table = node.manual, attributes.get("replica_groups") or attributes.get("source_target_pairs")
    if axes and isinstance(table, tuple) and any(table):
        rows = np.array(table) % axes[0].devices
        axes = tuple(axis for axis in axes if np.ptp(axis.coordinates[rows], axis=1).any())
    return PRICED_AS[name], axes


class _PlanReader:
    def __init__(self, clock: TimeModel) -> None:
        self._clock, self._tasks = clock, list[Task]()
        self._buffers: dict[int, Buffer] = {}
        """By the number of their copy."""
        self._shards: dict[tuple[Tensor, tuple[Axes, ...]], Shard] = {}

    def routine(self, body: Body) -> Routine:
        around, self._tasks = self._tasks, []
        arguments = self._new(body.arguments)
        for buffer in arguments:
            buffer.on_host = buffer.tag.value.on_host
        for step in body.steps:
            self._step(step)
        tasks, self._tasks = self._tasks, around
        return Routine(arguments, tasks, self._old(body.results))

    def _old(self, copies: Iterable[Copy]) -> list[Buffer]:
        return [self._buffers[copy.number] for copy in copies]

    def _new(self, copies: Iterable[Copy]) -> list[Buffer]:
        made = []
        for copy in copies:
            number, value, sharding = copy
            if (shard := self._shards.get(key := (value.tensor, sharding.dims))) is None:
                shard = self._shards[key] = Shard.of(sharding.shard_shape(value.shape), value.tensor.dtype)
            made.append(buffer := Buffer(shard, copy))
            self._buffers[number] = buffer
        return made

    def _step(self, step: PlanStep | CutStep) -> None:
        if isinstance(step, ComputeStep):
            self._compute(step)
        elif isinstance(step, MoveStep):
            self._move(step)
        elif isinstance(step, BucketStep):
            self._bucket(step)
        elif isinstance(step, WaitStep):
            copies = step.copies + step.behind
            self._tasks.append(BarrierTask(self._old(copies), self._new(copies), step))
        elif isinstance(step, RegionStep):
            self._regions(step)
        elif isinstance(step, RingStep):
            self._ring(step)
        elif isinstance(step, CutStep):
            reads, writes = self._old([step.source]), self._new([step.target])
            self._tasks.append(ComputeTask("stablehlo.dynamic_slice", reads, writes, step))
        else:
            self._op(step, self._old(step.operands), self._new(step.results))

    def _op(
        self, step: ComputeStep | WholeStep, reads: list[Buffer], writes: list[Buffer], flops: float | None = None
    ) -> None:
        node = step.node
        if written := written_collective(node):
            kind, axes = written
            sent = ragged_bytes([x.size for x in reads]) if node.name == "stablehlo.custom_call" else None
            self._tasks.append(CollectiveTask(kind, reads, writes, step, self._clock.span(axes), sent))
        else:
            self._tasks.append(local_task(node.name, reads, writes, step, node.attributes, flops))

    def _compute(self, step: ComputeStep) -> None:
        node, choice, reads, writes = step.node, step.choice, self._old(step.operands), self._new(step.results)
        if len(reads) < len(node.operands):  # An empty tensor is made from nothing.
            self._tasks.append(ComputeTask("stablehlo.constant", [], writes, step))
            return
        if step.cost.collectives and isinstance(choice.rule, RingRule):
            self._kernel_ring(step, choice.rule, reads, writes)
            return
        if step.cost.collectives and not written_collective(node):
            halos = [self._transfer(transfer, reads[0], step) for transfer in choice.rule.traffic(node, choice) or ()]
            whole = Buffer(reads[0].shard, reads[0].tag)
            self._tasks.append(ComputeTask("stablehlo.concatenate", [reads[0], *halos], [whole], step))
            reads[0] = whole
        if isinstance(choice.rule, SlottedRule) and choice.axes[choice.rule.groups]:
            self._with_hops(step, choice.rule, reads, writes)
            return
        self._op(step, reads, writes, step.cost.flops if choice.rule.heavy else None)

    def _with_hops(self, step: ComputeStep, rule: SlottedRule, reads: list[Buffer], writes: list[Buffer]) -> None:
        """The loop of hops takes no time, since it is rare, but it needs room."""
        self._op(step, reads, own := _fresh(writes), step.cost.flops)
        first = [*own, *reads[1:2]] if rule.spreads else own
        around, self._tasks, state = self._tasks, [], _fresh(first)
        self._op(step, [reads[0], *(state[1:] or reads[1:2]), *reads[2:]], term := _fresh(writes), step.cost.flops)
        self._tasks.append(ComputeTask("stablehlo.add", [state[0], *term], last := _fresh(writes), step))
        last += state[1:]
        last[-1] = self._transfer(
            Transfer("collective_permute", rule.pinned[rule.groups], last[-1].size), last[-1], step
        )
        body, self._tasks = Routine(state, self._tasks, last), around
        self._tasks.append(LoopTask(first, [*writes, *_fresh(first[1:])], step, body, 0))

    def _kernel_ring(self, step: ComputeStep, rule: RingRule, reads: list[Buffer], writes: list[Buffer]) -> None:
        """All blocks but one are computed in a loop, each beside the permutes."""
        axes, count, striped = step.choice.axes[rule.factor], rule.count(step.choice), rule.striped()
        split = len(reads)

        def sent(kind: str, tensors: Sequence[Buffer], chosen: Container[int], first: int = 0) -> list[Buffer]:
            return [
                self._transfer(Transfer(kind, axes, x.size), x, step) if t in chosen else x
                for t, x in enumerate(tensors, first)
            ]

        def kernel(operands: Sequence[Buffer]) -> list[Buffer]:
            flops = step.cost.flops / count if rule.heavy else None
            parts = _fresh(writes)
            self._tasks.append(local_task(step.node.name, operands, parts, step, step.node.attributes, flops))
            return parts

        reads = sent("all_to_all", reads, striped)
        first = [*reads, *kernel(reads)]
        around, self._tasks = self._tasks, []
        passed = sent("collective_permute", arguments := _fresh(first), rule.travelling)
        for total, part, new in zip(passed[split:], kernel(arguments[:split]), totals := _fresh(writes)):
            self._tasks.append(ComputeTask("stablehlo.add", [total, part], [new], step))
        body, self._tasks = Routine(arguments, self._tasks, [*passed[:split], *totals]), around
        self._tasks.append(LoopTask(first, last := _fresh(first), step, body, count - 1))
        totals = sent("all_to_all", sent("collective_permute", last[split:], rule.travelling, split), striped, split)
        for total, result in zip(totals, writes):
            self._resize(total, result, step)

    def _move(self, step: MoveStep) -> None:
        """Local slices and paddings before, between and after the collectives give each the size that it sends."""
        (x,), transfers = self._old([step.source]), step.move.route.transfers
        is_gather = step.move.rearranged > x.size
        if step.move.rearranged and not is_gather:
            x = self._rearrange(x, step)
        for transfer in transfers:
            x = self._transfer(transfer, x, step)
        if is_gather:
            x = self._rearrange(x, step)
        (target,) = self._new([step.target])
        if transfers and x.size == target.size:
            self._tasks[-1].writes = [target]
        else:
            self._resize(x, target, step)

    def _bucket(self, step: BucketStep) -> None:
        """The operands are packed into one buffer, and the results are slices of another."""
        sources = self._old(move.source for move in step.moves)
        stages = list(zip(*[move.move.route.transfers for move in step.moves]))
        whole = [parts[0]._replace(operand_bytes=sum(part.operand_bytes for part in parts)) for parts in stages]
        x = _like(sources[0], whole[0].operand_bytes)
        self._tasks.append(ComputeTask("stablehlo.concatenate", sources, [x], step))
        for transfer in whole:
            x = self._transfer(transfer, x, step)
        for target in self._new(move.target for move in step.moves):
            self._tasks.append(ComputeTask("stablehlo.slice", [x], [target], step))

    def _transfer(self, transfer: Transfer, x: Buffer, step: PlanStep) -> Buffer:
        for kind, axes, size, _ in self._clock.emitted(transfer):
            if size != x.size:
                x = self._resize(x, _like(x, size), step)
            count = ax.count(axes)
            result = _like(x, {"all_gather": size * count, "reduce_scatter": size // count}.get(kind, size))
            self._tasks.append(CollectiveTask(kind, [x], [result], step, self._clock.span(axes)))
            x = result
        return x

    def _rearrange(self, x: Buffer, step: MoveStep) -> Buffer:
        self._tasks.append(ComputeTask("stablehlo.reverse", [x], [result := _like(x, x.size)], step))
        return result

    def _resize(self, x: Buffer, result: Buffer, step: PlanStep) -> Buffer:
        name = "dynamic_slice" if result.size < x.size else "pad" if result.size > x.size else "reshape"
        self._tasks.append(ComputeTask(f"stablehlo.{name}", [x], [result], step))
        return result

    def _regions(self, step: RegionStep) -> None:
        reads, inner = self._old(step.operands), [self.routine(body) for body in step.bodies]
        writes = self._new(step.results)
        if step.is_loop:
            condition = inner[0] if inner[1:] else None
            self._tasks.append(LoopTask(reads, writes, step, inner[-1], step.trips, condition, step.node.attributes))
        else:
            self._tasks.append(BranchTask(reads, writes, step, inner, step.node.attributes))

    def _ring(self, step: RingStep) -> None:
        """All blocks but one are computed in the loop, each beside or behind a permute."""
        (result,), travelling = self._new([step.result]), self._old([step.travelling] if step.travelling else [])
        zeros = Buffer(result.shard, step.result)
        self._tasks.append(ComputeTask("stablehlo.broadcast_in_dim", [], [zeros], step))
        first = [self._add_block(step, zeros, travelling), *travelling]
        around, self._tasks = self._tasks, []
        total, *held = arguments = _fresh(first)
        if held:
            passed = [self._pass(step, held[0])]
            state = [self._add_block(step, total, held if step.ring.is_overlapped else passed), *passed]
        elif step.ring.is_overlapped:
            state = [self._add_block(step, self._pass(step, total), [])]
        else:
            state = [self._pass(step, self._add_block(step, total, []))]
        body, self._tasks = Routine(arguments, self._tasks, state), around
        writes = [result, *_fresh(held)]
        self._tasks.append(LoopTask(first, writes, step, body, ax.count(step.ring.axes) - 1))

    def _add_block(self, step: RingStep, total: Buffer, held: Sequence[Buffer]) -> Buffer:
        if step.arrived:
            self._buffers[step.arrived.number] = held[0]
        for inner in step.block:
            self._step(inner)
        block, result = self._tasks[-1].writes[0], Buffer(total.shard, total.tag)
        name = "stablehlo.add" if block.size == total.size else "stablehlo.dynamic_update_slice"
        self._tasks.append(ComputeTask(name, [total, block], [result], step))
        return result

    def _pass(self, step: RingStep, x: Buffer) -> Buffer:
        return self._transfer(Transfer("collective_permute", step.ring.axes, x.size), x, step)


def _fresh(buffers: Iterable[Buffer]) -> list[Buffer]:
    return [Buffer(x.shard, x.tag) for x in buffers]


def _like(x: Buffer, size: int) -> Buffer:
    dtype = x.shard.dtype
    return Buffer(Shard((size // max(1, dtype.itemsize),), dtype, size), x.tag)
