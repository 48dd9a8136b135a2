"""What each process of the crash benchmark does, step after step, until it is killed."""

import contextlib
import itertools
import os
import random
import secrets
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from kvdelta.cache import KVCache
from kvdelta.codec import Codec
from kvdelta.errors import StoreWarning
from kvdelta.models.model import load_model
from kvdelta.models.prefill import prefill
from kvdelta.profiles import profile
from kvdelta.store import Store
from kvdelta.store.backends import connect
from kvdelta.store.entry import Entry, token_array_of
from kvdelta.store.index.trie import Trie
from kvdelta.store.maintenance.removal import Incomplete

VOCABULARY = 128  # Ordinary conversations use the lower half, and kept ones the upper.
ROLES = ("writer", "reader") * 4 + ("forking writer", "bad host", "agent", "agent", "copier")
AGENT_TOKENS = 560
KEPT_BYTES = 20_000  # The most that one process's kept conversations take.

_HALF = VOCABULARY // 2
_CONVERSATIONS, _KEPT_BY_EACH = 3000, 4


@dataclass(frozen=True)
class Setup:
    location: str
    folder: Path
    max_bytes: float

    def open(self, predictor: str, model: Any) -> Store:
        return Store(self.location, Codec.from_model(model, predictor), self.max_bytes)

    def model(self) -> Any:
        return load_model(str(self.folder / "model"))

    def log(self, event: str, detail: object = "") -> None:
        with (self.folder / "log").open("a") as file:
            file.write(f"{event} {detail!r}\n")

    def events(self) -> list[list[str]]:
        return [line.split(" ", 1) for line in (self.folder / "log").read_text().split("\n")[:-1]]

    def numbers(self, event: str) -> list[int]:
        return [int(detail) for name, detail in self.events() if name == event]


def ordinary_tokens(number: int) -> list[int]:
    """Return a conversation's tokens: one of three openings, one of five continuations, and then its own."""
    tokens = []
    for seed in (number % 3, number % 15 + 3, number + 18):
        chance = random.Random(seed)
        tokens += chance.choices(range(_HALF), k=chance.randint(20, 300))
    return tokens


def agent_tokens(number: int) -> list[int]:
    """Return an agent's tokens. The first half is shared with a few others, so that their merges meet."""
    halves = (
        random.Random(seed).choices(range(_HALF), k=AGENT_TOKENS // 2) for seed in (-1 - number % 40, -99 - number)
    )
    return [_HALF - 1, *itertools.chain(*halves)][:AGENT_TOKENS]


def kept_tokens(number: int) -> list[int]:
    """Return the tokens of a conversation that is never evicted or removed, so that losing it is a fault."""
    return random.Random(number).choices(range(_HALF, VOCABULARY), k=8)


def is_right(model: Any, tokens: list[int], kv: KVCache) -> bool:
    fresh = prefill(model, tokens[: len(kv)])
    pairs = zip((*kv.keys, *kv.values), (*fresh.keys, *fresh.values), strict=True)
    return torch.equal(kv.tokens, fresh.tokens) and all(torch.allclose(a, b, atol=1e-4) for a, b in pairs)


class Worker:
    def __init__(self, setup: Setup, role: str) -> None:
        self._setup, self._role, self._model = setup, role, setup.model()
        self._store, self._chance, self._kept = self._open(), random.Random(secrets.randbits(64)), 0

    def step(self) -> None:
        {
            "writer": self._write,
            "forking writer": self._write_from_child,
            "reader": lambda: self._read(ordinary_tokens(self._chance.randrange(_CONVERSATIONS))),
            "bad host": self._read_with_bad_profile,
            "agent": self._write_in_turns,
            "copier": self._copy,
            "janitor": self._churn,
        }[self._role]()

    def _open(self) -> Store:
        return self._setup.open("draft" if "writer" in self._role else "static", self._model)

    def _write(self) -> None:
        if self._kept < _KEPT_BY_EACH:
            self._kept += 1
            self._keep(self._chance.getrandbits(48))
        number = self._chance.randrange(_CONVERSATIONS)
        tokens = ordinary_tokens(number)
        if self._store.put_later(prefill(self._model, tokens)).result().tokens == len(tokens):
            self._setup.log("puts", number)

    def _write_in_turns(self) -> None:
        """Write short turns, which get merged. Some turns take back a few tokens, as a template may."""
        number = self._chance.randrange(_CONVERSATIONS)
        tokens, stop = agent_tokens(number), 0
        kv = prefill(self._model, tokens)
        while stop < len(tokens):
            stop = min(stop + self._chance.randint(20, 60), len(tokens))
            turn = prefill(self._model, [*tokens[:stop], 0, 0]) if self._chance.random() < 0.3 else kv.prefix(stop)
            if self._store.put(turn).tokens == len(turn):
                self._setup.log("turns", number * AGENT_TOKENS + stop - 1)
        self._read(tokens)

    def _copy(self) -> None:
        with Store(self._setup.folder / "copy", max_bytes=1e12) as other:
            self._store.copy_to(other)
        self._setup.log("copies")

    def _keep(self, number: int) -> None:
        """Write a conversation that must never be lost, and pin it against eviction."""
        self._store.put(prefill(self._model, tokens := kept_tokens(number)))
        if self._store.pin(tokens) == len(tokens):
            self._setup.log("kept_puts", number)

    def _write_from_child(self) -> None:
        """Fork a child that writes to the store that it inherited, while the parent closes its own."""
        self._write()
        if child := os.fork():
            self._kept += 1
            self._store.close()
            if os.waitpid(child, 0)[1]:
                self._setup.log("errors", "A forked writer failed.")
            return
        try:
            self._chance.seed()
            self._write()
            self._setup.log("forks")
        except Exception:
            self._setup.log("errors", traceback.format_exc())
        finally:
            os._exit(0)

    def _read(self, tokens: list[int]) -> None:
        kv = self._store.get(tokens)
        self._setup.log("misses" if kv is None else "hits" if is_right(self._model, tokens, kv) else "wrong_caches")

    def _read_with_bad_profile(self) -> None:
        """Act as a host that has just started, and whose own copy of the profile is damaged or gone."""
        for path in profile.folder().glob("*.safetensors"):
            data = bytearray(path.read_bytes())
            data[self._chance.randrange(len(data))] ^= 1
            path.unlink()
            if self._chance.random() < 0.7:
                path.write_bytes(data)
            self._setup.log("spoilt_profiles")
        self._store.close()
        self._store = self._open()
        self._read(kept_tokens(self._chance.choice(self._setup.numbers("kept_puts") or [0])))

    def _churn(self) -> None:
        chance, backend = self._chance, connect(self._setup.location)
        ordinary = [entry for entry in Trie(backend).survey().reachable if not _is_kept(entry)]
        harm = chance.choices(["gc", "rm", "chunk", "entry", "profile", "record"], [8, 8, 1, 1, 2, 1])[0]
        if harm == "gc":
            self._store.gc()
            self._setup.log("collections")
        elif harm == "rm" and (ends := [mark.id for each in ordinary for mark in each.marks if mark.is_conversation]):
            with contextlib.suppress(Incomplete):  # A writer is building on it.
                self._store.remove(chance.choice(ends))
                self._setup.log("removals")
        # The rest is what a Redis that is short of memory does.
        elif harm == "chunk" and ordinary:
            backend.delete("chunks/" + chance.choice(ordinary).blob)
            self._setup.log("dropped_chunks")
        elif harm == "entry" and ordinary:
            Trie(backend).remove_unchanged(chance.choice(ordinary))
            self._setup.log("dropped_records")
        elif harm == "profile" and (names := list(backend.blobs("profiles/"))):
            backend.delete(chance.choice(names))
            self._setup.log("dropped_profiles")
        elif harm == "record" and (found := [pair for pair in backend.scan("") if "entries/" not in pair[0]]):
            backend.swap(*chance.choice(found), None)
            self._setup.log("dropped_records")
        backend.close()


def _is_kept(entry: Entry) -> bool:
    return int(token_array_of(entry.tokens)[0]) >= _HALF


def work(setup: Setup, role: str, profiles: Path, ready: Any) -> None:
    """Take one role's steps until the process is killed. A reader starts with no profile."""
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", StoreWarning)
    os.environ["KVDELTA_HOME"] = tempfile.mkdtemp(dir=setup.folder)
    if "writer" in role or role == "janitor":
        profile.install(profiles)
    worker = Worker(setup, role)
    ready.set()
    while True:
        try:
            worker.step()
        except Exception:
            setup.log("errors", traceback.format_exc())
        time.sleep(0.2 if role == "janitor" else 0.02)
