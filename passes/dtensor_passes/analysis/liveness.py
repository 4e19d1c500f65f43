"""Estimates a device's memory along a per-device program: the bytes of the values that are alive after each op."""

from __future__ import annotations

import math
from collections import defaultdict

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import op_error
from dtensor_dialect.limits import MAX_INLINED_OPS
from dtensor_dialect.walk import all_ops

from .sizes import bytes_of
from .traffic import KERNELS, LOOPS, blocks_of, entry_of
from .trips import yielded

_FUSED = ("stablehlo.broadcast_in_dim", "stablehlo.iota")  # computed inside their users
_DONATED = ("tf.aliasing_output", "jax.buffer_donor")


def live_bytes(module: ir.Module) -> list[tuple[int, ir.Operation]]:
    """One point for each op in program order, a loop's body once. Arguments stay alive unless they are donated."""
    symbols, main = ir.SymbolTable(module.operation), entry_of(module)
    points: list[tuple[int, ir.Operation]] = []
    sizes: dict[ir.Type, int] = {}

    def size(value: ir.Value) -> int:
        if (type_ := value.type) not in sizes:
            sizes[type_] = 0 if (found := bytes_of(value)) == math.inf else int(found)
        return sizes[type_]

    def follow(block: ir.Block, live: int, owned: list[ir.Value]) -> None:
        """`live` bytes are held outside. The `owned` arguments are freed after their last use."""
        ops = [view.operation for view in block]
        last = {v: i for i, op in enumerate(ops) for user in _within(op) for v in user.operands}
        freed = defaultdict[int, int](int)
        for value in owned:
            live += size(value)
            freed[last.get(value, 0)] += size(value)
        for i, op in enumerate(ops[:-1]):
            results, inner = list(op.results), blocks_of(op, symbols)
            if op.name in LOOPS:  # the state is updated in place, and what is only handed on is not copied
                state = zip(inner[1].arguments, yielded(op.regions[1]).operands, op.operands)
                changed = [(before, first) for before, after, first in state if before != after]
                reused = sum(size(first) for _, first in changed if last[first] == i)
                follow(inner[1], live - min(reused, freed[i]), [before for before, _ in changed])
            elif inner and op.name not in KERNELS and (not len(op.regions) or not len(inner[0].arguments)):
                for branch in inner:
                    follow(branch, live, [])
            for value in results if op.name not in _FUSED else ():
                live += size(value)
                freed[last.get(value, i)] += size(value)
            overwritten = freed[i]
            if op.name in KERNELS or "dot" in op.name or "convolution" in op.name:
                overwritten = 0
            elif not returned.isdisjoint(results):  # A result has a buffer of its own, unless one is donated.
                overwritten = sum(size(x) for x in dict.fromkeys(op.operands) if x in donated and last[x] == i)
            points.append((live - overwritten, op))
            live -= freed[i]
        if len(points) > MAX_INLINED_OPS:
            raise op_error(main, f"has more than {MAX_INLINED_OPS} ops once its calls are inlined")

    body = main.regions[0].blocks[0]
    marks = zip(body.arguments, main.attributes.get("arg_attrs") or ())
    donated = {value for value, attributes in marks if any(name in attributes for name in _DONATED)}
    returned = set(yielded(main.regions[0]).operands)
    points.append((sum(map(size, body.arguments)), main))
    follow(body, points[0][0] - sum(map(size, donated)), list(donated))
    return points


def _within(op: ir.Operation) -> list[ir.Operation]:
    return all_ops(op) if len(op.regions) else [op]
