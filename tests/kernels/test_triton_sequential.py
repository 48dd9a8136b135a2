"""`sequential` on the device: the CPU's bytes and rows, in launches and waits that do not grow with the cache."""

import contextlib
import functools
from collections import Counter

import numpy as np
import pytest
from goldens import correlated, sequential_codec, sequential_paths
from gpu import DEVICE, GPU, INTERPRETED, fake_gpu, more, only_fake
from kernel_cases import REFERENCE, random_scan, scanned
from predictors.test_sequential import KINDS, extend, fit, past_of, with_layers

from kvdelta import Codec, FrameError, KVCache, Store
from kvdelta.arrays import FP8_E5M2, FP16, to_device, to_host
from kvdelta.cache.layers import rows_of
from kvdelta.cache.memory import allocate
from kvdelta.codec import decoder_of, encoder_of
from kvdelta.format import frame
from kvdelta.format.frame import Frame
from kvdelta.kernels.scan import Part, ScanModel
from kvdelta.kernels.triton import uploads
from kvdelta.profiles import groups

pytestmark = pytest.mark.slow
TOKENS = 8 if INTERPRETED else 700
ROWS = {
    **{name: KINDS[name] for name in ("fp8", "fp32", "latent", "one part")},
    "fp16": lambda layer: layer.map(lambda x: x.astype(FP16)),
    "fp8_e5m2": lambda layer: layer.map(lambda x: x.astype(FP8_E5M2)),
}


@pytest.fixture(scope="module")
def codec():
    return fit([correlated(1100, heads=1, seed=10)], 3)


def small_scan(seed, counts, width):
    """A corner of a wild scan, which has escapes, raw low bits, NaNs and matches."""
    job, tokens = random_scan(seed), sum(counts)
    model = ScanModel(job.model.gains[:, : width // 32].copy(), job.model.sizes[:width])
    rows, means = job.rows[:tokens, :width].copy(), job.means[:, :width].copy()
    assert rows.shape == (tokens, width)
    return job._replace(
        model=model, matches=job.matches[:tokens], steps=job.steps[:tokens], rows=rows, means=means, counts=counts
    )


def scanned_together(triton, jobs):
    """What `scanned` gives for each job, from the same launches."""
    put = functools.partial(to_device, device=GPU)
    jobs = [
        x._replace(model=ScanModel(*map(put, x.model)), rows=put(x.rows.copy()), means=put(x.means * np.nan))
        for x in jobs
    ]
    with fake_gpu.refusing_races() if INTERPRETED else contextlib.nullcontext():
        results = triton.run([functools.partial(triton.scan, job) for job in jobs])
    return [
        (bool(intact), streams, to_host(job.rows).tobytes() if intact else None)
        for job, (intact, streams) in zip(jobs, results, strict=True)
    ]


def reading(job, streams):
    parts = [Part(stream, count, count) for stream, count in zip(streams, job.counts, strict=True)]
    return job._replace(rows=np.full_like(job.rows, np.nan), parts=parts, counts=())


def test_unlike_scans_share_launches_and_give_the_references_bytes_and_rows(triton):
    jobs = [small_scan(0, [64, 2], 32), small_scan(1, [2, 1], 160), *map(random_scan, more(*range(10)))]
    expected = [scanned(REFERENCE, job) for job in jobs]
    assert scanned_together(triton, jobs) == expected
    readers = [reading(job, streams) for job, (_, streams, _) in zip(jobs, expected, strict=True)]
    assert scanned_together(triton, readers) == [(True, [], rows) for _, _, rows in expected]


def test_a_scan_continues_from_the_start_of_a_part_with_other_lanes(triton):
    job = small_scan(5, [64], 96)
    stream = scanned(REFERENCE, job)[1][0]
    branch = small_scan(5, [5], 96)._replace(parts=[Part(stream, 64, 3)], counts=[2])
    again = branch._replace(parts=[*branch.parts, Part(scanned(REFERENCE, branch)[1][0], 2, 2)], counts=())
    assert scanned_together(triton, [branch, again]) == [scanned(REFERENCE, branch), scanned(REFERENCE, again)]


@only_fake
def test_the_fake_device_notices_a_missing_barrier(triton, monkeypatch):
    monkeypatch.setattr(fake_gpu.interpreter.tl, "debug_barrier", lambda: None)
    job = small_scan(0, [2], 32)
    with pytest.raises(Exception, match="race"):
        scanned_together(triton, [reading(job, scanned(REFERENCE, job)[1])])


def test_damaged_parts_are_noticed_and_never_read_beyond(triton):
    job = small_scan(3, [2], 32)
    (stream,) = scanned(REFERENCE, job)[1]
    for data in (b"", stream[:7], stream[:-1], stream + b"\0\0", stream[::-1], b"\xff" * len(stream)):
        assert not scanned_together(triton, [reading(job, [data])])[0][0]


@pytest.mark.parametrize("name", ["steps", *more("sliding")])
def test_golden_frames_decode_and_are_written_again(triton, name):
    (_, raw, path), codec = sequential_paths(name), sequential_codec(name)
    blob, kv = path.read_bytes(), KVCache.load(raw)
    assert encoder_of(codec).loader.device_for(codec.prediction, GPU) == GPU
    assert codec.decompress(blob, device=DEVICE).same_bits(codec.decompress(blob))
    assert Frame(codec.compress(kv.to(DEVICE))).chunks() == Frame(blob).chunks()


@pytest.mark.parametrize("kind", ROWS)
def test_every_kind_of_row_gives_the_cpus_frame_and_rows(triton, kind):
    made = functools.partial(correlated, heads=2, dim=8, layers=1)
    seen, kv = (with_layers(made(count, seed=count), ROWS[kind]) for count in (1100, TOKENS - 2))
    blob = (codec := fit([seen], 3)).compress(kv)
    assert Frame(blob).chunk(1).qp and codec.compress(kv.to(DEVICE)) == blob
    assert codec.decompress(blob, device=DEVICE).same_bits(codec.decompress(blob))


def test_turns_continue_their_past_where_a_layer_lacks_rows_and_a_chunk_is_left_midway(triton, codec):
    kv, path = correlated(13, heads=1), []
    for first, stop in ((5, 5), (6, 9), (6, 11), (12, 13)):
        full, sliding = kv.slice(0, stop).attention
        window = rows_of({name: x[:, first:] for name, x in sliding.parts.items()}, {}, 32)
        cache = KVCache.from_layers(kv.ids[:stop], [full, window])
        path = [(each, 8 if end == 9 else end) for each, end in path]
        ours, path = extend(codec, path, cache.to(DEVICE)), extend(codec, path, cache)
        last, restored = path[-1][0], []
        assert ours[-1][0].chunks() == last.chunks()
        for device in (GPU, "cpu"):
            restored.append(rows := allocate(last.header.contents, last.tokens, device))
            assert list(decoder_of(codec).chunks(rows, last.header.prediction, last.chunks(), past_of(path[:-1])))
        assert restored[0].same_bits(restored[1])


@pytest.mark.filterwarnings("error::kvdelta.StoreWarning")
def test_a_store_takes_and_gives_several_segments_on_the_device(triton, fake, codec, monkeypatch):
    monkeypatch.setattr("kvdelta.codec.segments.SEGMENT_TOKENS", 8)
    kv, store, on_cpu = correlated(11, heads=1), Store("memory://", codec), Store("memory://other", codec)
    for stop in (6, 8, 11):
        store.put(kv.prefix(stop).to(DEVICE)), on_cpu.put(kv.prefix(stop))
    before = len(fake.launches) if fake else 0
    found = store.get(kv.tokens, device=DEVICE)
    assert found.device == DEVICE and found.provenance == "lossy" and found.same_bits(on_cpu.get(kv.tokens))
    assert not fake or fake.launches[before:].count("read") == 1
    (piece,) = store.stream(kv.tokens, device=DEVICE, start=9)  # As vLLM loads.
    assert piece.device == DEVICE and piece.slice(9, 11).same_bits(found.slice(9, 11))


def test_damage_is_noticed_after_the_last_launch(triton, codec):
    whole = Frame(codec.compress(kv := correlated(6, heads=1)))
    sinks, chunk = whole.chunks()
    for changed, cause in (
        (chunk._replace(streams=[bytes(chunk.streams[0]) + bytes(2), chunk.streams[1]]), "does not decode"),
        (chunk._replace(digest=sinks.digest), "checksum"),
    ):
        with pytest.raises(FrameError, match=cause):
            Codec().decompress(b"".join(frame.write(whole.header, kv.ids, [sinks, changed])), device=DEVICE)


def test_rows_unlike_the_fits_are_kept_exactly_as_on_the_cpu(triton, codec):
    kv = with_layers(correlated(6, heads=1), lambda layer: layer.map(lambda x: x * x.dtype.type(2.0**-20)))
    with pytest.warns(UserWarning, match="kept exactly"):
        assert (blob := codec.compress(kv.to(DEVICE))) == codec.compress(kv)
    assert not any(chunk.qp for chunk in Frame(blob).chunks())


@pytest.mark.filterwarnings("error::UserWarning")
def test_warming_up_moves_the_profile_and_warns_of_nothing(triton, codec):
    codec.warm_up(DEVICE)
    assert any(key[0] is triton for key in encoder_of(codec).loader._loaded)


@only_fake
def test_a_restore_uploads_its_streams_once_and_little_else(triton, fake, monkeypatch):
    made = functools.partial(correlated, heads=4, dim=32)
    codec, sizes, pinned = fit([made(1100)]), [], uploads._pinned
    blob, fake.runs_programs = codec.compress(made(5000)), False
    monkeypatch.setattr(uploads, "_pinned", lambda size, device: sizes.append(size) or pinned(size, device))
    with pytest.raises(FrameError):
        codec.decompress(blob, device=DEVICE, start=4)
    streams = sum(len(stream) for chunk in Frame(blob).chunks()[1:] for stream in chunk.streams)
    assert sizes[0] == streams and sum(sizes[1:]) < streams / 8  # The rest is tables, and each token's step.


@pytest.fixture
def narrow_groups(monkeypatch):
    monkeypatch.setattr(groups, "GROUP_CHANNELS", 32)
    groups.groups_of.cache_clear()
    yield
    groups.groups_of.cache_clear()


@only_fake
def test_launches_and_waits_do_not_grow_with_tokens_segments_layers_or_groups(triton, fake, narrow_groups):
    """The programs are not run, so every restore fails its last check."""

    def counted(heads, layers, tokens):
        made = functools.partial(correlated, heads=heads, layers=layers)
        codec, kv, counts = fit([made(1100)]), made(tokens), []
        blob, there = codec.compress(kv), kv.slice(4, min(tokens, 4096)).to(DEVICE)
        for work in (lambda: codec.decompress(blob, device=DEVICE, start=4), lambda: codec.compress(there)):
            for _ in range(2):  # The first run also moves the profile.
                fake.launches, fake.readbacks = [], 0
                with contextlib.suppress(FrameError):
                    work()
            counts.append((Counter(x for x in fake.launches if x in programs), fake.readbacks))
        return counts

    programs = {"read", "predict", "measure", "write", "derotate", "prepare_each", "multiply_each", "emit", "sum_rows"}
    fake.runs_programs = False
    with pytest.MonkeyPatch.context() as patch:  # It would judge rows that were never written.
        patch.setattr("kvdelta.predictors.lossy.fidelity._WORST", np.inf)
        patch.setattr("kvdelta.arrays.tensors.torch.empty", fake_gpu.torch.zeros)
        restoring, writing = short = counted(1, 1, 6)
        assert counted(1, 1, 4096) == counted(1, 1, 9000) == counted(2, 4, 300) == short
    assert restoring == (Counter(["read", "predict", "prepare_each", "multiply_each", "emit", "sum_rows"]), 2)
    assert writing[0].total() <= 12 and writing[1] <= 6
