"""`max_pool`, `avg_pool`, `lrn` and `resample`, against PyTorch in float64."""

import numpy as np
import pytest

import onedpy as od
from tests.support import named

torch = pytest.importorskip("torch")
F = torch.nn.functional

pytestmark = pytest.mark.engines("cpu", "cuda")

IMAGE = np.random.default_rng(0).normal(size=(2, 6, 10, 9)).astype("f4")
CEIL = {"ceil_mode": True}
CALLS = named(
    max=(lambda x: od.max_pool(x, 3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1)),
    max_ceil=(
        lambda x: od.max_pool(x, [3, 2], 2, 1, (2, 1), **CEIL),
        lambda x: F.max_pool2d(x, (3, 2), 2, 1, (2, 1), **CEIL),
    ),
    mean=(lambda x: od.avg_pool(x, 3, 1, 1), lambda x: F.avg_pool2d(x, 3, 1, 1)),
    mean_ceil=(lambda x: od.avg_pool(x, 4, **CEIL), lambda x: F.avg_pool2d(x, 4, **CEIL)),
    mean_inside=(
        lambda x: od.avg_pool(x, 3, 2, 1, count_include_pad=False, **CEIL),
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False, **CEIL),
    ),
    whole_mean=(od.avg_pool, lambda x: F.adaptive_avg_pool2d(x, 1)),
    lrn=(lambda x: od.lrn(x, 3, 0.5), lambda x: F.local_response_norm(x, 3, 0.5)),
    nearest=(
        lambda x: od.resample(x, (23, 4)),
        lambda x: F.interpolate(x, (23, 4), mode="nearest-exact"),
    ),
    linear=(
        lambda x: od.resample(x, scale_factor=(0.7, 3), alg="linear"),
        lambda x: F.interpolate(x, (7, 27), mode="bilinear"),
    ),
)


@CALLS
def test_against_pytorch(library, case):
    ours, theirs = case
    result, expected = ours(library.put(IMAGE)), theirs(torch.tensor(IMAGE).double())
    assert isinstance(result, library.kind) and result.shape == expected.shape
    np.testing.assert_allclose(library.get(result), expected, rtol=1e-6, atol=1e-6)


@CALLS
def test_channels_last_is_kept_at_every_size(device, case):
    ours, theirs = case
    for batch in (1, 2, 3):
        x = torch.randn(batch, 40, 10, 9, device=device).to(memory_format=torch.channels_last)
        result = ours(x)
        assert result.is_contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(result.double(), theirs(x.double()), rtol=1e-6, atol=1e-6)


def test_changing_images_give_what_a_first_call_would(device):
    for size in (40, 41, 47, 48, 53, 64):
        x = torch.randn(1, 16, size, size + 3, device=device)
        assert od.max_pool(x, 3, 2, **CEIL).equal(F.max_pool2d(x, 3, 2, **CEIL))
        assert od.resample(x, scale_factor=2).equal(F.interpolate(x, scale_factor=2))
        torch.testing.assert_close(od.avg_pool(x), x.mean((2, 3), keepdim=True))


def test_types_and_out(library):
    x = library.put(np.int8([[[-3, 5, 2, 1]]]))
    results = od.max_pool(x, 2), od.resample(x, 2), od.avg_pool(x, 2), od.avg_pool(x, dtype="s8")
    assert [library.get(y).dtype for y in results] == ["int8", "int8", "float32", "int8"]
    out = library.put(np.zeros((1, 1, 2), "f2"))
    assert od.resample(x, alg="linear", out=out) is out
    assert library.get(out).tolist() == [[[1, 1.5]]]


@pytest.mark.engines("cpu")
def test_torch_compile_sees_the_shapes(device):
    def model(x):
        x = od.lrn(od.max_pool(x, (3, 3), 2, [1, (0, 1)]), alpha=0.5)
        return od.avg_pool(od.resample(x, scale_factor=1.5, alg="linear"), 2) + 1

    x = torch.tensor(IMAGE)
    compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=True)
    for image in (x, x[:, :, 3:]):
        assert compiled(image).equal(model(image))


@named(
    no_image=(lambda x: od.max_pool(x[0, 0], 2), "1 to 3 spatial dims"),
    no_kernel=(lambda x: od.max_pool(x, None), "kernel must be one number"),
    kernel=(lambda x: od.max_pool(x, 2.5), "kernel must be an integer"),
    too_small=(lambda x: od.max_pool(x, 11), "window's span of 11"),
    overhang=(lambda x: od.avg_pool(x, 3, 2, 1, **CEIL), "count_include_pad=False"),
    no_size=(od.resample, "either size or scale_factor"),
    both=(lambda x: od.resample(x, 4, 2), "either size or scale_factor"),
    sizes=(lambda x: od.resample(x, (4, 4, 4)), "each of the 2 spatial dims"),
    factor=(lambda x: od.resample(x, scale_factor=-1), "scale_factor must be a finite"),
    alg=(lambda x: od.resample(x, 4, alg="bilinear"), "is not one of nearest, linear"),
)
def test_what_does_not_fit_is_refused(case):
    call, message = case
    with pytest.raises(od.InvalidArgument, match=message):
        call(IMAGE)


def test_parameters_may_be_arrays():
    x = np.float32([[[1, 5, 2, 3]]])
    assert od.max_pool(x, np.array(2), np.array([2])).tolist() == [[[5, 3]]]
    assert od.resample(x, scale_factor=np.array(0.5)).tolist() == [[[5, 3]]]
    assert od.add_n([x, x], np.array([1.0, 2.0])).tolist() == (3 * x).tolist()


def resized(x, factor=1.5):
    return od.resample(x, scale_factor=factor), od.resample(x, scale_factor=2.0), od.avg_pool(x)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_tracers_see_the_true_shapes_at_every_size():
    def shapes(x, factor):
        return [y.new_zeros(y.shape) for y in resized(x, factor)]

    torch.compiler.reset()
    compiled = torch.compile(shapes, backend="aot_eager", fullgraph=True, dynamic=True)
    for size in 6, 8, 11:
        x = torch.ones(2, 3, size, size + 1)
        assert [y.shape for y in compiled(x, 1.5)] == [y.shape for y in resized(x)]


@pytest.mark.filterwarnings("ignore")
def test_a_traced_size_is_refused_rather_than_frozen():
    with pytest.raises(od.InvalidArgument, match="size must be a single value"):
        torch.jit.trace(lambda x: od.resample(x, x.shape[2:]), torch.ones(1, 1, 4, 4))
