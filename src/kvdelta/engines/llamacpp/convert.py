"""Converting between a slot's cells and a `KVCache`'s rows.

A slot file does not say how a cell divides into heads, nor in what order a key's channels are. A `HeadLayout` does.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP8_E5M2, FP32, Array
from kvdelta.cache import KVCache, Shape, contents_of, memory
from kvdelta.cache.layers import Rows, rows_of
from kvdelta.codec import Codec, encoder_of
from kvdelta.codec.decoder import Allocator
from kvdelta.engines.llamacpp.forms import AttentionForm, PartForm
from kvdelta.engines.llamacpp.slots import Attention
from kvdelta.format.frame import Chunk
from kvdelta.kernels.elements import as_integers
from kvdelta.kernels.ggml import NUMBERS, Ggml, GgmlType
from kvdelta.kernels.interface import BLOCK

LATENT_PARTS = ("rope", "latent")  # Predictors want the part with RoPE first. A cell has it last.
_PROBED_TOKENS = 128
_USUAL_LATENT_ROPE = 64
_SMALLEST_ROTATION = 64


@dataclass(frozen=True)
class HeadLayout:
    """How the cells of one section divide into heads.

    Args:
        shapes: Each layer's. In a latent layer, the channels with RoPE count as keys, and the others as values.
        interleaved: Whether the pairs of a key's RoPE are neighbours in the slot, and half a head apart in the cache.
        rotations: The sizes of the Hadamard matrices by which llama.cpp rotated keys and values before it quantised
            them. 1 stands for none.
    """

    shapes: tuple[Shape, ...]
    interleaved: bool = False
    rotations: tuple[int, int] = (1, 1)
    window: int | None = None

    @classmethod
    def of(cls, form: AttentionForm, shapes: Sequence[Shape]) -> "HeadLayout":
        """Use the rotations that the file records, or else those that llama.cpp gives heads of these sizes."""
        if form.rotations or not shapes:
            keys, values = (max(size, 1) for size in form.rotations or (1, 1))
        else:
            key_dim, value_dim = (shapes[0].key_dim, shapes[0].value_dim) if form.values else (shapes[0].channels, 1)
            largest_power_of_two = key_dim & -key_dim
            keys = largest_power_of_two if _is_rotated(form.keys, key_dim) else 1
            values = _SMALLEST_ROTATION if _is_rotated(form.values, value_dim) else 1
        return cls(tuple(shapes), rotations=(keys, values if form.values else keys))


def _is_rotated(parts: Sequence[PartForm], head_dim: int) -> bool:
    return bool(parts) and parts[0].type.is_quantised and head_dim % _SMALLEST_ROTATION == 0


def shapes_of(form: AttentionForm, key_dim: int | None = None, value_dim: int | None = None) -> tuple[Shape, ...]:
    """Return each layer's shape, with heads of these sizes where they fit, and otherwise with one wide head.

    In a latent layer, `key_dim` is the number of channels with RoPE.
    """

    def heads(part: PartForm, dim: int | None) -> tuple[int, int]:
        fits = dim and not part.channels % dim and not dim % part.type.channels
        return (part.channels // dim, dim) if dim and fits else (1, part.channels)

    def latent(part: PartForm) -> Shape:
        rope, block = key_dim or _USUAL_LATENT_ROPE, part.type.channels
        rope = rope if rope < part.channels and not rope % block else part.channels // block // 2 * block
        return Shape(1, rope, 1, part.channels - rope)

    if not form.values:
        return tuple(map(latent, form.keys))
    return tuple(Shape(*heads(k, key_dim), *heads(v, value_dim)) for k, v in zip(form.keys, form.values, strict=True))


def fits(form: AttentionForm, shapes: Sequence[Shape]) -> bool:
    """Whether a section has as many layers as `shapes`, of the same widths."""
    pairs = zip(shapes_of(form), shapes, strict=False)
    widths = ((ours.key_channels, ours.channels) == (theirs.key_channels, theirs.channels) for ours, theirs in pairs)
    return len(form.keys) == len(shapes) and all(widths)


def is_predictable(form: AttentionForm) -> bool:
    """Whether the predictors can read a section's types. Rows of any other type are only packed."""
    return all(len({x.number for x in pair}) == 1 or _are_ggml(pair) for pair in _pairs(form)) and all(
        part.type.channels == 1 or part.type.name in NUMBERS for part in (*form.keys, *form.values)
    )


def _pairs(form: AttentionForm) -> Iterator[tuple[PartForm, PartForm]]:
    return zip(form.keys, form.values or form.keys, strict=True)


def _are_ggml(pair: tuple[PartForm, PartForm]) -> bool:
    """Whether a layer's keys and values must be held as ggml's bytes, since no one dtype describes both."""
    same_floats = pair[0].number == pair[1].number and pair[0].type.channels == 1
    return not same_floats and all(part.type.name in NUMBERS and not part.channels % BLOCK for part in pair)


def _empty_rows(form: AttentionForm, layer: int, layout: HeadLayout) -> Rows:
    """Return a layer with the parts and dtypes that a cache needs for these cells, and no rows yet."""
    pair, shape = (form.keys[layer], (form.values or form.keys)[layer]), layout.shapes[layer]
    sizes = [(shape.key_heads, shape.key_dim), (shape.value_heads, shape.value_dim)]
    is_ggml = _are_ggml(pair) and not any(dim % BLOCK for _, dim in sizes)
    parts, kinds = {}, []
    for index, name in enumerate(("keys", "values") if form.values else LATENT_PARTS):
        kind, (heads, dim), rotation = pair[index].type, sizes[index], layout.rotations[index]
        # Blocks that no predictor models pass as FP8, in which any byte is kept exactly.
        dtype = np.dtype(np.uint8) if is_ggml else FP8_E5M2 if kind.is_quantised else kind.dtype
        parts[name] = np.empty((heads, 0, dim // kind.channels * kind.size // dtype.itemsize), dtype)
        if rotation < BLOCK or rotation.bit_count() != 1 or dim % rotation:  # The kernels cannot undo it.
            rotation = 1
        kinds.append(Ggml(cast(GgmlType, kind.name), rotation, layout.interleaved and not index))
    return rows_of(parts, {}, layout.window, (kinds[0], kinds[1]) if is_ggml else None)


def aligned(section: Attention, layer: int, rows: Rows, interleaved: bool) -> Iterator[tuple[Array, Array]]:
    """Yield pairs of integer views, of the slot's cells and of the same elements in `rows`, as [heads, tokens, n]."""
    own, parts = section.keys[layer], list(rows.parts.values())
    if section.values:
        cells = [own, section.values[layer]]
    else:
        middle = parts[1].shape[2] * parts[1].itemsize // own.itemsize
        cells = [own[:, middle:], own[:, :middle]]
    for index, (theirs, ours) in enumerate(zip(cells, parts, strict=True)):
        theirs = as_integers(theirs).reshape(len(theirs), len(ours), -1).swapaxes(0, 1)
        ours = ours.view(theirs.dtype)
        if interleaved and not index and not rows.ggml:
            half = ours.shape[2] // 2
            yield from ((theirs[..., 0::2], ours[..., :half]), (theirs[..., 1::2], ours[..., half:]))
        else:
            yield theirs, ours


def to_cache(
    section: Attention,
    cells: Array,
    tokens: Array,
    layout: HeadLayout,
    allocate: Allocator = memory.allocate,
    copied: Callable[[], None] = lambda: None,
) -> KVCache:
    """Copy a section's `cells`, in that order, into the last rows of a new cache of `tokens`."""
    layers = [_empty_rows(section.form, layer, layout) for layer in range(len(section.keys))]
    empty = contents_of(KVCache.from_layers([], layers))
    kv = allocate(empty.with_firsts(0, len(tokens), [len(tokens) - len(cells)] * len(layers)), tokens)
    in_order = not len(cells) or bool((np.diff(cells) == 1).all())
    picked = slice(int(cells[0]), int(cells[-1]) + 1) if in_order and len(cells) else cells
    for layer, rows in enumerate(kv.attention):
        for theirs, ours in aligned(section, layer, rows, layout.interleaved):
            ours[...] = theirs[:, picked]
        copied()
    return kv


def first_cells(section: Attention, tokens: Array, layout: HeadLayout, count: int | None = None) -> KVCache:
    """Copy the cells of a section's first `count` positions into a cache."""
    cells = section.positions.argsort()[:count]
    return to_cache(section, cells, tokens[section.positions[cells]], layout)


def fill(section: Attention, layers: Sequence[Rows], stop: int, interleaved: bool) -> None:
    """Copy rows that end at position `stop` into whichever cells are theirs. The cells must be in order."""
    first = int(section.positions[0])
    for layer, rows in enumerate(layers):
        if (count := min(rows.count, stop - first)) > 0:
            for theirs, ours in aligned(section, layer, rows, interleaved):
                theirs[:, stop - count - first : stop - first] = ours[:, rows.count - count :]


def best_layout(codec: Codec, section: Attention, tokens: Array, shapes: tuple[Shape, ...]) -> HeadLayout:
    """Find the layout under which a codec's profile predicts the first tokens best.

    llama.cpp reorders some models' keys, and the file does not say which. A profile that was fitted on a store's own
    chunks also knows values only as they are stored, still rotated.
    """
    plain = HeadLayout.of(section.form, shapes)
    if not codec.profile or codec.prediction.replays or any(shape.key_dim % 2 for shape in shapes):
        return plain

    def misfit(layout: HeadLayout) -> float:
        kv = first_cells(section, tokens, layout, _PROBED_TOKENS)
        if codec.prediction.in_segments:
            return len(codec.compress(kv))
        coding = encoder_of(codec).loader.coding(codec.prediction, kv)
        chunk = Chunk(0, len(kv), qp=coding.quantiser.qp_for(codec.bits or 0) if coding.quantiser else 0)
        if not coding.quantiser or coding.quantiser.fitted:
            return next(coding.encode([chunk])).size
        span = coding.encoding([chunk])  # TurboQuant's size is fixed, so compare its errors instead.
        list(coding.layers(span))
        pairs = (
            (rows.readable(*rows.pair)[0] for rows in pair)
            for pair in zip(span.cache.attention, kv.attention, strict=True)
        )
        with arrays.ignoring_float_errors():
            return sum(float(np.abs(a.astype(FP32) - b.astype(FP32)).sum()) for a, b in pairs)

    rotations = dict.fromkeys([plain.rotations, (plain.rotations[0], 1)])
    return min(
        (dataclasses.replace(plain, interleaved=x, rotations=y) for x in (False, True) for y in rotations), key=misfit
    )
