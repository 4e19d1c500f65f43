"""Finds the windowed einsums: loops of permutes and partial products, in place of a large gather or reduce-scatter.

    all_gather(w), dot        each device multiplies with the block of w that it has, then passes it on
    dot, reduce_scatter       each device adds its share to a block of the result, then passes it on

The bytes are the same, but the whole of `w`, or of the unreduced result, never exists.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes, Axis
from dtensor_dialect.sharding import Sharding

from ....planners.cost import Cost, Transfer
from ....planners.steps import Shuffle, Step
from ...graph import COPY, Node, Value
from ...plan import ComputeStep, Copy, CutStep, Ring, RingStep
from ...rules.blockwise import BlockRule
from ...rules.ragged import HoppingRule, SlottedRule
from ...rules.rule import Choice, Rule, matmul_flops
from ..choices import is_idempotent, is_rebuilt, make_choice
from ..prices import matmul_for
from .copies import Copies

_MAX_PADDING = 0.02


class _Candidate(NamedTuple):
    """A collective that a loop could replace. It acts on the given operand, or else on the result."""

    operand: int | None
    value: Value
    replaced: Transfer
    factor: int
    sharding: Sharding
    """In which each device has its own block."""

    @property
    def block_axes(self) -> Axes:
        devices = self.sharding.devices
        return (Axis(devices, ax.count(self.replaced.axes), 0, np.zeros(devices, np.int64)),)

    def block_choice(self, node: Node, whole: Choice, block_axes: Axes) -> Choice:
        axes = tuple(block_axes if factor == self.factor else own for factor, own in enumerate(whole.axes))
        return make_choice(node, whole.rule, axes)


@dataclass(frozen=True)
class RingOptions:
    """A tensor of `threshold` bytes gets a loop. Without one, on a machine, the simulator decides for each."""

    threshold: int | None = None
    unroll: bool = False
    bidirectional: bool = False
    only_if_faster: bool = False


class RingSite(NamedTuple):
    """An op, by its position in the graph, and its operand that travels; None for its result."""

    position: int
    operand: int | None


class RingOffer(NamedTuple):
    """A loop that could replace a collective of `value`. Those of one `kind` differ only in where they are."""

    site: RingSite
    value: Value
    kind: Hashable


class RingFinder:
    """Makes the loops that the options ask for and those that are `accepted`, and lists the others in `offers`."""

    def __init__(self, options: RingOptions, accepted: Container[RingSite], is_overlapped: bool) -> None:
        self._options, self._accepted, self._is_overlapped = options, accepted, is_overlapped
        self.offers: list[RingOffer] = []

    def step(self, node: Node, choice: Choice, copies: Copies) -> RingStep | None:
        """The loop that replaces the op's largest gather or reduce-scatter, if it gets one."""
        options, found = self._options, []
        if options.threshold is None and not (self._is_overlapped or options.only_if_faster):
            return None
        for candidate in self._candidates(node, choice, copies):
            if not self._is_possible(node, choice, candidate):
                continue
            site = RingSite(node.position, candidate.operand)
            if site in self._accepted or (options.threshold is not None and not options.only_if_faster):
                found.append(candidate)
            else:
                self.offers.append(RingOffer(site, candidate.value, (choice, candidate.operand, candidate.sharding)))
        if not found:
            return None
        best = max(found, key=lambda one: one.value.tensor.shard_bytes(one.sharding) * ax.count(one.replaced.axes))
        ways = options.unroll, options.bidirectional, self._is_overlapped
        return _Blocks(node, Ring(best.replaced.axes, best.sharding, best.block_axes, *ways), copies).step(choice, best)

    def _candidates(self, node: Node, choice: Choice, copies: Copies) -> Iterator[_Candidate]:
        threshold, rule = 1 if self._options.threshold is None else self._options.threshold, choice.rule
        for i, (value, sharding) in enumerate(zip(node.operands, choice.operands)):
            # With a second user, one gather moves fewer bytes than two loops.
            if value.tensor.shard_bytes(sharding) >= threshold and len(value.users) == 1 and not is_rebuilt(value):
                move = copies.prices.nearest(value, copies.held(value), sharding)[1]
                for step in move.route.steps[-1:] if not move.thin else ():
                    if (d := _only_dim(step, "all_gather")) is not None and len(rule.operands[i][d]) == 1:
                        gather = Transfer("all_gather", step.before.dims[d], value.tensor.shard_bytes(step.before))
                        yield _Candidate(i, value, gather, rule.operands[i][d][0], step.before)
        value, sharding = node.results[0], choice.results[0]
        if len(node.results) == 1 and sharding.partial and (size := value.tensor.shard_bytes(sharding)) >= threshold:
            target = value.sharding if value.bound else next((need for _, need in copies.needs(value)), sharding)
            for step in copies.prices.move(value, sharding, target).route.steps[:1]:
                if (d := _only_dim(step, "reduce_scatter")) is not None and len(rule.results[0][d]) == 1:
                    scatter = Transfer("reduce_scatter", step.after.dims[d], size)
                    yield _Candidate(None, value, scatter, rule.results[0][d][0], step.after)

    def _is_possible(self, node: Node, choice: Choice, candidate: _Candidate) -> bool:
        """Unless the user gave a threshold, padding the blocks may add only little work."""
        size, blocks = choice.rule.sizes[candidate.factor], ax.count(candidate.replaced.axes)
        if self._options.threshold is None and -size % blocks > _MAX_PADDING * size:
            return False
        if size % blocks and candidate.factor in choice.rule.even:
            return False
        is_plain = len(node.results) == 1 and not isinstance(choice.rule, BlockRule | HoppingRule | SlottedRule)
        return is_plain and _can_loop(choice.rule, choice, candidate.factor)


def chain_of(step: RingStep) -> list[Node]:
    """The ops that the loop computes: its product, and then any that take the product block by block."""
    nodes = [inner.node for inner in step.block if isinstance(inner, ComputeStep)]
    return [node for node in nodes if not is_rebuilt(node.results[0])]


def _permute(candidate: _Candidate) -> Transfer:
    return Transfer(
        "collective_permute", candidate.replaced.axes, candidate.value.tensor.shard_bytes(candidate.sharding)
    )


def _only_dim(step: Step, kind: str) -> int | None:
    """The one dimension that a step acts on, if all it does is a collective of this kind."""
    if not isinstance(step, Shuffle) or [name for name, _ in step.stages] != [kind]:
        return None
    changed = [d for d, (old, new) in enumerate(zip(step.before.dims, step.after.dims)) if old != new]
    return changed[0] if len(changed) == 1 else None


def _can_loop(rule: Rule, choice: Choice, factor: int) -> bool:
    """The factor must be whole so far, and a block must need no traffic of its own."""
    if rule.has_effects:  # They would happen once for each block.
        return False
    places = [(i, d, dim) for i, dims in enumerate(rule.operands + rule.results) for d, dim in enumerate(dims)]
    plain = all(len(dim) == 1 and (i, d) not in rule.elastic for i, d, dim in places if factor in dim)
    is_pending = any(sharding.partial for sharding in choice.operands)
    return plain and not is_pending and not choice.axes[factor] and factor not in rule.whole and not rule.halos(choice)


def all_blocks(sharding: Sharding, block_axes: Axes) -> Sharding:
    """The sharding of all blocks together."""
    partial = tuple(axis for axis in sharding.partial if axis not in block_axes)
    dims = tuple(() if axes == block_axes else axes for axes in sharding.dims)
    return sharding._replace(dims=dims).with_partial(partial, sharding.reduction)


class _Blocks:
    """Writes the steps that compute one block. What they read from outside the loop is made before it."""

    def __init__(self, node: Node, ring: Ring, copies: Copies) -> None:
        self._node, self._ring, self._copies = node, ring, copies
        self._steps: list[CutStep | ComputeStep] = []
        self._blocks: dict[tuple[Value, Sharding], Copy] = {}

    def step(self, whole: Choice, candidate: _Candidate) -> RingStep:
        node, ring, copies = self._node, self._ring, self._copies
        choice = candidate.block_choice(node, whole, ring.block_axes)
        chain, travelling, arrived = [(node, choice)], None, None
        if candidate.operand is not None:
            chain += self._reduction_after(choice)
            travelling = copies.get(candidate.value, ring.sharding, node)
            arrived = copies.new(candidate.value, choice.operands[candidate.operand])
            self._blocks[arrived.value, arrived.sharding] = arrived
        last = [self._compute(*link) for link in chain][-1]
        result = copies.new(last.value, all_blocks(last.sharding, ring.block_axes) if travelling else ring.sharding)
        permutes = [_permute(candidate)] * (ax.count(ring.axes) - 1)
        cost = copies.prices.model.cost(permutes, ax.count(ring.axes) * matmul_flops(node, choice))
        return RingStep(node, whole, ring, travelling, arrived, tuple(self._steps), result, cost)

    def _reduction_after(self, choice: Choice) -> list[tuple[Node, Choice]]:
        """Elementwise ops and then a reduce, which can take the product block by block; or nothing."""
        node, found = self._node, []
        while len((value := node.results[0]).users) == 1 and not (sharding := choice.results[0]).partial:
            node = value.users[0]
            others = [operand for operand in node.operands if operand is not value]
            if not node.rules or not all(operand.depth for operand in others) or len(node.results) != 1:
                break
            if value.bound and value.sharding != all_blocks(sharding, self._ring.block_axes):
                break
            rule = node.rules[0]
            dims = rule.operands[node.operands.index(value)]
            found.append((node, choice := make_choice(node, rule, rule.project(dims, sharding, operand=True))))
            if node.name == "stablehlo.reduce" and rule.once:
                may_repeat = is_idempotent(others[0], rule.reduction)
                return found if may_repeat and value.tensor.dtype == others[0].tensor.dtype else []
            is_elementwise = rule.cheap and set(rule.operands) <= {(), rule.results[0]} and not rule.elastic
            if node.name != COPY and not is_elementwise:
                break
        return []

    def _compute(self, node: Node, choice: Choice) -> Copy:
        needed = tuple(all_blocks(s, self._ring.block_axes) if s.partial else s for s in choice.operands)
        operands = tuple(self._block(value, sharding) for value, sharding in zip(node.operands, needed))
        result = self._blocks[node.results[0], choice.results[0]] = self._copies.new(node.results[0], choice.results[0])
        cost = self._copies.prices.model.matmul_cost((), matmul_for(node, choice)) if choice.rule.heavy else Cost()
        self._steps.append(ComputeStep(node, choice._replace(operands=needed), operands, (result,), cost))
        return result

    def _block(self, value: Value, sharding: Sharding) -> Copy:
        """A broadcast or a constant is built block by block; of any other value the block is cut out."""
        if copy := self._blocks.get((value, sharding)):
            return copy
        whole, node = all_blocks(sharding, self._ring.block_axes), value.node
        if whole == sharding:
            return self._copies.get(value, sharding, self._node)
        if node and is_rebuilt(value) and node.name != "stablehlo.reshape":
            rule = node.rules[0]
            if not rule.elastic and all(len(dim) == 1 for dim in rule.results[0]):
                axes = rule.project(rule.results[0], sharding, operand=False)
                return self._compute(node, make_choice(node, rule, axes))
        self._steps.append(
            cut := CutStep(self._copies.get(value, whole, self._node), self._copies.new(value, sharding))
        )
        self._blocks[value, sharding] = cut.target
        return cut.target
