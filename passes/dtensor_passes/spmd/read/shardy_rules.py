"""Shows Shardy's propagation the rules that users have registered."""

from __future__ import annotations

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import op_error

from ...planners.factors import factors_text
from ..rules.custom import is_registered, registered_factors
from .tensors import Tensors


def attach_registered_rule(op: ir.Operation) -> None:
    target, tensors = op.attributes["call_target_name"].value, Tensors()
    if not is_registered(target):
        return
    try:
        operands, results = ([tensors.of(x.type).shape for x in side] for side in (op.operands, op.results))
        text = factors_text(registered_factors(target, operands, results), operands + results)
    except ValueError as error:
        raise op_error(op, str(error)) from error
    op.attributes["sdy.sharding_rule"] = ir.Attribute.parse(f"#sdy.op_sharding_rule<{text}, custom>")
