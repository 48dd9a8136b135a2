"""`kvdelta store warm` with a llama-server. It files each text where `kvdelta serve` will look for it."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kvdelta.engines import warming
from kvdelta.engines.llamacpp import client, storing
from kvdelta.engines.llamacpp.own_server import OwnServer
from kvdelta.engines.llamacpp.proxy import folder
from kvdelta.engines.llamacpp.served import Served
from kvdelta.engines.warming import UNSETTLED_TOKENS, Warmed
from kvdelta.errors import UsageError
from kvdelta.io import files
from kvdelta.io.progress import Progress
from kvdelta.store import Store
from kvdelta.store.write import Saved

_MARK = "\ue000"  # A character for private use, which no template has.
_MOST_BYTES_PER_TOKEN = 32


def _tokens(server: OwnServer, served: Served, role: str | None, path: Path) -> list[int]:
    """Return the tokens with which a prompt would start, if it began with this file's text.

    A message is left open, since a template may put a request's tools at its end.
    """
    too_long = UsageError(f"{path} does not fit the server's context of {server.context:,} tokens.")
    most = _MOST_BYTES_PER_TOKEN * server.context
    if len(text := files.read_text(path, first_bytes=4 * most + 8)) > most:  # A character takes up to four bytes.
        raise too_long
    if not text.strip():
        raise UsageError(f"{path} is empty.")
    if role:
        question = [{"role": "user", "content": "Hello."}] if role == "system" else []
        chat = server.render([{"role": role, "content": text.rstrip() + _MARK}, *question]) or ""
        if not (text := chat.rpartition(_MARK)[0]):
            raise UsageError(f"The model's chat template takes no {role} message. Choose another --role.")
    if len(ids := server.tokenize(text)) + 1 >= server.context:
        raise too_long
    if not served.form.needs_checkpoints:
        return ids
    if len(ids) <= UNSETTLED_TOKENS:
        raise UsageError(f"{path} is too short for a checkpoint.")
    return ids[:-UNSETTLED_TOKENS]


def _restore(server: OwnServer, served: Served, store: Store, ids: list[int]) -> tuple[int, int]:
    """Fill the slot with what the store has of these tokens. Return how many that is, and how many are lossy."""
    tokens, path = np.array(ids, np.int64), server.new_path()
    offer = served.offer(store, tokens)
    length, is_exact = served.write_file(store, tokens[: offer.length], offer.order, None, path)
    server.restore(path) if length else server.empty()
    folder.delete(path)
    return length, 0 if is_exact else length


def warm(
    server: OwnServer, store: Store, paths: Sequence[Path], role: str | None, pin: bool, track: Progress
) -> Warmed:
    """Prefill and save each file, running only what the store lacks. Each of the server's API keys gets a copy."""
    served = server.served()
    stores = [store.in_namespace(client.namespace_of(store.namespace, key)) for key in server.api_keys] or [store]

    def save(ids: list[int]) -> list[Saved]:
        length, lossy = _restore(server, served, stores[0], ids)
        if length < len(ids):
            server.prefill(ids, length)
        keeping = storing.Keeping(None, lossy, {len(ids): "shared"}, [warming.name_of("", ids)])
        path = server.save()
        saved = [server.put(served, each, path, keeping) for each in stores]
        folder.delete(path)
        return saved

    return warming.warm(store, paths, functools.partial(_tokens, server, served, role), save, pin, track)
