"""Lets a hook raise in the backward pass, where PyTorch would abort the process.

Its C++ unwinds with Python's exception still set, and asks the device's guard for its type on the way. The guard is
Python, and no Python function may return with an exception set. So the guard takes it, for `phases.py` to raise.
"""

import functools

import torch

from tileweld.torch.opaque import opaque

#: The exceptions that the guard has taken.
taken: list[BaseException] = []
_TYPE = torch._C._autograd.DeviceType.PrivateUse1
#: The interpreter has no short cut for calling a partial, so it checks for an exception afterwards.
_probe = functools.partial(tuple)


class Guard(torch._C._acc.DeviceGuard):
    @opaque
    def type_(self) -> torch._C._autograd.DeviceType:
        try:
            _probe()
        except SystemError as error:
            taken.append(error.__cause__ or error)
        return _TYPE
