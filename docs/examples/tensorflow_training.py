"""Trains a two-layer network with its batch split over "data" and its hidden units over "model"."""

import tensorflow as tf

import dtensor_lower.tensorflow

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
mesh = dtensor_lower.Mesh.parse("|data=2,model=2|*CPU")


def step(weights, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((tf.nn.relu(x @ weights[0]) @ weights[1] - y) ** 2)
    for weight, gradient in zip(weights, tape.gradient(loss, weights)):
        weight.assign_sub(0.1 * gradient)
    return loss


by_unit, by_example = [(None, "model"), ("model", None)], ("data", None)
step = dtensor_lower.tensorflow.function(step, mesh=mesh, in_layouts=[by_unit, by_example, by_example])

random = tf.random.Generator.from_seed(0)
weights = [tf.Variable(random.normal(shape, stddev=0.2)) for shape in [(8, 32), (32, 4)]]
x = random.normal((16, 8))
for _ in range(30):
    print(float(step(weights, x, x[:, :4])))
