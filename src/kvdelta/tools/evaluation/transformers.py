"""Evaluating with a transformers model. A cache is a `KVCache` in host memory."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.codec import Codec
from kvdelta.engines.transformers.compressed import plain_layers
from kvdelta.errors import UsageError
from kvdelta.fitting.calibration import calibrate
from kvdelta.fitting.lossy import choose_weighting
from kvdelta.io import files
from kvdelta.io.progress import Progress
from kvdelta.models import continuation, prefill
from kvdelta.models.model import Model
from kvdelta.predictors.registry import QUANTISERS
from kvdelta.predictors.rung import Rung
from kvdelta.profiles import profile as profiles
from kvdelta.store import Store
from kvdelta.tools import rungs
from kvdelta.tools.evaluation.engine import Prediction, Rate, Size, Yardstick
from kvdelta.tools.evaluation.report import Report
from kvdelta.tools.evaluation.run import Evaluation, Plan

_TURBOQUANT = ("static@2", "static@3", "static@4")


def _is_weighted(rung: str) -> bool:
    """Whether a rung's quantiser weights its errors, so that `--weighting` applies to it."""
    parsed = Rung.parse(rung)
    return parsed.fit is not None and parsed.quantiser is not None and QUANTISERS[parsed.quantiser].fitted


def _weighted_profile(source: Model, rung: str, weighting: str) -> str:
    """Return the name of a profile with this weighting. Calibrate it on the built-in text if it is missing."""
    name, fit = f"weighting-{weighting}", Rung.parse(rung).fit or ""
    if not profiles.named(name, fit, source.info.identity):
        calibrate(source.name, fit, name=name, weighting=weighting)
    return name


def rates(source: Model, names: Sequence[str], named: Sequence[str], weightings: Sequence[str]) -> list[Rate]:
    """Return a rate for each rung with each named profile and weighting, or with the default profile."""
    for weighting in weightings:
        choose_weighting(weighting, has_model=True)
    if weightings and not any(map(_is_weighted, names)):
        raise UsageError("None of these rungs weighs its errors. Add one such as linear@1, or leave out --weighting.")
    found = []
    for rung in (name for name in names if name not in _TURBOQUANT):
        choices: dict[str, str | None] = {name: name for name in named if Rung.parse(rung).fit}
        if _is_weighted(rung):
            choices |= {weighting: _weighted_profile(source, rung, weighting) for weighting in weightings}
        for choice, profile in (choices or {"": None}).items():
            suffix = f" ({choice})" if choice and (weightings or len(named) > 1) else ""
            with_profile = f'Store(path, Codec.on_rung(model, "{rung}", {profile!r}))'
            flag = with_profile if profile else f'Store.for_model(path, model, "{rung}")'
            found.append(Rate(rungs.label(rung) + suffix, flag, rungs.open_codec(source, rung, profile)))
    return found


def evaluate(source: Model, device: str, chosen: Sequence[Rate], plan: Plan, say: Callable[[str], None]) -> Report:
    with files.scratch_folder(files.cache_folder(), "eval-") as folder:
        return Evaluation(_Engine(source, device), chosen, folder, Progress(True), say).run(plan, _not_installed())


def _not_installed() -> list[str]:
    return [] if importlib.util.find_spec("hqq") else ["hqq"]


class _Engine:
    """The `Engine` of a checkpoint."""

    longer_limit = "Ask for a shorter --context."
    prefills_yardsticks = 0

    def __init__(self, source: Model, device: str) -> None:
        self._source, self._tokenizer, self._model = source, source.tokenizer, source.on(device)
        # On a CPU the predictions are made in fp32, because a 16-bit model's own rounding would add to the KL.
        self._judge = source.in_dtype(torch.float32) if self._model.device.type == "cpu" else self._model
        self.name, self.limit, self.notes = source.name, prefill.context_limit(self._model), list[str]()

    def tokenize(self, text: str) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return list(self._tokenizer(text, **options)["input_ids"])

    def tokenize_markup(self, markup: str, *, starts_prompt: bool) -> list[int]:
        """A chat template writes the first token itself."""
        return list(self._tokenizer(markup, add_special_tokens=False)["input_ids"])

    def start_tokens(self) -> list[int]:
        return [token for token in self._tokenizer("a")["input_ids"][:1] if token == self._tokenizer.bos_token_id]

    def render(self, messages: Sequence[dict[str, str]]) -> str | None:
        has_template = bool(self._tokenizer.chat_template)
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False)) if has_template else None

    def prefill(self, tokens: Sequence[int], after: KVCache | None = None) -> KVCache:
        """Past the threshold of a RoPE that depends on the length, the earlier rows no longer serve."""
        made = after.producer if after else None
        if not (after and made and made.same_as(self._source.info.producer(made.dtype, len(tokens)))):
            return prefill.prefill(self._model, tokens).to("cpu")
        cache = prefill.resumed_cache(after, device=self._model.device)
        with prefill.quick_products(self._model):
            for piece in self._pieces(tokens[len(after) :]):
                prefill.run(self._model, piece, cache)
        kv = KVCache.from_transformers(cache, tokens).to("cpu")
        kv.producer = made
        return kv

    def _pieces(self, tokens: Sequence[int]) -> Sequence[Tensor]:
        at_once = continuation.takes_several_tokens(self._model)
        return [torch.tensor(tokens)] if at_once else [torch.tensor([token]) for token in tokens]

    def _log_probabilities(self, kv: KVCache, tokens: Sequence[int]) -> Tensor:
        cache = prefill.resumed_cache(kv, dtype=self._judge.dtype, device=self._judge.device)
        return torch.cat([prefill.log_probabilities(self._judge, piece, cache) for piece in self._pieces(tokens)])

    def predictions(self, cache: KVCache, tokens: Sequence[int]) -> list[Prediction]:
        return [Prediction(each) for each in self._log_probabilities(cache, tokens).numpy()]

    def choices(self, cache: KVCache, tokens: Sequence[int], positions: Sequence[int]) -> Iterator[int]:
        """One pass gives them all."""
        chosen = self._log_probabilities(cache, tokens[:-1]).argmax(1)
        return (int(chosen[at - 1]) for at in positions)

    def size(self, cache: KVCache) -> Size:
        return Size(cache.numel(), cache.nbytes)

    def has_rows(self, cache: KVCache) -> bool:
        return bool(cache.attention)

    def save(self, store: Store, cache: KVCache) -> None:
        store.put(cache)

    def restore(self, store: Store, tokens: Sequence[int]) -> KVCache | None:
        found = store.get(tokens, dtype=self._model.dtype)
        return found if found and len(found) == len(tokens) else None

    def yardsticks(self) -> list[Yardstick[KVCache]]:
        found = [Yardstick("FP8", 8, _through_fp8)]
        for rung in _TURBOQUANT:
            codec = rungs.open_codec(self._source, rung)
            found.append(Yardstick(rungs.label(rung), codec.bits, functools.partial(_through_codec, codec)))
        for bits in () if _not_installed() else (2, 4):
            found.append(Yardstick(f"QuantizedCache {bits}", bits, functools.partial(_through_quantized_cache, bits)))
        return found


def _other_bytes(kv: KVCache) -> int:
    """Return the size of everything in a cache but its keys and values."""
    return kv.nbytes - sum(part.nbytes for part in (*kv.keys, *kv.values))


def _through_codec(codec: Codec, kv: KVCache) -> tuple[KVCache, int]:
    blob = codec.compress(kv)
    return codec.decompress(blob), len(blob)


def _through_fp8(kv: KVCache) -> tuple[KVCache, int]:
    def cast(part: Tensor) -> Tensor:
        scale = part.abs().amax().float().clamp(min=1e-6) / 448
        return (part / scale).to(torch.float8_e4m3fn).float() * scale

    keys, values = ([cast(part.float()) for part in parts] for parts in (kv.keys, kv.values))
    return kv.with_rows(keys, values), sum(part.numel() + 4 for part in (*keys, *values)) + _other_bytes(kv)


def _through_quantized_cache(bits: int, kv: KVCache) -> tuple[KVCache, int]:
    """Pass a cache through the layers of transformers' `QuantizedCache`."""
    from transformers.cache_utils import HQQQuantizedLayer

    keys, values, size = [], [], 0
    for k, v in zip(kv.keys, kv.values, strict=True):
        layer = HQQQuantizedLayer(nbits=bits)
        layer.update(k[None].contiguous(), v[None].contiguous())
        size += plain_layers.nbytes(vars(layer))
        k, v = layer.update(k[None, :, :1], v[None, :, :1])  # A further token makes it return the dequantised rows.
        keys.append(k[0, :, :-1])
        values.append(v[0, :, :-1])
    return kv.with_rows(keys, values), size + _other_bytes(kv)
