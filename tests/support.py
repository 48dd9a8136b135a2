"""Helpers that several test files share."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import torch

from kvdelta import arrays, kernels
from kvdelta.arrays.tensors import as_tensor, torch_dtype
from kvdelta.engines.llamacpp import convert, forms, writing
from kvdelta.format import frame, records
from kvdelta.kernels.elements import FORMATS
from kvdelta.models.prefill import cache_argument

NATIVE = kernels.available()[1:]


DTYPES = {name: torch_dtype(element.dtype) for name, element in FORMATS.items()}


def random_elements(shape, dtype):
    """Every bit pattern is equally likely."""
    dtype = torch_dtype(arrays.dtype_of(dtype))
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def same_bits(a, b):
    """Either may be a tensor or an array."""
    a, b = (x if isinstance(x, torch.Tensor) else as_tensor(x) for x in (a, b))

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


def bits_per_value(blob, kv):
    return 8 * len(blob) / kv.numel()


def next_logits(model, cache, tokens):
    """Feed tokens one by one."""
    with torch.no_grad():
        return torch.cat([model(token.view(1, 1), **{cache_argument(): cache}).logits[0] for token in tokens])


class Observer:
    """A hook that only watches. It passes for one of kvdelta's own, so that the model still uses its store."""

    __module__ = "kvdelta"

    def __init__(self, watch):
        self._watch = watch

    def __call__(self, *arguments):
        self._watch(*arguments)


def rewrite(blob, change_header=None, change_chunks=None):
    """A frame changed behind its checksums' backs."""
    parsed = frame.Frame(blob)
    chunks = change_chunks(parsed.chunks()) if change_chunks else parsed.chunks()
    state = parsed.state() if parsed.header.contents.holds_state else None
    fields = json.loads(records.to_json(parsed.header))
    if change_header:
        change_header(fields)
    with mock.patch.object(records, "to_json", lambda _: json.dumps(fields)):
        return b"".join(frame.write(parsed.header, parsed.tokens, chunks, state))


def written_slot(kv, transposed, interleaved=False, streams=1):
    """The bytes of a llama.cpp slot file, filled in two pieces."""
    (number,), data = (number for number, kind in forms.TYPES.items() if kind.dtype == kv.array_dtype), bytearray()
    keys, values = (tuple(forms.PartForm(number, x[:, 0].nbytes) for x in parts) for parts in (kv.keys, kv.values))

    def allocate(prefix, size):
        data.extend(prefix + bytes(size))
        return memoryview(data)

    form = forms.Form(2, (forms.AttentionForm(keys, values, transposed, streams),))
    (section,) = writing.create(form, kv.ids, [0], writing.opening(2, kv.ids), allocate).attention
    for piece in (kv.slice(0, len(kv) // 2), kv.slice(len(kv) // 2, len(kv))):
        convert.fill(section, piece.attention, piece.stop, interleaved)
    return bytes(data)


def kvdelta_command(*arguments, stdin=None, **environment):
    """The command line, in a process of its own."""
    command = [sys.executable, "-m", *([] if arguments[0] == "benchmarks" else ["kvdelta"]), *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, capture_output=True, text=True, env=os.environ | environment, check=False
    )
