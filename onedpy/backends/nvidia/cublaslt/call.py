"""One call of cublasLtMatmul: its descriptors, its algorithms and its launch."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from onedpy.backends.blas.gemm import Gemm
from onedpy.backends.nvidia.capabilities import HOPPER
from onedpy.backends.nvidia.cublaslt.library import CUDA_TYPES, Descriptor, Library, attribute
from onedpy.backends.nvidia.cublaslt.modes import SCALE_MODES
from onedpy.execution.implementation import Addresses, Decline, Step, require
from onedpy.memory.dtypes import DataType
from onedpy.memory.scratchpad import ALIGNMENT
from onedpy.primitives.formulas import Scalar
from onedpy.runtime.launch import STREAM, Address, Block, Launch, Word
from onedpy.symbolic import recomputed

COMPUTE_TYPES = {DataType.f32: 68, DataType.f64: 70, DataType.s32: 72}
"""cublasComputeType_t, by accumulator."""
COMPUTE_TF32 = 77
FP8 = DataType.f8_e4m3, DataType.f8_e5m2
KEPT_DESCRIPTORS = 256
OPERATION_WORDS = 64
"""Room for a cublasLtMatmulDescOpaque_t, which is 32 words and may grow."""
_MIN_ALIGNMENTS = [f"MIN_ALIGNMENT_{side}_BYTES" for side in "ABCD"]


class Defective(Decline):
    """Every algorithm that the heuristic offers can get the call wrong."""


class Choice(NamedTuple):
    """An algorithm and the layouts that it was found for, as native pointers."""

    algorithm_index: int = -1
    workspace_size: int = 0
    algorithm: int = 0
    a: int = 0
    b: int = 0
    d: int = 0
    owners: object = None


class GemmCall:
    """A GEMM in cuBLASLt's terms. Raises Decline unless its epilogue gives the specified result."""

    def __init__(self, library: Library, gemm: Gemm, is_relaxed: bool) -> None:
        self.library = library
        self.gemm = gemm
        self.is_relaxed = is_relaxed
        self._attributes = {"TRANSA": int(gemm.a.transposed), "TRANSB": int(gemm.b.transposed)}
        self._pointers: dict[str, str] = {}
        """The name of the operand that each pointer attribute is to hold."""
        if is_relaxed and gemm.a.dtype in FP8 and not gemm.block_scales:
            self._attributes["FAST_ACCUM"] = 1
        self._add_scales()
        self._add_epilogue()
        mode = gemm.mode
        compute = COMPUTE_TF32 if mode.tf32 else COMPUTE_TYPES[mode.accumulator]
        self._types = compute, CUDA_TYPES[mode.accumulator]
        # The heuristic looks only at the alignment of the pointers, so they get the least.
        nominal = self._attributes | dict.fromkeys(self._pointers, ALIGNMENT + 16)
        self._operation = _shared(library, "matmul_desc", *self._types, **nominal)

    def _add_scales(self) -> None:
        gemm = self.gemm
        given = {"A": gemm.epilogue.a_scales, "B": gemm.epilogue.b_scales}
        factors = {side: operand for side, operand in given.items() if operand}
        if gemm.block_scales:
            require(not factors, "block scales leave no room for others")
            for side, name, scales in zip("AB", gemm.block_scales, gemm.mode.scales, strict=True):
                assert scales
                self._scale(side, name, SCALE_MODES[scales])
        elif factors:
            require(gemm.a.dtype in FP8, "only fp8 takes scales")
            require(all(f.dtype is DataType.f32 for f in factors.values()), "scales must be f32")
            lengths = [math.prod(operand.dims) for operand in factors.values()]
            is_outer = lengths == [gemm.m, gemm.n] and gemm.batch == 1
            require(
                max(lengths) == 1 or (is_outer and self.library.device.capability == HOPPER),
                "scale vectors need Hopper, both inputs and no batch",
            )
            for side, operand in factors.items():
                self._scale(side, operand.name, "OUTER_VEC_32F" if is_outer else "SCALAR_32F")

    def _scale(self, side: str, name: str, mode: str) -> None:
        self._attributes[f"{side}_SCALE_MODE"] = self.library.lt.MatmulMatrixScale[mode]
        self._pointers[f"{side}_SCALE_POINTER"] = name

    def _add_epilogue(self) -> None:
        epilogue, dtype = self.gemm.epilogue, self.gemm.d.dtype
        bias, activation = epilogue.bias, epilogue.activation
        parts = []
        if epilogue.addend or bias or activation:
            require(not dtype.is_integer, "an integer epilogue would wrap, and truncate beta")
        if dtype.bits == 16 and not self.is_relaxed:
            # Some algorithms round the product to D's type before they add C, and those for
            # misaligned operands before they add the bias too.
            is_early = epilogue.addend or ((bias or activation) and not self.gemm.is_aligned(16))
            require(not is_early, f"it would round to {dtype} twice")
        if activation:
            is_relu = (activation.alg, activation.alpha) == ("relu", 0)
            # Its GELU may take tanh from the hardware, which promises only 11 bits.
            is_gelu = activation.alg == "gelu_tanh" and dtype.bits == 16
            require(is_relu or is_gelu, f"it has no {activation.alg} for {dtype}")
            parts.append("RELU" if is_relu else "GELU")
        if bias:
            wanted = DataType.bf16 if self.gemm.a.dtype.bits <= 8 and dtype.bits == 32 else dtype
            require(bias.dtype is wanted, f"the bias must be {wanted}")
            self._attributes["BIAS_DATA_TYPE"] = CUDA_TYPES[wanted]
            self._pointers["BIAS_POINTER"] = bias.name
            parts.append("BIAS")
        self._attributes["EPILOGUE"] = self.library.lt.Epilogue["_".join(parts) or "DEFAULT"]

    def choose(self, workspace: int, index: int) -> Choice:
        """Of the heuristic's results with no known defect, the one at `index`, or else the last."""
        gemm, library = self.gemm, self.library
        arguments = library, self._operation, gemm, workspace, self.is_relaxed, index
        defect, *fields = _choose(*arguments)
        choice = Choice(*fields)
        if defect:
            raise Defective(f"cuBLASLt {library.version} can go wrong {defect}")
        if choice.algorithm_index < 0:
            raise Decline(
                f"its heuristic has no algorithm for {gemm.b.dtype} × {gemm.a.dtype} → "
                f"{gemm.d.dtype} with m = {gemm.m}, n = {gemm.n} and k = {gemm.k}"
            )
        return choice

    def operation(self, addresses: Addresses) -> tuple[Word, list[Launch]]:
        """The operation's descriptor, and the launches that fill it in.

        One that holds the addresses of scales or a bias is made anew by each execution.
        """
        if not self._pointers:
            return self._operation.handle, []
        library, opaque = self.library, Block([0] * OPERATION_WORDS).at()
        init, set_ = map(library.native, ("MatmulDescInit_internal", "MatmulDescSetAttribute"))
        launches: list[Launch] = [init(opaque, 8 * OPERATION_WORDS, *self._types)]
        values: dict[str, Word] = {name: int(v) for name, v in self._attributes.items()}
        values |= {name: addresses[operand] for name, operand in self._pointers.items()}
        for name, value in values.items():
            which, size = attribute(library.lt, "matmul_desc", name)
            launches.append(set_(opaque, which, Block([value]).at(), size))
        return opaque, launches


@lru_cache(KEPT_DESCRIPTORS)
def _shared(library: Library, kind: str, *arguments: int, **attributes: int) -> Descriptor:
    return library.describe(kind, *arguments, **attributes)


@recomputed
def _choose(
    library: Library,
    operation: Descriptor,
    gemm: Gemm,
    workspace: int,
    is_relaxed: bool,
    index: int,
) -> tuple[Any, ...]:
    """A defect if all the algorithms have one, and then the fields of a Choice."""
    schemes = library.lt.ReductionScheme
    preference = _shared(
        library,
        "matmul_preference",
        MAX_WORKSPACE_BYTES=workspace,
        # The other ways to join the parts of a split K round them to D's type.
        REDUCTION_SCHEME_MASK=schemes.MASK if is_relaxed else schemes.COMPUTE_TYPE,
        **dict.fromkeys(_MIN_ALIGNMENTS, gemm.address_alignment),
    )
    a, b, d = layouts = [library.layout(m, gemm.batch) for m in (gemm.a, gemm.b, gemm.d)]
    sound, first_defect = [], None
    for result in library.heuristic(operation, a, b, d, d, preference):
        if defect := library.platform.defect(gemm, library.configuration(result)):
            first_defect = first_defect or defect
            continue
        sound.append(result)
        if len(sound) > index:
            break
    if not sound:
        return first_defect, *Choice()
    best, handles = sound[-1], (layout.handle for layout in layouts)
    owners = [best, *layouts]
    return None, len(sound) - 1, best.workspace_size, ctypes.addressof(best), *handles, owners


@dataclass(frozen=True, eq=False)
class CublasLtGemm(Step):
    call: GemmCall
    choice: Choice
    workspace: str

    def launches(self, addresses: Addresses) -> Sequence[Launch]:
        call, gemm, choice = self.call, self.call.gemm, self.choice
        operation, setup = call.operation(addresses)
        alpha, beta = (scalar(x, gemm.mode.accumulator) for x in (1, gemm.epilogue.beta))
        matmul = call.library.native("Matmul")(
            call.library.handle,
            operation,
            alpha,
            *(addresses[gemm.a.name], choice.a),
            *(addresses[gemm.b.name], choice.b),
            beta,
            *(addresses[gemm.epilogue.addend or gemm.d.name], choice.d),
            *(addresses[gemm.d.name], choice.d),
            choice.algorithm,
            *(addresses[self.workspace] if choice.workspace_size else 0, choice.workspace_size),
            STREAM,
            owner=(call, choice.owners),
        )
        return [*setup, matmul]


def scalar(value: float, dtype: DataType) -> Address:
    """The address of an alpha or a beta, which the library reads in the accumulator's type."""
    return Block([Scalar(value).bits(dtype)]).at()
