"""The model's Python code in the backward pass: its hooks, and the `backward` of its autograd functions.

The backward pass is recorded with the forward call, which is too early for that code. So each call of it is recorded
as one op, which calls back when the real backward pass gets there:

    y.register_hook(clip)      ->      token, clipped = hook(gradient_of_y)

The tokens add up to the gradient of a made-up argument, so that no such op is dropped as dead.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from dtensor_dialect.errors import Error
from dtensor_lower.torch._recording.calls import Form, own_kernel
from dtensor_lower.torch._recording.dispatch import Recorder
from dtensor_lower.torch._recording.lazy import IS_RECORDING, Lazy, twin
from dtensor_lower.torch._recording.program import FUNCTION, HOOK
from dtensor_lower.torch._recording.reach import Reach
from dtensor_lower.torch._recording.reruns import Reruns
from dtensor_lower.torch._structure import with_inputs

_OPERAND = torch.empty(0, device="cpu")
"""Keeps the place of a tensor that the backward pass computes."""
_TOKEN = Form.like(torch.empty((), dtype=torch.float32, device="cpu"))
_OF_CHECKPOINTS = {"backward", "set_rng_state", "fork_rng"}
"""A function that names one of these runs a part of the model again. That must be recorded, with the same draws."""


class Callback(NamedTuple):
    """`function` takes the op's operands, and gives its results after the token. None stands for no gradient."""

    function: Callable[..., Sequence[Tensor | None]]
    line: str
    reach: Reach


class Callbacks:
    """Those of one step, `listed` by the numbers that their ops have."""

    def __init__(self, recorder: Recorder, reruns: Reruns) -> None:
        self._reruns, self._recorder, self._tokens = reruns, recorder, list[int]()
        self.listed: list[Callback] = []
        self.finished: list[int] = []
        """The `id` of each argument whose gradient the backward pass has got to."""
        self._tensor_hooks: list[tuple[Any, int]] = []

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Meanwhile the hooks of modules and the autograd functions are recorded, and not called."""

        def changed(owner: type, name: str, change: Callable[[Any], Any]) -> Any:
            stock = getattr(owner, name)
            return mock.patch.object(owner, name, lambda x: change(stock(x)) if IS_RECORDING.get() else stock(x))

        def deferred(hooks: list[Any]) -> list[Any]:
            return [functools.partial(self._record_hook, hook, line_of_function(hook)) for hook in hooks]

        with (
            changed(torch.nn.Module, "_get_backward_hooks", lambda both: tuple(map(deferred, both))),
            changed(torch.nn.Module, "_get_backward_pre_hooks", deferred),
            changed(BackwardCFunction, "_get_user_fn", lambda own: functools.partial(self._record_function, own)),
        ):
            try:
                yield
            finally:  # A callback asks such a dictionary whether its hook is still there, and must not keep the step.
                for hooks, key in self._tensor_hooks:
                    hooks.update({key: None} if key in hooks else {})

    def register_hook(self, x: Lazy, hook: Callable[[Tensor], Tensor | None]) -> Any:
        def unless_removed(gradient: Tensor) -> Tensor | None:
            return hook(gradient) if handle.id in hooks else None

        deferred = functools.partial(self._record_hook, self._reruns.hook(unless_removed), line_of_function(hook))
        deferred.version = x._version  # type: ignore[attr-defined]
        handle, hooks = x.register_hook(deferred), x._backward_hooks
        self._tensor_hooks.append((hooks, handle.id))
        return handle

    def take_hooks(self, x: Lazy) -> list[Callable[[Tensor], Tensor | None]]:
        """Off an output, so that the real one can have them. The caller's gradient must pass them too."""
        hooks = x._backward_hooks or {}
        taken = {key: hook.args[0] for key, hook in hooks.items() if getattr(hook, "version", None) == x._version}
        hooks.update(dict.fromkeys(taken, lambda gradient: None))
        return list(taken.values())

    def as_gradient(self) -> dict[int, int]:
        """The made-up argument, and the sum of the tokens."""
        if not self._tokens:
            return {}
        recorder = self._recorder
        with _disable_current_modes():
            argument = torch.zeros((), dtype=_TOKEN.dtype, device=_TOKEN.device, requires_grad=True)
        total = functools.reduce(torch.add, map(recorder.tensor, self._tokens))
        return {recorder.alias_of(argument).value: total.alias.value}

    def _record_hook(self, hook: Callable[..., Any], line: str, *args: Any) -> Any:
        """A hook may replace its first argument, or the one after its module."""
        if not self._recorder.is_backward:  # The model takes a gradient itself, and this is the time for that.
            return hook(*args)
        at = int(isinstance(args[0], torch.nn.Module))

        def call(*args: Any) -> list[Any]:
            new = hook(*args)
            return tree_leaves(args[at] if new is None else new)

        old, structure = tree_flatten(args[at])
        forms = [None if x is None else Form.like(x).dense() for x in old]
        return tree_unflatten(self._record(HOOK, call, line, args, {}, forms), structure)

    def _record_function(self, backward: Callable[..., Any], node: Any, *gradients: Any) -> Any:
        if not self._recorder.is_backward:
            return backward(node, *gradients)
        context = vars(node) | {"saved_tensors": node.saved_tensors, "needs_input_grad": node.needs_input_grad}

        call = functools.partial(_call_backward, backward)
        if _is_planned(node):
            context["saved_tensors"] = tuple(map(twin, context["saved_tensors"]))
            function = functools.partial(call, *gradients, **context)
            return tuple(self._reruns.tried(function, self._recorder.source_of(node), (backward, context), gradients))
        device = next((x.device for x in tree_leaves(gradients) if x is not None), _TOKEN.device)
        inputs = (earlier._input_metadata[at] for earlier, at in node.next_functions if earlier)
        of_inputs = (Form(tuple(x.shape), (), x.dtype, device).dense() for x in inputs)
        forms = [next(of_inputs) if is_needed else None for is_needed in node.needs_input_grad]
        return tuple(self._record(FUNCTION, call, line_of_function(backward), gradients, context, forms))

    def _record(
        self, name: str, call: Callable[..., list[Any]], line: str, args: Any, kwargs: Any, forms: list[Form | None]
    ) -> list[Lazy | None]:
        """`call` gives a tensor for each of the `forms`."""
        recorder, operands, finished, count = self._recorder, list[int](), self.finished, len(self.finished)

        def kept(x: Tensor) -> Tensor:
            if type(x) is not Lazy:
                return x
            if (real := recorder.argument_for(x.alias)) is not None:
                return real
            operands.append(recorder.value_of(x.alias))
            return _OPERAND

        args, kwargs = with_inputs(args, kwargs, kept)

        def function(*tensors: Tensor) -> list[Tensor | None]:
            remaining = iter(tensors)
            own_args, own_kwargs = with_inputs(args, kwargs, lambda x: next(remaining) if x is _OPERAND else x)
            with _WithoutGradients(finished[:count], line):
                found = call(*own_args, **own_kwargs)
            if len(found) < len(forms):
                raise RuntimeError(f"the function at {line} gives {len(found)} gradients; expected {len(forms)}")
            return [x if x is None else _fitted(x, form) for x, form in zip(found, forms) if form]

        given = {"operands": tuple(recorder.forms[x].dense() for x in operands), "number": len(self.listed)}
        self._tokens.append(recorder.add(own_kernel(name, _TOKEN, *filter(None, forms), **given), tuple(operands)))
        self.listed.append(Callback(function, line, self._reruns.reach()))
        self._reruns.callbacks += 1
        values = iter(range(self._tokens[-1] + 1, len(recorder.forms)))
        return [recorder.tensor(next(values)) if form else None for form in forms]


class _WithoutGradients(TorchFunctionMode):
    """One process would have set the `grad` of these tensors by now. The step sets all at its end."""

    def __init__(self, finished: list[int], line: str) -> None:
        super().__init__()
        self._finished, self._line = finished, line

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.grad.__get__ and id(args[0]) in self._finished:
            advice = "use the parameter's register_post_accumulate_grad_hook"
            raise Error(f"this code reads a `grad` that is set only when the backward pass ends; {advice}", self._line)
        return func(*args, **kwargs or {})


def _call_backward(backward: Callable[..., Any], /, *gradients: Any, **context: Any) -> list[Any]:
    found = backward(types.SimpleNamespace(**context), *gradients)
    return list(found) if isinstance(found, tuple) else [found]


def _is_planned(node: Any) -> bool:
    """Whether the ops of an autograd function's `backward` are in the step's plan. Those of PyTorch's own are."""
    names = getattr(getattr(inspect.unwrap(node._forward_cls.backward), "__code__", None), "co_names", ())
    return node._forward_cls.__module__.startswith("torch.") or not _OF_CHECKPOINTS.isdisjoint(names)


def _fitted(gradient: Tensor, form: Form) -> Tensor:
    """As autograd treats one of another shape or type."""
    return (gradient if gradient.shape == form.shape else gradient.sum_to_size(form.shape)).to(form.device, form.dtype)


def line_of_function(function: Any) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "<model>"
