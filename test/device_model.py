"""Runs a per-device program of StableHLO and `dtensor.*` ops in NumPy, and counts what it moves and holds."""

import functools
import operator
from dataclasses import dataclass

import numpy as np

from dtensor_dialect.reader import KINDS, CollectiveReader
from dtensor_dialect.walk import ops_named
from dtensor_passes.planners.cost import received_bytes

REDUCERS = {"Add": np.add, "Mul": np.multiply, "Min": np.minimum, "Max": np.maximum}
_ELEMENTWISE = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.floor_divide,
    "remainder": np.remainder,
    "maximum": np.maximum,
    "negate": np.negative,
    "abs": np.abs,
    "and": np.logical_and,
    "select": np.where,
    "optimization_barrier": lambda x: x,
}


@dataclass
class Run:
    results: list  # [result][device]
    received: float = 0
    collectives: int = 0
    largest: int = 0  # elements in the largest float tensor


def run(module, arguments, devices):
    """`arguments` is indexed [argument][device id], and the ids are 0 to `devices` - 1."""
    (main,) = ops_named(module, ("func.func",))
    outcome = Run([])
    outcome.results = _block(main.regions[0].blocks[0], arguments, {}, devices, outcome, CollectiveReader())
    return outcome


def _block(block, arguments, values, devices, outcome, reader):
    values = values | dict(zip(block.arguments, arguments))
    for op in (view.operation for view in block):
        operands = [values[x] for x in op.operands]
        if op.name.endswith("return"):
            return operands
        if op.name == "stablehlo.while":
            test, body = (functools.partial(_block, region.blocks[0]) for region in op.regions)
            results = operands
            while test(results, values, devices, outcome, reader)[0][0]:
                results = body(results, values, devices, outcome, reader)
        elif op.name == "dtensor.device_id":
            results = [[*np.arange(devices, dtype=np.int32)]]
        elif op.name in KINDS:
            c = reader.read(op)
            results = [apply_collective(c, x) for x in operands]
            if c.kind != "all_scatter":
                outcome.collectives += 1
                outcome.received += sum(received_bytes(c.kind, c.groups.size, x[0].nbytes) for x in operands)
        else:
            function = _local(op)
            results = [[np.asarray(function(*(x[d] for x in operands))) for d in range(devices)]]
        for value, shards in zip(op.results, results, strict=True):
            assert list(shards[0].shape) == value.type.shape, op
            if shards[0].dtype.kind == "f":
                outcome.largest = max(outcome.largest, shards[0].size)
            values[value] = shards
    raise AssertionError("a block has no terminator")


def apply_collective(c, shards):
    """`shards` and the result are indexed by device id."""
    results = [None] * len(shards)
    for group in np.array(c.mesh.ids)[c.groups.table].tolist():
        parts = [shards[device] for device in group]
        if c.reduce_op:
            parts = [functools.reduce(REDUCERS[c.reduce_op], parts)] * len(parts)
        senders = {target: source for source, target in c.pairs}
        for rank, device in enumerate(group):
            mine = [np.split(part, len(group), c.split[0][0])[rank] for part in parts] if c.split else parts
            if c.kind == "collective_permute":
                results[device] = parts[senders[rank]] if rank in senders else np.zeros_like(parts[0])
            else:
                results[device] = np.concatenate(mine, c.concat[0][0]) if c.concat else mine[rank]
    return results


def _local(op):
    name, shape = op.name.removeprefix("stablehlo."), op.result.type.shape

    def numbers(attribute):
        return list(op.attributes[attribute])

    def window(starts, sizes, x):
        assert all(0 <= start <= whole - size for start, size, whole in zip(starts, sizes, x.shape)), "it would clamp"
        return tuple(slice(start, start + size) for start, size in zip(starts, sizes))

    def update(x, block, *starts):
        x = x.copy()
        x[window(starts, block.shape, x)] = block
        return x

    def pad(x, value):
        return np.pad(x, list(zip(numbers("edge_padding_low"), numbers("edge_padding_high"))), constant_values=value)

    def broadcast(x):
        sizes = dict(zip(numbers("broadcast_dimensions"), x.shape))
        return np.broadcast_to(x.reshape([sizes.get(d, 1) for d in range(len(shape))]), shape)

    if name == "compare":
        return getattr(operator, str(op.attributes["comparison_direction"])[-3:-1].lower())
    if name == "constant":
        constant = np.array(op.attributes["value"]).reshape(shape)
        return lambda: constant
    return (
        _ELEMENTWISE
        | {
            "iota": lambda: np.indices(shape)[op.attributes["iota_dimension"].value],
            "reshape": lambda x: x.reshape(shape),
            "bitcast_convert": lambda x: x.view(np.int32 if x.dtype == np.float32 else np.float32),
            "transpose": lambda x: x.transpose(numbers("permutation")),
            "slice": lambda x: x[window(numbers("start_indices"), shape, x)],
            "dynamic_slice": lambda x, *starts: x[window(starts, shape, x)],
            "dynamic_update_slice": update,
            "pad": pad,
            "broadcast_in_dim": broadcast,
        }
    )[name]
