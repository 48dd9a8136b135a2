"""Restoring caches from frames, in the order of docs/format.md: the header, tokens, chunks, and then the state."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import Array
from kvdelta.cache import KVCache, contents_of, copy_rows
from kvdelta.cache.buffer import Buffer
from kvdelta.cache.memory import allocate as allocate_in_memory
from kvdelta.cache.row_digests import row_digest
from kvdelta.codec import packing, replay
from kvdelta.codec.loading import Loader, traits
from kvdelta.codec.segments import Past
from kvdelta.errors import CacheError, UsageError
from kvdelta.format.contents import Contents
from kvdelta.format.frame import Chunk, Frame, Header, Prediction
from kvdelta.predictors.base import TokenCoder

Allocator = Callable[[Contents, Array], KVCache]  # Makes an uninitialised cache from a description and its tokens.


class Decoder:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def restore(
        self,
        frame: Frame,
        allocate: Allocator = allocate_in_memory,
        prefix: KVCache | None = None,
        reference: KVCache | None = None,
        start: int | None = None,
        stop: int | None = None,
        reached: Callable[[int], None] = lambda _: None,
    ) -> KVCache:
        """Restore the positions from `start` to `stop` of `prefix` followed by the frame.

        `allocate` provides the memory, and `reached` is called with the end of each chunk as it is restored.
        """
        prediction, contents = frame.header.prediction, frame.header.contents
        self._loader.check_model(prediction)
        if prefix is not None:
            contents = contents_of(prefix).join(contents)
        start, stop = _checked_range(contents, start, stop)
        looks_back = self._check_context(frame, prefix)
        reference = _checked_reference(frame.header, reference)

        tokens = self._tokens(frame, prefix)

        # Whole chunks are decoded, from `low` to `high`, and then trimmed to the range that was asked for.
        first = contents.start if looks_back else start
        wanted = frame.holding(first, stop)
        low, high = (min(first, frame.bounds[wanted.start]), frame.bounds[wanted.stop]) if wanted else (start, stop)
        cache = allocate(contents.narrow(low, high), tokens[low - contents.start : high - contents.start])
        if prefix is not None:
            copy_rows(prefix, cache)
        chunks = (frame.chunk(index)._replace(reference=reference) for index in wanted)
        for position in self.chunks(cache, prediction, chunks, Past.within(frame, wanted.start) if wanted else None):
            reached(position)
        if prediction.replays and all(replay.matches(cache, frame.chunk(index)) for index in wanted):
            cache.provenance = prefix.provenance if prefix else "exact"

        if contents.holds_state and stop == contents.stop:
            packing.unpack_states(frame.state(), cache)
        return cache if (start, stop) == (low, high) else cache.slice(start, stop)

    def restore_into(
        self,
        frame: Frame,
        into: KVCache,
        prefix: KVCache | None,
        reference: KVCache | None,
        start: int | None,
        stop: int | None,
    ) -> KVCache:
        """Restore as `restore` does, with the rows in the tensors of `into`.

        Whole chunks that need no earlier ones are decoded directly there. The rest is decoded apart and then copied.
        """
        prediction, contents = frame.header.prediction, frame.header.contents
        start, stop = _checked_range(contents if prefix is None else contents_of(prefix).join(contents), start, stop)
        buffer = Buffer.lent(into, start, stop)
        device, method = self._loader.device_for(prediction, into.array_device), traits(prediction)[0]
        whole = [bound for bound in frame.bounds if start <= bound <= stop]
        direct = len(whole) > 1 and buffer.suits_kernels(device) and not method.needs_tokens
        cuts = sorted({start, whole[0], whole[-1], stop}) if direct else [start, stop]
        pieces = []
        for first, last in itertools.pairwise(cuts):
            in_place = direct and first == whole[0]
            allocate = buffer.view if in_place else functools.partial(allocate_in_memory, device=device)
            pieces.append(piece := self.restore(frame, allocate, prefix, reference, first, last))
            if not in_place:
                copy_rows(piece, buffer.view(contents_of(piece.without_states()), piece.ids))
        if len(pieces) == 1 and direct:
            return pieces[0]
        joined = functools.reduce(Contents.join, (contents_of(piece.without_states()) for piece in pieces))
        cache = buffer.view(joined, np.concatenate([piece.ids for piece in pieces]))
        to_its_device = functools.partial(arrays.to_device, device=into.array_device)
        cache.states = {index: state.map(to_its_device) for index, state in pieces[-1].states.items()}
        return cache

    def chunks(
        self, cache: KVCache, prediction: Prediction, chunks: Iterable[Chunk], past: Past | None = None
    ) -> Iterator[int]:
        """Decode consecutive chunks into `cache`, and yield the end of each once its checksum has passed.

        If the first continues earlier chunks, `past` must have those. `cache` need not hold their rows.
        """
        self._loader.check_model(prediction)
        if prediction.replays:
            return replay.recompute(self._loader.replayer(prediction, cache), cache, chunks)
        if in_segments := self._loader.segment_coding(prediction, cache):
            return in_segments.decode(chunks, past or Past())
        return self._loader.coding(prediction, cache).decode(chunks)

    def _check_context(self, frame: Frame, prefix: KVCache | None) -> bool:
        """Return whether the chunks depend on earlier tokens. If so, check that `prefix` holds the right ones."""
        prediction, start = frame.header.prediction, frame.bounds[0]
        looks_back = prediction.replays or self._loader.load(prediction).method.needs_tokens
        if looks_back and start:
            context = prefix is not None and self._loader.context(prediction, prefix)
            if not context or context.digest(start) != frame.header.context:
                raise CacheError(
                    f"The frame was coded against the {start} tokens before it. Pass that very cache as `prefix`."
                )
        return looks_back

    def _tokens(self, frame: Frame, prefix: KVCache | None) -> Array:
        """Return the prefix's tokens and then the frame's, which `replay` may have entropy-coded."""
        earlier, own = frame.tokens[:0] if prefix is None else prefix.ids, frame.tokens
        if isinstance(method := self._loader.load(frame.header.prediction).method, TokenCoder) and frame.bounds[1:]:
            own = method.decode(frame.chunk(0), earlier)
        return np.concatenate([earlier, own])


def _checked_range(contents: Contents, start: int | None, stop: int | None) -> tuple[int, int]:
    start, stop = contents.start if start is None else start, contents.stop if stop is None else stop
    if not contents.start <= start <= stop <= contents.stop:
        raise UsageError(
            f"The frame holds positions {contents.start} to {contents.stop}. Ask for a range within those."
        )
    return start, stop


def _checked_reference(header: Header, reference: KVCache | None) -> KVCache | None:
    if header.reference is None:
        return None
    reference = reference.to("cpu") if isinstance(reference, KVCache) else None
    if reference is None or row_digest(reference, reference.start, reference.stop).hex() != header.reference:
        raise CacheError("The frame is a delta against another cache. Pass that very cache as `reference`.")
    return reference
