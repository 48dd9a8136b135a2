"""`Codec`: caches to frames and back."""

import copy
import dataclasses
import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from kvdelta import alignment, frame, kernels, replay
from kvdelta.cache import KVCache, Producer, Shape, check_token_ids, copy_rows
from kvdelta.contents import Contents
from kvdelta.digests import row_digest
from kvdelta.errors import CacheError, ModelError, UsageError
from kvdelta.files import StrPath
from kvdelta.frame import Buffer, Chunk, Frame, Header, Lineage, Prediction
from kvdelta.hf.model import Model
from kvdelta.identity import ObservedProducer
from kvdelta.kernels.interface import Kernels
from kvdelta.kernels.words import FORMAT_OF
from kvdelta.loading import Loaded, Loader, choose_profile
from kvdelta.lossy import rate
from kvdelta.predictors.static import Static
from kvdelta.rung import Rung
from kvdelta.transcode import Coding, Context

Allocator = Callable[[Contents, Tensor], KVCache]
_CPU = torch.device("cpu")


class Codec:
    """Compresses caches and restores them, without loss unless `bits` asks for it. Threads may share one.

    `Codec(predictor="static")` needs no model. The other predictors come from `from_pretrained` or `from_model`.
    """

    def __init__(self, predictor: str = "static", *, bits: float | None = None, quantiser: str | None = None) -> None:
        self.rung = Rung(predictor, bits=bits, quantiser=quantiser)
        if predictor != "static":
            raise UsageError(
                f"The {predictor} predictor needs a model. Use Codec.from_pretrained(name, predictor={predictor!r})."
            )
        self.prediction = Prediction(predictor, quantiser=self.rung.quantiser)
        self._kernels, self._loader = kernels.select(device=_CPU), Loader()
        self._model: Model | None = None

    @classmethod
    def from_pretrained(
        cls,
        model: StrPath,
        predictor: str = "linear",
        *,
        bits: float | None = None,
        quantiser: str | None = None,
        profile: StrPath | None = None,
        window: int | None = None,
        top_k: int | None = None,
        small_model: StrPath | None = None,
        progress: bool = True,
    ) -> "Codec":
        """A codec for a model on the Hugging Face hub or in a folder. The first use of a predictor calibrates it.

        Args:
            predictor: "linear", "draft", "sibling", "small-model", "next-token", "replay" or "static".
            bits: Lose precision, down to about this many bits per value: from 0.25 to 4.
            quantiser: With `bits`: "transform" (the default for "linear"), "turboquant" or "turboquant-prod".
            profile: A profile's name, digest or file, in place of the model's default.
            window: For "draft": attend to only the first tokens and the last `window`, at a constant cost per token.
            top_k: For "next-token": run this many candidates, instead of the form that is linear in the embedding.
            small_model: For "small-model": a smaller Llama-family model with the same tokenizer.
            progress: Whether calibration shows a progress bar.
        """
        return cls.on_rung(
            Model(model), Rung(predictor, window, top_k, bits, quantiser), profile, small_model, progress
        )

    @classmethod
    def from_model(
        cls,
        model: Any,
        predictor: str = "linear",
        *,
        tokenizer: Any = None,
        bits: float | None = None,
        quantiser: str | None = None,
        profile: StrPath | None = None,
        window: int | None = None,
        top_k: int | None = None,
        small_model: StrPath | None = None,
        progress: bool = True,
    ) -> "Codec":
        """As `from_pretrained`, for a loaded transformers model. Only calibration needs `tokenizer`."""
        rung = Rung(predictor, window, top_k, bits, quantiser)
        return cls.on_rung(Model.wrap(model, tokenizer), rung, profile, small_model, progress)

    @classmethod
    def on_rung(
        cls,
        model: Any,
        rung: Rung | str,
        profile: StrPath | None = None,
        small_model: StrPath | None = None,
        progress: bool = True,
    ) -> "Codec":
        """For a model by name or loaded, and a rung such as "draft:128" or "linear@1.5"."""
        source, rung = Model.of(model), rung if isinstance(rung, Rung) else Rung.parse(rung)
        if (small_model is not None and rung.predictor != "small-model") or (profile is not None and not rung.fit):
            raise UsageError(
                f"The {rung.predictor} predictor takes no {'profile' if small_model is None else 'small model'}. "
                "Leave it out."
            )
        codec, helper = cls(), None if small_model is None else Model.of(small_model)
        digest = choose_profile(source, rung.fit, profile, helper, progress).digest if rung.fit else None
        codec.rung, codec._model, codec._loader = rung, source, Loader(source, helper)
        codec.prediction = Prediction(
            rung.predictor, source.name, source.info.checkpoint, digest, rung.window, (), rung.top_k, rung.quantiser
        )
        codec._load(codec.prediction)
        return codec

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_kernels"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _kernels=kernels.select(device=_CPU))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Codec":
        """A codec never changes, and a copy must go on following the same loaded model."""
        return copy.copy(self)

    def __repr__(self) -> str:
        return f"Codec({str(self.rung)!r}, model={self.prediction.model!r})"

    @property
    def predictor(self) -> str:
        return self.rung.predictor

    @property
    def bits(self) -> float | None:
        return self.rung.bits

    @property
    def profile(self) -> str | None:
        """The digest of the profile that `compress` uses."""
        return self.prediction.profile

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype of the model that `from_model` was given."""
        return self._model.given_dtype if self._model else None

    def producer(self, dtype: torch.dtype, length: int) -> Producer | None:
        """The codec's model as it is now, as the producer of a prefill of `length` tokens."""
        return self._model.current_info().producer(FORMAT_OF[dtype].name, length) if self._model else None

    def compress(self, kv: KVCache, *, start: int | None = None, reference: KVCache | None = None) -> bytes:
        """A frame that holds `kv`, tokens included.

        Args:
            start: Hold only the part from this position on.
            reference: For "sibling": a cache that shares runs of tokens with `kv`. `decompress` needs it too.
        """
        out = io.BytesIO()  # Joining would hold the frame twice.
        out.writelines(self.compress_iter(kv, start=start, reference=reference))
        return out.getvalue()

    def compress_iter(
        self,
        kv: KVCache,
        *,
        start: int | None = None,
        reference: KVCache | None = None,
        reached: Callable[[int], None] = lambda _: None,
    ) -> Iterator[bytes]:
        """What `compress` returns, in pieces, each coded when it is asked for. `reached` is told each position."""
        cache = self._attributed(kv)
        part, prediction = cache.slice(kv.start if start is None else start, kv.stop), self.prediction_for(cache)
        plan = frame.cut(frame.chunk_bounds(part.start, part.stop))
        if reference is not None:
            if self.predictor != "sibling":
                raise UsageError(f"The {self.predictor} predictor takes no reference. Use sibling, or leave it out.")
            reference = self._attributed(reference)
            plan = alignment.plan(part, [reference])
        if coder := self._load(prediction).token_coder:
            self._replayer(prediction, cache)
            chunks: Iterable[Chunk] = replay.encode(cache, part.start, coder)
        else:
            chunks = self._encode(prediction, cache, plan)
        header = self._header(prediction, self._context(prediction, cache), part, reference)
        return frame.write(header, part.tokens, _reporting(chunks, reached))

    def decompress(
        self,
        blob: Buffer,
        *,
        prefix: KVCache | None = None,
        reference: KVCache | None = None,
        start: int | None = None,
        stop: int | None = None,
        device: torch.device | str = "cpu",
    ) -> KVCache:
        """The cache in a frame, whichever predictor or rate wrote it. Its `provenance` says whether it is exact.

        Args:
            prefix: For a frame written with `start`: the cache before it, which the result then begins with.
            reference: For a frame written with one: that very cache.
            start, stop: Restore only these positions. `static` and `linear` decode only the chunks that hold them.
            device: Where the result goes. On a CUDA device it is also decoded there.
        """
        parsed, target = Frame(blob), kernels.usable_device(device)
        place = self.device_for(parsed.header.prediction, target)
        cache = self.restore(
            parsed, lambda contents, tokens: contents.allocate(tokens, place), prefix, reference, start, stop
        )
        if parsed.header.prediction.quantiser:
            earlier = (
                prefix.lineage.chunks
                if prefix and prefix.lineage and prefix.lineage.prediction == parsed.header.prediction
                else ()
            )
            chunks = [*earlier, *(parsed.chunk(i).detached() for i in parsed.holding(cache.start, cache.stop))]
            cache.lineage = Lineage(parsed.header.prediction, cache.tokens.clone(), cache.start, chunks)
        return cache.to(target)

    # What follows is for kvdelta's own stores, files and engines, and may change.

    def restore(
        self,
        parsed: Frame,
        allocate: Allocator,
        prefix: KVCache | None = None,
        reference: KVCache | None = None,
        start: int | None = None,
        stop: int | None = None,
        reached: Callable[[int], None] = lambda _: None,
    ) -> KVCache:
        header, contents, tokens = parsed.header, parsed.header.contents, parsed.tokens
        prediction = header.prediction
        self._check_model(prediction)
        if prefix is not None:
            prefix = prefix.slice(prefix.start, min(max(contents.start, prefix.start), prefix.stop)).to("cpu")
            if prefix.producer and contents.producer and not prefix.producer.same_as(contents.producer):
                prefix.producer = self._producer_of(prefix)
            contents = Contents.of(prefix).join(contents)
        start, stop = contents.start if start is None else start, contents.stop if stop is None else stop
        if not contents.start <= start <= stop <= contents.stop:
            raise UsageError(
                f"The frame holds positions {contents.start} to {contents.stop}. Ask for a range within those."
            )
        looks_back = self._looks_back(prediction)
        if looks_back and parsed.bounds[0]:
            context = prefix is not None and self._context(prediction, prefix)
            if not context or context.digest(parsed.bounds[0]) != header.context:
                raise CacheError(
                    f"The frame was coded against the {parsed.bounds[0]} tokens before it. "
                    "Pass that very cache as `prefix`."
                )
        reference = _checked_reference(header, reference)
        earlier = tokens[:0] if prefix is None else prefix.tokens
        if (coder := self._load(prediction).token_coder) and parsed.bounds[1:]:
            tokens = coder.decode(parsed.chunk(0), earlier)
        first = contents.start if looks_back else start
        wanted, tokens = parsed.holding(first, stop), torch.cat([earlier, tokens])
        low, high = (min(first, parsed.bounds[wanted.start]), parsed.bounds[wanted.stop]) if wanted else (start, stop)
        cache = allocate(contents.narrow(low, high), tokens[low - contents.start : high - contents.start])
        if prefix is not None:
            copy_rows(prefix, cache)
        chunks = (parsed.chunk(index)._replace(reference=reference) for index in wanted)
        for position in self.decompress_chunks(cache, prediction, chunks):
            reached(position)
        if prediction.replays and all(replay.matches(cache, parsed.chunk(index)) for index in wanted):
            cache.provenance = prefix.provenance if prefix else "exact"
        return cache.slice(start, stop)

    def adopt(self, kv: KVCache) -> KVCache:
        """A checked view of `kv` where it will be coded, with the producer under which a store files it.

        That is the codec's model, unless `kv` names another. A codec with no model looks caches up under no producer,
        so it files those of `prefill` under none too.
        """
        cache = self._attributed(kv)
        if self._model is None and isinstance(cache.producer, ObservedProducer):
            cache.producer = None
        return cache

    def _attributed(self, kv: KVCache) -> KVCache:
        if not isinstance(kv, KVCache):
            raise CacheError(
                f"Expected a KVCache, not {type(kv).__name__}. Use KVCache.from_transformers(cache, tokens)."
            )
        kv.check()
        cache = kv.to(self.device_for(self.prediction, kv.device))
        cache.producer = self._producer_of(kv) or self.producer(kv.dtype, kv.stop)
        return cache

    def _producer_of(self, kv: KVCache) -> Producer | None:
        """A prefill by the codec's checkpoint, as loaded in the cache's dtype, counts as the codec's model's."""
        made, dtype = kv.producer, kv.dtype if kv.dtype.itemsize > 1 else None  # Any dtype may compute FP8 rows.
        if not (self._model and isinstance(made, ObservedProducer) and self._model.is_source_of(made.identity, dtype)):
            return made
        return Producer(self._model.name, self._model.current_info().identity, made.dtype, made.rope)

    def device_for(self, prediction: Prediction, device: torch.device) -> torch.device:
        """Where a cache on `device` is coded."""
        return self._kernels_for(prediction, device).device

    def prediction_for(self, cache: KVCache) -> Prediction:
        if self._model and cache.producer and self.profile:
            return dataclasses.replace(self.prediction, stretch=self._model.info.stretch(cache.producer.rope))
        return self.prediction

    def compress_chunks(
        self, cache: KVCache, plan: list[Chunk], prediction: Prediction | None = None
    ) -> Iterator[bytes]:
        """An adopted cache's planned runs as frames of one chunk each. Those of `replay` list their tokens."""
        prediction = prediction or self.prediction_for(cache)
        if prediction.replays:
            prediction = dataclasses.replace(prediction, profile=None, stretch=())
            self._replayer(prediction, cache)
            chunks: Iterable[Chunk] = (replay.describe(cache, chunk.start, chunk.stop) for chunk in plan)
        else:
            chunks = self._encode(prediction, cache, plan)
        context = self._context(prediction, cache)
        for chunk in chunks:
            part = cache.slice(chunk.start, chunk.stop)
            yield b"".join(frame.write(self._header(prediction, context, part, chunk.reference), part.tokens, [chunk]))

    def decompress_chunks(self, cache: KVCache, prediction: Prediction, chunks: Iterable[Chunk]) -> Iterator[int]:
        """Fill in the rows of `cache` that consecutive chunks hold, yielding how far they are sound."""
        self._check_model(prediction)
        if prediction.replays:
            return replay.recompute(self._replayer(prediction, cache), cache, chunks)
        return self.coding(prediction, cache).decode(chunks)

    def coding(self, prediction: Prediction, cache: KVCache) -> Coding:
        backend = self._kernels_for(prediction, cache.device)
        if backend.device != cache.device:  # GPU kernels are forced, and the cache lies in a file or must stay here.
            backend = kernels.host(backend)
        predictor, info, quantiser, _ = self._loader.load(backend, prediction)
        if not cache.keys:
            predictor = Static(backend)
        elif info:
            if cache.shapes != info.shapes:
                raise ModelError(
                    f"Wrong model: the cache has {len(cache.shapes)} layers like {cache.shapes[0]}, and "
                    f"{info.model.name!r} has {len(info.shapes)} like {info.shapes[0]}. "
                    "Use the cache's own model, or the static predictor."
                )
            check_token_ids(cache.tokens, info.model.vocabulary)
        elif self._model:
            check_token_ids(cache.tokens, self._model.info.vocabulary)
        return Coding(backend, cache, predictor.begin(cache, prediction), quantiser)

    def shapes(self) -> tuple[Shape, ...] | None:
        """The layers that its profile was made for."""
        info = self._load(self.prediction).info
        return info.shapes if info else None

    def bytes_between_layers(self) -> int:
        return self._load(self.prediction).predictor.bytes_between_layers

    def model_for(self, prediction: Prediction) -> Model:
        """The codec's own model if it is the one named, and otherwise the one of that name."""
        if self._model and prediction.checkpoint is None:
            return self._model
        return self._loader.model_named(prediction.model or "", prediction.checkpoint)

    def _encode(self, prediction: Prediction, cache: KVCache, plan: list[Chunk]) -> Iterator[Chunk]:
        coding = self.coding(prediction, cache)
        if prediction.quantiser and self.bits:
            return rate.encode(coding, prediction, plan, self.bits)
        return alignment.encode_smaller(coding, plan) if any(chunk.setting for chunk in plan) else coding.encode(plan)

    def _header(
        self, prediction: Prediction, context: Context | None, part: KVCache, reference: KVCache | None
    ) -> Header:
        contents = Contents.of(part)
        if prediction.quantiser:
            contents = dataclasses.replace(contents, provenance="lossy", quantised=part.stop)
        elif prediction.replays:
            contents = dataclasses.replace(contents, provenance="recomputed", quantised=0)
        against = None if reference is None else row_digest(reference, reference.start, reference.stop).hex()
        return Header(contents, prediction, context.digest(part.start) if context and part.start else None, against)

    def _looks_back(self, prediction: Prediction) -> bool:
        return prediction.replays or self._load(prediction).predictor.needs_tokens

    def _context(self, prediction: Prediction, cache: KVCache) -> Context | None:
        return Context(cache, self._load(prediction).predictor.needs_rows) if self._looks_back(prediction) else None

    def _replayer(self, prediction: Prediction, cache: KVCache) -> Model:
        model = self.model_for(prediction)
        if cache.producer:
            model = model.with_identity(cache.producer.identity, cache.dtype) or model
        replay.check(model, cache)
        return model

    def _kernels_for(self, prediction: Prediction, device: torch.device) -> Kernels:
        if prediction.predictor not in ("static", "linear", "draft") or prediction.quantiser not in (None, "transform"):
            return kernels.host(self._kernels)
        return self._kernels if device.type == "cpu" else kernels.select(device=device)

    def _load(self, prediction: Prediction) -> Loaded:
        return self._loader.load(self._kernels_for(prediction, _CPU), prediction)

    def _check_model(self, prediction: Prediction) -> None:
        if self._model and prediction.checkpoint is not None and not self._model.with_checkpoint(prediction.checkpoint):
            raise ModelError(
                f"Wrong model: the frame was written for {prediction.model!r}, whose weights are not those of this "
                f"codec's {self._model.name!r}. Use that checkpoint."
            )


def _reporting(chunks: Iterable[Chunk], reached: Callable[[int], None]) -> Iterator[Chunk]:
    for chunk in chunks:
        yield chunk
        reached(chunk.stop)


def _checked_reference(header: Header, reference: KVCache | None) -> KVCache | None:
    if header.reference is None:
        return None
    reference = reference.to("cpu") if isinstance(reference, KVCache) else None
    if reference is None or row_digest(reference, reference.start, reference.stop).hex() != header.reference:
        raise CacheError("The frame is a delta against another cache. Pass that very cache as `reference`.")
    return reference
