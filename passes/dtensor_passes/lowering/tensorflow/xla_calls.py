"""StableHLO on TensorFlow: each stretch of computation between two collectives becomes one `tf.XlaCallModule`.

    %0 = stablehlo.dot %a, %b                   %0 = "tf.XlaCallModule"(%a, %b) {module = "...", ...}
    %1 = stablehlo.negate %0              ->    %1 = "dtensor.all_reduce"(%0)
    %2 = "dtensor.all_reduce"(%1)

Loops, branches and calls without collectives stay inside such a module.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.attributes import int_attr
from dtensor_dialect.collective import Collective
from dtensor_dialect.edit import replace_uses
from dtensor_dialect.errors import Error, op_error
from dtensor_dialect.reader import find_collectives
from dtensor_dialect.walk import all_ops, defined_by, enclosing, ops_named
from dtensor_passes.analysis.calls import CallGraph, Function
from dtensor_passes.lowering.tensorflow.control_flow import lift_control_flow
from dtensor_passes.lowering.tensorflow.hlo_collectives import import_collectives
from dtensor_passes.lowering.tensorflow.kernels import COMPONENTS, NUMBERS
from dtensor_passes.lowering.tensorflow.portable import portable, without_mhlo

_CALL_VERSION = 9  # of the op, as TensorFlow 2.22 reads it
_PLATFORMS = {"CPU": "CPU", "GPU": "CUDA", "TPU": "TPU"}
_COMPUTATION = ("stablehlo.", "chlo.", "func.call", "func.return")
_HOST_OPS = {f"stablehlo.{name}" for name in ("infeed", "outfeed", "send", "recv", "collective_broadcast")}
_GLOBAL_OPS = ("sdy.manual_computation", "sdy.sharding_constraint", "sdy.reshard")


def wrap_stablehlo(module: ir.Module, device: str) -> list[tuple[ir.Operation, Collective]]:
    """Leaves only TensorFlow's ops, calls and `dtensor.*` collectives in the module, and finds those anew."""
    without_mhlo(module)
    for op in ops_named(module, _HOST_OPS):
        raise op_error(op, "has no counterpart on TensorFlow; use target=stablehlo")
    for op in ops_named(module, _GLOBAL_OPS):
        raise op_error(op, "belongs in a program with global shapes; run --spmd-partition first")
    import_collectives(module)
    for op in ops_named(module, ("dtensor.device_id",)):  # so that it parts no stretch, and holds no loop outside
        if (function := Function.of(enclosing(op, "func.func"))) and function.body.operations[0].operation != op:
            op.move_before(function.body.operations[0])
    functions = [function for op in module.body if (function := Function.of(op))]
    stretches = _Stretches(functions, _PLATFORMS[device])
    inner = [f for f in functions if f.visibility == "private" and stretches.is_called_computation(f.name)]
    for function in (f for f in functions if f not in inner):
        stretches.wrap(function.body)
    calls = CallGraph(module).calls_of
    for function in inner:
        if any(call.caller not in inner for call in calls[function]):  # by one of TensorFlow's ops
            stretches.wrap(function.body)
        else:
            function.op.erase()
    return find_collectives(module)


def _has_side_effect(op: ir.Operation) -> bool:
    attribute = op.attributes.get("has_side_effect")
    return isinstance(attribute, ir.BoolAttr) and attribute.value


def _is_tensorflow_tensor(type_: ir.Type) -> bool:
    if not isinstance(type_, ir.RankedTensorType) or not type_.has_static_shape or type_.encoding is not None:
        return False
    return str(type_.element_type) in (*NUMBERS, *COMPONENTS)


def _callees(op: ir.Operation) -> Iterator[str]:
    for name in ("callee", "decomposition", "called_computations"):
        if (found := op.attributes.get(name)) is not None:
            yield from (symbol.value for symbol in (found if isinstance(found, ir.ArrayAttr) else [found]))


class _Stretches:
    def __init__(self, functions: Sequence[Function], platform: str) -> None:
        self._platform = platform
        ops = {function.name: all_ops(function.op)[:-1] for function in functions}
        self._callees = {name: {callee for op in body for callee in _callees(op)} for name, body in ops.items()}
        self._pure = {name for name, body in ops.items() if all(op.name.startswith(_COMPUTATION) for op in body)}
        while calling_out := {name for name in self._pure if not self._callees[name] <= self._pure}:
            self._pure -= calling_out
        called = self._pure & set().union(*self._callees.values())
        self._originals = {f.name: f.op.clone(ip=False).operation for f in functions if f.name in called}

    def is_called_computation(self, name: str) -> bool:
        return name in self._originals

    def _computes(self, op: ir.Operation) -> bool:
        """Whether XLA can run the op on its own."""
        return all(i.name.startswith(_COMPUTATION) and self._pure.issuperset(_callees(i)) for i in all_ops(op))

    def wrap(self, block: ir.Block) -> None:
        """Goes backward, so that each constant is still there to be copied to its users."""
        for op in [view.operation for view in block][:-1]:
            if op.name.startswith(("stablehlo.", "chlo.")) and not self._computes(op):
                lift_control_flow(op)
        stretches = itertools.groupby([view.operation for view in block][:-1], self._computes)
        for computes, ops in reversed([(computes, list(ops)) for computes, ops in stretches]):
            if computes:
                self._call(ops)
                continue
            for inner in [inner for op in ops for region in op.regions for inner in region.blocks]:
                self.wrap(inner)

    def _call(self, ops: list[ir.Operation]) -> None:
        nested = [inner for op in ops for inner in all_ops(op)]
        uses = Counter(operand for op in nested for operand in op.operands)
        defined = defined_by(nested)
        outputs = [x for op in ops for x in op.results if len(list(x.uses)) > uses[x]]
        recipes = {x: _recipe(x) for x in uses if x not in defined}
        constants = [x.owner.operation for x in dict.fromkeys(x for recipe in recipes.values() for x in recipe)]
        inputs = [x for x, recipe in recipes.items() if not recipe]
        if outputs or any(map(_has_side_effect, nested)):
            for x in inputs + outputs:
                if not _is_tensorflow_tensor(x.type):
                    where = "an argument, a result, or a value that lives across a collective"
                    raise Error(f"TensorFlow has no tensor of static shape for {where} of type {x.type}", x.location)
            shapes = [ir.Attribute.parse(f"#tf_type.shape<{'x'.join(map(str, x.type.shape))}>") for x in outputs]
            attributes = {
                "module": ir.StringAttr.get(self._serialized(constants + ops, inputs, outputs)),
                "version": int_attr(_CALL_VERSION),
                "platforms": ir.ArrayAttr.get([ir.StringAttr.get(self._platform)]),
                "Sout": ir.ArrayAttr.get(shapes),
            }
            types, ip = [x.type for x in outputs], ir.InsertionPoint(ops[0])
            call = ir.Operation.create("tf.XlaCallModule", types, inputs, attributes, loc=ops[-1].location, ip=ip)
            replace_uses(outputs, call.results)
        for op in reversed(ops):
            op.erase()

    def _serialized(self, ops: list[ir.Operation], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> bytes:
        module = ir.Module.create()
        signature = ir.FunctionType.get([x.type for x in inputs], [x.type for x in outputs])
        attributes = {"sym_name": ir.StringAttr.get("main"), "function_type": ir.TypeAttr.get(signature)}
        main = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body))
        block = ir.Block.create_at_start(main.regions[0], signature.inputs, [x.location for x in inputs])
        copies, ip, pending = dict(zip(inputs, block.arguments)), ir.InsertionPoint(block), list[str]()
        for op in ops:
            copy = op.clone(ip).operation
            copies.update(zip(op.results, copy.results))
            for inner in all_ops(copy):
                pending += _callees(inner)
                for index, operand in enumerate(inner.operands):
                    inner.operands[index] = copies.get(operand, operand)
        ir.Operation.create("func.return", [], [copies[x] for x in outputs], ip=ip)
        for name in pending:  # grows by the callees' callees
            if name not in ir.SymbolTable(module.operation):
                callee = self._originals[name].clone(ir.InsertionPoint(module.body))
                callee.attributes["sym_visibility"] = ir.StringAttr.get("private")
                pending += sorted(self._callees[name])
        return portable(module, self._platform, ops[-1].location)


def _recipe(x: ir.Value) -> list[ir.Value]:
    """The values that build a constant or a broadcast of one, in order. Any other value has none."""
    name = x.owner.operation.name if isinstance(x, ir.OpResult) else None
    if name == "stablehlo.broadcast_in_dim" and (source := _recipe(x.owner.operands[0])):
        return [*source, x]
    return [x] if name == "stablehlo.constant" else []
