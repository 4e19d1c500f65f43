"""Reads MLIR types into the graph's tensors."""

from __future__ import annotations

import functools
import math

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.limits import MAX_ELEMENTS, MAX_RANK
from dtensor_dialect.sharding import Shape

from ...emit.local import dtype_of
from ...planners.dtypes import Dtype
from ..graph import Tensor


class Tensors:
    """Gives one `Tensor` for each type, so that tensors compare by identity."""

    def __init__(self) -> None:
        self._known: dict[ir.Type, Tensor] = {}

    def of(self, type_: ir.Type) -> Tensor:
        """Raises ValueError for a type that cannot be partitioned."""
        found = self._known.get(type_)
        if found is None:
            found = self._known[type_] = self._read(type_)
        return found

    def _read(self, type_: ir.Type) -> Tensor:
        if str(type_).endswith(".token"):
            return Tensor(type_, (), None, Dtype("token", "token", 0), lambda shape: self.of(type_))
        if not isinstance(type_, ir.RankedTensorType) or not type_.has_static_shape:
            raise ValueError(f"has the type {type_}; partitioning needs tensors with static shapes")
        if type_.rank > MAX_RANK:
            raise ValueError(f"has a tensor of rank {type_.rank}; the limit is {MAX_RANK}")
        if math.prod(max(size, 1) for size in type_.shape) > MAX_ELEMENTS:
            raise ValueError(f"has the type {type_}; the limit is {MAX_ELEMENTS} elements")
        element = type_.element_type
        return Tensor(type_, tuple(type_.shape), element, dtype_of(element), functools.partial(self._ranked, element))

    def _ranked(self, element: ir.Type, shape: Shape) -> Tensor:
        return self.of(ir.RankedTensorType.get(list(shape), element))
