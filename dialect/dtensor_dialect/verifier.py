"""Checks a module: MLIR's own verifiers, then what they cannot know about unregistered ops."""

from __future__ import annotations

from collections.abc import Callable

from dtensor_dialect import tf_spelling
from dtensor_dialect._jaxlib import ir, native_error
from dtensor_dialect.errors import op_error
from dtensor_dialect.reader import KINDS, CollectiveReader
from dtensor_dialect.walk import all_ops


def _check_reshard(op: ir.Operation) -> None:
    from dtensor_dialect import reshard

    reshard.read(op)


# Verifiers of the ops that are not collectives. They raise ValueError.
_VERIFIERS: dict[str, Callable[[ir.Operation], None]] = {
    "dtensor.reshard": _check_reshard,
    "tf.DTensorLayout": lambda op: tf_spelling.check_layout_op(
        op.attributes.get("layout"), [operand.type for operand in op.operands]
    ),
}


def verify(module: ir.Module, lenient: bool = False) -> None:
    """Raises a located `Error` for the first invalid op. `lenient` is as for `CollectiveReader`."""
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise native_error(error, module.operation.location) from None
    ops = all_ops(module)
    names = [op.name for op in ops]
    if any(name.startswith(("tf.", "tf_device.")) for name in set(names)):
        _check_dominance(ops)
    reader = CollectiveReader(lenient)
    for op, name in zip(ops, names):
        if name in KINDS:
            reader.read(op)
            if len(op.regions):
                raise op_error(op, "takes no regions")
        elif name in _VERIFIERS:
            try:
                _VERIFIERS[name](op)
            except ValueError as error:
                raise op_error(op, str(error)) from None
        elif name.startswith("dtensor."):
            known = sorted(known for known in (*KINDS, *_VERIFIERS) if known.startswith("dtensor."))
            raise op_error(op, f"is unknown; the dialect has {', '.join(known)}")


def _check_dominance(ops: list[ir.Operation]) -> None:
    """MLIR takes a one-block region of an unregistered op, such as a cluster, for a graph, and checks no order."""
    defined: set[ir.Value] = set()
    for op in ops:
        if not defined.issuperset(op.operands):
            for index, value in enumerate(op.operands):
                if isinstance(value, ir.BlockArgument):
                    defined.add(value)
                elif value not in defined and len(value.owner.operation.block.region.blocks) == 1:
                    raise op_error(op, f"uses operand #{index} before its definition")
        defined.update(op.results)
