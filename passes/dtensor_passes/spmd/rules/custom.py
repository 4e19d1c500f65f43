"""Custom calls, whose rules come from the user or from the call itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dtensor_dialect.sharding import Shape

from ...planners.factors import Dims, Factors, opaque_factors, parse_factors
from ...plugins import describe_failure
from ...registry import rule_for
from ..graph import Node
from .book import has_rule, rules_for
from .contraction import batched
from .rule import Rule

_MARKERS = ("Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape")


def is_registered(target: str) -> bool:
    return target not in _MARKERS and not has_rule(f"@{target}") and rule_for(target) is not None


def registered_factors(target: str, operands: Sequence[Shape], results: Sequence[Shape]) -> Factors:
    rule = rule_for(target)
    assert rule is not None
    try:
        return parse_factors(rule if isinstance(rule, str) else rule(operands, results), operands, results)
    except Exception as error:
        cause = error if type(error) is ValueError else describe_failure(error)
        raise ValueError(f"@{target} cannot use its registered rule: {cause}") from error


def _shardy_factors(rule: Mapping[str, Any]) -> Factors:
    """From the fields of an `sdy.sharding_rule`."""

    def tensors(mappings: Sequence[Mapping[str, Any]]) -> tuple[Dims, ...]:
        return tuple(tuple(dim["factor_indices"] for dim in tensor["dim_mappings"]) for tensor in mappings)

    return opaque_factors(
        rule["factor_sizes"],
        tensors(rule["operand_mappings"]),
        tensors(rule["result_mappings"]),
        reduced=set(rule["reduction_factors"]),
        whole={*rule["need_replication_factors"], *rule["permutation_factors"]},
    )


def _batch_rank(node: Node) -> int | None:
    """How many leading dimensions of all tensors the call says are a batch, if that fits their shapes."""
    settings = node.attributes.get("mhlo.frontend_attributes")
    stated = settings.get("num_batch_dims") if isinstance(settings, Mapping) else None
    if not isinstance(stated, str) or not stated.isdecimal():
        return None
    rank = int(stated)
    batches = {value.shape[:rank] for value in node.operands + node.results}
    return rank if len(batches) == 1 and len(node.results[0].shape) >= rank else None


@rules_for("@", None)
def custom_call(node: Node) -> list[Rule]:
    """By a registered rule, the call's `sdy.sharding_rule`, or its `num_batch_dims`. Otherwise it has no rule."""
    attributes = node.attributes
    target, effects = attributes["call_target_name"], attributes.get("has_side_effect", False)
    if node.owner is not None or target == "CustomSPMDPartitioning":
        return []
    if attributes["$has_tuples"] or attributes.get("called_computations"):
        return []
    if is_registered(target):
        factors = registered_factors(target, [v.shape for v in node.operands], [v.shape for v in node.results])
        return [Rule.of(factors, has_effects=effects, verb="contracts")]
    if effects:
        return []
    if isinstance(rule := attributes.get("sdy.sharding_rule"), Mapping):
        return [Rule.of(_shardy_factors(rule), verb="contracts")]
    rank = _batch_rank(node)
    return [] if rank is None else batched(node, rank)
