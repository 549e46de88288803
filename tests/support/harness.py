"""Runs a case on every implementation, over poisoned memory, and judges it by the reference."""

import functools
import math
import os
import subprocess
import sys
import textwrap
import zlib
from pathlib import Path

import numpy as np
import pytest

import onedpy as od
from onedpy.cli.reference.interval import Interval
from tests.support import filling, oracle
from tests.support.formats import FORMATS, to_bytes, to_codes
from tests.support.layouts import round_up

ROOT = Path(__file__).parents[2]
POISON = 0xFF  # NaN in most float types, so it shows whether it is read or left unwritten
GUARD = 256  # poisoned bytes on either side of an output

impl_filter = ""  # set by `--impl`


def named(**cases):
    """Parametrise a test's `case`."""
    return pytest.mark.parametrize("case", cases.values(), ids=list(cases))


def implementations(pd):
    """`pd` and every later implementation that takes its problem."""
    found = []
    while pd is not None:
        if impl_filter in pd.impl:
            found.append(pd)
        pd = pd.next_impl()
    if not found:
        pytest.skip(f"no implementation named {impl_filter!r} takes this problem")
    return found


def run_python(code, *, env=None, timeout=300):
    """Run `code` in a new interpreter, which must succeed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=ROOT,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def window(block, desc, offset=0):
    """A `Memory` of `desc` over the bytes of `block`, another `Memory`, from `offset` on."""
    whole = block.buffer
    part = whole._replace(address=whole.address + offset, size=whole.size - offset)
    return od.Memory(desc, block.engine, part)


@functools.cache
def _stream(engine):
    return od.Stream(engine)


@functools.cache
def _long_job(engine):
    size = {"cuda": 2048, "sycl": 512}.get(engine.kind, 96)
    desc = od.MemoryDesc((size, size), "f32")
    args = {name: od.Memory(desc, engine) for name in ("src", "weights", "dst")}
    return od.matmul_pd(engine, desc, desc, desc).create(), args


def keep_busy(stream):
    """Queue work that outlasts the host's next few calls, so that a missing wait shows."""
    primitive, args = _long_job(stream.engine)
    for _ in range(40 if stream.engine.kind == "cuda" else 4):
        primitive.execute(stream, args)


class Buffer:
    """Memory whose bytes are laid out and read back by the tests' own formulas."""

    def __init__(self, engine, desc, tensor=None, values=None, *, output=False, shift=0):
        self.desc, self.tensor = desc, tensor
        self.start = GUARD * output + shift if desc.size else 0
        self.image = np.full(self.start + desc.size + GUARD * output, POISON, np.uint8)
        if tensor is not None:
            self.offsets = self._offsets()
            codes = to_codes(self.image[self.start : self.start + desc.size].copy(), tensor.dtype)
            if not output and tensor.strides is None:
                codes[:] = 0
            if values is not None:
                codes[self.offsets] = FORMATS[tensor.dtype].encode(values)
            self.image[self.start : self.start + desc.size] = to_bytes(codes, tensor.dtype)
        if self.start:
            self.block = od.Memory(od.MemoryDesc(self.image.shape, "u8"), engine)
            self.memory = window(self.block, desc, self.start)
        else:
            self.image = self.image[: desc.size]
            self.block = self.memory = od.Memory(desc, engine)
        self.block.write_bytes(self.image)

    def _offsets(self):
        if self.tensor.layout != "any":
            return self.tensor.placement()[0]
        # The implementation chose the layout. Write each cell's index into it, two bits at a time,
        # and read the elements back to learn where each one lies.
        format, probe = FORMATS[self.tensor.dtype], od.Memory(self.desc, od.Engine("cpu"))
        cells = np.arange(self.desc.size * 8 // format.bits)
        offsets = np.zeros(self.tensor.dims, np.int64)
        digits = np.array([1.0, 2.0, 4.0, 6.0 if format.bits == 4 else 8.0])
        for shift in range(0, len(cells).bit_length(), 2):
            probe.write_bytes(
                to_bytes(format.encode(digits)[cells >> shift & 3], self.tensor.dtype)
            )
            offsets |= np.searchsorted(digits, probe.numpy().astype(np.float64)) << shift
        return offsets

    def read_bytes(self):
        image, end = self.block.read_bytes(), self.start + self.desc.size
        outside = np.concatenate([image[: self.start], image[end:]])
        assert (outside == POISON).all(), "bytes outside a buffer were written"
        return image[self.start : end].copy()

    def read(self):
        """The logical values, once the padding has proved to be zero and the gaps untouched."""
        format = FORMATS[self.tensor.dtype]
        codes = to_codes(self.read_bytes(), self.tensor.dtype)
        rest = np.ones(len(codes), bool)
        rest[self.offsets] = False
        if self.tensor.strides is not None:
            assert (codes[rest] == 2**format.bits - 1).all(), "gaps between strides were written"
        elif self.tensor.layout != "any" or math.prod(self.desc.padded_dims) == len(codes):
            rest[math.prod(self.desc.padded_dims) :] = False  # half of an odd last byte
            assert not codes[rest].any(), "padding is not zero"
        return format.decode(codes[self.offsets])


class Trial:
    """One case at one shape, with its arguments and the result that the reference expects.

    `data` fixes arguments by name, broadcast to their dims; the rest are random. With `small` they
    are small integers. `shift` moves every argument that many elements off its alignment.
    """

    def __init__(self, engine, case, shape, data=None, *, small=False, shift=0, seed=0):
        self.engine, self.case, self.shape, self.shift = engine, case, shape, shift
        self.tensors = case.tensors(shape)
        rng = np.random.default_rng([seed, zlib.crc32(shape.encode())])
        self.data = filling.inputs(case, self.tensors, data or {}, rng, small)
        self.dynamic = "dst" in case.scales and case.scales["dst"].dynamic
        outputs = ["dst", "residual_dst", *["dst_scales", "dst_zero_points"] * self.dynamic]
        self.outputs = [name for name in outputs if name in self.tensors]
        self.result = oracle.before_quantisation(case, self.tensors, self.data, engine.kind)
        if "dst" in case.scales and not self.dynamic and "dst_scales" not in self.data:
            tensor = self.tensors["dst_scales"]
            self.data["dst_scales"] = filling.dst_scales(case, tensor, self.result.high, rng)
        self._inputs = {}

    def pd(self, impl=None):
        return self.case.pd(self.engine, self.shape, impl)

    def desc(self, pd, name):
        """An argument's descriptor, with `any` resolved by `pd` and runtime dims by the shape."""
        tensor = self.tensors.get(name)
        if tensor is not None and tensor.layout != "any":
            return tensor.desc()
        main = [name for name in self.case.MAIN if self.tensors[name].layout != "any"]
        actual = {name: self.tensors[name].desc() for name in main} if self.case.runtime else {}
        return pd.desc(name, **actual)

    def bind(self, pd):
        """Arguments for `pd`, with freshly poisoned outputs, and the buffers behind them."""
        buffers = {}
        for name, tensor in self.tensors.items():
            desc, values = self.desc(pd, name), self.data.get(name)
            shift = self.shift * round_up(FORMATS[tensor.dtype].bits, 8) // 8
            if name == "dst" and values is not None:
                stored = FORMATS[filling.sum_type(self.case) or tensor.dtype].encode(values)
                values = FORMATS[tensor.dtype].decode(stored)
            if name in self.outputs:
                values = values if name == "dst" else None
                values = self.data.get(self.case.in_place.get(name), values)
                buffers[name] = Buffer(self.engine, desc, tensor, values, output=True, shift=shift)
                continue
            if (name, desc) not in self._inputs:
                self._inputs[name, desc] = Buffer(self.engine, desc, tensor, values, shift=shift)
            buffers[name] = self._inputs[name, desc]
        buffers |= {source: buffers[name] for name, source in self.case.in_place.items()}
        if self.case.options.get("scratchpad", "user") == "user":
            desc = self.desc(pd, "scratchpad")
            buffers["scratchpad"] = Buffer(self.engine, desc, output=True, shift=self.shift)
        return {name: buffer.memory for name, buffer in buffers.items()}, buffers

    def verify(self, buffers):
        """Judge the outputs of a finished execution, and return them by name."""
        outputs = {"dst": buffers["dst"].read()}
        if "scratchpad" in buffers:
            buffers["scratchpad"].read_bytes()
        if outputs["dst"].size == 0:
            return outputs
        outputs |= {name: buffers[name].read() for name in self.outputs[1:]}
        expected = oracle.outputs(self.case, self.tensors, self.data, self.result, outputs)
        if (written := oracle.written_rows(self.tensors, self.data)) is not None:
            for name in expected if "indices" in self.data else ["dst"]:
                expected[name] = _keep_other_rows(written, expected[name], buffers[name])
        for name, interval in expected.items():
            _compare(name, outputs[name], interval)
        return outputs

    def replay(self, stream):
        """Record one execution, replay it, and verify."""
        pd = self.pd()
        primitive, (args, buffers) = pd.create(), self.bind(pd)
        with stream.capture() as recording:
            primitive.execute(stream, args)
        recording.replay(stream)
        stream.wait()
        self.verify(buffers)

    def run(self, pd, primitive=None, stream=None):
        """Execute, verify, and return the outputs by name."""
        stream = stream or _stream(self.engine)
        args, buffers = self.bind(pd)
        (primitive or pd.create()).execute(stream, args)
        stream.wait()
        return self.verify(buffers)


def _keep_other_rows(written, expected, buffer):
    dtype = buffer.tensor.dtype
    codes = to_codes(buffer.image[buffer.start : buffer.start + buffer.desc.size].copy(), dtype)
    old = FORMATS[dtype].decode(codes[buffer.offsets])
    low, high = np.where(written, expected.low, old), np.where(written, expected.high, old)
    return Interval(low, high, expected.known | ~written)


def _compare(name, values, expected):
    known = np.broadcast_to(expected.known, values.shape)
    if known.size >= 64 and known.mean() < 0.25:
        raise ValueError(f"the specification says too little about this {name} to test it")
    wrong = np.argwhere(~expected.admits(values))
    if len(wrong):
        examples = "; ".join(
            f"{list(index)} is {values[index]:.9g}, "
            f"not in [{expected.low[index]:.9g}, {expected.high[index]:.9g}]"
            for index in map(tuple, wrong[[0, len(wrong) // 2, -1]].tolist())
        )
        raise AssertionError(f"{len(wrong)} of {values.size} in {name} are wrong: {examples}")


def check(engine, case, *shapes, data=None, expect=None, impl=None, **trial_options):
    """Verify `case` at each shape on every implementation that takes it.

    `expect` is dst's exact value, where the test knows it. One primitive serves all the shapes that
    its runtime dims allow. Returns {implementation: outputs by name} for the last shape.
    """
    failures, primitives = [], {}
    for shape in shapes:
        trial, outputs = Trial(engine, case, shape, data, **trial_options), {}
        descs = case.descs(shape)
        key = tuple(descs[name] for name in case.MAIN)
        if key not in primitives:
            primitives[key] = [(pd, pd.create()) for pd in implementations(trial.pd(impl))]
        for pd, primitive in primitives[key]:
            try:
                outputs[pd.impl] = trial.run(pd, primitive)
                if expect is not None:
                    dst = outputs[pd.impl]["dst"]
                    _compare("dst", dst, Interval.exactly(np.broadcast_to(expect, dst.shape)))
            except AssertionError as failure:
                failures.append(f"{pd.impl} at {shape}: {str(failure).splitlines()[0]}")
            except Exception as error:
                error.add_note("\n".join([*failures, f"raised by {pd.impl} at {shape}: {case}"]))
                raise
    if failures:
        raise AssertionError("\n".join([str(case), *failures]))
    return outputs


def check_parts(engine, case, shape, parts, data=None):
    """Verify that parts of a problem, each run alone, give the bits that they have in the whole.

    `parts` maps a smaller shape to the index of its part in each argument that it cuts.
    """
    whole = Trial(engine, case, shape, data)
    for pd in implementations(whole.pd()):
        primitive = pd.create()
        outputs = whole.run(pd, primitive)
        for smaller, cuts in parts.items():
            data = {name: values[cuts.get(name, ...)] for name, values in whole.data.items()}
            for name, got in Trial(engine, case, smaller, data).run(pd, primitive).items():
                expected = outputs[name][cuts.get(name, ...)]
                assert np.array_equal(got, expected), f"{pd.impl} at {smaller}: {name} differs"


def check_repeats(engine, case, shape):
    """Verify that several executions give the same bits."""
    trial = Trial(engine, case, shape)
    for pd in implementations(trial.pd()):
        primitive = pd.create()
        results = {trial.run(pd, primitive)["dst"].tobytes() for _ in range(3)}
        assert len(results) == 1, pd.impl
