"""The peer of cpu_amx.py: the oneDNN within PyTorch, on weights that it has packed."""

import os
import tempfile
from functools import partial

# NumPy, and so onedpy, asks for huge pages. PyTorch does the same only if it is told to.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import torch


class TorchOneDnn:
    def __init__(self, threads):
        torch.set_num_threads(threads)
        within = next(line for line in torch.__config__.show().splitlines() if "DNN" in line)
        self.version = f"{within.split(' v')[1].split()[0]} in PyTorch {torch.__version__}"

    @staticmethod
    def tensor(values):
        if values.dtype.name == "bfloat16":
            return torch.from_numpy(values.view("i2")).view(torch.bfloat16)
        return torch.from_numpy(values)

    def linears(self, arrays, copies, has_gelu):
        """For each of so many copies of the weights, a function that returns the product."""
        given = {name: self.tensor(values) for name, values in arrays.items()}
        src, plain, bias = given["src"], given["weights"].T.contiguous(), given["bias"].flatten()
        post_op = ("gelu", [], "tanh") if has_gelu else ("none", [], "")
        if plain.dtype == torch.bfloat16:
            packed = torch.ops.mkldnn._reorder_linear_weight(plain, len(src))
            linear = torch.ops.mkldnn._linear_pointwise
            return [partial(linear, src, packed.clone(), bias, *post_op) for _ in range(copies)]
        packed = torch.ops.onednn.qlinear_prepack(plain, list(src.shape))
        linear = torch.ops.onednn.qlinear_pointwise
        zero_point = given["src_zero_points"].item() if "src_zero_points" in given else 0
        before = src, given["src_scales"].item(), zero_point
        scales = given["weights_scales"].flatten()
        after = scales, torch.zeros_like(scales, dtype=torch.int64), bias, 1.0, 0, torch.bfloat16
        return [partial(linear, *before, packed.clone(), *after, *post_op) for _ in range(copies)]

    @staticmethod
    def logged(work):
        """The kernel and the seconds of each product in `work`, by oneDNN's own log.

        These times leave out PyTorch's part of a call.
        """
        with tempfile.TemporaryFile("w+") as log:
            stdout = os.dup(1)
            os.dup2(log.fileno(), 1)
            try:
                with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
                    work()
            finally:
                os.dup2(stdout, 1)
                os.close(stdout)
            log.seek(0)
            lines = [line.partition(",exec,cpu,")[2].split(",") for line in log]
        products = (line for line in lines if line[0] in ("matmul", "inner_product"))
        return [(line[1], float(line[-1]) / 1e3) for line in products]
