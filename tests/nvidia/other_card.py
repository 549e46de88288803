"""Runs an older card's very code on the card that is here, planned with the older one's limits.

    CARD=a100 python -m pytest -p tests.nvidia.other_card --engine=cuda --impl=sm80 tests/engines
    CARD=l4 python -m tests.nvidia.other_card bench --engine=cuda --impl=sm80 --batch=FILE

Kernels are compiled to that card's PTX, so NVRTC must be no newer than the driver.
"""

import os
import sys

from cuda.bindings import nvrtc as bindings

from onedpy import cli
from onedpy.backends.nvidia.device import CudaDevice
from tests.nvidia.cards import LIMITS

limits, open_real_card = LIMITS[os.environ["CARD"]], CudaDevice.__init__


def open_other_card(device, index):
    open_real_card(device, index)
    vars(device).update(limits._asdict(), arch="compute_{}{}".format(*limits.capability))


CudaDevice.__init__ = open_other_card
bindings.nvrtcGetCUBINSize, bindings.nvrtcGetCUBIN = bindings.nvrtcGetPTXSize, bindings.nvrtcGetPTX

if __name__ == "__main__":
    sys.exit(cli.main())
