"""Moving a running llama-server's slots into a store and back. Slot files pass through its `--slot-save-path`."""

import contextlib
import logging
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kvdelta.cache import Provenance, Tokens, token_array
from kvdelta.engines.llamacpp import client, loaded, slots, storing
from kvdelta.engines.llamacpp.loaded import Forms, Loaded
from kvdelta.engines.llamacpp.process import Process
from kvdelta.engines.llamacpp.served import Served
from kvdelta.errors import CacheError, EngineError, UsageError
from kvdelta.io import files, scratch
from kvdelta.io.mapped import Maps
from kvdelta.store import Store
from kvdelta.store.write import Saved

# A completion that leaves two tokens in a slot, the fewest for which every kind of draft model has a cell. It also
# makes the server forget the slot's checkpoints, and take its rows for those of the request's adapters.
SHORTEST_COMPLETION = {"prompt": [0, 0], "n_predict": 0, "cache_prompt": False}

_log = logging.getLogger(__name__)


class Restored(NamedTuple):
    tokens: int
    reason: str | None  # Why fewer tokens were restored than the prompt has.


def slot_path(folder: Path) -> Path:
    return folder / f"kvdelta-{secrets.token_hex(8)}.bin"


def clear_stale_slots(folder: Path) -> None:
    """Delete the day-old slot files of killed processes. The server writes these files, so they have no lock."""
    scratch.clear_stale(folder, f"kvdelta-{'[0-9a-f]' * 16}.bin")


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
        """Return the ids of the slots that hold any token."""
        used = []
        for slot in range(self._call("/props", None, "total_slots")):
            with self._file() as path:
                used += [slot] if self._act(slot, "save", path, "n_saved") else []
        return used

    def save(self, store: Store, slot: int = 0) -> Saved:
        """Save a slot's cache in the store. A slot that was restored from a lossy cache is saved as lossy.

        A slot whose rows may not be those of a prefill is refused.
        """
        process = self._process(store)
        with self._file() as path:
            try:
                saved, adapters = slots.parse(self._dump(slot, path)), self._call("/lora-adapters", None)
                if doubt := loaded.reason_to_distrust(
                    saved, process.options if process else None, self._call("/props", None), adapters
                ):
                    raise CacheError(
                        f"Slot {slot} cannot go in a store, since {doubt}. "
                        "Run the server under `kvdelta serve`, which sees each request."
                    )
                return storing.save(self._describe(Forms.of(saved, self._status(slot)), process), store, saved)
            except slots.UnknownLayout as cause:
                raise CacheError(
                    f"Slot {slot} cannot go in a store, since {cause}. `kvdelta compress` takes any slot file."
                ) from cause

    def restore(self, store: Store, prompt: str | Tokens, slot: int = 0, provenance: Provenance | None = None) -> int:
        """Replace a slot with the longest stored prefix of a prompt, and return its length. A miss changes nothing."""
        return self.lookup(store, prompt, slot, provenance).tokens

    def lookup(
        self, store: Store, prompt: str | Tokens, slot: int = 0, provenance: Provenance | None = None
    ) -> Restored:
        """Do as `restore` does, and also return the reason for any shortfall."""
        ids = token_array(self.tokenize(prompt) if isinstance(prompt, str) else prompt)
        process = self._process(store)
        with self._file() as before, self._file() as path:
            served = self._describe(self._forms(slot, before), process)
            # The server runs a prompt's last token again, and cannot go back from a checkpoint to do so.
            offer = served.offer(store, ids[:-1] if served.form.needs_checkpoints else ids, provenance)
            written = served.write_file(store, ids[: offer.length], offer.order, provenance, path)
            if written.length:
                self._replace(slot, path, before, written.length)
        if written.length < offer.length:
            return Restored(written.length, "some of the stored chunks could not be read")
        if not offer.shared:
            types = " and ".join(served.form.types) or "recurrent"
            return Restored(0, f"nothing stored for this GGUF, {types} cache and namespace starts with the same token")
        return Restored(written.length, offer.reason)

    def _replace(self, slot: int, path: Path, before: Path, count: int) -> None:
        try:
            self._call("/completion", SHORTEST_COMPLETION | {"id_slot": slot})
            self._act(slot, "restore", path, "n_restored")
        except client.Refused as error:
            try:
                self._act(slot, "restore", before, "n_restored")
            except client.Refused as second:
                _log.warning("Slot %s is empty, since what it held could not be put back. %s", slot, second)
            raise EngineError(f"The server refused {count:,} tokens. Check its context size.") from error

    def _forms(self, slot: int, path: Path) -> Forms:
        """Save the slot to `path`, and return its forms. An empty slot shows none, so it is briefly given tokens."""
        try:
            with contextlib.suppress(slots.Empty):
                return Forms.of(slots.parse(self._dump(slot, path)), self._status(slot))
            self._call("/completion", SHORTEST_COMPLETION | {"id_slot": slot})
            with self._file() as probe:
                data = self._dump(slot, probe)
                self._act(slot, "erase", probe, "n_erased")
                return Forms.of(slots.parse(data), self._status(slot))
        except slots.UnknownLayout as cause:
            raise EngineError(
                f"No slot file can be written for this server, since {cause}. Upgrade llama.cpp and kvdelta."
            ) from cause

    def _status(self, slot: int) -> Any:
        return self._call("/slots", None)[slot]

    def _process(self, store: Store) -> Process | None:
        if not (process := Process.at(self._url)) and not store.namespace:
            self._call("/props", None)  # That nothing answers is the likelier cause, and has a message of its own.
            raise EngineError(loaded.UNSEEN)
        return process

    def _describe(self, forms: Forms, process: Process | None) -> Served:
        adapters = self._call("/lora-adapters", None)
        model = Loaded.read(forms, self._call("/props", None), adapters, process, self._gguf)
        return model.under([each["scale"] for each in adapters])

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
