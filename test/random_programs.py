"""Seeded random programs with random shardings, run partitioned against the unsharded result.

tools/dev python test/random_programs.py --count 10000 [--first SEED] [--show]
"""

import argparse
import math
import os
import random
import subprocess
import sys

if __name__ == "__main__":  # The programs are tiny, so all their time goes into compiling.
    QUICK = "backend_optimization_level=0 llvm_disable_expensive_passes=true cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", " ".join(f"--xla_{flag}" for flag in QUICK.split()))
    os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir

import dtensor_lower
from dtensor_dialect.walk import all_ops
from dtensor_lower._verify.verify import Verifier
from dtensor_lower.runtime.jobs import run_all
from dtensor_passes.spmd.spmd_partition import SpmdPartition
from random_ops import LAST, OPS

MESHES = [(2,), (3,), (4,), (2, 2), (2, 2), (2, 3), (4, 2), (2, 4), (2, 2, 2), (3, 2), (5,), (6,)]
MAX_ELEMENTS = 6000


class Draw:
    """The random choices of one program. Arrays are made up as ops ask for them, and become its arguments."""

    def __init__(self, rng, supply):
        self.rng, self.supply, self.values = rng, supply, []
        self.int, self.even = rng.randint, rng.random() < 0.4

    def pick(self, *options):
        return self.rng.choice(options)

    def flip(self):
        return self.rng.random() < 0.5

    def size(self):
        return self.pick(2, 4, 4, 8, 12) if self.even else self.pick(1, 2, 3, 4, 5, 6, 7, 8, 9, 13)

    def shape(self, rank):
        return tuple(self.size() for _ in range(rank))

    def order(self, rank):
        return self.rng.sample(range(rank), rank)

    def subset(self, rank):
        return tuple(sorted(self.order(rank)[: self.int(min(1, rank), rank)]))

    def new(self, shape):
        return self.supply(tuple(shape), -3, 4, np.float32)

    def indices(self, shape, size):
        return self.supply(tuple(shape), -1, size + 1, np.int32)

    def like(self, x):
        alike = [value for value in self.values if value.shape == x.shape]
        return self.pick(*alike) if alike and self.flip() else self.new(x.shape)

    def frozen(self, *values):
        """For the inside of a loop or branch, which uses these values from outside."""
        inner = Draw(random.Random(self.rng.random()), lambda *_: values[-1])
        inner.values = list(values)
        return inner


def compute(seed, supply):
    d = Draw(random.Random(seed), supply)
    d.values.append(x := d.new(d.shape(d.pick(1, 2, 2, 3, 3, 4))))
    results = []
    for _ in range(d.int(1, 4)):
        made = [value.astype(jnp.float32) for value in jax.tree.leaves(d.pick(*OPS)(d, x))]
        results += made[:-1] + made[-1:] * (d.int(0, 3) == 0)
        if made[-1].size > MAX_ELEMENTS or made[-1].ndim > 4:
            return [*results, made[-1]]
        d.values.append(made[-1])
        x = d.values[-1] if d.int(0, 4) else d.pick(*d.values)
    return [*results, d.pick(*LAST)(d, d.values[-1]) if d.int(0, 7) == 0 else d.values[-1]]


def unsharded_program(seed):
    """The text and the inputs. The first trace finds out which arguments the second will ask for."""
    rng, inputs = np.random.default_rng(seed), []

    def record(shape, low, high, dtype):
        inputs.append(rng.integers(low, high, shape).astype(dtype))
        return jnp.zeros(shape, dtype)

    def replay(*arguments):
        left = iter(arguments)
        return compute(seed, lambda *_: next(left))

    jax.eval_shape(lambda: compute(seed, record))
    function = jax.jit(replay, keep_unused=True)
    platform = "tpu" if seed % 2 else "cpu"  # They differ in which ops become loops and custom calls.
    text = function.trace(*inputs).lower(lowering_platforms=(platform,)).as_text()
    return (
        text if "custom_call" not in text else function.trace(*inputs).lower(lowering_platforms=("tpu",)).as_text()
    ), inputs


def annotate(module, rng, sizes, shardy):
    devices = math.prod(sizes)
    orders = [list(range(devices))] * 5 + [rng.sample(range(devices), devices)]

    def sharding(type_, boundary):
        dims = [[] for _ in type_.shape]
        for axis in rng.sample(range(len(sizes)), len(sizes)):
            if dims and rng.random() < 0.8:
                rng.choice(dims).append(axis)
        if shardy:
            opened = ["?"] * (not boundary and rng.random() < 0.2)
            listed = ", ".join("{" + ", ".join([f'"a{axis}"' for axis in dim] + opened) + "}" for dim in dims)
            return f"<@{rng.choice(['mesh'] * 9 + ['other'])}, [{listed}]>"
        if rng.random() < 0.05:
            return f"{{maximal device={rng.randrange(devices)}}}"
        used = [axis for dim in dims for axis in dim]
        ids = np.reshape(rng.choice(orders), sizes).transpose(used + [a for a in range(len(sizes)) if a not in used])
        grid = [math.prod(sizes[axis] for axis in dim) for dim in dims]
        grid = ",".join(map(str, [*grid, devices // math.prod(grid)]))
        return f"{{devices=[{grid}]{','.join(map(str, ids.flat))} last_tile_dim_replicate}}"

    def attribute(types, boundary):
        texts = [sharding(type_, boundary) for type_ in types]
        if not shardy:
            return {"mhlo.sharding": ir.StringAttr.get(texts[0] if len(texts) == 1 else f"{{{', '.join(texts)}}}")}
        one_mesh = [texts[0].partition(",")[0] + "," + text.partition(",")[2] for text in texts]
        text = f"#sdy.sharding{texts[0]}" if boundary else f"#sdy.sharding_per_value<[{', '.join(one_mesh)}]>"
        return {"sdy.sharding": ir.Attribute.parse(text)}

    main, density = ir.SymbolTable(module.operation)["main"], rng.choice([0, 0.1, 0.4])
    for op in all_ops(module):
        scalar_region = op.parent and op.parent.name not in ("func.func", "stablehlo.while", "stablehlo.case")
        if op.name.startswith("stablehlo.") and len(op.results) and not scalar_region and rng.random() < density:
            ((name, attr),) = attribute([result.type for result in op.results], False).items()
            op.attributes[name] = attr
    signature = main.attributes["function_type"].value
    for key, types in (("arg_attrs", signature.inputs), ("res_attrs", signature.results)):
        listed = [ir.DictAttr.get(attribute([type_], True) if rng.random() < 0.8 else {}) for type_ in types]
        main.attributes[key] = ir.ArrayAttr.get(listed)
    module.operation.attributes["mhlo.num_partitions"] = ir.Attribute.parse(f"{devices} : i32")
    if shardy:
        axes = ", ".join(f'"a{axis}"={size}' for axis, size in enumerate(sizes))
        other = f", device_ids={orders[-1]}" * (orders[-1] != orders[0])
        for mesh in ir.Module.parse(f"sdy.mesh @mesh = <[{axes}]>\nsdy.mesh @other = <[{axes}]{other}>").body:
            module.body.append(mesh.operation.clone(False))


def program(seed):
    """An annotated module, its inputs, and options for the partitioner."""
    text, inputs = unsharded_program(seed)
    rng, module = random.Random(-seed - 1), dtensor_lower.parse(text)
    with module.context, ir.Location.unknown():
        annotate(module, rng, rng.choice(MESHES), shardy=rng.random() < 0.4)
    options = {"halo_side": rng.choice(["lhs", "rhs"]), "strict": True}
    if rng.random() < 0.4:
        options |= {"windowed_threshold": 0, "share_limit": 0}
        options |= {"windowed_unroll": rng.random() < 0.5, "windowed_bidirectional": rng.random() < 0.5}
    return module, inputs, options


def check(seed):
    module, inputs, options = program(seed)
    with module.context, ir.Location.unknown():
        return Verifier(module, SpmdPartition(**options), seed, run_all).run(inputs, 1 << 40)


def check_in_this_process(seeds):
    for seed in seeds:
        print("start", seed, flush=True)
        try:
            result = check(seed)
            verdict = "passed" if result.ok else f"FAILED {result}"
        except Exception as error:
            verdict = f"FAILED {type(error).__name__}: {error}"
        print(seed, " ".join(verdict.split())[:400], flush=True)
        jax.clear_caches()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1)
    parser.add_argument("--show", action="store_true", help="print the first program, and check it with a traceback")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.show:
        print(*program(flags.first)[::2], sep="\n")
        return print(check(flags.first))
    seed, end, passed = flags.first, flags.first + flags.count, 0
    if flags.worker:
        return check_in_this_process(range(seed, end))
    while seed < end:  # XLA may abort, so the work is done by a process that can be replaced.
        command = [sys.executable, __file__, "--worker", f"--first={seed}", f"--count={min(500, end - seed)}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as worker:
            for line in worker.stdout:
                seed += line.startswith("start")
                passed += line.endswith(" passed\n")
                print(line * ("FAILED" in line), end="", flush=True)
        if worker.returncode:
            print(seed - 1, "FAILED: the process died", flush=True)
            seed += seed == flags.first
    print(f"{passed} passed, {flags.count - passed} failed")
    return passed < flags.count


if __name__ == "__main__":
    sys.exit(main())
