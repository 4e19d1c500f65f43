"""Takes the tensors out of any Python object, and puts others in their place."""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dtensor_dialect.errors import Error

_SHARED = (type, types.FunctionType, types.ModuleType, torch.nn.Module, torch.Generator)


class Structure(NamedTuple):
    """An object without its tensors. Two are equal if their objects differ only in their tensors.

    Pickling knows how to take apart dataclasses, caches and containers of any kind. These bytes never leave the
    process, and classes, functions and modules are not pickled at all: `shared` refers to them.
    """

    pickled: bytes
    shared: tuple[Any, ...]

    def filled(self, tensors: Sequence[torch.Tensor]) -> Any:
        sources = {"tensor": tensors, "shared": self.shared}

        class Filler(pickle.Unpickler):
            def persistent_load(self, reference: tuple[str, int]) -> Any:
                return sources[reference[0]][reference[1]]

        return Filler(io.BytesIO(self.pickled)).load()


class _Emptier(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # or the bytes would depend on which equal strings are one object
        self.tensors: list[torch.Tensor] = []
        self.shared: list[Any] = []

    def persistent_id(self, part: Any) -> tuple[str, int] | None:
        if isinstance(part, torch.Tensor):
            self.tensors.append(part)
            return "tensor", len(self.tensors) - 1
        if isinstance(part, _SHARED):
            self.shared.append(part)
            return "shared", len(self.shared) - 1
        return None


def flatten(whole: Any, what: str) -> tuple[list[torch.Tensor], Structure]:
    """`what` names the object in errors."""
    emptier = _Emptier(file := io.BytesIO())
    try:
        emptier.dump(whole)
    except (TypeError, ValueError, RecursionError, pickle.PicklingError) as error:
        raise Error(f"cannot find the tensors in {what}: {error}") from None
    return emptier.tensors, Structure(file.getvalue(), tuple(emptier.shared))
