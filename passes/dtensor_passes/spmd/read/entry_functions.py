"""Reads each entry function of a module into a graph, for the partitioner and for auto-sharding alike."""

from __future__ import annotations

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import Error
from dtensor_dialect.sdy_sharding import SdyMesh

from ..axis_names import AxisNames
from ..graph import Graph, Node, Region, prune
from ..loop_state import simplify_state
from ..rearrange.rearrange import rearrange
from ..rules import RuleBook
from ..rules.rewrite import rewrite_after_propagation
from ..rules.sort import cut_sorts
from .prepare import Prepared, is_entry
from .propagate import propagate, spread_manual_axes
from .reader import Reader
from .signature import close_boundary
from .uniform import find_uniform_dims

_DONATED = ("tf.aliasing_output", "jax.buffer_donor")


def read_graphs(prepared: Prepared, rules: RuleBook, plain: bool = False) -> list[Graph]:
    """A `plain` graph is for restructuring: none of its nodes are fused, and its loops carry only what they change."""
    reader = Reader(prepared, rules)
    return [make_graph(prepared, rules, op, reader.function(op), plain) for op in entry_functions(prepared)]


def entry_functions(prepared: Prepared) -> list[ir.Operation]:
    found = [view.operation for view in prepared.module.regions[0].blocks[0] if is_entry(view.operation)]
    if not found:
        raise Error("there is no public function to partition; expected @main", prepared.module.location)
    return found


def make_graph(
    prepared: Prepared,
    rules: RuleBook,
    function: ir.Operation,
    body: Region,
    plain: bool = False,
    open_on: SdyMesh | None = None,
) -> Graph:
    """Propagates the annotations of a body that was just read, simplifies it, and adds what analyses find.

    `open_on` is the mesh on which auto-sharding is to plan it.
    """
    names = AxisNames(prepared.annotations.named, prepared.annotations.meshes)
    caller = Node("function", prepared.originals.add(function), [])
    if not plain:
        cut_sorts(body, rules)
    if not prepared.by_shardy:
        spread_manual_axes(body, names.devices)
    if prepared.is_propagated:  # Shardy sometimes gives a loop's values shardings without carrying them into its body.
        propagate(Region([], [node for node in body.nodes if node.regions], []))
    else:
        propagate(body)
    if not prepared.by_shardy:
        close_boundary(body, names)
    if plain:
        simplify_state(body)
    else:
        rewrite_after_propagation(body, rules)
    prune(body, caller)
    find_uniform_dims(list(body.walk()))
    marks = zip(body.arguments, function.attributes.get("arg_attrs") or ())
    donated = frozenset(value for value, attributes in marks if any(name in attributes for name in _DONATED))
    if open_on:
        names = AxisNames([open_on, *names.named], names.meshes)
    name = function.attributes["sym_name"].value
    graph = Graph(name, caller, body, names, prepared.by_shardy, donated, is_open=open_on is not None)
    if not plain:
        rearrange(graph, rules)
    return graph
