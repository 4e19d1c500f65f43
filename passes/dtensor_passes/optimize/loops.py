"""An all-reduce that a loop only accumulates moves behind the loop.

    while …: total += all_reduce(x)   ->   while …: part += x;  total += all_reduce(part)

A reduce-scatter stays, since its accumulator would grow to the unsharded size.
"""

from __future__ import annotations

import math

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.attributes import constant_of
from dtensor_dialect.walk import is_unused

from ..analysis.sizes import bytes_of
from ..analysis.trips import runs_at_least, yielded
from .program import CollectiveProgram, CollectiveSite, sole_user
from .terms import WIDENING, Casts, ReducedTerm, combines, follow, is_linear, reduce_later

_LOOPS = ("stablehlo.while", "tf.WhileRegion")
_REPEAT = ("stablehlo.broadcast_in_dim", "stablehlo.reshape", "stablehlo.convert", "tf.BroadcastTo", "tf.Identity")


def sink_accumulations(program: CollectiveProgram, casts: Casts = WIDENING, as_tensorflow: bool = False) -> bool:
    """`as_tensorflow` asks for an accumulator that starts at zero, instead of a loop that is certain to run."""
    pending = program.single("all_reduce")
    changed = False
    while pending:
        site = pending.pop()
        loop = site.op.parent
        term = follow(site, casts) if loop.name in _LOOPS and is_linear(site) and _is_plain(loop) else None
        if term is None or (index := _accumulator(loop, term)) is None:
            continue
        start = loop.operands[index]
        trips = math.ceil(bytes_of(term.value) / max(1, bytes_of(site.op.result)))
        if _is_zero(start) if as_tensorflow else runs_at_least(loop, trips):
            _sink(program, loop, index, term)
            pending.append(site)
            changed = True
    return changed


def _is_plain(loop: ir.Operation) -> bool:
    """Whether both regions take the loop's state, and the condition yields only its verdict."""
    if [len(region.blocks) for region in loop.regions] != [1, 1] or len(loop.results) != len(loop.operands):
        return False
    if any(not len(region.blocks[0].operations) for region in loop.regions):
        return False
    counts = [len(region.blocks[0].arguments) for region in loop.regions] + [len(yielded(loop.regions[1]).operands)]
    return counts == [len(loop.operands)] * 3 and len(yielded(loop.regions[0]).operands) == 1


def _accumulator(loop: ir.Operation, term: ReducedTerm) -> int | None:
    """The position in the loop's state of a value that gains the term on each trip, and is not otherwise read."""
    add, body = term.user, loop.regions[1].blocks[0]
    if add.block != body or not combines(term.site, add) or len(add.operands) != 2:
        return None
    total = _through_identities(add.result, body)
    terminator = yielded(loop.regions[1])
    if total is None or sole_user(total, body) != terminator:
        return None
    index = list(terminator.operands).index(total)
    carried = _through_identities(body.arguments[index], body)
    unread = is_unused(loop.regions[0].blocks[0].arguments[index])
    same_type = loop.operands[index].type == loop.results[index].type == total.type
    return index if unread and same_type and carried is not None and sole_user(carried, body) == add else None


def _through_identities(value: ir.Value, block: ir.Block) -> ir.Value | None:
    while (user := sole_user(value, block)) is not None and user.name == "tf.Identity" and len(user.results) == 1:
        value = user.result
    return None if user is None else value


def _is_zero(value: ir.Value) -> bool:
    while isinstance(value, ir.OpResult) and len((op := value.owner.operation).operands):
        if op.name == "tf.ZerosLike":
            return True
        if op.name not in (*_REPEAT, "tf.Fill"):
            return False
        value = op.operands[len(op.operands) - 1 if op.name == "tf.Fill" else 0]
    constant = constant_of(value)
    if not isinstance(constant, ir.DenseElementsAttr) or not constant.is_splat:
        return False
    return (
        isinstance(constant.type.element_type, ir.IntegerType | ir.FloatType) and constant.get_splat_value().value == 0
    )


def _sink(program: CollectiveProgram, loop: ir.Operation, index: int, term: ReducedTerm) -> None:
    start, tf = loop.operands[index], loop.name.startswith("tf.")
    site: CollectiveSite = reduce_later(program, [term], loop.results[index])
    op = site.op
    if len(op.operands) > 1:  # The groups of a `tf.DTensorAllReduce` may be defined inside the loop.
        groups = constant_of(op.operands[1])
        op.operands[1] = _create("tf.Const", op.operands[1].type, [], op, value=groups).result
    if _is_zero(start):
        return
    # The start may differ between devices and counts once, so it stays outside.
    loop.operands[index] = _zeros_before(loop, start.type)
    total = _create("tf.AddV2" if tf else "stablehlo.add", start.type, [start, op.result], op)
    total.move_after(op)
    op.result.replace_all_uses_except(total.result, total)


def _zeros_before(loop: ir.Operation, type_: ir.RankedTensorType) -> ir.Value:
    """What leaves every term as it is. Among floats, that is the negative zero."""
    tf, element = loop.name.startswith("tf."), type_.element_type
    if isinstance(element, ir.ComplexType):  # The bindings cannot hold its attribute.
        part = _zeros_before(loop, ir.RankedTensorType.get(type_.shape, element.element_type, loc=loop.location))
        return _create("tf.Complex" if tf else "stablehlo.complex", type_, [part, part], loop).result
    zeros = ir.Attribute.parse(f"dense<{'0' if isinstance(element, ir.IntegerType) else '-0.0'}> : {type_}")
    return _create("tf.Const" if tf else "stablehlo.constant", type_, [], loop, value=zeros).result


def _create(name: str, type_: ir.Type, operands: list[ir.Value], before: ir.Operation, **attrs: object) -> ir.Operation:
    return ir.Operation.create(name, [type_], operands, attrs, loc=before.location, ip=ir.InsertionPoint(before))
