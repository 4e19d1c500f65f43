"""The scalar regions of reductions, scatters and sorts."""

from __future__ import annotations

from collections.abc import Hashable

from dtensor_dialect._jaxlib import ir, stablehlo
from dtensor_dialect.errors import op_error
from dtensor_dialect.walk import all_ops

from ...emit.local import dtype_of
from ...planners.dtypes import Dtype
from ...planners.pending import Operation, commutes_with_sum
from .unshard import plain_constant, strip_annotations, unshard

_NUMERIC = {"add": "Add", "multiply": "Mul", "minimum": "Min", "maximum": "Max", "and": "And", "or": "Or", "xor": "Xor"}
_BOOLEAN = {"Add": "Any", "Max": "Any", "Or": "Any", "Mul": "All", "Min": "All", "And": "All", "Xor": "Xor"}


def read_combiners(op: ir.Operation) -> tuple[str | None, ...]:
    """Makes the op's regions self-contained and unannotated, and says what its last region computes."""
    found: tuple[str | None, ...] = ()
    for index in range(len(op.regions)):
        block = op.regions[index].blocks[0]
        inner = [view.operation for view in block]
        if len(inner) != 2 or not (found := _recognize(block, inner)) or None in found:
            _tidy(op)
            found = _recognize(block, [view.operation for view in block])
        else:
            strip_annotations(inner[0])
    return found


def read_selector(op: ir.Operation) -> str | None:
    """Whether a `select_and_scatter` picks the "Max" or the "Min", if its select region is a plain comparison."""
    block = op.regions[0].blocks[0]
    compare = block.operations[0].operation
    if len(block.operations) != 2 or compare.name != "stablehlo.compare":
        return None
    if _is_tiny_float(dtype_of(block.arguments[0].type.element_type)):
        return None
    direction = stablehlo.ComparisonDirectionAttr(compare.attributes["comparison_direction"]).value
    if direction in ("EQ", "NE"):
        return None
    in_order = list(compare.operands) == list(block.arguments)
    return "Max" if (direction in ("GE", "GT")) == in_order else "Min"


def overwrites(scatter: ir.Operation) -> bool:
    """Whether its combiner gives the update, whatever the old element is."""
    block = scatter.regions[0].blocks[0]
    return list(block.operations[len(block.operations) - 1].operands) == list(block.arguments)[1:]


def ascends(sort: ir.Operation) -> bool:
    """Whether it only compares its first operand, which is of integers, and puts the least first."""
    block = sort.regions[0].blocks[0]
    compare, returned = block.operations[0].operation, block.operations[len(block.operations) - 1].operation
    if len(block.operations) != 2 or compare.name != "stablehlo.compare" or list(returned.operands) != [compare.result]:
        return False
    is_less = stablehlo.ComparisonDirectionAttr(compare.attributes["comparison_direction"]).value == "LT"
    is_integer = dtype_of(block.arguments[0].type.element_type).is_integer
    return is_less and is_integer and list(compare.operands) == list(block.arguments)[:2]


def order_decides(reduce: ir.Operation) -> bool:
    """Whether its combiner adds or multiplies floats that round too coarsely for another order to give the same."""
    ops = (view.operation for view in reduce.regions[0].blocks[0])
    arithmetic = (op for op in ops if op.name in ("stablehlo.add", "stablehlo.multiply"))
    return any(_is_tiny_float(dtype_of(op.result.type.element_type)) for op in arithmetic)


def outline(parent: ir.Operation) -> Hashable:
    """Equal for two ops whose regions, which `read_combiners` has made self-contained, compute the same."""
    ops = all_ops(parent)
    arguments = [x for op in ops for region in op.regions for block in region for x in block.arguments]
    numbers = {x: i for i, x in enumerate([*arguments, *(result for op in ops for result in op.results)])}

    def line(op: ir.Operation) -> Hashable:
        if op.name.endswith(".constant"):
            return literal(op)
        attributes = tuple((name, str(op.attributes[name])) for name in op.attributes)
        return op.name, attributes, tuple(numbers[x] for x in op.operands), tuple(map(str, op.results.types))

    return tuple(map(line, ops[:-1]))


def literal(constant: ir.Operation) -> str:
    """As text, since the bindings cannot hand out the attribute of a complex one."""
    return str(constant.get_asm(use_local_scope=True, assume_verified=True)).partition(" = ")[2]


def _tidy(parent: ir.Operation) -> None:
    for op in (view.operation for region in parent.regions for view in list(region.blocks[0])):
        unshard(op)
    ops = all_ops(parent)
    inside = {result for op in ops for result in op.results}
    inside |= {argument for op in ops for region in op.regions for block in region for argument in block.arguments}
    for op in ops[:-1]:
        for index, operand in enumerate(op.operands):
            if operand not in inside:
                source = operand.owner
                if isinstance(source, ir.Block) or not source.operation.name.endswith(".constant"):
                    raise op_error(parent, "has a region that uses a value from outside which is not a constant")
                op.operands[index] = plain_constant(source.operation, ir.InsertionPoint(op))


def _recognize(block: ir.Block, ops: list[ir.Operation]) -> tuple[str | None, ...]:
    arguments, returned = block.arguments, ops[-1].operands
    count, found = len(returned), []
    for i in range(count):
        name, source = None, returned[i].owner
        if len(arguments) == 2 * count and not isinstance(source, ir.Block):
            name, operands = _NUMERIC.get(source.operation.name.removeprefix("stablehlo.")), source.operands
            if name and {operands[0], operands[1]} != {arguments[i], arguments[count + i]}:
                name = None
        if name and (dtype := dtype_of(returned[i].type.element_type)).kind == "bool":
            name = _BOOLEAN[name]
        elif name and (_is_tiny_float(dtype) or (name in ("Min", "Max") and dtype.kind == "complex")):
            name = None
        found.append(name)
    return tuple(found)


def _is_tiny_float(dtype: Dtype) -> bool:
    """Such a type has too little precision to split a sum, and may have no infinity to pad with."""
    return dtype.kind == "float" and not commutes_with_sum(Operation.ADD, dtype)
