"""A llama-server that a command starts for itself from the user's command line, and drives through its first slot.

`kvdelta eval` and `kvdelta store warm` use it. Its output goes to a file, whose end is shown if it dies.
"""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kvdelta.engines.llamacpp import client, slots, storing
from kvdelta.engines.llamacpp.loaded import Forms, Loaded
from kvdelta.engines.llamacpp.proxy import folder
from kvdelta.engines.llamacpp.proxy.child import Child, Command
from kvdelta.engines.llamacpp.proxy.guardian import Guardian
from kvdelta.engines.llamacpp.served import Served
from kvdelta.engines.llamacpp.server import SHORTEST_COMPLETION, slot_path
from kvdelta.errors import CacheError, EngineError, UsageError
from kvdelta.io import files
from kvdelta.io.mapped import Maps
from kvdelta.store import Store
from kvdelta.store.write import Saved

if sys.platform == "win32":
    from kvdelta.io import windows

_POLL_SECONDS, _DYING_SECONDS = 0.05, 2.0
_PIECE_TOKENS = 512  # A prefill goes in pieces, so that no call outlasts its time limit on a slow machine.
_SHOWN_LINES = 12
_CERTAIN = 1e4  # A bias that outweighs any logit.


class Ended(EngineError):
    """The server's process has ended."""

    def __init__(self, status: int, output: str) -> None:
        super().__init__(f"llama-server ended with status {status}. Check its command. Its last words were:\n{output}")
        self.output = output


class OwnServer:
    """Use `OwnServer.started`.

    Attributes:
        folder: A scratch folder, which goes when the server does.
        context: How many tokens its slot can hold.
        api_keys: Those that it asks its clients for.
    """

    def __init__(self, child: Child, scratch: Path, log: Path) -> None:
        self._child, self.folder, self._log, self._typed = child, scratch, log, child.command
        self.api_keys: list[str] = []
        self._start()

    @classmethod
    @contextlib.contextmanager
    def started(cls, words: Sequence[str]) -> Iterator["OwnServer"]:
        """Start the server, and wait for its model. However this process ends, the server and its files go too."""
        command, guard = Command.parse(words), None
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(files.scratch_folder(files.cache_folder(), "slots-")).absolute()
            if sys.platform == "win32":
                windows.end_descendants_at_exit()
            else:
                guard = stack.enter_context(contextlib.closing(Guardian()))
                guard.watch(scratch)
            child = Child(command, scratch, guard, None, log := scratch / "server.log")
            child.has_own_cache = False  # It could swap a restored cache for one of its own.
            stack.callback(child.kill)
            stack.callback(child.ask_to_end)
            yield cls(child, scratch, log)

    def restart(self, *flags: str) -> None:
        """Start it again with these flags after the user's, where they win."""
        self._child.ask_to_end()
        self._child.kill()
        self._child.command = dataclasses.replace(self._typed, words=[*self._typed.words, *flags])
        self._start()

    def _start(self) -> None:
        self._running = self._child.start()
        while not self._answers("/health"):
            self._check_running(0)
            time.sleep(_POLL_SECONDS)
        self._child.note_ready()
        self._process = self._child.find()
        self.api_keys = [] if self._answers("/props") else (self._process or self._typed).options.api_keys
        self._props = self._call("/props")
        if self._props.get("role") == "router":
            raise UsageError("That command starts a router, which has no one model. Give llama-server one with -m.")
        self.context = int(self._props["default_generation_settings"]["n_ctx"])
        # The server refuses a reply that is not UTF-8, and lists no probabilities for half a character.
        self._harmless = self.tokenize("a", add_special=False)[-1]

    def _answers(self, route: str) -> bool:
        try:
            client.call(self._child.url, route)
        except EngineError:
            return False
        return True

    def _check_running(self, seconds: float) -> None:
        """Raise `Ended` if the server has ended, or does so within this time."""
        deadline = time.monotonic() + seconds
        while (status := self._running.poll()) is None:
            if time.monotonic() >= deadline:
                return
            time.sleep(_POLL_SECONDS)
        lines = files.read_bytes(self._log).decode(errors="replace").splitlines()
        raise Ended(status, "\n".join(f"  {line}" for line in lines[-_SHOWN_LINES:]))

    def _call(self, route: str, body: object = None, field: str | None = None) -> Any:
        try:
            return client.call(self._child.url, route, body, field, next(iter(self.api_keys), None))
        except client.Refused:
            raise
        except EngineError:
            self._check_running(_DYING_SECONDS)
            raise

    def forms(self) -> Forms:
        """Return the forms of its slot files. An empty slot shows none, so the slot is given two tokens."""
        self._start_afresh()
        path = self.save()
        try:
            return Forms.of(slots.parse(memoryview(files.read_bytes(path))), self._call("/slots")[0])
        except slots.UnknownLayout as cause:
            raise EngineError(
                f"This server's slots cannot be stored, since {cause}. Upgrade llama.cpp and kvdelta."
            ) from cause
        finally:
            folder.delete(path)

    def served(self) -> Served:
        """Return its model as `kvdelta serve` would key it."""
        if not self._process:
            raise EngineError(
                "kvdelta cannot see this server's process, so it cannot tell which options change its cache. "
                "Run it on this machine as the same user, outside any container."
            )
        adapters = self._call("/lora-adapters")
        model = Loaded.read(self.forms(), self._props, adapters, self._process, None)
        return model.under([each["scale"] for each in adapters])

    def tokenize(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        body = {"content": text, "add_special": add_special, "parse_special": parse_special}
        return list(self._call("/tokenize", body, "tokens"))

    def render(self, messages: Sequence[dict[str, str]]) -> str | None:
        """Apply its chat template, or return None if that refuses these messages."""
        try:
            return str(self._call("/apply-template", {"messages": messages}, "prompt"))
        except client.Refused:
            return None

    def prefill(self, tokens: Sequence[int], start: int = 0) -> int:
        """Leave just these tokens in the slot, which holds those before `start`. Return how many of them it reused."""
        stops = [*range(start + _PIECE_TOKENS, len(tokens), _PIECE_TOKENS), len(tokens)]
        return min(int(self._complete(tokens[:stop], 0)["timings"]["cache_n"]) for stop in stops)

    def likeliest(self, tokens: Sequence[int], count: int) -> tuple[int, dict[int, float]]:
        """Return how many tokens were reused, and the log-probabilities of the likeliest next ones, in their order."""
        reply = self._complete(tokens, count)
        listed = reply["completion_probabilities"][0]["top_logprobs"]
        if any(each["logprob"] is None for each in listed):
            raise EngineError("The model's predictions are not finite. Check that it runs well with this command.")
        return reply["timings"]["cache_n"], {each["id"]: each["logprob"] for each in listed}

    def _complete(self, tokens: Sequence[int], count: int) -> Any:
        """Run a prompt. The one token of the reply is never run, and the probabilities are those before any sampler."""
        body = {"prompt": list(tokens), "id_slot": 0, "cache_prompt": True, "n_cache_reuse": 0, "n_predict": 1}
        body |= {"n_probs": count, "post_sampling_probs": False, "backend_sampling": False}
        body |= {"samplers": ["top_k"], "top_k": 1, "logit_bias": [[self._harmless, _CERTAIN]]}
        return self._call("/completion", body | {"response_fields": ["timings", "completion_probabilities"]})

    def new_path(self) -> Path:
        return slot_path(self.folder)

    def save(self) -> Path:
        """Write the slot to a new file."""
        self._act("save", path := self.new_path())
        return path

    def _start_afresh(self) -> None:
        """Leave two tokens in the slot, and make the server forget its checkpoints, which a restore may not."""
        self._call("/completion", SHORTEST_COMPLETION | {"id_slot": 0, "logit_bias": [[self._harmless, _CERTAIN]]})

    def empty(self) -> None:
        self._start_afresh()
        self._act("erase", self.folder)

    def restore(self, path: Path) -> None:
        self._start_afresh()
        self._act("restore", path)

    def _act(self, action: str, path: Path) -> None:
        self._call(f"/slots/0?action={action}", {"filename": path.name})

    @staticmethod
    def put(served: Served, store: Store, path: Path, keeping: storing.Keeping) -> Saved:
        """Put a slot file in a store."""
        try:
            return storing.save(served, store, slots.parse(Maps().read(path)), keeping)
        except slots.UnknownLayout as cause:
            raise CacheError(f"A slot cannot go in a store, since {cause}.") from cause
