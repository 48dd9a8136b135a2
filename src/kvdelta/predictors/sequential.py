"""The `sequential` rung, which predicts each token's rows from those of earlier tokens, and is always lossy.

Each group of a layer's channels is turned to its principal components, in which errors matter equally. The scan kernel
predicts and codes those, token by token, within a *segment*: up to `SEGMENT_TOKENS` tokens in consecutive chunks.
Layers need nothing of each other.
"""

import dataclasses
import functools
import math
import threading
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.cache import KVCache, Shape
from kvdelta.cache.layers import Rows
from kvdelta.format.frame import Chunk, damaged
from kvdelta.kernels import threads
from kvdelta.kernels.interface import BLOCK, Bytes, Kernels, LayerSlice, Product, Sums, hadamard_size
from kvdelta.kernels.reference.rows import clean
from kvdelta.kernels.scan import CLASSES, MAX_GAIN, SOURCES, Part, Scan, ScanModel, find_matches
from kvdelta.predictors.base import Fitted, ModelFinder
from kvdelta.predictors.lossy.adaptive import STEP_INDICES, USUAL
from kvdelta.predictors.lossy.base import Quantiser
from kvdelta.predictors.lossy.fidelity import Fidelity
from kvdelta.predictors.lossy.transform import MIDDLE, QPS, from_index
from kvdelta.predictors.span import grouped_rows, join_pieces, predicted_rows, split_pieces, units
from kvdelta.profiles.groups import groups_of
from kvdelta.profiles.parts import Rotary, read_layer_model, read_matrix
from kvdelta.profiles.profile import Profile, Tensors, malformed

_SMALLEST_SPREAD = 0.375  # In steps. A component that varies less is not coded.
_ROWS_AT_ONCE = 264  # In a product, so that its floats stay in the CPU's cache. It is a whole number of tiles.
_STEPS = from_index(MIDDLE + STEP_INDICES * (np.arange(16) - USUAL))  # What a token's choice multiplies the step by.
_PAIRS = np.stack([np.arange(256) & 15, np.arange(256) >> 4], 1)  # The two choices that each byte holds.


class Scanned(Quantiser):
    """The quantiser that the scan applies. A rate has one step, which the profile gives, whatever the text."""

    name = "scan"
    fitted = True

    def __init__(self, kernels: Kernels, profile: Profile | None) -> None:
        self._rates: list[float] = profile.tensors().get("rates", QPS).tolist() if profile else []
        if not self._rates or not all(map(math.isfinite, self._rates)):
            raise malformed("its rates are impossible")

    def qp_for(self, bits: float) -> int:
        return min(range(1, QPS), key=lambda qp: (abs(self._rates[qp] - bits), abs(qp - MIDDLE)))


def hadamard_sizes(width: int) -> dict[str, int]:
    """Return the size of the Hadamard transform of each product's inputs, which cuts int8's noise to a third.

    Components are coded in whole transforms of the synthesis, so a narrow group has shorter ones.
    """
    size = min(hadamard_size(width), 128)
    return {"analysis": size, "synthesis": size if width >= 768 else min(size, 64)}


class Components:
    """The leading components of a group that are worth coding at one step, and the products to them and back."""

    def __init__(self, kernels: Kernels, tensors: Tensors, width: int, qp: int) -> None:
        self._kernels, self._step = kernels, from_index(np.array([qp]))
        self._to, self._back = (
            read_matrix(tensors.under(name), width, width, size) for name, size in hadamard_sizes(width).items()
        )
        spreads = abs(clean(tensors.get("spreads", width))) / self._step
        unit = self._back.hadamard
        self.count = max((int((spreads > _SMALLEST_SPREAD).sum()) + unit // 2) // unit, 1) * unit
        blocks = self.count // BLOCK
        gains = clean(tensors.get("gains", CLASSES, width // BLOCK, SOURCES)[:, :blocks]).clip(-MAX_GAIN, MAX_GAIN)
        # The magnitude of a rounded difference follows its spread, until that falls well below a step.
        x = spreads[: self.count].clip(2.0**-4, 2.0**12)
        sizes = np.rint(x * x * x / (x * x + 0.25) * 576.0).astype(np.int32) + 8
        self.model = ScanModel(np.ascontiguousarray(gains), sizes)

    @functools.cached_property
    def analysis(self) -> Product:
        to, count = self._to, self.count
        weights, scale, bias = to.weights[:count], to.scale[:count] / self._step, to.bias[:count]
        return self._kernels.product(dataclasses.replace(to, weights=weights, scale=scale, bias=bias, outputs=count))

    @functools.cached_property
    def synthesis(self) -> Product:
        back = self._back
        columns = {name: getattr(back, name)[..., : self.count].copy() for name in ("weights", "centre", "gain")}
        return self._kernels.product(dataclasses.replace(back, scale=back.scale * self._step, **columns))


def step_map_of(kernels: Kernels, tensors: Tensors, width: int) -> Product | None:
    """Return the map from a token's rows to its choice of step, or None if all tokens have one step."""
    return kernels.product(read_matrix(tensors.under("step"), width, 1)) if "step.weights" in tensors else None


def chosen_steps(step_map: Product, rows: Array) -> Array:
    choices: Array = np.rint(clean(step_map(rows)[:, 0])).clip(0, len(_STEPS) - 1).astype(np.uint8)
    return choices


def steps_of(choices: Array) -> Array:
    """Return what the step is multiplied by for tokens with these choices."""
    return _STEPS.take(choices)


class _Run(NamedTuple):
    """The tokens of a segment that one layer scans: those of earlier chunks, and then those whose rows are wanted."""

    matches: Array
    counts: Sequence[int]  # The tokens in each chunk to write.
    rope: tuple[Array, Array]  # For the wanted rows.
    scratch: Array  # Room for the coefficients of all the tokens, and for the means of their ids.


class _Group:
    """One group of a layer's channels, as the profile describes it."""

    def __init__(self, kernels: Kernels, tensors: Tensors, shape: Shape, columns: int) -> None:
        self._kernels, self._coder = kernels, kernels.coder(read_layer_model(tensors, shape, 0, columns, 1))
        self.width = len(self._coder.model.channels)
        self._components = functools.lru_cache(4)(functools.partial(Components, kernels, tensors, self.width))
        self._step_map = step_map_of(kernels, tensors, self.width)

    def code(
        self, qp: int, run: _Run, parts: Sequence[Part], source: Rows | list[Part] | None, target: Rows
    ) -> list[bytes]:
        """Read `parts`, and write any `source` after them. The last rows, as they are restored, go to `target`.

        The source may be the parts that the whole run was coded to before. Its numbers are then written again.
        """
        kept, tokens = self._components(qp), len(run.matches)
        room = run.scratch[: 2 * tokens * kept.count].reshape(2, tokens, kept.count)
        choices = np.full(tokens, USUAL, np.uint8)
        if self._step_map:
            parts = _read_choices(parts, choices)
        own, own_choices = room[0, tokens - target.count :], choices[tokens - target.count :]
        pieces = [slice(first, first + _ROWS_AT_ONCE) for first in range(0, target.count, _ROWS_AT_ONCE)]
        if isinstance(source, list):
            whole = _read_choices(source, choices) if self._step_map else source
            self._scan(Scan(kept.model, run.matches, steps_of(choices), room[0], room[1], whole, ()))
        elif source:
            zeros = np.broadcast_to(np.zeros(self.width, FP32), (target.count, self.width))
            for at in pieces:
                rows = self._coder.decode(self._slice(source, at, zeros[at], run), [None])[1].residual
                own[at] = kept.analysis(rows)
                if self._step_map:
                    own_choices[at] = chosen_steps(self._step_map, rows)
        streams = self._scan(Scan(kept.model, run.matches, steps_of(choices), room[0], room[1], parts, run.counts))
        for at in pieces:
            self._coder.emit(self._slice(target, at, kept.synthesis(own[at]), run))
        if self._step_map and streams:
            by_chunk = np.split(own_choices, np.cumsum(run.counts[:-1], dtype=int))
            return [_packed(each) + stream for each, stream in zip(by_chunk, streams, strict=True)]
        return streams

    def _scan(self, job: Scan) -> list[bytes]:
        intact, streams = self._kernels.scan(job)
        if not intact:
            raise damaged("a stream of a segment does not decode")
        return streams

    def _slice(self, rows: Rows, at: slice, mean: Array, run: _Run) -> LayerSlice:
        (keys, values), (cos, sin), unit = rows.pair, run.rope, units(rows, self._coder.model.channels)
        given = unit, mean, np.ones((1, self.width), FP32), cos[at], sin[at], np.empty((0, len(mean)), np.int32)
        return LayerSlice(keys[:, at], values[:, at], *given, [0, len(mean)], ggml=rows.ggml)


def _packed(choices: Array) -> bytes:
    pairs = choices[0::2].copy()
    pairs[: len(choices) // 2] |= choices[1::2] << 4
    return pairs.tobytes()


def _read_choices(parts: Sequence[Part], choices: Array) -> list[Part]:
    """Copy each token's choice of step from the start of its part, and return the rest of the parts."""
    rest, at = [], 0
    for part in parts:
        if len(part.data) < (size := (part.rows + 1) // 2):
            raise damaged("a stream of a segment is too short")
        choices[at : at + part.used] = _PAIRS.take(np.frombuffer(part.data, np.uint8, size), 0).ravel()[: part.used]
        rest.append(part._replace(data=part.data[size:]))
        at += part.used
    return rest


def _earlier_parts(chunks: Sequence[Chunk], layer: int) -> list[Part]:
    """Return a layer's streams in the last of these chunks, as far back as it holds a row for every token."""
    parts = []
    for chunk in reversed(chunks):
        stream, tokens = memoryview(chunk.streams[layer]), chunk.stop - chunk.start
        if len(stream) < 2 or stream[0] >= tokens:
            break
        missing, rows = stream[0], stream[1] + 1
        if tokens - missing > rows:
            raise damaged(f"a stream of layer {layer} has too few rows")
        parts.append(Part(stream[2:], rows, tokens - missing))
        if missing:
            break
    return parts[::-1]


def _by_group(parts: Sequence[Part], count: int) -> list[list[Part]]:
    """Return each group's pieces of a layer's parts."""
    pieces = [split_pieces(part.data, count) for part in parts]
    return [[part._replace(data=each[at]) for part, each in zip(parts, pieces, strict=True)] for at in range(count)]


class Sequential(Fitted):
    name = lossy_fit = "sequential"
    fits_on_caches = in_segments = True
    quantisers: ClassVar[tuple[type[Quantiser], ...]] = (Scanned,)

    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None:
        tensors, self._kernels = profile.tensors(), kernels
        self._rotary, self._layers = Rotary.read(tensors.under("rope")), list[list[_Group]]()
        for shape in profile.info.shapes:
            groups, columns = enumerate(groups_of(shape), sum(map(len, self._layers))), len(self._rotary.columns)
            self._layers.append([_Group(kernels, tensors.under(at), group.shape, columns) for at, group in groups])

    def code(
        self,
        cache: KVCache,
        stretch: tuple[float, ...],
        tokens: Array,
        past: Sequence[Chunk],
        chunks: Sequence[Chunk],
        stored: Sequence[Chunk] = (),
        fidelity: Fidelity | None = None,
    ) -> tuple[list[list[Bytes]], Sums]:
        """Decode chunks of one segment into `cache`, or encode them from it if they have no streams.

        Returns each chunk's stream for each layer, and the checksums of the keys and values as they are restored.

        Args:
            stretch: The RoPE regime's frequency factors.
            tokens: The ids from the segment's start to the end of `chunks`.
            past: The segment's earlier chunks. One that the sequence leaves midway has an earlier `stop`.
            stored: The segment up to the end of `chunks`, in other chunks. They are encoded in place of `cache`.
            fidelity: It is shown each layer's rows, and what they are restored as.
        """
        start, stop, decoding = chunks[0].start, chunks[-1].stop, bool(chunks[0].streams)
        bounds, layers = [start, *(chunk.stop for chunk in chunks)], cache.slice(start, stop).attention
        # Rounded as an engine's are in bf16, these would stretch a key that is rotated back and forth.
        cos, sin = self._rotary.scaled(stretch).for_coder(np.arange(start, stop), FP32)
        matches = functools.cache(lambda count: find_matches(tokens[-count:]))
        streams: list[list[Bytes]] = [[b""] * len(layers) for _ in chunks]
        sums, own = np.zeros((len(chunks), len(layers), 2, 2), np.uint32), threading.local()
        room = 2 * len(tokens) * max(group.width for groups in self._layers for group in groups)

        def code_layer(layer: int) -> None:
            rows, groups = predicted_rows(layers[layer]), self._layers[layer]
            first = stop - rows.count
            counts = [count for chunk in chunks if (count := chunk.stop - max(chunk.start, first)) > 0]
            if not counts:
                return
            earlier = past if first == start else ()
            parts = _earlier_parts([*earlier, *chunks] if decoding else earlier, layer)
            held = [part.rows if x.digest else part.used for part, x in zip(parts[::-1], chunks[::-1], strict=False)]
            if decoding and not held[len(counts) - 1 :: -1] == [x.used for x in parts[-len(counts) :]] == counts:
                raise damaged(f"the streams of layer {layer} do not hold its rows")
            if not hasattr(own, "scratch"):
                own.scratch = np.empty(room, FP32)
            written, target = ((), rows) if decoding else (counts, rows.map(lambda x: np.empty(x.shape, x.dtype)))
            length = sum(part.used for part in parts) + sum(written)
            run = _Run(matches(length), written, (cos[first - start :], sin[first - start :]), own.scratch)
            sources: Sequence[Rows | list[Part]] = (
                _by_group(_earlier_parts(stored, layer), len(groups)) if stored else list(grouped_rows(rows))
            )
            jobs = zip(groups, _by_group(parts, len(groups)), sources, grouped_rows(target), strict=True)
            coded = [group.code(chunks[0].qp, run, its, None if decoding else x, to) for group, its, x, to in jobs]
            if fidelity:
                fidelity.add(rows, target)
            sums[:, layer] = self._kernels.checksum(target.pair, stop, bounds)
            for at, (count, *each) in enumerate(zip(written, *coded, strict=True), len(chunks) - len(counts)):
                streams[at][layer] = bytes([bounds[at + 1] - bounds[at] - count, count - 1]) + join_pieces(each)

        threads.share(code_layer, range(len(layers)))
        return streams, sums.reshape(len(chunks), -1, 2)
