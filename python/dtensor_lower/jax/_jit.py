"""`jax.jit` with our partitioner in the place of XLA's.

The function is JAX's own jitted one under a marked name, by which the hook knows its programs. So tracing,
transformations, caching, dispatch, donation and the arrays that go in and out are JAX's own.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import dtensor_lower
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.syntax import bytecode_of
from dtensor_lower.jax import _hook, _internals
from dtensor_lower.jax._compiler import Compiler
from dtensor_lower.jax._platforms import lower_anywhere


class Jits(NamedTuple):
    """JAX's own jitted functions."""

    marked: Any
    with_all_arguments: Any
    """It has no mark, and keeps the arguments that are not used."""


class Jitted:
    """What `jit` and `Plan.apply` give. Its methods take the function's own arguments."""

    def __init__(self, function: Callable[..., Any], jit_options: Mapping[str, Any], compiler: Compiler) -> None:
        functools.update_wrapper(self, function, updated=())

        @functools.wraps(function, updated=())
        def marked(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        marked.__name__ = getattr(function, "__name__", "function") + _hook.mark_for(compiler)
        self._function, self._marked, self._jit_options, self._compiler = function, marked, jit_options, compiler
        self._jits = self._jit_with(jit_options)
        self._placed: Any = jit_options.get("in_shardings"), jit_options.get("out_shardings")

    def _jit_with(self, options: Mapping[str, Any]) -> Jits:
        plain = jax.jit(self._function, **{**options, "keep_unused": True})
        return Jits(jax.jit(self._marked, **options), plain)

    def _to_trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Jits, tuple[Any, ...]]:
        return self._jits, tuple(args)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jits.marked(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As `jax.jit`'s. What it lowers is the partitioned program."""
        jits, args = self._to_trace(args, kwargs)
        return _Traced(jits.marked.trace(*args, **kwargs), self._compiler)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As `jax.jit`'s. Its text is that of the partitioned program, with its collectives."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """As `jax.jit`'s."""
        jits, args = self._to_trace(args, kwargs)
        return jits.marked.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """As `jax.jit`'s."""
        self._jits.marked.clear_cache()

    def module(self, /, *args: Any, **kwargs: Any) -> ir.Module:
        """The annotated program with global shapes, as the partitioner gets it."""
        return self._program(args, kwargs)[0]

    def explain(self, /, *args: Any, **kwargs: Any) -> Any:
        """The report of `dtensor_lower.explain`: each collective, its cost, its source line and its reason."""
        module, options = self._program(args, kwargs)
        return dtensor_lower.explain(module, **options)

    def verify(self, /, *args: Any, **kwargs: Any) -> Any:
        """Compares the partitioned program with the unsharded one, by `dtensor_lower.verify`.

        Both run on these arguments, which are not donated; or on seeded ones if any is a `jax.ShapeDtypeStruct`.
        """
        abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves((args, kwargs)))
        inputs = None if abstract else self._inputs(args, kwargs)
        module, options = self._program(args, kwargs)
        return dtensor_lower.verify(module, inputs=inputs, **options)

    def _program(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[ir.Module, Mapping[str, Any]]:
        """The global module, and the options with which a call on these arguments partitions it."""

        def trace() -> jax.stages.Traced:
            jits, given = self._to_trace(args, kwargs)
            return jits.with_all_arguments.trace(*given, **kwargs)

        topology = self._compiler.partition_options.get("topology")
        _, lowered = lower_anywhere(trace, (args, kwargs, self._placed), topology)
        compiler = self._compiler.for_target(_internals.target_of(lowered))
        return compiler.global_module(bytecode_of(lowered.compiler_ir())), compiler.partition_options

    def _inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[np.ndarray]:
        """The arguments of `@main`. Tracing tells them from the static ones, and gives them JAX's types."""

        @functools.wraps(self._function, updated=())
        def traced(*args: Any, **kwargs: Any) -> list[jax.Array]:
            arrays = [leaf for leaf in jax.tree.leaves((args, kwargs)) if isinstance(leaf, jax.core.Tracer)]
            return [
                jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in arrays
            ]

        static = {name: value for name, value in self._jit_options.items() if name.startswith("static_")}
        return [np.asarray(x) for x in jax.jit(traced, **static)(*args, **kwargs)]


def _copy_slots(source: object, target: object) -> None:
    for name in (name for class_ in type(source).__mro__ for name in getattr(class_, "__slots__", ())):
        if hasattr(source, name) and not name.startswith("__"):
            setattr(target, name, getattr(source, name))


class _Traced(jax.stages.Traced):
    def __init__(self, traced: jax.stages.Traced, compiler: Compiler) -> None:
        _copy_slots(traced, self)
        self._compiler = compiler

    def lower(self, **options: Any) -> jax.stages.Lowered:
        return _Lowered(super().lower(**options), self._compiler)


class _Lowered(jax.stages.Lowered):
    """Shows the partitioned program. It compiles as JAX's does, through the hook and the persistent cache."""

    def __init__(self, lowered: jax.stages.Lowered, compiler: Compiler) -> None:
        _copy_slots(lowered, self)
        self._compiler = compiler.for_target(_internals.target_of(lowered))
        if not jax.config.jax_compilation_cache_dir:  # With a cache, the passes may never be needed.
            _ = self._partitioned

    def compile(self, *args: Any, **kwargs: Any) -> jax.stages.Compiled:
        with _hook.reusing(super().compiler_ir(), self._compiler, vars(self).get("_partitioned")):
            return super().compile(*args, **kwargs)

    @functools.cached_property
    def _partitioned(self) -> ir.Module:
        module = super().compiler_ir()
        if not self._compiler.has_work_in(module):
            return module
        return self._compiler.partitioned(bytecode_of(module))

    def as_text(self, dialect: str | None = None, *, debug_info: bool = False) -> str:
        return _internals.as_text(self._partitioned, dialect, debug_info)

    def compiler_ir(self, dialect: str | None = None) -> Any:
        return _internals.as_compiler_ir(self._partitioned, dialect)


def jit(
    function: Callable[..., Any] | None = None, /, *, partition_options: Mapping[str, Any] | None = None, **options: Any
) -> Any:
    """A replacement for `jax.jit` whose programs are partitioned by `--spmd-partition`; XLA compiles and runs them.

    `options` are those of `jax.jit`, such as `in_shardings`, `out_shardings`, `static_argnums` and `donate_argnums`.
    `partition_options` are those of the pass, such as `{"strict": True}`. Without a function it gives a decorator.
    """
    if function is None:
        return functools.partial(jit, partition_options=partition_options, **options)
    return Jitted(function, options, Compiler.of(partition_options or {}))
