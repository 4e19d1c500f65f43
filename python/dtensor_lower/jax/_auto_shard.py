"""Chooses the shardings of a JAX function."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import dtensor_lower
from dtensor_dialect.syntax import bytecode_of
from dtensor_lower.jax import _internals
from dtensor_lower.jax._compiler import Compiler
from dtensor_lower.jax._context import TraceContext
from dtensor_lower.jax._plan import Plan, Signature, dynamic, with_dynamic
from dtensor_lower.jax._planned_module import Recorded
from dtensor_lower.jax._platforms import automatic_mesh, lower_anywhere
from dtensor_lower.jax._ports import memory_of, ports_of, shaped, shardings_for


def auto_shard(
    function: Callable[..., Any],
    /,
    *example_args: Any,
    mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh | Mapping[str, int] | str,
    static_argnums: int | Sequence[int] = (),
    donate_argnums: int | Sequence[int] = (),
    **options: Any,
) -> Plan:
    """Plans `function` for arguments like these: arrays, or `jax.ShapeDtypeStruct`s. Nothing is run.

    `mesh` is JAX's, or else axis sizes or "auto:N" for a new one over the first devices, which is abstract if there
    are too few. `options` are those of `dtensor_lower.auto_shard`, such as `memory_budget="16GiB"`. By default the
    shardings that the examples have bind, and the topology is the preset that fits the devices.
    """
    static, donated = (tuple(map(int, np.atleast_1d(numbers))) for numbers in (static_argnums, donate_argnums))
    arrays = dynamic(example_args, static)
    context, (count, devices) = TraceContext.of(jax.tree.leaves(arrays)), _devices_of(mesh)
    examples, abstract = _on_a_mesh(arrays, mesh, count)
    arguments = with_dynamic(example_args, static, examples)
    jit = functools.partial(jax.jit, context.around(function), static_argnums=static, donate_argnums=donated)

    def trace() -> jax.stages.Traced:
        """With shardings for the results, as under the plan. The second trace is the first one, from JAX's cache."""
        first = jit(keep_unused=True).trace(*arguments)
        kinds = [memory_of(x) or "device" for x in first.jaxpr.out_avals]
        shardings = [jax.NamedSharding(abstract, jax.P(), memory_kind=kind) for kind in kinds]
        results = jax.tree.structure(first.out_info).unflatten(shardings)
        return jit(keep_unused=True, out_shardings=results).trace(*arguments)

    # Only the plan's devices say what it is lowered for: the examples may lie on a laptop's.
    where = [abstract, jax.sharding.Mesh(np.array(devices), "all") if devices else None]
    traced, lowered = lower_anywhere(trace, where, options.get("topology"))
    own = _internals.target_of(lowered).devices
    if set(own) == set(devices):
        devices = own  # JAX takes only one order of the devices in a program, and the function may name a mesh.

    shared = {name: options.get(name) for name in ("topology", "random_bits", "memory_budget", "host_budget")}
    compiler = Compiler.of(shared).for_target(_internals.Target(devices, {}))
    options |= compiler.partition_options
    sizes = dict(mesh.shape) if isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh) else mesh
    annotated = [_named_sharding(leaf) is not None for leaf in jax.tree.leaves(arrays)]
    module = compiler.module_to_plan(bytecode_of(lowered.compiler_ir()), annotated)
    plan = dtensor_lower.auto_shard(module, mesh=sizes, **options)
    assert plan.record

    is_ordered = devices is own or isinstance(mesh, jax.sharding.Mesh)
    chosen = automatic_mesh(plan.mesh, devices, is_ordered)
    recorded = Recorded(
        json.dumps(plan.record.to_json()),
        ports_of("args", arrays, plan.in_shardings, traced.jaxpr.in_avals),
        ports_of("result", lowered.out_info, plan.out_shardings, traced.jaxpr.out_avals),
        tuple(annotated),
        _internals.lowered_for(lowered),
    )
    return Plan(
        chosen,
        shardings_for("args", arrays, recorded.arguments, chosen),
        shardings_for("result", lowered.out_info, recorded.results, chosen),
        plan.seconds,
        plan.bytes_per_device,
        plan.peak_bytes,
        str(plan),
        Signature(static, donated, context, tuple(device.id for device in devices) if is_ordered else ()),
        recorded,
        plan.parallelism,
    )


def _devices_of(mesh: Any) -> tuple[int, Sequence[Any]]:
    """How many devices a plan for `mesh` runs on, and which. There are none if it is only planned here."""
    if isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh):
        return mesh.size, tuple(mesh.devices.flat) if isinstance(mesh, jax.sharding.Mesh) else ()
    sizes = mesh.values() if isinstance(mesh, Mapping) else re.findall(r"[:=]\s*(\d+)\s*(?:,|$)", str(mesh))
    count = math.prod(int(size) or 1 for size in sizes if str(size).isdigit())  # The pass refuses what is no size.
    return count, tuple(jax.devices()[:count]) if count <= jax.device_count() else ()


def _on_a_mesh(arrays: Any, mesh: Any, count: int) -> tuple[Any, jax.sharding.AbstractMesh]:
    """The examples with a mesh of automatic axes, as under the plan, and that mesh.

    JAX traces another program for arrays that have no mesh, and a plan fits only the program that it was made for.
    """
    named = [*filter(None, map(_named_sharding, jax.tree.leaves(arrays)))]
    meshes = [*(one.mesh.abstract_mesh for one in named), jax.sharding.get_abstract_mesh()]
    meshes += [mesh.abstract_mesh] if isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh) else []
    abstract = _automatic(next((x for x in meshes if x.axis_names), jax.sharding.AbstractMesh((count,), ("all",))))

    def example(leaf: Any) -> jax.ShapeDtypeStruct:
        if own := _named_sharding(leaf):
            is_elsewhere = own.mesh.size != count  # as on a laptop, whose devices then say nothing
            return shaped(leaf, own.update(mesh=_automatic(own.mesh.abstract_mesh if is_elsewhere else own.mesh)))
        return shaped(leaf, jax.NamedSharding(abstract, jax.P(), memory_kind=memory_of(jax.typeof(leaf))))

    return jax.tree.map(example, arrays), abstract


def _named_sharding(leaf: Any) -> jax.NamedSharding | None:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, jax.NamedSharding) and sharding.mesh.axis_names else None


def _automatic(mesh: Any) -> Any:
    return mesh.update(axis_types=(jax.sharding.AxisType.Auto,) * len(mesh.axis_names))
