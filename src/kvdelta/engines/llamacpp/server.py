"""Moving a running llama-server's slots into a store and back. Slot files pass through its `--slot-save-path`."""

import contextlib
import functools
import hashlib
import itertools
import json
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args

from torch import Tensor

from kvdelta.cache import KVCache, Producer, Provenance, Tokens, token_tensor
from kvdelta.codec import encoder_of
from kvdelta.engines.llamacpp import client, convert, slots
from kvdelta.errors import CacheError, EngineError, ModelError, UsageError
from kvdelta.format.digests import file_digest, tensor_digest
from kvdelta.format.frame import SINKS
from kvdelta.io import files, scratch
from kvdelta.io.mapped import Maps
from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.models.gguf_config import shards_of
from kvdelta.store import Store
from kvdelta.store.writer import Saved

# The order of a key's channels. It is "flat" if the codec has no model, and so cannot tell heads apart.
_Order = Literal["interleaved", "halves", "flat"]


class LlamaServer:
    """A llama-server that shares a folder with this process.

    Args:
        url: Such as http://127.0.0.1:8080.
        slot_folder: The server's `--slot-save-path`, as this machine sees it.
        gguf: Its model file, if that is not where the server says. A cache is keyed by the file's contents.
            For a split GGUF, any one shard, with the others beside it.
    """

    def __init__(
        self, url: str, slot_folder: files.StrPath, *, gguf: files.StrPath | None = None, api_key: str | None = None
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise UsageError(f"{url!r} is not a server's address. Write one like http://127.0.0.1:8080.")
        self._url, self._folder, self._gguf, self._api_key = url.rstrip("/"), Path(slot_folder), gguf, api_key
        # Values are transposed unless flash attention is on. The server does not say, but refuses the wrong layout.
        self._transposed = False
        with files.reporting("read", slot_folder):
            if not self._folder.is_dir():
                raise UsageError(f"{slot_folder} is not a folder. Give the one in the server's --slot-save-path.")
            # The server writes these files, so they have no lock.
            scratch.clear_stale(self._folder, f"kvdelta-{'[0-9a-f]' * 16}.bin")

    def tokenize(self, prompt: str) -> list[int]:
        """Tokenize a prompt as the server does for a completion, with special tokens."""
        return list(self._call("/tokenize", {"content": prompt, "add_special": True}, "tokens"))

    def save(self, store: Store, slot: int = 0) -> Saved:
        """Save a slot's cache in the store. A slot that was restored from a lossy cache is saved as lossy."""
        with self._file() as path:
            try:
                saved = slots.parse(self._dump(slot, path))
                if not saved.in_order or any(saved.closing):
                    raise slots.Unmodelled("it has a sliding window, other state or a shifted context")
            except slots.Unmodelled as cause:
                raise CacheError(
                    f"Slot {slot} cannot go in a store, since {cause}. `kvdelta compress` takes any slot file."
                ) from cause
            heads = encoder_of(store.codec).shapes
            shapes = heads or saved.flat_shapes()
            if not saved.fits(shapes):
                raise ModelError("Wrong model: the slot's layers are not the codec's. Name the GGUF's own checkpoint.")
            interleaved = convert.is_interleaved(store.codec, saved, shapes)
            kv = convert.to_cache(saved, shapes, interleaved)
        order: _Order = "flat" if not heads else "interleaved" if interleaved else "halves"
        kv.producer = self._producers()[FORMAT_OF[kv.dtype].name, order]
        with contextlib.suppress(FileNotFoundError, ValueError):
            kv.provenance, kv.quantised = "lossy", min(int(self._mark(kv).read_text()), len(kv))
        return store.put(kv)

    def restore(self, store: Store, prompt: str | Tokens, slot: int = 0, provenance: Provenance | None = None) -> int:
        """Replace a slot with the longest stored prefix of a prompt, and return its length. A miss changes nothing."""
        ids = token_tensor(self.tokenize(prompt) if isinstance(prompt, str) else prompt)
        producers = self._producers()
        lengths = {kind: store.matched(ids, producer, provenance) for kind, producer in producers.items()}
        refusal = None
        for dtype, order in sorted(filter(lengths.__getitem__, lengths), key=lambda kind: -lengths[kind]):
            pieces = store.stream(ids[: lengths[dtype, order]], producer=producers[dtype, order], provenance=provenance)
            try:
                if restored := self._replace(slot, ids[: lengths[dtype, order]], pieces, order == "interleaved"):
                    return restored
            except client.Refused as error:  # The store may also have it in the server's own cache type.
                refusal = refusal or error
        if refusal:
            raise refusal
        return 0

    def _replace(self, slot: int, ids: Tensor, pieces: Iterator[KVCache], interleaved: bool) -> int:
        """Decode into a slot file, and have the server read it. `pieces` may end before `ids` do."""
        with self._file() as before, self._file() as path, self._file() as other_path:
            try:
                streams = slots.count_streams(self._dump(slot, before))
            except slots.Unmodelled as cause:
                raise EngineError(
                    f"This server's slot files cannot be written, since {cause}. Upgrade kvdelta."
                ) from cause
            if not (first := next(pieces, None)):
                return 0
            create = functools.partial(slots.create, shapes=first.shapes, dtype=first.dtype, streams=streams)
            guess = self._transposed
            count = self._fill(create(path, ids, transposed=guess), itertools.chain([first], pieces), interleaved)
            for transposed in (guess, not guess):
                if not (as_written := (transposed, count) == (guess, len(ids))):
                    create(other_path, ids[:count], transposed=transposed).fill_from(slots.parse(Maps().read(path)))
                with contextlib.suppress(client.Refused):
                    restored = int(self._act(slot, "restore", path if as_written else other_path, "n_restored"))
                    self._transposed = transposed
                    return restored
            with contextlib.suppress(client.Refused):
                self._act(slot, "restore", before, "n_restored")
        raise client.Refused(
            f"The server refused {count:,} tokens of {FORMAT_OF[first.dtype].name}. "
            "Check its context size and its cache type."
        )

    def _fill(self, file: slots.Slot, pieces: Iterable[KVCache], interleaved: bool) -> int:
        """Returns how many cells were filled."""
        mark, inexact = None, False
        for piece in pieces:
            file.fill(piece, interleaved)
            inexact = inexact or piece.provenance != "exact"
            mark = self._mark(piece) if piece.start <= SINKS < piece.stop else mark
        if inexact and mark:
            files.write_bytes(mark, str(piece.stop).encode(), overwrite=True)
        return piece.stop

    def _producers(self) -> dict[tuple[str, _Order], Producer]:
        """The producers that this server's caches can be stored under, one for each dtype and key order."""
        shards = self._model_files()
        digests = [file_digest(shard) for shard in shards]
        adapters = [
            (file_digest(Path(a["path"])), a["scale"]) for a in self._call("/lora-adapters", None) if a["scale"]
        ]
        weights = ["llama.cpp", digests if len(digests) > 1 else digests[0], adapters]
        return {
            (dtype, order): Producer(
                shards[0].name, hashlib.sha256(json.dumps([*weights, order]).encode()).hexdigest(), dtype
            )
            for dtype in ("fp16", "bf16", "fp32")
            for order in get_args(_Order)
        }

    def _model_files(self) -> list[Path]:
        served = Path(self._call("/props", None, "model_path"))
        model = Path(self._gguf or served)
        if not files.is_file(model):
            raise UsageError(f"The server's model file {model} is not here. Name it with --gguf.")
        shards, count = shards_of(model), len(shards_of(served))
        if len(shards) < count:
            raise UsageError(
                f"The server's model is split into {count} files, and {model} is not named as one of them. "
                f"Give --gguf a copy of {served.name} under that name, with the other shards beside it."
            )
        if missing := next((shard for shard in shards if not shard.is_file()), None):
            raise UsageError(
                f"The shard {missing} is not here, and caches are keyed by all {len(shards)} shards. "
                "Put it there, or give --gguf a shard in a folder that has them all."
            )
        return shards

    def _mark(self, kv: KVCache) -> Path:
        """The path of a marker file which records that a restored cache was inexact, since the server does not.

        It is named by a digest of the first row after the attention sinks. Any slot that still has some of the inexact
        rows has that one.
        """
        row = kv.values[-1][:, SINKS - kv.start : SINKS - kv.start + 1].flatten()
        return self._folder / f".kvdelta-inexact-{tensor_digest(row)}"

    @contextlib.contextmanager
    def _file(self) -> Iterator[Path]:
        path = self._folder / f"kvdelta-{secrets.token_hex(8)}.bin"
        try:
            yield path
        finally:
            with files.reporting("delete", path):
                path.unlink(missing_ok=True)

    def _dump(self, slot: int, path: Path) -> memoryview:
        # Given an id that is out of range, the server would use another slot.
        if not 0 <= slot < (count := self._call("/props", None, "total_slots")):
            raise UsageError(f"The server has no slot {slot}. Choose one from 0 to {count - 1}.")
        self._act(slot, "save", path, "n_saved")
        if not path.exists():
            raise UsageError(f"The server did not write in {self._folder}. Give the folder in its --slot-save-path.")
        return Maps().read(path)

    def _act(self, slot: int, action: str, path: Path, field: str) -> Any:
        return self._call(f"/slots/{int(slot)}?action={action}", {"filename": path.name}, field)

    def _call(self, route: str, body: object, field: str | None = None) -> Any:
        return client.call(self._url, route, body, field, self._api_key)
