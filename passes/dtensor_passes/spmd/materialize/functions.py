"""Replaces a module's entry functions with the per-device functions that their plans describe."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from dtensor_dialect import hlo_sharding
from dtensor_dialect._jaxlib import ir, run_native

from ...emit.merged import SCHEDULED
from ...emit.stablehlo import HloOps, array
from ..graph import Graph
from ..plan import Body, Copy, Plan, PlanStep
from ..read.originals import Originals
from ..read.prepare import is_entry
from ..read.unshard import strip_annotations, unannotated, unshard
from ..wording import Wording
from .nodes import attributes_of
from .steps import Builder


def materialize(
    module: ir.Module,
    plans: Sequence[Plan],
    originals: Originals,
    wording: Callable[[Graph], Wording] = Wording,
    marked: list[PlanStep] | None = None,
) -> None:
    """The module is only changed once all functions are built. `marked` is for `Builder`."""
    functions = [_function(plan, originals, wording(plan.graph), marked) for plan in plans]
    graph = plans[0].graph
    for view in list(module.body):
        view.operation.erase()
    for function in functions:
        module.body.append(function)
    for op in [view.operation for view in originals.module.regions[0].blocks[0]]:
        if op.name != "sdy.mesh" and not is_entry(op):
            op.clone(ir.InsertionPoint(module.body))
    run_native(module, "symbol-dce,func.func(sdy-drop-sharding-rules)", verify=False)
    for op in [view.operation for view in module.body][len(functions) :]:
        unshard(op)
    strip_annotations(module.operation)
    module.operation.attributes[SCHEDULED] = ir.UnitAttr.get()
    module.operation.attributes["mhlo.num_partitions"] = ir.Attribute.parse(f"{graph.devices} : i32")


def fill_function(
    function: ir.Operation,
    body: Body,
    originals: Originals,
    wording: Wording,
    locations: Sequence[ir.Location],
    marked: list[PlanStep] | None = None,
) -> None:
    """Gives an empty `func.func` its block and its type. `locations` are those of the arguments."""
    inputs = [originals.shard(value.tensor, sharding) for _, value, sharding in body.arguments]
    block = ir.Block.create_at_start(function.regions[0], inputs, locations)
    builder = Builder(HloOps(wording.names.mesh, block, function.location), originals, wording, marked)
    returned = builder.body(body, block.arguments)
    ir.Operation.create("func.return", [], returned, loc=function.location, ip=ir.InsertionPoint(block))
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, [x.type for x in returned]))


def _function(plan: Plan, originals: Originals, wording: Wording, marked: list[PlanStep] | None) -> ir.Operation:
    caller, locations = plan.graph.function, originals.argument_locations(plan.graph)
    attributes, location = attributes_of(originals, caller), originals.location(caller)
    function = ir.Operation.create("func.func", [], [], attributes, regions=1, loc=location, ip=False).operation
    fill_function(function, plan.body, originals, wording, locations, marked)
    signature = function.attributes["function_type"].value
    outputs, known = signature.results, dict[Hashable, dict[str, ir.Attribute]]()

    def boundary(copy: Copy, written: ir.DictAttr) -> dict[str, ir.Attribute]:
        """A model's layers repeat the same few."""
        if (key := (copy.value.tensor, copy.sharding, written)) not in known:
            known[key] = _boundary(copy, unannotated(written))
        return dict(known[key])

    for key, copies in (("arg_attrs", plan.body.arguments), ("res_attrs", plan.body.results)):
        old = function.attributes.get(key) or [ir.DictAttr.get({})] * len(copies)
        new = [*map(boundary, copies, old)]
        for attributes, type_ in zip(new, signature.inputs if key == "arg_attrs" else ()):
            alias = getattr(attributes.get("tf.aliasing_output"), "value", -1)
            if not isinstance(alias, int) or alias not in range(len(outputs)) or outputs[alias] != type_:
                attributes.pop("tf.aliasing_output", None)
        function.attributes[key] = ir.ArrayAttr.get([ir.DictAttr.get(attributes) for attributes in new])
    return function


def _boundary(copy: Copy, kept: dict[str, ir.Attribute]) -> dict[str, ir.Attribute]:
    _, value, sharding = copy
    if not value.tensor.is_token:
        kept["dtensor.sharding"] = ir.StringAttr.get(hlo_sharding.to_text(sharding))
        kept["dtensor.global_shape"] = array(value.shape)
        if sharding.reduction != "Add":  # which HloSharding cannot say
            kept["dtensor.reduce_op"] = ir.StringAttr.get(sharding.reduction)
    return kept
