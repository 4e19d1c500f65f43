"""Brings composites, and calls with frontend attributes, through the partitioner, which inlines every call.

XLA's back ends act on both: they swap a composite for a kernel, or run a call on the host. So each is first pinned
in a form that the partitioner keeps, and afterwards its per-device body becomes a function again:

    %r = composite(%x)      ->      %b = optimization_barrier %x      ->      %r = composite(%x_shard)
                                    %r = case { composite(%b) }
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.attributes import int_attr
from dtensor_dialect.edit import replace_op, replace_uses
from dtensor_dialect.walk import all_ops, defined_by, ops_named

_NUMBER = "dtensor.call"
_BARRIER, _CASE, _COMPOSITE = "stablehlo.optimization_barrier", "stablehlo.case", "stablehlo.composite"


class PinnedCall(NamedTuple):
    name: str
    attributes: dict[str, ir.Attribute]
    operand_count: int


def pin_calls(module: ir.Module) -> list[PinnedCall]:
    pinned: list[PinnedCall] = []
    for op in ops_named(module, (_COMPOSITE, "func.call")):
        if op.name == "func.call" and "mhlo.frontend_attributes" not in op.attributes:
            continue
        number = {_NUMBER: int_attr(len(pinned))}
        kept = {name: op.attributes[name] for name in op.attributes if not name.endswith(".sharding")}
        pinned.append(PinnedCall(op.name, kept, len(op.operands)))
        with ir.InsertionPoint(op), op.location:
            if len(op.operands):
                barrier = ir.Operation.create(_BARRIER, [x.type for x in op.operands], list(op.operands), number)
                for i, x in enumerate(barrier.results):
                    op.operands[i] = x
            zero = ir.DenseElementsAttr.get(np.zeros((), np.int32))
            index = ir.Operation.create("stablehlo.constant", [zero.type], attributes={"value": zero}).result
            case = ir.Operation.create(_CASE, op.results.types, [index], number, regions=1)
            replace_uses(op.results, case.results)
            branch = ir.InsertionPoint(ir.Block.create_at_start(case.regions[0]))
            op.move_before(ir.Operation.create("stablehlo.return", [], list(op.results), ip=branch))
    return pinned


def restore_calls(module: ir.Module, pinned: list[PinnedCall]) -> None:
    """The module is partitioned, and its collectives are not lowered yet."""
    symbols = ir.SymbolTable(module.operation)
    for case in ops_named(module, (_CASE,)):
        if _NUMBER in case.attributes:
            with case.location:
                _restore(case, pinned[case.attributes[_NUMBER].value], module, symbols)
    for barrier in ops_named(module, (_BARRIER,)):
        if _NUMBER in barrier.attributes:
            replace_op(barrier, barrier.operands)


def _restore(case: ir.Operation, call: PinnedCall, module: ir.Module, symbols: ir.SymbolTable) -> None:
    """The reshards of operands go before the call, and those of results after it."""
    *body, terminator = (view.operation for view in case.regions[0].blocks[0])
    before = _leading_collectives(body)
    after = _trailing_collectives([op for op in body if op not in before], terminator)
    core = [op for op in body if op not in before + after]
    for op in before + core + after:
        op.move_before(case)
    made = {x for op in core for x in op.results}
    sources = [_source(x, made) for x in terminator.operands]
    replace_uses(case.results, terminator.operands)
    inputs: list[ir.Value] | None = _used_from_outside(core)
    if call.name == _COMPOSITE:
        # A kernel in its place would skip any collective in the body, so such a composite stays inlined.
        is_local = not any(op.name.startswith("dtensor.") for root in core for op in all_ops(root))
        inputs = _in_operand_order(core, case, call) if is_local and made.issuperset(sources) else None
    if core and inputs is not None:
        with ir.InsertionPoint(after[0] if after else case):
            _outline(core, inputs, [x for x in sources if x in made], call, module, symbols)
    case.erase()


def _number(op: ir.Operation) -> int | None:
    return int(op.attributes[_NUMBER].value) if _NUMBER in op.attributes else None


def _is_collective(op: ir.Operation) -> bool:
    return op.name.startswith("dtensor.") and len(op.operands) == 1 == len(op.results)


def _leading_collectives(body: list[ir.Operation]) -> list[ir.Operation]:
    """Those that need nothing of the body's other ops."""
    inside, found = {x for op in body for x in op.results}, []
    for op in body:
        if _is_collective(op) and op.operands[0] not in inside:
            inside.remove(op.result)
            found.append(op)
    return found


def _trailing_collectives(body: list[ir.Operation], terminator: ir.Operation) -> list[ir.Operation]:
    """Those that none of the body's other ops needs."""
    found: list[ir.Operation] = []
    for op in reversed(body):
        if _is_collective(op) and all(use.owner.operation in (terminator, *found) for use in op.result.uses):
            found.insert(0, op)
    return found


def _source(x: ir.Value, stop: set[ir.Value]) -> ir.Value:
    """The value of which collectives have made `x`."""
    while x not in stop and isinstance(x, ir.OpResult) and _is_collective(x.owner.operation):
        x = x.owner.operands[0]
    return x


def _used_from_outside(core: list[ir.Operation]) -> list[ir.Value]:
    ops = [op for root in core for op in all_ops(root)]
    inside = defined_by(ops)
    return list(dict.fromkeys(x for op in ops for x in op.operands if x not in inside and not _is_constant(x)))


def _is_constant(x: ir.Value) -> bool:
    return isinstance(x, ir.OpResult) and x.owner.operation.name == "stablehlo.constant"


def _in_operand_order(core: list[ir.Operation], case: ir.Operation, call: PinnedCall) -> list[ir.Value] | None:
    """A composite's operands on one device; None unless the body uses nothing else, and each in one sharding."""
    ordered: dict[int, ir.Value] = {}
    for x in _used_from_outside(core):
        source = _source(x, set())
        if not isinstance(source, ir.OpResult) or _number(source.owner) != _number(case):
            return None
        if ordered.setdefault(source.result_number, x) != x:
            return None
    return [ordered.get(i, source.owner.results[i]) for i in range(call.operand_count)] if ordered else None


def _outline(
    core: list[ir.Operation],
    inputs: list[ir.Value],
    outputs: list[ir.Value],
    call: PinnedCall,
    module: ir.Module,
    symbols: ir.SymbolTable,
) -> None:
    """Moves `core` into a new function, and calls that at the current insertion point."""
    key = "decomposition" if call.name == _COMPOSITE else "callee"
    input_types, output_types = [x.type for x in inputs], [x.type for x in outputs]
    signature = {
        "sym_name": ir.StringAttr.get(call.attributes[key].value),
        "sym_visibility": ir.StringAttr.get("private"),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(input_types, output_types)),
    }
    function = ir.Operation.create("func.func", attributes=signature, regions=1, ip=ir.InsertionPoint(module.body))
    attributes = {**call.attributes, key: ir.FlatSymbolRefAttr.get(symbols.insert(function).value)}
    new = ir.Operation.create(call.name, output_types, inputs, attributes)
    ops = [op for root in core for op in all_ops(root)]
    for x, result in zip(outputs, new.results):
        for user, index in [(use.owner.operation, use.operand_number) for use in x.uses]:
            if user not in ops:
                user.operands[index] = result
    block = ir.Block.create_at_start(function.regions[0], input_types)
    terminator = ir.Operation.create("func.return", [], outputs, ip=ir.InsertionPoint(block))
    renamed = dict(zip(inputs, block.arguments))
    for op in core:
        op.move_before(terminator)
    for op in ops:
        for index, x in enumerate(op.operands):
            if x not in renamed and _is_constant(x) and x.owner.operation not in ops:
                renamed[x] = x.owner.operation.clone(ir.InsertionPoint.at_block_begin(block)).result
            op.operands[index] = renamed.get(x, x)
