"""One of two DTensor clients with two devices each, which train one sharded variable."""

import contextlib
import os
import sys

import keras
import numpy as np
import tensorflow as tf
from isolated import require_isolation

from dtensor_lower.tensorflow import function

require_isolation()
client, dtensor = int(sys.argv[1]), tf.experimental.dtensor
os.environ |= {"DTENSOR_CLIENT_ID": str(client), "DTENSOR_JOBS": "127.0.0.1:20000,127.0.0.1:20001"}
os.environ |= {"DTENSOR_JOB_NAME": "worker", "DTENSOR_NUM_CLIENTS": "2"}
dtensor.initialize_accelerator_system("CPU", num_logical_cpu_devices=2)
mesh = dtensor.create_distributed_mesh([("client", 2), ("local", 2)], device_type="CPU")
if client:  # so that the two clients number their functions differently
    tf.function(tf.abs)(1.0)

x = np.random.default_rng(0).integers(-3, 4, (4, 4)).astype(np.float32)
weight = dtensor.DVariable(
    dtensor.pack(np.split(np.split(x, 2)[client], 2, 1), dtensor.Layout(["client", "local"], mesh))
)
total = tf.Variable(tf.zeros(4))


@function(mesh=mesh, in_layouts=[(("local", "client"),)], out_layouts=(("client", "local"),))
def step(batch):
    for _ in tf.range(2):
        weight.assign(weight @ batch)
    total.assign_add(tf.reduce_sum(weight, 1))
    return weight + 1


cube = np.linalg.matrix_power(x, 3)
np.testing.assert_array_equal(dtensor.unpack(step(x)), [cube + 1] * 2)  # DTensor cannot split over two axes
np.testing.assert_array_equal(np.hstack(dtensor.unpack(weight.read_value())), np.split(cube, 2)[client])
np.testing.assert_array_equal(total, cube.sum(1))
np.testing.assert_array_equal(function(tf.square, mesh=mesh, in_layouts=[("client",)])(x), x * x)
optimizer = keras.optimizers.SGD(1.0, momentum=0.5)
function(lambda: optimizer.apply([weight + 1], [weight]), mesh=mesh)()
momentum = optimizer.momentums[0].value
np.testing.assert_array_equal(np.hstack(dtensor.unpack(momentum.read_value())), -np.split(cube + 1, 2)[client])
print(f"worker {client} agrees", flush=True)
with contextlib.suppress(tf.errors.UnavailableError):  # The first client may leave before its answer arrives.
    dtensor.barrier(mesh)  # the other client may still be fetching from this one
os._exit(0)  # a server cannot be stopped
