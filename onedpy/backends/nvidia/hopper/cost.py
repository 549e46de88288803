"""Predicts a tiling's time, in cycles.

The constants are fitted together to timings on an H100 SXM,
so they rank tilings well but are not the hardware's own figures.
"""

from __future__ import annotations

from onedpy.backends.nvidia.hopper.method import ATOM_BYTES, MMA_BYTES, Loop
from onedpy.backends.nvidia.hopper.tiling import Shape, Tiling
from onedpy.memory.layout import ceil_div

# In bytes a cycle.
DRAM_RATE = 1650
SM_RATE = 166
L2_RATE = 7500
L2_RATE_IN_STEP = 20000
"""While blocks are on their first tile, and so still ask for the same lines at the same time."""

MMA_CYCLES = {Loop.DIRECT: (16, 11), Loop.PROMOTED: (9, 31), Loop.PACKED: (20, 20)}
"""What a wgmma costs beside half a cycle a row, and what it adds with no other warpgroup there."""
WARP_MMA_CYCLES = (9, 10, 4)
"""What widening an operand costs, each eight rows beside that, and the same addition when alone."""
EPILOGUE_RATE = 7
"""In elements a cycle."""
START_CYCLES = 3350
SHARE_CYCLES = 715
SPLIT_CYCLES = 575
SPLIT_ROW_CYCLES = 11
CLUSTER_FILL = 0.91
"""Of the multiprocessors, those that clusters of four can use: each must fit in one GPC."""
SOFTNESS = 3
"""Limits that are near each other cost more than the largest alone: they add up as this norm."""


def cycles(tiling: Tiling, shape: Shape, sms: int) -> float:
    """For experts, that of the worst routing: only the device knows the real one."""
    method = tiling.method
    matrices = min(shape.batches, shape.m) if shape.is_grouped else shape.batches
    blocks = tiling.tiles(shape) * tiling.share * tiling.split
    turns = ceil_div(blocks, sms if tiling.split <= 2 else int(sms * CLUSTER_FILL))
    steps = ceil_div(ceil_div(shape.k, tiling.stage_k), tiling.split)
    rows = min(tiling.rows, shape.m)

    beside, exposed = MMA_CYCLES[method.loop]
    each = tiling.rows / 2 + beside
    if tiling.by_warp:
        widening, eight_rows, exposed = WARP_MMA_CYCLES
        typical_rows = ceil_div(shape.m, matrices) if shape.is_grouped else shape.m
        each = widening + eight_rows * ceil_div(min(tiling.rows, typical_rows), 8)
    is_alone = tiling.warpgroups * min(turns, tiling.resident) == 1
    mmas = tiling.warpgroups * tiling.atoms * ATOM_BYTES // MMA_BYTES
    src_bytes = tiling.atoms * rows * ATOM_BYTES
    l2_rate = L2_RATE_IN_STEP if turns == 1 else L2_RATE
    limits = (
        turns * steps * mmas * (each + exposed * is_alone),
        turns * steps * (tiling.weights_bytes + src_bytes) / SM_RATE,
        blocks * steps * (tiling.weights_bytes + src_bytes / tiling.share) / l2_rate,
        method.weights.nbytes(matrices * shape.n * shape.k) / DRAM_RATE,
    )
    main_loops: float = sum(limit**SOFTNESS for limit in limits) ** (1 / SOFTNESS)

    # The direct loop hides every epilogue but the last behind the next tile.
    epilogues = 1 if method.loop is Loop.DIRECT and tiling.split == 1 else turns
    epilogue = rows * tiling.columns / tiling.split / EPILOGUE_RATE
    meetings: float = SHARE_CYCLES * (tiling.share > 1)
    if tiling.split > 1:
        meetings += turns * (SPLIT_CYCLES + SPLIT_ROW_CYCLES * rows) * tiling.split / 2
    return START_CYCLES + main_loops + epilogues * epilogue + meetings
