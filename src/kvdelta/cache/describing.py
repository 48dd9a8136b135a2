"""Converting between a cache's layers and their description in a header, a `Contents`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.cache.layers import Layer, Rows, State, combine, rows_of, without_data
from kvdelta.errors import CacheError
from kvdelta.format import contents as described
from kvdelta.format.contents import DTYPE_NAMES, DTYPES, Contents, Part, States

_KEYS_AND_VALUES = ["keys", "values"]


def _is_plain(layers: Sequence[Rows]) -> bool:
    """Whether the layers are only keys and values of one dtype, and either all have scales or none has."""
    kinds = {(part.dtype, name in layer.scales) for layer in layers for name, part in layer.parts.items()}
    return len(kinds) <= 1 and all(list(layer.parts) == _KEYS_AND_VALUES and not layer.ggml for layer in layers)


def describe_rows(
    layers: Sequence[Rows], start: int, stop: int
) -> tuple[tuple[described.Layer, ...], tuple[tuple[float, ...], ...]]:
    """Return the `layers` and `scales` fields of a `Contents` for these layers."""
    plain, found = _is_plain(layers), []
    for layer in layers:
        first = stop - layer.count
        found.append(
            described.Layer(
                shape=layer.shape if plain else None,
                kind="full" if layer.window is None else "sliding",
                window=layer.window,
                first=first if first > start else None,
                parts=() if plain else tuple(_row_part(layer, name) for name in layer.parts),
            )
        )
    scales = [
        tuple(layer.scales[name].tolist()) for name in _KEYS_AND_VALUES for layer in layers if plain and layer.scales
    ]
    return tuple(found), tuple(scales)


def _row_part(layer: Rows, name: str) -> Part:
    part, scales = layer.parts[name], tuple(layer.scales[name].tolist()) if name in layer.scales else ()
    ggml = layer.ggml[layer.pair_names.index(name)] if layer.ggml else None
    return Part(name, DTYPE_NAMES[part.dtype], (part.shape[0], part.shape[2]), scales, ggml)


def describe_states(states: Mapping[int, State]) -> tuple[States, ...]:
    """Return the `states` field of a `Contents`, in which layers with states of one form share an entry."""
    groups = defaultdict[tuple[Part, ...], list[int]](list)
    for index, state in states.items():
        groups[tuple(Part(name, DTYPE_NAMES[x.dtype], tuple(x.shape)) for name, x in state.parts.items())].append(index)
    return tuple(States(tuple(indices), parts) for parts, indices in groups.items())


def layers_of(contents: Contents, tensors: Iterable[Array]) -> list[Layer]:
    """Build the layers that `contents` describes from `tensors`, which come in the order of `contents.slots`."""
    source, count = iter(tensors), len(contents.layers)
    rows: list[Rows | None] = []
    for index, layer in enumerate(contents.layers):
        names = [part.name for part in layer.parts] or _KEYS_AND_VALUES
        scale_values = [part.scales for part in layer.parts] or contents.scales[index::count]
        scales = {
            name: np.array(each, FP32)
            for name, each in zip(names, scale_values, strict=False)
            if each or not layer.parts
        }
        kinds = [part.ggml for part in layer.parts if part.ggml]
        ggml = (kinds[0], kinds[1]) if kinds else None
        rows.append(rows_of({name: next(source) for name in names}, scales, layer.window, ggml))

    def state_part(part: Part) -> Array:
        if contents.holds_state:
            return next(source)
        return without_data(part.shape, DTYPES[part.dtype])

    states = {
        index: State({part.name: state_part(part) for part in parts}, held=contents.holds_state)
        for index, parts in contents.state_parts().items()
    }
    return [combine(each, states.get(index)) for index, each in enumerate(with_gaps(rows, contents.placeholders))]


def with_gaps(rows: Sequence[Rows | None], placeholders: Sequence[int]) -> list[Rows | None]:
    """Return `rows` with None inserted at each index in `placeholders`."""
    if list(placeholders) != sorted(set(placeholders) & set(range(len(rows) + len(placeholders)))):
        raise CacheError(f"Placeholders {tuple(placeholders)} are not layer indices in rising order.")
    found = list(rows)
    for index in placeholders:
        found.insert(index, None)
    return found
