"""Records the ATen calls that Python code makes on fake tensors.

`make_fx` does the same, but takes several times as long, and cannot tell which line a backward op belongs to.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from dtensor_dialect.errors import Error
from dtensor_lower.torch._calls import (
    AtenCall,
    AtenValue,
    SourceLine,
    by_name,
    by_position,
    name_of,
    parts_of,
    replaced,
)
from dtensor_lower.torch._decompositions import decomposition_of
from dtensor_lower.torch._random import Draws, is_never_true

aten = torch.ops.aten
_TORCH, _HERE = (os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
_LAYERS = os.path.join(_TORCH, "nn", "modules")
_UNKNOWN = SourceLine("<model>", 1)


class Recorder(TorchDispatchMode):
    """Enter it inside a `FakeTensorMode`."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[AtenCall] = []
        self.constants: dict[AtenValue, torch.Tensor] = {}
        """The real tensors that the code used, beside its arguments."""
        self.is_functional, self.is_backward, self._is_paused = True, False, False
        self.seed = self.argument((), torch.int64, torch.device("cpu"))
        self._draws = Draws(self.seed)
        self._source: SourceLine | None = None
        self._sources: dict[int, SourceLine] = {}
        self._decomposing: list[torch._ops.OpOverload] = []
        self._stand_ins: dict[torch.Tensor, torch.Tensor] = {}
        self._written: set[torch.UntypedStorage] = set()

    def argument(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        with self._paused():
            tensor = torch.empty(shape, dtype=dtype, device=device)
        tensor.recorded_as = AtenValue.of(tensor)
        return tensor

    def value_of(self, tensor: torch.Tensor) -> AtenValue:
        return self._faked(tensor).recorded_as

    def was_written(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._written

    def replay(self, calls: Sequence[AtenCall], tensors: dict[AtenValue, torch.Tensor]) -> None:
        """Makes the calls again. `tensors` has those of the arguments, and gets those of all other values."""
        for call in calls:
            self._source, self.is_backward = call.source, call.is_backward
            args, kwargs = by_position(call.op, replaced(call.given, AtenValue, tensors.__getitem__))
            pairs = zip(call.returned, _listed(call.op(*args, **kwargs)))
            tensors.update((value, tensor) for value, tensor in pairs if value is not None)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused or op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:  # `torch.tensor(...)`, whose value the fake tensor may remember
            return self._record(aten.clone.default, {"self": args[0]}, op(*args))
        given = by_name(op, args, kwargs)
        if op is aten._local_scalar_dense.default and is_never_true(self.value_of(args[0])):
            return False
        if op not in self._decomposing and (result := self._decomposed(op, given)) is not NotImplemented:
            return result
        args, kwargs = by_position(op, given := replaced(given, torch.Tensor, self._faked))
        try:
            result = op(*args, **kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            what = "reads a tensor's value" if name_of(op) == "_local_scalar_dense" else f"calls {op}"
            advice = "so its control flow or its shapes depend on data, and one plan cannot serve all batches"
            raise self._error(f"the model {what}, {advice}") from None
        if op._schema.is_mutable:
            self._note_writes(op, given)
        return self._record(op, given, result)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _decomposed(self, op: torch._ops.OpOverload, given: dict[str, Any]) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in op.tags and self._draws.replaces(op, given)
        decompose = decomposition_of(op)
        if not is_random and decompose is None:
            return NotImplemented
        self._decomposing.append(op)
        try:
            with self:
                args, kwargs = by_position(op, given)
                return decompose(*args, **kwargs) if decompose and not is_random else self._draws.draw(op, given)
        except NotImplementedError as error:
            raise self._error(f"{op} cannot be sharded: {error}") from None
        finally:
            self._decomposing.pop()

    def _record(self, op: torch._ops.OpOverload, given: dict[str, Any], result: Any) -> Any:
        call = AtenCall(op, replaced(given, torch.Tensor, self.value_of), [], self._locate(), self.is_backward)
        for part in _listed(result):
            call.returned.append(AtenValue.of(part, call) if isinstance(part, torch.Tensor) else None)
            if isinstance(part, torch.Tensor):
                part.recorded_as = call.returned[-1]
        if call.results or op._schema.is_mutable:
            self.calls.append(call)
        return result

    def _faked(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, FakeTensor) and hasattr(tensor, "recorded_as"):
            return tensor
        if tensor not in self._stand_ins:
            if tensor.requires_grad or tensor.is_meta or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
                what = f"a {type(tensor).__name__} of shape {list(tensor.shape)}"
                raise self._error(f"the model uses {what} that is not one of its parameters, buffers or inputs")
            self._stand_ins[tensor] = self.argument(tensor.shape, tensor.dtype, tensor.device)
            self.constants[self._stand_ins[tensor].recorded_as] = tensor
        return self._stand_ins[tensor]

    def _note_writes(self, op: torch._ops.OpOverload, given: dict[str, Any]) -> None:
        self.is_functional = False
        names = [argument.name for argument in op._schema.arguments if argument.is_write]
        for tensor in parts_of({name: given.get(name) for name in names}):
            if tensor is not None:
                self._written.add(tensor.untyped_storage())
        if any(map(self.was_written, self._stand_ins.values())):
            raise self._error(f"{op} writes to a tensor that the model does not own; register it as a buffer")

    def _error(self, message: str) -> Error:
        return Error(message, str(self._locate()))

    def _locate(self) -> SourceLine:
        """The model's line that is running. For a backward op, the one that made its autograd node."""
        if self._source:
            return self._source
        if (node := torch._C._current_autograd_node()) is not None:
            return self._sources.get(node._sequence_nr(), _UNKNOWN)
        found = _innermost_line(sys._getframe())
        self._sources.setdefault(torch.autograd._get_sequence_nr() - 1, found)
        return found


def _innermost_line(frame: FrameType | None) -> SourceLine:
    """Of the user's code, or else of a stock layer. The search ends where the trace calls the model."""
    in_layer = None
    while frame and frame.f_code.co_filename != os.path.join(_HERE, "_trace.py"):
        file = frame.f_code.co_filename
        if not file.startswith((_TORCH, _HERE)):
            return SourceLine(file, frame.f_lineno)
        if in_layer is None and file.startswith(_LAYERS):
            in_layer = SourceLine(file, frame.f_lineno)
        frame = frame.f_back
    return in_layer or _UNKNOWN


def _listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, list | tuple) else (result,)
