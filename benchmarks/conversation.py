"""`python -m benchmarks conversation`: what an agent's conversation writes to disk, leaves there, and costs in time.

The system counts the bytes and the CPU seconds, for each server's whole tree of processes. It counts bytes as they are
written to ordinary files, even if those are deleted before they are flushed, and not those of folders in memory.
"""

import contextlib
import json
import os
import resource
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import tokenizers

from benchmarks import llamacpp, proxy, random_ggufs
from kvdelta.engines.llamacpp import slots
from kvdelta.engines.llamacpp.client import call
from kvdelta.engines.llamacpp.weights import Weights
from kvdelta.errors import UsageError
from kvdelta.io import files, scratch
from kvdelta.kernels import threads

BARE, SLOT_FILES, KVDELTA = SETUPS = "bare", "slot-files", "kvdelta"
_SYSTEM_TOKENS, _REPLY_TOKENS, _VOCABULARY = 1700, 8, 4096
_BLOCK_BYTES = 512  # The unit of `ru_oublock`.
_SLOT_FILE = {"filename": "slot.bin"}


@dataclass(frozen=True)
class Plan:
    """A system prompt, and then `turns` turns with a pause after each, which end at about `tokens` tokens."""

    turns: int
    tokens: int
    pause: float
    bits: float | None


@dataclass
class Row:
    model: str
    setup: str
    tokens: int = 0
    raw_bytes: int = 0  # Of the final cache, with one copy of its windows and states.
    written_bytes: int = 0
    kept_bytes: int = 0
    profile_bytes: int = 0  # Part of `kept_bytes`.
    resumed_share: float = 0  # Of the first prompt after the restart.
    server_seconds: float = 0  # Of CPU.
    own_seconds: float = 0  # The CPU seconds of kvdelta's processes.


class _Run:
    """One conversation with one model under one set-up."""

    def __init__(self, name: str, gguf: Path, setup: str, folder: Path, plan: Plan, text: str) -> None:
        self.row, self._gguf, self._folder, self._plan = Row(name, setup), gguf, files.make_folder(folder), plan
        self._flags = ["--ctx-size", str(plan.tokens + 1024), "--parallel", "1", "--flash-attn", "on"]
        self._text, self._unsaid, self._messages = text, list[int](), list[Any]()
        self._running: proxy.Running | None = None

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Run the server. Its figures reach this process when it is waited for, so runs must end one at a time."""
        with contextlib.ExitStack() as stack:
            others = set(psutil.Process().children(recursive=True))
            self._url = self._start(stack)
            started = set(psutil.Process().children(recursive=True)) - others
            yield
            server = sum(sum(each.cpu_times()[:2]) for each in started if each.name() == "llama-server")
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
        after, row = resource.getrusage(resource.RUSAGE_CHILDREN), self.row
        seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        row.written_bytes += _BLOCK_BYTES * (after.ru_oublock - before.ru_oublock)
        row.server_seconds += server if self._running else seconds
        row.own_seconds += seconds - server if self._running else 0

    def _start(self, stack: contextlib.ExitStack) -> str:
        if self.row.setup == KVDELTA:
            options = ["--bits", self._plan.bits] if self._plan.bits else []
            command = ["llama-server", "-m", self._gguf, "--offline", "--threads", threads.count(), *self._flags]
            home = os.environ | {"KVDELTA_HOME": str(self._folder)}
            self._running = stack.enter_context(proxy.serving(*options, "--", *command, env=home))
            return self._running.url
        url = stack.enter_context(llamacpp.serving(self._gguf, self._folder, *self._flags))
        if self.row.setup == SLOT_FILES and self._messages:
            call(url, "/slots/0?action=restore", _SLOT_FILE)
        return url

    def _next_text(self, count: int) -> str:
        said, self._unsaid = self._unsaid[:count], self._unsaid[count:]
        return str(call(self._url, "/detokenize", {"tokens": said}, "content"))

    def take_turn(self, turn: int) -> None:
        plan, row = self._plan, self.row
        if not turn:
            self._unsaid = call(self._url, "/tokenize", {"content": self._text[: 8 * plan.tokens]}, "tokens")
            if len(self._unsaid) < plan.tokens:
                raise UsageError(f"The text has {len(self._unsaid):,} tokens. Give one of {plan.tokens:,} or more.")
            self._messages = [{"role": "system", "content": self._next_text(_SYSTEM_TOKENS)}]
        length = (plan.tokens - max(row.tokens, _SYSTEM_TOKENS)) // (plan.turns - turn) - 2 * _REPLY_TOKENS
        self._messages.append({"role": "user", "content": self._next_text(max(length, 1))})
        asked = {"messages": self._messages, "max_tokens": _REPLY_TOKENS, "temperature": 0, "ignore_eos": True}
        reply = call(self._url, "/v1/chat/completions", asked)
        self._messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        row.tokens = reply["usage"]["total_tokens"]
        if turn == plan.turns // 2:
            row.resumed_share = self._reused(reply) / reply["usage"]["prompt_tokens"]
        if row.setup == SLOT_FILES:
            call(self._url, "/slots/0?action=save", _SLOT_FILE)

    def _reused(self, reply: Any) -> int:
        """A reply's own count takes in what the proxy has prefilled ahead, and the status page's does not."""
        if not (running := self._running):
            return int(reply["timings"]["cache_n"])
        running.wait_until(lambda: running.status()["requests"])
        return int(running.status()["requests"][0]["reused"])

    def finish(self, folder: Path) -> Row:
        by_inode = {path.stat().st_ino: path for path in self._folder.rglob("*") if path.is_file()}
        self.row.kept_bytes = sum(path.stat().st_size for path in by_inode.values())
        self.row.profile_bytes = sum(x.stat().st_size for x in by_inode.values() if "profiles" in x.parts)
        self.row.raw_bytes = _raw_bytes(self._gguf, folder, self.row.tokens)
        return self.row


def _raw_bytes(gguf: Path, folder: Path, tokens: int) -> int:
    """Work out the size of a cache from the form of a short one's slot file."""
    with llamacpp.serving(gguf, folder, "--ctx-size", "256", "--parallel", "1", "--flash-attn", "on") as url:
        llamacpp.complete(url, [0, 0], 1)
        call(url, "/slots/0?action=save", _SLOT_FILE)
    form = slots.parse(memoryview(bytearray((folder / _SLOT_FILE["filename"]).read_bytes()))).form
    cells = tokens, min(tokens, Weights.read([gguf]).geometry.window or tokens)
    state = sum(part.size for part in form.recurrent.parts) if form.recurrent else 0
    return state + sum(section.cell_bytes * count for section, count in zip(form.attention, cells, strict=False))


def _random_model(kind: str, folder: Path, text: str, context: int) -> Path:
    tokenizer, level = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer = level(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=_VOCABULARY, show_progress=False, special_tokens=["<s>", "</s>"], initial_alphabet=level.alphabet()
    )
    tokenizer.train_from_iterator([text[: 8 * context]], trainer)
    bpe = json.loads(tokenizer.to_str())["model"]
    return random_ggufs.write(random_ggufs.IN_PROPORTION[kind], folder / f"{kind}.gguf", bpe, context)


def run(models: Sequence[str], setups: Sequence[str], text: str, plan: Plan) -> list[Row]:
    """Hold the conversation with each model, a GGUF or a kind of random one, and restart its server half-way.

    The runs take their turns one after another, and share the pauses.
    """
    text, runs = text.encode("ascii", "ignore").decode(), list[_Run]()  # The random models spell nothing else.
    with scratch.folder() as folder:
        for name in models:
            is_random = name in random_ggufs.IN_PROPORTION
            gguf = _random_model(name, folder, text, plan.tokens + 1024) if is_random else Path(name)
            runs += [_Run(gguf.stem, gguf, each, folder / f"{len(runs)} {each}", plan, text) for each in setups]
        for turns in (range(plan.turns // 2), range(plan.turns // 2, plan.turns)):
            with contextlib.ExitStack() as servers:
                for each in runs:
                    servers.enter_context(each.serving())
                due = dict.fromkeys(runs, 0.0)
                for turn in turns:
                    for each in runs:
                        time.sleep(max(due[each] - time.monotonic(), 0))
                        each.take_turn(turn)
                        due[each] = time.monotonic() + plan.pause
                time.sleep(plan.pause)
        return [each.finish(folder) for each in runs]
