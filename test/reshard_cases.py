"""Random reshards, the shards that go in, and a check of those that come out."""

import functools
import math
from dataclasses import dataclass

import numpy as np

import dtensor_lower
from device_model import REDUCERS
from dtensor_dialect import axes as ax
from dtensor_dialect import hlo_sharding
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.sharding import Sharding


@dataclass
class Case:
    shape: tuple
    source: str
    target: str
    devices: int
    reduction: str = "Add"

    @property
    def shardings(self):
        parsed = (hlo_sharding.parse(text, len(self.shape), self.devices) for text in (self.source, self.target))
        return [sharding.with_partial(sharding.partial, self.reduction) for sharding in parsed]

    @property
    def is_even(self):
        return all(sharding.is_even(self.shape) for sharding in self.shardings)

    def draw(self, rng):
        """Each device's shard, with NaN for padding; and the whole tensor at each manual coordinate."""
        source = self.shardings[0]
        size = (ax.count(source.manual), ax.count(source.partial), *self.shape)
        values = rng.choice([-1, 1, 2], size) if self.reduction == "Mul" else rng.integers(1, 1000, size)
        values = values.astype(np.float32)
        shards, realm, term = [], *(ax.coordinates(axes, self.devices) for axes in (source.manual, source.partial))
        for device, box in enumerate(source.boxes(self.shape)):
            shards.append(np.full(source.shard_shape(self.shape), np.nan, np.float32))
            if source.owner in (None, device):
                part = values[realm[device], term[device]][box]
                shards[-1][tuple(map(slice, part.shape))] = part
        return shards, REDUCERS[self.reduction].reduce(values, 1)

    def check(self, shards, wholes):
        target = self.shardings[1]
        realm, boxes = ax.coordinates(target.manual, self.devices), target.boxes(self.shape)
        for group in target.groups(target.partial).tolist():
            if target.owner in (None, group[0]):
                want = wholes[realm[group[0]]][boxes[group[0]]]
                got = functools.reduce(REDUCERS[self.reduction], [shards[device] for device in group])
                assert got.shape == target.shard_shape(self.shape), self
                assert np.array_equal(got[tuple(map(slice, want.shape))], want), self


def random_sharding(rng, factors, rank, kinds=(), shuffled=False, manual=()):
    """HloSharding text, in which each factor of the device count tiles a dimension or is one of `kinds`."""
    roles = [*range(rank), "replicated", *kinds]
    chosen = ["manual" if i in manual else roles[rng.integers(len(roles))] for i in range(len(factors))]
    roles = [role for role in [*range(rank), "manual", "unreduced", "replicated"] if role in (*chosen, *range(rank))]
    minor_first = [*manual, *(i for i in rng.permutation(len(factors)) if i not in manual)]
    order = [i for role in roles for i in minor_first if chosen[i] == role]
    devices = np.arange(math.prod(factors))
    listed = (rng.permutation(devices) if shuffled else devices).reshape(factors).transpose(order).ravel()
    grid = [math.prod(factor for factor, c in zip(factors, chosen) if c == role) for role in roles]
    last = f" last_tile_dims={{{', '.join(roles[rank:])}}}" if roles[rank:] else ""
    return f"{{devices=[{','.join(map(str, grid))}]{','.join(map(str, listed))}{last}}}"


def random_case(rng, devices, flavour):
    """`flavour` is even, uneven, orders, partial, single or manual; the last four are even half the time."""
    rank, factors = int(rng.integers(flavour in ("even", "uneven"), 4)), ax.primes(devices)
    manual = (int(rng.integers(len(factors))),) if flavour == "manual" else ()
    texts = []
    for end in ("source", "target"):
        kinds = ["unreduced"] * (flavour in ("partial", "manual") and rng.random() < (0.9 if end == "source" else 0.3))
        shuffled = flavour in ("orders", "partial", "single") and rng.random() < (0.7 if flavour == "orders" else 0.1)
        factors = factors if manual or rng.random() < 0.7 else rng.permutation(factors).tolist()
        texts.append(random_sharding(rng, factors, rank, kinds, shuffled, manual))
    if flavour == "single":
        for end in [[0], [1], [0, 1]][rng.integers(3)]:
            texts[end] = f"{{maximal device={rng.integers(devices)}}}"
    counts = zip(*(hlo_sharding.parse(text, rank, devices).counts for text in texts))
    shape = [math.lcm(*pair) * int(rng.integers(1, 3)) for pair in counts]
    if flavour == "uneven" or (flavour != "even" and rng.random() < 0.5):
        shape = [int(rng.integers(rng.random() > 0.05, 2 * size + 4)) if rng.random() < 0.7 else size for size in shape]
    return Case(tuple(shape), *texts, devices, str(rng.choice(list(REDUCERS))))


FLAVOURS = ("even", "uneven", "orders", "partial", "single", "manual")


def lower_bound(case):
    """The most bytes that a device lacks."""
    lacking = []
    for old, new in zip(*(sharding.boxes(case.shape) for sharding in case.shardings)):
        held = math.prod(max(0, min(a.stop, b.stop) - max(a.start, b.start)) for a, b in zip(old, new))
        lacking.append(4 * (math.prod(side.stop - side.start for side in new) - held))
    return max(lacking)


def module_of(cases, mesh: Mesh):
    """A function with an argument and a result for each case."""

    def types(shardings: list[Sharding]):
        sizes = ["".join(f"{n}x" for n in s.shard_shape(case.shape)) for s, case in zip(shardings, cases)]
        return [f"tensor<{size}f32>" for size in sizes]

    operands, results = (types([case.shardings[end] for case in cases]) for end in (0, 1))
    names = [f"%r{i}" for i in range(len(cases))]
    arguments = ", ".join(f"%a{i}: {type_}" for i, type_ in enumerate(operands))
    holes = "".join(f'{name} = "test.hole"() : () -> {type_}\n' for name, type_ in zip(names, results))
    returned = ", ".join(results)
    module = dtensor_lower.parse(
        f"func.func @main({arguments}) -> ({returned}) {{ {holes} return {', '.join(names)} : {returned} }}"
    )
    body = module.body.operations[0].regions[0].blocks[0]
    for case, x, hole in zip(cases, body.arguments, list(body)):
        ip = ir.InsertionPoint(hole)
        moved = dtensor_lower.reshard(x, mesh, case.shape, case.source, case.target, reduce_op=case.reduction, ip=ip)
        hole.result.replace_all_uses_with(moved)
        hole.erase()
    return module
