"""Finds the rules of a kernel: the user's, the door's own, or one that splits nothing."""

from __future__ import annotations

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch

from dtensor_dialect.errors import Error
from dtensor_lower.torch._recording.calls import Form, Kernel, name_of
from dtensor_lower.torch._recording.program import FUNCTION, Op
from dtensor_lower.torch._rules.factors import Function, KernelRule, OpRule, Site, as_ring, for_planner
from dtensor_passes.planners.factors import parse_factors
from dtensor_passes.user_rules import UserRule, operand_positions

Builder = Callable[[Kernel], OpRule | list[OpRule]]
USER_RULES: dict[str, UserRule] = {}
_RULES: dict[str, Builder] = {}
_CACHES: list[Any] = []
_Cached = TypeVar("_Cached")


def forgets_with_rules(cached: _Cached) -> _Cached:
    """For a function with a cache, whose answers a new rule may change."""
    _CACHES.append(cached)
    return cached


def register_rule(
    op: Any,
    rule: str | Callable[..., str],
    *,
    linear: Sequence[int] | Callable[..., Sequence[int]] = (),
    flops: Callable[..., float] | None = None,
) -> None:
    """Says how an operator may be split. The other arguments are those of `dtensor_lower.register_rule`.

        register_rule(torch.ops.acme.scale_rows, "([i, j], [i])->([i, j])")

    `op` is an entry of `torch.ops`, the function that `torch.library.custom_op` returns, or a name such as
    "acme::scale_rows". The rule serves all its overloads. It lists the tensors among the op's arguments and results,
    and the other arguments are its attributes.
    """
    op = getattr(op, "_opoverload", op)
    qualified = getattr(getattr(op, "overloadpacket", op), "_qualified_op_name", op)
    if not isinstance(qualified, str) or qualified.count("::") != 1:
        raise ValueError(f"{op!r} is not an operator; expected one of torch.ops, or a name such as 'acme::scale_rows'")
    name = qualified.removeprefix("aten::").replace("::", ".")
    USER_RULES[name] = UserRule.of(rule, linear, flops)
    for cached in _CACHES:
        cached.cache_clear()


def has_rule(op: torch._ops.OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags or name_of(op) in _RULES or name_of(op) in ("mm", "bmm")


def rules_of(op: Op, is_whole: bool = False) -> list[KernelRule]:
    """The ways to split the op, or one that splits nothing. A reshape is split by the planner's own rules."""
    try:
        return _rules_of(op.kernel, op.kept, is_whole)
    except ValueError as error:
        raise Error(f"{op.kernel.op} cannot use its registered rule: {error}", str(op.source)) from error


def warn_if_unruled(op: Op) -> None:
    kernel = op.kernel
    is_known = kernel.op is None or kernel.name in USER_RULES or has_rule(kernel.op)
    if not is_known and any(math.prod(x.shape) > 1 for x in kernel.operands):
        advice = "so every rank computes all of it; dtensor_lower.torch.register_rule adds one"
        warnings.warn(f"{op.source}: {kernel.op} has no sharding rule, {advice}", stacklevel=1)


@forgets_with_rules
@functools.lru_cache(1 << 14)
def _rules_of(kernel: Kernel, used: tuple[bool, ...], is_whole: bool) -> list[KernelRule]:
    if is_whole:
        first = _rules_of(kernel, used, False)[0].written
        return [for_planner(first.but(labels=replicated(kernel).labels, linear=(), once=(), windows=()), kernel, used)]
    if kernel.name in USER_RULES:
        return [_users_rule(USER_RULES[kernel.name], kernel, used)]
    is_pointwise = kernel.op is not None and torch.Tag.pointwise in kernel.op.tags
    found = _RULES.get(kernel.name, pointwise if is_pointwise else replicated)(kernel)
    rules = [for_planner(rule, kernel, used) for rule in (found if isinstance(found, list) else [found])]
    return [one for rule in rules for one in (as_ring(rule, kernel, used) if rule.written.travelling else [rule])]


def _users_rule(rule: UserRule, kernel: Kernel, used: Sequence[bool]) -> KernelRule:
    """The op's arguments that are no tensors are its attributes."""
    assert kernel.op
    arguments = {argument.name: kernel.get(argument.name) for argument in kernel.op._schema.arguments}
    shapes = [x.shape for x in kernel.operands], [x.shape for x in kernel.results]
    asked = *shapes, {name: x for name, x in arguments.items() if not isinstance(x, Form | None)}
    factors, linear = parse_factors(rule.text(*asked), *shapes), operand_positions(rule.linear(*asked))
    if linear and linear[-1] >= len(kernel.operands):
        raise ValueError(f"it is linear in operand {linear[-1]}, but the op has only {len(kernel.operands)}")
    results = tuple(itertools.compress(factors.results, used))
    written = replicated(kernel).but(flops=rule.flops and rule.counted_flops(*asked))
    fields: dict[str, Any] = {"linear": linear, "heavy": bool(rule.flops), "written": written, "verb": "contracts"}
    return KernelRule(factors.sizes, factors.operands, results, factors.reduced, whole=factors.whole, **fields)


def rule_for(names: str) -> Callable[[Any], Any]:
    def register(build: Builder) -> Builder:
        _RULES.update(dict.fromkeys(names.split(), build))
        return build

    return register


def tensors_of(call: Kernel) -> list[Form]:
    return call.operands + call.results


def from_the_end(rank: int) -> list[int]:
    """Labels for tensors that broadcast against each other."""
    return list(range(-rank, 0))


def batched(call: Kernel, whole: Collection[int]) -> OpRule:
    """Tensors of the first one's rank share its dimensions, except `whole` and those in which any of them differs."""
    shape = call.operands[0].shape
    alike = [x.shape for x in tensors_of(call) if x.rank == len(shape)]
    labels = [None if d in whole or any(other[d] != size for other in alike) else d for d, size in enumerate(shape)]
    return OpRule([labels if x.rank == len(shape) else [None] * x.rank for x in tensors_of(call)])


def sized(name: str) -> Callable[[Site], Function]:
    """For a kernel with an argument that repeats the shape of its result."""
    return lambda site: site.kernel.bound(**{name: list(site.shape)})


@rule_for("""_to_copy masked_fill where floor_divide rsub polar complex hardswish hardswish_backward hardtanh_backward
    hardsigmoid_backward leaky_relu_backward elu_backward softplus_backward mish_backward _conj_physical
    prims.convert_element_type""")
def pointwise(call: Kernel) -> OpRule:
    return OpRule([from_the_end(x.rank) for x in tensors_of(call)], takes_any_strides=True)


@rule_for("arange linspace logspace eye tril_indices triu_indices histc")
def replicated(call: Kernel) -> OpRule:
    return OpRule([[None] * x.rank for x in tensors_of(call)])


@rule_for(FUNCTION)
def _function(call: Kernel) -> OpRule:
    """Its code is planned when it is called. Until then, tensors that begin like its gradient count as split alike."""
    shape = call.operands[0].shape if call.operands else ()
    labels = [[d if x.shape[: d + 1] == shape[: d + 1] else None for d in range(x.rank)] for x in tensors_of(call)]
    return OpRule(labels, is_advice=True)


rule_for("reshape")(lambda call: replicated(call).but(is_free=True))
