"""A plan in words: the reasons of its collectives, and the whole of it as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Sharding

from .graph import Graph, Node, Value
from .plan import Body, BucketStep, ComputeStep, Copy, MoveStep, Plan, PlanStep, RegionStep, RingStep, WaitStep, Why

_BORDERS = {"enter": "the start of a shard_map or a pipeline", "leave": "the end of a shard_map or a pipeline"}


class Wording:
    """The report has a subclass, which adds source lines and the names of arguments."""

    def __init__(self, graph: Graph) -> None:
        self.names = graph.names

    def axes(self, axes: Axes) -> str:
        return self.names.name(axes)

    def op(self, node: Node) -> str:
        return _BORDERS.get(node.name, node.label)

    def annotation(self, node: Node) -> str:
        return "an annotation"

    def value(self, value: Value, otherwise: str) -> str:
        return otherwise

    def result(self, step: MoveStep, want: str, have: str) -> str:
        return f"the result must be {want}, but is computed {have}"

    def reason(self, step: MoveStep) -> str:
        (_, value, source), target, (why, node, _) = step.source, step.target.sharding, step.reason
        have, want = self.names.describe(source), self.names.describe(target)
        finished = tuple(axis for axis in source.partial if axis not in target.partial)
        if why is Why.FINISH:
            return f"{self.op(node)} {node.rules[0].verb} a dimension sharded on {self.axes(finished)}"
        if why is Why.UNREDUCED:
            return f"{self.value(value, 'a sum')} was left unreduced along {self.axes(finished)}"
        if why is Why.RESULT:
            return self.result(step, want, have)
        if why is Why.ANNOTATION:
            return f"{self.annotation(node)} asks for {self.value(value, 'a value')} to be {want}, but it is {have}"
        if why is Why.REBUILD:
            return f"{self.op(node)} is rebuilt"
        return f"{self.op(node)} needs {self.value(value, 'an operand')} {want}, but it is {have}"

    def sharding(self, sharding: Sharding) -> str:
        """Such as `[{"x"}, {}], partial over "y"`."""
        text = self.names.describe(sharding).removeprefix("sharded as ")
        if not sharding.partial:
            return text
        return f"{text + ', ' if sharding.tiled else ''}partial over {self.axes(sharding.partial)}"


def plan_text(plan: Plan) -> str:
    """One line for each step:

    %2: f32[8,4] partial over "x" = dot(%0, %1)
    %3: f32[8,4] replicated = reshard(%2) by all-reduce over 2, 128 bytes: dot contracts a dimension sharded on "x"
    """
    cost, printer = plan.body.cost, _Printer(Wording(plan.graph))
    count = f"{cost.collectives:.0f} collective{'' if cost.collectives == 1 else 's'}"
    figures = f"{cost.received:.0f} bytes received in {count}, and {cost.flops:.0f} FLOPs"
    return "\n".join([f"plan for @{plan.graph.name}: {figures}", *printer.body(plan.body, "  ")])


class _Printer:
    def __init__(self, wording: Wording) -> None:
        self._wording = wording

    def body(self, body: Body, indent: str) -> Iterator[str]:
        yield from (f"{indent}{self._typed([copy])} = argument {i}" for i, copy in enumerate(body.arguments))
        for step in body.steps:
            yield indent + self._step(step)
            for move in step.moves if isinstance(step, BucketStep) else ():
                yield f"{indent}  {self._step(move)}"
            for inner, runs in zip(step.bodies, step.runs) if isinstance(step, RegionStep) else ():
                yield f"{indent}  region, counted {runs} times:"
                yield from self.body(inner, indent + "    ")
        yield f"{indent}return {_numbers(body.results)}"

    def _step(self, step: PlanStep) -> str:
        moved = f"{step.cost.received:.0f} bytes"
        if isinstance(step, BucketStep):
            return f"bucket of {moved}:"
        if isinstance(step, WaitStep):
            return f"wait for {_numbers(step.copies)}"
        if isinstance(step, MoveStep):
            how = ", ".join(part.describe() for part in step.move.route.steps) or "broadcast"
            why = f", {moved}: {self._wording.reason(step)}" if step.cost.collectives else ""
            return f"{self._typed([step.target])} = reshard({_numbers([step.source])}) by {how}{why}"
        if isinstance(step, RingStep):
            return (
                f"{self._typed([step.result])} = {step.node.label} around {self._wording.axes(step.ring.axes)}, {moved}"
            )
        inside = f", with {moved} of its own" if isinstance(step, ComputeStep) and step.cost.collectives else ""
        return f"{self._typed(step.results)} = {step.node.label}({_numbers(step.operands)}){inside}"

    def _typed(self, copies: Sequence[Copy]) -> str:
        texts = []
        for number, value, sharding in copies:
            texts.append(f"%{number}: {value.tensor} {self._wording.sharding(sharding)}")
        return "; ".join(texts)


def _numbers(copies: Sequence[Copy]) -> str:
    return ", ".join(f"%{copy.number}" for copy in copies)
