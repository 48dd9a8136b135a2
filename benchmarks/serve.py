"""`python -m benchmarks serve`: chats through `kvdelta serve` across a restart, beside a bare llama-server."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import llamacpp, proxy
from kvdelta.engines.llamacpp.client import call
from kvdelta.errors import UsageError
from kvdelta.io import scratch
from kvdelta.store import Store, admin_of

_CHATS, _WARM_TURNS, _REPLY_TOKENS = 3, 30, 16
_COMPARED_TOKENS, _LISTED_TOKENS = 128, 512  # KL is taken at so many positions, over the likeliest so many tokens.
_QUESTIONS = ("What is this text about?", "Name one person in it.", "Go on.")


class _Chat:
    def __init__(self, text: str) -> None:
        self.messages: list[Any] = [{"role": "system", "content": text}]

    def say(self, url: str, text: str, new_tokens: int = _REPLY_TOKENS) -> tuple[float, float, float]:
        """Take a turn. Return the seconds to the first and the last token, and the prompt's share that was reused."""
        import openai

        self.messages.append({"role": "user", "content": text})
        with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as api:
            create, began = api.chat.completions.create, time.perf_counter()
            stream = create(model="any", messages=self.messages, max_tokens=new_tokens, temperature=0, stream=True)
            timed: list[Any] = [(time.perf_counter() - began, piece) for piece in stream]
        reply = "".join(choice.delta.content or "" for _, piece in timed for choice in piece.choices)
        self.messages.append({"role": "assistant", "content": reply})
        timings = timed[-1][1].timings
        return timed[0][0], timed[-1][0], timings["cache_n"] / (timings["cache_n"] + timings["prompt_n"])


class _Bench:
    """Starts the same llama-server bare, or behind the proxy. `kind` is the type of its cache."""

    def __init__(self, gguf: Path, folder: Path, tokens: int, bits: float | None) -> None:
        self.gguf, self.folder, self._tokens, self._bits = gguf, folder, tokens, bits

    def _flags(self, kind: str) -> list[str]:
        return ["--ctx-size", str(self._tokens + 2048), "--parallel", "1", "-fa", "on", "-ctk", kind, "-ctv", kind]

    def bare(self, kind: str) -> contextlib.AbstractContextManager[str]:
        return llamacpp.serving(self.gguf, self.folder, *self._flags(kind))

    def proxied(self, kind: str) -> contextlib.AbstractContextManager[proxy.Running]:
        options = ["--store", self.folder / "store", *(["--bits", self._bits] if self._bits else [])]
        server = ["llama-server", "-m", self.gguf, "--offline", "--threads", torch.get_num_threads()]
        server += ["--slot-save-path", self.folder]
        return proxy.serving(*options, "--", *server, *self._flags(kind))

    def learn(self, running: proxy.Running) -> None:
        """Wait until the proxy has saved every slot, and the store has finished fitting and recoding."""
        call(running.url, "/completion", {"prompt": "Another.", "n_predict": 1})
        running.wait_until(lambda: not running.status()["waiting"])
        with Store(self.folder / "store") as store:
            while admin_of(store).is_learning():
                time.sleep(1)

    def stored_bytes(self) -> int:
        with Store(self.folder / "store") as store:
            return store.stats().stored_bytes


def _distributions(url: str, ids: Sequence[int]) -> Iterator[dict[int, float]]:
    """Yield the probabilities of the likeliest next tokens, at each of the last positions of `ids`."""
    for stop in range(len(ids) - _COMPARED_TOKENS, len(ids)):
        reply = call(
            url, "/completion", {"prompt": ids[:stop], "n_predict": 1, "n_probs": _LISTED_TOKENS, "temperature": 0}
        )
        listed = reply.get("completion_probabilities") or [{"top_logprobs": []}]  # None for a part of a character.
        yield {each["id"]: math.exp(each["logprob"]) for each in listed[0]["top_logprobs"]}


def _divergence(true: Sequence[dict[int, float]], other: Iterator[dict[int, float]]) -> float:
    """Return the mean KL over positions. The tokens that either side does not list are counted as one token."""

    def kl(p: dict[int, float], q: dict[int, float]) -> float:
        pairs = [(p[token], q[token]) for token in p.keys() & q.keys()]
        pairs.append((1 - sum(a for a, _ in pairs), 1 - sum(b for _, b in pairs)))
        return sum(a * math.log(a / max(b, 1e-9)) for a, b in pairs if a > 0)

    return statistics.fmean(kl(p, q) for p, q in zip(true, other, strict=True) if p and q)


def run(gguf: Path, text: str, tokens: int, kind: str, bits: float | None) -> dict[str, float | bool | str]:
    with scratch.folder() as folder:
        bench = _Bench(gguf, folder, tokens, bits)
        with bench.bare(kind) as url:
            ids = call(url, "/tokenize", {"content": text[: 8 * tokens * (_CHATS + 1)]}, "tokens")
            if len(ids) < (_CHATS + 1) * tokens:
                raise UsageError(f"The text has {len(ids):,} tokens. Give one of {(_CHATS + 1) * tokens:,} or more.")
            *passages, unseen = (ids[at : at + tokens] for at in range(0, (_CHATS + 1) * tokens, tokens))
            texts = [call(url, "/detokenize", {"tokens": passage}, "content") for passage in passages]
            plain = [_Chat(each) for each in texts]
            turns = [[chat.say(url, question) for question in _QUESTIONS] for chat in plain]
            cold = [first_turn[0] for first_turn, *_ in turns]
        figures, chats = _across_a_restart(bench, kind, [_Chat(each) for each in texts], unseen)
        same = [a.messages[: len(b.messages)] == b.messages for a, b in zip(chats, plain, strict=True)]
        figures |= {"same_text_as_uninterrupted": all(same), "cold_first_token_seconds": statistics.median(cold)}
        figures["speedup"] = statistics.median(cold) / figures["resumed_first_token_seconds"]
        return figures | (_quality(bench, kind, unseen) if bits else _warm_turns(bench, kind, chats[0]))


def _across_a_restart(
    bench: _Bench, kind: str, chats: list[_Chat], unseen: list[int]
) -> tuple[dict[str, Any], list[_Chat]]:
    """Chat through the proxy, restart it, and take one more turn. `unseen` is a text whose stored size is measured."""
    with bench.proxied(kind) as running:
        for question, chat in itertools.product(_QUESTIONS[:-1], chats):
            chat.say(running.url, question)
        bench.learn(running)
        before, rung = bench.stored_bytes(), running.status()["store"]["rung"]
        call(running.url, "/completion", {"prompt": unseen[:-_COMPARED_TOKENS], "n_predict": 1})
        slot_bytes = call(running.url, "/slots/0?action=save", {"filename": "slot.bin"}, "n_written")
        running.wait_until(lambda: not running.status()["waiting"])
        stored = bench.stored_bytes() - before  # Before any fit that has seen this text.
        bench.learn(running)
    with bench.proxied(kind) as running:
        first, _, shares = zip(*(chat.say(running.url, _QUESTIONS[-1]) for chat in chats), strict=True)
    sizes = {"rung": rung, "slot_file_bytes": slot_bytes, "stored_bytes": stored, "times_smaller": slot_bytes / stored}
    resumed = {"resumed_first_token_seconds": statistics.median(first), "first_after_restart_seconds": first[0]}
    return sizes | {"least_share_reused": min(shares)} | resumed, chats


def _warm_turns(bench: _Bench, kind: str, chat: _Chat) -> dict[str, float]:
    """Measure what the proxy adds to a warm turn. The servers are interleaved, so that noise falls on both."""
    with bench.bare(kind) as url, bench.proxied(kind) as running:
        (twin := _Chat("")).messages = list(chat.messages)
        pairs = [(twin.say(url, "Go on.", 4)[1], chat.say(running.url, "Go on.", 4)[1]) for _ in range(_WARM_TURNS + 1)]
    bare, extra = statistics.median(a for a, _ in pairs[1:]), statistics.median(b - a for a, b in pairs[1:])
    return {"warm_turn_seconds": bare, "warm_turn_extra_seconds": extra}


def _quality(bench: _Bench, kind: str, ids: list[int]) -> dict[str, float]:
    """Measure the KL from an f16 cache's predictions, on the tokens that follow the stored ones."""
    with bench.bare("f16") as url:
        true = list(_distributions(url, ids))
    with bench.proxied(kind) as running:
        figures = {"kl": _divergence(true, _distributions(running.url, ids))}
    for other in dict.fromkeys((kind, "q4_0")):
        with bench.bare(other) as url:
            figures[f"kl_of_{other}"] = _divergence(true, _distributions(url, ids))
    return figures
