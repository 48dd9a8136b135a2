"""The `draft` predictor, which runs the model's own checkpoint in int8 and codes the cache around its output.

This is speculative KV coding (Finn, 2026), with three additions: attention reads the true rows just decoded, each
block's residual predicts the next blocks', and a layer's residual corrects the hidden state.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.fitting import regression, rotary
from kvdelta.fitting.job import Calibration, Fit
from kvdelta.fitting.network import NetworkBuilder
from kvdelta.fitting.sample import Sample
from kvdelta.fitting.spread import TAIL, SpreadFitter
from kvdelta.format import limits
from kvdelta.format.frame import SINKS, Prediction
from kvdelta.io.progress import Progress
from kvdelta.kernels import tables
from kvdelta.kernels.interface import Coder, Kernels, Product, hadamard_size
from kvdelta.kernels.reference.rows import clean
from kvdelta.models.model import Model, ModelFinder
from kvdelta.predictors.base import Fitted, Predictor, SpanCoder
from kvdelta.predictors.span import Expectation, Span
from kvdelta.profiles.language import read_llama
from kvdelta.profiles.llama import Context, check_shapes
from kvdelta.profiles.parts import Rotary, independent_model, read_layer_model, read_matrix
from kvdelta.profiles.profile import Profile, Tensors, malformed, prefixed

_COARSE_GAINS = (-2, -1, 0, 1, 2, 4, 6)


@dataclass(frozen=True)
class _Layer:
    coder: Coder
    spread: Tensor
    correction: Product | None
    # An FP8 residual is mostly rounding noise, so nothing is learnt from it: no regression, levels or correction.
    coarse_coder: Coder
    coarse_spread: Tensor


def correct(kernels: Kernels, hidden: Tensor, correction: Product, residual: Tensor, epsilon: float) -> None:
    """Add to `hidden` the error that a layer's residual reveals in it.

    Keys and values come from the normalised hidden state, so the correction is scaled back up by the state's RMS.
    """
    hidden.add_(correction(residual).mul_(kernels.rms(hidden, epsilon)[:, None]))


class _Rows:
    """The rows that attention reads: the cache's own, and the draft's guesses for those that a window has dropped."""

    def __init__(self, cache: KVCache, layer: int) -> None:
        self._cache, self._layer, self.first = cache, layer, cache.first(layer)
        heads, head_dim = (shape := cache.attention[layer].shape).key_heads, shape.key_dim
        self._guesses = torch.empty(2, heads, self.first, head_dim, dtype=torch.bfloat16, device=cache.device)

    def guess(self, start: int, context: Context) -> None:
        for guesses, part in zip(self._guesses, context, strict=True):
            guesses[:, start : start + part.shape[1]] = clean(part[:, : self.first - start])

    def gather(self, ranges: list[tuple[int, int]]) -> Context:
        cache, layer = self._cache, self._layer
        gathered = []
        for index, name in enumerate(cache.attention[layer].pair_names):
            pieces, scale = [], cache.attention[layer].scales.get(name)
            for start, stop in ranges:
                held = cache.attention[layer].readable(*cache.rows(layer, start, stop))[index].float()
                pieces += [
                    self._guesses[index, :, start:stop].float(),
                    held if scale is None else held * scale.to(held.device)[:, None, None],
                ]
            pieces = [piece for piece in pieces if piece.shape[1]]
            gathered.append(torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0].contiguous())
        return gathered[0], gathered[1]


class Draft(Fitted, Predictor):
    name, count = "draft", "window"
    needs_tokens = needs_rows = on_gpu = runs_llama = True

    @classmethod
    def fit(cls, job: Calibration) -> Fit:
        """Fit layer by layer, each on the hidden states of the integer pass as the earlier layers corrected them."""
        return _fit(job.kernels, job.model, job.sample(with_hidden=True), job.track)

    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None:
        self._llama = read_llama(kernels, profile, find_model, with_head=False)
        info, network, tensors = profile.info, self._llama.network, profile.tensors(kernels.device)
        check_shapes(network, info.shapes)
        self._kernels, self._rotary = kernels, Rotary.read(tensors.under("rope"))
        if len(self._rotary.frequencies) != network.head_dim // 2:
            raise malformed("its RoPE does not fit its network")
        self._layers: list[_Layer] = []
        for index, shape in enumerate(info.shapes):
            mine = tensors.under(index)
            history = self._layers[-1].coder.model.blocks if index else 0
            model = read_layer_model(mine, shape, history, len(self._rotary.columns), info.tail)
            width, correction = len(model.channels), None
            if index + 1 < len(info.shapes):
                stored = mine.under("correction")
                correction = kernels.product(read_matrix(stored, stored, width, network.hidden, hadamard_size(width)))
            coarse = kernels.coder(independent_model(model.channels, model.rotation, info.tail))
            self._layers.append(
                _Layer(
                    kernels.coder(model),
                    mine.get("spread", width),
                    correction,
                    coarse,
                    mine.get("coarse_spread", width),
                )
            )

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        dropped = sum(cache.first(layer) * shape.channels for layer, shape in enumerate(cache.shapes))
        limits.check_memory("Guessing the rows that this cache's windows have dropped", 2 * dropped)
        rows = [_Rows(cache, layer) for layer in range(len(self._layers))]
        return functools.partial(self._code, self._rotary.scaled(prediction.stretch), prediction.window, rows)

    def _code(self, rotary: Rotary, window: int | None, context: list[_Rows], span: Span) -> Iterator[None]:
        network, dtype, positions = self._llama.network, span.cache.dtype, span.positions
        rope = rotary.for_coder(positions, dtype)
        cos, sin = tables.cos_sin(positions, rotary.frequencies, dtype)
        hidden = self._llama.embed(span.tokens, positions)
        for index, (block, layer, rows) in enumerate(zip(self._llama.blocks, self._layers, context, strict=True)):
            predicted = block.keys_values(hidden)
            mean = predicted.index_select(1, layer.coder.model.channels.clamp(min=0))
            if dtype.itemsize == 1:
                span.code(index, Expectation(layer.coarse_coder, mean, layer.coarse_spread, *rope, _COARSE_GAINS))
            else:
                residual = span.code(index, Expectation(layer.coder, mean, layer.spread, *rope))
                if layer.correction:
                    correct(self._kernels, hidden, layer.correction, residual, network.epsilon)
            yield
            if block is self._llama.blocks[-1]:
                break
            if span.start < rows.first:
                rows.guess(span.start, block.split_heads(predicted, cos, sin))
            sinks, reach = (SINKS, window) if window and window < block.window else (0, block.window)
            recent = max(span.start - reach + 1, 0)
            ranges = [(0, sinks), (recent, span.stop)] if recent > sinks else [(0, span.stop)]
            block.advance(hidden, cos, sin, rows.gather(ranges), sinks, reach)


def _fit_correction(
    kernels: Kernels, sample: Sample, layer: int, hidden: Tensor, residual: Tensor, epsilon: float
) -> dict[str, Tensor]:
    """Fit the map from a layer's residual to the error in its hidden state, and apply it."""
    error = (sample.hidden(layer) - hidden) / kernels.rms(hidden, epsilon)[:, None]
    weight = regression.robust_weights(residual, sample.training)
    inputs, hadamard = regression.standardise(residual, weight), hadamard_size(residual.shape[1])
    covariance = regression.moment(inputs.z, inputs.z, weight)
    weights = regression.ridge_fit(inputs.z, error, weight, sample.held_out, covariance)
    tensors = regression.quantize_map(kernels, inputs, weights, weight @ error, hadamard, covariance)
    matrix = read_matrix(Tensors(tensors), Tensors(tensors), residual.shape[1], hidden.shape[1], hadamard)
    correct(kernels, hidden, kernels.product(matrix), residual, epsilon)
    return prefixed("correction", tensors)


def _fit(kernels: Kernels, model: Model, sample: Sample, track: Progress) -> Fit:
    builder, layers = NetworkBuilder(kernels, model, sample), len(sample.shapes)
    fitter = SpreadFitter(kernels, sample, *rotary.arrange(builder.frequencies, builder.pairings, sample.shapes), TAIL)
    tensors = fitter.rotary.tensors()
    for layer in track(range(layers), "Calibrating: fitting the draft"):
        mean = builder.open(layer).index_select(1, fitter.orders[layer].channels.clamp(min=0))
        residual = fitter.residual(layer, mean)
        fitted = fitter.fit(layer, mean, residual)
        fitted["coarse_spread"] = fitter.spread(residual, sample.typical.float())
        if layer + 1 < layers:
            fitted |= _fit_correction(kernels, sample, layer, builder.hidden, residual, builder.network.epsilon)
            keys, values = sample.elements(layer)
            builder.advance((keys.float(), values.float()))
        tensors |= prefixed(layer, fitted)
    network, floats = builder.finish()
    return Fit(sample, tensors | floats, TAIL, network=network)
