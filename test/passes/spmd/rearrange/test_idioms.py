"""Everyday idioms: they move no more than a hand-written version would, and their values are right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree

from partitioning import array, assert_right, bytes_moved, collectives, exported, on, partitioned

ALL = ("x", "y")
ROWS, ROW = array((64, 16), ALL), 16 * 4
ZIGZAG = np.stack([np.arange(8), 15 - np.arange(8)], 1).ravel()


def laplacian(x):
    return x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2] - 4 * x[1:-1, 1:-1]


def gated(w, bias, x):
    gate, up = jnp.split(x @ w + bias, 2, 1)
    return jax.nn.silu(gate) * up


def by_heads(w, x):
    qkv = (x @ w).reshape(len(x), 3, 8, 2)
    return qkv[:, 0] * qkv[:, 1] + qkv[:, 2]


def chunked(w, x):
    return lax.map(lambda rows: jnp.tanh(rows @ w), x.reshape(16, 4, 16)).reshape(x.shape)


def uneven_scan(x):
    total, rows = lax.scan(lambda total, row: (total + jnp.log(row @ row), -row), 0.0, x[:61])
    return total, jnp.pad(rows, [(0, 3), (0, 0)])


def in_chunks(x):
    def trip(i, out):
        return lax.dynamic_update_slice_in_dim(out, jnp.sin(lax.dynamic_slice_in_dim(x, 4 * i, 4)), 4 * i, 0)

    return lax.fori_loop(0, 16, trip, jnp.zeros_like(x))


def recomputed_loss(w, x):
    loss = jax.checkpoint(lambda rows: jax.nn.logsumexp(rows @ w, -1).sum())
    return lax.scan(lambda total, rows: (total + loss(rows), None), 0.0, x.reshape(8, 4, 32, 16).swapaxes(0, 1))[0]


def extremes(x):
    def trip(state, row):
        return (jnp.maximum(state[0], row.max()), state[1] & (row < 2).all()), None

    return lax.scan(trip, (-jnp.inf, True), x)[0]


def orthogonalised(x, scale):
    x /= jnp.linalg.norm(x)
    return lax.fori_loop(0, 4, lambda _, x: 1.5 * x - scale * (x @ x.T) @ x, x)


def clipped(*xs):
    norm = jnp.sqrt(sum((x * x).sum() for x in xs))
    return [orthogonalised(x / norm, 0.5) for x in xs]


def convolved(w, x):
    return jax.nn.glu(lax.conv_general_dilated(x, w, [1], "SAME", None, None, ("NWC", "WIO", "NWC")))


FUSED = array((4, 32), None, ALL), array((32,), ALL), array((256, 4))
CASES = {  # the function, its arguments, its results' sharding, and the bytes that suffice
    "set the inside": (lambda x: x.at[1:-1, 1:-1].set(laplacian(x)), [ROWS], on(ALL), 2 * ROW),
    "add to the inside": (lambda x: x.at[1:-1, 1:-1].add(laplacian(x)), [array((16, 16), "x", "y")], on("x", "y"), 96),
    "pad the inside": (lambda x: jnp.pad(laplacian(x), 1), [ROWS], on(ALL), 2 * ROW),
    "set a few rows": (lambda x, y: x.at[7:10].set(y), [ROWS, array((3, 16))], on(ALL), 0),
    "set every other row": (lambda x: x.at[::2].set(-x[1::2]), [ROWS], on(ALL), 0),
    "enlarge": (lambda x: jax.image.resize(x, (192, 16), "nearest"), [ROWS], on(ALL), 0),
    "enlarge by half": (lambda x: jax.image.resize(x, (96, 16), "nearest"), [ROWS], on(ALL), 0),
    "padded indices": (lambda x: x[jnp.pad(jnp.arange(126) >> 1, (2, 0))], [ROWS], on(ALL), ROW),
    "indices behind a barrier": (lambda x: x[lax.optimization_barrier(jnp.arange(64) ^ 1)], [ROWS], on(ALL), 0),
    "zigzag": (lambda x: x.reshape(16, 4, 16)[ZIGZAG], [ROWS], on(ALL), 8 * ROW),
    "undo a zigzag": (lambda x: jnp.zeros_like(x).at[ZIGZAG].set(x), [array((16, 16), ALL)], on(ALL), 2 * ROW),
    "frames": (lambda x: x[np.minimum(4 * np.arange(16)[:, None] + np.arange(6), 63)], [ROWS], on(ALL), 2 * ROW),
    "last of a sort": (lambda x: jnp.sort(x)[-3:], [array((512,), ALL)], on(), 7 * 3 * 4),
    "both ends of a sort": (
        lambda x: [(order[:2], order[-3:]) for order in [jnp.argsort(x // 1, descending=True)]],
        [array((512,), ALL)],
        on(),
        14 * 5 * 4,
    ),
    "beam search": (
        lambda x, y: lax.top_k((x // 1).reshape(2, -1) + y, 2),
        [array((2, 3, 256), "x", None, "y"), array((2, 1), "x")],
        on("x"),
        2 * 3 * 3 * 2 * 4,
    ),
    "negated sort": (lambda x: (-jnp.sort(-x))[:3], [array((512,), ALL)], on(), 7 * 3 * 4),
    "descending argsort": (lambda x: jnp.argsort(x // 1, descending=True)[:3], [array((512,), ALL)], on(), 14 * 3 * 4),
    "count": (lambda x: jnp.bincount((x > 0).ravel() * 1, length=2), [array((16, 16), "x", "y")], on(), 14),
    "histogram": (lambda x: jnp.histogram(x.ravel(), 4)[0], [array((16, 16), "x", "y")], on(), 6 * 7),
    "flat rows": (
        lambda x, w: jnp.tanh(x.reshape(-1, 4) @ w).reshape(x.shape),
        [array((4, 8, 4), "x", "y"), array((4, 4))],
        on("x", "y"),
        0,
    ),
    "fused gate": (gated, FUSED, on(None, ALL), 4 * 5 * 2 * 4),
    "fused gate's gradient": (jax.grad(lambda *xs: gated(*xs).sum()), FUSED, on(None, ALL), 8 * 5 * 2 * 4),
    "fused heads": (by_heads, [array((4, 48), None, ALL), array((256, 4))], on(None, ALL), 9 * 4 * 2 * 4),
    "fused convolution": (
        convolved,
        [array((3, 4, 32), None, None, ALL), array((1, 256, 4))],
        on(None, None, ALL),
        384,
    ),
    "map with a split weight": (chunked, [array((16, 16), ALL), ROWS], on(ALL), 14 * ROW),
    "map over indices": (lambda x: lax.map(lambda i: jnp.sin(x[i]), jnp.arange(64)), [ROWS], on(ALL), 0),
    "map over 61 rows": (uneven_scan, [ROWS], (on(), on(ALL)), 7),
    "map in a map": (lambda x: lax.map(lambda y: lax.map(jnp.sin, y), x), [array((8, 8), "x", "y")], on("x", "y"), 0),
    "map": (chunked, [array((16, 16)), ROWS], on(ALL), 0),
    "map over chunks": (in_chunks, [ROWS], on(ALL), 0),
    "gradient of chunks": (jax.grad(lambda x: (in_chunks(x) ** 2).sum()), [ROWS], on(ALL), 0),
    "set row by row": (lambda x: lax.fori_loop(0, 64, lambda i, y: y.at[i].set(-x[i]), x), [ROWS], on(ALL), 0),
    "add row by row": (lambda x: lax.fori_loop(0, 64, lambda i, y: y.at[i].add(x[i]), -x / 2), [ROWS], on(ALL), 0),
    "one gather for all trips": (recomputed_loss, [array((16, 64), ALL), array((1024, 16), ALL)], on(), 56 * ROW + 7),
    "carried extremes": (extremes, [ROWS], on(), 9),
    "norm of a flattened tree": (
        lambda *xs: jnp.linalg.norm(ravel_pytree(xs)[0]),
        [array((16, 16), "x", "y"), ROWS] * 5,
        on(),
        7,
    ),
    "transform of 1,000": (jnp.fft.fft, [array((1000,), ALL, dtype="c8")], on(ALL), 3 * 7 * 16 * 8 + 21 * 8),
    "map's gradient": (jax.grad(lambda w, x: chunked(w, x).sum()), [array((16, 16)), ROWS], on(), 1792),
    "like chains": (
        lambda scale, *xs: [orthogonalised(x, scale / 8) for x in xs],
        [array(())] + [array((8, 16), ALL)] * 7,
        on(ALL),
        2 * 7 * ROW,
    ),
    "twelve chains after their joint norm": (clipped, [array((8, 16), ALL)] * 12, on(ALL), 4 * 7 * ROW + 7),
}


@pytest.mark.parametrize("name", CASES)
def test_an_idiom(name):
    function, arguments, out, enough = CASES[name]
    text = exported(function, *arguments, out=out, shardy=len(name) % 3 > 0)
    assert bytes_moved(text) <= enough
    assert_right(text)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.ravel().argmax(),
        lambda x: x.ravel() @ jnp.arange(256.0),
        lambda x: x.ravel().reshape(8, 32),
        lambda x: lax.scan(lambda total, row: (total + row, total), x[0], x)[1],
        lambda x: lax.fori_loop(0, 16, lambda i, y: y.at[2 * i].set(x[i]), -x),
        lambda x: lax.fori_loop(0, 16, lambda i, y: y.at[i].set(x[i] + y[15 - i]), -x),
        lambda x: [
            lax.fori_loop(0, 4, lambda _, y, c=c: jnp.tanh(y @ y + c), y) for c, y in enumerate(jnp.stack([x, -x]))
        ],
    ],
    ids=[
        "position",
        "weights",
        "another shape",
        "running sum",
        "rows past the end",
        "rows of other trips",
        "unlike chains",
    ],
)
def test_what_only_looks_like_an_idiom(function):
    assert_right(exported(function, array((16, 16), "x", "y")))


def test_a_pipeline_is_rearranged_too():
    def layers(up, down, x):
        return lax.scan(lambda x, w: (x + gated(w[0], 0, x) @ w[1], None), x, (up, down))[0]

    text = exported(layers, array((2, 4, 32), "x", None, "y"), array((2, 16, 4), "x", "y"), array((256, 4)), out=on())
    ours = partitioned(text, microbatches=2)
    assert "dtensor.pipeline" in ours and "tensor<128x4xf32>" in ours and "tensor<128x8xf32>" not in ours
    assert_right(text, microbatches=2)


def test_like_chains_whose_results_have_another_device_order():
    text = exported(lambda *xs: [orthogonalised(x, 0.5) for x in xs], *[array((8, 16), ALL)] * 4, out=on(None, "y"))
    other = '\n  sdy.mesh @other = <["x"=2, "y"=4], device_ids=[2, 4, 0, 6, 3, 7, 5, 1]>\n  func.func'
    assert_right(text.replace("\n  func.func", other, 1).replace('@mesh, [{}, {"y"}]', '@other, [{}, {"y"}]'))


def test_known_indices_keep_their_order_beside_a_flattened_grid():
    def weighted(x, table):
        return x.ravel() @ table[jnp.arange(256).reshape(16, 16).T.T.ravel() // 2]

    assert_right(exported(weighted, array((16, 16), "x", "y"), array((128, 64), ALL), out=on()))


@pytest.mark.parametrize(
    "factorize",
    [lax.linalg.qr, lax.linalg.lu, lambda x: lax.linalg.eigh(x, implementation=lax.linalg.EighImplementation.JACOBI)],
    ids=["Qr", "LU", "Eigh"],
)
def test_the_factorizations_of_tpus_split_their_batch(factorize):
    text = jax.jit(factorize).trace(array((8, 4, 4), ALL)).lower(lowering_platforms=("tpu",)).as_text()
    assert "custom_call" in text and bytes_moved(text, strict=True) == 0


def test_rows_whose_loops_end_apart_meet_in_no_permute():
    def grown(row):
        return lax.while_loop(lambda row: row.sum() < 200, lambda row: jnp.roll(row, 1) * 2, row)

    text = exported(lambda x: lax.map(grown, x), array((4, 32), "x", "y"), out=on("x", "y"))
    assert "collective_permute" not in collectives(text)
    assert_right(text, [np.float32([7, 7, 5, 0.01])[:, None] + np.arange(32, dtype="f4") / 64])
