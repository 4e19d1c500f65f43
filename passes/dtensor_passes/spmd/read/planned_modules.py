"""Modules that auto-sharding has planned.

Such a module is the user's program with an annotation on each value, which is all that other tools see. It also has
the plan itself in `dtensor.plan`, which also says which annotations the user wrote. Without the other
annotations it is again the program that was planned, so the plan fits it exactly. Once an annotation is edited, the
plan is ignored and the annotations count.
"""

from __future__ import annotations

import itertools
import json
import zlib
from typing import Any

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.edit import as_dict
from dtensor_dialect.errors import Error, op_error
from dtensor_dialect.limits import MAX_FUNCTION_COPIES
from dtensor_dialect.sdy_sharding import SdyMesh
from dtensor_dialect.walk import all_ops, ops_named

from ..graph import Graph
from ..rules import RuleBook
from .annotations import HLO, PLAN, SDY, WRITTEN
from .entry_functions import entry_functions, make_graph
from .originals import Originals
from .prepare import is_entry, prepare
from .reader import Reader
from .unshard import unannotated

_SIDES = ("arg_attrs", "res_attrs")


def read_open(module: ir.Operation, mesh: SdyMesh, rules: RuleBook, plain: bool = False) -> tuple[Graph, Originals]:
    """Reads a copy of the module and leaves open what no annotation binds. Each node has an op of its own."""
    prepared = prepare(module, mesh.mesh.size, propagate=False)
    function, *others = entry_functions(prepared)
    if others:
        raise Error(f"there are {1 + len(others)} public functions; expected one, such as @main", function.location)
    _separate_calls(function, ir.SymbolTable(prepared.module))
    body = Reader(prepared, rules).function(function)
    for key, values in zip(_SIDES, (body.arguments, body.results)):
        for value, attributes in zip(values, function.attributes.get(key) or ()):
            if SDY in attributes and (found := prepared.annotations.read(attributes[SDY], (len(value.shape),))[0]):
                value.open = found.open_dims
    values = [*body.arguments, *(value for node in body.walk() for value in node.results)]
    written = {value: value.sharding for value in values if value.bound and value.open}
    graph = make_graph(prepared, rules, function, body, plain, mesh)
    for value, sharding in written.items():  # Open dimensions are left to the plan, and not to propagation.
        value.sharding = sharding
    return graph, prepared.originals


def _separate_calls(entry: ir.Operation, symbols: ir.SymbolTable) -> None:
    """Copies each function that is called more than once, since its calls may need different shardings."""
    called, calls, copies = set(), ops_named(entry, {"func.call"}), 0
    for call in calls:
        callee = symbols[name := call.attributes["callee"].value].operation
        if name in called:
            if (copies := copies + 1) > MAX_FUNCTION_COPIES:
                raise op_error(call, f"is past the limit of {MAX_FUNCTION_COPIES} repeated calls")
            callee = callee.clone(ir.InsertionPoint(callee)).operation
            call.attributes["callee"] = ir.FlatSymbolRefAttr.get(symbols.insert(callee).value)
        called.add(name)
        calls += ops_named(callee, {"func.call"})


def attach_plan(module: ir.Operation, record: dict[str, Any]) -> None:
    """The module has its final annotations, with the user's own marked `WRITTEN`. Those marks move into the plan."""
    ops = all_ops(module)
    written: dict[str, Any] = {"ops": [index for index, op in enumerate(_annotated(ops)) if WRITTEN in op.attributes]}
    for op in ops:
        if WRITTEN in op.attributes:
            del op.attributes[WRITTEN]
    for function in (op for op in ops if op.name == "func.func"):
        for key in (key for key in _SIDES if key in function.attributes):
            listed = [as_dict(one) for one in function.attributes[key]]
            before = [one.pop(WRITTEN, None) for one in listed]
            function.attributes[key] = ir.ArrayAttr.get([*map(ir.DictAttr.get, listed)])
            if is_entry(function):
                written[key] = [*map(_short_form, before, listed)]
    text = json.dumps({**record, "written": written, "digest": _digest(ops)}, separators=(",", ":"))
    module.attributes[PLAN] = ir.StringAttr.get(text)


def detach_plan(module: ir.Operation) -> tuple[ir.Operation, Any]:
    """A copy of the program that was planned, and its plan. After an edit: of the annotated program, and None."""
    copy = module.clone(ip=False).operation
    del copy.attributes[PLAN]
    try:
        record, ops = json.loads(module.attributes[PLAN].value), all_ops(copy)
        if record["digest"] != _digest(ops):
            return copy, None
        kept = set(record["written"]["ops"])
        for op in (op for index, op in enumerate(_annotated(ops)) if index not in kept):
            del op.attributes[SDY if SDY in op.attributes else HLO]
        for function, key in itertools.product(filter(is_entry, ops), _SIDES):
            pairs = zip(function.attributes.get(key) or (), record["written"][key], strict=True)
            function.attributes[key] = ir.ArrayAttr.get([_as_written(*pair) for pair in pairs])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, ir.MLIRError):
        raise Error(f"the module's {PLAN} is damaged; remove it, or plan again", module.location) from None
    return copy, record


def _annotated(ops: list[ir.Operation]) -> list[ir.Operation]:
    return [op for op in ops if SDY in op.attributes or HLO in op.attributes]


def _short_form(written: ir.Attribute | None, attributes: dict[str, ir.Attribute]) -> str | bool:
    """Of the user's annotation on an argument or a result: False for none, True if it is still there, or its text."""
    if written is None:
        return False
    return written == attributes[SDY if SDY in attributes else HLO] or str(written)


def _as_written(attributes: ir.DictAttr, written: str | bool) -> ir.DictAttr:
    if written is True:
        return attributes
    own = {SDY if SDY in attributes else HLO: ir.Attribute.parse(written)} if written else {}
    return ir.DictAttr.get(unannotated(attributes) | own)


def _digest(ops: list[ir.Operation]) -> int:
    """Of all annotations, in order."""
    places = [op.attributes for op in ops if len(op.attributes)]
    places += [one for op in ops if op.name == "func.func" for key in _SIDES for one in op.attributes.get(key) or ()]
    texts: dict[ir.Attribute, bytes] = {}
    digest = 0
    for attribute in (place[name] for place in places for name in (SDY, HLO, "sharding") if name in place):
        if attribute not in texts:
            texts[attribute] = str(attribute).encode()
        digest = zlib.crc32(texts[attribute], digest)
    return digest
