"""An op's attributes as plain Python data, which is all that rules see of them.

What else they ask of an op stands beside these, under names that start with `$`:

    $is_splat, $splat    whether one real number fills a constant, and which
    $table               all elements of another constant, if NumPy has their type and they are not too many
    $literal             a text that is equal for equal constants
    $has_tuples          whether a call has tuples among its operands or results
    $regions             an outline of scalar regions, if the node's `reducers` do not say all about them
    $selector            whether a `select_and_scatter` picks the "Max" or the "Min"
    $ascends             whether a sort only compares the integers of its first operand, and puts the least first
    $overwrites          whether a scatter's combiner gives the update
    $order_decides       whether the order of a reduce's terms decides its result
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dtensor_dialect._jaxlib import ir

from ...analysis.attributes import plain
from ..rules.known import MAX_ELEMENTS
from .scalar_regions import ascends, literal, order_decides, outline, overwrites, read_selector

_CONSTANTS = ("stablehlo.constant", "sdy.constant", "arith.constant")
_NUMPY_TYPES = {"i1", "f16", "f32", "f64", *(f"{kind}{bits}" for kind in ("i", "ui") for bits in (8, 16, 32, 64))}
_MOST_SPELLED = 64
"""A constant with more elements gets a number in place of its text."""


class AttributeDecoder:
    """Converts each different attribute of a module once."""

    def __init__(self) -> None:
        self._known: dict[ir.Attribute, Any] = {}
        self._constants: dict[ir.Attribute, dict[str, Any]] = {}
        self._numbered = 0

    def decode(self, op: ir.Operation, name: str) -> dict[str, Any]:
        attributes, known, found = op.attributes, self._known, dict[str, Any]()
        for key in attributes if len(attributes) else ():
            try:
                attr = attributes[key]
            except TypeError:  # The bindings cannot hand out dense complex numbers.
                found |= {"$is_splat": False, "$literal": literal(op)} if name in _CONSTANTS else {key: literal(op)}
                continue
            if key == "value" and name in _CONSTANTS:
                found |= self._constants.get(attr) or self._constants.setdefault(attr, self._constant(attr))
            else:
                found[key] = known.get(attr) or plain(attr, known)
        if name == "stablehlo.custom_call":
            found["$has_tuples"] = any(isinstance(x.type, ir.TupleType) for x in (*op.operands, *op.results))
        return found

    def _constant(self, attr: ir.Attribute) -> dict[str, Any]:
        is_dense = isinstance(attr, ir.DenseElementsAttr)
        if is_dense and attr.is_splat:
            return {"$is_splat": True, "$splat": attr.get_splat_value().value, "$literal": str(attr)}
        count = math.prod(attr.type.shape) if is_dense else 0
        self._numbered += count > _MOST_SPELLED
        found = {"$is_splat": False, "$literal": f"constant {self._numbered}" if count > _MOST_SPELLED else str(attr)}
        if 0 < count <= MAX_ELEMENTS and str(attr.type.element_type) in _NUMPY_TYPES:
            found["$table"] = np.array(attr)
        return found


def region_facts(op: ir.Operation, reducers: tuple[str | None, ...]) -> dict[str, Any]:
    """Of an op whose scalar regions `read_combiners` has made self-contained, and has found to be `reducers`."""
    if op.name == "stablehlo.select_and_scatter":
        return {"$regions": outline(op), "$selector": read_selector(op)}
    if reducers and all(reducers):
        return {}
    found: dict[str, Any] = {"$regions": outline(op)}
    if op.name == "stablehlo.scatter":
        found["$overwrites"] = overwrites(op)
    elif op.name == "stablehlo.sort":
        found["$ascends"] = ascends(op)
    elif op.name == "stablehlo.reduce":
        found["$order_decides"] = order_decides(op)
    return found
