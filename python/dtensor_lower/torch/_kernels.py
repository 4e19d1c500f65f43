"""The ATen ops that the module holds as custom calls, and what it tells the partitioner about them."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import dtensor_lower
from dtensor_dialect.quoting import quote
from dtensor_lower.torch._calls import AtenCall, AtenValue, name_of, replaced
from dtensor_lower.torch._rules import USER_RULES, OpRule, pointwise, replicated, rule_of

_CHECK_VALUES = ("div", "floor_divide", "remainder", "fmod", "pow")  # pointwise ops that refuse some integers


@dataclass(frozen=True)
class Operand:
    """Stands for a tensor in a kernel's arguments. Some kernels assume strides like those that they were traced on."""

    is_contiguous: bool = False
    has_dense_rows: bool = False


class AtenKernel(NamedTuple):
    """A call without its tensors. `used` are the indices, in what the op returns, of the custom call's results."""

    op: torch._ops.OpOverload
    given: dict[str, Any]
    used: tuple[int, ...]

    def resized(self, shapes: Sequence[Sequence[int]]) -> AtenKernel:
        """For the few ops whose arguments repeat a size. `shapes` are those of the shards, operands first."""
        if name_of(self.op).startswith("native_group_norm"):
            return self._replace(given=self.given | {"N": shapes[0][0]})
        if name_of(self.op).lstrip("_").startswith("upsample") and "input_size" in self.given:
            return self._replace(given=self.given | {"input_size": shapes[-1]})
        return self


class Kernels:
    """Numbers the kernels of one module. Equal calls get equal attributes, by which repeated layers are recognised."""

    def __init__(self, devices: int) -> None:
        self.listed: list[AtenKernel] = []
        self._devices, self._numbers = devices, dict[str, int]()
        self._registered: set[str] = set()

    def attributes(self, call: AtenCall, used: Sequence[int], rule: OpRule | None = None) -> str:
        """Of the custom call that gives those of `call.results` whose indices are `used`."""
        number = self._number(call, used)
        if call.name in USER_RULES:
            own = ((name, _attribute(call.get(name))) for name in (a.name for a in call.op._schema.arguments))
            fields = [f"{quote(name)} = {text}" for name, text in own if text]
            return ", ".join([f"call_target_name = {quote(f'torch.ops.{call.name}')}", f"kernel = {number}", *fields])
        if not call.operands:  # Every rank makes all of it, so it needs no rule.
            return f"call_target_name = {quote(f'{call.op}')}, kernel = {number}"
        rule = rule or self._rule(call)
        operands, count = call.operands, len(call.operands)
        labels = [*rule.labels[:count], *(rule.labels[count + index] for index in used)]
        tensors = [*operands, *(call.results[index] for index in used)]
        sizes = _factor_sizes(labels, tensors)
        even = {label for label in self._unpadded(call, rule) if sizes.get(label, 0) % self._devices}
        text = _rule_text(labels, tensors, count, sizes, rule.summed, even)
        fields = [f"call_target_name = {quote(self._target(call, rule))}", f"kernel = {number}", f'rule = "{text}"']
        fields.append(f"linear = {list(rule.linear)}")
        if rule.flops is not None:
            places = {
                label: [t, d, x.shape[d]]
                for t, x in enumerate(tensors)
                for d, label in enumerate(labels[t])
                if x.shape[d] > 1
            }
            fields.append(f"flops = {rule.flops}, extents = {[places[label] for label in sizes]}")
        return ", ".join(fields)

    def _number(self, call: AtenCall, used: Sequence[int]) -> int:
        takes_any_strides = rule_of(call.op) is pointwise or call.name in ("add", "sub", "sum")

        def operand(x: AtenValue) -> Operand:
            return Operand() if takes_any_strides else Operand(x.is_contiguous, x.strides[-1:] == (1,))

        given = replaced(
            replaced(call.given, AtenValue, operand), torch.device, lambda device: torch.device(device.type)
        )
        kernel = AtenKernel(call.op, given, tuple(call.returned.index(call.results[index]) for index in used))
        if (number := self._numbers.setdefault(repr(kernel), len(self.listed))) == len(self.listed):
            self.listed.append(kernel)
        return number

    def _rule(self, call: AtenCall) -> OpRule:
        if build := rule_of(call.op):
            return build(call)
        if any(math.prod(x.shape) > 1 for x in call.operands):
            advice = "so every rank computes all of it; dtensor_lower.torch.register_rule adds one"
            warnings.warn(f"{call.source}: {call.op} has no sharding rule, {advice}", stacklevel=1)
        return replicated(call)

    def _unpadded(self, call: AtenCall, rule: OpRule) -> set[Hashable]:
        """The factors of indices and divisors. Padding may hold anything, and ATen checks such values."""
        if rule_of(call.op) is pointwise and call.name not in _CHECK_VALUES:
            return set()
        pairs = zip(call.operands, rule.labels)
        return {label for x, own in pairs if not x.dtype.is_floating_point and x.dtype != torch.bool for label in own}

    def _target(self, call: AtenCall, rule: OpRule) -> str:
        target = f"{call.op.namespace}.{call.op._opname}"
        if target not in self._registered:
            self._registered.add(target)
            dtensor_lower.register_rule(
                target, _stated("rule"), linear=_stated("linear"), flops=None if rule.flops is None else _flops
            )
        return target


def _stated(name: str) -> Any:
    return lambda operands, results, attributes: attributes[name]


def _flops(operands: Sequence[Any], results: Sequence[Any], attributes: Mapping[str, Any]) -> float:
    """The whole call's work, times the share of each factor that these shapes have."""
    shapes = [*operands, *results]
    return attributes["flops"] * math.prod(shapes[tensor][dim] / size for tensor, dim, size in attributes["extents"])


def _factor_sizes(labels: Sequence[Sequence[Hashable]], tensors: Sequence[AtenValue]) -> dict[Hashable, int]:
    sizes: dict[Hashable, int] = {}
    for own, x in zip(labels, tensors, strict=True):
        for label, size in zip(own, x.shape, strict=True):
            if label is not None and size > 1:
                sizes[label] = math.gcd(size, sizes.get(label, size))
    return sizes


def _rule_text(
    labels: Sequence[Sequence[Hashable]],
    tensors: Sequence[AtenValue],
    operands: int,
    sizes: Mapping[Hashable, int],
    summed: Collection[Hashable],
    even: set[Hashable],
) -> str:
    """In the notation of `register_rule`, where a dimension of several factors is only ever split evenly."""
    names = {label: f"f_{number}" for number, label in enumerate(sizes)}
    stated, whole = [f"{names[label]}={size}" for label, size in sizes.items()], list[str]()

    def spell(label: Hashable, size: int) -> str:
        factor = names.get(label, "") if size > 1 else ""
        if factor and size == sizes[label] and label not in even:
            return factor
        whole.append(f"w_{len(whole)}")
        return factor + whole[-1]

    spelt = [f"[{', '.join(map(spell, own, x.shape))}]" for own, x in zip(labels, tensors)]
    reduced = [name for label, name in names.items() if label in summed]
    sets = f"{{{', '.join(stated)}}} reduction={{{', '.join(reduced)}}} need_replication={{{', '.join(whole)}}}"
    return f"({', '.join(spelt[:operands])})->({', '.join(spelt[operands:])}) {sets}"


def _attribute(argument: Any) -> str | None:
    """An argument as an MLIR attribute, if it is a number, a string or a list of those."""
    if isinstance(argument, list | tuple):
        parts = [_attribute(part) for part in argument]
        return None if None in parts else f"[{', '.join(filter(None, parts))}]"
    if isinstance(argument, float):
        return f"{argument:.17e}" if math.isfinite(argument) else None
    if isinstance(argument, str):
        return quote(argument)
    return json.dumps(argument) if isinstance(argument, int) else None
