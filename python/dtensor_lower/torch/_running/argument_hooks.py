"""The hooks on a step's arguments. Autograd calls each once for the whole step, where one process might not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtensor_dialect.errors import Error
from dtensor_lower.torch._recording.callbacks import line_of_function

_current_pass = torch._C._current_graph_task_id


class _UnlessAbsent:
    """A hook that is not called with None, nor in the backward pass that has `skipped` it."""

    skipped: int | None = None

    def __init__(self, hook: Callable[[Tensor], Any]) -> None:
        self.__wrapped__, self.__module__ = hook, getattr(hook, "__module__", "")

    def __call__(self, x: Tensor | None) -> Any:
        return None if x is None or self.skipped == _current_pass() else self.__wrapped__(x)


def hide_absence(x: Tensor) -> None:
    """The step has no gradient for `x`. If nothing else has one, one process would call none of its hooks."""
    for hooks in (x._backward_hooks or {}, after := x._post_accumulate_grad_hooks or {}):
        hooks.update(
            {key: _UnlessAbsent(f) for key, f in hooks.items() if _is_users(f) and type(f) is not _UnlessAbsent}
        )

    def skip(arrived: Tensor | None) -> None:
        for hook in filter(_is_users, after.values()) if arrived is None else ():
            hook.skipped = _current_pass()

    if after:
        _on_arrival(x, skip)


def expect_only(x: Tensor, gradient: Tensor | None) -> None:
    """One process calls the hooks of `x` with the term of each reentrant checkpoint. So if it has any, it must get this
    `gradient` of one checkpoint, to which no other call or loss has added. None is for a sum of several terms."""
    hooks = [*filter(_is_users, (*(x._backward_hooks or {}).values(), *(x._post_accumulate_grad_hooks or {}).values()))]

    def check(arrived: Tensor | None) -> None:
        if arrived is not gradient:
            what = "this hook would get the sum of a gradient, and not the term of each reentrant checkpoint"
            raise Error(f"{what}; pass use_reentrant=False", line_of_function(hooks[0]))

    if hooks:
        _on_arrival(x, check)


def _on_arrival(x: Tensor, function: Callable[[Tensor | None], None]) -> None:
    """Calls it with the gradient of the running pass, before the hooks of `x` get that."""

    def hook(arrived: Tensor | None) -> None:
        handle.remove()
        if _current_pass() == running:  # and not a later one, after this has failed
            function(arrived)

    running, handle, hooks = _current_pass(), x.register_hook(hook), x._backward_hooks
    hooks.update({key: hooks.pop(key) for key in list(hooks)[:-1]})


def _is_users(hook: object) -> bool:
    return not str(getattr(hook, "__module__", "")).startswith("dtensor_lower.")
