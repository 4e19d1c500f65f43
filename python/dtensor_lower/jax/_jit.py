"""`jax.jit` with our partitioner in the place of XLA's.

The function is traced by `jax.jit` itself, and its results pass through one more primitive. JAX lowers that primitive
last, when `@main` holds the whole global program, and its rule swaps the body for the partitioned one. So caching,
dispatch, donation and the arrays that go in and out are JAX's own.
"""

from __future__ import annotations

import contextvars
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import dtensor_lower
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import Error
from dtensor_lower.jax._swap import Rewrite, global_module, swap_body
from dtensor_passes.spmd.spmd_partition import SpmdPartition

# Set while one of our functions is called or lowered. JAX lowers an enclosing `jax.jit` after that has ended.
_outermost = contextvars.ContextVar("outermost", default=False)


def _refuse_nesting(*_: Any, **__: Any) -> NoReturn:
    raise Error(
        "a function from dtensor_lower.jax.jit cannot be called under jax.jit, jax.grad or another transformation; "
        "apply dtensor_lower.jax.jit last, to the transformed function"
    )


def _lower(ctx: Any, *results: ir.Value, partition: Rewrite) -> Sequence[ir.Value]:
    if not _outermost.get():
        _refuse_nesting()
    return swap_body(ctx.module_context.module, results, partition)


_partition = Primitive("dtensor_partition")
_partition.multiple_results = True
_partition.def_impl(lambda *results, partition: results)
_partition.def_abstract_eval(lambda *results, partition: results)
mlir.register_lowering(_partition, _lower, cacheable=False)
ad.primitive_jvps[_partition] = batching.fancy_primitive_batchers[_partition] = _refuse_nesting


class Jitted:
    """A function that `jit` compiles. Its methods take the function's own arguments."""

    def __init__(
        self,
        function: Callable[..., Any],
        jit_options: Mapping[str, Any],
        partition_options: Mapping[str, Any],
        annotate: Rewrite = lambda module: module,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._jit_options = function, jit_options
        self._partition_options, self._annotate = dict(partition_options), annotate
        manager = dtensor_lower.PassManager().add(SpmdPartition(**partition_options), "spmd-partition")
        manager.add("optimize-collectives,lower-collectives{target=stablehlo}")

        def partition(module: ir.Module) -> ir.Module:
            manager.run(module := annotate(module))
            return module

        @functools.wraps(function, updated=())
        def partitioned(*args: Any, **kwargs: Any) -> Any:
            results, tree = jax.tree.flatten(function(*args, **kwargs))
            if not results:
                raise Error("the function returns no arrays; dtensor_lower.jax.jit needs at least one")
            return jax.tree.unflatten(tree, _partition.bind(*results, partition=partition))

        self._partitioned = jax.jit(partitioned, **jit_options)
        self._whole = jax.jit(function, **{**jit_options, "keep_unused": True})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _outermost.get():  # a part of a larger program, which is partitioned as a whole
            return self._whole(*args, **kwargs)
        token = _outermost.set(True)
        try:
            return self._partitioned(*args, **kwargs)
        finally:
            _outermost.reset(token)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As `jax.jit`'s. The lowered program is the partitioned one, with its collectives."""
        return lowered(self._partitioned, args, kwargs)

    def module(self, /, *args: Any, **kwargs: Any) -> ir.Module:
        """The annotated program with global shapes, as the partitioner gets it."""
        return self._annotate(global_module(lowered(self._whole, args, kwargs).compiler_ir()))

    def explain(self, /, *args: Any, **kwargs: Any) -> Any:
        """The report of `dtensor_lower.explain`: each collective, its cost, its source line and its reason."""
        return dtensor_lower.explain(self.module(*args, **kwargs), **self._partition_options)

    def verify(self, /, *args: Any, **kwargs: Any) -> Any:
        """Compares the partitioned program with the unsharded one, by `dtensor_lower.verify`.

        Both run on these arguments, which are not donated; or on seeded ones if any is a `jax.ShapeDtypeStruct`.
        """
        abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves((args, kwargs)))
        inputs = None if abstract else self._inputs(args, kwargs)
        return dtensor_lower.verify(self.module(*args, **kwargs), inputs=inputs, **self._partition_options)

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


def lowered(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> jax.stages.Lowered:
    token = _outermost.set(True)
    try:
        return function.lower(*args, **kwargs)
    finally:
        _outermost.reset(token)


def jit(
    function: Callable[..., Any] | None = None, /, *, partition_options: Mapping[str, Any] | None = None, **options: Any
) -> Any:
    """A replacement for `jax.jit` whose programs are partitioned by `--spmd-partition`; XLA compiles and runs them.

    `options` are those of `jax.jit`, such as `in_shardings`, `out_shardings`, `static_argnums` and `donate_argnums`.
    `partition_options` are those of the pass, such as `{"strict": True}`. Without a function it gives a decorator.
    """
    if function is None:
        return functools.partial(jit, partition_options=partition_options, **options)
    return Jitted(function, options, partition_options or {})
