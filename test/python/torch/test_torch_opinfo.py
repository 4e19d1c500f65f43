"""PyTorch's own samples of its operators, split at random over two ranks.

It takes minutes, and needs the package `expecttest`. DTENSOR_TEST_LONG=3 takes three samples of each operator.
"""

import os
import random

import pytest

if not (SAMPLES := int(os.environ.get("DTENSOR_TEST_LONG") or 0)):
    pytest.skip("set DTENSOR_TEST_LONG=1", allow_module_level=True)
torch, _ = pytest.importorskip("torch"), pytest.importorskip("expecttest")
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

from dtensor_lower import Error  # noqa: E402
from torch_ranks import Function, assert_same, run_alone, run_sharded  # noqa: E402

with torch.backends.__allow_nonbracketed_mutation():  # The import would freeze the flags.
    from torch.testing._internal.common_methods_invocations import op_db

pytestmark = pytest.mark.filterwarnings("ignore")
REFUSED = ("as_strided", "stft", "sparse", "to_sparse")
"""By the start of their names. They read a tensor's storage, or use sparse tensors."""
INCOMPARABLE = ("empty", "jiterator", "partial_views")
"""By a part of their names. They give undefined elements, need a GPU, or read beyond their operand."""


def is_comparable(op):
    """Random ops run under a wrapper that seeds them, but for those that only work in place."""
    is_undefined = op.has_nondeterministic_output or any(part in op.full_name for part in INCOMPARABLE)
    return torch.float32 in op.supported_dtypes("cpu") and op.op is not None and not is_undefined


def as_model(op, sample):
    """All tensors of the sample are parameters, so that any of them can be split."""
    given = sample.input, sample.args, sample.kwargs
    tensors = [x for x in tree_leaves(given) if isinstance(x, torch.Tensor)]

    def call(*parameters):
        remaining = iter(parameters)
        first, args, kwargs = tree_map_only(torch.Tensor, lambda _: next(remaining).clone(), given)
        return sample.output_process_fn_grad(op(first, *args, **kwargs))

    return Function(call, *(torch.nn.Parameter(x.detach().clone(), x.requires_grad) for x in tensors))


@pytest.mark.parametrize("op", [*filter(is_comparable, op_db)], ids=lambda op: op.full_name)
def test_an_operator(op):
    choices, trains = random.Random(op.full_name), torch.float32 in op.supported_backward_dtypes("cpu")
    samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd and trains))
    for sample in choices.sample(samples, min(SAMPLES, len(samples))):
        model = as_model(op, sample)
        want = run_alone(model)
        try:
            got = run_sharded(model, mesh={"x": 2}, chance=choices)
        except Error:
            if not op.name.startswith(REFUSED):
                raise
        else:
            assert_same(got.tensors, want.tensors, 1e-3, least=1e-6)
