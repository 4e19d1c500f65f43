"""The hooks on a step's arguments. Autograd calls each once for the whole step, where one process might not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtensor_dialect.errors import Error
from dtensor_lower.torch._recording.callbacks import line_of_function


def hide_absence(x: Tensor) -> None:
    """The step has no gradient for `x`. Its hooks would be called with None, and in one process not at all."""
    for key, hook in (x._backward_hooks or {}).items():
        if _is_users(hook) and getattr(hook, "func", None) is not _unless_absent:
            x._backward_hooks[key] = functools.update_wrapper(functools.partial(_unless_absent, hook), hook, updated=())


def expect_only(x: Tensor, gradient: Tensor | None) -> None:
    """One process calls the hooks of `x` with the term of each reentrant checkpoint. So if it has any, it must get this
    `gradient` of one checkpoint, to which no other call or loss has added. None is for a sum of several terms."""
    hooks = [*filter(_is_users, (*(x._backward_hooks or {}).values(), *(x._post_accumulate_grad_hooks or {}).values()))]
    task = torch._C._current_graph_task_id()

    def check(arrived: Tensor) -> None:
        handle.remove()
        if arrived is not gradient and task == torch._C._current_graph_task_id():
            what = "this hook would get the sum of a gradient, and not the term of each reentrant checkpoint"
            raise Error(f"{what}; pass use_reentrant=False", line_of_function(hooks[0]))

    if hooks:
        handle, listed = x.register_hook(check), x._backward_hooks
        listed.update({key: listed.pop(key) for key in list(listed)[:-1]})  # so that the check comes first


def _unless_absent(hook: Callable[[Tensor], Any], gradient: Tensor | None) -> Any:
    return None if gradient is None else hook(gradient)


def _is_users(hook: object) -> bool:
    return not str(getattr(hook, "__module__", "")).startswith("dtensor_lower.")
