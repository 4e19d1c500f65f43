"""Builds the partitioner's `Graph` of a program. Each node has its op's index, and the rules of its kernel."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from dtensor_lower.torch._placements import Spec, sharding_of, whole_spec
from dtensor_lower.torch._planning.parts import IF_ASKED, ORIGIN, Marked
from dtensor_lower.torch._recording.boundary import Boundary
from dtensor_lower.torch._recording.calls import Form
from dtensor_lower.torch._recording.flags import current_flags
from dtensor_lower.torch._recording.program import ARRIVED, COTANGENT, Op
from dtensor_lower.torch._rules.registry import rules_of, warn_if_unruled
from dtensor_passes.machine.tasks import UPDATES
from dtensor_passes.planners.dtypes import BOOL, Dtype
from dtensor_passes.spmd.build import GraphBuilder
from dtensor_passes.spmd.decide.repeats import ALIKE
from dtensor_passes.spmd.graph import Graph, Source, Tensor, Value
from dtensor_passes.spmd.rules.rule import Rule

OP, GRADIENT = "$op", "$gradient"
"""The attributes that tie a node to the program: its op's index, or the value of which it takes the ranks' mean."""
_KNOWN_AS = {
    "matmul": "dot_general",
    "permute": "transpose",
    "expand": "broadcast_in_dim",
    "full": "constant",
    COTANGENT: "constant",
    "reshape": "reshape",
    "arrived": "reshape",
}
"""The planner knows these ops of StableHLO to take no memory of their own, or to be products."""


class Built(NamedTuple):
    """`given` has the program's value for each argument of the graph, or None for a parameter that it does not use.

    `ties` has, by their positions, the results that must be sharded as an argument is.
    """

    graph: Graph
    given: list[int | None]
    ties: dict[int, int]


def build_graph(
    marked: Marked,
    boundary: Boundary,
    b: GraphBuilder,
    reduce_dtype: torch.dtype | None,
    own: Collection[int] | None,
    attributes: Mapping[str, Any],
) -> Built:
    """If each rank has its `own` batch, those are the parameters. All ops but their casts then run whole.

    Of a model that returns a loss, they are then taken to keep only that, and not such outputs as the logits.
    """
    (program, marks), mesh = marked, tuple(zip(b.names.mesh.names, b.names.mesh.sizes))
    widened = {x for x in program.narrow_gradients if program.forms[x].dtype != reduce_dtype and own is None}
    splittable = program.forms_of(own or ())
    averaged = {value for argument, value in program.gradients.items() if argument in (own or ())}

    def tensor(value: int) -> Tensor:
        return tensor_of(program.forms[value], torch.float32 if value in widened else None)

    def stated(spec: Spec | None) -> Any:
        return None if spec is None else sharding_of(spec, mesh)

    arguments = [b.argument(tensor_of(one.form), stated(one.spec)) for one in boundary.arguments]
    values, given = dict(enumerate(arguments[: len(program.recorded)])), dict[int, Value]()
    of_parts: dict[Hashable, Any] = {}
    for index, op in enumerate(program.ops):
        if IF_ASKED in (mark := marks.get(index, {})):
            continue
        at = boundary.roots.get(op.kernel.root) if op.kernel.name == COTANGENT and boundary.expected else None
        if at is not None and not boundary.whole[at] and at not in boundary.updates:
            values[op.used[0]] = given[at] = b.argument(tensor_of(program.forms[op.used[0]]))
            continue
        name = f"stablehlo.{_KNOWN_AS[op.kernel.name]}" if op.kernel.name in _KNOWN_AS else f"aten.{op.kernel.name}"
        name = "stablehlo.bitcast_convert" if op.kernel.name == ARRIVED and op.operands[1:] else name  # also a view
        operands, tensors = [values[x] for x in op.operands], [tensor(x) for x in op.used]
        if not (is_whole := own is not None and op.used[0] not in splittable):
            warn_if_unruled(op)
        rules = None if op.kernel.name == "reshape" and not is_whole else rules_of(op, is_whole)
        if ALIKE in mark:  # Parts differ only in the rows that they take, so the first one's rules stand for all.
            rules = of_parts.setdefault((mark[ALIKE], *(x.tensor for x in operands), *tensors), rules)
        if passes := rules_of(op)[0].written.updates:
            mark = {**mark, UPDATES: passes * tensors[0].itemsize / operands[-1].tensor.itemsize}
        values.update(zip(op.used, b.node(name, operands, tensors, {**_attributes(index, op), **mark}, rules=rules)))
        node = b.nodes[-1]
        node.source, node.is_built = Source(mark.get(ORIGIN, index), f"aten.{op.kernel.name}", node.attributes), False
        values |= {x: _averaged(b, values[x], x) for x in op.used if x in averaged}

    results = []
    for at, (value, is_whole) in enumerate(zip(program.outputs, boundary.whole)):
        spec = whole_spec(program.forms[value].rank) if is_whole else None
        spec = boundary.arguments[boundary.updates[at]].spec if at in boundary.updates else spec
        if own is None or boundary.expected or at in boundary.updates or not values[value].shape:
            results.append(b.result(values[value], stated(spec)))
    ties = {at: len(arguments) + i for i, (at, x) in enumerate(given.items()) if results[at].tensor is x.tensor}
    for index, value in program.gradients.items():
        ties[len(results)] = index
        results.append(b.result(values[value], stated(boundary.arguments[index].spec)))
    arguments += given.values()
    numbers = {value: number for number, value in values.items()}
    return Built(b.graph("main", arguments, results, True, **attributes), [*map(numbers.get, arguments)], ties)


def _attributes(index: int, op: Op) -> dict[str, Any]:
    kernel = op.kernel
    found: dict[str, Any] = {OP: index, "$label": kernel.name, "$location": str(op.source)}
    # Nodes with the same attributes and operands are taken to give the same values.
    found["kernel"] = id(kernel), op.flags or current_flags()
    if kernel.name == "full" and not isinstance(kernel.given["value"], complex):
        found["$splat"] = kernel.given["value"]
    elif kernel.name == "permute":
        found["permutation"] = tuple(kernel.given["dims"])
    elif kernel.name == "expand":
        rank = kernel.results[0].rank
        found["broadcast_dimensions"] = tuple(range(rank - kernel.operands[0].rank, rank))
    elif kernel.name == "matmul" and torch.backends.cuda.matmul.fp32_precision != "tf32":
        found["precision_config"] = ("HIGHEST", "HIGHEST")
    return found


def _averaged(b: GraphBuilder, gradient: Value, number: int) -> Value:
    """Each rank has one term of the sum."""
    dims, devices = (((),) * len(gradient.shape),), b.names.devices
    rule = Rule((devices,), dims, dims, frozenset([0]), pinned={0: sum(b.names.mesh_axes, ())}, verb="averages")
    return b.node("aten.div", [gradient], [gradient.tensor], {"$label": "gradient", GRADIENT: number}, rules=[rule])[0]


def tensor_of(form: Form, dtype: torch.dtype | None = None) -> Tensor:
    return Tensor.of(form.shape, _dtype(dtype or form.dtype))


@functools.cache
def _dtype(dtype: torch.dtype) -> Dtype:
    bits, name = 8 * dtype.itemsize, str(dtype).removeprefix("torch.").replace("loat", "").replace("_", "")
    if dtype.is_complex:
        return Dtype(f"complex<f{bits // 2}>", "complex", bits)
    if dtype.is_floating_point:
        return Dtype(name[:2] + name[2:].upper(), "float", bits)
    integer = Dtype(f"i{bits}", "signed", bits) if dtype.is_signed else Dtype(f"ui{bits}", "unsigned", bits)
    return BOOL if dtype == torch.bool else integer
