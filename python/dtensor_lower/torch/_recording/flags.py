"""The flags of `torch.backends`, such as TF32. A model may set them for a few lines, and its kernels run later."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

Flags = tuple[Any, ...]
_SWITCHES = """cudnn_enabled cudnn_benchmark cudnn_deterministic mkldnn_enabled mkldnn_deterministic
    cublas_allow_fp16_accumulation cublas_allow_fp16_reduced_precision_reduction
    cublas_allow_bf16_reduced_precision_reduction"""
_ACCESSORS = [
    *((f"_get_{name}", f"_set_{name}", ()) for name in _SWITCHES.split()),
    *(
        ("_get_fp32_precision_getter", "_set_fp32_precision_setter", (backend, op))
        for backend in ("cuda", "mkldnn")
        for op in ("matmul", "conv")
    ),
]
"""The names of each flag's two functions in `torch._C`, and their first arguments."""


def current_flags() -> Flags:
    return tuple([getattr(torch._C, get)(*which) for get, _, which in _ACCESSORS])


def with_flags(flags: Flags, function: Callable[..., Any], *operands: torch.Tensor) -> Any:
    if (before := current_flags()) == flags:
        return function(*operands)
    _change(before, flags)
    try:
        return function(*operands)
    finally:
        _change(flags, before)


def _change(before: Flags, after: Flags) -> None:
    for (_, put, which), old, new in zip(_ACCESSORS, before, after):
        if new != old:
            getattr(torch._C, put)(*which, *(new if isinstance(new, tuple) else [new]))


@contextlib.contextmanager
def without_libraries() -> Iterator[None]:
    """cuDNN and oneDNN run whole layers as one kernel, which has no rule. So they are off, though not for Python."""
    with contextlib.ExitStack() as stack:
        enabled = dict[str, bool]()
        for name in ("cudnn", "mkldnn"):
            flag = vars(type(getattr(torch.backends, name)))["enabled"]
            enabled[name] = flag.getter()
            get, put = functools.partial(enabled.get, name), functools.partial(enabled.__setitem__, name)
            stack.callback(lambda really, seen: really(seen()), flag.setter, get)
            flag.setter(False)
            stack.enter_context(mock.patch.dict(vars(flag), getter=get, setter=put))
            stack.enter_context(mock.patch.object(torch._C, f"_get_{name}_enabled", get))
            stack.enter_context(mock.patch.object(torch._C, f"_set_{name}_enabled", put))
        stack.enter_context(mock.patch.object(torch.backends.cudnn.m, "is_acceptable", lambda tensor: False))
        yield
