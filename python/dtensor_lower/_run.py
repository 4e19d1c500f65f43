"""Runs a per-device program on virtual CPU devices."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from dtensor_dialect._jaxlib import ir, make_context
from dtensor_dialect.attributes import read_mesh
from dtensor_dialect.collective import DYNAMIC
from dtensor_dialect.errors import Error
from dtensor_dialect.limits import MAX_RUN_DEVICES
from dtensor_dialect.reader import KINDS, RESHARDS, find_collectives
from dtensor_dialect.replica_groups import GROUPED, device_counts
from dtensor_dialect.reshard import find_reshards
from dtensor_dialect.syntax import bytecode_of, parse_mlir
from dtensor_dialect.walk import all_ops, ops_named
from dtensor_lower._parse import copy_of
from dtensor_lower._pass_manager import PassManager
from dtensor_lower.runtime.arrays import converted, random_array, value_type
from dtensor_lower.runtime.isolation import call_isolated
from dtensor_passes.analysis.calls import main_function
from dtensor_passes.lowering.tensorflow.device_ids import has_device_id
from dtensor_passes.lowering.tensorflow.keys import KEYED_KERNELS

Engine = Literal["xla", "tf"]
Arrays = dict[int, list[np.ndarray]]  # by device id
_KERNELS = {*KEYED_KERNELS, *GROUPED, "stablehlo.collective_permute"}


def run(
    module: ir.Module,
    inputs: Mapping[int, Sequence[ArrayLike]] | Sequence[Sequence[ArrayLike]] | None = None,
    *,
    engine: Engine | None = None,
    devices: int | None = None,
    seed: int = 0,
    timeout: float = 300,
) -> Arrays:
    """Runs `@main` of a per-device module, in a process of its own, and returns each device id's results.

    Collectives that are not lowered yet are lowered in a copy. `inputs` has each device's arguments, without the
    device id; by default they are small whole numbers drawn from `seed`. `engine` defaults to TensorFlow if the module
    has `tf.*` ops, and `devices` to those of its meshes or its `mhlo.num_partitions`.
    """
    given = None if inputs is None else dict(inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs))
    program = LoweredProgram.of(
        module, engine, range(devices) if devices else sorted(given or ()), exactly=bool(devices)
    )
    return call_isolated(LoweredProgram.execute, program, program.inputs(given, seed), timeout=timeout)


@dataclass(frozen=True)
class LoweredProgram:
    """A module that is lowered for an engine, and the devices that run it."""

    bytecode: bytes
    filename: str
    engine: Engine
    ids: tuple[int, ...]

    @staticmethod
    def of(
        module: ir.Module,
        engine: Engine | None,
        devices: Sequence[int] = (),
        exactly: bool = False,
        device_type: str | None = None,
    ) -> LoweredProgram:
        """`devices` are the ids for a module that names none, or with `exactly` for any. They are CPUs by default."""
        filename = getattr(module.context, "source_name", "<input>")
        module = copy_of(module)
        engine = engine or ("tf" if any(op.name.startswith(("tf.", "tf_")) for op in all_ops(module)) else "xla")
        PassManager().run(module)
        ids: Sequence[int] = _mesh_ids(module)
        if engine == "xla" or any(op.name.startswith(("stablehlo.", *KINDS, *RESHARDS)) for op in all_ops(module)):
            options = "target=stablehlo" if engine == "xla" else f"target=tf device={device_type or 'cpu'}"
            PassManager.parse(f"lower-collectives{{{options}}}").run(module)
        if engine == "xla" or not ids:
            count = math.prod(device_counts(module))
            if count == 1 and not devices and (kernels := ops_named(module, _KERNELS)):
                advice = "give --devices, or in Python `devices` or `mesh`"
                raise Error(f"the module does not say how many devices it runs on; {advice}", kernels[0].location)
            ids = range(count) if count > 1 else devices or [0]
        if exactly and len(devices) != len(ids):
            raise Error(f"the module runs on {len(ids)} devices, not {len(devices)}", filename)
        if ids[0] < 0 or ids[-1] >= MAX_RUN_DEVICES:
            raise Error(f"can run on devices 0 to {MAX_RUN_DEVICES - 1} only", filename)
        return LoweredProgram(bytecode_of(module), filename, engine, tuple(ids))

    def load(self) -> tuple[ir.Module, ir.Operation, bool]:
        """The module, its main function, and whether that takes the device id."""
        module = parse_mlir(self.bytecode, make_context(self.filename))
        if (main := main_function(module)) is None:
            raise Error("there is no @main function to run", self.filename)
        with module.context:
            takes_id = self.engine == "tf" and len(main.body.arguments) > 0 and has_device_id(main)
        return module, main.op, takes_id

    def inputs(self, given: Mapping[int, Sequence[ArrayLike]] | None, seed: int = 0) -> Arrays:
        """The given inputs in the types that `@main` takes, or seeded ones."""
        _module, main, takes_id = self.load()
        types = [value_type(type_) for type_ in main.regions[0].blocks[0].arguments.types]
        if takes_id:
            del types[0]
        if given is None:
            rng = np.random.default_rng(seed)
            return {device: [random_array(type_, rng) for type_ in types] for device in self.ids}
        if sorted(given) != list(self.ids):
            raise Error(f"got inputs for the devices {sorted(given)}; expected {list(self.ids)}", main.location)
        for device, arrays in given.items():
            if len(arrays) != len(types):
                raise Error(f"device {device} has {len(arrays)} inputs; expected {len(types)}", main.location)
        return {
            d: [_checked(x, types[i], f"input {i} of device {d}") for i, x in enumerate(given[d])] for d in self.ids
        }

    def execute(self, inputs: Arrays) -> Arrays:
        """In this process."""
        module, main, takes_id = self.load()
        if self.engine == "tf":
            from dtensor_lower.runtime import tensorflow

            if takes_id:
                inputs = {device: [np.array(device, np.int32), *inputs[device]] for device in self.ids}
            return tensorflow.run_per_device(main, inputs)
        from dtensor_lower.runtime import xla

        with module.context:
            main.attributes["sym_name"] = ir.StringAttr.get("main")
        replicas = len(self.ids) // device_counts(module)[1]
        return dict(enumerate(xla.run_per_device(bytecode_of(module), [inputs[d] for d in self.ids], replicas)))


def _mesh_ids(module: ir.Module) -> list[int]:
    meshes = {c.mesh for _, c in find_collectives(module)} | {move.mesh for _, move in find_reshards(module)}
    for cluster in ops_named(module, ("tf_device.cluster",)):
        try:
            meshes |= {read_mesh(cluster.attributes["_mesh"], "_mesh")} if "_mesh" in cluster.attributes else set()
        except ValueError as error:
            raise Error(str(error), cluster.location) from None
    return sorted({device for mesh in meshes for device in mesh.ids})


def _checked(value: ArrayLike, type_: ir.Type, name: str) -> np.ndarray:
    if not isinstance(type_, ir.ShapedType):
        raise Error(f"{name} has type {type_}; only tensors can be given")
    array = np.asarray(value)
    shape = type_.shape if type_.has_rank else array.shape
    if len(shape) != array.ndim or any(want not in (got, DYNAMIC) for want, got in zip(shape, array.shape)):
        raise Error(f"{name} has shape {list(array.shape)}; expected {type_}")
    return converted(array, type_, name)
