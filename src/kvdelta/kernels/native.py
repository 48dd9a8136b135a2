"""The C++ back ends (`portable`, `avx2` and the others): thin wrappers over the extension built from csrc/."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.kernels import _native, fast, ggml, scan, tables, threads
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
from kvdelta.kernels.scan import Scan


def _floats(*shape: int) -> Array:
    return np.empty(shape, FP32)


@functools.cache
def _tables(tail: int) -> _native.Tables:
    return _native.Tables(tables.cumulative(tail).flatten())


@functools.cache
def _fast_tables() -> _native.FastTables:
    return _native.FastTables(fast.frequencies())


@functools.cache
def _scan_tables() -> "_native.ScanTables":
    return _native.ScanTables(scan.frequencies())


def _elements_and_exponents(parts: Sequence[Array]) -> tuple[list[Array], list[int]]:
    return [as_integers(part) for part in parts], [FORMAT_OF[part.dtype].exponent for part in parts]


class NativeProduct(Product):
    def __init__(self, kernels: _native.Kernels, matrix: Matrix) -> None:
        self._kernels, self._outputs = kernels, matrix.outputs
        self._hadamard, self._gated, self.rows = matrix.hadamard, matrix.gated, len(matrix.scale)
        self._weights = _native.PackedWeights(matrix.weights, matrix.scale)
        # Copies, so that the file that the unpacked weights came from can be unmapped.
        self._centre, self._gain = matrix.centre.copy(), matrix.gain.copy()
        self._bias = np.pad(matrix.bias, (0, -len(matrix.bias) % BLOCK))

    def prepare(self, x: Array, epsilon: float | None = None, remainder: bool = False) -> Activations:
        rows = x.shape[0] * (2 if remainder else 1)
        whole, scale = np.empty((rows, len(self._gain)), np.int8), np.empty(rows, np.float32)
        self._kernels.prepare(x, self._centre, self._gain, self._hadamard, epsilon, whole, scale, threads.count())
        return Activations(whole, scale)

    def multiply(self, x: Activations, into: Array | None = None) -> Array:
        out, adding = _floats(x.scale.shape[0], self._outputs) if into is None else into, into is not None
        self._kernels.multiply(x.whole, x.scale, self._weights, self._bias, self._gated, adding, out, threads.count())
        return out


class NativeCoder(RunsAsChunks):
    def __init__(self, kernels: _native.Kernels, model: LayerModel) -> None:
        self._kernels, self.model = kernels, model
        regression = model.regression
        self._native = _native.LayerModel(
            model.channels,
            model.rotation,
            model.level_weights,
            model.level_bias,
            model.residual_gain,
            _native.PackedWeights(regression[0], regression[1]) if regression else None,
            _tables(model.tail),
        )

    def _encode(self, layer_slice: LayerSlice, lanes: int) -> tuple[list[bytes], Observation]:
        native, seen = self._borrow(layer_slice)
        return self._kernels.encode(native, lanes, threads.count()), seen

    def _decode(self, layer_slice: LayerSlice, streams: Sequence[Stream | None]) -> tuple[bool, Observation]:
        native, seen = self._borrow(layer_slice)
        buffers = [None if s is None else (s.lanes, np.frombuffer(s.data, np.uint8)) for s in streams]
        return self._kernels.decode(native, buffers, threads.count()), seen

    def emit(self, layer_slice: LayerSlice) -> None:
        native, _ = self._borrow(dataclasses.replace(layer_slice, absorb=True))
        self._kernels.emit(native, threads.count())

    def _borrow(self, layer_slice: LayerSlice) -> tuple[_native.LayerSlice, Observation]:
        """Wrap the slice's arrays for C++ without copying them, and allocate the observation that it will fill."""
        tokens, width = layer_slice.bounds[-1], layer_slice.mean.shape[1]
        seen = Observation(
            layer_slice.mean if layer_slice.absorb else _floats(tokens if layer_slice.keeps_residual else 0, width),
            np.empty((self.model.blocks, tokens), np.int32),
        )
        element, kinds = layer_slice.element, layer_slice.ggml or ()
        native = _native.LayerSlice(
            self._native,
            (element.size, element.exponent),
            layer_slice.keys.view(np.uint8),
            layer_slice.values.view(np.uint8),
            layer_slice.unit,
            layer_slice.mean,
            layer_slice.spread,
            layer_slice.cos,
            layer_slice.sin,
            layer_slice.history,
            seen.residual,
            seen.levels,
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

    def attend(self, queries: Array) -> Attended:
        shape = min(self._chunks, 4 * threads.count()), *queries.shape[:2]
        results = [np.empty(size, np.float32) for size in (shape, shape, (*shape, self._width))]
        self._kernels.attend_codes(self._rows, queries, results[0], results[1], results[2], threads.count())
        return Attended(*results)


class NativeKernels(OnHost):
    def __init__(self, name: str) -> None:
        self.name = name
        self._kernels = _native.Kernels(name)

    def quantize(self, weights: Array, gain: Array, hadamard: int) -> tuple[Array, Array]:
        rows, width = weights.shape
        out, scale = np.empty((rows, padded(width)), np.int8), _floats(rows)
        self._kernels.quantize(weights, gain, hadamard, out, scale, threads.count())
        return out, scale

    def rms(self, x: Array, epsilon: float) -> Array:
        out = _floats(x.shape[0])
        self._kernels.rms(x, epsilon, out, threads.count())
        return out

    def product(self, matrix: Matrix) -> NativeProduct:
        return NativeProduct(self._kernels, matrix)

    def attend(
        self,
        queries: Array,
        cos: Array,
        sin: Array,
        keys: Array,
        values: Array,
        gains: HeadGains,
        sinks: int,
        window: int,
    ) -> Array:
        out = _floats(*queries.shape)
        self._kernels.attend(
            queries,
            cos,
            sin,
            keys,
            values,
            gains.key_centre,
            gains.key_gain,
            gains.query_gain,
            hadamard_size(keys.shape[2]),
            sinks,
            window,
            out,
            threads.count(),
        )
        return out

    def code_reader(self, model: CodeModel) -> CodeReader:
        layout, weights = model.layout, _native.PackedWeights(model.weights, model.scale)
        sizes = layout.channels, layout.keys.counts, layout.values.counts, model.heads, model.value_dim
        means = model.centre, model.places, model.unit
        native = _native.CodeModel(*sizes, model.frequencies, weights, *means)
        return functools.partial(NativeRows, self._kernels, native, layout.values.padded + model.value_dim)

    def coder(self, model: LayerModel) -> NativeCoder:
        return NativeCoder(self._kernels, model)

    def scan(self, job: Scan) -> tuple[bool, list[bytes]]:
        streams, lengths = [part.data for part in job.parts], [(part.rows, part.used) for part in job.parts]
        given = job.model.gains, job.model.sizes, job.matches, job.steps, job.rows, job.means
        return self._kernels.scan(_scan_tables(), *given, streams, lengths, job.counts)

    def checksum(self, parts: Sequence[Array], stop: int, bounds: Sequence[int]) -> Sums:
        sums = np.zeros((len(bounds) - 1, len(parts), 2), np.uint32)
        as_bytes = [part.view(np.uint8) for part in parts]
        size = parts[0].dtype.itemsize if parts else 1
        self._kernels.checksum(as_bytes, size, stop, bounds, sums, threads.count())
        return sums

    def pack(self, parts: Sequence[Array]) -> list[bytes]:
        return self._kernels.pack(_fast_tables(), *_elements_and_exponents(parts), threads.count())

    def unpack(self, streams: Sequence[bytes | memoryview], parts: Sequence[Array]) -> bool:
        return self._kernels.unpack(_fast_tables(), streams, *_elements_and_exponents(parts), threads.count())

    def pack_layers(self, parts: Sequence[Array], stop: int, bounds: Sequence[int]) -> tuple[list[bytes], Sums]:
        sums, rows = np.zeros((len(bounds) - 1, len(parts), 2), np.uint32), _elements_and_exponents(parts)
        return self._kernels.pack_layers(_fast_tables(), *rows, stop, bounds, sums, threads.count()), sums

    def unpack_layers(
        self, streams: Sequence[bytes | memoryview], parts: Sequence[Array], stop: int, bounds: Sequence[int]
    ) -> tuple[bool, Sums]:
        sums, rows = np.zeros((len(bounds) - 1, len(parts), 2), np.uint32), _elements_and_exponents(parts)
        return self._kernels.unpack_layers(_fast_tables(), streams, *rows, stop, bounds, sums, threads.count()), sums

    def chunks_at_once(self, channels: int) -> int:
        """Return the same number of chunks for each thread, with at least 4 in all and at most 32."""
        count = threads.count()
        return min(count * -(-4 // count), 32)
