"""The reshard and exchange planners, and their emitters, against NumPy."""

import math

import numpy as np
import pytest

import device_model
from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.sharding import Sharding
from dtensor_passes.lowering import expansion
from dtensor_passes.lowering.expansion import expand_reshards
from dtensor_passes.machine.links import Level, Link
from dtensor_passes.machine.topology import TimeModel, Topology
from dtensor_passes.planners import fetch
from dtensor_passes.planners.cost import model_for
from dtensor_passes.planners.exchange import Want, plan_exchange
from dtensor_passes.planners.reshard import plan_reshard
from reshard_cases import FLAVOURS, Case, lower_bound, module_of, random_case


def run(case, rng):
    module = module_of([case], Mesh.of({"d": case.devices}))
    with module.context, ir.Location.unknown():
        expand_reshards(module, lambda op, device_type: "stablehlo", False, None)
    shards, wholes = case.draw(rng)
    outcome = device_model.run(module, [shards], case.devices)
    case.check(outcome.results[0], wholes)
    return outcome


def larger_shard(case):
    return max(math.prod(sharding.shard_shape(case.shape)) for sharding in case.shardings)


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_a_plan_gives_the_right_shards_at_its_stated_cost(flavour):
    rng = np.random.default_rng(FLAVOURS.index(flavour))
    for devices in [4, 6, 8, 12, 16] * 25:
        case = random_case(rng, devices, flavour)
        outcome, plan = run(case, rng), plan_reshard(case.shape, *case.shardings)
        assert outcome.collectives == len(plan.transfers) <= 4, case
        assert outcome.received == pytest.approx(plan.cost, abs=0.1), case
        if 0 in case.shape:
            assert not plan.transfers
            continue
        assert outcome.largest <= max([larger_shard(case), *(step.peak for step in plan.steps)]), case
        if case.is_even and flavour != "orders":
            assert outcome.largest <= larger_shard(case), case


def test_even_plans_are_near_the_lower_bound():
    rng, ratios = np.random.default_rng(0), []
    for devices in [6, 8, 16, 24] * 60:
        case = random_case(rng, devices, "even")
        received = int(plan_reshard(case.shape, *case.shardings).cost)
        if bound := lower_bound(case):
            ratios.append(received / bound)
        else:
            assert received == 0, case
    assert np.exp(np.log(ratios).mean()) < 1.07
    assert max(ratios) <= 2.6


def test_unequal_pieces_pad_neither_the_shard_nor_the_message():
    case = Case((24, 24), "{devices=[4,6]<=[24]}", "{devices=[6,4]<=[4,6]T(1,0)}", 24)
    outcome = run(case, np.random.default_rng(0))
    assert outcome.largest == larger_shard(case)
    assert outcome.received <= 1.5 * lower_bound(case)


def test_uneven_tiles_that_do_not_line_up_are_not_gathered_whole():
    case = Case((1001,), "{devices=[16]<=[16]}", "{devices=[2,8]<=[16] last_tile_dim_replicate}", 16)
    outcome = run(case, np.random.default_rng(0))
    assert outcome.largest <= 1.01 * larger_shard(case)
    assert outcome.received <= 1.02 * lower_bound(case)


def test_a_target_pays_for_the_kernels_that_it_lacks():
    def received(source, target, backend, **options):
        return int(
            plan_reshard((12,), *Case((12,), source, target, 4).shardings, 4, model_for(backend, **options)).cost
        )

    tiled, rotated, swapped = "{devices=[4]0,1,2,3}", "{devices=[4]1,2,3,0}", "{devices=[4]1,0,3,2}"
    assert [received(tiled, rotated, backend) for backend in ("stablehlo", "tpu", "cpu")] == [12, 12, 24]
    assert received(tiled, swapped, "cpu") == 12
    assert [received("{unreduced}", tiled, "gpu", nccl=nccl) for nccl in (True, False)] == [36, 72]
    assert [received(tiled, "{replicated}", "tpu", gather=gather) for gather in (None, "fill")] == [36, 72]


def perform(exchange, shards):
    """Follows an exchange's description. A participant that nobody sends to gets NaN."""
    buffers = [np.full(exchange.shape, np.nan) for _ in shards]

    def box(starts, size, participant):
        return tuple(slice(column[participant], column[participant] + n) for column, n in zip(starts, size))

    for step in exchange.rounds:
        senders = {receiver: sender for sender, receiver in step.pairs}
        assert len(senders) == len(set(senders.values())) == len(step.pairs)
        for receiver, buffer in enumerate(buffers):
            message = np.full(step.elements, np.nan)
            if (sender := senders.get(receiver) if step.pairs else receiver) is not None:
                block = next((block for block in step.blocks if sender in block.senders), step.blocks[0])
                message[: math.prod(block.size)] = np.pad(shards[sender], block.padding or 0)[
                    box(block.read, block.size, sender)
                ].ravel()
            for block in step.blocks:
                kept = tuple(slice(low[receiver], high[receiver]) for low, high in block.keep or ())
                data = message[: math.prod(block.size)].reshape(block.size)
                buffer[box(block.write, block.size, receiver)][kept] = data[kept]
    return buffers


@pytest.mark.parametrize("tight", [False, True])
def test_an_exchange_delivers_any_boxes(tight):
    rng = np.random.default_rng(1)
    for _ in range(150):
        shard, counts, shape = (tuple(rng.integers(1, top, 2).tolist()) for top in (5, 4, 7))
        whole = rng.random(np.multiply(shard, counts))
        tiles = list(np.ndindex(counts)) * int(rng.integers(1, 3))
        shards = [whole[tuple(slice(t * n, (t + 1) * n) for t, n in zip(tile, shard))] for tile in tiles]
        wants = []
        for _ in tiles:
            low = rng.integers(0, whole.shape)
            high = np.minimum(low + rng.integers(0, np.add(shape, 1)), whole.shape)
            origin = low - rng.integers(0, np.subtract(shape, high - low) + 1)
            wants.append([Want(*(tuple(corner.tolist()) for corner in (low, high, origin)))])
        exchange = plan_exchange(shard, tiles, wants, shape, tight=tight)
        for buffer, ((low, high, origin),) in zip(perform(exchange, shards), wants):
            got = buffer[tuple(slice(a - o, b - o) for a, b, o in zip(low, high, origin))]
            assert np.array_equal(got, whole[tuple(map(slice, low, high))])
        if tight:
            assert not any(any(map(any, block.padding)) for step in exchange.rounds for block in step.blocks)


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_a_plan_for_hosts_with_slow_links_gives_the_right_shards(flavour, monkeypatch):
    rng, splits = np.random.default_rng(FLAVOURS.index(flavour)), 0
    topology = Topology("hosts", 1e12, Link(0, 1e9), levels=(Level(2, Link(0, 1e7), hierarchical=False),))
    for devices in [8, 12, 16] * 15:
        case, model = random_case(rng, devices, flavour), TimeModel(topology=topology, mesh=Mesh.of({"d": devices}))
        monkeypatch.setattr(expansion, "model_for", lambda *_, model=model: model)
        outcome, plan = run(case, rng), plan_reshard(case.shape, *case.shardings, 4, model)
        assert outcome.collectives == len(plan.transfers) <= 4, case
        assert outcome.received == pytest.approx(model.cost(plan.transfers).received, abs=0.1), case
        splits += any(getattr(step, "fast", ()) for step in plan.steps)
    assert splits or flavour in ("orders", "manual")


def test_even_tiles_are_fetched_in_the_fewest_rounds_without_planning_each_piece(monkeypatch):
    monkeypatch.delattr(fetch, "plan_exchange")
    rng, whole = np.random.default_rng(0), np.arange(16 * 16).reshape(16, 16)

    def tiling():
        axes, (first, second) = rng.permutation(ax.strided(16, 16)).tolist(), sorted(rng.integers(0, 5, 2))
        return Sharding(16, (tuple(axes[:first]), tuple(axes[first:second])))

    for _ in range(100):
        before, after = tiling(), tiling()
        exchange = fetch.plan_fetch.__wrapped__(whole.shape, before, after)
        assert (len(exchange.permuted), sum(exchange.permuted)) == fetch.least_to_fetch(whole.shape, before, after)
        buffers = perform(exchange, [whole[box] for box in before.boxes(whole.shape)])
        np.testing.assert_array_equal(buffers, [whole[box] for box in after.boxes(whole.shape)])
