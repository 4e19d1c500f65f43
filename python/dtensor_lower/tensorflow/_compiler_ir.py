"""A traced TensorFlow function as a StableHLO module."""

from __future__ import annotations

from typing import Any, NamedTuple

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import Error
from dtensor_lower._parse import parse
from dtensor_lower.runtime.tensorflow import context, tf, variable_of


def spec_of_input(placeholder: Any) -> Any:
    """Of an input of a traced function; for a variable, that of its value."""
    from tensorflow.python.ops.handle_data_util import get_resource_handle_data

    spec = tf.TensorSpec(placeholder.shape, placeholder.dtype)
    if placeholder.dtype == tf.resource:
        contents = get_resource_handle_data(placeholder).shape_and_type
        if len(contents) != 1:
            raise Error(
                "the function uses a resource that is not a variable, such as a table, which XLA cannot compile"
            )
        spec = tf.TensorSpec(contents[0].shape, contents[0].dtype)
    if not spec.shape.is_fully_defined():
        raise Error(f"partitioning needs static shapes, but the input {placeholder.op.name} has the shape {spec.shape}")
    return spec


class CompilerIr(NamedTuple):
    """`@main` takes the values of some of a function's inputs, and gives its outputs and then the new values."""

    module: ir.Module
    taken: list[int]  # the indices of those inputs, captures included: all but the empty tensors
    written: list[int]  # those among them that are variables which get a new value


def compiler_ir(traced: Any, name: str) -> CompilerIr:
    """Of a `ConcreteFunction`."""
    specs = [spec_of_input(placeholder) for placeholder in traced.inputs]
    with tf.init_scope(), tf.device("CPU:0"):
        # XLA asks for real tensors, which symbolic ones and DTensors are not. It reads only their shapes.
        zeros = [tf.zeros(spec.shape, spec.dtype) for spec in specs]
        inputs = [variable_of(x) if like.dtype == tf.resource else x for x, like in zip(zeros, traced.inputs)]
        try:
            text = context.context().get_compiler_ir(
                device_name=tf.zeros([]).device,
                platform_name=None,
                function_name=traced.name,
                flat_args=inputs,
                captured_inputs=[],
                stage="stablehlo",  # the stage "hlo" leaves out large constants
            )
        except (ValueError, tf.errors.OpError) as error:
            raise Error(f"XLA cannot compile the function: {str(error).strip()}", name) from None
    module = parse(text, name)
    taken = [index for index, x in enumerate(inputs) if x.shape.num_elements()]
    if len(ir.SymbolTable(module.operation)["main"].regions[0].blocks[0].arguments) != len(taken):
        raise Error("a shape or an axis depends on the value of a tensor; pass that value as a Python number", name)
    aliases = module.operation.attributes["mhlo.input_output_alias"]
    written = sorted(taken[entry["alias"]["parameter_number"].value] for entry in aliases)
    del module.operation.attributes["mhlo.input_output_alias"]
    return CompilerIr(module, taken, written)
