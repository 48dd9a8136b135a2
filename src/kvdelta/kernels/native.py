"""The C++ back ends (`portable`, `avx2` and the others): thin wrappers over the extension built from csrc/."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvdelta.kernels import _native, fast, ggml, tables
from kvdelta.kernels.codes import Attended, CodeModel, CodeReader
from kvdelta.kernels.elements import FORMAT_OF, as_integers
from kvdelta.kernels.interface import (
    BLOCK,
    Activations,
    HeadGains,
    LayerModel,
    LayerSlice,
    Matrix,
    Observation,
    Product,
    Stream,
    Sums,
    hadamard_size,
    padded,
)
from kvdelta.kernels.reference.on_host import OnHost
from kvdelta.kernels.runs import RunsAsChunks


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


@functools.cache
def _tables(tail: int) -> _native.Tables:
    return _native.Tables(tables.cumulative(tail).flatten().numpy())


@functools.cache
def _fast_tables() -> _native.FastTables:
    return _native.FastTables(fast.frequencies().numpy())


def _lend(part: Tensor) -> object:
    """Return a part as a DLPack capsule, which is several times quicker to make than a NumPy view.

    FP8 goes as bytes, because older releases of torch cannot export it.
    """
    return torch.to_dlpack(part if part.itemsize > 1 else as_integers(part))  # type: ignore[attr-defined]


def _elements_and_exponents(parts: Sequence[Tensor]) -> tuple[list[object], list[int]]:
    return [_lend(part) for part in parts], [FORMAT_OF[part.dtype].exponent for part in parts]


class NativeProduct(Product):
    def __init__(self, kernels: _native.Kernels, matrix: Matrix) -> None:
        self._kernels, self._outputs = kernels, matrix.outputs
        self._hadamard, self._gated, self.rows = matrix.hadamard, matrix.gated, len(matrix.scale)
        self._weights = _native.PackedWeights(matrix.weights.numpy(), matrix.scale.numpy())
        # Copies, so that the file that the unpacked weights came from can be unmapped.
        self._centre, self._gain = matrix.centre.numpy().copy(), matrix.gain.numpy().copy()
        self._bias = np.pad(matrix.bias.numpy(), (0, -len(matrix.bias) % BLOCK))

    def prepare(self, x: Tensor, epsilon: float | None = None, remainder: bool = False) -> Activations:
        rows, threads = x.shape[0] * (2 if remainder else 1), torch.get_num_threads()
        whole, scale = np.empty((rows, len(self._gain)), np.int8), np.empty(rows, np.float32)
        self._kernels.prepare(x.numpy(), self._centre, self._gain, self._hadamard, epsilon, whole, scale, threads)
        return Activations(torch.from_numpy(whole), torch.from_numpy(scale))

    def multiply(self, x: Activations, into: Tensor | None = None) -> Tensor:
        out, adding = _floats(x.scale.shape[0], self._outputs) if into is None else into, into is not None
        whole, scale, threads = x.whole.numpy(), x.scale.numpy(), torch.get_num_threads()
        self._kernels.multiply(whole, scale, self._weights, self._bias, self._gated, adding, out.numpy(), threads)
        return out


class NativeCoder(RunsAsChunks):
    def __init__(self, kernels: _native.Kernels, model: LayerModel) -> None:
        self._kernels, self.model = kernels, model
        regression = model.regression
        self._native = _native.LayerModel(
            model.channels.numpy(),
            model.rotation.numpy(),
            model.level_weights.numpy(),
            model.level_bias.numpy(),
            model.residual_gain.numpy(),
            _native.PackedWeights(regression[0].numpy(), regression[1].numpy()) if regression else None,
            _tables(model.tail),
        )

    def _encode(self, layer_slice: LayerSlice, lanes: int) -> tuple[list[bytes], Observation]:
        native, seen = self._borrow(layer_slice)
        return self._kernels.encode(native, lanes, torch.get_num_threads()), seen

    def _decode(self, layer_slice: LayerSlice, streams: Sequence[Stream | None]) -> tuple[bool, Observation]:
        native, seen = self._borrow(layer_slice)
        arrays = [None if s is None else (s.lanes, np.frombuffer(s.data, np.uint8)) for s in streams]
        return self._kernels.decode(native, arrays, torch.get_num_threads()), seen

    def emit(self, layer_slice: LayerSlice) -> None:
        native, _ = self._borrow(dataclasses.replace(layer_slice, absorb=True))
        self._kernels.emit(native, torch.get_num_threads())

    def _borrow(self, layer_slice: LayerSlice) -> tuple[_native.LayerSlice, Observation]:
        """Wrap the slice's tensors for C++ without copying them, and allocate the observation that it will fill."""
        tokens, width = layer_slice.bounds[-1], layer_slice.mean.shape[1]
        seen = Observation(
            layer_slice.mean if layer_slice.absorb else _floats(tokens if layer_slice.keeps_residual else 0, width),
            torch.empty(self.model.blocks, tokens, dtype=torch.int32),
        )
        element, kinds = layer_slice.element, layer_slice.ggml or ()
        native = _native.LayerSlice(
            self._native,
            (element.size, element.exponent),
            layer_slice.keys.view(torch.uint8).numpy(),
            layer_slice.values.view(torch.uint8).numpy(),
            layer_slice.unit.numpy(),
            layer_slice.mean.numpy(),
            layer_slice.spread.numpy(),
            layer_slice.cos.numpy(),
            layer_slice.sin.numpy(),
            layer_slice.history.numpy(),
            seen.residual.numpy(),
            seen.levels.numpy(),
            layer_slice.bounds,
            layer_slice.mean_by_chunk,
            [(ggml.NUMBERS[kind.type], kind.turn) for kind in kinds],
            any(kind.interleaved for kind in kinds),
        )
        return native, seen


class NativeRows:
    def __init__(
        self,
        kernels: _native.Kernels,
        model: _native.CodeModel,
        width: int,
        streams: Sequence[bytes | memoryview],
        bounds: Sequence[int],
    ) -> None:
        self._kernels, self._width, self._chunks = kernels, width, len(streams)
        self._rows = _native.CodedRows(model, streams, bounds)

    def attend(self, queries: Tensor) -> Attended:
        threads = torch.get_num_threads()
        shape = min(self._chunks, 4 * threads), *queries.shape[:2]
        results = [np.empty(size, np.float32) for size in (shape, shape, (*shape, self._width))]
        self._kernels.attend_codes(self._rows, queries.numpy(), results[0], results[1], results[2], threads)
        return Attended(*map(torch.from_numpy, results))


class NativeKernels(OnHost):
    def __init__(self, name: str) -> None:
        self.name = name
        self._kernels = _native.Kernels(name)

    def quantize(self, weights: Tensor, gain: Tensor, hadamard: int) -> tuple[Tensor, Tensor]:
        rows, width = weights.shape
        out, scale = torch.empty(rows, padded(width), dtype=torch.int8), _floats(rows)
        self._kernels.quantize(
            weights.numpy(), gain.numpy(), hadamard, out.numpy(), scale.numpy(), torch.get_num_threads()
        )
        return out, scale

    def rms(self, x: Tensor, epsilon: float) -> Tensor:
        out = _floats(x.shape[0])
        self._kernels.rms(x.numpy(), epsilon, out.numpy(), torch.get_num_threads())
        return out

    def product(self, matrix: Matrix) -> NativeProduct:
        return NativeProduct(self._kernels, matrix)

    def attend(
        self,
        queries: Tensor,
        cos: Tensor,
        sin: Tensor,
        keys: Tensor,
        values: Tensor,
        gains: HeadGains,
        sinks: int,
        window: int,
    ) -> Tensor:
        out = _floats(*queries.shape)
        self._kernels.attend(
            queries.numpy(),
            cos.numpy(),
            sin.numpy(),
            keys.numpy(),
            values.numpy(),
            gains.key_centre.numpy(),
            gains.key_gain.numpy(),
            gains.query_gain.numpy(),
            hadamard_size(keys.shape[2]),
            sinks,
            window,
            out.numpy(),
            torch.get_num_threads(),
        )
        return out

    def code_reader(self, model: CodeModel) -> CodeReader:
        layout, weights = model.layout, _native.PackedWeights(model.weights.numpy(), model.scale.numpy())
        sizes = layout.channels, layout.keys.counts, layout.values.counts, model.heads, model.value_dim
        means = model.centre.numpy(), model.places.numpy(), model.unit.numpy()
        native = _native.CodeModel(*sizes, model.frequencies.numpy(), weights, *means)
        return functools.partial(NativeRows, self._kernels, native, layout.values.padded + model.value_dim)

    def coder(self, model: LayerModel) -> NativeCoder:
        return NativeCoder(self._kernels, model)

    def checksum(self, parts: Sequence[Tensor], stop: int, bounds: Sequence[int]) -> Sums:
        sums = np.zeros((len(bounds) - 1, len(parts), 2), np.uint32)
        arrays = [as_integers(part).numpy().view(np.uint8) for part in parts]
        size = parts[0].dtype.itemsize if parts else 1
        self._kernels.checksum(arrays, size, stop, bounds, sums, torch.get_num_threads())
        return sums

    def pack(self, parts: Sequence[Tensor]) -> list[bytes]:
        return self._kernels.pack(_fast_tables(), *_elements_and_exponents(parts), torch.get_num_threads())

    def unpack(self, streams: Sequence[bytes | memoryview], parts: Sequence[Tensor]) -> bool:
        return self._kernels.unpack(_fast_tables(), streams, *_elements_and_exponents(parts), torch.get_num_threads())

    def pack_layers(self, parts: Sequence[Tensor], stop: int, bounds: Sequence[int]) -> tuple[list[bytes], Sums]:
        sums, rows = np.zeros((len(bounds) - 1, len(parts), 2), np.uint32), _elements_and_exponents(parts)
        return self._kernels.pack_layers(_fast_tables(), *rows, stop, bounds, sums, torch.get_num_threads()), sums

    def unpack_layers(
        self, streams: Sequence[bytes | memoryview], parts: Sequence[Tensor], stop: int, bounds: Sequence[int]
    ) -> tuple[bool, Sums]:
        sums, rows = np.zeros((len(bounds) - 1, len(parts), 2), np.uint32), _elements_and_exponents(parts)
        threads = torch.get_num_threads()
        return self._kernels.unpack_layers(_fast_tables(), streams, *rows, stop, bounds, sums, threads), sums

    def chunks_at_once(self, channels: int) -> int:
        """Return the same number of chunks for each thread, with at least 4 in all and at most 32."""
        threads = torch.get_num_threads()
        return min(threads * -(-4 // threads), 32)
