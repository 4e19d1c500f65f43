"""A JAX plan as a file: JSON, with each array and each choice on a line of its own."""

from __future__ import annotations

import ast
import json
import math
import os
from operator import index
from pathlib import Path
from typing import Any

import jax

from dtensor_dialect.errors import Error
from dtensor_lower._parse import decode
from dtensor_lower.jax._context import TraceContext, on_devices_like
from dtensor_lower.jax._plan import Plan, Signature
from dtensor_lower.jax._planned_module import Recorded
from dtensor_lower.jax._platforms import automatic_mesh
from dtensor_lower.jax._ports import Port
from dtensor_passes.autoshard.options import Spec
from dtensor_passes.spmd.record import PlanRecord

_LISTED = ("summary", "arguments", "results", "choices", "ops")
_DAMAGE = (ValueError, TypeError, AttributeError, SyntaxError, OverflowError, RecursionError)


def plan_text(plan: Plan) -> str:
    record, (static, donated, context, devices) = json.loads(plan._recorded.text), plan._signature
    has_devices = context.mesh.abstract_device is not None
    fields = {
        "version": record["version"],
        "summary": plan._summary.splitlines(),
        **{name: getattr(plan, name) for name in ("parallelism", "seconds", "bytes_per_device", "peak_bytes")},
        "platform": plan._recorded.platform,
        "devices": devices,
        "static_argnums": static,
        "donate_argnums": donated,
        "context": {"mesh": _axes_of(context.mesh), "specs": context.specs, "has_devices": has_devices},
        "annotated_arguments": [i for i, flag in enumerate(plan._recorded.annotated) if flag],
        "pytrees": repr(_skeleton((plan.in_shardings, plan.out_shardings))),
        "arguments": [port._asdict() for port in plan._recorded.arguments],
        "results": [port._asdict() for port in plan._recorded.results],
        **record,
    }
    lines = (f'  "{name}": {_lines(x) if name in _LISTED else _line(x)}' for name, x in fields.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def load_plan(path: str | os.PathLike[str], mesh: jax.sharding.Mesh | None = None) -> Plan:
    """Reads a plan that `Plan.save` wrote.

    It runs on the devices of `mesh`, in their order. By default those are the ones that it was made for, or else the
    first ones. If there are too few, its mesh is abstract.
    """
    try:
        return _plan_of(json.loads(decode(Path(path).read_bytes(), os.fspath(path))), mesh)
    except OSError as error:
        raise Error(f"cannot read the plan: {error.strerror}", os.fspath(path)) from None
    except json.JSONDecodeError as error:
        raise Error(f"the plan is no JSON: {error.msg}", f"{os.fspath(path)}:{error.lineno}:{error.colno}") from None
    except KeyError as error:
        raise Error(f"cannot load the plan: {error} is missing or unknown", os.fspath(path)) from None
    except _DAMAGE as error:
        raise Error(f"cannot load the plan: {error}", os.fspath(path)) from None


def _plan_of(data: Any, given: jax.sharding.Mesh | None) -> Plan:
    record, ids = PlanRecord.from_json(data), _numbers(data["devices"])
    sizes = dict(zip(record.mesh.mesh.names, record.mesh.mesh.sizes))
    count, by_id = math.prod(sizes.values()), {device.id: device for device in jax.devices()}
    if given is not None and given.size != count:
        raise ValueError(f"it is for {count} devices, and the mesh has {given.size}")
    ordered = [by_id[id_] for id_ in ids] if by_id.keys() >= set(ids) else []
    ordered = ordered if given is None else list(given.devices.flat)
    mesh = automatic_mesh(sizes, ordered or (jax.devices()[:count] if count <= len(by_id) else ()), bool(ordered))

    arguments, results = (tuple(_port(**one) for one in data[side]) for side in ("arguments", "results"))
    annotated = tuple(map(set(data["annotated_arguments"]).__contains__, range(len(arguments))))
    shardings = [port.sharding(mesh) for port in arguments + results]
    in_shardings, out_shardings = jax.tree.structure(ast.literal_eval(data["pytrees"])).unflatten(shardings)
    context = _context((ordered or jax.devices())[0], **data["context"])
    return Plan(
        mesh,
        in_shardings,
        out_shardings,
        float(data["seconds"]),
        index(data["bytes_per_device"]),
        index(data["peak_bytes"]),
        "\n".join(data["summary"]),
        Signature(_numbers(data["static_argnums"]), _numbers(data["donate_argnums"]), context, ids),
        Recorded(json.dumps(record.to_json()), arguments, results, annotated, data.get("platform")),
        str(data["parallelism"]),
    )


def _line(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _lines(values: list[Any]) -> str:
    return "[" + ",".join(f"\n    {_line(value)}" for value in values) + "\n  ]"


def _skeleton(tree: Any) -> Any:
    """A pytree that is a Python literal, with 0 for each leaf. Any other class becomes the tuple of its leaves."""
    if type(tree) in (tuple, list):
        return type(tree)(map(_skeleton, tree))
    if type(tree) is dict and all(type(key) in (str, int) for key in tree):
        return {key: _skeleton(value) for key, value in tree.items()}
    if isinstance(tree, jax.NamedSharding):
        return 0
    return None if tree is None else (0,) * len(jax.tree.leaves(tree))


def _axes_of(mesh: jax.sharding.AbstractMesh) -> list[tuple[str, tuple[int, str]]]:
    return [(name, (size, kind.name)) for name, size, kind in zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types)]


def _context(device: Any, mesh: Any, specs: Any, has_devices: bool = False) -> TraceContext:
    mesh = dict(mesh)
    sizes = tuple(index(size) for size, _ in mesh.values())
    kinds = tuple(jax.sharding.AxisType[kind] for _, kind in mesh.values())
    abstract = jax.sharding.AbstractMesh(sizes, tuple(mesh), kinds)
    return TraceContext(on_devices_like(abstract, device) if has_devices else abstract, tuple(map(_spec, specs)))


def _port(spec: Any, **fields: Any) -> Port:
    return Port(spec=_spec(spec), **fields)


def _spec(dims: Any) -> Spec:
    return tuple(tuple(map(str, axes)) for axes in dims)


def _numbers(listed: Any) -> tuple[int, ...]:
    return tuple(map(index, listed))
