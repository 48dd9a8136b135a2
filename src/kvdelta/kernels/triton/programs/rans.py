"""Interleaved rANS. A program has a stream to itself, and its lanes find their words by a prefix sum."""

import triton
import triton.language as tl

from kvdelta.kernels.reference import rans

LOWEST_STATE = tl.constexpr(rans.LOWEST_STATE)


@triton.jit
def prepend(items, wanted, buffer, at):
    """Put the wanted items before `at`, in rising order of lane. Returns where they start."""
    count = wanted.to(tl.int32)
    at -= tl.sum(count, 0)
    tl.store(buffer + at + (tl.cumsum(count, 0) - 1), items, wanted)
    return at


@triton.jit
def take(wanted, buffer, at, end):
    """The next item for each lane that wants one, and where the rest start. From `end` on they are zeros."""
    count = wanted.to(tl.int32)
    mine = at + (tl.cumsum(count, 0) - 1)
    return tl.load(buffer + mine, wanted & (mine < end), 0), at + tl.sum(count, 0)


@triton.jit
def push(state, start, frequency, stream, at, BITS: tl.constexpr):
    frequency = frequency.to(tl.uint32)
    full = state >> 32 - BITS >= frequency
    at = prepend(state.to(tl.int16), full, stream, at)
    state = tl.where(full, state >> 16, state)
    return (state // frequency << BITS) + state % frequency + start.to(tl.uint32), at


@triton.jit
def peek(state, BITS: tl.constexpr):
    return (state & 2**BITS - 1).to(tl.int32)


@triton.jit
def pop(state, start, frequency, stream, at, end, BITS: tl.constexpr):
    state = frequency.to(tl.uint32) * (state >> BITS) + (peek(state, BITS) - start).to(tl.uint32)
    hungry = state < LOWEST_STATE
    word, at = take(hungry, stream, at, end)
    return tl.where(hungry, state << 16 | word.to(tl.uint16, bitcast=True).to(tl.uint32), state), at
