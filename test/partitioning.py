"""Shorthands for tests of the partitioner."""

import re

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib.mlir import ir

import dtensor_lower
from dtensor_lower._verify.verify import Verifier
from dtensor_lower.runtime import xla
from dtensor_lower.runtime.jobs import run_all
from dtensor_passes.spmd.spmd_partition import SpmdPartition
from jax_settings import using_shardy

ADD = "add { a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT s = f32[] add(a, b) }\n"


def hlo(body, before=""):
    return f"HloModule test\n{before}\nENTRY main {{\n{body}\n}}"


def verification(text, inputs=None, max_bytes=1 << 32, **options):
    """As `dtensor_lower.verify`, but in this process."""
    module = dtensor_lower.parse(text)
    with module.context, ir.Location.unknown():
        return Verifier(module, SpmdPartition(**options), 0, run_all).run(inputs, max_bytes)


def assert_right(text, inputs=None, **options):
    result = verification(text, inputs, **{"strict": True, **options})
    assert result.ok and result.checked and not result.skipped, str(result)


def partitioned(text, then="optimize-collectives", **options):
    module = dtensor_lower.parse(text)
    dtensor_lower.PassManager().add(SpmdPartition(**options)).add(then).run(module)
    return str(module)


def lowered(text, **options):
    return partitioned(text, "optimize-collectives,lower-collectives{target=stablehlo}", **options)


def collectives(text, **options):
    return re.findall(
        r'"dtensor\.(all_gather|all_reduce|all_to_all|reduce_scatter|collective_permute)"', partitioned(text, **options)
    )


def bytes_moved(text, **options):
    return dtensor_lower.explain(partitioned(text, **options)).bytes_per_device


def temporary_bytes(text, devices, **options):
    """What XLA allocates for the per-device program, beyond its arguments and results."""
    return xla._compile(lowered(text, **options), 1, devices).get_compiled_memory_stats().temp_size_in_bytes


def on(*spec):
    return NamedSharding(Mesh(np.array(jax.devices()).reshape(2, 4), ("x", "y")), PartitionSpec(*spec))


def array(shape, *spec, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=on(*spec))


def exported(function, *arguments, out=None, shardy=True):
    """A JAX function as Shardy or `mhlo.sharding` input, on a mesh with x=2 and y=4."""
    with using_shardy(shardy):
        return jax.jit(function, **({"out_shardings": out} if out else {})).lower(*arguments).as_text()
