"""Sound inputs to start from: the golden files, and frames of the kinds that those lack."""

import functools
import os
from typing import NamedTuple
from unittest import mock

from goldens import (
    GOLDEN,
    LATER_RUNGS,
    LEARNED_RUNGS,
    REFERENCE,
    RUNGS,
    SEQUENTIAL_FRAMES,
    frame_path,
    frames,
    later_codec,
    later_paths,
    learned_codec,
    learned_paths,
    open_codec,
    raw_path,
    retired_paths,
    sequential_codec,
    sequential_paths,
)

from fuzz.frames import Parts
from kvdelta import Hybrid, KVCache, Rows, State, kernels
from kvdelta.codec import encoder_of
from kvdelta.format import frame
from kvdelta.models.model import Model, load_model
from kvdelta.profiles import profile

BACKENDS = kernels.available()[1:]
MODEL = Model("model", load_model(str(GOLDEN / "model")))
# Looking for changes to the model, and converting it, would take longer than all else that an input does.
MODEL.current_info, MODEL.in_dtype = functools.cache(MODEL.current_info), functools.cache(MODEL.in_dtype)


class Seed(NamedTuple):
    parts: Parts
    given: dict  # What else `decompress` needs.
    restored: KVCache


def codec_on(backend, rung):
    with mock.patch.dict(os.environ, KVDELTA_KERNELS=backend):
        return open_codec(rung, MODEL)


@functools.cache
def sound_frames():
    codecs, found = {rung: open_codec(rung, MODEL) for rung in RUNGS}, []

    def add(blob, **given):
        found.append(Seed(Parts.of(blob), given, codecs["static"].decompress(blob, **given)))

    for dtype, rung in frames():
        reference = KVCache.load(raw_path(dtype, REFERENCE)) if rung == "sibling" else None
        add(frame_path(dtype, rung).read_bytes(), reference=reference)
    for saved, _, path in retired_paths():
        profile.install(saved)
        add(path.read_bytes())
    learned = [(learned_codec(rung), learned_paths(rung)) for rung in LEARNED_RUNGS]
    later = [(later_codec(name), later_paths(name)) for name, rung in LATER_RUNGS.items() if rung != "draft"]
    later += [(sequential_codec(name), sequential_paths(name)) for name in SEQUENTIAL_FRAMES]
    for codec, (*_, path) in (*learned, *later):  # Several times, since these are few and have forms of their own.
        found += [Seed(Parts.of(blob := path.read_bytes()), {}, codec.decompress(blob))] * 3
    kv = KVCache.load(raw_path("bf16"))
    dropped = (
        [part[:, first:] for part, first in zip(parts, (0, 9, 24), strict=True)] for parts in (kv.keys, kv.values)
    )
    sliding = KVCache(kv.tokens, *dropped, windows=[None, 16, 1])
    first, second, third = kv.layers
    state = State({"conv_0": first.parts["keys"][0], "recurrent_0": second.parts["values"].float()})
    indexed = Rows({**third.parts, "indexer": third.parts["keys"][:1].half()})
    hybrid = KVCache.from_layers(kv.tokens, [state, first, None, Hybrid(second, state), indexed])
    for rung in ("fast", "static", "linear", "linear@1"):
        add(codecs[rung].compress(hybrid))
    for rung, codec in codecs.items():
        add(codec.compress(kv, start=20), prefix=kv)
        encoder = encoder_of(codec)
        add(next(encoder.chunk_frames(encoder.adopt(kv), frame.cut([0, 3]))))  # As a store holds it.
        if rung != "replay":
            add(codec.compress(sliding))
    return found
