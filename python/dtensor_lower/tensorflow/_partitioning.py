"""From a trace and the layouts of its inputs to a program for the mesh."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dtensor_dialect.edit import replace_op
from dtensor_dialect.errors import Error
from dtensor_dialect.layout import Layout
from dtensor_dialect.mesh import Mesh
from dtensor_lower._pass_manager import PassManager
from dtensor_lower._run import LoweredProgram
from dtensor_lower.runtime.tensorflow import tf
from dtensor_lower.tensorflow._compiler_ir import compiler_ir
from dtensor_lower.tensorflow._layouts import DimAxes, annotate, axes_of, constrain, is_on, leaf_axes
from dtensor_lower.tensorflow._program import MeshProgram
from dtensor_lower.tensorflow._shards import Devices, is_dtensor, nearest_specs
from dtensor_lower.tensorflow._source import Source
from dtensor_passes import registry
from dtensor_passes.options import with_keywords


class Input(NamedTuple):
    spec: Any  # a static tf.TensorSpec
    is_dtensor: bool
    has: DimAxes | None  # the layout of a DTensor on the function's mesh
    wanted: DimAxes | None  # by the user


class Compiled(NamedTuple):
    program: MeshProgram
    written: list[int]  # as in CompilerIr


class Compiler:
    def __init__(self, mesh: Mesh, partition_options: Mapping[str, Any], lower_options: Mapping[str, Any]) -> None:
        self.mesh, self._devices, device = mesh, Devices.of(mesh), (mesh.device_type or "CPU").lower()
        options = {
            "spmd-partition": {"backend": device, "num_partitions": mesh.size, **partition_options},
            "optimize-collectives": {},
            "lower-collectives": {"device": device, **lower_options, "target": "tf"},
        }
        self._passes = PassManager()
        for name, keywords in options.items():
            self._passes.add(with_keywords(registry.pass_class(name), keywords), name)

    def signature(self, values: Sequence[Any], layouts: Sequence[DimAxes | None], place: str) -> tuple[Input, ...]:
        inputs = []
        for value, wanted in zip(values, layouts):
            if not value.shape.is_fully_defined():
                raise Error(f"partitioning needs static shapes, but a variable has the shape {value.shape}", place)
            own = Layout.parse(tf.experimental.dtensor.fetch_layout(value).to_string()) if is_dtensor(value) else None
            has = axes_of(own.specs) if own and is_on(own, self.mesh) else None
            inputs.append(Input(tf.TensorSpec(value.shape, value.dtype), own is not None, has, wanted))
        return tuple(inputs)

    def compile(self, traced: Any, source: Source, inputs: Sequence[Input], out_layouts: Any) -> Compiled:
        """No client ever puts a result together from shards that DTensor could not hold, or that others have.

        So where a result would be split like that, the program is partitioned again, and gathers it itself.
        """
        outputs = traced.structured_outputs
        layouts = leaf_axes(outputs, out_layouts, self.mesh, "out_layouts", str(source.line))
        results = [axes for leaf, axes in zip(tf.nest.flatten(outputs, True), layouts) if leaf is not None]
        gives_dtensors = any(x.is_dtensor for x in inputs)
        if self._devices.span_clients and not gives_dtensors:
            results = [()] * len(results)
        compiled = self._partition(traced, source, inputs, results)
        if gives_dtensors:
            nearest = [nearest_specs(result, self.mesh) for result in compiled.program.results[: len(results)]]
            if not all(is_exact for _, is_exact in nearest):
                return self._partition(traced, source, inputs, [axes_of(specs) for specs, _ in nearest])
        return compiled

    def _partition(
        self, traced: Any, source: Source, inputs: Sequence[Input], results: Sequence[DimAxes | None]
    ) -> Compiled:
        module, written, relayouts = compiler_ir(traced, source, [x.spec for x in inputs])
        arguments = [x.wanted if x.has is None else x.has for x in inputs]
        whole = self._devices.span_clients
        updates = [() if whole and not inputs[index].is_dtensor else arguments[index] for index in written]
        main = annotate(module, self.mesh, arguments, [*results, *updates])
        for index, argument in enumerate(main.arguments):
            if (wanted := inputs[index].wanted) is not None and wanted != arguments[index]:
                constrain(argument, wanted)
        for op, layout in relayouts:
            if not is_on(layout, self.mesh):
                raise Error(f"relayout is to the mesh {layout.mesh}, but the function runs on {self.mesh}", op.location)
            constrain(op.result, axes_of(layout.specs))
            replace_op(op, op.operands)
        self._passes.run(module)
        return Compiled(MeshProgram(LoweredProgram.of(module, "tf"), self._devices), written)
