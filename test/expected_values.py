"""Compares a partitioned program with values that were found without it."""

import numpy as np

import dtensor_lower
from dtensor_dialect import hlo_sharding
from dtensor_dialect.syntax import bytecode_of
from dtensor_lower.runtime import jobs, shards


def per_device(source):
    module = dtensor_lower.parse(source)
    dtensor_lower.PassManager.parse("spmd-partition,optimize-collectives").run(module)
    return module


def boundary(module, key):
    """The shardings of a per-device program's "arg_attrs" or "res_attrs"."""
    main = next(op for op in module.body if op.attributes["sym_name"].value == "main")
    devices = module.operation.attributes["mhlo.num_partitions"].value
    texts = [(one["dtensor.sharding"].value, len(one["dtensor.global_shape"])) for one in main.attributes[key]]
    return [hlo_sharding.parse(text, rank, devices) for text, rank in texts]


def assert_computes(source, inputs, expected):
    """The results must be split evenly."""
    module = per_device(source)
    dtensor_lower.PassManager.parse("lower-collectives{target=stablehlo}").run(module)
    columns = [shards.split(x, sharding) for x, sharding in zip(inputs, boundary(module, "arg_attrs"), strict=True)]
    (got,) = jobs.run_all([jobs.Job(bytecode_of(module), [list(row) for row in zip(*columns)])])
    for index, (want, sharding) in enumerate(zip(expected, boundary(module, "res_attrs"), strict=True)):
        for row, box in zip(got, sharding.boxes(want.shape), strict=True):
            np.testing.assert_allclose(row[index], np.asarray(want)[box], rtol=1e-4, atol=1e-5)
