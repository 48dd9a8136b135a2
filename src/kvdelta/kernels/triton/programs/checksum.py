"""The kernel for the two sums of hashed elements from which a digest of rows is made."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows", "first"], do_not_specialize_on_alignment=["out"])
def sum_rows(part, strides, rows, channels, dim, first, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Write both sums of each row to `out`, which is [rows, 2]. `first` is the position of row 0."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, position = row < rows, (first + row).to(tl.uint32)[:, None]
    plain, weighted = tl.zeros((ROWS,), tl.uint32), tl.zeros((ROWS,), tl.uint32)
    for start in range(0, channels, COLUMNS):
        channel = start + tl.arange(0, COLUMNS)[None, :]
        inside = live[:, None] & (channel < channels)
        within = (channel // dim).to(tl.int64) * strides[0] + (channel % dim).to(tl.int64) * strides[2]
        x = tl.load(part + row[:, None] * strides[1] + within, inside, 0)
        if x.dtype == tl.int16:
            x = x.to(tl.uint16, bitcast=True)
        x = x.to(tl.uint32) + position * 0x9E3779B1 + channel.to(tl.uint32) * 0x85EBCA77
        x = (x ^ x >> 16) * 0x7FEB352D
        x = (x ^ x >> 15) * 0x846CA68B
        x = tl.where(inside, x ^ x >> 16, 0)
        plain += tl.sum(x, 1)
        weighted += tl.sum(x * (x >> 15 | 1), 1)
    tl.store(out + 2 * row, plain.to(tl.int64), live)
    tl.store(out + 2 * row + 1, weighted.to(tl.int64), live)
