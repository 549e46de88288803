"""A pool of native threads that share out a routine's tasks, with no help from Python.

The caller publishes a job, takes thread id 0 and starts at once. Workers join as they wake, each
always with the same id, so its scratch memory stays in its core's cache. Each id has a contiguous
range of tasks, and steals from the other ranges when its own is done, so a late or descheduled
worker delays no task that it has not begun.

A task is `routine(frame, task, thread, previous)`. The thread id picks its scratch memory,
and `previous` is the task that last used that memory, or -1.
"""

from __future__ import annotations

import ctypes
import sys
from typing import Any

from onedpy.concurrency import after_fork, once
from onedpy.jit.code import CACHE_LINE, I32, I64, POINTER, VOID, Code, Index, Value
from onedpy.jit.compiler import build
from onedpy.jit.isa import PORTABLE
from onedpy.memory.layout import round_up
from onedpy.runtime import threads
from onedpy.runtime.launch import Address, Launch, NativeFunction

# An idle worker yields this many times, for some 300 µs, before it sleeps. That bridges the Python
# code between two primitives, since waking a thread costs as much as a small matmul.
IDLE_YIELDS = 1000
BUSY_POLLS = 100_000  # The caller spins this many times for the last task, and then yields.

# The byte offsets of the shared state's fields. The addresses that never change come first.
YIELD, NEW_LOCK, ACQUIRE, RELEASE, START_THREAD, WORKER_LOOP, LIMIT = range(0, 56, 8)
# Words that different threads write have a cache line each.
FRAME, TASKS, THREADS, BUSY, WORKERS = range(CACHE_LINE, CACHE_LINE + 40, 8)
VACANCIES, FINISHED, PER_THREAD = 2 * CACHE_LINE, 3 * CACHE_LINE, 4 * CACHE_LINE
NEXT_TASK, ASLEEP, LOCK, STATE = range(0, 32, 8)  # These are offsets within a thread's cache line.
STATE_BYTES = PER_THREAD + threads.MAX_THREADS * CACHE_LINE


def _atomic(operation: str, address: Value, operand: Index) -> Value:
    code = address.code
    raw = code.builder.atomic_rmw(operation, address.typed(I64), code.index(operand).raw, "seq_cst")
    return Value(code, raw)


def _load_acquire(address: Value) -> Value:
    return Value(address.code, address.code.builder.load_atomic(address.typed(I64), "acquire", 8))


def _thread_state(state: Value, thread: Value) -> Value:
    return state.at(PER_THREAD + thread * CACHE_LINE)


def _call(state: Value, function: int, result: Any, *arguments: Index) -> Value:
    return state.code.call(state.at(function).load(POINTER), result, *arguments)


def _run_tasks(code: Code, state: Value, thread: Value) -> None:
    frame = state.at(FRAME).load(POINTER)
    tasks, count = state.at(TASKS).load(I64), state.at(THREADS).load(I64)
    previous = [code.index(-1)]
    for turn in code.loop(thread, thread + count, carry=previous):
        run = turn % count
        counter, end = _thread_state(state, run).at(NEXT_TASK), (run + 1) * tasks // count
        carry = [_atomic("add", counter, 1), *previous]
        for _ in code.repeat(carry, lambda: carry[0] < end):  # noqa: B023
            code.call(frame.load(POINTER), VOID, frame, carry[0], thread, carry[1])
            carry[:] = _atomic("add", counter, 1), carry[0]
        previous[0] = carry[1]


def _start_workers(code: Code, state: Value, count: Value) -> None:
    """Start the workers that are missing. If one cannot start, the others do its tasks."""
    for worker in code.loop(state.at(WORKERS).load(I64) + 1, count):
        line, lock = _thread_state(state, worker), _call(state, NEW_LOCK, POINTER)
        line.at(LOCK).store(lock)
        line.at(STATE).store(state)
        with code.when(lock.number != 0):
            _call(state, START_THREAD, I64, state.at(WORKER_LOOP).load(POINTER), line)
        state.at(WORKERS).store(worker)


def _fork_join(code: Code, state: Value, frame: Value, tasks: Value, count: Value) -> None:
    _start_workers(code, state, count)
    for offset, value in ((FRAME, frame), (TASKS, tasks), (THREADS, count)):
        state.at(offset).store(value)
    state.at(FINISHED).store(code.index(0))
    for thread in code.loop(0, count):
        _thread_state(state, thread).at(NEXT_TASK).store(thread * tasks // count)
    _atomic("xchg", state.at(VACANCIES), count - 1)
    for worker in code.loop(1, count):
        line = _thread_state(state, worker)
        with code.when(_atomic("xchg", line.at(ASLEEP), 0) != 0):
            _call(state, RELEASE, VOID, line.at(LOCK).load(POINTER))
    _run_tasks(code, state, code.index(0))
    joined = count - 1 - code.max(_atomic("xchg", state.at(VACANCIES), 0), 0)
    polls = [code.index(0)]
    for _ in code.repeat(polls, lambda: _load_acquire(state.at(FINISHED)) < joined):
        with code.when(polls[0] > BUSY_POLLS):
            _call(state, YIELD, I32)
        polls[0] += 1
    _atomic("xchg", state.at(BUSY), 0)


def _emit_launch() -> Code:
    """Emit the pool's entry point. If the pool is busy, the caller runs its tasks serially."""
    code = Code(PORTABLE, (POINTER, I64, I64))
    state, (frame, tasks, most_threads) = code.frame, code.arguments
    count = code.min(code.min(most_threads, tasks), _load_acquire(state.at(LIMIT).load(POINTER)))

    def serially() -> None:
        for task in code.loop(0, tasks):
            code.call(frame.load(POINTER), VOID, frame, task, 0, task - 1)

    busy = code.branch(count > 1, lambda: _atomic("xchg", state.at(BUSY), 1), lambda: code.index(1))
    code.branch(busy == 0, lambda: _fork_join(code, state, frame, tasks, count), serially)
    return code


def _emit_worker_loop() -> Code:
    code = Code(PORTABLE, ())
    line = code.frame
    state = line.at(STATE).load(POINTER)
    thread = (line.number - state.number - PER_THREAD) // CACHE_LINE

    def is_wanted() -> Value:
        return thread < _load_acquire(state.at(THREADS))

    for _ in code.repeat([], lambda: code.index(1) > 0):
        _call(state, ACQUIRE, I32, line.at(LOCK).load(POINTER), code.constant(1, I32))
        idle = [code.index(0)]
        for _ in code.repeat(idle, lambda: idle[0] < IDLE_YIELDS):  # noqa: B023
            vacancies = code.branch(
                (_load_acquire(state.at(VACANCIES)) <= 0) | ~is_wanted(),
                lambda: _call(state, YIELD, I32).to(I64) * 0,
                lambda: _atomic("sub", state.at(VACANCIES), 1),
            )
            with code.when(vacancies > 0):
                with code.when(is_wanted()):  # The first answer may have been an earlier job's.
                    _run_tasks(code, state, thread)
                _atomic("add", state.at(FINISHED), 1)
            idle[0] = code.where(vacancies > 0, 0, idle[0] + 1)
        _atomic("xchg", line.at(ASLEEP), 1)
    return code


class Pool:
    def __init__(self) -> None:
        self._launch, self._worker_loop = build(_emit_launch), build(_emit_worker_loop)
        self._memory = ctypes.create_string_buffer(STATE_BYTES + CACHE_LINE)
        self._state = round_up(ctypes.addressof(self._memory), CACHE_LINE)
        if sys.platform == "win32":
            yield_ = ctypes.windll.kernel32.SwitchToThread
        else:
            yield_ = ctypes.CDLL(None).sched_yield
        # CPython's own threads and locks are portable, and do not need the GIL.
        for offset, address in (
            (YIELD, yield_),
            (NEW_LOCK, ctypes.pythonapi.PyThread_allocate_lock),
            (ACQUIRE, ctypes.pythonapi.PyThread_acquire_lock),
            (RELEASE, ctypes.pythonapi.PyThread_release_lock),
            (START_THREAD, ctypes.pythonapi.PyThread_start_new_thread),
            (WORKER_LOOP, self._worker_loop.address),
            (LIMIT, ctypes.addressof(threads.in_force)),
        ):
            word = ctypes.c_void_p.from_address(self._state + offset)
            word.value = ctypes.cast(address, ctypes.c_void_p).value
        # A forked child has no workers and no job, and its launches still point to this state.
        after_fork(lambda: ctypes.memset(self._state + CACHE_LINE, 0, STATE_BYTES - CACHE_LINE))
        # Workers may still be spinning while the interpreter shuts down: never free their code.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def launch(self, frame: Address, tasks: int, most_threads: int, owner: object) -> Launch:
        """The launch that runs every task of a frame's routine, whose code `owner` keeps."""
        run = NativeFunction(self._launch.address)
        return run(self._state, frame, tasks, most_threads, owner=owner)


@once
def pool() -> Pool:
    return Pool()
