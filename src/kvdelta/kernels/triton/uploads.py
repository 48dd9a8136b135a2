"""Getting bytes to the device without making the host wait: a span's streams, and each launch's tables.

Streams that the device has written come back here too.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvdelta.arrays import CPU
from kvdelta.kernels import threads
from kvdelta.kernels.interface import Bytes, padded

_ALIGNMENT = 16


class _Uploaded(np.ndarray[Any, Any]):
    """Pinned bytes that have a copy on the device. A slice of a memoryview of them finds it through `obj`."""

    there: Tensor
    start: int  # Their address on the host.


def _pinned(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=device.type == "cuda")


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


class Uploader:
    """Copies each span's streams in one transfer, on a side stream. At most two spans are on the device at once."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._launched = device, torch.get_device_module(device).Event()

    def __call__(self, streams: Sequence[Bytes]) -> Sequence[Bytes]:
        bounds = list(itertools.pairwise(itertools.accumulate(map(len, streams), initial=0)))
        pinned = _pinned(sum(map(len, streams)), self._device)
        here = pinned.numpy().view(_Uploaded)
        threads.share(
            lambda index: np.copyto(here[slice(*bounds[index])], np.frombuffer(streams[index], np.uint8)),
            range(len(streams)),
        )
        self._launched.synchronize()  # This waits for the span before the last, whose memory is then free.
        self._launched.record(main := (runtime := torch.get_device_module(self._device)).current_stream(self._device))
        with runtime.stream(side := _side_stream(self._device)):
            here.there, here.start = pinned.to(self._device, non_blocking=True), pinned.data_ptr()
        main.wait_stream(side)
        if here.there.device.type == "cuda":
            here.there.record_stream(main)
        whole = here.data
        return [whole[first:last] for first, last in bounds]


def _address_on(device: torch.device, field: Tensor | Bytes) -> int | None:
    if isinstance(field, Tensor):
        return field.data_ptr() if field.device == device else None
    if isinstance(field, memoryview) and isinstance(whole := field.obj, _Uploaded) and len(field):
        return whole.there.data_ptr() + int(np.frombuffer(field, np.uint8).ctypes.data) - whole.start
    return None


def send(device: torch.device, *tables: Sequence[Sequence[Any]]) -> list[Tensor]:
    """Upload tables as flat int64 tensors. A field is a number, or a tensor or bytes, which become an address.

    A tensor or bytes that are not on the device yet go up in the same transfer, and must be contiguous. The caller
    must hold the others until it has launched, or another thread could be given their memory.
    """
    fields = [field for table in tables for row in table for field in row]
    size, carried = padded(8 * len(fields), _ALIGNMENT), []
    for index, field in enumerate(fields):
        if not isinstance(field, int):
            fields[index] = _address_on(device, field)
            if fields[index] is None:
                data = np.frombuffer(field.numpy() if isinstance(field, Tensor) else field, np.uint8)
                carried.append((index, size, data))
                size += padded(len(data), _ALIGNMENT)
    pinned, there = _pinned(size, device), torch.empty(size, dtype=torch.uint8, device=device)
    here, start = pinned.numpy(), there.data_ptr()
    for index, at, data in carried:
        fields[index], here[at : at + len(data)] = start + at, data
    here[: 8 * len(fields)].view(np.int64)[:] = fields
    there.copy_(pinned, non_blocking=True)
    return list(there[: 8 * len(fields)].view(torch.int64).split([sum(map(len, table)) for table in tables]))


def fetch_ends(buffers: Sequence[Tensor], starts: Tensor) -> Iterator[bytes]:
    """Return each buffer's bytes from its start on. The host waits twice: for the starts, and for the bytes."""
    streams = [room[start:] for room, start in zip(buffers, starts.tolist(), strict=True)]
    fetched = torch.cat(streams).cpu().numpy()
    return (stream.tobytes() for stream in np.split(fetched, np.cumsum([len(x) for x in streams[:-1]], dtype=int)))
