"""`__sycl_usm_array_interface__`, in and out."""

import numpy as np
import pytest

import onedpy as od
from onedpy.memory import dlpack

pytestmark = pytest.mark.engines("sycl")

VALUES = np.arange(48, dtype=np.float32).reshape(6, 8)
DESC = od.MemoryDesc(VALUES.shape, "f32")


class Array:
    """An array over one of dpctl's blocks, which holds VALUES."""

    def __init__(self, block, read_only=False, **fields):
        block.copy_from_host(VALUES.view(np.uint8).ravel())
        self.block, interface = block, block.__sycl_usm_array_interface__
        self.address = interface["data"][0]
        own = {"data": (self.address, read_only), "shape": VALUES.shape, "typestr": "<f4"}
        self.__sycl_usm_array_interface__ = interface | own | fields

    def values(self):
        return self.block.copy_to_host().view(np.float32).reshape(VALUES.shape)


@pytest.fixture
def array(dpctl, device):
    def array(kind="Device", queue=None, **fields):
        allocate = getattr(dpctl.memory, f"MemoryUSM{kind}")
        return Array(allocate(VALUES.nbytes, queue=queue or dpctl.SyclQueue(device)), **fields)

    return array


def negate(stream, src, dst, desc=DESC):
    attr = od.Attr({"src": od.Scales()})
    primitive = od.reorder_pd(stream.engine, desc, desc, attr).create()
    primitive.execute(stream, {"src": src, "dst": dst, "src_scales": -1})
    stream.wait()


@pytest.mark.parametrize("kind", ["Device", "Shared", "Host"])
def test_arrays_are_arguments(stream, array, kind):
    dst = array(kind)
    negate(stream, array(kind, read_only=True), dst)
    assert np.array_equal(dst.values(), -VALUES)


def test_strides_and_offset_count_elements(engine, stream, array):
    window = {"shape": (3, 4), "strides": (16, 2), "offset": 1}
    src, dst, expected = array(**window), array(**window), VALUES.copy()
    memory = od.Memory.from_array(src, engine)
    assert memory.buffer.address == src.address + 4
    assert np.array_equal(memory.numpy(), VALUES[::2, 1::2])
    negate(stream, src, dst, memory.desc)
    expected[::2, 1::2] *= -1
    assert np.array_equal(dst.values(), expected)


def test_a_dpctl_block_is_a_writeable_buffer(engine, array):
    owner = array()
    od.Memory(DESC, engine, owner.block).write(2 * VALUES)
    assert np.array_equal(owner.values(), 2 * VALUES)


def test_an_empty_array(engine, array):
    assert od.Memory.from_array(array(shape=(0, 8)), engine).numpy().shape == (0, 8)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"read_only": True}, "read-only"),
        ({"strides": (-8, 1), "offset": 40}, "strides"),
        ({"typestr": "<i4"}, "s32"),
        ({"version": 2}, "malformed"),
        ({"data": None}, "malformed"),
        ({"strides": (1,)}, "malformed"),
        ({"data": (VALUES.ctypes.data, False)}, "malformed"),
    ],
)
def test_a_dst_that_will_not_do(stream, array, fields, message):
    dst = array(**fields)
    with pytest.raises(od.InvalidArgument, match=f"dst.*{message}"):
        negate(stream, array(), dst)
    assert np.array_equal(dst.values(), VALUES)


def test_memory_of_another_context_is_refused(stream, array, foreign_queue):
    with pytest.raises(od.InvalidArgument, match=r"src.*context"):
        negate(stream, array(queue=foreign_queue), array())


def test_dlpack_with_an_address_outside_the_context_is_refused(engine, stream, array):
    class Producer:
        def __dlpack_device__(self):
            return engine.device.dlpack_device

        def __dlpack__(self, stream=None, **options):
            assert stream is None, "dpctl takes a queue or nothing"
            return dlpack.export(DESC, address, self.__dlpack_device__(), True, self, None)

    src, dst = array(), array()
    address = src.address
    negate(stream, Producer(), dst)
    assert np.array_equal(dst.values(), -VALUES)
    address = VALUES.ctypes.data
    with pytest.raises(od.InvalidArgument, match="src is not on"):
        negate(stream, Producer(), dst)


def test_strided_memory_exports_its_elements(dpctl, device, engine):
    whole = od.Memory(od.MemoryDesc(VALUES.shape, "f32", "ba"), engine).write(VALUES)
    part = od.Memory(whole.desc.submemory((2, 3), (1, 4)), engine, whole)
    interface = part.__sycl_usm_array_interface__
    layout = [interface[key] for key in ("data", "shape", "strides", "offset", "typestr")]
    assert layout == [(whole.buffer.address, False), (2, 3), (1, 6), 25, "<f4"]
    assert interface["syclobj"] == dpctl.get_device_cached_queue(device)
    assert dpctl.memory.as_usm_memory(part).copy_to_host().view(np.float32)[0] == VALUES[1, 4]


@pytest.mark.parametrize(("dtype", "tag"), [("f32", "Ab4a"), ("bf16", "ab"), ("u4", "ab")])
def test_other_memory_exports_its_bytes(dpctl, engine, dtype, tag):
    memory = od.Memory(od.MemoryDesc(VALUES.shape, dtype, tag), engine).write(VALUES % 16)
    interface = memory.__sycl_usm_array_interface__
    assert (interface["shape"], interface["typestr"]) == ((memory.desc.size,), "|u1")
    assert np.array_equal(dpctl.memory.as_usm_memory(memory).copy_to_host(), memory.read_bytes())


def test_read_only_memory_says_so(engine, array):
    memory = od.Memory.from_array(array(read_only=True), engine)
    assert memory.__sycl_usm_array_interface__["data"][1] is True


def test_other_engines_have_no_such_interface(engine, cpu):
    assert not hasattr(od.Memory(DESC, cpu), "__sycl_usm_array_interface__")


def test_dpnp_arrays_in_both_directions(engine, stream):
    dpnp = pytest.importorskip("dpnp", reason="`make dpex` runs this")
    src, dst = dpnp.asarray(VALUES.T.copy()).T, od.Memory(DESC, engine)
    src.sycl_queue.wait()
    memory = od.Memory.from_array(src, engine)
    od.reorder_pd(engine, memory.desc, DESC).create().execute(stream, {"src": src, "dst": dst})
    assert np.array_equal(dpnp.asnumpy(dpnp.asarray(dst)), VALUES)
    view = dpnp.from_dlpack(dst)
    view += 1
    view.sycl_queue.wait()
    assert np.array_equal(dst.numpy(), VALUES + 1)
