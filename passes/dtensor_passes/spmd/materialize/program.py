"""Reads a module's entry functions into graphs with shardings, and writes their per-device forms back."""

from __future__ import annotations

from dataclasses import dataclass

from dtensor_dialect import hlo_sharding
from dtensor_dialect._jaxlib import ir, run_native
from dtensor_dialect.errors import Error

from ...emit.stablehlo import array
from ..graph import COPY, Node, Region, Value, prune
from ..read.prepare import Prepared
from ..read.propagate import close_boundary, propagate, spread_manual_axes
from ..read.reader import Reader
from ..read.unshard import strip_annotations, unannotated, unshard
from ..rules import RuleBook
from ..rules.rewrite import rewrite_after_propagation
from ..rules.sort import cut_sorts


@dataclass(frozen=True)
class Entry:
    """A function that is called from outside. `node` stands for its caller."""

    node: Node
    body: Region


def read_entries(prepared: Prepared, rules: RuleBook) -> list[Entry]:
    functions = [view.operation for view in prepared.module.regions[0].blocks[0] if view.operation.name == "func.func"]
    public = [f for f in functions if is_entry(f)]
    if not public:
        raise Error("there is no public function to partition; expected @main", prepared.module.location)
    reader, entries = Reader(prepared, rules), []
    for function in public:
        entry = Entry(Node("function", function, []), reader.function(function))
        cut_sorts(entry.body, rules)
        if not prepared.by_shardy:
            spread_manual_axes(entry.body, prepared.annotations.devices)
            propagate(entry.body)
            close_boundary(entry.body, prepared.annotations)
        else:  # Shardy sometimes gives a loop's values shardings without carrying them into its body.
            propagate(Region([], [node for node in entry.body.nodes if node.regions], []))
        rewrite_after_propagation(entry.body, rules)
        prune(entry.body, entry.node)
        _revise_advice(entry.body)
        entries.append(entry)
    return entries


def is_entry(function: ir.Operation) -> bool:
    visibility = function.attributes.get("sym_visibility")
    return (visibility is None or visibility.value == "public") and len(function.regions[0].blocks) > 0


def _revise_advice(body: Region) -> None:
    """Looks ahead where the sharding that propagation brought would only cost."""
    for node in reversed(list(body.walk())):
        if node.name == COPY:  # A value that only a constraint uses is best computed as that asks.
            value, wanted = node.operands[0], node.results[0].sharding
            alone = len(value.users) == 1 and value.open is None and value.node and value.node.rules
            if alone and wanted.manual == value.sharding.manual:
                value.sharding = wanted
        elif node.rules:
            for i, d in node.rules[0].elastic:
                node.operands[i].fetched |= bool(node.operands[i].sharding.dims[d])
            for value in node.operands if node.results[0].fetched and not node.rules[0].heavy else ():
                value.fetched = True


def open_function(entry: Entry) -> tuple[ir.Operation, ir.Block]:
    """An empty per-device function, whose arguments hold the entry's."""
    source, arguments = entry.node.op, entry.body.arguments
    attributes = {name: source.attributes[name] for name in source.attributes}
    function = ir.Operation.create("func.func", [], [], attributes, regions=1, loc=source.location, ip=False).operation
    locations = [argument.location for argument in source.regions[0].blocks[0].arguments]
    block = ir.Block.create_at_start(function.regions[0], [v.tensor.shard(v.sharding) for v in arguments], locations)
    for value, x in zip(arguments, block.arguments):
        value.copies = {value.sharding: x}
    return function, block


def close_function(function: ir.Operation, entry: Entry, results: list[Value], returned: list[ir.Value]) -> None:
    block = function.regions[0].blocks[0]
    ir.Operation.create("func.return", [], returned, loc=function.location, ip=ir.InsertionPoint(block))
    inputs, outputs = [x.type for x in block.arguments], [x.type for x in returned]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, outputs))
    for key, values in (("arg_attrs", entry.body.arguments), ("res_attrs", results)):
        old = [*(function.attributes.get(key) or ()), *[ir.DictAttr.get({})] * len(values)]
        new = [_boundary(value, unannotated(attributes)) for value, attributes in zip(values, old)]
        for attributes, type_ in zip(new, inputs if key == "arg_attrs" else ()):
            alias = getattr(attributes.get("tf.aliasing_output"), "value", -1)
            if not isinstance(alias, int) or alias not in range(len(outputs)) or outputs[alias] != type_:
                attributes.pop("tf.aliasing_output", None)
        function.attributes[key] = ir.ArrayAttr.get([ir.DictAttr.get(attributes) for attributes in new])


def _boundary(value: Value, kept: dict[str, ir.Attribute]) -> dict[str, ir.Attribute]:
    if value.tensor.element is not None:
        kept["dtensor.sharding"] = ir.StringAttr.get(hlo_sharding.to_text(value.sharding))
        kept["dtensor.global_shape"] = array(value.shape)
        if value.sharding.reduction != "Add":  # which HloSharding cannot say
            kept["dtensor.reduce_op"] = ir.StringAttr.get(value.sharding.reduction)
    return kept


def replace_functions(module: ir.Module, prepared: Prepared, functions: list[ir.Operation]) -> None:
    """Puts the per-device functions into `module`, beside the private functions that they still refer to."""
    for view in list(module.body):
        view.operation.erase()
    for function in functions:
        module.body.append(function)
    for op in [view.operation for view in prepared.module.regions[0].blocks[0]]:
        if op.name != "sdy.mesh" and not (op.name == "func.func" and is_entry(op)):
            module.body.append(op.detach_from_parent())
    run_native(module, "symbol-dce,func.func(sdy-drop-sharding-rules)", verify=False)
    for op in [view.operation for view in module.body][len(functions) :]:
        unshard(op)
    strip_annotations(module.operation)
    module.operation.attributes["mhlo.num_partitions"] = ir.Attribute.parse(f"{prepared.annotations.devices} : i32")
