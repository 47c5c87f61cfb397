"""Runs on a Kompute without kompute.patch, which can't put a barrier between two dispatches.

So each copy and each kernel is a submission of its own, and is waited for. The fence makes its writes available, and
the next submission makes them visible.
"""

import weakref
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from tileweld.plugin import Bytes, Launch, Runtime, Signature
from tileweld_vulkan.kompute.driver import allocating, host_bytes, translated
from tileweld_vulkan.runtime import closed_error
from tileweld_vulkan.spirv import with_settings, without_names


@dataclass(frozen=True, eq=False)
class _TensorBuffer:
    tensor: Any
    size: int


class UnpatchedRuntime(Runtime):
    def __init__(self, kp: ModuleType, manager: Any) -> None:
        self._kp, self._manager = kp, manager
        # The manager destroys whatever it made, which is then safe to drop.
        self._destroy = weakref.finalize(self, manager.destroy)
        #: Kompute compiles a pipeline for each kernel and set of buffers. It is kept for as long as its launch is.
        self._sequences: weakref.WeakKeyDictionary[Launch, Any] = weakref.WeakKeyDictionary()

    def _check_open(self) -> None:
        if not self._destroy.alive:
            raise closed_error()

    def allocate(self, size: int) -> _TensorBuffer:
        self._check_open()
        with allocating(size):
            return _TensorBuffer(self._manager.tensor_t(np.zeros(size // 4, np.uint32)), size)

    def _copy(self, direction: Any, buffer: _TensorBuffer) -> None:
        with translated("copying a buffer"):
            self._manager.sequence().eval(direction([buffer.tensor]))

    def write(self, buffer: _TensorBuffer, data: Bytes) -> None:
        self._check_open()
        if len(data) <= buffer.size - 16:  # Kompute copies only whole tensors.
            self._copy(self._kp.OpTensorSyncLocal, buffer)
        host_bytes(buffer.tensor)[: len(data)] = data
        self._copy(self._kp.OpTensorSyncDevice, buffer)

    def read(self, buffer: _TensorBuffer, out: Bytes) -> None:
        self._check_open()
        self._copy(self._kp.OpTensorSyncLocal, buffer)
        out[:] = host_bytes(buffer.tensor)[: len(out)]

    def build(self, code: bytes, signature: Signature, binary: bytes | None) -> bytes:
        self._check_open()
        return with_settings(without_names(code), driver="unpatched-kompute", bindings=signature.buffers)

    def launch(self, launch: Launch) -> None:
        self._check_open()
        with translated("running a kernel"):
            if launch not in self._sequences:
                tensors = [buffer.tensor for buffer in launch.buffers]
                algorithm = self._manager.algorithm(tensors, launch.kernel, (*launch.signature.grid, 1))
                self._sequences[launch] = self._manager.sequence().record(self._kp.OpAlgoDispatch(algorithm))
            self._sequences[launch].eval()

    def close(self) -> None:
        self._destroy()
