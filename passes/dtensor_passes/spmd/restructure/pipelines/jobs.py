"""Divides the nodes around one scan, or around a forward and a backward one, among the jobs of a pipeline.

    x = embed(tokens)                    start       on the first stage
    x, saved = scan(layer, x)            forward     on each stage in turn
    loss, dx = head(x, labels)           head        on the last stage
    dx, dw = scan(layer', dx, saved)     backward    on each stage in turn
    dtable = scatter(dx, tokens)         finish      on the first stage
                                         weights     the products that give `dw`, if they are put off
    w = update(w, dw)                    after the last tick, since it needs whole sums

What does not depend on the forward scan, such as the embedding, a mask or the labels, is in no job's `nodes`: each job
computes its own rows of what it needs of that.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Set
from dataclasses import dataclass, field, replace

from ...graph import Node, Value
from ...uses import depending_on, inputs_of, is_pure, needed_for, with_inner
from ..batch import Batch, Follower, Terms
from ..division import Division, Refusal, meeting_at, summed_results
from ..facts import immovable
from ..scans import Carried, Scan
from .microbatches import Seeded, divided_by_rows
from .saved import PutOff, Saved, put_off_in, saved_between
from .stages import StagedLoop


@dataclass(frozen=True)
class Ending:
    """The nodes that follow a scan, on the stage where that ends: the head, or the finish."""

    nodes: list[Node] = field(default_factory=list)
    sums: Terms = field(default_factory=Terms)
    """Its results that are added up over the micro-batches."""
    kept: list[Value] = field(default_factory=list)
    """Its other results, and the scan's, that are needed after the pipeline."""


@dataclass(frozen=True)
class Jobs:
    batch: Batch
    divisions: list[Division]
    endings: list[Ending]
    """One after each scan."""
    before: list[Node] = field(default_factory=list)
    """The nodes after the first loop that do not depend on it, and must now come first."""
    saved: Saved = field(default_factory=lambda: Saved(set(), {}, [], {}))
    put_off: PutOff = field(default_factory=lambda: PutOff([], []))


def alone(seeded: Seeded) -> Jobs:
    division = seeded.division
    return Jobs(seeded.batch, [division], [Ending(kept=[state.result for state in division.carried])])


def joined(forward: StagedLoop, seeded: Seeded, backward: Scan, staged: Set[Node], puts_off: bool) -> Jobs:
    """Raises why the two cannot be joined. `staged` are all loops that become pipelines."""
    rest = itertools.islice(forward.region.nodes, forward.region.nodes.index(forward.scan.loop) + 1, None)
    later = list(itertools.takewhile(lambda x: x is backward.loop or staged.isdisjoint(with_inner([x])), rest))
    if backward.loop not in later:
        raise Refusal("another pipeline comes before its backward loop", backward.loop)
    following = depending_on(forward.scan.loop.results, later)
    batch = Follower([forward.scan.loop, *following]).follow(seeded.seed, seeded.batch.size)
    divisions = [divided_by_rows(forward.scan, batch), divided_by_rows(backward, batch)]
    divider = _Divider(batch, divisions)
    for node in following:
        divider.place(node)
    inside = {forward.scan.loop, backward.loop, *divider.head.nodes, *divider.finish.nodes}
    dependent = set(following)
    needed = [value for node in inside for value in inputs_of(node)]
    before = needed_for(needed, [node for node in later if node not in dependent])
    if acting := next((node for node in before if not is_pure(node)), None):
        raise Refusal(f"'{acting.op_name}' has effects, and comes between the two loops", acting)
    divider.keep_what_is_used(inside, forward.region.results)
    divisions[1] = replace(divisions[1], carried=divisions[1].carried + divider.passengers())
    saved = saved_between(divisions[0], divisions[1], batch.rows)
    jobs = Jobs(batch, divisions, [divider.head, divider.finish], before, saved)
    return replace(jobs, put_off=put_off_in(divisions[1])) if puts_off else jobs


class _Divider:
    """Places the nodes that depend on the forward scan: in the head, in the finish, or after the pipeline."""

    def __init__(self, batch: Batch, divisions: list[Division]) -> None:
        self._batch, (self._forward, self._backward) = batch, divisions
        self.head, self.finish = Ending(), Ending()
        self._homes: dict[Value, Ending] = {}
        """Where a value is there for each micro-batch."""
        self._late: dict[Value, Refusal] = {}
        """Why another is there only after the pipeline."""
        self._stacks = {stack.whole for stack in self._forward.writes}
        for division, ending in zip(divisions, (self.head, self.finish)):
            reason = Refusal("the loss needs a result of all layers", division.scan.loop)
            self._late |= dict.fromkeys(division.scan.loop.results, reason)
            for state in division.carried:
                self._homes[state.result] = ending
                del self._late[state.result]

    def place(self, node: Node) -> None:
        if node is self._backward.scan.loop:
            self._check_backward()
            return
        inputs = inputs_of(node)
        try:
            sums = self._sums_of_job(node, inputs)
        except Refusal as refusal:
            self._late |= dict.fromkeys(node.results, refusal)
            return
        ending = self.finish if any(self._homes.get(value) is self.finish for value in inputs) else self.head
        ending.nodes.append(node)
        ending.sums.update(sums)
        for value in node.results:
            if value in sums:
                self._late[value] = Refusal(f"the backward pass needs what '{node.op_name}' makes of all rows", node)
            else:
                self._homes[value] = ending

    def _sums_of_job(self, node: Node, inputs: list[Value]) -> Terms:
        """Raises why the node must wait for the end of the pipeline."""
        if reason := next(filter(None, map(self._late.get, inputs)), None):
            raise reason
        if meeting := next(filter(self._batch.meetings.__contains__, with_inner([node])), None):
            raise meeting_at(meeting)
        if node.is_result or immovable(node):
            raise Refusal(f"'{node.op_name}' has effects, or is tied to devices", node)
        return summed_results(node, self._batch)

    def _check_backward(self) -> None:
        """Of what depends on the forward scan, it may read the saved stacks and use the head's values."""
        for value in self._backward_inputs() + [state.initial for state in self._backward.carried]:
            if reason := self._late.get(value):
                raise reason
        for stack in self._backward.scan.reads:
            if stack.whole in self._homes or (stack.whole in self._late and stack.whole not in self._stacks):
                raise self._late.get(stack.whole) or Refusal("the loss gives each layer a gradient", stack.whole.node)

    def _backward_inputs(self) -> list[Value]:
        division = self._backward
        ends = [state.returned for state in division.carried] + [stack.layer for stack in division.writes]
        return ends + [value for node in division.nodes for value in inputs_of(node)]

    def passengers(self) -> list[Carried]:
        """The head's values that later jobs use. They travel back through the stages with the gradient."""
        used = self._backward_inputs() + [value for node in self.finish.nodes for value in inputs_of(node)]
        return [Carried(x, x, x, x) for x in dict.fromkeys(used) if self._homes.get(x) is self.head]

    def keep_what_is_used(self, inside: set[Node], results: list[Value]) -> None:
        """An activation of the whole batch may be kept only as a result, which takes that memory anyway."""
        rows, own = self._batch.rows, set(with_inner(inside))
        activation = max(math.prod(state.argument.shape) for state in self._forward.carried if state.argument in rows)
        for value in [*self._homes, *(stack.whole for stack in self._forward.writes)]:
            users = [user for user in value.users if user not in own]
            if value in self._stacks and value in rows and users:
                raise Refusal("a result needs what all layers make of the whole batch", users[0])
            is_large = value in rows and math.prod(value.shape) >= activation and value not in results
            if is_large and (user := next((user for user in users if not user.is_result), None)):
                why = "has effects, or is tied to devices" if immovable(user) else "needs the whole batch"
                raise Refusal(f"'{user.op_name}' {why}", user)
            if value in self._homes and (users or value not in rows):
                self._homes[value].kept.append(value)
