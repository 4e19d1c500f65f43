"""Edits the attributes of a function's arguments and results, which MLIR holds in immutable arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ._jaxlib import ir

SIGNATURE = ("arg_attrs", "res_attrs")


@contextlib.contextmanager
def edited_signature(function: ir.Operation, key: str) -> Iterator[list[dict[str, ir.Attribute]]]:
    """A dictionary for each argument or result, written back at the end. `key` is one of `SIGNATURE`."""
    listed = [{named.name: named.attr for named in one} for one in function.attributes.get(key) or ()]
    listed = listed or [{} for _ in signature_types(function, key)]
    yield listed
    function.attributes[key] = ir.ArrayAttr.get([ir.DictAttr.get(attributes) for attributes in listed])


def signature_types(function: ir.Operation, key: str) -> list[ir.Type]:
    type_ = function.attributes["function_type"].value
    return list(type_.inputs if key == "arg_attrs" else type_.results)
