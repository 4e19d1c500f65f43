"""Random loops with matmuls and reshards stay right when their trips are rotated and their steps reordered."""

import json
import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from partitioning import array, assert_right, exported, on

SPECS = [(), ("x",), (None, "y"), ("y", "x"), (("x", "y"),), (None, ("x", "y"))]
SIZE, STATE = 16, 3


def random_loop(seed):
    """The state is a few matrices and a stack. Each trip draws on them, on a layer, and on a value from outside."""
    rng = random.Random(seed)
    trips, specs = rng.choice([1, 2, 3, 4, 4]), [rng.choice(SPECS) for _ in range(4)]

    def trip(index, state, layers, outside):
        draw, (*values, stack) = random.Random(seed), state
        layer = layers[draw.choice([index, trips - 1 - index])]
        values += [layer, outside, jnp.full((SIZE, SIZE), 0.5), layer * index]
        for _ in range(draw.randint(3, 7)):
            a, b = draw.choice(values), draw.choice(values)
            kinds = [
                lambda a=a, b=b: jnp.tanh(a @ b / SIZE),
                lambda a=a: jnp.tanh(a @ layer / SIZE),
                lambda a=a, b=b: a.T @ b / SIZE,
                lambda a=a, b=b: (a + b.T) / 2,
                lambda a=a, b=b: lax.optimization_barrier((a, b))[0],
                lambda a=a, b=b: lax.cond(index % 2, lambda: a, lambda: jnp.sin(a @ b)),
                lambda: stack[0],
            ]
            (kind,) = draw.choices(kinds, [4, 4, 4, 3, 1, 1, 1])
            values.append(lax.with_sharding_constraint(kind(), on(*draw.choice(SPECS))))
        kept = [draw.choice([values[-2], draw.choice(values), values[i] + values[-3]]) for i in range(STATE)]
        return (*kept, stack.at[index].set(values[-1]))

    def function(x, layers, outside):
        state = (x, x.T, jnp.cos(x), jnp.zeros_like(layers))
        return jax.tree.map(jnp.sin, lax.fori_loop(0, trips, lambda i, s: trip(i, s, layers, outside), state))

    matrix = (SIZE, SIZE)
    arguments = array(matrix, *specs[0]), array((trips, *matrix), None, *specs[1]), array(matrix, *specs[2])
    return exported(function, *arguments)


@pytest.mark.parametrize("seed", [0, 5, 10, 12])
def test_a_random_loop_stays_right(seed, tmp_path):
    (path := tmp_path / "slow.json").write_text(
        json.dumps({"version": 1, "flops": 1e7, "latency": 0, "bandwidth": 1e6})
    )
    assert_right(random_loop(seed), topology=str(path))
