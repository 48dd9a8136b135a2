"""`pack` and `unpack`: every back end writes the reference's bytes, and reads every bit back or refuses the stream."""

import random

import numpy as np
import pytest
import torch
from kernel_cases import rand, randn, random_bits, rounded_to, zeros
from support import NATIVE, same_bits, threads

from kvdelta import kernels
from kvdelta.arrays import BF16, FP8_E4M3, FP8_E5M2, FP16, FP32, to_device, to_host
from kvdelta.kernels import fast
from kvdelta.kernels.elements import FORMATS, as_integers

REFERENCE = kernels.select("reference")
native = pytest.mark.parametrize("backend", [kernels.select(name) for name in NATIVE], ids=NATIVE)
every_format = pytest.mark.parametrize("element", FORMATS.values(), ids=FORMATS)

# Between them: one element, a partial last step, rows that straddle tiles, and every count of lanes.
SMALL = [(1, 1, 1), (3, 1, 64), (2, 9, 17), (1, 70, 3), (1, 400, 1), (1, 2, 333)]
LARGE = [(2, 65, 100), (3, 130, 64), (1, 49, 1024), (2, 400, 128), (1, 3001, 33)]
ALL_FLAGS = {0, fast.BY_COLUMN, fast.BY_ROW, fast.BY_COLUMN | fast.BY_ROW}


def rows_like(shape, dtype, columns=1.0, rows=0.0, means=1.0, odd=0.01):
    """Normal numbers whose scales vary by so many octaves, with column means, and a share of arbitrary elements."""
    heads, height, dim = shape
    octaves = randn(heads, 1, 1) + columns * randn(heads, 1, dim) + rows * randn(heads, height, 1)
    part = rounded_to((randn(*shape) + means * randn(heads, 1, dim) ** 3) * 2**octaves, dtype)
    arbitrary = as_integers(random_bits(shape, dtype))
    return np.where(rand(*shape) < odd, arbitrary, as_integers(part)).view(dtype)


def assortment(shapes, dtype):
    spreads = [(0, 0), (2, 0), (0, 2), (2, 2)]
    return [rows_like(shape, dtype, *spreads[(i + j) % 4]) for i, shape in enumerate(shapes) for j in (0, 1)]


def blanks(parts):
    return [random_bits(part.shape, part.dtype) for part in parts]


def restored(backend, streams, parts):
    out = blanks(parts)
    return backend.unpack(streams, out) and all(map(same_bits, out, parts))


def views(whole):
    """Of [4, 40, 128]: a run of rows, some columns, a token-major layout, and one column whose stride is not 1."""
    return [whole[0:1, 3:37], whole[1:2, :, 5:69], whole[2].reshape(20, 4, 64).swapaxes(0, 1), whole[3:, :, 7::128]]


def damaged(stream, chance):
    at = chance.randrange(min(chance.choice((1, 8, len(stream))), len(stream)))
    flipped = stream[:at] + bytes([stream[at] ^ 1 << chance.randrange(8)]) + stream[at + 1 :]
    return chance.choice((flipped, flipped, flipped, stream[:at], stream[:at] + chance.randbytes(len(stream) - at)))


def outcome(backend, stream, part, move=lambda x: x):
    """The elements, or None for a refusal."""
    out = move(np.zeros_like(as_integers(part))).view(part.dtype)
    return as_integers(out).tolist() if backend.unpack([stream], [out]) else None


@pytest.fixture(scope="module", params=FORMATS.values(), ids=FORMATS)
def packed(request):
    torch.manual_seed(1)
    parts = assortment(SMALL + LARGE, request.param.dtype)
    parts += [rows_like((1, 7, 99), request.param.dtype, 0, rows, means=0, odd=0) for rows in (0, 2)]
    return parts, REFERENCE.pack(parts)


def test_the_cases_reach_every_kind_of_stream(packed):
    firsts = {stream[0] for stream in packed[1]}
    assert {fast.lanes_of(first) for first in firsts} == {0, 16, 32, 64, 128, 256}
    assert {first & ~fast.LANE_FIELD for first in firsts if first} == ALL_FLAGS


def test_the_reference_reads_its_streams(packed):
    parts, streams = (each[: 2 * len(SMALL) + 4] for each in packed)
    assert restored(REFERENCE, streams, parts)


@native
@pytest.mark.parametrize("count", [1, 3])
def test_back_ends_write_and_read_the_same_bytes(backend, packed, count):
    parts, streams = packed
    with threads(count):
        assert backend.pack(parts) == streams
        assert restored(backend, [memoryview(stream) for stream in streams], parts)


@native
@every_format
def test_every_bit_pattern_survives_in_a_coded_stream(backend, element):
    part = rows_like((8, 512, 128), element.dtype, odd=0)
    patterns = np.arange(1 << 16) * (0x10001 if element.size == 4 else 1)  # For fp32, every upper and low half.
    as_integers(part)[0] = patterns.reshape(512, 128)
    streams = backend.pack([part])
    assert streams[0][0] != fast.RAW and restored(backend, streams, [part])


@native
@every_format
def test_noise_costs_one_byte_and_constants_survive(backend, element):
    noise = random_bits((2, 70, 40), element.dtype)
    constants = [
        np.full(noise.shape, -value).astype(as_integers(noise).dtype).view(element.dtype) for value in (0, 1, 128)
    ]
    streams = backend.pack([noise, *constants])
    assert streams == REFERENCE.pack([noise, *constants]) and restored(backend, streams, [noise, *constants])
    assert len(streams[0]) == noise.nbytes + 1 and all(len(stream) < noise.nbytes for stream in streams[1:])


@pytest.fixture(scope="module")
def strided():
    torch.manual_seed(3)
    wholes = [rows_like((4, 40, 128), element.dtype) for element in FORMATS.values()]
    return wholes, REFERENCE.pack([view for whole in wholes for view in views(whole)])


@native
def test_strided_parts_of_mixed_formats_touch_only_their_own_elements(backend, strided):
    wholes, streams = strided
    out = blanks(wholes)
    expected = [whole.copy() for whole in out]
    parts, into, copies = ([view for whole in each for view in views(whole)] for each in (wholes, out, expected))
    for copy, part in zip(copies, parts, strict=True):
        as_integers(copy)[...] = as_integers(part)
    assert backend.pack(parts) == streams
    assert backend.unpack(streams, into) and all(map(same_bits, out, expected))


@native
@pytest.mark.parametrize("count", [1, 3])
def test_layers_are_packed_as_their_parts_are_and_come_with_their_checksums(backend, count):
    """The second layer is a window, which has no row in the first run and only some in the second."""
    shapes = [((2, 70, 32), BF16), ((3, 25, 8), FP32), ((1, 70, 5), FP8_E4M3)]
    parts, where = [rows_like(*each) for each in shapes for _ in "kv"], (100, [30, 60, 99, 100])
    streams, out = REFERENCE.pack_layers(parts, *where)[0], blanks(parts)
    expected = [REFERENCE.checksum([part], *where)[:, 0].tolist() for part in parts]
    with threads(count):
        (ours, sums), (intact, again) = backend.pack_layers(parts, *where), backend.unpack_layers(streams, out, *where)
    assert ours == streams and not streams[1] and intact and all(map(same_bits, out, parts))
    assert sums.swapaxes(0, 1).tolist() == again.swapaxes(0, 1).tolist() == expected
    for spoilt in (b"", streams[0][:3], streams[0][:-1], b"\xff" * 4 + streams[0][4:]):
        assert not any(each.unpack_layers([spoilt, *streams[1:]], out, *where)[0] for each in (backend, REFERENCE))


@native
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("shape", [(3, 130, 64), (5, 37, 80), (1, 65, 16), (2, 3, 1040), (2, 65, 100)])
def test_checksums_that_are_taken_while_unpacking_are_right_in_any_layout(backend, dtype, shape):
    heads, rows, dim = shape
    parts, where = [rows_like(shape, dtype) for _ in "kv"], (7 + rows, [7, 7 + rows])
    out = [random_bits(shape, dtype), random_bits((rows, heads, dim + 3), dtype).swapaxes(0, 1)[:, :, :dim]]
    intact, sums = backend.unpack_layers(backend.pack_layers(parts, *where)[0], out, *where)
    assert intact and all(map(same_bits, out, parts)) and sums.tolist() == REFERENCE.checksum(parts, *where).tolist()


@pytest.mark.parametrize(
    ("dtype", "shape", "columns", "rows", "bits"),
    [
        (BF16, (3, 256, 64), 1, 0, 10.65),  # A normal number of known scale holds 10.46 bits.
        (BF16, (8, 1, 128), 0, 0, 11.2),
        (FP16, (3, 256, 64), 1, 0, 13.65),
        (FP32, (4, 128, 128), 2, 5, 26.75),
        (FP8_E5M2, (3, 256, 64), 1, 0, 5.65),
    ],
)
def test_sizes_are_near_the_entropy(dtype, shape, columns, rows, bits):
    part = rows_like(shape, dtype, columns, rows, means=0, odd=0)
    assert 8 * len(kernels.select().pack([part])[0]) / part.size < bits


@pytest.mark.parametrize("name", kernels.available())
def test_malformed_streams_are_refused(name):
    backend, part = kernels.select(name), rows_like((2, 9, 17), BF16)
    (good,), raw = backend.pack([part]), bytes(1 + part.nbytes)
    firsts = [bytes([first]) + good[1:] + bytes(extra) for first in (8, 6, 7, good[0] | 32) for extra in (0, 4096)]
    for bad in (b"", good[:1], good[:-1], good[:-2], good + b"\0", good + b"\0\0", raw[:-1], raw + b"\0", *firsts):
        assert not backend.unpack([good, bad, raw], blanks([part] * 3))
    assert backend.unpack([good, raw], blanks([part] * 2)) and backend.pack([]) == [] and backend.unpack([], [])


@pytest.fixture(scope="module")
def damage():
    """Damaged streams, each with its part and with what the reference makes of it."""
    torch.manual_seed(2)
    chance, cases = random.Random(0), []
    for element in FORMATS.values():
        for shape, tries in ((2, 9, 17), 20), ((1, 200, 128), 2):
            part = rows_like(shape, element.dtype, 2, 1)
            (stream,) = REFERENCE.pack([part])
            cases += [(damaged(stream, chance), part) for _ in range(tries)]
    return [(bad, part, outcome(REFERENCE, bad, part)) for bad, part in cases]


@native
def test_back_ends_agree_about_damaged_streams(backend, damage):
    assert all(outcome(backend, bad, part) == expected for bad, part, expected in damage)
    assert {expected is None for *_, expected in damage} == {False, True}


@pytest.mark.parametrize("name", kernels.available())
@pytest.mark.parametrize("shape", [(1, 0, 8), (1, fast.MAX_SIDE + 1, 1), (fast.MAX_ELEMENTS + 1, 1, 1)])
def test_empty_and_oversized_parts_are_errors(name, shape):
    with pytest.raises(ValueError):
        kernels.select(name).pack([np.broadcast_to(zeros(1, 1, shape[2]), shape)])


@pytest.mark.slow
def test_triton_writes_and_reads_the_same_bytes(triton):
    spreads = zip(FORMATS.values(), (3, 3, 0, 0, 0), (3, 0, 3, 0, 0), strict=True)
    parts = [rows_like((1, 12, 25), element.dtype, columns, rows, means=0, odd=0) for element, columns, rows in spreads]
    parts += [rows_like((2, 40, 3), FP32), random_bits((2, 3, 5), FP32)]
    expected = REFERENCE.pack(parts)
    assert {stream[0] & ~fast.LANE_FIELD for stream in expected if stream[0]} == ALL_FLAGS and expected[-1][0] == 0
    assert triton.pack([to_device(part, triton.device) for part in parts]) == expected
    out = [to_device(part, triton.device) for part in blanks(parts)]
    assert triton.unpack(expected, out) and all(same_bits(to_host(a), b) for a, b in zip(out, parts, strict=True))


@pytest.mark.slow
def test_triton_takes_strided_parts_with_different_counts_of_lanes(triton, monkeypatch):
    monkeypatch.setattr(fast, "ELEMENTS_PER_LANE", 16)  # The interpreter is slow, so small parts get many lanes.
    whole = rows_like((4, 40, 128), BF16, 2, 2)
    streams, out = REFERENCE.pack(views(whole)), to_device(np.zeros_like(whole), triton.device)
    expected = np.zeros_like(whole)
    assert triton.pack(views(to_device(whole, triton.device))) == streams and REFERENCE.unpack(streams, views(expected))
    assert triton.unpack(streams, views(out)) and same_bits(to_host(out), expected)


@pytest.mark.slow
def test_triton_agrees_about_damaged_streams(triton):
    chance, part = random.Random(0), rows_like((1, 9, 17), BF16, 3, 3)
    (good,) = REFERENCE.pack([part])
    for bad in (b"", b"\0", b"\x07" + good[1:], good[:-1], good + b"\0\0", *(damaged(good, chance) for _ in range(5))):
        assert outcome(triton, bad, part, lambda x: to_device(x, triton.device)) == outcome(REFERENCE, bad, part)
