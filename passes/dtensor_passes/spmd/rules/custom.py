"""Custom calls, whose rules come from the user or from the call itself."""

from __future__ import annotations

import re

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import op_error

from ...planners.factors import Factors, factors_text, parse_factors
from ...plugins import describe_failure
from ...registry import rule_for
from ..graph import Node, Tensor
from .book import has_rule, rules_for
from .contraction import batched
from .rule import Rule

_MARKERS = ("Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape")


def _registered(op: ir.Operation) -> Factors | None:
    target = op.attributes["call_target_name"].value
    if target in _MARKERS or has_rule(f"@{target}") or (rule := rule_for(target)) is None:
        return None
    try:
        operands, results = ([Tensor.of(x.type).shape for x in side] for side in (op.operands, op.results))
        return parse_factors(rule if isinstance(rule, str) else rule(operands, results), operands, results)
    except Exception as error:
        cause = error if type(error) is ValueError else describe_failure(error)
        raise op_error(op, f"@{target} cannot use its registered rule: {cause}") from error


def attach_registered_rule(op: ir.Operation) -> None:
    """Lets Shardy propagate through a custom call."""
    if factors := _registered(op):
        text = factors_text(factors, [Tensor.of(x.type).shape for x in (*op.operands, *op.results)])
        op.attributes["sdy.sharding_rule"] = ir.Attribute.parse(f"#sdy.op_sharding_rule<{text}, custom>")


@rules_for("@", None)
def custom_call(node: Node) -> list[Rule]:
    """By a registered rule, the call's `sdy.sharding_rule`, or its `num_batch_dims`. Otherwise it has no rule."""
    attributes = node.op.attributes
    target, effects = attributes["call_target_name"].value, str(attributes.get("has_side_effect")) == "true"
    flat = not any(str(x.type).startswith("tuple") for x in (*node.op.operands, *node.op.results))
    if (
        not flat
        or node.owner is not None
        or target == "CustomSPMDPartitioning"
        or ("called_computations" in attributes and len(attributes["called_computations"]))
    ):
        return []
    operands, results = [v.shape for v in node.operands], [v.shape for v in node.results]
    factors = _registered(node.op)
    if factors is None and not effects and "sdy.sharding_rule" in attributes:
        text = str(attributes["sdy.sharding_rule"]).partition("<")[2].removesuffix(">")
        factors = parse_factors(text, operands, results)
    if factors is not None:
        return [Rule.of(factors, has_effects=effects, verb="contracts")]
    batch = re.search(r'num_batch_dims = "(\d+)"', str(attributes.get("mhlo.frontend_attributes")))
    fits = (
        batch
        and len({shape[: int(batch[1])] for shape in operands + results}) == 1
        and len(results[0]) >= int(batch[1])
    )
    return batched(node, int(batch[1])) if batch and fits and not effects else []
