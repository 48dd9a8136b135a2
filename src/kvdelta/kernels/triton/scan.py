"""Launches the scan of `sequential`. Any number of scans take two launches, or four if they write."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvdelta.arrays import to_device
from kvdelta.arrays.tensors import as_array, as_tensor
from kvdelta.kernels import scan
from kvdelta.kernels.interface import Intact
from kvdelta.kernels.reference.scan import UNIT
from kvdelta.kernels.scan import Scan
from kvdelta.kernels.triton import tuning
from kvdelta.kernels.triton.launch import dense, launch, tiles
from kvdelta.kernels.triton.programs import scan as programs
from kvdelta.kernels.triton.programs.scan import Job, Part
from kvdelta.kernels.triton.uploads import fetch_ends, send


@functools.cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each slot's symbol, and each symbol's first slot with its slot count from bit 16, as rANS counts them.

    A symbol with no slots gets the escape's entry. Together they take 90 KB, so they fit a GPU's first cache.
    """
    slots = scan.frequencies()
    by_slot = np.stack([np.arange(scan.SYMBOLS, dtype=np.uint8).repeat(each) for each in slots])
    entries = (slots << 16 | slots.cumsum(1, np.int32) - slots) * UNIT
    return as_tensor(by_slot).to(device), as_tensor(np.where(slots > 0, entries, entries[:, -1:])).to(device)


def _rooms(device: torch.device, sizes: Sequence[int], dtype: torch.dtype) -> Sequence[Tensor]:
    return torch.split(torch.empty(sum(sizes), dtype=dtype, device=device), list(sizes))


def run(device: torch.device, calls: Sequence[tuple[Scan]]) -> list[tuple[Intact, list[bytes]]]:
    """Run scans side by side. They share one flag of being intact. The host waits only for what they write."""
    scans, jobs, reading, writing = [job for (job,) in calls], list[Job](), list[Part](), list[Part]()
    shared = {id(job.matches): job.matches for job in scans}  # Most layers have the same.
    matches = {key: dense(to_device(each, str(device))) for key, each in shared.items()}
    memories = _rooms(device, [programs.memory_size(len(job.model.sizes)) for job in scans], torch.float32)
    notes = _rooms(device, [sum(job.counts) * len(job.model.sizes) for job in scans], torch.int32)
    for index, job in enumerate(scans):
        (tokens, width), known, first_part = job.rows.shape, 0, len(reading)
        for data, rows, used in job.parts:
            reading.append(Part(index, known, known + used, int(used == rows), scan.lanes_for(rows), data, len(data)))
            known += used
        if known + sum(job.counts) != tokens or not (as_tensor(job.rows).is_contiguous() and tokens):
            raise ValueError("A scan needs a contiguous row for each token of its parts.")
        for first, stop in itertools.pairwise(itertools.accumulate(job.counts, initial=known)):
            lanes = scan.lanes_for(stop - first)  # Each has a state, and a number takes at most two 16-bit words.
            writing.append(Part(index, first, stop, 1, lanes, None, 4 * lanes + 4 * (stop - first) * width))
        given = (
            *map(dense, job.model),
            matches[id(job.matches)],
            dense(job.steps),
            as_tensor(job.rows),
            dense(job.means),
        )
        jobs.append(Job._make((width, known, tokens, first_part, len(reading), *given, memories[index], notes[index])))
    buffers = _rooms(device, [part.size for part in writing], torch.uint8) if writing else ()
    writing = [part._replace(stream=buffer) for part, buffer in zip(writing, buffers, strict=True)]
    table, to_read, to_write, intact, starts = send(device, jobs, reading, writing, [[1]], [[0] * len(writing)])

    (by_slot, by_symbol), tile = _tables(device), tuning.tile(device, "scan")
    launch(programs.read, device, (len(jobs),), table, to_read, by_slot, by_symbol, intact, num_warps=1)
    launch(programs.predict, device, (len(jobs), tiles(max(job.width for job in jobs), tile["COLUMNS"])), table, **tile)
    answer = as_array(intact[0])
    if not writing:
        return [(answer, [])] * len(scans)
    launch(programs.measure, device, (len(jobs),), table, num_warps=1)
    launch(programs.write, device, (len(writing),), table, to_write, by_symbol, starts, num_warps=1)
    streams = fetch_ends(buffers, starts)
    return [(answer, list(itertools.islice(streams, len(job.counts)))) for job in scans]
