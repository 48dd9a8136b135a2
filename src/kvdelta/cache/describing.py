"""From layers to their description in a header, and back."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from kvdelta.cache.layers import Layer, Rows, State, combine, rows_of
from kvdelta.errors import CacheError
from kvdelta.format import contents as described
from kvdelta.format.contents import DTYPE_NAMES, DTYPES, Contents, Part, States

_PAIR = ["keys", "values"]


def is_plain(layers: Sequence[Rows]) -> bool:
    """Whether they are just keys and values of one dtype, and either all have scales or none has."""
    kinds = {(part.dtype, name in layer.scales) for layer in layers for name, part in layer.parts.items()}
    return len(kinds) <= 1 and all(list(layer.parts) == _PAIR and not layer.ggml for layer in layers)


def describe_rows(
    layers: Sequence[Rows], start: int, stop: int
) -> tuple[tuple[described.Layer, ...], tuple[tuple[float, ...], ...]]:
    """The `layers` and the `scales` of a `Contents`."""
    plain, found = is_plain(layers), []
    for layer in layers:
        first = stop - layer.count
        parts = () if plain else tuple(_row_part(layer, name) for name in layer.parts)
        shape, kind = layer.shape if plain else None, layer.window is not None
        found.append(
            described.Layer(shape, "sliding" if kind else "full", layer.window, first if first > start else None, parts)
        )
    scales = [tuple(layer.scales[name].tolist()) for name in _PAIR for layer in layers if plain and layer.scales]
    return tuple(found), tuple(scales)


def _row_part(layer: Rows, name: str) -> Part:
    part, scales = layer.parts[name], tuple(layer.scales[name].tolist()) if name in layer.scales else ()
    ggml = layer.ggml[layer.pair_names.index(name)] if layer.ggml else None
    return Part(name, DTYPE_NAMES[part.dtype], (part.shape[0], part.shape[2]), scales, ggml)


def describe_states(states: Mapping[int, State]) -> tuple[States, ...]:
    groups = defaultdict[tuple[Part, ...], list[int]](list)
    for index, state in states.items():
        groups[tuple(Part(name, DTYPE_NAMES[x.dtype], tuple(x.shape)) for name, x in state.parts.items())].append(index)
    return tuple(States(tuple(indices), parts) for parts, indices in groups.items())


def layers_of(contents: Contents, tensors: Iterable[Tensor]) -> list[Layer]:
    """`tensors` come in the order of `contents.slots`."""
    source, count = iter(tensors), len(contents.layers)
    rows: list[Rows | None] = []
    for index, layer in enumerate(contents.layers):
        names = [part.name for part in layer.parts] or _PAIR
        numbers = [part.scales for part in layer.parts] or contents.scales[index::count]
        scales = {
            name: torch.tensor(each, dtype=torch.float32)
            for name, each in zip(names, numbers, strict=False)
            if each or not layer.parts
        }
        kinds = [part.ggml for part in layer.parts if part.ggml]
        ggml = (kinds[0], kinds[1]) if kinds else None
        rows.append(rows_of({name: next(source) for name in names}, scales, layer.window, ggml))

    def tensor(part: Part) -> Tensor:
        return (
            next(source) if contents.holds_state else torch.empty(part.shape, dtype=DTYPES[part.dtype], device="meta")
        )

    states = {i: State({part.name: tensor(part) for part in parts}) for i, parts in contents.state_parts().items()}
    return [combine(each, states.get(index)) for index, each in enumerate(with_gaps(rows, contents.placeholders))]


def with_gaps(rows: Sequence[Rows | None], placeholders: Sequence[int]) -> list[Rows | None]:
    """With None at each placeholder."""
    if list(placeholders) != sorted(set(placeholders) & set(range(len(rows) + len(placeholders)))):
        raise CacheError(f"Placeholders {tuple(placeholders)} are not layer indices in rising order.")
    found = list(rows)
    for index in placeholders:
        found.insert(index, None)
    return found
