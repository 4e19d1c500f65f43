"""Partitioned functions that read and update variables, TensorFlow's and Keras's."""

import resource
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import pytest

import dtensor_lower
from dtensor_lower import Error
from dtensor_lower.runtime.tensorflow import tf
from dtensor_lower.tensorflow import function
from dtensor_lower.tensorflow._compiler_ir import compiler_ir
from dtensor_lower.tensorflow._source import Line, Source
from tensorflow_cases import MEGATRON, MESH, PAIR, assert_same, kernels, make_step, normal

EXAMPLES = Path(__file__).parents[3] / "docs/examples"


def test_a_loaded_model_loses_no_update_between_threads(tmp_path):
    model = tf.Module()
    model.count = tf.Variable(tf.zeros(2))
    model.add = function(lambda x: model.count.assign_add(x), mesh=PAIR, in_layouts=[("x",)])
    model.add(tf.zeros(2))
    tf.saved_model.save(model, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(loaded.add, [tf.ones(2)] * 40))
    assert loaded.count.numpy().tolist() == [40, 40]


def test_a_variable_that_gives_an_axis_or_a_shape_is_refused():
    number = tf.Variable(1)
    for f in (
        lambda x: tf.cumsum(x, number),
        lambda x: x + tf.reduce_sum(x[:number]),
        lambda x: tf.cumsum(x, tf.cast(number == 7, tf.int32)),  # the same for nearly all values
    ):
        with pytest.raises(Error, match="depends on the value of a tensor or a variable"):
            function(f, mesh=PAIR)(normal(2, 2))


def test_a_small_variable_beside_random_numbers_and_loops_is_no_constant():
    steps = tf.Variable(0)

    def f(x):
        noise = tf.random.uniform([4]) + tf.random.truncated_normal([4]) + tf.random.shuffle(x)
        for _ in tf.range(2):
            x = tf.cond(steps.assign_add(1) > 0, lambda x=x: x + 1, lambda x=x: x - 1)
        return x + 0 * noise

    assert_same(function(f, mesh=PAIR, in_layouts=[("x",)])(tf.ones(4)), tf.fill([4], 3.0))


def test_training_with_captured_variables_also_after_loading(tmp_path):
    holder, batch = tf.Module(), (normal(8, 4), normal(8, 2))
    holder.weights, theirs = ([tf.Variable(normal(4, 6)), tf.Variable(normal(6, 2))] for _ in range(2))
    holder.step = function(make_step(list(holder.weights)), mesh=MESH, in_layouts=[("x", None)] * 2)
    losses = [holder.step(*batch) for _ in range(5)]
    tf.saved_model.save(holder, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    losses += [loaded.step(*batch) for _ in range(5)]
    assert_same(losses, [make_step(theirs)(*batch) for _ in range(10)])
    assert_same(list(loaded.weights), theirs)
    assert losses[-1] < losses[0] / 2


def test_variables_as_arguments_take_layouts():
    def step(weights, x, y):
        return make_step(weights)(x, y)

    ours, theirs = ([tf.Variable(normal(4, 6)), tf.Variable(normal(6, 2))] for _ in range(2))
    f, batch = function(step, mesh=MESH, in_layouts=[MEGATRON[1:], ("x",), ("x",)]), (normal(8, 4), normal(8, 2))
    assert_same([f(ours, *batch) for _ in range(2)], [step(theirs, *batch) for _ in range(2)])
    assert_same(ours, theirs)


def test_compiling_takes_no_memory_for_a_variable():
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    before, size = peak(), 1 << 30
    weight = tf.Variable([0.0], shape=[None])  # stands for one of 4 GiB
    traced = tf.function(lambda: tf.reduce_sum(weight)).get_concrete_function()
    module = compiler_ir(traced, Source(traced, Line("f.py", 1)), [tf.TensorSpec([size])]).module
    assert f"tensor<{size}xf32>" in str(module) and peak() - before < size / 4


def test_a_keras_model_and_its_optimiser_follow_the_layouts_of_its_variables():
    def trainer():
        dense = keras.layers.Dense(6, kernel_initializer=keras.initializers.RandomNormal(seed=1))
        model, optimizer = keras.Sequential([keras.Input((4,)), dense]), keras.optimizers.Adam(0.1)

        def step(weights, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(model(x)))
            optimizer.apply(tape.gradient(loss, weights), weights)

        return step, model.trainable_variables

    (step, ours), (plain, theirs), x = trainer(), trainer(), normal(8, 4)
    step = function(step, mesh=MESH, in_layouts=[[(None, "y"), ("y",)], ()])
    for _ in range(2):
        step(ours, x)
        plain(theirs, x)
    assert_same(*([weight.value for weight in weights] for weights in (ours, theirs)))
    assert not kernels(step, ours, x)


def test_a_variable_may_be_an_argument_twice_and_be_captured():
    total = tf.Variable(normal(4))

    def f(a, b):
        a.assign_add(b)
        return total + b

    assert_same(function(f, mesh=MESH, in_layouts=[("x",), None])(total, total), 4 * normal(4))


def test_the_manuals_example(capsys):
    runpy.run_path(str(EXAMPLES / "tensorflow_training.py"))
    first, *_, last = map(float, capsys.readouterr().out.split())
    assert last < first / 2 and dtensor_lower.tensorflow.function is function
