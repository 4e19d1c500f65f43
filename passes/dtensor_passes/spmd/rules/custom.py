"""Custom calls, whose rules come from the user or from the call itself."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dtensor_dialect.sharding import Shape

from ...planners.factors import Dims, Factors, opaque_factors, parse_factors
from ...plugins import describe_failure
from ...registry import rule_for
from ..graph import Node
from .book import has_rule, rules_for
from .contraction import batched
from .rule import Rule, can_contract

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


def _opaque_rule(node: Node, factors: Factors) -> Rule:
    """Leaves whole the factors whose splitting the op could not follow."""
    whole = set(factors.whole)
    for value, dims in zip(node.operands + node.results, factors.operands + factors.results):
        for size, dim in zip(value.shape, dims):
            if math.prod(factors.sizes[f] for f in dim) != size:
                whole.update(dim)
    # A result that reuses an operand's buffer must keep the operand's shape.
    for alias in node.attributes.get("output_operand_aliases", ()):
        (result,) = alias["output_tuple_indices"] or (0,)
        for before, after in zip(factors.operands[alias["operand_index"]], factors.results[result]):
            if before != after:
                whole.update(before + after)
    if not can_contract(node):
        whole |= factors.reduced
    effects = node.attributes.get("has_side_effect", False)
    return Rule.of(replace(factors, whole=frozenset(whole)), has_effects=effects, verb="contracts")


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
        return [_opaque_rule(node, factors)]
    if effects:
        return []
    if isinstance(rule := attributes.get("sdy.sharding_rule"), Mapping):
        return [_opaque_rule(node, _shardy_factors(rule))]
    rank = _batch_rank(node)
    return [] if rank is None else batched(node, rank)
