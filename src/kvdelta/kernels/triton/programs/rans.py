"""Interleaved rANS. A program has a stream of bytes to itself, and its lanes find their words by a prefix sum."""

import triton
import triton.language as tl

from kvdelta.kernels.reference import rans
from kvdelta.kernels.triton.programs.rows import load_bytes, store_bytes

LOWEST_STATE = tl.constexpr(rans.LOWEST_STATE)


@triton.jit
def prepend(words, wanted, stream, at, limit):
    """Put the wanted 16-bit words before `at`, and return where they start. Any before `limit` are dropped."""
    sizes = 2 * wanted.to(tl.int32)
    at -= tl.sum(sizes, 0)
    mine = at + tl.cumsum(sizes, 0) - 2
    store_bytes(stream + mine, 2, words, wanted & (mine >= limit))
    return at


@triton.jit
def take(wanted, stream, at, end, size):
    """Return the next `size` bytes for each lane that wants them, and the new offset. Past `end` they are zero."""
    sizes = size * wanted.to(tl.int32)
    mine = at + tl.cumsum(sizes, 0) - size
    return load_bytes(stream + mine, size, wanted & (mine + size <= end)), at + tl.sum(sizes, 0)


@triton.jit
def push(state, start, frequency, stream, at, BITS: tl.constexpr):
    frequency = frequency.to(tl.uint32)
    full = state >> 32 - BITS >= frequency
    at = prepend(state, full, stream, at, 0)
    state = tl.where(full, state >> 16, state)
    return (state // frequency << BITS) + state % frequency + start.to(tl.uint32), at


@triton.jit
def peek(state, BITS: tl.constexpr):
    return (state & 2**BITS - 1).to(tl.int32)


@triton.jit
def pop(state, start, frequency, stream, at, end, BITS: tl.constexpr):
    state = frequency.to(tl.uint32) * (state >> BITS) + (peek(state, BITS) - start).to(tl.uint32)
    hungry = state < LOWEST_STATE
    word, at = take(hungry, stream, at, end, 2)
    return tl.where(hungry, state << 16 | word.to(tl.uint32), state), at
