"""Changes to numbers, bytes and JSON. Each takes all its choices from `chance`, a `random.Random`."""

import json
import math
import struct

_EDGES = sorted(
    {2**power + step for power in (0, 1, 2, 4, 5, 6, 7, 8, 10, 15, 16, 24, 31, 32, 63, 64) for step in (-1, 0, 1)}
)
_FLOATS = (0.0, -0.0, -1.0, 0.5, 1e-45, 1e-30, 1e30, 3e38, -3e38, math.inf, -math.inf, math.nan)
_OTHERS = (None, True, False, "", "\0", "\ud800", "../x", "x" * 5000, 1e308, 1e-320, 10**400, [], [[]], {}, [{}])


def number(chance, old):
    if chance.random() < 0.5:
        return chance.choice((old + 1, old - 1, old * 2, old // 2, -old, old + chance.randrange(-32, 33)))
    return chance.choice(_EDGES) * chance.choice((1, 1, 1, -1))


def splice(chance, data):
    """Return `data` with one change, often near the start, where the sizes are."""
    at = chance.randrange(min(chance.choice((4, 16, len(data), len(data))), len(data)) + 1)
    size, kind = chance.choice((1, 1, 2, 4, 8)), chance.randrange(8)
    if kind < 2 and at < len(data):
        new, size = bytes([data[at] ^ 1 << chance.randrange(8)]), 1
    elif kind < 4:
        new = (number(chance, int.from_bytes(data[at : at + size], "little")) % 256**size).to_bytes(size, "little")
    elif kind == 4:
        new = chance.randbytes(size)
    elif kind == 5:
        new, size = data[chance.randrange(len(data) + 1) :][: chance.choice((0, 1, 2, 4, 64))], chance.choice((0, size))
    elif kind == 6:
        size = chance.randrange(len(data) - at + 1)
        new = chance.choice((bytes(size), b"\xff" * size, chance.randbytes(size)))
    else:
        new, size = b"", chance.choice((size, len(data)))
    return data[:at] + new + data[at + size :]


def spoil(chance, data, form):
    """Return an array of items in the `struct` format `form`, with one or all of them replaced."""
    size = struct.calcsize(form)
    if len(data) < size:
        return data
    at = chance.randrange(len(data) // size) * size
    if form == "f":
        new = struct.pack("f", chance.choice(_FLOATS))
    else:
        new = (number(chance, struct.unpack_from(form, data, at)[0]) % 256**size).to_bytes(size, "little")
    return new * (len(data) // size) if chance.random() < 0.3 else data[:at] + new + data[at + size :]


def _places(value):
    """Yield every (container, key) inside `value`, at any depth."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


class Json:
    """Mutates JSON records. It learns from examples which fields go together, and what values they take."""

    def __init__(self, examples):
        self._values, self._neighbours = {}, {}
        for owner, key in _places(list(examples)):
            if isinstance(owner, dict):
                self._values.setdefault(key, {})[json.dumps(owner[key])] = None
                self._neighbours.setdefault(key, {}).update(dict.fromkeys(owner))

    def __call__(self, chance, record):
        record = json.loads(json.dumps(record))
        if not (places := list(_places(record))):
            return record
        owner, key = chance.choice(places)
        old, kind = owner[key], chance.randrange(10)
        if kind == 0:
            del owner[key]
        elif kind == 1:
            owner[key] = chance.choice((*_OTHERS, *_FLOATS))
        elif kind < 5 and key in self._values:
            key = chance.choice(list(self._neighbours[key]))
            owner[key] = json.loads(chance.choice(list(self._values[key])))
        elif isinstance(old, bool):
            owner[key] = not old
        elif isinstance(old, int):
            owner[key] = number(chance, old)
        elif isinstance(old, float):
            owner[key] = chance.choice(_FLOATS)
        elif isinstance(old, list):
            owner[key] = chance.choice((old[1:], old * 2, old[::-1], [*old, number(chance, 0)]))
        elif isinstance(old, str) and key in self._values:
            owner[key] = chance.choice((old[:-1], json.loads(chance.choice(list(self._values[key])))))
        return record
