"""The integer forward pass of the Llama family, whose members `profiles.architectures` lists.

It runs a model in int8 through the kernels, so it gives the same bits on every machine. The `draft`, `small-model`,
`next-token` and `replay` rungs are built on it. A profile holds the pass's small float tensors, and the int8 weights
are derived from the model.
"""

from typing import Any

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP32, Array
from kvdelta.cache import Shape
from kvdelta.errors import ModelError
from kvdelta.format import limits
from kvdelta.kernels import host
from kvdelta.kernels.fine import FineProduct, quantize_remainder
from kvdelta.kernels.interface import PANEL, HeadGains, Kernels, Product, hadamard_size, padded
from kvdelta.kernels.reference import rows
from kvdelta.predictors.base import ModelFinder
from kvdelta.profiles import derived
from kvdelta.profiles.architectures import PRODUCT_SOURCES
from kvdelta.profiles.embedding import EmbeddingTables
from kvdelta.profiles.parts import read_matrix
from kvdelta.profiles.profile import Network, Profile, Tensors, malformed, prefixed

# The product that is computed at higher precision. Its rounding error goes straight into the coded residual, where it
# would outweigh that of all the other products.
_FINE = "kv"

Map = Product | FineProduct
Context = tuple[Array, Array]  # Keys and values, float32 [kv_heads, length, head_dim].


def check_shapes(network: Network, shapes: tuple[Shape, ...]) -> None:
    if shapes != (Shape(*[network.kv_heads, network.head_dim] * 2),) * len(network.windows):
        raise malformed("its network does not match its layers")


def float_weights(model: Any, index: int, product: str) -> tuple[Array, Array, Array]:
    """Return a product's weights and bias, with their rows padded, and the gain of the norm on its inputs."""
    if product == "head":
        modules, norm = [model.get_output_embeddings()], model.get_decoder().norm
    else:
        layer, source = model.get_decoder().layers[index], PRODUCT_SOURCES[product]
        modules = [layer.get_submodule(path) for path in source.linears]
        norm = layer.get_submodule(source.norm) if source.norm else None
    if modules[0] is None:
        raise ModelError("This predictor needs the model's output head. Load it with AutoModelForCausalLM.")
    if any(m.weight.dtype.itemsize < 2 or m.weight.shape != (m.out_features, m.in_features) for m in modules):
        raise ModelError("The integer forward pass needs unquantised weights. Use the original model, or `linear`.")

    def floats(tensor: Any) -> Array:
        return arrays.of(tensor.detach().cpu().float())

    def join(parts: list[Array]) -> Array:
        if product == "gate_up":  # The kernels take the gate's and the up projection's rows alternately, in eights.
            eights = [arrays.padded_with_zeros(x, 0, after=-len(x) % 8).reshape(-1, 8, x.shape[1]) for x in parts]
            return np.stack(eights, 1).reshape(-1, parts[0].shape[1])
        return arrays.padded_with_zeros(np.concatenate(parts), 0, after=-sum(map(len, parts)) % PANEL)

    weights = join([floats(m.weight) for m in modules])
    bias = join([(np.zeros(m.out_features, FP32) if m.bias is None else floats(m.bias))[:, None] for m in modules])
    return weights, bias[:, 0], np.ones_like(weights[0]) if norm is None else floats(norm.weight)


def quantize_product(kernels: Kernels, product: str, weights: Array, norm: Array, gain: Array) -> dict[str, Array]:
    """Quantise a product's weights, with the norm's gain folded in.

    They are divided by the activations' `gain` and given the same Hadamard transform, so that both cancel out.
    """
    source = weights, rows.pad(norm) / gain, hadamard_size(len(gain))
    whole, scale = kernels.quantize(*source)
    tensors = {"weights": whole, "scale": scale}
    if product == _FINE:
        tensors["remainder"], tensors["remainder_scale"] = quantize_remainder(kernels, *source, whole, scale)
    return tensors


def _layer_products(network: Network, index: int) -> tuple[str, ...]:
    if index < len(network.windows) - 1:
        return tuple(PRODUCT_SOURCES)
    return (*PRODUCT_SOURCES, "head") if network.head else ("kv",)  # Only the head reads the last layer's output.


def _derive(kernels: Kernels, network: Network, floats: Tensors, model: Any) -> dict[str, Array]:
    """Quantise all of a float model's weights, as calibration did."""
    if len(network.windows) > len(getattr(model.get_decoder(), "layers", ())):
        raise malformed("its network has layers that the model lacks")
    tensors: dict[str, Array] = {}
    for index in range(len(network.windows)):
        for product in _layer_products(network, index):
            weights, _, norm = float_weights(model, index, product)
            gain = arrays.to_host(floats.under(index).under(product).get("gain", padded(len(norm))))
            tensors |= prefixed(f"{index}.{product}", quantize_product(kernels, product, weights, norm, gain))
    return tensors


def read_product(kernels: Kernels, network: Network, floats: Tensors, weights: Tensors, product: str) -> Map:
    queries = network.heads * network.head_dim
    inputs, outputs = {
        "kv": (network.hidden, 2 * network.kv_heads * network.head_dim),
        "q": (network.hidden, queries),
        "o": (queries, network.hidden),
        "gate_up": (network.hidden, network.intermediate),
        "down": (network.intermediate, network.hidden),
        "head": (network.hidden, network.model.vocabulary),
    }[product]
    floats, weights = floats.under(product), weights.under(product)
    matrix = read_matrix(floats, inputs, outputs, hadamard_size(inputs), weights=weights, gated=product == "gate_up")
    if product != _FINE:
        return kernels.product(matrix)
    remainder = weights.get("remainder", *matrix.weights.shape, dtype=np.int8)
    return FineProduct(kernels, matrix, remainder, weights.get("remainder_scale", len(remainder)))


class DecoderLayer:
    """One decoder layer. `products` may be filled in as they are needed, which is how calibration builds a layer."""

    def __init__(
        self, kernels: Kernels, network: Network, index: int, floats: Tensors, products: dict[str, Map]
    ) -> None:
        self._kernels, self._network, self._floats, self._products = kernels, network, floats, products
        self.window = min(network.windows[index] or limits.MAX_TOKENS, limits.MAX_TOKENS)
        self.rotates = index not in network.unrotated
        self.amplitude = network.amplitude if self.rotates else 1.0

    def keys_values(self, hidden: Array) -> Array:
        """Return the keys before RoPE and the values, side by side: [tokens, 2 * kv_heads * head_dim]."""
        both = self._products["kv"](hidden, epsilon=self._network.epsilon)
        keys = both[:, : both.shape[1] // 2]
        if "key_norm" in self._floats:
            keys[...] = self._head_norm(keys, "key_norm")
        if self.amplitude != 1.0:
            keys *= self.amplitude
        return both

    def split_heads(self, keys_values: Array, cos: Array, sin: Array) -> Context:
        """Return the output of `keys_values` as a cache would hold it: by head, and with the keys rotated."""
        shape = len(keys_values), 2, self._network.kv_heads, self._network.head_dim
        keys, values = keys_values.reshape(shape).transpose(1, 2, 0, 3)
        return arrays.contiguous(rows.rotate(keys, *self._rotation(cos, sin))), arrays.contiguous(values)

    def queries(self, hidden: Array) -> Array:
        queries = self._products["q"](hidden, epsilon=self._network.epsilon)
        return self._head_norm(queries, "query_norm") if "query_norm" in self._floats else queries

    def attend(self, queries: Array, cos: Array, sin: Array, context: Context, sinks: int, window: int) -> Array:
        shape = self._network.kv_heads, padded(self._network.head_dim)
        gains = HeadGains(*(self._floats.get(name, *shape) for name in ("key_centre", "key_gain", "query_gain")))
        return self._kernels.attend(queries, *self._rotation(cos, sin), *context, gains, sinks, window)

    def advance(self, hidden: Array, cos: Array, sin: Array, context: Context, sinks: int, window: int) -> None:
        """Run the rest of the layer on `hidden`, in place, attending to `context`."""
        self.finish(hidden, self.attend(self.queries(hidden), cos, sin, context, sinks, window))

    def logits(self, hidden: Array) -> Array:
        """Return the logits for this layer's output. Only the last layer of a network with a head can."""
        return self._products["head"](hidden, epsilon=self._network.epsilon)

    def finish(self, hidden: Array, attended: Array) -> None:
        """Add the layer's attention and then its MLP to `hidden`."""
        self._products["o"](attended, into=hidden)
        self._products["down"](self._products["gate_up"](hidden, epsilon=self._network.epsilon), into=hidden)

    def _rotation(self, cos: Array, sin: Array) -> tuple[Array, Array]:
        return (cos, sin) if self.rotates else (np.ones_like(cos), np.zeros_like(sin))

    def _head_norm(self, x: Array, name: str) -> Array:
        heads = x.reshape(-1, self._network.head_dim)
        normal = heads / self._kernels.rms(heads, self._network.epsilon)[:, None]
        gain = self._floats.get(name, self._network.head_dim)
        return (normal * gain).reshape(len(x), -1)


class IntegerLlama:
    """The network that a profile describes. The float model is loaded only if the int8 weights are not cached."""

    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder, *, with_head: bool) -> None:
        network = profile.info.network
        if not network or network.head != with_head or network.model.vocabulary < profile.info.model.vocabulary:
            raise malformed("it has no network for its vocabulary")
        layers = len(network.windows)
        sizes = network.hidden, network.intermediate, network.heads, network.kv_heads, network.head_dim, layers
        if min(sizes) < 1 or network.heads % network.kv_heads or network.head_dim % 2 or min(network.windows) < 0:
            raise malformed("its network is impossible")

        def load_model() -> Any:
            return find_model(network.model).loaded

        floats = profile.tensors(kernels.device).under("network")
        self.network = network
        self.frequencies = floats.get("frequencies", network.head_dim // 2)
        self.embed = EmbeddingTables(network.embedding, network.model.vocabulary, load_model, kernels.device)
        if self.embed.width != network.hidden:
            raise malformed("its embedding does not fit its network")
        weights = derived.load(
            network.weights, lambda: _derive(host(kernels), network, floats, load_model()), kernels.device
        )
        self.layers = []
        for index in range(layers):
            products = {
                name: read_product(kernels, network, floats.under(index), weights.under(index), name)
                for name in _layer_products(network, index)
            }
            self.layers.append(DecoderLayer(kernels, network, index, floats.under(index), products))
