"""Partitions an ordinary TensorFlow function."""

from __future__ import annotations

import functools
import inspect
import uuid
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from dtensor_dialect.errors import Error
from dtensor_dialect.mesh import Mesh
from dtensor_lower.runtime.tensorflow import tf
from dtensor_lower.tensorflow._arguments import (
    Held,
    as_argument,
    inputs_of,
    released,
    spec_if_tensor,
    tensor_or_variable,
)
from dtensor_lower.tensorflow._compiler_ir import dtype_of_input
from dtensor_lower.tensorflow._datasets import DATASETS, is_tracing, tracing
from dtensor_lower.tensorflow._guard import one_at_a_time
from dtensor_lower.tensorflow._layouts import DimAxes, leaf_axes
from dtensor_lower.tensorflow._mesh_function import Call, MeshFunction
from dtensor_lower.tensorflow._partitioning import Compiled, Compiler
from dtensor_lower.tensorflow._replay import READING_OPS, Replay
from dtensor_lower.tensorflow._shards import is_dtensor
from dtensor_lower.tensorflow._source import Line, Source


def function(
    f: Callable[..., Any] | None = None,
    *,
    mesh: Any,
    in_layouts: Sequence[Any] | None = None,
    out_layouts: Any = None,
    partition_options: Mapping[str, Any] | None = None,
    lower_options: Mapping[str, Any] | None = None,
) -> Any:
    """A `tf.function` that computes `f` on the devices of `mesh`, with TensorFlow's collective kernels.

    It takes and gives whole tensors, or DTensors, and updates the variables that `f` updates. XLA must be able to
    compile `f`, but for its reading of datasets. `in_layouts` has a layout for each positional argument but a
    method's `self`, and `out_layouts` is nested like the result. A layout is a `Layout`, or a tuple with an axis name
    or None for each dimension; None alone leaves the choice to the partitioner. The options are those of
    `--spmd-partition` and `--lower-collectives`, such as `{"nccl": True}`. Without `f`, it gives a decorator.
    """
    mesh = mesh if isinstance(mesh, Mesh) else Mesh.parse(mesh.to_string())
    compiler = Compiler(mesh, partition_options or {}, lower_options or {})

    def decorate(f: Callable[..., Any]) -> Any:
        name = getattr(f, "__name__", type(f).__name__).strip("<>")
        return _Partitioned(f, _Settings(name, Line.of(f), compiler, in_layouts, out_layouts)).as_function()

    return decorate if f is None else decorate(f)


@dataclass(frozen=True)
class _Settings:
    name: str
    line: Line
    compiler: Compiler
    in_layouts: Sequence[Any] | None
    out_layouts: Any
    captured_layouts: Mapping[Hashable, DimAxes | None] = field(default_factory=dict)  # by `tensor.ref()`


class _Trace(NamedTuple):
    function: Any  # a ConcreteFunction
    source: Source
    needs_replay: bool  # since it reads a dataset, or captures a TensorArray


class _Partitioned:
    """Traces the function for each signature, as `tf.function` does, and partitions each trace once."""

    def __init__(self, f: Callable[..., Any], settings: _Settings) -> None:
        self._f, self._settings, self._place = f, settings, str(settings.line)
        parameters = () if inspect.isbuiltin(f) else inspect.signature(f).parameters.values()
        self._positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._tracer = tf.function(self._called, jit_compile=True, autograph=True)
        self._lock_name = f"dtensor_lower_{uuid.uuid4().hex}"
        self._traces: dict[Any, _Trace] = {}
        self._compiled: dict[Hashable, Compiled] = {}

    def as_function(self) -> Any:
        function = MeshFunction.of(self.call, self._prepare, self._settings.name)
        function.bind = self._bound
        return function

    def _bound(self, instance: weakref.ref[Any]) -> Any:
        f = self._f

        def method(*args: Any, **kwargs: Any) -> Any:
            return f(instance(), *args, **kwargs)

        method.__signature__ = inspect.signature(functools.partial(f, None))  # type: ignore[attr-defined]
        return _Partitioned(method, self._settings).as_function()

    def _called(self, args: Any, kwargs: Any) -> Any:
        args, kwargs = released((args, kwargs))
        with tracing():
            return self._f(*args, **kwargs)

    def _prepare(self, args: Any, kwargs: Any) -> Call:
        """Holds the variables that TensorFlow would read into tensors, or that would be inputs twice."""
        if is_tracing():
            return Call(args, kwargs, is_direct=True)
        args, kwargs = tf.nest.map_structure(as_argument, (args, kwargs))
        for parameter in self._positional[len(args) : len(self._settings.in_layouts or ())]:
            if parameter.name not in kwargs and parameter.default is parameter.empty:
                break
            args += (as_argument(kwargs.pop(parameter.name, parameter.default)),)  # so that it gets its layout
        trace, inputs = self._trace(args, kwargs)
        handles = [x.ref() for x in inputs if isinstance(x, tf.Tensor) and x.dtype == tf.resource]
        given = [x.handle.ref() for x in tf.nest.flatten((args, kwargs)) if isinstance(x, tf.Variable)]
        if len(set(handles)) < len(handles) or len(set(given)) < len(given):
            held = tf.nest.map_structure(lambda x: Held(x) if isinstance(x, tf.Variable) else x, (args, kwargs))
            args, kwargs = held
        return Call(args, kwargs, tf.executing_eagerly() and not trace.needs_replay and any(map(is_dtensor, inputs)))

    def _trace(self, args: Any, kwargs: Any) -> tuple[_Trace, list[Any]]:
        """The trace and its inputs: tensors, and handles of variables. What it captures comes last."""
        traced = self._tracer.get_concrete_function(*tf.nest.map_structure(spec_if_tensor, (args, kwargs)))
        if traced not in self._traces:
            source = Source(traced, self._settings.line)
            has_variants = any(x.dtype == tf.variant for x in traced.inputs)
            self._traces[traced] = _Trace(traced, source, has_variants or source.has_op(*READING_OPS))
        given = [x for leaf in tf.nest.flatten((args, kwargs)) for x in inputs_of(leaf)]
        return self._traces[traced], given + traced.captured_inputs

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():  # The partitioned function around this one takes it in, and chooses its layouts.
            f = tf.__internal__.autograph.tf_convert(self._f, tf.__internal__.autograph.control_status_ctx())
            return f(*args, **kwargs)
        trace, inputs = self._trace(args, kwargs)
        if len(inputs) != len(trace.function.inputs):
            raise Error("expected nests of dense tensors, variables and Python values", self._place)
        if not tf.executing_eagerly() and any(map(is_dtensor, inputs)):
            message = "DTensors need an eager call; write the loop or the function around this one in plain Python"
            raise Error(message, self._place)
        given, by_identity = self._layouts(args, kwargs)
        layouts = (*given, *(by_identity.get(x.ref()) for x in inputs[len(given) :]))
        run, outputs = functools.partial(self._run, trace, layouts), trace.function.structured_outputs
        leaves = tf.nest.flatten(outputs, expand_composites=True)
        if trace.needs_replay:
            results = iter(self._replay(trace, inputs, by_identity, self._element_layouts(args)))
        elif all(x.dtype == tf.resource or x.shape.is_fully_defined() for x in inputs):
            results = iter(one_at_a_time(self._lock_name, run, inputs))
        else:  # Only the running graph knows the shapes, such as that of a dataset's last batch.
            tensors = [leaf for leaf in leaves if leaf is not None]
            computed = tf.py_function(run, inputs, [x.dtype for x in tensors])
            results = (tf.ensure_shape(x, like.shape) for x, like in zip(computed, tensors))
        flat = [None if leaf is None else next(results) for leaf in leaves]
        return tf.nest.pack_sequence_as(outputs, flat, expand_composites=True)

    def _run(self, trace: _Trace, layouts: tuple[DimAxes | None, ...], *inputs: Any) -> list[Any]:
        values = [
            tf.raw_ops.ReadVariableOp(resource=x, dtype=dtype_of_input(like, trace.source))
            if x.dtype == tf.resource
            else x
            for x, like in zip(inputs, trace.function.inputs)
        ]
        compiler = self._settings.compiler
        signature = compiler.signature(values, layouts, self._place)
        if (key := (trace.function, signature)) not in self._compiled:
            self._compiled[key] = compiler.compile(trace.function, trace.source, signature, self._settings.out_layouts)
        program, written = self._compiled[key]
        results, updated = program(values, written)
        for index, value in zip(written, updated):
            tf.raw_ops.AssignVariableOp(resource=inputs[index], value=value)
        return results

    def _layouts(self, args: Any, kwargs: Any) -> tuple[list[DimAxes | None], dict[Hashable, DimAxes | None]]:
        """Those of the inputs that the trace takes, and by `ref()` those of all that it may capture."""
        stated, mesh = self._settings.in_layouts, self._settings.compiler.mesh
        in_layouts = [None] * len(args) if stated is None else list(stated)
        in_layouts += [None for p in self._positional[len(in_layouts) : len(args)] if p.default is not p.empty]
        if len(in_layouts) != len(args):
            raise Error(f"in_layouts has {len(stated or ())} entries, but got {len(args)} arguments", self._place)
        given, by_identity = [], dict(self._settings.captured_layouts)
        for index, (argument, layout) in enumerate(zip((*args, kwargs), [*in_layouts, None])):
            plain = tf.nest.map_structure(tensor_or_variable, argument)
            axes = leaf_axes(plain, layout, mesh, f"in_layouts[{index}]", self._place)
            for leaf, value, own in zip(tf.nest.flatten(argument), tf.nest.flatten(plain), axes):
                if value is not None:
                    given += [] if isinstance(leaf, Held) else [own]
                    key = (value.handle if isinstance(value, tf.Variable) else value).ref()
                    by_identity[key] = by_identity.get(key) if own is None else own
        return given, by_identity

    def _element_layouts(self, args: Any) -> list[tuple[Any, Any]]:
        """The spec of each given dataset's elements, and their layout."""
        given = zip(args, self._settings.in_layouts or ())
        return [(x.element_spec, layout) for x, layout in given if isinstance(x, DATASETS)]

    def _replay(
        self,
        trace: _Trace,
        inputs: Sequence[Any],
        layouts: dict[Hashable, DimAxes | None],
        element_layouts: Sequence[tuple[Any, Any]],
    ) -> list[Any]:
        """An element is known by its types and shapes, so it keeps its layout after a `take` or a `shuffle`."""
        settings = replace(self._settings, in_layouts=None, out_layouts=None, captured_layouts=layouts)

        def on_element(tensors: Sequence[Any]) -> None:
            for spec, layout in element_layouts:
                if tf.nest.flatten(spec) == [*map(spec_if_tensor, tensors)]:
                    element = tf.nest.pack_sequence_as(spec, list(tensors))
                    axes = leaf_axes(element, layout, settings.compiler.mesh, "a dataset's layout", self._place)
                    layouts.update(zip((x.ref() for x in tensors), axes))

        def partition(compute: Callable[[], list[Any]]) -> list[Any]:
            return _Partitioned(tf.autograph.experimental.do_not_convert(compute), settings).call()

        replay = Replay(trace.function, settings.line, partition, on_element)
        return tf.function(lambda: replay(inputs), autograph=False)()
