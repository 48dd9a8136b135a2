"""The `layerwise` predictor, which codes each layer on its own, in independent groups of channels.

A channel is predicted only from its group's earlier blocks, so the cost of a value does not grow with the model's
width. Layers can be decoded in any order, and a fit needs only each group's mean and covariance.
"""

import copy
import functools
from collections.abc import Iterable, Iterator
from typing import ClassVar

from kvdelta.arrays import Array
from kvdelta.cache import KVCache, Shape
from kvdelta.format.frame import Prediction
from kvdelta.kernels.interface import Kernels
from kvdelta.kernels.tasks import Task
from kvdelta.predictors.base import Fitted, ModelFinder, Predictor, SpanCoder
from kvdelta.predictors.lossy.adaptive import Adaptive
from kvdelta.predictors.lossy.base import Quantiser
from kvdelta.predictors.lossy.fixed import Fixed
from kvdelta.predictors.lossy.transform import Transform
from kvdelta.predictors.span import Span, grouped_rows
from kvdelta.predictors.standalone import StandaloneLayer
from kvdelta.predictors.static import Static
from kvdelta.profiles.groups import groups_of
from kvdelta.profiles.parts import Rotary, fitted_layers, read_layer_model
from kvdelta.profiles.profile import Profile


def _grouped(layers: Iterable[int], cache: KVCache) -> KVCache:
    """Return a view of the cache in which each group of these layers is a layer of its own."""
    view = copy.copy(cache)
    view.array_layers = [rows for layer in layers for rows in grouped_rows(cache.attention[layer])]
    return view


class Layerwise(Fitted, Predictor):
    name = "layerwise"
    lossy_fit = "layerwise-lossy"
    on_gpu = fits_on_caches = True
    needs_earlier_layers = False
    quantisers: ClassVar[tuple[type[Quantiser], ...]] = (Fixed, Adaptive, Transform)
    lossy_successor = "sequential"

    @classmethod
    def coded_shapes(cls, shapes: tuple[Shape, ...]) -> tuple[Shape, ...]:
        return tuple(group.shape for shape in shapes for group in groups_of(shape))

    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None:
        info, tensors = profile.info, profile.tensors(kernels.device)
        self._static, self._rotary = Static(kernels), Rotary.read(tensors.under("rope"))
        self._groups: list[StandaloneLayer] = []
        self._layers: dict[int, range] = {}  # For each fitted layer, the indices of its groups.
        for layer in fitted_layers(tensors, len(info.shapes)):
            groups = groups_of(info.shapes[layer])
            self._layers[layer] = range(len(self._groups), len(self._groups) + len(groups))
            for index, group in zip(self._layers[layer], groups, strict=True):
                model = read_layer_model(tensors.under(index), group.shape, 0, len(self._rotary.columns), info.tail)
                self._groups.append(StandaloneLayer(kernels, tensors.under(index), kernels.coder(model)))
        self.bytes_between_layers = 4 * 32 + 8 * len(self._rotary.columns)  # A group's levels, and cos and sin.

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        return functools.partial(self._code, self._rotary.scaled(prediction.stretch))

    def _code(self, rotary: Rotary, span: Span) -> Iterator[None]:
        rope = rotary.for_coder(span.positions, span.cache.array_dtype)
        grouped = span.over(functools.partial(_grouped, self._layers), [[b""] * len(self._groups) for _ in span.chunks])

        def code(own: Span, layer: int) -> Task[None]:
            return own.with_fallback(layer, self._static.code_layer, self._code_layer(own, layer, grouped, rope))

        return span.each_layer(code)

    def _code_layer(self, span: Span, layer: int, grouped: Span, rope: tuple[Array, Array]) -> Task[None]:
        """Write or read a layer, whose stream has a piece for each of its groups. They are layers of `grouped`."""
        if not (indices := self._layers.get(layer)):
            return
        with span.pieces(layer, len(indices)) as pieces:
            for streams, given in zip(grouped.streams, pieces, strict=True):
                streams[indices.start : indices.stop] = given
            yield from span.all_of(self._groups[index].code(copy.copy(grouped), index, rope) for index in indices)
            pieces[:] = [streams[indices.start : indices.stop] for streams in grouped.streams]
