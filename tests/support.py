"""Helpers that several test files share."""

from contextlib import contextmanager

import torch

from kvdelta import kernels

NATIVE = kernels.available()[1:]


def random_words(shape, dtype):
    """Every bit pattern is equally likely."""
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def same_bits(a, b):
    def raw(x):
        return x.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)

    return a.dtype == b.dtype and a.shape == b.shape and (a.numel() == 0 or torch.equal(raw(a), raw(b)))


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
