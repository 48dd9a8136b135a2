"""Between a slot's cells and a `KVCache`'s rows.

A slot does not say how its rows divide into heads, nor in what order a key's channels are. A `Reading` does.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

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

LATENT_PARTS = ("rope", "latent")  # A latent cell has them the other way round. Predictors want the rotated one first.
_PROBED_TOKENS = 128
_USUAL_LATENT_ROPE = 64
_SMALLEST_TURN = 64


@dataclass(frozen=True)
class Reading:
    """How to read one section.

    Args:
        shapes: Of each layer. A latent layer's keys are its rotated channels, and its values the others.
        interleaved: Whether a key's rotated pairs are neighbours in the slot, and half a head apart in the cache.
        turns: The sizes of the Hadamard matrices that quantised keys and values are taken to be turned by.
    """

    shapes: tuple[Shape, ...]
    interleaved: bool = False
    turns: tuple[int, int] = (1, 1)
    window: int | None = None

    @classmethod
    def of(cls, form: AttentionForm, shapes: Sequence[Shape]) -> "Reading":
        """With the turns that the file records, or else with those that llama.cpp gives such heads."""
        if form.turns or not shapes:
            keys, values = (max(turn, 1) for turn in form.turns or (1, 1))
        else:
            key_dim, value_dim = (shapes[0].key_dim, shapes[0].value_dim) if form.values else (shapes[0].channels, 1)
            quantised = (bool(parts) and parts[0].type.channels > 1 for parts in (form.keys, form.values))
            usual = zip(quantised, (key_dim, value_dim), (key_dim & -key_dim, _SMALLEST_TURN), strict=True)
            keys, values = (turn if turned and not dim % _SMALLEST_TURN else 1 for turned, dim, turn in usual)
        return cls(tuple(shapes), turns=(keys, values if form.values else keys))


def shapes_of(form: AttentionForm, key_dim: int | None = None, value_dim: int | None = None) -> tuple[Shape, ...]:
    """With heads of these sizes where they fit, and otherwise with one wide head.

    In a latent layer, `key_dim` is the number of rotated channels.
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
    pairs = zip(shapes_of(form), shapes, strict=False)
    widths = ((ours.key_channels, ours.channels) == (theirs.key_channels, theirs.channels) for ours, theirs in pairs)
    return len(form.keys) == len(shapes) and all(widths)


def is_predictable(form: AttentionForm) -> bool:
    """Whether the predictors model its types. Rows of any other are only packed."""
    return all(len({x.number for x in pair}) == 1 or _are_ggml(pair) for pair in _pairs(form)) and all(
        part.type.channels == 1 or part.type.name in NUMBERS for part in (*form.keys, *form.values)
    )


def _pairs(form: AttentionForm) -> Iterator[tuple[PartForm, PartForm]]:
    return zip(form.keys, form.values or form.keys, strict=True)


def _are_ggml(pair: tuple[PartForm, PartForm]) -> bool:
    same_floats = pair[0].number == pair[1].number and pair[0].type.channels == 1
    return not same_floats and all(part.type.name in NUMBERS and not part.channels % BLOCK for part in pair)


def _empty_rows(form: AttentionForm, layer: int, reading: Reading) -> Rows:
    """A layer with no rows yet."""
    pair, shape = (form.keys[layer], (form.values or form.keys)[layer]), reading.shapes[layer]
    sizes = [(shape.key_heads, shape.key_dim), (shape.value_heads, shape.value_dim)]
    is_ggml = _are_ggml(pair) and not any(dim % BLOCK for _, dim in sizes)
    parts, kinds = {}, []
    for index, name in enumerate(("keys", "values") if form.values else LATENT_PARTS):
        kind, (heads, dim), turn = pair[index].type, sizes[index], reading.turns[index]
        # Blocks that no predictor models pass as FP8, in which any byte is kept exactly.
        dtype = torch.uint8 if is_ggml else torch.float8_e5m2 if kind.channels > 1 else kind.dtype
        parts[name] = torch.empty(heads, 0, dim // kind.channels * kind.size // dtype.itemsize, dtype=dtype)
        turn = turn if turn >= BLOCK and turn.bit_count() == 1 and not dim % turn else 1
        kinds.append(Ggml(cast(GgmlType, kind.name), turn, reading.interleaved and not index))
    return rows_of(parts, {}, reading.window, (kinds[0], kinds[1]) if is_ggml else None)


def aligned(section: Attention, layer: int, rows: Rows, interleaved: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """For each part, integer views of one form, [heads, cells or rows, ...]: of the cells, and of `rows`."""
    own, parts = section.keys[layer], list(rows.parts.values())
    if section.values:
        cells = [own, section.values[layer]]
    else:
        middle = parts[1].shape[2] * parts[1].itemsize // own.itemsize
        cells = [own[:, middle:], own[:, :middle]]
    for index, (theirs, ours) in enumerate(zip(cells, parts, strict=True)):
        theirs = as_integers(theirs).unflatten(1, (len(ours), -1)).transpose(0, 1)
        ours = ours.view(theirs.dtype)
        if interleaved and not index and not rows.ggml:
            theirs, ours = theirs.unflatten(2, (-1, 2)).transpose(2, 3), ours.unflatten(2, (2, -1))
        yield theirs, ours


def to_cache(
    section: Attention,
    cells: Tensor,
    tokens: Tensor,
    reading: Reading,
    allocate: Allocator = memory.allocate,
    copied: Callable[[], None] = lambda: None,
) -> KVCache:
    """A cache of `tokens` whose last rows are the section's `cells`, in that order."""
    layers = [_empty_rows(section.form, layer, reading) for layer in range(len(section.keys))]
    empty = contents_of(KVCache.from_layers([], layers))
    kv = allocate(empty.with_firsts(0, len(tokens), [len(tokens) - len(cells)] * len(layers)), tokens)
    in_order = not len(cells) or bool((cells.diff() == 1).all())
    picked = slice(int(cells[0]), int(cells[-1]) + 1) if in_order and len(cells) else cells
    for layer, rows in enumerate(kv.attention):
        for theirs, ours in aligned(section, layer, rows, reading.interleaved):
            ours.copy_(theirs[:, picked])
        copied()
    return kv


def first_cells(section: Attention, tokens: Tensor, reading: Reading, count: int | None = None) -> KVCache:
    """In the order of their positions."""
    cells = section.positions.argsort()[:count]
    return to_cache(section, cells, tokens[section.positions[cells]], reading)


def fill(section: Attention, layers: Sequence[Rows], stop: int, interleaved: bool) -> None:
    """Copy rows that end at position `stop` into whichever cells are theirs. The cells must be in order."""
    first = int(section.positions[0])
    for layer, rows in enumerate(layers):
        if (count := min(rows.count, stop - first)) > 0:
            for theirs, ours in aligned(section, layer, rows, interleaved):
                theirs[:, stop - count - first : stop - first].copy_(ours[:, rows.count - count :])


def best_reading(codec: Codec, section: Attention, tokens: Tensor, shapes: tuple[Shape, ...]) -> Reading:
    """The one under which a codec's profile predicts the first tokens best.

    llama.cpp reorders some models' keys, and the file does not say which. A profile that was fitted on a store's own
    chunks also knows values only as they are stored, still turned.
    """
    plain = Reading.of(section.form, shapes)
    if not codec.profile or codec.prediction.replays or any(shape.key_dim % 2 for shape in shapes):
        return plain

    def misfit(reading: Reading) -> float:
        kv = first_cells(section, tokens, reading, _PROBED_TOKENS)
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
        return sum(float((a.float() - b.float()).abs().sum()) for a, b in pairs)

    turns = dict.fromkeys([plain.turns, (plain.turns[0], 1)])
    return min((dataclasses.replace(plain, interleaved=x, turns=y) for x in (False, True) for y in turns), key=misfit)
