from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

_Array = NDArray[Any]

def on_threads(work: Callable[[], None], threads: int, /) -> None: ...
def limit_threads(threads: int, /) -> None: ...
def available() -> list[str]: ...

class PackedWeights:
    def __init__(self, weights: _Array, scale: _Array, /) -> None: ...

class Tables:
    def __init__(self, cumulative: _Array, /) -> None: ...

class ScanTables:
    def __init__(self, frequencies: _Array, /) -> None: ...

class FastTables:
    def __init__(self, frequencies: _Array, /) -> None: ...

class LayerModel:
    def __init__(
        self,
        channels: _Array,
        rotation: _Array,
        level_weights: _Array,
        level_bias: _Array,
        residual_gain: _Array,
        regression: PackedWeights | None,
        tables: Tables,
    ) -> None: ...

class LayerSlice:
    def __init__(
        self,
        model: LayerModel,
        element: tuple[int, int],
        keys: _Array,
        values: _Array,
        unit: _Array,
        mean: _Array,
        spread: _Array,
        cos: _Array,
        sin: _Array,
        history: _Array,
        residual: _Array,
        levels: _Array,
        bounds: Sequence[int],
        mean_by_chunk: bool,
        ggml: Sequence[tuple[int, int]],
        interleaved: bool,
    ) -> None: ...

class CodeModel:
    def __init__(
        self,
        channels: int,
        keys: Sequence[int],
        values: Sequence[int],
        heads: int,
        value_dim: int,
        frequencies: _Array,
        weights: PackedWeights,
        centre: _Array,
        places: _Array,
        unit: _Array,
        /,
    ) -> None: ...

class CodedRows:
    def __init__(self, model: CodeModel, streams: Sequence[bytes | memoryview], bounds: Sequence[int], /) -> None: ...

class Kernels:
    def __init__(self, name: str, /) -> None: ...
    def attend_codes(
        self, coded: CodedRows, queries: _Array, top: _Array, total: _Array, sums: _Array, threads: int
    ) -> None: ...
    def quantize(self, x: _Array, gain: _Array, hadamard: int, out: _Array, scale: _Array, threads: int, /) -> None: ...
    def rms(self, x: _Array, epsilon: float, out: _Array, threads: int, /) -> None: ...
    def prepare(
        self,
        x: _Array,
        centre: _Array,
        gain: _Array,
        hadamard: int,
        epsilon: float | None,
        whole: _Array,
        scale: _Array,
        threads: int,
    ) -> None: ...
    def multiply(
        self,
        whole: _Array,
        scale: _Array,
        weights: PackedWeights,
        bias: _Array,
        gated: bool,
        accumulate: bool,
        out: _Array,
        threads: int,
    ) -> None: ...
    def attend(
        self,
        queries: _Array,
        cos: _Array,
        sin: _Array,
        keys: _Array,
        values: _Array,
        key_centre: _Array,
        key_gain: _Array,
        query_gain: _Array,
        hadamard: int,
        sinks: int,
        window: int,
        out: _Array,
        threads: int,
        /,
    ) -> None: ...
    def encode(self, layer_slice: LayerSlice, lanes: int, threads: int, /) -> list[bytes]: ...
    def decode(
        self, layer_slice: LayerSlice, streams: Sequence[tuple[int, _Array] | None], threads: int, /
    ) -> bool: ...
    def scan(
        self,
        tables: ScanTables,
        gains: _Array,
        sizes: _Array,
        matches: _Array,
        steps: _Array,
        coefficients: _Array,
        means: _Array,
        streams: Sequence[bytes | memoryview],
        lengths: Sequence[tuple[int, int]],
        counts: Sequence[int],
        /,
    ) -> tuple[bool, list[bytes]]: ...
    def emit(self, layer_slice: LayerSlice, threads: int, /) -> None: ...
    def checksum(
        self, parts: Sequence[_Array], size: int, stop: int, bounds: Sequence[int], sums: _Array, threads: int, /
    ) -> None: ...
    def pack(
        self, tables: FastTables, parts: Sequence[_Array], exponents: Sequence[int], threads: int, /
    ) -> list[bytes]: ...
    def unpack(
        self,
        tables: FastTables,
        streams: Sequence[bytes | memoryview],
        parts: Sequence[_Array],
        exponents: Sequence[int],
        threads: int,
        /,
    ) -> bool: ...
    def pack_layers(
        self,
        tables: FastTables,
        parts: Sequence[_Array],
        exponents: Sequence[int],
        stop: int,
        bounds: Sequence[int],
        sums: _Array,
        threads: int,
        /,
    ) -> list[bytes]: ...
    def unpack_layers(
        self,
        tables: FastTables,
        streams: Sequence[bytes | memoryview],
        parts: Sequence[_Array],
        exponents: Sequence[int],
        stop: int,
        bounds: Sequence[int],
        sums: _Array,
        threads: int,
        /,
    ) -> bool: ...
