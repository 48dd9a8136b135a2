"""Building the integer forward pass, layer by layer, with each product balanced for the activations that it meets."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP32, Array
from kvdelta.arrays.tensors import as_tensor
from kvdelta.errors import ModelError
from kvdelta.fitting import linalg
from kvdelta.fitting.rotary import halves
from kvdelta.fitting.sample import Sample
from kvdelta.io.progress import Progress
from kvdelta.kernels import tables
from kvdelta.kernels.interface import Kernels, hadamard_size, padded
from kvdelta.kernels.reference import rows
from kvdelta.models import prefill
from kvdelta.models.model import Model
from kvdelta.predictors.integer_llama import Context, DecoderLayer, Map, float_weights, quantize_product, read_product
from kvdelta.profiles import derived
from kvdelta.profiles.architectures import ARCHITECTURES
from kvdelta.profiles.embedding import embedding_tables
from kvdelta.profiles.profile import Network, Tensors, prefixed

_BALANCING_WINDOWS = 8  # About how many of the sample's windows the activations are measured on.


def _balance(first: Array, second: Array) -> Array:
    """Return the gain that gives two factors of a product the same spread in each channel, with the first near 1."""
    first, second = (x.clip(min=1e-3 * float(x.mean()) + 1e-12) for x in (first, second))
    gain: Array = np.sqrt(second / first)
    return gain / float((first * gain).mean())


def _variance_and_mean(x: Array, axis: int) -> tuple[Array, Array]:
    centre = linalg.mean(x, axis)
    return x.var(axis, ddof=1, mean=np.expand_dims(centre, axis)), centre


class NetworkBuilder:
    """Quantises a model while it runs the sample through it. Call `open` and then `advance` for each layer.

    `hidden` is the integer pass's hidden state for the whole sample.
    """

    def __init__(self, kernels: Kernels, model: Model, sample: Sample) -> None:
        self._model = loaded = model.loaded
        config = loaded.config
        self._kernels, self._sample = kernels, sample
        self._layers = loaded.get_decoder().layers[: config.num_hidden_layers]
        cache = prefill.new_cache(loaded)
        prefill.run(
            loaded, as_tensor(sample.tokens[:1]), cache
        )  # This returns a dynamic RoPE to its short frequencies.
        rope, head_dim = loaded.get_decoder().rotary_emb, self._layers[0].self_attn.head_dim
        if config.hidden_act != "silu" or 2 * len(rope.inv_freq) != head_dim:
            raise ModelError(
                f"{model.name} lacks SiLU or a full RoPE, which the integer pass needs. "
                "`linear` and `static` work for it."
            )
        embedding, self._architecture = embedding_tables(loaded), ARCHITECTURES[config.model_type]
        rotated = [self._architecture.rotates(config, index) for index in range(len(self._layers))]
        self.pairings = [halves(head_dim // 2) if each else None for each in rotated]
        self.network = Network(
            model.info,
            config.hidden_size,
            config.intermediate_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            head_dim,
            tuple(
                layer.get_max_length() if sliding else 0
                for layer, sliding in zip(cache.layers, cache.is_sliding, strict=True)
            ),
            float(config.rms_norm_eps),
            float(rope.attention_scaling),
            derived.save(embedding),
            weights="",
            unrotated=tuple(index for index, each in enumerate(rotated) if not each),
        )
        self.frequencies = arrays.of(rope.inv_freq.cpu().float()).copy()
        self.hidden = embedding["tokens"][sample.tokens].astype(FP32)
        self.cos, self.sin = tables.cos_sin(sample.positions, self.frequencies, sample.dtype)
        self._floats, self._weights = {"frequencies": self.frequencies}, dict[str, Array]()
        self._balancing_windows = sample.windows[:: max(len(sample.windows) // _BALANCING_WINDOWS, 1)]
        self._typical = np.concatenate([sample.typical[window] for window in self._balancing_windows])

    def open(self, index: int) -> Array:
        """Start a layer: quantise its keys' and values' product, and return their prediction."""
        self._index, self._products = index, dict[str, Map]()
        for name, path in self._architecture.head_norms.items():
            gain = self._layers[index].get_submodule(path).weight
            self._floats[f"{index}.{name}"] = arrays.of(gain.cpu().float()).copy()
        self._decoder = DecoderLayer(
            self._kernels, self.network, index, Tensors(self._floats).under(index), self._products
        )
        self._add_product("kv", self._normalised(self._gather(lambda window: self.hidden[window])))
        return self._decoder.keys_values(self.hidden)

    def advance(self, context: Context) -> None:
        """Quantise and run the rest of the open layer, attending to `context`: the whole sample's keys and values."""
        decoder, state = self._decoder, self._gather(lambda window: self.hidden[window])

        def arguments(window: slice) -> tuple[Array, Array, Context, int, int]:
            keys, values = (np.ascontiguousarray(part[:, window]) for part in context)
            return self.cos[window], self.sin[window], (keys, values), 0, decoder.window

        self._add_product("q", self._normalised(state))
        self._balance_heads(decoder.queries(state), context[0])
        attended = self._gather(lambda window: decoder.attend(decoder.queries(self.hidden[window]), *arguments(window)))
        self._add_product("o", attended)(attended, into=state)
        gate_up = self._add_product("gate_up", self._normalised(state))
        self._add_product("down", gate_up(state, epsilon=self.network.epsilon))
        for window in self._sample.windows:
            decoder.advance(self.hidden[window], *arguments(window))

    def open_loop(self) -> Iterator[Array]:
        """Build every layer, attending to the pass's own rows. Yield the state before each layer and after the last."""
        for index in range(len(self._layers)):
            predicted = self.open(index)
            yield self.hidden
            self.advance(self._decoder.split_heads(predicted, self.cos, self.sin))
        yield self.hidden

    def build_language_model(self, track: Progress) -> DecoderLayer:
        """Build every layer by `open_loop`, add the output head, and return the last layer, which holds it."""
        steps = track(range(len(self._layers) + 1), "Calibrating: building the integer pass")
        for _ in zip(steps, self.open_loop(), strict=False):
            pass
        self.network = dataclasses.replace(self.network, head=True)
        self._add_product("head", self._normalised(self._gather(lambda window: self.hidden[window])))
        return self._decoder

    def finish(self) -> tuple[Network, dict[str, Array]]:
        """Cache the int8 weights, and return the network with the float tensors that its profile holds."""
        return dataclasses.replace(self.network, weights=derived.save(self._weights)), prefixed("network", self._floats)

    def _gather(self, rows_of: Callable[[slice], Array]) -> Array:
        """Join the rows that `rows_of` gives for each of the balancing windows."""
        return np.concatenate([rows_of(window) for window in self._balancing_windows])

    def _normalised(self, x: Array) -> Array:
        normalised: Array = x / self._kernels.rms(x, self.network.epsilon)[:, None]
        return normalised

    def _add_product(self, product: str, activations: Array) -> Map:
        """Quantise one of the open layer's products, balanced for inputs like these, and return it."""
        weights, bias, norm = float_weights(self._model, self._index, product)
        activations = activations[self._typical]
        # Rows have scales of their own, so the few with massive activations must not set every row's gains.
        size = np.linalg.norm(activations, axis=1, keepdims=True)
        activations *= (4 * np.median(size) / size.clip(min=1e-12)).clip(max=1)
        variance, centre = _variance_and_mean(activations, 0)
        gain = _balance(np.sqrt(variance), np.sqrt(np.einsum("ij,ij->j", weights, weights)) * np.abs(norm))
        gain = np.pad(gain, (0, padded(len(gain)) - len(gain)), constant_values=1)
        prefix = f"{self._index}.{product}"
        self._floats |= prefixed(
            prefix, {"centre": rows.pad(centre), "gain": gain, "bias": bias + weights @ (centre * norm)}
        )
        self._weights |= prefixed(prefix, quantize_product(self._kernels, product, weights, norm, gain))
        own = Tensors(self._floats).under(self._index), Tensors(self._weights).under(self._index)
        self._products[product] = read_product(self._kernels, self.network, *own, product)
        return self._products[product]

    def _balance_heads(self, queries: Array, keys: Array) -> None:
        """Choose the gains that balance queries against keys.

        Attention ignores what all keys share, so their mean is removed. RoPE mixes the two channels of a pair, so both
        get one gain.
        """
        network = self.network
        variance, centre = _variance_and_mean(keys[:, self._sample.typical], 1)
        energy = linalg.mean(np.square(queries[self._typical])).reshape(network.kv_heads, -1, network.head_dim).mean(1)
        key_size, query_size = (np.sqrt(x + np.roll(x, network.head_dim // 2, 1)) for x in (variance, energy))
        gain = _balance(key_size, query_size)
        temperature = math.log2(math.e) * self._decoder.amplitude * self._layers[self._index].self_attn.scaling
        gains = {
            "key_centre": centre,
            "key_gain": gain,
            "query_gain": temperature / hadamard_size(network.head_dim) / gain,
        }
        self._floats |= prefixed(self._index, {name: rows.pad(x) for name, x in gains.items()})
