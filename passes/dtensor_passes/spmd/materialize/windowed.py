"""Windowed einsum: a loop of permutes and partial dots in place of a large gather or reduce-scatter.

    all_gather(w), dot        each device multiplies with the block of w that it has, then passes it on
    dot, reduce_scatter       each device adds its share to a block of the result, then passes it on

The bytes are the same, but the whole of `w`, or of the unreduced result, never exists.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dtensor_dialect import axes as ax
from dtensor_dialect import ops
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Sharding

from ...emit.groups import spell_groups
from ...emit.local import Index, identity
from ...emit.stablehlo import HloOps
from ...planners.cost import Transfer
from ...planners.steps import Shuffle, Step
from ...planners.topology import TimeModel
from ..decide.choose import is_deferred, make_choice
from ..graph import COPY, Node, splat_of
from ..rules.rule import Choice, Rule
from .blocks import Blocks
from .engine import Engine

_THRESHOLD, _MAX_PADDING = 256 << 20, 0.02


class _Ring(NamedTuple):
    """The blocks of `factor` travel along `axes`: those of an operand, or else those of the result."""

    factor: int
    axes: Axes
    operand: int | None
    sharding: Sharding
    """Of the travelling tensor, when each device has its own block."""


@dataclass(frozen=True)
class WindowedEinsum:
    threshold: int | None
    """None for the default, which also spares the loops whose padding would add much work."""
    unroll: bool
    bidirectional: bool
    clock: TimeModel | None
    """If given, a loop must be faster than what it replaces."""

    def __call__(self, engine: Engine, node: Node, choice: Choice) -> bool:
        ring = self._ring(engine, node, choice)
        if ring is not None:
            _Loop(self, engine, node, choice, ring).build()
        return ring is not None

    def _ring(self, engine: Engine, node: Node, choice: Choice) -> _Ring | None:
        """The largest gather or reduce-scatter that a loop can replace."""
        rule, found, threshold = choice.rule, [], _THRESHOLD if self.threshold is None else self.threshold
        for i, (value, sharding) in enumerate(zip(node.operands, choice.operands)):
            size = value.tensor.shard_bytes(sharding)
            # With a second user, one gather moves fewer bytes than two loops.
            if size >= threshold and len(value.users) == 1 and not is_deferred(value):
                for step in engine.chooser.nearest(value, sharding)[1].steps[-1:]:
                    found.append((size, i, rule.operands[i], "all_gather", step, step.before, value))
        value, sharding = node.results[0], choice.results[0]
        if sharding.partial and (size := value.tensor.shard_bytes(sharding)) >= threshold:
            for step in engine.chooser.plan(value, sharding, value.sharding).steps[:1]:
                found.append((size, -1, rule.results[0], "reduce_scatter", step, step.after, value))
        for size, i, dims, kind, step, tiled, value in sorted(found, key=lambda option: -option[0]):
            dim = _only_dim(step, kind)
            if dim is None or len(dims[dim]) != 1 or not _can_loop(rule, choice, factor := dims[dim][0]):
                continue
            axes, block = tiled.dims[dim], value.tensor.shard_bytes(tiled)
            if self.threshold is None and -rule.sizes[factor] % ax.count(axes) > _MAX_PADDING * rule.sizes[factor]:
                continue
            work = math.prod(-(-n // ax.count(a)) for n, a in zip(rule.sizes, choice.axes))
            replaced = Transfer(kind, axes, size if i < 0 else block)
            if not self.clock or _is_faster(self.clock, work, replaced, block):
                return _Ring(factor, axes, None if i < 0 else i, tiled)
        return None


def _is_faster(clock: TimeModel, multiply_adds: int, replaced: Transfer, block_bytes: int) -> bool:
    """In the loop, each permute overlaps the work on one block."""
    blocks, work = ax.count(replaced.axes), 2 * multiply_adds / clock.topology.flops
    permute = clock.seconds(Transfer("collective_permute", replaced.axes, block_bytes))
    return work / blocks + (blocks - 1) * max(work / blocks, permute) < work + clock.seconds(replaced)


def _only_dim(step: Step, kind: str) -> int | None:
    """The one dimension that a step acts on, if all it does is a collective of this kind."""
    if not isinstance(step, Shuffle) or [name for name, _ in step.stages] != [kind]:
        return None
    changed = [d for d, (old, new) in enumerate(zip(step.before.dims, step.after.dims)) if old != new]
    return changed[0] if len(changed) == 1 else None


def _can_loop(rule: Rule, choice: Choice, factor: int) -> bool:
    """The factor must be whole so far, and a block must need no traffic of its own."""
    places = [(i, d, dim) for i, dims in enumerate(rule.operands + rule.results) for d, dim in enumerate(dims)]
    plain = all(len(dim) == 1 and (i, d) not in rule.elastic for i, d, dim in places if factor in dim)
    return plain and not choice.axes[factor] and factor not in rule.whole and not rule.halos(choice)


class _Loop:
    def __init__(self, options: WindowedEinsum, engine: Engine, node: Node, choice: Choice, ring: _Ring) -> None:
        self.options, self.engine, self.b, self.node, self.ring = options, engine, engine.b, node, ring
        self.count = ax.count(ring.axes)
        self.blocks = Blocks(engine, self.count, node)
        axes = tuple(self.blocks.axes if f == ring.factor else a for f, a in enumerate(choice.axes))
        self.chain = [(node, make_choice(node, choice.rule, axes))]
        if ring.operand is not None:
            self.chain += self._reduction_after()

    def _reduction_after(self) -> list[tuple[Node, Choice]]:
        """Elementwise ops and then a reduce, which can take the result block by block; or nothing."""
        (node, choice), found = self.chain[0], []
        while len((value := node.results[0]).users) == 1 and not (sharding := choice.results[0]).partial:
            node = value.users[0]
            others = [operand for operand in node.operands if operand is not value]
            if not node.rules or not all(operand.depth for operand in others) or len(node.results) != 1:
                break
            if value.bound and value.sharding != self.blocks.whole(sharding):
                break
            rule = node.rules[0]
            choice = self.blocks.choice(node, sharding, operand=node.operands.index(value))
            found.append((node, choice))
            if node.name == "stablehlo.reduce" and rule.once:
                starts_empty = splat_of(others[0]) == identity(rule.reduction, value.tensor.element)
                return found if starts_empty and value.tensor.element == others[0].tensor.element else []
            if node.name != COPY and not (
                rule.cheap and set(rule.operands) <= {(), rule.results[0]} and not rule.elastic
            ):
                break
        return []

    def build(self) -> None:
        engine, b, ring, blocks = self.engine, self.b, self.ring, self.blocks
        for index, (node, choice) in enumerate(self.chain):
            for i, (value, sharding) in enumerate(zip(node.operands, choice.operands)):
                if (index, i) != (0, ring.operand) and (index == 0 or value.depth):
                    blocks.prepare(value, blocks.whole(sharding) if sharding.partial else sharding)
        last, choice = self.chain[-1]
        value, sharding = last.results[0], choice.results[0]
        shard, dim = sharding.shard_shape(value.shape), blocks.dim(sharding)
        nothing = identity(sharding.reduction, value.tensor.element)
        steps = [self.count // 2, (self.count - 1) // 2] if self.options.bidirectional else [self.count - 1]
        steps = [n for n in steps if n]

        combine = functools.partial(b.combine, sharding.reduction)

        if ring.operand is None:

            def add_and_pass(state: list[ir.Value], way: int, step: Index) -> None:
                share = self._block(way, _affine(b, step, -1, steps[way]), None)[0]
                state[way] = self._pass(combine(state[way], share), 1 - 2 * way)

            sums = self._repeat([b.fill(shard, value.tensor.element, nothing)] * len(steps), steps, add_and_pass)
            result = self._block(0, 0, None)[0]
            for x in sums:
                result = combine(result, x)
            done = ring.sharding
        else:

            def absorb(total: ir.Value, way: int, distance: Index, held: ir.Value) -> ir.Value:
                x, index = self._block(way, distance, held)
                starts = [_affine(b, index, shard[d], 0) if d == dim else 0 for d in range(len(shard))]
                return combine(total, x) if dim is None else b.update(total, x, starts)

            def pass_and_absorb(state: list[ir.Value], way: int, step: Index) -> None:
                state[way] = self._pass(state[way], 2 * way - 1)
                state[-1] = absorb(state[-1], way, _affine(b, step, 1, 1), state[way])

            own = engine.get(self.node.operands[ring.operand], ring.sharding, self.node)
            empty = b.fill(
                [n * self.count if d == dim else n for d, n in enumerate(shard)], value.tensor.element, nothing
            )
            done = blocks.whole(sharding)
            total = self._repeat([own] * len(steps) + [absorb(empty, 0, 0, own)], steps, pass_and_absorb)[-1]
            result = b.resize(total, done.shard_shape(value.shape))
        value.cause = last if done.partial else None
        engine.absorbed.update(node for node, _ in self.chain[1:])
        engine.define(value, done, result, last)

    def _block(self, way: int, distance: Index, held: ir.Value | None) -> tuple[ir.Value, ir.Value]:
        """The chain's result for the block `distance` places up (way 0) or down the ring, and that block's index."""
        b, (node, choice), operand = self.b, self.chain[0], self.ring.operand
        offset = b.index(_affine(b, distance, 1 - 2 * way, self.count))
        index = b.like("remainder", b.like("add", b.index(b.coordinate(self.ring.axes)), offset), b.index(self.count))
        built = {} if operand is None else {(node.operands[operand], choice.operands[operand]): held}
        with b.coordinate_is(self.blocks.axes, index):
            for node, choice in self.chain:
                inits = [self.blocks.whole(s) if s.partial else s for s in choice.operands]
                x = self.blocks.build(node, choice._replace(operands=tuple(inits)), built)
        return x, index

    def _pass(self, x: ir.Value, shift: int) -> ir.Value:
        b, ring = self.b, self.ring
        pairs = [(rank, (rank + shift) % self.count) for rank in range(self.count)]
        what = "its result" if ring.operand is None else "an operand"
        reason = f"{self.node.label} passes blocks of {what} around {self.engine.names.name(ring.axes)}"
        where = spell_groups(b.mesh, ring.sharding, ring.axes)
        return ops.collective_permute(x, **where, pairs=pairs, reason=reason, loc=b.loc, ip=b.ip)

    def _repeat(
        self, state: list[ir.Value], steps: Sequence[int], step: Callable[[list[ir.Value], int, Index], None]
    ) -> list[ir.Value]:
        """Takes `steps[way]` steps each way: in a loop while all ways have enough left, and the rest after it."""
        b, each = self.b, 2 if self.options.unroll else 1
        looped = min(steps) // each * each
        if looped:
            operands = [b.index(0), *state]
            types = [x.type for x in operands]
            loop = ir.Operation.create("stablehlo.while", types, operands, regions=2, loc=b.loc, ip=b.ip)
            condition, body = (ir.Block.create_at_start(region, types, [b.loc] * len(types)) for region in loop.regions)
            with b.at(ir.InsertionPoint(condition)):
                going = b.compare("LT", condition.arguments[0], b.index(looped))
                ir.Operation.create("stablehlo.return", [], [going], loc=b.loc, ip=b.ip)
            with b.at(ir.InsertionPoint(body)):
                counter, *state = body.arguments
                for offset in range(each):
                    for way in range(len(steps)):
                        step(state, way, _affine(b, counter, 1, offset))
                ir.Operation.create("stablehlo.return", [], [_affine(b, counter, 1, each), *state], loc=b.loc, ip=b.ip)
            state = list(loop.results)[1:]
        for way, total in enumerate(steps):
            for number in range(looped, total):
                step(state, way, number)
        return state


def _affine(b: HloOps, x: Index, scale: int, offset: int) -> Index:
    if isinstance(x, int):
        return x * scale + offset
    x = b.like("multiply", x, b.index(scale)) if scale != 1 else x
    return b.like("add", x, b.index(offset)) if offset else x
