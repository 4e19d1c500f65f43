"""`dtensor_lower.tensorflow.function` against the same functions on one device."""

import gc
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

from dtensor_lower import Error, Layout, Mesh
from dtensor_lower.runtime.tensorflow import tf
from dtensor_lower.tensorflow import function
from dtensor_lower.tensorflow._shards import Devices
from tensorflow_cases import (
    MEGATRON,
    MESH,
    PAIR,
    assert_same,
    kernels,
    layer,
    normal,
)


def test_a_layer_is_partitioned_saved_and_loaded(tmp_path):
    arguments = normal(8, 16), normal(16, 32), normal(32, 16)
    holder = tf.Module()
    holder.f = function(layer, mesh=MESH, in_layouts=MEGATRON, out_layouts=Layout(("x", None), MESH))
    assert_same(holder.f(*arguments), layer(*arguments))
    assert kernels(holder.f, *arguments) == {"Reduce"}
    tf.saved_model.save(holder, tmp_path)
    assert_same(tf.saved_model.load(tmp_path).f(*arguments), layer(*arguments))


def test_gradients_under_a_memory_budget():
    def gradients(x, up, down):
        with tf.GradientTape() as tape:
            tape.watch([up, down])
            loss = tf.reduce_mean(layer(x, up, down) ** 2)
        return tape.gradient(loss, [up, down])

    arguments = normal(1024, 8), normal(8, 64), normal(64, 8)
    hidden_bytes = 1024 * 64 * 4 // PAIR.size
    options = {"memory_budget": hidden_bytes}
    f = function(gradients, mesh=PAIR, in_layouts=[("x", None), None, None], partition_options=options)
    assert_same(f(*arguments), gradients(*arguments))


@pytest.mark.parametrize("mesh", [MESH, Mesh.of({"x": 2, "y": 2}, [3, 0, 2, 1])], ids=["in order", "shuffled"])
def test_nests_uneven_sizes_constants_and_nan(mesh):
    table, captured = np.arange(35, dtype=np.float32).reshape(5, 7), normal(300)

    def f(pair, scale, *, shift):
        y = pair["b"][:, 1:] * scale + tf.reduce_sum(captured) + shift
        return {"rows": pair["a"] + table, "none": None, "both": (tf.reduce_max(pair["b"], 0), tf.transpose(y))}

    layouts = {"rows": (None, "x"), "none": None, "both": ((), (("y", "x"),))}
    g = function(f, mesh=mesh, in_layouts=[{"a": ("x", "y"), "b": [None, "y"]}, None], out_layouts=layouts)
    pair = {"b": np.where(np.eye(18, 6), np.nan, normal(18, 6)).astype(np.float32), "a": normal(5, 7)}
    assert_same(g(pair, 3, shift=normal(5)), f(tf.nest.map_structure(tf.constant, pair), 3, shift=normal(5)))


def test_each_signature_is_partitioned_and_calls_do_not_mix():
    f = function(lambda a: tf.reduce_sum(a, 0), mesh=MESH, in_layouts=[(("x", "y"), None)], out_layouts=())
    inputs = [normal(8, 3) + n for n in range(12)] + [normal(4, 5)]
    with ThreadPoolExecutor(3) as pool:
        assert_same(list(pool.map(f, inputs)), [tf.reduce_sum(a, 0) for a in inputs])
    assert_same(tf.function(f, input_signature=[tf.TensorSpec(None)])(inputs[0]), tf.reduce_sum(inputs[0], 0))
    many = tf.function(lambda: [f(a) for a in inputs])
    assert_same(many(), [tf.reduce_sum(a, 0) for a in inputs])


def test_loaded_models_may_be_called_from_many_threads(tmp_path):
    holder, inputs = tf.Module(), [normal(8, 3) + n for n in range(60)]
    holder.f = function(lambda a: tf.reduce_sum(a, 0), mesh=MESH, in_layouts=[(("x", "y"), None)], out_layouts=())
    holder.f(inputs[0])
    tf.saved_model.save(holder, tmp_path)
    copies = [holder, tf.saved_model.load(tmp_path), tf.saved_model.load(tmp_path)]
    with ThreadPoolExecutor(6) as pool:
        got = list(pool.map(lambda n: copies[n % 3].f(inputs[n]), range(60)))
    assert_same(got, [tf.reduce_sum(a, 0) for a in inputs])


def test_a_missing_device_is_an_error_and_no_hang(monkeypatch):
    """As in a process that loads a SavedModel, where only the graph can notice."""
    monkeypatch.setattr(Devices, "of", lambda mesh: Devices((0, 1), ("/device:CPU:0", "/device:CPU:7")))
    f = function(tf.reduce_sum, mesh=PAIR, in_layouts=[("x",)])
    for _ in range(2):
        with pytest.raises(tf.errors.InvalidArgumentError, match="CPU:7, but some are missing"):
            f(normal(4))


def test_empty_arguments_and_no_result():
    total = tf.Variable(tf.zeros(4))

    def add(empty, x):
        total.assign_add(tf.concat([empty, x], 0))

    assert function(add, mesh=MESH, in_layouts=[("x",), ("y",)])(tf.zeros(0), normal(4)) is None
    assert_same(total, normal(4))


def test_the_ops_that_xla_writes_in_its_own_ways():
    def f(x):
        spectrum = tf.linalg.eigvalsh(x + tf.linalg.matrix_transpose(x))
        return tf.math.erf(x), tf.asin(x / 9), tf.linalg.inv(x), tf.abs(tf.linalg.qr(x).r), spectrum

    g, x = function(f, mesh=PAIR, in_layouts=[("x",)], out_layouts=("x",)), normal(4, 2, 2) + 3 * tf.eye(2)
    assert_same(g(x), f(x))
    assert not kernels(g, x)


def test_a_method_has_its_own_object(tmp_path):
    class Scaler(tf.Module):
        def __init__(self, factor):
            self.factor = tf.Variable(factor)

        @function(mesh=MESH, in_layouts=[("x",)])
        def scaled(self, x):
            return x * self.factor

    double, x = Scaler(2.0), normal(4)
    assert_same([double.scaled(x), Scaler(3.0).scaled(x), double.scaled(x)], [2 * x, 3 * x, 2 * x])
    tf.saved_model.save(double, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert_same(loaded.scaled(x), 2 * x)
    unsaved = Scaler(4.0)
    unsaved.scaled(x)
    unsaved = weakref.ref(unsaved)
    gc.collect()
    assert unsaved() is None


def test_a_method_is_called_through_its_class_and_from_another_partitioned_one(caplog):
    class Base(tf.Module):
        @function(mesh=PAIR, in_layouts=[("x",)])
        def total(self, x):
            return tf.reduce_sum(x) if x[0] > 0 else 0.0

    class Derived(Base):
        @function(mesh=PAIR, in_layouts=[("x",)])
        def total(self, x):
            return Base.total(self, x) + super().total(2 * x)

    assert_same([Base.total(Derived(), tf.ones(4)), Derived().total(tf.ones(4))], [tf.constant(4.0), tf.constant(12.0)])
    assert "AutoGraph" not in caplog.text


def test_first_calls_of_different_functions_are_no_retracing(caplog):
    for _ in range(6):
        function(tf.negative, mesh=PAIR, in_layouts=[("x",)])(tf.ones(2))
    assert "retracing" not in caplog.text


def test_layouts_follow_the_parameters_however_they_are_passed():
    def total(x, scale=2.0):
        return tf.reduce_sum(x) * scale

    f, x = function(total, mesh=PAIR, in_layouts=[("x",)]), normal(4)
    assert_same([f(x=x), f(x, 3.0)], [total(x), total(x, 3.0)])
    assert "Reduce" in kernels(tf.function(lambda x: f(x=x)), x)


def test_a_tape_around_the_call_raises():
    x = normal(4)
    with pytest.raises(LookupError, match="gradient"), tf.GradientTape() as tape:
        tape.watch(x)
        tape.gradient(function(tf.sin, mesh=PAIR, in_layouts=[("x",)])(x), x)


def test_errors_and_warnings_are_at_the_users_line():
    @tf.function
    def as_text(x):
        return tf.strings.length(tf.strings.as_string(x))

    def bessel(x):
        return gen_xla_ops.xla_custom_call([x], target_name="bessel", backend_config="", dtype=x.dtype, shape=x.shape)

    def line_of(f, offset):
        return re.escape(f"{__file__}:{f.__code__.co_firstlineno + offset}:1: error: ")

    with pytest.raises(
        Error, match=line_of(as_text.python_function, 2) + "XLA cannot .*no kernel for (AsString|StringLength)$"
    ):
        function(lambda x: as_text(x + 1), mesh=MESH)(normal(4))
    with pytest.raises(Error, match=line_of(bessel, 1) + ".*bessel"):
        function(bessel, mesh=MESH, in_layouts=[("x",)], partition_options={"strict": True})(normal(4))


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (tf.abs, {"mesh": Mesh.of({"x": 5})}, "CPU:4, which TensorFlow lacks"),
        (tf.abs, {"mesh": Mesh.parse("|x=2|*TPU")}, "runs on CPU or GPU"),
        (tf.abs, {"in_layouts": [("z",)]}, r"in_layouts\[0\] is \('z',\); expected each of the axes"),
        (tf.abs, {"in_layouts": [("x", "y")]}, "at most 1 axis names"),
        (lambda a: a, {"in_layouts": [None, None]}, "in_layouts has 2 entries, but got 1"),
        (lambda a: (a, a), {"out_layouts": [("x",)]}, "expected one layout, or 2 entries"),
        (lambda a: tf.reshape(a, a), {}, "XLA cannot compile|depends on the value"),
        (lambda a: tf.reduce_sum(a, a[0] * 0), {}, "depends on the value of a tensor"),
        (tf.strings.as_string, {}, "XLA cannot compile the function: it has no kernel for"),
    ],
)
def test_mistakes_are_named(f, options, message):
    with pytest.raises(Error, match=message) as raised:
        function(f, **{"mesh": MESH, **options})(tf.constant([1, 2]))
    assert "mesh" in options or raised.value.location.startswith(__file__)
