"""A bad frame gets an error that names the cause: never a crash, a hang or a wrong cache."""

import random

import pytest
from support import rewrite

from kvdelta import Codec, FrameError, KVDeltaError, LimitError, ProfileError, VersionError
from kvdelta.format.frame import MAGIC, chunk_bounds


@pytest.fixture(scope="module", params=["static", "linear", "draft"])
def case(request, zoo):
    codec, kv = zoo.codec(request.param), zoo.cache(270)
    return codec, kv, codec.compress(kv)


def test_chunks_end_at_multiples_of_256():
    assert [chunk_bounds(*span) for span in [(0, 0), (0, 256), (255, 513)]] == [[0], [0, 256], [255, 256, 512, 513]]


def test_truncation_is_named(case):
    codec, _, blob = case
    for size in [*range(1, 40), *range(40, len(blob), 211), len(blob) - 1]:
        with pytest.raises(FrameError, match="truncated"):
            codec.decompress(blob[:size])
    with pytest.raises(FrameError, match="1 bytes follow its end"):
        codec.decompress(blob + b"\0")


def test_any_flipped_bit_is_noticed(case):
    codec, _, blob = case
    for at in [*range(2100), *range(2100, len(blob), 97), *range(len(blob) - 16, len(blob))]:
        altered = bytearray(blob)
        altered[at] ^= 1 << at % 8
        with pytest.raises((FrameError, VersionError, LimitError)):
            codec.decompress(altered)


@pytest.mark.parametrize("blob", [b"", b"PK\3\4" + bytes(99), "text", None])
def test_other_things_are_not_frames(blob):
    with pytest.raises(FrameError, match=r"not a kvdelta frame|is bytes"):
        Codec().decompress(blob)


def test_a_later_version_asks_for_an_upgrade(case):
    with pytest.raises(VersionError, match=r"version 4.*Upgrade"):
        case[0].decompress(MAGIC + b"\4" + case[2][len(MAGIC) + 1 :])


def first_layer(fields):
    return fields["contents"]["layers"][0]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda h: h["contents"].update(stop=10**15), LimitError, "tokens is beyond"),
        (lambda h: h["contents"].update(stop=10**7), FrameError, "truncated"),
        (lambda h: h["contents"].update(start=-1), FrameError, "impossible"),
        (lambda h: h["contents"].update(layers=h["contents"]["layers"] * 400), LimitError, "layers is beyond"),
        (lambda h: h["contents"].update(dtype="int3"), VersionError, "dtype 'int3' is unknown"),
        (lambda h: h["contents"].update(stop="270"), FrameError, r"Expected `int`, got `str`.*stop"),
        (lambda h: h["contents"].pop("provenance"), FrameError, "missing required field `provenance`"),
        (lambda h: h["contents"].update(provenance="dreamt"), VersionError, "dreamt.*provenance"),
        (lambda h: first_layer(h)["shape"].update(depth=1), VersionError, "Shape.depth"),
        (lambda h: first_layer(h).update(times=0), FrameError, "impossible count"),
        (lambda h: first_layer(h).update(shape=[{}]), FrameError, "malformed"),
        (lambda h: h["prediction"].update(stretch=[float("nan")]), FrameError, "NaN is not a finite number"),
        (lambda h: first_layer(h)["shape"].update(key_dim=10**9), LimitError, "channels in a layer"),
        (lambda h: first_layer(h)["shape"].update(key_dim=-2, key_heads=-16), FrameError, "impossible shape"),
        (lambda h: first_layer(h).update(first=9), FrameError, "impossible first position"),
        (lambda h: h["prediction"].update(window=-1), FrameError, "window"),
        (lambda h: h["prediction"].update(predictor="psychic"), VersionError, "Upgrade"),
        (lambda h: h["prediction"].update(predictor="linear", profile="../" * 20), ProfileError, "missing"),
    ],
)
def test_absurd_headers_are_refused_before_allocating(case, change, error, message):
    with pytest.raises(error, match=message):
        case[0].decompress(rewrite(case[2], change))


def test_a_tiny_frame_cannot_declare_a_huge_cache(case):
    def enlarge(fields):
        fields["contents"]["layers"] = [
            {"shape": {"key_heads": 1, "key_dim": 30000, "value_heads": 1, "value_dim": 30000}}
        ] * 3
        fields["contents"]["dtype"] = "fp32"

    blob = rewrite(case[2], enlarge, lambda chunks: [chunk._replace(streams=[b""] * 3) for chunk in chunks])
    with pytest.raises(FrameError, match="cannot hold"):
        case[0].decompress(blob)


def test_damage_behind_valid_checksums_never_gives_a_wrong_cache(case):
    (codec, kv, blob), chance, refused = case, random.Random(0), 0

    def damage(chunks):
        index, layer = chance.randrange(len(chunks)), chance.randrange(3)
        streams = [bytearray(stream) for stream in chunks[index].streams]
        at = chance.randrange(chance.choice([2, 8, 300, len(streams[layer])]))
        streams[layer][at : at + chance.choice([1, 1, 2, 10**6])] = chance.randbytes(chance.choice([0, 1, 1, 2]))
        return [chunk._replace(streams=streams) if i == index else chunk for i, chunk in enumerate(chunks)]

    for _ in range(300):
        try:
            assert codec.decompress(rewrite(blob, change_chunks=damage)).same_bits(kv)
        except KVDeltaError:
            refused += 1
    assert refused > 280


def test_the_decoded_rows_have_a_checksum_of_their_own(case):
    blob = rewrite(case[2], change_chunks=lambda chunks: [chunk._replace(digest=bytes(16)) for chunk in chunks])
    with pytest.raises(FrameError, match="do not decode to their checksum"):
        case[0].decompress(blob)
