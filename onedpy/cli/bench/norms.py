"""What the drivers of layer, batch and group norm share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import onedpy as od
from onedpy.cli.bench.fill import OPERANDS, Filler
from onedpy.cli.bench.problem import Problem
from onedpy.cli.bench.tensor import Tensor

EPS = 1 / 16  # benchdnn's
LETTERS = {"G": "global stats", "C": "γ", "H": "β"}

_SRC = np.arange(-2, 6.25, 0.25)  # Its mean is not 0, so a mean that is left out shows.
_VARIANCES = (0, 0.25, 1, 3, 10)


class Norm(Problem):
    """A problem whose --flags has `LETTERS`."""

    def flagged(self, per_channel: Tensor, stats: Tensor) -> dict[str, Tensor]:
        """The inputs that --flags asks for."""
        inputs = {"C": {"gamma": per_channel}, "H": {"beta": per_channel}}
        inputs["G"] = {"mean": stats, "variance": stats}
        chosen = (tensors for letter, tensors in inputs.items() if letter in self.case["flags"])
        return {name: tensor for tensors in chosen for name, tensor in tensors.items()}

    @staticmethod
    def options(descs: Mapping[str, od.MemoryDesc]) -> dict[str, Any]:
        """The keywords that tell a norm's `*_pd` function of those inputs."""
        affine = {"gamma_md": descs.get("gamma"), "beta_md": descs.get("beta")}
        return affine | {"global_stats": "variance" in descs}

    def fill(self, filler: Filler) -> None:
        filler.draw("src", _SRC)
        for name in ("gamma", "beta", "mean", "variance"):
            if name in self.tensors:
                filler.draw(name, _VARIANCES if name == "variance" else OPERANDS)
