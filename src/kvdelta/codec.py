"""`Codec`: caches to frames and back."""

import dataclasses
import io
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from kvdelta import frame, kernels, profile, transcode
from kvdelta.cache import KVCache, Producer, check_token_ids
from kvdelta.contents import Contents
from kvdelta.errors import CacheError, ModelError, ProfileError, UsageError, VersionError
from kvdelta.files import StrPath
from kvdelta.frame import Buffer, Chunk, Frame, Header, Prediction
from kvdelta.hf.model import Model
from kvdelta.identity import ModelInfo
from kvdelta.kernels.words import FORMAT_OF
from kvdelta.predictors import FITTED, NAMES
from kvdelta.predictors.base import Predictor, SpanCoder
from kvdelta.predictors.static import Static
from kvdelta.profile import Profile


class Codec:
    """Compresses caches without loss, and restores them. Threads may share one.

    `Codec(predictor="static")` needs no model. The other predictors come from `from_pretrained` or `from_model`.
    """

    def __init__(self, predictor: str = "static") -> None:
        _check_settings(predictor, None)
        if predictor != "static":
            raise UsageError(
                f"The {predictor} predictor needs a model. Use Codec.from_pretrained(name, predictor={predictor!r})."
            )
        self._kernels = kernels.select()
        self._prediction = Prediction(predictor)
        self._model: Model | None = None
        self._helper: Model | None = None
        self._predictors: dict[str, tuple[Profile, Predictor]] = {}
        self._lock = threading.Lock()

    @classmethod
    def from_pretrained(
        cls,
        model: StrPath,
        predictor: str = "linear",
        *,
        profile: StrPath | None = None,
        window: int | None = None,
        small_model: StrPath | None = None,
        progress: bool = True,
    ) -> "Codec":
        """A codec for a model on the Hugging Face hub or in a folder. The first use of a predictor calibrates it.

        Args:
            predictor: "linear", "draft", "small-model" or "static".
            profile: A profile's name, digest or file, in place of the model's default.
            window: For "draft": attend to only the first tokens and the last `window`, at a constant cost per token.
            small_model: For "small-model": a smaller Llama-family model with the same tokenizer.
            progress: Whether calibration shows a progress bar.
        """
        return cls._create(Model(model), predictor, profile, window, small_model, progress)

    @classmethod
    def from_model(
        cls,
        model: Any,
        predictor: str = "linear",
        *,
        tokenizer: Any = None,
        profile: StrPath | None = None,
        window: int | None = None,
        small_model: StrPath | None = None,
        progress: bool = True,
    ) -> "Codec":
        """As `from_pretrained`, for a loaded transformers model. Only calibration needs `tokenizer`."""
        return cls._create(Model.wrap(model, tokenizer), predictor, profile, window, small_model, progress)

    @classmethod
    def _create(
        cls,
        model: Model,
        predictor: str,
        wanted: StrPath | None,
        window: int | None,
        small_model: StrPath | None,
        progress: bool,
    ) -> "Codec":
        _check_settings(predictor, window)
        if (small_model is not None and predictor != "small-model") or (wanted is not None and predictor == "static"):
            raise UsageError(
                f"The {predictor} predictor takes no {'profile' if small_model is None else 'small model'}. "
                "Leave it out."
            )
        codec = cls()
        codec._model, codec._helper = model, None if small_model is None else Model.of(small_model)
        digest = None
        if predictor != "static":
            chosen = _choose_profile(model, predictor, wanted, codec._helper, progress)
            digest = chosen.digest
        codec._prediction = Prediction(predictor, model.name, model.info.checkpoint, digest, window)
        codec._load(codec._prediction)
        return codec

    def __repr__(self) -> str:
        return f"Codec(predictor={self.predictor!r}, model={self._prediction.model!r})"

    @property
    def predictor(self) -> str:
        return self._prediction.predictor

    @property
    def profile(self) -> str | None:
        """The digest of the profile that `compress` uses."""
        return self._prediction.profile

    @property
    def needs_context(self) -> bool:
        """Whether what `compress` writes for a token depends on the cache before it."""
        return self._load(self._prediction).needs_context

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype of the model that `from_model` was given."""
        return self._model.given_dtype if self._model else None

    def producer(self, dtype: torch.dtype, length: int) -> Producer | None:
        """The codec's model as it is now, as the producer of a prefill of `length` tokens."""
        return self._model.current_info().producer(FORMAT_OF[dtype].name, length) if self._model else None

    def compress(self, kv: KVCache, *, start: int | None = None) -> bytes:
        """A frame that holds `kv`, tokens included, or only its part from position `start` on."""
        cache = self.adopt(kv)
        part = cache.slice(kv.start if start is None else start, kv.stop)
        prediction = self._prediction_for(cache)
        chunks = transcode.encode(self._begin(prediction, cache), cache, frame.chunk_bounds(part.start, part.stop))
        return self._write(prediction, transcode.Context(cache), part, chunks)

    def decompress(
        self,
        blob: Buffer,
        *,
        prefix: KVCache | None = None,
        start: int | None = None,
        stop: int | None = None,
        device: torch.device | str = "cpu",
    ) -> KVCache:
        """The cache in a frame, whichever predictor wrote it.

        Args:
            prefix: For a frame written with `start`: the cache before it, which the result then begins with.
            start, stop: Restore only these positions. `static` and `linear` decode only the chunks that hold them.
        """
        parsed = Frame(blob)
        header, contents, tokens = parsed.header, parsed.header.contents, parsed.tokens
        self._check_model(header.prediction)
        if prefix is not None:
            prefix = prefix.slice(prefix.start, min(max(contents.start, prefix.start), prefix.stop)).to("cpu")
            contents, tokens = transcode.join(Contents.of(prefix), contents), torch.cat([prefix.tokens, tokens])
        start, stop = contents.start if start is None else start, contents.stop if stop is None else stop
        if not contents.start <= start <= stop <= contents.stop:
            raise UsageError(
                f"The frame holds positions {contents.start} to {contents.stop}. Ask for a range within those."
            )
        needs_context = self._load(header.prediction).needs_context
        if (
            needs_context
            and parsed.bounds[0]
            and (prefix is None or transcode.Context(prefix).digest(prefix.stop) != header.context)
        ):
            raise CacheError(
                f"The frame was coded against the {parsed.bounds[0]} tokens before it. "
                "Pass that very cache as `prefix`."
            )
        first = contents.start if needs_context else start
        chunks = parsed.chunks(first, stop)
        low, high = (min(first, chunks[0].start), chunks[-1].stop) if chunks else (start, stop)
        cache = transcode.narrow(contents, low, high).allocate(tokens[low - contents.start : high - contents.start])
        if prefix is not None:
            transcode.copy_rows(prefix, cache)
        for _ in self.decompress_chunks(cache, header.prediction, chunks):
            pass
        return cache.slice(start, stop).to(device)

    # What a store needs: frames of one chunk each, coded and decoded many at a time.

    def adopt(self, kv: KVCache) -> KVCache:
        """A checked view of `kv` on the CPU, whose producer is the codec's model unless it has its own."""
        if not isinstance(kv, KVCache):
            raise CacheError(
                f"Expected a KVCache, not {type(kv).__name__}. Use KVCache.from_transformers(cache, tokens)."
            )
        kv.check()
        cache = kv.to("cpu")
        cache.producer = kv.producer or self.producer(kv.dtype, kv.stop)
        return cache

    def compress_chunks(self, cache: KVCache, bounds: Sequence[int]) -> Iterator[bytes]:
        """A frame for each run of an adopted cache between `bounds`. No run may cross the end of a chunk."""
        prediction, context = self._prediction_for(cache), transcode.Context(cache)
        for chunk in transcode.encode(self._begin(prediction, cache), cache, bounds):
            yield self._write(prediction, context, cache.slice(chunk.start, chunk.stop), [chunk])

    def decompress_chunks(self, cache: KVCache, prediction: Prediction, chunks: Iterable[Chunk]) -> Iterator[int]:
        """Fill in the rows of `cache` that consecutive chunks hold, yielding how far they are sound."""
        self._check_model(prediction)
        return transcode.decode(self._begin(prediction, cache), cache, chunks)

    def _prediction_for(self, cache: KVCache) -> Prediction:
        if self._model and cache.producer and self.profile:
            return dataclasses.replace(self._prediction, stretch=self._model.info.stretch(cache.producer.rope))
        return self._prediction

    def _write(
        self, prediction: Prediction, context: transcode.Context, part: KVCache, chunks: Iterable[Chunk]
    ) -> bytes:
        digest = context.digest(part.start) if part.start and self.needs_context else None
        out = io.BytesIO()  # Joining would hold the frame twice.
        out.writelines(frame.write(Header(Contents.of(part), prediction, digest), part.tokens, chunks))
        return out.getvalue()

    def _check_model(self, prediction: Prediction) -> None:
        if self._model and prediction.checkpoint not in (None, self._model.info.checkpoint):
            raise ModelError(
                f"Wrong model: the frame was written for {prediction.model!r}, whose weights are not those of this "
                f"codec's {self._model.name!r}. Use that checkpoint."
            )

    def _begin(self, prediction: Prediction, cache: KVCache) -> SpanCoder:
        predictor = self._load(prediction)
        if not cache.keys:
            predictor = Static(self._kernels)
        elif prediction.profile and prediction.predictor != "static":
            info = self._predictors[prediction.profile][0].info
            if cache.shapes != info.shapes:
                raise ModelError(
                    f"Wrong model: the cache has {len(cache.shapes)} layers like {cache.shapes[0]}, and "
                    f"{info.model.name!r} has {len(info.shapes)} like {info.shapes[0]}. "
                    "Use the cache's own model, or the static predictor."
                )
            check_token_ids(cache.tokens, info.model.vocabulary)
        elif self._model:
            check_token_ids(cache.tokens, self._model.info.vocabulary)
        return predictor.begin(cache, prediction)

    def _load(self, prediction: Prediction) -> Predictor:
        if prediction.predictor == "static":
            return Static(self._kernels)
        if prediction.predictor not in FITTED:
            raise VersionError(
                f"The frame needs the predictor {prediction.predictor!r}, which is unknown here. Upgrade kvdelta."
            )
        digest = prediction.profile or ""
        with self._lock:
            if digest not in self._predictors:
                found = profile.by_digest(digest)
                if found.info.predictor != prediction.predictor:
                    raise frame.damaged("its profile is for another predictor")
                self._predictors[digest] = found, FITTED[prediction.predictor](self._kernels, found, self._find_model)
                for model in filter(None, (self._model, self._helper)):
                    model.release()
            return self._predictors[digest][1]

    def _find_model(self, info: ModelInfo) -> Model:
        known = (model for model in (self._model, self._helper) if model and model.info.checkpoint == info.checkpoint)
        return next(known, None) or Model(info.name)


def _check_settings(predictor: str, window: int | None) -> None:
    if predictor not in NAMES:
        raise UsageError(f"There is no predictor {predictor!r}. Choose one of {', '.join(NAMES)}.")
    if window is not None and (predictor != "draft" or type(window) is not int or window < 1):
        raise UsageError(
            f"A window of {window!r} does not suit {predictor}. Only draft takes one: a positive number of tokens."
        )


def _choose_profile(
    model: Model, predictor: str, wanted: StrPath | None, helper: Model | None, progress: bool
) -> Profile:
    name = profile.DEFAULT_NAME if wanted is None else str(wanted)
    for found in profile.installed():
        info = found.info
        helps = helper is None or (info.network is not None and info.network.model.checkpoint == helper.info.checkpoint)
        if (info.name, info.predictor, info.model.identity) == (name, predictor, model.info.identity) and helps:
            return found
    if name == profile.DEFAULT_NAME:
        from kvdelta.calibration import fit_profile

        return fit_profile(model, predictor, helper=helper, progress=progress)
    if Path(name).is_file():
        found = profile.install(Path(name))
    elif profile.is_digest(name):
        found = profile.by_digest(name)
    else:
        raise ProfileError(
            f"{model.name} has no {predictor} profile named {name!r}. "
            "See `kvdelta profile list`, or run `kvdelta calibrate`."
        )
    if found.info.predictor != predictor:
        raise ProfileError(f"That profile is for {found.info.predictor}, not {predictor}. Ask for that predictor.")
    if found.info.model.checkpoint != model.info.checkpoint:
        raise ModelError(
            f"Wrong model: that profile is for {found.info.model.name!r}, not {model.name!r}. Use that checkpoint."
        )
    return found
