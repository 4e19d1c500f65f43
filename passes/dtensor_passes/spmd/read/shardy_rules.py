"""Shows Shardy's propagation the rules of ops that it knows nothing about."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from dtensor_dialect._jaxlib import ir, sdy
from dtensor_dialect.errors import op_error
from dtensor_dialect.sharding import Shape

from ...analysis.attributes import plain_attributes
from ...planners.factors import Factors, FactorTable, factors_text
from ..rules import has_rule, is_opaque
from ..rules.custom import Registered, batch_factors
from ..rules.ragged import ragged_dot_rule
from .tensors import tensor_of

_RULE = "sdy.sharding_rule"


def attach_rules(by_name: Mapping[str, Iterable[ir.Operation]]) -> None:
    for name, named in by_name.items():
        if is_opaque(name) or (name.startswith(("chlo.", "mhlo.")) and has_rule(name)):
            for op in named:
                if len(op.operands) and len(op.results):  # Shardy has no notation for others.
                    _attach_rule(op)


def _attach_rule(op: ir.Operation) -> None:
    """A rule that stays on the op is marked as custom, or Shardy would drop it after propagating."""
    types = [x.type for x in (*op.operands, *op.results)]
    registered, written = None, None
    if is_opaque(op.name):
        registered, written = Registered.of(op.name, plain_attributes(op, {})), op.attributes.get(_RULE)
    if not registered and written is not None and sdy.OpShardingRuleAttr.isinstance(written):
        own = sdy.OpShardingRuleAttr(written)
        sets = own.reduction_factors, own.need_replication_factors, own.permutation_factors
        op.attributes[_RULE] = sdy.OpShardingRuleAttr.get(
            own.factor_sizes, own.operand_mappings, own.result_mappings, *sets, own.blocked_propagation_factors, True
        )
    elif registered or all(isinstance(type_, ir.RankedTensorType) and type_.has_static_shape for type_ in types):
        try:
            operands, results = ([tensor_of(x.type).shape for x in side] for side in (op.operands, op.results))
            factors = registered.factors(operands, results) if registered else _built_in(op, operands, results)
        except ValueError as error:
            raise op_error(op, str(error)) from error
        if factors:
            text = factors_text(factors, operands + results) + (", custom" if registered else "")
            op.attributes[_RULE] = ir.Attribute.parse(f"#sdy.op_sharding_rule<{text}>")


def _built_in(op: ir.Operation, operands: list[Shape], results: list[Shape]) -> Factors | None:
    """The other ops of CHLO and MHLO that are kept are elementwise, but for the last dimension of `top_k`."""
    attributes, shapes = plain_attributes(op, {}), operands + results
    if op.name == "chlo.ragged_dot":
        return ragged_dot_rule(attributes["ragged_dot_dimension_numbers"], shapes)
    if is_opaque(op.name) and op.name != "mhlo.copy":
        return batch_factors(attributes, operands, results)
    table = FactorTable(*shapes)
    table.add_batch(len(shapes[0]) - (op.name in ("chlo.top_k", "mhlo.topk")))
    return Factors(*table.split(len(operands)))
