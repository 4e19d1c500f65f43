"""Edits of IR for which the bindings have no one call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from dtensor_dialect._jaxlib import ir

SIGNATURE = ("arg_attrs", "res_attrs")


def replace_uses(old: Iterable[ir.Value], new: Iterable[ir.Value]) -> None:
    for value, replacement in zip(old, new):
        value.replace_all_uses_with(replacement)


def replace_op(op: ir.Operation, values: Iterable[ir.Value]) -> None:
    """Gives the users of its results these values, and erases it."""
    replace_uses(op.results, values)
    op.erase()


def inline_block(block: ir.Block, arguments: Iterable[ir.Value], before: ir.Operation) -> list[ir.Value]:
    """Moves the block's ops in front of `before`, and gives the values that it returned."""
    replace_uses(block.arguments, arguments)
    *body, terminator = (view.operation for view in block)
    for op in body:
        op.move_before(before)
    return list(terminator.operands)


def untuple(call: ir.Operation) -> None:
    """Gives a custom call the several results, or none, that HLO has packed into a tuple. Shardy knows no tuples."""
    if len(call.results) != 1 or not isinstance(packed := call.result.type, ir.TupleType) or packed.num_types == 1:
        return
    types = [packed.get_type(i) for i in range(packed.num_types)]
    users = [use.owner.operation for use in call.result.uses]
    if any(isinstance(t, ir.TupleType) for t in types) or any(u.name != "stablehlo.get_tuple_element" for u in users):
        return
    attributes = {name: call.attributes[name] for name in call.attributes if name != "xla_shape"}
    ip = ir.InsertionPoint(call)
    unpacked = ir.Operation.create(call.name, types, list(call.operands), attributes, loc=call.location, ip=ip)
    for user in users:
        replace_op(user, [unpacked.results[user.attributes["index"].value]])
    call.erase()


def as_dict(attributes: ir.DictAttr) -> dict[str, ir.Attribute]:
    return {(named := attributes[i]).name: named.attr for i in range(len(attributes))}


def signature_types(function: ir.Operation, key: str) -> list[ir.Type]:
    """Those of the arguments or of the results. `key` is one of `SIGNATURE`."""
    type_ = function.attributes["function_type"].value
    return list(type_.inputs if key == "arg_attrs" else type_.results)


def signature_attributes(function: ir.Operation, key: str) -> list[dict[str, ir.Attribute]]:
    """A new dictionary for each argument or result."""
    return [*map(as_dict, function.attributes.get(key) or ())] or [{} for _ in signature_types(function, key)]


@contextlib.contextmanager
def edited_signature(function: ir.Operation, key: str) -> Iterator[list[dict[str, ir.Attribute]]]:
    """The `signature_attributes`, which are written back at the end."""
    yield (listed := signature_attributes(function, key))
    function.attributes[key] = ir.ArrayAttr.get([ir.DictAttr.get(attributes) for attributes in listed])
