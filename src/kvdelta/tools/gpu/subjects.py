"""The models whose caches `kvdelta bench gpu` restores: one with random weights, or one that the user names."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvdelta.arrays import CPU, Device
from kvdelta.cache import KVCache
from kvdelta.codec import Codec, codec_for
from kvdelta.errors import UsageError
from kvdelta.fitting.calibration import fit_from_caches, fit_profile
from kvdelta.models.model import Model, load_model
from kvdelta.models.prefill import context_limit, run_fresh
from kvdelta.predictors.registry import FITS
from kvdelta.predictors.rung import Rung
from kvdelta.profiles import profile
from kvdelta.profiles.groups import groups_of
from kvdelta.profiles.profile import Profile
from kvdelta.tools import texts

Prefill = tuple[int, Callable[[], object]]  # How many layers a function computes, and that function.

_SIZES = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size"
_LLAMA_8B, _TINY = (4096, 14336, 32, 8, 16384), (16, 32, 1, 1, 64)  # The 8B's vocabulary is cut down.
_FITTED_LAYERS = 2  # Where layers need nothing of each other, the later ones are copies of these.
_CALIBRATION_TOKENS = 1100  # The fits are for timing, so the fewest tokens do.


class RandomModel:
    """Llama-3-8B's shape with random weights, which gives real times but not real sizes. A rehearsal's is tiny."""

    prefill_name, most_tokens = "prefill's arithmetic", 1 << 17

    def __init__(self, device: Device, tiny: bool) -> None:
        self.name = f"{'a tiny Llama' if tiny else 'Llama-3-8B'} with random weights"
        self._device, self._sizes = device, dict(zip(_SIZES, _TINY if tiny else _LLAMA_8B, strict=True))
        # A rung that decodes one layer after another is slow to fit, and its time grows with depth as a prefill's does,
        # so it gets only the layers that are built. The other rungs need them all to fill the device.
        self.layers, self._built = (3, 2) if tiny else (32, 4)
        self._profile = functools.cache(self._fit)

    @functools.cached_property
    def _network(self) -> Any:
        from transformers import AutoModelForCausalLM, LlamaConfig

        sizes = {**self._sizes, "num_hidden_layers": self._built, "max_position_embeddings": self.most_tokens}
        torch.manual_seed(0)
        with torch.device(self._device):
            return AutoModelForCausalLM.from_config(LlamaConfig.from_dict(sizes), dtype=torch.bfloat16).eval()

    def _run(self, length: int) -> KVCache:
        tokens = torch.randint(self._sizes["vocab_size"], (length,), generator=torch.Generator().manual_seed(length))
        return run_fresh(self._network, tokens)

    def prefill(self, length: int) -> Prefill:
        """Return one layer's matrix products and attention in bf16, without the rest of an engine's work."""
        hidden, inner, heads, kv_heads, _ = self._sizes.values()

        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=torch.bfloat16, device=self._device)

        shapes = (
            (hidden, hidden + 2 * kv_heads * hidden // heads),
            (hidden, hidden),
            (hidden, 2 * inner),
            (inner, hidden),
        )
        products = [(noise(length, inputs), noise(outputs, inputs)) for inputs, outputs in shapes]
        queries, keys, values = noise(3, 1, heads, length, hidden // heads)

        def compute() -> None:
            for x, weights in products:
                functional.linear(x, weights)
            functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)

        return 1, compute

    def cache(self, rung: Rung, length: int) -> KVCache:
        kv = self._run(length)
        if _is_layer_by_layer(rung):
            return kv
        return KVCache.from_layers(kv.ids, (kv.attention[source] for source in self._sources(rung)))

    def _sources(self, rung: Rung) -> list[int]:
        """Return which of the two fitted layers each layer is a copy of.

        `sequential` shares its bits unequally between them, so they take turns. To other rungs, the first is special.
        """
        return [at % 2 if rung.method.in_segments else min(at, 1) for at in range(self.layers)]

    def codec(self, rung: Rung) -> Codec:
        if not rung.fit:
            return Codec(rung.predictor, bits=rung.bits, quantiser=rung.quantiser)
        return codec_for(found := self._profile(rung), rung, None if found.info.from_caches else self._source)

    @functools.cached_property
    def _source(self) -> Model:
        return Model.wrap(self._network)

    def _fit(self, rung: Rung) -> Profile:
        """Fit a profile, on caches where that is possible, as a store on `auto` does."""
        assert rung.fit
        if not FITS[rung.fit].fits_on_caches:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*no usable tokenizer")
                return fit_profile(self._source, rung.fit, tokens=_CALIBRATION_TOKENS, helper=None, progress=False)
        kv, config = self._run(_CALIBRATION_TOKENS).to(CPU), copy.copy(self._network.config)
        if _is_layer_by_layer(rung):
            return fit_from_caches([kv], config, rung.fit)
        config.num_hidden_layers = _FITTED_LAYERS
        first = KVCache.from_layers(kv.ids, kv.attention[:_FITTED_LAYERS])
        return _deepened(fit_from_caches([first], config, rung.fit), self._sources(rung))


def _is_layer_by_layer(rung: Rung) -> bool:
    return not rung.method.in_segments and getattr(rung.method, "needs_earlier_layers", True)


def _deepened(fitted: Profile, sources: Sequence[int]) -> Profile:
    """Return a profile whose layers are copies of these layers of another, which numbers its tensors by group."""
    shape, tensors = fitted.info.shapes[0], fitted.tensors().all()
    groups = len(groups_of(shape))
    copied = {name: tensor for name, tensor in tensors.items() if not name.partition(".")[0].isdecimal()}
    for at, group in enumerate(groups * source + each for source in sources for each in range(groups)):
        own = {name.partition(".")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{group}.")}
        copied |= profile.prefixed(at, own)
    return profile.save(dataclasses.replace(fitted.info, shapes=(shape,) * len(sources)), copied)


class RealModel:
    """A checkpoint on the built-in text. A profile that it lacks is fitted and kept, as by any other command."""

    prefill_name = "bf16 prefill"

    def __init__(self, name: str, device: Device) -> None:
        self.name, self._source, self._device = name, Model(name), device
        self._source.info  # noqa: B018  A wrong name then fails before any step is run.

    @functools.cached_property
    def layers(self) -> int:
        return len(self.cache(Rung("fast"), 1).attention)

    @functools.cached_property
    def _network(self) -> Any:
        return load_model(self._source.name, torch.bfloat16).to(self._device)

    @functools.cached_property
    def _text(self) -> Tensor:
        return texts.read_tokens(self._source, None, context_limit(self._source.loaded))

    @property
    def most_tokens(self) -> int:
        return len(self._text)

    def _tokens(self, length: int) -> Tensor:
        if length > self.most_tokens:
            raise UsageError(
                f"The built-in text and the model's context allow {self.most_tokens:,} tokens. "
                "Ask for fewer with --tokens."
            )
        return self._text[:length]

    def prefill(self, length: int) -> Prefill:
        tokens = self._tokens(length)
        return self.layers, lambda: run_fresh(self._network, tokens)

    def cache(self, rung: Rung, length: int) -> KVCache:
        return run_fresh(self._network, self._tokens(length))

    def codec(self, rung: Rung) -> Codec:
        return Codec.on_rung(self._source, rung)
