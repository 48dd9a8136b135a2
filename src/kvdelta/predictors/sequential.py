"""The `sequential` rung, which predicts each token's rows from those of earlier tokens, and is always lossy.

Each group of a layer's channels is turned to its principal components, in which errors matter equally. The scan kernel
predicts and codes those, token by token, within a *segment*: up to `SEGMENT_TOKENS` tokens in consecutive chunks.
Layers need nothing of each other.
"""

import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import CPU, FP32, Array
from kvdelta.cache import KVCache, Shape
from kvdelta.cache.layers import Rows
from kvdelta.format.frame import Chunk, damaged
from kvdelta.kernels import tasks, threads
from kvdelta.kernels.components import analyse, synthesise
from kvdelta.kernels.interface import BLOCK, Bytes, Kernels, LayerSlice, Matrix, Product, Sums, hadamard_size
from kvdelta.kernels.reference.rows import clean
from kvdelta.kernels.scan import CLASSES, MAX_GAIN, SOURCES, Part, Scan, ScanModel, find_matches
from kvdelta.kernels.tasks import Task, call
from kvdelta.predictors import token_steps
from kvdelta.predictors.base import Fitted, ModelFinder
from kvdelta.predictors.lossy.base import Quantiser
from kvdelta.predictors.lossy.fidelity import Fidelity
from kvdelta.predictors.lossy.transform import MIDDLE, QPS, from_index
from kvdelta.predictors.span import constant, grouped_rows, join_pieces, predicted_rows, split_pieces, units
from kvdelta.predictors.token_steps import steps_of
from kvdelta.profiles.groups import groups_of
from kvdelta.profiles.parts import Rotary, read_layer_model, read_matrix
from kvdelta.profiles.profile import Profile, Tensors, malformed

_ROWS_AT_ONCE = 264  # In a product, so that its floats stay in the CPU's cache. It is a whole number of tiles.
# A GPU scans so many channels at once, of one segment or several. Each takes about 20 KB of scratch memory to read, and
# 60 KB to write.
_CHANNELS_READ, _CHANNELS_WRITTEN = 1 << 17, 1 << 15


class Scanned(Quantiser):
    """The quantiser that the scan applies. A rate has one step, which the profile gives, whatever the text."""

    name = "scan"
    fitted = on_gpu = True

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


def _moved(kernels: Kernels, fields: Iterable[Any]) -> list[Any]:
    return [arrays.to_device(x, kernels.device, wait=True) if arrays.is_array(x) else x for x in fields]


def _smallest_spread(width: int) -> float:
    """Return the spread, in steps, at or below which a component is not coded.

    Coding smaller ones loses less at the same rate, but each costs a restore a multiply-add for every channel.
    """
    return (width + 256) * 11 / 32768  # It is 0.43 for the widest group.


def _product(kernels: Kernels, matrix: Matrix) -> Product:
    """Prepare a matrix that is on the host."""
    return kernels.product(Matrix(*_moved(kernels, vars(matrix).values())))


class Components:
    """The leading components of a group that are worth coding at one step, and the products to them and back."""

    def __init__(self, kernels: Kernels, tensors: Tensors, width: int, qp: int) -> None:
        self._kernels, self._step = kernels, from_index(np.array([qp]))
        self._to, self._back = (
            read_matrix(tensors.under(name), width, width, size) for name, size in hadamard_sizes(width).items()
        )
        spreads = abs(clean(tensors.get("spreads", width))) / self._step
        unit = self._back.hadamard
        self.count = max((int((spreads > _smallest_spread(width)).sum()) + unit // 2) // unit, 1) * unit
        blocks = self.count // BLOCK
        gains = clean(tensors.get("gains", CLASSES, width // BLOCK, SOURCES)[:, :blocks]).clip(-MAX_GAIN, MAX_GAIN)
        # The magnitude of a rounded difference follows its spread, until that falls well below a step.
        x = spreads[: self.count].clip(2.0**-4, 2.0**12)
        sizes = np.rint(x * x * x / (x * x + 0.25) * 576.0).astype(np.int32) + 8
        self.model = ScanModel(*_moved(kernels, (np.ascontiguousarray(gains), sizes)))

    @functools.cached_property
    def analysis(self) -> Product:
        to, count = self._to, self.count
        weights, scale, bias = to.weights[:count], to.scale[:count] / self._step, to.bias[:count]
        return _product(self._kernels, dataclasses.replace(to, weights=weights, scale=scale, bias=bias, outputs=count))

    @functools.cached_property
    def synthesis(self) -> Product:
        back = self._back
        columns = {name: getattr(back, name)[..., : self.count].copy() for name in ("weights", "centre", "gain")}
        return _product(self._kernels, dataclasses.replace(back, scale=back.scale * self._step, **columns))


def step_map_of(kernels: Kernels, tensors: Tensors, width: int) -> Product:
    """Return the map from a token's rows to what `token_steps.choose` needs."""
    return _product(kernels, read_matrix(tensors.under("step"), width, token_steps.MAP_OUTPUTS))


class _Run(NamedTuple):
    """The tokens of a segment that one layer scans: those of earlier chunks, and then those whose rows are wanted."""

    matches: Array
    novelties: Array  # For the wanted rows.
    counts: Sequence[int]  # The tokens in each chunk to write.
    rope: tuple[Array, Array]  # For the wanted rows.
    scratch: Array | None  # A CPU thread's room for the coefficients of all the tokens, and for the means of their ids.
    unchecked: list[Array]  # It collects a GPU's answers to whether the streams were intact.


class _Group:
    """One group of a layer's channels, as the profile describes it."""

    def __init__(self, kernels: Kernels, tensors: Tensors, shape: Shape, columns: int) -> None:
        model = read_layer_model(tensors.on(kernels.device), shape, 0, columns, 1)
        self._kernels, self._coder = kernels, kernels.coder(model)
        self.width = len(self._coder.model.channels)
        self._components = functools.lru_cache(4)(functools.partial(Components, kernels, tensors, self.width))
        self._step_map = step_map_of(kernels, tensors, self.width)

    def code(
        self, qp: int, run: _Run, parts: Sequence[Part], source: Rows | list[Part] | None, target: Rows
    ) -> Task[list[bytes]]:
        """Read `parts`, and write any `source` after them. The last rows, as they are restored, go to `target`.

        The source may be the parts that the whole run was coded to before. Its numbers are then written again.
        """
        kept, tokens = self._components(qp), len(run.matches)
        shape, at_once = (tokens + int(run.matches[:, 2].max()) + 1, kept.count), _ROWS_AT_ONCE
        if run.scratch is None:
            room, at_once = arrays.empty(shape, FP32, self._kernels.device), tokens
        else:
            room = run.scratch[: math.prod(shape)].reshape(shape)
        rows, means = room[:tokens], room[tokens:]
        parts = token_steps.read(parts, choices := np.zeros(tokens, np.uint8))
        own, own_choices = rows[tokens - target.count :], choices[tokens - target.count :]
        pieces = [slice(first, first + at_once) for first in range(0, target.count, at_once)]
        if isinstance(source, list):
            whole = token_steps.read(source, choices)
            yield from self._scan(Scan(kept.model, run.matches, steps_of(choices), rows, means, whole, ()), run)
        elif source:
            for at in pieces:
                given = self._slice(source, at, run)
                mapped = yield from call(analyse, self._coder, given, kept.analysis, own[at], self._step_map)
                own_choices[at] = token_steps.choose(mapped, run.novelties[at])
        job = Scan(kept.model, run.matches, steps_of(choices), rows, means, parts, run.counts)
        streams = yield from self._scan(job, run)
        for at in pieces:
            yield from call(synthesise, self._coder, self._slice(target, at, run), kept.synthesis, own[at])
        ends = itertools.pairwise([0, *itertools.accumulate(run.counts)])
        return [token_steps.packed(own_choices[a:b]) + stream for (a, b), stream in zip(ends, streams, strict=True)]

    def _scan(self, job: Scan, run: _Run) -> Task[list[bytes]]:
        intact, streams = yield from call(self._kernels.scan, job)
        if not isinstance(intact, bool):
            run.unchecked.append(intact)
        elif not intact:
            raise damaged("a stream of a segment does not decode")
        return streams

    def _slice(self, rows: Rows, at: slice, run: _Run) -> LayerSlice:
        (keys, values), (cos, sin), unit = rows.pair, run.rope, units(rows, self._coder.model.channels)
        ones, count = constant(1.0, (1, self.width), CPU), len(range(rows.count)[at])
        given = unit, ones, ones, cos[at], sin[at], np.empty((0, count), np.int32)
        return LayerSlice(keys[:, at], values[:, at], *given, [0, count], ggml=rows.ggml)


def _room_like(part: Array) -> Array:
    return arrays.empty(part.shape, part.dtype, part.device)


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
    fits_on_caches = in_segments = on_gpu = True
    quantisers: ClassVar[tuple[type[Quantiser], ...]] = (Scanned,)

    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None:
        tensors, self._kernels = profile.tensors(), kernels
        self._rotary, self._layers = Rotary.read(tensors.under("rope").on(kernels.device)), list[list[_Group]]()
        self._channels = [shape.channels for shape in profile.info.shapes]
        self.segments_at_once = max(_CHANNELS_READ // sum(self._channels), 1)  # That a GPU should decode.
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
        unchecked: list[Array],
        stored: Sequence[Chunk] = (),
        fidelity: Fidelity | None = None,
    ) -> Task[tuple[list[list[Bytes]], Sums | None]]:
        """Decode chunks of one segment into `cache`, or encode them from it if they have no streams.

        Returns each chunk's stream for each layer, and the checksums of the keys and values as they are restored. A
        GPU's decoder gives no checksums, since the host would have to wait for them.

        Args:
            stretch: The RoPE regime's frequency factors.
            tokens: The ids from the segment's start to the end of `chunks`.
            past: The segment's earlier chunks. One that the sequence leaves midway has an earlier `stop`.
            unchecked: A GPU adds to it its answers to whether the streams were intact, which the caller must check.
            stored: The segment up to the end of `chunks`, in other chunks. They are encoded in place of `cache`.
            fidelity: It is shown each layer's rows, and what they are restored as.
        """
        start, stop, decoding = chunks[0].start, chunks[-1].stop, bool(chunks[0].streams)
        bounds, layers = [start, *(chunk.stop for chunk in chunks)], cache.slice(start, stop).attention
        # Rounded as an engine's are in bf16, these would stretch a key that is rotated back and forth.
        positions, on_gpu = arrays.to_device(np.arange(start, stop), cache.array_device), self._kernels.name == "triton"
        cos, sin = self._rotary.scaled(stretch).for_coder(positions, FP32)
        matches = functools.cache(lambda count: find_matches(tokens[-count:]))
        novelties = functools.cache(lambda count: token_steps.novelty(matches(count)))
        streams: list[list[Bytes]] = [[b""] * len(layers) for _ in chunks]
        sums, own = np.zeros((len(chunks), len(layers), 2, 2), np.uint32), threading.local()
        room = 2 * len(tokens) * max(group.width for groups in self._layers for group in groups)

        def code_layer(layer: int) -> Task[None]:
            rows, groups = predicted_rows(layers[layer]), self._layers[layer]
            first = stop - rows.count
            counts = [count for chunk in chunks if (count := chunk.stop - max(chunk.start, first)) > 0]
            if not counts:
                return
            earlier = past if first == start else ()
            parts = _earlier_parts([*earlier, *chunks] if decoding else earlier, layer)
            # A wanted chunk's stream holds just its rows, unless the chunk is left midway and so has no digest.
            held = [part.rows if x.digest else part.used for part, x in zip(parts[::-1], chunks[::-1], strict=False)]
            if decoding and not held[len(counts) - 1 :: -1] == [x.used for x in parts[-len(counts) :]] == counts:
                raise damaged(f"the streams of layer {layer} do not hold its rows")
            if not hasattr(own, "scratch"):
                own.scratch = None if on_gpu else np.empty(room, FP32)
            written, target = ((), rows) if decoding else (counts, rows.map(_room_like))
            length = sum(part.used for part in parts) + sum(written)
            rope = cos[first - start :], sin[first - start :]
            run = _Run(matches(length), novelties(length)[-rows.count :], written, rope, own.scratch, unchecked)
            sources: Sequence[Rows | list[Part]] = (
                _by_group(_earlier_parts(stored, layer), len(groups)) if stored else list(grouped_rows(rows))
            )
            jobs = zip(groups, _by_group(parts, len(groups)), sources, grouped_rows(target), strict=True)
            work = (group.code(chunks[0].qp, run, its, None if decoding else x, to) for group, its, x, to in jobs)
            coded = yield from tasks.together(work) if on_gpu else tasks.sequentially(work)
            if fidelity:
                fidelity.add(rows, target)
            if not (decoding and on_gpu):
                sums[:, layer] = yield from call(self._kernels.checksum, target.pair, stop, bounds)
            for at, (count, *each) in enumerate(zip(written, *coded, strict=True), len(chunks) - len(counts)):
                streams[at][layer] = bytes([bounds[at + 1] - bounds[at] - count, count - 1]) + join_pieces(each)

        if on_gpu:
            at_once = max((_CHANNELS_READ if decoding else _CHANNELS_WRITTEN) // max(self._channels), 1)
            for first in range(0, len(layers), at_once):
                yield from tasks.together(map(code_layer, range(len(layers))[first : first + at_once]))
        else:
            threads.share(lambda layer: tasks.finish(code_layer(layer)), range(len(layers)))
        return streams, None if decoding and on_gpu else sums.reshape(len(chunks), -1, 2)
