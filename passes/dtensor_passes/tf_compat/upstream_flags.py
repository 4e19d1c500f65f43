"""What the flags of TensorFlow's `dtensor-opt` have in common."""

from __future__ import annotations

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.edit import replace_op
from dtensor_dialect.walk import ops_named


class Preset:
    """A pass under one of TensorFlow's flags. A subclass is a frozen dataclass that implements `rewrite`.

    Its input is verified leniently (see `CollectiveReader`), and it spells constants as TensorFlow does:
    `%cst = "tf.Const"() <{value = …}>`.
    """

    def rewrite(self, module: ir.Module) -> None:
        raise NotImplementedError

    def run(self, module: ir.Module) -> None:
        self.rewrite(module)
        for op in ops_named(module, ("tf.Const",)):
            _respell_constant(op)


def _respell_constant(op: ir.Operation) -> None:
    if not str(op.location).startswith('loc("cst"'):
        op.location = ir.Location.name("cst", op.location)
    if len(op.results) != 1 or "complex" in str(op.result.type):  # the bindings cannot hand out a complex attribute
        return
    attributes = dict(op.attributes.items())  # properties are not among the items
    if "value" not in attributes:
        return
    # Only the parser can give an unregistered op properties.
    text = f'"tf.Const"() <{{value = {attributes.pop("value")}}}> : () -> ({op.result.type})'
    constant = ir.Operation.parse(text).operation
    constant.location = op.location
    for name, attribute in attributes.items():
        constant.attributes[name] = attribute
    ir.InsertionPoint(op).insert(constant)
    replace_op(op, constant.results)
