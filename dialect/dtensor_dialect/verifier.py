"""Checks a module: MLIR's own verifiers, then what they cannot know about unregistered ops."""

from __future__ import annotations

from dtensor_dialect import tf_spelling
from dtensor_dialect._jaxlib import ir, native_error
from dtensor_dialect.collective import Collective
from dtensor_dialect.errors import op_error, try_each
from dtensor_dialect.reader import KINDS, RESHARDS, CollectiveReader
from dtensor_dialect.walk import all_ops, ops_named

_KNOWN = sorted({*KINDS, *RESHARDS, *tf_spelling.OTHER_OPS})


def verify(root: ir.Module | ir.Operation, lenient: bool = False) -> None:
    """Raises an `Error` with a located diagnostic for each invalid op. `lenient` is as for `CollectiveReader`."""
    verify_natively(root)
    verify_unregistered(all_ops(root), lenient)


def verify_natively(root: ir.Module | ir.Operation) -> None:
    """The first half of `verify`."""
    try:
        root.operation.verify()
    except ir.MLIRError as error:
        raise native_error(error, root.operation.location) from None


def verify_unregistered(ops: list[ir.Operation], lenient: bool = False) -> list[tuple[ir.Operation, Collective]]:
    """The second half, for `all_ops` of a module. Gives the collectives, which it has had to read."""
    distinct = {op.name for op in ops}
    if any(name.startswith(("tf.", "tf_device.")) for name in distinct):
        _check_dominance(ops)
    names = {name for name in distinct if name.lower().startswith(("dtensor.", "tf.dtensor"))}
    ours, reader = [op for op in ops if op.name in names] if names else [], CollectiveReader(lenient)
    described = try_each(lambda op: _verify_op(op, reader), ours)
    return [(op, collective) for op, collective in zip(ours, described) if collective]


def _verify_op(op: ir.Operation, reader: CollectiveReader) -> Collective | None:
    name = op.name
    if name in KINDS:
        collective = reader.read(op)
        if len(op.regions):
            raise op_error(op, "takes no regions")
        return collective
    try:
        if name == "dtensor.reshard":
            from dtensor_dialect import reshard

            reshard.read(op)
        elif name == "tf.DTensorLayout":
            tf_spelling.check_layout_op(op.attributes.get("layout"), [operand.type for operand in op.operands])
        elif name not in _KNOWN:
            owner, prefix = ("TensorFlow", "tf.") if name.lower().startswith("tf.") else ("the dialect", "dtensor.")
            raise ValueError(f"is unknown; {owner} has {', '.join(op for op in _KNOWN if op.startswith(prefix))}")
    except ValueError as error:
        raise op_error(op, str(error)) from None
    return None


def refuse_tensorflow_ops(module: ir.Module) -> None:
    """For the passes that take a global StableHLO program."""
    for op in ops_named(module, ("tf_device.cluster", "tf_executor.graph", *tf_spelling.KINDS))[:1]:
        raise op_error(
            op,
            "is in TensorFlow's dialect, but only StableHLO and HLO can be partitioned. A DTensor dump is partitioned "
            "already: use --lower-collectives. For a TensorFlow function, use dtensor_lower.tensorflow.function",
        )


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
        if len(results := op.results) == 1:
            defined.add(results[0])
        else:
            defined.update(results)
