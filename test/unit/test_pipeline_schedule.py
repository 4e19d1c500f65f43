"""How many micro-batches a pipeline gets, and how long it then runs."""

import itertools

import pytest

from dtensor_passes.spmd.pipeline.schedule import Schedule, by_bubble, by_time, with_count


@pytest.mark.parametrize("stages, rounds", [(2, 1), (3, 1), (8, 1), (3, 2), (8, 3)])
def test_the_default_is_twice_the_bubble_where_the_batch_allows(stages, rounds):
    for rows, shards in itertools.product(range(1, 200), [1, 4]):
        schedule = by_bubble(Schedule(stages, rounds, 1, rows * shards, shards))
        assert min(rows, 2 * (stages - 1)) <= schedule.microbatches <= 8 * (stages - 1)
        assert schedule.shards == shards
        assert 0 <= schedule.rows * schedule.microbatches - rows < schedule.rows


def test_rounds_share_one_bubble():
    assert Schedule(8, 1, 13, 64, 1).ticks == 13 + 7
    assert Schedule(8, 3, 64, 64, 1).ticks == 3 * 64 + 7


def test_more_micro_batches_than_a_shard_has_rows_use_fewer_shards():
    assert with_count(Schedule(4, 1, 1, 16, 4), 8) == Schedule(4, 1, 8, 16, 2)


def test_a_fixed_cost_of_each_tick_limits_the_count():
    whole = Schedule(5, 1, 1, 4096, 1)
    assert by_time(whole, lambda share: 1.0).microbatches == 1
    assert 48 <= by_time(whole, lambda share: 1 + 1024 * share).microbatches <= 64  # the best is sqrt(4 * 1024)
