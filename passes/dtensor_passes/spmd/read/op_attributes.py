"""An op's attributes as plain Python data, which is all that rules see of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import describe_location

from ...analysis.attributes import plain
from .scalar_regions import ascends, literal, order_decides, outline, overwrites, read_selector


def _splat(op: ir.Operation) -> int | float | None:
    if isinstance(op.result.type.element_type, ir.ComplexType):  # The bindings cannot hand out its attribute.
        return None
    attr = op.attributes["value"]
    return attr.get_splat_value().value if isinstance(attr, ir.DenseElementsAttr) and attr.is_splat else None


def _table(op: ir.Operation) -> np.ndarray | None:
    """The elements of a constant whose type NumPy has."""
    return np.array(attr) if isinstance(attr := op.attributes["value"], ir.DenseElementsAttr) else None


_DERIVED: dict[str, Callable[[ir.Operation], Any]] = {
    "splat": _splat,
    "table": _table,
    "literal": literal,
    "is_splat": lambda op: _splat(op) is not None,
    "location": lambda op: describe_location(op.location),
    "selector": read_selector,
    "ascends": ascends,
    "overwrites": overwrites,
    "order_decides": order_decides,
    "regions": outline,
    "has_tuples": lambda op: any(isinstance(x.type, ir.TupleType) for x in (*op.operands, *op.results)),
}
"""What else rules ask of an op, each under its name after a `$`: the one real number that fills a constant, all its
elements, its text, where the op is, whether a `select_and_scatter` picks the "Max" or the "Min", whether a sort
ascends, whether a scatter overwrites, whether the order of a reduce's terms decides its result, an outline of its
scalar regions, and whether a call has tuples."""


class OpAttributes(Mapping[str, Any]):
    """Reads an attribute only when it is asked for. Ops share `known`, so that equal attributes are converted once."""

    __slots__ = ("_known", "_op")

    def __init__(self, op: ir.Operation, known: dict[ir.Attribute, Any]) -> None:
        self._op, self._known = op, known

    def get(self, name: str, default: Any = None) -> Any:
        if name.startswith("$"):
            return _DERIVED[name[1:]](self._op)
        attr = self._op.attributes.get(name)
        return default if attr is None else plain(attr, self._known)

    def __getitem__(self, name: str) -> Any:
        if (found := self.get(name)) is None:
            raise KeyError(name)
        return found

    def __iter__(self) -> Iterator[str]:
        return iter(self._op.attributes)

    def __len__(self) -> int:
        return len(self._op.attributes)
