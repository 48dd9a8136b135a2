"""The `draft` predictor, which runs the model itself in int8 and codes the cache around its output.

This is speculative KV coding (Finn, 2026), with three additions: attention reads the true rows just decoded, each
block's residual predicts the next blocks', and a layer's residual corrects the hidden state.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import BF16, FP32, Array
from kvdelta.cache import KVCache
from kvdelta.format import limits
from kvdelta.format.frame import SINKS, Prediction
from kvdelta.kernels import tables
from kvdelta.kernels.interface import Coder, Kernels, Product, hadamard_size
from kvdelta.kernels.reference.rows import clean
from kvdelta.predictors.base import Fitted, ModelFinder, Predictor, SpanCoder
from kvdelta.predictors.integer_llama import Context, IntegerLlama, check_shapes
from kvdelta.predictors.span import Expectation, Span
from kvdelta.profiles.parts import Rotary, independent_model, read_layer_model, read_matrix
from kvdelta.profiles.profile import Profile, malformed

_COARSE_GAINS = (-2, -1, 0, 1, 2, 4, 6)  # The powers of two that the encoder tries on an FP8 chunk's spread.


@dataclass(frozen=True)
class _Layer:
    coder: Coder
    spread: Array
    correction: Product | None  # From the layer's residual to the error in the hidden state.
    # An FP8 residual is mostly rounding noise, so nothing is learnt from it: no regression, levels or correction.
    coarse_coder: Coder
    coarse_spread: Array


def correct(kernels: Kernels, hidden: Array, correction: Product, residual: Array, epsilon: float) -> None:
    """Add to `hidden` the error that a layer's residual reveals in it.

    Keys and values come from the normalised hidden state, so the correction is scaled back up by the state's RMS.
    """
    error = correction(residual)
    error *= kernels.rms(hidden, epsilon)[:, None]
    hidden += error


class _AttendedRows:
    """The rows that one layer's attention reads: the cache's own, and guesses for those that a window has dropped."""

    def __init__(self, cache: KVCache, layer: int) -> None:
        self._cache, self._layer, self.first = cache, layer, cache.first(layer)
        heads, head_dim = cache.attention[layer].shape.key_heads, cache.attention[layer].shape.key_dim
        self._guesses = arrays.empty((2, heads, self.first, head_dim), BF16, cache.array_device)

    def guess(self, start: int, context: Context) -> None:
        """Keep the draft's own keys and values, from position `start` on, wherever the cache has no row."""
        for guesses, part in zip(self._guesses, context, strict=True):
            guesses[:, start : start + part.shape[1]] = clean(part[:, : self.first - start]).astype(BF16)

    def gather(self, ranges: list[tuple[int, int]]) -> Context:
        """Return the keys and values at these ranges of positions, joined, as float32."""
        cache, layer = self._cache, self._layer
        gathered = []
        for index, name in enumerate(cache.attention[layer].pair_names):
            pieces, scale = [], cache.attention[layer].scales.get(name)
            for start, stop in ranges:
                held = cache.attention[layer].readable(*cache.rows(layer, start, stop))[index].astype(FP32)
                pieces += [
                    self._guesses[index, :, start:stop].astype(FP32),
                    held if scale is None else held * arrays.to_device(scale, held.device)[:, None, None],
                ]
            pieces = [piece for piece in pieces if piece.shape[1]]
            gathered.append(arrays.contiguous(np.concatenate(pieces, 1) if len(pieces) > 1 else pieces[0]))
        return gathered[0], gathered[1]


class Draft(Fitted, Predictor):
    name = "draft"
    suffix_means = "window"
    needs_tokens = needs_rows = on_gpu = True

    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None:
        self._llama = IntegerLlama(kernels, profile, find_model, with_head=False)
        info, network, tensors = profile.info, self._llama.network, profile.tensors(kernels.device)
        check_shapes(network, info.shapes)
        self._kernels, self._rotary = kernels, Rotary.read(tensors.under("rope"))
        if len(self._rotary.frequencies) != network.head_dim // 2:
            raise malformed("its RoPE does not fit its network")
        self._layers: list[_Layer] = []
        for index, shape in enumerate(info.shapes):
            own = tensors.under(index)
            history = self._layers[-1].coder.model.blocks if index else 0
            model = read_layer_model(own, shape, history, len(self._rotary.columns), info.tail)
            width, correction = len(model.channels), None
            if index + 1 < len(info.shapes):
                stored = own.under("correction")
                correction = kernels.product(read_matrix(stored, width, network.hidden, hadamard_size(width)))
            coarse = kernels.coder(independent_model(model.channels, model.rotation, info.tail))
            spread, coarse_spread = own.get("spread", width), own.get("coarse_spread", width)
            self._layers.append(_Layer(kernels.coder(model), spread, correction, coarse, coarse_spread))

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        dropped = sum(cache.first(layer) * shape.channels for layer, shape in enumerate(cache.shapes))
        limits.check_memory("Guessing the rows that this cache's windows have dropped", 2 * dropped)
        rows = [_AttendedRows(cache, layer) for layer in range(len(self._layers))]
        return functools.partial(self._code, self._rotary.scaled(prediction.stretch), prediction.window, rows)

    def _code(self, rotary: Rotary, window: int | None, context: list[_AttendedRows], span: Span) -> Iterator[None]:
        network, dtype, positions = self._llama.network, span.cache.array_dtype, span.positions
        rope = rotary.for_coder(positions, dtype)
        cos, sin = tables.cos_sin(positions, rotary.frequencies, dtype)
        hidden = self._llama.embed(span.tokens, positions)
        for index, (decoder, layer, rows) in enumerate(zip(self._llama.layers, self._layers, context, strict=True)):
            predicted = decoder.keys_values(hidden)
            mean = np.take(predicted, layer.coder.model.channels.clip(min=0), 1)
            if dtype.itemsize == 1:
                span.code(index, Expectation(layer.coarse_coder, mean, layer.coarse_spread, *rope, _COARSE_GAINS))
            else:
                residual = span.code(index, Expectation(layer.coder, mean, layer.spread, *rope))
                if layer.correction:
                    correct(self._kernels, hidden, layer.correction, residual, network.epsilon)
            yield
            if decoder is self._llama.layers[-1]:
                break
            if span.start < rows.first:
                rows.guess(span.start, decoder.split_heads(predicted, cos, sin))
            # The rung's window, if it is narrower than the layer's own, is read together with the sinks.
            sinks, reach = (SINKS, window) if window and window < decoder.window else (0, decoder.window)
            recent = max(span.start - reach + 1, 0)
            ranges = [(0, sinks), (recent, span.stop)] if recent > sinks else [(0, span.stop)]
            decoder.advance(hidden, cos, sin, rows.gather(ranges), sinks, reach)
