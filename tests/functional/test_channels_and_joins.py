"""The functions of channels, and those that join tensors, against PyTorch in float64."""

import numpy as np
import pytest

import onedpy as od

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

pytestmark = pytest.mark.engines("cpu", "cuda")

RELU = od.Eltwise("relu")


def ours(x, w, matrix):
    return (
        od.batch_norm(x, w[0], w[1], w[2], w[3], post_ops=[("add", x), RELU]),
        od.batch_norm(x, None, None, bias=w[3], eps=0.25),
        od.group_norm(x, 3, w[2], w[3]),
        od.prelu(x, w[0]),
        od.shuffle(x, 3),
        od.concat([x, x[:, :5], x], 1),
        od.add_n([x, x * x], [0.3, -2]),
        od.inner_product(x, matrix, w[0, :7]),
    )


def theirs(x, w, matrix):
    return (
        (functional.batch_norm(x, *w) + x).relu(),
        functional.batch_norm(x, None, None, torch.ones_like(w[3]), w[3], training=True, eps=0.25),
        functional.group_norm(x, 3, w[2], w[3]),
        functional.prelu(x, w[0]),
        functional.channel_shuffle(x, 3),
        torch.cat([x, x[:, :5], x], 1),
        0.3 * x - 2 * x * x,
        functional.linear(x.flatten(1), matrix.flatten(1), w[0, :7]),
    )


def assert_agrees(run, device, samples, order=torch.contiguous_format):
    torch.manual_seed(samples)
    x = torch.randn(samples, 12, 4, 4).contiguous(memory_format=order)
    args = x, torch.rand(4, 12) + 0.5, torch.randn(7, 12, 4, 4)
    results = run(*(arg.to(device) for arg in args))
    for got, expected in zip(results, theirs(*(arg.double() for arg in args)), strict=True):
        torch.testing.assert_close(got.cpu(), expected.float(), rtol=1e-5, atol=2e-5)
        assert got.ndim == 2 or got.is_contiguous(memory_format=order)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
def test_values_and_memory_order_as_the_batch_changes(device, order):
    for samples in (2, 3, 5):
        assert_agrees(ours, device, samples, order)


def test_a_compiled_graph_with_a_dynamic_batch(device):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=True)
    for samples in (2, 3):
        assert_agrees(compiled, device, samples)


def test_types_of_results(library):
    x = library.put(np.int8([[1, -2], [3, 4]]))
    results = od.concat([x, x]), od.shuffle(x, 2), od.inner_product(x, x), od.prelu(x, 0.5)
    assert [library.get(y).dtype for y in results] == ["i1", "i1", "i4", "f4"]
    assert library.get(results[2]).tolist() == [[5, -5], [-5, 25]]


def test_a_sum_in_place(library):
    x, y = library.put(np.float32([1, 2])), library.put(np.float32([10, 20]))
    assert od.add_n([x, y, x], out=y) is y
    assert library.get(y).tolist() == [12, 24]


X = np.ones((2, 4, 3), "f4")


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (od.batch_norm, (X, X[0, :, 0], None), "both mean and variance"),
        (od.group_norm, (X, None), "groups must be an integer"),
        (od.prelu, (X, [1, 2, 3]), "each must be 1 or as in src"),
        (od.concat, (X,), "must be a list"),
        (od.concat, ([X, X[0]],), "may differ only in dim 0"),
        (od.add_n, ([X, X[:1]],), "must have equal dims"),
        (od.inner_product, (X, X[0]), r"\[OC, IC, \*spatial\]"),
    ],
)
def test_bad_arguments(function, args, message):
    with pytest.raises(od.InvalidArgument, match=message):
        function(*args)
