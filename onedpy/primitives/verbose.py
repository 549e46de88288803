"""One log line for each creation and execution, when ONEDPY_VERBOSE is set."""

from __future__ import annotations

import logging
import os
import time

from onedpy.primitives.operation import Descs
from onedpy.primitives.program import Program

logger = logging.getLogger("onedpy")


def is_enabled() -> bool:
    if os.environ.get("ONEDPY_VERBOSE", "") in ("", "0"):
        return False
    if not logger.isEnabledFor(logging.INFO):
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    return True


def log(event: str, program: Program, descs: Descs, start: float) -> None:
    """The time is the host's since `start`: logging waits for no device."""
    logger.info(
        "onedpy_verbose,%s,%s,%s,%s,%s,%.4f ms",
        event,
        program.operation.name,
        program.impl,
        " ".join(f"{name}={desc}" for name, desc in descs.items()),
        program.operation.attr,
        (time.perf_counter() - start) * 1e3,
    )
