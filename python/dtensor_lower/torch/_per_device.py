"""Reads a per-device module as one rank's FX graph. Whatever follows from the rank's position is computed now."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import fx

import dtensor_lower
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import op_error
from dtensor_dialect.reader import KINDS, CollectiveReader
from dtensor_lower.torch._calls import DRAW, by_position, name_of, replaced
from dtensor_lower.torch._collectives import RankCollective
from dtensor_lower.torch._hlo import ELEMENTS
from dtensor_lower.torch._kernels import AtenKernel, Operand
from dtensor_lower.torch._local_ops import FIRST_NUMBER, LOCAL_OPS, LocalOp
from dtensor_lower.torch._ranks import Group
from dtensor_passes.analysis.traffic import entry_of
from dtensor_passes.spmd.read.op_attributes import OpAttributes

_DTYPES = {element: dtype for dtype, element in ELEMENTS.items()}
Local: TypeAlias = torch.Tensor | fx.Proxy
"""A scalar or a vector that is known now, or a value of the graph."""


def exchanged(x: torch.Tensor) -> torch.Tensor:
    """Stands for the collective in its node's `meta["exchange"]`, until the graph is scheduled."""
    raise NotImplementedError


def with_dense_rows(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


class RankReader:
    """`constants` holds the tensors that the graph's `get_attr` nodes name."""

    def __init__(
        self,
        kernels: Sequence[AtenKernel],
        position: int,
        device: torch.device,
        group_of: Callable[[Sequence[int]], Group],
    ) -> None:
        self.graph, self.constants = fx.Graph(), torch.nn.Module()
        self._kernels, self._position, self._device, self._group_of = kernels, position, device, group_of
        self._tracer, self._collectives = fx.proxy.GraphAppendingTracer(self.graph), CollectiveReader()
        self._attributes: dict[ir.Attribute, Any] = {}
        self._stored: dict[tuple[torch.Tensor, torch.device], fx.Proxy] = {}

    def read(self, text: str) -> tuple[list[fx.Proxy], list[fx.Proxy]]:
        """Gives the arguments and the results."""
        module = dtensor_lower.parse(text)
        block = entry_of(module).regions[0].blocks[0]
        arguments = [fx.Proxy(self.graph.placeholder(f"arg{i}"), self._tracer) for i in range(len(block.arguments))]
        values: dict[ir.AtenValue, Local] = dict(zip(block.arguments, arguments))
        *ops, last = (view.operation for view in block)
        for op in ops:
            values.update(zip(op.results, self._results(op, [values[x] for x in op.operands]), strict=True))
        return arguments, [self._in_graph(values[x]) for x in last.operands]

    def _results(self, op: ir.Operation, operands: list[Local]) -> Sequence[Local]:
        name = op.name.removeprefix("stablehlo.")
        if name == "custom_call":
            kernel = self._kernels[op.attributes["kernel"].value]
            return self._kernel(kernel.resized([x.type.shape for x in (*op.operands, *op.results)]), operands)
        if op.name in KINDS:
            return [self._collective(op, *operands)]
        shape, dtype = op.result.type.shape, _dtype_of(op.result)
        if name == "constant":
            return [_constant(op, dtype).expand(shape)]
        if name not in LOCAL_OPS:
            raise op_error(op, "has no counterpart in PyTorch")
        if len(shape) > 1 or any(isinstance(x, fx.Proxy) for x in operands):
            tensors = FIRST_NUMBER.get(name, len(operands))
            operands[:tensors] = map(self._in_graph, operands[:tensors])
        shapes = [x.type.shape for x in op.operands]
        return [LOCAL_OPS[name](LocalOp(OpAttributes(op, self._attributes), shapes, shape, dtype), *operands)]

    def _kernel(self, kernel: AtenKernel, operands: list[Local]) -> list[Local]:
        remaining = iter(operands)
        device = torch.device("cpu") if name_of(kernel.op) == DRAW else None  # a draw reads its operands

        def take(operand: Operand) -> fx.Proxy:
            x = self._in_graph(next(remaining), device)
            if operand.is_contiguous:
                return x.contiguous()
            return (
                self._tracer.create_proxy("call_function", with_dense_rows, (x,), {}) if operand.has_dense_rows else x
            )

        args, kwargs = by_position(kernel.op, replaced(kernel.given, Operand, take))
        result, returns = self._tracer.create_proxy("call_function", kernel.op, args, kwargs), kernel.op._schema.returns
        if len(returns) == 1 and isinstance(returns[0].type, torch.TensorType):
            return [result]
        result.node.meta["is_tuple"] = True
        return [result[index] for index in kernel.used]

    def _collective(self, op: ir.Operation, x: Local | None = None) -> Local:
        collective = self._collectives.read(op)
        if x is None:
            return torch.tensor(self._position, dtype=torch.int32, device="cpu")
        groups, member = collective.groups, int(collective.groups.ranks[self._position])
        if collective.kind == "all_scatter":
            ((dim, _),) = collective.split
            return x.narrow(dim, member * op.result.type.shape[dim], op.result.type.shape[dim])
        group = self._group_of(groups.table[groups.rows[self._position]].tolist())
        result = self._tracer.create_proxy("call_function", exchanged, (self._in_graph(x),), {})
        result.node.meta["exchange"] = RankCollective(
            collective, group, member, tuple(op.operands[0].type.shape), _dtype_of(op.result)
        )
        return result

    def _in_graph(self, x: Local, device: torch.device | None = None) -> fx.Proxy:
        if isinstance(x, fx.Proxy):
            return x
        if (key := (x, device or self._device)) not in self._stored:
            self.constants.register_buffer(name := f"constant{len(self._stored)}", x.to(key[1]))
            self._stored[key] = fx.Proxy(self.graph.get_attr(name), self._tracer)
        return self._stored[key]


def _dtype_of(value: ir.AtenValue) -> torch.dtype:
    return _DTYPES[str(value.type.element_type)]


def _constant(op: ir.Operation, dtype: torch.dtype) -> torch.Tensor:
    """A splat, or a table of integers."""
    value = op.attributes["value"]
    return torch.tensor(value.get_splat_value().value if value.is_splat else list(value), dtype=dtype, device="cpu")
