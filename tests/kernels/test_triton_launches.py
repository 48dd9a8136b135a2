"""What a restore asks of the device: few launches, one upload for each span, and one wait. Counted on the fake one."""

import contextlib
import functools
from collections import Counter

import numpy as np
import pytest
import torch
from goldens import correlated
from gpu import DEVICE, GPU, only_fake

from kvdelta import Codec, KVCache
from kvdelta.arrays import FP8_E4M3, FP32, to_device
from kvdelta.cache.layers import rows_of
from kvdelta.codec import encoder_of, exact_span
from kvdelta.errors import FrameError
from kvdelta.format import frame
from kvdelta.format.frame import Frame
from kvdelta.kernels import triton as back_end
from kvdelta.kernels.triton import layer, uploads
from kvdelta.predictors import span, static
from kvdelta.predictors.lossy import adaptive
from kvdelta.predictors.rung import Rung
from kvdelta.profiles import groups

pytestmark = [pytest.mark.slow, only_fake]
MOST_FOR_A_LAYER = {"fast": 0, "static": 0, "layerwise": 0, "linear": 3, "linear@2": 6}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """So that a layer of 64 channels has two groups and cut streams, as one of 2,048 does."""
    monkeypatch.setattr(groups, "GROUP_CHANNELS", 32)
    for module in (frame, exact_span):
        monkeypatch.setattr(module, "CUT_CHANNELS", 64)
    groups.groups_of.cache_clear()
    yield
    groups.groups_of.cache_clear()


def case(rung, heads, layers, tokens=10):
    parsed, made = Rung.parse(rung), functools.partial(correlated, heads=heads, layers=layers)
    kv = made(tokens, seed=1)
    if not parsed.fit:
        return Codec(rung), kv
    return Codec.from_caches([made(1100)], None, parsed.predictor, parsed.bits, progress=False), kv


def counted(fake, work):
    """Of the second run, since the first also moves tables and weights. That one need not run its programs."""
    fake.runs_programs = False
    with contextlib.suppress(FrameError):
        work()
    fake.launches, fake.readbacks, fake.runs_programs = [], 0, True
    result = work()
    return result, Counter(fake.launches), fake.readbacks


@pytest.mark.parametrize(("rung", "most"), MOST_FOR_A_LAYER.items())
def test_a_layer_takes_few_launches_whatever_its_width_and_a_restore_waits_once(triton, fake, rung, most):
    added = []
    for heads in (1, 2):
        totals = []
        for layers in (2, 3):
            codec, kv = case(rung, heads, layers)
            blob = codec.compress(kv)
            restored, launches, readbacks = counted(fake, functools.partial(codec.decompress, blob, device=DEVICE))
            assert readbacks == 2, "The checksums, and with them whether the streams ended soundly."
            assert restored.same_bits(codec.decompress(blob))
            totals.append(launches)
        added.append(totals[1] - totals[0])
    assert added[0] == added[1] and added[1].total() <= most


@pytest.mark.parametrize(("rung", "most"), [("layerwise", 0), ("linear", 6)])
def test_a_layer_takes_few_launches_to_encode(triton, fake, monkeypatch, rung, most):
    monkeypatch.setattr(groups, "GROUP_CHANNELS", 64)  # A narrower group gains so little that `static` is tried too.
    totals = []
    for layers in (2, 3):
        codec, kv = case(rung, 2, layers, 36)
        blob, launches, _ = counted(fake, functools.partial(codec.compress, kv.to(DEVICE)))
        assert blob == codec.compress(kv)
        totals.append(launches)
    assert (totals[1] - totals[0]).total() <= most


def test_each_span_goes_up_once_and_its_streams_are_read_there(triton, monkeypatch):
    codec, kv = Codec("fast"), correlated(600, heads=1, dim=4)
    monkeypatch.setattr(back_end, "_SPAN_CHUNKS", 2)
    sizes, pinned = [], uploads._pinned
    monkeypatch.setattr(uploads, "_pinned", lambda size, device: sizes.append(size) or pinned(size, device))
    blob = codec.compress(kv)
    assert codec.decompress(blob, device=DEVICE).same_bits(kv)
    chunks = [sum(map(len, chunk.streams)) for chunk in Frame(blob).chunks()]
    assert [size for size in sizes if size > 1500] == [chunks[0] + chunks[1], chunks[2]]


def test_what_is_kept_is_filled_in_before_another_threads_stream_can_find_it(triton, fake):
    def loaded(codec):
        return encoder_of(codec).loader.load(codec.prediction, triton)

    lossy, part = case("linear@2", 1, 2)[0], np.zeros((2, 1, 16), FP8_E4M3)
    fixed = Codec.from_caches([correlated(1100, heads=1)], None, "layerwise", 2, progress=False)
    rows = rows_of({"keys": part, "values": part}, {"keys": np.array([2, 3], FP32)}, None)
    channels = to_device(np.array([40, 20, 0], np.int32), GPU)
    makers = {
        "constant": lambda: span.constant.__wrapped__(1.0, (3,), GPU),
        "units": lambda: span.units(rows, channels),
        "static's coder": lambda: static._coder.__wrapped__(triton, 32),
        "layout": lambda: adaptive._layout.__wrapped__((0, 3), GPU),
        "predictor": lambda: loaded(lossy),
        "components": lambda: loaded(lossy).quantiser._narrow(0, 1),
        "halves": lambda: loaded(fixed).quantiser.halves(0, 128),
    }
    assert [name for name, make in makers.items() if make() is not None and fake.is_busy] == []
    assert span.units(rows, channels).tolist() == [1, 3, 2]


def test_streams_are_pinned_on_the_host_where_torchs_default_device_is_the_gpu(triton):
    blob = Codec("fast").compress(kv := correlated(3, heads=1, dim=4))
    with DEVICE:
        assert Codec().decompress(blob, device=DEVICE).same_bits(kv)


def test_a_cut_layer_has_a_program_for_every_eight_tokens(triton, monkeypatch):
    codec, kv = case("linear", 2, 2, 20)
    grids, launch = [], layer.launch
    monkeypatch.setattr(layer, "launch", lambda *given, **options: grids.append(given[2]) or launch(*given, **options))
    assert codec.decompress(blob := codec.compress(kv), device=DEVICE).same_bits(kv)
    assert grids[-1] == (1, 3) and Frame(blob).version == 2


@pytest.mark.parametrize("rung", ["fast", "static"])
def test_the_check_at_the_end_notices_bytes_after_a_stream(triton, rung):
    kv = KVCache([1] * 30, [torch.randn(1, 30, 16).bfloat16()], [torch.randn(1, 30, 16).bfloat16()])
    whole = Frame(Codec(rung).compress(kv))
    longer = whole.chunk(0)._replace(streams=[bytes(whole.chunk(0).streams[0]) + bytes(2)])
    with pytest.raises(FrameError, match="does not decode"):
        Codec().decompress(b"".join(frame.write(whole.header, kv.ids, [longer])), device=DEVICE)
