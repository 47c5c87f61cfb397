"""Runs kernels on one in-order OpenCL queue, which orders dependent launches by itself."""

from __future__ import annotations

import ctypes
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, cast

import numpy as np
import pyopencl as cl
from pyopencl import _cl

from tileweld.plugin import Bytes, DeviceError, Launch, Recording, Runtime, Signature, Timing, Transfer
from tileweld_opencl import hopper, slabs
from tileweld_opencl.assembler import Assembler
from tileweld_opencl.courier import Commands, Courier, Delivery
from tileweld_opencl.dialects import dialect_of
from tileweld_opencl.frontend import Frontend
from tileweld_opencl.launches import Call, Enqueuer
from tileweld_opencl.loader import create_context, function
from tileweld_opencl.timing import Timer

_RUNS_IN_FLIGHT = 32
#: pyopencl takes as long to make a kernel object as to set its arguments a hundred times.
_RUNS_BEFORE_BINDING = 16
#: Bytes that go by way of other host memory, since a blocking copy would wait for all that is queued.
_SMALL_COPY = 1 << 16
#: Fewer launches take no longer than waking the courier does, and fewer cores leave none for it.
_COURIER_LAUNCHES, _COURIER_CORES = 3, 4
_SPILL_MEM_SIZE_INTEL = 0x4109
_OUT_OF_MEMORY = {
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
}


def _device_error(error: cl.Error, action: str) -> DeviceError:
    if getattr(error, "code", None) in _OUT_OF_MEMORY:
        return DeviceError(f"out of memory while {action} ({error}). Close other programs, or use smaller tensors.")
    return DeviceError(f"OpenCL failed while {action}: {error}. Run `tileweld doctor`, or try another backend.")


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise _device_error(error, action) from error


def _binary_of(program: _cl._Program) -> bytes:
    return cast(list[bytes], program.get_info(cl.program_info.BINARIES))[0]


def _kernel_of(program: _cl._Program) -> cl.Kernel:
    """NVIDIA lists the routines that its assembler adds too, such as that for 16-bit division."""
    (kernel,) = [each for each in program.all_kernels() if each.function_name.startswith("tw")]
    return kernel


class Program(NamedTuple):
    program: _cl._Program
    #: For launches that set its arguments first.
    shared: cl.Kernel


class OpenCLRuntime(Runtime):
    def __init__(self, device: cl.Device) -> None:
        self.device, self.dialect = device, dialect_of(device)
        self.parallel_builds = self.dialect.parallel_builds
        self.compiles_in_turn = bool(self.dialect.ptx)
        with _reporting("opening the device"):
            self.context = create_context(device)
            self._queue = cl.CommandQueue(self.context)
        self.in_flight: deque[cl.Event | Delivery] = deque()
        self.courier: Courier | None = None
        has_cores = (os.cpu_count() or 1) >= _COURIER_CORES
        self.wants_courier = self.dialect.gpu and has_cores and not self.dialect.command_buffers
        #: Each keeps its source alive, and waits when it is dropped.
        self._writes: deque[cl.Event] = deque(maxlen=4 * _RUNS_IN_FLIGHT)
        #: What `start_reading` has done with.
        self._idle: deque[Bytes] = deque(maxlen=8)
        self._slabs = slabs.Slabs(self.context, device.mem_base_addr_align // 8) if self.dialect.ptx else None
        self._assembler = Assembler(self.context, device) if self.dialect.ptx else None
        self._frontend = Frontend(lambda source: _binary_of(self._compile(source)))

    @property
    def queue(self) -> cl.CommandQueue:
        """With all that the courier was given."""
        if self.courier:
            self.courier.wait()
        return self._queue

    def courier_for(self, launches: int, copies: Sequence[Transfer]) -> Courier | None:
        """None if those commands are better made at once."""
        if launches >= _COURIER_LAUNCHES and self.wants_courier:
            self.wants_courier, self.courier = False, Courier.open(self._queue, self.in_flight)
        is_worth_it = self.courier and (launches >= _COURIER_LAUNCHES or self.courier.is_busy)
        return self.courier if is_worth_it and sum(copy.size for copy in copies) <= _SMALL_COPY else None

    def limit_runs(self) -> None:
        if len(self.in_flight) > _RUNS_IN_FLIGHT:
            self.in_flight[0].wait()
            self.in_flight.popleft()

    @cached_property
    def timer(self) -> Timer:
        return Timer(self.context, self.device, head_start=self.dialect.gpu)

    def allocate(self, size: int) -> slabs.OpenCLBuffer:
        with _reporting(f"allocating {size:,} bytes"):
            if self._slabs and size <= slabs.LARGEST:
                return self._slabs.allocate(size)
            if self._slabs:
                self._slabs.sweep()
            return slabs.OpenCLBuffer(cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size))

    def write(self, buffer: slabs.OpenCLBuffer, data: Bytes) -> None:
        with _reporting("copying to the device"):
            while self._writes and self._writes[0].command_execution_status == cl.command_execution_status.COMPLETE:
                self._writes.popleft()
            if data.size > _SMALL_COPY:
                _cl._enqueue_write_buffer(self.queue, buffer.memory, data, is_blocking=True)
            else:
                self._writes.append(
                    _cl._enqueue_write_buffer(self.queue, buffer.memory, data.copy(), is_blocking=False)
                )

    def read(self, buffer: slabs.OpenCLBuffer, out: Bytes) -> None:
        with _reporting("copying from the device"):
            _cl._enqueue_read_buffer(self.queue, buffer.memory, out, is_blocking=True)

    def start_reading(self, downloads: Sequence[Transfer]) -> Callable[[], Sequence[Bytes]]:
        starts = [*accumulate((download.size for download in downloads), initial=0)]
        with _reporting("copying from the device"):
            staging = self._pinned() if starts[-1] <= _SMALL_COPY else np.empty(starts[-1], np.uint8)
            targets = [staging[start:end] for start, end in pairwise(starts)]
            reads = self._start_reads(downloads, targets)

        def finish() -> Sequence[Bytes]:
            with _reporting("copying from the device"):
                for read in reversed(reads):
                    read.wait()
            if starts[-1] > _SMALL_COPY:
                return targets
            copies = [target.copy() for target in targets]
            self._idle.append(staging)
            return copies

        return finish

    def _start_reads(self, downloads: Sequence[Transfer], targets: Sequence[Bytes]) -> Sequence[cl.Event | Delivery]:
        buffers = [download.buffer for download in downloads]
        if downloads and (courier := self.courier_for(0, downloads)):
            self.limit_runs()
            return [courier.send([courier.copies(buffers, targets, to_host=True)], targets)]
        queue, pairs = self.queue, zip(buffers, targets, strict=True)
        reads = [_cl._enqueue_read_buffer(queue, buffer.memory, target, is_blocking=False) for buffer, target in pairs]
        queue.flush()
        return reads

    def _pinned(self) -> Bytes:
        """NVIDIA's driver queues a read into this in a third of the time."""
        if self._idle:
            return self._idle.pop()
        buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, _SMALL_COPY)
        access = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
        return cl.enqueue_map_buffer(self.queue, buffer, access, 0, (_SMALL_COPY,), np.dtype(np.uint8))[0]

    def build(self, code: bytes, signature: Signature, binary: bytes | None) -> Program:
        program = self._build(code, binary)
        with _reporting("loading a kernel"):
            kernel = _kernel_of(program)
        if self.dialect.subgroup_size and not self.dialect.pins_subgroups and signature.subgroup_size:
            with _reporting("asking for a kernel's subgroups"):
                query = cl.kernel_sub_group_info.MAX_SUB_GROUP_SIZE_FOR_NDRANGE
                size = cast(int, kernel.get_sub_group_info(self.device, query, (signature.workgroup, 1)))
            if size % signature.subgroup_size:
                raise DeviceError(
                    f"the OpenCL driver gave a kernel subgroups of {size}, where it needs {signature.subgroup_size}. "
                    "Try another backend."
                )
        return Program(program, kernel)

    def spills(self, kernel: Program) -> int:
        """Only Intel's driver tells."""
        size = ctypes.c_uint64()
        if self.dialect.pins_subgroups and (query := function("clGetKernelWorkGroupInfo")):
            handles = map(ctypes.c_void_p, (kernel.shared.int_ptr, self.device.int_ptr))
            query(*handles, _SPILL_MEM_SIZE_INTEL, ctypes.c_size_t(8), ctypes.byref(size), None)
        return size.value

    def _build(self, code: bytes, binary: bytes | None) -> _cl._Program:
        # The bare program class: pyopencl's wrapper has a disk cache of its own, and warns of any compiler output.
        if binary:
            with suppress(cl.Error):
                return self._load(binary)
        if self._assembler:
            # A kernel that fails here is built again alone, for the sake of its error.
            with suppress(DeviceError, cl.Error, LookupError, ValueError):
                if ptx := self._frontend.ptx(code.decode()):
                    return self._load(self._assembler.finish(hopper.reveal(ptx)))
        with _reporting("compiling a kernel"):
            program = self._compile(code.decode())
            return self._load(hopper.reveal(_binary_of(program))) if hopper.HIDDEN.encode() in code else program

    def _compile(self, source: str) -> _cl._Program:
        options = f"-cl-std=CL{self.dialect.language} -w"
        # A driver's cache may know a program by its source alone.
        program = _cl._Program(self.context, f"{source}\n// {options}\n")
        try:
            program._build(options.encode(), [self.device])
        except cl.Error as error:
            log = str(program.get_build_info(self.device, cl.program_build_info.LOG)).strip()
            raise DeviceError(f"the OpenCL driver couldn't compile a kernel. Try another backend.\n{log}") from error
        return program

    def _load(self, binary: bytes) -> _cl._Program:
        program = _cl._Program(self.context, [self.device], [binary])
        program._build(b"", [self.device])
        return program

    def binary(self, kernel: Program) -> bytes | None:
        if not self.dialect.stores_binaries:
            return None
        with _reporting("reading a compiled kernel"):
            binary = _binary_of(kernel.program)
        return self._assembler.finish(binary) if self._assembler else binary

    def record(
        self, launches: Sequence[Launch], uploads: Sequence[Transfer], downloads: Sequence[Transfer]
    ) -> Recording:
        return _OpenCLRecording(self, launches, uploads, downloads)

    def synchronize(self) -> None:
        with _reporting("waiting for the device"):
            self.queue.finish()
            while self.in_flight:
                self.in_flight.pop().wait()  # That releases a delivery's event.
            self._writes.clear()
        if self._slabs:
            self._slabs.sweep()

    def close(self) -> None:
        try:
            self.synchronize()
        finally:
            if courier := self.courier:
                self.courier = None
                courier.close()


def _call(kernel: cl.Kernel, launch: Launch) -> Call:
    workgroup, (columns, rows) = launch.signature.workgroup, launch.signature.grid
    return Call(kernel, (columns * workgroup, rows), (workgroup, 1))


def _bound(kernel: cl.Kernel, launch: Launch) -> Call:
    for slot, buffer in enumerate(launch.buffers):
        kernel.set_arg(slot, buffer.memory)
    return _call(kernel, launch)


class _OpenCLRecording(Recording):
    """Once it has run often, each launch gets a kernel object of its own, whose arguments are set once."""

    runtime: OpenCLRuntime

    def __init__(
        self,
        runtime: OpenCLRuntime,
        launches: Sequence[Launch],
        uploads: Sequence[Transfer],
        downloads: Sequence[Transfer],
    ) -> None:
        super().__init__(runtime, launches, uploads, downloads)
        self._runs = 0
        #: The driver has then found memory for its buffers, so no launch is likely to fail.
        self._has_run = False
        #: Its launches for the courier, by whether their kernels are bound.
        self._commands: dict[bool, Commands] = {}

    @cached_property
    def calls(self) -> list[Call]:
        return [_bound(_kernel_of(launch.kernel.program), launch) for launch in self.launches]

    @cached_property
    def _enqueuer(self) -> Enqueuer:
        return Enqueuer(self.runtime.queue, self.calls, self.runtime.dialect.command_buffers)

    def run(self, sources: Sequence[Bytes], targets: Sequence[Bytes]) -> None:
        runtime = self.runtime
        self._runs += 1
        may_send = self._has_run and self.launches and not targets
        try:
            if may_send and (courier := runtime.courier_for(len(self.launches), self.uploads)):
                self._send(courier, sources)
            else:
                self._enqueue(runtime.queue, sources, targets)
            self._has_run = True
            runtime.limit_runs()
        except cl.Error as error:
            raise _device_error(error, "running a program") from error

    def _send(self, courier: Courier, sources: Sequence[Bytes]) -> None:
        if (are_bound := self._runs > _RUNS_BEFORE_BINDING) not in self._commands:
            calls = self.calls if are_bound else [_call(launch.kernel.shared, launch) for launch in self.launches]
            self._commands = {are_bound: courier.launches(calls, [each.buffers for each in self.launches], are_bound)}
        arrays, buffers = [source.copy() for source in sources], [upload.buffer for upload in self.uploads]
        courier.send([courier.copies(buffers, arrays, to_host=False), *self._commands.values()], arrays)

    def _enqueue(self, queue: cl.CommandQueue, sources: Sequence[Bytes], targets: Sequence[Bytes]) -> None:
        # Where a download will wait for them anyway, uploads overlap the launches. Dropping an event waits too.
        writes = []
        for upload, source in zip(self.uploads, sources, strict=True):
            if targets:
                writes.append(_cl._enqueue_write_buffer(queue, upload.buffer.memory, source, is_blocking=False))
            else:
                self.runtime.write(upload.buffer, source)
        last = self._launch(queue)
        for download, target in zip(self.downloads, targets, strict=True):
            _cl._enqueue_read_buffer(queue, download.buffer.memory, target, is_blocking=True)
        del writes
        if last is not None and not targets:
            queue.flush()
            self.runtime.in_flight.append(last)

    def _launch(self, queue: cl.CommandQueue) -> cl.Event | None:
        if self._runs > _RUNS_BEFORE_BINDING:
            return self._enqueuer()
        last = None
        for launch in self.launches:
            last = cl.enqueue_nd_range_kernel(queue, *_bound(launch.kernel.shared, launch))
        return last

    def time(self) -> Timing:
        if not self.launches:
            return Timing(0.0, ())
        self.runtime.synchronize()
        with _reporting("timing a program"):
            return self.runtime.timer.time(self.calls)
