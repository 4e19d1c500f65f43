"""Partitioned functions that read a dataset or its iterator."""

import numpy as np
import pytest

from dtensor_lower import Error
from dtensor_lower.runtime.tensorflow import tf
from dtensor_lower.tensorflow import function
from tensorflow_cases import MESH, PAIR, assert_same, kernels, normal


def test_loops_over_a_dataset_whose_last_batch_is_short():
    dataset = tf.data.Dataset.from_tensor_slices((normal(6, 4), normal(6))).batch(4)
    ours, theirs = tf.Variable(normal(4)), tf.Variable(normal(4))

    def step(weight, x, y):
        total = tf.reduce_sum(y)
        if total < 0:  # for AutoGraph
            total = -total
        return tf.reduce_max(weight.assign_add(tf.reduce_mean(x, 0))) * total

    def epoch(step, weight, dataset):
        total = last = 0.0
        for x, y in dataset:
            last = step(weight, x, y)
            total += last
        return total, last

    partitioned = function(step, mesh=PAIR, in_layouts=[(), ("x",), ("x",)])
    around = tf.function(lambda: epoch(partitioned, ours, dataset))
    inside = function(lambda weight, dataset: epoch(step, weight, dataset), mesh=PAIR, in_layouts=[(), ("x",)])
    assert_same([around(), inside(ours, dataset)], [epoch(step, theirs, dataset) for _ in range(2)])
    assert_same(ours, theirs)


def test_a_reduction_of_a_dataset_is_partitioned():
    dataset = tf.data.Dataset.from_tensor_slices(normal(24)).batch(4, drop_remainder=True)

    def add(state, x):
        if state < 0:  # for AutoGraph
            state = -state
        return state / 2 + tf.reduce_sum(x)

    def total(dataset):
        return dataset.reduce(0.0, add)

    f = function(total, mesh=MESH, in_layouts=[("x",)])
    assert_same([f(dataset), function(lambda: total(dataset), mesh=MESH)()], [tf.function(total)(dataset)] * 2)
    assert kernels(f, dataset) == {"Reduce"}


def test_loops_that_call_next_and_fill_a_tensor_array():
    dataset = tf.data.Dataset.from_tensor_slices({"x": normal(24, 3), "name": ["row"] * 24}).batch(4, True)

    def step(weight, iterator):
        return tf.reduce_sum(weight.assign_add(tf.reduce_mean(next(iterator)["x"], 0)) ** 2)

    def steps(weight, iterator, count):
        losses = tf.TensorArray(tf.float32, 0, dynamic_size=True, clear_after_read=False)
        for i in tf.range(count):
            losses = losses.write(i, step(weight, iterator))
        while losses.size() < 4:
            losses = losses.write(losses.size(), losses.read(losses.size() - 1) - step(weight, iterator))
        return losses.stack()

    def collect(weight, dataset):
        rows = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[3], clear_after_read=False)
        for i, batch in dataset.enumerate():
            scale = tf.reduce_max(batch["x"]) / 2
            if i % 2 == 0:
                rows = rows.write(rows.size(), tf.reduce_sum(batch["x"] * weight, 0) * scale)
            rows = rows.write(rows.size(), rows.read(0) * scale)  # a second program, after TensorFlow has read
        return rows.stack()

    ours, theirs = ((tf.Variable(normal(3)), iter(dataset)) for _ in range(2))
    one, many = (function(f, mesh=PAIR, in_layouts=[(), ("x",), ()][:n]) for f, n in ((step, 2), (steps, 3)))
    assert_same([one(*ours), many(*ours, tf.constant(2))], [step(*theirs), steps(*theirs, 2)])
    assert kernels(one, *ours) == kernels(many, *ours, tf.constant(2)) == {"Reduce"}
    assert_same([ours[0], next(ours[1])["x"]], [theirs[0], next(theirs[1])["x"]])
    assert_same(function(collect, mesh=PAIR, in_layouts=[("x",), None])(ours[0], dataset), collect(ours[0], dataset))


def test_a_loop_in_a_callee_that_tensorflow_has_traced_already_is_refused():
    dataset = tf.data.Dataset.range(4)
    traced, fresh = (tf.function(lambda dataset: dataset.reduce(np.int64(0), tf.add)) for _ in range(2))
    assert function(lambda: fresh(dataset), mesh=PAIR)() == traced(dataset) == 6
    with pytest.raises(Error, match="traced outside the partitioned function"):
        function(lambda: traced(dataset), mesh=PAIR)()


def test_a_loop_over_a_dataset_looks_up_a_table():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1, 6], [5.0, 7.0]), -1.0)
    dataset = tf.data.Dataset.from_tensor_slices(tf.range(8)).batch(4, True)

    def total(dataset):
        return dataset.reduce(0.0, lambda total, keys: total + tf.reduce_sum(table.lookup(keys) ** 2))

    assert_same(function(total, mesh=PAIR, in_layouts=[("x",)])(dataset), tf.constant(80.0))
