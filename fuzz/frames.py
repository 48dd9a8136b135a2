"""Frames taken apart, changed, and written again with sound checksums. The writer follows docs/format.md."""

import json
import struct
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from fuzz import mutations
from kvdelta.format import records
from kvdelta.format.frame import MAGIC, Frame

_RARE_FIELDS = {  # For the mutator to learn, since few seeds have them.
    "contents": {
        "start": 0,
        "placeholders": [1],
        "layers": [{"shape": {}, "kind": "sliding", "window": 4, "first": 2}],
    },
    "prediction": {"predictor": "linear", "stretch": [0.5, 1.0, 2.0, 1e-9]},
    "producer": {"identity": "", "rope": "dynamic:99"},
}


class Parts(NamedTuple):
    header: dict
    tokens: bytes
    chunks: list  # Of [tokens, parameter, digest, streams].
    state: bytes = b""  # The record's body.

    @classmethod
    def of(cls, blob):
        frame = Frame(blob)
        chunks = [[c.stop - c.start, c.parameter, c.digest, list(map(bytes, c.streams))] for c in frame.chunks()]
        state = b""
        if frame.header.contents.holds_state:
            digest, streams = frame.state()
            state = struct.pack(f"<I16s{len(streams)}I", len(streams), digest, *map(len, streams)) + b"".join(streams)
        return cls(json.loads(records.to_json(frame.header)), frame.tokens.astype("<u4").tobytes(), chunks, state)


def opening(chance, magic, header, version=1):
    """Return the bytes that start a file, and the header's checksum."""
    text = json.dumps(header).encode()
    text = mutations.splice(chance, text) if chance.random() < 0.03 else text
    seed = xxh3_64_intdigest(text)
    return struct.pack("<8sIIQ", magic, version, len(text), seed) + text, seed


def write(chance, parts):
    usual = 3 if '"sequential"' in json.dumps(parts.header) else 2
    first, seed = opening(chance, MAGIC, parts.header, chance.randint(1, 3) if chance.random() < 0.15 else usual)
    bodies = [parts.tokens] + [
        struct.pack(f"<II16s{len(streams)}I", tokens % 2**32, parameter % 2**32, digest, *map(len, streams))
        + b"".join(streams)
        for tokens, parameter, digest, streams in parts.chunks
    ]
    bodies += [parts.state] if parts.state else []
    return first + b"".join(
        body + struct.pack("<Q", xxh3_64_intdigest(body, seed ^ i)) for i, body in enumerate(bodies)
    )


def _fitted(parts):
    """Return the parts with as many tokens and streams as their header declares, so that the parser passes them."""
    try:
        contents, listed = parts.header["contents"], bool(parts.tokens)
        count, layers = contents["stop"] - contents["start"], sum(each.get("times", 1) for each in contents["layers"])
        if not (isinstance(count, int) and 0 <= count <= (600 if listed else 2**32) and 0 <= layers <= 1024):
            return parts
        replays, (_, parameter, digest, streams) = parts.header["prediction"]["predictor"] == "replay", parts.chunks[-1]
        lengths = [count] if replays or not listed else [min(count - done, 256) for done in range(0, count, 256)]
        streams = (streams * layers)[: 1 if replays else layers]
        tokens = b"" if replays and "profile" in parts.header["prediction"] else (parts.tokens * 600)[: 4 * count]
        return Parts(parts.header, tokens, [[length, parameter, digest, streams] for length in lengths])
    except (AttributeError, IndexError, KeyError, TypeError, OverflowError):  # The header is beyond help.
        return parts


class Mutator:
    def __init__(self, seeds):
        self._json = mutations.Json([_RARE_FIELDS, *(parts.header for parts in seeds)])

    def __call__(self, chance, parts):
        for _ in range(chance.choice((1, 1, 1, 2, 3))):
            parts = self._step(chance, parts)
        blob = write(chance, parts)
        return mutations.splice(chance, blob) if chance.random() < 0.05 else blob

    def _step(self, chance, parts):
        kind, chunks = chance.randrange(20), [[*chunk[:3], list(chunk[3])] for chunk in parts.chunks]
        if kind < 9 or not chunks:
            parts = parts._replace(header=self._json(chance, parts.header))
            return _fitted(parts) if chance.random() < 0.4 else parts
        if parts.state and chance.random() < 0.3:
            return parts._replace(state=mutations.splice(chance, parts.state))
        if kind == 9:
            return parts._replace(tokens=mutations.spoil(chance, parts.tokens, "I"))
        chunk = chance.choice(chunks)
        if kind == 10:
            chunks.insert(chance.randrange(len(chunks)), chunks.pop())
            moved = chance.randrange(-4, 5)
            chunks[0][0], chunks[-1][0] = chunks[0][0] + moved, chunks[-1][0] - moved
        elif kind < 13:
            chunk[1] = mutations.number(chance, chunk[1])
        elif streams := chunk[3]:
            layer = chance.randrange(len(streams))
            streams[layer] = mutations.splice(chance, chance.choice(streams) if kind == 13 else streams[layer])
        return parts._replace(chunks=chunks)
