"""Partitioned functions on DTensors and `DVariable`s, and with `dtensor.relayout` inside."""

import keras
import numpy as np
import pytest

from dtensor_lower.runtime.tensorflow import tf
from dtensor_lower.tensorflow import function
from tensorflow_cases import (
    MEGATRON,
    MESH,
    assert_same,
    dtensor,
    dtensor_mesh,
    kernels,
    layer,
    layout_of,
    make_step,
    normal,
    whole,
)


def test_dtensors_and_their_variables_stay_sharded(monkeypatch):
    mesh = dtensor_mesh()

    def distribute(x, *specs):
        return dtensor.relayout(dtensor.copy_to_mesh(x, layout_of(mesh, None, None)), layout_of(mesh, *specs))

    monkeypatch.setattr("dtensor_lower.tensorflow._shards.assemble", None)  # Nothing is put together outside the graph.
    two_axes = function(tf.negative, mesh=mesh, out_layouts=(("x", "y"),))(distribute(normal(4, 6), "y", None))
    assert_same(whole(two_axes), -normal(4, 6))

    x, up, down, y = normal(8, 4), normal(4, 6), normal(6, 2), normal(8, 2)
    f = function(layer, mesh=mesh, in_layouts=MEGATRON, out_layouts=dtensor.Layout(["x", "y"], mesh))
    result = f(distribute(x, "x", None), distribute(up, "y", "x"), down)  # as asked, otherwise, and whole
    assert dtensor.fetch_layout(result).sharding_specs == ["x", "y"]
    assert_same(whole(result), layer(x, up, down))

    ours = [dtensor.DVariable(distribute(up, None, "y")), dtensor.DVariable(distribute(down, "y", None))]
    theirs, step = [tf.Variable(up), tf.Variable(down)], function(make_step(ours), mesh=mesh, in_layouts=[("x",)] * 2)
    assert_same([whole(step(x, y)) for _ in range(2)], [make_step(theirs)(x, y) for _ in range(2)])
    assert dtensor.fetch_layout(ours[0]).sharding_specs == [dtensor.UNSHARDED, "y"]
    assert_same([whole(weight) for weight in ours], theirs)


@pytest.mark.parametrize("built", [True, False], ids=["built before", "built by the first call"])
def test_an_optimisers_slots_take_their_variables_layout(built):
    mesh = dtensor_mesh()

    def step(optimizer, weight):
        optimizer.apply([weight * weight - 1], [weight])

    optimizers, layout = [keras.optimizers.Adam(0.1), keras.optimizers.Adam(0.1)], layout_of(mesh, None, "y")
    ours = dtensor.DVariable(dtensor.pack([normal(4, 6)[:, d % 2 * 3 :][:, :3] for d in range(4)], layout))
    theirs, f = tf.Variable(normal(4, 6)), function(lambda weight: step(optimizers[0], weight), mesh=mesh)
    if built:
        optimizers[0].build([ours])
    for _ in range(2):
        f(ours)
        step(optimizers[1], theirs)
    slots = [slot.value for slot in optimizers[0].variables[2:]]
    assert [dtensor.fetch_layout(slot) for slot in slots] == [layout] * 2
    assert_same([whole(x) for x in (ours, *slots)], [theirs, *(slot.value for slot in optimizers[1].variables[2:])])


def test_many_slots_are_no_retracing(caplog):
    weight = dtensor.DVariable(dtensor.pack([tf.ones(2)] * 4, layout_of(dtensor_mesh(), "x")))
    optimizer = keras.optimizers.Adam()
    slots = [optimizer.add_variable_from_reference(weight) for _ in range(6)]
    assert all(slot.value.layout == weight.layout for slot in slots) and "retracing" not in caplog.text


def test_a_relayout_inside_binds_also_in_a_callee_and_under_a_tape():
    mesh = dtensor_mesh()
    moved = tf.function(lambda x: dtensor.relayout(x, layout_of(mesh, None, "x")))

    def f(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(moved(x * 2))
        return y, tape.gradient(y, x)

    g, x = function(f, mesh=MESH, in_layouts=[("x",)], out_layouts=("x",)), normal(4, 6)
    assert_same(g(x), (tf.sin(x * 2), 2 * tf.cos(x * 2)))
    assert "AllToAll" in kernels(g, x)


def test_random_numbers_differ_between_shards_and_calls_but_not_between_replicas():
    mesh = dtensor_mesh()
    f = function(lambda x: x + tf.random.uniform([4]), mesh=mesh, out_layouts=("x",))
    zeros = dtensor.pack([tf.zeros(2)] * 4, layout_of(mesh, "x"))
    shards = np.array([dtensor.unpack(f(zeros)) for _ in range(2)]).reshape(2, 2, 2, 2)
    assert (shards[:, :, 0] == shards[:, :, 1]).all() and len(np.unique(shards)) == 8
