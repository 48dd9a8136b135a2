"""llama.cpp's slot files through `compress` and `decompress`. The files are written here, from the layout alone."""

import functools
import struct
import weakref
from pathlib import Path

import pytest
import torch
from support import random_elements, written_slot

from kvdelta import Codec, KVCache, Store
from kvdelta.engines.llamacpp import archive, convert, forms, slots, storing
from kvdelta.engines.llamacpp.served import Served
from kvdelta.engines.llamacpp.weights import Geometry, Weights
from kvdelta.format import frame
from kvdelta.io.mapped import Maps

GGML = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}


def raw(tensor):
    return tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes()


def slot_file(kv, *, flash=True, interleaved=True, positions=None, streams=(0, 0)):
    """`streams` is how many empty ones come before and after."""
    positions = range(len(kv)) if positions is None else positions
    out = struct.pack(f"<III{len(kv)}i", 0x67677371, 2, len(kv), *kv.tokens.tolist())
    out += struct.pack("<I", sum(streams) + 1) + bytes(4 * streams[0]) + struct.pack("<I", len(positions))
    out += b"".join(struct.pack("<iIi", position, 1, streams[0]) for position in positions)
    out += struct.pack("<II", not flash, len(kv.keys))
    for keys in kv.keys:
        rows = torch.stack(keys.chunk(2, 2), 3).flatten(2) if interleaved else keys
        rows = rows.permute(1, 0, 2).flatten(1)[list(positions)]
        out += struct.pack("<iQ", GGML[kv.dtype], rows[0].nbytes) + raw(rows)
    for values in kv.values:
        rows = values.permute(1, 0, 2).flatten(1)[list(positions)]
        if flash:
            out += struct.pack("<iQ", GGML[kv.dtype], rows[0].nbytes) + raw(rows)
        else:
            out += struct.pack("<iII", GGML[kv.dtype], kv.dtype.itemsize, rows.shape[1]) + raw(rows.T)
    return out + bytes(4 * streams[1])


def read_back(data, like, interleaved=True):
    slot = slots.parse(memoryview(bytearray(data)))
    return convert.first_cells(slot.attention[0], slot.tokens, convert.HeadLayout(like.shapes, interleaved))


@pytest.fixture(scope="module")
def kv(zoo):
    return zoo.cache(300, dtype=torch.float16)


@pytest.fixture
def model(zoo):
    zoo.codec("linear")
    return zoo.folder("llama")


@pytest.fixture
def round_trip(run):
    """The outcome of `compress`, and the bytes that `decompress` gives."""

    def round_trip(data, *options):
        Path("slot.bin").write_bytes(data)
        compressed = run("compress", "slot.bin", "--force", "--json", *options)
        compressed.json()
        run("decompress", "slot.kvd", "--force", "-o", "back.bin", "--json").json()
        return compressed, Path("back.bin").read_bytes()

    return round_trip


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize("rung", ["linear", "draft"])
def test_a_slot_comes_back_byte_for_byte_and_as_small_as_its_cache(zoo, kv, round_trip, rung, flash, interleaved):
    data, alone = slot_file(kv, flash=flash, interleaved=interleaved), len(zoo.codec(rung).compress(kv))
    compressed, back = round_trip(data, "-m", zoo.folder("llama"), "-p", rung)
    assert back == data and "Warning" not in compressed.err
    assert archive.Archive(memoryview(Path("slot.kvd").read_bytes())).header.layout == archive.Layout(
        not flash, interleaved
    )
    assert compressed.json()["bytes"] < alone + 6 * len(kv) + 200


@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize("dtype", GGML)
def test_any_bits_come_back_without_a_model(round_trip, dtype, flash):
    elements = [random_elements((1, 9, 6), dtype) for _ in range(4)]
    data = slot_file(KVCache(range(9), elements[:2], elements[2:]), flash=flash)
    compressed, back = round_trip(data, "-p", "static")
    assert back == data and "Warning" not in compressed.err


@pytest.mark.parametrize(
    "changes", [{"streams": (2, 1)}, {"positions": [*range(200, 300), *range(200)]}, {"positions": range(260, 300)}]
)
def test_other_streams_and_cells_out_of_order_come_back(kv, model, round_trip, changes):
    compressed, back = round_trip(data := slot_file(kv, **changes), "-m", model)
    assert back == data and "Warning" not in compressed.err


def test_a_second_kind_of_layer_comes_back_with_a_notice(kv, model, round_trip):
    full, sliding = (KVCache(kv.tokens, kv.keys[part], kv.values[part]) for part in (slice(1), slice(1, 3)))
    data = slot_file(full) + slot_file(sliding, positions=range(260, 300))[12 + 4 * len(kv) :]
    compressed, back = round_trip(data, "-m", model)
    assert back == data and "more than one kind of layer" in compressed.err


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("flash", [True, False])
def test_a_written_slot_follows_the_layout(kv, flash, interleaved):
    written = written_slot(kv, not flash, interleaved, 3)
    assert written == slot_file(kv, flash=flash, interleaved=interleaved, streams=(0, 2))


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("options", [("--bits", 3), ("--bits", 4, "--quantiser", "turboquant"), ("-p", "static@4")])
def test_a_lossy_slot_differs_only_a_little_and_only_in_its_rows(kv, model, round_trip, run, options, interleaved):
    data = slot_file(kv, flash=False, interleaved=interleaved)
    compressed, back = round_trip(data, "-m", model, *options)
    restored = read_back(back, kv, interleaved)
    assert back != data and back == slot_file(restored, flash=False, interleaved=interleaved)
    assert compressed.json()["bits_per_value"] < 6
    for ours, theirs in zip((*restored.keys, *restored.values), (*kv.keys, *kv.values), strict=True):
        assert (ours.float() - theirs.float()).norm() < 0.3 * theirs.float().norm()
    assert run("inspect", "slot.kvd", "--json").json()["provenance"] == "lossy"
    assert "it is lossy" in run("verify", "slot.kvd", "--against", "slot.bin").error


CELLS = 16 + 4 * 300  # Where the count of cells is, in a file of 300 tokens.
LAYERS = CELLS + 4 + 12 * 300 + 4


@pytest.mark.parametrize(
    ("at", "form", "value", "cause"),
    [
        (4, "<I", 5, "version 5"),
        (8, "<I", 2**32 - 1, "too many tokens"),
        (8, "<I", 2**20, "ends early"),
        (12, "<i", -1, "not plain text"),
        (CELLS - 4, "<I", 2**32 - 1, "number of streams"),
        (CELLS, "<I", 0, "no cells"),
        (CELLS, "<I", 2**32 - 1, "more cells than tokens"),
        (CELLS + 4, "<i", 300, "not plain text"),
        (CELLS + 8, "<I", 2, "not plain text"),
        (LAYERS, "<I", 2**32 - 1, "number of layers"),
        (LAYERS + 4, "<i", 12, "type 12"),
        (LAYERS + 4, "<i", 0, "not predicted"),
        (LAYERS + 8, "<Q", 2**64 - 2, "impossible width"),
        (LAYERS + 8, "<Q", 63, "impossible width"),
    ],
)
def test_what_is_not_modelled_comes_back_with_a_notice(kv, model, round_trip, at, form, value, cause):
    struct.pack_into(form, data := bytearray(slot_file(kv)), at, value)
    compressed, back = round_trip(data, "-m", model, "--bits", 2)
    assert back == data and cause in compressed.err and "without loss" in compressed.err


@pytest.mark.parametrize("length", [4, 11, CELLS + 2, LAYERS + 10, -1])
def test_a_slot_that_was_cut_short_comes_back_with_a_notice(kv, round_trip, run, length):
    compressed, back = round_trip(data := slot_file(kv)[:length], "-p", "static")
    assert back == data and "ends early" in compressed.err
    assert run("inspect", "slot.kvd", "--json").json()["predictor"] == "deflate"
    assert run("verify", "slot.kvd", "--against", "slot.bin").code == 0


def test_the_generic_path_spans_blocks(kv, round_trip, monkeypatch):
    monkeypatch.setattr(archive, "_BLOCK", 1000)
    assert round_trip(data := slot_file(kv)[:-1], "-p", "static")[1] == data


@pytest.mark.parametrize("modelled", [True, False])
def test_a_damaged_archive_is_refused_and_leaves_no_file(kv, round_trip, run, modelled):
    round_trip(slot_file(kv.slice(0, 8))[: None if modelled else -1], "-p", "static")
    blob = Path("slot.kvd").read_bytes()
    places = [*range(8, 160, 5), *range(160, len(blob), 97), len(blob) - 1]
    flipped = (blob[:at] + bytes([blob[at] ^ 1]) + blob[at + 1 :] for at in places)
    for wrong in (*flipped, *(blob[:at] for at in places[::4]), blob + b"\0"):
        Path("wrong.kvd").write_bytes(wrong)
        assert run("decompress", "wrong.kvd").error.startswith("Error")
    assert sorted(path.name for path in Path().iterdir()) == ["back.bin", "slot.bin", "slot.kvd", "wrong.kvd"]


@pytest.mark.parametrize("header", [archive.Header(2**62), archive.Header(-1), archive.Header(0, 2**62)])
def test_an_archive_that_declares_an_absurd_size_is_refused(run, header):
    Path("absurd.kvd").write_bytes(frame.opening(archive.MAGIC, header, archive.VERSION)[0] + bytes(64))
    assert "damaged" in run("decompress", "absurd.kvd").error


def test_an_archive_whose_frame_is_not_a_slot_s_is_refused(kv, run):
    opening = frame.opening(archive.MAGIC, archive.Header(0, 0, archive.Layout(False)), archive.VERSION)[0]
    Path("part.kvd").write_bytes(opening + Codec().compress(kv, start=256))
    assert "does not hold a slot's rows" in run("decompress", "part.kvd").error


def test_mistakes_name_their_remedies(kv, model, run):
    Path("slot.bin").write_bytes(slot_file(kv))
    Path("short.bin").write_bytes(slot_file(KVCache(kv.tokens, kv.keys[:2], kv.values[:2])))
    assert "--model" in run("compress", "slot.bin", "-p", "linear").error
    assert "Wrong model" in run("compress", "short.bin", "-m", model).error
    assert "--reference" in run("compress", "slot.bin", "-m", model, "--reference", "short.bin").error
    assert run("compress", "slot.bin", "-m", model).code == 0
    assert "already exists" in run("decompress", "slot.kvd").error
    assert "restored whole" in run("decompress", "slot.kvd", "-o", "part.bin", "--start", 1).error
    assert "another cache" in run("verify", "slot.kvd", "--against", "short.bin").error


def test_the_benchmark_sets_the_rungs_beside_other_compressors(kv, model, run):
    Path("slot.bin").write_bytes(slot_file(kv))
    rows = run("benchmarks", "slot", "slot.bin", "-m", model, "-p", "linear", "--json").json()
    bits = {row["method"]: row["bits_per_value"] for row in rows}
    assert rows[0]["same_bytes"] and bits["linear"] < min(bits["zstd"], bits["zipnn"])
    Path("cut.bin").write_bytes(slot_file(kv)[:-1])
    assert "ends early" in run("benchmarks", "slot", "cut.bin", "-m", model).error


def later_file(kv, version, *, packed, checkpoint=None):
    """A hybrid model's, with M-RoPE's extension, and with its cells in reverse."""

    def state(length):
        return (
            struct.pack("<IiIII", 1, length - 1, 0, 0, 4)
            + (struct.pack("<iQ", 0, 64) + raw(torch.full((16,), float(length)))) * 2
        )

    plain, tokens = slot_file(kv, positions=range(len(kv))[::-1], interleaved=False), kv.tokens.tolist()
    words = [-1, 1, len(kv), *tokens, 0] if packed else tokens
    out = struct.pack(f"<III{len(words)}iII", 0x67677371, version, len(words), *words, 1, len(kv))
    for at in range(len(kv))[::-1]:
        out += struct.pack("<iIii", at, 1, at, at) + struct.pack("<i", tokens[at]) * (version > 2) + bytes(4)
    out += struct.pack("<II", 0, len(kv.keys)) + bytes(8 * (version > 3)) + plain[28 + 16 * len(kv) :] + state(len(kv))
    if checkpoint:
        out += struct.pack("<IIIqiiQ", 0x504B4353, 1, 1, checkpoint, 0, 0, 8 + len(state(1))) + bytes(8)
        out += state(checkpoint) + bytes(16) + struct.pack("<IIQQ", 0x54464453, 1, 0, 0)
    return out


@pytest.mark.parametrize("written", forms.VERSIONS)
@pytest.mark.parametrize("saved", forms.VERSIONS)
def test_a_slot_of_one_version_is_restored_in_another(kv, round_trip, tmp_path, saved, written):
    def served(data):
        slot = slots.parse(memoryview(bytearray(data)))
        return Served(slot.form, Weights("m.gguf", ("digest",), Geometry(16, 16))), slot

    data, store = later_file(kv, saved, packed=True, checkpoint=280), Store("memory://", Codec("auto"))
    assert round_trip(data, "-p", "static")[1] == data
    first, slot = served(data)
    assert storing.save(first, store, slot).tokens == 300
    second, _ = served(later_file(kv.slice(0, 1), written, packed=False))
    for asked, length in ((300, 300), (299, 280)):
        offer, path = second.offer(store, kv.ids[:asked]), tmp_path / "back.bin"
        allocate = functools.partial(Maps().create, path)
        assert second.write(store, kv.ids[: offer.length], offer.order, None, allocate) == (length, True)
        third, back = served(path.read_bytes())
        assert third.form == second.form and back.recurrent.parts[1].tolist() == [length] * 16
        assert convert.first_cells(back.attention[0], back.tokens, convert.HeadLayout(kv.shapes)).same_bits(
            kv.slice(0, length)
        )


def test_a_slot_file_is_unmapped_before_it_is_made_again_with_fewer_tokens(kv, tmp_path, monkeypatch):
    def create(*arguments, plain=Maps.create):
        assert not any(each() for each in made), "Windows would refuse to truncate the file."
        made.append(weakref.ref((view := plain(*arguments)).obj))
        return view

    slot = slots.parse(memoryview(bytearray(slot_file(kv.slice(0, 100)))))
    served, store = Served(slot.form, Weights("m.gguf", ("digest",), Geometry(16, 16))), Store("memory://")
    storing.save(served, store, slot)
    made, path = [], tmp_path / "back.bin"
    monkeypatch.setattr(Maps, "create", create)
    assert served.write_file(store, kv.ids, served.offer(store, kv.ids).order, None, path) == (100, True)
    assert len(made) == 2 and slots.parse(Maps().read(path)).tokens.tolist() == kv.ids[:100].tolist()


def test_only_new_rows_are_read_and_they_are_stored_in_pieces(kv, monkeypatch):
    def save(cache, spoilt=None):
        slot = slots.parse(memoryview(bytearray(slot_file(cache, interleaved=False))))
        if spoilt is not None:
            slot.attention[0].values[-1][spoilt] = float("nan")
        served = Served(slot.form, Weights("m.gguf", ("digest",), Geometry(16, 16)))
        return served, storing.save(served, store, slot)

    monkeypatch.setattr(storing, "_PIECE_BYTES", 1)
    store = Store("memory://", Codec("auto"))
    assert save(kv.slice(0, 100))[1].new_tokens == 100
    with pytest.raises(slots.UnknownLayout, match="not finite"):
        save(kv, spoilt=100)
    served, saved = save(kv, spoilt=99)
    assert (saved.tokens, saved.new_tokens, store.stats().conversations) == (300, 200, 1)
    back = store.get(kv.tokens, producer=served.producer("stored"))
    assert all((a == b).all() for a, b in zip(back.arrays(), kv.arrays(), strict=True))
