"""What the tests of TensorFlow's door share: four virtual devices, meshes over them, and a small model."""

import re

import numpy as np

from dtensor_lower import Mesh
from dtensor_lower.runtime.tensorflow import tf

# While tests are collected, so before any of them starts TensorFlow's runtime.
CPUS = [tf.config.LogicalDeviceConfiguration()] * 4
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], CPUS)

MESH = Mesh.parse("|x=2,y=2|*CPU")
PAIR = Mesh.of({"x": 2})
MEGATRON = [("x", None), (None, "y"), ("y", None)]
dtensor = tf.experimental.dtensor


def normal(*shape):
    return tf.constant(np.random.default_rng(shape).normal(size=shape), tf.float32)


def assert_same(got, want):
    tf.nest.assert_same_structure(got, want)
    for a, b in zip(tf.nest.flatten(got), tf.nest.flatten(want)):
        assert (a is None and b is None) or (a.shape, a.dtype) == (b.shape, b.dtype)
        if a is not None:
            np.testing.assert_allclose(a, b, 1e-4, 1e-4)


def layer(x, up, down):
    return tf.nn.relu(x @ up) @ down


def kernels(f, *arguments):
    return set(re.findall(r'op: "Collective(\w+)V2"', str(f.get_concrete_function(*arguments).graph.as_graph_def())))


def make_step(weights):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((layer(x, *weights) - y) ** 2)
        for weight, gradient in zip(weights, tape.gradient(loss, weights)):
            weight.assign_sub(0.02 * gradient)
        return loss

    return step


def layout_of(mesh, *specs):
    return dtensor.Layout([spec or dtensor.UNSHARDED for spec in specs], mesh)


def whole(x):
    replicated = dtensor.Layout.replicated(dtensor.fetch_layout(x).mesh, len(x.shape))
    return tf.constant(dtensor.relayout(x, replicated).numpy())


def dtensor_mesh():
    return dtensor.create_mesh({"x": 2, "y": 2}, devices=[f"CPU:{d}" for d in range(4)])
