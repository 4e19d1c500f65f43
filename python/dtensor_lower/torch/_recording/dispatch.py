"""Records the ATen calls that Python code makes, in place of running them.

The record has no writes. An op that works in place is recorded as the op that gives the new value, and a write through
a view gives its base a new value too:

    y = x * 2; y[:1].relu_()       ->      y = mul(x, 2); r = relu(slice(y)); y = slice_scatter(y, r)
"""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from dtensor_dialect.errors import Error
from dtensor_lower.torch._outside import Excerpt
from dtensor_lower.torch._recording.calls import Call, Form, Kernel, SourceLine, by_name, by_position, replaced
from dtensor_lower.torch._recording.decompositions import decomposition_of, out_of_place, written_back
from dtensor_lower.torch._recording.draws import Draws, is_random
from dtensor_lower.torch._recording.flags import Flags, current_flags
from dtensor_lower.torch._recording.forms import returned_by
from dtensor_lower.torch._recording.lazy import LEFT_OVER, Alias, Lazy, Whole, lazy
from dtensor_lower.torch._rules.registry import forgets_with_rules
from dtensor_lower.torch._superseded import Superseded

aten = torch.ops.aten
_TORCH, _HERE = (os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__)))
_LAYERS = os.path.join(_TORCH, "nn", "modules")
_UNKNOWN = SourceLine("<model>", 1)
_PLAIN = (torch.Tensor, torch.nn.Parameter, DTensor, Excerpt, Whole, Superseded)
_KEPT_KERNELS = 1 << 14
_KERNELS: dict[Hashable, Kernel | None] = {}
"""None for a call whose result depends on the elements of its operands."""


class Surroundings(Protocol):
    """What a recorder needs of whoever is to run the record."""

    def computed(self, recorder: Recorder, values: Sequence[int]) -> list[torch.Tensor]:
        """These values, now and whole."""

    def of_first(self, drawn: torch.Tensor) -> torch.Tensor:
        """What the first rank has drawn, if all ranks compute one batch."""


class Write(NamedTuple):
    """After so many `calls`, a tensor has got a new value."""

    calls: int
    alias: Alias
    old: int
    new: int


class Recorder(TorchDispatchMode):
    """Values are numbered from 0. `arguments` has the real tensors that the code has used, by their first value."""

    def __init__(self, surroundings: Surroundings, earlier_draws: Container[bytes] = ()) -> None:
        super().__init__()
        self.surroundings = surroundings
        self.draws = Draws(self, earlier_draws)
        self.calls: list[Call] = []
        self.sources: list[SourceLine] = []
        """Of each call."""
        self.forms: list[Form] = []
        self.arguments: dict[int, torch.Tensor] = {}
        self.aliases: dict[int, Alias] = {}
        """Of the arguments, by the `id` of the tensor."""
        self.made: list[weakref.ref[Lazy]] = []
        self.read: list[tuple[int, torch.Tensor]] = []
        """The values whose elements the code has asked for, with those."""
        self.writes: list[Write] = []
        self.constants: set[int] = set()
        """The arguments that the code itself has made."""
        self.shared_with_arrays: list[tuple[torch.Tensor, torch.Tensor, SourceLine]] = []
        """Real tensors, with the elements that they had then. The record would miss a write to the array."""
        self.assertions: list[tuple[Callable[..., None], dict[str, Any]]] = []
        """The forward ops that give nothing and may raise, with their arguments. They are called after the step."""
        self.region, self.is_backward, self.source = 0, False, _UNKNOWN
        self.flags_of_backward: Flags | None = None
        """Those around the recording of the backward pass. The real one may find others."""
        self._token, self._is_in_place = object(), False
        self._within: list[torch._ops.OpOverload] = []
        self._sources_of_nodes: dict[int, SourceLine] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if not self._within:
            self.source = self._locate()
        treat = _treatment(op)
        if treat is None or op in self._within:
            return self._recorded(op, args, kwargs)
        with self._treating(op):
            result = treat(self, op, args, kwargs or {})
        return self._recorded(op, args, kwargs) if result is NotImplemented else result

    def alias_of(self, x: torch.Tensor, device: torch.device | None = None) -> Alias:
        """A real tensor becomes an argument, which counts as being on `device`."""
        if type(x) is Lazy:
            if x.alias.owner is not self._token:
                raise self.error(LEFT_OVER)
            return x.alias
        if (alias := self.aliases.get(id(x))) is None:
            if type(x) not in _PLAIN or x.layout != torch.strided or x.is_nested:
                raise self.error(f"the model uses a {type(x).__name__} of layout {x.layout}, which cannot be sharded")
            form = Form.of(tuple(x.shape), x.stride(), x.dtype, device or x.device)
            alias = self.aliases[id(x)] = Alias(self._token, form, len(self.forms))
            self.arguments[alias.value] = x
            self.forms.append(form)
        return alias

    def argument_for(self, alias: Alias) -> torch.Tensor | None:
        """The real tensor that has this very alias."""
        return next((x for x in self.arguments.values() if self.aliases[id(x)] is alias), None)

    def address(self, x: torch.Tensor) -> int:
        """For `data_ptr`, by which code tells whether two tensors are one. It is made up unless there is memory."""
        alias = self.alias_of(x)
        real, form = self.argument_for(alias.origin), alias.origin.form
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            view = alias.view_of(torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device="meta"))
            start = 0 if real is None or isinstance(real, DTensor) else real.data_ptr()
            return (start or id(alias.origin if real is None else real) << 40) + view.storage_offset() * view.itemsize

    def value_of(self, alias: Alias) -> int:
        """A view whose base has been written to is taken again."""
        if alias.base is not None and (base := self.value_of(alias.base)) != alias.seen:
            assert alias.kernel
            alias.seen, alias.value = base, self.add(alias.kernel, (base,))
        return alias.value

    def value(self, x: torch.Tensor) -> int:
        if type(x) is Lazy:
            return self.value_of(self.alias_of(x))
        with torch._C.DisableTorchFunction():
            return self.alias_of(x).value

    def assign(self, alias: Alias, value: int) -> None:
        self.writes.append(Write(len(self.calls), alias, alias.value, value))
        alias.value = value

    def add(self, kernel: Kernel, operands: tuple[int, ...] = ()) -> int:
        """Gives the first result."""
        first, flags = len(self.forms), current_flags() if kernel.heeds_flags else None
        seen = self.region, torch.is_grad_enabled(), self._is_in_place
        self.calls.append(Call(kernel, operands, first, *seen, None if flags == self.flags_of_backward else flags))
        self.sources.append(self.source)
        self.forms += kernel.results
        return first

    def tensor(self, value: int, form: Form | None = None) -> Lazy:
        x = lazy(Alias(self._token, form or self.forms[value], value))
        self.made.append(weakref.ref(x))
        return x

    def computed(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        values = [*map(self.value, tensors)]
        with _disable_current_modes():
            found = self.surroundings.computed(self, values)
        self.read += zip(values, found)
        return found

    def run_now(self, op: torch._ops.OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        """What the op gives for the operands' real elements."""
        given, tensors = by_name(op, args, kwargs or {}), list[torch.Tensor]()
        replaced(given, torch.Tensor, tensors.append)
        real = iter(self.computed(tensors))
        args, kwargs = by_position(op, replaced(given, torch.Tensor, lambda _: next(real)))
        with torch._C._DisableTorchDispatch():
            return op(*args, **kwargs)

    def watched(self, x: torch.Tensor) -> torch.Tensor:
        with torch._C._DisableTorchDispatch():
            self.shared_with_arrays.append((x, x.clone(), self._locate()))
        return x

    def constant(self, x: torch.Tensor) -> Lazy:
        self.constants.add(value := self.value(x))
        return self.tensor(value)

    def write(self, target: torch.Tensor, new: torch.Tensor) -> None:
        alias = self.alias_of(target)
        if new.shape != alias.form.shape:
            raise NotImplementedError("it changes the shape of a tensor")
        new = new.to(alias.form.dtype)
        while alias.base is not None:
            old, alias, kernel = self.value_of(alias.base), alias.base, alias.kernel
            assert kernel
            new = self.tensor(self.value(new), Form.like(new).dense())
            new = written_back(kernel, self.tensor(old, alias.form.dense()), new)
        self.assign(alias, self.value(new))

    def error(self, message: str) -> Error:
        return Error(message, str(self._locate()))

    def _recorded(self, op: torch._ops.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        aliases: list[Alias] = []
        key = op, self._frozen(args, aliases), (*kwargs, self._frozen(kwargs.values(), aliases)) if kwargs else None
        try:
            kernel = _KERNELS[key]
        except KeyError:
            if len(_KERNELS) > _KEPT_KERNELS:
                _KERNELS.clear()
            kernel = _KERNELS[key] = self._kernel(op, by_name(op, args, kwargs or {}))
        if kernel is None:
            result = self.run_now(op, args, kwargs)
            return torch.utils._pytree.tree_map_only(torch.Tensor, self.constant, result)
        operands = tuple([alias.value if alias.base is None else self.value_of(alias) for alias in aliases])
        first = self.add(kernel, operands)
        if not kernel.gives_one:
            values = iter(range(first, len(self.forms)))
            returned = [form and self.tensor(next(values)) for form in kernel.returned]
            return self._with_numbers(kernel, returned)
        x = self.tensor(first)
        if kernel.is_view:
            x.alias.base, x.alias.kernel, x.alias.seen = aliases[0], kernel, operands[0]
        return x

    def _with_numbers(self, kernel: Kernel, returned: list[Any]) -> Any:
        """Attention kernels also return the lengths of their sequences."""
        assert kernel.op
        if "attention" in kernel.name:
            lengths = {"max_q": kernel.operands[0].shape[2], "max_k": kernel.operands[1].shape[2]}
            returned = [lengths.get(one.name, x) for one, x in zip(kernel.op._schema.returns, returned)]
        return (
            tuple(returned) if len(kernel.op._schema.returns) > 1 else returned if kernel.op._schema.returns else None
        )

    def _frozen(self, parts: Any, aliases: list[Alias]) -> tuple[Hashable, ...]:
        """For a key. `aliases` gets those of the tensors. 1, 1.0 and True differ, and so do 0.0 and -0.0."""
        frozen: list[Hashable] = []
        for part in parts:
            kind = type(part)
            if kind is int or part is None:
                frozen.append(part)
            elif kind is list or kind is tuple:
                frozen.append(self._frozen(part, aliases))
            elif isinstance(part, torch.Tensor):
                aliases.append(alias := self.alias_of(part))
                frozen.append(alias.form)
            else:
                frozen.append(repr(part))
        return tuple(frozen)

    def _kernel(self, op: torch._ops.OpOverload, given: dict[str, Any]) -> Kernel | None:
        given = replaced(given, torch.Tensor, lambda x: self.alias_of(x).form)
        try:
            with torch._C.DisableTorchFunction():
                kernel = Kernel(op, given, returned_by(op, given))
        except (DataDependentOutputException, DynamicOutputShapeException):
            return None
        except NotImplementedError as error:
            raise self.error(f"{op} cannot be sharded: {error}") from None
        return None if kernel.gives_one and not kernel.results else kernel

    @contextlib.contextmanager
    def _treating(self, op: torch._ops.OpOverload) -> Iterator[None]:
        """The ops that stand for this one are recorded. It may be among them."""
        self._within.append(op)
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            with torch._C.DisableTorchFunction():
                yield
        except NotImplementedError as error:
            raise self.error(f"{op} cannot be sharded: {error}") from None
        finally:
            torch._C._pop_torch_dispatch_stack(None)
            self._within.pop()

    def _in_place(self, op: torch._ops.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        functional, names = out_of_place(op)
        given, self._is_in_place = by_name(op, args, kwargs), True
        try:
            inputs, options = by_position(functional, {k: v for k, v in given.items() if k == "self" or k not in names})
            new = functional(*inputs, **options)
            for name, result in zip(names, new if isinstance(new, tuple) else [new]):
                pairs = zip(given[name], result) if isinstance(result, list) else [(given[name], result)]
                for target, x in pairs:
                    (self._view_in_place if torch.Tag.inplace_view in op.tags else self.write)(target, x)
        finally:
            self._is_in_place = False
        returned = tuple(given[name] for name in names)[: len(op._schema.returns)]
        return returned if returned[1:] else next(iter(returned), None)

    def _view_in_place(self, target: torch.Tensor, view: torch.Tensor) -> None:
        if type(target) is not Lazy:
            raise NotImplementedError("it changes the shape of a tensor that the step did not make")
        target.alias = self.alias_of(view)
        with torch._C._DisableTorchDispatch(), torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            aten.as_strided_.default(target, target.alias.form.shape, target.alias.form.strides, 0)

    def source_of(self, node: Any) -> SourceLine:
        """The model's line that made an autograd node."""
        return self._sources_of_nodes.get(node._sequence_nr(), self.source)

    def _locate(self) -> SourceLine:
        """The model's line that is running. For a backward op, the one that made its autograd node."""
        if self.is_backward and (node := torch._C._current_autograd_node()) is not None:
            return self.source_of(node)
        found = innermost_line()
        self._sources_of_nodes.setdefault(torch.autograd._get_sequence_nr() - 1, found)
        return found


Treatment = Callable[[Recorder, Any, tuple[Any, ...], dict[str, Any]], Any]


@forgets_with_rules
@functools.cache
def _treatment(op: torch._ops.OpOverload) -> Treatment | None:
    """What is done with a call of this op, unless it is recorded as it is."""
    if op.namespace in ("prim", "profiler"):
        return _untouched
    if "c10d" in op.namespace:
        return _refuse_collective
    if op is aten._local_scalar_dense.default:
        return Recorder.run_now
    if op is aten.lift_fresh.default:  # as in `torch.tensor` and `torch.from_numpy`
        return _lift
    if op._opname in ("_assert_async", "_linalg_check_errors"):
        return _assert
    if is_random(op):
        return lambda recorder, op, args, kwargs: recorder.draws.draw(op, by_name(op, args, kwargs))
    if decompose := decomposition_of(op):
        return lambda recorder, op, args, kwargs: decompose(*args, **kwargs)
    return Recorder._in_place if op._schema.is_mutable else None


def _untouched(recorder: Recorder, op: torch._ops.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with torch._C._DisableTorchDispatch():
        return op(*args, **kwargs)


def _lift(recorder: Recorder, op: torch._ops.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    recorder.constants.add(recorder.value(*args))
    return aten.alias.default(recorder.watched(*args))


def _assert(recorder: Recorder, op: torch._ops.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """It waits until the step has run, unless the model may catch what it raises."""
    if recorder.is_backward:
        return
    if any(is_users(frame) and _is_in_a_try(frame) for frame in _frames_of_the_model()):
        recorder.run_now(op, args, kwargs)
    else:
        recorder.assertions.append((op, replaced(by_name(op, args, kwargs), torch.Tensor, torch.clone)))


def _refuse_collective(*_: Any) -> None:
    raise NotImplementedError("the plan makes all collectives; call this one outside the model")


def is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith((_TORCH, _HERE, contextlib.__file__))


def _frames_of_the_model() -> Iterator[FrameType]:
    """From the innermost to where the model was called."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_qualname != "Capturer.capture":
        yield frame
        frame = frame.f_back


def innermost_line() -> SourceLine:
    """Of the user's code, or else of a stock layer."""
    in_layer = None
    for frame in _frames_of_the_model():
        if is_users(frame):
            return SourceLine(frame.f_code.co_filename, frame.f_lineno)
        if in_layer is None and frame.f_code.co_filename.startswith(_LAYERS):
            in_layer = SourceLine(frame.f_code.co_filename, frame.f_lineno)
    return in_layer or _UNKNOWN


def _is_in_a_try(frame: FrameType) -> bool:
    """Of a function that has an `except` clause, since `with` and `finally` have handlers too."""
    code: Any = dis.Bytecode(frame.f_code)
    is_covered = any(entry.start <= frame.f_lasti < entry.end for entry in code.exception_entries)
    names = [instruction.opname for instruction in code] if is_covered else []
    return "CHECK_EXC_MATCH" in names or ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)
