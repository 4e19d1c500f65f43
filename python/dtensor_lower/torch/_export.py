"""Writes a trace as a StableHLO module for auto-sharding.

    @main(arguments, constants, seed, cotangents) -> (outputs, updates, gradients)

A gradient is marked as reusing its argument's buffer, and an output as reusing its cotangent's. The two then get one
sharding.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from dtensor_dialect.quoting import quote
from dtensor_lower.torch._calls import DRAW, AtenCall, AtenValue
from dtensor_lower.torch._hlo import HloBuilder, HloValue
from dtensor_lower.torch._kernels import AtenKernel, Kernels
from dtensor_lower.torch._layout_ops import FILLS, LAYOUT_OPS
from dtensor_lower.torch._placements import Spec, whole_spec
from dtensor_lower.torch._rules import USER_RULES, OpRule
from dtensor_lower.torch._trace import Argument, Trace

aten = torch.ops.aten
_Dims = list[str] | None
"""The axes of each dimension in Shardy's spelling, where `?` leaves one open. None leaves all to the plan."""


class StepBoundary(NamedTuple):
    """What is settled before planning. `specs` has one for each argument, or None to leave it to the plan.

    A trained parameter enters as a stack of `stacked` tensors, if that is not 0, and its gradient leaves as one. So the
    plan counts that much more memory for it, always split as the parameter is. At run time the stack is a view.
    """

    mesh: Mapping[str, int]
    specs: Sequence[Spec | None]
    whole_outputs: bool
    stacked: int


@dataclass(frozen=True)
class Exported:
    text: str
    digest: str
    """Of all that the text says, but for the arguments' specs."""
    kernels: list[AtenKernel]
    stacks: dict[int, int]
    """The size of each argument's stack, if it has one."""
    reused: dict[int, int]
    """For an argument of `@main`, the result that must be split as it is."""


def export(traced: Trace, arguments: Sequence[Argument], boundary: StepBoundary) -> Exported:
    writer = _CallWriter(math.prod(boundary.mesh.values()))
    trained = [index for index in traced.gradients if arguments[index].role == "parameter"]
    stacks = dict.fromkeys(trained, boundary.stacked) if boundary.stacked else {}
    given = [*traced.arguments, *traced.constants, traced.seed, *traced.cotangents.values()]
    gradients = dict(traced.gradients)
    for index, size in stacks.items():
        given[index] = writer.stack_of(given[index], size)
    entry = [writer.values.setdefault(value, HloValue(value.shape, value.dtype)) for value in given]
    for call in traced.calls:
        writer.write(call)
    for index in stacks:
        gradients[index] = writer.stacked_like(gradients[index], given[index])
    returned = [writer.values[value] for value in (*traced.outputs, *traced.updates.values(), *gradients.values())]
    body = writer.b.body(entry, returned)

    reused = {index: at for at, index in enumerate([*traced.updates, *gradients], len(traced.outputs))}
    reused |= dict(enumerate(traced.cotangents, len(entry) - len(traced.cotangents)))
    of_entry, of_results = _annotations(traced, boundary, stacks)
    names = [argument.name for argument in arguments] + ["constant"] * len(traced.constants) + ["seed"]
    names += [f"the gradient of output {index}" for index in traced.cotangents]
    signature = ",\n".join(
        f"%arg{index}: {x.type} {_attributes(of_entry[index], reused.get(index))} loc({quote(names[index])})"
        for index, x in enumerate(entry)
    )
    results = ",\n".join(f"{x.type} {_attributes(dims)}" for x, dims in zip(returned, of_results))
    mesh = ", ".join(f"{quote(name)}={size}" for name, size in boundary.mesh.items())
    text = f"sdy.mesh @mesh = <[{mesh}]>\nfunc.func @main({signature}) -> ({results}) {{\n{body}\n}}\n"
    digest = hashlib.sha256(repr((body, [x.type for x in entry], reused, boundary.whole_outputs)).encode()).hexdigest()
    return Exported(text, digest, writer.kernels.listed, stacks, reused)


def _annotations(traced: Trace, boundary: StepBoundary, stacks: Mapping[int, int]) -> tuple[list[_Dims], list[_Dims]]:
    """Of the arguments of `@main`, and of its results."""
    of_arguments = [
        None if spec is None and index not in stacks else _dims(spec, x.rank, index in stacks)
        for index, (x, spec) in enumerate(zip(traced.arguments, boundary.specs))
    ]
    of_constants = [_dims(whole_spec(x.rank), x.rank) for x in (*traced.constants, traced.seed)]
    of_outputs = [_dims(whole_spec(x.rank), x.rank) if boundary.whole_outputs else None for x in traced.outputs]
    return (
        [*of_arguments, *of_constants, *(of_outputs[index] for index in traced.cotangents)],
        [*of_outputs, *(of_arguments[index] for index in (*traced.updates, *traced.gradients))],
    )


def _dims(spec: Spec | None, rank: int, is_stacked: bool = False) -> list[str]:
    dims = ["?"] * rank if spec is None else [", ".join(map(quote, axes)) for axes in spec]
    return ["", *dims] if is_stacked else dims


def _attributes(dims: _Dims, reused_by: int | None = None) -> str:
    fields = [] if dims is None else [f"sdy.sharding = #sdy.sharding<@mesh, [{', '.join(f'{{{d}}}' for d in dims)}]>"]
    fields += [] if reused_by is None else [f"tf.aliasing_output = {reused_by} : i32"]
    return f"{{{', '.join(fields)}}}"


class _CallWriter:
    def __init__(self, devices: int) -> None:
        self.b, self.kernels = HloBuilder(), Kernels(devices)
        self.values: dict[AtenValue, HloValue] = {}

    def write(self, call: AtenCall) -> None:
        self.b.source, self.b.is_backward = call.source, call.is_backward
        self.values.update(zip(call.results, self._results(call), strict=True))

    def _results(self, call: AtenCall) -> list[HloValue]:
        first, operands = call.results[0], [self.values[value] for value in call.operands]
        if call.name in FILLS:
            number = next(n for n in (FILLS[call.name], call.get("fill_value"), call.get("value")) if n is not None)
            return [self._filled(first, number)]
        if call.name in LAYOUT_OPS and call.op is not aten.view.dtype:
            if all(0 in x.shape for x in call.results) or all(0 in x.shape for x in operands):
                return [self._filled(result, 0) for result in call.results]
            operands = [self._converted(x, first) for x in call.operands]  # `cat` promotes
            made = LAYOUT_OPS[call.name](self.b, call, *operands)
            return made if isinstance(made, list) else [made]
        if call.name == "_to_copy" and (first.dtype, first.device) == (call.operands[0].dtype, call.operands[0].device):
            return operands
        if call.name == DRAW:
            operands[1:] = map(self.b.iota, first.shape)
        return self._custom_call(call, operands)

    def _custom_call(self, call: AtenCall, operands: Sequence[HloValue], rule: OpRule | None = None) -> list[HloValue]:
        results = [HloValue(value.shape, value.dtype) for value in call.results]
        attributes = functools.partial(self.kernels.attributes, call, rule=rule)
        if call.name in USER_RULES:  # Such a rule lists all results, whether they are used or not.
            return self.b.add("custom_call", operands, attributes(range(len(results))), *results).results
        return self.b.add("custom_call", operands, attributes, *results).results

    def _made(self, op: torch._ops.OpOverload, given: dict, result: AtenValue, rule: OpRule | None = None) -> HloValue:
        """A call that is not in the trace."""
        call = AtenCall(op, given, [result], self.b.source)
        return self._custom_call(call, [self.values[value] for value in call.operands], rule)[0]

    def _converted(self, x: AtenValue, like: AtenValue) -> HloValue:
        if x.dtype == like.dtype:
            return self.values[x]
        return self._made(aten._to_copy.default, {"self": x, "dtype": like.dtype}, replace(x, dtype=like.dtype))

    def _filled(self, result: AtenValue, number: AtenValue | float) -> HloValue:
        if isinstance(number, AtenValue):
            return self.b.broadcast(self._converted(number, result), result.shape)
        given = {"s": number, "dtype": result.dtype, "device": result.device}
        return self.b.broadcast(self._made(aten.scalar_tensor.default, given, replace(result, shape=())), result.shape)

    def stack_of(self, parameter: AtenValue, size: int) -> AtenValue:
        stack = replace(parameter, shape=(size, *parameter.shape), strides=(), is_contiguous=False)
        self.values[stack], dims = HloValue(stack.shape, stack.dtype), range(parameter.rank)
        given, rule = {"self": stack, "dim": 0, "index": 0}, OpRule([[None, *dims], dims])
        self.values[parameter] = self._made(aten.select.int, given, parameter, rule)
        return stack

    def stacked_like(self, gradient: AtenValue, stack: AtenValue) -> AtenValue:
        result, dims = replace(stack), range(gradient.rank)
        rule = OpRule([dims, [None, *dims], [None, *dims]])
        self.values[result] = self._made(aten.expand_as.default, {"self": gradient, "other": stack}, result, rule)
        return result
