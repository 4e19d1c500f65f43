"""Traces a planned function in the setting that it was written for, whatever the plan's mesh and the caller's are.

With explicit axes a sharding is part of an array's type, and the function traces only for the types that it was
written for. So its arguments are first resharded to those. That leaves constraints in the module, which the plan
keeps or drops like any other annotation.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from dtensor_lower.jax._ports import partition_spec
from dtensor_passes.autoshard.options import Spec


class TraceContext(NamedTuple):
    """The current mesh, which may be empty. With explicit axes, `specs` has the sharding in each argument's type."""

    mesh: jax.sharding.AbstractMesh
    specs: tuple[Spec, ...]

    @staticmethod
    def of(leaves: Sequence[Any]) -> TraceContext:
        """Of a function's example arguments."""
        shardings = [getattr(leaf, "sharding", None) for leaf in leaves]
        named = [sharding if isinstance(sharding, jax.NamedSharding) else None for sharding in shardings]
        meshes = [*(sharding.mesh.abstract_mesh for sharding in named if sharding), jax.sharding.get_abstract_mesh()]
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return TraceContext(meshes[-1], ())

        def explicit(entry: Any) -> tuple[str, ...]:
            return tuple(
                name for name in (entry if isinstance(entry, tuple) else (entry,)) if name in mesh.explicit_axes
            )

        return TraceContext(mesh, tuple(tuple(map(explicit, one.spec)) if one else () for one in named))

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def retyped(*args: Any) -> Any:
            # The caller's mesh may be the planned one on other devices, as when a laptop has planned for a cluster.
            specs, current = iter(self.specs), jax.sharding.get_abstract_mesh()
            mesh = current if self.mesh.update(abstract_device=current.abstract_device) == current else self.mesh

            def with_type(leaf: Any) -> Any:
                if not isinstance(leaf, jax.core.Tracer):  # a static argument
                    return leaf
                return jax.sharding.reshard(leaf, jax.NamedSharding(mesh, partition_spec(next(specs))))

            with jax.sharding.use_abstract_mesh(mesh):
                return function(*(jax.tree.map(with_type, args) if self.specs else args))

        return retyped


def on_devices_like(mesh: jax.sharding.AbstractMesh, device: Any) -> jax.sharding.AbstractMesh:
    """An abstract mesh also names the kind of its devices, and a `shard_map` refuses a current mesh of another."""
    return mesh.update(abstract_device=jax.sharding.Mesh([device], "one").abstract_mesh.abstract_device)
