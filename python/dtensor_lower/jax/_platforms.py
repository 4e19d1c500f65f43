"""Lowers functions, and makes meshes, for devices that this machine may not have."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from dtensor_lower.jax import _internals
from dtensor_lower.runtime.gpu_compiler import chip_of
from dtensor_passes.machine.presets import platform_of
from dtensor_passes.machine.topology import Topology


def lower_anywhere(
    trace: Callable[[], jax.stages.Traced], placed: Any, topology: Any
) -> tuple[jax.stages.Traced, jax.stages.Lowered]:
    """`placed` is a pytree with the arrays, shardings and meshes that say where the function runs.

    If they name only abstract meshes, the function is lowered for the platform of the `topology`. That gives Pallas
    kernels and cuDNN's attention the form that they have there.
    """
    shardings = (getattr(leaf, "sharding", leaf) for leaf in jax.tree.leaves(placed))
    meshes = [getattr(sharding, "mesh", sharding) for sharding in shardings]
    devices = next((list(mesh.devices.flat) for mesh in meshes if isinstance(mesh, jax.sharding.Mesh)), [])
    abstract = [mesh for mesh in meshes if isinstance(mesh, jax.sharding.AbstractMesh)]
    platform = own = _internals.platform_of((devices or jax.devices())[0])
    with contextlib.ExitStack() as stack:
        if abstract and not devices:
            machine = Topology.load(topology)
            platform = platform_of(machine.name) or own
            if platform == "cuda" and own != "cuda":
                stack.enter_context(_internals.imagined_cudnn((chip_of(machine).compute_capability, 0)))
        traced, mesh = trace(), max(abstract, key=lambda mesh: mesh.size, default=None)
        if mesh is not None and mesh.axis_names and _internals.needs_devices(traced):
            enough = devices if len(devices) == mesh.size else _internals.stand_in_devices(mesh.size)
            grid = np.reshape(enough, mesh.axis_sizes)
            stack.enter_context(jax.set_mesh(jax.sharding.Mesh(grid, mesh.axis_names, mesh.axis_types)))
            traced = trace()
        return traced, traced.lower(lowering_platforms=(platform,))


def automatic_mesh(
    sizes: Mapping[str, int], devices: Sequence[Any], is_ordered: bool
) -> jax.sharding.Mesh | jax.sharding.AbstractMesh:
    """It is abstract if there are no devices. JAX arranges them to suit their links, unless they are in order."""
    shape, names, types = tuple(sizes.values()), tuple(sizes), (jax.sharding.AxisType.Auto,) * len(sizes)
    if not devices:
        return jax.sharding.AbstractMesh(shape, names, types)
    if is_ordered:
        return jax.sharding.Mesh(np.reshape(devices, shape), names, types)
    return jax.make_mesh(shape, names, types, devices=devices)
