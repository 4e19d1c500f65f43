"""Walks the graph and builds the per-device program.

A value stays in the sharding in which it was computed until some op needs it in another.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.sharding import Sharding

from ...emit.local import identity
from ...emit.reshard import emit_reshard
from ...emit.stablehlo import HloOps
from ...planners.cost import CostModel
from ...planners.reshard import ReshardPlan
from ..decide.choose import Chooser, is_deferred, overrules, rebuilding
from ..graph import COPY, Node, Region, Value, splat_of
from ..read.annotations import Annotations
from ..rules.rule import Choice
from .ops import emit_op
from .site import Site

Handler = Callable[["Engine", Node], None]
Replacer = Callable[["Engine", Node, Choice], bool]
Observer = Callable[[Node, Choice | None], None]


class Engine:
    """Builds one function.

    `unruled` builds the ops that have no rule. `replacer` may build a heavy op in a way of its own,
    and says whether it did. `observer` is told of each node once its results exist.
    """

    def __init__(
        self,
        b: HloOps,
        names: Annotations,
        model: CostModel,
        share_limit: int,
        unruled: Handler,
        replacer: Replacer,
        observer: Observer | None = None,
    ) -> None:
        self.b, self.names, self.chooser = b, names, Chooser(model)
        self._unruled, self._observer, self._share_limit = unruled, observer, share_limit
        self._replacer = replacer
        self.on_reshard: Callable[[Value, Sharding, Sharding, Node, ir.Value], None] | None = None
        """Is told of each reshard: the value, its source and target, the op that needs it, and the new copy."""
        self.absorbed: set[Node] = set()
        """Nodes that were built along with an earlier one."""
        self._made: list[tuple[Value, Sharding]] = []
        self._gathered: deque[tuple[Value, Sharding]] = deque()
        self._gathered_bytes = 0
        self._evicted: set[Value] = set()
        self._rebuilds: dict[Hashable, Choice] = {}

    def run(self, region: Region) -> None:
        b, choose = self.b, self.chooser.choose
        for node in region.nodes:
            results, choice = node.results, None
            if (node.rules and is_deferred(results[0])) or node in self.absorbed:
                continue
            b.loc = node.op.location
            if node.name == COPY:
                self._copy(node)
            elif not node.rules:
                self._unruled(self, node)
            else:
                choice = choose(node, tuple([value.sharding for value in results]))
                if not (choice.rule.heavy and self._replacer(self, node, choice)):
                    self.apply(node, choice)
            if self._observer:
                self._observer(node, choice)

    def apply(self, node: Node, choice: Choice) -> None:
        operands = [self.get(value, sharding, node) for value, sharding in zip(node.operands, choice.operands)]
        local = emit_op(Site(self.b, self.names, node, choice, operands))
        for value, sharding, x in zip(node.results, choice.results, local):
            if sharding.partial:
                carried = (v.cause for v, s in zip(node.operands, choice.operands) if s.partial and v.cause)
                value.cause = next(carried, node)
            if sharding.dims != value.sharding.dims and not value.bound:
                value.overruled = overrules(node, value, sharding)
            self.define(value, sharding, x, node)

    def _copy(self, node: Node) -> None:
        (source,), (result,) = node.operands, node.results
        sharding = result.sharding
        if sharding.owner is not None and (everywhere := sharding._replace(owner=None)) in source.copies:
            sharding = everywhere
        result.copies = {sharding: self.get(source, sharding, node)}

    def define(self, value: Value, sharding: Sharding, x: ir.Value, node: Node) -> None:
        """Records where a value is. One that is bound is then only available as it was annotated."""
        value.copies = {sharding: x}
        if value.bound and sharding != value.sharding and sharding != value.sharding._replace(owner=None):
            value.copies = {value.sharding: self.get(value, value.sharding, node)}

    @contextlib.contextmanager
    def inside(self, block: ir.Block) -> Iterator[None]:
        """Builds in a nested block. The copies made there are not visible afterwards."""
        outer, self._made, loc = self._made, [], self.b.loc
        with self.b.at(ir.InsertionPoint(block)):
            yield
        for value, sharding in self._made:
            value.copies.pop(sharding, None)
        self._made, self.b.loc = outer, loc

    def get(self, value: Value, sharding: Sharding, user: Node) -> ir.Value:
        """The per-device value that holds `value` in `sharding`."""
        x = value.copies.get(sharding)
        if x is not None:
            return x
        if value.tensor.element is None:
            return next(iter(value.copies.values()))
        if sharding.manual != value.sharding.manual:
            return self.get(value, sharding._replace(manual=value.sharding.manual), user)
        if value.summed and value.node is None and sharding.with_partial(()) in value.copies:
            # A loop's running sum is taken to be pending, and the loop then carries it so.
            value.copies = {sharding: value.copies[sharding.with_partial(())]}
            return value.copies[sharding]
        if is_deferred(value):
            x = self._rebuild(value, sharding, user)
        else:
            source, plan = self.chooser.nearest(value, sharding)
            x = self._reshard(value, source, sharding, plan, user)
            if self.on_reshard:
                self.on_reshard(value, source, sharding, user, x)
        value.copies[sharding] = x
        self._made.append((value, sharding))
        return x

    def _rebuild(self, value: Value, sharding: Sharding, user: Node) -> ir.Value:
        b, node = self.b, value.node
        assert node
        if 0 in value.shape:
            return b.fill(sharding.shard_shape(value.shape), value.tensor.element, 0)
        if sharding.partial and splat_of(value) == identity(sharding.reduction, value.tensor.element):
            return self.get(value, sharding.with_partial(()), user)
        key = node.rules, sharding, *(operand.sharding.manual for operand in node.operands)
        choice = self._rebuilds.get(key) or self._rebuilds.setdefault(key, rebuilding(node, sharding))
        operands = [self.get(operand, needed, user) for operand, needed in zip(node.operands, choice.operands)]
        outer, b.loc = b.loc, node.op.location
        (x,) = emit_op(Site(b, self.names, node, choice, operands))
        if choice.results[0] != sharding:
            x = emit_reshard(b, x, self.chooser.plan(value, choice.results[0], sharding), f"{node.label} is rebuilt")
        b.loc = outer
        return x

    def _reshard(self, value: Value, source: Sharding, target: Sharding, plan: ReshardPlan, user: Node) -> ir.Value:
        b, x = self.b, value.copies[source]
        reason = self._reason(value, source, target, user)
        if source.partial and value.cause and not isinstance(x.owner, ir.Block):
            # Finishing a sum right where it is computed frees the large operand, and stays out of later loops.
            outer, b.loc = b.loc, value.cause.op.location
            with b.at(ir.InsertionPoint.after(x.owner)):
                x = emit_reshard(b, x, plan, reason)
            b.loc = outer
            return x
        x = emit_reshard(b, x, plan, reason)
        if value.tensor.shard_bytes(target) > value.tensor.shard_bytes(source):
            self._hold(value, target, x, user)
        return x

    def _hold(self, value: Value, sharding: Sharding, x: ir.Value, user: Node) -> None:
        """Gathered copies are kept for later users up to a limit, past which the oldest are gathered again."""
        if value in self._evicted:
            _forbid_sharing(x, list(value.copies.values()))
        if not value.users or value.users[0].position <= user.position:
            return
        self._gathered.append((value, sharding))
        self._gathered_bytes += value.tensor.shard_bytes(sharding)
        if self._gathered_bytes <= self._share_limit:
            return
        self._gathered = deque(held for held in self._gathered if held[0].users[0].position > user.position)
        self._gathered_bytes = sum(v.tensor.shard_bytes(s) for v, s in self._gathered)
        while self._gathered_bytes > self._share_limit and len(self._gathered) > 1:
            old, held = self._gathered.popleft()
            self._gathered_bytes -= old.tensor.shard_bytes(held)
            if len(old.copies) > 1:
                old.copies.pop(held, None)
                self._evicted.add(old)

    def _reason(self, value: Value, source: Sharding, target: Sharding, user: Node) -> str:
        names = self.names
        if finished := tuple(axis for axis in source.partial if axis not in target.partial):
            cause = value.cause
            verb = cause.rules[0].verb if cause and cause.rules else "is declared unreduced along"
            return f"{cause.label if cause else 'a value'} {verb} a dimension sharded on {names.name(finished)}"
        have, want = names.describe(source), names.describe(target)
        if user.op.name == "func.return":
            return f"the result must be {want}, but is computed {have}"
        if user.name == COPY or value.node is user:
            return f"an annotation asks for a value to be {want}, but it is {have}"
        return f"{user.label} needs an operand {want}, but it is {have}"

    def get_all(self, values: Sequence[Value], shardings: Sequence[Sharding], user: Node) -> list[ir.Value]:
        return [self.get(value, sharding, user) for value, sharding in zip(values, shardings)]


def _forbid_sharing(x: ir.Value, sources: list[ir.Value]) -> None:
    """Marks the collectives that made `x`, so that the optimiser does not merge them with their first run."""
    while not isinstance(x.owner, ir.Block) and len(x.owner.operands) and x not in sources:
        op = x.owner.operation
        if op.name.startswith("dtensor."):
            op.attributes["no_share"] = ir.UnitAttr.get()
        x = op.operands[0]
