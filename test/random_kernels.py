"""Makes up for two things that XLA lacks on CPUs, so that random programs can test them."""

import re

import jax
import numpy as np
from jax import lax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from dtensor_dialect.walk import ops_named
from dtensor_lower.runtime.arrays import dtype_of
from random_regions import with_functions

_RAGGED_DOT = re.compile(r'"chlo.ragged_dot"(\(.*?\)).* : (\((.*)\) -> \S+)')


def renamed_functions(module, prefix):
    """The functions of a printed module, for another module to include."""
    names = "|".join(re.findall(r"func.func (?:\w+ )?@([\w.$]+)", module))
    body = module[module.index("{\n") + 2 : module.rindex("}")].replace("func.func public", "func.func")
    return re.sub(rf"@({names})(?![\w.$])", rf"@{prefix}\1", body)


def expand_ragged_dots(module):
    """Into what JAX writes for a CPU, at the shapes that they have now."""
    functions = []

    def expand(op):
        types = [ir.Type.parse(text, ir.Context()) for text in op[3].split(", ")]
        operands = [jax.ShapeDtypeStruct(type_.shape, dtype_of(type_.element_type)) for type_ in types]
        over_rows = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
        dot = lax.ragged_dot if types[1].rank == 3 else lambda *xs: lax.ragged_dot_general(*xs, over_rows)
        with jax.enable_x64(True):
            text = jax.jit(dot, keep_unused=True).trace(*operands).lower(lowering_platforms=("cpu",)).as_text()
        functions.append(renamed_functions(text, prefix := f"ragged{len(functions)}_"))
        return f"func.call @{prefix}main{op[1]} : {op[2]}"

    return with_functions(_RAGGED_DOT.sub(expand, module), functions)


def keep_negative_zeros(module):
    """A sum across CPU devices starts from 0.0. This makes it -0.0 if all its terms are, as IEEE addition does."""
    for op in ops_named(module, ("stablehlo.all_reduce", "stablehlo.reduce_scatter")):
        element = op.results[0].type.element_type
        has_negative_zero = isinstance(element, ir.FloatType) and _is_negative(np.array(-0.0).astype(dtype_of(element)))
        if has_negative_zero and ops_named(op, ("stablehlo.add",)):
            with module.context, op.location, ir.InsertionPoint.after(op):
                _correct(op)


def _is_negative(zero):
    return zero == 0 and np.signbit(zero.astype(np.float32))


def _correct(op):
    def filled(like, number):
        attr = ir.DenseElementsAttr.get_splat(like.type, ir.FloatAttr.get(like.type.element_type, number))
        return stablehlo.constant(attr)

    def equals(x, number):
        return stablehlo.compare(x, filled(x, number), stablehlo.ComparisonDirectionAttr.get("EQ"))

    x, y = op.operands[0], op.result
    users = [(use.owner, use.operand_number) for use in y.uses]
    wide = stablehlo.convert(ir.RankedTensorType.get(x.type.shape, ir.F32Type.get()), x)
    is_negative_zero = equals(stablehlo.divide(filled(wide, 1), wide), -np.inf)
    is_other = stablehlo.select(is_negative_zero, filled(x, 0), filled(x, 1))
    others = op.clone()
    others.operands[0] = is_other
    right = stablehlo.select(stablehlo.and_(equals(others.result, 0), equals(y, 0)), filled(y, -0.0), y)
    for user, index in users:
        user.operands[index] = right
