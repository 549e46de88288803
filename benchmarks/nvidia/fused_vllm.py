"""vLLM's kernels: Marlin, Machete, and CUTLASS's W8A8, fp8 and W4A8."""

from functools import cache, partial
from importlib.metadata import distribution

import torch

from benchmarks.nvidia.timing import rotated_with

# This is vLLM's number for 4-bit codes with a bias of 8: their bits, their bias, and IEEE's NaN.
BIASED_U4 = 4 << 8 | 8 << 17 | 1 << 50
SIGN_BITS = 0x88
GROUP_SCALE_RANGE = 448 / 8  # A weight times its group's scale must be an e4m3.


@cache
def operators():
    """Only the kernels are loaded, so vLLM may be installed without its dependencies."""
    torch.ops.load_library(distribution("vllm").locate_file("vllm/_C_stable_libtorch.abi3.so"))
    return torch.ops._C


def scaled_mm(run):
    stored, dst, multiply = run.stored, torch.zeros_like(run.dst), operators().cutlass_scaled_mm

    def call(weights, scales):
        multiply(dst, stored["src"], weights.T, stored["src_scales"], scales, None)
        return dst

    copies = rotated_with(stored["weights"], stored["weights_scales"])
    return [partial(call, *copy) for copy in copies]


def w4a8_mm(run):
    ops, scales = operators(), run.values["weights_scales"]
    of_columns = scales.amax(0) / GROUP_SCALE_RANGE
    of_groups = ops.cutlass_pack_scale_fp8((scales / of_columns).to(torch.float8_e4m3fn))
    packed = ops.cutlass_encode_and_reorder_int4b(_words(run.stored["weights"]))
    src, rest = run.stored["src"], (_group(run), of_columns, run.stored["src_scales"], None, None)
    return [partial(ops.cutlass_w4a8_mm, src, *w, *rest) for w in rotated_with(packed, of_groups)]


def machete(run):
    ops, src = operators(), run.stored["src"]
    codes = _words(run.stored["weights"] ^ SIGN_BITS)
    packed = ops.machete_prepack_B(codes, src.dtype, BIASED_U4, src.dtype)
    rest = None, _group(run), None, None, None
    copies = rotated_with(packed, run.stored["weights_scales"])
    return [partial(ops.machete_mm, src, w, BIASED_U4, None, s, *rest) for w, s in copies]


def marlin(run):
    """It takes each 64 columns' scales as an 8 × 8 matrix, transposed."""
    ops, (m, n, k) = operators(), run.shape
    codes = _words(run.stored["weights"] ^ SIGN_BITS).contiguous()
    locks = torch.zeros(run.stream.engine.device.multiprocessors, dtype=torch.int32, device="cuda")
    known = {"size_m": m, "size_n": n, "size_k": k, "num_bits": 4, "b_type_id": BIASED_U4}
    known |= {"a": run.stored["src"], "c_or_none": torch.zeros_like(run.dst), "workspace": locks}
    known |= {"perm": locks[:0], "is_k_full": True, "use_fp32_reduce": True}
    known |= dict.fromkeys(("is_a_8bit", "use_atomic_add", "is_zp_float"), False)
    packed = _by_name(ops.gptq_marlin_repack, known | {"b_q_weight": codes})()
    scales = run.stored["weights_scales"].view(-1, 8, 8).mT.reshape(-1, n)
    copies = ({"b_q_weight": w, "b_scales": s} for w, s in rotated_with(packed, scales))
    return [_by_name(ops.marlin_gemm, known | copy) for copy in copies]


def _by_name(operator, values):
    """Marlin's parameters differ between releases. Those that `values` lacks are None."""
    return partial(operator, *(values.get(a.name) for a in operator.default._schema.arguments))


def _words(pairs):
    """K / 8 × N words of eight codes each, in column-major order."""
    return pairs.view(torch.int32).T


def _group(run):
    return run.layer.scales["weights"].groups[0]
