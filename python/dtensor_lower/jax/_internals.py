"""The one module that touches JAX's private names. It imports JAX only when it is called."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dtensor_dialect._jaxlib import ir, xla_client
from dtensor_dialect.errors import Error

_OLDEST, _TOO_NEW = (0, 10, 2), (0, 13)
_CUDNN_VERSION = 91100
_NEEDED_PARAMETERS = {
    "compile_or_get_cached": {"computation", "executable_devices", "compile_options"},
    "backend_compile_and_load": {"module", "options"},
}


class Target(NamedTuple):
    """What a program is compiled for: its devices in their order, if it has any, and the `compiler_options`."""

    devices: Sequence[Any]
    flags: Mapping[str, Any]


class Hooks(NamedTuple):
    """Each gets what JAX would do as a function, and may call it."""

    compile_or_load: Callable[[ir.Module, Target, Callable[[], Any]], Any]
    """Of the module and its target. JAX's function looks in the persistent cache, and compiles on a miss."""
    compile: Callable[[ir.Module, Callable[[ir.Module], Any]], Any]
    """Of the module that missed the cache. JAX's function hands a module to XLA."""
    cache_key: Callable[[], str]
    """What is added to the key of the persistent cache."""


def check_version() -> None:
    import jax

    advice = "pip install 'jax>=0.10.2,<0.13'"
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", jax.__version__)[:3])) < _TOO_NEW:
        raise Error(f"dtensor-lower does not know how jax {jax.__version__} compiles programs; {advice}")


@functools.cache
def install(hooks: Hooks) -> None:
    """Puts the hooks between JAX and XLA, for the life of the process."""
    import jax
    from jax._src import cache_key, compiler

    for name, parameters in _NEEDED_PARAMETERS.items():
        if not hasattr(compiler, name) or not parameters <= set(inspect.signature(getattr(compiler, name)).parameters):
            raise Error(f"jax {jax.__version__} has no {name} as dtensor-lower knows it; install a released JAX")
    outer, inner, own_key = compiler.compile_or_get_cached, compiler.backend_compile_and_load, cache_key.custom_hook
    outer_signature, inner_signature = inspect.signature(outer), inspect.signature(inner)

    @functools.wraps(outer)
    def compile_or_get_cached(*args: Any, **kwargs: Any) -> Any:
        given = outer_signature.bind(*args, **kwargs).arguments
        target = Target(tuple(given["executable_devices"]), dict(given["compile_options"].env_option_overrides))
        return hooks.compile_or_load(given["computation"], target, lambda: outer(**given))

    @functools.wraps(inner)
    def backend_compile_and_load(*args: Any, **kwargs: Any) -> Any:
        given = inner_signature.bind(*args, **kwargs).arguments

        def by_xla(module: ir.Module) -> Any:
            options = given["options"]
            if module is not given["module"] and not options.executable_build_options.use_shardy_partitioner:
                options = copy.deepcopy(options)
                options.executable_build_options.use_shardy_partitioner = True  # which is how ours is spelt
            return inner(**{**given, "module": module, "options": options})

        return hooks.compile(given["module"], by_xla)

    compiler.compile_or_get_cached, compiler.backend_compile_and_load = compile_or_get_cached, backend_compile_and_load
    cache_key.custom_hook = lambda: own_key() + hooks.cache_key()


def target_of(lowered: Any) -> Target:
    """Of a `jax.stages.Lowered`. A program on an `AbstractMesh` has no devices."""
    lowering = lowered._lowering
    return Target(tuple(lowering._device_list or ()), dict(lowering._compiler_options_kvs))


def lowered_for(lowered: Any) -> str:
    """The platform of a `jax.stages.Lowered`."""
    return str(lowered._lowering._platforms[0])


def platform_of(device: Any) -> str:
    """As `lowering_platforms` names it: a device says only "gpu" where that needs "cuda" or "rocm"."""
    if device.platform != "gpu":
        return str(device.platform)
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def needs_devices(traced: Any) -> bool:
    """Whether JAX lowers the function only for real devices, as it does cuDNN's attention and callbacks."""
    from jax._src import dispatch

    return bool(dispatch.jaxpr_has_prim_requiring_devices(traced.jaxpr.jaxpr))


def stand_in_devices(count: int) -> list[Any]:
    """Virtual CPUs of a client of their own, which JAX's back ends know nothing of."""
    return list(xla_client().make_cpu_client(num_devices=count).devices())


@contextlib.contextmanager
def imagined_cudnn(capability: tuple[int, int]) -> Iterator[None]:
    """Meanwhile JAX traces cuDNN's attention as for a GPU of this compute capability, without looking for one."""
    from unittest import mock

    from jax._src.cudnn import fused_attention_stablehlo

    def parsed(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split(".")))

    with mock.patch.multiple(
        fused_attention_stablehlo,
        check_cudnn_version=lambda: _CUDNN_VERSION,
        check_compute_capability=lambda least: capability >= parsed(least),
        is_cuda_compute_capability_equal=lambda other: capability == parsed(other),
    ):
        yield


def coordination_client() -> Any:
    """The store of keys and values that the processes of a job share; None outside `jax.distributed`."""
    from jax._src import distributed

    return distributed.global_state.client


def is_first_process() -> bool:
    """Unlike `jax.process_index`, this starts no back end."""
    from jax._src import distributed

    return bool(distributed.global_state.process_id == 0)


def as_text(module: ir.Module, dialect: str | None, debug_info: bool) -> str:
    return _lowering_of(module).as_text(dialect, debug_info=debug_info)


def as_compiler_ir(module: ir.Module, dialect: str | None) -> Any:
    return _lowering_of(module).compiler_ir(dialect)


def _lowering_of(module: ir.Module) -> Any:
    from jax._src import stages

    lowering = stages.Lowering()
    lowering.stablehlo, lowering.compile_args = lambda: module, {"tuple_args": False}
    return lowering


def merge_modules(target: ir.Module, name: str, source: ir.Module) -> str:
    """Moves the symbols of `source` into `target`, and gives the new name of its `@main`."""
    from jax._src.interpreters import mlir

    return mlir.merge_mlir_modules(target, name, source)


class CustomPartitioning:
    """The user's callbacks for one `@CustomSPMDPartitioning` call. Shardings are HloSharding text."""

    def __init__(self, call: ir.Operation) -> None:
        from jax._src import custom_partitioning
        from jax._src.interpreters import mlir

        self._jax, self._key = custom_partitioning, call.attributes["backend_config"].value_bytes
        self._callbacks = custom_partitioning._sharding_callbacks.get(self._key)
        if self._callbacks is None:
            raise Error("the callbacks of this custom_partitioning are gone; lower the function again", call.location)
        dtypes = {make(): dtype for dtype, make in mlir._dtype_to_ir_type.items() if dtype.itemsize}
        shape = xla_client().Shape
        self._operands, results = (
            [shape.array_shape(dtypes[x.type.element_type], x.type.shape) for x in side]
            for side in (call.operands, call.results)
        )
        self._result = results[0] if len(results) == 1 else shape.tuple_shape(results)

    @property
    def infers_results(self) -> bool:
        """With Shardy off, a callback takes the place of the sharding rule."""
        return getattr(self._callbacks, "infer_sharding_from_operands", None) is not None

    @property
    def is_cudnn(self) -> bool:
        return str(getattr(self._callbacks.partition, "__module__", "")).startswith("jax._src.cudnn.")

    def infer_results(self, operands: Sequence[str]) -> list[str]:
        infer = self._jax._custom_partitioning_infer_sharding_from_operands
        return self._texts(infer(self._operands, self._parsed(operands), self._result, self._key))

    def partition(self, operands: Sequence[str], results: Sequence[str]) -> tuple[bytes, list[str], list[str]]:
        """The per-device function as a module's bytecode, and the shardings that it needs and gives."""
        result = self._jax._pack_result_sharding(self._result, self._parsed(results))
        bytecode, needed, given = self._jax._custom_partitioning_partition(
            self._operands, self._parsed(operands), self._result, result, self._key
        )
        return bytecode, list(map(str, needed)), self._texts(given)

    def _parsed(self, texts: Sequence[str]) -> list[Any]:
        return [xla_client().HloSharding.from_string(text) for text in texts]

    def _texts(self, result: Any) -> list[str]:
        return list(map(str, result.tuple_elements() if self._result.is_tuple() else [result]))
