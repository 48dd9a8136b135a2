"""`Codec`, the public class that compresses caches to frames and restores them."""

from __future__ import annotations

import copy
import functools
import io
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from kvdelta import arrays, extras, kernels
from kvdelta.arrays import BF16, CPU
from kvdelta.cache import KVCache, Producer
from kvdelta.cache.identity import is_unchecked
from kvdelta.cache.memory import allocate
from kvdelta.codec import rate
from kvdelta.codec.decoder import Decoder
from kvdelta.codec.encoder import Encoder
from kvdelta.codec.loading import Loader
from kvdelta.errors import ProfileError, UsageError
from kvdelta.format.frame import SINKS, Buffer, Frame, Prediction
from kvdelta.io.files import StrPath
from kvdelta.predictors.fast import Fast
from kvdelta.predictors.registry import FITS
from kvdelta.predictors.rung import Rung
from kvdelta.profiles.choosing import NoRows, choose_profile
from kvdelta.profiles.profile import LEARNED_NAME, Profile

if TYPE_CHECKING:
    from kvdelta.models.model import Model


class Codec:
    """Compresses caches and restores them, without loss unless `bits` asks for it. Threads may share one.

    `Codec(predictor="static")` needs no model. The other predictors come from `from_pretrained`, `from_model` or
    `from_caches`.
    """

    def __init__(self, predictor: str = "static", *, bits: float | None = None, quantiser: str | None = None) -> None:
        rung = Rung(predictor, bits=bits, quantiser=quantiser)
        if rung.fit:
            raise UsageError(
                f"The {predictor} predictor needs a profile. Use Codec.from_pretrained(name, predictor={predictor!r}), "
                "or Codec.from_caches."
            )
        prediction = Prediction(rung.method.written_as or predictor, quantiser=rung.quantiser_for(None))
        self._assemble(Loader(), rung, prediction)

    def _assemble(self, loader: Loader, rung: Rung, prediction: Prediction) -> None:
        self.rung, self.prediction = rung, prediction
        self._encoder, self._decoder = Encoder(loader, rung, prediction), Decoder(loader)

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
    ) -> Codec:
        """Return a codec for a model on the Hugging Face hub or in a folder. A predictor's first use calibrates it.

        Args:
            predictor: "linear", "layerwise", "draft", "sibling", "small-model", "next-token", "replay" or "static";
                or with `bits`, "sequential".
            bits: Lose precision, down to about this many bits per value: from 0.25 to 4.
            quantiser: With `bits`: "adaptive" (the default for "linear"), "fixed" (for "layerwise"), "turboquant" or
                "turboquant-prod".
            profile: A profile's name, digest or file, in place of the model's default.
            window: For "draft": attend to only the first tokens and the last `window`, at a constant cost per token.
            top_k: For "next-token": run this many candidates, instead of the form that is linear in the embedding.
            small_model: For "small-model": a smaller Llama-family model with the same tokenizer.
            progress: Whether calibration shows a progress bar.
        """
        return cls.on_rung(
            _model_class()(model), Rung(predictor, window, top_k, bits, quantiser), profile, small_model, progress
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
    ) -> Codec:
        """Return a codec for a loaded model. See `from_pretrained`. Only calibration needs `tokenizer`."""
        rung = Rung(predictor, window, top_k, bits, quantiser)
        return cls.on_rung(_model_class().wrap(model, tokenizer), rung, profile, small_model, progress)

    @classmethod
    def from_caches(
        cls,
        caches: Iterable[KVCache],
        config: Any = None,
        predictor: str = "linear",
        bits: float | None = None,
        *,
        name: str = LEARNED_NAME,
        keep_tokens: bool = False,
        weighting: str | None = None,
        progress: bool = True,
    ) -> Codec:
        """Fit a profile on one model's caches, and save it. Its frames decode with that profile alone.

        Args:
            caches: They are read once. 1,024 tokens in all are the least, and 16,384 give a good fit.
            config: A transformers config, the path or hub id of one, or a GGUF's path. It gives RoPE's frequencies,
                and no weights are read. Without one, the usual frequencies are tried.
            predictor: "linear" or "layerwise". With `bits`, "sequential" is the best of those that need no model.
            bits: Lose precision, down to about this many bits per value: from 0.25 to 4.
            name: What `kvdelta profile list` and `--profile` know the profile by.
            keep_tokens: Let a lossless profile hold the ids and first-layer rows of the caches' common tokens.
                Frames are smaller, and whoever has the profile can tell that those tokens occurred.
            weighting: With `bits`: how errors are weighed. Only "variance" works without the model.
        """
        from kvdelta.fitting.calibration import fit_from_caches

        rung = Rung(predictor, bits=bits)
        fit = rung.fit or predictor
        made = fit_from_caches(
            caches, config, fit, name=name, keep_tokens=keep_tokens, weighting=weighting, progress=progress
        )
        return codec_for(made, rung)

    @classmethod
    def on_rung(
        cls,
        model: Any,
        rung: Rung | str,
        profile: StrPath | None = None,
        small_model: StrPath | None = None,
        progress: bool = True,
    ) -> Codec:
        """Return a codec for a model, given by name or loaded, and a rung such as "draft:128" or "linear@1.5"."""
        source, rung = _model_class().of(model), rung if isinstance(rung, Rung) else Rung.parse(rung)
        if (small_model is not None and not rung.method.takes_helper) or (profile is not None and not rung.fit):
            raise UsageError(
                f"The {rung.predictor} predictor takes no {'profile' if small_model is None else 'small model'}. "
                "Leave it out."
            )
        codec, helper = cls(), None if small_model is None else _model_class().of(small_model)
        source.check_whole()
        try:
            found = choose_profile(source, rung.fit, profile, helper) if rung.fit else None
            if rung.fit and not found:
                from kvdelta.fitting.calibration import fit_profile  # Only a first use pays for this import.

                found = fit_profile(source, rung.fit, helper=helper, progress=progress)
        except NoRows:
            rung, found = Rung(Fast.name), None
        return codec._open(rung, found, source, Loader(source, helper))

    def _open(self, rung: Rung, profile: Profile | None, model: Model | None, loader: Loader) -> Codec:
        name = checkpoint = None
        if model and not (profile and profile.info.from_caches):
            name, checkpoint = model.name, model.info.checkpoint
        elif profile:
            name, checkpoint = profile.info.model.name or None, profile.info.model.checkpoint or None
        digest, quantiser = profile.digest if profile else None, rung.quantiser_for(profile)
        predictor = rung.method.written_as or rung.predictor
        prediction = Prediction(predictor, name, checkpoint, digest, rung.window, (), rung.top_k, quantiser)
        loader.load(prediction)
        self._assemble(loader, rung, prediction)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Codec:
        """Return a shallow copy: a codec never changes, and its copy must follow the same loaded model."""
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
    def dtype(self) -> Any:
        """The torch dtype of the model that `from_model` was given, or None."""
        model = self._encoder.loader.model
        return model.given_dtype if model else None

    def producer(self, dtype: Any, length: int) -> Producer | None:
        """Return the codec's model, as it is now, as the producer of a prefill of `length` tokens."""
        return self._encoder.producer(arrays.dtype_of(dtype), length)

    def warm_up(self, device: Any) -> None:
        """Compile and check a GPU's kernels and move the profile there, so that no request waits for that."""
        target = arrays.device_of(device)
        kernels.select(device=target)
        if (shapes := self._encoder.shapes) and self._encoder.loader.device_for(self.prediction, target) != CPU:
            zeros = functools.partial(arrays.full, value=0, dtype=BF16, device=target)
            keys = [zeros((shape.key_heads, SINKS + 1, shape.key_dim)) for shape in shapes]
            values = [zeros((shape.value_heads, SINKS + 1, shape.value_dim)) for shape in shapes]
            self.decompress(self.compress(KVCache([0] * (SINKS + 1), keys, values)), device=target)

    def compress(self, kv: KVCache, *, start: int | None = None, reference: KVCache | None = None) -> bytes:
        """Return a frame that holds `kv`, tokens included.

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
        """Yield what `compress` returns in pieces, encoding on demand. `reached` is given each chunk's end."""
        return self._encoder.frame(kv, start, reference, reached)

    def decompress(
        self,
        blob: Buffer,
        *,
        prefix: KVCache | None = None,
        reference: KVCache | None = None,
        start: int | None = None,
        stop: int | None = None,
        device: Any = "cpu",
        into: KVCache | None = None,
    ) -> KVCache:
        """Restore the cache in a frame, whichever predictor or rate wrote it. Its `provenance` says if it is exact.

        Args:
            prefix: For a frame written with `start`: the cache before it, which the result then begins with.
            reference: For a frame written with one: that very cache.
            start, stop: Restore only these positions. `static` and `linear` decode only the chunks that hold them.
            device: Where the result goes. On a CUDA device it is also decoded there.
            into: A cache, on any device, whose tensors take the rows at their positions. The result is a view of them.
        """
        frame, target = Frame(blob), arrays.device_of(device)
        prefix = None if prefix is None else self._prefix_before(frame, prefix)
        if into is None:
            place = self._encoder.loader.device_for(frame.header.prediction, target)
            new = functools.partial(allocate, device=place)
            cache = self._decoder.restore(frame, new, prefix, reference, start, stop)
        else:
            cache = self._decoder.restore_into(frame, into, prefix, reference, start, stop)
            cache.gives_numpy = into.gives_numpy
        if frame.header.prediction.quantiser:
            cache.lineage = rate.lineage_of(cache, frame, prefix)
        return cache if into is not None or cache.array_device == target == arrays.CPU else cache.to(target)

    def _prefix_before(self, frame: Frame, prefix: KVCache) -> KVCache:
        """Return the part of `prefix` that the frame continues, with the producer that `compress` would give it."""
        contents = frame.header.contents
        prefix = prefix.slice(prefix.start, min(max(contents.start, prefix.start), prefix.stop)).to("cpu")
        if prefix.producer and contents.producer and not prefix.producer.same_as(contents.producer):
            prefix.producer = None if is_unchecked(contents.producer) else self._encoder.producer_of(prefix)
        return prefix


def _model_class() -> type[Model]:
    with extras.needed("A codec for a transformers model"):
        from kvdelta.models.model import Model

    return Model


def codec_for(profile: Profile, rung: Rung | str, model: Model | None = None) -> Codec:
    """Return a codec that writes with an installed profile. With no `model`, it assumes the profile's."""
    rung = rung if isinstance(rung, Rung) else Rung.parse(rung)
    if profile.info.predictor != rung.fit:
        raise ProfileError(
            f"That profile is for {profile.info.predictor}, not {rung.fit or rung}. Ask for that predictor, with bits "
            "if the profile is lossy."
        )
    return Codec()._open(rung, profile, model, Loader(model, None))


def with_profile(codec: Codec, profile: Profile) -> Codec:
    """Return a codec for a profile that was fitted on caches. It shares all that `codec` has loaded.

    A lossy profile takes its rate from `codec`. If that has none, the result is `codec` itself.
    """
    fit = profile.info.predictor
    method = FITS.get(fit)
    if method and fit == method.lossy_fit:
        if not codec.bits:
            return codec
        suits = any(each.name == codec.rung.quantiser for each in method.quantisers)
        rung = Rung(method.name, bits=codec.bits, quantiser=codec.rung.quantiser if suits else None)
    else:
        rung = Rung(method.name if method else fit)
    return Codec()._open(rung, profile, None, codec._encoder.loader) if rung.fit == fit else codec


def encoder_of(codec: Codec) -> Encoder:
    """Return a codec's encoder. It is for kvdelta's own stores and engines, and is not a public interface."""
    return codec._encoder


def decoder_of(codec: Codec) -> Decoder:
    return codec._decoder
