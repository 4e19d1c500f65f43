"""Custom calls and ops of other dialects, whose rules come from the user or from the op itself."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...planners.factors import Dims, Factors, FactorTable, opaque_factors, parse_factors
from ...planners.pending import Operation, commutes_with_sum
from ...plugins import describe_failure
from ...registry import rule_for
from ...user_rules import Shapes, UserRule, operand_positions
from ..graph import Node
from .blockwise import blockwise_rules
from .book import has_rule, rules_for
from .rule import Choice, Rule, can_contract

_MARKERS = ("Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape")
_FACTORIZATIONS = ("Eigh", "Qr", "ProductOfElementaryHouseholderReflectors", "LuDecomposition")
"""XLA's own, which JAX calls on TPUs. They take a batch of matrices, and do not say so as LAPACK's calls do."""
_ANNOTATIONS = ("sdy.", "dtensor.", "mhlo.sharding", "$")


@dataclass(frozen=True)
class Registered:
    """A user's rule, with what its functions may ask of one op."""

    name: str
    rule: UserRule
    attributes: tuple[tuple[str, Any], ...]
    """Empty unless some function takes them."""

    @staticmethod
    def of(op_name: str, attributes: Mapping[str, Any]) -> Registered | None:
        target = attributes["call_target_name"] if op_name == "stablehlo.custom_call" else None
        if target in _MARKERS or has_rule(f"@{target}") or (rule := rule_for(target or op_name)) is None:
            return None
        wanted = any(answer and answer.takes_attributes for answer in (rule.text, rule.linear, rule.flops))
        own = tuple((name, attributes[name]) for name in attributes if wanted and not name.startswith(_ANNOTATIONS))
        return Registered(f"@{target}" if target else op_name, rule, own)

    def factors(self, operands: Shapes, results: Shapes) -> Factors:
        with self._blamed():
            return parse_factors(self.rule.text(operands, results, dict(self.attributes)), operands, results)

    def linear(self, operands: Shapes, results: Shapes) -> tuple[int, ...]:
        with self._blamed():
            linear = operand_positions(self.rule.linear(operands, results, dict(self.attributes)))
            if linear and linear[-1] >= len(operands):
                raise ValueError(f"it is linear in operand {linear[-1]}, but the op has only {len(operands)}")
            return linear

    def flops(self, operands: Shapes, results: Shapes) -> int:
        with self._blamed():
            return self.rule.counted_flops(operands, results, dict(self.attributes))

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = error if type(error) is ValueError else describe_failure(error)
            raise ValueError(f"{self.name} cannot use its registered rule: {cause}") from error


@dataclass(frozen=True, eq=False, kw_only=True)
class KernelRule(Rule):
    """Of a heavy op whose user counts its work."""

    registered: Registered

    def flops(self, node: Node, choice: Choice) -> int:
        operands = [sharding.shard_shape(value.shape) for value, sharding in zip(node.operands, choice.operands)]
        results = [sharding.shard_shape(value.shape) for value, sharding in zip(node.results, choice.results)]
        try:
            return self.registered.flops(operands, results)
        except ValueError as error:
            raise node.error(str(error)) from error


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


def _opaque_rule(node: Node, factors: Factors, kind: type[Rule] = Rule, **fields: Any) -> Rule:
    """Leaves whole the factors whose splitting the op could not follow.

    No padding is known to count for nothing in its sums: zeros would not, in a sum of exponentials.
    """
    whole, is_call = set(factors.whole), node.name == "stablehlo.custom_call"
    for value, dims in zip(node.operands + node.results, factors.operands + factors.results):
        for size, dim in zip(value.shape, dims):
            if math.prod(factors.sizes[f] for f in dim) != size:
                whole.update(dim)
    # A result that reuses an operand's buffer must keep the operand's shape.
    for alias in node.attributes.get("output_operand_aliases", ()) if is_call else ():
        (result,) = alias["output_tuple_indices"] or (0,)
        for before, after in zip(factors.operands[alias["operand_index"]], factors.results[result]):
            if before != after:
                whole.update(before + after)
    if not can_contract(node):
        whole |= factors.reduced
    # Nothing says that an op of another dialect has no effects, so it is kept even if its results are not used.
    effects = node.attributes.get("has_side_effect", False) if is_call else True
    fields |= {"even": factors.reduced, "has_effects": effects, "verb": "contracts"}
    return kind.of(replace(factors, whole=frozenset(whole)), **fields)


def _registered_rules(node: Node, registered: Registered) -> list[Rule]:
    operands, results = [value.shape for value in node.operands], [value.shape for value in node.results]
    factors, linear = registered.factors(operands, results), registered.linear(operands, results)
    summed = [node.operands[i] for i in linear] + node.results
    if not all(commutes_with_sum(Operation.ADD, value.tensor.dtype) for value in summed):
        linear = ()
    kind: type[Rule] = Rule
    fields: dict[str, Any] = {}
    if registered.rule.flops is not None:
        registered.flops(operands, results)  # so that a faulty function is reported whether or not it is needed
        kind, fields = KernelRule, {"heavy": True, "registered": registered}
    plain = _opaque_rule(node, factors, kind, linear=linear, **fields)
    if factors.blocks is None:
        return [plain]
    if factors.blocks.softmax is not None and any(value.tensor.dtype.kind != "float" for value in node.results):
        raise ValueError(f"{registered.name} has a rule with a softmax, so its results must be floats")
    return [plain, *blockwise_rules(node, _opaque_rule(node, factors.in_blocks(), kind, **fields), factors.blocks)]


def batch_factors(attributes: Mapping[str, Any], operands: Shapes, results: Shapes) -> Factors | None:
    """Of the leading dimensions of all tensors, if the call says that they are a batch and that fits their shapes."""
    settings, shapes = attributes.get("mhlo.frontend_attributes"), [*operands, *results]
    if attributes.get("call_target_name") in _FACTORIZATIONS and operands:
        settings = {"num_batch_dims": str(len(operands[0]) - 2)}
    stated = settings.get("num_batch_dims") if isinstance(settings, Mapping) else None
    if not isinstance(stated, str) or not stated.isdecimal():
        return None
    rank, table = int(stated), FactorTable(*shapes)
    if len({shape[:rank] for shape in shapes}) > 1 or len(results[0]) < rank:
        return None
    table.add_batch(rank)
    return Factors(*table.split(len(operands)))


@rules_for("@", None)
def custom_call(node: Node) -> list[Rule]:
    """By a registered rule, the op's `sdy.sharding_rule`, or its `num_batch_dims`. A kernel such as attention can
    also [split its positions](extending.md#attention-kernels). XLA's `Eigh`, `Qr` and `LuDecomposition` split their
    batch, and cuDNN's attention its sequences and heads. Any other op has no rule."""
    attributes = node.attributes
    if node.owner is not None or attributes.get("call_target_name") == "CustomSPMDPartitioning":
        return []
    if attributes.get("$has_tuples") or attributes.get("called_computations"):
        return []
    if registered := Registered.of(node.name, attributes):
        return _registered_rules(node, registered)
    if attributes.get("has_side_effect"):
        return []
    if isinstance(rule := attributes.get("sdy.sharding_rule"), Mapping):
        return [_opaque_rule(node, _shardy_factors(rule))]
    factors = batch_factors(attributes, [x.shape for x in node.operands], [x.shape for x in node.results])
    return [Rule.of(factors)] if factors else []
