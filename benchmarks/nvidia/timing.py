"""Times GPU work in CUDA graphs, so that the host's speed does not count."""

import math
import statistics
import time

import torch

GRAPH_US = 4000
REPLAYS = 7
REST_SECONDS = 0.01  # lets the card's clocks recover from its power limit
COLD_BYTES = 160 << 20  # weights rotate through this much, so that they miss L2
MAX_COPIES = 64


def rotated(tensor):
    return [tensor, *(tensor.clone() for _ in range(min(COLD_BYTES // tensor.nbytes, MAX_COPIES)))]


def device_us(calls, graph_us=GRAPH_US, replays=REPLAYS):
    """The median time of one call, when they run in turn on the current stream."""
    for call in calls:
        call()
    estimate = _replay_us(_capture(calls)) / len(calls)
    laps = math.ceil(graph_us / estimate / len(calls))
    graph = _capture(calls * laps)
    graph.replay()
    times = [_replay_us(graph, REST_SECONDS * graph_us / GRAPH_US) for _ in range(replays)]
    return statistics.median(times) / (laps * len(calls))


def host_us(call, repeats=200):
    """The median time to enqueue one call, on a queue that never fills."""
    times = []
    for _ in range(REPLAYS + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        times.append((time.perf_counter() - start) / repeats * 1e6)
    return statistics.median(times[1:])


def _capture(calls):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for call in calls:
            call()
    finally:
        graph.capture_end()
    return graph


def _replay_us(graph, rest=0.0):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    time.sleep(rest)
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3
