"""Moving a running llama-server's slots into a store and back. Slot files pass through its `--slot-save-path`."""

import contextlib
import functools
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kvdelta.cache import KVCache, Provenance, Tokens, token_tensor
from kvdelta.engines.llamacpp import client, slots, weights
from kvdelta.engines.llamacpp.forms import Form
from kvdelta.engines.llamacpp.served import Served
from kvdelta.errors import CacheError, EngineError, UsageError
from kvdelta.format.digests import file_digest, tensor_digest
from kvdelta.format.frame import SINKS
from kvdelta.io import files, scratch
from kvdelta.io.mapped import Maps
from kvdelta.store import Store
from kvdelta.store.writer import Saved

# A completion that leaves one token in a slot. It also makes the server forget the slot's checkpoints.
SHORTEST_COMPLETION = {"prompt": [0], "n_predict": 0, "cache_prompt": False}
# Old builds do not turn quantised rows, and neither their files nor their numbers say so. Those with this property do.
_SIGN_OF_TURNING = "media_marker"


class Restored(NamedTuple):
    tokens: int
    reason: str | None  # Why they are not the whole prompt.


def slot_path(folder: Path) -> Path:
    return folder / f"kvdelta-{secrets.token_hex(8)}.bin"


def clear_stale_slots(folder: Path) -> None:
    """The server writes these files, so they have no lock."""
    scratch.clear_stale(folder, f"kvdelta-{'[0-9a-f]' * 16}.bin")


def describe(
    form: Form, props: Any, adapters: Any, gguf: files.StrPath | None = None, settings: tuple[str, ...] = ()
) -> Served:
    """From the replies of `/props` and `/lora-adapters`."""
    applied = tuple((file_digest(Path(each["path"])), each["scale"]) for each in adapters if each["scale"])
    quantised = any(part.type.channels > 1 for each in form.attention for part in (*each.keys, *each.values))
    if quantised and form.version == 2 and _SIGN_OF_TURNING not in props:
        settings = *settings, str(props.get("build_info"))
    model = weights.Weights.read(weights.find_shards(props["model_path"], gguf))
    return Served(
        form, model, applied, settings + model.geometry.settings(props["default_generation_settings"]["n_ctx"])
    )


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
        with files.reporting("read", slot_folder):
            if not self._folder.is_dir():
                raise UsageError(f"{slot_folder} is not a folder. Give the one in the server's --slot-save-path.")
            clear_stale_slots(self._folder)

    def tokenize(self, prompt: str) -> list[int]:
        """Tokenize a prompt as the server does for a completion, with special tokens."""
        return list(self._call("/tokenize", {"content": prompt, "add_special": True}, "tokens"))

    def used_slots(self) -> list[int]:
        """Those that hold any token."""
        used = []
        for slot in range(self._call("/props", None, "total_slots")):
            with self._file() as path:
                used += [slot] if self._act(slot, "save", path, "n_saved") else []
        return used

    def save(self, store: Store, slot: int = 0) -> Saved:
        """Save a slot's cache in the store. A slot that was restored from a lossy cache is saved as lossy."""
        with self._file() as path:
            try:
                saved = slots.parse(self._dump(slot, path))
                return self._describe(saved.form).save(store, saved, self._folder, inexact=self._inexact_tokens)
            except slots.Unmodelled as cause:
                raise CacheError(
                    f"Slot {slot} cannot go in a store, since {cause}. `kvdelta compress` takes any slot file."
                ) from cause

    def restore(self, store: Store, prompt: str | Tokens, slot: int = 0, provenance: Provenance | None = None) -> int:
        """Replace a slot with the longest stored prefix of a prompt, and return its length. A miss changes nothing."""
        return self.lookup(store, prompt, slot, provenance).tokens

    def lookup(
        self, store: Store, prompt: str | Tokens, slot: int = 0, provenance: Provenance | None = None
    ) -> Restored:
        """`restore`, with the reason for any shortfall."""
        ids = token_tensor(self.tokenize(prompt) if isinstance(prompt, str) else prompt)
        with self._file() as before, self._file() as path:
            served = self._describe(self._form(slot, before))
            # The server runs a prompt's last token again, and cannot go back from a checkpoint to do so.
            offer = served.offer(store, ids[:-1] if served.form.needs_checkpoints else ids, provenance)
            marks: list[Path] = []

            def find_mark(piece: KVCache) -> None:
                marks.extend(filter(None, [self._mark(piece)]))

            allocate = functools.partial(Maps().create, path)
            written = served.write(store, ids[: offer.length], offer.order, provenance, allocate, seen=find_mark)
            if written.length:
                if marks and not written.exact:
                    files.write_bytes(marks[0], str(written.length).encode(), overwrite=True)
                self._replace(slot, path, before, served.form, written.length)
        if written.length < offer.length:
            return Restored(written.length, "some of the stored chunks could not be read")
        if not offer.shared:
            types = " and ".join(served.form.types) or "recurrent"
            return Restored(0, f"nothing stored for this GGUF, {types} cache and namespace starts with the same token")
        return Restored(written.length, offer.reason)

    def _replace(self, slot: int, path: Path, before: Path, form: Form, count: int) -> None:
        try:
            if form.needs_checkpoints:  # Some servers would keep the checkpoints of the slot's last conversation.
                self._call("/completion", SHORTEST_COMPLETION | {"id_slot": slot})
            self._act(slot, "restore", path, "n_restored")
        except client.Refused as error:
            with contextlib.suppress(client.Refused):
                self._act(slot, "restore", before, "n_restored")
            raise client.Refused(f"The server refused {count:,} tokens. Check its context size.") from error

    def _form(self, slot: int, path: Path) -> Form:
        """Saves the slot to `path`. An empty one shows no form, so it is given a token for a moment."""
        try:
            with contextlib.suppress(slots.Empty):
                return slots.parse(self._dump(slot, path)).form
            self._call("/completion", SHORTEST_COMPLETION | {"id_slot": slot})
            with self._file() as probe:
                data = self._dump(slot, probe)
                self._act(slot, "erase", probe, "n_erased")
                return slots.parse(data).form
        except slots.Unmodelled as cause:
            raise EngineError(f"This server's slot files cannot be written, since {cause}. Upgrade kvdelta.") from cause

    def _describe(self, form: Form) -> Served:
        return describe(form, self._call("/props", None), self._call("/lora-adapters", None), self._gguf)

    def _inexact_tokens(self, kv: KVCache) -> int:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return int(mark.read_text()) if (mark := self._mark(kv)) else 0
        return 0

    def _mark(self, kv: KVCache) -> Path | None:
        """The path of a marker file which records that a restored cache was inexact, since the server does not.

        It is named by a digest of the first row after the attention sinks, if `kv` has that. Any slot that still has
        some of the inexact rows has that one.
        """
        full = [layer for layer in kv.attention if not layer.window]
        if not full or not kv.start <= SINKS < kv.stop:
            return None
        return self._folder / f".kvdelta-inexact-{tensor_digest(full[-1].pair[1][:, SINKS - kv.start].flatten())}"

    @contextlib.contextmanager
    def _file(self) -> Iterator[Path]:
        path = slot_path(self._folder)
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
