"""Which thread runs which task."""

import ctypes
import threading

import onedpy as od
from onedpy.backends.cpu.pool import pool

WORD = ctypes.c_int64


def launch(task, tasks, threads):
    """Call `task(number, thread)` on the pool."""
    od.set_num_threads(threads)
    routine = ctypes.CFUNCTYPE(None, *[WORD] * 4)(
        lambda _, number, thread, __: task(number, thread)
    )
    frame = ctypes.cast(routine, ctypes.c_void_p)
    function, arguments, _ = pool().launch(ctypes.addressof(frame), tasks, threads, None)
    ctypes.CFUNCTYPE(None, *[WORD] * len(arguments.words))(function.address)(*arguments.words)


def test_each_task_runs_once_and_an_id_stays_with_its_thread():
    owners = set()
    for tasks, threads in [(50, 6), (9, 2), (3, 5), (22, 4)] * 25:
        ran = []

        def task(number, thread, ran=ran):
            ran.append((number, thread))
            owners.add((thread, threading.get_native_id()))

        launch(task, tasks, threads)
        assert sorted(number for number, _ in ran) == list(range(tasks))
        assert max(thread for _, thread in ran) < threads
    assert len(owners) == len(dict(owners))
