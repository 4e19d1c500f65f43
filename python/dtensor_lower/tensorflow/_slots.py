"""An optimiser's slots take the layout of their `DVariable`.

An optimiser makes them under `colocate_vars_with(variable)`. TensorFlow's default strategy then chooses only the
device, so each slot would be whole on all devices of the mesh.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dtensor_lower.runtime.tensorflow import tf


def shard_slots() -> None:
    extended = type(tf.distribute.get_strategy().extended)
    colocate = extended.colocate_vars_with

    def colocate_vars_with(self: Any, variable: Any) -> Any:
        if not isinstance(variable, tf.experimental.dtensor.DVariable):
            return colocate(self, variable)
        return tf.variable_creator_scope(lambda create, **options: _slot(variable, create, **options))

    extended.colocate_vars_with = colocate_vars_with


def _slot(variable: Any, create: Callable[..., Any], initial_value: Any, **options: Any) -> Any:
    """A slot of another shape than its variable, such as one of Adafactor's, is replicated."""
    dtensor, layout = tf.experimental.dtensor, variable.layout
    initializer = initial_value if callable(initial_value) else lambda: initial_value
    with tf.init_scope():
        # In a function, DTensor has each device compute only its own shard.
        make = _traced(lambda: tf.convert_to_tensor(initializer(), options.get("dtype")))
        if (shape := make.output_shapes) != variable.shape:
            layout = dtensor.Layout.replicated(layout.mesh, shape.rank)
        with dtensor.default_mesh(layout.mesh):
            value = _traced(lambda: dtensor.relayout(make(), layout))()
        return dtensor.DVariable(value, trainable=options.get("trainable"), name=options.get("name"))


def _traced(f: Callable[[], Any]) -> Any:
    """A call of the `tf.function` itself would count as retracing, with a warning for each slot."""
    return tf.function(f, autograph=False).get_concrete_function()
