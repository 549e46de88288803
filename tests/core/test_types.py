"""Data types and their spellings."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import onedpy as od
from onedpy.cli.reference.formats import FORMATS

# The names that NumPy or ml_dtypes, and PyTorch, have for each type.
SPELLINGS = {
    "f64": "float64",
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e5m2": "float8_e5m2",
    "f8_e4m3fnuz": "float8_e4m3fnuz",
    "f8_e5m2fnuz": "float8_e5m2fnuz",
    "f4_e2m1": "float4_e2m1fn",
    "e8m0": "float8_e8m0fnu",
    "s32": "int32",
    "s8": "int8",
    "u8": "uint8",
    "s4": "int4",
    "u4": "uint4",
}


@pytest.mark.parametrize(("name", "spelling"), SPELLINGS.items())
def test_a_type_by_name_or_by_numpy_dtype(cpu, name, spelling):
    scalar_type = getattr(ml_dtypes, spelling, None) or getattr(np, spelling)
    for given in (name, scalar_type, np.dtype(scalar_type)):
        desc = od.MemoryDesc((3, 5), given)
        assert (desc.dtype, str(desc.dtype), hash(desc.dtype)) == (name, name, hash(name))
    assert desc.size == -(-15 * FORMATS[name].bits // 8)
    assert od.Memory(desc, cpu).numpy().dtype == scalar_type
    assert pickle.loads(pickle.dumps(desc.dtype)) == name


@pytest.mark.slow
def test_a_type_by_pytorch_dtype():
    torch = pytest.importorskip("torch")
    for name, spelling in SPELLINGS.items():
        if hasattr(torch, spelling):
            assert od.MemoryDesc((1,), getattr(torch, spelling)).dtype == name
    with pytest.raises(od.InvalidArgument, match="int16"):
        od.MemoryDesc((1,), torch.int16)


@pytest.mark.parametrize(
    "given",
    ["F32", "s16", "", None, 4, np.uint64, np.bool_, np.dtype(">f4"), ml_dtypes.float8_e4m3, dict],
)
def test_other_types_are_refused_with_the_choices(given):
    with pytest.raises(od.InvalidArgument, match="f8_e4m3"):
        od.MemoryDesc((1,), given)


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        ("u4", [1, 2, 15], b"\x21\x0f"),
        ("s4", [-8, 7], b"\x78"),
        ("f4_e2m1", [-6, 0.5], b"\x1f"),
        ("e8m0", [1, 2.0**-127, 3.9, np.nan], b"\x7f\x00\x80\xff"),
        ("f8_e4m3", [448, -1e9, 2.0**-9], b"\x7e\xfe\x01"),
        ("f8_e4m3fnuz", [1, -0.0, np.nan], b"\x40\x00\x80"),
        ("bf16", [1, 2.0**-133], b"\x80\x3f\x01\x00"),
        ("s8", [2.5 + 2**-40, 2.5], b"\x03\x02"),
        ("s32", [3e9, 2**24 + 1], b"\xff\xff\xff\x7f\x01\x00\x00\x01"),
    ],
)
def test_known_bytes(cpu, dtype, values, expected):
    memory = od.Memory(od.MemoryDesc((len(values),), dtype), cpu).write(np.array(values))
    assert memory.read_bytes().tobytes() == expected


def test_indices_of_64_bits_are_exact_and_saturate(cpu):
    memory, largest = od.Memory(od.MemoryDesc((3,), np.int64), cpu), 2**63 - 1
    assert memory.write(np.int64([largest, -1, 2**53 + 1])).numpy().tolist() == [
        largest,
        -1,
        2**53 + 1,
    ]
    assert memory.write(np.array([1e30, -1e30, np.nan])).numpy().tolist() == [largest, -(2**63), 0]
    assert memory.write(np.uint64([2**64 - 1, 2**53 + 1, 0])).numpy().tolist() == [
        largest,
        2**53 + 1,
        0,
    ]
