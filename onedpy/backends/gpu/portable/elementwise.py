"""The kernel that takes each element from src, through the epilogue, to dst."""

from __future__ import annotations

import math

from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.portable.box import (
    LINE_BYTES,
    RUN_BYTES,
    Box,
    IndexBit,
    bit_strides,
    compute,
    displace,
    vector,
)
from onedpy.backends.gpu.portable.builder import (
    THREADS,
    KernelBuilder,
    declare,
    dims_by_stride,
    variables,
)
from onedpy.backends.gpu.portable.kernel import Kernel
from onedpy.memory.layout import ceil_div
from onedpy.primitives import epilogue
from onedpy.primitives.problem import Elementwise

# A box is unrolled, so these limits on log2 of its size bound registers and compile time.
COPY_BOX_BITS = 6
SHORT_EPILOGUE_BOX_BITS = 5
LONG_EPILOGUE_BOX_BITS = 3
LONG_EPILOGUE = 6
"""An epilogue of so many stages counts as long."""
WARP_BITS = 5
SHARING_BITS = 2
"""log2 of the pixels of one channel that a thread takes, in a norm with given statistics."""
SCALAR_BOX_BITS = 2
"""Where no access can be vectorised, a thread still needs several loads in flight."""


def elementwise(device: KernelDevice, problem: Elementwise) -> list[Kernel]:
    dst = problem.dst.desc
    if dst.is_empty:
        return []
    builder = KernelBuilder(device, problem)
    box = Box(builder, problem, _box_bits(problem), variables("b", dst.rank))
    lanes = _lane_bits(problem, box.bits)

    # A tile is the low index bits of each dim: the boxes of neighbouring threads. Tiles are
    # numbered in dst's order.
    tile = [1 << sum(bit.dim == d for bit in (*box.bits, *lanes)) for d in range(dst.rank)]
    tiles = {d: ceil_div(dst.padded_dims[d], tile[d]) for d in dims_by_stride(dst)}
    threads = math.prod(tiles.values()) << len(lanes)
    unravel, position = builder.unravel("tile", tiles, dst.rank)
    origin = [p * extent for p, extent in zip(position, tile, strict=True)]
    locate = (
        f"const int lane = t % {1 << len(lanes)}; t >>= {len(lanes)};",
        unravel,
        declare(box.origin, displace(origin, "lane", lanes)),
    )
    last = displace(box.origin, "(BOX - 1)", box.bits)

    stores_vectors = box.vector(problem.dst.data) is not None
    substitutions = {
        "threads": builder.size("threads", threads),
        "valid_rows": builder.valid_rows(),
        "locate_box": "\n".join(locate),
        "is_box_inside": (
            f"{builder.within('dims', last, dst.dims)} && {builder.is_valid_row(last)}"
        ),
        "load_box": box.load(),
        "store_box": box.store(problem.dst) if stores_vectors else "",
        "locate_element": box.locate_element(),
        "is_in_padded_dims": builder.within("padded", box.index, dst.padded_dims),
        "is_in_dims": builder.within("dims", box.index, dst.dims),
        "is_valid_row": builder.is_valid_row(box.index),
        "dst_offset": builder.offset(problem.dst.data, box.index),
        "compute": compute(builder, problem, lambda o: builder.load_code(o, box.index)),
        "quantize": builder.stages(epilogue.quantization(problem.dst), builder.loader(box.index)),
        "code": builder.code(),
        "nibble": builder.size("nibble", 0),
    }
    constants = {
        "BOX": box.size,
        "STORES_VECTORS": int(stores_vectors),
        **builder.store(problem.dst.data),
    }
    kernel = builder.kernel("reorder", ceil_div(threads, THREADS), constants, substitutions)
    return [kernel] if stores_vectors else kernel.for_each_nibble()


def _box_bits(problem: Elementwise) -> list[IndexBit]:
    limit = (
        SHORT_EPILOGUE_BOX_BITS if len(problem.epilogue) < LONG_EPILOGUE else LONG_EPILOGUE_BOX_BITS
    )
    limit = COPY_BOX_BITS if problem.is_copy else limit
    src, dst = vector(problem.src.desc), vector(problem.dst.desc)
    # A store should fill whole sectors, so dst's next bit is left to the neighbouring thread.
    for stride, bit in bit_strides(problem.dst.desc):
        if stride == 1 << len(dst) and bit in src and dst:
            del src[src.index(bit) :]
    while len({*src, *dst}) > limit:
        is_src_longer = problem.src.dtype.bits << len(src) >= problem.dst.dtype.bits << len(dst)
        (src if src and (is_src_longer or len(dst) <= 1) else dst).pop()
    bits = list(dict.fromkeys(dst + src))
    if len(bits) < SCALAR_BOX_BITS:
        fastest = dims_by_stride(problem.dst.desc)[:1]
        later = (
            bit for _, bit in bit_strides(problem.dst.desc, math.inf) if bit and bit.dim in fastest
        )
        bits += [bit for bit in later if bit.position >= WARP_BITS + len(bits)][:SCALAR_BOX_BITS]
    return list(dict.fromkeys(bits + _bits_sharing_statistics(problem, bits)))


def _bits_sharing_statistics(problem: Elementwise, box: list[IndexBit]) -> list[IndexBit]:
    """More pixels for a box, which share the loads and the root that each channel needs."""
    norm, dst = next(iter(problem.stages), None), problem.dst.desc
    if not (isinstance(norm, epilogue.NormalizeStage) and norm.is_per_channel):
        return []
    room = SHORT_EPILOGUE_BOX_BITS - len(box) if len(problem.stages) <= LONG_EPILOGUE else 0
    bits = [
        bit
        for stride, bit in bit_strides(dst, math.inf)
        if bit and bit not in box and not norm.variance.varies(bit.dim)
        if dst.dtype.nbytes(stride) >= LINE_BYTES and dst.dims[bit.dim] % (2 << bit.position) == 0
    ]
    return bits[: max(min(room, SHARING_BITS), 0)]


def _lane_bits(problem: Elementwise, box: list[IndexBit]) -> list[IndexBit]:
    """The index bits that come from the low bits of a thread's number, so accesses coalesce."""
    runs = [
        [
            (stride * desc.dtype.bits, bit)
            for stride, bit in bit_strides(desc)
            if bit and desc.dtype.nbytes(stride) < RUN_BYTES
        ]
        for desc in (problem.dst.desc, problem.src.desc)
    ]
    agree = all(a[1] == b[1] for a, b in zip(*runs, strict=False))
    is_plain = problem.src.desc.strides and problem.dst.desc.strides
    wanted = [] if agree and is_plain else [bit for _, bit in sorted(runs[0] + runs[1])]
    below = (IndexBit(bit.dim, place) for bit in box + wanted for place in range(bit.position))
    return [bit for bit in dict.fromkeys((*wanted, *below)) if bit not in box]
