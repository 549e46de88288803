"""`convolution` and `deconvolution`, against PyTorch in float64."""

import numpy as np
import pytest

import onedpy as od

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

pytestmark = pytest.mark.engines("cpu", "cuda")


def ours(x, w, bias):
    spread = w.transpose(0, 1)
    return (
        od.convolution(x, w, bias, padding=1, post_ops=[("add", x), od.Eltwise("relu")]),
        od.convolution(x, w[:, :2], None, (2, 1), (0, 2), (1, 2), 3),
        od.convolution(x, w[:, :, :2], padding="same", dilation=(1, 2)),
        od.deconvolution(x, spread, bias, 2, 1, (1, 0)),
    )


def theirs(x, w, bias):
    return (
        (functional.conv2d(x, w, bias, padding=1) + x).relu(),
        functional.conv2d(x, w[:, :2], None, (2, 1), (0, 2), (1, 2), 3),
        functional.conv2d(x, w[:, :, :2], padding="same", dilation=(1, 2)),
        functional.conv_transpose2d(x, w, bias, 2, 1, (1, 0)),
    )


@pytest.mark.parametrize(
    ("order", "is_compiled"), [(torch.contiguous_format, False), (torch.channels_last, True)]
)
def test_values_and_memory_order_as_the_image_changes(device, order, is_compiled):
    torch.compiler.reset()
    torch.manual_seed(0)
    options = {"fullgraph": True, "backend": "aot_eager", "dynamic": True}
    run = torch.compile(ours, **options) if is_compiled else ours
    for batch, size in (2, 5), (3, 8), (4, 7):
        x = torch.randn(batch, 6, size, 9).contiguous(memory_format=order)
        args = x, torch.randn(6, 6, 3, 3), torch.randn(6)
        results = run(*(arg.to(device) for arg in args))
        for got, expected in zip(results, theirs(*(arg.double() for arg in args)), strict=True):
            torch.testing.assert_close(got.cpu(), expected.float(), rtol=1e-5, atol=2e-5)
            assert got.is_contiguous(memory_format=order)


def test_a_vector_of_scales_is_for_the_channels_even_if_the_kernel_is_as_long(library):
    x, w = library.put(np.uint8([[[3, 4, 5]]])), library.put(np.ones((2, 1, 2), "i1"))
    sums = library.get(od.convolution(x, w, padding=1, zero_points={"src": 3}))
    assert (sums.dtype, sums.tolist()) == (np.int32, [[[0, 1, 3, 2]] * 2])
    scaled = library.get(od.convolution(x, w, scales={"weights": [1, 10]}))
    assert scaled.tolist() == [[[7, 9], [70, 90]]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: od.convolution(x, np.ones((2, 2, 9), "f4")), "leave no pixels"),
        (lambda x: od.convolution(x, np.ones((2, 3, 1), "f4")), "IC / groups"),
        (lambda x: od.convolution(x[0], x), "1 to 3 spatial dims"),
        (lambda x: od.deconvolution(x, x, output_padding=1), "output_padding"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises(od.InvalidArgument, match=message):
        call(np.ones((1, 2, 4), "f4"))
