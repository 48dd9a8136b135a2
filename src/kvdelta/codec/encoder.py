"""Compressing caches to frames, and settling which model each frame names as its producer."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

from kvdelta.arrays import DType
from kvdelta.cache import KVCache, Producer, Shape, contents_of, identity
from kvdelta.cache.identity import ModelInfo, ObservedProducer
from kvdelta.cache.row_digests import row_digest
from kvdelta.codec import alignment, packing, rate, replay
from kvdelta.codec.loading import Loader
from kvdelta.codec.loop import Context
from kvdelta.codec.segments import Past
from kvdelta.errors import CacheError, UsageError
from kvdelta.format import frame
from kvdelta.format.frame import Chunk, Header, Prediction
from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.predictors.base import TokenCoder
from kvdelta.predictors.rung import Rung


class Encoder:
    def __init__(self, loader: Loader, rung: Rung, prediction: Prediction) -> None:
        self.loader, self.rung, self.prediction = loader, rung, prediction

    @property
    def shapes(self) -> tuple[Shape, ...] | None:
        """The shapes of the layers that the profile was fitted for, or None if there is no profile."""
        info = self.loader.load(self.prediction).info
        return info.shapes if info else None

    def producer(self, dtype: DType, length: int) -> Producer | None:
        """Return the codec's model, or else its profile's, as the producer of a prefill of `length` tokens."""
        info = self.loader.model.current_info() if self.loader.model else self._fitted_model()
        return info.producer(FORMAT_OF[dtype].name, length) if info and info.identity else None

    def _fitted_model(self) -> ModelInfo | None:
        """Return the model that the profile was fitted on. Its identity is empty if the caches named none."""
        info = self.loader.load(self.prediction).info if self.prediction.profile else None
        return info.model if info else None

    def frame(
        self, kv: KVCache, start: int | None, reference: KVCache | None, reached: Callable[[int], None]
    ) -> Iterator[bytes]:
        """Return one frame as pieces of bytes. Each chunk is encoded only when its piece is asked for."""
        self.rung.check_writes_frames()
        # Rows that will not be restored exactly cannot be checked against the model later, so that is done now.
        cache = self._with_producer(kv, check=self.rung.provenance != "exact")
        part, prediction = cache.slice(kv.start if start is None else start, kv.stop), self.prediction_for(cache)
        plan = frame.cut(frame.chunk_bounds(part.start, part.stop))
        if reference is not None:
            if not self.rung.method.takes_reference:
                raise UsageError(
                    f"The {self.rung.predictor} predictor takes no reference. Use sibling, or leave it out."
                )
            reference = self._with_producer(reference, check=False)
            plan = alignment.plan(part, [reference])
        if isinstance(method := self.loader.load(prediction).method, TokenCoder):
            self.loader.replayer(prediction, cache)
            chunks: Iterable[Chunk] = replay.encode(cache, part.start, method)
        else:
            chunks = self._encode(prediction, cache, plan, Past(), may_grow=False)
        header = _header(prediction, self.loader.context(prediction, cache), part, reference)
        return frame.write(header, part.ids, _reporting(chunks, reached), packing.pack_states(part))

    def chunk_frames(
        self, cache: KVCache, plan: list[Chunk], prediction: Prediction | None = None, past: Past | None = None
    ) -> Iterator[bytes]:
        """Yield a frame for each chunk of `plan`, as a store keeps them. `cache` comes from `adopt`.

        The frames hold no state, and `replay` lists its tokens instead of entropy-coding them. Given the `past` of
        the plan's start, `sequential`'s chunks continue it and each other. Without one, each stands alone.
        """
        cache, prediction = cache.without_states(), prediction or self.prediction_for(cache)
        if prediction.replays:
            prediction = dataclasses.replace(prediction, profile=None, stretch=())
            self.loader.replayer(prediction, cache)
            chunks: Iterable[Chunk] = (replay.describe(cache, chunk.start, chunk.stop) for chunk in plan)
        else:
            chunks = self._encode(prediction, cache, plan, past, may_grow=True)
        context = self.loader.context(prediction, cache)
        for chunk in chunks:
            part = cache.slice(chunk.start, chunk.stop)
            yield b"".join(frame.write(_header(prediction, context, part, chunk.reference), part.ids, [chunk]))

    def recut_frame(self, cache: KVCache, stored: Past, start: int) -> bytes:
        """Return a store's frame for the last tokens of a segment, from `start` on. See `SegmentCoding.recut`."""
        cache, prediction = cache.without_states(), stored.prediction
        if not prediction or not (coding := self.loader.segment_coding(prediction, cache)):
            raise frame.damaged("its chunks do not continue each other")
        chunk = coding.recut(stored, start)
        part = cache.slice(chunk.start, chunk.stop)
        return b"".join(frame.write(_header(prediction, None, part, None), part.ids, [chunk]))

    def adopt(self, kv: KVCache) -> KVCache:
        """Return a checked view of `kv` on the device that will code it, with the producer that a store needs.

        That is the codec's model or its profile's, unless `kv` names another. Raises `CacheError` if it is doubted.
        """
        cache = self._with_producer(kv, check=True)
        check_storable(cache.producer)
        if identity.is_unchecked(cache.producer):  # There is no model to check it with.
            cache.producer = self.producer(kv.array_dtype, kv.stop)
        return cache

    def producer_of(self, kv: KVCache) -> Producer | None:
        """Return the producer that `kv` names, or None if it names none.

        If `prefill` ran the codec's own weights, loaded in the cache's dtype, the producer is the codec's model.
        """
        model, made = self.loader.model, kv.producer
        if not (model and isinstance(made, ObservedProducer) and identity.names_a_model(made)):
            return None if identity.is_unchecked(made) else made
        from kvdelta.arrays.tensors import torch_dtype

        dtype = torch_dtype(kv.array_dtype) if kv.array_dtype.itemsize > 1 else None  # Any dtype may compute FP8 rows.
        own = model.current_info().key
        is_ours = own == made.identity or model.is_source_of(own, made.identity, dtype)
        return Producer(model.name, own, made.dtype, made.rope) if is_ours else made

    def prediction_for(self, cache: KVCache) -> Prediction:
        """Return the codec's prediction, with the frequency factors of the cache's RoPE regime."""
        info = self.loader.model.info if self.loader.model and self.prediction.checkpoint else self._fitted_model()
        if info and cache.producer and self.prediction.profile:
            return dataclasses.replace(self.prediction, stretch=info.frequency_factors(cache.producer.rope))
        return self.prediction

    def _with_producer(self, kv: KVCache, *, check: bool) -> KVCache:
        """Return a view with its producer filled in. With `check`, the model is run to settle an unchecked one."""
        if not isinstance(kv, KVCache):
            raise CacheError(
                f"Expected a KVCache, not {type(kv).__name__}. Use KVCache.from_transformers(cache, tokens)."
            )
        kv.check()
        cache = kv.to(self.loader.device_for(self.prediction, kv.array_device))
        cache.producer = self.producer_of(kv) or self.producer(kv.array_dtype, kv.stop)
        if not identity.is_unchecked(kv.producer) or not len(kv):
            return cache
        own, model = cache.producer, self.loader.model
        if not (check and model and own) or kv.start:
            cache.producer = identity.unchecked(FORMAT_OF[kv.array_dtype].name, own.rope if own else "")
        elif not identity.doubt_of(own):
            from kvdelta.models.checking import computed_by

            if not computed_by(model.loaded, kv, in_one_pass=bool(own.rope)):
                cache.producer = identity.doubted("", own.dtype, f"{model.name} gives other rows for its tokens")
        return cache

    def _encode(
        self, prediction: Prediction, cache: KVCache, plan: list[Chunk], past: Past | None, *, may_grow: bool
    ) -> Iterator[Chunk]:
        if self.rung.bits and (in_segments := self.loader.segment_coding(prediction, cache)):
            return rate.encode_in_segments(in_segments, plan, self.rung.bits, past)
        coding = self.loader.coding(prediction, cache)
        if prediction.quantiser and self.rung.bits:
            return rate.encode(coding, prediction, plan, self.rung.bits, may_grow=may_grow)
        if any(chunk.reference is not None for chunk in plan):
            return alignment.encode_smaller(coding, plan)
        return coding.encode(plan)


def check_storable(producer: Producer | None) -> None:
    """Raise `CacheError` if the producer is doubted, so that its rows must not go into a store."""
    if cause := identity.doubt_of(producer):
        raise CacheError(
            f"This cache cannot be stored, because {cause}. A store takes only rows that one unchanged model has "
            "computed from their tokens alone. Prefill them again with such a model."
        )


def _header(prediction: Prediction, context: Context | None, part: KVCache, reference: KVCache | None) -> Header:
    contents = contents_of(part)
    if prediction.quantiser:
        contents = dataclasses.replace(contents, provenance="lossy", quantised=part.stop)
    elif prediction.replays:
        contents = dataclasses.replace(contents, provenance="recomputed", quantised=0)
    against = None if reference is None else row_digest(reference, reference.start, reference.stop).hex()
    return Header(contents, prediction, context.digest(part.start) if context and part.start else None, against)


def _reporting(chunks: Iterable[Chunk], reached: Callable[[int], None]) -> Iterator[Chunk]:
    for chunk in chunks:
        yield chunk
        reached(chunk.stop)
