"""Builds the ops of a plan's steps, one after the other."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor_dialect._jaxlib import ir

from ...emit.local import shape_of
from ...emit.reshard import emit_reshard
from ...emit.stablehlo import HloOps
from ..graph import Node
from ..plan import Body, BucketStep, ComputeStep, MoveStep, PlanStep, RegionStep, RingStep, WaitStep
from ..read.originals import Originals
from ..wording import Wording
from .branches import replace_permutes
from .buckets import merge_moves
from .nodes import attributes_of
from .ops import emit_op
from .picks import Picks, emit_pick_reshard
from .rings import emit_windowed_einsum
from .site import Site
from .whole import emit_barrier, emit_whole

STEP_NAME = "dtensor.step."
_HINTS = "mhlo.frontend_attributes"


class Builder:
    """If `marked` is a list, each step joins it, and its ops' locations are named `STEP_NAME` and its index there."""

    def __init__(self, b: HloOps, originals: Originals, wording: Wording, marked: list[PlanStep] | None = None) -> None:
        self._b, self._originals, self._wording, self._marked = b, originals, wording, marked
        self._values: dict[int, ir.Value] = {}
        self._picks: Picks | None = None
        self._single_ops: dict[tuple[int, str, bool], ir.Operation] = {}
        """An op that was built for each move that takes only one, by the move's id, its reason and `is_repeated`."""

    def body(self, body: Body, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        """Builds at the current insertion point, and gives the values to return."""
        b, values = self._b, self._values
        self._picks = self._picks or Picks(body)
        values.update(zip([copy.number for copy in body.arguments], arguments))
        for step in body.steps:
            if isinstance(step, MoveStep):
                values[step.target.number] = self._move(step, values[step.source.number])
                continue
            if isinstance(step, BucketStep | WaitStep):
                values.update(self._bucket(step) if isinstance(step, BucketStep) else self._wait(step))
                continue
            b.loc = self._location(step, step.node)
            if isinstance(step, RingStep):
                values[step.result.number] = emit_windowed_einsum(b, self._originals, self._wording, step, values)
                continue
            operands = [values[copy.number] for copy in step.operands]
            if isinstance(step, ComputeStep):
                results = self._compute(step, operands)
            elif isinstance(step, RegionStep):
                results = self._regions(step, operands)
            else:
                results = emit_whole(b, self._originals, step, operands)
            for copy, x in zip(step.results, results):
                values[copy.number] = x
        return [values[copy.number] for copy in body.results]

    def _location(self, step: PlanStep, node: Node) -> ir.Location:
        if self._marked is None:
            return self._originals.location(node)
        self._marked.append(step)
        return ir.Location.name(f"{STEP_NAME}{len(self._marked) - 1}", self._originals.location(node))

    def _compute(self, step: ComputeStep, operands: list[ir.Value]) -> Sequence[ir.Value]:
        _, value, sharding = step.results[0]
        if value.depth and 0 in value.shape:  # An empty tensor is made from nothing.
            return [self._b.fill(sharding.shard_shape(value.shape), self._originals.element(value.tensor), 0)]
        results = emit_op(Site(self._b, self._originals, self._wording, step.node, step.choice, operands))
        if (
            self._marked is not None
            and step.cost.collectives
            and getattr(results[0].owner, "name", "") == step.node.name
        ):
            results[0].owner.location = self._b.loc  # a collective that the user wrote, and that was cloned
        return results

    def _bucket(self, step: BucketStep) -> dict[int, ir.Value]:
        sources = [self._values[move.source.number] for move in step.moves]
        remembered = dict(self._single_ops)  # The ops that are built now will be replaced.
        results = merge_moves(sources, [*map(self._move, step.moves, sources)], self._b.ip)
        self._single_ops = remembered
        return {move.target.number: x for move, x in zip(step.moves, results)}

    def _wait(self, step: WaitStep) -> dict[int, ir.Value]:
        """XLA schedules the program again, and keeps only what depends on what. A barrier is such a dependence."""
        numbers = [copy.number for copy in step.copies + step.behind]
        return dict(zip(numbers, emit_barrier(self._b, [self._values[number] for number in numbers])))

    def _move(self, step: MoveStep, source: ir.Value) -> ir.Value:
        """A model's layers repeat the same few moves, and copying an op is much quicker than building it."""
        self._b.loc, reason = self._location(step, step.reason.node), self._wording.reason(step)
        if self._picks and self._picks.is_moved_by(step):
            return emit_pick_reshard(self._b, source, step.move.route, reason)
        key = id(step.move), reason, step.is_repeated
        if (known := self._single_ops.get(key)) is not None and known.operands[0].type == source.type:
            op = known.clone(self._b.ip).operation
            op.operands[0], op.location = source, self._b.loc
            return op.result
        x = self._build_move(step, source, reason)
        if x != source and not isinstance(x.owner, ir.Block) and list(x.owner.operands) == [source]:
            self._single_ops[key] = x.owner.operation
        return x

    def _build_move(self, step: MoveStep, source: ir.Value, reason: str) -> ir.Value:
        b, (route, thin, *_) = self._b, step.move
        x = b.resize(source, [1 if d in thin else n for d, n in enumerate(shape_of(source))]) if thin else source
        x = emit_reshard(b, x, route, reason)
        if step.is_repeated:
            _forbid_sharing(x, source)
        if thin:
            x = b.broadcast(x, step.target.sharding.shard_shape(step.target.value.shape), range(len(shape_of(x))))
        return x

    def _regions(self, step: RegionStep, operands: list[ir.Value]) -> list[ir.Value]:
        b, node, loc = self._b, step.node, self._b.loc
        attributes = attributes_of(self._originals, node)
        if step.counted_trips is not None:
            results = b.counted_loop(step.counted_trips, operands, lambda _, state: self.body(step.bodies[0], state))
            if _HINTS in attributes:  # The other attributes may speak of the trips or the state.
                results[0].owner.attributes[_HINTS] = attributes[_HINTS]
            return results
        types = [self._originals.shard(copy.value.tensor, copy.sharding) for copy in step.results]
        op = ir.Operation.create(node.name, types, operands, attributes, regions=len(step.bodies), loc=loc, ip=b.ip)
        for region, body in zip(op.regions, step.bodies):
            with b.region(region, types[: len(body.arguments)]) as arguments:
                b.end(self.body(body, arguments))
        if node.diverges:
            replace_permutes(b, op.operation, node.diverges)
        return list(op.results)


def _forbid_sharing(x: ir.Value, source: ir.Value) -> None:
    """Marks the collectives that made `x`, so that the optimiser does not merge them with their first run."""
    while x != source and not isinstance(x.owner, ir.Block) and len(x.owner.operands):
        op = x.owner.operation
        if op.name.startswith("dtensor."):
            op.attributes["no_share"] = ir.UnitAttr.get()
        x = op.operands[0]
