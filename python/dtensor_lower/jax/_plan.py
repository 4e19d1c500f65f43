"""The shardings that were chosen for a JAX function, and the function that runs in them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax

from dtensor_dialect.errors import Error
from dtensor_lower.jax._compiler import Compiler
from dtensor_lower.jax._context import TraceContext
from dtensor_lower.jax._jit import Jits, Jitted
from dtensor_lower.jax._planned_module import Recorded
from dtensor_lower.jax._ports import shaped, shardings_for


class Signature(NamedTuple):
    """How the planned function is called. `devices` are the ids of the mesh's, if their order was given."""

    static_argnums: tuple[int, ...]
    donate_argnums: tuple[int, ...]
    context: TraceContext
    devices: tuple[int, ...]


def dynamic(args: Sequence[Any], static_argnums: Sequence[int]) -> tuple[Any, ...]:
    static = {index % len(args) for index in static_argnums if args}
    return tuple(argument for index, argument in enumerate(args) if index not in static)


def with_dynamic(args: Sequence[Any], static_argnums: Sequence[int], arrays: Sequence[Any]) -> tuple[Any, ...]:
    """`args`, with `arrays` in the place of those that are not static."""
    replaced = dict(zip(dynamic(range(len(args)), static_argnums), arrays))
    return tuple(replaced.get(index, argument) for index, argument in enumerate(args))


@dataclass(frozen=True)
class Plan:
    """Shardings in the form that `jax.jit` and `jax.device_put` take, and what is predicted of a step on a device."""

    mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh
    in_shardings: tuple[Any, ...]
    out_shardings: Any
    seconds: float
    bytes_per_device: int
    peak_bytes: int
    _summary: str = field(repr=False)
    _signature: Signature = field(repr=False)
    _recorded: Recorded = field(repr=False)
    parallelism: str = ""
    """What the mesh's axes do, such as "data 4 × stage 8 × model 8, 64 micro-batches"."""

    def __str__(self) -> str:
        ports = self._recorded.arguments + self._recorded.results
        where = {None: "", "pinned_host": " on the host"}
        lines = (f"  {port.name}: {port.sharding(self.mesh).spec}{where[port.memory_kind]}" for port in ports)
        return "\n".join([self._summary, *lines])

    def apply(self, function: Callable[..., Any]) -> Jitted:
        """`dtensor_lower.jax.jit` by this plan. It solves nothing again, and refuses a function that is another."""
        return _Planned(function, self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as JSON, for `load_plan`."""
        from dtensor_lower.jax._stored import plan_text

        Path(path).write_text(plan_text(self), "utf-8")

    def shardings_of(self, *args: Any) -> tuple[Any, ...]:
        """`in_shardings` in the pytrees of these arrays or shapes: the function's arguments but the static ones."""
        return tuple(shardings_for("args", args, self._recorded.arguments, self.mesh))

    def place(self, *args: Any) -> tuple[Any, ...]:
        """The function's arguments, without the static ones, put on the devices in the plan's shardings."""
        return tuple(jax.device_put(args, self.shardings_of(*args)))


class _Planned(Jitted):
    """A plan lists its arrays without their pytrees, so `jax.jit` is called when the arguments are known."""

    def __init__(self, function: Callable[..., Any], plan: Plan) -> None:
        self._signature, self._recorded = signature, recorded = plan._signature, plan._recorded
        options = {"static_argnums": signature.static_argnums, "donate_argnums": signature.donate_argnums}
        function = signature.context.around(function)
        compiler = Compiler({"topology": recorded.record.topology}, recorded)
        super().__init__(function, options | {"keep_unused": True}, compiler)
        self._mesh = self._placed = plan.mesh
        self._shardings = [port.sharding(plan.mesh) for port in recorded.arguments]
        self._by_structure: dict[Any, Jits] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        def placed(leaf: Any, sharding: jax.NamedSharding) -> Any:
            is_ready = isinstance(leaf, jax.core.Tracer) or type(getattr(leaf, "sharding", None)) is jax.NamedSharding
            return leaf if is_ready else jax.device_put(leaf, sharding)

        jits, args = self._prepared(args, kwargs, placed)
        return jits.marked(*args)

    def _to_trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Jits, tuple[Any, ...]]:
        return self._prepared(args, kwargs, shaped)

    def _prepared(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], with_sharding: Callable[[Any, jax.NamedSharding], Any]
    ) -> tuple[Jits, tuple[Any, ...]]:
        """Each argument gets its sharding, since JAX would trace another program for one that has no mesh."""
        if kwargs:
            raise Error(f"a plan is for arguments by position, but {next(iter(kwargs))} is given by name")
        static = self._signature.static_argnums
        leaves, structure = jax.tree.flatten(arrays := dynamic(args, static))
        if structure not in self._by_structure:
            shardings = shardings_for("args", arrays, self._recorded.arguments, self._mesh)
            options = {**self._jit_options, "in_shardings": shardings}
            examples = with_dynamic(args, static, jax.tree.map(shaped, arrays, shardings))
            results = self._jit_with(options).marked.eval_shape(*examples)
            # A stated memory kind changes what JAX lowers, and only a mesh of real devices would imply one.
            ports = [port._replace(memory_kind=port.memory_kind or "device") for port in self._recorded.results]
            options["out_shardings"] = shardings_for("result", results, ports, self._mesh)
            self._by_structure[structure] = self._jit_with(options)
        arrays = structure.unflatten(map(with_sharding, leaves, self._shardings))
        return self._by_structure[structure], with_dynamic(args, static, arrays)

    def clear_cache(self) -> None:
        while self._by_structure:
            self._by_structure.popitem()[1].marked.clear_cache()
