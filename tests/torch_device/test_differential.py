"""Seeded random programs of views and writes, on the device and on the CPU. All their arithmetic is exact."""

import math
import os
import random

import numpy as np
import pytest
import torch

from tileweld.graph import reference
from tileweld.graph.ops.call import acting_as, constant
from tileweld.graph.tensor import Origin, Scope
from tileweld.torch import views

FIRST = int(os.environ.get("TILEWELD_FIRST_SEED", 0))
TYPES = (torch.float32, torch.float64, torch.int32, torch.int64, torch.float16, torch.int16, torch.complex64)


def seeds(quick, full):
    """A process has one device, so unlike the other differential tests, these have no backend for each seed."""
    cases = [pytest.param(FIRST + at, marks=[pytest.mark.full] * (at >= quick)) for at in range(full)]
    return pytest.mark.parametrize("seed", cases)


def overlaps(x):
    places = torch.arange(x.storage_offset() + 1 + sum(n * s for n, s in zip(x.shape, x.stride(), strict=True)))
    return len(places.as_strided(x.shape, x.stride(), x.storage_offset()).unique()) < x.numel()


class Program:
    """Its choices are shares of the sizes, so one seed gives much the same steps when those grow."""

    def __init__(self, seed, device, growth):
        self.random, self.device, self.reads = random.Random(seed), device, []
        self.dtype = self.random.choice(TYPES)
        shapes = ([1 + self.below(5) for _ in range(1 + self.below(3))] for _ in range(2))
        self.pool = [self.data([shape[0] + growth, *shape[1:]]) for shape in shapes]

    def below(self, count):
        return int(self.random.random() * count)

    def data(self, shape, dtype=None):
        dtype, generator = dtype or self.dtype, torch.Generator().manual_seed(self.below(2**30))
        x = torch.randint(-9, 10, (*shape, 2), generator=generator)
        x = (
            torch.view_as_complex(x.float())
            if dtype.is_complex
            else x[..., 0] > 0
            if dtype == torch.bool
            else x[..., 0]
        )
        return x.to(dtype).contiguous().to(self.device)

    def view(self, x):
        kind, axis, other = self.below(11), self.below(x.ndim), self.below(x.ndim)
        first, second, third = (self.random.random() for _ in range(3))
        if not x.ndim or not x.numel():
            return x[None] if x.ndim < 4 else x
        size, before = x.shape[axis], (slice(None),) * axis
        start, step = int(first * size), 1 + int(second * 3)
        match kind:
            case 0 | 1:
                return x[(*before, slice(start, size - int(third * (size - start)), step))]
            case 2:
                return x.select(axis, start)
            case 3:
                return x.transpose(axis, other)
            case 4 if x.ndim < 4:
                return x.unsqueeze(axis).expand(*x.shape[:axis], step, *x.shape[axis:])
            case 5 if x.ndim < 4:
                return x.unfold(axis, 1 + start // 2, step)
            case 6 if axis != other:
                return x.diagonal(step - 2, axis, other)
            case 7:
                total, strides = x.untyped_storage().nbytes() // x.itemsize, (1 + int(third * 5), step)
                reach = 2 * strides[0] + strides[1]
                return x.as_strided((3, 2), strides, int(first * (total - reach))) if reach < total else x
            case 8:
                return x.flatten(min(axis, other), max(axis, other))
            case 9 if x.is_complex():
                return x.conj() if third < 0.5 else x.real if third < 0.75 else x.imag
            case 9 | 10 if x.dtype in (torch.int32, torch.int64, torch.int16):
                narrower = {torch.int64: torch.int32, torch.int32: torch.int16, torch.int16: torch.int8}[x.dtype]
                return x.view(narrower) if x.stride(-1) == 1 else x
        return x.unsqueeze(axis) if x.ndim < 4 else x

    def write(self, x):
        kind, axis, number, share = self.below(12), self.below(x.ndim), self.below(7) - 3, self.random.random()
        source, mask = self.data(x.shape[axis:], x.dtype), self.data(x.shape, torch.bool)
        if overlaps(x):
            return
        match kind:
            case 0:
                x.copy_(source)
            case 1:
                x.fill_(number)
            case 2:
                x += source
            case 3:
                x.sub_(x.flip(axis) if x.ndim else number).neg_()
            case 4:
                x[mask] = number
            case 5:
                x[mask] = x[mask] + 1
            case 6 if x.ndim and x.numel():
                rows = torch.tensor([int(share * len(x)), -1, 0], device=self.device)
                x.index_put_((rows,), self.data((3, *x.shape[1:]), x.dtype), accumulate=True)
            case 7:
                torch.add(source.expand(x.shape), number, out=x)
            case 8:
                x.masked_fill_(mask, number)
            case 9 if x.ndim and len(x) > 1:
                x[: len(x) // 2] = x[len(x) - len(x) // 2 :].clone()
            case 10:
                torch.where(mask, source, x.clone(), out=x)
            case _:
                x.mul_(-1)

    def step(self):
        kind, x = self.below(12), self.pool[-1 - int(self.random.random() ** 2 * len(self.pool))]
        if kind < 5:
            self.pool.append(self.view(x))
        elif kind < 9:
            self.write(x)
        elif kind == 9:
            self.pool.append([torch.clone, torch.neg, torch.Tensor.contiguous][self.below(3)](x))
        elif kind == 10:
            self.reads.append(x.to("cpu", copy=True))
        else:
            longer = x.flatten().clone().resize_(x.numel() + 3)
            longer[-3:] = 1
            self.pool.append(longer)

    def run(self):
        for _ in range(14):
            self.step()
        return self.reads + [x.cpu() for x in self.pool]


@seeds(4, 1000)
def test_a_program_of_views_and_writes_gives_what_the_cpu_does(seed):
    for growth in (0, 1, 3, 2) if seed % 4 == 0 else (0,):
        want, got = (Program(seed, device, growth).run() for device in ("cpu", "tileweld"))
        torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_one_view_of_storages_that_differ_in_rank():
    for shape in ((1,), (1, 1), (), (12,), (3, 4), (2, 3, 3)):
        x = torch.randn(shape)
        size = min(x.numel(), 3)
        got, want = (y.as_strided((size, size), (1, 1)) * 2 for y in (x.to("tileweld"), x))
        assert torch.equal(got.cpu(), want)


def strides_within(random, base):
    """Those of slices and permutes of some reshape, or else any."""
    total = math.prod(base)
    if random.random() < 0.3:
        shape, strides = ([random.randint(low, high) for _ in range(3)] for low, high in ((1, 3), (0, 7)))
        reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return (shape, strides, random.randrange(total - reach)) if reach < total else ([total], [1], 0)
    rows = random.choice([n for n in range(1, total + 1) if not total % n])
    x = torch.empty(random.choice([base, (rows, total // rows), (total,)]))
    starts = [random.randrange(size) * (random.random() < 0.6) for size in x.shape]
    ends = [random.choice([size, random.randint(start + 1, size)]) for start, size in zip(starts, x.shape, strict=True)]
    x = x[tuple(slice(start, end, random.choice([1, 1, 2, 3])) for start, end in zip(starts, ends, strict=True))]
    x = x.permute(random.sample(range(x.ndim), x.ndim))
    x = x.diagonal() if x.ndim > 1 and random.random() < 0.2 else x
    return [*x.shape], [*x.stride()], x.storage_offset()


def evaluated(x):
    return reference.values([x], {})[x]


@seeds(2, 50)
@acting_as(Origin("view", Scope()))
def test_views_read_and_write_the_elements_that_numpys_strides_do(seed):
    chance = random.Random(seed)
    for _ in range(100):
        base = tuple(chance.randint(1, 6) for _ in range(chance.randint(1, 3)))
        shape, strides, offset = strides_within(chance, base)
        old = np.arange(math.prod(base), dtype=np.int32)
        want = np.lib.stride_tricks.as_strided(old[offset:], shape, [4 * stride for stride in strides])
        view, numbers = views.view_of(base, shape, strides, offset)
        value = constant(old.reshape(base))
        np.testing.assert_array_equal(evaluated(views.read(view, value, iter(numbers))), want)
        if len(np.unique(want)) == want.size:
            new, written = -1 - np.arange(want.size, dtype=np.int32).reshape(shape), old.copy()
            written[want] = new
            got = evaluated(views.write(view, value, constant(new), iter(numbers)))
            np.testing.assert_array_equal(got, written.reshape(base))
